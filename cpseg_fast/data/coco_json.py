"""Decodes the JSON of a COCO file.

Coordinates are most of a file, and as Python floats they take six times its size. They therefore stay
encoded until `read_plain_polygons` parses them into tensors, or `decode_segmentations` decodes the others.
"""

import json
from collections.abc import Buffer
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from cpseg_fast import Polygons, _native

MAX_FILE_BYTES = 4 << 30  # nine times COCO train2017

type Record = dict[str, Any]


def load_document(path: Path) -> Record:
    """Return the lists `images`, `annotations` and `categories`. Invalid input raises ValueError."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"the file is over the limit of {MAX_FILE_BYTES >> 30} GiB")
    try:
        document = _decode_json(path.read_bytes(), is_document=True)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"not valid JSON: {error}") from error
    if isinstance(document, dict) and not document.get("annotations"):  # a test set
        document |= {"annotations": [], "categories": document.get("categories") or []}
    for key in ("images", "annotations", "categories"):
        entries = document.get(key) if isinstance(document, dict) else None
        if not isinstance(entries, list) or not set(map(type, entries)) <= {dict}:
            raise ValueError(f"not a COCO instances file: it has no list of objects named {key!r}")
    if not document["images"]:
        raise ValueError("the file lists no images")
    return document


def read_plain_polygons(annotations: list[Record]) -> tuple[Polygons, np.ndarray]:
    """Return the encoded segmentations that are lists of valid flat polygons, and their bool mask [M]."""
    *buffers, is_plain = _native.cpu.read_polygon_json([entry.get("segmentation") for entry in annotations])
    coordinates, *offsets_and_holes = buffers
    return Polygons(coordinates.view(-1, 2), *offsets_and_holes), is_plain.numpy()


def decode_segmentations(annotations: list[Record]) -> list[Any]:
    """Return the `segmentation` of each of these annotations of `load_document`, or None if it has none."""
    values: list[Any] = [annotation.get("segmentation") for annotation in annotations]
    if not any(isinstance(value, Buffer) for value in values):
        return values
    return _decode_json(b"[%b]" % b",".join([b"null" if value is None else value for value in values]))


def _decode_json(data: bytes, *, is_document: bool = False) -> Any:
    """msgspec is faster, but only `json` takes NaN, Infinity, a byte-order mark and UTF-16."""
    with suppress(ImportError, ValueError):
        import msgspec

        if not is_document:
            return msgspec.json.decode(data)

        class Annotation(TypedDict, total=False):
            id: Any
            image_id: Any
            category_id: Any
            iscrowd: Any
            area: Any
            bbox: Any
            segmentation: msgspec.Raw

        class Document(TypedDict, total=False):
            images: Any
            categories: Any
            annotations: list[Annotation]

        return msgspec.json.decode(data, type=Document)
    return json.loads(data)
