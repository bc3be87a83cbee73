"""Reads YOLO segmentation datasets: a YAML file, and a text file of polygons for each image."""

from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cpseg_fast import Polygons
from cpseg_fast.data.assembly import assemble_dataset, find_nonempty_masks
from cpseg_fast.data.dataset import Dataset
from cpseg_fast.data.files import SPLIT_DIRECTORY, normalize_name
from cpseg_fast.data.messages import EMPTY_MASK_NOTE, format_file_note
from cpseg_fast.data.probing import (
    ImageRecord,
    Purpose,
    check_image,
    map_in_threads,
    raise_errors,
    should_decode,
)
from cpseg_fast.data.yolo_splits import Split, YoloConfig, list_source, read_text

MAX_OVERSHOOT = 0.5  # of a coordinate beyond [0, 1]; more means that the coordinates are not normalized
PIXEL_DECIMALS = 2  # rounding removes the error of normalized coordinates, so that 14 is not 13.99997


class _LabeledImage(NamedTuple):
    image: ImageRecord
    line_numbers: list[int]
    class_indices: list[int]
    polygons: Polygons


def read_yolo(
    path: Path,
    split: Split,
    purpose: Purpose,
    images: Path | None = None,
    *,
    images_replace_split: bool = True,
) -> Dataset:
    """Read and validate one split of the dataset that the YAML file `path` describes.

    `images` may be the dataset's directory or one that contains the split. With `images_replace_split`, any
    other directory is read instead of the split. Invalid input raises ValueError.
    """
    if images and not images.is_dir():
        raise ValueError(f"the image directory {images} does not exist")
    try:
        config, notes = YoloConfig.read(path), list[str]()
        names = config.get_class_names()
        image_paths = _select_images(config, split, images, images_replace_split, notes)
        return _build_dataset(path, image_paths, names, purpose, notes)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def _select_images(
    config: YoloConfig, split: Split, images: Path | None, images_replace_split: bool, notes: list[str]
) -> list[Path]:
    if not (images and images_replace_split):
        return config.list_split(split, images, notes)
    split_notes: list[str] = []
    try:
        paths = config.list_split(split, images, split_notes)
    except ValueError:
        # Reading all of a directory that holds several splits would mix them.
        directories = [path.name for pattern in ("*/", "images/*/") for path in images.glob(pattern)]
        if images.samefile(config.path.parent) or any(map(SPLIT_DIRECTORY.fullmatch, directories)):
            raise
    else:
        if all(parent.resolve().is_relative_to(images.resolve()) for parent in {p.parent for p in paths}):
            notes += split_notes
            return paths
    if not (paths := sorted(list_source(images, [], notes), key=str)):
        raise ValueError(f"the image directory {images} has no images")
    notes.append(f"reading the images in {images} instead of the {split} split")
    return paths


def _build_dataset(
    path: Path, image_paths: list[Path], names: dict[int, str], purpose: Purpose, notes: list[str]
) -> Dataset:
    label_paths, unused_paths = _find_label_files(image_paths)
    decode = should_decode(image_paths, purpose)

    def read_image(index: int) -> _LabeledImage:
        return _read_labels(check_image(image_paths[index], {}, decode=decode), label_paths[index], names)

    items = raise_errors(map_in_threads(read_image, range(len(image_paths)), "Reading labels"), "images")
    unlabeled = [image for image, label in zip(image_paths, label_paths, strict=True) if label is None]
    if len(unlabeled) == len(image_paths) and purpose != "scoring":
        expected = _get_label_directory(unlabeled[0].parent) / f"{unlabeled[0].stem}.txt"
        raise ValueError(f"no image has a label file: expected {expected} for {unlabeled[0]}")
    notes += format_file_note("images have no label file and are background", unlabeled)
    notes += format_file_note("label files have no image", unused_paths)

    polygons = Polygons.cat([item.polygons for item in items])
    image_index = np.repeat(np.arange(len(items)), [len(item.polygons) for item in items])
    has_pixels = find_nonempty_masks(polygons, np.array([item.image.size for item in items])[image_index])
    line_numbers = [number for item in items for number in item.line_numbers]
    empty_rows = [f"{label_paths[image_index[i]]}:{line_numbers[i]}" for i in np.flatnonzero(~has_pixels)]
    notes += format_file_note(f"rows {EMPTY_MASK_NOTE}", empty_rows)

    first_index_by_name = {name: index for index, name in reversed(names.items())}
    classes = list(dict.fromkeys(names.values()))  # indices with the same name are one class
    label_by_name = {name: label for label, name in enumerate(classes)}
    labels = [label_by_name[names[index]] for item in items for index in item.class_indices]
    dataset = assemble_dataset(
        [item.image for item in items],
        polygons,
        image_index=image_index,
        labels=np.array(labels, np.int64),
        classes=classes,
        notes=notes,
        annotation_paths=[path, *filter(None, label_paths)],
        has_pixels=has_pixels,
    )
    return replace(dataset, category_ids=[first_index_by_name[name] + 1 for name in classes])


