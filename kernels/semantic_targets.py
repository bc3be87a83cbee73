"""A program rasterizes one band of one instance's box into its class's map.

Crowds are written by a first launch and objects by a second, so all stores within a launch have one value.
"""

import triton.language as tl
from torch import Tensor

from cpseg_fast.kernels.common.launch import (
    NO_SPILLS,
    ceil_div,
    define_kernel,
    launch_kernel,
    select_block_size,
)
from cpseg_fast.kernels.common.primitives import load_plane_index
from cpseg_fast.kernels.raster.edge_crossings import BAND_ROWS, scan_band, unpack_words
from cpseg_fast.kernels.raster.outline import Outline, Shapes, compute_pixel_box, locate_instance
from cpseg_fast.structures import Polygons


def semantic_targets(
    polygons: Polygons, labels: Tensor, image_index: Tensor, crowd: Tensor | None, targets: Tensor
) -> None:
    batch_size, class_count, height, width = targets.shape
    for value in (1,) if crowd is None else (-1, 1):
        launch_kernel(
            semantic_targets_kernel,
            (len(polygons), ceil_div(height, BAND_ROWS.value)),
            targets_ptr=targets,
            batch_size=batch_size,
            class_count=class_count,
            height=height,
            width=width,
            points_ptr=polygons.points,
            part_starts_ptr=polygons.part_starts,
            instance_starts_ptr=polygons.instance_starts,
            holes_ptr=polygons.holes,
            labels_ptr=labels,
            image_index_ptr=image_index,
            crowd_ptr=crowd,
            value=value,
            COLUMNS=select_block_size(32, interpreted=128),
            num_warps=8,
            **NO_SPILLS,
        )


@define_kernel()
def semantic_targets_kernel(
    targets_ptr: tl.tensor,
    batch_size: tl.int64,
    class_count: tl.int64,
    height: tl.int32,
    width: tl.int32,
    points_ptr: tl.tensor,
    part_starts_ptr: tl.tensor,
    instance_starts_ptr: tl.tensor,
    holes_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    image_index_ptr: tl.tensor,
    crowd_ptr: tl.tensor,
    value: tl.int32,
    COLUMNS: tl.constexpr,
) -> None:
    instance, top = tl.program_id(0).to(tl.int64), tl.program_id(1) * BAND_ROWS
    image, label, is_selected = load_plane_index(
        labels_ptr, image_index_ptr, instance, batch_size, class_count
    )
    if crowd_ptr is not None:
        is_selected &= (tl.load(crowd_ptr + instance) != 0) == (value < 0)
    if is_selected:
        shapes = Shapes(
            points_ptr,
            part_starts_ptr,
            instance_starts_ptr,
            holes_ptr,
            contour_length=0,
            contour_stride=0,
            point_stride=2,
            axis_stride=1,
        )
        outline = Outline(shapes, *locate_instance(shapes, instance))
        box, _shorter_side = compute_pixel_box(outline, height, width, COLUMNS)
        row = top + tl.arange(0, BAND_ROWS)[:, None]
        row_ptr = targets_ptr + ((image * class_count + label) * height + row) * width
        left = tl.where((box.top < top + BAND_ROWS) & (box.bottom > top), box.left, box.right)
        while left < box.right:
            column = left + tl.arange(0, COLUMNS)[None, :]
            words, _next_row = scan_band(outline, left, tl.full((COLUMNS,), 0, tl.int32) + top, height)
            is_inside = unpack_words(words, BAND_ROWS) & (row < height) & (column < box.right)
            tl.store(row_ptr + column, value, mask=is_inside)
            left += COLUMNS
