"""The fill rule on words: the 64 rows of a band of one column are the bits of an int64.

A crossing flips every bit from its row on, so a part is the XOR of one word for each edge. Crossings are
neither stored nor sorted, and their number has no limit.
"""

import triton
import triton.language as tl
from triton.language.target_info import is_hip

from cpseg_fast.kernels.common.primitives import lower_bound, make_suffix_mask, reduce_xor
from cpseg_fast.kernels.raster.fill_rule import compute_crossing_row, to_pixel
from cpseg_fast.kernels.raster.outline import Outline, load_subpixel_points

BAND_ROWS = tl.constexpr(64)


@triton.jit
def pack_words(pixels: tl.tensor) -> tl.tensor:
    """Bool [rows,columns] to int64 [columns], with row i as bit i."""
    bits = tl.full((), 1, tl.int64) << tl.arange(0, pixels.shape[0])[:, None].to(tl.int64)
    if is_hip():  # Triton 3.6 fails to lower some reductions of this shape along axis 0 for AMD
        words = tl.sum(tl.trans(tl.where(pixels, bits, 0)), 1)
    else:
        words = tl.sum(tl.where(pixels, bits, 0), 0)
    return words


@triton.jit
def unpack_words(words: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """The inverse of `pack_words`, for the low ROWS bits."""
    return (words[None, :] >> tl.arange(0, ROWS)[:, None].to(tl.int64) & 1) != 0


@triton.jit
def scan_band(outline: Outline, left: tl.tensor, top: tl.tensor, height: tl.tensor) -> tl.tuple:
    """Fill the band that starts at row `top[i]` in column `left + i`.

    Returns the words, and for each column the first row below the band at which it can change, or `height`.
    `outline` must have at least one point.
    """
    EDGES: tl.constexpr = top.shape[0] // 2
    right = left + top.shape[0]
    column, band_top = left + tl.arange(0, top.shape[0])[:, None], top[:, None]
    next_row = tl.full((top.shape[0], EDGES), 0, tl.int32) + height
    edge_words = tl.full(next_row.shape, 0, tl.int64)  # of `open_part`, not yet reduced
    # For several parts: how many of the parts before `open_part` contain each pixel, less how many holes do.
    depth, open_part = tl.full((BAND_ROWS, top.shape[0]), 0, tl.int32), outline.first_part

    block_start = outline.first_point
    while block_start < outline.end_point:
        point = block_start + tl.arange(0, EDGES)[None, :]
        mask = point < outline.end_point
        part, next_point = _find_next_point(outline, point)
        ax, ay = load_subpixel_points(outline, point, mask)
        bx, by = load_subpixel_points(outline, next_point, mask)
        first_column = tl.maximum(to_pixel(tl.minimum(ax, bx), right), left)
        end_column = to_pixel(tl.maximum(ax, bx), right)
        pending_parts = tl.where(first_column < end_column, part, outline.end_part)
        current_part = tl.min(pending_parts)
        if current_part < outline.end_part:
            crosses = (first_column <= column) & (column < end_column)
            row = compute_crossing_row(ax, ay, bx, by, column, height)
            block_words = tl.where(crosses, make_suffix_mask(row - band_top), 0)
            next_row = tl.where(crosses & (row >= band_top + BAND_ROWS), tl.minimum(next_row, row), next_row)
            if outline.shapes.part_starts_ptr is None:
                edge_words ^= block_words
            else:
                while current_part < outline.end_part:
                    if current_part != open_part:
                        depth = _add_part(depth, reduce_xor(edge_words), outline.shapes.holes_ptr + open_part)
                        edge_words, open_part = tl.full(edge_words.shape, 0, tl.int64), current_part
                    edge_words ^= tl.where(part == current_part, block_words, 0)
                    current_part = tl.min(tl.where(part > current_part, pending_parts, outline.end_part))
        block_start += EDGES

    words = reduce_xor(edge_words)
    if outline.shapes.part_starts_ptr is not None:
        if open_part == outline.first_part:
            words = tl.where(tl.load(outline.shapes.holes_ptr + open_part) != 0, 0, words)
        else:
            words = pack_words(_add_part(depth, words, outline.shapes.holes_ptr + open_part) > 0)
    return words, tl.min(next_row, 1)


@triton.jit
def _find_next_point(outline: Outline, point: tl.tensor) -> tl.tuple:
    """Return the part that contains each point, and the point that follows it around that part."""
    part = tl.full(point.shape, 0, tl.int64) + outline.first_part
    if outline.shapes.part_starts_ptr is None:
        next_point = tl.where(point + 1 < outline.end_point, point + 1, outline.first_point)
    else:
        last_part = tl.full(point.shape, 0, tl.int64) + outline.end_part - 1
        part = lower_bound(outline.shapes.part_starts_ptr + 1, part, last_part, point + 1)
        first_point, end_point = (
            tl.load(outline.shapes.part_starts_ptr + part),
            tl.load(outline.shapes.part_starts_ptr + part + 1),
        )
        next_point = tl.where(point + 1 < end_point, point + 1, first_point)
    return part, next_point


@triton.jit
def _add_part(depth: tl.tensor, words: tl.tensor, is_hole_ptr: tl.tensor) -> tl.tensor:
    return depth + tl.where(unpack_words(words, BAND_ROWS), tl.where(tl.load(is_hole_ptr) != 0, -1, 1), 0)
