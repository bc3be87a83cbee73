import torch
from torch import Tensor

from cpseg_fast import reference
from cpseg_fast._dispatch.backends import get_kernels, select_backend
from cpseg_fast._dispatch.registration import define_op, register_backward
from cpseg_fast.checks import (
    INTEGER_DTYPES,
    MASK_DTYPES,
    NUMERIC_DTYPES,
    check_no_grad,
    check_precision,
    check_tensor,
    validate_int,
)
from cpseg_fast.ops.common.buffers import allocate_dice_outputs
from cpseg_fast.ops.common.mask_heads import (
    HEADS_SCHEMA,
    allocate_head_grads,
    check_heads,
    check_index,
    make_mask_heads,
    validate_stride,
)


def dynamic_mask_dice_loss(
    features: Tensor,
    params: Tensor,
    locations: Tensor,
    scales: Tensor,
    image_index: Tensor,
    targets: Tensor,
    target_index: Tensor,
    *,
    weight: Tensor | None = None,
    stride: int = 8,
    upsample: int = 2,
) -> Tensor:
    """Compute the dice loss of each upsampled `dynamic_mask_head` mask without materializing the masks.

    `features` and `params` receive gradients.

    Args:
        features: Tensor `[B,C,h,w]`, as in `dynamic_mask_head`.
        params: Tensor `[N,8C+105]`, as in `dynamic_mask_head`.
        locations: Tensor `[N,2]`, as in `dynamic_mask_head`.
        scales: Tensor `[N]`, as in `dynamic_mask_head`.
        image_index: Integer tensor `[N]` of indices into the batch.
        targets: Bool or uint8 tensor `[T,upsample*h,upsample*w]`; nonzero is foreground. It is not copied,
            whatever its strides.
        target_index: Integer tensor `[N]` of indices into `targets`. Several rows may share a target. On a
            GPU, a row whose `target_index` or `image_index` is out of range is treated as having weight 0.
        weight: Optional numeric or bool tensor `[N]`. A row of weight 0 is skipped: its loss and gradients
            are exactly 0, even if it contains NaN or invalid indices.
        stride: Cell size of `features`, in pixels.
        upsample: Bilinear upsampling factor of the logits: 1, 2 or 4.

    Returns:
        Float32 tensor `[N]` with the weighted loss of each instance.

    Raises:
        TypeError: If an argument has an unsupported type or dtype.
        ValueError: If a shape, device or option is invalid, if an index on the CPU is out of range, or if
            `locations`, `scales` or `weight` requires a gradient.

    Example:
        >>> features, params = torch.randn(1, 8, 4, 4), torch.zeros(1, 169)  # probability 0.5 everywhere
        >>> locations, scales, index = torch.tensor([[16.0, 16]]), torch.tensor([64.0]), torch.tensor([0])
        >>> targets = torch.ones(1, 8, 8, dtype=torch.bool)
        >>> cpseg_fast.dynamic_mask_dice_loss(features, params, locations, scales, index, targets, index)
        tensor([0.2000])
    """
    check_heads(features, params, locations, scales, image_index)
    stride, upsample = validate_stride(stride), validate_int("upsample", upsample, 1, 4)
    if upsample == 3:
        raise ValueError("upsample must be 1, 2 or 4, not 3")
    target_size = upsample * features.shape[2], upsample * features.shape[3]
    check_tensor("targets", targets, ("T", *target_size), MASK_DTYPES, features)
    check_tensor("target_index", target_index, params.shape[:1], INTEGER_DTYPES, features)
    if weight is not None:
        check_tensor("weight", weight, params.shape[:1], (*NUMERIC_DTYPES, torch.bool), features)
        check_no_grad("weight", weight)

    inputs = features, params, locations, scales, image_index, targets, target_index
    backend = select_backend(features)
    if backend == "reference":
        check_index("image_index", image_index, features.shape[0], weight)
        check_index("target_index", target_index, targets.shape[0], weight)
        return reference.dynamic_mask_dice_loss(*inputs, weight=weight, stride=stride, upsample=upsample)
    check_precision(features=features, params=params)
    return _dynamic_mask_dice_loss(*inputs, weight, stride, backend)[0]


_INPUTS = f"{HEADS_SCHEMA}, Tensor targets, Tensor target_index, Tensor? weight, SymInt stride, str backend"


@define_op(
    f"dynamic_mask_dice_loss({_INPUTS}) -> (Tensor, Tensor)",
    fake=lambda features, params, *_: allocate_dice_outputs(params),
)
def _dynamic_mask_dice_loss(
    features: Tensor,
    params: Tensor,
    locations: Tensor,
    scales: Tensor,
    image_index: Tensor,
    targets: Tensor,
    target_index: Tensor,
    weight: Tensor | None,
    stride: int,
    backend: str,
) -> tuple[Tensor, Tensor]:
    loss, sums = allocate_dice_outputs(params)
    if loss.numel():
        heads = make_mask_heads(features, params, locations, scales, image_index, weight, stride)
        check_index("target_index", target_index, targets.shape[0], heads.weight)
        target_index, upsample = target_index.long().contiguous(), targets.shape[1] // features.shape[2]
        get_kernels(backend).dynamic_mask_dice_loss(heads, targets, target_index, upsample, loss, sums)
    return loss, sums


@define_op(
    f"dynamic_mask_dice_loss_backward(Tensor grad, Tensor sums, {_INPUTS}) -> (Tensor, Tensor)",
    fake=lambda grad, sums, features, params, *_: allocate_head_grads(grad, features, params),
)
def _dynamic_mask_dice_loss_backward(
    grad: Tensor,
    sums: Tensor,
    features: Tensor,
    params: Tensor,
    locations: Tensor,
    scales: Tensor,
    image_index: Tensor,
    targets: Tensor,
    target_index: Tensor,
    weight: Tensor | None,
    stride: int,
    backend: str,
) -> tuple[Tensor, Tensor]:
    grad_features, grad_params = allocate_head_grads(grad, features, params)
    if not (grad_features.numel() and grad_params.numel()):
        return grad_features.zero_(), grad_params.zero_()
    heads = make_mask_heads(features, params, locations, scales, image_index, weight, stride)
    check_index("target_index", target_index, targets.shape[0], heads.weight)
    target_index, upsample = target_index.long().contiguous(), targets.shape[1] // features.shape[2]
    get_kernels(backend).dynamic_mask_dice_loss_backward(
        heads, targets, target_index, upsample, sums, grad.contiguous(), grad_features, grad_params
    )
    return grad_features, grad_params


register_backward(_dynamic_mask_dice_loss, _dynamic_mask_dice_loss_backward)
