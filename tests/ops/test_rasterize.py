import math

import pytest
import torch
from hypothesis import given, settings

from cpseg_fast import Polygons, rasterize, rasterize_rle, reference, use_backend
from tests.assertions import assert_same_rle, assert_traceable, parametrize_kernel_backends
from tests.generators import (
    decode_counts,
    make_blobs,
    make_degenerate_segmentations,
    make_rectangle,
    make_stars,
    make_strided,
    segmentations,
    sizes,
)


def assert_matches_reference(shapes, size, device):
    expected = reference.rasterize_rle(shapes, size)
    rle, masks = rasterize_rle(shapes.to(device), size), rasterize(shapes.to(device), size)
    assert rle.device.type == masks.device.type == device.type
    assert masks.dtype == torch.bool and masks.is_contiguous()
    assert_same_rle(rle, expected)
    assert torch.equal(masks.cpu(), expected.decode())


def assert_matches_coco(coco, shapes, size):
    expected = [coco.merge(coco.frPyObjects(parts, *size)) for parts in shapes]
    polygons = Polygons.from_coco(shapes)
    assert rasterize_rle(polygons, size).to_coco() == decode_counts(expected)
    assert (rasterize(polygons, size).permute(1, 2, 0).numpy() == coco.decode(expected)).all()


@pytest.mark.parametrize("backend_name", ["reference", "cpu"])
@pytest.mark.parametrize("size", [(1, 1), (7, 90), (64, 48), (301, 403)])
def test_matches_pycocotools_on_degenerate_polygons(coco, backend_name, size):
    with use_backend(backend_name):
        assert_matches_coco(coco, make_degenerate_segmentations(300, size), size)


@pytest.mark.deep
def test_matches_pycocotools_on_many_polygons(coco):
    for seed in range(100):
        size = (13 + 7 * seed, 700 - 5 * seed)
        shapes = make_degenerate_segmentations(1000, size, seed)
        expected = decode_counts(coco.merge(coco.frPyObjects(parts, *size)) for parts in shapes)
        assert rasterize_rle(Polygons.from_coco(shapes), size).to_coco() == expected


@given(segmentations, sizes)
@settings(max_examples=200)
def test_matches_pycocotools_on_any_polygons(coco, shapes, size):
    assert_matches_coco(coco, shapes, size)


@pytest.mark.parametrize("size", [(1, 1), (5, 131), (70, 33), (48, 64)])
@pytest.mark.quick_interpreted_cases(0)
def test_matches_reference(backend, device, size):
    assert_matches_reference(Polygons.from_coco(make_degenerate_segmentations(24, size)), size, device)


@given(segmentations, sizes)
@settings(max_examples=10)
def test_matches_reference_on_any_polygons(backend, device, shapes, size):
    assert_matches_reference(Polygons.from_coco(shapes), size, device)


def test_known_values(backend, device):
    masks = rasterize(Polygons.from_coco([[make_rectangle(0, 0, 9, 9)]]).to(device), (12, 12))
    assert masks.sum() == masks[0, :9, :9].sum() == 81


def test_coordinates_are_rounded_from_float64(backend, device):
    # 12.5 - 1e-9 is left of the center of column 12, but rounds to 12.5 in float32.
    shapes = Polygons.from_coco([[make_rectangle(0, 0, x, 1)] for x in (12.5 - 1e-9, 12.5)])
    assert rasterize_rle(shapes.to(device), (1, 20)).areas().tolist() == [12, 13]


def test_parts_are_unioned_in_any_order(backend, device):
    a, b, overlapping = make_rectangle(1, 1, 4, 4), make_rectangle(10, 2, 14, 6), make_rectangle(2, 2, 5, 5)
    shapes = Polygons.from_coco([[a, b], [b, a], [a, overlapping], [a, a]])
    assert rasterize(shapes.to(device), (8, 16)).sum((1, 2)).tolist() == [25, 25, 14, 9]


@pytest.mark.quick_interpreted_cases(0)
def test_holes_and_islands_are_preserved(backend, device):
    masks = torch.cat([make_blobs(4, (37, 45)), torch.rand(1, 37, 45) < 0.5])
    shapes = Polygons.from_masks(masks)
    assert shapes.holes.any()
    assert torch.equal(rasterize(shapes.to(device), (37, 45)).cpu(), masks)
    assert_same_rle(rasterize_rle(shapes.to(device), (37, 45)), reference.encode_rle(masks))


def test_runs_merge_across_columns(backend, device):
    shapes = Polygons.from_coco([[make_rectangle(-5, -5, 50, 50)], [make_rectangle(2, 0, 5, 10)]])
    assert rasterize_rle(shapes.to(device), (10, 8)).bounds.tolist() == [0, 80, 20, 50]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int32])
