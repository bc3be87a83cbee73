"""Each loss with its backward pass, and the mask head, against `torch.compile` on a CPU.

There is one size for each op, because compilation is slow. On a GPU, it is a column of the ops' own rows.
"""

from functools import partial

import pytest
import torch

import cpseg_fast
from benchmarks.mask_heads import (
    compute_dice_loss_with_baddbmm,
    compute_logits_with_baddbmm,
    is_close,
    make_head_inputs,
    split_together,
)
from benchmarks.test_heatmap_focal_loss import make_heatmaps
from benchmarks.test_polar_iou_loss import compute_eager_loss as compute_polar_iou_loss
from benchmarks.test_prototype_mask_loss import compute_dense_losses, make_loss_inputs
from benchmarks.test_semantic_loss import STRIDE, compute_cell_loss, find_cells, make_semantic_inputs
from benchmarks.test_soft_rasterize import make_dice_inputs

pytestmark = pytest.mark.parametrize("goal", [2])

MASK_CHUNK_SIZE = 10  # instances whose activations stay in the cache; it divides 100, so there is one graph


@pytest.fixture
def compare(run_benchmark, device, goal):
    if device != "cpu":
        pytest.skip("requires --device cpu")

    def run(op, workload, candidate, baseline):
        run_benchmark(
            op,
            f"{workload}, against torch.compile",
            candidate,
            {"torch.compile": baseline},
            matches=lambda actual, expected: all(map(partial(is_close, tolerance=5e-3), actual, expected)),
            goal=goal,
            reference=False,
        )

    return run


def compile_graph(function, *, dynamic=False):
    return torch.compile(function, fullgraph=True, dynamic=dynamic)


def add_backward(compute_loss, leaves, *arguments):
    return lambda: torch.autograd.grad(compute_loss(*leaves, *arguments), leaves)


def make_pair(op, baseline, leaves, *arguments):
    return [add_backward(function, leaves, *arguments) for function in (op, compile_graph(baseline))]


def compute_focal_terms(logits, is_positive):
    """One exponential and one logarithm for each cell. The backward pass needs no other."""
    error_logit = torch.where(is_positive, -logits, logits)
    exponential = (-error_logit.abs()).exp()
    error = torch.where(error_logit > 0, 1, exponential) / (1 + exponential)
    return error.square() * (error_logit.relu() + (1 + exponential).log())


def test_focal_loss(compare, workloads):
    def compute_loss(logits, labels):
        is_positive = labels[..., None] == torch.arange(logits.shape[-1], dtype=labels.dtype)
        return (torch.where(is_positive, 0.25, 0.75) * compute_focal_terms(logits, is_positive)).sum()

    logits = (torch.randn(4, 20_460, 80) - 4).requires_grad_()
    labels = torch.randint(80, logits.shape[:2]).where(torch.rand(logits.shape[:2]) < 0.01, -1)
    pair = make_pair(cpseg_fast.focal_loss, compute_loss, [logits], labels.int())
    compare("focal_loss", "4 x 20,460 x 80, with backward", *pair)


def test_heatmap_focal_loss(compare, workloads):
    def compute_loss(logits, targets):
        weight = torch.where(targets == 1, 1, (1 - targets).square().square())
        return (weight * compute_focal_terms(logits, targets == 1)).sum()

    logits, targets = make_heatmaps(80, "cpu")
    pair = make_pair(cpseg_fast.heatmap_focal_loss, compute_loss, [logits], targets)
    compare("heatmap_focal_loss", "5 x 80 x 128x128, with backward", *pair)


def test_polar_iou_loss(compare, workloads):
    pred, target = torch.rand(2, 65_536, 36) * 100 + 1
    arguments = [pred.requires_grad_()], target, torch.rand(len(pred))
    pair = make_pair(cpseg_fast.polar_iou_loss, compute_polar_iou_loss, *arguments)
    compare("polar_iou_loss", "65,536 rows, with backward", *pair)


def test_semantic_loss(compare, workloads):
    logits, *arguments = make_semantic_inputs(workloads, 4, 80, 30)
    compiled = compile_graph(compute_cell_loss, dynamic=True)
    compare(
        "semantic_loss",
        "270 boxes, 4 x 80 x 192x320, with backward",
        add_backward(lambda x: cpseg_fast.semantic_loss(x, *arguments, stride=STRIDE)[0], [logits]),
        add_backward(lambda x: compiled(x, arguments[0], find_cells(*arguments)), [logits]),
    )


def test_contour_dice_loss(compare, workloads):
    """The reference differentiates only each cell's nearest edge, which suits the compiler."""
    contours, *arguments = make_dice_inputs(workloads, 128, 64)
    pair = make_pair(
        lambda *inputs: cpseg_fast.contour_dice_loss(*inputs).sum(),
        lambda *inputs: cpseg_fast.reference.contour_dice_loss(*inputs).sum(),
        [contours.requires_grad_()],
        *arguments,
    )
    compare("contour_dice_loss", "128 x 36 points, 64x64, with backward", *pair)


def test_prototype_mask_loss(compare, workloads):
    prototypes, coefficients, *arguments = make_loss_inputs(workloads, 12)
    pair = make_pair(
        lambda *inputs: cpseg_fast.prototype_mask_loss(*inputs).sum(),
        lambda *inputs: compute_dense_losses(*inputs).sum(),
        [prototypes, coefficients],
        *arguments,
    )
    compare("prototype_mask_loss", f"{len(coefficients)} positives, 32x160x160, with backward", *pair)


def test_dynamic_mask_head(compare, workloads):
    features, *instance_inputs = make_head_inputs(100, (96, 160), "cpu")
    compiled = compile_graph(compute_logits_with_baddbmm)
    chunks = list(split_together(MASK_CHUNK_SIZE, *instance_inputs))
    compare(
        "dynamic_mask_head",
        "100 instances, 96x160",
        lambda: [cpseg_fast.dynamic_mask_head(features, *instance_inputs)],
        lambda: [torch.cat([compiled(features, *chunk) for chunk in chunks])],
    )


def test_dynamic_mask_dice_loss(compare, workloads):
    features, params, *instance_inputs = make_head_inputs(100, (96, 160), "cpu")
    leaves = features.requires_grad_(), params.requires_grad_()
    targets, target_index = workloads.make_instance_logits(12, (192, 320)) > 0, torch.arange(100) // 9
    compiled = compile_graph(compute_dice_loss_with_baddbmm)

    def run_baseline():
        chunks = split_together(MASK_CHUNK_SIZE, params.detach(), *instance_inputs, target_index)
        grads = [
            add_backward(compiled, [features, chunk_params.requires_grad_()], *chunk, targets, index)()
            for chunk_params, *chunk, index in chunks
        ]
        return sum(pair[0] for pair in grads), torch.cat([pair[1] for pair in grads])

    def compute_loss(*inputs):
        return cpseg_fast.dynamic_mask_dice_loss(*inputs, *instance_inputs, targets, target_index).sum()

    workload = "100 instances, 96x160, with backward"
    compare("dynamic_mask_dice_loss", workload, add_backward(compute_loss, leaves), run_baseline)
