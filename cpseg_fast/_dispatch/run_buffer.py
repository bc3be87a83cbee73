"""Variable-length RLE output from a GPU with one synchronization. The Triton and CUDA backends share it."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from cpseg_fast._dispatch.transfer import copy_to_host, synchronize

# The whole buffer is copied to the host and kept by the result, so its capacity follows recent calls.
_MIN_CAPACITY = 4096
_MAX_CAPACITY_GROWTH = 1 << 20
_INITIAL_BOUNDS_PER_MASK = 2048
_HEADROOM = 1.5
# For each source of pixels, the (mask count, bound count) of its latest calls.
_history: defaultdict[Hashable, deque[tuple[int, int]]] = defaultdict(lambda: deque(maxlen=8))


def estimate_capacity(source: Hashable, mask_count: int) -> int:
    """Return the number of bounds to allocate for `mask_count` masks."""
    history = tuple(_history[source])
    if not history:
        return min(_INITIAL_BOUNDS_PER_MASK * mask_count, _MAX_CAPACITY_GROWTH)
    estimate = max(
        min(bound_count * mask_count // previous_count, bound_count + _MAX_CAPACITY_GROWTH)
        for previous_count, bound_count in history
    )
    return _MIN_CAPACITY + int(_HEADROOM * estimate)


def collect_runs(
    write_runs: Callable[[Tensor], None], like: Tensor, mask_count: int, *, source: Hashable
) -> tuple[Tensor, ...]:
    """Return `bounds` and `starts` on the device of `like`, then a copy of each on the host.

    `write_runs(output)` enqueues kernels that write the `mask_count + 1` starts to the int64 `output`,
    followed by the bounds that fit. If some did not fit, it is called again with the exact length.
    """
    start_count = mask_count + 1
    if not mask_count:
        output, host_output = (
            like.new_zeros(1, dtype=torch.int64),
            torch.zeros(1, dtype=torch.int64, device="cpu"),
        )
        synchronize(like.device)
        return output[1:], output, host_output[1:], host_output
    length = start_count + estimate_capacity(source, mask_count)
    while True:
        output = like.new_empty(length, dtype=torch.int64)
        write_runs(output)
        pinned = copy_to_host(output)
        synchronize(like.device)
        values = pinned.numpy()
        length = start_count + int(values[mask_count])
        if length <= len(values):
            break
    _history[source].append((mask_count, length - start_count))
    values = values[:length].copy()  # pinned memory is too scarce for the result to keep
    host_bounds, host_starts = torch.from_numpy(values[start_count:]), torch.from_numpy(values[:start_count])
    return output[start_count:length], output[:start_count], host_bounds, host_starts
