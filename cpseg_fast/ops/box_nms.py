from torch import Tensor

from cpseg_fast import reference
from cpseg_fast._dispatch.backends import get_kernels, select_backend
from cpseg_fast.checks import INTEGER_DTYPES, NUMERIC_DTYPES, check_tensor, validate_float


def box_nms(
    boxes: Tensor, scores: Tensor, labels: Tensor | None = None, *, iou_threshold: float = 0.5
) -> Tensor:
    """Apply greedy non-maximum suppression to boxes, with the result of torchvision's `nms` for each class.

    Boxes are visited in descending score order, with ties in index order and NaN first. A box is suppressed
    if its float32 IoU with a kept box of the same label exceeds `iou_threshold`. A box that has no area or a
    non-finite coordinate is kept and suppresses nothing.

    Args:
        boxes: `[N,4]` as `(x0, y0, x1, y1)`.
        scores: `[N]`.
        labels: Optional integer classes `[N]`. By default all boxes have one class.
        iou_threshold: From 0 to 1.

    Returns:
        The int64 indices of the kept boxes, in the order of their visit.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: A shape or device does not match, or `iou_threshold` is out of range.

    Example:
        >>> boxes = torch.tensor([[0, 0, 4, 4], [0, 0, 4, 3], [5, 5, 8, 8]])
        >>> cpseg_fast.box_nms(boxes, torch.tensor([0.6, 0.9, 0.7])).tolist()
        [1, 2]
    """
    check_tensor("boxes", boxes, ("N", 4), NUMERIC_DTYPES)
    check_tensor("scores", scores, boxes.shape[:1], NUMERIC_DTYPES, boxes)
    if labels is not None:
        check_tensor("labels", labels, boxes.shape[:1], INTEGER_DTYPES, boxes)
        labels = labels.long().contiguous()
    iou_threshold = validate_float("iou_threshold", iou_threshold, 0, 1)
    backend = select_backend(boxes)
    if backend == "reference":
        return reference.box_nms(boxes, scores, labels, iou_threshold=iou_threshold)
    order = scores.detach().argsort(descending=True, stable=True).contiguous()
    if not len(order):
        return order
    return get_kernels(backend).box_nms(boxes.detach().float().contiguous(), order, labels, iou_threshold)
