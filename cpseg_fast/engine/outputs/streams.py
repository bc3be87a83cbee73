"""Files that grow by one record at a time, and are valid after each, even if the process is killed."""

import os
from pathlib import Path


class RecordFile:
    """A file that consists of `header`, records joined by `separator`, and `footer`."""

    def __init__(self, path: Path, header: bytes, separator: bytes = b"", footer: bytes = b"") -> None:
        self.path, self.header, self.separator, self.footer = path, header, separator, footer
        path.write_bytes(header + footer)
        self.end_offset = len(header)  # of the footer

    def append_record(self, record: bytes) -> None:
        """Append `record`. If this raises, `truncate` at the previous `end_offset` repairs the file."""
        if record:
            is_first = self.end_offset == len(self.header)
            self._write_tail(self.end_offset, b"" if is_first else self.separator, record)

    def truncate(self, end_offset: int) -> None:
        """Remove what was appended since `self.end_offset` had the value `end_offset`."""
        self._write_tail(end_offset)

    def sync(self) -> None:
        with self.path.open("r+b") as file:
            os.fsync(file.fileno())

    def _write_tail(self, offset: int, *chunks: bytes) -> None:
        with self.path.open("r+b") as file:
            file.seek(offset)
            file.writelines([*chunks, self.footer])
            file.truncate()
        self.end_offset = offset + sum(map(len, chunks))
