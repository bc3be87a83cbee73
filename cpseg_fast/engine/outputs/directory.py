"""A command's output directory. Files are staged, and replace earlier ones only when the command ends."""

import filecmp
import os
import shutil
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from cpseg_fast.engine.outputs.interrupts import ignore_interrupts, raise_on_interrupt
from cpseg_fast.engine.outputs.lock import lock_output
from cpseg_fast.engine.outputs.protection import ProtectedFiles

STAGING_DIRECTORY = "incomplete"
BACKUP_DIRECTORY = "previous"


class OutputDirectory:
    """The files that one command writes to `path`, as yielded by `open_outputs`.

    Attributes:
        names: The files that describe the whole command. An earlier file that is not rewritten is stale.
        supersedes_earlier: Set by a failing command whose results cover those in `path`. They then replace
            the earlier files, which move to a backup directory.
        preserved_names: The files whose earlier content moves to a backup directory even on success.
    """

    def __init__(self, path: Path, names: Sequence[str], input_paths: Iterable[str | Path]) -> None:
        self.path, self.names, self.protected_files = path, names, ProtectedFiles(input_paths)
        self.supersedes_earlier = False
        self.preserved_names: set[str] = set()
        self._staging_directory: Path | None = None
        self._mutex = threading.Lock()

    def get_staged_path(self, name: str) -> Path:
        """Return the path at which to write `name`, so that it is published when the command ends."""
        self.protected_files.check_output(self.path / name)
        with self._mutex:
            self._staging_directory = self._staging_directory or _create_directory(
                self.path / STAGING_DIRECTORY
            )
        return self._staging_directory / name

    def get_immediate_path(self, name: str) -> Path:
        """Like `get_staged_path`, but a file that replaces nothing is visible as soon as it is written."""
        return self.get_staged_path(name) if os.path.lexists(self.path / name) else self.path / name

    def has_earlier_files(self) -> bool:
        """Return whether one of `names` exists."""
        return any(os.path.lexists(self.path / name) for name in self.names)

    def publish_files(self, *, has_failed: bool) -> None:
        """Move the staged files into `path`, unless a failed command would replace earlier files."""
        if (staging_directory := self._staging_directory) is None:
            return
        staged_names = {path.name for path in staging_directory.iterdir()}
        # The first of `names` moves last, so that a reader that waits for it finds the other files.
        names = [*staged_names.difference(self.names), *reversed(self.names)] if staged_names else []
        earlier_names = [name for name in names if os.path.lexists(self.path / name)]
        if has_failed and earlier_names and not self.supersedes_earlier:
            _print_note(f"Kept the earlier files in {self.path}; the new ones are in {staging_directory}")
            return
        backup_names = [name for name in earlier_names if has_failed or name in self.preserved_names]
        unchanged_names = filecmp.cmpfiles(self.path, staging_directory, backup_names, shallow=False)[0]
        if changed_names := set(backup_names).difference(unchanged_names):
            backup_directory = _create_directory(self.path / BACKUP_DIRECTORY)
            _move_files(changed_names, self.path, backup_directory)
            _print_note(f"Moved the earlier files to {backup_directory}")
        for name in names:
            if name in staged_names:
                (staging_directory / name).replace(self.path / name)
            else:
                (self.path / name).unlink(missing_ok=True)
        staging_directory.rmdir()


@contextmanager
def open_outputs(
    path: Path, names: Sequence[str], input_paths: Iterable[str | Path], lock_name: str | None = None
) -> Iterator[OutputDirectory]:
    """Lock a file in the directory `path`, and publish the staged files when the block exits.

    The lock is on `lock_name`, by default the first of `names`.

    Raises before the block runs if one of `names` would replace one of `input_paths` or a file of a run.
    """
    outputs, has_failed = OutputDirectory(path, names, input_paths), True
    for name in names:
        outputs.protected_files.check_output(path / name)
    with raise_on_interrupt(), lock_output(path / (lock_name or names[0])):
        try:
            yield outputs
            has_failed = False
        finally:
            with ignore_interrupts():
                outputs.publish_files(has_failed=has_failed)


@contextmanager
def restore_on_failure(path: Path, names: Sequence[str]) -> Iterator[None]:
    """Move the files and directories `names` out of `path`, so that the block can create them again.

    They are deleted if the block succeeds. If it fails they are restored, and the block's files move to a
    staging directory.
    """
    if not any(os.path.lexists(path / name) for name in names):
        yield
        return
    with raise_on_interrupt():
        with ignore_interrupts():
            backup_directory = _create_directory(path / BACKUP_DIRECTORY)
            _move_files(names, path, backup_directory)
        try:
            yield
        except BaseException:
            with ignore_interrupts():
                staging_directory = _create_directory(path / STAGING_DIRECTORY)
                _move_files(names, path, staging_directory)
                _move_files(names, backup_directory, path)
                shutil.rmtree(backup_directory)
                with suppress(OSError):
                    staging_directory.rmdir()  # only if it is empty
            raise
        shutil.rmtree(backup_directory)


def _create_directory(path: Path) -> Path:
    """Create and return the first of the directories `path`, `path-2`, ... that does not exist."""
    candidate, numbers = path, count(2)
    while True:
        try:
            candidate.mkdir()
            return candidate
        except FileExistsError:
            candidate = path.with_name(f"{path.name}-{next(numbers)}")


def _move_files(names: Iterable[str], source_directory: Path, target_directory: Path) -> None:
    for name in names:
        if os.path.lexists(source_directory / name):
            (target_directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(source_directory / name, target_directory / name)


def _print_note(text: str) -> None:
    print(text, file=sys.stderr)
