"""Resolves the `file_name` of an annotation to an image file."""

import filecmp
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

# Directory names that do not distinguish one set of images from another.
GENERIC_DIRECTORIES = {"data", "dataset", "image", "images", "img", "imgs", "jpegimages"}
SPLIT_DIRECTORY = re.compile(r"(?:images?[-_])?(train|val|test)(?:ing|id|idation)?[-_]?(?:\d+|images|set)?")
# An absolute path, a URL, a path that leaves its base directory, or a path in Label Studio's storage.
EXTERNAL_PATH = re.compile(r"/|[a-z][a-z0-9]*:|(.*/)?(\.\.|upload|images/\d+)/", re.IGNORECASE)


def walk_files(directory: Path, skipped: dict[str, list[Path]] | None = None) -> list[Path]:
    """Return the files under `directory`, sorted. `skipped` receives hidden and unreadable paths."""
    skipped = defaultdict(list) if skipped is None else skipped

    def record_error(error: OSError) -> None:
        skipped["unreadable directories"].append(Path(error.filename))

    paths = []
    for parent, subdirectories, names in os.walk(directory, onerror=record_error, followlinks=True):
        for name in sorted(subdirectories + names):
            if name[0] == ".":
                skipped["hidden files or directories"].append(Path(parent, name))
        current = Path(parent).resolve()
        # A symlink to an ancestor would recurse forever.
        subdirectories[:] = [
            name
            for name in subdirectories
            if name[0] != "." and not current.is_relative_to((current / name).resolve())
        ]
        paths += [Path(parent, name) for name in names if name[0] != "."]
    return sorted(paths)


class ImageDirectory:
    """A directory tree of images, indexed by file name on the first inexact lookup.

    `annotation_directory` contains the annotation file, to which a `file_name` may be relative.
    """

    def __init__(self, root: Path, annotation_directory: Path) -> None:
        if not root.is_dir():
            raise ValueError(f"the image directory {root} does not exist")
        self.root, self.annotation_directory = root, annotation_directory
        self._list_files = cache(_list_files)

    @cached_property
    def _paths_by_name(self) -> dict[str, list[Path]]:
        files = defaultdict(list)
        for path in walk_files(self.root):
            files[_split_normalized_path(path.name)[0]].append(path)
        return files

    def find_file(self, name: str) -> str:
        """Return `root / name`, or else the file whose path has the longest common suffix with `name`.

        Raises ValueError if there is no such file, if there are several, or if `name` denotes another image.
        """
        directory_name, separator, file_name = name.replace("\\", "/").rpartition("/")
        is_inside_root = not name.startswith(("/", "\\")) and ".." not in directory_name.split("/")
        if is_inside_root and (
            path := self._list_files(self.root, directory_name + separator).get(file_name)
        ):
            return path

        components = _split_normalized_path(name) or [""]
        match_lengths = {
            file: _count_common_components(components, _split_normalized_path(str(_make_absolute(file))))
            for file in self._paths_by_name.get(components[0], [])
        }
        if not match_lengths:
            raise ValueError(f"the image {name} is missing: no such file under {self.root}")
        max_length = max(match_lengths.values())
        matches = [file for file in match_lengths if match_lengths[file] == max_length]
        if len(matches) > 1:
            raise ValueError(f"the image {name} is ambiguous: {matches[0]} and {matches[1]} match equally")
        if max_length < len(components) and (conflict := self._find_conflict(name, matches[0], max_length)):
            raise ValueError(
                f"the image {name} is missing under {self.root}: {matches[0]} has the same name, but "
                f"{conflict}; correct the image directory or the file_name"
            )
        return str(matches[0])

    def find_alternative(self, name: str, path: str) -> str | None:
        """Return the file at `name` relative to the annotation file, if its content differs from `path`."""
        directory_name, separator, file_name = name.replace("\\", "/").rpartition("/")
        alternative = self._list_files(self.annotation_directory, directory_name + separator).get(file_name)
        if alternative and alternative != path and _is_different_file(Path(alternative), Path(path)):
            return alternative
        return None

    def _find_conflict(self, name: str, path: Path, match_length: int) -> str | None:
        """Return why `path`, which matches only the last `match_length` components of `name`, is not it."""
        for alternative in self._list_alternatives(name, path, match_length):
            if _is_different_file(alternative, path):
                return f"differs from {alternative}"

        components = _split_normalized_path(name)
        declared = _remove_generic_directories(components[1:])
        actual_variants = [
            _remove_generic_directories(_split_normalized_path(str(variant))[1:])
            for variant in (_make_absolute(path), path.resolve())
        ]
        if any(actual[: len(declared)] == declared for actual in actual_variants):
            return None
        index = _count_common_components(declared, actual_variants[0])
        conflict = f"is not in a directory named {declared[index]}"
        if not EXTERNAL_PATH.match(name.replace("\\", "/")):
            return conflict

        # The directories of an external path need not exist here, so a mismatch alone is no conflict.
        branch_directory = _make_absolute(path).parents[min(match_length, len(path.parents) - 1)]
        if branch_directory.is_relative_to(_make_absolute(self.root)):
            sibling = branch_directory / _split_path(name)[-1 - match_length]
            if sibling.is_dir() and sibling.name.casefold() not in GENERIC_DIRECTORIES:
                return f"is not in {sibling}"
        directory_names = [declared[index], *actual_variants[0][index : index + 1]]
        splits = {match[1] for match in map(SPLIT_DIRECTORY.fullmatch, directory_names) if match}
        return conflict if len(splits) > 1 else None

    def _list_alternatives(self, name: str, path: Path, match_length: int) -> Iterator[Path]:
        """Yield the suffixes of `name` beyond `match_length`, relative to each directory above the data."""
        components, annotation_directory = _split_path(name), self.annotation_directory.resolve()
        ancestors = [
            *_make_absolute(path).parents,
            annotation_directory,
            *annotation_directory.parents,
        ]
        for directory in dict.fromkeys(ancestors):
            for start in range(len(components) - match_length):
                yield directory.joinpath(*components[start:])


def normalize_name(name: str) -> str:
    """Return the same key for names that differ only in case or Unicode form."""
    return unicodedata.normalize("NFC", name).casefold()


def _list_files(base_directory: Path, name: str) -> dict[str, str]:
    """Return the paths of the files in `base_directory / name`, by name. One listing replaces many stats."""
    directory = base_directory / name
    with suppress(OSError, ValueError), os.scandir(directory) as entries:
        return {entry.name: entry.path.removeprefix("./") for entry in entries if entry.is_file()}
    return {}


def _make_absolute(path: Path) -> Path:
    """Remove `..` components but keep symlinks, whose names a `file_name` may contain."""
    return Path(os.path.normpath(path.absolute()))


def _split_path(name: str) -> list[str]:
    """Return the file and directory names in a POSIX path, Windows path or URL."""
    return [part for part in re.split(r"[/\\]", unquote(name)) if part not in ("", ".", "..")]


def _split_normalized_path(name: str) -> list[str]:
    """Return `_split_path(name)` in reverse order, normalized for case and Unicode form."""
    return list(map(normalize_name, reversed(_split_path(name))))


def _remove_generic_directories(names: list[str]) -> list[str]:
    return [name for name in names if name not in GENERIC_DIRECTORIES]


def _count_common_components(first: list[str], second: list[str]) -> int:
    return sum(takewhile(bool, map(str.__eq__, first, second)))


def _is_different_file(candidate: Path, path: Path) -> bool:
    return (
        candidate.is_file()
        and not candidate.samefile(path)
        and not filecmp.cmp(candidate, path, shallow=False)
    )
