"""ExtremeNet (Zhou, Zhuo and Krähenbühl, 2019): objects as groups of four extreme points and a center."""

import math
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cpseg_fast import (
    RLE,
    ExtremeTargets,
    extreme_points,
    extreme_targets,
    heatmap_focal_loss,
    octagon,
    rasterize_rle,
)
from cpseg_fast.config import Config
from cpseg_fast.models.base import Detections, Model, ObjectStatistics, ResizeInfo
from cpseg_fast.models.batch import Batch
from cpseg_fast.models.grouping import ExtremeMaps, find_objects, is_changed_by_peak_limit
from cpseg_fast.models.hourglass import STACK_COUNT, StackedHourglass
from cpseg_fast.models.layers import MapBranch
from cpseg_fast.models.losses.normalizers import average_over_ranks
from cpseg_fast.models.refiner import Refiner
from cpseg_fast.ops.extreme_decode import MAX_PEAKS

PRIOR = 0.01  # the initial probability of every heatmap
IOU_POWER = 3  # a score is multiplied by this power of the IoU that the refiner predicts


class ExtremeOutputs(NamedTuple):
    stages: list[ExtremeMaps]  # every stage has a loss; inference uses the last
    images: Tensor  # the source of the refiner's crops


class ExtremeNetModel(Model):
    DEFAULT_SETTINGS: ClassVar[dict[str, Any]] = {"ghosts_after_nms": True}
    PAPER_SETTINGS: ClassVar[dict[str, Any]] = {
        **Model.PAPER_SETTINGS,
        "backbone": "hourglass104",
        "pretrained": False,
        "strides": (4,),
        "norm": "batch",
        "map_levels": 1,
        "map_depth": 0,
        "scale": 1.0,
        "short_side": 0,
        "long_side": 0,
        "crop": 511,
        "zoom": 1.4,
        "gain": 1.4,
        "batch_size": 24,
        "optimizer": "adamw",
        "learning_rate": 2.5e-4,
        "adam_beta2": 0.999,
        "weight_decay": 0.0,
        "warmup_steps": 0,
        "clip_norm": 0.0,
        "steps": 250_000,
        "milestones": (0.8,),
        "radius_rule": "cornernet",
        "keypoint_reduction": "sum",
        "max_detections": 100,
    }
    REPORTS_BOX_AP = True  # the paper's main metric

    def __init__(self, config: Config, class_count: int) -> None:
        is_hourglass = config.backbone == "hourglass104"
        if is_hourglass and (config.pretrained or MapBranch.get_input_strides(config) != [4]):
            raise ValueError("hourglass104 needs --no-pretrained, --strides 4 and --map-levels 1")
        super().__init__(config, class_count, () if is_hourglass else MapBranch.get_input_strides(config))
        self.hourglass = (
            StackedHourglass(config.width, channel_count=config.channel_count) if is_hourglass else None
        )
        heads = [MapBranch(config, 5 * class_count, 8, 2) for _ in range(STACK_COUNT if is_hourglass else 1)]
        for head in heads:
            assert head.output.bias is not None
            nn.init.normal_(head.output.weight, std=0.01)
            biases = torch.tensor([math.log(PRIOR / (1 - PRIOR)), 0.5, 2.0])
            head.output.bias.data = biases.repeat_interleave(torch.tensor(head.output_splits))
        self.heads = nn.ModuleList(heads)
        self.refiner = Refiner(config)

    @classmethod
    def fit_settings(cls, config: Config, statistics: ObjectStatistics) -> dict[str, Any]:
        boxes = statistics.boxes
        median, longest = np.quantile((boxes[:, 2:] - boxes[:, :2]).max(1), [0.5, 1])
        # Half a window holds the longest object that scale jitter shows in training.
        window_size = 32 * math.ceil(2 * max(config.zoom, 1.1) * longest / 32)
        centers = (boxes[:, :2] + boxes[:, 2:]) / 2
        max_object_count = _count_max_per_window(centers, statistics.image_index, window_size)
        settings = {
            "strides": (4,),
            "map_levels": 1,
            "map_stride": 2 if median < 48 and statistics.class_count <= 8 else 4,
            "map_depth": 2,
            "map_width": config.width,
            "min_radius": 1,
            "group_window": window_size,
            "peaks": int(np.clip(2 * max_object_count, Config.peaks, MAX_PEAKS)),
            "peak_threshold": 0.05,
            "center_threshold": 0.05,
            "ghosts": "size",
            "soft_nms": False,
            "nms_threshold": 0.5,
            "refiner_size": 128,
        }
        if config.recipe == "small":
            settings |= {
                "refiner_size": int(np.clip(16 * math.ceil(1.25 * median / 16), 32, 64)),
                "refiner_widths": (16, 32, 48),
                "refiner_samples": 16,
            }
        return settings

    def class_layers(self) -> list[nn.Module]:
        return [head.get_submodule("output") for head in self.heads]

    def outputs(self, images: Tensor) -> ExtremeOutputs:
        features = [{4: x} for x in self.hourglass(images)] if self.hourglass else [self.pyramid(images)]
        stages = []
        for head, levels in zip(self.heads, features, strict=True):
            heatmaps, offsets, sizes = head(levels)
            stages.append(ExtremeMaps(heatmaps.unflatten(1, (5, -1)), offsets.unflatten(1, (4, 2)), sizes))
        return ExtremeOutputs(stages, images)

    def loss(self, outputs: ExtremeOutputs, batch: Batch) -> dict[str, Tensor]:
        config, (batch_size, _, _, height, width) = self.config, outputs.stages[0].heatmaps.shape
        points = extreme_points(batch.polygons).float().to(batch.images.device)
        targets = extreme_targets(
            points,
            batch.labels,
            batch.image_index,
            batch_size,
            self.class_count,
            (height, width),
            stride=config.map_stride,
            min_radius=config.min_radius,
            radius_rule=config.radius_rule,
            crowd=batch.crowd,
        )
        normalizer = average_over_ranks(targets.valid.sum().float()).clamp(min=1) * len(outputs.stages)
        terms = [self._compute_map_losses(maps, targets, batch.image_index) for maps in outputs.stages]
        losses = {name: torch.stack([term[name] for term in terms]).sum() / normalizer for name in terms[0]}
        return losses | {"mask": self.refiner.compute_loss(batch, points, targets.valid)}

    def _compute_map_losses(
        self, maps: ExtremeMaps, targets: ExtremeTargets, image_index: Tensor
    ) -> dict[str, Tensor]:
        """Return the loss terms of one stage, summed over the objects."""
        points = targets.cells + targets.offsets
        low, high = points.amin(1, keepdim=True), points.amax(1, keepdim=True)
        # A Gaussian with a radius can peak one cell off, so the neighboring cells get offset targets too.
        radius = min(1, self.config.min_radius)
        offsets, cells = _gather_neighborhood(maps.offsets, image_index, targets.cells, radius)
        sizes, _ = _gather_neighborhood(maps.sizes[:, None], image_index, ((low + high) / 2).long(), 1)
        offset_errors = F.smooth_l1_loss(offsets, points[:, :, None] - cells, reduction="none")
        size_errors = (sizes - (high - low).clamp(min=1).log()[:, None]).abs()
        weight = targets.valid.float()
        heatmap_loss = heatmap_focal_loss(maps.heatmaps, targets.heatmaps)
        offset_loss = offset_errors.mean((1, 2)).sum(1) @ weight
        is_summed = self.config.keypoint_reduction == "sum"
        return {
            "heatmap": heatmap_loss if is_summed else heatmap_loss / 5,
            "offset": 4 * offset_loss if is_summed else offset_loss,
            "size": size_errors.mean((1, 2)).sum(1) @ weight,
        }

    def split_outputs(self, outputs: ExtremeOutputs) -> list[ExtremeOutputs]:
        return [
            ExtremeOutputs(
                [ExtremeMaps(*(tensor[image, None] for tensor in maps)) for maps in outputs.stages],
                outputs.images[image, None],
            )
            for image in range(len(outputs.images))
        ]

    def decode(self, outputs: ExtremeOutputs, resize_info: ResizeInfo) -> Detections:
        config = self.config
        groups, is_truncated = find_objects(outputs.stages[-1], config)
        limits = self.get_exceeded_limits(dropped_candidates=is_truncated, detection_count=len(groups.scores))
        if is_changed_by_peak_limit(groups, outputs.stages[-1], config):
            limits += ("peaks",)
        points, scores, labels = groups.select_rows(slice(config.max_detections or None))
        points = points * config.map_stride
        if config.masks == "octagon":
            octagons = octagon(resize_info.to_original_pixels(points))
            return Detections(rasterize_rle(octagons, resize_info.original_size), scores, labels, limits)
        masks, ious = self.refiner.predict_masks(outputs.images, points, resize_info)
        scores, order = (scores * ious**IOU_POWER).sort(descending=True, stable=True)
        order = order[scores > config.score_threshold]
        return Detections(masks[order], scores[: len(order)], labels[order], limits)

    def refine_masks(self, image: Tensor, points: Tensor, resize_info: ResizeInfo) -> RLE:
        return self.refiner.predict_masks(image, points, resize_info)[0]


