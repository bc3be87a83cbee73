import math
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cpseg_fast import Polygons, encode_rle, rasterize
from tests.generators import (
    make_blobs,
    make_degenerate_segmentations,
    make_rectangle,
    make_stars,
    mask_batches,
)


def assert_same_polygons(a, b):
    torch.testing.assert_close(a.get_tensors(), b.get_tensors(), rtol=0, atol=0)


def test_properties_match_shapely():
    shapely = pytest.importorskip("shapely")
    contours = make_stars(20, (100, 100)).double()
    shapes = [
        [a.flatten().tolist(), (b + 500).flip(0).flatten().tolist()] for a, b in contours.view(10, 2, -1, 2)
    ]
    expected = [
        shapely.MultiPolygon([shapely.Polygon(np.reshape(p, (-1, 2))) for p in parts]) for parts in shapes
    ]
    polygons = Polygons.from_coco(shapes)
    np.testing.assert_allclose(polygons.boxes(), shapely.bounds(expected))
    np.testing.assert_allclose(polygons.areas(), shapely.area(expected))
    np.testing.assert_allclose(polygons.centroids(), shapely.get_coordinates(shapely.centroid(expected)))


@given(mask_batches())
def test_from_masks_preserves_pixels_and_properties(masks):
    polygons = Polygons.from_masks(masks)
    assert torch.equal(rasterize(polygons, masks.shape[1:]), masks)
    assert polygons.areas().tolist() == masks.sum((1, 2)).tolist()
    assert polygons.boxes().tolist() == encode_rle(masks).boxes().tolist()
    means = [(mask.nonzero().flip(1).double() + 0.5).mean(0).nan_to_num() for mask in masks]
    torch.testing.assert_close(polygons.centroids(), torch.stack(means))


@given(st.integers(0, 1000))
def test_pytorch_properties_match_native_properties(seed):
    """Points with requires_grad=True use the PyTorch implementation, as points on a GPU do."""
    shapes = [*make_degenerate_segmentations(6, (30, 30), seed), [], [[0, 0, 1, math.nan, 2, 0]]]
    polygons = Polygons.cat(
        [Polygons.from_coco(shapes), Polygons.from_masks(make_blobs(2, (20, 20), seed=seed))]
    )
    differentiable = replace(polygons, points=polygons.points.clone().requires_grad_())
    for compute_property in (Polygons.boxes, Polygons.areas, Polygons.centroids):
        assert compute_property(differentiable).requires_grad
        torch.testing.assert_close(compute_property(differentiable), compute_property(polygons))


@pytest.mark.parametrize("value", [3e6, -3e6, 1e308, math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("index", range(6))
def test_large_coordinate_is_clamped_and_non_finite_instance_is_empty(value, index):
    unclamped, clamped = ([1.0, 2, 9, 3, 5, 8] for _ in range(2))
    unclamped[index], clamped[index] = value, math.copysign(1 << 20, value)
    polygons = Polygons.from_coco([[unclamped], [clamped] if math.isfinite(value) else []])
    for compute_property in (Polygons.boxes, Polygons.areas, Polygons.centroids):
        assert torch.equal(*compute_property(polygons))


def test_from_masks_traces_outline_and_hole_with_four_vertices():
    ring = torch.ones(1, 5, 5, dtype=torch.uint8)
    ring[0, 1:4, 1:4] = 0
    polygons = Polygons.from_masks(ring)
    assert polygons.holes.tolist() == [False, True] and polygons.part_starts.tolist() == [0, 4, 8]


def test_from_coco_accepts_polygons_and_rles_of_different_sizes():
    a, b = make_blobs(1, (20, 30)), make_blobs(1, (9, 7))
    square = [np.array(make_rectangle(0, 0, 3, 3))]
    entries = [
        encode_rle(a).to_coco()[0],
        square,
        encode_rle(b).to_coco()[0],
        {"size": [2, 2], "counts": [1, 3]},
    ]
    assert Polygons.from_coco(entries).areas().tolist() == [a.sum(), 9, b.sum(), 3]


def test_parts_with_fewer_than_three_vertices_are_dropped():
    polygons = Polygons.from_coco([[], [[]], [[1, 2], make_rectangle(0, 0, 2, 2), [5, 5, 9, 9]]])
    assert polygons.instance_starts.tolist() == [0, 0, 0, 1]
    assert polygons.boxes().tolist() == [[0] * 4, [0] * 4, [0, 0, 2, 2]]


def test_properties_of_zero_area_instances():
    collinear = [0.1, 0.3, 0.2, 0.6, 0.9, 2.7]
    polygons = Polygons.from_coco([[collinear], [[0, 0, 1, math.inf, 2, 0]], []])
    assert polygons.is_empty().tolist() == [False, True, True]
    assert polygons.areas().tolist() == pytest.approx([0, 0, 0])
    assert polygons.centroids().flatten().tolist() == pytest.approx([0.4, 1.2, 0, 0, 0, 0])


@pytest.mark.parametrize("shapes", [[], [[]]])
def test_properties_of_empty_input(shapes):
    polygons, n = Polygons.from_coco(shapes), len(shapes)
    assert (polygons.boxes().shape, polygons.areas().shape, polygons.centroids().shape) == (
        (n, 4),
        (n,),
        (n, 2),
    )


def test_indexing_concatenation_and_pickling():
    shapes = [*make_degenerate_segmentations(5, (9, 9)), []]
    polygons = Polygons.from_coco(shapes)
    assert_same_polygons(polygons[[5, 3, 3]], Polygons.from_coco([shapes[5], shapes[3], shapes[3]]))
    for index in (slice(1, 3), slice(4, 2), slice(-2, 99), slice(None, None, 2), slice(None, None, -1)):
        assert_same_polygons(polygons[index], Polygons.from_coco(shapes[index]))
    assert len(pickle.dumps(Polygons.cat([polygons] * 99)[0])) < 2 * len(pickle.dumps(polygons[0]))
    assert_same_polygons(polygons[torch.arange(6) == 2], polygons[-4])
    assert_same_polygons(Polygons.cat(list(polygons)), polygons)
    assert_same_polygons(pickle.loads(pickle.dumps(polygons)).to("cpu"), polygons)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (None, "a segmentation must be a list of polygons or an RLE dict, not None"),
        ("0,0,1,1,2,0", "a segmentation must be .*, not str"),
        ([0, 0, 1, 1, 2, 0], "a polygon must be a list"),
        ([[[0, 0], [1, 1], [2, 0]]], "coordinates must be numbers, not list"),
        ([[0, 0, 1, None, 2, 0]], "coordinates must be numbers, not None"),
        ([[0, 0, 1, 1, 2, 0, 3]], "odd number of coordinates, 7"),
    ],
)
def test_malformed_entry_raises_with_index(entry, message):
    with pytest.raises(ValueError, match=f"entry 1: .*{message}"):
        Polygons.from_coco([[], entry])


def test_directly_constructed_tensors_are_validated():
    polygons = Polygons.from_coco([[make_rectangle(0, 0, 2, 2)]])
    with pytest.raises(TypeError, match="points must be"):
        replace(polygons, points=polygons.points.float())
    with pytest.raises(ValueError, match="part_starts must be non-decreasing from 0 to 4"):
        rasterize(replace(polygons, part_starts=torch.tensor([0, 99])), (4, 4))
    assert rasterize(replace(polygons, points=polygons.points.T.contiguous().T), (4, 4)).sum() == 4
