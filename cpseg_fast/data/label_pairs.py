"""Pairs label images with the images that they annotate, by name."""

import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from cpseg_fast.data.files import normalize_name
from cpseg_fast.data.formats import list_images
from cpseg_fast.data.messages import format_file_note

_LABEL_WORD = r"(?:masks?|labels?|lbls?|seg|segmentations?|instances?|annotations?|gt|ground[-_ ]?truth)"
_IMAGE_WORD = r"(?:images?|imgs?|raw)"
LABEL_AFFIX = re.compile(rf"(?:_cp)?[-_. ]{_LABEL_WORD}$|^{_LABEL_WORD}(?:[-_. ]|(?=\d))")
IMAGE_AFFIX = re.compile(rf"[-_. ]{_IMAGE_WORD}$|^{_IMAGE_WORD}(?:[-_. ]|(?=\d))")
LABEL_DIRECTORY, IMAGE_DIRECTORY = re.compile(_LABEL_WORD), re.compile(_IMAGE_WORD)
# What Cellpose writes beside its inputs. Its predicted masks count only if there are no others.
CELLPOSE_OUTPUT, CELLPOSE_PREDICTION = re.compile(r"_(?:flows|dp|outlines|cp_output)$"), "_cp_masks"
SUFFIX_START = re.compile(r"[-_. ](?=[^\W\d])")


class _File(NamedTuple):
    path: Path
    directories: tuple[str, ...]  # normalized, below the listed directory
    stem: str  # normalized

    def get_subdirectory(self) -> list[str]:
        """Return `directories` without those that only separate the images from the labels."""
        patterns = (LABEL_DIRECTORY, IMAGE_DIRECTORY)
        return [name for name in self.directories if not any(p.fullmatch(name) for p in patterns)]


def pair_label_images(images: Path, annotations: Path) -> tuple[list[tuple[Path, Path]], list[str]]:
    """Return the (image, label image) pairs sorted by image, and notes on the files that are in no pair.

    Raises ValueError if there is no pair, or if a file matches several others.
    """
    if not images.is_dir():
        raise ValueError(f"the image directory {images} does not exist")
    image_files, label_files = _list_files(images), _list_files(annotations)
    if images.samefile(annotations):
        label_files = [file for file in label_files if _has_label_name(file)]
        image_files = [file for file in image_files if not _has_label_name(file)]
    elif annotations.resolve().is_relative_to(images.resolve()):
        image_files = _exclude_directory(image_files, annotations)
    elif images.resolve().is_relative_to(annotations.resolve()):
        label_files = _exclude_directory(label_files, images)
    if not label_files:
        raise ValueError(
            "the directory has no label images: they are PNG or TIFF files, and need a suffix such as _masks "
            "if they are beside the images. For COCO or YOLO data, pass the .json or .yaml file"
        )
    if not image_files:
        raise ValueError(
            f"the image directory {images} has no images besides the label images: pass --images"
        )

    label_by_image = _match_files(image_files, label_files)
    if not label_by_image:
        raise ValueError(
            f"no label image has the name of an image, with or without a suffix such as _masks: "
            f"compare {label_files[0].path} with {image_files[0].path}"
        )
    used_labels = set(label_by_image.values())
    unlabeled = [file.path for file in image_files if file not in label_by_image]
    unused = [file.path for file in label_files if file not in used_labels]
    notes = format_file_note("images have no label image and are left out", unlabeled)
    notes += format_file_note("label images are paired with no image and are left out", unused)
    pairs = [(image.path, label.path) for image, label in label_by_image.items()]
    return sorted(pairs, key=lambda pair: str(pair[0])), notes


def _list_files(directory: Path) -> list[_File]:
    files = []
    for path in list_images(directory, output_suffix=".overlay.png").images:
        directories = tuple(map(normalize_name, path.relative_to(directory).parts[:-1]))
        files.append(_File(path, directories, normalize_name(path.stem).removesuffix(".ome")))
    return [file for file in files if not CELLPOSE_OUTPUT.search(file.stem)]


def _has_label_name(file: _File) -> bool:
    return bool(LABEL_AFFIX.search(file.stem) or any(map(LABEL_DIRECTORY.fullmatch, file.directories)))


def _exclude_directory(files: list[_File], directory: Path) -> list[_File]:
    resolved = directory.resolve()
    return [file for file in files if not file.path.parent.resolve().is_relative_to(resolved)]


def _match_files(images: list[_File], labels: list[_File]) -> dict[_File, _File]:
    """Apply ever looser rules, each to the label images that the earlier rules left without an image."""
    labels = [label for label in labels if not label.stem.endswith(CELLPOSE_PREDICTION)] or labels
    label_by_image: dict[_File, _File] = {}

    def apply_rule(image_affix: str | re.Pattern[str], label_affix: str | re.Pattern[str]) -> None:
        images_by_key, used_labels = defaultdict(list), set(label_by_image.values())
        for file in images:
            images_by_key[re.sub(image_affix, "", file.stem, count=1)].append(file)
        for label in labels:
            candidates = images_by_key.get(re.sub(label_affix, "", label.stem, count=1), [])
            image = None if label in used_labels else _select_image(label, candidates)
            if image and label_by_image.setdefault(image, label) != label:
                raise ValueError(
                    f"{label_by_image[image].path} and {label.path} are both label images of {image.path}: "
                    "keep one label image for each image in the directory"
                )

    apply_rule("", "")
    apply_rule("", LABEL_AFFIX)
    apply_rule(IMAGE_AFFIX, LABEL_AFFIX)
    if not label_by_image:
        stems = {image.stem for image in images}
        for suffix in sorted({_find_suffix(label.stem, stems) for label in labels}):
            apply_rule("", re.escape(suffix) + "$")
    return label_by_image


def _find_suffix(label_stem: str, image_stems: set[str]) -> str:
    """Return the shortest suffix, such as `_nuclei`, without which `label_stem` is one of `image_stems`."""
    starts = [match.start() for match in SUFFIX_START.finditer(label_stem)]
    return next((label_stem[start:] for start in reversed(starts) if label_stem[:start] in image_stems), "")


def _select_image(label: _File, images: list[_File]) -> _File | None:
    """Return the one of `images` in the label's subdirectory. A file in no subdirectory matches any."""
    subdirectory = label.get_subdirectory()
    matches = [image for image in images if image.get_subdirectory() == subdirectory] or [
        image for image in images if not (subdirectory and image.get_subdirectory())
    ]
    if len(matches) > 1:
        raise ValueError(f"the label image {label.path} matches both {matches[0].path} and {matches[1].path}")
    return matches[0] if matches else None
