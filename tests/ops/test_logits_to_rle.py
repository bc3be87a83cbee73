import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from cpseg_fast import Polygons, fuse_masks, fuse_masks_rle, logits_to_masks, logits_to_rle, reference
from tests.assertions import (
    assert_same_rle,
    assert_traceable,
    measure_peak_megabytes,
)
from tests.generators import make_blobs, make_rectangle, make_strided, sizes
from tests.ops.backend_marks import on_all_backends, on_kernels_with_deep_triton


def assert_matches_reference(device, logits, size, boxes=None, **options):
    expected = reference.logits_to_rle(logits, size, boxes=boxes, **options)
    options["boxes"] = None if boxes is None else boxes.to(device)
    assert_same_rle(logits_to_rle(logits.to(device), size, **options), expected)
    assert torch.equal(logits_to_masks(logits.to(device), size, **options).cpu(), expected.decode())


def test_sampling_matches_interpolate(backend, device):
    logits = torch.randn(3, 13, 27)
    upsampled = F.interpolate(logits[None], (75, 100), mode="bilinear", align_corners=False)[0]
    differs = logits_to_rle(logits.to(device), (75, 100), threshold=0.3).decode().cpu() != (upsampled > 0.3)
    assert not (differs & ((upsampled - 0.3).abs() > 1e-4)).any()


@on_all_backends
def test_offset_removes_letterbox_padding(backend, device):
    logits = torch.randn(3, 16, 12)
    upsampled = F.interpolate(logits[None], scale_factor=4, mode="bilinear")[0, :, 10:55, 3:44]
    masks = logits_to_masks(logits.to(device), (45, 41), scale=(0.25, 0.25), offset=(2.5, 0.75)).cpu()
    assert not ((masks != (upsampled > 0)) & (upsampled.abs() > 1e-4)).any()


scales = st.none() | st.tuples(st.floats(0.05, 3), st.floats(0.05, 3))
offsets = st.just((0, 0)) | st.tuples(st.floats(-10, 10), st.floats(-10, 10))


@given(sizes, sizes, scales, offsets, st.sampled_from([-2, 0, 2]))
@settings(max_examples=12)
def test_matches_reference_at_any_scale(backend, device, size, map_size, scale, offset, threshold):
    logits = torch.randn(2, *map_size)
    assert_matches_reference(device, logits, size, scale=scale, offset=offset, threshold=threshold)


@given(st.tuples(st.integers(1, 150), st.integers(1, 90)), sizes, scales, offsets, st.integers(0, 1 << 30))
@settings(max_examples=150)
def test_cpu_kernel_matches_reference_on_ties(size, map_size, scale, offset, seed):
    """Many cells equal the threshold, and the regions span several words of the kernel's bit masks."""
    generator = torch.Generator().manual_seed(seed)
    coarse = torch.randn(1, 2, *map_size, generator=generator)
    logits = F.interpolate(coarse, scale_factor=3, mode="bilinear")[0].mul(2).round()
    assert_matches_reference("cpu", logits, size, scale=scale, offset=offset)


