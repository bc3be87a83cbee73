"""`dynamic_mask_head`: one program per tile and instance. The features that instances share stay in L2."""

import triton.language as tl
from torch import Tensor

from cpseg_fast.kernels.common.launch import define_kernel, launch_kernel
from cpseg_fast.kernels.common.primitives import round_to_dtype
from cpseg_fast.kernels.mask_head.backward import compute_mask_head_gradients
from cpseg_fast.kernels.mask_head.forward import (
    compute_relative_coordinates,
    evaluate_mask_head,
    get_padded_channel_count,
    get_parameter_count,
    get_tile_cells,
    get_tile_counts,
    is_valid_instance,
    load_features,
)
from cpseg_fast.structures.mask_heads import MaskHeads

_TILE_HEIGHT = 32  # up to eight cells per thread, which amortizes the weight loads


def dynamic_mask_head(heads: MaskHeads, logits: Tensor) -> None:
    batch_size, channels, height, width = heads.features.shape
    batch_stride, channel_stride, row_stride, column_stride = heads.features.stride()
    tile_count, tile_count_x = get_tile_counts(height, width, _TILE_HEIGHT, halo=0)
    padded_channels = get_padded_channel_count(channels)
    launch_kernel(
        dynamic_mask_head_kernel,
        logits.shape[0] * tile_count,
        features_ptr=heads.features,
        params_ptr=heads.params,
        locations_ptr=heads.locations,
        scales_ptr=heads.scales,
        image_index_ptr=heads.image_index,
        logits_ptr=logits,
        batch_stride=batch_stride,
        channel_stride=channel_stride,
        row_stride=row_stride,
        column_stride=column_stride,
        batch_size=batch_size,
        height=height,
        width=width,
        stride=heads.stride,
        tile_count=tile_count,
        tile_count_x=tile_count_x,
        CHANNELS=channels,
        PADDED_CHANNELS=padded_channels,
        TILE_HEIGHT=_TILE_HEIGHT,
        num_warps=padded_channels // 2,
        enable_fp_fusion=True,
    )


def dynamic_mask_head_backward(
    heads: MaskHeads, grad: Tensor, grad_features: Tensor, grad_params: Tensor
) -> None:
    compute_mask_head_gradients(heads, grad, grad_features, grad_params)


@define_kernel()
def dynamic_mask_head_kernel(
    features_ptr: tl.tensor,
    params_ptr: tl.tensor,
    locations_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    image_index_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    batch_stride: tl.int64,
    channel_stride: tl.int64,
    row_stride: tl.int64,
    column_stride: tl.int64,
    batch_size: tl.int64,
    height: tl.int32,
    width: tl.int32,
    stride: tl.int32,
    tile_count: tl.int32,
    tile_count_x: tl.int32,
    CHANNELS: tl.constexpr,
    PADDED_CHANNELS: tl.constexpr,
    TILE_HEIGHT: tl.constexpr,
) -> None:
    instance, tile = (tl.program_id(0) // tile_count).to(tl.int64), tl.program_id(0) % tile_count
    row, column, in_bounds = get_tile_cells(tile, tile_count_x, height, width, TILE_HEIGHT, HALO=0)
    logits = tl.zeros(row.shape, tl.float32)
    if is_valid_instance(instance, image_index_ptr, batch_size, None, None, None):
        features_ptr += tl.load(image_index_ptr + instance) * batch_stride
        features, x, y = load_features(
            features_ptr,
            channel_stride,
            row_stride,
            column_stride,
            row,
            column,
            height,
            width,
            stride,
            CHANNELS,
            PADDED_CHANNELS,
        )
        dx, dy = compute_relative_coordinates(locations_ptr, scales_ptr, instance, x, y)
        params_ptr += instance * get_parameter_count(CHANNELS)
        _, _, logits = evaluate_mask_head(params_ptr, features, dx, dy, CHANNELS)
    offsets = (instance * height + row) * width + column
    tl.store(logits_ptr + offsets, round_to_dtype(logits, logits_ptr.dtype.element_ty), mask=in_bounds)
