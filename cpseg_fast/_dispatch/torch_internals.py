"""Every private torch name that the package uses, each with a fallback for a torch release that lacks it."""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import repeat
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

try:
    from torch._C import (
        DispatchKey,
        DispatchKeySet,
        _any_requires_grad,
        _dispatch_keys,
        _dispatch_tls_local_include_set,
    )
    from torch.autograd import _profiler_enabled

    # Any other dispatch key indicates a tracer, a dispatch mode, a functorch transform, or a tensor whose
    # storage does not hold its values, such as a lazily negated view.
    _PLAIN_KEYS = (
        *(DispatchKey.CPU, DispatchKey.AutogradCPU, DispatchKey.AutocastCPU),
        *(DispatchKey.CUDA, DispatchKey.AutogradCUDA, DispatchKey.AutocastCUDA),
        *(DispatchKey.ADInplaceOrView, DispatchKey.BackendSelect),
    )
    _SPECIAL_KEY_MASK = ~reduce(DispatchKeySet.__or__, map(DispatchKeySet, _PLAIN_KEYS)).raw_repr()
except (ImportError, AttributeError):
    _CAN_INSPECT_DISPATCHER = False
else:
    _CAN_INSPECT_DISPATCHER = True


def has_only_plain_dispatch_keys(values: tuple[object, ...]) -> bool:
    """Return whether this thread and the tensors in `values` have only CPU, CUDA, autograd and autocast keys.

    Returns False if the keys cannot be inspected, so that callers use the registered op.
    """
    if not _CAN_INSPECT_DISPATCHER:
        return False
    keys = _dispatch_tls_local_include_set().raw_repr()
    for value in values:
        if isinstance(value, Tensor):
            keys |= _dispatch_keys(value).raw_repr()
    return not keys & _SPECIAL_KEY_MASK


# These are bound directly, because a Python wrapper would add to the latency of every op call. The fallbacks
# give the conservative answer.
is_profiler_enabled = _profiler_enabled if _CAN_INSPECT_DISPATCHER else lambda: True
any_requires_grad = _any_requires_grad if _CAN_INSPECT_DISPATCHER else lambda *_: True


_are_functorch_transforms_active = getattr(torch._C, "_are_functorch_transforms_active", lambda: True)


def is_transform_active() -> bool:
    """Return whether a torch.func transform or forward-mode AD is active, or True if that is unknown."""
    return getattr(forward_ad, "_current_level", 0) >= 0 or _are_functorch_transforms_active()


def has_avx512_bf16() -> bool:
    """Return whether the CPU has AVX-512 bfloat16 instructions, or False if torch does not report it."""
    if hasattr(torch.cpu, "_is_avx512_bf16_supported"):
        return torch.cpu._is_avx512_bf16_supported()
    return hasattr(torch.cpu, "get_capabilities") and torch.cpu.get_capabilities().get("avx512_bf16", False)


def apply_foreach(method_name: str, tensors: list[Tensor], *arguments: Any) -> list[Tensor]:
    """Call a Tensor method on each of `tensors`, with one launch if torch has a foreach op for it.

    An argument that is a list holds one value for each tensor; any other is passed to every call.
    """
    if foreach_op := getattr(torch, f"_foreach_{method_name}", None):
        return foreach_op(tensors, *arguments)
    columns = [argument if isinstance(argument, list) else repeat(argument) for argument in arguments]
    return list(map(getattr(Tensor, method_name), tensors, *columns))


def get_version_counter(tensor: Tensor) -> int:
    """Return how often `tensor` was modified in place, or 0 if torch does not track that."""
    return 0 if tensor.is_inference() else getattr(tensor, "_version", 0)


def register_pytree_node(
    node_type: type, names: Sequence[str], flatten: Callable[..., Any], unflatten: Callable[..., Any]
) -> None:
    """Make `node_type` a container of the attributes `names`, or leave it a leaf if torch has no registry."""
    try:
        from torch.utils._pytree import GetAttrKey, register_pytree_node
    except ImportError:
        return

    def flatten_with_keys(node: object) -> tuple[list[Any], Any]:
        children, context = flatten(node)
        return list(zip(map(GetAttrKey, names), children, strict=True)), context

    register_pytree_node(node_type, flatten, unflatten, flatten_with_keys_fn=flatten_with_keys)
