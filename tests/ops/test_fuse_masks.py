import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from cpseg_fast import Polygons, fuse_masks, fuse_masks_rle, reference
from tests.assertions import assert_same_rle, assert_traceable, parametrize_kernel_backends
from tests.generators import make_degenerate_segmentations, make_rectangle, make_stars, make_strided, sizes


def make_inputs(size, map_size, count=5):
    return make_stars(count, size), torch.arange(count) % 3, torch.randn(3, *map_size)


def fuse_dense_and_rle(device, contours, labels, semantic, size, **options):
    """Assert that both ops produce the same masks, and return the dense masks on the CPU."""
    arguments = (contours.to(device), labels.to(device), semantic.to(device), size)
    masks = fuse_masks(*arguments, **options).cpu()
    assert_same_rle(fuse_masks_rle(*arguments, **options), reference.encode_rle(masks))
    return masks


def assert_matches_reference(device, *arguments, **options):
    assert torch.equal(
        fuse_dense_and_rle(device, *arguments, **options), reference.fuse_masks(*arguments, **options)
    )


@pytest.mark.parametrize("map_size", [(24, 32), (17, 51), (96, 128), (200, 300), (1, 1)])
def test_reference_sampling_matches_interpolate(map_size):
    contours, labels, semantic = make_inputs((96, 128), map_size, count=20)
    logits = F.interpolate(semantic[None], (96, 128), mode="bilinear", align_corners=False)[0, labels]
    expected = reference.rasterize(contours, (96, 128)) & (logits > 0.1)
    differs = reference.fuse_masks(contours, labels, semantic, (96, 128), threshold=0.1) != expected
    assert not (differs & ((logits - 0.1).abs() > 1e-4)).any()


@pytest.mark.parametrize(
    ("size", "map_size"),
    [((72, 100), (18, 25)), ((140, 37), (31, 5)), ((40, 50), (40, 50)), ((20, 30), (70, 90))],
)
def test_matches_reference(backend, device, size, map_size):
    assert_matches_reference(device, *make_inputs(size, map_size), size, threshold=-0.2)


@given(sizes, sizes, st.none() | st.tuples(st.floats(0.05, 3), st.floats(0.05, 3)), st.integers(0, 99))
@settings(max_examples=10)
@pytest.mark.quick_interpreted_cases(0)
def test_matches_reference_at_any_scale(backend, device, size, map_size, scale, seed):
    shapes = Polygons.from_coco(make_degenerate_segmentations(3, size, seed))
    assert_matches_reference(device, shapes, torch.arange(3), torch.randn(3, *map_size), size, scale=scale)


def test_scale_excludes_padding(backend, device):
    # The sign changes at cell 2, which is pixel 8 at scale 0.25, independent of the map's padded width.
    semantic = torch.tensor([1.0, 1, -1, -1, -1, -1, -1]).expand(1, 3, 7)
    full_canvas = Polygons.from_coco([[make_rectangle(0, 0, 12, 6)]])
    masks = fuse_dense_and_rle(device, full_canvas, torch.tensor([0]), semantic, (6, 12), scale=(0.25, 0.25))
    assert torch.equal(masks[0], (torch.arange(12) < 8).expand(6, 12))


@pytest.mark.parametrize(("threshold", "area"), [(0.7, 0), (0.69, 130 * 9)])
def test_threshold_is_strict(backend, device, threshold, area):
    full_canvas = Polygons.from_coco([[make_rectangle(0, 0, 9, 130)]])
    masks = fuse_dense_and_rle(
        device, full_canvas, torch.tensor([0]), torch.full((1, 7, 4), 0.7), (130, 9), threshold=threshold
    )
    assert masks.sum() == area


def test_min_size_uses_unclipped_box(backend, device):
    shapes = Polygons.from_coco(
        [[make_rectangle(0, 0, 3, 9)], [make_rectangle(0, 0, 4, 4)], [make_rectangle(-9, 0, 2, 9)]]
    )
    masks = fuse_dense_and_rle(
        device, shapes, torch.zeros(3, dtype=torch.long), -torch.ones(1, 4, 4), (10, 10), min_size=4
    )
    assert masks.sum((1, 2)).tolist() == [27, 0, 0]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_any_floating_point_dtype(backend, device, dtype):
    contours, labels, semantic = make_inputs((40, 90), (10, 23))
    assert_matches_reference(device, contours, labels.int(), semantic.to(dtype), (40, 90))


