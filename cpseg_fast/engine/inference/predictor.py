"""Prediction from Python."""

import os
import traceback
import warnings
from collections.abc import Generator, Iterable, Sequence
from contextlib import AbstractContextManager, closing
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from numpy.typing import ArrayLike
from PIL import Image
from torch import Tensor

from cpseg_fast import RLE
from cpseg_fast.checks import validate_int
from cpseg_fast.data.images import ImageLike, decode_image
from cpseg_fast.engine.inference.batching import MAX_BATCH_PIXELS, group_stackable, split_into_chunks
from cpseg_fast.engine.inference.detector import Detector
from cpseg_fast.engine.inference.loading import ImageSource, load_images
from cpseg_fast.engine.inference.overlaps import find_primary_detections
from cpseg_fast.engine.inference.prediction import Prediction
from cpseg_fast.engine.inference.refinement import refine_masks
from cpseg_fast.engine.inference.stitching import select_detections
from cpseg_fast.engine.inference.tiles import MIN_TILE_SIZE, TileLayout
from cpseg_fast.engine.run import Run, get_run_paths
from cpseg_fast.engine.training.distributed import select_device, use_device
from cpseg_fast.models import Model

MAX_IO_THREADS = 8
CPU_ENCODER_BATCH_SIZE = 4  # one image has too few tokens to amortize reading a ViT's weights
RESIZE_SETTINGS = ("scale", "short_side", "long_side")


