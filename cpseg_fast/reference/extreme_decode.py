import torch
import torch.nn.functional as F
from torch import Tensor


def extreme_decode(
    heatmaps: Tensor,
    offsets: Tensor | None = None,
    *,
    k: int = 40,
    peak_threshold: float = 0.1,
    center_threshold: float = 0.1,
    aggregation: float = 0.1,
    center_weight: float = 2.0,
    max_detections: int = 1000,
) -> tuple[Tensor, Tensor, Tensor]:
    """Reference implementation of `cpseg_fast.extreme_decode`, without argument validation."""
    heatmaps = heatmaps.detach().float()
    heatmaps = heatmaps.clamp(max=1e30).where(heatmaps > 0, 0)
    points = heatmaps.new_zeros(len(heatmaps), max_detections, 4, 2)
    scores = heatmaps.new_zeros(len(heatmaps), max_detections)
    labels = torch.full_like(scores, -1, dtype=torch.int64)
    point_types = torch.arange(4, device=heatmaps.device)
    for image, maps in enumerate(heatmaps if heatmaps.numel() else ()):
        edge_dims = (2, 1, 2, 1)  # Top and bottom edges run along x; left and right edges along y.
        peaks = [
            _find_peaks(_aggregate_edges(maps[i], edge_dims[i], aggregation), k, peak_threshold)
            for i in range(4)
        ]
        image_scores, cells = _group_peaks(peaks, maps[4], center_threshold, center_weight, max_detections)
        label, y, x = cells.unbind(2)
        shift = 0.5 if offsets is None else offsets.detach()[image, point_types, :, y, x].float()
        points[image, : len(image_scores)] = torch.stack([x, y], 2) + shift
        scores[image, : len(image_scores)], labels[image, : len(image_scores)] = image_scores, label[:, 0]
    return points, scores, labels


def _aggregate_edges(heatmap: Tensor, dim: int, weight: float) -> Tensor:
    lines = heatmap.movedim(dim, 0).contiguous()
    before, after = torch.zeros_like(lines), torch.zeros_like(lines)
    for i in range(1, len(lines)):
        before[i] = (lines[i - 1] + before[i - 1]).where(lines[i - 1] <= lines[i], 0)
        after[-1 - i] = (lines[-i] + after[-i]).where(lines[-i] <= lines[-1 - i], 0)
    return (lines + weight * (before + after)).movedim(0, dim).contiguous()


def _find_peaks(heatmap: Tensor, k: int, threshold: float) -> tuple[Tensor, Tensor]:
    """Return the scores and the (class, y, x) of the top `k` peaks."""
    clamped = heatmap.clamp(max=1)
    is_peak = (heatmap == F.max_pool2d(heatmap, 3, 1, 1)) & (clamped >= threshold)
    scores, order = clamped[is_peak].sort(descending=True, stable=True)
    return scores[:k], is_peak.nonzero()[order[:k]]


def _group_peaks(
    peaks: list[tuple[Tensor, Tensor]], centers: Tensor, threshold: float, weight: float, max_detections: int
) -> tuple[Tensor, Tensor]:
    """Return the scores [D] of the top detections and the (class, y, x) of their peaks [D,4,3]."""
    (top_scores, tops), (left_scores, lefts), (bottom_scores, bottoms), (right_scores, rights) = peaks
    _, ly, lx = lefts.T[:, :, None, None]
    _, by, bx = bottoms.T[:, None, :, None]
    _, ry, rx = rights.T[:, None, None, :]
    scores, cells = centers.new_zeros(0), tops.new_zeros(0, 4, 3)
    center_weight = centers.new_tensor(weight)  # Rounds 4 + weight to float32, as the kernels do.
    for top_score, top in zip(top_scores, tops, strict=True):
        label, ty, tx = top
        left_valid = (lefts[:, :1, None] == label) & (ty <= ly) & (lx <= tx)
        bottom_valid = (bottoms[None, :, :1] == label) & (ly <= by) & (lx <= bx)
        right_valid = (rights[:, 0] == label) & (ty <= ry) & (ry <= by) & (tx <= rx) & (bx <= rx)
        center = centers[label][(ty + by) // 2, (lx + rx) // 2]
        valid = left_valid & bottom_valid & right_valid & (center >= threshold)
        left, bottom, right = valid.nonzero().T

        total = top_score + left_scores[left] + bottom_scores[bottom] + right_scores[right]
        group_scores = (total + center_weight * center[valid]) / (4 + center_weight)
        group_scores, order = (
            tensor[:max_detections] for tensor in group_scores.sort(descending=True, stable=True)
        )
        group_peaks = (
            top.expand(len(order), 3),
            lefts[left[order]],
            bottoms[bottom[order]],
            rights[right[order]],
        )
        scores, order = (
            tensor[:max_detections]
            for tensor in torch.cat([scores, group_scores]).sort(descending=True, stable=True)
        )
        cells = torch.cat([cells, torch.stack(group_peaks, 1)])[order]
    return scores, cells