@pytest.mark.parametrize(
    ("scale", "offset"), [(0.3, -20.5), (0.3, 7.25), (1e-6, 30), (1e-5, 1000), (40, -99)]
)
@on_kernels_with_deep_triton
def test_sparse_logits_match_reference_at_any_offset(backend, device, scale, offset):
    """Kernels sample only the rows near a cell above the threshold."""
    logits = torch.full((4, 1100, 2), -1e-6)
    logits[0, 0] = logits[1, 29] = logits[2, 1001] = logits[3, -1] = 1e6
    assert_matches_reference(device, logits, (100, 3), scale=(scale, 0.5), offset=(offset, 0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_any_dtype_and_strides(backend, device, dtype):
    logits = (make_blobs(2, (33, 21)).float() - torch.rand(2, 33, 21)).to(dtype)
    assert_matches_reference(device, logits, (130, 70))
    assert_matches_reference(device, make_strided(logits), (130, 70))


def test_sampling_matches_fuse_masks(backend, device):
    logits, full_canvas = (
        torch.randn(1, 9, 20, device=device),
        Polygons.from_coco([[make_rectangle(0, 0, 50, 40)]]),
    )
    labels = torch.zeros(1, dtype=torch.long, device=device)
    arguments, offset = (full_canvas.to(device), labels, logits, (40, 50)), (1.25, -2.5)
    expected = logits_to_rle(logits, (40, 50), offset=offset)
    assert_same_rle(fuse_masks_rle(*arguments, offset=offset), expected)
    assert torch.equal(fuse_masks(*arguments, offset=offset), expected.decode())


def test_box_selects_pixels_by_center(backend, device):
    inf, nan = math.inf, math.nan
    boxes = [
        [1.5, 2.5, 4.5, 6.6],
        [1.51, -9, 99, 1],
        [-inf, -inf, inf, inf],
        [5, 5, 2, 9],
        [nan, 0, 9, 9],
        [20, 0, 30, 9],
    ]
    rle = logits_to_rle(torch.ones(6, 2, 3, device=device), (8, 10), boxes=torch.tensor(boxes, device=device))
    assert rle.boxes().tolist() == [[1, 2, 4, 7], [2, 0, 10, 1], [0, 0, 10, 8], *[[0] * 4] * 3]
    assert rle.areas().tolist() == [15, 8, 80, 0, 0, 0]


def test_matches_reference_within_boxes(backend, device):
    boxes = torch.rand(6, 4) * 50 + torch.tensor([-10, -10, 30, 30])
    assert_matches_reference(device, torch.randn(6, 18, 19), (70, 75), make_strided(boxes))


def test_non_finite_logits(backend, device):
    logits = torch.tensor([math.inf, -math.inf, math.nan])[:, None, None].expand(3, 4, 4)
    assert logits_to_rle(logits.to(device), (9, 9)).areas().tolist() == [81, 0, 0]


@pytest.mark.parametrize(("count", "size"), [(0, (8, 8)), (2, (0, 8)), (2, (8, 0))])
def test_empty_inputs(backend, device, count, size):
    logits = torch.ones(count, 2, 2, device=device)
    assert logits_to_rle(logits, size).decode().shape == logits_to_masks(logits, size).shape == (count, *size)


@on_kernels_with_deep_triton
@pytest.mark.quick_interpreted_cases(0)
def test_opcheck_and_compile(backend, device):
    logits, boxes = torch.randn(1, 3, 4, device=device), torch.tensor([[1, 0, 6, 5]], device=device)
    assert_traceable(
        lambda *args: logits_to_masks(args[0], (6, 8), offset=(0.5, 0), boxes=args[1]), logits, boxes
    )


def test_result_is_independent_of_thread_count(two_threads):
    assert_matches_reference("cpu", torch.randn(12, 50, 70), (200, 280), threshold=1)


def test_peak_memory_excludes_dense_masks():
    setup = """
    from tests.generators import make_stars
    contours, scores = make_stars(20, (8000, 8000), points=36), torch.rand(20)
    logits = torch.nn.functional.interpolate(torch.randn(20, 1, 5, 5), (2000, 2000), mode="bilinear")[:, 0]
    """
    work = """
    masks = cpseg_fast.rasterize_rle(contours, (8000, 8000))
    kept = masks[cpseg_fast.mask_nms(masks, scores)].to_coco()
    assert kept and len(cpseg_fast.logits_to_rle(logits, (8000, 8000)).to_coco()) == 20
    """
    assert measure_peak_megabytes(setup, work) < 60


@pytest.mark.parametrize(
    ("overrides", "error_type"),
    [
        ({"logits": torch.zeros(2, 1, 4, 4)}, ValueError),
        ({"logits": torch.zeros(2, 4, 4, dtype=torch.bool)}, TypeError),
        ({"size": (8, 8, 3)}, ValueError),
        ({"boxes": torch.zeros(3, 4)}, ValueError),
        ({"scale": (-1, 1)}, ValueError),
        ({"offset": 2.5}, TypeError),
        ({"offset": (0, math.nan)}, ValueError),
        ({"threshold": None}, TypeError),
    ],
)
@pytest.mark.parametrize("op", [logits_to_rle, logits_to_masks])
def test_invalid_arguments_raise(op, overrides, error_type):
    with pytest.raises(error_type, match=next(iter(overrides))):
        op(**{"logits": torch.zeros(2, 4, 4), "size": (8, 8)} | overrides)
