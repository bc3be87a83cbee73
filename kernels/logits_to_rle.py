from torch import Tensor

from cpseg_fast.kernels.raster.map_source import MapInputs, encode_maps, write_dense_maps
from cpseg_fast.ops.common.sampling import Sampling


def logits_to_rle(
    logits: Tensor, boxes: Tensor | None, sampling: Sampling, size: tuple[int, int]
) -> tuple[Tensor, ...]:
    return encode_maps(MapInputs(logits, boxes, sampling), size)


def logits_to_masks(logits: Tensor, boxes: Tensor | None, sampling: Sampling, masks: Tensor) -> None:
    write_dense_maps(MapInputs(logits, boxes, sampling), masks)
