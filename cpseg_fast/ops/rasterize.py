import torch
from torch import Tensor

from cpseg_fast import reference
from cpseg_fast._dispatch.backends import get_kernels, select_backend
from cpseg_fast._dispatch.registration import define_op
from cpseg_fast.checks import validate_size
from cpseg_fast.ops.common.buffers import allocate_canvas
from cpseg_fast.ops.common.float64 import needs_float64
from cpseg_fast.ops.common.shapes import SHAPES_SCHEMA, flatten_shapes, get_instance_count, make_shapes
from cpseg_fast.structures import RLE, Polygons
from cpseg_fast.structures.rle import make_rle


@needs_float64
def rasterize(shapes: Polygons | Tensor, size: tuple[int, int]) -> Tensor:
    """Fill outlines with exactly the pixels that pycocotools gives them.

    Args:
        shapes: `Polygons`, or contours `[N,K,2]` as (x, y). An instance with a NaN or infinite coordinate is
            empty.
        size: The canvas's (height, width).

    Returns:
        Bool masks `[N,H,W]`.

    Raises:
        TypeError: If `shapes` is neither `Polygons` nor a numeric tensor, or `size` does not hold integers.
        ValueError: If the contours' shape is wrong, or a side of `size` is outside [0, 2^20].

    Example:
        >>> square = torch.tensor([[[0.0, 0], [0, 9], [9, 9], [9, 0]]])
        >>> cpseg_fast.rasterize(square, (12, 12)).sum()
        tensor(81)
    """
    size = validate_size("size", size)
    points, part_starts, instance_starts, holes = flatten_shapes("shapes", shapes)
    backend = select_backend(points, core=True)
    if backend == "reference":
        return reference.rasterize(shapes, size)
    return _rasterize(points, part_starts, instance_starts, holes, *size, backend)


@needs_float64
def rasterize_rle(shapes: Polygons | Tensor, size: tuple[int, int]) -> RLE:
    """Encode the masks of `rasterize` as RLE. Time and memory depend on the outlines, not on the canvas.

    Args:
        shapes: `Polygons`, or contours `[N,K,2]` as (x, y).
        size: The canvas's (height, width).

    Returns:
        An `RLE` of N masks.

    Raises:
        TypeError: As `rasterize` does.
        ValueError: As `rasterize` does.

    Example:
        >>> square = torch.tensor([[[0.0, 0], [0, 9], [9, 9], [9, 0]]])
        >>> cpseg_fast.rasterize_rle(square, (100_000, 100_000)).areas()
        tensor([81])
    """
    size = validate_size("size", size)
    points, part_starts, instance_starts, holes = flatten_shapes("shapes", shapes)
    backend = select_backend(points, core=True)
    if backend == "reference":
        return reference.rasterize_rle(shapes, size)
    if not isinstance(shapes, Polygons):
        shapes = make_shapes(points, part_starts, instance_starts, holes, backend)
    return make_rle(get_kernels(backend).rasterize_rle(shapes, size), size)


def allocate_fake_masks(
    points: Tensor,
    part_starts: Tensor | None,
    instance_starts: Tensor | None,
    holes: Tensor | None,
    height: int,
    width: int,
    *_: object,
) -> Tensor:
    return points.new_empty((get_instance_count(points, instance_starts), height, width), dtype=torch.bool)


@define_op(
    f"rasterize({SHAPES_SCHEMA}, SymInt height, SymInt width, str backend) -> Tensor",
    fake=allocate_fake_masks,
)
def _rasterize(
    points: Tensor,
    part_starts: Tensor | None,
    instance_starts: Tensor | None,
    holes: Tensor | None,
    height: int,
    width: int,
    backend: str,
) -> Tensor:
    shape = (get_instance_count(points, instance_starts), height, width)
    masks = allocate_canvas(points, shape, torch.bool, backend)
    if masks.numel():
        get_kernels(backend).rasterize(
            make_shapes(points, part_starts, instance_starts, holes, backend), masks
        )
    return masks
