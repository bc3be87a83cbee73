"""Contour-point refinement (Zhang and Cao, 2020): sector contours with angle offsets, and semantic fusion."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from cpseg_fast import RLE, fuse_masks_rle, mask_nms, polar_decode, rasterize_rle
from cpseg_fast._dispatch.backends import select_backend
from cpseg_fast.checks import MAX_COORDINATE
from cpseg_fast.config import Config
from cpseg_fast.models.base import Detections, ExportedTensors, ResizeInfo
from cpseg_fast.models.batch import Batch
from cpseg_fast.models.dense import DenseOutputs, SampledLocations, compute_bounding_boxes
from cpseg_fast.models.detail_map import DetailMapBranch
from cpseg_fast.models.layers import make_output_layer
from cpseg_fast.models.losses.contour import compute_contour_losses
from cpseg_fast.models.padded_decoding import PaddedDecodingModel, PaddedDetections, gather_features
from cpseg_fast.models.stacked_decoding import decode_stacked_contours
from cpseg_fast.ops.box_nms import box_nms
from cpseg_fast.structures.location_grid import LocationGrid


class ContourModel(PaddedDecodingModel):
    def __init__(self, config: Config, class_count: int) -> None:
        super().__init__(
            config,
            class_count,
            map_channels=(1 if config.class_agnostic_map else class_count) if config.semantic else 0,
            shape_tower_count=2 if config.offsets and config.offset_tower else 1,
        )
        self.distance_layer = make_output_layer(config.width, config.rays)
        self.offset_layer = make_output_layer(config.width, config.rays) if config.offsets else None

    def class_layers(self) -> list[nn.Module]:
        if self.map_branch is None or self.config.class_agnostic_map:
            return super().class_layers()
        return [*super().class_layers(), self.map_branch.output]

    def _expand_to_classes(self, maps: Tensor) -> Tensor:
        """Return a view of `maps` with a plane for each class, which a class-agnostic map lacks."""
        return maps.expand(-1, self.class_count, -1, -1)

    def apply_shape_layers(self, features: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the raw distances and the angle offsets, [M,rays] each, for `features` [M,D]."""
        width = self.config.width
        raw_distances = self.distance_layer(features[:, :width])
        return raw_distances, self.offset_layer(features[:, -width:]) if self.offset_layer else None

    def predict_polar_coordinates(self, locations: SampledLocations) -> tuple[Tensor, Tensor | None]:
        """Return distances and offsets, [M,rays] each. Offsets are linear, as most targets lie on a limit."""
        raw_distances, offsets = self.apply_shape_layers(locations.features)
        return self.decode_lengths(raw_distances, locations), offsets

    def compute_contours(
        self, locations: SampledLocations, distances: Tensor, offsets: Tensor | None
    ) -> Tensor:
        """Return [M,rays,2] in input pixels, with each offset clamped to its sector."""
        limit = 180 / self.config.rays
        offsets = None if offsets is None else offsets.clamp(-limit, limit)
        return polar_decode(locations.points, distances, offsets)

    def loss(self, outputs: DenseOutputs, batch: Batch) -> dict[str, Tensor]:
        return compute_contour_losses(self, outputs, batch)

    def _decode_candidates(
        self, outputs: DenseOutputs, resize_info: ResizeInfo
    ) -> tuple[Tensor, Tensor, Tensor, int]:
        """Return the results of `select_candidates`, with contours in original pixels for the locations."""
        locations, scores, labels, candidate_count = self.select_candidates(outputs)
        contours = self.compute_contours(locations, *self.predict_polar_coordinates(locations))
        return resize_info.to_original_pixels(contours), scores, labels, candidate_count

    def decode(self, outputs: DenseOutputs, resize_info: ResizeInfo) -> Detections:
        config = self.config
        contours, scores, labels, candidate_count = self._decode_candidates(outputs, resize_info)
        limit_detections = partial(self.limit_detections, dropped_candidates=candidate_count > len(scores))

        def compute_masks(index: Tensor | slice) -> RLE:
            if outputs.map is None:
                return rasterize_rle(contours[index], resize_info.original_size)
            return fuse_contours(
                contours[index], labels[index], self._expand_to_classes(outputs.map)[0], resize_info, config
            )

        if config.nms == "box":
            boxes = compute_bounding_boxes(contours)
            kept, limits = limit_detections(
                box_nms(boxes, scores, labels, iou_threshold=config.nms_threshold)
            )
            return Detections(compute_masks(kept), scores[kept], labels[kept], limits)
        masks = compute_masks(slice(None))
        kept, limits = limit_detections(mask_nms(masks, scores, labels, iou_threshold=config.nms_threshold))
        return Detections(masks[kept], scores[kept], labels[kept], limits)

    def compute_inference_outputs(self, images: Tensor) -> DenseOutputs:
        defers_map = (
            self._uses_stacked_decoding(images)
            and isinstance(self.map_branch, DetailMapBranch)
            and self.map_branch.supports_regions(images)
        )
        return self.outputs(images, defers_map=defers_map)

    def _uses_stacked_decoding(self, like: Tensor) -> bool:
        return select_backend(like) == "cpu" and self.config.nms == "box"

    def decode_batch(self, outputs: DenseOutputs, resize_info: ResizeInfo) -> list[Detections]:
        if not self._uses_stacked_decoding(outputs.classes):
            return super().decode_batch(outputs, resize_info)

        def compute_masks(contours: Tensor, plane_index: Tensor) -> RLE:
            maps = outputs.map
            if outputs.map_inputs:
                assert isinstance(self.map_branch, DetailMapBranch)
                regions = _find_fused_regions(
                    contours, plane_index // self.class_count, resize_info, self.config
                )
                maps = self.map_branch.compute_regions(outputs.map_inputs, regions)
            if maps is None:
                return rasterize_rle(contours, resize_info.original_size)
            if self.config.class_agnostic_map:
                plane_index = plane_index // self.class_count
            return fuse_contours(contours, plane_index, maps.flatten(0, 1), resize_info, self.config)

        return decode_stacked_contours(self, outputs, resize_info, compute_masks)

    def supports_padded_decoding(self) -> bool:
        return self.config.nms == "box"

    def decode_padded_boxes(self, features: Tensor, location_index: Tensor, grid: LocationGrid) -> Tensor:
        from cpseg_fast.kernels.detection.shapes import decode_contour_boxes

        return decode_contour_boxes(*self.apply_shape_layers(features), location_index, grid)

    def prepare_padded_masks(
        self, outputs: DenseOutputs, detections: PaddedDetections, grid: LocationGrid, resize_info: ResizeInfo
    ) -> Callable[[], RLE]:
        from cpseg_fast.kernels.detection.shapes import decode_contours

        config, location_index = self.config, detections.location_index
        scale, min_size = _get_fusion_geometry(resize_info, config)
        contours = decode_contours(
            *self.apply_shape_layers(gather_features(outputs, location_index)),
            location_index,
            grid,
            growth=0.0 if outputs.map is None else config.fuse_growth,
            min_size=min_size,
        )
        if outputs.map is None:
            return partial(rasterize_rle, contours, resize_info.original_size)
        return partial(
            fuse_masks_rle,
            contours,
            detections.plane_index,
            self._expand_to_classes(outputs.map).flatten(0, 1),
            resize_info.original_size,
            scale=scale,
            threshold=config.fuse_threshold,
            min_size=min_size,
        )

    def decode_for_export(self, outputs: DenseOutputs, resize_info: ResizeInfo) -> ExportedTensors:
        config = self.config
        if config.nms != "box":
            raise ValueError(f"ONNX has only box NMS, but nms is {config.nms!r}")
        contours, scores, labels, candidate_count = self._decode_candidates(outputs, resize_info)
        boxes = compute_bounding_boxes(contours)
        kept, exceeded_limits = self.suppress_for_export(boxes, scores, labels, candidate_count)
        per_instance = {"contours": contours[kept], "scores": scores[kept], "labels": labels[kept]}
        shared = {"exceeded_limits": exceeded_limits}
        if outputs.map is None:
            return ExportedTensors("rasterize_contour", per_instance, shared)

        scale, min_size = _get_fusion_geometry(resize_info, config)
        contours = _grow_contours(contours[kept], config.fuse_growth, min_size)
        thresholds = torch.where(_is_fused(contours, min_size), config.fuse_threshold, -torch.inf)
        per_instance |= {"contours": contours, "thresholds": thresholds}
        shared |= {
            "semantic": self._expand_to_classes(outputs.map)[0],
            "scale": torch.tensor(scale),
            "min_size": torch.tensor(min_size),
        }
        return ExportedTensors("fuse_contour", per_instance, shared)


