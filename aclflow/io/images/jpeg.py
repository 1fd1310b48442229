"""Reads JPEG with libjpeg-turbo: through imagecodecs, which is the quicker, or through Pillow if it is CMYK."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass

import imagecodecs
import numpy as np

from ...graph.records import Array
from . import pillow
from .picture import DecodedPicture, ImageContents, TruncatedImage, check_dimensions
from .samples import stretched, upright

_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd8-\xfe]")  # any but the restart markers, which lie within a scan
# Between the pictures of Motion JPEG there is nothing, or padding, or the headers of a multipart body.
_NEXT_PICTURE = re.compile(rb"[\0\s\xff]{0,65536}?(?:--[\s -~]{0,1024})?(?=\xff\xd8\xff)")
_START, _END, _APP1, _APP2 = 0xD8, 0xD9, 0xE1, 0xE2
_FRAME_HEADERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_PROGRESSIVE, _FIRST_ARITHMETIC = {0xC2, 0xC6, 0xCA, 0xCE}, 0xC9
_END_MARKER, _FILLER = b"\xff\xd9", b"\xa5\x5a\x3c" * 64
_EXIF, _XMP = b"Exif\0\0", b"http://ns.adobe.com/xap/1.0/\0"


@dataclass
class _Markers:
    """The facts that the markers of one JPEG picture give. `end` is where its data stops, before any end marker."""

    start: int
    end: int
    closed: bool = False
    process: int = 0  # the marker of the frame header, which says how the picture is coded
    bits: int = 0
    height: int = 0
    width: int = 0
    channels: int = 0
    exif: bytes | None = None
    xmp: bytes | None = None
    has_attachments: bool = False  # a preview, a gain map, a depth map or a second view follows it


def _markers_at(data: bytes, start: int) -> _Markers:
    markers, place = _Markers(start, len(data)), start + 2
    while found := _MARKER.search(data, place):
        code, place = found[0][1], found.end()
        if code in (_START, _END):
            markers.end, markers.closed = found.start(), code == _END
            break
        length = int.from_bytes(data[place : place + 2])
        body, place = data[place + 2 : place + length], place + length
        if code in _FRAME_HEADERS and len(body) >= 6 and not markers.bits:
            markers.bits, markers.height, markers.width, markers.channels = struct.unpack_from(">BHHB", body)
            markers.process = code
        elif code == _APP1 and body.startswith(_EXIF):
            markers.exif = markers.exif or body
        elif code == _APP1 and body.startswith(_XMP):
            markers.xmp = body
            markers.has_attachments |= b"Container:Directory" in body
        elif code == _APP2 and body.startswith(b"MPF\0"):
            markers.has_attachments = True
    return markers


def _all_markers(data: bytes) -> Iterator[_Markers]:
    yield (markers := _markers_at(data, 0))
    while not markers.has_attachments and (
        gap := _NEXT_PICTURE.match(data, markers.end + 2 * markers.closed)
    ):
        yield (markers := _markers_at(data, gap.end()))


def is_motion_jpeg(data: bytes) -> bool:
    """Returns whether another picture follows the first, and is not an attachment to it."""
    return any(markers.start for markers in _all_markers(data))


def _decode(data: bytes, markers: _Markers, max_pixels: int) -> Array:
    if markers.channels not in (1, 3):
        return pillow.samples_of(pillow.open_as("Jpeg", data), max_pixels)
    shape = (markers.height, markers.width, 3) if markers.channels == 3 else (markers.height, markers.width)
    samples = np.empty(shape, np.uint8 if markers.bits <= 8 else np.uint16)
    return stretched(imagecodecs.jpeg8_decode(data, out=samples), (1 << markers.bits) - 1)


def _picture(data: bytes, markers: _Markers, max_pixels: int) -> DecodedPicture:
    check_dimensions(markers.height, markers.width, max_pixels)
    if not markers.closed and (markers.process in _PROGRESSIVE or not markers.bits):
        raise TruncatedImage
    body = data[markers.start : markers.end]
    samples = _decode(body + _END_MARKER, markers, max_pixels)
    # When libjpeg runs out of data it paints the rest mid-gray and reports no error. The lack of an end marker
    # proves nothing, since some cameras leave it out. So a doubtful picture is decoded again with more data, and
    # is whole if that changes nothing. The test does not work for arithmetic coding, whose decoder reads on.
    ends_gray = (samples[-1, -1] >> 8 * (samples.itemsize - 1) == 128).all()
    suspect = not markers.closed or (ends_gray and markers.process < _FIRST_ARITHMETIC)
    if suspect and not np.array_equal(samples, _decode(body + _FILLER + _END_MARKER, markers, max_pixels)):
        raise TruncatedImage
    return DecodedPicture(upright(samples, pillow.orientation_in(markers.exif, markers.xmp)))


def read(data: bytes, max_pixels: int) -> ImageContents:
    """Reads a photograph without its attachments, or every picture of Motion JPEG."""
    found_markers = list(_all_markers(data))
    first, last = found_markers[0], found_markers[-1]
    # A camera may append a small preview without announcing it, or its buffer may end with part of another picture.
    if len(found_markers) == 2 and (last.width < first.width or not last.closed):
        found_markers.pop()
    return ImageContents(
        len(found_markers), (_picture(data, markers, max_pixels) for markers in found_markers)
    )
