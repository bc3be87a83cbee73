"""The files that `predict` writes to its output directory."""

import csv
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from cpseg_fast.engine.inference.loading import ImageFile
from cpseg_fast.engine.outputs.atomic import open_atomic
from cpseg_fast.engine.outputs.directory import OutputDirectory, open_outputs
from cpseg_fast.engine.outputs.streams import RecordFile
from cpseg_fast.engine.reporting.results import FAILURES_FILE, RESULTS_FILE, ResultsWriter, finish_results
from cpseg_fast.engine.reporting.spreadsheets import (
    OBJECTS_FILE,
    encode_headers,
    encode_rows,
    has_known_header,
)
from cpseg_fast.engine.reporting.writers import OVERLAY_SUFFIX, SHARED_FILES, SUFFIXES, EncodedImage


class PredictionWriter(ResultsWriter):
    """Writes each `EncodedImage`, and keeps the totals that `predict` prints."""

    def __init__(
        self,
        outputs: OutputDirectory,
        files: Sequence[ImageFile],
        formats: Collection[str],
        classes: Sequence[str],
    ) -> None:
        paths, frames = [file.path for file in files], [file.frame for file in files]
        super().__init__(outputs, paths, range(1, len(files) + 1), frames, _get_shared_names(formats))
        self.classes, self.detection_count = classes, 0
        self.limit_counts: Counter[str] = Counter()
        self._stems = _make_stems(files, [SUFFIXES[name] for name in formats if name in SUFFIXES], outputs)
        self._channel_counts: list[int] = []  # the distinct values; the first is that of the header

    def write_image(self, encoded: EncodedImage) -> None:
        """Write one image's records and files, and record its error. Not thread-safe."""
        if encoded.error:
            self.record_error(encoded.index, ValueError(encoded.error))
        if encoded.records is None:
            return
        try:
            if encoded.channel_count not in self._channel_counts:
                self._channel_counts.append(encoded.channel_count)
            self.append_records(encoded.index, encoded.records)
            self.detection_count += encoded.detection_count
            self.limit_counts.update(encoded.exceeded_limits)
            for suffix, content in encoded.files.items():
                name = self._stems[encoded.index] + suffix
                if suffix != OVERLAY_SUFFIX:  # a file of this name may hold the user's annotations
                    self.outputs.preserved_names.add(name)
                with open_atomic(self.outputs.get_immediate_path(name)) as file:
                    file.write(content)
        except Exception as error:
            self.record_error(encoded.index, error)

    def close(self, *, is_aborted: bool) -> None:
        super().close(is_aborted=is_aborted)
        if len(self._channel_counts) > 1 and OBJECTS_FILE in self.record_files:
            self._pad_rows(self.record_files[OBJECTS_FILE].path)

    def create_record_file(self, name: str) -> RecordFile:
        if name == RESULTS_FILE:
            return super().create_record_file(name)
        with suppress(FileNotFoundError):
            if not has_known_header(self.outputs.path / name):
                self.outputs.preserved_names.add(name)
        headers = encode_headers(self.classes, next(iter(self._channel_counts), 0), self.paths)
        return RecordFile(self.outputs.get_staged_path(name), headers[name])

    def _pad_rows(self, path: Path) -> None:
        """Rewrite `objects.csv` with an intensity column for each channel of the image that has the most."""
        header = encode_headers(self.classes, max(self._channel_counts), self.paths)[OBJECTS_FILE]
        column_count = header.count(b",") + 1
        with open_atomic(path) as target, path.open(encoding="utf-8", newline="") as source:
            target.write(header)
            source.readline()
            for row in csv.reader(source):
                target.write(encode_rows([row + [""] * (column_count - len(row))]))


@contextmanager
def open_prediction_files(
    directory: Path,
    files: Sequence[ImageFile],
    formats: Collection[str],
    classes: Sequence[str],
    run_paths: Sequence[Path],
) -> Iterator[PredictionWriter]:
    """Lock `directory` and yield its writer. When the block exits, the files are completed and published."""
    names = [*_get_shared_names(formats), FAILURES_FILE]
    input_paths = [*(file.path for file in files), *run_paths]
    with (
        open_outputs(directory, names, input_paths, lock_name=RESULTS_FILE) as outputs,
        finish_results(PredictionWriter(outputs, files, formats, classes)) as writer,
    ):
        yield writer


def _get_shared_names(formats: Collection[str]) -> list[str]:
    return [name for key, names in SHARED_FILES.items() if key in formats for name in names]


def _make_stems(files: Sequence[ImageFile], suffixes: Sequence[str], outputs: OutputDirectory) -> list[str]:
    """Return the stem of each image's files. A duplicate or protected name also gets the image's id."""
    used_stems: set[str] = set()
    stems = []
    for image_id, file in enumerate(files, 1):
        stem = file.path.stem + ("" if file.frame is None else f".frame{file.frame:04}")
        while stem.casefold() in used_stems or any(
            outputs.protected_files.find_conflict(outputs.path / (stem + suffix)) for suffix in suffixes
        ):
            stem += f"-{image_id}"
        used_stems.add(stem.casefold())
        stems.append(stem)
    return stems
