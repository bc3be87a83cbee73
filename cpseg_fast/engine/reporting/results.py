"""`results.json`, and the list of the images that it lacks."""

import json
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import torch
from tqdm import tqdm

from cpseg_fast.engine.inference.prediction import CocoResult
from cpseg_fast.engine.outputs.atomic import write_json
from cpseg_fast.engine.outputs.directory import OutputDirectory
from cpseg_fast.engine.outputs.interrupts import ignore_interrupts
from cpseg_fast.engine.outputs.streams import RecordFile

RESULTS_FILE = "results.json"
FAILURES_FILE = "results.failures.json"
RESULT_SEPARATOR = b",\n"
NOT_PROCESSED = "not processed: the command stopped before this image"


def format_image_error(path: str | Path, error: Exception) -> str:
    """Return a message that names the image `path` and the cause of `error`."""
    message = str(error)
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        message = f"out of memory: {message}".removesuffix(": ")
    elif not isinstance(error, ValueError | OSError):
        message = f"{type(error).__name__}: {message}"
    return message if str(path) in message else f"{path}: {message}"


def describe_source(path: str | Path, frame: int | None) -> dict[str, str | int]:
    """Return the JSON fields that identify an image. Only a file with several frames has a `frame`."""
    return {"file_name": str(path)} if frame is None else {"file_name": str(path), "frame": frame}


def encode_results(results: Iterable[CocoResult]) -> bytes:
    """Return one image's record of `results.json`, with one line for each result."""
    return RESULT_SEPARATOR.join(json.dumps(result).encode() for result in results)


class ResultsWriter:
    """Streams a record for each image to each of the files `names`, which cover all images.

    Images are identified by their index into `paths`, `image_ids` and `frames`.
    """

    def __init__(
        self,
        outputs: OutputDirectory,
        paths: Sequence[str | Path],
        image_ids: Sequence[int | str],
        frames: Sequence[int | None] | None = None,
        names: Sequence[str] = (RESULTS_FILE,),
    ) -> None:
        self.outputs, self.paths, self.image_ids, self.names = outputs, paths, image_ids, names
        self.frames = frames or [None] * len(paths)
        self.finished_images: set[int] = set()
        self.errors: dict[int, str] = {}
        self.record_files: dict[str, RecordFile] = {}

    def append_results(self, image: int, results: Iterable[CocoResult]) -> None:
        """Like `append_records`, for a writer whose only file is `results.json`."""
        self.append_records(image, {RESULTS_FILE: encode_results(results)})

    def append_records(self, image: int, records: Mapping[str, bytes]) -> None:
        """Write the record of `image` to each file, or to none if an exception is raised. Not thread-safe."""
        self._create_files()
        end_offsets = {name: file.end_offset for name, file in self.record_files.items()}
        try:
            for name, file in self.record_files.items():
                file.append_record(records[name])
        except OSError:  # a full disk
            for name, file in self.record_files.items():
                file.truncate(end_offsets[name])
            raise
        self.finished_images.add(image)

    def record_error(self, image: int, error: Exception) -> None:
        """Print `error` with the path of `image`, and list it in the failures file."""
        self.errors[image] = message = format_image_error(self.paths[image], error)
        tqdm.write(message, sys.stderr)

    def close(self, *, is_aborted: bool) -> None:
        """Sync the results to disk, and write the failures file if an image failed or was not processed."""
        if not self.finished_images and (is_aborted or self.outputs.has_earlier_files()):
            return
        self._create_files()
        for file in self.record_files.values():
            file.sync()
        failures = [
            {
                "image_id": image_id,
                **describe_source(path, frame),
                "error": self.errors.get(image, NOT_PROCESSED),
            }
            for image, (image_id, path, frame) in enumerate(
                zip(self.image_ids, self.paths, self.frames, strict=True)
            )
            if image in self.errors or image not in self.finished_images
        ]
        if failures:
            write_json(self.outputs.get_staged_path(FAILURES_FILE), failures)
            self.outputs.supersedes_earlier = not is_aborted and self._covers_earlier_results()
            tqdm.write(
                f"Saved the results of {len(self.finished_images):,} of {len(self.paths):,} images; "
                f"{FAILURES_FILE} lists the failures",
                sys.stderr,
            )

    def create_record_file(self, name: str) -> RecordFile:
        """Create the staged file `name`. Subclasses that pass other `names` override this."""
        return RecordFile(self.outputs.get_staged_path(name), b"[", RESULT_SEPARATOR, b"]\n")

    def _create_files(self) -> None:
        for name in self.names:
            if name not in self.record_files:
                self.record_files[name] = self.create_record_file(name)

    def _covers_earlier_results(self) -> bool:
        """Return whether `predict` wrote the earlier results, and all their images are finished again."""
        finished_sources = {(str(self.paths[image]), self.frames[image]) for image in self.finished_images}
        try:
            with (self.outputs.path / RESULTS_FILE).open("rb") as file:
                results = map(json.loads, filter(None, (line.strip(b"[],\n") for line in file)))
                return all((entry["file_name"], entry.get("frame")) in finished_sources for entry in results)
        except (OSError, ValueError, LookupError, TypeError):
            return False


def open_results(
    outputs: OutputDirectory, paths: Sequence[str | Path], image_ids: Sequence[int | str]
) -> AbstractContextManager[ResultsWriter]:
    """Apply `finish_results` to a writer of `results.json`."""
    return finish_results(ResultsWriter(outputs, paths, image_ids))


@contextmanager
def finish_results[Writer: ResultsWriter](writer: Writer) -> Iterator[Writer]:
    """Close `writer` however the block exits. Then raise ValueError if an image is missing."""
    is_aborted, image_count = True, len(writer.paths)
    try:
        yield writer
        is_aborted = False
    finally:
        with ignore_interrupts():
            writer.close(is_aborted=is_aborted)
    if writer.errors:
        first_error = writer.errors[min(writer.errors)]
        raise ValueError(
            f"{len(writer.errors)} of {image_count} images were skipped; the first: {first_error}"
        )
    if missing_count := image_count - len(writer.finished_images):
        raise ValueError(f"{missing_count} of {image_count} images were not processed")
