"""Device functions that evaluate one instance's three-layer mask head over a tile of feature cells.

Cells are the last dimension of every block, so a thread holds all channels of its cells. A layer is then a
chain of multiply-adds in registers, with weights that the whole warp loads from one address.
"""

import triton
import triton.language as tl

from cpseg_fast.kernels.common.launch import ceil_div
from cpseg_fast.structures import mask_heads

TILE_WIDTH = tl.constexpr(32)  # one warp loads one row of a tile
HIDDEN_CHANNELS = tl.constexpr(8)

get_parameter_count = triton.constexpr_function(mask_heads.get_parameter_count)


def get_tile_counts(height: int, width: int, tile_height: int, halo: int) -> tuple[int, int]:
    """Return the number of tiles in total and along x. A tile's outer `halo` cells overlap its neighbors."""
    tile_count_x = ceil_div(width, TILE_WIDTH.value - 2 * halo)
    return ceil_div(height, tile_height - 2 * halo) * tile_count_x, tile_count_x


def get_padded_channel_count(channels: int) -> int:
    """Return `channels`, at most 16, rounded up to a supported block size."""
    return 8 if channels <= 8 else 16


@triton.jit
def get_tile_cells(
    tile: tl.tensor,
    tile_count_x: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    TILE_HEIGHT: tl.constexpr,
    HALO: tl.constexpr,
) -> tuple:
    """Return each cell's row and column, and whether it is on the map and outside the tile's halo."""
    cell = tl.arange(0, TILE_HEIGHT * TILE_WIDTH)
    local_row, local_column = cell // TILE_WIDTH - HALO, cell % TILE_WIDTH - HALO
    row = tile // tile_count_x * (TILE_HEIGHT - 2 * HALO) + local_row
    column = tile % tile_count_x * (TILE_WIDTH - 2 * HALO) + local_column
    is_interior = (local_row >= 0) & (local_row < TILE_HEIGHT - 2 * HALO)
    is_interior &= (local_column >= 0) & (local_column < TILE_WIDTH - 2 * HALO)
    return row, column, is_interior & (row < height) & (column < width)


@triton.jit
def load_features(
    features_ptr: tl.tensor,
    channel_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    CHANNELS: tl.constexpr,
    PADDED_CHANNELS: tl.constexpr,
) -> tuple:
    """Return the features [PADDED_CHANNELS, cells] and the pixel x and y of cells, clamped to the map."""
    row = tl.minimum(tl.maximum(row, 0), height - 1)
    column = tl.minimum(tl.maximum(column, 0), width - 1)
    channel = tl.arange(0, PADDED_CHANNELS)[:, None]
    cell_ptr = features_ptr + row.to(tl.int64) * row_stride + column.to(tl.int64) * column_stride
    # With a single 2D load, Triton 3.6 would distribute a cell's channels over several threads.
    features = tl.zeros([PADDED_CHANNELS, cell_ptr.shape[0]], tl.float32)
    for c in tl.static_range(CHANNELS):
        features = tl.where(channel == c, tl.load(cell_ptr).to(tl.float32)[None, :], features)
        cell_ptr += channel_stride
    return features, column.to(tl.float32) * stride + stride // 2, row.to(tl.float32) * stride + stride // 2


@triton.jit
def compute_relative_coordinates(
    locations_ptr: tl.tensor, scales_ptr: tl.tensor, instance: tl.tensor, x: tl.tensor, y: tl.tensor
) -> tuple:
    """Return `(location - (x, y)) / scale` for `instance`."""
    inverse_scale = 1 / tl.load(scales_ptr + instance)
    location_ptr = locations_ptr + 2 * instance
    return (tl.load(location_ptr) - x) * inverse_scale, (tl.load(location_ptr + 1) - y) * inverse_scale


@triton.jit
def get_parameter_pointers(params_ptr: tl.tensor, CHANNELS: tl.constexpr) -> tuple:
    """Return pointers to the three weight matrices and the three biases in one instance's parameters."""
    weight2_ptr = params_ptr + HIDDEN_CHANNELS * (CHANNELS + 2)
    weight3_ptr = weight2_ptr + HIDDEN_CHANNELS * HIDDEN_CHANNELS
    bias1_ptr = weight3_ptr + HIDDEN_CHANNELS
    bias2_ptr = bias1_ptr + HIDDEN_CHANNELS
    return params_ptr, weight2_ptr, weight3_ptr, bias1_ptr, bias2_ptr, bias2_ptr + HIDDEN_CHANNELS


@triton.jit
def _apply_relu(value: tl.tensor) -> tl.tensor:
    return tl.maximum(value, 0.0, tl.PropagateNan.ALL)


@triton.jit
def accumulate_matmul(
    accumulator: tl.tensor,
    column_ptr: tl.tensor,
    COLUMN_STRIDE: tl.constexpr,
    inputs: tl.tensor,
    COLUMN_COUNT: tl.constexpr,
) -> tl.tensor:
    """Return `accumulator + matrix @ inputs[:COLUMN_COUNT]`. `column_ptr` addresses the first column."""
    channel = tl.arange(0, inputs.shape[0])[:, None]
    # The compiler removes an addition of -0.0, so the sum below becomes a register read.
    negative_zero = tl.full((), -(1 << 31), tl.int32).to(tl.float32, bitcast=True)
    for k in tl.static_range(COLUMN_COUNT):
        column = tl.load(column_ptr + k * COLUMN_STRIDE)
        accumulator += column * tl.sum(tl.where(channel == k, inputs, negative_zero), 0)[None, :]
    return accumulator


@triton.jit
def evaluate_mask_head(
    params_ptr: tl.tensor, features: tl.tensor, dx: tl.tensor, dy: tl.tensor, CHANNELS: tl.constexpr
) -> tuple:
    """Return both hidden layers [HIDDEN_CHANNELS, cells] and the logits [cells] of one instance's head."""
    weight1_ptr, weight2_ptr, weight3_ptr, bias1_ptr, bias2_ptr, bias3_ptr = get_parameter_pointers(
        params_ptr, CHANNELS
    )
    unit = tl.arange(0, HIDDEN_CHANNELS)[:, None]
    weight1_ptr += unit * (CHANNELS + 2)
    hidden1 = (
        tl.load(bias1_ptr + unit)
        + tl.load(weight1_ptr) * dx[None, :]
        + tl.load(weight1_ptr + 1) * dy[None, :]
    )
    hidden1 = _apply_relu(accumulate_matmul(hidden1, weight1_ptr + 2, 1, features, CHANNELS))
    weight2_ptr += unit * HIDDEN_CHANNELS
    hidden2 = _apply_relu(
        accumulate_matmul(tl.load(bias2_ptr + unit), weight2_ptr, 1, hidden1, HIDDEN_CHANNELS)
    )
    return hidden1, hidden2, tl.sum(tl.load(weight3_ptr + unit) * hidden2, 0) + tl.load(bias3_ptr)


@triton.jit
def is_valid_instance(
    instance: tl.tensor,
    image_index_ptr: tl.tensor,
    batch_size: tl.tensor,
    target_index_ptr: tl.tensor,
    target_count: tl.tensor,
    weight_ptr: tl.tensor,
) -> tl.tensor:
    """Return whether `instance` has indices in range and a nonzero weight. The last three may be None."""
    image = tl.load(image_index_ptr + instance)
    is_valid = (image >= 0) & (image < batch_size)
    if target_index_ptr is not None:
        target = tl.load(target_index_ptr + instance)
        is_valid &= (target >= 0) & (target < target_count)
    if weight_ptr is not None:
        is_valid &= tl.load(weight_ptr + instance) != 0
    return is_valid
