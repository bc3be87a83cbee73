import torch
from torch import Tensor

from cpseg_fast import reference
from cpseg_fast._dispatch.backends import get_kernels, select_backend
from cpseg_fast._dispatch.registration import define_op
from cpseg_fast.checks import (
    FLOAT_DTYPES,
    MAX_COORDINATE,
    check_tensor,
    validate_float,
    validate_int,
    validate_size,
)

# The kernels store a peak's rank in ten bits.
MAX_PEAKS = 1024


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
    """Decode ExtremeNet's heatmaps into the same top detections as an exhaustive search of `k^4` groups.

    Arithmetic is in float32, and the result is bit-identical on every backend.

    Args:
        heatmaps: Floating-point probabilities `[B,5,C,H,W]` of the top, left, bottom, right and center
            points. NaN and negative values count as 0. It is copied only if it is float64 or its last stride
            is not 1.
        offsets: Optional tensor `[B,4,2,H,W]` with the `(x, y)` added to a peak's cell. None adds 0.5.
        k: Maximum number of peaks for each extreme point type in an image, over all classes; at most 1024.
            It bounds the number of objects detected, so increase it for crowded images.
        peak_threshold: Minimum score of a peak.
        center_threshold: Minimum value of the center heatmap at a group's center.
        aggregation: Weight of edge aggregation; 0 disables it.
        center_weight: Weight of the center in a detection's score. Each extreme point has weight 1.
        max_detections: Number of output rows, D, for each image.

    Returns:
        A tuple of float32 points `[B,D,4,2]` in cells, float32 scores `[B,D]` and int64 labels `[B,D]`, in
        descending order of score. Padding rows have label -1, score 0 and points 0.

    Raises:
        TypeError: If an argument has an unsupported type or dtype.
        ValueError: If a shape, device or option is invalid.

    Example:
        >>> heatmaps = torch.zeros(1, 5, 1, 8, 8)
        >>> heatmaps[0, range(5), 0, [1, 3, 5, 3, 3], [3, 1, 3, 5, 3]] = 1
        >>> points, scores, labels = cpseg_fast.extreme_decode(heatmaps, max_detections=2)
        >>> points[0, 0].tolist(), labels.tolist()
        ([[3.5, 1.5], [1.5, 3.5], [3.5, 5.5], [5.5, 3.5]], [[0, -1]])
    """
    check_tensor("heatmaps", heatmaps, ("B", 5, "C", "H", "W"), FLOAT_DTYPES)
    batch_size, _, class_count, *size = heatmaps.shape
    height, width = validate_size("heatmaps' height and width", size)
    if offsets is not None:
        check_tensor("offsets", offsets, (batch_size, 4, 2, height, width), FLOAT_DTYPES, heatmaps)
        offsets = _prepare_maps(offsets)
    k = validate_int("k", k, 0, 1 << 62)
    if k > MAX_PEAKS:
        k = validate_int("k", min(k, class_count * height * width), 0, MAX_PEAKS)
    peak_threshold = validate_float("peak_threshold", peak_threshold)
    center_threshold = validate_float("center_threshold", center_threshold)
    aggregation = validate_float("aggregation", aggregation, 0, MAX_COORDINATE)
    center_weight = validate_float("center_weight", center_weight, 0, MAX_COORDINATE)
    max_detections = validate_int("max_detections", max_detections, 0, 1 << 24)
    backend = select_backend(heatmaps)
    if backend == "reference":
        return reference.extreme_decode(
            heatmaps,
            offsets,
            k=k,
            peak_threshold=peak_threshold,
            center_threshold=center_threshold,
            aggregation=aggregation,
            center_weight=center_weight,
            max_detections=max_detections,
        )
    heatmaps = _prepare_maps(heatmaps)
    return _extreme_decode(
        heatmaps,
        offsets,
        k,
        peak_threshold,
        center_threshold,
        aggregation,
        center_weight,
        max_detections,
        backend,
    )


def _prepare_maps(maps: Tensor) -> Tensor:
    """Detach `maps` and convert float64, which the kernels do not read, to float32."""
    return maps.detach().float() if maps.dtype == torch.float64 else maps.detach()


def _allocate_detections(heatmaps: Tensor, max_detections: int) -> tuple[Tensor, Tensor, Tensor]:
    """Allocate points, scores and labels, initialized as padding."""
    shape = heatmaps.shape[0], max_detections
    scores = heatmaps.new_zeros(shape, dtype=torch.float32)
    return scores.new_zeros((*shape, 4, 2)), scores, scores.new_full(shape, -1, dtype=torch.int64)


def _fake_extreme_decode(
    heatmaps: Tensor,
    offsets: Tensor | None,
    k: int,
    peak_threshold: float,
    center_threshold: float,
    aggregation: float,
    center_weight: float,
    max_detections: int,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    return _allocate_detections(heatmaps, max_detections)


@define_op(
    "extreme_decode(Tensor heatmaps, Tensor? offsets, SymInt k, float peak_threshold, "
    "float center_threshold, float aggregation, float center_weight, SymInt max_detections, str backend) "
    "-> (Tensor, Tensor, Tensor)",
    fake=_fake_extreme_decode,
)
def _extreme_decode(
    heatmaps: Tensor,
    offsets: Tensor | None,
    k: int,
    peak_threshold: float,
    center_threshold: float,
    aggregation: float,
    center_weight: float,
    max_detections: int,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    detections = _allocate_detections(heatmaps, max_detections)
    if heatmaps.numel() and k and max_detections:
        heatmaps = heatmaps if heatmaps.stride(4) == 1 else heatmaps.contiguous()
        get_kernels(backend).extreme_decode(
            heatmaps, offsets, k, peak_threshold, center_threshold, aggregation, center_weight, *detections
        )
    return detections
