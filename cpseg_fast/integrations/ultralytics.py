"""The patch of Ultralytics' YOLO-seg. Each replacement keeps the parameter names of its original."""

import math
from collections.abc import Callable, Sequence
from itertools import chain, starmap
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cpseg_fast.checks import MAX_COORDINATE
from cpseg_fast.integrations.patch import Patch, PatchDefinition
from cpseg_fast.ops.logits_to_rle import logits_to_masks
from cpseg_fast.ops.prototype_mask_loss import prototype_mask_loss
from cpseg_fast.ops.prototypes_to_rle import prototypes_to_masks

# Input pixels per prototype cell.
_STRIDE = 4
# The smallest scale that the ops accept, at which consecutive pixels sample one position to within rounding.
_NEGLIGIBLE_SCALE = 1 / MAX_COORDINATE


def patch_ultralytics() -> Patch:
    """Make Ultralytics compute the mask loss and decode the masks of YOLO-seg models only inside each box.

    The patch applies to training, validation and prediction, also of models that already exist. Losses,
    gradients and masks keep their types and, to within rounding, their values.

    Returns:
        A `Patch`. Call its `remove()`, or use it as a context manager.

    Raises:
        ModuleNotFoundError: If Ultralytics is not installed.
        RuntimeError: If its mask functions differ from those of the tested versions, which the message
            names. Nothing is patched then.

    Example:
        >>> from ultralytics.utils import ops
        >>> prototypes, coefficients = torch.ones(32, 8, 8), torch.ones(1, 32)
        >>> boxes = torch.tensor([[0.0, 0, 5, 2]])
        >>> with cpseg_fast.integrations.patch_ultralytics():
        ...     ops.process_mask_native(prototypes, coefficients, boxes, (30, 32)).sum()
        tensor(10)
    """
    return Patch(DEFINITION)


def _has_kernels(tensor: Tensor) -> bool:
    """On other devices the ops run their references, which are slower than Ultralytics' functions."""
    return tensor.is_cpu or tensor.is_cuda


def _compute_mask_loss(
    original: Callable[..., Tensor],
    self: Any,
    fg_mask: Tensor,
    masks: Tensor,
    target_gt_idx: Tensor,
    target_bboxes: Tensor,
    batch_idx: Tensor,
    proto: Tensor,
    pred_masks: Tensor,
    imgsz: Tensor,
) -> Tensor:
    """Return the mean over the positive anchors of each one's cross-entropy per cell of its target box."""
    targets = masks.to(torch.int32 if self.overlap else torch.bool)
    # A custom dataset may supply soft targets, which the op does not represent.
    if not _has_kernels(proto) or proto.dtype == torch.float64 or not torch.equal(targets, masks):
        return original(
            self, fg_mask, masks, target_gt_idx, target_bboxes, batch_idx, proto, pred_masks, imgsz
        )

    positives = fg_mask.nonzero(as_tuple=True)
    image_index, object_index = positives[0], target_gt_idx[positives]
    if self.overlap:
        target_index = object_index + 1  # Label 0 is the background.
    else:  # The objects of all earlier images precede those of an image.
        is_earlier = (
            batch_idx.to(proto.device).view(-1) < torch.arange(len(proto), device=proto.device)[:, None]
        )
        target_index = is_earlier.sum(1)[image_index] + object_index

    # Dividing before multiplying rounds a side that passes through cell centers as Ultralytics does.
    height, width = proto.shape[2:]
    unit_corners = target_bboxes[positives].view(-1, 2, 2) / imgsz.flip(0)
    boxes = (unit_corners * unit_corners.new_tensor([width, height])).flatten(1)
    sums = prototype_mask_loss(proto, pred_masks[positives], boxes, image_index, targets, target_index)
    return (sums / (height * width) / unit_corners.diff(dim=1).flatten(1).prod(1)).mean()


def _locate_image(prototypes: Tensor, factor: int, size: Sequence[int]) -> tuple[int, int, int, int]:
    """Return the (top, left, height, width) of an image of `size` on `prototypes` upsampled by `factor`."""
    from ultralytics.utils.ops import letterbox_span

    return letterbox_span((factor * prototypes.shape[1], factor * prototypes.shape[2]), (size[0], size[1]))


