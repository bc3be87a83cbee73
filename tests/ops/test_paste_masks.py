import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from cpseg_fast import paste_masks, paste_masks_rle, reference
from tests.assertions import assert_same_rle, assert_traceable
from tests.generators import make_strided, sizes
from tests.ops.backend_marks import on_all_backends, on_kernels_with_deep_triton

CONVENTIONS = ("detectron2", "torchvision")
parametrize_conventions = pytest.mark.parametrize("convention", CONVENTIONS)


def make_boxes(count, size):
    """Return boxes from under one pixel to twice the canvas's size, with their centers on the canvas."""
    extent = torch.tensor(size[::-1])
    centers, radii = torch.rand(count, 2) * extent, extent * 0.005 ** torch.rand(count, 2)
    return torch.cat([centers - radii, centers + radii], 1)


def paste_with_grid_sample(masks, boxes, size):
    x0, y0, x1, y1 = boxes.double()[:, :, None, None].unbind(1)
    x = (torch.arange(size[1]) + 0.5 - x0) / (x1 - x0) * 2 - 1
    y = (torch.arange(size[0])[:, None] + 0.5 - y0) / (y1 - y0) * 2 - 1
    grid = torch.stack(torch.broadcast_tensors(x, y), -1)
    return F.grid_sample(masks[:, None].double(), grid, padding_mode="zeros", align_corners=False)[:, 0]


def paste_with_torchvision(masks, boxes, size):
    roi_heads = pytest.importorskip("torchvision.models.detection.roi_heads")
    return roi_heads.paste_masks_in_image(masks[:, None], boxes, size)[:, 0]


def assert_matches_oracle(device, masks, boxes, size, threshold, convention):
    paste = paste_with_torchvision if convention == "torchvision" else paste_with_grid_sample
    probabilities = paste(masks, boxes, size)
    actual = paste_masks(masks.to(device), boxes.to(device), size, threshold=threshold, convention=convention)
    is_decided = (probabilities - threshold).abs() > 2e-5
    assert actual.any() and is_decided.float().mean() > 0.999
    assert torch.equal(actual.cpu()[is_decided], probabilities[is_decided] > threshold)


def assert_matches_reference(device, masks, boxes, size, **options):
    expected = reference.paste_masks_rle(masks, boxes, size, **options)
    arguments = masks.to(device), boxes.to(device), size
    assert_same_rle(paste_masks_rle(*arguments, **options), expected)
    assert torch.equal(paste_masks(*arguments, **options).cpu(), expected.decode())


@parametrize_conventions
@pytest.mark.parametrize("threshold", [0.5, 0.1])
@on_all_backends
def test_matches_oracle(backend, device, convention, threshold):
    masks, boxes = torch.rand(5, 28, 28), make_boxes(5, (60, 90))
    assert_matches_oracle(device, masks, boxes, (60, 90), threshold, convention)


@parametrize_conventions
@pytest.mark.parametrize("side", [1, 7, 28, 56])
def test_cpu_kernel_matches_oracle_on_many_boxes(two_threads, convention, side):
    masks, boxes = torch.rand(100, side, side), make_boxes(100, (50, 120))
    assert_matches_oracle("cpu", masks, boxes, (50, 120), 0.3, convention)
    assert_matches_reference("cpu", masks, boxes, (50, 120), convention=convention)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
@on_kernels_with_deep_triton
def test_torchvision_truncates_in_precision_of_boxes(backend, device, dtype):
    """Sides that are multiples of m expand to within rounding error of an integer."""
    boxes = torch.tensor([[1, 2, 29, 58], [3, 3, 87, 17], [7, 9, 105, 37]], dtype=dtype)
    assert_matches_oracle(device, torch.rand(3, 14, 14), boxes, (64, 120), 0.5, "torchvision")


@on_kernels_with_deep_triton
@given(sizes, st.integers(1, 40), st.sampled_from([0, 0.2, 0.5, 1]), st.sampled_from(CONVENTIONS))
@settings(max_examples=10)
def test_matches_reference_on_ties(backend, device, size, side, threshold, convention):
    masks, boxes = torch.randint(3, (2, side, side)) / 2, make_boxes(2, size).mul(2).round() / 2
    assert_matches_reference(device, masks, boxes, size, threshold=threshold, convention=convention)