def _count_max_per_window(centers: np.ndarray, image_index: np.ndarray, window_size: int) -> int:
    """Return the most `centers` [N,2] in any of the windows, which overlap by half."""
    shifts = [(0, 0), (0, 0.5), (0.5, 0), (0.5, 0.5)]
    window_ids = (np.column_stack([image_index, np.floor(centers / window_size + shift)]) for shift in shifts)
    return max(int(np.unique(ids, axis=0, return_counts=True)[1].max()) for ids in window_ids)


def _gather_neighborhood(
    maps: Tensor, image_index: Tensor, cells: Tensor, radius: int
) -> tuple[Tensor, Tensor]:
    """Return `maps` [B,K,2,h,w] at the M cells around `cells` [N,K,2], and those cells: [N,K,M,2] each."""
    point_count, _, height, width = maps.shape[1:]
    steps = torch.arange(-radius, radius + 1, device=cells.device)
    x, y = (cells[:, :, None] + torch.cartesian_prod(steps, steps)).unbind(3)
    x, y = x.clamp(0, width - 1), y.clamp(0, height - 1)
    point_index = torch.arange(point_count, device=cells.device)[:, None]
    index = ((image_index[:, None, None] * point_count + point_index) * height + y) * width + x
    values = maps.movedim(2, 4).reshape(-1, 2).float().index_select(0, index.flatten())
    return values.view(*index.shape, 2), torch.stack([x, y], 3)


MODEL_CLASS = ExtremeNetModel
