from torch import Tensor

from cpseg_fast.kernels.raster.map_source import MapInputs, encode_maps, write_dense_maps
from cpseg_fast.ops.common.sampling import Sampling


def paste_masks_rle(
    probabilities: Tensor, boxes: Tensor, threshold: float, integer_boxes: bool, size: tuple[int, int]
) -> tuple[Tensor, ...]:
    return encode_maps(_make_inputs(probabilities, boxes, threshold, integer_boxes), size)


def paste_masks(
    probabilities: Tensor, boxes: Tensor, threshold: float, integer_boxes: bool, masks: Tensor
) -> None:
    write_dense_maps(_make_inputs(probabilities, boxes, threshold, integer_boxes), masks)


def _make_inputs(probabilities: Tensor, boxes: Tensor, threshold: float, integer_boxes: bool) -> MapInputs:
    return MapInputs(probabilities, boxes, Sampling(1.0, 1.0, threshold), integer_boxes=integer_boxes)
