"""Reads COCO instances files, including the nonstandard variants that annotation tools export.

`area` and `bbox` affect only the metrics, and annotation ids appear only in messages.
"""

import gc
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import batched, compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from cpseg_fast import Polygons
from cpseg_fast.data.assembly import assemble_dataset, find_nonempty_masks, measure_mask_areas
from cpseg_fast.data.coco_images import locate_images
from cpseg_fast.data.coco_json import Record, decode_segmentations, load_document, read_plain_polygons
from cpseg_fast.data.dataset import Dataset
from cpseg_fast.data.files import ImageDirectory
from cpseg_fast.data.messages import EMPTY_MASK_NOTE, format_annotation_notes, format_truncated_list
from cpseg_fast.data.probing import Purpose
from cpseg_fast.data.scoring import check_annotation_ids, parse_declared_geometry
from cpseg_fast.data.segmentations import (
    Segmentation,
    collect_parts,
    is_degenerate,
    is_polygon_list,
    merge_parts,
    parse_segmentations,
    report_malformed,
)

CHUNK_SIZE = 2048  # segmentations that exist as Python objects at once


class _Annotations(NamedTuple):
    """The M annotations that have a mask, sorted by image."""

    records: list[Record]
    names: list[str]  # for messages
    polygons: Polygons
    mask_sizes: dict[int, dict[str, Any]]  # by image: each distinct RLE size, by its first annotation
    image_index: np.ndarray
    category_index: np.ndarray  # into the file's distinct categories
    crowd: np.ndarray


def read_coco(images: str | Path, annotations: str | Path, purpose: Purpose = "scoring") -> Dataset:
    """Read and validate a COCO file and the images that it lists. Invalid input raises ValueError."""
    path = Path(annotations)
    directory = ImageDirectory(Path(images), path.parent)
    try:
        with _pause_garbage_collection():
            dataset = _build_dataset(directory, load_document(path), purpose)
    except ValueError as error:
        raise ValueError(f"{annotations}: {error}") from error
    return replace(dataset, annotation_paths=(path,))


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """A JSON document has no cycles, and traversing its lists takes longer than decoding them."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _build_dataset(directory: ImageDirectory, document: Record, purpose: Purpose) -> Dataset:
    records = _index_by_id(document["images"], "file_name", "image")
    categories = _index_by_id(document["categories"], "name", "category")
    notes: dict[str, list[str]] = defaultdict(list)  # the annotation ids of each warning
    annotations = _parse_annotations(document["annotations"], records, categories, notes)
    names, image_index, polygons = annotations.names, annotations.image_index, annotations.polygons
    images, image_notes = locate_images(directory, list(records.values()), annotations.mask_sizes, purpose)
    category_keys = list(categories)
    used_keys = {category_keys[index] for index in np.unique(annotations.category_index)}
    classes, category_ids, label_by_category = _build_classes(categories, used_keys)
    labels = np.array([label_by_category[key] for key in categories], np.int64)[annotations.category_index]

    sizes = np.array([image.size for image in images])[image_index]
    has_pixels = find_nonempty_masks(polygons, sizes)
    notes[EMPTY_MASK_NOTE] = [names[index] for index in np.flatnonzero(~has_pixels)]
    if document["annotations"] and not has_pixels.any():
        has_boxes = any(annotation.get("bbox") for annotation in document["annotations"])
        cause = (
            "has boxes but no masks: export it with segmentations"
            if has_boxes and not names
            else "has no usable mask"
        )
        raise ValueError("\n  ".join([f"the file {cause}", *format_annotation_notes(notes)]))

    # CVAT marks every object that was drawn with a brush as a crowd.
    crowd = annotations.crowd
    in_crowd_only_class = has_pixels & crowd & ~np.isin(labels, labels[has_pixels & ~crowd])
    crowd = crowd & ~in_crowd_only_class
    warnings = format_annotation_notes(notes) + image_notes
    if in_crowd_only_class.any():
        class_names = format_truncated_list(classes[i] for i in np.unique(labels[in_crowd_only_class]))
        warnings.append(
            "every object has iscrowd 1 in these classes, which pycocotools would ignore, "
            f"so they count as ordinary objects: {class_names}"
        )

    dataset = assemble_dataset(
        images,
        polygons,
        image_index=image_index,
        labels=labels,
        classes=classes,
        notes=warnings,
        crowd=crowd,
        has_pixels=has_pixels,
    )
    scoring = dataset.scoring
    if purpose != "training":
        areas, boxes, scoring_notes = parse_declared_geometry(
            annotations.records,
            names,
            measure_mask_areas(polygons, sizes),
            polygons.boxes().numpy(),
            is_checked=has_pixels & ~crowd,
        )
        scoring_notes += check_annotation_ids(annotations.records)
        if len(used_keys) > len(np.unique(labels)):
            scoring_notes.append(
                "categories with the same name are one class; pycocotools scores them separately"
            )
        scoring = scoring._replace(areas=areas, boxes=boxes, notes=scoring_notes)
    image_ids = [record["id"] for record in records.values()]
    return replace(dataset, image_ids=image_ids, category_ids=category_ids, scoring=scoring)


def _normalize_id(identifier: Any) -> str:
    """Return the same key for 7, 7.0, "7" and "007"."""
    if type(identifier) is int:
        return str(identifier)
    text = str(identifier).strip().removesuffix(".0")
    return str(int(text)) if text.isdecimal() else text


def _index_by_id(entries: list[Record], name: str, kind: str) -> dict[str, Record]:
    """Return `entries` by id. Entries that share an id must have the same value for the key `name`."""
    entries_by_id: dict[str, Record] = {}
    for position, entry in enumerate(entries):
        if entry.get("id") is None or entry.get(name) is None:
            raise ValueError(f"the {kind} at position {position} needs both 'id' and {name!r}")
        first = entries_by_id.setdefault(_normalize_id(entry["id"]), entry)
        if first[name] != entry[name]:
            raise ValueError(f"{kind} id {entry['id']} is both {first[name]!r} and {entry[name]!r}")
    return entries_by_id


def _build_classes(
    categories: dict[str, Record], used_keys: set[str]
) -> tuple[list[str], list[Any], dict[str, int]]:
    """Return the class names in id order, their category ids, and the label of each category key.

    Categories with the same name form one class, whose id is preferably one of `used_keys`.
    """
    names = {key: str(category["name"]).strip() for key, category in categories.items()}
    sorted_keys = sorted(categories, key=lambda key: (len(key), key))
    key_by_name: dict[str, str] = {}
    for key in sorted(sorted_keys, key=lambda key: key not in used_keys):
        key_by_name.setdefault(names[key], key)
    keys = [key for key in sorted_keys if key_by_name[names[key]] == key]
    labels = {names[key]: label for label, key in enumerate(keys)}
    return list(labels), [categories[key]["id"] for key in keys], {key: labels[names[key]] for key in names}


def _look_up_ids(records: list[Record], field: str, keys: Iterable[str]) -> np.ndarray:
    """Return the position in `keys` of each record's normalized `field`, or -1."""
    positions = {key: position for position, key in enumerate(keys)}
    values = [record.get(field) for record in records]
    if not set(map(type, values)) <= {int, type(None)}:  # other values may be unhashable
        values = list(map(str, values))
    position_by_value = {value: positions.get(_normalize_id(value), -1) for value in set(values)}
    return np.fromiter(map(position_by_value.get, values), np.int64, len(values))


