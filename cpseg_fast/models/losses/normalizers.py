"""The divisors of weighted loss sums, and their averaging across distributed ranks."""

import torch
from torch import Tensor

from cpseg_fast.structures.model_losses import MIN_NORMALIZER


def is_distributed() -> bool:
    """Return whether a default process group is initialized."""
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def average_over_ranks(value: Tensor) -> Tensor:
    """Return the mean of `value` over all ranks, so that an instance has the same weight on each of them."""
    if is_distributed():
        value = value / torch.distributed.get_world_size()
        torch.distributed.all_reduce(value)
    return value


def compute_normalizer(weights: Tensor) -> Tensor:
    """Return the scalar divisor of a sum of losses that is weighted by `weights`."""
    return average_over_ranks(weights.sum().float()).clamp(min=MIN_NORMALIZER)


def renormalize_over_ranks(terms: Tensor, weight_sums: Tensor) -> Tensor:
    """Replace the divisors of `terms` [T], this rank's `weight_sums` [T], by their means over all ranks."""
    if not is_distributed():
        return terms
    normalizers = average_over_ranks(weight_sums).clamp(min=MIN_NORMALIZER)
    return terms * (weight_sums.clamp(min=MIN_NORMALIZER) / normalizers)
