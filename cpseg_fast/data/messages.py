"""Formatting of the lists in the readers' notes and errors."""

from collections.abc import Iterable, Sequence
from pathlib import Path

MAX_LISTED_ITEMS = 10  # in one message
EMPTY_MASK_NOTE = "left out of training and scored as missed, because they cover no pixel"


def format_truncated_list(items: Iterable[str], separator: str = ", ") -> str:
    """Join the first `MAX_LISTED_ITEMS` of `items`, followed by the number of omitted ones."""
    items = list(items)
    omitted = [f"and {len(items) - MAX_LISTED_ITEMS:,} more"] if len(items) > MAX_LISTED_ITEMS else []
    return separator.join(items[:MAX_LISTED_ITEMS] + omitted)


def format_annotation_notes(ids_by_description: dict[str, list[str]]) -> list[str]:
    """Return one line for each description that applies to any annotation."""
    return [
        f"{len(ids):,} annotations {description}: ids {format_truncated_list(ids)}"
        for description, ids in ids_by_description.items()
        if ids
    ]


def format_file_note(description: str, paths: Sequence[str | Path]) -> list[str]:
    """Return a line that counts and lists `paths`, or no line if there are none."""
    return [f"{len(paths):,} {description}: {format_truncated_list(map(str, paths))}"] if paths else []
