from torch import Tensor

from cpseg_fast.kernels.raster.dense_rasterizer import rasterize_dense
from cpseg_fast.kernels.raster.outline_source import encode_outlines
from cpseg_fast.kernels.raster.pixel_filters import Fusion
from cpseg_fast.ops.common.sampling import Sampling
from cpseg_fast.structures import Polygons


def fuse_masks(
    shapes: Polygons | Tensor,
    labels: Tensor,
    semantic: Tensor,
    sampling: Sampling,
    min_size: float,
    masks: Tensor,
) -> None:
    rasterize_dense(shapes, Fusion(labels, semantic, sampling, min_size), masks)


def fuse_masks_rle(
    shapes: Polygons | Tensor,
    labels: Tensor,
    semantic: Tensor,
    sampling: Sampling,
    min_size: float,
    size: tuple[int, int],
) -> tuple[Tensor, ...]:
    return encode_outlines(shapes, Fusion(labels, semantic, sampling, min_size), size)
