"""Parses the `segmentation` of COCO annotations, with any nesting of polygons, points and RLEs."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from cpseg_fast import RLE, Polygons, rasterize_rle
from cpseg_fast.compat import pycocotools as coco_mask

type Segmentation = list[Any] | dict[str, Any]  # flat polygons, or one RLE


def is_polygon_list(value: Any) -> bool:
    """Return whether `value` is a list of flat polygons of three points or more."""
    if type(value) is not list:
        return False
    for part in value:  # twice as fast as `all` with a generator
        if type(part) is not list or len(part) < 6 or type(part[0]) not in (float, int):
            return False
    return bool(value)


def collect_parts(value: Any) -> list[Any]:
    """Return the flat polygons and the RLEs in `value`. A malformed value is returned as a part."""
    if not value:
        return []
    if not isinstance(value, list) or not isinstance(value[0], list | dict):
        return [value]
    if all(isinstance(point, dict) and point.keys() >= {"x", "y"} for point in value):
        return [[point[axis] for point in value for axis in "xy"]]
    if all(_is_coordinate_pair(point) for point in value):
        return [[coordinate for point in value for coordinate in point]]
    return [part for item in value for part in collect_parts(item) or [[]]]


def is_degenerate(part: Any) -> bool:
    """Return whether `part` is a polygon of fewer than three points."""
    return isinstance(part, list) and len(part) < 6


def merge_parts(parts: list[Any]) -> Segmentation:
    """Return the union of `parts` in a form that `Polygons.from_coco` takes."""
    rles = [part for part in parts if isinstance(part, dict)]
    if not rles:
        return parts
    if len(parts) == 1:
        return rles[0]
    masks = RLE.from_coco(rles)
    polygons = Polygons.from_coco([[part for part in parts if not isinstance(part, dict)]])
    return coco_mask.merge([*masks.to_coco(), *rasterize_rle(polygons, masks.size).to_coco()])


def parse_segmentations(segmentations: Sequence[Segmentation], names: Iterable[str]) -> Polygons:
    """Return one instance for each of `segmentations`. An error identifies the entry by its name."""
    try:
        return Polygons.from_coco(segmentations)
    except (ValueError, TypeError):
        for segmentation, name in zip(segmentations, names, strict=True):
            with report_malformed(name):
                Polygons.from_coco([segmentation])
        raise


@contextmanager
def report_malformed(name: str) -> Iterator[None]:
    """Convert a parsing error in the block to a ValueError that identifies annotation `name`."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise ValueError(f"annotation {name} has a malformed segmentation: {error}") from error


def _is_coordinate_pair(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and not isinstance(value[0], list | dict)
