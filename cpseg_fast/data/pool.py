"""Selects the source image of each training sample, and caches decoded images."""

import sys

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from cpseg_fast.config import Config
from cpseg_fast.data.channels import ChannelSelection
from cpseg_fast.data.dataset import Dataset
from cpseg_fast.data.images import compute_input_size, convert_and_resize, resize_image
from cpseg_fast.data.intensity import convert_to_compact, measure_image

CACHE_BYTES = 2 << 30  # for decoded images in the training process; each worker has a quarter of this
MAX_VALUE_BYTES = 4  # float32
MAX_CONSECUTIVE_FAILURES = 100
CROP_COVERAGE = 0.25  # the total area of the crops from one decoding of a large image, as a fraction of it


class ImagePool:
    """Iterates over the images in shuffled epochs. The order depends only on the arguments and the step.

    Decoding a large image takes much longer than training on one crop of it. If such images do not all fit
    in the cache, samples cycle through `slot_count` slots, and each image yields `crops_per_image` samples
    before the next one replaces it. With `compact`, pixels are those of `convert_to_compact`.

    An image that cannot be used is reported once, and the next usable image replaces it.
    """

    def __init__(
        self,
        dataset: Dataset,
        config: Config,
        rank: int,
        world_size: int,
        worker_count: int,
        *,
        compact: bool = False,
    ) -> None:
        self.dataset, self.config, self.compact = dataset, config, compact
        self.rank, self.world_size, self.lane_count = rank, world_size, max(1, worker_count)
        self._free_bytes = CACHE_BYTES // (4 if worker_count else 1)

        input_areas = dataset.compute_input_sizes(config).prod(1)
        mean_area = np.minimum(input_areas, dataset.sizes.prod(1)).mean()
        capacity = int(self._free_bytes / (MAX_VALUE_BYTES * config.channel_count * mean_area))
        self.slot_count = max(1, min(capacity, len(dataset)))
        self.crops_per_image = 1
        if config.crop and capacity < len(dataset):
            median_area = np.median(input_areas)
            self.crops_per_image = max(1, int(CROP_COVERAGE * median_area / config.crop**2))

        # Keyed by slot, or by image index if `crops_per_image` is 1.
        self._cache: dict[int, tuple[int, tuple[int, Tensor]]] = {}
        self._reported_indices: set[int] = set()
        self._epoch, self._epoch_order = -1, np.arange(0)

    def get_image(self, step: int, sample_index: int) -> tuple[int, Tensor]:
        """Return the image index of a sample, and its pixels, downscaled to at most the input size."""
        batch_size = self.config.batch_size
        lane_step, lane = divmod(step, self.lane_count)  # DataLoader assigns steps to workers round-robin
        lane_sample = lane_step * batch_size + sample_index
        oldest, slot = lane_sample // self.crops_per_image, lane_sample % self.slot_count
        source_step, source_sample = divmod(oldest + (slot - oldest) % self.slot_count, batch_size)
        source_batch = (source_step * self.lane_count + lane) * self.world_size + self.rank
        image_index = self._get_shuffled_index(source_batch * batch_size + source_sample)

        key = slot if self.crops_per_image > 1 else image_index
        if key in self._cache and self._cache[key][0] == image_index:
            return self._cache[key][1]
        image = self.read_usable_image(image_index)
        if self.crops_per_image > 1 or self._free_bytes > 0:
            self._cache[key] = image_index, image
            self._free_bytes -= image[1].untyped_storage().nbytes()
        return image

    def read_usable_image(self, first_index: int) -> tuple[int, Tensor]:
        """Like `get_image`, without caching: the first usable image from index `first_index` on."""
        errors = []
        for offset in range(min(len(self.dataset), MAX_CONSECUTIVE_FAILURES)):
            image_index = (first_index + offset) % len(self.dataset)
            try:
                return image_index, self._read_image(image_index)
            except ValueError as error:
                errors.append(str(error))
                if image_index not in self._reported_indices:
                    self._reported_indices.add(image_index)
                    tqdm.write(f"Skipping a training image: {error}", sys.stderr)
        raise ValueError(f"{len(errors)} training images in a row cannot be used; the first: {errors[0]}")

    def _read_image(self, image_index: int) -> Tensor:
        values, size = self.dataset.decode_image(image_index), self.dataset.get_image_size(image_index)
        try:
            mapping = measure_image(values, self.config)
        except ValueError as error:
            raise ValueError(f"{self.dataset.paths[image_index]}: {error}") from error
        if mapping.is_rescaling(values) and len(values) == 3 and _is_gray(values):
            values, mapping = values[:1], mapping._replace(channels=ChannelSelection((0,)))
        size = min(size, compute_input_size(size, self.config))
        if self.compact:
            return resize_image(convert_to_compact(values, mapping).contiguous(), size)
        return convert_and_resize(values, mapping, size)

    def _get_shuffled_index(self, position: int) -> int:
        epoch, offset = divmod(position, len(self.dataset))
        if epoch != self._epoch:
            rng = np.random.default_rng([self.config.seed, 1, epoch])
            self._epoch, self._epoch_order = epoch, rng.permutation(len(self.dataset))
        return int(self._epoch_order[offset])


def _is_gray(values: Tensor) -> bool:
    """Return whether the three channels are equal, in which case augmenting one of them is enough."""
    return all(torch.equal(part[0], part[i]) for part in (values[:, ::16], values) for i in (1, 2))
