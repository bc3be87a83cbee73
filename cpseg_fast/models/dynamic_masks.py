"""CondInst's masks for one image, in time proportional to the area near their boxes."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from cpseg_fast import RLE, dynamic_mask_head, logits_to_rle
from cpseg_fast.models.base import ResizeInfo

CHUNK_CELLS = 1 << 22  # the most logits in memory at one time


def compute_dynamic_masks(
    features: Tensor, heads: Sequence[Tensor], boxes: Tensor, resize_info: ResizeInfo, stride: int
) -> RLE:
    """Return `logits_to_rle` of `dynamic_mask_head(features, *heads)` within `boxes` [N,4]."""
    (height, width), scale = features.shape[2:], resize_info.get_map_scale(stride)

    def compute_masks(index: Tensor | slice, x0: int, y0: int, x1: int, y1: int) -> RLE:
        params, points, scales, image_index = (argument[index] for argument in heads)
        points = points - points.new_tensor([x0 * stride, y0 * stride])
        logits = dynamic_mask_head(
            features[..., y0:y1, x0:x1], params, points, scales, image_index, stride=stride
        )
        maps = _view_as_full_maps(logits, y0, x0, height, width)
        return logits_to_rle(maps, resize_info.original_size, scale=scale, boxes=boxes[index])

    if len(boxes) * height * width <= CHUNK_CELLS:
        return compute_masks(slice(None), 0, 0, width, height)
    groups = list(
        _partition_instances(_get_cell_boxes(boxes, scale, height, width), torch.arange(len(boxes)))
    )
    order = torch.cat([index for index, _ in groups])
    return RLE.cat([compute_masks(index, *window) for index, window in groups])[order.argsort()]


def _get_cell_boxes(boxes: Tensor, scale: tuple[float, float], height: int, width: int) -> Tensor:
    """Return the nonempty cell ranges [N,4] that cover the bilinear taps of `boxes`, on the CPU."""
    corners, limit = boxes.nan_to_num().cpu() * torch.tensor(2 * scale[::-1]), torch.tensor([width, height])
    low = (corners[:, :2] - 1).clamp(min=0).minimum(limit - 1)
    return torch.cat([low, (corners[:, 2:] + 2).maximum(low + 1).minimum(limit)], 1).long()


def _partition_instances(cell_boxes: Tensor, index: Tensor) -> Iterator[tuple[Tensor, list[int]]]:
    """Yield groups of instances and their bounding window, bisected by position to fit `CHUNK_CELLS`."""
    boxes = cell_boxes[index]
    x0, y0, x1, y1 = window = torch.cat([boxes[:, :2].amin(0), boxes[:, 2:].amax(0)]).tolist()
    if len(index) == 1 or len(index) * (x1 - x0) * (y1 - y0) <= CHUNK_CELLS:
        yield index, window
        return
    axis = int(y1 - y0 > x1 - x0)
    for half in index[boxes[:, axis::2].sum(1).argsort(stable=True)].chunk(2):
        yield from _partition_instances(cell_boxes, half)


def _view_as_full_maps(windows: Tensor, top: int, left: int, height: int, width: int) -> Tensor:
    """Return overlapping [N,height,width] views with `windows` at (top, left) and arbitrary other values."""
    count, rows, columns = windows.shape
    if (rows, columns) == (height, width):
        return windows
    padding = top * columns + left, (height - top - rows) * columns + width - left - columns
    return F.pad(windows.flatten(), padding).as_strided((count, height, width), (rows * columns, columns, 1))
