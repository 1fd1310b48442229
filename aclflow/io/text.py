"""Reads text files that people typed, such as lists of labels or of sources."""

from __future__ import annotations

from pathlib import Path

import chardet

from ..graph.errors import GraphError

_MAX_BYTES = 16 << 20
STDIN_PATH = Path("/dev/stdin")  # which is read as standard input even on Windows


def read_text(path: Path) -> str:
    """Returns the file's text, in whichever encoding it was saved, or raises a `GraphError` that says why not."""
    return decoded(read_data(path), path)[0]


def read_data(path: Path) -> bytes:
    """Returns the bytes of a file that is small enough to be such text."""
    try:
        with open(0, "rb", closefd=False) if path == STDIN_PATH else path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise GraphError(f"cannot read {str(path)!r}: {error.strerror}") from None
    if len(data) > _MAX_BYTES:
        raise GraphError(f"cannot read {str(path)!r}: a text file may have at most 16 MiB")
    return data


def decoded(data: bytes, path: Path) -> tuple[str, str]:
    """Returns the text of a file's bytes, and the name of their encoding. `path` is for errors."""
    # With rare encodings among the choices, a short list that was saved on Windows is often taken for one.
    found = chardet.detect(data, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=_MAX_BYTES)
    if (encoding := found["encoding"]) is None:
        raise GraphError(f"cannot read {str(path)!r}: it is not a text file")
    try:
        return data.decode(encoding), encoding
    except UnicodeDecodeError:
        raise GraphError(f"cannot read {str(path)!r}: its encoding is unknown; save it as UTF-8") from None