def _parse_annotations(
    records: list[Record],
    images: dict[str, Record],
    categories: dict[str, Record],
    notes: dict[str, list[str]],
) -> _Annotations:
    """Return the annotations that have a mask and an image, and record the others in `notes`."""
    names = [
        str(record["id"]) if "id" in record else f"at position {position}"
        for position, record in enumerate(records)
    ]
    image_index = _look_up_ids(records, "image_id", images)
    category_index = _look_up_ids(records, "category_id", categories)
    crowd = _look_up_ids(records, "iscrowd", ["1", "true", "True", "TRUE"]) >= 0
    for index in np.flatnonzero(category_index < 0):
        category = _normalize_id(records[index].get("category_id"))
        raise ValueError(
            f"annotation {names[index]} has category_id {category}, which is not among the categories"
        )

    order = np.argsort(image_index, kind="stable")
    unlisted_count = int((image_index < 0).sum())
    notes["left out because their image_id is not among the images"] = [
        names[i] for i in order[:unlisted_count]
    ]

    kept: list[int] = []
    batches = []
    mask_sizes: dict[int, dict[str, Any]] = defaultdict(dict)
    for chunk in batched(order[unlisted_count:].tolist(), CHUNK_SIZE):
        polygons, is_plain = read_plain_polygons([records[i] for i in chunk])
        if is_plain.all():
            batches.append(polygons)
            kept += chunk
            continue
        others = list(compress(chunk, ~is_plain))
        segmentations = dict(zip(others, decode_segmentations([records[i] for i in others]), strict=True))
        for index in [index for index, value in segmentations.items() if not is_polygon_list(value)]:
            segmentations[index] = value = _normalize_segmentation(segmentations[index], names[index], notes)
            if not value:
                del segmentations[index]
            elif isinstance(value, dict):
                sizes = mask_sizes[int(image_index[index])]
                if value.get("size") not in sizes.values():
                    sizes[f"the mask of annotation {names[index]}"] = value.get("size")
        other_polygons = parse_segmentations(list(segmentations.values()), (names[i] for i in segmentations))
        indices = np.array([*compress(chunk, is_plain), *segmentations], np.int64)
        chunk_order = np.lexsort((indices, image_index[indices]))
        batches.append(Polygons.cat([polygons, other_polygons])[torch.from_numpy(chunk_order)])
        kept += indices[chunk_order].tolist()

    order = np.array(kept, np.int64)
    return _Annotations(
        records=[records[index] for index in kept],
        names=[names[index] for index in kept],
        polygons=Polygons.cat(batches),
        mask_sizes=mask_sizes,
        image_index=image_index[order],
        category_index=category_index[order],
        crowd=crowd[order],
    )


def _normalize_segmentation(value: Any, name: str, notes: dict[str, list[str]]) -> Segmentation:
    """Return flat polygons or one RLE, and record in `notes` what is left out."""
    if isinstance(value, dict) and value:
        return value
    all_parts = collect_parts(value)
    parts = [part for part in all_parts if not is_degenerate(part)]
    if not parts:
        notes["left out because they have no mask or polygon of three points or more"].append(name)
    elif len(parts) < len(all_parts):
        notes["kept without their parts of fewer than three points"].append(name)
    with report_malformed(name):
        return merge_parts(parts)