def fuse_contours(
    contours: Tensor, labels: Tensor, semantic: Tensor, resize_info: ResizeInfo, config: Config
) -> RLE:
    """Fuse `contours` in original pixels with a `semantic` map [C,h,w] of the network's input."""
    scale, min_size = _get_fusion_geometry(resize_info, config)
    return fuse_masks_rle(
        _grow_contours(contours, config.fuse_growth, min_size),
        labels,
        semantic,
        resize_info.original_size,
        scale=scale,
        threshold=config.fuse_threshold,
        min_size=min_size,
    )


def _find_fused_regions(
    contours: Tensor, image_index: Tensor, resize_info: ResizeInfo, config: Config
) -> np.ndarray:
    """Return int64 [N,5] as (image, x0, y0, x1, y1): the cells of the map that `fuse_contours` may read."""
    (scale_y, scale_x), _ = _get_fusion_geometry(resize_info, config)
    coordinates = contours.numpy().transpose(0, 2, 1).copy()  # a contiguous last axis reduces faster
    low, high = coordinates.min(2), coordinates.max(2)
    # Growth is at most this fraction of the box, and the fill rule moves an edge by less than a pixel.
    margin = abs(config.fuse_growth) * (high - low) + 1
    corners = np.hstack([low - margin, high + margin]) * [scale_x, scale_y, scale_x, scale_y]
    corners += [-0.5, -0.5, 1.5, 1.5]  # bilinear sampling reads two cells along each axis
    cells = np.floor(np.nan_to_num(corners).clip(-MAX_COORDINATE, MAX_COORDINATE))
    return np.column_stack([image_index.numpy(), cells.astype(np.int64)])


def _get_fusion_geometry(resize_info: ResizeInfo, config: Config) -> tuple[tuple[float, float], float]:
    """Return the `scale` and `min_size` arguments of `fuse_masks_rle`."""
    scale = resize_info.get_map_scale(config.map_stride)
    return scale, config.fuse_min_cells / scale[0]


def _is_fused(contours: Tensor, min_size: float) -> Tensor:
    """Return bool [N]: whether both sides of each contour's box reach `min_size`."""
    boxes = compute_bounding_boxes(contours)
    return (boxes[:, 2:] - boxes[:, :2]).amin(1) >= min_size


def _grow_contours(contours: Tensor, fraction: float, min_size: float) -> Tensor:
    """Enlarge by `fraction` the contours that will be fused, because fusion can only remove pixels."""
    growth = fraction * _is_fused(contours, min_size)
    return contours + growth[:, None, None] * (contours - contours.mean(1, keepdim=True))


MODEL_CLASS = ContourModel
