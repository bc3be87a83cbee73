"""The backward pass of `dynamic_mask_head` and `dynamic_mask_dice_loss`, which recomputes the layers.

A program processes a subset of one image's tiles and a subset of its instances. It loads a tile's features
once and accumulates their gradient in registers across the instances. The parameter gradients are sums over
cells, computed as matrix products on tensor cores. Each program writes its own partial gradients, which are
summed afterward, so the result is deterministic.
"""

import torch
import triton.language as tl
from torch import Tensor

from cpseg_fast.kernels.common.dice import load_dice_gradient
from cpseg_fast.kernels.common.launch import (
    NO_SPILLS,
    ceil_div,
    define_kernel,
    launch_kernel,
    select_block_size,
)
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
from cpseg_fast.kernels.mask_head.gradients import (
    WARP_COUNT,
    backpropagate_dice_loss,
    backpropagate_mask_head,
)
from cpseg_fast.structures.mask_heads import MaskHeads

_MIN_PROGRAM_COUNT = 512  # about four per multiprocessor
# The number of partial parameter gradients is limited by the larger of these two.
_PARTIALS_PER_INSTANCE = 16
_PARTIALS_IN_TOTAL = 1 << 14
_GROUPING_BLOCK_SIZE = 1024


def compute_mask_head_gradients(
    heads: MaskHeads,
    maps: Tensor,
    grad_features: Tensor,
    grad_params: Tensor,
    *,
    target_index: Tensor | None = None,
    sums: Tensor | None = None,
    grad_loss: Tensor | None = None,
    upsample: int = 1,
) -> None:
    """Write `grad_features` and `grad_params`.

    `maps` is the gradient of the logits or, with `target_index`, `sums` and `grad_loss`, the dice targets.
    """
    batch_size, channels, height, width = heads.features.shape
    batch_stride, channel_stride, row_stride, column_stride = heads.features.stride()
    map_stride, map_row_stride, map_column_stride = maps.stride()
    instance_count, parameter_count = grad_params.shape
    order = maps.new_empty(instance_count, dtype=torch.int32)
    image_ranges = maps.new_empty((batch_size, 2), dtype=torch.int32)
    launch_kernel(
        group_instances_by_image_kernel,
        batch_size,
        image_index_ptr=heads.image_index,
        target_index_ptr=target_index,
        weight_ptr=heads.weight,
        order_ptr=order,
        image_ranges_ptr=image_ranges,
        instance_count=instance_count,
        batch_size=batch_size,
        target_count=maps.shape[0],
        BLOCK_SIZE=_GROUPING_BLOCK_SIZE,
        **NO_SPILLS,
    )

    padded_channels = get_padded_channel_count(channels)
    tile_height = select_block_size(8, interpreted=128 // padded_channels)  # two cells per thread would spill
    tile_count, tile_count_x = get_tile_counts(height, width, tile_height, halo=int(upsample > 1))
    # A tile split costs one parameter gradient per instance, and an instance split one feature map per image.
    max_tile_splits = max(_PARTIALS_PER_INSTANCE, _PARTIALS_IN_TOTAL // instance_count)
    tile_splits = ceil_div(tile_count, ceil_div(tile_count, max_tile_splits))
    instance_splits = min(
        ceil_div(_MIN_PROGRAM_COUNT, batch_size * tile_splits), ceil_div(instance_count, batch_size)
    )
    partial_grad_params = grad_params.new_zeros(instance_count, tile_splits, parameter_count)
    partial_grad_features = grad_params.new_empty(batch_size, instance_splits, channels, height, width)
    launch_kernel(
        mask_head_backward_kernel,
        (batch_size, tile_splits, instance_splits),
        features_ptr=heads.features,
        params_ptr=heads.params,
        locations_ptr=heads.locations,
        scales_ptr=heads.scales,
        weight_ptr=heads.weight,
        maps_ptr=maps,
        target_index_ptr=target_index,
        sums_ptr=sums,
        grad_loss_ptr=grad_loss,
        order_ptr=order,
        image_ranges_ptr=image_ranges,
        partial_grad_features_ptr=partial_grad_features,
        partial_grad_params_ptr=partial_grad_params,
        batch_stride=batch_stride,
        channel_stride=channel_stride,
        row_stride=row_stride,
        column_stride=column_stride,
        map_stride=map_stride,
        map_row_stride=map_row_stride,
        map_column_stride=map_column_stride,
        height=height,
        width=width,
        stride=heads.stride,
        tile_count=tile_count,
        tile_count_x=tile_count_x,
        CHANNELS=channels,
        PADDED_CHANNELS=padded_channels,
        TILE_HEIGHT=tile_height,
        UPSAMPLE=upsample,
        enable_fp_fusion=True,
        num_warps=WARP_COUNT.value,
        **NO_SPILLS,
    )
    torch.sum(partial_grad_params, 1, out=grad_params)
    if grad_features.dtype == partial_grad_features.dtype:
        torch.sum(partial_grad_features, 1, out=grad_features)
    else:  # `out` of another dtype would round the terms before the sum
        grad_features.copy_(partial_grad_features.sum(1))


@define_kernel()
def group_instances_by_image_kernel(
    image_index_ptr: tl.tensor,
    target_index_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    order_ptr: tl.tensor,
    image_ranges_ptr: tl.tensor,
    instance_count: tl.int64,
    batch_size: tl.int64,
    target_count: tl.int64,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Counting sort of the valid instances by image, into `order`. Each program stores one image's range."""
    image, position = tl.program_id(0), 0
    for phase in tl.static_range(2):  # 0: count the earlier images' instances; 1: list this image's
        block_start = 0
        while block_start < instance_count:
            index = block_start + tl.arange(0, BLOCK_SIZE)
            instance = tl.minimum(index, instance_count - 1)
            is_valid = is_valid_instance(
                instance, image_index_ptr, batch_size, target_index_ptr, target_count, weight_ptr
            )
            is_valid &= index < instance_count
            if phase == 0:
                is_selected = (is_valid & (tl.load(image_index_ptr + instance) < image)).to(tl.int32)
            else:
                is_selected = (is_valid & (tl.load(image_index_ptr + instance) == image)).to(tl.int32)
                tl.store(
                    order_ptr + position + tl.cumsum(is_selected, 0) - 1, instance, mask=is_selected != 0
                )
            position += tl.sum(is_selected)
            block_start += BLOCK_SIZE
        tl.store(image_ranges_ptr + 2 * image + phase, position)


@define_kernel()
def mask_head_backward_kernel(
    features_ptr: tl.tensor,
    params_ptr: tl.tensor,
    locations_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    maps_ptr: tl.tensor,
    target_index_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    grad_loss_ptr: tl.tensor,
    order_ptr: tl.tensor,
    image_ranges_ptr: tl.tensor,
    partial_grad_features_ptr: tl.tensor,
    partial_grad_params_ptr: tl.tensor,
    batch_stride: tl.int64,
    channel_stride: tl.int64,
    row_stride: tl.int64,
    column_stride: tl.int64,
    map_stride: tl.int64,
    map_row_stride: tl.int64,
    map_column_stride: tl.int64,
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
    image, tile_split, instance_split = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    features_ptr += image * batch_stride
    partial_grad_features_ptr += (image * tl.num_programs(2) + instance_split) * CHANNELS * height * width
    order_start, order_end = tl.load(image_ranges_ptr + 2 * image), tl.load(image_ranges_ptr + 2 * image + 1)
    tile = tile_split
    while tile < tile_count:
        row, column, is_interior = get_tile_cells(tile, tile_count_x, height, width, TILE_HEIGHT, HALO)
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
        grad_features = tl.zeros_like(features)
        position = order_start + instance_split
        while position < order_end:
            instance = tl.load(order_ptr + position).to(tl.int64)
            head_ptr = params_ptr + instance * get_parameter_count(CHANNELS)
            dx, dy = compute_relative_coordinates(locations_ptr, scales_ptr, instance, x, y)
            hidden1, hidden2, logits = evaluate_mask_head(head_ptr, features, dx, dy, CHANNELS)
            if target_index_ptr is None:
                offsets = row.to(tl.int64) * map_row_stride + column.to(tl.int64) * map_column_stride
                grad_logits = tl.load(
                    maps_ptr + instance * map_stride + offsets, mask=is_interior, other=0.0
                ).to(tl.float32)
            else:
                probability_factor, target_factor = load_dice_gradient(
                    sums_ptr, grad_loss_ptr, weight_ptr, instance
                )
                target_ptr = maps_ptr + tl.load(target_index_ptr + instance) * map_stride
                grad_logits = backpropagate_dice_loss(
                    logits,
                    target_ptr,
                    map_row_stride,
                    map_column_stride,
                    row,
                    column,
                    height,
                    width,
                    probability_factor,
                    target_factor,
                    UPSAMPLE,
                )
                grad_logits = tl.where(is_interior, grad_logits, 0.0)
            partial_index = instance * tl.num_programs(1) + tile_split
            grad_head_ptr = partial_grad_params_ptr + partial_index * get_parameter_count(CHANNELS)
            grad_features = backpropagate_mask_head(
                head_ptr,
                grad_head_ptr,
                grad_features,
                grad_logits,
                features,
                dx,
                dy,
                hidden1,
                hidden2,
                CHANNELS,
            )
            position += tl.num_programs(2)
        # One store per channel: a 2D store would keep every channel's address in registers during the loop.
        channel = tl.arange(0, PADDED_CHANNELS)[:, None]
        cell_ptr = partial_grad_features_ptr + row.to(tl.int64) * width + column
        for c in range(CHANNELS):
            tl.store(cell_ptr, tl.sum(tl.where(channel == c, grad_features, 0.0), 0), mask=is_interior)
            cell_ptr += height.to(tl.int64) * width
        tile += tl.num_programs(1)
