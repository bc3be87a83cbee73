"""Parses and checks the annotation fields that only the metrics use: `area`, `bbox` and `id`."""

import math
from typing import Any

import numpy as np

from cpseg_fast.data.messages import format_annotation_notes

MAX_AREA = 1e10  # the end of COCOeval's size ranges
RELATIVE_TOLERANCE = 0.1
BOX_TOLERANCE_PIXELS = 2


def parse_declared_geometry(
    records: list[dict[str, Any]],
    names: list[str],
    mask_areas: np.ndarray,
    mask_boxes: np.ndarray,
    *,
    is_checked: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Return the `area` [M] and `bbox` [M,4] of `records`, NaN where invalid, and notes on wrong values.

    `mask_areas` [M] and `mask_boxes` [M,4], as (x0, y0, x1, y1), are measured from the segmentations. The
    notes cover the records selected by `is_checked` [M].
    """
    areas = np.array([_parse_number(record.get("area")) for record in records])
    areas[(areas < 0) | (areas > MAX_AREA)] = np.nan
    boxes = np.array([_parse_box(record.get("bbox")) for record in records]).reshape(-1, 4)
    has_area = np.array([record.get("area") is not None for record in records], bool)

    # A polygon's area differs from its pixel count by up to about half of its perimeter.
    sizes = mask_boxes[:, 2:] - mask_boxes[:, :2]
    is_wrong_area = abs(areas - mask_areas) > np.maximum(RELATIVE_TOLERANCE * mask_areas, sizes.sum(1))
    box_errors = abs(boxes - np.hstack([mask_boxes[:, :2], sizes]))
    is_wrong_box = (box_errors > RELATIVE_TOLERANCE * np.tile(sizes, 2) + BOX_TOLERANCE_PIXELS).any(1)
    selections = {
        "have an area that is not their mask's; AP by size uses it, as pycocotools does": is_wrong_area,
        "have an invalid area; AP by size uses their mask's": has_area & np.isnan(areas),
        "have a bbox that is not their mask's; box AP uses it, as pycocotools does": is_wrong_box,
    }
    names_by_description = {
        description: [names[index] for index in np.flatnonzero(is_selected & is_checked)]
        for description, is_selected in selections.items()
    }
    return areas, boxes, format_annotation_notes(names_by_description)


def check_annotation_ids(records: list[dict[str, Any]]) -> list[str]:
    """Return a note if pycocotools would miscount `records` because of their ids."""
    ids = [record["id"] for record in records if isinstance(record.get("id"), int | float | str)]
    if 0 in ids or len(set(ids)) < len(ids):
        return [
            "annotation ids are 0 or repeated: pycocotools miscounts those objects, and these metrics do not"
        ]
    return []


def _parse_number(value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan
    return number if math.isfinite(number) else math.nan


def _parse_box(value: Any) -> list[float]:
    return list(map(_parse_number, value)) if isinstance(value, list) and len(value) == 4 else [math.nan] * 4