def _select_upsampling(prototypes: Tensor, size: Sequence[int]) -> int:
    """Return the smallest factor at which the letterbox padding of an image is a whole number of cells."""
    return _STRIDE // math.gcd(_STRIDE, *_locate_image(prototypes, _STRIDE, size))


def _decode_letterboxed_masks(
    prototypes: Tensor, coefficients: Tensor, boxes: Tensor, size: tuple[int, int]
) -> Tensor:
    """Decode at the original image's `size`, where Ultralytics upsamples, crops the padding and resizes.

    Two interpolations differ from one with an offset. The first is linear, so it is applied to the prototypes
    or to the logits, whichever are fewer.
    """
    factor = _select_upsampling(prototypes, size)
    top, left, height, width = _locate_image(prototypes, factor, size)

    def remove_padding(maps: Tensor) -> Tensor:
        if factor > 1:
            maps = F.interpolate(maps[None].float().contiguous(), scale_factor=factor, mode="bilinear")[0]
        return maps[:, top : top + height, left : left + width]

    if factor == 1 or len(coefficients) >= len(prototypes):
        return prototypes_to_masks(remove_padding(prototypes), coefficients, boxes, size)
    with torch.autocast(prototypes.device.type, enabled=False):
        logits = torch.tensordot(coefficients.float(), prototypes.float(), 1)
    return logits_to_masks(remove_padding(logits), size, boxes=boxes)


@torch.no_grad()
def _decode_dense_masks(
    original: Callable[..., list[Tensor]],
    protos: Sequence[Tensor],
    masks_in: Sequence[Tensor],
    bboxes: Sequence[Tensor],
    shape: Sequence[int],
    upsample: bool = True,
    native: bool = False,
) -> list[Tensor]:
    """Return uint8 masks `[N,H,W]` for each image, at `shape` or, unless `upsample`, at the cells' size."""
    if not _has_kernels(protos[0]):
        return original(protos, masks_in, bboxes, shape, upsample, native)
    height, width = shape if upsample else protos[0].shape[1:]
    results = []
    for prototypes, coefficients, boxes in zip(protos, masks_in, bboxes, strict=False):
        boxes = boxes.to(prototypes.device)
        if not upsample:
            boxes = boxes * torch.tensor([width / shape[1], height / shape[0]] * 2, device=boxes.device)
        decode = _decode_letterboxed_masks if native and len(boxes) else prototypes_to_masks
        results.append(decode(prototypes, coefficients, boxes, (height, width)).view(torch.uint8))
    return results


class _Segment(NamedTuple):
    """The pixels [start, end) of one axis, and the `scale` and `offset` with which pixel 0 would sample."""

    start: int
    end: int
    scale: float
    offset: float


def _split_axis(pixel_count: int, padding: int, extent: int, margin: float) -> list[_Segment]:
    """Split an image axis that spans `extent` input pixels after `padding`.

    Ultralytics samples no closer than `margin` input pixels to the padding, so the outer pixels repeat.
    """
    repeat_count = math.ceil(margin * pixel_count / extent - 0.5)
    return [
        _Segment(0, repeat_count, _NEGLIGIBLE_SCALE, (padding + margin) / _STRIDE),
        _Segment(repeat_count, pixel_count - repeat_count, extent / pixel_count / _STRIDE, padding / _STRIDE),
        _Segment(
            pixel_count - repeat_count, pixel_count, _NEGLIGIBLE_SCALE, (padding + extent - margin) / _STRIDE
        ),
    ]


def _clip_segments(segments: list[_Segment], start: int, end: int) -> list[tuple[int, float, float]]:
    """Return the pixel count, scale and offset of each segment's nonempty intersection with [start, end)."""
    return [
        (last - first, segment.scale, segment.offset + first * segment.scale)
        for segment in segments
        if (first := max(start, segment.start)) < (last := min(end, segment.end))
    ]


