"""Gives the packets of a connection their times, and stores them in a buffer."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import TypeAlias

import av

from .connection import Connection
from .packet_buffer import PacketBuffer, PacketRef
from .timing import PacketClock, SoundClock, without_strays

_USUAL_RATE, _MAX_RATE = 25, 1000
_MOST_EARLY_SOUND = 512
COUNTED_FORMATS = "mpjpeg", "mjpeg", "jpeg_pipe", "png_pipe", "h264", "hevc"  # FFmpeg makes up their stamps

VideoPacket: TypeAlias = "av.Packet[av.VideoStream]"
SoundPacket: TypeAlias = "av.Packet[av.AudioStream]"


def period_of(stream: av.VideoStream) -> float:
    """Returns the usual number of seconds between two frames."""
    raw = stream.container.format.name in COUNTED_FORMATS
    rates = (raw and stream.codec_context.framerate), stream.average_rate, stream.guessed_rate
    return 1 / float(next((rate for rate in rates if rate and rate <= _MAX_RATE), _USUAL_RATE))


def tick_of(stream: av.stream.Stream) -> tuple[int, int]:
    """Returns the numerator and the denominator of a stream's unit of time."""
    return (base.numerator, base.denominator) if (base := stream.time_base) else (0, 1)


class PacketIntake:
    """Reads the video and the sound of one connection into `buffer`.

    The packets of a `live` source arrive as they are made. Unless they are `timed`, only their order is kept.
    """

    def __init__(self, connection: Connection, buffer: PacketBuffer, *, live: bool, timed: bool) -> None:
        self._connection, self.buffer, self._live = connection, buffer, live
        format = connection.container.format.name
        self._clock, self._sound_clock = PacketClock(buffer.period) if timed else None, SoundClock()
        self._has_stamps = timed and not (live and format in COUNTED_FORMATS)
        self._ticks_of = attrgetter("dts" if format == "avi" else "pts")
        self._tick = tick_of(connection.stream)
        self._sound_tick = tick_of(connection.sound) if connection.sound else (0, 1)
        self._early_sound: list[SoundPacket] = []  # It has no time until the video has one.

    def packets(self, on_damage: Callable[[], None]) -> Iterator[tuple[VideoPacket, PacketRef]]:
        """Yields each packet of video once it is stored. It raises as `Connection.packets` does."""
        clock, buffer, live, shown, arrived = self._clock, self.buffer, self._live, 0.0, None
        is_placed = live
        for packet, stamp in self._stamped(self._connection.packets(on_damage, self._add_sound)):
            if clock is not None:
                arrived = time.monotonic() if live else None
                shown = clock.time(stamp, packet.is_keyframe, arrived)
                if not is_placed and stamp is not None:
                    first = self._connection.stream.start_time or 0
                    buffer.origin, is_placed = stamp - shown - first * self._tick[0] / self._tick[1], True
            ref = buffer.add(packet, shown, arrived)
            if self._early_sound:
                early, self._early_sound = self._early_sound, []
                for each in early:
                    self._add_sound(each)
            yield packet, ref

    def _stamped(self, packets: Iterator[VideoPacket]) -> Iterable[tuple[VideoPacket, float | None]]:
        if not self._has_stamps:
            return zip(packets, itertools.repeat(None))
        ticks_of, (numerator, denominator) = self._ticks_of, self._tick

        def stamp_of(packet: VideoPacket) -> float | None:
            ticks: int | None = ticks_of(packet)
            return None if ticks is None else ticks * numerator / denominator

        if self._live:  # A live packet is never held back to check its stamp.
            return ((packet, stamp_of(packet)) for packet in packets)
        return without_strays(packets, stamp_of, self.buffer.period, reordered=True)

    def _add_sound(self, packet: SoundPacket) -> None:
        if self._clock is None:
            return
        if (offset := self._clock.offset) is None:
            if len(self._early_sound) < _MOST_EARLY_SOUND:
                self._early_sound.append(packet)
            return
        ticks, (numerator, denominator) = packet.pts, self._sound_tick
        own = None if ticks is None else ticks * numerator / denominator + offset
        seconds = (packet.duration or 0) * numerator / denominator
        self.buffer.add_sound(packet, self._sound_clock.time(own, seconds, self.buffer.latest), seconds)
