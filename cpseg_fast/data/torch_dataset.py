"""Reads a user's map-style dataset. Its annotations are kept as polygons, and its images are read again."""

import random
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from cpseg_fast import RLE, Polygons
from cpseg_fast.data.assembly import assemble_dataset, find_nonempty_masks
from cpseg_fast.data.dataset import Dataset
from cpseg_fast.data.images import decode_image
from cpseg_fast.data.messages import EMPTY_MASK_NOTE, format_file_note
from cpseg_fast.data.probing import ImageRecord
from cpseg_fast.data.segmentations import collect_parts, merge_parts

REPEATED_ITEM_COUNT = 8  # items that are read again before training, to detect random transforms
_ITEM_LOCK = threading.RLock()  # guards the global generators, and datasets that are not thread-safe


class _Item(NamedTuple):
    image: Tensor  # [C,H,W]
    polygons: Polygons
    labels: np.ndarray  # [N]
    crowd: np.ndarray  # [N] bool


@dataclass(frozen=True)
class _ImageLoader:
    """Returns an item's image, provided that the item's objects are those that were read first."""

    source: Any
    name: str
    dataset: Dataset

    def __call__(self, index: int) -> Tensor:
        item = _read_item(self.source, self.name, index, seed=index)
        if not _has_recorded_objects(self.dataset, index, item):
            raise ValueError(
                f"{self.name}[{index}] has other objects each time it is read, although the global "
                "generators of torch, NumPy and random are seeded: remove its random transforms, as training "
                "augments images and objects itself"
            )
        return item.image


def read_torch_dataset(source: Any, classes: Sequence[str], name: str = "dataset") -> Dataset:
    """Read every item of `source` once. `name` denotes it in messages.

    Raises TypeError or ValueError, with the item's index, if an item is not `(image, target)` as documented.
    """
    if not (hasattr(source, "__len__") and hasattr(source, "__getitem__")) or isinstance(
        source, torch.utils.data.IterableDataset | str
    ):
        raise TypeError(
            f"{name} must be map-style, with __len__ and __getitem__, not {type(source).__name__}"
        )
    if not len(source):
        raise ValueError(f"{name} is empty")
    classes = _validate_classes(classes)
    images, targets = [], []
    for index in tqdm(range(len(source)), f"Reading {name}", unit="image", leave=False, delay=2):
        item = _read_item(source, name, index, seed=index)
        if len(invalid := item.labels[(item.labels < 0) | (item.labels >= len(classes))]):
            raise ValueError(
                f"{name}[{index}] has label {invalid[0]}, but labels index {len(classes)} classes from 0. "
                "If they start at 1, as in torchvision, put a background name first"
            )
        channel_count, height, width = item.image.shape
        images.append(ImageRecord(f"{name}[{index}]", (height, width), channel_count=channel_count))
        targets.append((item.polygons, item.labels, item.crowd))

    polygon_batches, labels, crowd = zip(*targets, strict=True)
    polygons = Polygons.cat(polygon_batches)
    image_index = np.repeat(np.arange(len(images)), list(map(len, labels)))
    has_pixels = find_nonempty_masks(polygons, np.array([image.size for image in images])[image_index])
    empty_objects = [images[index].path for index in image_index[~has_pixels]]
    dataset = assemble_dataset(
        images,
        polygons,
        image_index=image_index,
        labels=np.concatenate(labels),
        classes=classes,
        notes=format_file_note(f"objects {EMPTY_MASK_NOTE}", empty_objects),
        crowd=np.concatenate(crowd),
        has_pixels=has_pixels,
    )
    loader = _ImageLoader(source, name, dataset)
    is_random = False
    for index in dataset.sample_image_indices(REPEATED_ITEM_COUNT):
        image, redrawn = loader(index), _read_item(source, name, index, seed=len(source) + index)
        is_random |= not np.array_equal(image.double(), redrawn.image.double(), equal_nan=True)
    note = (
        f"{name} has random transforms: each image keeps one draw of them, to which augmentation is applied"
    )
    return replace(dataset, load_image=loader, notes=dataset.notes + [note] * is_random)


def _validate_classes(classes: Any) -> list[str]:
    if isinstance(classes, str | set | Mapping | None) or not all(isinstance(name, str) for name in classes):
        raise TypeError(f"classes must be a sequence of names, which the labels index, not {classes!r}")
    names = list(map(str, classes))
    if not names or len(set(names)) < len(names):
        raise ValueError(f"classes must be one or more distinct names, not {names}")
    return names


