import torch
from torch import Tensor


def sample_logits(
    maps: Tensor, size: tuple[int, int], scale: tuple[float, float] | None, offset: tuple[float, float]
) -> Tensor:
    """Sample logits [N,h,w] at the pixel centers of [N,H,W]."""
    scale = scale or (maps.shape[1] / max(size[0], 1), maps.shape[2] / max(size[1], 1))
    y, x = (make_pixel_centers(size[axis], maps) * scale[axis] - 0.5 + offset[axis] for axis in (0, 1))
    return interpolate_maps(maps, y[None], x[None])


def make_pixel_centers(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, dtype=torch.float32, device=like.device) + 0.5


def interpolate_maps(maps: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """Interpolate [N,h,w] along x and then y, at rows `y` [N or 1,H] and columns `x` [N or 1,W] in cells."""
    # Finite values cannot interpolate to NaN.
    values = maps.detach().float().nan_to_num(-1e30).clamp(-1e30, 1e30)
    for dim, position in ((2, x[:, None]), (1, y[:, :, None])):
        last_index, shape = maps.shape[dim] - 1, list(values.shape)
        shape[dim] = position.shape[dim]
        position = position.nan_to_num(0).clamp(0, last_index)
        lower_index = position.long()
        lower = values.gather(dim, lower_index.expand(shape))
        upper = values.gather(dim, (lower_index + 1).clamp(max=last_index).expand(shape))
        values = lower + (position - lower_index) * (upper - lower)
    return values