@torch.no_grad()
def _decode_box_masks(
    original: Callable[..., Any],
    protos: Any,
    masks_in: Tensor,
    bboxes: Tensor,
    shape: Any,
    counts: list[int] | None = None,
) -> tuple[np.ndarray, list[Tensor], Tensor]:
    """Return each mask's window and location `[N,6]`, the masks' batches, and which masks are nonempty.

    With `counts`, `protos` and `shape` have an entry for each image. Each mask is a batch of its own, so none
    is padded.
    """
    if not protos[0].is_cpu:  # On a GPU, a launch for each box would cost more than padded batches.
        return original(protos, masks_in, bboxes, shape, counts)
    if counts is None:
        protos, shape, counts = [protos], [shape], [len(masks_in)]
    images = zip(protos, masks_in.split(counts), bboxes.split(counts), shape, strict=True)
    windows, masks_by_image = zip(*starmap(_decode_windows, images), strict=True)
    masks = list(chain.from_iterable(masks_by_image))
    is_nonempty = torch.tensor([bool(mask.numpy().any()) for mask in masks], dtype=torch.bool)
    locations = F.pad(torch.arange(len(masks))[:, None], (0, 1))  # Batch n, row 0.
    rois = torch.cat([torch.cat(windows), locations], 1).numpy()
    return rois, [mask.view(torch.uint8) for mask in masks], is_nonempty


def _decode_windows(
    protos: Tensor, masks_in: Tensor, bboxes: Tensor, shape: Sequence[int]
) -> tuple[Tensor, list[Tensor]]:
    """Return the pixels `[N,4]` that the boxes of one image cover, and each mask `[1,h,w]` inside them."""
    height, width = shape
    top, left, *extents = _locate_image(protos, _STRIDE, shape)
    margin = _STRIDE / _select_upsampling(protos, shape) / 2
    row_segments = _split_axis(height, top, extents[0], margin)
    column_segments = _split_axis(width, left, extents[1], margin)
    corners = (bboxes.float().where(~bboxes.isnan().any(1, keepdim=True), 0) - 0.5).ceil().reshape(-1, 2, 2)
    corners = corners.clamp(min=0).minimum(torch.tensor([width, height]))
    windows = corners.cummax(1).values.flatten(1).long()  # An inverted side has length 0.
    protos = protos.float().contiguous()  # Otherwise each call would convert them.
    unbounded_box = torch.tensor([[0.0, 0.0, MAX_COORDINATE, MAX_COORDINATE]])

    def decode_window(coefficients: Tensor, x0: int, y0: int, x1: int, y1: int) -> Tensor:
        if x0 == x1 or y0 == y1:
            return torch.zeros((1, 1, 1), dtype=torch.bool)
        strips = []
        for rows in _clip_segments(row_segments, y0, y1):
            blocks = []
            for columns in _clip_segments(column_segments, x0, x1):
                size, scale, offset = (rows[0], columns[0]), (rows[1], columns[1]), (rows[2], columns[2])
                blocks.append(
                    prototypes_to_masks(protos, coefficients, unbounded_box, size, scale=scale, offset=offset)
                )
            strips.append(torch.cat(blocks, 2) if len(blocks) > 1 else blocks[0])
        return torch.cat(strips, 1) if len(strips) > 1 else strips[0]

    rows = zip(masks_in[:, None], windows.tolist(), strict=True)
    return windows, [decode_window(coefficients, *window) for coefficients, window in rows]


_OPS = "ultralytics.utils.ops"
_MASK_LOSS = "ultralytics.utils.loss:v8SegmentationLoss.calculate_segmentation_loss"

DEFINITION = PatchDefinition(
    library="ultralytics",
    tested_versions="8.4.279",
    fingerprints={
        _MASK_LOSS: "6f686baa33e47427",
        f"{_OPS}:_decode_masks": "58a4e373f21e45fb",
        f"{_OPS}:_mask_logits": "f27ca3db13ad973b",
        f"{_OPS}:crop_mask": "4fb4c31548fac48b",
        f"{_OPS}:letterbox_span": "7d7085c10640ecff",
        f"{_OPS}:process_mask": "dba4a5ebe97c61f4",
        f"{_OPS}:process_mask_local": "6f6bf84f9ad3bd18",
        f"{_OPS}:process_mask_native": "61fbe39a6e9a138e",
        f"{_OPS}:scale_masks": "cb3aff88754db430",
    },
    replacements={
        _MASK_LOSS: _compute_mask_loss,
        f"{_OPS}:_decode_masks": _decode_dense_masks,
        f"{_OPS}:process_mask_local": _decode_box_masks,
    },
)
