"""Estimates an image's white level from its values, by comparing them with those of the training images.

`sample_pixels`, `measure_statistics` and `estimate_white_level` have static output shapes and no
data-dependent control flow when exporting, so that an ONNX graph applies the same rule.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cpseg_fast.config import Config
from cpseg_fast.data.arrays import split_rows

GRID_SIDE = 64  # statistics come from this many rows and columns
PEAK_QUANTILE = 0.99
MIN_RELATIVE_NOISE = 1 / 64  # as a fraction of the median, so that a noise-free image has a logarithm
MAX_MAGNITUDE = 2.0**40  # larger values are no-data markers, and count as missing
# The candidates: [0, 1], 8, 10, 12, 14 and 16 bits, and further powers of 4 for data in other units.
BIT_DEPTH_LEVELS = (1.0, 255.0, 1023.0, 4095.0, 16383.0, 65535.0)
WHITE_LEVELS = tuple(4.0**exponent - (4 <= exponent <= 8) for exponent in range(-20, 21))
# Costs are in octaves of mismatch with the training images. The run's own white level costs nothing.
WHITE_LEVEL_COSTS: dict[float, float] = {1: 0.5, 255: 0.5, 4095: 0.5, 65535: 0.5, 1023: 1.25, 16383: 1.25}
OTHER_LEVEL_COST = 4.0
MAX_MISMATCH = 4.0  # of one statistic, so that the other two outweigh one that outliers have moved
AMPLIFICATION_TOLERANCE = 1.0  # octaves by which an amplified image may differ from the training images
EXCLUSION_COST = 100.0
SIGNED_DTYPES = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


class ImageStatistics(NamedTuple):
    """Statistics of the magnitudes of an image's nonzero values, in its own units."""

    levels: Tensor  # [3]: the median, the `PEAK_QUANTILE` quantile, and the noise
    is_integral: Tensor  # bool: the values are counts, and not fractions of 1