def test_any_strides(backend, device):
    contours, labels, semantic = (tensor.to(device) for tensor in make_inputs((40, 90), (10, 23)))
    expected = fuse_dense_and_rle(device, contours, labels, semantic, (40, 90))
    assert torch.equal(
        fuse_dense_and_rle(
            device, make_strided(contours), make_strided(labels), make_strided(semantic), (40, 90)
        ),
        expected,
    )


@pytest.mark.parametrize(
    ("value", "is_foreground"), [(math.inf, True), (-math.inf, False), (math.nan, False)]
)
def test_non_finite_logits(backend, device, value, is_foreground):
    contours, labels, semantic = make_inputs((20, 24), (5, 6))
    masks = fuse_dense_and_rle(device, contours, labels, torch.full_like(semantic, value), (20, 24))
    assert torch.equal(masks, reference.rasterize(contours, (20, 24)) & is_foreground)


def test_non_finite_contour_is_empty(backend, device):
    contours, labels, semantic = make_inputs((20, 24), (5, 6))
    contours[0, 0, 0], contours[1, 2, 1] = math.nan, math.inf
    masks = fuse_dense_and_rle(device, contours, labels, semantic.abs(), (20, 24), min_size=2)
    assert not masks[:2].any() and masks[2:].any()


def test_no_detections(backend, device):
    assert fuse_dense_and_rle(device, *make_inputs((8, 9), (2, 2), count=0), (8, 9)).shape == (0, 8, 9)


def test_rle_positions_exceed_32_bits(backend, device):
    if backend == "reference":
        pytest.skip("the reference would allocate dense masks")
    side = 1 << 17
    shapes = Polygons.from_coco([[make_rectangle(side - 8, side - 8, side, side)]]).to(device)
    semantic = torch.ones(1, 4, 4, device=device)
    rle = fuse_masks_rle(shapes, torch.tensor([0], device=device), semantic, (side, side))
    assert rle.boxes().tolist() == [[side - 8, side - 8, side, side]] and rle.areas().tolist() == [64]


def test_result_is_independent_of_thread_count(two_threads):
    assert_matches_reference("cpu", *make_inputs((150, 200), (38, 50), count=100), (150, 200))


@parametrize_kernel_backends
@pytest.mark.quick_interpreted_cases(0)
def test_opcheck_and_compile(backend, device):
    arguments = (tensor.to(device) for tensor in make_inputs((12, 20), (3, 5), count=2))
    assert_traceable(
        lambda *tensors: fuse_masks(*tensors, (12, 20), scale=(0.25, 0.2), min_size=1), *arguments
    )


@pytest.mark.parametrize("op", [fuse_masks, fuse_masks_rle])
@pytest.mark.parametrize("label", [-1, 3])
def test_label_out_of_range_raises_on_cpu(backend, device, op, label):
    if device.type != "cpu":
        pytest.skip("the range check would synchronize a GPU")
    contours, _, semantic = make_inputs((8, 8), (2, 2), count=1)
    with pytest.raises(ValueError, match=rf"labels must be in \[0, 3\), but contains {label}"):
        op(contours, torch.tensor([label]), semantic, (8, 8))


@pytest.mark.parametrize("op", [fuse_masks, fuse_masks_rle])
@pytest.mark.parametrize(
    ("overrides", "error_type"),
    [
        ({"contours": torch.zeros(5, 12)}, ValueError),
        ({"labels": torch.zeros(4, dtype=torch.long)}, ValueError),
        ({"labels": torch.zeros(5)}, TypeError),
        ({"labels": torch.zeros(5, dtype=torch.long, device="meta")}, ValueError),
        ({"semantic": torch.zeros(1, 3, 2, 2)}, ValueError),
        ({"semantic": torch.zeros(3, 0, 2)}, ValueError),
        ({"semantic": torch.zeros(3, 2, 2, dtype=torch.long)}, TypeError),
        ({"scale": 0.25}, TypeError),
        ({"scale": (0.25, 0)}, ValueError),
        ({"threshold": math.nan}, ValueError),
        ({"min_size": -1}, ValueError),
    ],
)
def test_invalid_arguments_raise(op, overrides, error_type):
    arguments = dict(zip(("contours", "labels", "semantic"), make_inputs((8, 8), (2, 2)), strict=True))
    with pytest.raises(error_type, match=next(iter(overrides))):
        op(**arguments | overrides, size=(8, 8))
