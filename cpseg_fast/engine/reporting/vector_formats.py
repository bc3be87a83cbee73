"""A prediction's outlines as GeoJSON and as YOLO text."""

import json
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from cpseg_fast import RLE
from cpseg_fast.engine.inference.prediction import Prediction

CHUNK_SIZE = 1024  # objects whose outlines or JSON values are in memory at a time

type Ring = tuple[np.ndarray, bool]  # integer vertices [K,2], and whether they are a hole


def encode_geojson(prediction: Prediction, classes: Sequence[str]) -> bytes:
    """Return a FeatureCollection in pixel coordinates, with the properties that QuPath's importer reads."""
    rows = zip(
        _trace_rings(prediction.masks), prediction.labels.tolist(), prediction.scores.tolist(), strict=True
    )
    features = []
    for object_id, (rings, label, score) in enumerate(rows, 1):
        polygons: list[list[list[list[int]]]] = []
        for points, is_hole in rings:
            if not is_hole:
                polygons.append([])
            polygons[-1].append([*points.tolist(), points[0].tolist()])
        feature = {
            "type": "Feature",
            "geometry": {"type": "Polygon", "coordinates": polygons[0]}
            if len(polygons) == 1
            else {"type": "MultiPolygon", "coordinates": polygons},
            "properties": {
                "objectType": "detection",
                "classification": {"name": classes[label]},
                "measurements": {"object_id": object_id, "score": score},
            },
        }
        features.append(json.dumps(feature, separators=(",", ":"), check_circular=False).encode())
    return b'{"type":"FeatureCollection","features":[\n%b\n]}\n' % b",\n".join(features)


def encode_yolo(prediction: Prediction) -> bytes:
    """Return a row for each object: its label, and one polygon as fractions of the width and height."""
    extent = np.array(prediction.masks.size[::-1])
    # The rounding error stays below 0.005 pixels.
    number_format = b" %%.%df" % max(6, len(str(extent.max())) + 2)
    rows = []
    for rings, label in zip(_trace_rings(prediction.masks), prediction.labels.tolist(), strict=True):
        coordinates = (_join_rings([points for points, _ in rings]) / extent).ravel().tolist()
        rows.append((b"%d" + number_format * len(coordinates) + b"\n") % (label, *coordinates))
    return b"".join(rows)


def _trace_rings(masks: RLE) -> Iterator[list[Ring]]:
    """Yield the rings of each mask. An exterior ring precedes its holes."""
    for start in range(0, len(masks), CHUNK_SIZE):
        polygons = masks[start : start + CHUNK_SIZE].to_polygons()
        points = polygons.points.numpy().astype(np.int64)
        parts = [points[begin:end] for begin, end in pairwise(polygons.part_starts.tolist())]
        rings = list(zip(parts, polygons.holes.tolist(), strict=True))
        for begin, end in pairwise(polygons.instance_starts.tolist()):
            yield rings[begin:end]


def _join_rings(rings: list[np.ndarray]) -> np.ndarray:
    """Return one polygon that visits every ring. Each link between two rings is traversed in both directions.

    The links therefore enclose no area, and the even-odd rule fills the same pixels as for the rings.
    """
    outward, backward, ring = [], [], rings[0]
    for next_ring in rings[1:]:
        exit_index = _find_nearest(ring, next_ring[0])
        entry_index = _find_nearest(next_ring, ring[exit_index])
        exit_index = _find_nearest(ring, next_ring[entry_index])
        outward.append(ring[: exit_index + 1])
        backward.append(ring[exit_index:])
        ring = np.concatenate([next_ring[entry_index:], next_ring[: entry_index + 1]])
    return np.concatenate([*outward, ring, *reversed(backward)])


def _find_nearest(points: np.ndarray, target: np.ndarray) -> int:
    return int(np.square(points - target).sum(1).argmin())
