"""`polar_encode` and `polar_targets`. Neither synchronizes with the host."""

from collections.abc import Sequence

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
from cpseg_fast.kernels.common.primitives import get_block_offsets
from cpseg_fast.kernels.geometry.assignment import assign_locations_kernel, init_assignment_kernel
from cpseg_fast.kernels.geometry.polar_encoder import encode_outlines
from cpseg_fast.kernels.geometry.polar_tables import EDGE_COLUMN_COUNT, build_polar_tables
from cpseg_fast.kernels.geometry.polygons import load_part_range, load_point_range, load_points
from cpseg_fast.kernels.geometry.positive_set import AssignmentWorkspace, allocate_workspace, find_positives
from cpseg_fast.kernels.geometry.pyramid import get_location_point
from cpseg_fast.kernels.geometry.unmatched import assign_unmatched_kernel
from cpseg_fast.structures import PolarTargets, Polygons
from cpseg_fast.structures.pyramid import Level


def polar_encode(
    polygons: Polygons, origins: Tensor, instance: Tensor, distances: Tensor, offsets: Tensor | None
) -> None:
    (row_count, ray_count), vertex_count = distances.shape, polygons.points.shape[0]
    edges, directions, block_vertices = _allocate_tables(polygons, ray_count)
    launch_kernel(
        build_polar_tables_kernel,
        max(ceil_div(vertex_count, block_vertices), 1),
        edges_ptr=edges,
        directions_ptr=directions,
        polygons=polygons.get_tensors(),
        part_count=polygons.holes.shape[0],
        vertex_count=vertex_count,
        ray_count=ray_count,
        BLOCK_VERTICES=block_vertices,
    )
    block_rows, block_edges, block_rays = _select_encoder_block(ray_count)
    launch_kernel(
        polar_encode_kernel,
        ceil_div(row_count, block_rows),
        distances_ptr=distances,
        offsets_ptr=offsets,
        edges_ptr=edges,
        directions_ptr=directions,
        polygons=polygons.get_tensors(),
        origins_ptr=origins,
        instance_ptr=instance,
        instance_count=len(polygons),
        row_count=row_count,
        ray_count=ray_count,
        BLOCK_ROWS=block_rows,
        BLOCK_EDGES=block_edges,
        BLOCK_RAYS=block_rays,
        **NO_SPILLS,
    )


