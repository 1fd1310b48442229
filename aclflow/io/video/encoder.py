"""Encodes one source's frames at their own times, for a file, a playlist or a server."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Protocol

import av
from av.video.frame import PictureType

from ...graph.errors import SinkError
from ...graph.values import FrameInfo
from ..selection import TimeGrid
from .containers import LONGEST_GUESS, MILLISECOND, QUIET_SECONDS, TICK
from .encoding import Encoding
from .frame_sound import Companion, SoundCollector
from .packet_buffer import StoredPacket
from .pictures import MATRIX_CODES, to_frame
from .sound_placing import SoundPlacer
from .timeline import OutputTimeline
from .timing import longest_pause

_LONE_FRAME_TICKS = 3000
_FASTEST_RATE = 500
_FIRST_QUIET_SECONDS = 1.5  # the wait for a second frame, which tells the rate


class Muxer(Protocol):
    """Where an encoder's packets go. `VideoFile` describes the methods."""

    container: av.container.OutputContainer

    def write(self, packet: av.Packet[Any]) -> None: ...

    def close(self) -> None: ...

    def save(self) -> None:
        return

    def tag_hevc(self) -> None:
        return

    def set_aspect(self, aspect: Fraction) -> None:
        if aspect != 1:
            self.container.streams.video[0].codec_context.sample_aspect_ratio = aspect


@dataclass(slots=True)
class Shot:
    """A copy of a frame, which any thread may encode later. `arrived` is on the monotonic clock."""

    info: FrameInfo
    frame: av.VideoFrame
    aspect: Fraction
    nbytes: int
    arrived: float
    companion: Companion

    @classmethod
    def of(cls, info: FrameInfo, collector: SoundCollector) -> Shot:
        picture, companion = info.inputs[0], collector.collect(info)
        assert picture is not None and picture.spec is not None
        bare = FrameInfo(
            info.source, info.index, companion.time, None, info.epoch, info.discontinuity, live=info.live
        )
        spec = picture.spec
        return cls(bare, to_frame(picture.data, spec), spec.aspect, spec.nbytes, time.monotonic(), companion)


class OneSource:
    """Keeps a second source out of an output, which messages call `shown`."""

    def __init__(self, shown: str) -> None:
        self._shown = shown
        self._source: str | None = None

    def check(self, frame: FrameInfo) -> None:
        self._source = frame.source if self._source is None else self._source
        if frame.source != self._source:
            raise SinkError(
                f"{self._source!r} and {frame.source!r} cannot share {self._shown!r}; "
                "put {source} in the path for a file each"
            )


