"""Runs a model on decoded images: whole or in tiles, at the scale that suits each."""

import copy
import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import batched

import torch
from torch import Tensor

from cpseg_fast.data.intensity import PixelMapping, measure_image
from cpseg_fast.engine.allocator import retain_inference_memory
from cpseg_fast.engine.inference.batching import MAX_BATCH_PIXELS, build_network_input, get_resize_info
from cpseg_fast.engine.inference.scales import detect_at_better_scale, find_alternative_resizing
from cpseg_fast.engine.inference.stitching import TiledImage, select_detections
from cpseg_fast.engine.inference.tiles import TileLayout
from cpseg_fast.engine.training.distributed import use_device
from cpseg_fast.models import Model, ResizeInfo
from cpseg_fast.models.base import Detections

MAX_CPU_BATCH_PIXELS = 3 << 18  # larger batches are no faster


@dataclass
class Detector:
    """`image_scales` is as in `Calibration`. `seconds` accumulates the wall time of each stage."""

    model: Model
    layout: TileLayout
    image_scales: Sequence[float]
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    def __post_init__(self) -> None:
        self.device = next(self.model.parameters()).device
        self._get_decoder = lru_cache(maxsize=2)(partial(_make_decoder, self.model))
        if self.device.type == "cpu":
            retain_inference_memory()

    def detect_objects(
        self, images: Sequence[Tensor], *, min_score: float, score_threshold: float, batch_size: int | None
    ) -> list[Detections]:
        """Return the detections above `min_score` in stackable `images`.

        Only those above `score_threshold` influence the choice of scale and of extra tiles.
        """
        config = self.model.config
        resize_info = get_resize_info(images[0], config)
        alternative = find_alternative_resizing(resize_info, self.image_scales)
        if not (alternative or self.layout.needs_tiles(resize_info)):
            return list(self._run_model(images, resize_info, min_score=min_score, batch_size=batch_size))
        results = []
        for image in images:
            tiled = self.tile_image(image, min_score, batch_size)
            if alternative:
                detections = detect_at_better_scale(tiled, alternative, score_threshold)
            else:
                detections = tiled.detect_objects(score_threshold)
            if 0 < config.max_detections < len(detections.scores):
                limits = tuple(sorted({*detections.exceeded_limits, "max_detections"}))
                detections = select_detections(detections, slice(config.max_detections))
                detections = detections._replace(exceeded_limits=limits)
            results.append(detections)
        return results

    def tile_image(self, image: Tensor, min_score: float, batch_size: int | None = None) -> TiledImage:
        """Return `image` at the run's scale. All its tiles share the intensity mapping of the whole image."""
        mapping = measure_image(image, self.model.config)
        detect = partial(self._run_model, min_score=min_score, batch_size=batch_size, mapping=mapping)
        return TiledImage(image, get_resize_info(image, self.model.config), self.layout, detect)

    def get_max_batch_pixels(self) -> int:
        return MAX_CPU_BATCH_PIXELS if self.device.type == "cpu" else MAX_BATCH_PIXELS

    @contextmanager
    def measure_stage(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[stage] += time.perf_counter() - start

    def _run_model(
        self,
        images: Sequence[Tensor],
        resize_info: ResizeInfo,
        *,
        min_score: float,
        batch_size: int | None,
        mapping: PixelMapping | None = None,
    ) -> Iterator[Detections]:
        max_pixels = self.get_max_batch_pixels()
        for batch in batched(images, batch_size or max(1, max_pixels // math.prod(resize_info.input_size))):
            yield from self._run_batch(batch, resize_info, min_score, mapping)

    @torch.no_grad()
    def _run_batch(
        self,
        images: Sequence[Tensor],
        resize_info: ResizeInfo,
        min_score: float,
        mapping: PixelMapping | None,
    ) -> list[Detections]:
        if self.model.training:
            self.model.eval()
        # A GPU runs the network while the host enqueues decoding, so the two cannot be timed separately.
        stages = ("network", "NMS and masks") if self.device.type == "cpu" else ("network and masks",) * 2
        with use_device(self.device):
            with self.measure_stage("resize"):
                mappings = None if mapping is None else [mapping] * len(images)
                network_input = build_network_input(
                    images, resize_info.input_size, self.model.config, self.device, mappings
                )
            with self.measure_stage(stages[0]):
                outputs = self.model.compute_inference_outputs(network_input)
            with self.measure_stage(stages[1]):
                return self._get_decoder(min_score).decode_batch(outputs, resize_info)


def _make_decoder(model: Model, score_threshold: float) -> Model:
    """Return a model with another threshold that shares the layers of `model`, which may be in training."""
    decoder = copy.copy(model)
    decoder.config = replace(model.config, score_threshold=score_threshold)
    return decoder
