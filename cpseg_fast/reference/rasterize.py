import torch
from torch import Tensor

from cpseg_fast.structures import RLE, Polygons, ragged
from cpseg_fast.structures.polygons import as_polygons
from cpseg_fast.structures.rle import expand_runs


def rasterize(shapes: Polygons | Tensor, size: tuple[int, int]) -> Tensor:
    """Reference implementation of `cpseg_fast.rasterize`, without argument validation."""
    return expand_runs(rasterize_rle(shapes, size))


def rasterize_rle(shapes: Polygons | Tensor, size: tuple[int, int]) -> RLE:
    """Reference implementation of `cpseg_fast.rasterize_rle`, without argument validation."""
    polygons = as_polygons("shapes", shapes)
    part, position = _compute_crossings(polygons, size)
    key_stride = size[0] * size[1] + 1

    # A part's sorted crossings have winding deltas +1, -1, +1, and so on, negated for a hole.
    order = position.argsort()
    order = order[part[order].argsort(stable=True)]
    part, position = part[order], position[order]
    winding_delta = 1 - 2 * ((torch.arange(len(part), device=part.device) % 2) ^ polygons.holes[part])

    # A pixel is set where more parts than holes contain it.
    instance = ragged.get_group_indices(polygons.instance_starts, polygons.holes)[part]
    keys, key_index = (instance * key_stride + position).unique(return_inverse=True)
    inside = torch.zeros_like(keys).index_add_(0, key_index, winding_delta).cumsum(0) > 0
    keys = keys[inside != inside.roll(1)]
    return RLE(
        keys % key_stride,
        ragged.compute_starts(torch.bincount(keys // key_stride, minlength=len(polygons))),
        size,
    )


def _compute_crossings(polygons: Polygons, size: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Return the part index and `column * height + row` of each crossing of an edge with a column center.

    The row is where pycocotools' line traversal, on a 5x supersampled grid, crosses the column center.
    """
    height, width = size
    a = (5 * polygons.sanitize_points() + 0.5).trunc()
    b = a[polygons.compute_next_point_indices()]
    first, last = _to_pixel(torch.minimum(a, b)[:, 0], width), _to_pixel(torch.maximum(a, b)[:, 0], width)
    edge, column = ragged.expand_ranges(first, last - first)
    a, b = a[edge], b[edge]

    dx, dy = (b - a).unbind(1)
    steep = dx.abs() < dy.abs()
    x0, y0 = a.where(dy.where(steep, dx)[:, None] >= 0, b).unbind(1)
    column_center = 5 * column + 3

    # A shallow edge is traversed along x. Use the smaller y of the two samples adjacent to the center.
    shallow_y = torch.minimum(
        *((y0 + dy / dx * (x - x0) + 0.5).trunc() for x in (column_center - 1, column_center))
    )
    # A steep edge is traversed along y. Use the last sample before the center.
    nearest = ((column_center - 0.5 - x0) * (dy / dx)).round()
    is_past_center = (x0 + dx / dy * nearest + 0.5 >= column_center) == (dx / dy > 0)
    row = _to_pixel((y0 + nearest - is_past_center.double()).where(steep, shallow_y), height)
    return ragged.get_group_indices(polygons.part_starts, polygons.points)[edge], column * height + row


def _to_pixel(subpixel: Tensor, extent: int) -> Tensor:
    return ((subpixel.long() + 2) // 5).clamp(0, extent)
