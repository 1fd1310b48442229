"""Corrects the length of the video in an MP4 or a MOV that ends with B-frames.

As it begins a fragment, FFmpeg's muxer forgets the times of the earlier frames. If the last fragment has only
frames that are shown before one of those, the edit list ends too soon, and players leave the last frames out.
"""

from __future__ import annotations

import math
import os
from fractions import Fraction
from typing import BinaryIO, NamedTuple


class _Field(NamedTuple):
    """The place and the size in bytes of a number in the file."""

    place: int
    size: int

    def read(self, file: BinaryIO) -> int:
        file.seek(self.place)
        return int.from_bytes(file.read(self.size))

    def raise_to(self, file: BinaryIO, value: int) -> None:
        if self.read(file) < value < 1 << 8 * self.size:
            file.seek(self.place)
            file.write(value.to_bytes(self.size))


def _find(file: BinaryIO, *path: bytes) -> tuple[int, int]:
    """Returns the place of a box's fields, after its version and flags, and the size of its times.

    Each name in `path` means the first such box within the one before. It raises `LookupError` if there is none.
    """
    place, end = 0, file.seek(0, os.SEEK_END)
    for name in path:
        while True:
            size, header = _Field(place, 4).read(file), 8
            kind = file.read(4)
            if size == 1:
                size, header = _Field(place + 8, 8).read(file), 16
            if size < header or place + size > end:
                raise LookupError(name)
            if kind == name:
                break
            place += size
        place, end = place + header, place + size
    return place + 4, 8 if _Field(place, 1).read(file) else 4


def _scale_and_duration(file: BinaryIO, *path: bytes) -> tuple[int, _Field]:
    place, size = _find(file, *path)
    return _Field(place + 2 * size, 4).read(file), _Field(place + 2 * size + 4, size)


def extend_video(file: BinaryIO, end: Fraction) -> None:
    """Has the first track last until `end`, in seconds from the decoding of its first frame, if it ends sooner."""
    try:
        movie_scale, movie = _scale_and_duration(file, b"moov", b"mvhd")
        media_scale, media = _scale_and_duration(file, b"moov", b"trak", b"mdia", b"mdhd")
        place, size = _find(file, b"moov", b"trak", b"tkhd")
        track = _Field(place + 2 * size + 8, size)
        place, size = _find(file, b"moov", b"trak", b"edts", b"elst")
    except LookupError:  # With no edit list, nothing is hidden.
        return
    last = place + 4 + (_Field(place, 4).read(file) - 1) * (2 * size + 4)
    edit, seconds = _Field(last, size), end - Fraction(_Field(last + size, size).read(file), media_scale)
    if (missing := math.floor(seconds * movie_scale) - edit.read(file)) > 0:
        edit.raise_to(file, edit.read(file) + missing)
        track.raise_to(file, track.read(file) + missing)
        movie.raise_to(file, track.read(file))
        media.raise_to(file, round(seconds * media_scale))
