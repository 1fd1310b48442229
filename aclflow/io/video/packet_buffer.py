"""Keeps a source's compressed packets for as long as frames in flight, or a clip writer, can reach them."""

from __future__ import annotations

import io
import time
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Final

import av
from av.packet import PacketSideData

from .alpha import has_alpha
from .edits import last_hidden_reference

MAX_BYTES = 128 << 20
_PACKET_OVERHEAD = 256
_SEGMENT_BYTES = 8 << 20
_START_SECONDS = 10
_ALPHA: Final = "matroska_block_additional"


@dataclass(slots=True)
class StoredPacket:
    """A copy of a compressed packet. PyAV's own packet would keep its connection's decoder alive.

    `time` is in seconds from the start of the buffer, and `pts` is as the source gave it. A `hidden` packet is
    one that an edit of its file has trimmed away, so it is decoded but never shown. `alpha` is the picture of
    transparency that WebM stores beside a packet. `size` is the memory that all this takes, in bytes.
    """

    data: bytes
    time: float
    key: bool
    pts: int | None
    hidden: bool
    alpha: PacketSideData | None
    size: int

    def to_packet(self) -> av.Packet[av.stream.Stream]:
        packet = av.Packet(len(self.data))
        packet.update(self.data)
        packet.is_keyframe, packet.pts = self.key, self.pts
        if self.alpha is not None:
            packet.set_sidedata(self.alpha)
        return packet


@dataclass(eq=False)
class _Segment:
    """The packets from one key frame to the next. Links run forward only, so what is behind is freed."""

    first: int
    packets: list[StoredPacket] = field(default_factory=list)
    following: _Segment | None = None
    size: int = 0


@dataclass(slots=True, eq=False)
class PacketRef:
    """A reference to a frame's packet, which travels to the sinks as the frame's metadata.

    It keeps the packets from its key frame onward alive. Packets are numbered from 0 in the order of decoding.
    The decoder sets `picture_size` to the stored height and width.
    """

    buffer: PacketBuffer
    segment: _Segment
    number: int
    time: float
    picture_size: tuple[int, int] = (0, 0)

    def packets_from(self, start: int) -> Iterator[tuple[int, StoredPacket]]:
        """Yields the kept packets with their numbers, from `start` or this frame's key frame if that is later."""
        segment: _Segment | None = self.segment
        while segment is not None:
            skipped = max(0, start - segment.first)
            following = segment.following  # It is read first, since the packets are complete once it is set.
            yield from enumerate(segment.packets[skipped:], segment.first + skipped)
            segment = following


def copy_of(stream: av.VideoStream) -> av.VideoStream:
    """Returns a stream with the same description and a decoder of its own, which belongs to no file."""
    return av.open(io.BytesIO(), "w", "null").add_stream_from_template(stream, opaque=True)


class PacketBuffer:
    """Keeps the compressed packets of one connection. A packet is freed once no `PacketRef` can reach it.

    `template` describes the packets' stream, and outlives the connection. If the source `drops` frames, its
    first packets are kept for a while with no reference, since the first frames may all be dropped. Without
    `keeps_data`, only the packets' times are stored.
    """

    def __init__(self, stream: av.VideoStream, period: float, *, drops: bool, keeps_data: bool) -> None:
        self.template = copy_of(stream)
        self.period, self.reorder_depth, self.ended = period, 0, False
        self.aspect, self.last_hidden_reference = stream.sample_aspect_ratio, last_hidden_reference(stream)
        self.has_alpha, self._keeps_data = has_alpha(stream), keeps_data
        self._count = self._older_bytes = 0
        self._start: _Segment | None = _Segment(0) if drops else None
        self._forget_start_at = time.monotonic() + _START_SECONDS
        self._older: deque[tuple[weakref.ref[_Segment], int]] = deque()

    def add(self, packet: av.Packet[av.VideoStream], seconds: float, last: PacketRef | None) -> PacketRef:
        """Stores a packet that is shown at `seconds`. `last` is what the previous call returned."""
        data, key = bytes(packet) if self._keeps_data else b"", packet.is_keyframe
        alpha = packet.get_sidedata(_ALPHA) if self.has_alpha and packet.has_sidedata(_ALPHA) else None
        size = len(data) + _PACKET_OVERHEAD + (0 if alpha is None else alpha.data_size)
        segment = last.segment if last else self._start or _Segment(0)
        if segment.packets and (key or segment.size > _SEGMENT_BYTES):
            finished, segment = segment, _Segment(self._count)
            finished.following = segment
            self._retire(finished)
        segment.packets.append(StoredPacket(data, seconds, key, packet.pts, packet.is_discard, alpha, size))
        segment.size += size
        self._count += 1
        return PacketRef(self, segment, self._count - 1, seconds)

    def rewound(self, ref: PacketRef) -> PacketRef:
        """Returns a copy of `ref` that also reaches the first packets of the buffer, if they are still kept."""
        return replace(ref, segment=self._start or ref.segment)

    def _retire(self, finished: _Segment) -> None:
        """Frees the oldest segments beyond `MAX_BYTES`, since a stalled run holds frames while a camera goes on."""
        if time.monotonic() > self._forget_start_at:
            self._start = None
        self._older.append((weakref.ref(finished), finished.size))
        self._older_bytes += finished.size
        while self._older and ((oldest := self._older[0][0]()) is None or self._older_bytes > MAX_BYTES):
            self._older_bytes -= self._older.popleft()[1]
            if oldest is not None:
                oldest.packets, oldest.following = [], None
