"""The interface between the engine and a model."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from cpseg_fast import RLE
from cpseg_fast.config import Config
from cpseg_fast.models.backbone import Pyramid
from cpseg_fast.models.batch import Batch
from cpseg_fast.models.encoder import FrozenEncoder
from cpseg_fast.models.freezing import freeze_stem


@dataclass(frozen=True)
class ResizeInfo:
    """An image's original size and its size at the network's input, each as (height, width)."""

    original_size: tuple[int, int]
    input_size: tuple[int, int]

    def get_ratios(self) -> tuple[float, float]:
        """Return the original pixels per input pixel, as (x, y)."""
        return self.original_size[1] / self.input_size[1], self.original_size[0] / self.input_size[0]

    def to_original_pixels(self, points: Tensor) -> Tensor:
        """Convert [...,2] points from input pixels to original pixels."""
        # A tensor of the two ratios would become a constant in an exported graph.
        (x, y), (ratio_x, ratio_y) = points.unbind(-1), self.get_ratios()
        return torch.stack([x * ratio_x, y * ratio_y], -1)

    def get_map_scale(self, stride: int) -> tuple[float, float]:
        """Return the cells of a map with `stride` per original pixel, as (y, x)."""
        (input_height, input_width), (height, width) = self.input_size, self.original_size
        return input_height / height / stride, input_width / width / stride


class Detections(NamedTuple):
    """The objects detected in one image, in descending score order."""

    masks: RLE
    scores: Tensor
    labels: Tensor
    exceeded_limits: tuple[str, ...] = ()  # the settings that dropped detections


class ExportedTensors(NamedTuple):
    """One image's N detections before their masks: outputs of the exported graph, and inputs of its masks."""

    mask_function: str  # in `engine.onnx_graph.instance_masks`; its parameters name tensors below
    per_instance: dict[str, Tensor]  # [N,...] each
    shared: dict[str, Tensor]


class ObjectStatistics(NamedTuple):
    """The N non-crowd training objects after resizing, to which a recipe is fitted."""

    boxes: np.ndarray  # [N,4]
    image_index: np.ndarray  # [N]
    median_length: float  # of the boxes' longer sides
    class_count: int


class Model(nn.Module, ABC):
    """A segmentation method: its network, losses, decoding, recipe, export and metrics.

    `outputs` runs under autocast in training. `loss` and `decode` compute in float32.
    """

    DEFAULT_SETTINGS: ClassVar[dict[str, Any]] = {}  # overrides of Config's defaults in every recipe
    PAPER_SETTINGS: ClassVar[dict[str, Any]] = {"global_batch": True}  # more overrides, in the paper recipe
    REPORTS_BOX_AP: ClassVar[bool] = False
    max_tile_size: int = 0  # the largest side of an input at inference, in pixels; 0 for no limit

    def __init__(self, config: Config, class_count: int, strides: Collection[int] = ()) -> None:
        """Build a backbone and the pyramid levels at `strides`, or neither if `strides` is empty."""
        super().__init__()
        self.config, self.class_count = config, class_count
        if strides:
            self.pyramid = Pyramid(config, set(strides))
            if config.freeze_stem and config.pretrained:
                freeze_stem(self.pyramid, config.channel_count)

    @classmethod
    def fit_settings(cls, config: Config, statistics: ObjectStatistics) -> dict[str, Any]:
        """Return this model's overrides of a `config` that the shared rules have fitted to the data."""
        return {}

    @abstractmethod
    def outputs(self, images: Tensor) -> Any:
        """Return the network's dense outputs for [B,C,H,W] images of any size."""

    @abstractmethod
    def loss(self, outputs: Any, batch: Batch) -> dict[str, Tensor]:
        """Return weighted 0-d terms whose sum depends on every parameter, without reading any on the host."""

    @abstractmethod
    def decode(self, outputs: Any, resize_info: ResizeInfo) -> Detections:
        """Return masks of `resize_info.original_size` from the outputs for a batch of one image."""

    @abstractmethod
    def split_outputs(self, outputs: Any) -> list[Any]:
        """Return the outputs of a batch as one batch of size 1 for each image."""

    @abstractmethod
    def class_layers(self) -> list[nn.Module]:
        """Return the class-specific layers, which are reinitialized when the list of classes changes."""

    def decode_batch(self, outputs: Any, resize_info: ResizeInfo) -> list[Detections]:
        """Return each image's detections on the CPU, without those whose mask is empty."""
        results = []
        for image_outputs in self.split_outputs(outputs):
            masks, scores, labels, exceeded_limits = self.decode(image_outputs, resize_info)
            masks = masks.to("cpu")
            is_nonempty = masks.areas() > 0
            scores, labels = scores.cpu()[is_nonempty], labels.cpu()[is_nonempty]
            results.append(Detections(masks[is_nonempty], scores, labels, exceeded_limits))
        return results

    def get_exceeded_limits(self, *, dropped_candidates: bool, detection_count: int) -> tuple[str, ...]:
        """Return `Detections.exceeded_limits` for an image in which NMS kept `detection_count` objects."""
        is_exceeded = {
            "max_candidates": dropped_candidates,
            "max_detections": 0 < self.config.max_detections < detection_count,
        }
        return tuple(name for name in is_exceeded if is_exceeded[name])

    def decode_for_export(self, outputs: Any, resize_info: ResizeInfo) -> ExportedTensors:
        """Decode a batch of one image for the exported graph, using only ops that ONNX has."""
        raise ValueError(f"the {self.config.model} model has no ONNX export")

    def refine_masks(self, image: Tensor, points: Tensor, resize_info: ResizeInfo) -> RLE:
        """Return a mask for each four extreme `points` [N,4,2], in pixels of the [1,C,H,W] input `image`."""
        raise ValueError(f"the {self.config.model} model has no refiner")

    def compute_training_outputs(self, batch: Batch) -> Any:
        """Return the `outputs` of the images of `batch`."""
        return self.outputs(batch.images)

    def compute_inference_outputs(self, images: Tensor) -> Any:
        """Return the `outputs` of `images` for `decode_batch`, which may compute parts of them itself."""
        return self.outputs(images)

    def get_encoder(self) -> FrozenEncoder:
        """Return the frozen encoder of a model whose config has one."""
        return next(module for module in self.modules() if isinstance(module, FrozenEncoder))

    def move_to_device(self, device: torch.device) -> "Model":
        """Move to `device` in channels-last format, in which half-precision convolutions are fastest."""
        return self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return the losses of `batch`. DistributedDataParallel requires them to come from `forward`."""
        dtype = getattr(torch, self.config.precision)
        with torch.autocast(batch.images.device.type, dtype, enabled=dtype != torch.float32):
            outputs = self.compute_training_outputs(batch)
        return self.loss(outputs, batch)
