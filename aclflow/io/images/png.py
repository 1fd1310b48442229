"""Reads PNG and animated PNG with libpng, through imagecodecs.

Pillow would cut 16-bit colour to 8 bits, and takes nearly twice as long. libpng is given only the chunks that
make the picture, so a faulty colour profile or comment can neither fail a file nor be logged.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, count

import imagecodecs
import numpy as np

from ...graph.limits import check_size
from ...graph.records import Array
from . import pillow
from .picture import DecodedPicture, ImageContents, TruncatedImage, Unreadable, check_dimensions
from .samples import composited, upright, without_gray_alpha

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PALETTE = 3
_CHANNELS = {0: 1, 2: 3}  # by colour type; the others may become RGBA
_CLEAR, _RESTORE = 1, 2  # what becomes of a frame's region once it has been shown
_TEXTS = (b"tEXt", b"zTXt", b"iTXt")
_METADATA_KEYS = (b"Raw profile type exif\0", b"XML:com.adobe.xmp\0", b"exif\0")


@dataclass
class _Frame:
    """One frame of an animated PNG and its IDAT chunks. The other fields are in the order of an fcTL chunk."""

    width: int
    height: int
    left: int = 0
    top: int = 0
    delay: int = 0
    ticks_a_second: int = 0
    disposal: int = 0
    blends: int = 0
    chunks: list[bytes | memoryview] = field(default_factory=list)


def _chunk(kind: bytes, body: bytes | memoryview = b"") -> bytes:
    return len(body).to_bytes(4) + kind + body + zlib.crc32(body, zlib.crc32(kind)).to_bytes(4)


class _Png:
    """The chunks of one PNG, sorted by what they are for. `end` is the place after its last chunk."""

    def __init__(self, data: bytes, start: int) -> None:
        self._header = data[start + 16 : start + 29]
        if len(self._header) < 13:
            raise TruncatedImage
        self._width, self._height, self._bits, self._colour = struct.unpack_from(">IIBB", self._header)
        self._still = _Frame(self._width, self._height)
        self._frames: list[_Frame] = []
        self._declared_frames, self._sequence = 0, count()
        self._tables: list[memoryview] = []
        self._metadata: list[memoryview] = []
        self.end, kind = start + len(_SIGNATURE), b""
        while kind != b"IEND" and self.end + 12 <= len(data):
            length, kind = struct.unpack_from(">I4s", data, self.end)
            self._add_chunk(kind, memoryview(data)[self.end : self.end + length + 12], length)
            self.end += length + 12

    def _add_chunk(self, kind: bytes, chunk: memoryview, length: int) -> None:
        body = chunk[8:-4]
        if len(body) < length:
            return  # what depends on a chunk that is cut short fails for the lack of it
        numbered = kind in (b"fcTL", b"fdAT") and (self._declared_frames or not self._still.chunks)
        if numbered and int.from_bytes(body[:4]) != next(self._sequence):
            raise Unreadable("it is damaged: its frames are out of order")
        if kind == b"IDAT":
            self._still.chunks.append(chunk)
            if self._frames:  # otherwise it is only shown by programs that cannot animate
                self._frames[-1].chunks.append(chunk)
        elif kind == b"fdAT" and self._frames:
            if zlib.crc32(chunk[4:-4]) != int.from_bytes(chunk[-4:]):
                raise ValueError("a frame has the wrong checksum")
            self._frames[-1].chunks.append(_chunk(b"IDAT", body[4:]))
        elif kind == b"fcTL":
            self._frames.append(_Frame(*struct.unpack_from(">4I2H2B", body, 4)))
        elif kind == b"acTL" and not self._still.chunks:
            self._declared_frames = int.from_bytes(body[:4])
        elif kind == b"PLTE" and self._colour == _PALETTE:
            self._tables.append(chunk)
        elif kind == b"tRNS":
            if self._colour != _PALETTE or bytes(body).strip(b"\xff"):  # an opaque palette stays RGB
                self._tables.append(chunk)
        elif kind == b"eXIf" or (kind in _TEXTS and bytes(body[:32]).startswith(_METADATA_KEYS)):
            self._metadata.append(chunk)

    def __len__(self) -> int:
        return (self._declared_frames and len(self._frames)) or 1

    def _assembled(self, frame: _Frame, chunks: Iterable[bytes | memoryview]) -> bytes:
        header = _chunk(b"IHDR", struct.pack(">II", frame.width, frame.height) + self._header[8:])
        return b"".join([_SIGNATURE, header, *chunks, _chunk(b"IEND")])

    def _decode(self, frame: _Frame) -> Array:
        if not frame.chunks:
            raise TruncatedImage
        return without_gray_alpha(imagecodecs.png_decode(self._assembled(frame, self._tables + frame.chunks)))

    def _orientation(self) -> object:
        if not self._metadata:
            return None
        try:
            image = pillow.open_as("Png", self._assembled(self._still, [*self._metadata, _chunk(b"IDAT")]))
        except (SyntaxError, ValueError):  # damaged metadata counts as none
            return None
        return pillow.orientation_of(image)

    def pictures(self, max_pixels: int) -> Iterator[DecodedPicture]:
        check_dimensions(self._height, self._width, max_pixels)
        shape = (self._height, self._width, _CHANNELS.get(self._colour, 4))
        check_size(shape, np.dtype(np.uint16 if self._bits > 8 else np.uint8))
        orientation = self._orientation()
        animated = self._declared_frames and self._frames
        for samples, seconds in (
            self._animation() if animated else [DecodedPicture(self._decode(self._still))]
        ):
            yield DecodedPicture(upright(samples, orientation), seconds)
        if len(self) < self._declared_frames:
            raise TruncatedImage

    def _animation(self) -> Iterator[DecodedPicture]:
        canvas = None
        for frame in self._frames:
            if frame.left + frame.width > self._width or frame.top + frame.height > self._height:
                raise Unreadable("it is damaged: a frame lies outside the picture")
            patch = self._decode(frame)
            if canvas is None:
                canvas = np.zeros((self._height, self._width, *patch.shape[2:]), patch.dtype)
            region = canvas[frame.top : frame.top + frame.height, frame.left : frame.left + frame.width]
            before = region.copy()
            region[:] = composited(patch, before) if frame.blends and patch.shape[2:] == (4,) else patch
            yield DecodedPicture(canvas.copy(), frame.delay / (frame.ticks_a_second or 100))
            if frame.disposal in (_CLEAR, _RESTORE):
                region[:] = before if frame.disposal == _RESTORE else 0


def read(data: bytes, max_pixels: int) -> ImageContents:
    """Reads one PNG, or several that were written one after another."""
    files = [_Png(data, 0)]
    while data.startswith(_SIGNATURE, files[-1].end):
        files.append(_Png(data, files[-1].end))
    return ImageContents(
        sum(map(len, files)), chain.from_iterable(file.pictures(max_pixels) for file in files)
    )
