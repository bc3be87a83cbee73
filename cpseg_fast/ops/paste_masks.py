from typing import Literal

import numpy as np
import torch
from torch import Tensor

from cpseg_fast import reference
from cpseg_fast._dispatch.backends import get_kernels, select_backend
from cpseg_fast._dispatch.registration import define_op
from cpseg_fast.checks import FLOAT_DTYPES, check_option, check_tensor, validate_float, validate_size
from cpseg_fast.ops.common.buffers import allocate_canvas, allocate_fake_row_masks
from cpseg_fast.ops.common.sampling import validate_boxes, validate_maps
from cpseg_fast.structures import RLE
from cpseg_fast.structures.rle import make_rle


def paste_masks(
    masks: Tensor,
    boxes: Tensor,
    size: tuple[int, int],
    *,
    threshold: float = 0.5,
    convention: Literal["detectron2", "torchvision"] = "detectron2",
) -> Tensor:
    """Resize Mask R-CNN's box-relative masks to their boxes, and threshold them on the canvas.

    Args:
        masks: Probabilities `[N,m,m]`.
        boxes: `[N,4]` as (x0, y0, x1, y1) on the canvas. A box that is empty, inverted, not finite or off the
            canvas gives an empty mask.
        size: The canvas's (height, width).
        threshold: A probability, from 0 to 1.
        convention: `"detectron2"` samples bilinearly at the pixel centers, with zeros outside the mask, and
            keeps samples `>= threshold`. `"torchvision"` gives the pixels of that library's
            `paste_masks_in_image(...) > threshold`, which truncates each box to whole pixels.

    Returns:
        Bool masks `[N,H,W]`.

    Raises:
        TypeError: If an argument has the wrong type or dtype.
        ValueError: If a shape, device or option is invalid.

    Example:
        >>> left_half = torch.tensor([[[0.9, 0.0], [0.9, 0.0]]])
        >>> cpseg_fast.paste_masks(left_half, torch.tensor([[1, 0, 5, 1]]), (1, 6))
        tensor([[[False,  True,  True, False, False, False]]])
    """
    masks, boxes, backend = _validate_tensors(masks, boxes)
    size, threshold = _validate_options(size, threshold, convention)
    if backend == "reference":
        return reference.paste_masks(masks, boxes, size, threshold=threshold, convention=convention)
    return _paste_masks(masks, *size, boxes, threshold, convention, backend)


def paste_masks_rle(
    masks: Tensor,
    boxes: Tensor,
    size: tuple[int, int],
    *,
    threshold: float = 0.5,
    convention: Literal["detectron2", "torchvision"] = "detectron2",
) -> RLE:
    """Encode exactly the masks of `paste_masks` as RLE, without materializing a dense mask.

    Args:
        masks: Probabilities `[N,m,m]`.
        boxes: `[N,4]` as (x0, y0, x1, y1) on the canvas.
        size: The canvas's (height, width).
        threshold: As in `paste_masks`.
        convention: As in `paste_masks`.

    Returns:
        An `RLE` of N masks.

    Raises:
        TypeError: As `paste_masks` does.
        ValueError: As `paste_masks` does.

    Example:
        >>> boxes = torch.tensor([[10, 20, 50, 60]])
        >>> cpseg_fast.paste_masks_rle(torch.ones(1, 28, 28), boxes, (100, 100)).boxes()
        tensor([[10., 20., 50., 60.]])
    """
    masks, boxes, backend = _validate_tensors(masks, boxes)
    size, threshold = _validate_options(size, threshold, convention)
    if backend == "reference":
        return reference.paste_masks_rle(masks, boxes, size, threshold=threshold, convention=convention)
    threshold, integer_boxes = _get_kernel_options(threshold, convention)
    return make_rle(get_kernels(backend).paste_masks_rle(masks, boxes, threshold, integer_boxes, size), size)


def _validate_tensors(masks: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor, str]:
    """Return the tensors as their backend reads them, and that backend."""
    check_tensor("masks", masks, ("N", "m", "m"), FLOAT_DTYPES)
    if masks.shape[1] != masks.shape[2]:
        raise ValueError(f"masks must have shape [N, m, m], not {list(masks.shape)}")
    masks, backend = validate_maps("masks", masks), select_backend(masks)
    return masks, validate_boxes(boxes, masks, backend), backend


def _validate_options(size: object, threshold: object, convention: object) -> tuple[tuple[int, int], float]:
    check_option("convention", convention, ("detectron2", "torchvision"))
    return validate_size("size", size), validate_float("threshold", threshold, 0, 1)


def _get_kernel_options(threshold: float, convention: str) -> tuple[float, bool]:
    """Return the float32 value that a sample must exceed, and whether boxes are truncated to integers."""
    if convention == "torchvision":
        return threshold, True
    # The predecessor of 0 is subnormal, which `torch.set_flush_denormal` would turn back into 0.
    predecessor = float(np.nextafter(np.float32(threshold), np.float32(-1)))
    return predecessor if predecessor >= 0 else -torch.finfo(torch.float32).tiny, False


@define_op(
    "paste_masks(Tensor probabilities, SymInt height, SymInt width, Tensor boxes, float threshold, "
    "str convention, str backend) -> Tensor",
    fake=allocate_fake_row_masks,
)
def _paste_masks(
    probabilities: Tensor,
    height: int,
    width: int,
    boxes: Tensor,
    threshold: float,
    convention: str,
    backend: str,
) -> Tensor:
    masks = allocate_canvas(probabilities, (probabilities.shape[0], height, width), torch.bool, backend)
    if masks.numel():
        threshold, integer_boxes = _get_kernel_options(threshold, convention)
        get_kernels(backend).paste_masks(probabilities, boxes, threshold, integer_boxes, masks)
    return masks