def test_any_dtype_and_strides(backend, device, dtype):
    assert_matches_reference(make_strided(make_stars(4, (30, 40)).to(dtype)), (30, 40), device)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_non_finite_contour_is_empty(backend, device, value):
    contours = make_stars(3, (20, 20))
    expected = reference.rasterize(contours, (20, 20))
    contours[1, 3, 1], expected[1] = value, False
    assert torch.equal(rasterize(contours.to(device), (20, 20)).cpu(), expected)
    assert_same_rle(rasterize_rle(contours.to(device), (20, 20)), reference.encode_rle(expected))


def test_out_of_range_coordinates_are_clamped(backend, device):
    def make_shapes(far):
        return Polygons.from_coco(
            [
                [make_rectangle(-far, -far, far, far)],
                [[3, 2, far, far, 1, far]],
                [[far, 0, far, 9, 2 * far, 5]],
            ]
        )

    rle = rasterize_rle(make_shapes(1e300).to(device), (16, 24))
    assert_same_rle(rle, reference.rasterize_rle(make_shapes(1 << 20), (16, 24)))
    assert rle.areas()[[0, 2]].tolist() == [16 * 24, 0]


def test_degenerate_shapes(backend, device):
    shapes = Polygons.from_coco(
        [[], [[1, 1, 5, 5]], [[3, 3] * 3], [[0, 0, 4, 4, 8, 8]], [make_rectangle(2, 3, 3, 4)]]
    )
    assert rasterize(shapes.to(device), (9, 9)).sum((1, 2)).tolist() == [0, 0, 0, 0, 1]
    assert_matches_reference(shapes, (9, 9), device)


@pytest.mark.parametrize(
    ("count", "points", "size"), [(0, 5, (4, 6)), (2, 0, (4, 6)), (2, 5, (0, 6)), (2, 5, (4, 0))]
)
def test_empty_inputs(backend, device, count, points, size):
    contours = torch.rand(count, points, 2, device=device) * 4
    assert torch.equal(rasterize(contours, size).cpu(), torch.zeros(count, *size, dtype=torch.bool))
    assert rasterize_rle(contours, size).areas().tolist() == [0] * count


@pytest.mark.quick_interpreted_cases(0)
def test_vertex_and_crossing_counts_are_unlimited(backend, device):
    assert_matches_reference(make_stars(1, (40, 40), points=10_000), (40, 40), device)


@pytest.mark.quick_interpreted_cases(0)
def test_instance_count_is_unlimited(backend, device):
    count = 40 if backend == "triton" and device.type == "cpu" else 300  # the interpreter is slow
    assert_matches_reference(make_stars(count, (12, 12), points=4), (12, 12), device)


def test_rle_positions_exceed_32_bits(backend, device):
    side = 1 << 20
    shapes = Polygons.from_coco([[make_rectangle(side - 4, side - 3, side - 1, side)]])
    rle = rasterize_rle(shapes.to(device), (side, side))
    assert rle.bounds.tolist() == [(side - k) * side + row for k in (3, 2, 1) for row in (-3, 0)]


def test_dense_offsets_exceed_32_bits(backend, device):
    if backend != "cpu" and device.type == "cpu":
        pytest.skip("takes minutes without compiled kernels")
    side = 1 << 15
    shapes = Polygons.from_coco([[], [], [make_rectangle(side - 2, side - 2, side, side)]])
    masks = rasterize(shapes.to(device), (side, side))
    assert masks[2, -3:, -3:].sum() == 4 and not masks[0, -3:].any()


def test_result_is_independent_of_thread_count(two_threads):
    assert_matches_reference(make_stars(200, (60, 80)), (60, 80), torch.device("cpu"))


@parametrize_kernel_backends
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.quick_interpreted_cases(0)
def test_opcheck_and_compile(backend, device, dtype):
    assert_traceable(
        lambda contours: rasterize(contours, (12, 20)), make_stars(2, (12, 20)).to(device, dtype)
    )


@pytest.mark.parametrize("op", [rasterize, rasterize_rle])
@pytest.mark.parametrize(
    ("shapes", "size", "error_type", "message"),
    [
        ([[0, 0, 1, 1, 2, 0]], (4, 4), TypeError, "shapes must be Polygons or a tensor"),
        (torch.zeros(2, 5, 3), (4, 4), ValueError, r"shapes must have shape \[N, K, 2\]"),
        (torch.zeros(2, 5, 2, dtype=torch.bool), (4, 4), TypeError, "shapes must be"),
        (torch.zeros(2, 5, 2), 4, TypeError, r"size must be \(height, width\)"),
        (torch.zeros(2, 5, 2), (4, -1), ValueError, "size must be from 0"),
        (torch.zeros(2, 5, 2), (4, 1 << 21), ValueError, "size must be from 0 to 1048576"),
        (torch.zeros(2, 5, 2), (4, 4.5), TypeError, "size must be an integer"),
    ],
)
def test_invalid_arguments_raise(op, shapes, size, error_type, message):
    with pytest.raises(error_type, match=message):
        op(shapes, size)
