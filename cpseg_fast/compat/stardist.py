"""Drop-in replacements for four 2D functions of StarDist (Schmidt et al., MICCAI 2018).

This module uses StarDist's conventions: points are (row, column), and pixel centers have integer coordinates.
NumPy inputs always run on the CPU kernels.
"""

import math
import time
import warnings
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

import cpseg_fast
from cpseg_fast._native import cpu
from cpseg_fast.checks import (
    MAX_COORDINATE,
    check_option,
    check_pair,
    validate_float,
    validate_int,
    validate_size,
)
from cpseg_fast.ops.star_dist import get_distances_shape

__all__ = ["edt_prob", "non_maximum_suppression", "polygons_to_label", "star_dist"]


def star_dist(a: Any, n_rays: int = 32, grid: tuple[int, int] = (1, 1), mode: str = "cpp") -> Any:
    """Compute the distance from each pixel to its object's boundary along evenly spaced rays.

    Args:
        a: Label image of shape `[H, W]`, with 0 for background. A tensor of shape `[..., H, W]` is passed to
            `cpseg_fast.star_dist`.
        n_rays: Number of rays, at least 3.
        grid: Subsampling factors (rows, columns) of the output.
        mode: `"cpp"`, `"python"` or `"opencl"`. All use the same implementation.

    Returns:
        float32 distances of shape `[ceil(H / grid[0]), ceil(W / grid[1]), n_rays]`. For a tensor `a`, a
        tensor on the same device, with the same leading dimensions.

    Raises:
        TypeError: If `a` is not real-valued or `grid` does not contain integers.
        ValueError: If an array `a` is not 2D or has a non-finite label, or an option is out of range.

    Example:
        >>> from cpseg_fast.compat.stardist import star_dist
        >>> labels = np.pad(np.ones((3, 3), int), 1)
        >>> star_dist(labels, n_rays=4)[2, 2].tolist()
        [1.5, 1.5, 1.5, 1.5]
    """
    check_option("mode", mode, ("cpp", "python", "opencl"))
    ray_count = int(validate_float("n_rays", n_rays, 3, MAX_COORDINATE))
    if isinstance(a, Tensor):
        return cpseg_fast.star_dist(a, ray_count, grid=_validate_grid(grid))
    labels, grid = _validate_label_image("a", a)[None], _validate_grid(grid)
    distances = np.zeros(get_distances_shape(labels.shape, ray_count, grid)[1:], np.float32)
    cpu.star_dist(labels, labels.itemsize, grid, distances[None])
    return distances


def edt_prob(lbl_img: ArrayLike, anisotropy: Any = None) -> np.ndarray:
    """Compute the Euclidean distance transform of each object, normalized by its maximum.

    The image border does not count as an object boundary. An image with a single positive label is padded
    with background, with a warning.

    Args:
        lbl_img: Label image of shape `[H, W]`. Labels below 1 are background.
        anisotropy: Pixel size as (height, width) or as one number. Defaults to 1.

    Returns:
        A float32 array of shape `[H, W]` with values in `[0, 1]`, which is 0 on the background.

    Raises:
        TypeError: If `lbl_img` is not real-valued.
        ValueError: If `lbl_img` is not 2D or has a non-finite label, or `anisotropy` is out of range.

    Example:
        >>> from cpseg_fast.compat.stardist import edt_prob
        >>> edt_prob(np.pad(np.ones((3, 3), int), 1))[2].tolist()
        [0.0, 0.5, 1.0, 0.5, 0.0]
    """
    labels = _validate_label_image("lbl_img", lbl_img)
    dy, dx = (1.0, 1.0) if anisotropy is None else _validate_scales("anisotropy", anisotropy, 1e-12, 1e12)
    if labels.size and labels[0, 0] > 0 and labels.min() == labels.max():
        warnings.warn("lbl_img has a single label and no boundary; padding it with background", stacklevel=2)
        return edt_prob(np.pad(labels, 1), anisotropy)[1:-1, 1:-1].copy()
    prob = np.empty(labels.shape, np.float32)
    # The kernel reads labels as unsigned, so negative labels exceed `max_label`.
    max_label = (1 << 8 * labels.itemsize - (labels.dtype.kind == "i")) - 1
    if labels.size:
        cpu.edt_prob(labels, labels.itemsize, max_label, dy, dx, prob)
    return prob


