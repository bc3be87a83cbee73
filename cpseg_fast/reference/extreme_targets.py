import torch
from torch import Tensor

from cpseg_fast.structures import ExtremeTargets

# Sentinel radii of instances that produce no Gaussian.
CROWD_RADIUS, EMPTY_RADIUS = -1, -2


def extreme_targets(
    points: Tensor,
    labels: Tensor,
    image_index: Tensor,
    batch_size: int,
    classes: int,
    size: tuple[int, int],
    *,
    stride: float = 4,
    min_overlap: float = 0.7,
    min_radius: int = 0,
    radius_rule: str = "exact",
    crowd: Tensor | None = None,
) -> ExtremeTargets:
    """Reference implementation of `cpseg_fast.extreme_targets`, without argument validation."""
    cells, offsets, radii = _compute_cells_and_radii(
        points, crowd, size, stride, min_overlap, min_radius, radius_rule
    )
    heatmaps = offsets.new_zeros(batch_size, 5, classes, *size)
    y, x = (torch.arange(side, device=points.device) for side in size)
    for point_cells, radius, label, image in zip(
        cells, radii.tolist(), labels.tolist(), image_index.tolist(), strict=True
    ):
        maps = heatmaps[image, :, label]
        if radius == CROWD_RADIUS:
            box = maps[
                :, point_cells[0, 1] : point_cells[2, 1] + 1, point_cells[1, 0] : point_cells[3, 0] + 1
            ]
            box.masked_fill_(box == 0, -1)
        elif radius >= 0:
            dx, dy = x - point_cells[:, 0, None, None], y[:, None] - point_cells[:, 1, None, None]
            gaussian = torch.exp(-(dx**2 + dy**2) / (2 * ((2 * radius + 1) / 6) ** 2))
            maps.copy_(maps.maximum(gaussian).where((dx.abs() <= radius) & (dy.abs() <= radius), maps))
    return ExtremeTargets(heatmaps, cells[:, :4], offsets, radii >= 0)


def _compute_cells_and_radii(
    points: Tensor,
    crowd: Tensor | None,
    size: tuple[int, int],
    stride: float,
    min_overlap: float,
    min_radius: int,
    radius_rule: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the cells [N,5,2] of the extreme points and the center, the offsets [N,4,2], and radii [N]."""
    points = points.detach().float() / stride
    x, y = points.where(points.isfinite().flatten(1).all(1)[:, None, None], 0).unbind(2)
    x, y = x.clamp(0, size[1]), y.clamp(0, size[0])
    column, row = x.long().clamp(max=size[1] - 1), y.long().clamp(max=size[0] - 1)
    cells = torch.stack([column, row], 2)
    center = (
        torch.stack([column[:, 1] + column[:, 3], row[:, 0] + row[:, 2]], 1) // 2
    )  # As in extreme_decode.

    w, h = (x[:, 3] - x[:, 1]).ceil(), (y[:, 2] - y[:, 0]).ceil()
    if radius_rule == "cornernet":
        overlap = w.new_full((), min_overlap)  # rounded to float32 first, as in the kernels
        scaled_sum = overlap * (w + h)
        radii = (scaled_sum**2 + 4 * overlap * (1 - overlap) * w * h).sqrt() - scaled_sum
    else:  # The IoU is lowest when every side moves inward: (w - 2r) (h - 2r) = min_overlap * w * h.
        radii = (w + h - ((w - h) ** 2 + 4 * min_overlap * w * h).sqrt()) / 4
    radii = radii.long().clamp(min=min_radius)
    if crowd is not None:
        radii = radii.masked_fill(crowd != 0, CROWD_RADIUS)
    radii = radii.where((w > 0) & (h > 0), EMPTY_RADIUS)
    return torch.cat([cells, center[:, None]], 1), torch.stack([x, y], 2) - cells, radii
