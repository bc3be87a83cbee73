from torch import Tensor

from cpseg_fast import reference
from cpseg_fast._dispatch.backends import get_kernels, select_backend
from cpseg_fast._dispatch.registration import define_op, register_backward
from cpseg_fast.checks import (
    FLOAT_DTYPES,
    INTEGER_DTYPES,
    check_precision,
    check_range,
    check_tensor,
    validate_float,
)
from cpseg_fast.ops.common.buffers import allocate_grad, allocate_sum

IGNORED = -2


def focal_loss(logits: Tensor, labels: Tensor, *, alpha: float = 0.25, gamma: float = 2.0) -> Tensor:
    """Compute the summed sigmoid focal loss from integer labels, without a one-hot tensor.

    Args:
        logits: Floating-point tensor `[...,C]`.
        labels: Integer tensor `[...]` of classes in `[0, C)`, -1 for background or -2 for ignored rows, as
            `polar_targets` returns them.
        alpha: Weight of the positive class, at most 1. A negative value disables the weighting.
        gamma: Focusing exponent, from 0 to 100.

    Returns:
        The sum as a float32 scalar.

    Raises:
        TypeError: If an argument has an unsupported type or dtype.
        ValueError: If a shape, device or option is invalid, or if a label on the CPU is out of range.

    Example:
        >>> cpseg_fast.focal_loss(torch.zeros(3, 2), torch.tensor([1, -1, -2]))
        tensor(0.4332)
    """
    check_tensor("logits", logits, (*getattr(logits, "shape", ())[:-1], "C"), FLOAT_DTYPES)
    check_tensor("labels", labels, logits.shape[:-1], INTEGER_DTYPES, logits)
    alpha, gamma = validate_float("alpha", alpha, -1, 1), validate_float("gamma", gamma, 0, 100)
    backend = select_backend(logits)
    if backend == "reference":
        check_range("labels", labels, logits.shape[-1], IGNORED)
        return reference.focal_loss(logits, labels, alpha=alpha, gamma=gamma)
    check_precision(logits=logits)
    return _focal_loss(logits, labels, alpha, gamma, backend)


_INPUTS = "Tensor logits, Tensor labels, float alpha, float gamma, str backend"


def _flatten_rows(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    return logits.contiguous().view(-1, logits.shape[-1]), labels.long().contiguous()


@define_op(f"focal_loss({_INPUTS}) -> Tensor", fake=allocate_sum)
def _focal_loss(logits: Tensor, labels: Tensor, alpha: float, gamma: float, backend: str) -> Tensor:
    check_range("labels", labels, logits.shape[-1], IGNORED)
    loss = allocate_sum(logits)
    if not logits.numel():
        return loss.zero_()
    get_kernels(backend).focal_loss(*_flatten_rows(logits, labels), alpha, gamma, loss)
    return loss


@define_op(f"focal_loss_backward(Tensor grad, {_INPUTS}) -> Tensor", fake=allocate_grad)
def _focal_loss_backward(
    grad: Tensor, logits: Tensor, labels: Tensor, alpha: float, gamma: float, backend: str
) -> Tensor:
    grad_logits = allocate_grad(grad, logits)
    if logits.numel():
        get_kernels(backend).focal_loss_backward(
            grad, *_flatten_rows(logits, labels), alpha, gamma, grad_logits
        )
    return grad_logits


register_backward(_focal_loss, _focal_loss_backward)
