"""Ragged arrays: group g is the elements from `starts[g]` up to `starts[g + 1]`."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

type Index = int | slice | Sequence[int] | Tensor | np.ndarray


def compute_starts(lengths: Tensor) -> Tensor:
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])


def get_group_indices(starts: Tensor, elements: Tensor) -> Tensor:
    """Return each element's group. The element count avoids a synchronization on a GPU."""
    return torch.repeat_interleave(starts.diff(), output_size=elements.shape[0])


def expand_ranges(first: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Concatenate the ranges `[first, first + lengths)`. Return each value's range index, and the value."""
    run = torch.repeat_interleave(lengths)
    shift = first + lengths - lengths.cumsum(0)
    return run, torch.arange(len(run), device=run.device) + shift[run]


def select_groups(starts: Tensor, index: Index) -> tuple[Tensor, Tensor | slice]:
    """Return the starts of the groups that `index` selects, and the source positions of their elements."""
    if isinstance(index, int | slice):
        groups = range(starts.shape[0] - 1)[index]
        groups = range(groups, groups + 1) if isinstance(groups, int) else groups
        if groups and groups.step == 1:
            selected = starts[groups.start : groups.stop + 1]
            begin = int(selected[0])
            return selected - begin, slice(begin, int(selected[-1]))
        index = list(groups)
    first = starts[:-1][index].reshape(-1)
    lengths = starts[1:][index].reshape(-1) - first
    return compute_starts(lengths), expand_ranges(first, lengths)[1]


def gather_elements(elements: Tensor, positions: Tensor | slice) -> Tensor:
    """Return a copy: a view would retain all the elements, also when pickled."""
    return (
        elements[positions].clone() if isinstance(positions, slice) else elements.index_select(0, positions)
    )


def concatenate_starts(starts: Sequence[Tensor]) -> Tensor:
    return compute_starts(torch.cat([batch.diff() for batch in starts]))
