"""The FCOS-style detector (Tian et al., 2019) that the contour model and CondInst share.

Class and quality are predicted at every location. The shape layers run only on sampled locations: the
positives in training and the candidates in inference.
"""

import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import cpseg_fast
from cpseg_fast.config import Config
from cpseg_fast.models.base import Model
from cpseg_fast.models.batch import Batch
from cpseg_fast.models.detail_map import DetailMapBranch
from cpseg_fast.models.encoder import ENCODER_STRIDE
from cpseg_fast.models.encoder_pyramid import STEM_STRIDE, EncoderPyramid
from cpseg_fast.models.instance_attention import InstanceAttention
from cpseg_fast.models.layers import MapBranch, Tower, make_output_layer
from cpseg_fast.structures.location_grid import MAX_LENGTH_EXPONENT

PRIOR = 0.01  # the initial class probability, which keeps the background loss small in the first steps


@dataclass(frozen=True)
class DenseOutputs:
    classes: Tensor  # [B,L,C] logits
    quality: Tensor  # [B,L] logits
    features: Tensor  # [B,L,D] from the shape towers
    map: Tensor | None  # [B,channels,h,w]
    points: Tensor  # [L,2]
    levels: Tensor  # [L]
    attention_logits: Tensor | None = None  # [B,Q,h,w], of the last Q locations; only in training
    map_inputs: list[Tensor] | None = None  # replace `map` if it is deferred until the contours are known


@dataclass(frozen=True)
class SampledLocations:
    """M locations sampled from a batch."""

    features: Tensor  # [M,D] float32
    points: Tensor  # [M,2]
    levels: Tensor  # [M]
    image_index: Tensor  # [M]

    def select_rows(self, index: Tensor) -> "SampledLocations":
        return SampledLocations(*(field[index] for field in vars(self).values()))


def gather_locations(outputs: DenseOutputs, index: Tensor) -> SampledLocations:
    """Return the locations at `index` into the flattened [B * L]."""
    location_count = outputs.points.shape[0]
    image_index = index // location_count
    location = index - image_index * location_count
    features = outputs.features.flatten(0, 1).index_select(0, index).float()
    return SampledLocations(features, outputs.points[location], outputs.levels[location], image_index)


