from torch import Tensor

from cpseg_fast.kernels.raster.dense_rasterizer import rasterize_dense
from cpseg_fast.kernels.raster.outline_source import encode_outlines
from cpseg_fast.kernels.raster.pixel_filters import Fusion
from cpseg_fast.structures import Polygons


def rasterize(shapes: Polygons | Tensor, masks: Tensor) -> None:
    rasterize_dense(shapes, Fusion(), masks)


def rasterize_rle(shapes: Polygons | Tensor, size: tuple[int, int]) -> tuple[Tensor, ...]:
    return encode_outlines(shapes, Fusion(), size)
