import math
from collections.abc import Sequence

import torch
from torch import Tensor

from cpseg_fast.checks import MAX_COORDINATE
from cpseg_fast.structures import PolarTargets, Polygons, locations, ragged
from cpseg_fast.structures.pyramid import SIZE_BOUNDS, STRIDES, Level, compute_row_count, make_levels

MIN_DISTANCE = 1e-6


def polar_decode(origins: Tensor, distances: Tensor, offsets: Tensor | None = None) -> Tensor:
    """Reference implementation of `cpseg_fast.polar_decode`, without argument validation."""
    dtype = torch.float64 if distances.dtype == torch.float64 else torch.float32
    rays = distances.shape[1]
    angles = torch.arange(rays, dtype=dtype, device=distances.device) * (2 * math.pi / rays)
    if offsets is not None:
        angles = torch.add(angles + math.pi / rays, offsets.to(dtype), alpha=math.pi / 180)
    x, y = origins[:, :1], origins[:, 1:]
    return torch.stack(
        [torch.addcmul(x, distances, angles.sin()), torch.addcmul(y, distances, angles.cos())], -1
    )


def polar_encode(
    polygons: Polygons, origins: Tensor, instance: Tensor, *, rays: int = 36, mode: str = "sector"
) -> tuple[Tensor, Tensor | None]:
    """Reference implementation of `cpseg_fast.polar_encode`, without argument validation."""
    # Build one (origin, edge) pair for each edge, from a to b, of the origin's instance.
    starts, points, instance = polygons.get_point_starts(), polygons.sanitize_points(), instance.long()
    is_valid = ~polygons.is_empty()[instance] & origins.isfinite().all(1)
    row, edge = ragged.expand_ranges(starts[instance], starts.diff()[instance] * is_valid)
    center = origins.double().clamp(-MAX_COORDINATE, MAX_COORDINATE)[row]
    a, b = points[edge] - center, points[polygons.compute_next_point_indices()[edge]] - center

    def reduce_max(values: Tensor, initial: float = 0) -> Tensor:  # [pairs,rays] -> [M,rays]
        out = values.new_full((len(origins), rays), initial)
        return out.scatter_reduce_(0, row[:, None].expand_as(values), values, "amax")

    half_steps = 2 * torch.arange(rays, device=points.device)
    radial_a, tangential_a = _project_points(a, half_steps)
    radial_b, tangential_b = _project_points(b, half_steps)
    fraction = (tangential_a / (tangential_a - tangential_b)).where(tangential_a != tangential_b, 0)
    ray_distances = reduce_max(
        (radial_a + fraction * (radial_b - radial_a)).where(tangential_a * tangential_b <= 0, 0)
    )
    if mode == "ray":
        return ray_distances.clamp(min=MIN_DISTANCE).float(), None

    # Distance is convex along an edge, so a sector's farthest point is a vertex or lies on one of its rays.
    radius = a.norm(dim=1, keepdim=True).where((tangential_a >= 0) & (tangential_a.roll(-1, 1) <= 0), 0)
    radial, tangential = _project_points(a, half_steps + 1)
    vertex_distances, half_sector = reduce_max(radius), 180 / rays
    angle = reduce_max(
        torch.atan2(tangential, radial).rad2deg().where(radius == vertex_distances[row], -half_sector),
        -half_sector,
    )
    distances, choice = torch.stack([ray_distances, ray_distances.roll(-1, 1), vertex_distances]).max(0)
    offsets = angle.clamp(max=half_sector).where(choice == 2, half_sector * (2 * choice - 1))
    return distances.clamp(min=MIN_DISTANCE).float(), offsets.where(distances > MIN_DISTANCE, 0).float()


def _project_points(points: Tensor, half_steps: Tensor) -> tuple[Tensor, Tensor]:
    """Return the points' radial and tangential (toward larger angles) coordinates [P,rays] for each ray."""
    rays = len(half_steps)
    # Folded into one quadrant, sines and cosines are exact on the axes and equal on the diagonals.
    phase = (torch.stack([2 * half_steps + rays, 2 * half_steps + 2 * rays])) % (4 * rays)
    dx, dy = (math.pi / 2 * (rays - (phase - 2 * rays).abs()).double() / rays).sin()
    x, y = points[:, :1], points[:, 1:]
    return x * dx + y * dy, x * dy - y * dx


