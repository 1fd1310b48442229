"""Tells from a container's own framing whether its file is all there. FFmpeg takes any end for the end."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

Peek = Callable[[int, int], bytes]  # gives up to `count` bytes from `offset`

_EBML, _SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"
_MEDIA_BOXES = b"mdat", b"moof", b"moov"
_TS_SYNC, _TS_PACKET = b"\x47", 188
_UNKNOWN_RIFF_SIZE = 0xFFFFFFFF


def _mp4_end(peek: Peek, size: int) -> int:
    end = 0
    while len(header := peek(end, 16)) >= 8:
        length = int.from_bytes(header[:4])
        length = int.from_bytes(header[8:]) if length == 1 else length
        # Such a box is open-ended, or is a trailer.
        if length < 8 or (end + length > size and header[4:8] not in _MEDIA_BOXES):
            break
        end += length
    return end


def _matroska_end(peek: Peek, _: int) -> int:
    end = 0
    for element in (_EBML, _SEGMENT):
        header = peek(end, 12)
        if len(header) < 12 or not header.startswith(element):
            return 0
        width = 9 - header[4].bit_length()
        unknown = (1 << 7 * width) - 1
        if (length := int.from_bytes(header[4 : 4 + width]) & unknown) == unknown:
            return 0
        end += 4 + width + length
    return end


def _avi_end(peek: Peek, _: int) -> int:
    end = 0
    while (header := peek(end, 8)).startswith(b"RIFF"):
        if (length := int.from_bytes(header[4:], "little")) == _UNKNOWN_RIFF_SIZE:
            break
        end += 8 + length
    return end


def _ts_end(peek: Peek, size: int) -> int:
    plain = all(peek(number * _TS_PACKET, 1) == _TS_SYNC for number in range(3))
    return size + -size % _TS_PACKET if plain else 0


_ENDS = {"mov": _mp4_end, "matroska": _matroska_end, "avi": _avi_end, "mpegts": _ts_end}


def ends_early(format: str, peek: Peek, size: int) -> bool:
    """Returns whether a file of `size` bytes states a greater length. `format` is FFmpeg's name for the demuxer."""
    promised = _ENDS.get(format.partition(",")[0])
    return promised is not None and promised(peek, size) > size


class FileEnd:
    """Knows whether a file that is being read is cut short, without keeping a descriptor open.

    The file is checked at once, since it may be moved or deleted while it is read. It is checked again on
    request if its size has changed, as that of a recording or a download does.
    """

    def __init__(self, path: Path, format: str) -> None:
        self._path, self._format = path.absolute(), format
        self._status: os.stat_result | None = None
        self._is_missing = False
        self.is_missing()

    def is_missing(self) -> bool:
        with suppress(OSError):
            old, new = self._status, self._path.stat()
            if old is None or (os.path.samestat(old, new) and old.st_size != new.st_size):
                with self._path.open("rb", buffering=0) as file:

                    def peek(offset: int, count: int) -> bytes:
                        file.seek(min(offset, new.st_size))  # A damaged header may state any length.
                        return file.read(count)

                    self._is_missing = ends_early(self._format, peek, new.st_size)
                self._status = new
        return self._is_missing
