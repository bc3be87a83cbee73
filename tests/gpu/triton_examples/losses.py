import torch

import cpseg_fast
from tests.gpu.triton_examples.registry import BOOLEANS, FLOAT_DTYPES, example, make_ones


@example(
    pred=FLOAT_DTYPES, target=FLOAT_DTYPES, weighted=BOOLEANS, rays=(36, 5), mean=("tensor", "rows", None)
)
def polar_iou_loss(pred, target, weighted, rays, mean):
    options = {
        "reduction": "mean" if mean else "none",
        "avg_factor": make_ones() if mean == "tensor" else None,
    }
    inputs = make_ones(2, rays, dtype=pred).requires_grad_(), make_ones(2, rays, dtype=target)
    cpseg_fast.polar_iou_loss(*inputs, make_ones(2) if weighted else None, **options).sum().backward()


@example(logits=FLOAT_DTYPES, targets=FLOAT_DTYPES, count=(16, 15))
def heatmap_focal_loss(logits, targets, count):
    cpseg_fast.heatmap_focal_loss(
        make_ones(count, dtype=logits).requires_grad_(), make_ones(count, dtype=targets)
    ).backward()


@example(dtype=FLOAT_DTYPES, classes=(16, 15))
def focal_loss(dtype, classes):
    cpseg_fast.focal_loss(make_ones(1, classes, dtype=dtype).requires_grad_(), make_ones(1).long()).backward()


@example(dtype=FLOAT_DTYPES, width=(16, 15))
def semantic_loss(dtype, width):
    logits, zeros = make_ones(1, 1, 1, width, dtype=dtype).requires_grad_(), make_ones(1).long() - 1
    cpseg_fast.semantic_loss(logits, logits.to(torch.int8), make_ones(1, 4), zeros, zeros)[0].backward()
