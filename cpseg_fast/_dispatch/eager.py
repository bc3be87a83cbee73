"""Distinguishes eager calls on plain tensors from calls that PyTorch traces or intercepts."""

from torch.compiler import is_compiling
from torch.overrides import has_torch_function

from cpseg_fast._dispatch.torch_internals import has_only_plain_dispatch_keys, is_profiler_enabled


def is_eager(*values: object) -> bool:
    """Return whether no tracer or mode is active and a kernel may read the storage of `values`' tensors."""
    return not (is_compiling() or has_torch_function(values)) and has_only_plain_dispatch_keys(values)


def can_bypass_dispatcher(*values: object) -> bool:
    """Return whether the call is eager and the profiler, which records ops in the dispatcher, is off."""
    # The conditions of is_eager are inlined, because this runs on every op call.
    if is_compiling() or has_torch_function(values) or is_profiler_enabled():
        return False
    return has_only_plain_dispatch_keys(values)