class DenseModel(Model):
    def __init__(
        self,
        config: Config,
        class_count: int,
        *,
        map_channels: int,
        shape_tower_count: int = 1,
    ) -> None:
        map_strides = MapBranch.get_input_strides(config) if map_channels and not config.map_detail else []
        super().__init__(config, class_count, () if config.encoder else {*config.strides, *map_strides})
        self.encoder_pyramid = EncoderPyramid(config) if config.encoder else None
        self.shape_towers = nn.ModuleList(Tower(config) for _ in range(shape_tower_count))
        self.class_tower = Tower(config) if config.class_tower else None
        self.map_branch: MapBranch | DetailMapBranch | None = None
        if map_channels and config.encoder:
            self.map_branch = DetailMapBranch(config, map_channels, config.stage_widths[::-1], STEM_STRIDE)
        elif map_channels and config.map_detail:
            self.map_branch = DetailMapBranch(config, map_channels, config.stage_widths[:1], stride=2)
        elif map_channels:
            self.map_branch = MapBranch(config, map_channels)
        if config.encoder:  # a ViT's time grows with the square of the area
            self.max_tile_size = 2 * max(config.long_side, config.crop, 320)
        self.class_layer = make_output_layer(config.width, class_count, bias=math.log(PRIOR / (1 - PRIOR)))
        self.quality_layer = make_output_layer(config.width, 1)
        self.attention: InstanceAttention | None = None
        if config.instance_attention:
            self.attention = InstanceAttention(config, self.get_encoder().channel_count)
        self.level_scales = nn.Parameter(torch.ones(len(config.strides)))
        self.strides: Tensor
        self.register_buffer("strides", torch.tensor(config.strides, dtype=torch.float32), persistent=False)

    def class_layers(self) -> list[nn.Module]:
        return [self.class_layer]

    def compute_training_outputs(self, batch: Batch) -> DenseOutputs:
        return self.outputs(batch.images, batch.encoder_features)

    def outputs(
        self, images: Tensor, encoder_features: Tensor | None = None, *, defers_map: bool = False
    ) -> DenseOutputs:
        if self.encoder_pyramid:
            if encoder_features is None:
                encoder_features = self.encoder_pyramid.encoder(images)
            pyramid, map_inputs = self.encoder_pyramid(images, encoder_features)
        else:
            pyramid = self.pyramid(images)
            map_inputs = [pyramid[4], pyramid[2]] if self.config.map_detail else pyramid
        strides = self.config.strides
        levels = [pyramid[stride] for stride in strides]
        cell_counts = [level.shape[2] * level.shape[3] for level in levels]
        points = cpseg_fast.locations((images.shape[2], images.shape[3]), strides, device=images.device)
        level_index = torch.cat(
            [torch.full((count,), level, device=images.device) for level, count in enumerate(cell_counts)]
        )
        shape_features, attention_logits = [tower(levels) for tower in self.shape_towers], None
        if self.attention:  # the objects of finer levels are no larger than a few cells of the encoder
            first = sum(cell_counts[level] for level, stride in enumerate(strides) if stride < ENCODER_STRIDE)
            attended, attention_logits = self.attention(
                shape_features[0][:, first:],
                points[first:],
                self.strides[level_index[first:]],
                pyramid[ENCODER_STRIDE],
                encoder_features,
            )
            shape_features[0] = torch.cat([shape_features[0][:, :first], attended], 1)
        return DenseOutputs(
            classes=self.class_layer(self.class_tower(levels) if self.class_tower else shape_features[0]),
            quality=self.quality_layer(shape_features[0])[..., 0],
            features=torch.cat(shape_features, 2) if len(shape_features) > 1 else shape_features[0],
            map=self.map_branch(map_inputs)[0] if self.map_branch and not defers_map else None,
            points=points,
            levels=level_index,
            attention_logits=attention_logits if self.training else None,
            map_inputs=map_inputs if defers_map else None,
        )

    def split_outputs(self, outputs: DenseOutputs) -> list[DenseOutputs]:
        return [
            replace(
                outputs,
                classes=outputs.classes[image, None],
                quality=outputs.quality[image, None],
                features=outputs.features[image, None],
                map=None if outputs.map is None else outputs.map[image, None],
            )
            for image in range(len(outputs.classes))
        ]

    def decode_lengths(self, raw: Tensor, locations: SampledLocations) -> Tensor:
        """Convert a layer's output [M,K] to pixels: `exp(level_scale * raw)`, in units of two strides."""
        exponent = (raw * self.level_scales[locations.levels, None]).clamp(max=MAX_LENGTH_EXPONENT)
        return exponent.exp() * (2 * self.strides[locations.levels, None])

    def select_candidates(self, outputs: DenseOutputs) -> tuple[SampledLocations, Tensor, Tensor, int]:
        """Return the first image's locations above the score threshold, with their scores and labels.

        They are in descending score order, and ties are in order of location and then of label. The last
        result is their number before `max_candidates` applies.
        """
        scores = (outputs.classes[0].sigmoid() * outputs.quality[0, :, None].sigmoid()).flatten()
        index = (scores > self.config.score_threshold).nonzero()[:, 0]
        if torch.compiler.is_exporting():  # ONNX's TopK is stable, but the exporter rejects the keyword
            order = scores[index].argsort(descending=True)
        else:
            order = scores[index].argsort(descending=True, stable=True)
        index = index[order[: self.config.max_candidates or outputs.points.shape[0]]]
        locations = gather_locations(outputs, index // self.class_count)
        return locations, scores[index], index % self.class_count, order.shape[0]

    def limit_detections(self, kept: Tensor, *, dropped_candidates: bool) -> tuple[Tensor, tuple[str, ...]]:
        """Return at most `max_detections` of the indices that NMS `kept`, and the exceeded limits."""
        limits = self.get_exceeded_limits(dropped_candidates=dropped_candidates, detection_count=len(kept))
        return kept[: self.config.max_detections or None], limits

    def suppress_for_export(
        self, boxes: Tensor, scores: Tensor, labels: Tensor, candidate_count: int
    ) -> tuple[Tensor, Tensor]:
        """Return `limit_detections` of `box_nms`, with the exceeded limits as bool [2]."""
        from torchvision.ops import nms

        # torchvision's exportable `nms` ignores labels, so each class is translated away from the others.
        class_spacing = 2 * F.pad(boxes.abs().flatten(), (0, 1)).max() + 1
        kept = nms(boxes + labels[:, None] * class_spacing, scores, self.config.nms_threshold)
        limited = kept[: self.config.max_detections or None]
        dropped_counts = [candidate_count - scores.shape[0], kept.shape[0] - limited.shape[0]]
        return limited, torch.tensor(dropped_counts) > 0


def expand_boxes(boxes: Tensor, fraction: float) -> Tensor:
    """Return [N,4] boxes with `fraction` of their width or height added on each side."""
    margin = (boxes[:, 2:] - boxes[:, :2]) * fraction
    return torch.cat([boxes[:, :2] - margin, boxes[:, 2:] + margin], 1)


def compute_bounding_boxes(contours: Tensor) -> Tensor:
    """Return the [N,4] boxes of [N,K,2] contours."""
    return torch.cat([contours.amin(1), contours.amax(1)], 1)
