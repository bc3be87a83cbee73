"""Training batches by step: normalized float32 for a CPU, and packed with static shapes for a GPU."""

import numpy as np
import torch

from cpseg_fast import _native
from cpseg_fast.checks import KERNEL_FLOAT_DTYPES
from cpseg_fast.config import Config
from cpseg_fast.data.augmentation import Augmenter, Sample, compute_canvas_size
from cpseg_fast.data.buckets import ShapeBuckets
from cpseg_fast.data.dataset import Dataset
from cpseg_fast.data.packing import PackedBatch, pack_batch
from cpseg_fast.data.pasting import Paster, View
from cpseg_fast.data.pool import ImagePool
from cpseg_fast.models.batch import Batch


class BatchSource[T](torch.utils.data.Dataset[T]):
    """`source[step]` is a function of the constructor's arguments and `step`, which makes resuming exact."""

    compact_pixels = False  # whether samples keep the dtype of their files

    def __init__(
        self, dataset: Dataset, config: Config, rank: int = 0, world_size: int = 1, worker_count: int = 0
    ) -> None:
        self.config, self.rank, self.world_size, self.worker_count = config, rank, world_size, worker_count
        self.augmenter = Augmenter(dataset, config)
        self.paster = Paster(self.augmenter) if config.paste_count else None
        self.pool = ImagePool(dataset, config, rank, world_size, worker_count, compact=self.compact_pixels)

    def draw_samples(self, step: int) -> list[Sample]:
        """Return the augmented images of this rank's batch at `step`."""
        batch_size = self.config.batch_size
        rng = np.random.default_rng([self.config.seed, 0, (step * self.world_size + self.rank) * batch_size])
        samples = [
            self.augmenter.augment_image(*self.pool.get_image(step, i), rng) for i in range(batch_size)
        ]
        if not self.paster:
            return samples
        views = [View(sample, self.augmenter.dataset) for sample in samples]
        donor_indices = rng.integers(batch_size, size=(batch_size, self.config.paste_count))
        return [
            self.paster.paste_objects(view, [views[index] for index in indices], rng).sample
            for view, indices in zip(views, donor_indices, strict=True)
        ]


class Batches(BatchSource[Batch]):
    """Batches that are normalized on the host and have no padding objects."""

    def __getitem__(self, step: int) -> Batch:
        samples = self.draw_samples(step)
        return self.build_batch(samples, *compute_canvas_size(samples))

    def build_batch(self, samples: list[Sample], height: int, width: int) -> Batch:
        """Normalize `samples` and pad them to `height` x `width`."""
        shape = len(samples), self.config.channel_count, height, width
        for sample in samples:
            channel_count, rows, columns = sample.pixels.shape
            assert channel_count in (1, shape[1]) and rows <= height and columns <= width
            assert sample.pixels.dtype in KERNEL_FLOAT_DTYPES
        images = torch.empty(shape, dtype=torch.float32, memory_format=torch.channels_last)
        mean, std = np.array([self.config.pixel_mean, self.config.pixel_std], np.float32)
        scales = np.array([[sample.gain] for sample in samples], np.float32) / std
        assert scales.shape == shape[:2]
        _native.cpu.normalize_samples([sample.pixels for sample in samples], scales, mean / std, images)
        return Batch(images, *self.augmenter.transform_annotations(samples))


class PackedBatches(BatchSource[PackedBatch]):
    """The same samples as `Batches`, each batch in one buffer whose shape is one of a few buckets."""

    compact_pixels = True

    def __init__(
        self, dataset: Dataset, config: Config, rank: int = 0, world_size: int = 1, worker_count: int = 0
    ) -> None:
        super().__init__(dataset, config, rank, world_size, worker_count)
        self.buckets = ShapeBuckets(dataset, config)

    def __getitem__(self, step: int) -> PackedBatch:
        samples = self.draw_samples(step)
        annotations = self.augmenter.transform_annotations(samples)
        shape = self.buckets.select_shape(samples, annotations.polygons)
        return pack_batch(samples, annotations, shape, self.config)
