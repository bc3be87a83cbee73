"""`dynamic_mask_dice_loss`: several programs per instance accumulate the dice sums over its tiles."""

import torch
import triton.language as tl
from torch import Tensor

from cpseg_fast.kernels.common.dice import MAX_PARTIAL_SUMS, reduce_dice_loss, store_partial_sums
from cpseg_fast.kernels.common.launch import NO_SPILLS, define_kernel, launch_kernel
from cpseg_fast.kernels.mask_head.backward import compute_mask_head_gradients
from cpseg_fast.kernels.mask_head.forward import (
    TILE_WIDTH,
    compute_relative_coordinates,
    evaluate_mask_head,
    get_padded_channel_count,
    get_parameter_count,
    get_tile_cells,
    get_tile_counts,
    is_valid_instance,
    load_features,
)
from cpseg_fast.kernels.mask_head.upsampling import evaluate_patch_pixel, gather_corners
from cpseg_fast.structures.mask_heads import MaskHeads

_TILE_HEIGHTS = {1: 16, 2: 16, 4: 8}  # by `upsample`; at 4, a height of 16 spills on Triton 3.6


def dynamic_mask_dice_loss(
    heads: MaskHeads, targets: Tensor, target_index: Tensor, upsample: int, loss: Tensor, sums: Tensor
) -> None:
    batch_size, channels, height, width = heads.features.shape
    batch_stride, channel_stride, row_stride, column_stride = heads.features.stride()
    target_stride, target_row_stride, target_column_stride = targets.stride()
    halo = int(upsample > 1)
    tile_height = _TILE_HEIGHTS[upsample]
    tile_count, tile_count_x = get_tile_counts(height + halo, width + halo, tile_height, halo)
    grid = loss.shape[0], min(tile_count, MAX_PARTIAL_SUMS)
    partial_sums = sums.new_empty(*grid, 2)
    launch_kernel(
        dynamic_mask_dice_loss_kernel,
        grid,
        features_ptr=heads.features,
        params_ptr=heads.params,
        locations_ptr=heads.locations,
        scales_ptr=heads.scales,
        image_index_ptr=heads.image_index,
        weight_ptr=heads.weight,
        targets_ptr=targets.view(torch.uint8),
        target_index_ptr=target_index,
        partial_sums_ptr=partial_sums,
        batch_stride=batch_stride,
        channel_stride=channel_stride,
        row_stride=row_stride,
        column_stride=column_stride,
        target_stride=target_stride,
        target_row_stride=target_row_stride,
        target_column_stride=target_column_stride,
        batch_size=batch_size,
        target_count=targets.shape[0],
        height=height,
        width=width,
        stride=heads.stride,
        tile_count=tile_count,
        tile_count_x=tile_count_x,
        CHANNELS=channels,
        PADDED_CHANNELS=get_padded_channel_count(channels),
        TILE_HEIGHT=tile_height,
        UPSAMPLE=upsample,
        enable_fp_fusion=True,
        **NO_SPILLS,
    )
    reduce_dice_loss(partial_sums, heads.weight, loss, sums)


def dynamic_mask_dice_loss_backward(
    heads: MaskHeads,
    targets: Tensor,
    target_index: Tensor,
    upsample: int,
    sums: Tensor,
    grad: Tensor,
    grad_features: Tensor,
    grad_params: Tensor,
) -> None:
    compute_mask_head_gradients(
        heads,
        targets.view(torch.uint8),
        grad_features,
        grad_params,
        target_index=target_index,
        sums=sums,
        grad_loss=grad,
        upsample=upsample,
    )


@define_kernel()
def dynamic_mask_dice_loss_kernel(
    features_ptr: tl.tensor,
    params_ptr: tl.tensor,
    locations_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    image_index_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    target_index_ptr: tl.tensor,
    partial_sums_ptr: tl.tensor,
    batch_stride: tl.int64,
    channel_stride: tl.int64,
    row_stride: tl.int64,
    column_stride: tl.int64,
    target_stride: tl.int64,
    target_row_stride: tl.int64,
    target_column_stride: tl.int64,
    batch_size: tl.int64,
    target_count: tl.int64,
    height: tl.int32,
    width: tl.int32,
    stride: tl.int32,
    tile_count: tl.int32,
    tile_count_x: tl.int32,
    CHANNELS: tl.constexpr,
    PADDED_CHANNELS: tl.constexpr,
    TILE_HEIGHT: tl.constexpr,
    UPSAMPLE: tl.constexpr,
) -> None:
    HALO: tl.constexpr = 1 if UPSAMPLE > 1 else 0
    instance, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    intersection = tl.zeros([TILE_HEIGHT * TILE_WIDTH], tl.float32)
    squares = tl.zeros_like(intersection)
    is_valid = is_valid_instance(
        instance, image_index_ptr, batch_size, target_index_ptr, target_count, weight_ptr
    )
    if is_valid:
        features_ptr += tl.load(image_index_ptr + instance) * batch_stride
        targets_ptr += tl.load(target_index_ptr + instance) * target_stride
        params_ptr += instance * get_parameter_count(CHANNELS)
        while tile < tile_count:
            # When upsampling, the first patch belongs to cell -1, so the tiles start there.
            row, column, is_interior = get_tile_cells(
                tile, tile_count_x, height + 1, width + 1, TILE_HEIGHT, HALO
            )
            row, column = row - HALO, column - HALO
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
            _, _, logits = evaluate_mask_head(params_ptr, features, dx, dy, CHANNELS)
            corners = gather_corners(logits, UPSAMPLE)
            for pixel in tl.static_range(UPSAMPLE * UPSAMPLE):
                probability, target, in_bounds, _, _ = evaluate_patch_pixel(
                    corners,
                    targets_ptr,
                    target_row_stride,
                    target_column_stride,
                    row,
                    column,
                    height,
                    width,
                    offset_y=pixel // UPSAMPLE,
                    offset_x=pixel % UPSAMPLE,
                    UPSAMPLE=UPSAMPLE,
                )
                intersection += tl.where(is_interior & target, probability, 0.0)
                squares += tl.where(
                    is_interior & in_bounds, probability * probability + target.to(tl.float32), 0.0
                )
            tile += tl.num_programs(1)
    store_partial_sums(partial_sums_ptr, intersection, squares, is_valid)
