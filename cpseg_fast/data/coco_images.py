"""Locates and checks the images of a COCO file."""

from collections import Counter
from contextlib import suppress
from typing import Any

from cpseg_fast.data.files import ImageDirectory
from cpseg_fast.data.messages import format_truncated_list
from cpseg_fast.data.probing import (
    ImageRecord,
    Purpose,
    Size,
    check_image,
    map_in_threads,
    raise_errors,
    should_decode,
)

MAX_PROBED_IMAGES = 500  # before training; `Dataset.decode_image` checks the others when it reads them


def locate_images(
    directory: ImageDirectory,
    records: list[dict[str, Any]],
    mask_sizes: dict[int, dict[str, Any]],
    purpose: Purpose,
) -> tuple[list[ImageRecord], list[str]]:
    """Return the file of each record, and notes. One ValueError reports all invalid images.

    `mask_sizes` holds the `size` of the RLEs of an image, by image index and then by a name for messages.
    """
    names = [str(record["file_name"]) for record in records]
    paths, errors = _resolve_names(directory, names)
    declared_sizes = {}
    for image in paths:
        values = {"its record": [records[image].get("height"), records[image].get("width")]}
        values |= mask_sizes.get(image, {})
        declared_sizes[image] = {key: size for key, value in values.items() if (size := _parse_size(value))}
    decode = should_decode(list(paths.values()), purpose)

    def probe_images(indices: list[int]) -> dict[int, ImageRecord | str]:
        def probe(image: int) -> ImageRecord:
            return check_image(paths[image], declared_sizes[image], decode=decode)

        return dict(zip(indices, map_in_threads(probe, indices, "Checking images"), strict=True))

    stride = -(-len(names) // MAX_PROBED_IMAGES) if purpose == "training" else 1
    unprobed = {
        image: ImageRecord(paths[image], next(iter(sizes.values())))
        for image, sizes in declared_sizes.items()
        if image % stride and len(set(sizes.values())) == 1
    }
    results = errors | probe_images([image for image in paths if image not in unprobed])
    has_errors = any(isinstance(result, str) for result in results.values())
    results |= probe_images(list(unprobed)) if has_errors else unprobed
    images = raise_errors([results[image] for image in range(len(names))], "images")
    return images, _check_identities(directory, names, list(paths.values()))


def _resolve_names(directory: ImageDirectory, names: list[str]) -> tuple[dict[int, str], dict[int, str]]:
    """Return the paths and the error messages, by image index."""
    paths, errors = {}, {}
    name_by_path: dict[str, str] = {}
    for image, name in enumerate(names):
        try:
            path = directory.find_file(name)
        except ValueError as error:
            errors[image] = str(error)
            continue
        if name_by_path.setdefault(path, name) == name:
            paths[image] = path
        else:
            errors[image] = (
                f"the images {name_by_path[path]} and {name} both resolve to {path}: one is missing"
            )
    return paths, errors


def _parse_size(value: Any) -> Size | None:
    """Return [height, width], given as numbers or text, or None if they are absent or not positive."""
    with suppress(TypeError, ValueError, OverflowError):
        height, width = value
        size = int(float(height)), int(float(width))
        return size if min(size) > 0 else None
    return None


def _check_identities(directory: ImageDirectory, names: list[str], paths: list[str]) -> list[str]:
    """Return notes on the images whose `file_name` could denote another file."""
    notes = []
    alternatives = [
        f"{path} and not {alternative}"
        for name, path in zip(names, paths, strict=True)
        if (alternative := directory.find_alternative(name, path))
    ]
    if alternatives:
        notes.append(
            f"{len(alternatives):,} images differ from files of the same name beside the annotation file: "
            f"using {alternatives[0]}"
        )
    if repeated := [path for path, count in Counter(paths).items() if count > 1]:
        notes.append(f"{len(repeated):,} files have several image ids: {format_truncated_list(repeated)}")
    return notes
