import numpy as np
import pytest
import shapely
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cpseg_fast import Polygons, rasterize
from cpseg_fast.data.cropping import crop_polygons, resize_and_flip
from cpseg_fast.data.images import resize_image

seeds = st.integers(0, 2**32)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(seeds)
def test_clipped_areas_equal_shapely(seed):
    rng = np.random.default_rng(seed)
    angles = np.linspace(0, 2 * np.pi, 12, endpoint=False)
    stars = np.stack([np.sin(angles), np.cos(angles)], 1) * rng.uniform(1, 20, (6, 12, 1))
    corners = rng.uniform(-30, 10, (6, 2))
    boxes = np.hstack([corners, corners + rng.uniform(1, 40, (6, 2))])
    index, matrices = rng.integers(6, size=6), rng.uniform(-2, 2, (6, 2, 3))
    polygons = Polygons.from_coco([[star.ravel().tolist()] for star in stars])
    clipped, rows, full_areas = crop_polygons(polygons, index, matrices, boxes)
    shapes = shapely.polygons(stars[index] @ matrices[..., :2].swapaxes(1, 2) + matrices[:, None, :, 2])
    areas = np.zeros(6)
    areas[rows] = clipped.areas()
    assert areas == pytest.approx(shapely.area(shapely.intersection(shapes, shapely.box(*boxes.T))), abs=1e-9)
    assert full_areas == pytest.approx(shapely.area(shapes)[rows])


@settings(max_examples=40, deadline=None, derandomize=True)
@given(seeds)
def test_clipping_preserves_inside_pixels_with_parts_and_holes(seed):
    rng = np.random.default_rng(seed)
    masks = torch.from_numpy(rng.random((3, 12, 12)) < [[[0.0]], [[0.3]], [[0.8]]])
    x0, y0, x1, y1 = *rng.integers(0, 6, 2), *rng.integers(6, 13, 2)
    expected = torch.zeros_like(masks)
    expected[:, y0:y1, x0:x1] = masks[:, y0:y1, x0:x1]
    matrices, boxes = np.tile(np.eye(2, 3), (3, 1, 1)), np.tile([x0, y0, x1, y1], (3, 1))
    clipped, rows, _ = crop_polygons(Polygons.from_masks(masks), np.arange(3), matrices, boxes)
    actual = torch.zeros_like(masks)
    actual[rows] = rasterize(clipped, (12, 12))
    assert torch.equal(actual, expected) and 0 not in rows


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.integers(2, 50), min_size=4, max_size=4), st.booleans(), st.booleans())
def test_resize_and_flip_equals_pytorch(sides, flip_x, flip_y):
    pixels, size = torch.rand(60, 60, 2).permute(2, 0, 1)[:, : sides[0], : sides[1]], tuple(sides[2:])
    expected = resize_image(pixels, size).flip([2] * flip_x + [1] * flip_y)
    torch.testing.assert_close(resize_and_flip(pixels, size, flip_x, flip_y), expected, atol=2e-5, rtol=0)
