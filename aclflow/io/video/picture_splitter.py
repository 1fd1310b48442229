"""Finds the pictures in the body of a camera's answer: MJPEG, or a single JPEG or PNG.

Cameras break every rule of multipart bodies. The boundary comes before or after a picture, with or without
its dashes, and a part's type and length may be missing or wrong. So a picture is delimited by its own
markers, and whatever lies between two pictures is passed over.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

JPEG_START, PNG_START = b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n"
_PNG_END = re.compile(re.escape(b"IEND\xaeB`\x82"))
_START = re.compile(b"%s|%s" % (JPEG_START, re.escape(PNG_START)))
_START_OF_PART = re.compile(rb"(?<=[\r\n])(?:%s)" % _START.pattern)
_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd7\xff]")  # not an escaped byte, a restart marker or padding
_START_OF_IMAGE, _END_OF_IMAGE, _START_OF_SCAN, _APP0, _APP2 = 0xD8, 0xD9, 0xDA, 0xE0, 0xE2
_LENGTH = re.compile(rb"(?i)content-length: *(\d{1,9})\s")
_MULTIPART = re.compile(rb"(?i)\s*(?:--|content-(?:type|length):)")
_TEXT = re.compile(rb"[\t\r\n -~]*")
_LONGEST_MATCH = 8
_HEADER_BYTES = 4096
_PICTURE_BYTES = 128 << 20


def leading_text(head: bytes) -> int:
    """Returns the length of the plain text with which some bytes begin."""
    return len(_TEXT.findall(head)[0])


def holds_pictures(head: bytes) -> bool:
    """Returns whether a body that begins with `head` is a picture, or several with text in between."""
    return bool(_MULTIPART.match(head) or _START.match(head, leading_text(head)))


class PictureSplitter:
    """Iterates over the pictures in the bytes that `read` gives, each as soon as its last byte has come.

    `read` returns no bytes at the end. A picture that is cut short is left out, and `on_damage` is called.
    """

    def __init__(self, read: Callable[[], bytes], on_damage: Callable[[], None]) -> None:
        self._read, self._on_damage = read, on_damage
        self._buffer = bytearray()
        self._has_previews = False

    def __iter__(self) -> Iterator[bytes]:
        buffer = self._buffer
        self._fill(len(JPEG_START))
        is_bare = buffer.startswith((JPEG_START, PNG_START[: len(JPEG_START)]))
        # In a multipart body a picture starts a line, which tells it from a preview that another one carries.
        while (start := self._next_start(_START if is_bare else _START_OF_PART)) is not None:
            lengths = _LENGTH.findall(buffer[:start])
            del buffer[:start]
            if buffer.startswith(JPEG_START):
                end = self._jpeg_end(int(lengths[-1]) if lengths else None)
            else:
                end = found[1] if (found := self._search(_PNG_END, 0)) else None
            if end is None:
                self._on_damage()
                del buffer[: len(JPEG_START)]
                continue
            picture = bytes(buffer[:end])
            del buffer[:end]
            yield picture
            if is_bare and self._has_previews:  # they follow the picture, and are no further frames
                return

    def _fill(self, size: int) -> bool:
        """Reads until the buffer has `size` bytes, and returns whether it has."""
        while len(self._buffer) < size <= _PICTURE_BYTES and (data := self._read()):
            self._buffer += data
        return len(self._buffer) >= size

    def _search(self, pattern: re.Pattern[bytes], position: int) -> tuple[int, int] | None:
        """Reads until `pattern` is found from `position` on, and returns its span."""
        while not (found := pattern.search(self._buffer, position)):
            position = max(position, len(self._buffer) - _LONGEST_MATCH)
            if not self._fill(len(self._buffer) + 1):
                return None
        return found.span()

    def _next_start(self, pattern: re.Pattern[bytes]) -> int | None:
        """Reads up to the next picture and returns its position. Of what precedes it, its headers are kept."""
        while not (found := pattern.search(self._buffer)):
            del self._buffer[:-_HEADER_BYTES]
            if not self._fill(len(self._buffer) + 1):
                return None
        return found.start()

    def _jpeg_end(self, stated_length: int | None) -> int | None:
        """Returns the length of the JPEG at the start of the buffer, or None if it is not all there."""
        buffer, position, has_scan = self._buffer, 2, False
        while True:
            found = self._search(_MARKER, position)
            if found is None or (code := buffer[found[0] + 1]) == _START_OF_IMAGE:
                # Some cameras leave out the end marker. Only the part's length shows that such a one is whole.
                reached = len(buffer) if found is None else found[0]
                whole = has_scan and stated_length is not None and position < stated_length <= reached
                return stated_length if whole else None
            # Segments follow one another directly, so a gap means that the picture broke off within one.
            if not has_scan and buffer[position : found[0]].strip(b"\xff\0"):
                return None
            position = found[1]
            if code == _END_OF_IMAGE:
                return position if has_scan else None
            if not self._fill(position + 6):
                return None
            has_scan |= code == _START_OF_SCAN
            self._has_previews |= code == _APP2 and buffer.startswith(b"MPF\0", position + 2)
            # Stepping over a whole segment hides the markers of the thumbnail that an EXIF segment may hold.
            end = position + int.from_bytes(buffer[position : position + 2])
            if not self._fill(end + 2) or (code < _APP0 and _START_OF_PART.search(buffer, position, end + 2)):
                return None  # a table holds no thumbnail, so that is the next picture
            position = end
