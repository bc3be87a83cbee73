"""The backward pass of the output layers, in four launches and without atomics.

Valid rows have distinct locations, so the features' gradient is a plain scatter. The parameters' gradients
are sums over rows: row block i belongs to split `i % _MAX_SPLITS`, and a last kernel adds the splits. Neither
order depends on the number of padding rows.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from cpseg_fast.kernels.common.launch import (
    ceil_div,
    define_kernel,
    get_dot_precision,
    launch_kernel,
    select_block_size,
)
from cpseg_fast.kernels.common.primitives import get_block_offsets, round_to_dtype
from cpseg_fast.kernels.model_losses.output_layers import (
    MAX_EXPONENT,
    get_layer_arguments,
    load_features,
    load_weights,
    locate_weights,
)
from cpseg_fast.kernels.model_losses.terms import load_rows
from cpseg_fast.structures.model_losses import OutputLayerGradients, OutputLayerInputs

_MAX_SPLITS = tl.constexpr(64)


def compute_gradients(
    grad_predictions: Tensor,
    inputs: OutputLayerInputs,
    raw_lengths: Tensor,
    row_strides: Tensor,
    gradients: OutputLayerGradients,
) -> None:
    """Fill `gradients`. `raw_lengths` and `row_strides` are outputs of the forward pass."""
    row_count, column_count = grad_predictions.shape
    feature_count, level_count = inputs.features.shape[-1], len(inputs.level_scales)
    block_features, block_levels = select_block_size(64, interpreted=256), triton.next_power_of_2(level_count)
    arguments: dict[str, Any] = get_layer_arguments(inputs) | {
        "grad_predictions_ptr": grad_predictions,
        "raw_lengths_ptr": raw_lengths,
        "row_strides_ptr": row_strides,
        "BLOCK_FEATURES": block_features,
    }
    feature_block_count = ceil_div(feature_count, block_features)
    column_block_count = ceil_div(column_count, arguments["BLOCK_COLUMNS"])
    row_block_count = ceil_div(row_count, arguments["BLOCK_ROWS"])
    gradients.features.zero_()
    launch_kernel(
        output_layers_feature_gradient_kernel,
        (row_block_count, feature_block_count),
        **arguments,
        length_weight_ptr=inputs.length_weight,
        linear_weight_ptr=inputs.linear_weight,
        grad_features_ptr=gradients.features,
        WIDTH=inputs.length_weight.shape[1],
    )

    split_count = min(row_block_count, _MAX_SPLITS.value)
    partial_sums = {
        "weight_sums_ptr": raw_lengths.new_empty((split_count, column_count, feature_count)),
        "bias_sums_ptr": raw_lengths.new_empty((split_count, column_count)),
        "scale_sums_ptr": raw_lengths.new_empty((split_count, column_block_count, block_levels)),
        "BLOCK_LEVELS": block_levels,
    }
    launch_kernel(
        output_layers_parameter_gradient_kernel,
        (split_count, column_block_count, feature_block_count),
        **arguments,
        **partial_sums,
        features_ptr=inputs.features,
    )
    block_size = select_block_size(64, interpreted=8192)
    launch_kernel(
        output_layers_reduce_splits_kernel,
        ceil_div(column_count * feature_count, block_size),
        **partial_sums,
        grad_length_weight_ptr=gradients.length_weight,
        grad_length_bias_ptr=gradients.length_bias,
        grad_linear_weight_ptr=gradients.linear_weight,
        grad_linear_bias_ptr=gradients.linear_bias,
        grad_level_scales_ptr=gradients.level_scales,
        split_count=split_count,
        level_count=level_count,
        FEATURE_COUNT=feature_count,
        LENGTH_COUNT=arguments["LENGTH_COUNT"],
        COLUMN_COUNT=column_count,
        WIDTH=inputs.length_weight.shape[1],
        COLUMN_BLOCK_COUNT=column_block_count,
        BLOCK_SIZE=block_size,
    )


@triton.jit
def _compute_raw_gradient(
    grad_predictions_ptr: tl.tensor,
    raw_lengths_ptr: tl.tensor,
    row_strides_ptr: tl.tensor,
    scale: tl.tensor,
    row: tl.tensor,
    valid: tl.tensor,
    column: tl.tensor,
    LENGTH_COUNT: tl.constexpr,
    COLUMN_COUNT: tl.constexpr,
) -> tl.tuple:
    """Return the [rows,columns] gradients of the layers' outputs and of each row's level scale."""
    mask, is_length = valid[:, None], (column < LENGTH_COUNT)[None, :]
    grad_ptr = grad_predictions_ptr + row[:, None] * COLUMN_COUNT + column[None, :]
    grad = tl.load(grad_ptr, mask=mask & (column < COLUMN_COUNT)[None, :], other=0.0)
    raw_ptr = raw_lengths_ptr + row[:, None] * LENGTH_COUNT + column[None, :]
    raw = tl.load(raw_ptr, mask=mask & is_length, other=0.0)
    stride = tl.load(row_strides_ptr + row, mask=valid, other=0.0)
    exponent = raw * scale[:, None]
    grad_exponent = tl.where(exponent > MAX_EXPONENT, 0.0, grad * tl.exp(exponent) * (2 * stride[:, None]))
    return tl.where(is_length, grad_exponent * scale[:, None], grad), grad_exponent * raw


@define_kernel("length_weight_ptr", "linear_weight_ptr", "grad_features_ptr")
def output_layers_feature_gradient_kernel(
    grad_predictions_ptr: tl.tensor,
    raw_lengths_ptr: tl.tensor,
    row_strides_ptr: tl.tensor,
    length_weight_ptr: tl.tensor,
    linear_weight_ptr: tl.tensor,
    level_scales_ptr: tl.tensor,
    location_levels_ptr: tl.tensor,
    valid_ptr: tl.tensor,
    index_ptr: tl.tensor,
    grad_features_ptr: tl.tensor,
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
    """The grid is (row blocks, feature blocks). Only the locations of valid rows are written."""
    feature = tl.program_id(1) * BLOCK_FEATURES + tl.arange(0, BLOCK_FEATURES)[None, :]
    row = get_block_offsets(BLOCK_ROWS)
    valid, index = load_rows(valid_ptr, index_ptr, row, row_count)
    if tl.max(valid.to(tl.int32)) > 0:
        level = tl.load(location_levels_ptr + index % locations_per_image)
        scale = tl.load(level_scales_ptr + level).to(tl.float32)
        grad_features = tl.zeros((BLOCK_ROWS, BLOCK_FEATURES), tl.float32)
        for column_start in range(0, COLUMN_COUNT, BLOCK_COLUMNS):
            column = column_start + tl.arange(0, BLOCK_COLUMNS)
            grad_raw, _ = _compute_raw_gradient(
                grad_predictions_ptr,
                raw_lengths_ptr,
                row_strides_ptr,
                scale,
                row,
                valid,
                column,
                LENGTH_COUNT,
                COLUMN_COUNT,
            )
            weights = load_weights(
                length_weight_ptr,
                linear_weight_ptr,
                column[:, None],
                feature,
                FEATURE_COUNT,
                LENGTH_COUNT,
                COLUMN_COUNT,
                WIDTH,
            )
            grad_features = tl.dot(grad_raw, weights, grad_features, input_precision=get_dot_precision())
        tl.store(
            grad_features_ptr + index[:, None] * FEATURE_COUNT + feature,
            round_to_dtype(grad_features, grad_features_ptr.dtype.element_ty),
            mask=valid[:, None] & (feature < FEATURE_COUNT),
        )


@define_kernel("features_ptr", "weight_sums_ptr")
def output_layers_parameter_gradient_kernel(
    grad_predictions_ptr: tl.tensor,
    raw_lengths_ptr: tl.tensor,
    row_strides_ptr: tl.tensor,
    features_ptr: tl.tensor,
    level_scales_ptr: tl.tensor,
    location_levels_ptr: tl.tensor,
    valid_ptr: tl.tensor,
    index_ptr: tl.tensor,
    weight_sums_ptr: tl.tensor,
    bias_sums_ptr: tl.tensor,
    scale_sums_ptr: tl.tensor,
    row_count: tl.int64,
    locations_per_image: tl.int64,
    FEATURE_COUNT: tl.constexpr,
    LENGTH_COUNT: tl.constexpr,
    COLUMN_COUNT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_FEATURES: tl.constexpr,
    BLOCK_LEVELS: tl.constexpr,
) -> None:
    """The grid is (splits, column blocks, feature blocks). The loop ends at the first padding block."""
    split = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    feature = tl.program_id(2) * BLOCK_FEATURES + tl.arange(0, BLOCK_FEATURES)
    levels = tl.arange(0, BLOCK_LEVELS)
    weight_sums = tl.zeros((BLOCK_COLUMNS, BLOCK_FEATURES), tl.float32)
    bias_sums = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    scale_sums = tl.zeros((BLOCK_ROWS, BLOCK_LEVELS), tl.float32)
    row_start = split * BLOCK_ROWS
    while tl.load(valid_ptr + row_start, mask=row_start < row_count, other=0) != 0:
        row = row_start + tl.arange(0, BLOCK_ROWS)
        valid, index = load_rows(valid_ptr, index_ptr, row, row_count)
        level = tl.load(location_levels_ptr + index % locations_per_image)
        grad_raw, grad_scale = _compute_raw_gradient(
            grad_predictions_ptr,
            raw_lengths_ptr,
            row_strides_ptr,
            tl.load(level_scales_ptr + level).to(tl.float32),
            row,
            valid,
            column,
            LENGTH_COUNT,
            COLUMN_COUNT,
        )
        features = load_features(features_ptr, index, valid, feature, FEATURE_COUNT)
        weight_sums = tl.dot(tl.trans(grad_raw), features, weight_sums, input_precision=get_dot_precision())
        bias_sums += grad_raw
        scale_sums += tl.where(level[:, None] == levels[None, :], tl.sum(grad_scale, 1)[:, None], 0.0)
        row_start += _MAX_SPLITS * BLOCK_ROWS

    sum_row = split * COLUMN_COUNT + column
    mask = (column < COLUMN_COUNT)[:, None] & (feature < FEATURE_COUNT)[None, :]
    tl.store(weight_sums_ptr + sum_row[:, None] * FEATURE_COUNT + feature[None, :], weight_sums, mask=mask)
    if tl.program_id(2) == 0:
        tl.store(bias_sums_ptr + sum_row, tl.sum(bias_sums, 0), mask=column < COLUMN_COUNT)
        scale_row = split * tl.num_programs(1) + tl.program_id(1)
        tl.store(scale_sums_ptr + scale_row * BLOCK_LEVELS + levels, tl.sum(scale_sums, 0))


@triton.jit
def _add_splits(
    sums_ptr: tl.tensor,
    split_stride: tl.constexpr,
    split_count: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    """Return the sum over all splits of the elements at the 1-D `offsets`."""
    split = tl.arange(0, _MAX_SPLITS)[:, None]
    sum_ptr = sums_ptr + split * split_stride + offsets[None, :]
    return tl.sum(tl.load(sum_ptr, mask=(split < split_count) & mask[None, :], other=0.0), 0)


@define_kernel("weight_sums_ptr")
def output_layers_reduce_splits_kernel(
    weight_sums_ptr: tl.tensor,
    bias_sums_ptr: tl.tensor,
    scale_sums_ptr: tl.tensor,
    grad_length_weight_ptr: tl.tensor,
    grad_length_bias_ptr: tl.tensor,
    grad_linear_weight_ptr: tl.tensor,
    grad_linear_bias_ptr: tl.tensor,
    grad_level_scales_ptr: tl.tensor,
    split_count: tl.int32,
    level_count: tl.int32,
    FEATURE_COUNT: tl.constexpr,
    LENGTH_COUNT: tl.constexpr,
    COLUMN_COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMN_BLOCK_COUNT: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_LEVELS: tl.constexpr,
) -> None:
    """Each program adds the splits of one block of the flattened matrix, and of the biases if it has any."""
    offsets = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    element_count: tl.constexpr = COLUMN_COUNT * FEATURE_COUNT
    grad_weight = _add_splits(weight_sums_ptr, element_count, split_count, offsets, offsets < element_count)
    length_offsets, is_length, linear_offsets, is_linear = locate_weights(
        offsets // FEATURE_COUNT, offsets % FEATURE_COUNT, FEATURE_COUNT, LENGTH_COUNT, COLUMN_COUNT, WIDTH
    )
    tl.store(grad_length_weight_ptr + length_offsets, grad_weight, mask=is_length)
    tl.store(grad_linear_weight_ptr + linear_offsets, grad_weight, mask=is_linear)

    if tl.program_id(0) * BLOCK_SIZE < COLUMN_COUNT:
        grad_bias = _add_splits(bias_sums_ptr, COLUMN_COUNT, split_count, offsets, offsets < COLUMN_COUNT)
        tl.store(grad_length_bias_ptr + offsets, grad_bias, mask=offsets < LENGTH_COUNT)
        is_linear_bias = (offsets >= LENGTH_COUNT) & (offsets < COLUMN_COUNT)
        tl.store(grad_linear_bias_ptr + (offsets - LENGTH_COUNT), grad_bias, mask=is_linear_bias)

    if tl.program_id(0) == 0:
        level = tl.arange(0, BLOCK_LEVELS)
        grad_scale = tl.zeros((BLOCK_LEVELS,), tl.float32)
        for block_index in range(COLUMN_BLOCK_COUNT):
            block_ptr = scale_sums_ptr + block_index * BLOCK_LEVELS
            grad_scale += _add_splits(
                block_ptr, COLUMN_BLOCK_COUNT * BLOCK_LEVELS, split_count, level, level < level_count
            )
        tl.store(grad_level_scales_ptr + level, grad_scale, mask=level < level_count)
