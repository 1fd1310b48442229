"""Encodes frames into a video file, at their own times."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from fractions import Fraction
from pathlib import Path

import av

from ..graph.datum import Datum, Moment
from ..graph.errors import SinkError
from .containers import LONGEST_GUESS, MILLISECOND, QUIET_SECONDS, TICK, VideoFile
from .files import open_for_writing
from .naming import WALL_CLOCK, PathPattern
from .pictures import MATRIX_CODES, to_frame
from .timing import longest_pause

_log = logging.getLogger("aclflow")
_LONE_FRAME_TICKS = 3000
_SECOND = 1000 * MILLISECOND
_FASTEST_RATE = 500
_FIRST_QUIET_SECONDS = 1.5  # the wait for a second frame, which tells the rate
# An encoder that looks ahead holds frames back, and a crash would lose them.
_DEFAULT_OPTIONS = {
    "libx264": {"preset": "veryfast", "crf": "20", "tune": "zerolatency"},
    "libx264rgb": {"tune": "zerolatency"},
    "libx265": {"tune": "zerolatency", "x265-params": "log-level=error"},
    "libvpx-vp9": {"deadline": "realtime", "cpu-used": "6", "crf": "30", "b": "0", "lag-in-frames": "0"},
    "libvpx": {"lag-in-frames": "0"},
    "libsvtav1": {"svtav1-params": "pred-struct=1"},
}


class VideoWriter:
    """The first frame sets the size, and others are scaled to it.

    Each frame is held until the next, since its duration is the gap between them, unless none comes for a while.
    """

    def __init__(self, path: Path, container: str, codec: str, options: dict[str, str]) -> None:
        if codec not in av.codecs_available or av.Codec(codec, "w").type != "video":
            raise SinkError(f"FFmpeg has no video encoder {codec!r}; try 'libx264', 'libx265' or 'mpeg4'")
        self._path, self._container_name, self._codec = path, container, codec
        self._last_tick = -1
        self._source: str | None = None
        self._options = _DEFAULT_OPTIONS.get(av.Codec(codec, "w").name, {}) | options
        if container == "avi":  # it has no way to time frames that are stored out of order
            self._options.setdefault("bf", "0")
        self._file: VideoFile | None = None
        self._held: av.VideoFrame | None = None
        self._last_pts: int | None = None
        self._origin = self._held_since = 0.0
        self._gap, self._shortest_gap = _LONE_FRAME_TICKS, LONGEST_GUESS
        self._longest_gap, self._knows_rate = longest_pause(container) * _SECOND, False
        self._durations: dict[int | None, int] = {}

    def write(self, moment: Moment, values: Sequence[Datum | None]) -> None:
        [picture] = values
        self._source = self._source or moment.source
        if moment.source != self._source:
            raise SinkError(
                f"{self._source!r} and {moment.source!r} cannot share {str(self._path)!r}; "
                "put {source} in the path for a file each"
            )
        assert picture is not None and picture.spec is not None
        frame, last = to_frame(picture.data, picture.spec), self._last_pts
        if last is None:
            open_for_writing(self._path).close()
            self._origin = moment.time if not 0 <= moment.time < WALL_CLOCK else 0.0  # dates start from 0
        pts = round((moment.time - self._origin) / TICK)
        if last is not None:
            if not -_SECOND < pts - last < self._longest_gap:
                pts = last + (self._gap if pts < last else self._longest_gap)
                self._origin = moment.time - float(pts * TICK)
            pts = max(pts, last + MILLISECOND)
            self._gap, self._knows_rate = pts - last, True
            self._shortest_gap = min(self._shortest_gap, self._gap)
            self._encode_held(self._gap)
        frame.pts, frame.time_base = pts, TICK
        self._held, self._last_pts, self._held_since = frame, pts, time.monotonic()

    def save(self) -> None:
        """Where the source is slow or silent, put its last frames in the file."""
        patience = QUIET_SECONDS if self._knows_rate else _FIRST_QUIET_SECONDS
        if self._held is not None and time.monotonic() - self._held_since > patience:
            self._encode_held(self._shortest_gap if self._knows_rate else MILLISECOND)
            assert self._file is not None
            self._file.save()

    def _encode_held(self, duration: int) -> None:
        frame, self._held = self._held, None
        if frame is not None:
            file = self._file or self._open(frame)
            self._encode(file, self._fitted(file, frame, duration))

    def _open(self, first: av.VideoFrame) -> VideoFile:
        file = self._file = VideoFile(self._path, self._container_name)
        rate = (1 / (self._gap * TICK)).limit_denominator(1001) or 1
        rate = rate if rate <= _FASTEST_RATE else 30  # a camera's first frames come in a burst
        stream = file.container.add_stream(self._codec, rate, options=self._options)
        assert isinstance(stream, av.VideoStream)
        codec = stream.codec_context
        formats = [each.name for each in codec.codec.video_formats or [first.format]]
        codec.width, codec.height = first.width, first.height
        codec.pix_fmt = first.format.name if first.format.name in formats else formats[0]
        # These two count time in frames, and a first gap of many frames must not set too coarse a count.
        counts_frames = self._container_name == "avi" or self._codec == "mpeg4"
        counted = (rate if rate >= 10 else 30) if self._knows_rate else 60
        codec.time_base = 1 / Fraction(counted) if counts_frames else TICK
        codec.colorspace, codec.color_range = first.colorspace, first.color_range
        codec.thread_type = "SLICE"
        return file

    def _fitted(self, file: VideoFile, frame: av.VideoFrame, duration: int) -> av.VideoFrame:
        codec, pts = file.container.streams.video[0].codec_context, frame.pts
        if (frame.width, frame.height, frame.colorspace) != (codec.width, codec.height, codec.colorspace):
            rgb = frame.reformat(codec.width, codec.height, "rgb24")
            matrix = "ITU709" if codec.colorspace == MATRIX_CODES["bt709"] else "ITU601"
            frame = rgb.reformat(
                format=codec.pix_fmt, dst_colorspace=matrix, dst_color_range=codec.color_range
            )
        if codec.time_base == TICK:
            self._durations[pts] = duration
        else:
            assert codec.time_base is not None and pts is not None
            self._last_tick = max(self._last_tick + 1, round(pts * TICK / codec.time_base))
            frame.pts, frame.time_base = self._last_tick, codec.time_base
        return frame

    def _encode(self, file: VideoFile, frame: av.VideoFrame | None) -> None:
        for packet in file.container.streams.video[0].encode(frame):
            packet.duration = self._durations.pop(packet.pts, packet.duration)
            file.write(packet)

    def close(self) -> None:
        if self._source is None:
            _log.warning("no frame reached %r, so it was not written", str(self._path))
        try:
            self._encode_held(self._gap)
            if self._file is not None and self._file.container.streams.video:
                self._encode(self._file, None)
        finally:
            if self._file is not None:
                self._file.close()


class VideoWriters:
    """A new file for each source."""

    def __init__(self, path: PathPattern, start: Callable[[Path], VideoWriter]) -> None:
        self._path, self._start = path, start
        self._writers: dict[str, VideoWriter] = {}

    def write(self, moment: Moment, values: Sequence[Datum | None]) -> None:
        if moment.source not in self._writers:
            self._writers[moment.source] = self._start(self._path.create(moment))
        self._writers[moment.source].write(moment, values)

    def save(self) -> None:
        for writer in self._writers.values():
            writer.save()

    def forget(self, source: str) -> None:
        if (writer := self._writers.pop(source, None)) is not None:
            writer.close()

    def close(self) -> None:
        with ExitStack() as stack:
            for writer in self._writers.values():
                stack.callback(writer.close)
