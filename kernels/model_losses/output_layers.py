"""The output layers at the positive locations, with the row gather and the length activation fused in.

The two layers act as one matrix [K1 + K2, D]: `length_weight` is its top left block, `linear_weight` its
bottom right block, and the rest is zero. Products are accumulated in float32.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from cpseg_fast.kernels.common.launch import (
    NO_SPILLS,
    ceil_div,
    define_kernel,
    get_dot_precision,
    launch_kernel,
    select_block_size,
)
from cpseg_fast.kernels.common.primitives import get_block_offsets
from cpseg_fast.kernels.model_losses.terms import load_rows
from cpseg_fast.structures.model_losses import OutputLayerInputs

MAX_EXPONENT = tl.constexpr(10.0)


def apply_layers(
    inputs: OutputLayerInputs, predictions: Tensor, raw_lengths: Tensor, row_strides: Tensor
) -> None:
    """Fill `predictions` [M,K1+K2], `raw_lengths` [M,K1] (before the activation) and `row_strides` [M]."""
    arguments = get_layer_arguments(inputs)
    row_count, column_count = predictions.shape
    launch_kernel(
        output_layers_forward_kernel,
        (ceil_div(row_count, arguments["BLOCK_ROWS"]), ceil_div(column_count, arguments["BLOCK_COLUMNS"])),
        **arguments,
        features_ptr=inputs.features,
        length_weight_ptr=inputs.length_weight,
        length_bias_ptr=inputs.length_bias,
        linear_weight_ptr=inputs.linear_weight,
        linear_bias_ptr=inputs.linear_bias,
        level_strides_ptr=inputs.level_strides,
        predictions_ptr=predictions,
        raw_lengths_ptr=raw_lengths,
        row_strides_ptr=row_strides,
        WIDTH=inputs.length_weight.shape[1],
        BLOCK_FEATURES=select_block_size(32, interpreted=256),
    )


def get_layer_arguments(inputs: OutputLayerInputs) -> dict[str, Any]:
    """Return the keyword arguments of the three kernels that multiply matrices."""
    _, locations_per_image, feature_count = inputs.features.shape
    return {
        "level_scales_ptr": inputs.level_scales,
        "location_levels_ptr": inputs.location_levels,
        "valid_ptr": inputs.valid,
        "index_ptr": inputs.location_index,
        "row_count": len(inputs.valid),
        "locations_per_image": locations_per_image,
        "FEATURE_COUNT": feature_count,
        "LENGTH_COUNT": len(inputs.length_bias),
        "COLUMN_COUNT": len(inputs.length_bias) + len(inputs.linear_bias),
        "BLOCK_ROWS": select_block_size(32, interpreted=256),
        "BLOCK_COLUMNS": select_block_size(32, interpreted=256),
        "enable_fp_fusion": True,
        **NO_SPILLS,
    }


@triton.jit
def locate_weights(
    column: tl.tensor,
    feature: tl.tensor,
    FEATURE_COUNT: tl.constexpr,
    LENGTH_COUNT: tl.constexpr,
    COLUMN_COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tuple:
    """Return the offsets and mask of matrix elements in `length_weight`, then those in `linear_weight`."""
    linear_feature = feature - (FEATURE_COUNT - WIDTH)
    is_length = (column < LENGTH_COUNT) & (feature < WIDTH)
    is_linear = (column >= LENGTH_COUNT) & (column < COLUMN_COUNT)
    is_linear = is_linear & (linear_feature >= 0) & (linear_feature < WIDTH)
    return column * WIDTH + feature, is_length, (column - LENGTH_COUNT) * WIDTH + linear_feature, is_linear


@triton.jit
def load_weights(
    length_weight_ptr: tl.tensor,
    linear_weight_ptr: tl.tensor,
    column: tl.tensor,
    feature: tl.tensor,
    FEATURE_COUNT: tl.constexpr,
    LENGTH_COUNT: tl.constexpr,
    COLUMN_COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Return a float32 tile of the combined matrix. `column` and `feature` broadcast against each other."""
    length_offsets, is_length, linear_offsets, is_linear = locate_weights(
        column, feature, FEATURE_COUNT, LENGTH_COUNT, COLUMN_COUNT, WIDTH
    )
    length_weight = tl.load(length_weight_ptr + length_offsets, mask=is_length, other=0.0)
    linear_weight = tl.load(linear_weight_ptr + linear_offsets, mask=is_linear, other=0.0)
    return length_weight.to(tl.float32) + linear_weight.to(tl.float32)


