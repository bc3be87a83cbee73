"""Detects an output path that names an input or a file of a run."""

import errno
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from cpseg_fast.engine.run import is_run_file


class ProtectedFiles:
    """A command's input files, identified by device and inode so that every link to one matches."""

    def __init__(self, input_paths: Iterable[str | Path]) -> None:
        self.input_paths = input_paths

    def find_conflict(self, path: Path, *, allow_run_files: bool = False) -> str | None:
        """Describe the protected file that `path` names, or return None."""
        target = path.resolve()
        if not allow_run_files and (is_run_file(target) or is_run_file(path.parent.resolve() / path.name)):
            return "a file of a run"
        if (identity := _get_identity(target)) and identity in self._inputs_by_identity:
            return f"the input {self._inputs_by_identity[identity]}"
        return None

    def check_output(self, path: Path, *, allow_run_files: bool = False) -> None:
        """Raise ValueError if `path` names a protected file, or OSError if it is not a regular file."""
        if conflict := self.find_conflict(path, allow_run_files=allow_run_files):
            raise ValueError(f"the output {path} would replace {conflict}: choose another --out")
        if path.resolve().exists() and not path.resolve().is_file():
            raise FileExistsError(errno.EEXIST, "The output exists and is not a regular file", str(path))

    @cached_property
    def _inputs_by_identity(self) -> dict[tuple[int, int] | None, str | Path]:
        return {_get_identity(path): path for path in self.input_paths}


def _get_identity(path: str | Path) -> tuple[int, int] | None:
    with suppress(OSError):
        status = Path(path).stat()
        return status.st_dev, status.st_ino
    return None
