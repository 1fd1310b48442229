"""Finds out from its key frames how a stream's pictures are laid out, mostly without decoding any."""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

import av

from .packet_buffer import PacketBuffer, StoredPacket, copy_of

_IN_BAND_HEADERS = "h264", "hevc", "mpeg4"
_START_CODE = b"\0\0\1"
_H264_SEQUENCE = 7


class Layout(NamedTuple):
    """The stored height and width of the pictures, and the parameter sets if the key frame has its own."""

    size: tuple[int, int]
    headers: bytes | None


class KeyFrames:
    """Describes the key frames of one buffer. The stream's own description is wrong after a change of size."""

    def __init__(self, buffer: PacketBuffer) -> None:
        codec = buffer.template.codec_context
        self._template, self._codec, self._size = buffer.template, codec.name, (codec.height, codec.width)
        # In an MP4's form of the packets, the parameter sets cannot be looked for.
        self._has_headers = codec.name in _IN_BAND_HEADERS and not (codec.extradata or b"\0")[0]
        self._headers: bytes | None = None
        self._lasting = self._lasting_part(codec.extradata or b"")
        self._cached: tuple[int, bytes | None] = -1, None

    def _headers_of(self, key_frame: StoredPacket) -> bytes | None:
        if self._has_headers and self._cached[0] != key_frame.number:
            self._cached = key_frame.number, None
            with suppress(av.FFmpegError):
                extractor = av.BitStreamFilterContext("extract_extradata", self._template)
                for packet in extractor.filter(key_frame.to_packet()):
                    self._cached = key_frame.number, bytes(packet.get_sidedata("new_extradata")) or None
        return self._cached[1]

    def _lasting_part(self, headers: bytes) -> set[bytes]:
        """Returns the parameter sets that must not change within a file. Some cameras vary H.264's others."""
        units = {each.rstrip(b"\0") for each in headers.split(_START_CODE)} - {b""}
        if self._codec == "mpeg4":  # The header of the video object layer has the size.
            return {each for each in units if each[0] & 0xF0 == 0x20}
        return {each for each in units if self._codec != "h264" or each[0] & 0x1F == _H264_SEQUENCE}

    def differs(self, key_frame: StoredPacket) -> bool:
        """Returns whether a key frame cannot share a file with the last one that `layout` was given."""
        headers = self._headers_of(key_frame)
        return headers is not None and not self._lasting_part(headers) <= self._lasting

    def layout(self, key_frame: StoredPacket) -> Layout:
        """Returns the layout from a key frame on. It is decoded only if nothing else gives its size."""
        differs, headers = self.differs(key_frame), self._headers_of(key_frame)
        if differs or not all(self._size) or self._codec not in _IN_BAND_HEADERS:
            decoder = copy_of(self._template).codec_context
            decoder.thread_count = 1
            with suppress(av.FFmpegError):
                for frame in (*decoder.decode(key_frame.to_packet()), *decoder.decode(None)):
                    self._size = frame.height, frame.width
        if headers is not None:
            self._headers, self._lasting = headers, self._lasting_part(headers) or self._lasting
        return Layout(self._size, self._headers)
