import torch
from torch import Tensor

from cpseg_fast import reference
from cpseg_fast._dispatch.backends import get_kernels, select_backend
from cpseg_fast._dispatch.registration import define_op, register_backward
from cpseg_fast.checks import (
    FLOAT_DTYPES,
    NUMERIC_DTYPES,
    check_no_grad,
    check_option,
    check_precision,
    check_tensor,
    validate_float,
)
from cpseg_fast.ops.common.buffers import allocate_grad

_WEIGHT_DTYPES = (*NUMERIC_DTYPES, torch.bool)


def polar_iou_loss(
    pred: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    avg_factor: float | Tensor | None = None,
) -> Tensor:
    """Compute PolarMask's Polar IoU loss between predicted and target ray distances.

    Only `pred` receives a gradient.

    Args:
        pred: Floating-point distances `[M,rays]`.
        target: Floating-point distances `[M,rays]`. The dtype may differ from that of `pred`.
        weight: Optional numeric or bool tensor `[M]`. A row of weight 0 contributes exactly 0 to the loss
            and the gradient, even if it contains NaN.
        reduction: `"mean"`, `"sum"` or `"none"`.
        avg_factor: Optional number or 0-d tensor that replaces M as the divisor of the mean. The mean is 0
            if its divisor is 0.

    Returns:
        A float32 scalar, or a float32 tensor `[M]` for `reduction="none"`.

    Raises:
        TypeError: If an argument has an unsupported type or dtype.
        ValueError: If a shape, device or `reduction` is invalid, if `avg_factor` is given with a reduction
            other than `"mean"`, or if an argument other than `pred` requires a gradient.

    Example:
        >>> cpseg_fast.polar_iou_loss(torch.full((8, 36), 10.0), torch.full((8, 36), 20.0))
        tensor(0.6931)
    """
    check_tensor("pred", pred, ("M", "rays"), FLOAT_DTYPES)
    backend = select_backend(pred, core=True)
    check_tensor("target", target, pred.shape, FLOAT_DTYPES, pred)
    check_no_grad("target", target)
    if weight is not None:
        check_tensor("weight", weight, pred.shape[:1], _WEIGHT_DTYPES, pred)
        check_no_grad("weight", weight)
    check_option("reduction", reduction, ("mean", "sum", "none"))
    if avg_factor is not None and reduction != "mean":
        raise ValueError(f"avg_factor applies to reduction='mean', not to {reduction!r}")
    if isinstance(avg_factor, Tensor):
        check_tensor("avg_factor", avg_factor, (), NUMERIC_DTYPES, None if avg_factor.is_cpu else pred)
        check_no_grad("avg_factor", avg_factor)
        if avg_factor.is_cpu and not pred.is_cpu:
            avg_factor = avg_factor.item()
    elif avg_factor is not None:
        avg_factor = validate_float("avg_factor", avg_factor)

    if backend == "reference":
        return reference.polar_iou_loss(pred, target, weight, reduction=reduction, avg_factor=avg_factor)
    check_precision(pred=pred, target=target)
    tensor_divisor, divisor = None, pred.shape[0] if reduction == "mean" else 1.0
    if isinstance(avg_factor, Tensor):
        tensor_divisor = avg_factor.float()
    elif avg_factor is not None:
        divisor = avg_factor
    weight = None if weight is None else weight.float()
    return _polar_iou_loss(pred, target, weight, tensor_divisor, divisor, reduction != "none", backend)


_INPUTS = (
    "Tensor pred, Tensor target, Tensor? weight, Tensor? avg_factor, Scalar divisor, bool reduce, str backend"
)


def _allocate_loss(
    pred: Tensor,
    target: Tensor,
    weight: Tensor | None,
    avg_factor: Tensor | None,
    divisor: float,
    reduce: bool,
    backend: str,
) -> Tensor:
    return pred.new_empty(() if reduce else pred.shape[:1], dtype=torch.float32)


@define_op(f"polar_iou_loss({_INPUTS}) -> Tensor", fake=_allocate_loss)
def _polar_iou_loss(
    pred: Tensor,
    target: Tensor,
    weight: Tensor | None,
    avg_factor: Tensor | None,
    divisor: float,
    reduce: bool,
    backend: str,
) -> Tensor:
    loss = _allocate_loss(pred, target, weight, avg_factor, divisor, reduce, backend)
    if not pred.numel():
        return loss.zero_()
    weight = None if weight is None else weight.contiguous()
    get_kernels(backend).polar_iou_loss(
        pred.contiguous(), target.contiguous(), weight, avg_factor, divisor, reduce, loss
    )
    return loss


@define_op(f"polar_iou_loss_backward(Tensor grad, {_INPUTS}) -> Tensor", fake=allocate_grad)
def _polar_iou_loss_backward(
    grad: Tensor,
    pred: Tensor,
    target: Tensor,
    weight: Tensor | None,
    avg_factor: Tensor | None,
    divisor: float,
    reduce: bool,
    backend: str,
) -> Tensor:
    grad_pred = allocate_grad(grad, pred)
    if pred.numel():
        weight = None if weight is None else weight.contiguous()
        get_kernels(backend).polar_iou_loss_backward(
            grad, pred.contiguous(), target.contiguous(), weight, avg_factor, divisor, grad_pred
        )
    return grad_pred


register_backward(_polar_iou_loss, _polar_iou_loss_backward)