def polar_targets(
    polygons: Polygons,
    labels: Tensor,
    image_index: Tensor,
    crowd: Tensor | None,
    levels: Sequence[Level],
    radius: float,
    ensure_positive: bool,
    out: PolarTargets,
) -> None:
    (batch_size, location_count), (row_count, ray_count) = out.labels.shape, out.distances.shape
    instance_count, vertex_count = len(polygons), polygons.points.shape[0]
    workspace = allocate_workspace(instance_count, batch_size * location_count, like=labels)
    edges, directions, block_vertices = _allocate_tables(polygons, ray_count)
    block_instances, block_chunks = (
        select_block_size(1, interpreted=64),
        select_block_size(2, interpreted=128),
    )
    instance_block_count = ceil_div(instance_count, block_instances)
    chunk_block_count = ceil_div(workspace.chunk_counts_ptr.shape[0], block_chunks)
    launch_kernel(
        init_assignment_kernel,
        max(instance_block_count, chunk_block_count, ceil_div(vertex_count, block_vertices)),
        location_labels_ptr=out.labels,
        workspace=workspace,
        labels_ptr=labels,
        image_index_ptr=image_index,
        crowd_ptr=crowd,
        edges_ptr=edges,
        directions_ptr=directions,
        polygons=polygons.get_tensors(),
        instance_count=instance_count,
        part_count=polygons.holes.shape[0],
        vertex_count=vertex_count,
        batch_size=batch_size,
        location_count=location_count,
        ray_count=ray_count,
        BLOCK_INSTANCES=block_instances,
        BLOCK_CHUNKS=block_chunks,
        BLOCK_VERTICES=block_vertices,
        **NO_SPILLS,
    )

    pyramid = {
        "location_count": location_count,
        # The size of the largest image that has these grids.
        "height": min(level.rows * level.stride for level in levels),
        "width": min(level.columns * level.stride for level in levels),
        "LEVELS": tuple((level.stride, float(level.lower), float(level.upper)) for level in levels),
    }
    launch_kernel(
        assign_locations_kernel,
        (instance_block_count, len(levels)),
        location_labels_ptr=out.labels,
        workspace=workspace,
        image_index_ptr=image_index,
        crowd_ptr=crowd,
        instance_count=instance_count,
        radius=radius,
        BLOCK_INSTANCES=block_instances,
        **pyramid,
    )
    if ensure_positive:
        launch_kernel(
            assign_unmatched_kernel,
            batch_size,
            image_index_ptr=image_index,
            workspace=workspace,
            instance_count=instance_count,
            **pyramid,
        )

    block_rows, block_edges, block_rays = _select_encoder_block(ray_count)
    launch_kernel(
        polar_targets_kernel,
        ceil_div(row_count, block_rows),
        location_labels_ptr=out.labels,
        valid_ptr=out.valid,
        index_ptr=out.index,
        instance_ptr=out.instance,
        origins_ptr=out.origins,
        distances_ptr=out.distances,
        offsets_ptr=out.offsets,
        centerness_ptr=out.centerness,
        workspace=workspace,
        edges_ptr=edges,
        directions_ptr=directions,
        polygons=polygons.get_tensors(),
        labels_ptr=labels,
        batch_size=batch_size,
        row_count=row_count,
        ray_count=ray_count,
        BLOCK_ROWS=block_rows,
        BLOCK_EDGES=block_edges,
        BLOCK_RAYS=block_rays,
        **pyramid,
        **NO_SPILLS,
    )


def _allocate_tables(polygons: Polygons, ray_count: int) -> tuple[Tensor, Tensor, int]:
    """Return the uninitialized edge and direction tables, and the block size of `build_polar_tables`."""
    points = polygons.points
    edges = points.new_empty((points.shape[0], EDGE_COLUMN_COUNT.value), dtype=torch.int64)
    return edges, points.new_empty((2 * ray_count, 2)), select_block_size(128, interpreted=16384)


