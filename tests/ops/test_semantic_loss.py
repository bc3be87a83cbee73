import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from cpseg_fast import semantic_loss
from tests.assertions import assert_traceable, parametrize_kernel_backends
from tests.generators import make_strided, sizes

LAYOUTS = [lambda x: x, lambda x: x.contiguous(memory_format=torch.channels_last), make_strided]


def make_inputs(size, box_count, device="cpu"):
    logits, targets = torch.randn(2, 3, *size) * 4, torch.randint(-1, 2, (2, 3, *size), dtype=torch.int8)
    corners = torch.randint(-8, 4 * max(size), (box_count, 2))  # integers: some edges hit cell centers
    rows = torch.cat([corners, corners + torch.randint(-4, 3 * max(size), (box_count, 2))], 1)
    return [
        tensor.to(device)
        for tensor in (logits, targets, rows, *(torch.randint(n, (box_count,)) for n in (3, 2)))
    ]


def assert_matches_slices(logits, targets, *rows):
    selected = torch.zeros_like(targets, dtype=torch.bool) if rows else targets >= 0
    for box, label, image in zip(*(tensor.tolist() for tensor in rows), strict=True):
        x0, y0, x1, y1 = (max(0, math.ceil(v / 4 - 0.5)) for v in box)
        selected[image, label, y0:y1, x0:x1] = targets[image, label, y0:y1, x0:x1] >= 0
    float64_logits, logits = logits.double().requires_grad_(), logits.detach().requires_grad_()
    expected = F.binary_cross_entropy_with_logits(
        float64_logits[selected], targets[selected].double(), reduction="sum"
    )
    loss, cell_count = semantic_loss(logits, targets, *rows)
    (0.75 * (loss + expected)).backward()
    assert cell_count == selected.sum() and not cell_count.requires_grad
    torch.testing.assert_close(loss, expected.float(), rtol=1e-5, atol=0)
    rtol = max(torch.finfo(logits.dtype).eps, 1e-5)
    torch.testing.assert_close(logits.grad.double(), float64_logits.grad, rtol=rtol, atol=1e-7)


@given(sizes, st.integers(0, 9), st.sampled_from(LAYOUTS), st.sampled_from(LAYOUTS))
@settings(max_examples=25)
def test_matches_cross_entropy_over_slices(backend, device, size, box_count, logits_layout, targets_layout):
    torch.manual_seed(box_count)
    logits, targets, *rows = make_inputs(size, box_count, device)
    assert_matches_slices(logits_layout(logits), targets_layout(targets), *map(make_strided, rows))
    assert_matches_slices(logits_layout(logits), targets_layout(targets))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_large_maps_in_any_precision(backend, device, dtype):
    logits, *other_arguments = make_inputs((150, 140), 30, device)
    with torch.autocast(device.type, torch.bfloat16):
        assert_matches_slices(logits.to(dtype), *other_arguments)


def test_unselected_cells_may_be_non_finite(backend, device):
    logits = torch.tensor([[[[0, torch.nan, torch.inf]]]], device=device, requires_grad=True)
    targets, zeros = torch.tensor([[[[1, -1, 0]]]]).to(device, torch.int8), torch.zeros(3).long().to(device)
    boxes = torch.tensor(
        [[-torch.inf, 0, 8, 1e30], [torch.nan, 0, 12, 4], [0, 0, 12, torch.nan]], device=device
    )
    loss, cell_count = semantic_loss(logits, targets, boxes, zeros, zeros)
    loss.backward()
    assert loss.item() == pytest.approx(math.log(2)) and cell_count == 1
    assert logits.grad.flatten().tolist() == [-0.5, 0, 0]


def test_empty_batch(backend, device):
    logits, targets, *rows = make_inputs((4, 4), 0, device)
    assert_matches_slices(logits[:0], targets[:0], *rows)


@parametrize_kernel_backends
@pytest.mark.parametrize("layout", LAYOUTS[:2], ids=["contiguous", "channels last"])
@pytest.mark.quick_interpreted_cases(0)
def test_opcheck_and_compile(backend, device, layout):
    logits, *other_arguments = make_inputs((4, 5), 3, device)
    assert_traceable(semantic_loss, layout(logits).requires_grad_(), *other_arguments)


@pytest.mark.parametrize(
    ("name", "value", "error_type"),
    [
        ("logits", torch.zeros(3, 4, 4), ValueError),
        ("logits", torch.zeros(2, 3, 4, 4).double(), TypeError),
        ("targets", torch.zeros(2, 3, 4, 4), TypeError),
        ("boxes", None, TypeError),
        ("boxes", torch.zeros(1, 4, requires_grad=True), ValueError),
        ("labels", None, TypeError),
        ("labels", torch.tensor([3]), ValueError),
        ("image_index", torch.tensor([2]), ValueError),
        ("stride", -1, ValueError),
    ],
)
def test_invalid_arguments_raise(name, value, error_type):
    names = "logits", "targets", "boxes", "labels", "image_index"
    with pytest.raises(error_type, match=name):
        semantic_loss(**dict(zip(names, make_inputs((4, 4), 1), strict=True)) | {name: value})