@on_all_backends
def test_only_detectron2_keeps_samples_equal_to_threshold(backend, device):
    arguments = torch.full((1, 4, 4), 0.5, device=device), torch.tensor([[2, 2, 6, 6]], device=device), (8, 8)
    assert paste_masks_rle(*arguments).boxes().tolist() == [[2, 2, 6, 6]]
    assert paste_masks_rle(*arguments, convention="torchvision").areas().tolist() == [0]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@on_kernels_with_deep_triton
def test_any_dtype_and_strides(backend, device, dtype):
    masks, boxes = (
        make_strided(torch.rand(2, 7, 7).to(dtype)),
        make_strided(make_boxes(2, (40, 50)).to(dtype)),
    )
    assert_matches_reference(device, masks, boxes, (40, 50))


@parametrize_conventions
@on_all_backends
def test_degenerate_boxes_give_empty_masks(backend, device, convention):
    inf, nan = math.inf, math.nan
    degenerate = [[3, 1, 3, 4], [5, 1, 1, 4], [1, nan, 5, 4], [-inf, 0, inf, 8], [9, 0, 20, 8], [0, -9, 8, 0]]
    boxes = torch.tensor([[-1e30, -1e30, 1e30, 1e30], *degenerate], device=device)
    arguments, options = (
        (torch.ones(7, 3, 3, device=device), boxes, (8, 9)),
        {"threshold": 0.1, "convention": convention},
    )
    assert paste_masks_rle(*arguments, **options).areas().tolist() == [72, *[0] * 6]
    assert paste_masks(*arguments, **options).sum((1, 2)).tolist() == [72, *[0] * 6]


@parametrize_conventions
@on_kernels_with_deep_triton
def test_non_finite_masks_and_tiny_boxes(backend, device, convention):
    masks, boxes = torch.rand(2, 4, 4), torch.tensor([[1, 1, 15, 14], [-1e-40, 0.5, 1e-40, 0.5000001]])
    masks[0, 0, 0], masks[0, 3, 2] = math.nan, math.inf
    assert_matches_reference(device, masks, boxes, (16, 16), convention=convention)


@parametrize_conventions
def test_result_is_invariant_to_translation_on_largest_canvas(convention):
    masks, boxes, shift = torch.rand(2, 28, 28), torch.tensor([[3, 2, 12, 41], [5, 4, 50, 9]]), (1 << 20) - 64
    expected = paste_masks_rle(masks, boxes, (64, 64), convention=convention)
    actual = paste_masks_rle(masks, boxes + shift, (1 << 20, 1 << 20), convention=convention)
    assert torch.equal(actual.areas(), expected.areas())
    assert torch.equal(actual.boxes(), expected.boxes() + shift)


@pytest.mark.parametrize(("count", "size"), [(0, (8, 8)), (2, (0, 8)), (2, (8, 0))])
@on_all_backends
def test_empty_inputs(backend, device, count, size):
    arguments = torch.ones(count, 3, 3, device=device), make_boxes(count, (8, 8)).to(device), size
    assert paste_masks_rle(*arguments).decode().shape == paste_masks(*arguments).shape == (count, *size)


@on_kernels_with_deep_triton
@pytest.mark.quick_interpreted_cases(0)
def test_opcheck_and_compile(backend, device):
    masks, boxes = torch.rand(1, 3, 3, device=device), torch.tensor([[1.0, 0, 6, 5]], device=device)
    assert_traceable(lambda *args: paste_masks(*args, (6, 8)), masks, boxes)


@pytest.mark.parametrize("op", [paste_masks, paste_masks_rle])
@pytest.mark.parametrize(
    ("overrides", "error_type"),
    [
        ({"masks": torch.zeros(2, 1, 4, 4)}, ValueError),
        ({"masks": torch.zeros(2, 4, 5)}, ValueError),
        ({"masks": torch.zeros(2, 0, 0)}, ValueError),
        ({"masks": torch.zeros(2, 4, 4, dtype=torch.bool)}, TypeError),
        ({"boxes": torch.zeros(3, 4)}, ValueError),
        ({"size": (8, 8, 3)}, ValueError),
        ({"threshold": 128}, ValueError),
        ({"convention": "mmdetection"}, ValueError),
    ],
)
def test_invalid_arguments_raise(op, overrides, error_type):
    with pytest.raises(error_type, match=f"^{next(iter(overrides))}"):
        op(**{"masks": torch.zeros(2, 4, 4), "boxes": torch.zeros(2, 4), "size": (8, 8)} | overrides)