class VideoEncoder:
    """Encodes one source's frames for the muxer that `open_muxer` makes when the first is ready.

    The first frame sets the size and the pixel's aspect ratio, and other frames are scaled to that size.
    A frame's duration is the gap to the next, so it is held until that one has its place on the `OutputTimeline`,
    or until none has come for a while. With `low_delay`, only the first is held. `threads` is asked for the
    encoder's number of threads when that starts.

    With `key_seconds` the video is a stream, which starts at time zero and has a key frame that often.
    """

    def __init__(
        self,
        open_muxer: Callable[[], Muxer],
        encoding: Encoding,
        threads: Callable[[], int],
        *,
        key_seconds: float | None = None,
        low_delay: bool = False,
    ) -> None:
        self._open_muxer, self._encoding, self._threads = open_muxer, encoding, threads
        self._keys, self._low_delay = None if key_seconds is None else TimeGrid(key_seconds), low_delay
        self._timeline = OutputTimeline(longest_pause(encoding.container))
        self._origin: float | None = None  # the position on the timeline at which the video starts
        self._aspect = Fraction(1)
        self._file: Muxer | None = None
        self._sound: SoundPlacer | None = None
        self._unplaced: deque[Shot] = deque()
        self._held: av.VideoFrame | None = None
        self._held_since = 0.0
        self._last_pts: int | None = None
        self._last_tick = -1
        self._gap, self._shortest_gap, self._knows_rate = _LONE_FRAME_TICKS, LONGEST_GUESS, False
        self._durations: dict[int | None, int] = {}

    def add(self, shot: Shot) -> None:
        self._unplaced.append(shot)
        self._place(self._timeline.add(shot.info))
        if self._low_delay and self._knows_rate:
            self._encode_held(self._shortest_gap)

    def _place(self, positions: Iterable[float]) -> None:
        # They leave the queue first, so that it stays in step with the timeline if encoding fails.
        for seconds, shot in [(each, self._unplaced.popleft()) for each in positions]:
            if self._origin is None:
                self._begin(shot, seconds)
            assert self._origin is not None
            frame, pts, last = shot.frame, round((seconds - self._origin) / TICK), self._last_pts
            if last is not None:
                pts = max(pts, last + MILLISECOND)
                self._gap, self._knows_rate = pts - last, True
                self._shortest_gap = min(self._shortest_gap, self._gap)
                self._encode_held(self._gap)
            if self._sound is not None:
                self._sound.add(shot.companion.sound, float(pts * TICK))
                self._write_sound(pts)
            frame.pts, frame.time_base = pts, TICK
            self._held, self._last_pts, self._held_since = frame, pts, shot.arrived

    def _begin(self, first: Shot, seconds: float) -> None:
        is_from_zero, sound = self._keys is not None or first.companion.is_cut, first.companion.sound
        self._origin, self._aspect = seconds if is_from_zero else 0.0, first.aspect
        if sound is not None:
            self._sound = SoundPlacer(sound.format, seconds - self._origin, first.info.source)

    def _write_sound(self, until: int) -> None:
        if self._sound is not None and self._file is not None:
            for packet in self._sound.packets(float(until * TICK)):
                self._file.write(packet)

    def save(self) -> None:
        """Puts the last frames of a slow or silent source in the file."""
        if self._held is None and not self._unplaced:
            return
        oldest = self._unplaced[0].arrived if self._held is None else self._held_since
        if time.monotonic() - oldest > (QUIET_SECONDS if self._knows_rate else _FIRST_QUIET_SECONDS):
            self._place(self._timeline.flush())
            self._encode_held(self._shortest_gap if self._knows_rate else MILLISECOND)
            if self._file is not None:
                self._write_sound((self._last_pts or 0) + round(1 / TICK))
                self._file.save()

    def _encode_held(self, duration: int) -> None:
        frame, self._held = self._held, None
        if frame is not None:
            file = self._file or self._open(frame)
            self._encode(file, self._fitted(file, frame, duration))

    def _open(self, first: av.VideoFrame) -> Muxer:
        encoding = self._encoding
        file = self._open_muxer()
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
        if self._sound is not None:
            self._sound.open(file.container, encoding.protocol or encoding.container)
        self._file = file
        return file

    def _fitted(self, file: Muxer, frame: av.VideoFrame, duration: int) -> av.VideoFrame:
        codec, pts = file.container.streams.video[0].codec_context, frame.pts
        if (frame.width, frame.height, frame.colorspace) != (codec.width, codec.height, codec.colorspace):
            rgb = frame.reformat(codec.width, codec.height, "rgb24", threads=1)
            matrix = "ITU709" if codec.colorspace == MATRIX_CODES["bt709"] else "ITU601"
            frame = rgb.reformat(
                format=codec.pix_fmt, dst_colorspace=matrix, dst_color_range=codec.color_range, threads=1
            )
        assert pts is not None
        if self._keys is not None and self._keys.passes(float(pts * TICK)):
            frame.pict_type = PictureType.I
        if codec.time_base == TICK:
            self._durations[pts] = duration
        else:
            assert codec.time_base is not None
            self._last_tick = max(self._last_tick + 1, round(pts * TICK / codec.time_base))
            frame.pts, frame.time_base = self._last_tick, codec.time_base
        return frame

    def _encode(self, file: Muxer, frame: av.VideoFrame | None) -> None:
        for packet in file.container.streams.video[0].encode(frame):
            packet.duration = self._durations.pop(packet.pts, packet.duration)
            file.write(packet)

    def close(self, last_sound: list[StoredPacket]) -> None:
        """Ends the video, with as much of `last_sound` as its last frame lasts for."""
        try:
            self._place(self._timeline.flush(final=True))
            self._encode_held(self._gap)
            if self._file is not None:
                self._encode(self._file, None)
                if self._sound is not None and self._last_pts is not None:
                    self._sound.add_rest(last_sound, float((self._last_pts + self._gap) * TICK))
                    for packet in self._sound.finish():
                        self._file.write(packet)
        finally:
            if self._file is not None:
                self._file.close()