class Predictor:
    """A trained model and its classes, as returned by `cpseg_fast.load`.

    Attributes:
        model: The network, in evaluation mode.
        classes: The class names, which `Prediction.labels` index.
        category_ids: The id of each class in the training annotations.
        device: The device on which the model runs.
        seconds: The wall time of each stage of prediction, summed over all calls.

    Example:
        >>> predictor = cpseg_fast.load(run_directory, "cpu", score_threshold=0.3)
        >>> predictor.device, len(predictor.classes) == len(predictor.category_ids)
        (device(type='cpu'), True)
    """

    def __init__(self, model: Model, run: Run, tile_size: int | None = None) -> None:
        self.model, self.classes, self.category_ids = model, run.classes, run.category_ids
        self._run_directory, self._calibration = run.directory, run.calibration
        if tile_size is not None:
            tile_size = validate_int("tile_size", tile_size, MIN_TILE_SIZE, 1 << 20)
        layout = TileLayout.from_model(model, run.calibration.object_length, tile_size)
        has_fixed_side = model.config.short_side or model.config.long_side
        self.detector = Detector(model, layout, run.calibration.image_scales if has_fixed_side else [])
        self.device, self.seconds = self.detector.device, self.detector.seconds

    @classmethod
    def open(
        cls,
        run_directory: str | PathLike[str],
        device: str | torch.device | None,
        *,
        tile_size: int | None = None,
        **settings: Any,
    ) -> "Predictor":
        """Internal: the implementation of `cpseg_fast.load`."""
        run, device = Run.open(Path(run_directory)), select_device(device)
        if "score_threshold" in settings:
            run.calibration.score_threshold = settings["score_threshold"]
        if any(settings.get(name) for name in RESIZE_SETTINGS):  # the user's resizing is not probed
            run.calibration.image_scales = []
        if settings.get("scale"):
            settings = {"short_side": 0, "long_side": 0} | settings
        with use_device(device):
            return cls(run.load_model(**settings).eval().move_to_device(device), run, tile_size)

    @property
    def score_threshold(self) -> float:
        """The score that an object must exceed: the one passed to `load`, or else the run's."""
        return self._calibration.score_threshold

    def predict(self, image: ImageLike) -> Prediction:
        """Detect the objects in one image. A large image is divided into tiles.

        Args:
            image: A path, a PIL image, an `[H,W]` or `[H,W,C]` array, or an `[H,W]` or `[C,H,W]` tensor.
                It has the channels of the training images; gray, RGB and RGBA are interchangeable.

        Returns:
            The objects that score above `score_threshold`, each with one label. If `max_candidates` or
            `max_detections` drops any, or `tile_size` cuts one, a warning names the setting.

        Raises:
            TypeError: `image` has another type.
            ValueError: `image` cannot be decoded, has another shape or is too large.

        Example:
            >>> cpseg_fast.load(run_directory).predict(np.zeros((48, 64, 3), np.uint8)).masks.size
            (48, 64)
        """
        with self.measure_stage("read"):
            values = decode_image(image, config=self.model.config)
        return _warn_about_limits(self._predict_stackable([values], None, False))[0]

    def predict_batch(
        self, images: Iterable[ImageLike], *, batch_size: int | None = None
    ) -> list[Prediction]:
        """Detect the objects in several images. The results are those of `predict`, to within rounding.

        Images of equal size share a forward pass, and threads decode files while the network runs.

        Args:
            images: Any iterable of what `predict` takes. Sizes may differ. It is consumed incrementally.
            batch_size: The most images or tiles in a forward pass. By default, as many as fit in 0.75
                megapixels on a CPU, and in 4 megapixels on a GPU, up to 256.

        Returns:
            A `Prediction` for each image, in order.

        Raises:
            TypeError: `images` is a single path or PIL image, or has an element that is not an image.
            ValueError: `batch_size` is below 1, or `predict` rejects an image. The message gives its index.

        Example:
            >>> images = [np.zeros((48, 64), np.uint8), torch.zeros(3, 32, 32)]
            >>> [result.masks.size for result in cpseg_fast.load(run_directory).predict_batch(images)]
            [(48, 64), (32, 32)]
        """
        if isinstance(images, str | PathLike | Image.Image):
            raise TypeError(
                f"images must be an iterable of images, not one {type(images).__name__}: use predict"
            )
        predictions: list[Prediction] = []
        with closing(self.stream_predictions(images, batch_size, fills_batches=True)) as results:
            for result in results:
                if isinstance(result, ValueError):
                    raise ValueError(f"images[{len(predictions)}]: {result}") from result
                if isinstance(result, Exception):
                    raise result
                predictions.append(result[1])
        return _warn_about_limits(predictions)

    def refine(self, image: ImageLike, points: ArrayLike | Tensor) -> RLE:
        """Compute a mask from each four extreme points with ExtremeNet's refiner. The detector does not run.

        Args:
            image: As for `predict`.
            points: `[4,2]` or `[N,4,2]`: an object's extreme points in any order, as `(x, y)` in pixels.

        Returns:
            One mask for `[4,2]`, or else N masks, on the CPU.

        Raises:
            ValueError: The model has no refiner, `points` has another shape, or a point lies more than
                8 pixels outside the image.

        Example:
            >>> clicks = [(30, 2), (5, 9), (30, 18), (55, 9)]
            >>> cpseg_fast.load(run_directory).refine(np.zeros((20, 60), np.uint8), clicks)
            Traceback (most recent call last):
            ValueError: the contour model has no refiner
        """
        values = decode_image(image, config=self.model.config)
        return refine_masks(
            self.detector, values, torch.as_tensor(points, dtype=torch.float32).detach().cpu()
        )

    def stream_predictions(
        self,
        sources: Iterable[ImageSource],
        batch_size: int | None = None,
        *,
        for_ap: bool = False,
        fills_batches: bool = False,
    ) -> Generator[tuple[Tensor, Prediction] | Exception]:
        """Internal: yield each source's decoded image and prediction in order, or else its error.

        With `for_ap`, a prediction has every score above `get_min_score()`, and every label of an object.
        A CPU takes one image at a time, so that an interrupt loses no other, unless `fills_batches` is set
        or the model has an encoder.
        """
        if batch_size is not None:
            batch_size = validate_int("batch_size", batch_size, 1, 1 << 20)
        config = self.model.config
        max_pixels = self.detector.get_max_batch_pixels() if fills_batches or self.device.type != "cpu" else 1
        max_count = None
        if self.device.type == "cpu" and config.encoder:
            max_pixels, max_count = MAX_BATCH_PIXELS, CPU_ENCODER_BATCH_SIZE
        with closing(load_images(sources, self.get_io_thread_count(), config)) as images:
            chunks = split_into_chunks(images, config, batch_size, max_pixels, max_count)
            while True:
                with self.measure_stage("read"):
                    chunk = next(chunks, None)
                if chunk is None:
                    return
                results: list[Any] = list(chunk)
                for group in group_stackable(chunk):
                    outcomes = self._try_predict(list(group.values()), batch_size, for_ap)
                    for index, outcome in zip(group, outcomes, strict=True):
                        results[index] = outcome
                yield from results

    def get_min_score(self) -> float:
        """Internal: return the score threshold for AP."""
        return min(self.model.config.score_threshold, self.score_threshold)

    def get_run_paths(self) -> list[Path]:
        """Internal: return the files of the model's run, which no output may replace."""
        return get_run_paths(self._run_directory)

    def get_io_thread_count(self) -> int:
        """Internal: return the size of the thread pools that read images and write results."""
        return 1 if self.device.type == "cpu" else min(MAX_IO_THREADS, os.cpu_count() or 1)

    def measure_stage(self, stage: str) -> AbstractContextManager[None]:
        """Internal: add the block's wall time to `seconds[stage]`, without synchronizing the device."""
        return self.detector.measure_stage(stage)

    def _try_predict(
        self, images: Sequence[Tensor], batch_size: int | None, for_ap: bool
    ) -> list[tuple[Tensor, Prediction] | Exception]:
        """Predict stackable `images`. After an error each is retried alone, to isolate the cause."""
        try:
            return list(zip(images, self._predict_stackable(images, batch_size, for_ap), strict=True))
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # frees the activations, in case memory ran out
            if len(images) == 1:
                return [error]
        return [self._try_predict([image], 1, for_ap)[0] for image in images]

    def _predict_stackable(
        self, images: Sequence[Tensor], batch_size: int | None, for_ap: bool
    ) -> list[Prediction]:
        threshold, predictions = self.score_threshold, []
        min_score = self.get_min_score() if for_ap else threshold
        for detections in self.detector.detect_objects(
            images, min_score=min_score, score_threshold=threshold, batch_size=batch_size
        ):
            if not for_ap and len(self.classes) > 1:
                is_primary = find_primary_detections(detections.masks, detections.labels.numpy())
                detections = detections if is_primary.all() else select_detections(detections, is_primary)
            masks, scores, labels, limits = detections
            predictions.append(Prediction(masks, scores, labels, masks.boxes(), limits))
        return predictions


def _warn_about_limits(predictions: list[Prediction]) -> list[Prediction]:
    """Issue a warning for each setting that dropped or cut detections, and return `predictions`."""
    for name in sorted({name for prediction in predictions for name in prediction.exceeded_limits}):
        effect = "cut an object" if name == "tile_size" else "dropped detections, so objects may be missing"
        message = f"{name} {effect}: pass a larger {name} to load()"
        warnings.warn(message, stacklevel=3)
    return predictions
