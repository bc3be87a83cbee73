"""CondInst (Tian, Shen and Chen, 2020): each location predicts the parameters of its object's mask head."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from cpseg_fast import RLE, fuse_masks_rle
from cpseg_fast.config import Config
from cpseg_fast.models.base import Detections, ExportedTensors, ObjectStatistics, ResizeInfo
from cpseg_fast.models.batch import Batch
from cpseg_fast.models.dense import DenseOutputs, SampledLocations, expand_boxes
from cpseg_fast.models.dynamic_masks import compute_dynamic_masks
from cpseg_fast.models.layers import make_output_layer
from cpseg_fast.models.losses.condinst import compute_condinst_losses
from cpseg_fast.models.padded_decoding import (
    Capacities,
    PaddedDecodingModel,
    PaddedDetections,
    gather_features,
)
from cpseg_fast.ops.box_nms import box_nms
from cpseg_fast.structures.location_grid import LocationGrid
from cpseg_fast.structures.mask_heads import get_parameter_count


class CondInstModel(PaddedDecodingModel):
    PAPER_SETTINGS: ClassVar[dict[str, Any]] = {
        **PaddedDecodingModel.PAPER_SETTINGS,
        "freeze_stem": True,
        "batch_size": 16,
        "learning_rate": 0.01,
        "warmup_steps": 1000,
        "clip_norm": 0.0,
        "short_side": 800,
        "long_side": 1333,
        "zoom": 800 / 640,
        "zoom_mode": "down",
        "map_stride": 8,
        "map_levels": 3,
        "map_depth": 4,
        "map_width": 128,
        "max_candidates": 5000,
        "nms_threshold": 0.6,
        "max_detections": 100,
    }
    capacities = Capacities(window_rows=4096, window_width=64)

    def __init__(self, config: Config, class_count: int) -> None:
        super().__init__(config, class_count, map_channels=config.mask_channels)
        self.box_layer = make_output_layer(config.width, 4)
        self.controller = make_output_layer(config.width, get_parameter_count(config.mask_channels))

    @classmethod
    def fit_settings(cls, config: Config, statistics: ObjectStatistics) -> dict[str, Any]:
        if statistics.median_length < 48 or (config.encoder and config.recipe == "small"):
            return {"map_stride": 2, "mask_upsample": 1}
        return {"map_stride": 4, "mask_upsample": 2}

    def predict_boxes(self, locations: SampledLocations) -> Tensor:
        """Return the predicted boxes [M,4] in input pixels."""
        sides = self.decode_lengths(self.box_layer(locations.features), locations)  # left, top, right, bottom
        return torch.cat([locations.points - sides[:, :2], locations.points + sides[:, 2:]], 1)

    def predict_mask_heads(self, locations: SampledLocations) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the `params`, `locations`, `scales` and `image_index` of `dynamic_mask_head`."""
        scales = self.config.reach * self.strides[locations.levels]
        return self.controller(locations.features), locations.points, scales, locations.image_index

    def loss(self, outputs: DenseOutputs, batch: Batch) -> dict[str, Tensor]:
        return compute_condinst_losses(self, outputs, batch)

    def _decode_boxes(self, locations: SampledLocations, resize_info: ResizeInfo) -> Tensor:
        """Return the predicted boxes [M,4] in original pixels."""
        return resize_info.to_original_pixels(self.predict_boxes(locations).unflatten(1, (2, 2))).flatten(1)

    def _compute_crop_boxes(self, boxes: Tensor, resize_info: ResizeInfo) -> Tensor:
        """Return the regions [N,4] outside which the masks of `boxes` are empty."""
        if self.config.mask_margin:
            return expand_boxes(boxes, self.config.mask_margin)
        return boxes.new_tensor([0, 0, *resize_info.original_size[::-1]]).expand_as(boxes)

    def decode(self, outputs: DenseOutputs, resize_info: ResizeInfo) -> Detections:
        assert outputs.map is not None
        config = self.config
        locations, scores, labels, candidate_count = self.select_candidates(outputs)
        boxes = self._decode_boxes(locations, resize_info)
        kept = box_nms(boxes, scores, labels, iou_threshold=config.nms_threshold)
        kept, exceeded_limits = self.limit_detections(kept, dropped_candidates=candidate_count > len(scores))
        crop_boxes = self._compute_crop_boxes(boxes[kept], resize_info)
        heads = self.predict_mask_heads(locations.select_rows(kept))
        masks = compute_dynamic_masks(outputs.map, heads, crop_boxes, resize_info, config.map_stride)
        return Detections(masks, scores[kept], labels[kept], exceeded_limits)

    def decode_for_export(self, outputs: DenseOutputs, resize_info: ResizeInfo) -> ExportedTensors:
        assert outputs.map is not None
        config = self.config
        locations, scores, labels, candidate_count = self.select_candidates(outputs)
        boxes = self._decode_boxes(locations, resize_info)
        kept, exceeded_limits = self.suppress_for_export(boxes, scores, labels, candidate_count)
        params, points, reaches, _ = self.predict_mask_heads(locations.select_rows(kept))
        per_instance = {
            "scores": scores[kept],
            "labels": labels[kept],
            "params": params,
            "points": points,
            "reaches": reaches,
            "crop_boxes": self._compute_crop_boxes(boxes[kept], resize_info),
        }
        shared = {
            "features": outputs.map[0],
            "stride": torch.tensor(config.map_stride),
            "exceeded_limits": exceeded_limits,
        }
        return ExportedTensors("apply_mask_head", per_instance, shared)

    def decode_padded_boxes(self, features: Tensor, location_index: Tensor, grid: LocationGrid) -> Tensor:
        from cpseg_fast.kernels.detection.shapes import decode_boxes

        return decode_boxes(self.box_layer(features), location_index, grid)

    def prepare_padded_masks(
        self, outputs: DenseOutputs, detections: PaddedDetections, grid: LocationGrid, resize_info: ResizeInfo
    ) -> Callable[[], RLE]:
        from cpseg_fast.kernels.detection.mask_windows import compute_mask_windows
        from cpseg_fast.kernels.detection.shapes import decode_boxes

        assert outputs.map is not None
        config, location_index = self.config, detections.location_index
        features, crop_boxes = gather_features(outputs, location_index), None
        if config.mask_margin:
            crop_boxes = decode_boxes(self.box_layer(features), location_index, grid, config.mask_margin)
        size, scale = resize_info.original_size, resize_info.get_map_scale(config.map_stride)
        windows = compute_mask_windows(
            outputs.map,
            self.controller(features),
            crop_boxes,
            location_index,
            grid,
            size=size,
            scale=scale,
            stride=config.map_stride,
            reach=config.reach,
            buffer_shape=detections.window_buffer_shape,
            required_shape=detections.required_window_shape,
        )
        return partial(fuse_masks_rle, *windows, size, scale=scale)


MODEL_CLASS = CondInstModel