def _has_recorded_objects(dataset: Dataset, index: int, item: _Item) -> bool:
    rows = slice(*np.searchsorted(dataset.scoring.image_index, [index, index + 1]))
    return np.array_equal(item.labels, dataset.scoring.labels[rows]) and torch.equal(
        item.polygons[torch.from_numpy(dataset.scoring.has_pixels[rows])].points,
        dataset.polygons[dataset.get_object_range(index)].points,
    )


@contextmanager
def _seed_generators(seed: int) -> Iterator[None]:
    """Seed the global generators of torch, NumPy and `random` for the block, and restore them after it."""
    with _ITEM_LOCK, torch.random.fork_rng(devices=[]):
        python_state, numpy_state = random.getstate(), np.random.get_state()
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def _read_item(source: Any, name: str, index: int, *, seed: int) -> _Item:
    with _seed_generators(seed):
        try:
            item = source[index]
        except OSError as error:
            raise ValueError(f"cannot read {name}[{index}]: {error}") from error
        try:
            return _parse_item(item)
        except (TypeError, ValueError) as error:
            error_type = TypeError if isinstance(error, TypeError) else ValueError
            raise error_type(f"{name}[{index}]: {error}") from error


def _parse_item(item: Any) -> _Item:
    if not isinstance(item, tuple | list) or len(item) != 2 or not isinstance(item[1], Mapping):
        raise TypeError('an item must be (image, {"masks": ..., "labels": ...})')
    image, target = item
    # The copy is a plain tensor, and does not change if the dataset reuses its buffer.
    image = decode_image(image).detach().as_subclass(Tensor).to("cpu", copy=True)
    labels = _convert_to_array(target.get("labels", []))
    if labels.ndim != 1 or (labels.size and labels.dtype.kind not in "iu"):
        raise TypeError(f'"labels" must be integers of shape [N], not {labels.dtype} {list(labels.shape)}')
    if "masks" in target:
        polygons = _convert_masks(target["masks"], (image.shape[1], image.shape[2]))
    elif "polygons" in target:
        polygons = _convert_polygons(target["polygons"])
    elif not len(labels) and target.keys() <= {"image_id", "labels"}:  # torchvision's target without objects
        polygons = Polygons.from_coco([])
    else:
        raise ValueError(f'the target needs "masks" or "polygons", but has only {list(target)}')
    crowd = _convert_to_array(target.get("iscrowd", np.zeros(len(labels)))).astype(bool)
    for key, values in (("labels", labels), ("iscrowd", crowd)):
        if values.shape != (len(polygons),):
            raise ValueError(
                f'the target has {len(polygons)} objects, but "{key}" has shape {list(values.shape)}'
            )
    return _Item(image, polygons, labels.astype(np.int64), crowd)


def _convert_to_array(values: Any) -> np.ndarray:
    return values.numpy(force=True) if isinstance(values, Tensor) else np.asarray(values)


def _convert_masks(masks: Any, size: tuple[int, int]) -> Polygons:
    if not len(masks):
        return Polygons.from_coco([])
    if not isinstance(masks, RLE):
        masks = _convert_to_array(masks)
    shape = (len(masks), *masks.size) if isinstance(masks, RLE) else masks.shape
    if shape[1:] != size:
        raise ValueError(
            f'"masks" must have shape [N, {size[0]}, {size[1]}] as the image does, not {list(shape)}'
        )
    if isinstance(masks, RLE):
        return masks.to("cpu").to_polygons()
    if masks.dtype.kind == "f":  # resizing leaves fractions along the outlines
        masks = masks >= 0.5
    return Polygons.from_masks(torch.from_numpy(np.ascontiguousarray(masks != 0)))


def _convert_polygons(polygons: Any) -> Polygons:
    """Accept `Polygons`, or for each instance a COCO segmentation, points [K,2] or a list of those."""
    if isinstance(polygons, Polygons):
        return Polygons.cat([polygons.to("cpu")])
    return Polygons.from_coco([merge_parts(collect_parts(_convert_to_lists(entry))) for entry in polygons])


def _convert_to_lists(value: Any) -> Any:
    if isinstance(value, Tensor | np.ndarray):
        return value.tolist()
    return list(map(_convert_to_lists, value)) if isinstance(value, list | tuple) else value
