"""Training batches on a CPU for a model with a frozen encoder, whose features are cached."""

import math

import numpy as np
import torch

from cpseg_fast.config import Config
from cpseg_fast.data.augmentation import Sample
from cpseg_fast.data.batches import Batches
from cpseg_fast.data.dataset import Dataset
from cpseg_fast.data.images import normalize_image
from cpseg_fast.data.pasting import View
from cpseg_fast.data.pool import CACHE_BYTES
from cpseg_fast.models.batch import Batch
from cpseg_fast.models.encoder import ENCODER_STRIDE, FrozenEncoder

USES_PER_VIEW = 24  # on average, before a view is replaced
GROUP_LENGTH = 4  # views that are encoded together, which takes 30% less time than one by one


class EncodedBatches(Batches):
    """Batches drawn from a sliding window of views. As in `Batches`, they depend only on the step.

    The views form an endless sequence of shuffled passes over the images, and hold float16 values. The first
    round draws the window's views in order. Each later round draws as many samples, in proportion to their
    images' weights. From round `USES_PER_VIEW` on, the window advances by `1 / USES_PER_VIEW` of its length
    in each round. A view is encoded, with the rest of its group, when it is first needed.
    """

    def __init__(
        self, dataset: Dataset, config: Config, encoder: FrozenEncoder, rank: int = 0, world_size: int = 1
    ) -> None:
        super().__init__(dataset, config, rank, world_size)
        self.encoder, self.image_weights = encoder, _compute_image_weights(dataset, config)
        input_sizes = dataset.compute_input_sizes(config)
        view_sizes = input_sizes * config.zoom
        max_area = (view_sizes.clip(max=config.crop) if config.crop else view_sizes).prod(1).max()
        value_count = max_area * (config.channel_count + encoder.channel_count / ENCODER_STRIDE**2)
        capacity = int(CACHE_BYTES / (torch.float16.itemsize * value_count))
        view_count = config.encoder_views or len(dataset)
        length = max(1, min(capacity, math.ceil(view_count / world_size)))
        self.group_length = min(GROUP_LENGTH, length)

        is_augmented = (config.flips, config.zoom, config.gain) != ("none", 1, 1)
        is_augmented |= 0 < config.crop < input_sizes.max()
        # Further views would then repeat the window's.
        self.is_complete = not is_augmented and length * world_size >= len(dataset)
        self.window_length = length - length % self.group_length
        if self.is_complete:
            self.window_length = math.ceil(len(dataset) / world_size)
        object_counts = np.bincount(dataset.image_index.numpy(), minlength=len(dataset))
        self.donor_weights = self.image_weights * np.sqrt(object_counts)
        self._views: dict[int, View] = {}
        self._round_index, self._window_start = -1, 0
        self._round_offsets, self._cumulative_donor_weights = np.arange(0), np.zeros(0)
        self._epoch, self._epoch_order = -1, np.arange(0)

    def __getitem__(self, step: int) -> Batch:
        batch_size = self.config.batch_size
        views = [self._draw_view(step * batch_size + index) for index in range(batch_size)]
        samples = [view.sample for view in views]
        size = np.max([sample.pixels.shape[1:] for sample in samples], 0)
        rows, columns = (math.ceil(side / ENCODER_STRIDE) for side in size)
        batch = self.build_batch(samples, rows * ENCODER_STRIDE, columns * ENCODER_STRIDE)
        features = torch.zeros(batch_size, rows, columns, self.encoder.channel_count).permute(0, 3, 1, 2)
        for canvas, view in zip(features, views, strict=True):
            assert view.features is not None
            canvas[:, : view.features.shape[1], : view.features.shape[2]] = view.features
        return batch._replace(encoder_features=features)

    def _draw_view(self, position: int) -> View:
        round_index, offset = divmod(position, self.window_length)
        if round_index != self._round_index:
            self._start_round(round_index)
        view = self._get_view(self._window_start + int(self._round_offsets[offset]))
        if not self.paster:
            return view
        # The first round takes donors only from the views that are already encoded.
        rng = np.random.default_rng([self.config.seed, 5, position, self.rank])
        cumulative = self._cumulative_donor_weights[: position + 1]
        offsets = cumulative.searchsorted(rng.random(self.config.paste_count) * cumulative[-1])
        donors = [self._get_view(self._window_start + offset) for offset in offsets.tolist()]
        return self.paster.paste_objects(view, donors, rng)

    def _get_view(self, view_index: int) -> View:
        if view_index not in self._views:
            first = view_index - view_index % self.group_length
            end = min(first + self.group_length, self._window_start + self.window_length)
            self._encode_views(range(first, end))
        return self._views[view_index]

    def _start_round(self, round_index: int) -> None:
        length = self.window_length
        start = 0 if self.is_complete else max(0, round_index - USES_PER_VIEW) * length // USES_PER_VIEW
        start -= start % self.group_length
        self._views = {index: view for index, view in self._views.items() if index >= start}
        image_indices = [self._get_image_index(index) for index in range(start, start + length)]
        weights = self.image_weights[image_indices]
        rng = np.random.default_rng([self.config.seed, 2, round_index, self.rank])
        # Systematic sampling draws each view its expected number of times, rounded up or down.
        positions = (np.arange(length) + rng.random()) * (weights.sum() / length)
        drawn = weights.cumsum().searchsorted(positions).clip(max=length - 1)
        self._round_index, self._window_start = round_index, start
        self._round_offsets = rng.permutation(drawn) if round_index else np.arange(length)
        self._cumulative_donor_weights = self.donor_weights[image_indices].cumsum()

    def _get_image_index(self, view_index: int) -> int:
        epoch, offset = divmod(view_index * self.world_size + self.rank, len(self.image_weights))
        if epoch != self._epoch:  # images with rare classes tend to come first, in case the run ends early
            keys = np.random.default_rng([self.config.seed, 3, epoch]).exponential(1 / self.image_weights**2)
            self._epoch, self._epoch_order = epoch, keys.argsort()
        return int(self._epoch_order[offset])

    def _augment_view(self, view_index: int) -> Sample:
        rng = np.random.default_rng([self.config.seed, 4, view_index, self.rank])
        image_index, pixels = self.pool.read_usable_image(self._get_image_index(view_index))
        return self.augmenter.augment_image(image_index, pixels, rng)

    @torch.no_grad()
    def _encode_views(self, view_indices: range) -> None:
        samples = {index: self._augment_view(index) for index in view_indices}
        for size in {sample.pixels.shape[1:] for sample in samples.values()}:
            group = {index: sample for index, sample in samples.items() if sample.pixels.shape[1:] == size}
            images = [normalize_image(sample.pixels * sample.gain, self.config) for sample in group.values()]
            with torch.autocast("cpu", enabled=self.config.precision == "bfloat16"):
                outputs = self.encoder(torch.stack([image.expand(3, -1, -1) for image in images]))
            for (index, sample), output in zip(group.items(), outputs, strict=True):
                features = output.permute(1, 2, 0).to(torch.float16, memory_format=torch.contiguous_format)
                self._views[index] = View(
                    sample._replace(pixels=sample.pixels.half()),
                    self.augmenter.dataset,
                    features.permute(2, 0, 1),
                )


def _compute_image_weights(dataset: Dataset, config: Config) -> np.ndarray:
    """Return [I]: repeat factors, from the rarest class of each image."""
    pairs = np.unique(dataset.image_index.numpy() * len(dataset.classes) + dataset.labels.numpy())
    image_index, labels = np.divmod(pairs, len(dataset.classes))
    image_counts = np.bincount(labels)
    weights = np.ones(len(dataset))
    np.maximum.at(weights, image_index, (image_counts.max() / image_counts[labels]) ** config.class_balance)
    return weights
