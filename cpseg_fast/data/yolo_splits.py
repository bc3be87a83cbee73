"""Reads the YAML file of a YOLO dataset, and lists the images of a split."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from cpseg_fast.data.files import GENERIC_DIRECTORIES
from cpseg_fast.data.formats import is_image_file, list_images
from cpseg_fast.data.messages import format_truncated_list

MAX_YAML_BYTES = 1 << 20
MAX_CLASS_COUNT = 100_000
NULL_VALUES = ("", "~", "null", "Null", "NULL")
SPLIT_KEYS = {"train": ["train"], "val": ["val", "validation", "valid"]}

type Split = Literal["train", "val"]


@dataclass(frozen=True)
class YoloConfig:
    """The contents of a `data.yaml`. Every scalar is a string, and no key causes a download or runs code."""

    path: Path
    values: dict[str, Any]

    @classmethod
    def read(cls, path: Path) -> "YoloConfig":
        import yaml

        if path.stat().st_size > MAX_YAML_BYTES:
            raise ValueError(f"the file is over the limit of {MAX_YAML_BYTES >> 20} MiB")
        try:
            with path.open("rb") as file:  # other loaders would convert the class names `no` and `007`
                values = yaml.load(file, yaml.BaseLoader)
        except (yaml.YAMLError, RecursionError) as error:
            raise ValueError(f"not valid YAML: {error}") from error
        if not isinstance(values, dict):
            raise ValueError("not a YOLO dataset file: it has no keys such as 'train' and 'names'")
        if "kpt_shape" in values:
            raise ValueError("kpt_shape marks a pose dataset, whose labels hold keypoints and no polygons")
        return cls(path, {key: value for key, value in values.items() if value not in NULL_VALUES})

    def get_class_names(self) -> dict[int, str]:
        """Return the name of each class index, in ascending order."""
        names, count = self.values.get("names"), self.values.get("nc")
        if count is not None and not (isinstance(count, str) and count.removesuffix(".0").isdecimal()):
            raise ValueError(f"nc must be an integer, not {count!r}")
        if names is None and count is not None and float(count) <= MAX_CLASS_COUNT:
            names = [f"class_{index}" for index in range(int(float(count)))]
        if isinstance(names, list):
            names = {str(index): name for index, name in enumerate(names)}
        if not isinstance(names, dict) or not names:
            raise ValueError("names must be a list of class names, or map class indices to names")
        if not all(index.isdecimal() and isinstance(name, str) for index, name in names.items()):
            raise ValueError("each entry of names must be one name, or a class index and one name")
        if count is not None and float(count) != len(names):
            raise ValueError(f"nc is {count}, but names has {len(names)} entries")
        return dict(sorted((int(index), name.strip()) for index, name in names.items()))

    def list_split(self, split: Split, images: Path | None, notes: list[str]) -> list[Path]:
        """Return the sorted images of `split`. `images` is another directory that may hold the dataset."""
        value = next((self.values[key] for key in SPLIT_KEYS[split] if key in self.values), None)
        entries: list[Any] = value if isinstance(value, list) else [value]
        if not entries or not all(isinstance(entry, str) for entry in entries):
            raise ValueError(f"{split} must name a directory of images or a list file, or be a list of those")
        roots = self._list_roots(images)
        paths = []
        for entry in entries:
            # Roboflow writes ../train/images for train/images, and the former may be another dataset's.
            name = entry.removeprefix("../") if "roboflow" in self.values else entry
            source = _locate_path(name, roots) or _locate_path(entry, roots)
            if source is None:
                raise ValueError(
                    f"{split} names {entry}, which is not under {' or '.join(map(str, roots))}: "
                    "correct it, or pass the dataset's directory as --images"
                )
            paths += list_source(source, roots, notes)
        if not paths:
            raise ValueError(f"{split} names {', '.join(entries)}, which has no images")
        return sorted(set(paths), key=str)

    def _list_roots(self, images: Path | None) -> list[Path]:
        """Return the directories that a split may be relative to, by descending priority."""
        directory, roots = self.path.parent, [images] if images else []
        if isinstance(name := self.values.get("path"), str):
            # Ultralytics resolves `path` against the working directory, or else its datasets directory.
            bases = [directory, directory.absolute().parent, Path(), directory / "datasets", Path("datasets")]
            root = _locate_path(name, bases)
            roots += [root] if root else []
        return list(dict.fromkeys([*roots, directory]))


def list_source(source: Path, roots: Sequence[Path], notes: list[str]) -> list[Path]:
    """Return the images in a directory, the images that a list file names, or one image."""
    if source.is_dir():
        images, skipped = list_images(source, output_suffix=".overlay.png")
        notes += [note for note in skipped if "*.txt files" not in note]
        return images
    if is_image_file(source):
        return [source]
    lines = [line.strip() for line in read_text(source).splitlines() if line.strip()]
    paths = [_locate_path(line, [source.parent, *roots, Path()]) for line in lines]
    if missing := [line for line, path in zip(lines, paths, strict=True) if path is None]:
        raise ValueError(f"{source} lists {len(missing):,} missing images: {format_truncated_list(missing)}")
    return [path for path in paths if path]


def read_text(path: Path) -> str:
    """Return the contents of a UTF-8 file. Another encoding raises ValueError with `path`."""
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}") from error


def _locate_path(name: str, bases: Sequence[Path]) -> Path | None:
    """Return the first existing path that `name`, or else a suffix of it, denotes under one of `bases`."""
    candidates = (base / suffix for suffix in _iterate_suffixes(name) for base in bases)
    return next((candidate for candidate in candidates if candidate.exists()), None)


def _iterate_suffixes(name: str) -> Iterator[Path]:
    """Yield `name`, then its suffixes by descending length, for a dataset that has moved.

    Each suffix keeps the last directory that is not generic, such as `val` in `val/images/0.png`.
    """
    path = Path(name.replace("\\", "/"))
    yield path.expanduser() if path.parts[:1] == ("~",) else path
    last_distinctive = max(
        (
            index
            for index, part in enumerate(path.parts)
            if part.casefold() not in GENERIC_DIRECTORIES
            and not (index == len(path.parts) - 1 and path.suffix.lower() not in ("", ".txt"))
        ),
        default=0,
    )
    for start in range(1, last_distinctive + 1):
        yield Path(*path.parts[start:])
