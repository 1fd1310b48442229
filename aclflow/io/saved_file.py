"""Remembers a file that a sink has made, so that it can be read later and never mistaken for another."""

from __future__ import annotations

import errno
import os
import stat
from pathlib import Path
from typing import Literal, TypeAlias

Fault: TypeAlias = Literal["writing", "abandoned", "deleted", "replaced", "unreadable", "unreachable"]


class UnavailableFile(Exception):
    """A saved file cannot be read, because of its `fault`."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(fault)
        self.fault = fault


def _identity(status: os.stat_result) -> tuple[int, int, int]:
    """An inode alone is not enough, since a new file often gets that of one which has just been deleted."""
    return status.st_ino, status.st_size, status.st_mtime_ns


class SavedFile(str):
    """The path of a file that a sink has made, with what tells that file from any other that takes its name.

    `fault` is None once the file is whole, and it then has `size` bytes. `node` names the node of a cluster that has
    the file, or is None for this machine.
    """

    fault: Fault | None = "writing"
    size = 0
    node: str | None = None
    _identity: tuple[int, int, int] | None = None

    @classmethod
    def finished(cls, path: Path) -> SavedFile:
        """Returns the record of a file that the caller has just finished."""
        file = cls(path)
        try:
            status = path.lstat()
        except OSError:
            file.fault = "deleted"
        else:
            file.fault, file.size, file._identity = None, status.st_size, _identity(status)
        return file

    def read(self, offset: int, count: int) -> bytes:
        """Returns up to `count` bytes, or raises `UnavailableFile` unless the file is as it was when finished."""
        if self.fault is not None:
            raise UnavailableFile(self.fault)
        try:
            with open(self, "rb", opener=_open_plainly) as file:
                status = os.fstat(file.fileno())
                if not stat.S_ISREG(status.st_mode) or _identity(status) != self._identity:
                    raise UnavailableFile("replaced")
                file.seek(offset)
                return file.read(count)
        except (FileNotFoundError, NotADirectoryError):
            raise UnavailableFile("deleted") from None
        except OSError as error:
            is_other = error.errno in (errno.ELOOP, errno.EISDIR, errno.ENXIO)
            raise UnavailableFile("replaced" if is_other else "unreadable") from None


def _open_plainly(path: str, flags: int) -> int:
    """Opens a file without following a symbolic link, and without waiting for the other end of a named pipe."""
    return os.open(path, flags | getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0))
