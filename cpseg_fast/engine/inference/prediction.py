"""The result of predicting one image."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cpseg_fast import RLE, _native
from cpseg_fast.data.images import ImageLike, decode_image
from cpseg_fast.structures.ragged import Index

type CocoResult = dict[str, Any]


@dataclass(frozen=True)
class Prediction:
    """The N objects detected in an image, in descending score order. No mask is empty.

    All tensors are on the CPU, and all coordinates are pixels of the original image. `len` gives N.

    Attributes:
        masks: N masks of the image's size.
        scores: Float32 `[N]`, from 0 to 1.
        labels: Int64 `[N]`, indices into `Predictor.classes`.
        boxes: Float32 `[N,4]`: the masks' bounding boxes as `(x0, y0, x1, y1)`.
        exceeded_limits: Those of `"max_candidates"` and `"max_detections"` that dropped detections, and
            `"tile_size"` if an object larger than a tile was cut.

    Example:
        >>> prediction = cpseg_fast.load(run_directory).predict(np.zeros((48, 64), np.uint8))
        >>> prediction.masks.size, prediction.boxes.shape == (len(prediction), 4)
        ((48, 64), True)
    """

    masks: RLE
    scores: Tensor
    labels: Tensor
    boxes: Tensor
    exceeded_limits: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, index: Index) -> "Prediction":
        """Select objects.

        Args:
            index: An integer, a slice, a sequence or tensor of indices, or a bool mask `[N]`.

        Returns:
            A `Prediction` with a copy of the selected objects in the order of `index`; one for an integer.

        Raises:
            IndexError: An index is out of range.

        Example:
            >>> prediction = cpseg_fast.load(run_directory).predict(np.zeros((48, 64), np.uint8))
            >>> bool((prediction[prediction.scores > 0.9].scores > 0.9).all())
            True
        """
        index = index.cpu().numpy() if isinstance(index, Tensor) else index
        rows = torch.from_numpy(np.array(np.arange(len(self))[index], ndmin=1))
        return Prediction(
            self.masks[rows], self.scores[rows], self.labels[rows], self.boxes[rows], self.exceeded_limits
        )

    def to_label_image(self) -> Tensor:
        """Draw all objects into one image.

        Returns:
            Int32 `[H,W]`. Background is 0 and object n is n + 1. Where objects overlap, the first wins.

        Example:
            >>> cpseg_fast.load(run_directory).predict(np.zeros((48, 64), np.uint8)).to_label_image().shape
            torch.Size([48, 64])
        """
        return self.masks.to_label_image()

    def measure_objects(self, image: ImageLike | None = None) -> dict[str, Tensor]:
        """Measure each object's whole mask, including the pixels that it shares with other objects.

        Args:
            image: An image of the masks' size, of any type that `Predictor.predict` takes. Its channels and
                dtype need not be those that the model read.

        Returns:
            `area`, int64 `[N]` in pixels, and `centroid_x` and `centroid_y`, float64 `[N]`, for which the
            center of pixel (0, 0) is (0.5, 0.5). With `image`, also `mean_intensity`, float64 `[N,C]` in the
            image's own units. It omits NaN and infinite pixels, and is NaN if no pixel remains.

        Raises:
            TypeError: `image` is not an image.
            ValueError: `image` cannot be decoded or has another size.

        Example:
            >>> from cpseg_fast.engine.predict import Prediction
            >>> masks = cpseg_fast.encode_rle(torch.tensor([[[False, True, True]]]))
            >>> prediction = Prediction(masks, torch.tensor([0.5]), torch.tensor([0]), masks.boxes())
            >>> measurements = prediction.measure_objects(np.array([[0, 300, 400]], np.uint16))
            >>> {name: values.tolist() for name, values in measurements.items()}
            {'area': [2], 'centroid_x': [2.0], 'centroid_y': [0.5], 'mean_intensity': [[350.0]]}
        """
        centroid_x, centroid_y = _native.cpu.rle_centroids(self.masks).view(-1, 2).T.contiguous()
        measurements = {"area": self.masks.areas(), "centroid_x": centroid_x, "centroid_y": centroid_y}
        if image is None:
            return measurements
        values = decode_image(image).cpu()
        if values.shape[1:] != self.masks.size:
            raise ValueError(
                f"image must have the masks' size {self.masks.size}, not {tuple(values.shape[1:])}"
            )
        pixels = (values.float() if values.is_floating_point() and values.itemsize < 4 else values).numpy()
        means = _native.cpu.rle_mean_intensities(self.masks, pixels, pixels.dtype.kind, pixels.itemsize)
        return measurements | {"mean_intensity": means.view(len(self), len(pixels))}

    def to_coco(self, image_id: int | str, category_ids: Sequence[int | str | None]) -> list[CocoResult]:
        """Convert to COCO's results format.

        Args:
            image_id: The `image_id` of every result.
            category_ids: The `category_id` of each label. Objects whose entry is None are omitted.

        Returns:
            A JSON-serializable dict for each object, with `image_id`, `category_id`, `score`, `bbox` as
            `[x, y, width, height]`, and `segmentation` as compressed RLE.

        Raises:
            IndexError: `category_ids` has no entry for a label.

        Example:
            >>> from cpseg_fast.engine.predict import Prediction
            >>> masks = cpseg_fast.encode_rle(torch.ones(1, 2, 3, dtype=torch.bool))
            >>> prediction = Prediction(masks, torch.tensor([0.5]), torch.tensor([0]), masks.boxes())
            >>> prediction.to_coco(7, [1])
            [{'image_id': 7, 'category_id': 1, 'score': 0.5, 'bbox': [0.0, 0.0, 3.0, 2.0],
              'segmentation': {'size': [2, 3], 'counts': '06'}}]
        """
        corners = self.boxes.numpy()
        boxes = np.concatenate([corners[:, :2], corners[:, 2:] - corners[:, :2]], 1)
        rows = zip(
            self.labels.tolist(), self.scores.tolist(), boxes.tolist(), self.masks.to_coco(), strict=True
        )
        return [
            {"image_id": image_id, "category_id": category, "score": score, "bbox": box, "segmentation": mask}
            for label, score, box, mask in rows
            if (category := category_ids[label]) is not None
        ]
