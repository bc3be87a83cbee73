from collections.abc import Sequence

import torch
from torch import Tensor

from cpseg_fast import reference
from cpseg_fast._dispatch.backends import get_kernels, select_backend
from cpseg_fast.checks import INTEGER_DTYPES, check_tensor
from cpseg_fast.ops.common.float64 import needs_float64
from cpseg_fast.structures import RLE
from cpseg_fast.structures.rle import check_rle


@needs_float64
def mask_iou(a: RLE, b: RLE, crowd: Tensor | Sequence[int] | None = None) -> Tensor:
    """Compute the intersection over union of every pair of masks, equal to `pycocotools.mask.iou`.

    Args:
        a: `RLE` with A masks.
        b: `RLE` with B masks of the same size.
        crowd: Optional B flags for the masks of `b`. For a crowd, the intersection is divided by the area of
            the mask from `a` instead of the union.

    Returns:
        Float64 tensor `[A,B]`, with 0 for pairs that do not intersect.

    Raises:
        TypeError: If `a` or `b` is not an `RLE`, or if `crowd` has an unsupported dtype.
        ValueError: If the mask sizes or devices differ, or if `crowd` does not have length B.

    Example:
        >>> contours = torch.tensor([[[0, 0], [4, 0], [4, 4], [0, 4]], [[0, 0], [4, 0], [4, 2], [0, 2]]])
        >>> masks = cpseg_fast.rasterize_rle(contours, (8, 8))
        >>> cpseg_fast.mask_iou(masks, masks).tolist()
        [[1.0, 0.5], [0.5, 1.0]]
    """
    check_rle("a", a)
    check_rle("b", b)
    check_tensor("b", b.bounds, ("R",), (torch.int64,), a.bounds)
    if crowd is not None:
        if not isinstance(crowd, Tensor):
            crowd = torch.tensor(crowd, dtype=torch.bool, device=b.device)
        check_tensor("crowd", crowd, (len(b),), (torch.bool, *INTEGER_DTYPES), b.bounds)
        crowd = crowd.bool().contiguous()
    backend = select_backend(a.bounds)
    ious = a.bounds.new_empty((len(a), len(b)), dtype=torch.float64)
    if not ious.numel():
        return ious
    if a.size != b.size:
        raise ValueError(f"b must have the size of a, {a.size}, not {b.size}")
    if backend == "reference":
        return reference.mask_iou(a, b, crowd)
    get_kernels(backend).mask_iou(a, b, crowd, ious)
    return ious
