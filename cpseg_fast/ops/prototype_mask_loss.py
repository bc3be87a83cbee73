import torch
from torch import Tensor

from cpseg_fast import reference
from cpseg_fast._dispatch.backends import get_kernels, select_backend
from cpseg_fast._dispatch.registration import define_op, register_backward
from cpseg_fast.checks import (
    FLOAT_DTYPES,
    INTEGER_DTYPES,
    NUMERIC_DTYPES,
    check_no_grad,
    check_precision,
    check_tensor,
    validate_size,
)
from cpseg_fast.ops.common.buffers import allocate_grad
from cpseg_fast.ops.common.mask_heads import check_index


def prototype_mask_loss(
    prototypes: Tensor,
    coefficients: Tensor,
    boxes: Tensor,
    image_index: Tensor,
    targets: Tensor,
    target_index: Tensor,
) -> Tensor:
    """Sum the binary cross-entropy of each prototype mask over its box, without materializing the masks.

    This is the mask loss of YOLO-seg and YOLACT, before normalization. The logits of row n are
    `coefficients[n] @ prototypes[image_index[n]]`. `prototypes` and `coefficients` receive gradients.

    Args:
        prototypes: Tensor `[B,C,h,w]`.
        coefficients: Tensor `[N,C]`.
        boxes: Tensor `[N,4]` of (x0, y0, x1, y1) in cells. The sum covers the cells whose center lies in
            `[x0, x1) x [y0, y1)`. An empty, inverted or off-canvas box, or one with a NaN, has zero loss and
            zero gradients.
        image_index: Integer tensor `[N]` of indices into the batch, in any order.
        targets: Bool masks `[T,h,w]`, or label images `[B,h,w]` of any integer dtype, including uint8.
        target_index: Integer tensor `[N]`. The target of row n is `targets[target_index[n]]` for bool masks,
            and `targets[image_index[n]] == target_index[n]` for label images. On a GPU, a row with an
            out-of-range index has zero loss.

    Returns:
        Float32 tensor `[N]` with the summed loss of each row.

    Raises:
        TypeError: If an argument has an unsupported type or dtype.
        ValueError: If a shape or device is invalid, if an index on the CPU is out of range, or if `boxes`
            requires a gradient.

    Example:
        >>> prototypes, coefficients = torch.randn(1, 32, 8, 8), torch.zeros(1, 32)  # probability 0.5
        >>> boxes, index = torch.tensor([[1.0, 1, 6, 3]]), torch.tensor([0])  # 10 cells
        >>> targets = torch.ones(1, 8, 8, dtype=torch.bool)
        >>> cpseg_fast.prototype_mask_loss(prototypes, coefficients, boxes, index, targets, index)
        tensor([6.9315])
    """
    check_tensor("prototypes", prototypes, ("B", "C", "h", "w"), FLOAT_DTYPES)
    batch_size, channels, height, width = prototypes.shape
    validate_size("the size of prototypes", (height, width))
    check_tensor("coefficients", coefficients, ("N", channels), FLOAT_DTYPES, prototypes)
    count = coefficients.shape[0]
    check_tensor("boxes", boxes, (count, 4), NUMERIC_DTYPES, prototypes)
    check_no_grad("boxes", boxes)
    check_tensor("image_index", image_index, (count,), INTEGER_DTYPES, prototypes)
    check_tensor("targets", targets, ("T", height, width), (torch.bool, *INTEGER_DTYPES), prototypes)
    if targets.dtype != torch.bool and targets.shape[0] != batch_size:
        raise ValueError(
            f"targets of dtype {targets.dtype} are label images and must have shape "
            f"[{batch_size}, {height}, {width}], not {list(targets.shape)}; pass per-instance masks as bool"
        )
    check_tensor("target_index", target_index, (count,), INTEGER_DTYPES, prototypes)

    inputs = prototypes, coefficients, boxes, image_index, targets, target_index
    backend = select_backend(prototypes)
    if backend == "reference":
        _check_indices(prototypes, image_index, targets, target_index)
        return reference.prototype_mask_loss(*inputs)
    check_precision(prototypes=prototypes, coefficients=coefficients)
    return _prototype_mask_loss(*inputs, backend)


def _check_indices(prototypes: Tensor, image_index: Tensor, targets: Tensor, target_index: Tensor) -> None:
    check_index("image_index", image_index, prototypes.shape[0])
    if targets.dtype == torch.bool:
        check_index("target_index", target_index, targets.shape[0])


def _prepare_inputs(
    prototypes: Tensor,
    coefficients: Tensor,
    boxes: Tensor,
    image_index: Tensor,
    targets: Tensor,
    target_index: Tensor,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, bool]:
    """Check the indices, and return the arguments that both kernels share."""
    _check_indices(prototypes, image_index, targets, target_index)
    is_label_image = targets.dtype != torch.bool
    return (
        prototypes,
        coefficients.contiguous(),
        (boxes if boxes.is_floating_point() else boxes.float()).contiguous(),
        image_index.long().contiguous(),
        targets.long() if is_label_image and backend == "cpu" else targets,
        target_index.long().contiguous(),
        is_label_image,
    )


def _allocate_loss(prototypes: Tensor, coefficients: Tensor, *_: object) -> Tensor:
    return coefficients.new_empty(coefficients.shape[0], dtype=torch.float32)


def _allocate_grads(
    grad: Tensor, prototypes: Tensor, coefficients: Tensor, *_: object
) -> tuple[Tensor, Tensor]:
    return allocate_grad(grad, prototypes), allocate_grad(grad, coefficients)


_INPUTS = (
    "Tensor prototypes, Tensor coefficients, Tensor boxes, Tensor image_index, Tensor targets, "
    "Tensor target_index, str backend"
)


@define_op(f"prototype_mask_loss({_INPUTS}) -> Tensor", fake=_allocate_loss)
def _prototype_mask_loss(
    prototypes: Tensor,
    coefficients: Tensor,
    boxes: Tensor,
    image_index: Tensor,
    targets: Tensor,
    target_index: Tensor,
    backend: str,
) -> Tensor:
    loss = _allocate_loss(prototypes, coefficients)
    if loss.numel():
        inputs = _prepare_inputs(prototypes, coefficients, boxes, image_index, targets, target_index, backend)
        get_kernels(backend).prototype_mask_loss(*inputs, loss)
    return loss


@define_op(f"prototype_mask_loss_backward(Tensor grad, {_INPUTS}) -> (Tensor, Tensor)", fake=_allocate_grads)
def _prototype_mask_loss_backward(
    grad: Tensor,
    prototypes: Tensor,
    coefficients: Tensor,
    boxes: Tensor,
    image_index: Tensor,
    targets: Tensor,
    target_index: Tensor,
    backend: str,
) -> tuple[Tensor, Tensor]:
    grad_prototypes, grad_coefficients = _allocate_grads(grad, prototypes, coefficients)
    if not (grad_prototypes.numel() and grad_coefficients.numel()):
        return grad_prototypes.zero_(), grad_coefficients.zero_()
    inputs = _prepare_inputs(prototypes, coefficients, boxes, image_index, targets, target_index, backend)
    get_kernels(backend).prototype_mask_loss_backward(grad, *inputs, grad_prototypes, grad_coefficients)
    return grad_prototypes, grad_coefficients


register_backward(_prototype_mask_loss, _prototype_mask_loss_backward)
