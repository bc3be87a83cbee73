from torch import Tensor


def box_nms(
    boxes: Tensor, scores: Tensor, labels: Tensor | None = None, *, iou_threshold: float = 0.5
) -> Tensor:
    """Reference implementation of `cpseg_fast.box_nms`."""
    low, high = boxes.detach().float().chunk(2, 1)
    areas = (high - low).prod(1)
    remaining = scores.detach().argsort(descending=True, stable=True)
    kept = []
    while len(remaining):
        best, remaining = remaining[0], remaining[1:]
        kept.append(int(best))
        sides = high[remaining].minimum(high[best]) - low[remaining].maximum(low[best])
        intersections = sides.clamp(min=0).prod(1)
        ious = intersections / (areas[best] + areas[remaining] - intersections)
        is_suppressed = ious.double() > iou_threshold
        if labels is not None:
            is_suppressed &= labels[remaining] == labels[best]
        remaining = remaining[~is_suppressed]
    return remaining.new_tensor(kept)
