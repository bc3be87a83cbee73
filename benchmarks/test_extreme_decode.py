import pytest
import torch
import torch.nn.functional as F

from cpseg_fast import Polygons, extreme_decode, extreme_points, extreme_targets


def find_peaks(heat, dim, k):
    """Return scores, labels, y and x. Only cells above the threshold are compared with their neighbors."""
    lines = heat.movedim(dim, 0).contiguous()
    rises, falls = (lines[:-1] <= lines[1:]).float(), (lines[1:] <= lines[:-1]).float()
    before, after = torch.zeros_like(lines), torch.zeros_like(lines)
    for i in range(1, len(lines)):
        torch.mul(lines[i - 1] + before[i - 1], rises[i - 1], out=before[i])
        torch.mul(lines[-i] + after[-i], falls[-i], out=after[-1 - i])
    aggregated = before.add_(after).mul_(0.1).add_(lines)  # [step,class,line]
    step, label, line = (aggregated >= 0.1).nonzero().T
    padded, values = F.pad(aggregated, (1, 1, 0, 0, 1, 1)), aggregated[step, label, line]
    for i, j in ((1, 0), (1, 2), (0, 1), (2, 1), (0, 0), (0, 2), (2, 0), (2, 2)):
        kept = (values >= padded[step + i, label, line + j]).nonzero()[:, 0]
        step, label, line, values = step[kept], label[kept], line[kept], values[kept]
    y, x = (line, step) if dim == 2 else (step, line)
    order = ((label * heat.shape[1] + y) * heat.shape[2] + x).argsort()
    order = order[values[order].clamp(max=1).argsort(descending=True, stable=True)[:k]]
    return values[order].clamp(max=1), label[order], y[order], x[order]


def decode_with_pruning(maps, k):
    """Return the top scores. Only valid (top, bottom) pairs are combined with valid (left, right) pairs."""
    (ts, tc, ty, tx), (ls, lc, ly, lx), (bs, bc, by, bx), (rs, rc, ry, rx) = (
        find_peaks(maps[kind], 2 - kind % 2, k) for kind in range(4)
    )
    tops, bottoms = ((tc[:, None] == bc) & (ty[:, None] <= by)).nonzero().T
    left, right = ((lc[:, None] == rc) & (lx[:, None] <= rx)).nonzero().T
    top_scores, chunk_size = ts[:0], 1 + (1 << 22) // (1 + len(left))
    for t, b in zip(tops.split(chunk_size), bottoms.split(chunk_size), strict=True):
        is_left_valid = (
            (lc == tc[t, None])
            & (ty[t, None] <= ly)
            & (ly <= by[b, None])
            & (lx <= tx[t].minimum(bx[b])[:, None])
        )
        is_right_valid = (ty[t, None] <= ry) & (ry <= by[b, None]) & (rx >= tx[t].maximum(bx[b])[:, None])
        i, j = (is_left_valid.T[left] & is_right_valid.T[right]).nonzero().T
        center = maps[4][tc[t][j], ((ty[t] + by[b]) // 2)[j], ((lx[left] + rx[right]) // 2)[i]]
        scores = (ts[t][j] + ls[left][i] + bs[b][j] + rs[right][i] + 2 * center) / 6
        top_scores = torch.cat([top_scores, scores[center >= 0.1]])
        top_scores = top_scores.topk(min(len(top_scores), 1000)).values
    return F.pad(top_scores, (0, 1000 - len(top_scores)))


def make_predicted_heatmaps(workloads, count, classes, side):
    """Return the target heatmaps of `count` objects, scaled by 0.3 to 0.8, plus noise of up to 0.02."""
    points = extreme_points(Polygons.from_coco(workloads.make_segmentations(count, (4 * side, 4 * side))))
    indices = torch.randint(classes, (count,)), torch.zeros(count, dtype=torch.int64)
    targets = extreme_targets(points, *indices, 1, classes, (side, side), min_radius=2).heatmaps
    return (targets * (0.3 + 0.5 * torch.rand_like(targets)) + 0.02 * torch.rand_like(targets)).to(
        workloads.device
    )


CASES = {
    "3 objects, 1 class, 32x32": (lambda workloads: make_predicted_heatmaps(workloads, 3, 1, 32), 40, None),
    "30 objects, 80 classes, 128x128": (
        lambda workloads: make_predicted_heatmaps(workloads, 30, 80, 128),
        40,
        25,
    ),
    "30 objects, 80 classes, 400x400": (
        lambda workloads: make_predicted_heatmaps(workloads, 30, 80, 400),
        40,
        None,
    ),
    "high everywhere, 80 classes, 128x128": (
        lambda workloads: 0.3 + torch.rand(1, 5, 80, 128, 128, device=workloads.device) / 2,
        40,
        None,
    ),
    "150 objects, 1 class, 128x128, k=150": (
        lambda workloads: make_predicted_heatmaps(workloads, 150, 1, 128),
        150,
        None,
    ),
}


@pytest.mark.parametrize(("workload", "goal"), [(name, goal) for name, (_, _, goal) in CASES.items()])
def test_extreme_decode(run_benchmark, workloads, workload, goal):
    make_heatmaps, k, _ = CASES[workload]
    heatmaps = make_heatmaps(workloads)
    run_benchmark(
        "extreme_decode",
        workload,
        lambda: extreme_decode(heatmaps, k=k)[1][0],
        {"pruned PyTorch": lambda: decode_with_pruning(heatmaps[0], k)},
        matches=torch.allclose,
        goal=goal,
        min_bytes=heatmaps[:, :4].nbytes,
        reference=goal is not None,
    )
