"""Radix selection of the `k` largest keys among those that many programs generate, without storing them.

A key is a pair: the int32 bits of a non-negative score, then a unique tie-breaker of up to 40 bits. Each pass
is one launch that generates the keys again. It builds a histogram of one digit above the current lower bound,
and the next pass raises the bound to the bin of the k-th key. As soon as at most `capacity` keys reach the
bound, a pass emits them instead, and the remaining passes return at once.

The workspace has one zero-initialized int64 row per pass and problem.
"""

import triton
import triton.language as tl

DIGIT_BITS = 11
SCORE_BITS = 31
TIE_BITS = tl.constexpr(40)
BIN_COUNT = tl.constexpr(1 << DIGIT_BITS)

# Columns of a workspace row that follow the histogram. MIN_DIGIT is the pruning bound that programs share.
MIN_SCORE, MIN_TIE, MODE, MIN_DIGIT, ROW_SIZE = (
    tl.constexpr(BIN_COUNT.value + column) for column in range(5)
)
COUNTING, EMITTING, FINISHED = map(tl.constexpr, range(3))

# The output buffer has room for `2 ** SLACK_BITS` keys beyond `k`, so that many low bits need no pass.
SLACK_BITS = 11


def plan_passes(k: int, key_count: int) -> tuple[int, list[int]]:
    """Return the capacity and each pass's digit position, for tie-breakers in [0, `key_count`)."""
    capacity = k + (1 << SLACK_BITS)
    if key_count <= capacity:
        return key_count, [0]
    score_shifts = [TIE_BITS.value + max(end - DIGIT_BITS, 0) for end in range(SCORE_BITS, 0, -DIGIT_BITS)]
    tie_bits = (key_count - 1).bit_length()
    tie_shifts = [max(end - DIGIT_BITS, 0) for end in range(tie_bits, SLACK_BITS, -DIGIT_BITS)]
    return capacity, [*score_shifts, *tie_shifts, 0]  # the last pass can only emit


@triton.jit
def compute_digit(
    score_bits: tl.tensor, tie: tl.tensor, min_score: tl.tensor, min_tie: tl.tensor, shift: tl.tensor
) -> tl.tensor:
    """Return `(key - lower bound) >> shift`, clamped to [-1, BIN_COUNT). It is monotonic in the key."""
    score_digit = (score_bits - min_score) >> tl.maximum(shift - TIE_BITS, 0)
    score_digit = tl.minimum(tl.maximum(score_digit, -1), BIN_COUNT).to(tl.int64)
    digit = ((score_digit << TIE_BITS) + tie - min_tie) >> tl.minimum(shift, TIE_BITS)
    return tl.minimum(tl.maximum(digit, -1), BIN_COUNT - 1).to(tl.int32)


@triton.jit
def search_histogram(row_ptr: tl.tensor, k: tl.tensor, capacity: tl.tensor) -> tuple:
    """Return the bin of the k-th key, and the lowest digit that still needs counting.

    The two are equal if at most `capacity` keys lie in that bin or above. Counts only grow, so both results
    are valid lower bounds while other programs update the histogram.
    """
    suffix_counts = tl.cumsum(tl.load(row_ptr + (BIN_COUNT - 1 - tl.arange(0, BIN_COUNT)), volatile=True), 0)
    kth_bin = tl.maximum(tl.sum((suffix_counts >= k).to(tl.int32)) - 1, 0)
    return kth_bin, tl.maximum(tl.sum((suffix_counts > capacity).to(tl.int32)), kth_bin)


@triton.jit
def begin_pass(
    row_ptr: tl.tensor,
    pass_index: tl.tensor,
    pass_count: tl.tensor,
    previous_shift: tl.tensor,
    k: tl.tensor,
    capacity: tl.tensor,
) -> tuple:
    """Return this pass's (mode, min_score, min_tie), from the previous row, and store them for the next pass.

    Every program of a problem computes and stores the same values.
    """
    mode = tl.where(pass_count == 1, EMITTING, COUNTING)
    min_score, min_tie = tl.full((), 0, tl.int32), tl.full((), 0, tl.int64)
    if pass_index > 0:
        previous_ptr = row_ptr - ROW_SIZE
        mode = tl.full((), FINISHED, tl.int32)
        if tl.load(previous_ptr + MODE) == COUNTING:
            kth_bin, min_digit = search_histogram(previous_ptr, k, capacity)
            mode = tl.where(kth_bin == min_digit, EMITTING, COUNTING)
            min_score, min_tie = (
                tl.load(previous_ptr + MIN_SCORE).to(tl.int32),
                tl.load(previous_ptr + MIN_TIE),
            )
            if previous_shift >= TIE_BITS:
                min_score += kth_bin << (previous_shift - TIE_BITS)
            else:
                min_tie += kth_bin.to(tl.int64) << previous_shift
    tl.store(row_ptr + MODE, mode)
    tl.store(row_ptr + MIN_SCORE, min_score)
    tl.store(row_ptr + MIN_TIE, min_tie)
    return mode, min_score, min_tie


@triton.jit
def exchange_min_digit(row_ptr: tl.tensor, min_digit: tl.tensor) -> tl.tensor:
    """Publish `min_digit`, and return the highest that any program has published.

    Unlike a load, a scalar atomic gives all threads of the program the same value.
    """
    shared_digit = tl.atomic_max(row_ptr + MIN_DIGIT, min_digit.to(tl.int64), sem="relaxed")
    return tl.maximum(min_digit, shared_digit.to(tl.int32))


@triton.jit
def record_keys(row_ptr: tl.tensor, mode: tl.tensor, digit: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Count the keys in `mask`. When emitting, return their distinct indices in the output buffer."""
    return tl.atomic_add(row_ptr + tl.where(mode == EMITTING, 0, digit), 1, mask=mask, sem="relaxed")
