"""The semantic loss. Each box copies its cells' targets to a map filled with -1, which the loss then reads.

Overlapping boxes store identical bytes, so the result does not depend on program order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cpseg_fast.kernels.common.launch import define_kernel, launch_kernel, select_block_size
from cpseg_fast.kernels.common.primitives import clamp, get_block_offsets, load_plane_index
from cpseg_fast.kernels.common.sigmoid_loss import compute_sigmoid_loss, launch_backward, launch_forward


def crop_targets(
    targets: Tensor, boxes: Tensor, labels: Tensor, image_index: Tensor, cropped: Tensor
) -> None:
    batch_size, class_count, height, width = targets.shape
    launch_kernel(
        crop_targets_kernel,
        (len(boxes), select_block_size(4, interpreted=1)),
        targets_ptr=targets,
        boxes_ptr=boxes,
        labels_ptr=labels,
        image_index_ptr=image_index,
        cropped_ptr=cropped,
        batch_size=batch_size,
        class_count=class_count,
        height=height,
        width=width,
        targets_stride_b=targets.stride(0),
        targets_stride_c=targets.stride(1),
        targets_stride_y=targets.stride(2),
        targets_stride_x=targets.stride(3),
        cropped_stride_b=cropped.stride(0),
        cropped_stride_c=cropped.stride(1),
        cropped_stride_y=cropped.stride(2),
        cropped_stride_x=cropped.stride(3),
        TILE_SIZE=select_block_size(32, interpreted=128),
    )


def semantic_loss(logits: Tensor, targets: Tensor, loss: Tensor, cells: Tensor) -> None:
    partial_losses, partial_cell_counts = compute_semantic_partial_sums(logits, targets)
    torch.sum(partial_losses, 0, out=loss)
    torch.sum(partial_cell_counts, 0, out=cells)


def compute_semantic_partial_sums(logits: Tensor, targets: Tensor) -> Tensor:
    """Return each program's loss sum and count of non-negative targets, with shape [2,programs]."""
    return launch_forward(semantic_loss_kernel, logits, sum_count=2, targets_ptr=targets)


def semantic_loss_backward(grad: Tensor, logits: Tensor, targets: Tensor, grad_logits: Tensor) -> None:
    launch_backward(semantic_loss_kernel, logits, grad, grad_logits, targets_ptr=targets)


@triton.jit
def _round_to_cell(coordinate: tl.tensor, extent: tl.tensor) -> tl.tensor:
    """Return the index of the first cell whose center is at least `coordinate`, clamped to [0, extent]."""
    return clamp(tl.ceil(coordinate - 0.5), 0.0, extent.to(tl.float32)).to(tl.int64)


@define_kernel()
def crop_targets_kernel(
    targets_ptr: tl.tensor,
    boxes_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    image_index_ptr: tl.tensor,
    cropped_ptr: tl.tensor,
    batch_size: tl.int64,
    class_count: tl.int64,
    height: tl.int32,
    width: tl.int32,
    targets_stride_b: tl.int64,
    targets_stride_c: tl.int64,
    targets_stride_y: tl.int64,
    targets_stride_x: tl.int64,
    cropped_stride_b: tl.int64,
    cropped_stride_c: tl.int64,
    cropped_stride_y: tl.int64,
    cropped_stride_x: tl.int64,
    TILE_SIZE: tl.constexpr,
) -> None:
    """Grid axis 0 selects the box. The programs of axis 1 process its rows of tiles round-robin."""
    box_index = tl.program_id(0).to(tl.int64)
    image, label, in_range = load_plane_index(labels_ptr, image_index_ptr, box_index, batch_size, class_count)
    box_ptr = boxes_ptr + 4 * box_index
    x0, y0, x1, y1 = tl.load(box_ptr), tl.load(box_ptr + 1), tl.load(box_ptr + 2), tl.load(box_ptr + 3)
    right, bottom = _round_to_cell(x1, width), _round_to_cell(y1, height)
    top = _round_to_cell(y0, height) + tl.program_id(1) * TILE_SIZE
    if in_range & (x0 < x1) & (y0 < y1):
        source_ptr = targets_ptr + image * targets_stride_b + label * targets_stride_c
        destination_ptr = cropped_ptr + image * cropped_stride_b + label * cropped_stride_c
        while top < bottom:
            left = _round_to_cell(x0, width)
            while left < right:
                row = top + tl.arange(0, TILE_SIZE)[:, None]
                column = left + tl.arange(0, TILE_SIZE)[None, :]
                mask = (row < bottom) & (column < right)
                values = tl.load(source_ptr + row * targets_stride_y + column * targets_stride_x, mask=mask)
                offsets = row * cropped_stride_y + column * cropped_stride_x
                tl.store(destination_ptr + offsets, values, mask=mask)
                left += TILE_SIZE
            top += tl.num_programs(1) * TILE_SIZE


@define_kernel("logits_ptr", "targets_ptr", "output_ptr", "count")
def semantic_loss_kernel(
    logits_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    output_ptr: tl.tensor,
    count: tl.int64,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    offsets = get_block_offsets(BLOCK_SIZE)
    target = tl.load(targets_ptr + offsets, mask=offsets < count, other=-1).to(tl.float32)
    compute_sigmoid_loss(logits_ptr, offsets, count, target, 1.0, 0.0, grad_ptr, output_ptr)
    if grad_ptr is None:
        tl.store(output_ptr + tl.num_programs(0) + tl.program_id(0), tl.sum((target >= 0).to(tl.float32)))
