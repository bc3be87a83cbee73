from collections.abc import Sequence

import torch
from torch import Tensor

from cpseg_fast import reference
from cpseg_fast._dispatch.backends import get_kernels, select_backend
from cpseg_fast._dispatch.registration import define_op
from cpseg_fast.checks import FLOAT_DTYPES, check_tensor
from cpseg_fast.ops.common.buffers import allocate_canvas, allocate_fake_row_masks
from cpseg_fast.ops.common.sampling import make_sampling, validate_boxes, validate_maps, validate_options
from cpseg_fast.structures import RLE
from cpseg_fast.structures.rle import make_rle


def prototypes_to_rle(
    prototypes: Tensor,
    coefficients: Tensor,
    boxes: Tensor,
    size: tuple[int, int],
    *,
    scale: tuple[float, float] | None = None,
    offset: tuple[float, float] = (0.0, 0.0),
    threshold: float = 0.0,
) -> RLE:
    """Decode the masks of YOLO-seg or YOLACT to RLE, computing only the logits under each box.

    The result is that of `logits_to_rle` on the float32 product of `coefficients` and `prototypes`.

    Args:
        prototypes: One image's prototypes `[C,h,w]`.
        coefficients: `[N,C]`: each instance's weights of the prototypes.
        boxes: `[N,4]` as (x0, y0, x1, y1) on the canvas. Only pixels whose center lies in
            `[x0, x1) x [y0, y1)` can be set. A box with a NaN gives an empty mask.
        size: The canvas's (height, width).
        scale: Prototype cells per pixel, as in `fuse_masks`. By default the prototypes cover the canvas.
        offset: The position of the canvas's top left corner on the prototypes, in cells, as in `fuse_masks`.
        threshold: The logit that a pixel must exceed.

    Returns:
        An `RLE` of N masks.

    Raises:
        TypeError: If an argument has the wrong type or dtype.
        ValueError: If a shape, device or option is invalid.

    Example:
        >>> prototypes = torch.tensor([[[1.0, 0.0]], [[0.0, 1.0]]])
        >>> coefficients, boxes = torch.tensor([[1.0, -1.0]]), torch.tensor([[0, 2, 8, 6]])
        >>> cpseg_fast.prototypes_to_rle(prototypes, coefficients, boxes, (8, 8)).boxes()
        tensor([[0., 2., 4., 6.]])
    """
    prototypes, coefficients, boxes, backend = _validate_tensors(prototypes, coefficients, boxes)
    size, scale, offset, threshold = validate_options(size, scale, offset, threshold)
    if backend == "reference":
        return reference.prototypes_to_rle(
            prototypes, coefficients, boxes, size, scale=scale, offset=offset, threshold=threshold
        )
    prototypes = _convert_prototypes(prototypes, backend)
    sampling = make_sampling(prototypes, size, scale, offset, threshold)
    runs = get_kernels(backend).prototypes_to_rle(prototypes, coefficients, boxes, sampling, size)
    return make_rle(runs, size)


def prototypes_to_masks(
    prototypes: Tensor,
    coefficients: Tensor,
    boxes: Tensor,
    size: tuple[int, int],
    *,
    scale: tuple[float, float] | None = None,
    offset: tuple[float, float] = (0.0, 0.0),
    threshold: float = 0.0,
) -> Tensor:
    """Return exactly the masks of `prototypes_to_rle` as a dense tensor.

    Args:
        prototypes: One image's prototypes `[C,h,w]`.
        coefficients: `[N,C]`: each instance's weights of the prototypes.
        boxes: `[N,4]` as (x0, y0, x1, y1) on the canvas.
        size: The canvas's (height, width).
        scale: As in `prototypes_to_rle`.
        offset: As in `prototypes_to_rle`.
        threshold: As in `prototypes_to_rle`.

    Returns:
        Bool masks `[N,H,W]`.

    Raises:
        TypeError: As `prototypes_to_rle` does.
        ValueError: As `prototypes_to_rle` does.

    Example:
        >>> prototypes = torch.tensor([[[1.0, 0.0]], [[0.0, 1.0]]])
        >>> coefficients, boxes = torch.tensor([[1.0, -1.0]]), torch.tensor([[1, 0, 4, 1]])
        >>> cpseg_fast.prototypes_to_masks(prototypes, coefficients, boxes, (1, 4))
        tensor([[[False,  True, False, False]]])
    """
    prototypes, coefficients, boxes, backend = _validate_tensors(prototypes, coefficients, boxes)
    size, scale, offset, threshold = validate_options(size, scale, offset, threshold)
    if backend == "reference":
        return reference.prototypes_to_masks(
            prototypes, coefficients, boxes, size, scale=scale, offset=offset, threshold=threshold
        )
    return _prototypes_to_masks(coefficients, *size, prototypes, boxes, scale, offset, threshold, backend)


def _validate_tensors(
    prototypes: Tensor, coefficients: Tensor, boxes: Tensor
) -> tuple[Tensor, Tensor, Tensor, str]:
    """Return the detached tensors and their backend."""
    prototypes = validate_maps("prototypes", prototypes)
    check_tensor("coefficients", coefficients, ("N", prototypes.shape[0]), FLOAT_DTYPES, prototypes)
    backend = select_backend(prototypes)
    boxes = validate_boxes(boxes, coefficients, backend)
    return prototypes, coefficients.detach(), boxes, backend


def _convert_prototypes(prototypes: Tensor, backend: str) -> Tensor:
    """The CPU kernel reads rows of float32. Boxes overlap, so other inputs are converted up front."""
    if backend != "cpu" or (prototypes.dtype == torch.float32 and prototypes.stride(2) == 1):
        return prototypes
    return prototypes.new_empty(prototypes.shape, dtype=torch.float32).copy_(prototypes)


@define_op(
    "prototypes_to_masks(Tensor coefficients, SymInt height, SymInt width, Tensor prototypes, Tensor boxes, "
    "float[]? scale, float[] offset, float threshold, str backend) -> Tensor",
    fake=allocate_fake_row_masks,
)
def _prototypes_to_masks(
    coefficients: Tensor,
    height: int,
    width: int,
    prototypes: Tensor,
    boxes: Tensor,
    scale: Sequence[float] | None,
    offset: Sequence[float],
    threshold: float,
    backend: str,
) -> Tensor:
    masks = allocate_canvas(prototypes, (coefficients.shape[0], height, width), torch.bool, backend)
    if masks.numel():
        prototypes = _convert_prototypes(prototypes, backend)
        sampling = make_sampling(prototypes, (height, width), scale, offset, threshold)
        get_kernels(backend).prototypes_to_masks(prototypes, coefficients, boxes, sampling, masks)
    return masks
