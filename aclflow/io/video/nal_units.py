"""Reads the little that skipping needs from the headers in a packet of H.264 or H.265."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, Literal, TypeAlias

import av

# Decoding can start at an "idr" picture at any time, and at an "intra" one once the decoder has been reset.
Entry: TypeAlias = Literal["idr", "intra"] | None
_START_CODE = re.compile(b"\0\0\1")
_H264_SLICE, _H264_IDR = 1, 5
_HEVC_IDR, _HEVC_SLICES = (19, 20), 32


class NalReader:
    """Describes the packets of one stream, which may be of any codec."""

    def __init__(self, codec: av.VideoCodecContext) -> None:
        self._name, header = codec.codec.canonical_name, codec.extradata or b""
        place = 21 if self._name == "hevc" else 4
        # MP4 and Matroska put a length before each unit, and other containers a start code.
        self._length_bytes = (header[place] & 3) + 1 if len(header) > place and header[0] == 1 else 0

    def _units(self, packet: av.Packet[Any], size: int = 2) -> Iterator[bytes]:
        """Yields `size` bytes from the start of each unit. Between start codes, they may run on into the next."""
        data, place, width = memoryview(packet), 0, self._length_bytes
        if not width:
            starts = (code.end() for code in _START_CODE.finditer(data))
            yield from (bytes(data[start : start + size]) for start in starts if start + 2 <= len(data))
        while width and place + width + 2 <= len(data):
            length = int.from_bytes(data[place : place + width])
            yield bytes(data[place + width : place + width + max(2, min(size, length))])
            place += width + length

    def sequence_headers(self, packet: av.Packet[Any]) -> list[bytes] | None:
        """Returns the sequence parameter sets in a packet of H.264 or H.265, and None for any other codec."""
        if self._name not in ("h264", "hevc"):
            return None
        mask, kind = (63 << 1, 33 << 1) if self._name == "hevc" else (31, 7)
        return [_START_CODE.split(unit)[0] for unit in self._units(packet, 1024) if unit[0] & mask == kind]

    def entry(self, packet: av.Packet[Any]) -> Entry:
        """Returns whether and how decoding can start at a packet, and give its whole picture.

        FFmpeg also calls the start of a gradual refresh a key frame, although its picture depends on earlier ones.
        """
        if not packet.is_keyframe:
            return None
        if self._name == "hevc":
            kinds = (kind for unit in self._units(packet) if (kind := unit[0] >> 1 & 63) < _HEVC_SLICES)
            return "idr" if next(kinds, None) in _HEVC_IDR else "intra"
        if self._name != "h264":
            return "idr"
        for header, first in self._units(packet):
            if header & 31 == _H264_IDR:
                return "idr"
            if header & 31 == _H264_SLICE:  # These bits are macroblock 0, and the slice types 7 and 2.
                return "intra" if first == 0b1_0001000 or first >> 4 == 0b1_011 else None
        return None

    def layer(self, packet: av.Packet[Any]) -> int:
        """Returns the temporal layer of a packet of H.265, and 0 for any other."""
        if self._name != "hevc":
            return 0
        return next((unit[1] & 7 for unit in self._units(packet) if unit[0] >> 1 & 63 < _HEVC_SLICES), 0)
