"""Reads and writes users' files, with errors that name the cause."""

from __future__ import annotations

import os
from io import FileIO
from pathlib import Path

from ..graph.errors import SinkError, SourceError
from ..graph.limits import MAX_BYTES


def read_whole(path: Path) -> bytes:
    """Returns a file's bytes, or raises a `SourceError` if it is unreadable, empty or too large."""
    try:
        if (size := path.stat().st_size) > MAX_BYTES:
            raise SourceError(f"cannot read {str(path)!r}: it has {size:,} bytes, and must be under 2 GiB")
        with path.open("rb") as file:
            data = file.read(size or MAX_BYTES)  # a pipe has no size, and may have no end
    except OSError as error:
        raise SourceError(f"cannot read {str(path)!r}: {error.strerror}") from None
    if not data:
        raise SourceError(f"cannot read {str(path)!r}: the file is empty")
    return data


def cannot_write(path: Path, error: OSError) -> SinkError:
    """Returns the `SinkError` for a failed write to `path`."""
    cause = error.strerror if path.parent.is_dir() else f"there is no folder {str(path.parent)!r}"
    return SinkError(f"cannot write {str(path)!r}: {cause}")


def source_failure(message: str) -> SinkError:
    """Returns the error for a sink's failure that belongs to one source. In a `merge`, it ends that source alone."""
    error = SinkError(message)
    error.__cause__ = SourceError(message)
    return error


def write_all(file: FileIO, data: bytes | memoryview) -> None:
    """Writes all of `data` to an unbuffered file, which may take only a part at a time."""
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(file.fileno(), rest) :]
