"""Drop-in replacement for `pycocotools.mask`, with the same names, arguments and return values.

All functions run on the CPU kernels. An RLE is a dict with the keys `size` (`[H, W]`) and `counts`. Corrupt
RLEs, and masks of different sizes passed to `decode` or `merge`, raise `ValueError`; pycocotools accesses
memory out of bounds or returns undefined results for them.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cpseg_fast._native import cpu
from cpseg_fast.checks import validate_size
from cpseg_fast.structures import RLE
from cpseg_fast.structures.rle import make_rle

__all__ = ["area", "decode", "encode", "frPyObjects", "iou", "merge", "toBbox"]

type CocoRle = dict[str, Any]


def frPyObjects(pyobj: Any, h: int, w: int) -> CocoRle | list[CocoRle]:
    """Encode polygons, boxes or uncompressed RLEs as compressed RLEs.

    Args:
        pyobj: A polygon `[x, y, x, y, ...]`, a box `[x, y, w, h]` or an RLE whose `counts` is a list; or a
            list or array of one of these types.
        h: Mask height. RLEs use their own `size` instead.
        w: Mask width.

    Returns:
        One RLE for a single object, or a list with one RLE per object.

    Raises:
        TypeError: If the first object has fewer than 4 numbers.
        ValueError: If a coordinate is not a number, an RLE is corrupt, or `h` or `w` is out of range.

    Example:
        >>> from cpseg_fast.compat.pycocotools import frPyObjects
        >>> frPyObjects([[1, 1, 3, 1, 3, 3, 1, 3]], 4, 4)
        [{'size': [4, 4], 'counts': b'52203'}]
    """
    if isinstance(pyobj, dict):
        return {"counts": cpu.compress_counts(pyobj), "size": [int(side) for side in pyobj["size"]]}
    shapes = pyobj.tolist() if isinstance(pyobj, np.ndarray) else pyobj
    if len(shapes) and isinstance(shapes[0], dict):
        return [frPyObjects(entry, h, w) for entry in shapes]  # type: ignore[misc]
    if len(shapes) and not hasattr(shapes[0], "__len__"):
        return frPyObjects([shapes], h, w)[0]  # type: ignore[index]
    if len(shapes) and len(shapes[0]) < 4:
        raise TypeError("pyobj must contain boxes (4 numbers), polygons (more than 4) or RLE dicts")
    # A two-point polygon also has 4 numbers, so the input is read as boxes only if every entry has 4.
    if all(len(shape) == 4 for shape in shapes):
        shapes = [(x, y, x, y + dy, x + dx, y + dy, x + dx, y) for x, y, dx, dy in shapes]
    segmentations = [[shape[:-1] if len(shape) % 2 else shape] for shape in shapes]
    return cpu.encode_segmentations(segmentations, validate_size("(h, w)", (int(h), int(w))))


def encode(bimask: np.ndarray) -> CocoRle | list[CocoRle]:
    """Encode binary masks as RLEs.

    Args:
        bimask: A uint8 or bool array of shape `[H, W]` or `[H, W, N]`, in any memory order. Nonzero values
            are foreground.

    Returns:
        One RLE for `[H, W]`, or a list of `N` RLEs.

    Raises:
        ValueError: If `bimask` has another dtype or number of dimensions.

    Example:
        >>> from cpseg_fast.compat.pycocotools import encode
        >>> encode(np.ones((2, 3), np.uint8))
        {'size': [2, 3], 'counts': b'06'}
    """
    if bimask.dtype not in (np.uint8, np.bool_) or bimask.ndim not in (2, 3):
        raise ValueError(f"bimask must be uint8 or bool, [H,W] or [H,W,N], not {bimask.dtype} {bimask.shape}")
    masks = bimask[None] if bimask.ndim == 2 else bimask.transpose(2, 0, 1)
    size = validate_size("bimask's height and width", bimask.shape[:2])
    encoded = _make_coco_rles(cpu.encode_rle(masks), size)
    return encoded[0] if bimask.ndim == 2 else encoded


def decode(rleObjs: CocoRle | list[CocoRle]) -> np.ndarray:
    """Decode RLEs to binary masks.

    Args:
        rleObjs: One RLE, or a list of `N` RLEs of the same size.

    Returns:
        A column-major uint8 array of shape `[H, W]`, or `[H, W, N]` for a list.

    Raises:
        ValueError: If an RLE is corrupt or the sizes differ.

    Example:
        >>> from cpseg_fast.compat.pycocotools import decode
        >>> decode({"size": [2, 3], "counts": b"132"}).tolist()
        [[0, 1, 0], [1, 1, 0]]
    """
    is_single = isinstance(rleObjs, dict)
    rle = RLE.from_coco([rleObjs] if isinstance(rleObjs, dict) else rleObjs)
    masks = np.zeros((*rle.size, len(rle)), dtype=np.uint8, order="F")
    cpu.decode_columns(rle, masks)
    return masks[:, :, 0] if is_single else masks


def merge(rleObjs: list[CocoRle], intersect: int = 0) -> CocoRle:
    """Compute the union or the intersection of masks.

    Args:
        rleObjs: RLEs of the same size.
        intersect: Computes the intersection if nonzero, and otherwise the union.

    Returns:
        The merged RLE. Its size is `[0, 0]` if `rleObjs` is empty.

    Raises:
        ValueError: If an RLE is corrupt or the sizes differ.

    Example:
        >>> from cpseg_fast.compat.pycocotools import merge
        >>> merge([{"size": [2, 3], "counts": b"132"}, {"size": [2, 3], "counts": b"33"}], intersect=1)
        {'size': [2, 3], 'counts': b'312'}
    """
    if not len(rleObjs):
        return {"size": [0, 0], "counts": b""}
    rle = RLE.from_coco(rleObjs)
    return _make_coco_rles(cpu.merge_rle(rle, bool(intersect)), rle.size)[0]


def area(rleObjs: CocoRle | list[CocoRle]) -> Any:
    """Count the foreground pixels of masks.

    Args:
        rleObjs: One RLE, or a list of `N` RLEs of any sizes.

    Returns:
        A uint32 scalar, or a uint32 array of shape `[N]` for a list.

    Raises:
        ValueError: If an RLE is corrupt.

    Example:
        >>> from cpseg_fast.compat.pycocotools import area
        >>> int(area({"size": [2, 3], "counts": b"132"}))
        3
    """
    return cpu.coco_areas([rleObjs])[0] if isinstance(rleObjs, dict) else cpu.coco_areas(rleObjs)


def toBbox(rleObjs: CocoRle | list[CocoRle]) -> np.ndarray:
    """Compute the bounding boxes of masks.

    Args:
        rleObjs: One RLE, or a list of `N` RLEs of any sizes.

    Returns:
        A float64 array of (x, y, w, h), of shape `[4]`, or `[N, 4]` for a list.

    Raises:
        ValueError: If an RLE is corrupt.

    Example:
        >>> from cpseg_fast.compat.pycocotools import toBbox
        >>> toBbox({"size": [2, 3], "counts": b"132"}).tolist()
        [0.0, 0.0, 2.0, 2.0]
    """
    return cpu.coco_boxes([rleObjs]) if isinstance(rleObjs, dict) else cpu.coco_boxes(rleObjs).reshape(-1, 4)


def iou(dt: Any, gt: Any, pyiscrowd: Sequence[int]) -> Any:
    """Compute pairwise IoUs between masks or between boxes.

    Args:
        dt: Detections: `D` RLEs, or boxes of shape `[D, 4]` as (x, y, w, h).
        gt: Ground truth: `G` objects of the same type as `dt`.
        pyiscrowd: `G` crowd flags, or an empty sequence. For a crowd, the denominator is the area of the
            detection instead of the union.

    Returns:
        A float64 array of shape `[D, G]`, or `[]` if `dt` or `gt` is empty. Masks of different sizes have an
        IoU of -1 if their boxes overlap, and 0 otherwise.

    Raises:
        TypeError: If one of `dt` and `gt` contains RLEs and the other boxes.
        ValueError: If an RLE is corrupt, or the boxes or `pyiscrowd` have the wrong shape.

    Example:
        >>> from cpseg_fast.compat.pycocotools import iou
        >>> iou([[0, 0, 2, 2]], [[0, 0, 4, 2], [0, 0, 4, 2]], [0, 1]).tolist()
        [[0.5, 1.0]]
    """
    if not len(dt) or not len(gt):
        return []
    crowd = np.array(pyiscrowd, dtype=bool) if len(pyiscrowd) else None
    if crowd is not None and crowd.shape != (len(gt),):
        raise ValueError(f"pyiscrowd must have shape ({len(gt)},) to match gt, not {crowd.shape}")
    if isinstance(dt[0], dict) != isinstance(gt[0], dict):
        raise TypeError("dt and gt must both be RLEs, or both be boxes")
    if not isinstance(dt[0], dict):
        return _compute_box_iou(dt, gt, crowd)

    dt_groups, gt_groups = _group_by_size(dt), _group_by_size(gt)
    if len(dt_groups) == 1 and dt_groups.keys() == gt_groups.keys():
        (size,) = dt_groups
        return _compute_mask_iou(dt_groups[size][1], gt_groups[size][1], crowd)
    # As in pycocotools, masks of different sizes have an IoU of -1 if their boxes overlap.
    ious = np.where(_compute_box_iou(toBbox(dt), toBbox(gt), None) > 0, -1.0, 0.0)
    for size in dt_groups.keys() & gt_groups.keys():
        (dt_indices, dt_masks), (gt_indices, gt_masks) = dt_groups[size], gt_groups[size]
        group_crowd = None if crowd is None else crowd[gt_indices]
        ious[np.ix_(dt_indices, gt_indices)] = _compute_mask_iou(dt_masks, gt_masks, group_crowd)
    return ious


def _make_coco_rles(buffers: tuple[Any, Any], size: tuple[int, int]) -> list[CocoRle]:
    return cpu.write_rles(make_rle(buffers, size), True)


def _group_by_size(rles: Sequence[CocoRle]) -> dict[tuple[int, int], tuple[list[int], RLE]]:
    """Map each mask size in `rles` to the indices and the masks of the entries with that size."""
    indices_by_size: dict[tuple[int, int], list[int]] = {}
    for index, entry in enumerate(rles):
        indices_by_size.setdefault(tuple(entry["size"]), []).append(index)
    return {
        size: (indices, RLE.from_coco([rles[i] for i in indices]))
        for size, indices in indices_by_size.items()
    }


def _compute_mask_iou(a: RLE, b: RLE, crowd: np.ndarray | None) -> np.ndarray:
    ious = np.empty((len(a), len(b)))
    cpu.mask_iou(a, b, crowd, ious)
    return ious


def _compute_box_iou(dt: Any, gt: Any, crowd: np.ndarray | None) -> np.ndarray:
    a, b = (np.ascontiguousarray(boxes, dtype=np.float64) for boxes in (dt, gt))
    if a.shape[1:] != (4,) or b.shape[1:] != (4,):
        raise ValueError(f"dt and gt must be boxes of shape [N, 4], not {a.shape} and {b.shape}")
    ious = np.empty((len(b), len(a)))
    cpu.box_iou(a, b, crowd, ious)
    return ious.T
