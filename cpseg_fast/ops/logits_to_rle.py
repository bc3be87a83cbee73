from collections.abc import Sequence

import torch
from torch import Tensor

from cpseg_fast import reference
from cpseg_fast._dispatch.backends import get_kernels, select_backend
from cpseg_fast._dispatch.registration import define_op
from cpseg_fast.ops.common.buffers import allocate_canvas, allocate_fake_row_masks
from cpseg_fast.ops.common.sampling import make_sampling, validate_boxes, validate_maps, validate_options
from cpseg_fast.structures import RLE
from cpseg_fast.structures.rle import make_rle


def logits_to_rle(
    logits: Tensor,
    size: tuple[int, int],
    *,
    scale: tuple[float, float] | None = None,
    offset: tuple[float, float] = (0.0, 0.0),
    boxes: Tensor | None = None,
    threshold: float = 0.0,
) -> RLE:
    """Upsample, threshold and encode low-resolution mask logits, without materializing a dense mask.

    Args:
        logits: `[N,h,w]`.
        size: The canvas's (height, width).
        scale: Map cells per pixel, as in `fuse_masks`. By default the maps cover the canvas.
        offset: The position of the canvas's top left corner on the maps, in cells, as in `fuse_masks`.
        boxes: `[N,4]` as (x0, y0, x1, y1) on the canvas. Only pixels whose center lies in
            `[x0, x1) x [y0, y1)` can be set. A box with a NaN gives an empty mask.
        threshold: The logit that a pixel must exceed.

    Returns:
        An `RLE` of N masks.

    Raises:
        TypeError: If an argument has the wrong type or dtype.
        ValueError: If a shape, device or option is invalid.

    Example:
        >>> logits = torch.tensor([[[1.0, -1.0], [1.0, -1.0]]])
        >>> cpseg_fast.logits_to_rle(logits, (8, 8)).boxes()
        tensor([[0., 0., 4., 8.]])
    """
    logits, boxes, backend = _validate_tensors(logits, boxes)
    size, scale, offset, threshold = validate_options(size, scale, offset, threshold)
    if backend == "reference":
        return reference.logits_to_rle(
            logits, size, scale=scale, offset=offset, boxes=boxes, threshold=threshold
        )
    sampling = make_sampling(logits, size, scale, offset, threshold)
    return make_rle(get_kernels(backend).logits_to_rle(logits, boxes, sampling, size), size)


def logits_to_masks(
    logits: Tensor,
    size: tuple[int, int],
    *,
    scale: tuple[float, float] | None = None,
    offset: tuple[float, float] = (0.0, 0.0),
    boxes: Tensor | None = None,
    threshold: float = 0.0,
) -> Tensor:
    """Return exactly the masks of `logits_to_rle` as a dense tensor, without materializing upsampled logits.

    Args:
        logits: `[N,h,w]`.
        size: The canvas's (height, width).
        scale: As in `logits_to_rle`.
        offset: As in `logits_to_rle`.
        boxes: As in `logits_to_rle`.
        threshold: As in `logits_to_rle`.

    Returns:
        Bool masks `[N,H,W]`.

    Raises:
        TypeError: As `logits_to_rle` does.
        ValueError: As `logits_to_rle` does.

    Example:
        >>> logits = torch.tensor([[[1.0, -1.0]]])
        >>> cpseg_fast.logits_to_masks(logits, (1, 4), offset=(0, 0.5))
        tensor([[[ True, False, False, False]]])
    """
    logits, boxes, backend = _validate_tensors(logits, boxes)
    size, scale, offset, threshold = validate_options(size, scale, offset, threshold)
    if backend == "reference":
        return reference.logits_to_masks(
            logits, size, scale=scale, offset=offset, boxes=boxes, threshold=threshold
        )
    return _logits_to_masks(logits, *size, boxes, scale, offset, threshold, backend)


def _validate_tensors(logits: Tensor, boxes: Tensor | None) -> tuple[Tensor, Tensor | None, str]:
    """Return the tensors as their backend reads them, and that backend."""
    logits = validate_maps("logits", logits)
    backend = select_backend(logits)
    return logits, None if boxes is None else validate_boxes(boxes, logits, backend), backend


@define_op(
    "logits_to_masks(Tensor logits, SymInt height, SymInt width, Tensor? boxes, float[]? scale, "
    "float[] offset, float threshold, str backend) -> Tensor",
    fake=allocate_fake_row_masks,
)
def _logits_to_masks(
    logits: Tensor,
    height: int,
    width: int,
    boxes: Tensor | None,
    scale: Sequence[float] | None,
    offset: Sequence[float],
    threshold: float,
    backend: str,
) -> Tensor:
    masks = allocate_canvas(logits, (logits.shape[0], height, width), torch.bool, backend)
    if masks.numel():
        sampling = make_sampling(logits, (height, width), scale, offset, threshold)
        get_kernels(backend).logits_to_masks(logits, boxes, sampling, masks)
    return masks
