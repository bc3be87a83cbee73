"""ExtremeNet's geometry functions, in plain PyTorch on every backend."""

import math

import torch
from torch import Tensor

from cpseg_fast.checks import FLOAT_DTYPES, INTEGER_DTYPES, NUMERIC_DTYPES, check_tensor
from cpseg_fast.structures import Polygons, ragged
from cpseg_fast.structures.polygons import as_polygons

_SIDE_TOLERANCE = 0.02  # Maximum distance from a side, as a fraction of the box's height or width.
_MAX_PAIRS_PER_CHUNK = 1 << 20


def extreme_points(polygons: Polygons | Tensor) -> Tensor:
    """Compute the top, left, bottom and right extreme points of each instance.

    Args:
        polygons: `Polygons` with N instances, or a tensor `[N,K,2]` of contours.

    Returns:
        Float64 tensor `[N,4,2]` of `(x, y)` points, each on its side of the bounding box. An empty instance
        yields zeros.

    Raises:
        TypeError: If `polygons` is neither `Polygons` nor a numeric tensor.
        ValueError: If a tensor does not have shape `[N,K,2]`.

    Example:
        >>> cpseg_fast.extreme_points(torch.tensor([[[0, 0], [8, 0], [8, 4], [0, 4]]])).tolist()
        [[[4.0, 0.0], [0.0, 2.0], [4.0, 4.0], [8.0, 2.0]]]
    """
    polygons = as_polygons("polygons", polygons)
    points, boxes = polygons.sanitize_points(), polygons.boxes()
    if not len(points):
        return boxes.new_zeros(len(boxes), 4, 2)
    instance = ragged.get_group_indices(polygons.get_point_starts(), points)
    part = ragged.get_group_indices(polygons.part_starts, points)
    vertex = torch.arange(len(points), device=points.device)
    first, last = polygons.part_starts[part], polygons.part_starts[part + 1] - 1

    def reduce_min(values: Tensor, fill_value: float) -> Tensor:
        index = instance[:, None].expand_as(values)
        return values.new_full((len(boxes), 4), fill_value).scatter_reduce(
            0, index, values, "amin", include_self=False
        )

    # Columns are top, left, bottom and right.
    sides, position = boxes.view(-1, 2, 2).flip(2).flatten(1), points.repeat(1, 2)
    side_distance = (points.flip(1).repeat(1, 2) - sides[instance]).abs()
    is_near = side_distance <= _SIDE_TOLERANCE * (sides - sides.roll(2, 1)).abs()[instance]

    # Label the runs of consecutive vertices near each side. A part is closed, so its last run merges with its
    # first if its first and last vertices are both near the side.
    run = (~is_near | (vertex == first)[:, None]).cumsum(0)
    run = run[first].where(is_near[first] & is_near[last] & (run == run[last]), run)
    first_on_side = reduce_min(vertex[:, None].where(side_distance == 0, len(points) - 1), 0)
    in_run = is_near & (run == run.gather(0, first_on_side)[instance])
    midpoint = (
        reduce_min(position.where(in_run, math.inf), 0) - reduce_min((-position).where(in_run, math.inf), 0)
    ) / 2

    x = torch.stack([midpoint[:, 0], sides[:, 1], midpoint[:, 2], sides[:, 3]], 1)
    y = torch.stack([sides[:, 0], midpoint[:, 1], sides[:, 2], midpoint[:, 3]], 1)
    return torch.stack([x, y], 2)


def octagon(points: Tensor) -> Tensor:
    """Build ExtremeNet's octagonal contours from extreme points, differentiably.

    Args:
        points: Tensor `[N,4,2]` with the top, left, bottom and right points as `(x, y)`.

    Returns:
        Contours `[N,8,2]` in the dtype of `points`, or float32 for integer points. The vertices start at the
        right end of the top segment and continue through the left, bottom and right segments.

    Raises:
        TypeError: If `points` is not a numeric tensor.
        ValueError: If `points` does not have shape `[N,4,2]`.

    Example:
        >>> contours = cpseg_fast.octagon(torch.tensor([[[4, 0], [0, 4], [4, 8], [8, 4]]]))
        >>> contours[0, :4].tolist()
        [[5.0, 0.0], [3.0, 0.0], [0.0, 3.0], [0.0, 5.0]]
    """
    check_tensor("points", points, ("N", 4, 2), NUMERIC_DTYPES)
    points = points if points.is_floating_point() else points.float()
    x, y = points.unbind(2)
    top_x, left, bottom_x, right = x.unbind(1)
    top, left_y, bottom, right_y = y.unbind(1)
    dx, dy = (right - left) / 8, (bottom - top) / 8
    x = torch.stack([top_x + dx, top_x - dx, left, left, bottom_x - dx, bottom_x + dx, right, right], 1)
    y = torch.stack([top, top, left_y - dy, left_y + dy, bottom, bottom, right_y + dy, right_y - dy], 1)
    return torch.stack([_clamp_rows(x, left, right), _clamp_rows(y, top, bottom)], 2)


def _clamp_rows(values: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return values.maximum(low[:, None]).minimum(high[:, None])


def suppress_ghosts(boxes: Tensor, scores: Tensor, labels: Tensor) -> Tensor:
    """Halve the score of each ghost box: a false detection that encloses several objects of its class.

    Args:
        boxes: Tensor `[N,4]` of `(x0, y0, x1, y1)`.
        scores: Floating-point tensor `[N]`.
        labels: Integer tensor `[N]` of classes.

    Returns:
        The updated scores `[N]`.

    Raises:
        TypeError: If an argument has an unsupported type or dtype.
        ValueError: If a shape or device is invalid.

    Example:
        >>> boxes = torch.tensor([[0, 0, 9, 3], [0, 0, 3, 3], [3, 0, 6, 3], [6, 0, 9, 3]])
        >>> scores, labels = torch.tensor([0.5, 1, 1, 1]), torch.tensor([0, 0, 0, 0])
        >>> cpseg_fast.suppress_ghosts(boxes, scores, labels).tolist()
        [0.25, 1.0, 1.0, 1.0]
    """
    check_tensor("boxes", boxes, ("N", 4), NUMERIC_DTYPES)
    check_tensor("scores", scores, boxes.shape[:1], FLOAT_DTYPES, boxes)
    check_tensor("labels", labels, boxes.shape[:1], INTEGER_DTYPES, boxes)
    values = scores.detach().to(torch.promote_types(scores.dtype, torch.float32))
    x0, y0, x1, y1 = boxes.T.contiguous()
    enclosed_scores = []
    chunk_size = 1 + _MAX_PAIRS_PER_CHUNK // max(len(boxes), 1)
    for rows in torch.arange(len(boxes), device=boxes.device)[:, None].split(chunk_size):
        inside = (
            (x0 >= x0[rows])
            & (y0 >= y0[rows])
            & (x1 <= x1[rows])
            & (y1 <= y1[rows])
            & (labels == labels[rows])
        )
        enclosed_scores.append(values.where(inside.scatter(1, rows, False), 0).sum(1))
    return torch.where(torch.cat(enclosed_scores) > 3 * values, scores / 2, scores)
