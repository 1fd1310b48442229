"""Writes video files that can be played even if the process is killed."""

from __future__ import annotations

import ctypes
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from itertools import pairwise
from pathlib import Path
from typing import Any

import av

from .files import cannot_write
from .warner import Warner

TICK = Fraction(1, 90_000)
MILLISECOND = 90  # ticks; Matroska needs times to rise by this much
QUIET_SECONDS = 0.7  # with no packet for this long, a file is saved without waiting for the next
LONGEST_GUESS = 500 * MILLISECOND  # for the duration of a frame whose successor is not known
_HEADER_BYTES = 64
_warner = Warner()

# Fragments while it is being written, and an ordinary file with an index once it is closed.
_FRAGMENTS = {"movflags": "hybrid_fragmented+delay_moov", "frag_duration": "500000"}
_CLUSTERS = {"cluster_time_limit": "500"}
_OPTIONS = {"mp4": _FRAGMENTS, "mov": _FRAGMENTS, "matroska": _CLUSTERS, "webm": _CLUSTERS}


def open_container(path: Path, format: str) -> av.container.OutputContainer:
    options = {"flush_packets": "1", **_OPTIONS.get(format, {})}
    return av.open(f"file:{path}", "w", format=format, container_options=options)


class VideoFile:
    """One stream of packets. Muxers write a fragment when a packet comes that is past it, or when saved."""

    def __init__(self, path: Path, format: str) -> None:
        self._path, self._has_fragments = path, _OPTIONS.get(format) is _FRAGMENTS
        if self._has_fragments and not path.is_fifo():
            with self._naming_path():  # PyAV would leave the file open if its header did not fit
                path.write_bytes(bytes(_HEADER_BYTES))
        self.container = open_container(path, format)
        self._unsaved_since: float | None = None
        self._end = 0  # of the last packet
        self._is_pinned = False  # the file says that the next packet is decoded at `_end`

    def write(self, packet: av.Packet[Any]) -> None:
        if self._has_fragments:
            self._follow_on(packet)
        with self._naming_path():
            self.container.mux(packet)
        self._unsaved_since = time.monotonic()

    def _follow_on(self, packet: av.Packet[Any]) -> None:
        """MP4 has durations in place of times. After a guessed one, the offset to showing makes up the gap."""
        assert packet.dts is not None and packet.pts is not None
        end = packet.dts + (packet.duration or 1)
        if self._is_pinned:
            self._is_pinned = end <= self._end
            end = max(end, self._end + 1)
            packet.dts, packet.pts, packet.duration = self._end, max(packet.pts, self._end), end - self._end
        self._end = end

    @property
    def is_quiet(self) -> bool:
        return self._unsaved_since is not None and time.monotonic() - self._unsaved_since > QUIET_SECONDS

    def save(self) -> None:
        self._unsaved_since, self._is_pinned = None, True
        _flush(self.container)
        _flush(self.container)  # an MP4's first gives only its header

    def close(self) -> None:
        with self._naming_path():
            self.container.close()

    @contextmanager
    def _naming_path(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise cannot_write(self._path, error) from None


def _flush(container: av.container.OutputContainer) -> None:
    """FFmpeg's way is to write no packet, for which PyAV has no call. A failure shows at the next write."""
    if sys.platform == "win32":  # where a module does not give the symbols of its libraries
        return
    ffmpeg = ctypes.CDLL(av.container.output.__file__)
    if (muxer := _muxer(container, ffmpeg)) is not None:
        ffmpeg.av_write_frame(ctypes.c_void_p(muxer), None)
    else:
        _warner.warn(f"with PyAV {av.__version__}, a video's last frames are saved only when more follow")


def _muxer(container: av.container.OutputContainer, ffmpeg: ctypes.CDLL) -> int | None:
    """In PyAV's object its address lies just before the name, and it begins with that of its class."""
    count = type(container).__basicsize__ // ctypes.sizeof(ctypes.c_size_t)
    ffmpeg.avformat_get_class.restype = ctypes.c_size_t
    for address, following in pairwise((ctypes.c_size_t * count).from_address(id(container))):
        if address and following == id(container.name):
            is_muxer = ctypes.c_size_t.from_address(address).value == ffmpeg.avformat_get_class()
            return int(address) if is_muxer else None
    return None
