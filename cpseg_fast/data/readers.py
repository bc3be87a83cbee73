"""Selects the reader for an annotation path, and relates the datasets and models of different formats."""

from dataclasses import replace
from os import PathLike
from pathlib import Path

from cpseg_fast.data.coco import read_coco
from cpseg_fast.data.dataset import Dataset
from cpseg_fast.data.label_images import CLASS_NAME, read_label_images
from cpseg_fast.data.probing import Purpose
from cpseg_fast.data.yolo import read_yolo
from cpseg_fast.data.yolo_splits import Split

YAML_SUFFIXES = (".yaml", ".yml")

type PathArgument = str | PathLike[str]


def read_dataset(
    images: PathArgument | None,
    annotations: PathArgument,
    purpose: Purpose,
    *,
    images_replace_split: bool = True,
) -> Dataset:
    """Read a COCO file, a directory of label images or a YOLO dataset. Invalid input raises ValueError.

    Scoring reads the `val` split of a YOLO dataset, and the other purposes its `train` split.
    `images_replace_split` is as in `read_yolo`.
    """
    path, image_directory = Path(annotations), None if images is None else Path(images)
    if not path.exists():
        raise FileNotFoundError(f"the annotations {path} do not exist")
    if path.is_dir():
        return read_label_images(image_directory or path, path, purpose)
    if path.suffix.lower() in YAML_SUFFIXES:
        split: Split = "val" if purpose == "scoring" else "train"
        return read_yolo(path, split, purpose, image_directory, images_replace_split=images_replace_split)
    if image_directory is None:
        raise ValueError(
            f"{path} is read as a COCO file, which needs the directory of its images as --images"
        )
    return read_coco(image_directory, path, purpose)


def match_unnamed_class(dataset: Dataset, classes: list[str], category_ids: list[int | str]) -> Dataset:
    """Rename the one annotated class of `dataset` to a model's one class, if either is from label images."""
    labels = dataset.labels.unique().tolist() if len(dataset.classes) > 1 else [0]
    if len(classes) != 1 or len(labels) != 1 or classes[0] in dataset.classes:
        return dataset
    if dataset.classes == [CLASS_NAME]:
        return replace(dataset, classes=classes, category_ids=category_ids)
    if classes == [CLASS_NAME]:
        names = [CLASS_NAME if label == labels[0] else name for label, name in enumerate(dataset.classes)]
        return replace(dataset, classes=names)
    return dataset


def check_validation_images(training: Dataset, validation: Dataset) -> None:
    """Raise ValueError if both datasets resolve to one image file, and have no object on it in common."""

    def get_boxes(dataset: Dataset, image: int) -> set[tuple[float, ...]]:
        return set(map(tuple, dataset.polygons[dataset.get_object_range(image)].boxes().round().tolist()))

    training_index = {path: image for image, path in enumerate(training.paths.tolist())}
    for image, path in enumerate(validation.paths.tolist()):
        if path in training_index:
            training_boxes, boxes = get_boxes(training, training_index[path]), get_boxes(validation, image)
            if training_boxes and boxes and training_boxes.isdisjoint(boxes):
                raise ValueError(
                    f"the validation annotations resolve to the training image {path}, but describe other "
                    "objects: pass the directory of the validation images as --val-images"
                )
