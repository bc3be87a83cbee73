from torch import Tensor

from cpseg_fast.reference.encode_rle import encode_rle
from cpseg_fast.reference.rasterize import rasterize
from cpseg_fast.reference.sampling import sample_logits
from cpseg_fast.structures import RLE, Polygons
from cpseg_fast.structures.polygons import as_polygons


def fuse_masks(
    contours: Polygons | Tensor,
    labels: Tensor,
    semantic: Tensor,
    size: tuple[int, int],
    *,
    scale: tuple[float, float] | None = None,
    offset: tuple[float, float] = (0.0, 0.0),
    threshold: float = 0.0,
    min_size: float = 0.0,
) -> Tensor:
    """Reference implementation of `cpseg_fast.fuse_masks`, without argument validation."""
    polygons = as_polygons("contours", contours)
    boxes = polygons.boxes()
    is_small = (boxes[:, 2:] - boxes[:, :2]).amin(1) < min_size
    classes, class_index = labels.long().unique(return_inverse=True)
    is_foreground = sample_logits(semantic[classes], size, scale, offset) > threshold
    return rasterize(polygons, size) & (is_foreground[class_index] | is_small[:, None, None])


def fuse_masks_rle(
    contours: Polygons | Tensor,
    labels: Tensor,
    semantic: Tensor,
    size: tuple[int, int],
    *,
    scale: tuple[float, float] | None = None,
    offset: tuple[float, float] = (0.0, 0.0),
    threshold: float = 0.0,
    min_size: float = 0.0,
) -> RLE:
    """Reference implementation of `cpseg_fast.fuse_masks_rle`, without argument validation."""
    masks = fuse_masks(
        contours, labels, semantic, size, scale=scale, offset=offset, threshold=threshold, min_size=min_size
    )
    return encode_rle(masks)
