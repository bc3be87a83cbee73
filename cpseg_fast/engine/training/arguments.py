"""Validates the arguments of `train`, and reads the data that they name."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, get_origin

import numpy as np

from cpseg_fast.config import Config
from cpseg_fast.data.dataset import Dataset
from cpseg_fast.data.readers import PathArgument, check_validation_images, match_unnamed_class, read_dataset
from cpseg_fast.data.torch_dataset import read_torch_dataset

OPTION_NAMES = (
    "val_annotations",
    "val_images",
    "val_dataset",
    "resume",
    "init_from",
    "device",
    "workers",
    "callbacks",
)


@dataclass(frozen=True)
class DataSources:
    """The arguments of `train` that name its data. An invalid combination raises TypeError."""

    images: PathArgument | None
    annotations: PathArgument | None
    dataset: Any
    classes: Sequence[str] | None
    val_images: PathArgument | None
    val_annotations: PathArgument | None
    val_dataset: Any

    def __post_init__(self) -> None:
        if self.dataset is None and self.annotations is None:
            raise TypeError("train needs either annotations, or dataset and classes")
        if self.dataset is not None and (self.images is not None or self.annotations is not None):
            raise TypeError("train takes either images and annotations or a dataset, not both")
        if (self.dataset is None) != (self.classes is None):
            raise TypeError("dataset and classes must be passed together; annotations name their own classes")
        if self.val_dataset is not None and self.val_annotations is not None:
            raise TypeError("train takes either val_annotations or val_dataset, not both")
        if self.val_images is not None and self.val_annotations is None:
            raise ValueError("--val-images needs --val-annotations")

    def read_training_set(self) -> Dataset:
        if self.annotations is None:
            dataset = read_torch_dataset(self.dataset, self.classes or [])
        else:
            dataset = read_dataset(self.images, self.annotations, "training")
        if dataset.crowd.all():
            raise ValueError(f"{self.annotations or 'dataset'} has no objects to train on")
        return dataset

    def read_validation_set(self, training: Dataset) -> Dataset | None:
        if self.val_dataset is not None:
            return read_torch_dataset(self.val_dataset, training.classes, "val_dataset")
        if self.val_annotations is None:
            return None
        has_own_images = self.val_images is not None
        images = self.val_images if has_own_images else self.images
        if not has_own_images and self._has_labels_beside_images() and Path(self.val_annotations).is_dir():
            images = None  # the validation images are beside their label images too
        validation = read_dataset(
            images, self.val_annotations, "scoring", images_replace_split=has_own_images
        )
        if not has_own_images:
            check_validation_images(training, validation)
        return match_unnamed_class(validation, training.classes, training.category_ids)

    def _has_labels_beside_images(self) -> bool:
        return bool(self.images and self.annotations and Path(self.images).samefile(self.annotations))


def parse_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return `settings` with the types of `Config`'s fields, and without those that are None.

    Raises TypeError for an unknown name or a value of another type.
    """
    fields_by_name = {setting.name: setting for setting in fields(Config)}
    parsed = {}
    for name, value in settings.items():
        if name not in fields_by_name:
            matches = difflib.get_close_matches(name, [*fields_by_name, *OPTION_NAMES], 1)
            advice = (
                f"did you mean {matches[0]!r}?" if matches else "`cpseg-fast train --help` lists the settings"
            )
            raise TypeError(f"train has no setting {name!r}: {advice}")
        if value is None:
            continue
        setting, array = fields_by_name[name], np.asarray(value)  # converts NumPy scalars, lists and tensors
        is_tuple, is_text = get_origin(setting.type) is tuple, isinstance(setting.default, str)
        is_integer = setting.type in (int, tuple[int, ...])
        kinds = "U" if is_text else "iu" if is_integer else "biuf"
        if array.ndim > is_tuple or (array.size and array.dtype.kind not in kinds):
            expected = "a string" if is_text else "an integer" if is_integer else "a number or a bool"
            raise TypeError(f"{name} must be {expected}{' for each entry' * is_tuple}, not {value!r}")
        parsed[name] = tuple(array.ravel().tolist()) if is_tuple else array.item()
    return parsed
