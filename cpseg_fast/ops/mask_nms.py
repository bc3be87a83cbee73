from torch import Tensor

from cpseg_fast import reference
from cpseg_fast._dispatch.backends import get_kernels, select_backend
from cpseg_fast.checks import INTEGER_DTYPES, NUMERIC_DTYPES, check_tensor, validate_float
from cpseg_fast.ops.common.float64 import needs_float64
from cpseg_fast.structures import RLE
from cpseg_fast.structures.rle import check_rle


@needs_float64
def mask_nms(
    masks: RLE, scores: Tensor, labels: Tensor | None = None, *, iou_threshold: float = 0.5
) -> Tensor:
    """Apply greedy non-maximum suppression with exact mask IoU.

    Args:
        masks: `RLE` with N masks.
        scores: Numeric tensor `[N]`.
        labels: Optional integer tensor `[N]` of classes. Masks suppress only masks of their class. None
            makes the suppression class-agnostic.
        iou_threshold: A mask is suppressed if its IoU with a kept mask exceeds this value, from 0 to 1.

    Returns:
        Int64 tensor `[K]` with the indices of the kept masks, in descending order of score.

    Raises:
        TypeError: If an argument has an unsupported type or dtype.
        ValueError: If a shape, device or `iou_threshold` is invalid, or if `scores` contains NaN.

    Example:
        >>> contours = torch.tensor([[[0, 0], [4, 0], [4, 4], [0, 4]], [[0, 0], [4, 0], [4, 3], [0, 3]]])
        >>> cpseg_fast.mask_nms(cpseg_fast.rasterize_rle(contours, (8, 8)), torch.tensor([0.6, 0.9]))
        tensor([1])
    """
    check_rle("masks", masks)
    check_tensor("scores", scores, (len(masks),), NUMERIC_DTYPES, masks.bounds)
    if labels is not None:
        check_tensor("labels", labels, (len(masks),), INTEGER_DTYPES, masks.bounds)
        labels = labels.long().contiguous()
    iou_threshold = validate_float("iou_threshold", iou_threshold, 0, 1)
    if scores.isnan().any():
        raise ValueError("scores must not contain NaN")
    backend = select_backend(scores)
    if backend == "reference":
        return reference.mask_nms(masks, scores, labels, iou_threshold=iou_threshold)
    order = scores.detach().argsort(descending=True, stable=True).contiguous()
    return get_kernels(backend).mask_nms(masks, order, labels, iou_threshold) if len(masks) else order
