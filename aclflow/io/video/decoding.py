"""Turns the packets of one connection into frames, passing over damage."""

from __future__ import annotations

import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import NamedTuple

import av

from .alpha import codec_for
from .connection import Broken, Connection
from .packet_buffer import Coded, PacketBuffer, PacketRef
from .timing import PacketClock, without_strays

_USUAL_RATE, _MAX_RATE = 25, 1000
_MAX_THREADS, _LIVE_THREADS = 16, 4
_ONE_THREAD_PIXELS = 1920 * 1200
_MAX_PENDING = 64
_COUNTED_FORMATS = "mpjpeg", "mjpeg", "jpeg_pipe", "png_pipe", "h264", "hevc"  # FFmpeg makes up their stamps


class Decoded(NamedTuple):
    """A frame, its stamp in seconds if the source gave it one, and the place of its packet."""

    frame: av.VideoFrame
    stamp: float | None
    place: PacketRef


def _period(stream: av.VideoStream) -> float:
    raw = stream.container.format.name in _COUNTED_FORMATS
    rates = (raw and stream.codec_context.framerate), stream.average_rate, stream.guessed_rate
    return 1 / float(next((rate for rate in rates if rate and rate <= _MAX_RATE), _USUAL_RATE))


def _choose_threads(codec: av.VideoCodecContext, live: bool, videos: int) -> None:
    """A thread that decodes whole frames delays the stream by one, so only large `live` pictures get such."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Two at least, so that decoding goes on while the reader copies a frame or waits for the interpreter.
    share = max(2, min(cores // videos + 1, _LIVE_THREADS if live else _MAX_THREADS))
    prompt = live and codec.width * codec.height <= _ONE_THREAD_PIXELS
    codec.thread_type, codec.thread_count = "SLICE" if prompt else "AUTO", 1 if codec.is_hwaccel else share


class Decoder:
    """`live` frames arrive as they are made. `videos` is how many are being read in this process."""

    def __init__(
        self, connection: Connection, *, live: bool, drops: bool, videos: int, on_damage: Callable[[], None]
    ) -> None:
        stream, format = connection.stream, connection.container.format.name
        self._connection, self._codec, self._on_damage = connection, codec_for(stream), on_damage
        _choose_threads(self._codec, live or connection.is_pipe, videos)
        self.period = _period(stream)
        self._tape, self._clock = PacketBuffer(stream, self.period, drops=drops), PacketClock(self.period)
        tick = stream.time_base or Fraction(0)
        self._tick, self._live = (tick.numerator, tick.denominator), live
        self._stamped = not (live and format in _COUNTED_FORMATS)
        self._keeps_data = self._codec.name != "rawvideo"
        # AVI stamps frames in the order of decoding, so there each frame takes the earliest stamp not yet used.
        self._unused: deque[int] | None = deque(maxlen=_MAX_PENDING) if format == "avi" else None
        self._pending: deque[tuple[int | None, PacketRef]] = deque(maxlen=_MAX_PENDING)
        self._last: PacketRef | None = None
        self._shown: int | None = None
        self._joining = not connection.is_finite  # what comes before a camera's first key frame is no damage

    def frames(self) -> Iterator[Decoded]:
        """When the connection breaks, the frames that are still in the decoder come first."""
        broken = None
        try:
            try:
                for packet, seconds in self._stamped_packets():
                    self._record(packet, seconds)
                    yield from self._decode(self._codec, packet)
            except Broken as error:
                broken = str(error)
            yield from self._drain()
        finally:
            self._tape.ended = True
        if broken is not None:
            raise Broken(broken)

    def _seconds(self, stamp: int | None) -> float | None:
        return None if stamp is None else stamp * self._tick[0] / self._tick[1]

    def _stamp_of(self, packet: av.Packet[av.VideoStream]) -> float | None:
        return self._seconds(packet.pts if self._unused is None else packet.dts) if self._stamped else None

    def _stamped_packets(self) -> Iterator[tuple[av.Packet[av.VideoStream], float | None]]:
        """Yields each packet with its stamp in seconds. A live packet is never held back to check that."""
        packets = self._connection.packets(self._count_damage)
        if self._live:
            return ((packet, self._stamp_of(packet)) for packet in packets)
        return without_strays(packets, self._stamp_of, self.period, reordered=True)

    def _record(self, packet: av.Packet[av.VideoStream], seconds: float | None) -> None:
        pts, key = packet.pts, packet.is_keyframe
        if self._unused is not None and packet.dts is not None:
            self._unused.append(packet.dts)
        shown = self._clock.time(seconds, key, time.monotonic() if self._live else None)
        data = bytes(packet) if self._keeps_data else b""
        has_alpha = self._tape.has_alpha and packet.has_sidedata("matroska_block_additional")
        alpha = packet.get_sidedata("matroska_block_additional") if has_alpha else None
        self._last = self._tape.add(Coded(data, shown, key, pts, packet.is_discard, alpha), self._last)
        if not packet.is_discard:
            self._pending.append((pts, self._last))

    def _decode(self, codec: av.VideoCodecContext, packet: av.Packet[av.VideoStream] | None) -> list[Decoded]:
        try:
            frames = codec.decode(packet)
        except av.FFmpegError:
            self._count_damage()
            return []
        return [each for frame in frames if (each := self._accept(frame))]

    def _count_damage(self) -> None:
        if not self._joining:
            self._on_damage()

    def _accept(self, frame: av.VideoFrame) -> Decoded | None:
        pts = self._shown = frame.pts
        place = self._claim(pts)
        stamp = self._unused.popleft() if self._unused else pts
        if frame.is_corrupt:
            self._count_damage()
            return None
        self._joining, self._tape.reorder_depth = False, self._codec.reorder_depth
        seconds = self._seconds(stamp) if self._stamped else None
        return Decoded(frame, seconds, PacketRef(*place[:4], (frame.height, frame.width)))

    def _claim(self, pts: int | None) -> PacketRef:
        """The place of the packet with this stamp. Those of packets that gave no frame are let go."""
        assert self._last is not None
        pending = self._pending
        while pending and pending[0][1].number < self._last.number - _MAX_PENDING:
            pending.popleft()
        for position, (stamp, place) in enumerate(pending):
            if stamp == pts:
                del pending[position]
                return place
        return self._last

    def _drain(self) -> Iterator[Decoded]:
        """PyAV stops emptying a threaded decoder at a damaged packet, so what follows one is decoded anew."""
        try:
            frames = self._codec.decode(None)
        except av.FFmpegError:
            frames = []
        yield from filter(None, map(self._accept, frames))
        lost = {
            stamp: place
            for stamp, place in self._pending
            if stamp is not None and (self._shown is None or stamp > self._shown)
        }
        if self._live or not self._keeps_data or not any(place is self._last for place in lost.values()):
            return
        spare = self._tape.template.codec_context
        spare.thread_count = 1
        for _, coded in [*next(iter(lost.values())).onward(0), (0, None)]:
            try:
                frames = spare.decode(coded and coded.packet())
            except av.FFmpegError:
                frames = []
            yield from filter(None, (self._accept(each) for each in frames if lost.pop(each.pts, None)))  # type: ignore[arg-type]
        for _ in lost:
            self._count_damage()
