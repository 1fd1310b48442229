"""Collects the sound that goes with the frames that a sink is given, also for a sink in another process."""

from __future__ import annotations

import io
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

import av

from ...graph.values import FrameInfo
from ..selection import Mark
from .packet_buffer import PacketRef, StoredPacket, copy_of
from .sound_log import SoundLog

_MOST_DRIFT = 2.0  # seconds between a camera's clock and the arrival of its frames


class SoundFormat:
    """Describes the sound of one connection, which `serial` identifies. Unlike PyAV's streams, it can be pickled."""

    def __init__(self, template: av.AudioStream) -> None:
        self.template, self.serial = template, uuid.uuid4()

    @cached_property
    def _as_file(self) -> bytes:
        """A file with this stream. It has one packet, without which FFmpeg would not open it."""
        file = io.BytesIO()
        with av.open(file, "w", "nut") as container:
            packet: av.Packet[Any] = av.Packet(bytes(8))
            packet.stream = container.add_stream_from_template(self.template, opaque=True)
            packet.pts, packet.dts, packet.time_base = 0, 0, Fraction(1)
            container.mux(packet)
        return file.getvalue()

    def can_be_pickled(self) -> bool:
        with suppress(av.FFmpegError, ValueError):
            return bool(self._as_file)
        return False

    def __getstate__(self) -> dict[str, object]:
        return {"serial": self.serial, "_as_file": self._as_file}

    @cached_property
    def template(self) -> av.AudioStream:
        with av.open(io.BytesIO(self._as_file), "r", "nut") as container:
            return copy_of(container.streams.audio[0])

    def matches(self, other: SoundFormat) -> bool:
        """Returns whether the packets of both can be in one track."""
        first, second = (
            (codec.name, codec.sample_rate, codec.layout.nb_channels, codec.extradata)
            for codec in (self.template.codec_context, other.template.codec_context)
        )
        return first == second


@dataclass(slots=True)
class Sound:
    """The `packets` that have been read since the frame before, and the `time` of this frame on their clock.

    If the source has reconnected since, `earlier` has the last packets of the old connection.
    """

    format: SoundFormat
    time: float
    packets: list[StoredPacket]
    earlier: list[StoredPacket]


@dataclass(slots=True)
class Companion:
    """What an encoder needs to know of a frame's source. `time` is the one at which the frame is to be shown."""

    time: float
    is_cut: bool = False
    sound: Sound | None = None


class SoundCollector:
    """Follows one source for one sink. `position` is that of the stream, if the frames come from `sync`."""

    def __init__(self, position: int | None) -> None:
        self._position = position  # None if the sink wants no sound
        self._log: SoundLog[StoredPacket] | None = None
        self._format: SoundFormat | None = None
        self._anchor: float | None = None

    def collect(self, frame: FrameInfo) -> Companion:
        own = frame.metadata
        if isinstance(own, Companion):  # A worker process has collected it.
            return own
        is_cut = own is Mark.CUT or (isinstance(own, PacketRef) and own.buffer.is_cut)
        ref = frame.synced_metadata[self._position] if self._position and frame.synced_metadata else own
        if self._position is None or not isinstance(ref, PacketRef) or ref.buffer.sound is None:
            return Companion(frame.time, is_cut)
        buffer, earlier, time = ref.buffer, [], frame.time
        if buffer.sound_log is not self._log or self._format is None:
            earlier, self._log = self.rest(), buffer.sound_log
            self._format, self._anchor = SoundFormat(ref.buffer.sound), None
        if buffer.is_real_time:  # Its frames are dated by their arrival, but its sound follows its own clock.
            if self._anchor is None or abs(self._anchor + ref.time - time) > _MOST_DRIFT:
                self._anchor = time - ref.time
            time = self._anchor + ref.time
        return Companion(time, is_cut, Sound(self._format, ref.time, self.rest(), earlier))

    def rest(self) -> list[StoredPacket]:
        """Returns the packets that have been read since the last frame."""
        return [] if self._log is None else self._log.take(self)


def forwarder(position: int | None) -> Callable[[FrameInfo], Companion]:
    """Returns the function with which a worker process collects one source's sound for a sink in the caller."""
    collector = SoundCollector(position)

    def collect(frame: FrameInfo) -> Companion:
        companion = collector.collect(frame)
        if companion.sound is not None and not companion.sound.format.can_be_pickled():
            companion.sound = None
        return companion

    return collect