def _select_encoder_block(ray_count: int) -> tuple[int, int, int]:
    """Return a block's rows, edges and rays. On a GPU it has one row, all rays and 512 ray-edge pairs."""
    block_rays = max(32, 1 << (ray_count - 1).bit_length())
    block_rows = select_block_size(1, interpreted=2048 // block_rays)
    return block_rows, select_block_size(512 // block_rays, interpreted=32), block_rays


@triton.jit
def _store_rays(
    values_ptr: tl.tensor, values: tl.tensor, row: tl.tensor, row_count: tl.tensor, ray_count: tl.tensor
) -> None:
    """Store `values` [rows, rays], unless `values_ptr` is None."""
    if values_ptr is not None:
        row, ray = row[:, None], tl.arange(0, values.shape[1])[None, :]
        tl.store(values_ptr + row * ray_count + ray, values, mask=(row < row_count) & (ray < ray_count))


@define_kernel()
def build_polar_tables_kernel(
    edges_ptr: tl.tensor,
    directions_ptr: tl.tensor,
    polygons: tl.tuple,
    part_count: tl.int64,
    vertex_count: tl.int64,
    ray_count: tl.int32,
    BLOCK_VERTICES: tl.constexpr,
) -> None:
    build_polar_tables(
        edges_ptr, directions_ptr, polygons, part_count, vertex_count, ray_count, BLOCK_VERTICES
    )


@define_kernel()
def polar_encode_kernel(
    distances_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    edges_ptr: tl.tensor,
    directions_ptr: tl.tensor,
    polygons: tl.tuple,
    origins_ptr: tl.tensor,
    instance_ptr: tl.tensor,
    instance_count: tl.int64,
    row_count: tl.int64,
    ray_count: tl.int32,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_EDGES: tl.constexpr,
    BLOCK_RAYS: tl.constexpr,
) -> None:
    row = get_block_offsets(BLOCK_ROWS)
    instance = tl.load(instance_ptr + row, mask=row < row_count, other=-1)
    x, y, is_finite = load_points(origins_ptr, row, row < row_count)
    is_valid = is_finite & (instance >= 0) & (instance < instance_count)
    first_part, end_part = load_part_range(polygons, instance, is_valid)
    first_edge, edge_count = load_point_range(polygons, first_part, end_part)
    distances, offsets = encode_outlines(
        edges_ptr,
        directions_ptr,
        first_edge,
        edge_count,
        x,
        y,
        ray_count,
        offsets_ptr is not None,
        BLOCK_EDGES,
        BLOCK_RAYS,
    )
    _store_rays(distances_ptr, distances, row, row_count, ray_count)
    _store_rays(offsets_ptr, offsets, row, row_count, ray_count)


@define_kernel()
def polar_targets_kernel(
    location_labels_ptr: tl.tensor,
    valid_ptr: tl.tensor,
    index_ptr: tl.tensor,
    instance_ptr: tl.tensor,
    origins_ptr: tl.tensor,
    distances_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    centerness_ptr: tl.tensor,
    workspace: AssignmentWorkspace,
    edges_ptr: tl.tensor,
    directions_ptr: tl.tensor,
    polygons: tl.tuple,
    labels_ptr: tl.tensor,
    batch_size: tl.int64,
    location_count: tl.int64,
    height: tl.int32,
    width: tl.int32,
    row_count: tl.int64,
    ray_count: tl.int32,
    LEVELS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_EDGES: tl.constexpr,
    BLOCK_RAYS: tl.constexpr,
) -> None:
    """Write the rows of `PolarTargets`. Row m looks up the m-th positive, so no sort is needed."""
    row = get_block_offsets(BLOCK_ROWS)
    is_valid, index, instance = find_positives(workspace, row, batch_size.to(tl.int64) * location_count)
    x, y = get_location_point(index % location_count, height, width, LEVELS)
    tl.store(
        location_labels_ptr + index, tl.load(labels_ptr + instance, mask=is_valid, other=0), mask=is_valid
    )
    distances = tl.full((BLOCK_ROWS, BLOCK_RAYS), 1, tl.float32)
    offsets = tl.zeros_like(distances)
    if tl.max(is_valid.to(tl.int32)) > 0:
        first_part, end_part = load_part_range(polygons, instance, is_valid)
        first_edge, edge_count = load_point_range(polygons, first_part, end_part)
        distances, offsets = encode_outlines(
            edges_ptr,
            directions_ptr,
            first_edge,
            edge_count,
            x.to(tl.float64),
            y.to(tl.float64),
            ray_count,
            offsets_ptr is not None,
            BLOCK_EDGES,
            BLOCK_RAYS,
        )
    _store_rays(distances_ptr, tl.where(is_valid[:, None], distances, 1.0), row, row_count, ray_count)
    _store_rays(offsets_ptr, offsets, row, row_count, ray_count)

    is_ray = (tl.arange(0, BLOCK_RAYS) < ray_count)[None, :]
    min_distance = tl.min(tl.where(is_ray, distances, float("inf")), 1)
    max_distance = tl.max(tl.where(is_ray, distances, 0.0), 1)
    centerness = tl.where(is_valid, tl.sqrt_rn(tl.div_rn(min_distance, max_distance)), 0.0)
    mask = row < row_count
    tl.store(valid_ptr + row, is_valid, mask=mask)
    tl.store(index_ptr + row, index, mask=mask)
    tl.store(instance_ptr + row, instance, mask=mask)
    tl.store(origins_ptr + 2 * row, tl.where(is_valid, x, 0), mask=mask)
    tl.store(origins_ptr + 2 * row + 1, tl.where(is_valid, y, 0), mask=mask)
    tl.store(centerness_ptr + row, centerness, mask=mask)
