from itertools import takewhile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cpseg_fast import Polygons, extreme_points, octagon, suppress_ghosts
from tests.generators import make_rectangle, segmentations


def find_extreme_points_by_traversal(parts):
    """For each side of the box, traverse the ring in both directions from the first vertex on that side."""
    rings = [np.reshape(part, (-1, 2)).astype(float) for part in parts]
    vertices, points = np.concatenate(rings), []
    for axis, reduce in [(1, min), (0, min), (1, max), (0, max)]:
        side, tolerance = reduce(vertices[:, axis]), 0.02 * np.ptp(vertices[:, axis])
        ring = next(ring for ring in rings if side in ring[:, axis])
        ring = np.roll(ring, -ring[:, axis].tolist().index(side), 0)
        steps = [(abs(point[axis] - side) <= tolerance, point[1 - axis]) for point in ring]
        run = [
            coordinate
            for direction in (steps, steps[::-1])
            for _, coordinate in takewhile(lambda step: step[0], direction)
        ]
        midpoint = (min(run) + max(run)) / 2
        points.append([midpoint, side] if axis else [side, midpoint])
    return points


def test_extreme_point_is_midpoint_of_flat_side_or_corner():
    outline = [0, 100, 0, 1, 30, 0, 60, 2, 80, 3, 100, 50, 20, 90]  # 2 is within 2% of the top, and 3 is not
    points = extreme_points(Polygons.from_coco([[make_rectangle(2, 4, 8, 20)], [outline]]))
    assert points.tolist() == [[[5, 4], [2, 12], [5, 20], [8, 12]], [[30, 0], [0, 50.5], [0, 100], [100, 50]]]


def test_separate_runs_are_not_joined():
    u_shape = [0, 0, 2, 0, 2, 8, 8, 8, 8, 0, 10, 0, 10, 10, 0, 10]
    two_squares = [make_rectangle(0, 0, 2, 2), make_rectangle(6, 0, 8, 2)]
    assert extreme_points(Polygons.from_coco([[u_shape], two_squares]))[:, 0].tolist() == [[1, 0], [1, 0]]


@given(segmentations)
def test_extreme_points_match_ring_traversal(instances):
    assert extreme_points(Polygons.from_coco(instances)).tolist() == [
        find_extreme_points_by_traversal(parts) for parts in instances
    ]


def test_empty_instances_return_zeros():
    contours = torch.tensor([[[1, 1], [torch.nan, 5], [3, 3]]])
    assert not extreme_points(contours).any() and extreme_points(contours[:0]).shape == (0, 4, 2)
    assert extreme_points(Polygons.from_coco([[], []])).tolist() == [[[0, 0]] * 4] * 2
    points = extreme_points(Polygons.from_coco([[], [make_rectangle(2, 2, 4, 4)], []]))
    assert points.flatten(1).any(1).tolist() == [False, True, False]


def test_octagon_known_values():
    points = torch.tensor([[[8, 0], [0, 0], [15, 8], [16, 4]]])  # a box of 16 by 8
    assert octagon(points)[0].tolist() == [
        [10, 0],
        [6, 0],
        [0, 0],
        [0, 1],
        [13, 8],
        [16, 8],
        [16, 5],
        [16, 3],
    ]
    assert torch.autograd.gradcheck(octagon, (points + torch.rand(1, 4, 2).double() / 4).requires_grad_())
    assert octagon(points[:0]).shape == (0, 8, 2)


@given(segmentations)
def test_octagon_is_convex_and_spans_bounding_box(instances):
    shapely = pytest.importorskip("shapely")
    polygons = Polygons.from_coco(instances)
    for contour, box in zip(octagon(extreme_points(polygons)), polygons.boxes(), strict=True):
        shape = shapely.Polygon(contour.tolist())
        assert shape.bounds == tuple(box.tolist()) and shape.area == pytest.approx(shape.convex_hull.area)


def test_ghost_box_score_is_halved():
    boxes = torch.tensor([[0, 0, 30, 10], [0, 0, 10, 10], [10, 0, 20, 10], [20, 0, 30, 10]])
    labels = torch.zeros(4, dtype=torch.int64)
    assert suppress_ghosts(boxes, torch.tensor([0.5, 0.5, 0.5, 0.75]), labels).tolist() == [
        0.25,
        0.5,
        0.5,
        0.75,
    ]
    assert suppress_ghosts(boxes, torch.full((4,), 0.5), labels)[0] == 0.5  # the 3x threshold is strict
    assert suppress_ghosts(boxes, torch.tensor([0.5, 0.5, 0.5, 0.75]), torch.tensor([0, 0, 1, 0]))[0] == 0.5


@given(st.integers(0, 40) | st.just(1500), st.sampled_from([torch.float32, torch.bfloat16]))
@settings(max_examples=20)
def test_suppress_ghosts_matches_numpy_loop(count, dtype):
    torch.manual_seed(count)
    boxes = torch.randint(6, (count, 2, 2)).sort(1).values.flatten(1)
    scores, labels = torch.randint(1, 17, (count,)) / 16, torch.randint(2 + count // 20, (count,))
    b, s, c = boxes.numpy(), scores.numpy(), labels.numpy()
    enclosed_scores = [
        s[(b[:, :2] >= b[i, :2]).all(1) & (b[:, 2:] <= b[i, 2:]).all(1) & (c == c[i])].sum() - s[i]
        for i in range(count)
    ]
    expected = torch.tensor(np.where(enclosed_scores > 3 * s, s / 2, s), dtype=dtype)
    assert torch.equal(suppress_ghosts(boxes, scores.to(dtype), labels), expected)


def test_invalid_arguments_raise():
    with pytest.raises(TypeError, match="polygons"):
        extreme_points([[0, 0, 1, 1, 2, 0]])
    with pytest.raises(ValueError, match="points"):
        octagon(torch.zeros(3, 8))
    with pytest.raises(ValueError, match="scores"):
        suppress_ghosts(torch.zeros(3, 4), torch.zeros(2), torch.zeros(3).long())


def test_extreme_points_have_no_host_sync():
    assert extreme_points(torch.zeros(3, 5, 2, device="meta")).shape == (3, 4, 2)
