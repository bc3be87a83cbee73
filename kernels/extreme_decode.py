"""`extreme_decode`: finds the peaks, selects the best groups and sorts them, without synchronization."""

import triton.language as tl
from torch import Tensor

from cpseg_fast.kernels.common.launch import ceil_div, define_kernel, launch_kernel
from cpseg_fast.kernels.common.peaks import KIND_COUNT, find_peaks, get_image_peaks, load_peak
from cpseg_fast.kernels.common.primitives import get_block_offsets
from cpseg_fast.kernels.geometry.extreme_groups import decode_ranks, select_groups

_BLOCK_SIZE = 128


def extreme_decode(
    heatmaps: Tensor,
    offsets: Tensor | None,
    k: int,
    peak_threshold: float,
    center_threshold: float,
    aggregation: float,
    center_weight: float,
    points: Tensor,
    scores: Tensor,
    labels: Tensor,
) -> None:
    max_detections = scores.shape[1]
    peaks = find_peaks(heatmaps, k, peak_threshold, aggregation)
    centers = heatmaps[:, KIND_COUNT.value]
    score_bits, ties = select_groups(centers, peaks, max_detections, center_threshold, center_weight)

    # A key has up to 71 bits, so it takes two sorts: by tie-breaker, and then a stable one by score.
    ties, order = ties.sort(descending=True)
    score_bits, order = score_bits.gather(1, order).sort(descending=True, stable=True)
    batch_stride, kind_stride, axis_stride, row_stride, column_stride = (
        (0,) * 5 if offsets is None else offsets.stride()
    )
    launch_kernel(
        write_extreme_detections_kernel,
        ceil_div(scores.numel(), _BLOCK_SIZE),
        score_bits_ptr=score_bits,
        order_ptr=order,
        ties_ptr=ties,
        peaks_ptr=peaks,
        offsets_ptr=offsets,
        points_ptr=points,
        scores_ptr=scores,
        labels_ptr=labels,
        batch_stride=batch_stride,
        kind_stride=kind_stride,
        axis_stride=axis_stride,
        row_stride=row_stride,
        column_stride=column_stride,
        k=k,
        capacity=ties.shape[1],
        max_detections=max_detections,
        output_count=scores.numel(),
        BLOCK_SIZE=_BLOCK_SIZE,
    )


@define_kernel()
def write_extreme_detections_kernel(
    score_bits_ptr: tl.tensor,
    order_ptr: tl.tensor,
    ties_ptr: tl.tensor,
    peaks_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    points_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    batch_stride: tl.int64,
    kind_stride: tl.int64,
    axis_stride: tl.int64,
    row_stride: tl.int64,
    column_stride: tl.int64,
    k: tl.int32,
    capacity: tl.int64,
    max_detections: tl.int64,
    output_count: tl.int64,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Write the sorted groups. The outputs already hold the padding values."""
    index = get_block_offsets(BLOCK_SIZE)
    image = index // max_detections
    detection = index - image * max_detections
    mask = (index < output_count) & (detection < capacity)
    score_bits = tl.load(score_bits_ptr + image * capacity + detection, mask=mask, other=-1)
    mask = score_bits >= 0
    tl.store(scores_ptr + index, score_bits.to(tl.float32, bitcast=True), mask=mask)
    tie_index = tl.load(order_ptr + image * capacity + detection, mask=mask, other=0)
    ranks = decode_ranks(tl.load(ties_ptr + image * capacity + tie_index, mask=mask, other=0), k)
    peaks_ptr = get_image_peaks(peaks_ptr, image, k)
    for kind in tl.static_range(KIND_COUNT):
        _, label, y, x = load_peak(peaks_ptr, kind, tl.where(mask, ranks[kind], k), k)
        if offsets_ptr is None:
            dx, dy = 0.5, 0.5
        else:
            offset_ptr = offsets_ptr + image * batch_stride + kind * kind_stride.to(tl.int64)
            offset_ptr += y.to(tl.int64) * row_stride + x.to(tl.int64) * column_stride
            dx = tl.load(offset_ptr, mask=mask, other=0.0).to(tl.float32)
            dy = tl.load(offset_ptr + axis_stride, mask=mask, other=0.0).to(tl.float32)
        point_ptr = points_ptr + 2 * (KIND_COUNT * index + kind)
        tl.store(point_ptr, x.to(tl.float32) + dx, mask=mask)
        tl.store(point_ptr + 1, y.to(tl.float32) + dy, mask=mask)
    tl.store(labels_ptr + index, label, mask=mask)
