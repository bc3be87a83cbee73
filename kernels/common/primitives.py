"""General device functions that several ops use."""

import triton
import triton.language as tl

from cpseg_fast.kernels.common.launch import INTERPRETED


@triton.jit
def get_block_offsets(BLOCK_SIZE: tl.constexpr) -> tl.tensor:
    """Return the int64 indices [BLOCK_SIZE] of this program's block along the grid's first axis."""
    return tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)


@triton.jit
def clamp(value: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Clamp `value` to [`low`, `high`]. NaN becomes `low`."""
    return tl.minimum(tl.where(value > low, value, low), high)


@triton.jit
def round_to_dtype(value: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Round float32 `value` to the nearest `DTYPE`. The interpreter's cast to bfloat16 would truncate."""
    if INTERPRETED and tl.bfloat16 == DTYPE:
        bits = tl.where(value == value, value.to(tl.int32, bitcast=True), 0x7FC00000)
        result = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        result = value.to(DTYPE)
    return result


@triton.jit
def accumulate_atomic(sum_ptr: tl.tensor, values: tl.tensor, mask: tl.tensor = None) -> None:
    """Add `values` without the latency of a load. Deterministic if one thread updates each address."""
    tl.atomic_add(sum_ptr, values, mask=mask, sem="relaxed")


@triton.jit
def reduce_xor(words: tl.tensor) -> tl.tensor:
    """XOR `words` [A,B] along axis 1. The interpreter's `xor_sum` is a Python loop, so it goes pairwise."""
    if INTERPRETED:
        while words.shape[1] > 1:
            even, odd = tl.split(tl.reshape(words, (words.shape[0], words.shape[1] // 2, 2)))
            words = even ^ odd
        result = tl.reshape(words, (words.shape[0],))
    else:
        result = tl.xor_sum(words, 1)
    return result


@triton.jit
def count_bits(word: tl.tensor) -> tl.tensor:
    """Return the population count of each int64 `word`."""
    word -= word >> 1 & 0x5555555555555555
    word = (word & 0x3333333333333333) + (word >> 2 & 0x3333333333333333)
    return ((word + (word >> 4) & 0x0F0F0F0F0F0F0F0F) * 0x0101010101010101) >> 56


@triton.jit
def make_suffix_mask(first_bit: tl.tensor) -> tl.tensor:
    """Return the int64 word whose bits at `first_bit` and above are set. `first_bit` may be any integer."""
    ones = tl.full(first_bit.shape, -1, tl.int64)
    return tl.where(first_bit < 64, ones << tl.minimum(tl.maximum(first_bit, 0), 63).to(tl.int64), 0)


@triton.jit
def lower_bound(values_ptr: tl.tensor, low: tl.tensor, high: tl.tensor, key: tl.tensor) -> tl.tensor:
    """Return the first index in [`low`, `high`) whose sorted value is at least `key`, or else `high`."""
    max_length = tl.max(high - low)
    while max_length > 0:
        middle = (low + high) >> 1
        is_active = low < high
        is_less = is_active & (tl.load(values_ptr + middle, mask=is_active, other=0) < key)
        low = tl.where(is_less, middle + 1, low)
        high = tl.where(is_less, high, middle)
        max_length >>= 1
    return low


@triton.jit
def load_plane_index(
    labels_ptr: tl.tensor,
    image_index_ptr: tl.tensor,
    instance: tl.tensor,
    batch_size: tl.tensor,
    class_count: tl.tensor,
) -> tuple:
    """Return the image and label of `instance`, and whether they index a plane of a [B,C,H,W] map."""
    image, label = tl.load(image_index_ptr + instance), tl.load(labels_ptr + instance)
    return image, label, (image >= 0) & (image < batch_size) & (label >= 0) & (label < class_count)
