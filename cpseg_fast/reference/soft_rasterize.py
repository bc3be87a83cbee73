import torch
from torch import Tensor

from cpseg_fast.checks import MAX_COORDINATE, MIN_BOX_SIZE


def soft_rasterize(
    contours: Tensor, boxes: Tensor, size: tuple[int, int] = (64, 64), *, softness: float = 1.0
) -> Tensor:
    """Reference implementation of `cpseg_fast.soft_rasterize`, without argument validation."""
    dtype, (height, width) = torch.promote_types(contours.dtype, torch.float32), size
    contours, (corner, end) = contours.to(dtype), boxes[:, None].to(dtype).split(2, -1)
    sides = end - corner
    is_valid = torch.cat([contours.isfinite(), sides.isfinite() & (sides >= MIN_BOX_SIZE)], 1)
    is_valid = is_valid.flatten(1).all(1)[:, None, None]
    scale = torch.stack([width / sides[..., 0], height / sides[..., 1]], -1).where(is_valid, 0)
    start = (contours.clamp(-MAX_COORDINATE, MAX_COORDINATE) - corner).where(is_valid, 0) * scale  # In cells.
    end = start.roll(-1, 1)
    rows, columns = (torch.arange(side, dtype=dtype, device=contours.device) + 0.5 for side in size)
    centers = torch.cartesian_prod(rows, columns).flip(1)  # [cells,2]

    with torch.no_grad():  # [N,cells,K]
        overshoot, normal = _compute_edge_offsets(centers[:, None], start[:, None], end[:, None])
        nearest = (overshoot.square() + normal.square()).argmin(2, keepdim=True)
        crossed = (start[:, None, :, 1] <= centers[:, 1:]) != (end[:, None, :, 1] <= centers[:, 1:])
        inside = (crossed & (normal > 0)).sum(2) % 2 == 1

    # Next to an edge the distance is linear, so a cell center on the outline has the exact gradient.
    overshoot, normal = _compute_edge_offsets(
        centers, *(vertices.take_along_dim(nearest, 1) for vertices in (start, end))
    )
    endpoint_distance = (overshoot.square() + normal.square()).clamp(min=1e-24).sqrt()
    distance = endpoint_distance.where(overshoot != 0, normal.where(normal > 0, -normal))
    values = (distance.where(inside, -distance) / softness).sigmoid()
    return values.view(len(contours), height, width) * is_valid


def _compute_edge_offsets(points: Tensor, start: Tensor, end: Tensor) -> tuple[Tensor, Tensor]:
    """Return the points' tangential distance past the edge's endpoints and their signed normal distance.

    The normal distance is positive to the left of the edge, or above it if the edge is horizontal.
    """
    (x, y), (dx, dy) = (points - start).unbind(-1), (end - start).unbind(-1)
    squared_length = dx * dx + dy * dy
    is_point = squared_length == 0
    length = squared_length.masked_fill(is_point, 1).sqrt()
    ux, uy = (dx / length).masked_fill(is_point, 1), (dy / length).masked_fill(is_point, 0)
    tangential, normal, length = ux * x + uy * y, ux * y - uy * x, length.masked_fill(is_point, 0)
    overshoot = tangential.where(tangential < 0, (tangential - length).relu())
    return overshoot, normal.where((uy > 0) | ((uy == 0) & (ux < 0)), -normal)
