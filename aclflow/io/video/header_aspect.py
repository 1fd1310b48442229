"""Writes a pixel's aspect ratio into the header of a Matroska, WebM or AVI file.

FFmpeg takes that ratio from a field of the stream which PyAV 18 cannot set. So the stream gets a placeholder for
a title, and the file object replaces it as the header is written. The header keeps its length, since the muxer
counts on the offsets of what follows.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

FORMATS = "matroska", "webm", "avi"
# With its final zero, it is as long as the body of AVI's `vprp` chunk.
PLACEHOLDER = "aclflow replaces this title with the aspect ratio of the pixels".ljust(67, ".")

_AVI_TITLE = b"strn" + struct.pack("<I", 68) + PLACEHOLDER.encode() + b"\0"
_MATROSKA_TITLE = b"\x53\x6e" + bytes([0x80 | len(PLACEHOLDER)]) + PLACEHOLDER.encode()
_VIDEO, _VOID = b"\xe0", b"\xec"
_DISPLAY_WIDTH, _DISPLAY_HEIGHT, _DISPLAY_UNIT = b"\x54\xb0", b"\x54\xba", b"\x54\xb2"


@dataclass(frozen=True)
class HeaderAspect:
    """The size of a file's pictures, a pixel's width over its height, and the frames a second."""

    width: int
    height: int
    aspect: Fraction
    rate: int

    def apply(self, data: bytes) -> bytes:
        """Returns bytes that a muxer is writing, with the ratio in place of the placeholder if they hold it."""
        if _AVI_TITLE in data:
            return data.replace(_AVI_TITLE, self._avi_properties(), 1)
        if (start := data.find(_MATROSKA_TITLE)) < 0:
            return data
        following = start + len(_MATROSKA_TITLE)
        video, body, end = next(span for name, *span in _elements(data, following) if name == _VIDEO)
        children = [
            data[first:last]
            for name, first, _, last in _elements(data[:end], body)
            if name not in (_DISPLAY_WIDTH, _DISPLAY_HEIGHT, _DISPLAY_UNIT)
        ]
        children.append(_element(_DISPLAY_WIDTH, round(self.width * self.aspect).to_bytes(4)))
        children.append(_element(_DISPLAY_HEIGHT, self.height.to_bytes(4)))
        edited = data[following:video] + _element(_VIDEO, b"".join(children))
        padding = _element(_VOID, bytes(end - start - len(edited) - len(_element(_VOID, b""))))
        return data[:start] + edited + padding + data[end:]

    def _avi_properties(self) -> bytes:
        """Returns OpenDML's `vprp` chunk for progressive video."""
        width, height = self.width, self.height
        shape = self.aspect * width / height
        shape = shape.limit_denominator(max(1, int(0xFFFF / (shape + 1))))  # Each term has 16 bits.
        ratio = shape.numerator << 16 | shape.denominator
        frame = struct.pack("<9I", 0, 0, self.rate, width, height, ratio, width, height, 1)
        field = struct.pack("<8I", height, width, height, width, 0, 0, 0, 0)
        return b"vprp" + struct.pack("<I", len(frame + field)) + frame + field


def _element(name: bytes, body: bytes) -> bytes:
    return name + (0x4000 | len(body)).to_bytes(2) + body


def _elements(data: bytes, start: int) -> Iterator[tuple[bytes, int, int, int]]:
    """Yields the ID of each Matroska element from `start` on, where it starts, where its body starts, and its end."""
    while start < len(data):
        size_at = start + 9 - data[start].bit_length()
        width = 9 - data[size_at].bit_length()
        body = size_at + width
        end = body + (int.from_bytes(data[size_at:body]) & (1 << 7 * width) - 1)
        yield data[start:size_at], start, body, end
        start = end
