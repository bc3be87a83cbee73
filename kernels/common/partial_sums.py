"""Deterministic reduction of the partial sums that the programs of an earlier launch stored."""

import triton
import triton.language as tl

_BLOCK_SIZE = tl.constexpr(1024)


@triton.jit
def reduce_partial_sums(partial_sums_ptr: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Return the float64 sum of `count` values, added in a fixed order. Trailing zeros do not change it."""
    sums = tl.full((_BLOCK_SIZE,), 0, tl.float64)
    block_start = 0
    while block_start < count:
        offsets = block_start + tl.arange(0, _BLOCK_SIZE)
        sums += tl.load(partial_sums_ptr + offsets, mask=offsets < count, other=0.0)
        block_start += _BLOCK_SIZE
    return tl.sum(sums)