def sample_pixels(values: Tensor) -> Tensor:
    """Return float32 `[C,2,N]` on the CPU: a grid of pixels of `[C,H,W]`, and their diagonal neighbors."""
    steps, offsets = torch.arange(GRID_SIDE), torch.arange(2)[:, None]
    # A symbolic size as a modulus fails to export.
    sides = torch.tensor(list(values.shape[1:]))[:, None, None]
    rows, columns = ((steps * sides // GRID_SIDE + offsets) % sides).unbind()
    key = slice(None), rows[:, :, None], columns[:, None, :]
    if values.dtype in SIGNED_DTYPES:  # PyTorch has no indexing kernels for these
        samples = values.view(SIGNED_DTYPES[values.dtype])[key].view(values.dtype)
    else:
        samples = values[key]
    return samples.flatten(2).cpu().float()


def is_valid(values: Tensor) -> Tensor:
    """Return where float `values` are neither NaN, infinite nor above `MAX_MAGNITUDE`."""
    return values.abs() < MAX_MAGNITUDE


def compute_quantiles(values: Tensor, mask: Tensor, quantiles: Sequence[float]) -> Tensor:
    """Return `[R,Q]`: `quantiles` of each row of `values [R,N]` where `mask` is set, or 0 if it is empty."""
    values, counts = values.where(mask, math.inf), mask.sum(1, keepdim=True)
    if torch.compiler.is_exporting():
        values = values.sort(1).values
    else:  # NumPy's sort is vectorized, and over ten times faster
        values = torch.from_numpy(np.sort(values.numpy(), 1))
    indices = ((counts - 1).clamp(min=0) * torch.tensor(quantiles)).long()
    return values.gather(1, indices).where(counts > 0, 0)


def compute_extremes(values: Tensor) -> Tensor:
    """Return `[2]` on the CPU: the minimum and maximum of `values [C,H,W]`, with missing values as 0."""
    strips = [slice(None)] if torch.compiler.is_exporting() else split_rows(*values.shape[1:])
    extremes = [torch.stack([-x.min(), x.max()]) for x in (_zero_missing(values[:, rows]) for rows in strips)]
    return torch.stack(extremes).amax(0).cpu() * torch.tensor([-1.0, 1.0])


def compute_robust_maximum(values: Tensor) -> float:
    """Return the largest magnitude in `values [C,H,W]` that a diagonal neighbor reaches too."""
    if min(values.shape[1:]) == 1:
        return compute_extremes(values).abs().max().item()
    row_ranges = split_rows(values.shape[1] - 1, values.shape[2])
    strips = (_zero_missing(values[:, rows.start : rows.stop + 1]).abs_() for rows in row_ranges)
    return max(torch.minimum(x[:, 1:, 1:], x[:, :-1, :-1]).max().item() for x in strips)


def _zero_missing(values: Tensor) -> Tensor:
    pixels = values.float()
    return pixels.where(is_valid(pixels), 0) if values.is_floating_point() else pixels


def measure_statistics(samples: Tensor, values: Tensor) -> ImageStatistics:
    """Return the statistics of the image `values`, from `samples` of its selected channels."""
    samples = _zero_missing(samples)
    pixels, neighbors = samples.unbind(1)
    magnitudes = torch.minimum(pixels.abs(), neighbors.abs()).amax(0)  # the minimum removes hot pixels
    differences = (pixels - neighbors).abs().amax(0)
    quantiles = compute_quantiles(
        torch.stack([magnitudes, differences]), (magnitudes > 0).expand(2, -1), (0.5, PEAK_QUANTILE)
    )
    if torch.compiler.is_exporting() or not quantiles[0, 0]:  # the grid can miss small objects on black
        maximum = compute_extremes(values).abs().max()
        quantiles = torch.stack([quantiles[0].where(quantiles[0, 0] > 0, maximum), quantiles[1]])
        samples = torch.cat([samples.flatten(), maximum[None]])
    median, peak = quantiles[0].unbind()
    noise = torch.maximum(quantiles[1, 0], MIN_RELATIVE_NOISE * median)
    is_integral = (samples - samples.round()).abs().max() == 0
    if values.is_floating_point():  # a float image of only 0 and 1 is black and white
        is_integral = is_integral & (samples.abs().max() > 1)
    return ImageStatistics(torch.stack([median, peak, noise]), is_integral)


@lru_cache
def _list_level_costs(run_level: float) -> tuple[list[float], list[float]]:
    """Return the candidate white levels and the prior cost of each."""
    costs = {level: WHITE_LEVEL_COSTS.get(level, OTHER_LEVEL_COST) for level in WHITE_LEVELS} | {run_level: 0}
    return list(costs), list(costs.values())


def estimate_white_level(statistics: ImageStatistics, config: Config) -> Tensor:
    """Return the 0-d white level at which `statistics` best match `config.intensity_statistics`."""
    run_level = config.intensity_range[1]
    if not config.intensity_statistics:
        return torch.tensor(float(run_level))
    candidates, prior_costs = map(torch.tensor, _list_level_costs(run_level))
    low, high = torch.tensor(config.intensity_statistics).view(2, 3).log2().unbind()
    octaves = (statistics.levels.clamp(min=1e-20) / candidates[:, None]).log2()  # [candidates,3]
    costs = prior_costs + torch.maximum(low - octaves, octaves - high).clamp(0.0, MAX_MISMATCH).sum(1)

    median, peak, _ = statistics.levels.unbind()
    # Amplifying an empty image would fill it with objects. Fractions up to 1 are rescaled in any case.
    is_too_noisy = octaves[:, 2] > high[2] + AMPLIFICATION_TOLERANCE
    lacks_objects = (octaves[:, 1] < low[1] - AMPLIFICATION_TOLERANCE) & (prior_costs == OTHER_LEVEL_COST)
    is_excluded = (
        ((is_too_noisy | lacks_objects) & (candidates < run_level) & (candidates != 1))
        | (median > candidates)
        | ((peak <= run_level) & (candidates > run_level) & ~(statistics.is_integral & (candidates <= 255)))
        | (statistics.is_integral & (candidates < (16 if run_level > 255 else 255)))
    )
    best = (costs + EXCLUSION_COST * is_excluded).argmin(0, keepdim=True)
    return candidates[best][0].where(median > 0, run_level)


def select_white_level(maximum: float, is_integral: bool) -> float:
    """Return the white level of training images whose largest magnitude is `maximum`."""
    lower_bound = max(maximum, 255 if is_integral else 0 if 0 < maximum < 1 / 256 else 1)
    return min((level for level in WHITE_LEVELS if level >= lower_bound), default=WHITE_LEVELS[-1])
