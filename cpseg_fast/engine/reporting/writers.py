"""Encodes one image's prediction in the formats of `predict`."""

import io
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor

from cpseg_fast.engine.inference.loading import ImageFile
from cpseg_fast.engine.inference.prediction import Prediction
from cpseg_fast.engine.outputs.atomic import open_atomic
from cpseg_fast.engine.reporting.overlays import draw_overlay
from cpseg_fast.engine.reporting.results import (
    RESULTS_FILE,
    describe_source,
    encode_results,
    format_image_error,
)
from cpseg_fast.engine.reporting.spreadsheets import (
    COUNTS_FILE,
    OBJECTS_FILE,
    encode_measurements,
    escape_text,
)
from cpseg_fast.engine.reporting.vector_formats import CHUNK_SIZE, encode_geojson, encode_yolo

OVERLAY_SUFFIX = ".overlay.png"
LABELS_SUFFIX = ".labels.tif"
# The formats whose files cover all images, and those that have a file for each image.
SHARED_FILES = {"coco": [RESULTS_FILE], "csv": [OBJECTS_FILE, COUNTS_FILE]}
SUFFIXES = {"labels": LABELS_SUFFIX, "geojson": ".geojson", "yolo": ".txt", "overlay": OVERLAY_SUFFIX}


@dataclass
class EncodedImage:
    """Everything that is written for one image. It is small enough to send to another process."""

    index: int
    records: dict[str, bytes] | None = None  # by name of a shared file; None if the image has no results
    files: dict[str, bytes] = field(default_factory=dict)  # by suffix
    error: str | None = None
    channel_count: int = 0
    detection_count: int = 0
    exceeded_limits: tuple[str, ...] = ()


@dataclass(frozen=True)
class PredictionEncoder:
    """Encodes the predictions of `files`. An image's id is its index plus 1."""

    files: Sequence[ImageFile]
    formats: Collection[str]  # keys of `SHARED_FILES` and `SUFFIXES`
    classes: Sequence[str]
    category_ids: Sequence[int | str]
    channels: Sequence[int]  # shown in overlays

    def encode_image(self, index: int, result: tuple[Tensor, Prediction] | Exception) -> EncodedImage:
        """Encode an item of `Predictor.stream_predictions`. An error keeps the formats that precede it."""
        encoded = EncodedImage(index)
        try:
            if isinstance(result, Exception):
                raise result
            image, prediction = result
            encoded.records = self._encode_records(index, image, prediction)
            encoded.channel_count, encoded.detection_count = len(image), len(prediction)
            encoded.exceeded_limits = prediction.exceeded_limits
            for name, suffix in SUFFIXES.items():
                if name in self.formats:
                    encoded.files[suffix] = self._encode_file(name, image, prediction)
        except Exception as error:
            encoded.error = format_image_error(self.files[index].path, error)
            error.__traceback__ = None  # breaks a reference cycle that includes the image
        return encoded

    def _encode_records(self, index: int, image: Tensor, prediction: Prediction) -> dict[str, bytes]:
        file, records = self.files[index], {}
        if "coco" in self.formats:
            source = describe_source(file.path, file.frame)
            chunks = (
                prediction[start : start + CHUNK_SIZE] for start in range(0, len(prediction), CHUNK_SIZE)
            )
            records[RESULTS_FILE] = encode_results(
                {**source, "category": self.classes[label], **result}
                for chunk in chunks
                for label, result in zip(
                    chunk.labels.tolist(), chunk.to_coco(index + 1, self.category_ids), strict=True
                )
            )
        if "csv" in self.formats:
            image_cells = index + 1, escape_text(str(file.path)), file.frame or 0
            records |= encode_measurements(image_cells, image, prediction, self.classes)
        return records

    def _encode_file(self, name: str, image: Tensor, prediction: Prediction) -> bytes:
        match name:
            case "labels":
                return encode_label_image(prediction)
            case "geojson":
                return encode_geojson(prediction, self.classes)
            case "yolo":
                return encode_yolo(prediction)
        return encode_overlay(image, prediction, self.classes, self.channels)


def encode_label_image(prediction: Prediction) -> bytes:
    """Return a Deflate-compressed TIFF: uint16, or uint32 for more than 65,535 objects."""
    import tifffile

    labels, file = prediction.to_label_image().numpy(), io.BytesIO()
    labels = labels.astype(np.uint16) if len(prediction) < 1 << 16 else labels.view(np.uint32)
    tifffile.imwrite(file, labels, photometric="minisblack", compression="zlib", compressionargs={"level": 1})
    return file.getvalue()


def encode_overlay(
    image: Tensor, prediction: Prediction, classes: Sequence[str], channels: Sequence[int] = ()
) -> bytes:
    """Return a PNG of `image`, a result of `decode_image`, with every detection."""
    import imagecodecs

    pixels = np.asarray(_draw_prediction(image, prediction, classes, channels))
    # Pillow tries several filters on each row, which takes four times as long and gives no smaller a file.
    return bytes(imagecodecs.png_encode(pixels, level=1, filter=imagecodecs.PNG.FILTER.UP))


def write_overlay(
    path: Path, image: Tensor, prediction: Prediction, classes: Sequence[str], channels: Sequence[int] = ()
) -> None:
    """Atomically write the image of `encode_overlay`. Training needs no imagecodecs for its few samples."""
    with open_atomic(path) as file:
        _draw_prediction(image, prediction, classes, channels).save(file, "PNG", compress_level=1)


def _draw_prediction(
    image: Tensor, prediction: Prediction, classes: Sequence[str], channels: Sequence[int]
) -> Image.Image:
    rows = zip(prediction.labels.tolist(), prediction.scores.tolist(), strict=True)
    captions = [f"{classes[label]} {score:.2f}" for label, score in rows] if len(classes) > 1 else None
    return draw_overlay(image, prediction.masks, captions, channels)
