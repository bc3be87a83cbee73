from torch import Tensor

from cpseg_fast import reference
from cpseg_fast._dispatch.backends import get_kernels, select_backend
from cpseg_fast._dispatch.registration import define_op, register_backward
from cpseg_fast.checks import (
    FLOAT_DTYPES,
    MAX_COORDINATE,
    NUMERIC_DTYPES,
    check_no_grad,
    check_precision,
    check_tensor,
    validate_float,
    validate_int,
    validate_size,
)
from cpseg_fast.ops.common.buffers import allocate_grad
from cpseg_fast.structures.allocation import allocate_empty


def soft_rasterize(
    contours: Tensor, boxes: Tensor, size: tuple[int, int] = (64, 64), *, softness: float = 1.0
) -> Tensor:
    """Rasterize contours into soft masks that are differentiable with respect to the vertices.

    For the dice loss, `contour_dice_loss` is faster and stores no mask.

    Args:
        contours: Floating-point tensor `[N,K,2]` of closed contours, which may self-intersect.
        boxes: Tensor `[N,4]` with the `(x0, y0, x1, y1)` of the image region that each mask covers.
        size: `(h, w)` of each mask, in cells.
        softness: Width of the sigmoid transition, in cells.

    Returns:
        Float32 tensor `[N,h,w]` with values in [0, 1].

    Raises:
        TypeError: If an argument has an unsupported type or dtype.
        ValueError: If a shape, device or option is invalid, or if `boxes` requires a gradient.

    Example:
        >>> contours = torch.tensor([[[10.0, 10], [50, 14], [30, 44]]], requires_grad=True)
        >>> masks = cpseg_fast.soft_rasterize(contours, torch.tensor([[0, 0, 64, 64]]), (32, 32))
        >>> masks.sum().backward()
        >>> contours.grad[0, 0].sign()  # The area grows as the top-left vertex moves outward.
        tensor([-1., -1.])
    """
    softness, size = validate_outlines(contours, boxes, softness), validate_size("size", size)
    backend = select_backend(contours)
    if backend == "reference":
        return reference.soft_rasterize(contours, boxes, size, softness=softness)
    check_precision(contours=contours)
    return _soft_rasterize(contours.float(), boxes.float(), *size, softness, backend)


def validate_outlines(contours: Tensor, boxes: Tensor, softness: float) -> float:
    """Check the arguments shared with `contour_dice_loss`, and return `softness` as a float."""
    check_tensor("contours", contours, ("N", "K", 2), FLOAT_DTYPES)
    validate_int("contours' point count", contours.shape[1], 1, MAX_COORDINATE)
    check_tensor("boxes", boxes, (contours.shape[0], 4), NUMERIC_DTYPES, contours)
    check_no_grad("boxes", boxes)
    return validate_float("softness", softness, 1 / MAX_COORDINATE, MAX_COORDINATE)


_INPUTS = "Tensor contours, Tensor boxes, SymInt height, SymInt width, float softness, str backend"


def _allocate_masks(contours: Tensor, boxes: Tensor, height: int, width: int, *_: object) -> Tensor:
    return allocate_empty(contours, (contours.shape[0], height, width), contours.dtype)


@define_op(f"soft_rasterize({_INPUTS}) -> Tensor", fake=_allocate_masks)
def _soft_rasterize(
    contours: Tensor, boxes: Tensor, height: int, width: int, softness: float, backend: str
) -> Tensor:
    masks = _allocate_masks(contours, boxes, height, width)
    if masks.numel():
        get_kernels(backend).soft_rasterize(contours.contiguous(), boxes.contiguous(), softness, masks)
    return masks


@define_op(f"soft_rasterize_backward(Tensor grad, {_INPUTS}) -> Tensor", fake=allocate_grad)
def _soft_rasterize_backward(
    grad: Tensor, contours: Tensor, boxes: Tensor, height: int, width: int, softness: float, backend: str
) -> Tensor:
    grad_contours = allocate_grad(grad, contours).zero_()
    if grad.numel():
        grad, contours, boxes = grad.contiguous(), contours.contiguous(), boxes.contiguous()
        get_kernels(backend).soft_rasterize_backward(grad, contours, boxes, softness, grad_contours)
    return grad_contours


register_backward(_soft_rasterize, _soft_rasterize_backward)
