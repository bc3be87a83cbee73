"""The rows of `objects.csv` and `counts.csv`."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor

from cpseg_fast.engine.inference.prediction import Prediction

OBJECTS_FILE = "objects.csv"
COUNTS_FILE = "counts.csv"
IMAGE_COLUMNS = ("image_id", "file_name", "frame")
OBJECT_COLUMNS = (
    "object_id",
    "category",
    "score",
    "area",
    "centroid_x",
    "centroid_y",
    "x0",
    "y0",
    "x1",
    "y1",
)
BYTE_ORDER_MARK = "\ufeff".encode()

_FORMULA = r"['\t\r]|\s*[-=+@\uff0d\uff1d\uff0b\uff20]"  # with the full-width forms
_MONTH = (
    r"jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|oct(ober)?"
    r"|(nov|dec)(ember)?"
)
_NUMBER_OR_DATE = rf"(?=.*\d)([-+\d\s.,:/%$€£()]|(?<=[\d.])e(?=[-+\d])|[ap]m|{_MONTH})+$"
_NOT_TEXT = re.compile(rf"{_FORMULA}|{_NUMBER_OR_DATE}|\s*(true|false)\s*$|#[\w/]+[!?]$|#n/a$", re.IGNORECASE)


def escape_text(text: str) -> str:
    """Prefix an apostrophe to `text` if a spreadsheet would read it as a formula, number, date or Boolean."""
    return f"'{text}" if _NOT_TEXT.match(text) else text


def encode_rows(rows: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode(errors="backslashreplace")  # a file name may have lone surrogates


def encode_headers(
    classes: Sequence[str], channel_count: int, paths: Iterable[str | Path]
) -> dict[str, bytes]:
    """Return the first line of both files. Excel decodes UTF-8 only after a byte-order mark."""
    prefix = b"" if all(name.isascii() for name in chain(classes, map(str, paths))) else BYTE_ORDER_MARK
    intensity_columns = [f"mean_intensity_{channel}" for channel in range(channel_count)]
    count_columns = [f"count_{name}" for name in classes] if len(classes) > 1 else []
    return {
        OBJECTS_FILE: prefix + encode_rows([[*IMAGE_COLUMNS, *OBJECT_COLUMNS, *intensity_columns]]),
        COUNTS_FILE: prefix + encode_rows([[*IMAGE_COLUMNS, "count", *count_columns]]),
    }


def encode_measurements(
    image_cells: Sequence[object], image: Tensor, prediction: Prediction, classes: Sequence[str]
) -> dict[str, bytes]:
    """Return one image's rows of both files. `image_cells` are the values of `IMAGE_COLUMNS`."""
    measurements, names = prediction.measure_objects(image), list(map(escape_text, classes))
    columns = [
        range(1, len(prediction) + 1),
        [names[label] for label in prediction.labels.tolist()],
        [round(score, 6) for score in prediction.scores.tolist()],
        measurements["area"].tolist(),
        *([round(value, 6) for value in measurements[key].tolist()] for key in ("centroid_x", "centroid_y")),
        *prediction.boxes.long().T.tolist(),
        *(
            [value if value == value else None for value in channel]  # NaN is an empty cell
            for channel in measurements["mean_intensity"].T.tolist()
        ),
    ]
    class_counts = torch.bincount(prediction.labels, minlength=len(classes)).tolist()
    return {
        OBJECTS_FILE: encode_rows((*image_cells, *cells) for cells in zip(*columns, strict=True)),
        COUNTS_FILE: encode_rows(
            [[*image_cells, len(prediction), *(class_counts if len(classes) > 1 else ())]]
        ),
    }


def has_known_header(path: Path) -> bool:
    """Return whether the file at `path` starts like those of `encode_headers`."""
    expected = ",".join(IMAGE_COLUMNS).encode()
    with path.open("rb") as file:
        return (
            file.read(len(BYTE_ORDER_MARK) + len(expected)).removeprefix(BYTE_ORDER_MARK).startswith(expected)
        )