def polar_targets(
    polygons: Polygons,
    labels: Tensor,
    image_index: Tensor,
    batch_size: int,
    image_size: tuple[int, int],
    *,
    strides: Sequence[int] = STRIDES,
    size_bounds: Sequence[float] = SIZE_BOUNDS,
    radius: float = 1.5,
    rays: int = 36,
    mode: str = "sector",
    crowd: Tensor | None = None,
    ensure_positive: bool = False,
) -> PolarTargets:
    """Reference implementation of `cpseg_fast.polar_targets`, without argument validation."""
    levels = make_levels(image_size, strides, size_bounds)
    points = locations(image_size, strides, polygons.device).double()
    crowd = torch.zeros_like(labels, dtype=torch.bool) if crowd is None else crowd.bool()
    assignment = _assign_locations(
        polygons, image_index, crowd, batch_size, points, levels, radius, ensure_positive
    )

    index = (assignment.flatten() >= 0).nonzero()[:, 0]
    instance, origins = assignment.flatten()[index], points[index % len(points)]
    distances, offsets = polar_encode(polygons, origins, instance, rays=rays, mode=mode)
    padding_count = compute_row_count(len(polygons), batch_size, levels, radius) - len(index)

    def pad_rows(rows: Tensor, value: int = 0) -> Tensor:
        return torch.cat([rows, rows.new_full((padding_count, *rows.shape[1:]), value)])

    return PolarTargets(
        labels=assignment.flatten().index_put((index,), labels.long()[instance]).view_as(assignment),
        valid=pad_rows(torch.ones_like(index, dtype=torch.bool)),
        index=pad_rows(index),
        instance=pad_rows(instance),
        origins=pad_rows(origins.float()),
        distances=pad_rows(distances, 1),
        offsets=None if offsets is None else pad_rows(offsets),
        centerness=pad_rows((distances.amin(1) / distances.amax(1)).sqrt()),
    )


def _assign_locations(
    polygons: Polygons,
    image_index: Tensor,
    crowd: Tensor,
    batch_size: int,
    points: Tensor,
    levels: Sequence[Level],
    radius: float,
    ensure_positive: bool,
) -> Tensor:
    """Return the instance [B,L] assigned to each location, -1 for background, or -2 for ignored."""
    per_level = points.new_tensor([(radius * level.stride, level.lower, level.upper) for level in levels])
    location_counts = [level.rows * level.columns for level in levels]
    sampling_radius, lower, upper = per_level.repeat_interleave(
        torch.tensor(location_counts, device=points.device), 0
    ).unbind(1)
    boxes = polygons.boxes()
    # Rounding removes summation error from the centroids of symmetric shapes, where ties are common.
    centers = (polygons.centroids() * MAX_COORDINATE).round() / MAX_COORDINATE
    images, crowds = image_index.tolist(), crowd.tolist()

    assignment = torch.full((batch_size, len(points)), -1, device=points.device)
    box_areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    for n in reversed(box_areas.argsort(stable=True).tolist()):  # The highest priority is written last.
        sides = torch.cat([points - boxes[n, :2], boxes[n, 2:] - points], 1)
        inside, max_side_distance, row = sides.amin(1) > 0, sides.amax(1), assignment[images[n]]
        if crowds[n]:
            row.masked_fill_(inside & (row < 0), -2)
        else:
            central = (points - centers[n]).abs().amax(1) < sampling_radius
            row.masked_fill_(
                inside & central & (lower <= max_side_distance) & (max_side_distance <= upper), n
            )

    if ensure_positive:
        unmatched = ~crowd & ~polygons.is_empty()
        unmatched[assignment[assignment >= 0]] = False
        for n in unmatched.nonzero()[:, 0].tolist():
            row = assignment[images[n], : location_counts[0]]
            squared_distances = (
                (points[: location_counts[0]] - centers[n]).square().sum(1).where(row < 0, math.inf)
            )
            if squared_distances.min() < math.inf:
                row[squared_distances.argmin()] = n
    return assignment
