"""`prototype_mask_loss`. No kernel uses atomics, and every sum has a fixed order.

The loss and the coefficients' gradient are sums over one box, which several programs share. The prototypes'
gradient is a sum over instances, so a program owns a tile of cells and visits the boxes that overlap it.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from cpseg_fast.kernels.common.launch import (
    NO_SPILLS,
    ceil_div,
    define_kernel,
    launch_kernel,
    select_block_size,
)
from cpseg_fast.kernels.common.primitives import clamp, round_to_dtype
from cpseg_fast.kernels.common.sigmoid_loss import compute_log1p

_PROGRAMS_PER_BOX = 8
_TILE_WIDTH = tl.constexpr(16)
_SCAN_SIZE = 128  # Instances that a program tests at a time.


def prototype_mask_loss(
    prototypes: Tensor,
    coefficients: Tensor,
    boxes: Tensor,
    image_index: Tensor,
    targets: Tensor,
    target_index: Tensor,
    is_label_image: bool,
    loss: Tensor,
) -> None:
    arguments = _make_arguments(
        prototypes, coefficients, boxes, image_index, targets, target_index, is_label_image
    )
    grid = loss.shape[0], select_block_size(_PROGRAMS_PER_BOX, interpreted=1)
    partial_sums = loss.new_empty(grid)
    launch_kernel(prototype_box_sums_kernel, grid, sums_ptr=partial_sums, IS_BACKWARD=False, **arguments)
    torch.sum(partial_sums, 1, out=loss)


def prototype_mask_loss_backward(
    grad: Tensor,
    prototypes: Tensor,
    coefficients: Tensor,
    boxes: Tensor,
    image_index: Tensor,
    targets: Tensor,
    target_index: Tensor,
    is_label_image: bool,
    grad_prototypes: Tensor,
    grad_coefficients: Tensor,
) -> None:
    arguments = _make_arguments(
        prototypes, coefficients, boxes, image_index, targets, target_index, is_label_image
    )
    batch_size, channels, height, width = prototypes.shape
    count, programs_per_box = coefficients.shape[0], select_block_size(_PROGRAMS_PER_BOX, interpreted=1)
    partial_sums = grad.new_empty((count, programs_per_box, arguments["PADDED_CHANNELS"]))
    launch_kernel(
        prototype_box_sums_kernel,
        (count, programs_per_box),
        sums_ptr=partial_sums,
        IS_BACKWARD=True,
        **arguments,
    )
    instance_ranges = image_index.new_empty((batch_size, 2))
    launch_kernel(
        prototype_coefficient_gradient_kernel,
        count + batch_size,
        sums_ptr=partial_sums,
        grad_ptr=grad,
        image_index_ptr=image_index,
        grad_coefficients_ptr=grad_coefficients,
        instance_ranges_ptr=instance_ranges,
        grad_stride=grad.stride(0),
        count=count,
        channels=channels,
        PADDED_CHANNELS=arguments["PADDED_CHANNELS"],
        PROGRAMS_PER_BOX=programs_per_box,
        SCAN_SIZE=4 * _SCAN_SIZE,
    )
    tile_height = arguments["BLOCK_SIZE"] // _TILE_WIDTH.value
    launch_kernel(
        prototype_gradient_kernel,
        batch_size * ceil_div(height, tile_height) * ceil_div(width, _TILE_WIDTH.value),
        grad_ptr=grad,
        instance_ranges_ptr=instance_ranges,
        grad_prototypes_ptr=grad_prototypes,
        grad_stride=grad.stride(0),
        SCAN_SIZE=_SCAN_SIZE,
        **arguments,
    )


def _make_arguments(
    prototypes: Tensor,
    coefficients: Tensor,
    boxes: Tensor,
    image_index: Tensor,
    targets: Tensor,
    target_index: Tensor,
    is_label_image: bool,
) -> dict[str, Any]:
    """Return the keyword arguments and launch options of both kernels that compute logits."""
    batch_size, channels, height, width = prototypes.shape
    batch_stride, channel_stride, row_stride, column_stride = prototypes.stride()
    target_stride, target_row_stride, target_column_stride = targets.stride()
    padded_channels = triton.next_power_of_2(max(channels, 1))
    # A thread holds at most 32 values of a block of up to 256 channels.
    block_size = min(max(4096 // padded_channels, _TILE_WIDTH.value), 128)
    return {
        "prototypes_ptr": prototypes,
        "coefficients_ptr": coefficients,
        "boxes_ptr": boxes,
        "image_index_ptr": image_index,
        "targets_ptr": targets if is_label_image else targets.view(torch.uint8),
        "target_index_ptr": target_index,
        "batch_stride": batch_stride,
        "channel_stride": channel_stride,
        "row_stride": row_stride,
        "column_stride": column_stride,
        "target_stride": target_stride,
        "target_row_stride": target_row_stride,
        "target_column_stride": target_column_stride,
        "batch_size": batch_size,
        "target_count": targets.shape[0],
        "channels": channels,
        "height": height,
        "width": width,
        "IS_LABEL_IMAGE": is_label_image,
        "PADDED_CHANNELS": padded_channels,
        "BLOCK_SIZE": select_block_size(block_size, interpreted=4 * block_size),
        "enable_fp_fusion": True,
        "num_warps": 8 if padded_channels > 64 else 4,  # four warps spill at 128 channels on Triton 3.6
        **NO_SPILLS,
    }


@triton.jit
def _load_cell_range(box_ptr: tl.tensor, cell_count: tl.tensor) -> tuple:
    """Return the range of cells with centers in [box_ptr[0], box_ptr[2]). It is empty if either is NaN."""
    low, high = tl.load(box_ptr), tl.load(box_ptr + 2)
    if low.dtype != tl.float64:
        low, high = low.to(tl.float32), high.to(tl.float32)
    limit = cell_count.to(low.dtype)
    start, end = clamp(tl.ceil(low - 0.5), 0.0, limit), clamp(tl.ceil(high - 0.5), 0.0, limit)
    return start.to(tl.int32), tl.where(low < high, end, start).to(tl.int32)


@triton.jit
def _is_foreground(
    targets_ptr: tl.tensor,
    target_stride: tl.tensor,
    image: tl.tensor,
    target: tl.tensor,
    mask: tl.tensor,
    IS_LABEL_IMAGE: tl.constexpr,
) -> tl.tensor:
    """Return an instance's target. `targets_ptr` points to the cells in the first plane of the targets."""
    if IS_LABEL_IMAGE:
        result = tl.load(targets_ptr + image * target_stride, mask=mask, other=0).to(tl.int64) == target
    else:
        result = tl.load(targets_ptr + target * target_stride, mask=mask, other=0) != 0
    return result