def non_maximum_suppression(
    dist: ArrayLike,
    prob: ArrayLike,
    grid: tuple[int, int] = (1, 1),
    b: Any = 2,
    nms_thresh: float = 0.5,
    prob_thresh: float = 0.5,
    use_bbox: bool = True,
    use_kdtree: bool = True,
    verbose: bool = False,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Apply greedy non-maximum suppression to the star-convex polygons of a dense prediction.

    Args:
        dist: Ray distances of shape `[h, w, rays]`.
        prob: Object probabilities of shape `[h, w]`.
        grid: Subsampling factors (rows, columns) of the prediction, as powers of 2.
        b: Width in cells of the border that has no candidates: an integer, None, or
            `((top, bottom), (left, right))`.
        nms_thresh: A candidate is suppressed if its intersection with a kept polygon, divided by the smaller
            of their areas, exceeds this value.
        prob_thresh: Cells whose `prob` exceeds this value are candidates.
        use_bbox: Ignored; it does not affect StarDist's results.
        use_kdtree: Compares only polygons within the search radius of StarDist's k-d tree.
        verbose: Prints the number of kept polygons and the elapsed time.

    Returns:
        `(points, prob, dist)` of the kept polygons, by descending probability, with shapes `[N, 2]`, `[N]`
        and `[N, rays]`. Points are (row, column) in image pixels.

    Raises:
        TypeError: If an array is not real-valued, or `grid` or `b` does not contain integers.
        ValueError: If the shapes do not match, a candidate's distance is not finite, or an option is out of
            range.

    Example:
        >>> from cpseg_fast.compat.stardist import non_maximum_suppression
        >>> prob = np.zeros((9, 9))
        >>> prob[4, 4:6] = 0.9, 0.8
        >>> non_maximum_suppression(np.full((9, 9, 8), 4.0), prob)[0].tolist()
        [[4, 4]]
    """
    start_time = time.perf_counter()
    dist, prob = _validate_array("dist", dist, 3), _validate_array("prob", prob, 2)
    if dist.shape[:2] != prob.shape or not dist.shape[2]:
        raise ValueError(f"dist must be [h, w, rays] and prob [h, w], not {dist.shape} and {prob.shape}")
    grid = _validate_grid(grid)
    if any(step & (step - 1) for step in grid):
        raise ValueError(f"grid must contain powers of 2, not {grid}")
    threshold = validate_float("nms_thresh", nms_thresh, 0)

    is_candidate = prob > prob_thresh
    top, bottom, left, right = _validate_border(b)
    is_candidate[:top] = is_candidate[::-1][:bottom] = is_candidate[:, :left] = is_candidate[:, ::-1][
        :, :right
    ] = False
    cells = is_candidate.ravel().nonzero()[0]
    # NumPy's default sort is not stable. StarDist uses the same sort, so ties have the same order.
    order = cells[prob[is_candidate].argsort()[::-1]]
    kept = cpu.star_nms(_make_contiguous(dist, np.float32), order, grid, threshold, bool(use_kdtree)).numpy()
    if verbose:
        print(f"Kept {len(kept)} of {len(order)} polygons in {time.perf_counter() - start_time:.4f} s")
    coordinates = np.divmod(kept, prob.shape[1])
    return np.stack(coordinates, 1) * grid, prob[coordinates], dist[coordinates]


def polygons_to_label(
    dist: ArrayLike,
    points: ArrayLike,
    shape: tuple[int, int],
    prob: ArrayLike | None = None,
    thr: float = -math.inf,
    scale_dist: tuple[float, float] = (1, 1),
) -> np.ndarray:
    """Rasterize star-convex polygons into a label image.

    Drawn polygons are numbered from 1 in input order. Where they overlap, the higher `prob` takes precedence,
    then the higher index.

    Args:
        dist: Ray distances of shape `[N, rays]`.
        points: Polygon centers of shape `[N, 2]`, as (row, column).
        shape: Output size `(H, W)`.
        prob: Optional probabilities of shape `[N]`.
        thr: Only polygons whose `prob` exceeds this value are drawn.
        scale_dist: Scale factors (rows, columns) for the distances.

    Returns:
        An int32 label image of shape `[H, W]`.

    Raises:
        TypeError: If an array is not real-valued.
        ValueError: If the shapes do not match, or a drawn polygon has no rays or a non-finite vertex.

    Example:
        >>> from cpseg_fast.compat.stardist import polygons_to_label
        >>> polygons_to_label(np.full((1, 8), 1.2), [[2, 2]], (5, 5))[2].tolist()
        [0, 1, 1, 1, 0]
    """
    dist, points = _validate_array("dist", dist, 2), _validate_array("points", points, 2)
    prob = np.full(len(dist), math.inf) if prob is None else _validate_array("prob", prob, 1)
    if points.shape != (len(dist), 2) or len(prob) != len(dist):
        shapes = f"{dist.shape}, {points.shape} and {prob.shape}"
        raise ValueError(f"dist, points and prob must be [N, rays], [N, 2] and [N], not {shapes}")
    scales = _validate_scales("scale_dist", scale_dist, -MAX_COORDINATE, MAX_COORDINATE)
    labels = np.zeros(validate_size("shape", shape), np.int32)
    is_drawn = prob > thr
    order = prob[is_drawn].argsort(kind="stable")
    cpu.polygons_to_label(
        _make_contiguous(dist[is_drawn], float),
        _make_contiguous(points[is_drawn], float),
        order,
        *scales,
        labels,
    )
    return labels


def _validate_array(name: str, values: ArrayLike, ndim: int) -> np.ndarray:
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must contain real numbers, not {array.dtype}")
    if array.ndim != ndim:
        raise ValueError(f"{name} must be {ndim}-dimensional, not {array.shape}; this API is 2D only")
    return array


def _make_contiguous(array: np.ndarray, dtype: Any) -> np.ndarray:
    """Return `array` as a row-major, aligned array of `dtype`, as the kernels require."""
    array = np.ascontiguousarray(array, dtype)
    return array if array.flags.aligned else array.copy()


def _validate_label_image(name: str, values: ArrayLike) -> np.ndarray:
    labels = _validate_array(name, values, 2)
    validate_size(f"{name}'s height and width", labels.shape)
    if labels.dtype.kind != "f":
        return _make_contiguous(labels, labels.dtype.newbyteorder("="))
    try:
        with np.errstate(invalid="raise"):
            return _make_contiguous(labels, np.int64)
    except FloatingPointError:
        raise ValueError(f"{name} contains NaN, infinity or a label outside the int64 range") from None


def _validate_grid(grid: Any) -> tuple[int, int]:
    """Return `grid` as two integers. Like StarDist, accept integral floats such as 2.0."""
    check_pair("grid", grid, "two positive integers")
    steps = [int(step) if isinstance(step, float) and step.is_integer() else step for step in grid]
    return validate_size("grid", steps, 1)


def _validate_scales(name: str, scales: Any, low: float, high: float) -> tuple[float, float]:
    pair = scales if hasattr(scales, "__len__") else (scales, scales)
    check_pair(name, pair, "two numbers, for rows and columns")
    return validate_float(name, pair[0], low, high), validate_float(name, pair[1], low, high)


def _validate_border(b: Any) -> list[int]:
    """Return the top, bottom, left and right border widths. None and negative values become 0."""
    widths = np.asarray(0 if b is None else b)
    if widths.shape not in ((), (2, 2)):
        raise ValueError(f"b must be a number, None or ((top, bottom), (left, right)), not {b!r}")
    return [
        validate_int("b", max(width or 0, 0), 0, MAX_COORDINATE)
        for width in (widths.ravel().tolist() if widths.ndim else [widths.item()] * 4)
    ]
