import torch
from torch import Tensor

from cpseg_fast import reference
from cpseg_fast._dispatch.backends import get_kernels, select_backend
from cpseg_fast._dispatch.registration import define_op, register_backward
from cpseg_fast.checks import check_precision
from cpseg_fast.ops.common.mask_heads import (
    HEADS_SCHEMA,
    allocate_head_grads,
    check_heads,
    check_index,
    make_mask_heads,
    validate_stride,
)
from cpseg_fast.structures.allocation import allocate_empty


def dynamic_mask_head(
    features: Tensor,
    params: Tensor,
    locations: Tensor,
    scales: Tensor,
    image_index: Tensor,
    *,
    stride: int = 8,
) -> Tensor:
    """Compute CondInst's mask logits by applying each instance's three 1x1 layers to its image's features.

    Arithmetic is in float32, also under autocast. `features` and `params` receive gradients.

    Args:
        features: Floating-point tensor `[B,C,h,w]` with C from 1 to 16. It is not copied, whatever its
            strides.
        params: Floating-point tensor `[N,8C+105]`. Each row holds the row-major weights `W1 [8,C+2]`,
            `W2 [8,8]` and `W3 [1,8]`, followed by the three biases.
        locations: Tensor `[N,2]` with each instance's `(x, y)` in pixels.
        scales: Tensor `[N]` with the divisor of the relative coordinates, in pixels. The paper uses the
            pyramid level's size of interest, from 64 to 1024.
        image_index: Integer tensor `[N]` of indices into the batch, in any order. On a GPU, a row whose
            index is out of range has zero logits and no gradient.
        stride: Cell size of `features`, in pixels.

    Returns:
        Logits `[N,h,w]` in the promoted dtype of `features` and `params`.

    Raises:
        TypeError: If an argument has an unsupported type or dtype.
        ValueError: If a shape, device or `stride` is invalid, if `image_index` on the CPU is out of range,
            or if `locations` or `scales` requires a gradient.

    Example:
        >>> features, params = torch.randn(2, 8, 12, 16), torch.randn(3, 169)
        >>> locations, scales = torch.rand(3, 2) * 96, torch.full((3,), 64.0)
        >>> cpseg_fast.dynamic_mask_head(features, params, locations, scales, torch.tensor([0, 1, 1])).shape
        torch.Size([3, 12, 16])
    """
    check_heads(features, params, locations, scales, image_index)
    stride = validate_stride(stride)
    backend = select_backend(features)
    if backend == "reference":
        check_index("image_index", image_index, features.shape[0])
        return reference.dynamic_mask_head(features, params, locations, scales, image_index, stride=stride)
    check_precision(features=features, params=params)
    return _dynamic_mask_head(features, params, locations, scales, image_index, stride, backend)


def _allocate_logits(features: Tensor, params: Tensor, *_: object) -> Tensor:
    dtype = torch.promote_types(features.dtype, params.dtype)
    return allocate_empty(features, (params.shape[0], *features.shape[2:]), dtype)


@define_op(f"dynamic_mask_head({HEADS_SCHEMA}, SymInt stride, str backend) -> Tensor", fake=_allocate_logits)
def _dynamic_mask_head(
    features: Tensor,
    params: Tensor,
    locations: Tensor,
    scales: Tensor,
    image_index: Tensor,
    stride: int,
    backend: str,
) -> Tensor:
    heads = make_mask_heads(features, params, locations, scales, image_index, None, stride)
    logits = _allocate_logits(features, params)
    if logits.numel():
        get_kernels(backend).dynamic_mask_head(heads, logits)
    return logits


@define_op(
    f"dynamic_mask_head_backward(Tensor grad, {HEADS_SCHEMA}, SymInt stride, str backend) "
    "-> (Tensor, Tensor)",
    fake=allocate_head_grads,
)
def _dynamic_mask_head_backward(
    grad: Tensor,
    features: Tensor,
    params: Tensor,
    locations: Tensor,
    scales: Tensor,
    image_index: Tensor,
    stride: int,
    backend: str,
) -> tuple[Tensor, Tensor]:
    grad_features, grad_params = allocate_head_grads(grad, features, params)
    if not (features.numel() and params.numel()):
        return grad_features.zero_(), grad_params.zero_()
    heads = make_mask_heads(features, params, locations, scales, image_index, None, stride)
    get_kernels(backend).dynamic_mask_head_backward(heads, grad, grad_features, grad_params)
    return grad_features, grad_params


register_backward(_dynamic_mask_head, _dynamic_mask_head_backward)