@triton.jit
def _compute_cross_entropy(cells: tl.tensor, coefficients: tl.tensor, is_foreground: tl.tensor) -> tuple:
    """Return the loss [cells] of prototypes `cells` [C,cells], and its gradient with respect to the logit."""
    logit = tl.sum(cells * coefficients[:, None], 0)
    error = tl.where(is_foreground, -logit, logit)
    odds = tl.exp(-tl.abs(error))
    error_probability = tl.where(error > 0, 1.0, odds) / (1 + odds)
    loss = tl.maximum(error, 0.0) + compute_log1p(odds)
    return loss, tl.where(is_foreground, -error_probability, error_probability)


@define_kernel()
def prototype_box_sums_kernel(
    prototypes_ptr: tl.tensor,
    coefficients_ptr: tl.tensor,
    boxes_ptr: tl.tensor,
    image_index_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    target_index_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    batch_stride: tl.int64,
    channel_stride: tl.int64,
    row_stride: tl.int64,
    column_stride: tl.int64,
    target_stride: tl.int64,
    target_row_stride: tl.int64,
    target_column_stride: tl.int64,
    batch_size: tl.int64,
    target_count: tl.int64,
    channels: tl.int32,
    height: tl.int32,
    width: tl.int32,
    IS_LABEL_IMAGE: tl.constexpr,
    IS_BACKWARD: tl.constexpr,
    PADDED_CHANNELS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Store a partial sum of one instance's loss or, if `IS_BACKWARD`, of the loss's coefficient gradient."""
    instance, channel = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_CHANNELS)
    image, target = tl.load(image_index_ptr + instance), tl.load(target_index_ptr + instance)
    left, right = _load_cell_range(boxes_ptr + 4 * instance, width)
    top, bottom = _load_cell_range(boxes_ptr + 4 * instance + 1, height)
    is_valid = (image >= 0) & (image < batch_size)
    if not IS_LABEL_IMAGE:
        is_valid &= (target >= 0) & (target < target_count)
    cell_count = tl.where(is_valid, (right - left).to(tl.int64) * (bottom - top), 0)
    coefficients_ptr += instance * channels + channel
    coefficients = tl.load(coefficients_ptr, mask=channel < channels, other=0.0).to(tl.float32)
    prototypes_ptr += image * batch_stride + channel.to(tl.int64)[:, None] * channel_stride

    loss_sums = tl.zeros([BLOCK_SIZE], tl.float32)
    grad_sums = tl.zeros([PADDED_CHANNELS, BLOCK_SIZE], tl.float32)
    block_start = tl.program_id(1).to(tl.int64) * BLOCK_SIZE
    while block_start < cell_count:
        cell = block_start + tl.arange(0, BLOCK_SIZE)
        row, column, in_box = top + cell // (right - left), left + cell % (right - left), cell < cell_count
        cells = tl.load(
            prototypes_ptr + (row * row_stride + column * column_stride)[None, :],
            mask=(channel < channels)[:, None] & in_box[None, :],
            other=0.0,
        ).to(tl.float32)
        target_cells_ptr = targets_ptr + row * target_row_stride + column * target_column_stride
        is_foreground = _is_foreground(target_cells_ptr, target_stride, image, target, in_box, IS_LABEL_IMAGE)
        loss, grad_logit = _compute_cross_entropy(cells, coefficients, is_foreground)
        if IS_BACKWARD:
            grad_sums += cells * tl.where(in_box, grad_logit, 0.0)[None, :]
        else:
            loss_sums += tl.where(in_box, loss, 0.0)
        block_start += tl.num_programs(1) * BLOCK_SIZE

    sum_index = instance * tl.num_programs(1) + tl.program_id(1)
    if IS_BACKWARD:
        tl.store(sums_ptr + sum_index * PADDED_CHANNELS + channel, tl.sum(grad_sums, 1))
    else:
        tl.store(sums_ptr + sum_index, tl.sum(loss_sums))


@define_kernel()
def prototype_coefficient_gradient_kernel(
    sums_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    image_index_ptr: tl.tensor,
    grad_coefficients_ptr: tl.tensor,
    instance_ranges_ptr: tl.tensor,
    grad_stride: tl.int64,
    count: tl.int64,
    channels: tl.int32,
    PADDED_CHANNELS: tl.constexpr,
    PROGRAMS_PER_BOX: tl.constexpr,
    SCAN_SIZE: tl.constexpr,
) -> None:
    """Program n < `count` adds the partial sums of instance n.

    To save a launch, program `count + b` stores the smallest range that contains the instances of image b.
    """
    program = tl.program_id(0).to(tl.int64)
    if program < count:
        channel, sum_index = tl.arange(0, PADDED_CHANNELS), tl.arange(0, PROGRAMS_PER_BOX)[:, None]
        sums_ptr += program * PROGRAMS_PER_BOX * PADDED_CHANNELS
        total = tl.sum(tl.load(sums_ptr + sum_index * PADDED_CHANNELS + channel[None, :]), 0)
        # The gradient of an empty box is 0 even if `grad` is not finite, as after a division by its area.
        total = tl.where(total == 0, 0.0, total * tl.load(grad_ptr + program * grad_stride))
        total = round_to_dtype(total, grad_coefficients_ptr.dtype.element_ty)
        tl.store(grad_coefficients_ptr + program * channels + channel, total, mask=channel < channels)
    else:
        image = program - count
        starts, ends = tl.zeros([SCAN_SIZE], tl.int64) + count, tl.zeros([SCAN_SIZE], tl.int64)
        block_start = tl.full((), 0, tl.int64)
        while block_start < count:
            instance = block_start + tl.arange(0, SCAN_SIZE)
            in_image = tl.load(image_index_ptr + instance, mask=instance < count, other=-1) == image
            starts = tl.where(in_image, tl.minimum(starts, instance), starts)
            ends = tl.where(in_image, instance + 1, ends)
            block_start += SCAN_SIZE
        tl.store(instance_ranges_ptr + 2 * image, tl.min(starts))
        tl.store(instance_ranges_ptr + 2 * image + 1, tl.max(ends))


@define_kernel()
def prototype_gradient_kernel(
    grad_ptr: tl.tensor,
    prototypes_ptr: tl.tensor,
    coefficients_ptr: tl.tensor,
    boxes_ptr: tl.tensor,
    image_index_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    target_index_ptr: tl.tensor,
    instance_ranges_ptr: tl.tensor,
    grad_prototypes_ptr: tl.tensor,
    grad_stride: tl.int64,
    batch_stride: tl.int64,
    channel_stride: tl.int64,
    row_stride: tl.int64,
    column_stride: tl.int64,
    target_stride: tl.int64,
    target_row_stride: tl.int64,
    target_column_stride: tl.int64,
    batch_size: tl.int64,
    target_count: tl.int64,
    channels: tl.int32,
    height: tl.int32,
    width: tl.int32,
    IS_LABEL_IMAGE: tl.constexpr,
    PADDED_CHANNELS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    SCAN_SIZE: tl.constexpr,
) -> None:
    """Store the prototypes' gradient in one tile, summed over the overlapping instances in index order."""
    TILE_HEIGHT: tl.constexpr = BLOCK_SIZE // _TILE_WIDTH
    image, tile = tl.program_id(0).to(tl.int64) % batch_size, (tl.program_id(0) // batch_size).to(tl.int32)
    tile_count_x = (width + _TILE_WIDTH - 1) // _TILE_WIDTH
    tile_top, tile_left = tile // tile_count_x * TILE_HEIGHT, tile % tile_count_x * _TILE_WIDTH
    cell, channel = tl.arange(0, BLOCK_SIZE), tl.arange(0, PADDED_CHANNELS)
    row, column = (tile_top + cell // _TILE_WIDTH).to(tl.int64), (tile_left + cell % _TILE_WIDTH).to(tl.int64)
    mask = (channel < channels)[:, None] & ((row < height) & (column < width))[None, :]
    prototypes_ptr += image * batch_stride + channel.to(tl.int64)[:, None] * channel_stride
    cells = tl.load(
        prototypes_ptr + (row * row_stride + column * column_stride)[None, :], mask=mask, other=0.0
    )
    cells = cells.to(tl.float32)
    targets_ptr += row * target_row_stride + column * target_column_stride

    grad_cells = tl.zeros([PADDED_CHANNELS, BLOCK_SIZE], tl.float32)
    block_start, end = tl.load(instance_ranges_ptr + 2 * image), tl.load(instance_ranges_ptr + 2 * image + 1)
    while block_start < end:
        lane = tl.arange(0, SCAN_SIZE)
        candidate = tl.minimum(block_start + lane, end - 1)
        lefts, rights = _load_cell_range(boxes_ptr + 4 * candidate, width)
        tops, bottoms = _load_cell_range(boxes_ptr + 4 * candidate + 1, height)
        overlaps = (block_start + lane < end) & (tl.load(image_index_ptr + candidate) == image)
        overlaps &= tl.maximum(lefts, tile_left) < tl.minimum(rights, tile_left + _TILE_WIDTH)
        overlaps &= tl.maximum(tops, tile_top) < tl.minimum(bottoms, tile_top + TILE_HEIGHT)
        if not IS_LABEL_IMAGE:
            candidate_target = tl.load(target_index_ptr + candidate)
            overlaps &= (candidate_target >= 0) & (candidate_target < target_count)
        next_lane = tl.min(tl.where(overlaps, lane, SCAN_SIZE))
        while next_lane < SCAN_SIZE:
            instance = block_start + next_lane
            left, right = _load_cell_range(boxes_ptr + 4 * instance, width)
            top, bottom = _load_cell_range(boxes_ptr + 4 * instance + 1, height)
            in_box = (row >= top) & (row < bottom) & (column >= left) & (column < right)
            coefficients = tl.load(
                coefficients_ptr + instance * channels + channel, mask=channel < channels, other=0.0
            ).to(tl.float32)
            target = tl.load(target_index_ptr + instance)
            is_foreground = _is_foreground(targets_ptr, target_stride, image, target, in_box, IS_LABEL_IMAGE)
            _, grad_logit = _compute_cross_entropy(cells, coefficients, is_foreground)
            grad_logit *= tl.load(grad_ptr + instance * grad_stride)
            grad_cells = tl.where(
                in_box[None, :], grad_cells + coefficients[:, None] * grad_logit[None, :], grad_cells
            )
            next_lane = tl.min(tl.where(overlaps & (lane > next_lane), lane, SCAN_SIZE))
        block_start += SCAN_SIZE

    grad_prototypes_ptr += (image * channels + channel[:, None]) * height * width
    grad_cells = round_to_dtype(grad_cells, grad_prototypes_ptr.dtype.element_ty)
    tl.store(grad_prototypes_ptr + (row * width + column)[None, :], grad_cells, mask=mask)
