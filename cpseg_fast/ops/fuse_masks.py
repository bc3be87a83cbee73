from collections.abc import Sequence

import torch
from torch import Tensor

from cpseg_fast import reference
from cpseg_fast._dispatch.backends import get_kernels, select_backend
from cpseg_fast._dispatch.registration import define_op
from cpseg_fast.checks import INTEGER_DTYPES, check_range, check_tensor, validate_float
from cpseg_fast.ops.common.buffers import allocate_canvas
from cpseg_fast.ops.common.float64 import needs_float64
from cpseg_fast.ops.common.sampling import make_sampling, validate_maps, validate_options
from cpseg_fast.ops.common.shapes import (
    SHAPES_SCHEMA,
    ShapeTensors,
    flatten_shapes,
    get_instance_count,
    make_shapes,
)
from cpseg_fast.ops.rasterize import allocate_fake_masks
from cpseg_fast.structures import RLE, Polygons
from cpseg_fast.structures.rle import make_rle


@needs_float64
def fuse_masks(
    contours: Polygons | Tensor,
    labels: Tensor,
    semantic: Tensor,
    size: tuple[int, int],
    *,
    scale: tuple[float, float] | None = None,
    offset: tuple[float, float] = (0.0, 0.0),
    threshold: float = 0.0,
    min_size: float = 0.0,
) -> Tensor:
    """Keep the pixels of each contour at which its class's semantic map exceeds a threshold.

    Pixel (i, j) samples the map bilinearly at row `(i + 0.5) * scale[0] - 0.5 + offset[0]` and column
    `(j + 0.5) * scale[1] - 0.5 + offset[1]`, clamped to the map. The upsampled map is never materialized.

    Args:
        contours: `[N,K,2]` as (x, y) on the canvas, or `Polygons`.
        labels: Integers `[N]`: each contour's channel of `semantic`.
        semantic: Logits `[C,h,w]`.
        size: The canvas's (height, width).
        scale: Map cells per pixel, as (y, x). The default, `(h / H, w / W)`, samples as `F.interpolate` does
            with `align_corners=False`; another value undoes resizing and padding.
        offset: The position of the canvas's top left corner on the map, in cells, as (y, x). A letterbox with
            10 pixels of top padding at stride 4 has `offset=(2.5, 0)`.
        threshold: The logit that a pixel must exceed.
        min_size: A contour whose unclipped box has a side shorter than this keeps all its pixels.

    Returns:
        Bool masks `[N,H,W]`.

    Raises:
        TypeError: If an argument has the wrong type or dtype.
        ValueError: If a shape, device or option is invalid, or, on a CPU, a label is outside [0, C).

    Example:
        >>> square = torch.tensor([[[0.0, 0], [0, 8], [8, 8], [8, 0]]])
        >>> left_half = torch.tensor([[[1.0, -1.0]]])
        >>> cpseg_fast.fuse_masks(square, torch.tensor([0]), left_half, (8, 8)).sum()
        tensor(32)
    """
    shape_tensors, labels, semantic = _validate_tensors(contours, labels, semantic)
    size, scale, offset, threshold = validate_options(size, scale, offset, threshold)
    min_size = validate_float("min_size", min_size, low=0)
    backend = select_backend(semantic, core=True)
    if backend == "reference":
        check_range("labels", labels, len(semantic))
        return reference.fuse_masks(
            contours,
            labels,
            semantic,
            size,
            scale=scale,
            offset=offset,
            threshold=threshold,
            min_size=min_size,
        )
    return _fuse_masks(*shape_tensors, *size, labels, semantic, scale, offset, threshold, min_size, backend)


@needs_float64
def fuse_masks_rle(
    contours: Polygons | Tensor,
    labels: Tensor,
    semantic: Tensor,
    size: tuple[int, int],
    *,
    scale: tuple[float, float] | None = None,
    offset: tuple[float, float] = (0.0, 0.0),
    threshold: float = 0.0,
    min_size: float = 0.0,
) -> RLE:
    """Encode exactly the masks of `fuse_masks` as RLE, without materializing a dense mask.

    Args:
        contours: `[N,K,2]` as (x, y) on the canvas, or `Polygons`.
        labels: Integers `[N]`: each contour's channel of `semantic`.
        semantic: Logits `[C,h,w]`.
        size: The canvas's (height, width).
        scale: As in `fuse_masks`.
        offset: As in `fuse_masks`.
        threshold: As in `fuse_masks`.
        min_size: As in `fuse_masks`.

    Returns:
        An `RLE` of N masks.

    Raises:
        TypeError: As `fuse_masks` does.
        ValueError: As `fuse_masks` does.

    Example:
        >>> square = torch.tensor([[[0.0, 0], [0, 8], [8, 8], [8, 0]]])
        >>> left_half = torch.tensor([[[1.0, -1.0]]])
        >>> cpseg_fast.fuse_masks_rle(square, torch.tensor([0]), left_half, (8, 8)).boxes()
        tensor([[0., 0., 4., 8.]])
    """
    shape_tensors, labels, semantic = _validate_tensors(contours, labels, semantic)
    size, scale, offset, threshold = validate_options(size, scale, offset, threshold)
    min_size = validate_float("min_size", min_size, low=0)
    check_range("labels", labels, semantic.shape[0])
    backend = select_backend(semantic, core=True)
    if backend == "reference":
        return reference.fuse_masks_rle(
            contours,
            labels,
            semantic,
            size,
            scale=scale,
            offset=offset,
            threshold=threshold,
            min_size=min_size,
        )
    shapes = make_shapes(*shape_tensors, backend)
    sampling = make_sampling(semantic, size, scale, offset, threshold)
    runs = get_kernels(backend).fuse_masks_rle(
        shapes, labels.contiguous(), semantic, sampling, min_size, size
    )
    return make_rle(runs, size)


def _validate_tensors(
    contours: Polygons | Tensor, labels: Tensor, semantic: Tensor
) -> tuple[ShapeTensors, Tensor, Tensor]:
    points, _, instance_starts, _ = shape_tensors = flatten_shapes("contours", contours)
    check_tensor("labels", labels, (get_instance_count(points, instance_starts),), INTEGER_DTYPES, points)
    return shape_tensors, labels.long(), validate_maps("semantic", semantic, points)


@define_op(
    f"fuse_masks({SHAPES_SCHEMA}, SymInt height, SymInt width, Tensor labels, Tensor semantic, "
    "float[]? scale, float[] offset, float threshold, float min_size, str backend) -> Tensor",
    fake=allocate_fake_masks,
)
def _fuse_masks(
    points: Tensor,
    part_starts: Tensor | None,
    instance_starts: Tensor | None,
    holes: Tensor | None,
    height: int,
    width: int,
    labels: Tensor,
    semantic: Tensor,
    scale: Sequence[float] | None,
    offset: Sequence[float],
    threshold: float,
    min_size: float,
    backend: str,
) -> Tensor:
    check_range("labels", labels, semantic.shape[0])
    masks = allocate_canvas(semantic, (labels.shape[0], height, width), torch.bool, backend)
    if masks.numel():
        shapes = make_shapes(points, part_starts, instance_starts, holes, backend)
        sampling = make_sampling(semantic, (height, width), scale, offset, threshold)
        get_kernels(backend).fuse_masks(shapes, labels.contiguous(), semantic, sampling, min_size, masks)
    return masks
