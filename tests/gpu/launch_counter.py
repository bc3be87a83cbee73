"""Counts kernel launches and host synchronizations, on a GPU and on the interpreted and emulated backends.

A launch is a Triton or CUDA kernel, or an ATen op that is neither a view nor an uninitialized allocation.
On a GPU, ATen ops on CPU tensors are host work and do not count. Without a GPU the two cannot be told apart,
so every ATen op counts: do host-side post-processing in NumPy or C++.
"""

import sys
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from cpseg_fast import checks
from cpseg_fast._dispatch import backends, transfer

GPU = torch.cuda.is_available()
NON_LAUNCHING_OPS = {
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"),
    *("lift_fresh", "_local_scalar_dense", "is_pinned", "_pin_memory", "record_stream", "set_"),
}
SYNCHRONIZING_OPS = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "unique_dim", "equal"}
SYNCHRONIZING_METHODS = {"tolist", "cpu"}


@dataclass
class LaunchCounts:
    """The name of each launch and of each synchronization, in order."""

    launches: list = field(default_factory=list)
    syncs: list = field(default_factory=list)

    def assert_within(self, *, launches, syncs):
        assert self.launches, "nothing was launched"
        assert len(self.launches) <= launches, f"{len(self.launches)} launches: {self.launches}"
        assert len(self.syncs) <= syncs, f"{len(self.syncs)} synchronizations: {self.syncs}"


def is_device_tensor(value):
    """Without a GPU, the results of `copy_to_host` and tensors that wrap NumPy memory are the host's."""
    if not isinstance(value, torch.Tensor):
        return False
    if GPU:
        return value.is_cuda
    storage = value.untyped_storage()
    return storage.resizable() and not getattr(storage, "is_host_copy", False)


class AtenCounter(TorchDispatchMode):
    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.namespace == "cpseg_fast":
            with self, HostReadCounter(self.counts):
                return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)
        with self:  # inside a registered op, composite ops such as `item` and `reshape` arrive undecomposed
            if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        result = op(*args, **kwargs)
        name = op.overloadpacket.__name__
        inputs = [value for value in tree_leaves((args, kwargs)) if isinstance(value, torch.Tensor)]
        outputs = [value for value in tree_leaves(result) if isinstance(value, torch.Tensor)]
        if not any(map(is_device_tensor, inputs + outputs if GPU else inputs or outputs)):
            if not GPU and not op.is_view:
                for value in outputs:
                    value.untyped_storage().is_host_copy = True
            return result
        if not op.is_view and name not in NON_LAUNCHING_OPS:
            self.counts.launches.append(f"aten.{name}")
        if is_synchronizing(name, args, kwargs):
            self.counts.syncs.append(f"aten.{name}")
        return result


def is_synchronizing(name, args, kwargs):
    if name in ("index", "index_put", "index_put_"):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    return name in SYNCHRONIZING_OPS


class HostReadCounter(TorchFunctionMode):
    """Counts the blocking copies to the host, which reach no ATen op when the tensor is on the CPU."""

    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        to_host = name == "to" and any(value == "cpu" for value in args[1:2] if type(value) is str)
        is_blocking = name in SYNCHRONIZING_METHODS or (to_host and not (kwargs or {}).get("copy"))
        if is_blocking and is_device_tensor(args[0]):
            self.counts.syncs.append(name)
        return function(*args, **(kwargs or {}))


@contextmanager
def replace_function(function, replacement):
    """Patches `function` in every module of the package that has imported it."""
    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith("cpseg_fast") and vars(module).get(function.__name__) is function:
                stack.enter_context(mock.patch.object(module, function.__name__, replacement))
        yield


def observe_calls(function, callback):
    """Passes the result of each call of `function` to `callback`."""

    def wrapper(*args, **kwargs):
        result = function(*args, **kwargs)
        callback(result)
        return result

    return replace_function(function, wrapper)


def disable_range_checks():
    """Indices reach the kernels unchecked, as they do on a GPU."""
    return replace_function(checks.check_range, lambda *_, **__: None)


@contextmanager
def count_launches():
    """Yields the `LaunchCounts` of the block. Call the function once beforehand, to import its kernels."""
    from triton.runtime.jit import KernelInterface  # Triton must see TRITON_INTERPRET before its import

    counts, get_launcher = LaunchCounts(), KernelInterface.__getitem__

    def get_counting_launcher(kernel, grid):
        def launch(*args, **kwargs):
            counts.launches.append(kernel.fn.__name__)
            with _disable_current_modes(), torch._C.DisableTorchFunction():  # the interpreter copies tensors
                return get_launcher(kernel, grid)(*args, **kwargs)

        return launch

    def mark_host_copy(tensor):
        tensor.untyped_storage().is_host_copy = True

    cuda_kernels = backends._kernels.get("cuda")
    first_cuda_launch = cuda_kernels.module.get_launch_count() if cuda_kernels else 0
    with (
        mock.patch.object(KernelInterface, "__getitem__", get_counting_launcher),
        observe_calls(transfer.synchronize, lambda _: counts.syncs.append("synchronize")),
        observe_calls(transfer.copy_to_host, mark_host_copy),
        disable_range_checks(),
        HostReadCounter(counts),
        AtenCounter(counts),
    ):
        yield counts
    if cuda_kernels:
        counts.launches += ["CUDA kernel"] * (cuda_kernels.module.get_launch_count() - first_cuda_launch)
