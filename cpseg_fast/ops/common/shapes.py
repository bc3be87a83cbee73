"""Arguments that are `Polygons` or a tensor of contours. Kernels read either one without repacking."""

from torch import Tensor

from cpseg_fast._dispatch.eager import is_eager
from cpseg_fast.checks import FLOAT_DTYPES, KERNEL_FLOAT_DTYPES, NUMERIC_DTYPES, check_tensor
from cpseg_fast.ops.common.buffers import make_polygons
from cpseg_fast.structures import Polygons
from cpseg_fast.structures.polygons import as_polygons

# The schema arguments that carry shapes. For contours, `points` is [N,K,2] and the others are None.
SHAPES_SCHEMA = "Tensor points, Tensor? part_starts, Tensor? instance_starts, Tensor? holes"

type ShapeTensors = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]


def flatten_shapes(name: str, shapes: Polygons | Tensor) -> ShapeTensors:
    """Validate the argument `name` and return its tensors in the order of `SHAPES_SCHEMA`."""
    if not isinstance(shapes, Tensor):
        return as_polygons(name, shapes).get_tensors()
    check_tensor(name, shapes, ("N", "K", 2), NUMERIC_DTYPES)
    return shapes.detach() if shapes.requires_grad else shapes, None, None, None


def get_instance_count(points: Tensor, instance_starts: Tensor | None) -> int:
    return points.shape[0] if instance_starts is None else instance_starts.shape[0] - 1


def make_shapes(
    points: Tensor,
    part_starts: Tensor | None,
    instance_starts: Tensor | None,
    holes: Tensor | None,
    backend: str,
) -> Polygons | Tensor:
    """Invert `flatten_shapes`. Contours are converted only if the kernels of `backend` cannot read them."""
    if part_starts is not None and instance_starts is not None and holes is not None:
        return make_polygons(points, part_starts, instance_starts, holes)
    if backend == "cpu":
        return (
            points
            if points.dtype in KERNEL_FLOAT_DTYPES and is_eager(points)
            else Polygons.from_contours(points)
        )
    return points.resolve_neg() if points.dtype in FLOAT_DTYPES else points.double()
