"""An append-only file of entries, such as lines. Each entry is written through to the operating system at once."""

from __future__ import annotations

import logging
import mmap
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from io import FileIO
from typing import NamedTuple

from .files import cannot_write, write_all
from .output_file import OutputFile

_log = logging.getLogger("aclflow")
_STEP_BYTES = 1 << 16


def end_of_data(content: mmap.mmap) -> int:
    """Returns the size without any zeros at the end, which a power cut leaves in place of the last writes."""
    end = len(content)
    while end:
        start = max(0, end - _STEP_BYTES)
        if data := content[start:end].rstrip(b"\0"):
            return start + len(data)
        end = start
    return 0


class Rotation(NamedTuple):
    """When a file makes way for a new one: at each multiple of `seconds` of Unix time, and before it exceeds `size`."""

    seconds: float | None
    size: int | None

    def is_due(self, written_at: float, now: float, new_size: int) -> bool:
        if self.seconds is not None and written_at // self.seconds != now // self.seconds:
            return True
        return self.size is not None and new_size > self.size


class AppendLog:
    """Appends entries to an output file. If the disk fills up, the file is left with only whole entries.

    When it appends to another run's file, it first passes the content to `inspect`. That returns the size of the
    whole entries and any bytes that must follow them, or raises a `SinkError` if the file is of another kind. An
    unfinished last entry is removed before the first new one is written. With a `rotation`, the file is renamed
    between two entries when that is due, and a new one is begun.
    """

    def __init__(
        self,
        output: OutputFile,
        inspect: Callable[[mmap.mmap], tuple[int, bytes]],
        rotation: Rotation | None = None,
    ) -> None:
        self._output, self._rotation = output, None if output.is_stream else rotation
        self._written_at: float | None = None
        self._repair: tuple[int, bytes] | None = None
        if output.earlier is not None:
            try:
                with mmap.mmap(output.earlier.fileno(), 0, access=mmap.ACCESS_READ) as content:
                    self._repair = inspect(content)
            except OSError as error:
                raise cannot_write(output.path, error) from None

    def append(self, parts: Iterable[bytes | memoryview]) -> None:
        """Writes `parts` as one entry, or raises a `SinkError`."""
        file, size = self._output.start(in_order=self._rotation is not None), None
        try:
            if self._written_at is None:  # A repair would change this time.
                self._written_at = os.fstat(file.fileno()).st_mtime
            if self._repair is not None:
                self._repair_end(file, *self._repair)
                self._repair = None
            if self._rotation is not None and (parts := list(parts)):
                held, now = file.seek(0, os.SEEK_END), time.time()
                is_due = self._rotation.is_due(self._written_at, now, held + sum(map(len, parts)))
                if held and (is_due or self._output.is_overdue):
                    file = self._output.rotate()
                self._written_at = now
            if not self._output.is_stream:
                size = file.seek(0, os.SEEK_END)
            for part in parts:
                write_all(file, part)
        except OSError as error:
            if size is not None:
                with suppress(OSError):
                    file.truncate(size)
            raise cannot_write(self._output.path, error) from None

    def _repair_end(self, file: FileIO, size: int, ending: bytes) -> None:
        if extra := file.seek(0, os.SEEK_END) - size:
            file.truncate(size)
            _log.warning(
                "%r ended with %d bytes of an unfinished frame, which were removed before appending",
                str(self._output.path),
                extra,
            )
        write_all(file, ending)
