"""The losses that train `InstanceAttention`."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from cpseg_fast import PolarTargets, rasterize
from cpseg_fast.models.batch import Batch
from cpseg_fast.models.dense import DenseOutputs
from cpseg_fast.models.encoder import ENCODER_STRIDE
from cpseg_fast.models.losses.normalizers import compute_normalizer

SAMPLES_PER_CELL_SIDE = 4
LABEL_WEIGHT = 0.1


def compute_attention_losses(outputs: DenseOutputs, batch: Batch, targets: PolarTargets) -> dict[str, Tensor]:
    """Return the terms attention and label, or none if the model has no instance attention.

    `attention` is the KL divergence of a positive's weights from the distribution of its object's area over
    the cells. `label` is the softmax cross-entropy of the class logits, which separates rare classes sooner
    than the focal loss does.
    """
    if outputs.attention_logits is None:
        return {}
    _, query_count, height, width = outputs.attention_logits.shape
    location_count = outputs.points.shape[0]
    polygons = batch.polygons
    masks = rasterize(
        replace(polygons, points=polygons.points * (SAMPLES_PER_CELL_SIDE / ENCODER_STRIDE)),
        (height * SAMPLES_PER_CELL_SIDE, width * SAMPLES_PER_CELL_SIDE),
    )
    areas = F.avg_pool2d(masks[:, None].float(), SAMPLES_PER_CELL_SIDE).flatten(1)
    distributions = F.normalize(areas, p=1)[targets.instance]

    image_index = targets.index // location_count
    query_index = targets.index % location_count - (location_count - query_count)  # the queries come last
    rows = image_index * query_count + query_index.clamp(min=0)
    logits = outputs.attention_logits.flatten(0, 1).flatten(1).index_select(0, rows)
    divergences = F.kl_div(logits.log_softmax(1), distributions, reduction="none").sum(1)
    weights = (targets.valid & (query_index >= 0)).float()

    class_logits = outputs.classes.flatten(0, 1).index_select(0, targets.index).float()
    label_losses = F.cross_entropy(class_logits, batch.labels[targets.instance], reduction="none")
    terms = torch.stack([divergences, LABEL_WEIGHT * label_losses]) @ weights / compute_normalizer(weights)
    return dict(zip(("attention", "label"), terms.unbind(), strict=True))
