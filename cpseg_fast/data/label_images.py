"""Reads datasets of label images, in which 0 is the background and every other value is one object."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from cpseg_fast import RLE, Polygons, rasterize
from cpseg_fast.data.assembly import assemble_dataset
from cpseg_fast.data.dataset import Dataset
from cpseg_fast.data.formats import is_tiff_file
from cpseg_fast.data.images import read_label_image
from cpseg_fast.data.label_pairs import pair_label_images
from cpseg_fast.data.messages import format_file_note
from cpseg_fast.data.probing import (
    ImageRecord,
    Purpose,
    check_image,
    map_in_threads,
    raise_errors,
    should_decode,
)

CLASS_NAME = "object"  # label images name no class
FULL_SCALE_VALUES = (255, 65535)
MIN_REGION_FRACTION = 0.1  # of an object's largest region; smaller ones are stray pixels
MIN_SCATTERED_REGIONS = 3  # an object that is partly hidden often has two
MAX_SPECK_AREA = 2  # pixels of one color on an antialiased edge
VOC_VOID_INDEX, VOC_VOID_COLOR = 255, (224, 224, 192)  # Pascal VOC's band around each object


class _LabeledImage(NamedTuple):
    image: ImageRecord
    path: Path
    polygons: Polygons
    values: list[int]  # of each object
    region_counts: np.ndarray  # [N]
    has_frame: bool  # one object surrounds the others, as a nonzero background would


def read_label_images(images: Path, annotations: Path, purpose: Purpose) -> Dataset:
    """Read and validate the label images under `annotations`. Invalid input raises ValueError."""
    try:
        pairs, notes = pair_label_images(images, annotations)
        decode = should_decode([image_path for image_path, _ in pairs], purpose)
        results = map_in_threads(lambda pair: _read_pair(*pair, decode=decode), pairs, "Reading label images")
        items = _split_binary_masks(raise_errors(results, "label images"), notes)
        _check_instances(items, notes)
    except ValueError as error:
        raise ValueError(f"{annotations}: {error}") from error
    image_index = np.repeat(np.arange(len(items)), [len(item.polygons) for item in items])
    return assemble_dataset(
        [item.image for item in items],
        Polygons.cat([item.polygons for item in items]),
        image_index=image_index,
        labels=np.zeros_like(image_index),
        classes=[CLASS_NAME],
        notes=notes,
        annotation_paths=[item.path for item in items],
    )


def _read_pair(image_path: Path, path: Path, *, decode: bool) -> _LabeledImage:
    pixels = _read_pixels(path)
    image = check_image(image_path, {f"its label image {path}": pixels.shape[:2]}, decode=decode)
    is_color = pixels.ndim == 3
    item = _trace_objects(image, path, _convert_colors(pixels, path) if is_color else pixels)
    if is_color and len(item.values) > 1:
        _check_colors(item)
    return item


def _read_pixels(path: Path) -> np.ndarray:
    """Return non-negative labels [H,W], or colors [H,W,3] if the channels differ."""
    if path.suffix.lower() in (".jpg", ".jpeg", ".jfif"):
        raise ValueError(
            f"the label image {path} is a JPEG, whose compression alters values: use PNG or TIFF"
        )
    pixels = read_label_image(path)
    # The last of two or four channels is alpha. In a TIFF it may be a second set of labels instead.
    if (
        pixels.ndim == 3
        and pixels.shape[2] in (2, 4)
        and (not is_tiff_file(path) or pixels[..., -1].min() in FULL_SCALE_VALUES)
    ):
        pixels = _remove_alpha(pixels)
    if pixels.ndim == 3 and (pixels == pixels[..., :1]).all():
        pixels = pixels[..., 0]
    if pixels.dtype.kind == "f":
        is_whole = np.isfinite(pixels) & (pixels == pixels.round())
        if not is_whole.all():
            raise ValueError(
                f"the label image {path} has the value {pixels[~is_whole][0]:g}, which is no integer"
            )
        pixels = pixels.astype(np.int64)
    if pixels.min() < 0:
        raise ValueError(f"the label image {path} has the value {pixels.min()}, but the background must be 0")
    return _apply_palette(pixels, path)


def _remove_alpha(pixels: np.ndarray) -> np.ndarray:
    """Return the colors of `pixels [H,W,C]` with 0 where transparent, or their opacity if all are black."""
    colors, is_opaque = pixels[..., :-1], pixels[..., -1:] > 0
    if is_opaque.all():
        return colors
    colors = colors * is_opaque
    return colors if colors.any() else is_opaque * np.uint8(255)


def _apply_palette(labels: np.ndarray, path: Path) -> np.ndarray:
    """Set the palette indices to 0 whose colors mark them as no object. Other files are unchanged."""
    colors = np.zeros((0, 3))
    with suppress(Exception), Image.open(path) as image:  # Pillow does not open every TIFF
        if image.mode == "P":
            colors = np.reshape(image.getpalette() or [], (-1, 3))
    if len(colors) <= labels.max():
        return labels
    # Image optimizers reorder the palette.
    if colors[0].any() and not colors[background := np.bincount(labels.ravel()).argmax()].any():
        return np.where(labels == background, 0, labels.astype(np.int32) + 1)
    if len(colors) > VOC_VOID_INDEX and tuple(colors[VOC_VOID_INDEX]) == VOC_VOID_COLOR:
        return np.where(labels == VOC_VOID_INDEX, 0, labels)
    return labels


def _convert_colors(colors: np.ndarray, path: Path) -> np.ndarray:
    """Return one integer [H,W] for each color of `colors [H,W,3]`; 0 for black."""
    if colors.shape[2] != 3 or colors.dtype != np.uint8:
        raise ValueError(
            f"the label image {path} has {colors.shape[2]} channels of {colors.dtype} that differ: "
            "save one channel with an integer for each object"
        )
    labels = colors.astype(np.int32) @ np.array([1 << 16, 1 << 8, 1], np.int32)
    if labels.all():
        raise ValueError(f"the label image {path} is in color and has no black, which must be its background")
    return labels


def _trace_objects(image: ImageRecord, path: Path, labels: np.ndarray) -> _LabeledImage:
    masks, values = RLE.from_label_image(labels)
    polygons = masks.to_polygons()
    part_count = len(polygons.holes)
    regions = Polygons(
        polygons.points, polygons.part_starts, torch.arange(part_count + 1), torch.zeros_like(polygons.holes)
    )
    areas = regions.areas().numpy() * ~polygons.holes.numpy()
    instance = np.repeat(np.arange(len(polygons)), polygons.instance_starts.diff().numpy())
    largest = np.zeros(len(polygons))
    np.maximum.at(largest, instance, areas)
    region_counts = np.bincount(
        instance[areas >= MIN_REGION_FRACTION * largest[instance]], minlength=len(largest)
    )
    height, width = image.size
    spans_image = (polygons.boxes() == torch.tensor([0, 0, width, height])).all(1).numpy()
    has_holes = np.bincount(instance[polygons.holes.numpy()], minlength=len(largest)) > 0
    has_frame = bool((spans_image & has_holes & (2 * masks.areas().numpy() > height * width)).any())
    return _LabeledImage(image, path, polygons, values.tolist(), region_counts, has_frame)


def _check_colors(item: _LabeledImage) -> None:
    """Viewers reuse and blend colors, so a color is an object only if it is one region."""
    advice = "save the labels as one channel with an integer for each object"
    if 2 * (item.polygons.areas() <= MAX_SPECK_AREA).sum() > len(item.values):
        raise ValueError(
            f"the label image {item.path} is in color, and most of its {len(item.values):,} colors cover at "
            f"most {MAX_SPECK_AREA} pixels, as after antialiasing or compression: {advice}"
        )
    for value, count in zip(item.values, item.region_counts, strict=True):
        if count > 1:
            raise ValueError(
                f"the label image {item.path} is in color, and #{value:06x} covers {count} separate regions, "
                f"which may be one object or several: {advice}"
            )


def _split_binary_masks(items: list[_LabeledImage], notes: list[str]) -> list[_LabeledImage]:
    """Replace the one value of each binary mask by its 8-connected components."""
    all_binary = all(len(item.values) <= 1 for item in items)
    results, split_paths = [], []
    for item in items:
        is_binary = len(item.values) == 1 and (
            all_binary
            or item.values[0] in FULL_SCALE_VALUES
            or item.region_counts[0] >= MIN_SCATTERED_REGIONS
        )
        if is_binary and item.has_frame:
            raise ValueError(
                f"the label image {item.path} is binary and seems inverted: its background must be 0, but "
                f"{item.values[0]} covers most of it and surrounds the rest"
            )
        if is_binary:
            split_paths.append(item.path)
            item = _split_components(item)
        results.append(item)
    description = "label images are binary, so each connected region is one object, even if objects touch"
    notes += format_file_note(description, split_paths)
    return results


def _split_components(item: _LabeledImage) -> _LabeledImage:
    from scipy import ndimage

    if (~item.polygons.holes).sum() == 1:
        return item
    labels, _ = ndimage.label(rasterize(item.polygons, item.image.size)[0].numpy(), np.ones((3, 3)))
    components = _trace_objects(item.image, item.path, labels)
    return components._replace(region_counts=np.ones_like(components.region_counts))


def _check_instances(items: list[_LabeledImage], notes: list[str]) -> None:
    """Raise ValueError if the values of most files cannot be object ids on a background of 0."""
    framed = [item.path for item in items if item.has_frame]
    if 2 * len(framed) > sum(bool(item.values) for item in items):
        raise ValueError(
            f"the background of a label image must be 0, but in {framed[0]} and most others a nonzero value "
            "covers most of the image and surrounds the objects"
        )
    scattered = [
        f"value {item.values[index]} in {item.path}"
        for item in items
        for index in np.flatnonzero(item.region_counts >= MIN_SCATTERED_REGIONS)
    ]
    if 2 * len(scattered) >= max(1, sum(len(item.values) for item in items)):
        raise ValueError(
            f"most values cover {MIN_SCATTERED_REGIONS} or more separate regions, as does {scattered[0]}: "
            "they seem to be classes or interpolated values, but each object needs a value of its own"
        )
    notes += format_file_note(
        f"objects consist of {MIN_SCATTERED_REGIONS} or more separate regions", scattered
    )