@triton.jit
def load_features(
    features_ptr: tl.tensor,
    index: tl.tensor,
    valid: tl.tensor,
    feature: tl.tensor,
    FEATURE_COUNT: tl.constexpr,
) -> tl.tensor:
    """Return the float32 tile [rows,features] of the locations at `index`, with zeros in padding rows."""
    mask = valid[:, None] & (feature < FEATURE_COUNT)[None, :]
    offsets = index[:, None] * FEATURE_COUNT + feature[None, :]
    return tl.load(features_ptr + offsets, mask=mask, other=0.0).to(tl.float32)


@define_kernel("features_ptr", "length_weight_ptr", "linear_weight_ptr")
def output_layers_forward_kernel(
    features_ptr: tl.tensor,
    length_weight_ptr: tl.tensor,
    length_bias_ptr: tl.tensor,
    linear_weight_ptr: tl.tensor,
    linear_bias_ptr: tl.tensor,
    level_scales_ptr: tl.tensor,
    level_strides_ptr: tl.tensor,
    location_levels_ptr: tl.tensor,
    valid_ptr: tl.tensor,
    index_ptr: tl.tensor,
    predictions_ptr: tl.tensor,
    raw_lengths_ptr: tl.tensor,
    row_strides_ptr: tl.tensor,
    row_count: tl.int64,
    locations_per_image: tl.int64,
    FEATURE_COUNT: tl.constexpr,
    LENGTH_COUNT: tl.constexpr,
    COLUMN_COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_FEATURES: tl.constexpr,
) -> None:
    """The grid is (row blocks, column blocks). Padding rows get the outputs of all-zero features."""
    row = get_block_offsets(BLOCK_ROWS)
    column = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    valid, index = load_rows(valid_ptr, index_ptr, row, row_count)
    raw = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    if tl.max(valid.to(tl.int32)) > 0:
        for feature_start in range(0, FEATURE_COUNT, BLOCK_FEATURES):
            feature = feature_start + tl.arange(0, BLOCK_FEATURES)
            features = load_features(features_ptr, index, valid, feature, FEATURE_COUNT)
            weights = load_weights(
                length_weight_ptr,
                linear_weight_ptr,
                column,
                feature[:, None],
                FEATURE_COUNT,
                LENGTH_COUNT,
                COLUMN_COUNT,
                WIDTH,
            )
            raw = tl.dot(features, weights, raw, input_precision=get_dot_precision())
    is_length = column < LENGTH_COUNT
    is_linear = (column >= LENGTH_COUNT) & (column < COLUMN_COUNT)
    raw += tl.load(length_bias_ptr + column, mask=is_length, other=0.0).to(tl.float32)
    raw += tl.load(linear_bias_ptr + (column - LENGTH_COUNT), mask=is_linear, other=0.0).to(tl.float32)

    level = tl.load(location_levels_ptr + index % locations_per_image)
    stride = tl.load(level_strides_ptr + level).to(tl.float32)
    exponent = raw * tl.load(level_scales_ptr + level).to(tl.float32)[:, None]
    length = tl.exp(tl.where(exponent > MAX_EXPONENT, MAX_EXPONENT, exponent)) * (2 * stride[:, None])

    in_bounds = (row < row_count)[:, None]
    prediction_ptr = predictions_ptr + row[:, None] * COLUMN_COUNT + column
    tl.store(prediction_ptr, tl.where(is_length, length, raw), mask=in_bounds & (column < COLUMN_COUNT))
    tl.store(raw_lengths_ptr + row[:, None] * LENGTH_COUNT + column, raw, mask=in_bounds & is_length)
    if tl.program_id(1) == 0:
        tl.store(row_strides_ptr + row, stride, mask=row < row_count)
