from dataclasses import replace

import torch
from torch import Tensor

from cpseg_fast.reference.rasterize import rasterize
from cpseg_fast.structures import Polygons


def semantic_targets(
    polygons: Polygons,
    labels: Tensor,
    image_index: Tensor,
    batch_size: int,
    classes: int,
    size: tuple[int, int],
    *,
    stride: float = 4,
    crowd: Tensor | None = None,
) -> Tensor:
    """Reference implementation of `cpseg_fast.semantic_targets`, without argument validation."""
    masks = rasterize(replace(polygons, points=polygons.points / stride), size)
    crowd = torch.zeros_like(labels, dtype=torch.bool) if crowd is None else crowd.bool()
    covered = masks.new_zeros(2, batch_size, classes, *size)
    covered.index_put_((crowd.long(), image_index.long(), labels.long()), masks, accumulate=True)
    objects, crowds = covered
    return (-crowds.to(torch.int8)).masked_fill(objects, 1)