def _get_label_directory(image_directory: Path) -> Path:
    """Replace the last `images` component by `labels`. Without one, labels are beside the images."""
    parts = list(image_directory.absolute().parts)
    for index in reversed(range(len(parts))):
        if parts[index].lower() == "images":
            parts[index] = "Labels" if Path(*parts[:index], "Labels").is_dir() else "labels"
            break
    return Path(*parts)


def _find_label_files(image_paths: list[Path]) -> tuple[list[Path | None], list[Path]]:
    """Return each image's label file or None, and the label files beside those that have no image."""

    @cache
    def list_label_files(image_directory: Path) -> tuple[dict[str, Path], dict[str, Path]]:
        directory = _get_label_directory(image_directory)
        paths = sorted((directory if directory.is_dir() else image_directory).glob("[!.]*.[tT][xX][tT]"))
        return {path.stem: path for path in paths}, {normalize_name(path.stem): path for path in paths}

    label_paths = []
    for image_path in image_paths:
        by_stem, by_normalized_stem = list_label_files(image_path.parent)
        label_paths.append(
            by_stem.get(image_path.stem) or by_normalized_stem.get(normalize_name(image_path.stem))
        )
    orphans = []
    for directory in sorted({image_path.parent for image_path in image_paths}):
        stems = {normalize_name(path.stem) for path in directory.iterdir() if path.suffix.lower() != ".txt"}
        orphans += [path for stem, path in list_label_files(directory)[1].items() if stem not in stems]
    return label_paths, [path for path in orphans if path.name != "classes.txt"]


def _read_labels(image: ImageRecord, path: Path | None, names: dict[int, str]) -> _LabeledImage:
    line_numbers, class_indices, segmentations = [], [], []
    for line_number, line in enumerate(read_text(path).splitlines() if path else [], 1):
        if fields := line.partition("#")[0].split():
            try:
                class_index, points = _parse_row(fields, names)
            except ValueError as error:
                raise ValueError(f"line {line_number} of {path} {error}") from error
            line_numbers.append(line_number)
            class_indices.append(class_index)
            segmentations.append([(points * image.size[::-1]).round(PIXEL_DECIMALS).ravel().tolist()])
    return _LabeledImage(image, line_numbers, class_indices, Polygons.from_coco(segmentations))


def _parse_row(fields: list[str], names: dict[int, str]) -> tuple[int, np.ndarray]:
    """Return the class index and the normalized points [K,2]. Errors continue the phrase "line N of FILE"."""
    try:
        class_index, *coordinates = map(float, fields)
    except ValueError as error:
        raise ValueError(f"must hold numbers separated by spaces: {str(error)[:80]}") from error
    if len(coordinates) == 4:
        raise ValueError(
            "holds a box and no polygon: outline the object, or export the dataset for segmentation"
        )
    if len(coordinates) < 6 or len(coordinates) % 2:
        raise ValueError(
            f"has {len(coordinates)} values after the class index, but a polygon has three or more x y pairs "
            "and no confidence"
        )
    if class_index not in names:
        raise ValueError(
            f"has class index {fields[0]}, but names has the indices {min(names)} to {max(names)}"
        )
    points = np.array(coordinates).reshape(-1, 2)
    if not abs(points - 0.5).max() <= 0.5 + MAX_OVERSHOOT:
        raise ValueError(
            f"has coordinates from {points.min():g} to {points.max():g}, but they must be fractions of the "
            "image's width and height, from 0 to 1"
        )
    return int(class_index), points
