"""`extreme_targets`: one program per instance and heatmap. The atomics commute, so it is deterministic."""

import triton
import triton.language as tl
from torch import Tensor

from cpseg_fast.kernels.common.launch import define_kernel, launch_kernel
from cpseg_fast.kernels.common.primitives import clamp, load_plane_index

# The bits of -1.0. As an int32 they are below the bits of any Gaussian value.
IGNORED_BITS = tl.constexpr(-0x40800000)
TILE_SIZE = tl.constexpr(16)
# Indices into an instance's points: the (x, y) of the top, left, bottom and right point.
TOP_Y, LEFT_X, BOTTOM_Y, RIGHT_X, COORDINATE_COUNT = map(tl.constexpr, (1, 2, 5, 6, 8))


def extreme_targets(
    points: Tensor,
    labels: Tensor,
    image_index: Tensor,
    crowd: Tensor | None,
    stride: float,
    min_overlap: float,
    min_radius: int,
    cornernet_radius: bool,
    heatmaps: Tensor,
    cells: Tensor,
    offsets: Tensor,
    valid: Tensor,
) -> None:
    batch_size, kind_count, class_count, height, width = heatmaps.shape
    launch_kernel(
        extreme_targets_kernel,
        (points.shape[0], kind_count),
        points_ptr=points,
        labels_ptr=labels,
        image_index_ptr=image_index,
        crowd_ptr=crowd,
        heatmaps_ptr=heatmaps,
        cells_ptr=cells,
        offsets_ptr=offsets,
        valid_ptr=valid,
        stride=stride,
        min_overlap=min_overlap,
        min_radius=min_radius,
        cornernet_radius=int(cornernet_radius),
        batch_size=batch_size,
        class_count=class_count,
        height=height,
        width=width,
    )


@triton.jit
def _select_coordinate(coordinates: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Return `coordinates[index]`, or 0 for an index out of range."""
    return tl.sum(tl.where(tl.arange(0, COORDINATE_COUNT) == index, coordinates, 0))


@define_kernel()
def extreme_targets_kernel(
    points_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    image_index_ptr: tl.tensor,
    crowd_ptr: tl.tensor,
    heatmaps_ptr: tl.tensor,
    cells_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    valid_ptr: tl.tensor,
    stride: tl.float32,
    min_overlap: tl.float32,
    min_radius: tl.int64,
    cornernet_radius: tl.int32,
    batch_size: tl.int64,
    class_count: tl.int32,
    height: tl.int32,
    width: tl.int32,
) -> None:
    instance, kind, kind_count = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    index = COORDINATE_COUNT * instance + tl.arange(0, COORDINATE_COUNT)

    # The points in cells, clamped to the map. All become 0 unless all are finite.
    points = tl.div_rn(tl.load(points_ptr + index), tl.full(index.shape, stride, tl.float32))
    extent = tl.where(index % 2 == 0, width, height)
    points = tl.where(tl.sum(points - points) == 0, clamp(points, 0.0, extent.to(tl.float32)), 0.0)
    cells = tl.minimum(points.to(tl.int64), extent - 1)
    box_width = tl.ceil(_select_coordinate(points, RIGHT_X) - _select_coordinate(points, LEFT_X))
    box_height = tl.ceil(_select_coordinate(points, BOTTOM_Y) - _select_coordinate(points, TOP_Y))
    has_area, is_crowd = tl.minimum(box_width, box_height).to(tl.int32) > 0, tl.full((), 0, tl.int1)
    if crowd_ptr is not None:
        is_crowd = tl.load(crowd_ptr + instance) != 0
    if kind == 0:
        tl.store(cells_ptr + index, cells)
        tl.store(offsets_ptr + index, points - cells.to(tl.float32))
        tl.store(valid_ptr + instance, has_area & ~is_crowd)

    image, label, in_range = load_plane_index(labels_ptr, image_index_ptr, instance, batch_size, class_count)
    if has_area & in_range:
        plane_ptr = heatmaps_ptr + ((image * kind_count + kind) * class_count + label) * height * width
        bits_ptr = plane_ptr.to(tl.pointer_type(tl.int32))
        difference = box_width - box_height
        root = tl.sqrt_rn(difference * difference + 4 * min_overlap * box_width * box_height)
        unrounded_radius = (box_width + box_height - root) * 0.25
        if cornernet_radius != 0:
            scaled_sum = min_overlap * (box_width + box_height)
            scaled_area = 4 * min_overlap * (1 - min_overlap) * box_width * box_height
            unrounded_radius = tl.sqrt_rn(scaled_sum * scaled_sum + scaled_area) - scaled_sum
        radius = tl.maximum(unrounded_radius.to(tl.int64), min_radius)
        x0, y0 = _select_coordinate(cells, LEFT_X), _select_coordinate(cells, TOP_Y)
        x1, y1 = _select_coordinate(cells, RIGHT_X), _select_coordinate(cells, BOTTOM_Y)
        is_center = kind == kind_count - 1
        center_x = tl.where(is_center, (x0 + x1) // 2, _select_coordinate(cells, 2 * kind))
        center_y = tl.where(is_center, (y0 + y1) // 2, _select_coordinate(cells, 2 * kind + 1))
        if not is_crowd:  # a crowd covers its box, and any other instance the window of its Gaussian
            y0, y1 = tl.maximum(center_y - radius, 0), tl.minimum(center_y + radius, height - 1)
            x0, x1 = tl.maximum(center_x - radius, 0), tl.minimum(center_x + radius, width - 1)
        sigma = (2 * radius + 1).to(tl.float32) / 6
        tile_count_x, tile = (x1 - x0) // TILE_SIZE + 1, tl.full((), 0, tl.int64)
        while y0 + tile // tile_count_x * TILE_SIZE <= y1:
            y = y0 + tile // tile_count_x * TILE_SIZE + tl.arange(0, TILE_SIZE)[:, None]
            x = x0 + tile % tile_count_x * TILE_SIZE + tl.arange(0, TILE_SIZE)[None, :]
            if is_crowd:
                # `atomic_cas` takes no mask, so lanes outside the box repeat its last row or column.
                zeros = tl.full((TILE_SIZE, TILE_SIZE), 0, tl.int32)
                cell_ptr = bits_ptr + tl.minimum(y, y1) * width + tl.minimum(x, x1)
                tl.atomic_cas(cell_ptr, zeros, zeros + IGNORED_BITS, sem="relaxed")
            else:
                squared_distance = (x - center_x) * (x - center_x) + (y - center_y) * (y - center_y)
                value = tl.exp(-squared_distance.to(tl.float32) / (2 * sigma * sigma))
                mask = (y <= y1) & (x <= x1)
                tl.atomic_max(
                    bits_ptr + y * width + x, value.to(tl.int32, bitcast=True), mask=mask, sem="relaxed"
                )
            tile += 1
