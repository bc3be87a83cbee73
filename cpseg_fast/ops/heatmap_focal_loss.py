from torch import Tensor

from cpseg_fast import reference
from cpseg_fast._dispatch.backends import get_kernels, select_backend
from cpseg_fast._dispatch.registration import define_op, register_backward
from cpseg_fast.checks import FLOAT_DTYPES, check_no_grad, check_precision, check_tensor
from cpseg_fast.ops.common.buffers import allocate_grad, allocate_sum


def heatmap_focal_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Compute CornerNet's penalty-reduced focal loss, summed over all cells.

    The papers divide the sum by the number of positives. Only `logits` receives a gradient.

    Args:
        logits: Floating-point tensor of any shape.
        targets: Floating-point tensor of the same shape, such as `ExtremeTargets.heatmaps`. Values of 1 or
            more are positives, and cells with negative values are ignored.

    Returns:
        The sum as a float32 scalar.

    Raises:
        TypeError: If an argument has an unsupported type or dtype.
        ValueError: If the shapes or devices differ, or if `targets` requires a gradient.

    Example:
        >>> cpseg_fast.heatmap_focal_loss(torch.zeros(3), torch.tensor([1.0, 0.5, -1]))
        tensor(0.1841)
    """
    check_tensor("logits", logits, getattr(logits, "shape", ()), FLOAT_DTYPES)
    check_tensor("targets", targets, logits.shape, FLOAT_DTYPES, logits)
    check_no_grad("targets", targets)
    backend = select_backend(logits)
    if backend == "reference":
        return reference.heatmap_focal_loss(logits, targets)
    check_precision(logits=logits, targets=targets)
    return _heatmap_focal_loss(logits.contiguous().view(-1), targets.contiguous().view(-1), backend)


@define_op("heatmap_focal_loss(Tensor logits, Tensor targets, str backend) -> Tensor", fake=allocate_sum)
def _heatmap_focal_loss(logits: Tensor, targets: Tensor, backend: str) -> Tensor:
    loss = allocate_sum(logits)
    get_kernels(backend).heatmap_focal_loss(logits.contiguous(), targets.contiguous(), loss)
    return loss


@define_op(
    "heatmap_focal_loss_backward(Tensor grad, Tensor logits, Tensor targets, str backend) -> Tensor",
    fake=allocate_grad,
)
def _heatmap_focal_loss_backward(grad: Tensor, logits: Tensor, targets: Tensor, backend: str) -> Tensor:
    grad_logits = allocate_grad(grad, logits)
    get_kernels(backend).heatmap_focal_loss_backward(
        grad, logits.contiguous(), targets.contiguous(), grad_logits
    )
    return grad_logits


register_backward(_heatmap_focal_loss, _heatmap_focal_loss_backward)
