from torch import Tensor

from cpseg_fast.kernels.raster.map_source import MapInputs, encode_maps, write_dense_maps
from cpseg_fast.ops.common.sampling import Sampling


def prototypes_to_rle(
    prototypes: Tensor, coefficients: Tensor, boxes: Tensor, sampling: Sampling, size: tuple[int, int]
) -> tuple[Tensor, ...]:
    return encode_maps(MapInputs(prototypes, boxes, sampling, coefficients), size)


def prototypes_to_masks(
    prototypes: Tensor, coefficients: Tensor, boxes: Tensor, sampling: Sampling, masks: Tensor
) -> None:
    write_dense_maps(MapInputs(prototypes, boxes, sampling, coefficients), masks)
