import torch
from torch import Tensor

from cpseg_fast.structures.rays import get_ray_directions


def star_dist(labels: Tensor, rays: int = 32, *, grid: tuple[int, int] = (1, 1)) -> Tensor:
    """Reference implementation of `cpseg_fast.star_dist`, without argument validation."""
    height, width = labels.shape[-2:]
    labels, device = labels.long(), labels.device
    origin_labels = labels[..., :: grid[0], :: grid[1], None]  # [...,h,w,1]
    rows = torch.arange(0, height, grid[0], device=device)[:, None, None]
    columns = torch.arange(0, width, grid[1], device=device)[:, None]
    step = torch.tensor(get_ray_directions(rays), dtype=torch.float32, device=device).view(rays, 2)

    inside = (origin_labels != 0).expand(*origin_labels.shape[:-1], rays)
    offset, end = torch.zeros_like(step), step.new_zeros(*inside.shape, 2)
    while inside.any():
        offset = offset + step
        end = torch.where(inside[..., None], offset, end)
        i, j = (rows + offset[:, 0]).round().long(), (columns + offset[:, 1]).round().long()
        sampled_labels = labels[..., i.clamp(0, height - 1), j.clamp(0, width - 1)]
        inside = inside & (i >= 0) & (i < height) & (j >= 0) & (j < width) & (sampled_labels == origin_labels)

    # Step back to the approximate boundary between the last two pixels.
    end = end + (0.5 / step.abs().amax(1, keepdim=True) - 1) * step
    return torch.where(origin_labels != 0, end.square().sum(-1).sqrt(), 0)
