"""Writes video files that can be played even if the process is killed."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import closing
from fractions import Fraction
from io import FileIO
from pathlib import Path
from typing import Any

import av

from ...graph.errors import SinkError
from ...system.warning_limiter import WarningLimiter
from ..files import cannot_write, write_all
from ..output_file import OutputFile
from .ffmpeg_calls import flush_muxer, set_stream_aspect

TICK = Fraction(1, 90_000)
MILLISECOND = 90  # ticks; Matroska needs times to rise by this much
QUIET_SECONDS = 0.7  # with no packet for this long, a file is saved without waiting for the next
LONGEST_GUESS = 500 * MILLISECOND  # for the duration of a frame whose successor is not known
_warnings = WarningLimiter()

# Fragments while it is being written, and an ordinary file with an index once it is closed.
_FRAGMENTS = {"movflags": "hybrid_fragmented+delay_moov", "frag_duration": "500000"}
_CLUSTERS = {"cluster_time_limit": "500"}
_OPTIONS = {"mp4": _FRAGMENTS, "mov": _FRAGMENTS, "matroska": _CLUSTERS, "webm": _CLUSTERS}


class _Destination:
    """The file object to which a muxer writes. The output file is started by the first bytes.

    After a failure nothing more is written, so a full disk leaves a file that plays. The failure is kept
    for `check`, since PyAV prints those that it cannot raise at once.
    """

    def __init__(self, output: OutputFile) -> None:
        self._output, self._position = output, 0
        self._failure: SinkError | None = None

    @property
    def closed(self) -> bool:
        """PyAV writes no trailer to a closed file, such as a forked child's copy of its parent's."""
        return self._output.is_closed

    def seekable(self) -> bool:
        return not self._output.is_stream

    def write(self, data: bytes) -> int:
        self._attempt(lambda file: write_all(file, data))
        self._position += len(data)
        return len(data)

    def seek(self, offset: int, whence: int) -> int:
        assert whence == os.SEEK_SET  # FFmpeg works out the other kinds itself
        self._attempt(lambda file: file.seek(offset))
        self._position = offset
        return offset

    def tell(self) -> int:
        return self._position

    def _attempt(self, step: Callable[[FileIO], object]) -> None:
        try:
            if self._failure is None:
                step(self._output.start())
        except SinkError as error:
            self._failure = error
        except OSError as error:
            self._failure = cannot_write(self._output.path, error)

    def check(self) -> None:
        if self._failure is not None:
            raise self._failure


def open_container(file: Path | _Destination, format: str) -> av.container.OutputContainer:
    options = {"flush_packets": "1", **_OPTIONS.get(format, {})}
    target: Any = f"file:{file}" if isinstance(file, Path) else file
    return av.open(target, "w", format=format, container_options=options)


class VideoFile:
    """A file of one stream of packets, which is locked against other runs until it is closed.

    `file` is an output file, or the path of a new and empty one. Muxers write a fragment when a packet
    comes that lies past it, or when `save` is called.
    """

    def __init__(self, file: OutputFile | Path, format: str) -> None:
        self._output = OutputFile(file, "keep") if isinstance(file, Path) else file
        self._destination = _Destination(self._output)
        self._has_fragments = _OPTIONS.get(format) is _FRAGMENTS
        self.container = open_container(self._destination, format)
        self._unsaved_since: float | None = None
        self._end = 0  # of the last packet
        self._is_pinned = False  # the file says that the next packet is decoded at `_end`

    def set_aspect(self, aspect: Fraction) -> None:
        """States a pixel's width over its height, once the stream has been added and before it is opened."""
        if aspect != 1:
            self.container.streams.video[0].codec_context.sample_aspect_ratio = aspect
            if not set_stream_aspect(self.container, aspect):
                _warnings.warn(
                    f"with PyAV {av.__version__}, a WebM file cannot state its pixels' aspect ratio"
                )

    def tag_hevc(self) -> None:
        """Tags H.265 in an MP4 or a MOV as hvc1, since Apple's players refuse FFmpeg's default, hev1."""
        codec = self.container.streams.video[0].codec_context
        if self._has_fragments and codec.codec.canonical_name == "hevc":
            codec.codec_tag = "hvc1"

    def write(self, packet: av.Packet[Any]) -> None:
        if self._has_fragments:
            self._follow_on(packet)
        self.container.mux(packet)
        self._destination.check()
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
        """Puts every packet so far in the file."""
        self._unsaved_since, self._is_pinned = None, True
        for _ in range(2):  # an MP4's first flush gives only its header
            if not flush_muxer(self.container):
                _warnings.warn(
                    f"with PyAV {av.__version__}, a video's last frames are saved only when more follow"
                )
                break
        self._destination.check()

    def close(self) -> None:
        with closing(self._output):
            self.container.close()
            self._destination.check()
