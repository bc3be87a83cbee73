import torch
from torch import Tensor

from cpseg_fast import reference
from cpseg_fast._dispatch.backends import get_kernels, select_backend
from cpseg_fast._dispatch.registration import define_op, register_backward
from cpseg_fast.checks import (
    FLOAT_DTYPES,
    MASK_DTYPES,
    NUMERIC_DTYPES,
    check_no_grad,
    check_precision,
    check_tensor,
    validate_size,
)
from cpseg_fast.ops.common.buffers import allocate_grad
from cpseg_fast.ops.soft_rasterize import validate_outlines


def contour_dice_loss(
    contours: Tensor, boxes: Tensor, targets: Tensor, *, weight: Tensor | None = None, softness: float = 1.0
) -> Tensor:
    """Compute the dice loss of each `soft_rasterize` mask without materializing the masks.

    Only `contours` receives a gradient.

    Args:
        contours: Floating-point tensor `[N,K,2]`, as in `soft_rasterize`.
        boxes: Tensor `[N,4]`, as in `soft_rasterize`.
        targets: Tensor `[N,h,w]` over the cells of each box: bool, uint8 (nonzero is foreground), or
            floating point in [0, 1].
        weight: Optional numeric or bool tensor `[N]`. A row of weight 0 is skipped: its loss and gradient
            are exactly 0, even if it contains NaN.
        softness: Width of the sigmoid transition, in cells.

    Returns:
        Float32 tensor `[N]` with the weighted loss of each contour.

    Raises:
        TypeError: If an argument has an unsupported type or dtype.
        ValueError: If a shape, device or `softness` is invalid, or if `boxes`, `targets` or `weight`
            requires a gradient.

    Example:
        >>> contours = torch.tensor([[[10.0, 10], [50, 14], [30, 44]]], requires_grad=True)
        >>> targets = cpseg_fast.rasterize(torch.tensor([[[8, 8], [56, 8], [32, 56]]]), (64, 64))
        >>> loss = cpseg_fast.contour_dice_loss(contours, torch.tensor([[0, 0, 64, 64]]), targets)
        >>> loss.sum().backward()
        >>> loss.shape, contours.grad.shape
        (torch.Size([1]), torch.Size([1, 3, 2]))
    """
    softness = validate_outlines(contours, boxes, softness)
    check_tensor("targets", targets, (contours.shape[0], "h", "w"), (*MASK_DTYPES, *FLOAT_DTYPES), contours)
    check_no_grad("targets", targets)
    validate_size("targets' height and width", targets.shape[1:], low=1)
    if weight is not None:
        check_tensor("weight", weight, contours.shape[:1], (*NUMERIC_DTYPES, torch.bool), contours)
        check_no_grad("weight", weight)
    backend = select_backend(contours)
    if backend == "reference":
        return reference.contour_dice_loss(contours, boxes, targets, weight=weight, softness=softness)
    check_precision(contours=contours)
    targets = targets.float() if targets.dtype == torch.float64 else targets
    weight = None if weight is None else weight.float()
    needs_grad = contours.requires_grad and torch.is_grad_enabled()
    inputs = contours.float(), boxes.float(), targets, weight, softness, needs_grad, backend
    return _contour_dice_loss(*inputs)[0]


def _allocate_outputs(
    contours: Tensor,
    boxes: Tensor,
    targets: Tensor,
    weight: Tensor | None,
    softness: float,
    needs_grad: bool,
    backend: str,
) -> tuple[Tensor, Tensor]:
    count, vertex_count, _ = contours.shape
    return contours.new_empty(count), contours.new_zeros((count, vertex_count if needs_grad else 0, 2))


_INPUTS = (
    "Tensor contours, Tensor boxes, Tensor targets, Tensor? weight, float softness, bool needs_grad, "
    "str backend"
)


@define_op(f"contour_dice_loss({_INPUTS}) -> (Tensor, Tensor)", fake=_allocate_outputs)
def _contour_dice_loss(
    contours: Tensor,
    boxes: Tensor,
    targets: Tensor,
    weight: Tensor | None,
    softness: float,
    needs_grad: bool,
    backend: str,
) -> tuple[Tensor, Tensor]:
    """Return the losses, and with `needs_grad` their gradients, which share the search for nearest edges."""
    loss, gradients = _allocate_outputs(contours, boxes, targets, weight, softness, needs_grad, backend)
    if loss.numel():
        contours, boxes, targets = contours.contiguous(), boxes.contiguous(), targets.contiguous()
        weight = None if weight is None else weight.contiguous()
        get_kernels(backend).contour_dice_loss(
            contours, boxes, targets, weight, softness, loss, gradients if needs_grad else None
        )
    return loss, gradients


@define_op(
    f"contour_dice_loss_backward(Tensor grad, Tensor gradients, {_INPUTS}) -> Tensor",
    fake=lambda grad, gradients, contours, *_: allocate_grad(grad, contours),
)
def _contour_dice_loss_backward(
    grad: Tensor,
    gradients: Tensor,
    contours: Tensor,
    boxes: Tensor,
    targets: Tensor,
    weight: Tensor | None,
    softness: float,
    needs_grad: bool,
    backend: str,
) -> Tensor:
    if not needs_grad:  # inside torch.vmap, `requires_grad` is false even for a differentiated tensor
        _, gradients = _contour_dice_loss.function(contours, boxes, targets, weight, softness, True, backend)
    # The gradient of a skipped row stays 0 if `grad` is not finite.
    return (gradients * grad[:, None, None]).masked_fill_(gradients == 0, 0).contiguous()


register_backward(_contour_dice_loss, _contour_dice_loss_backward)
