"""Encodes frames into a video file, at their own times."""

from __future__ import annotations

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from fractions import Fraction

import av

from ...graph.errors import SinkError
from ...graph.protocols import Sink
from ...graph.values import FrameInfo
from ...system.cores import usable_cores
from ..naming import PathPattern
from ..output_file import OutputFile
from .containers import LONGEST_GUESS, MILLISECOND, QUIET_SECONDS, TICK, VideoFile
from .encoding import Encoding
from .per_source import PerSourceSink
from .pictures import MATRIX_CODES, to_frame
from .timeline import OutputTimeline
from .timing import longest_pause

_log = logging.getLogger("aclflow")
_LONE_FRAME_TICKS = 3000
_FASTEST_RATE = 500
_FIRST_QUIET_SECONDS = 1.5  # the wait for a second frame, which tells the rate


class VideoWriter(Sink):
    """Encodes one source's frames into a file.

    The first frame sets the size and the pixel's aspect ratio, and other frames are scaled to that size.
    A frame's duration is the gap to the next, so it is held until that one has its place on the `OutputTimeline`,
    or until none has come for a while. `threads` is asked for the encoder's number of threads when that starts.
    """

    def __init__(
        self, output: OutputFile, encoding: Encoding, threads: Callable[[], int] = usable_cores
    ) -> None:
        self._output, self._encoding, self._threads = output, encoding, threads
        self._timeline = OutputTimeline(longest_pause(encoding.container))
        self._source: str | None = None
        self._aspect = Fraction(1)
        self._file: VideoFile | None = None
        self._unplaced: deque[tuple[av.VideoFrame, float]] = deque()  # each with the time of its arrival
        self._held: av.VideoFrame | None = None
        self._held_since = 0.0
        self._last_pts: int | None = None
        self._last_tick = -1
        self._gap, self._shortest_gap, self._knows_rate = _LONE_FRAME_TICKS, LONGEST_GUESS, False
        self._durations: dict[int | None, int] = {}

    def write(self, info: FrameInfo, *_: object) -> None:
        [picture] = info.inputs
        assert picture is not None and picture.spec is not None
        if self._source is None:
            self._source, self._aspect = info.source, picture.spec.aspect
        if info.source != self._source:
            raise SinkError(
                f"{self._source!r} and {info.source!r} cannot share {str(self._output.path)!r}; "
                "put {source} in the path for a file each"
            )
        self._unplaced.append((to_frame(picture.data, picture.spec), time.monotonic()))
        self._place(self._timeline.add(info))

    def _place(self, positions: Iterable[float]) -> None:
        # They leave the queue first, so that it stays in step with the timeline if encoding fails.
        for seconds, (frame, arrived) in [(each, self._unplaced.popleft()) for each in positions]:
            pts, last = round(seconds / TICK), self._last_pts
            if last is not None:
                pts = max(pts, last + MILLISECOND)
                self._gap, self._knows_rate = pts - last, True
                self._shortest_gap = min(self._shortest_gap, self._gap)
                self._encode_held(self._gap)
            frame.pts, frame.time_base = pts, TICK
            self._held, self._last_pts, self._held_since = frame, pts, arrived

    def save(self) -> None:
        """Puts the last frames of a slow or silent source in the file."""
        if self._held is None and not self._unplaced:
            return
        oldest = self._unplaced[0][1] if self._held is None else self._held_since
        if time.monotonic() - oldest > (QUIET_SECONDS if self._knows_rate else _FIRST_QUIET_SECONDS):
            self._place(self._timeline.flush())
            self._encode_held(self._shortest_gap if self._knows_rate else MILLISECOND)
            if self._file is not None:
                self._file.save()

    def _encode_held(self, duration: int) -> None:
        frame, self._held = self._held, None
        if frame is not None:
            file = self._file or self._open(frame)
            self._encode(file, self._fitted(file, frame, duration))

    def _open(self, first: av.VideoFrame) -> VideoFile:
        encoding = self._encoding
        file = VideoFile(self._output, encoding.container)
        rate = (1 / (self._gap * TICK)).limit_denominator(1001) or 1
        rate = rate if rate <= _FASTEST_RATE else 30  # a camera's first frames come in a burst
        stream = file.container.add_stream(encoding.codec.name, rate)
        assert isinstance(stream, av.VideoStream)
        codec = stream.codec_context
        codec.width, codec.height = first.width, first.height
        codec.pix_fmt = encoding.pixel_format(first.format.name)
        # A first gap of many frames must not set too coarse a count.
        counted = (rate if rate >= 10 else 30) if self._knows_rate else 60
        codec.time_base = 1 / Fraction(counted) if encoding.counts_frames else TICK
        codec.colorspace, codec.color_range = first.colorspace, first.color_range
        codec.thread_type = "SLICE"
        file.tag_hevc()
        file.set_aspect(self._aspect)
        encoding.open(codec, self._threads())
        self._file = file
        return file

    def _fitted(self, file: VideoFile, frame: av.VideoFrame, duration: int) -> av.VideoFrame:
        codec, pts = file.container.streams.video[0].codec_context, frame.pts
        if (frame.width, frame.height, frame.colorspace) != (codec.width, codec.height, codec.colorspace):
            rgb = frame.reformat(codec.width, codec.height, "rgb24", threads=1)
            matrix = "ITU709" if codec.colorspace == MATRIX_CODES["bt709"] else "ITU601"
            frame = rgb.reformat(
                format=codec.pix_fmt, dst_colorspace=matrix, dst_color_range=codec.color_range, threads=1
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

    def finish(self) -> None:
        if self._source is None:
            _log.warning("no frame reached %r, so it was not written", str(self._output.path))

    def close(self) -> None:
        with closing(self._output):
            try:
                self._place(self._timeline.flush(final=True))
                self._encode_held(self._gap)
                if self._file is not None:
                    self._encode(self._file, None)
            finally:
                if self._file is not None:
                    self._file.close()


class _NewFileWriter(VideoWriter):
    """A `VideoWriter` of a file that was made for it, which it removes if nothing could be written."""

    def close(self) -> None:
        try:
            super().close()
        finally:
            if not self._output.is_started:
                with suppress(OSError):
                    self._output.path.unlink()


class VideoWriters(PerSourceSink[VideoWriter]):
    """Encodes each source's frames into a new file. The encoders share the cores."""

    def __init__(self, path: PathPattern, encoding: Encoding) -> None:
        super().__init__()
        self._path, self._encoding = path, encoding

    def _write(self, frame: FrameInfo) -> None:
        if frame.source not in self._writers:
            output = OutputFile(self._path.create(frame), "keep")
            self._writers[frame.source] = _NewFileWriter(output, self._encoding, self._encoder_threads)
        self._writers[frame.source].write(frame)
