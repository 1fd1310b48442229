"""A file of entries, such as lines, each of which is handed to the system as soon as it is written."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from .files import cannot_write, open_for_writing


class Journal:
    """A full disk leaves whole entries."""

    def __init__(self, path: Path) -> None:
        self._path, self._file, self._size = path.absolute(), open_for_writing(path), 0
        self.close = self._file.close

    def append(self, parts: Iterable[Any]) -> None:
        try:
            size = sum(map(self._file.write, parts))
            self._file.flush()
        except OSError as error:
            with suppress(OSError):
                self._file.close()
            with suppress(OSError):  # a pipe or a device
                os.truncate(self._path, self._size)
            raise cannot_write(self._path, error) from None
        self._size += size
