"""Keeps a source's compressed packets for as long as frames in flight, or a clip writer, can reach them."""

from __future__ import annotations

import io
import time
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import av
from av.packet import PacketSideData

from .alpha import has_alpha
from .edits import last_hidden_reference

MAX_BYTES = 128 << 20
_PACKET_OVERHEAD = 256
_SEGMENT_BYTES = 8 << 20
_START_SECONDS = 10


class Coded(NamedTuple):
    """A packet. `time` is in seconds from the start of the tape, and `stamp` is as the source gave it.

    A `hidden` packet is one that an edit of its file has trimmed away. It is decoded but never shown.
    `alpha` is the picture of transparency that WebM stores beside a packet.
    """

    data: bytes
    time: float
    key: bool
    stamp: int | None
    hidden: bool = False
    alpha: PacketSideData | None = None

    @property
    def size(self) -> int:
        return len(self.data) + _PACKET_OVERHEAD + (0 if self.alpha is None else self.alpha.data_size)

    def packet(self) -> av.Packet[av.stream.Stream]:
        packet = av.Packet(len(self.data))
        packet.update(self.data)
        packet.is_keyframe, packet.pts = self.key, self.stamp
        if self.alpha is not None:
            packet.set_sidedata(self.alpha)
        return packet


@dataclass(eq=False)
class _Segment:
    """The packets from one key frame to the next. Links run forward only, so what is behind is freed."""

    first: int
    packets: list[Coded] = field(default_factory=list)
    following: _Segment | None = None
    size: int = 0


class PacketRef(NamedTuple):
    """Where a frame's own packet is, and the stored size of its picture. It travels as the frame's envelope."""

    tape: PacketBuffer
    segment: _Segment
    number: int
    time: float
    size: tuple[int, int] = (0, 0)

    def onward(self, start: int) -> Iterator[tuple[int, Coded]]:
        """The packets that are still kept, numbered, from `start` or else from this frame's key frame."""
        segment: _Segment | None = self.segment
        while segment is not None:
            skipped = max(0, start - segment.first)
            following = segment.following  # read first: once it is set, the packets are complete
            yield from enumerate(segment.packets[skipped:], segment.first + skipped)
            segment = following


def copy_of(stream: av.VideoStream) -> av.VideoStream:
    """Returns a stream with the same description and a decoder of its own, which belongs to no file."""
    return av.open(io.BytesIO(), "w", "null").add_stream_from_template(stream, opaque=True)


class PacketBuffer:
    """The packets of one connection. `template` describes their stream, and outlives the connection.

    If the source `drops` frames, its start is kept for a while, since the first frames may all be dropped.
    """

    def __init__(self, stream: av.VideoStream, period: float, *, drops: bool) -> None:
        self.template = copy_of(stream)
        self.period, self.reorder_depth, self.ended = period, 0, False
        self.aspect, self.last_hidden_reference = stream.sample_aspect_ratio, last_hidden_reference(stream)
        self.has_alpha = has_alpha(stream)
        self._count = self._older_bytes = 0
        self._start: _Segment | None = _Segment(0) if drops else None
        self._forget_start_at = time.monotonic() + _START_SECONDS
        self._older: deque[tuple[weakref.ref[_Segment], int]] = deque()

    def add(self, coded: Coded, last: PacketRef | None) -> PacketRef:
        """`last` is what the call before gave. Places keep segments alive, and the tape does not."""
        segment = last.segment if last else self._start or _Segment(0)
        if segment.packets and (coded.key or segment.size > _SEGMENT_BYTES):
            finished, segment = segment, _Segment(self._count)
            finished.following = segment
            self._retire(finished)
        segment.packets.append(coded)
        segment.size += coded.size
        self._count += 1
        return PacketRef(self, segment, self._count - 1, coded.time)

    def rewound(self, place: PacketRef) -> PacketRef:
        """`place`, but leading on from the start of the tape if that is still there."""
        return place._replace(segment=self._start or place.segment)

    def _retire(self, finished: _Segment) -> None:
        """A stalled run holds old frames while a camera goes on, so the oldest packets may have to go."""
        if time.monotonic() > self._forget_start_at:
            self._start = None
        self._older.append((weakref.ref(finished), finished.size))
        self._older_bytes += finished.size
        while self._older and ((oldest := self._older[0][0]()) is None or self._older_bytes > MAX_BYTES):
            self._older_bytes -= self._older.popleft()[1]
            if oldest is not None:
                oldest.packets, oldest.following = [], None
