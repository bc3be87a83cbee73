"""Fusion as a filter on an outline's pixels. Rasterization is the same kernels without it."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from cpseg_fast.kernels.raster.outline import PixelBox
from cpseg_fast.kernels.raster.sampling import get_map_arguments
from cpseg_fast.ops.common.sampling import Sampling


class Fusion(NamedTuple):
    """The arguments of `fuse_masks` that `rasterize` does not have."""

    labels: Tensor | None = None
    semantic: Tensor | None = None
    sampling: Sampling | None = None
    min_size: float = 0.0

    def get_kernel_arguments(self) -> dict[str, Any]:
        return {
            "labels_ptr": self.labels,
            "channel_count": 0 if self.semantic is None else self.semantic.shape[0],
            "sampling": self.sampling,
            "min_size": self.min_size,
            **get_map_arguments(self.semantic),
        }


@triton.jit
def select_channel(
    label_ptr: tl.tensor,
    channel_count: tl.tensor,
    box: PixelBox,
    shorter_side: tl.tensor,
    min_size: tl.tensor,
) -> tl.tuple:
    """Return an instance's channel, whether it is fused, and `box`, emptied if the label is out of range."""
    label = tl.load(label_ptr)
    right = tl.where((label >= 0) & (label < channel_count), box.right, 0)
    is_fused = shorter_side >= tl.full((), min_size, tl.float64)
    return label, is_fused, PixelBox(box.left, box.top, right, box.bottom)
