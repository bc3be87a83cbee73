"""ExtremeNet's training targets."""

from typing import NamedTuple

from torch import Tensor


class ExtremeTargets(NamedTuple):
    """The result of `extreme_targets`.

    Attributes:
        heatmaps: Float32 tensor `[B,5,C,H,W]` for the top, left, bottom, right and center points. Ignored
            cells are -1.
        cells: Int64 tensor `[N,4,2]` with the `(x, y)` cell of each extreme point, always within the map.
        offsets: Float32 tensor `[N,4,2]` with each point's position within its cell, in [0, 1].
        valid: Bool tensor `[N]`. False for crowds and for instances with no extent on the map.

    Example:
        >>> points, index = torch.tensor([[[14, 6], [6, 14], [14, 22], [22, 14]]]), torch.tensor([0])
        >>> targets = cpseg_fast.extreme_targets(points, index, index, 1, 1, (8, 8))
        >>> offset_maps = torch.full((1, 4, 2, 8, 8), 0.5)  # A network's output.
        >>> x, y = targets.cells.unbind(2)
        >>> torch.equal(offset_maps[index[:, None], torch.arange(4), :, y, x], targets.offsets)
        True
    """

    heatmaps: Tensor
    cells: Tensor
    offsets: Tensor
    valid: Tensor
