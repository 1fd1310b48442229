"""Reads WebP: a still with imagecodecs, since Pillow refuses the largest, and an animation with Pillow."""

from __future__ import annotations

import struct

import imagecodecs

from . import pillow
from .picture import DecodedPicture, ImageContents, TruncatedImage, check_dimensions
from .samples import upright


def _chunks(data: bytes) -> dict[bytes, bytes]:
    """Returns the body of the first chunk of each kind."""
    chunks: dict[bytes, bytes] = {}
    place, end = 12, 8 + int.from_bytes(data[4:8], "little")
    if end > len(data):
        raise TruncatedImage
    while place + 8 <= end:
        kind, length = struct.unpack_from("<4sI", data, place)
        chunks.setdefault(kind, data[place + 8 : place + 8 + length])
        place += 8 + length + length % 2
    return chunks


def _height_and_width(chunks: dict[bytes, bytes]) -> tuple[int, int]:
    if canvas := chunks.get(b"VP8X"):
        return int.from_bytes(canvas[7:10], "little") + 1, int.from_bytes(canvas[4:7], "little") + 1
    if lossless := chunks.get(b"VP8L"):
        bits = int.from_bytes(lossless[1:5], "little")
        return (bits >> 14 & 0x3FFF) + 1, (bits & 0x3FFF) + 1
    width, height = struct.unpack_from("<HH", chunks[b"VP8 "], 6)
    return height & 0x3FFF, width & 0x3FFF


def read(data: bytes, max_pixels: int) -> ImageContents:
    chunks = _chunks(data)
    check_dimensions(*_height_and_width(chunks), max_pixels)
    if b"ANMF" in chunks:
        image = pillow.open_as("WebP", data)
        count: int = image.n_frames  # type: ignore[attr-defined]
        return ImageContents(count, pillow.frames_of(image, count, max_pixels))
    orientation = pillow.orientation_in(chunks.get(b"EXIF"), chunks.get(b"XMP "))
    return ImageContents(1, [DecodedPicture(upright(imagecodecs.webp_decode(data), orientation))])
