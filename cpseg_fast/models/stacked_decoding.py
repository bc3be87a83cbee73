"""Decoding of a contour model's whole batch on a CPU, where the overhead of each small op dominates."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from cpseg_fast import RLE
from cpseg_fast.models.base import Detections, ResizeInfo
from cpseg_fast.models.dense import DenseOutputs, gather_locations
from cpseg_fast.models.padded_decoding import split_by_image
from cpseg_fast.ops.box_nms import box_nms

if TYPE_CHECKING:
    from cpseg_fast.models.contour import ContourModel


def decode_stacked_contours(
    model: "ContourModel",
    outputs: DenseOutputs,
    resize_info: ResizeInfo,
    compute_masks: Callable[[Tensor, Tensor], RLE],
) -> list[Detections]:
    """Return `Model.decode_batch` of a model with box NMS, calling each op once for all images.

    `compute_masks` takes contours [N,K,2] in original pixels and `image * class_count + label` [N].
    """
    config, (batch_size, location_count, class_count) = model.config, outputs.classes.shape
    all_scores = (outputs.classes.sigmoid() * outputs.quality[..., None].sigmoid()).detach().numpy()
    candidate_limit = config.max_candidates or location_count
    indices, dropped_candidates = [], []
    for image, scores in enumerate(all_scores.reshape(batch_size, -1)):
        index = np.flatnonzero(scores > config.score_threshold)
        dropped_candidates.append(len(index) > candidate_limit)
        indices.append(image * len(scores) + index[(-scores[index]).argsort(kind="stable")[:candidate_limit]])
    index = np.concatenate(indices)
    scores, labels = all_scores.ravel()[index], index % class_count
    image_index = index // (location_count * class_count)
    plane_index = torch.from_numpy(image_index * class_count + labels)

    locations = gather_locations(outputs, torch.from_numpy(index // class_count))
    contours = model.compute_contours(locations, *model.predict_polar_coordinates(locations))
    # Scaling is monotonic, so it commutes with the extremes. A contiguous last axis reduces faster.
    corners = torch.stack(contours.transpose(1, 2).contiguous().aminmax(dim=2), 1)
    boxes = resize_info.to_original_pixels(corners).flatten(1)
    kept_rows = box_nms(boxes, torch.from_numpy(scores), plane_index, iou_threshold=config.nms_threshold)
    kept = np.sort(kept_rows.numpy())  # restores the order by image and descending score
    kept_counts = np.bincount(image_index[kept], minlength=batch_size)
    if config.max_detections:
        ranks = np.arange(len(kept)) - np.repeat(kept_counts.cumsum() - kept_counts, kept_counts)
        kept = kept[ranks < config.max_detections]

    kept_rows = torch.from_numpy(kept)
    masks = compute_masks(resize_info.to_original_pixels(contours[kept_rows]), plane_index[kept_rows])
    counts = np.bincount(image_index[kept], minlength=batch_size)
    results = split_by_image(masks, scores[kept], labels[kept], counts)
    return [
        result._replace(
            exceeded_limits=model.get_exceeded_limits(dropped_candidates=dropped, detection_count=count)
        )
        for result, dropped, count in zip(results, dropped_candidates, kept_counts.tolist(), strict=True)
    ]
