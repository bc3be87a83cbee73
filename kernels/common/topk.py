"""Streaming top-k of distinct positive int64 keys, in a global-memory buffer that is private to one program.

The buffer holds `2 * k + KEY_BLOCK_SIZE` keys. After `clear_unused_keys`, its first `2 * k` elements contain
the `k` largest keys, some smaller keys and zeros, unordered.
"""

import triton
import triton.language as tl

KEY_BLOCK_SIZE = tl.constexpr(1024)  # the maximum number of keys in one call of `push_keys`


@triton.jit
def _append_keys(
    buffer_ptr: tl.tensor, key_count: tl.tensor, keys: tl.tensor, cutoff: tl.tensor
) -> tl.tensor:
    """Append the `keys` that exceed `cutoff`, and return the new key count."""
    is_kept = (keys > cutoff).to(tl.int32)
    tl.store(buffer_ptr + key_count + tl.cumsum(is_kept, 0) - 1, keys, mask=is_kept != 0)
    return key_count + tl.sum(is_kept)


@triton.jit
def _load_key_block(buffer_ptr: tl.tensor, block_start: tl.tensor, key_count: tl.tensor) -> tl.tensor:
    index = block_start + tl.arange(0, KEY_BLOCK_SIZE)
    return tl.load(buffer_ptr + index, mask=index < key_count, other=0)


@triton.jit
def _compact_keys(buffer_ptr: tl.tensor, key_count: tl.tensor, cutoff: tl.tensor, k: tl.tensor) -> tuple:
    """Bisect for a cutoff that `k` to `1.5 * k` keys exceed, drop the others, and return (count, cutoff)."""
    tl.debug_barrier()
    upper_bound, remaining_count = tl.full((), (1 << 63) - 1, tl.int64), key_count
    while remaining_count > k + k // 2:
        middle, larger_count, scan_start = cutoff + (upper_bound - cutoff) // 2, 0, 0
        while scan_start < key_count:
            larger_count += tl.sum((_load_key_block(buffer_ptr, scan_start, key_count) > middle).to(tl.int32))
            scan_start += KEY_BLOCK_SIZE
        if larger_count >= k:
            cutoff, remaining_count = middle, larger_count
        else:
            upper_bound = middle
    kept_count, block_start = 0, 0
    while block_start < key_count:
        keys = _load_key_block(buffer_ptr, block_start, key_count)
        tl.debug_barrier()  # the compaction is in place: all loads of the block precede its stores
        kept_count = _append_keys(buffer_ptr, kept_count, keys, cutoff)
        block_start += KEY_BLOCK_SIZE
    tl.debug_barrier()
    return kept_count, cutoff


@triton.jit
def push_keys(
    buffer_ptr: tl.tensor, key_count: tl.tensor, cutoff: tl.tensor, keys: tl.tensor, k: tl.tensor
) -> tuple:
    """Add the `keys` that exceed `cutoff`, and return the new (`key_count`, `cutoff`). Both start at 0."""
    if tl.max(keys) > cutoff:
        key_count = _append_keys(buffer_ptr, key_count, keys, cutoff)
        if key_count > 2 * k:
            key_count, cutoff = _compact_keys(buffer_ptr, key_count, cutoff, k)
    return key_count, cutoff


@triton.jit
def clear_unused_keys(buffer_ptr: tl.tensor, key_count: tl.tensor, k: tl.tensor) -> None:
    """Zero the buffer from `key_count` to `2 * k`."""
    while key_count < 2 * k:
        index = key_count + tl.arange(0, KEY_BLOCK_SIZE)
        tl.store(buffer_ptr + index, 0, mask=index < 2 * k)
        key_count += KEY_BLOCK_SIZE
