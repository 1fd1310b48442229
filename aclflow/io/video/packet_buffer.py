"""Keeps a source's compressed packets for as long as frames in flight, or a recorder, can reach them."""

from __future__ import annotations

import io
import math
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Final, TypeVar

import av
from av.packet import PacketSideData

from .alpha import has_alpha
from .edits import last_hidden_reference
from .packet_source import PacketSource
from .seeking import has_packet_times
from .sound_log import SoundLog

MAX_BYTES = 128 << 20
_PACKET_OVERHEAD = 256
_SEGMENT_BYTES = 8 << 20
_ORIGIN_SECONDS = 5.0
_Stream = TypeVar("_Stream", av.VideoStream, av.AudioStream)
_ALPHA: Final = "matroska_block_additional"


@dataclass(slots=True)
class StoredPacket:
    """A copy of a compressed packet. PyAV's own packet would keep its connection's decoder alive.

    `time` is in seconds from the start of the buffer, and `pts` is as the source gave it. A `hidden` packet is
    one that an edit of its file has trimmed away, so it is decoded but never shown. `alpha` is the picture of
    transparency that WebM stores beside a packet. `size` is the memory that all this takes, in bytes.

    Packets of video are numbered from 0 in the order of decoding. A packet that `is_sound` has the `number` of the
    next of those, and lasts for `duration` seconds.
    """

    data: bytes
    time: float
    key: bool
    pts: int | None
    hidden: bool
    alpha: PacketSideData | None
    size: int
    number: int
    is_sound: bool = False
    duration: float = 0.0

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
    is_freed: bool = False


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
        """Yields the kept video with its numbers, from `start` or this frame's key frame if that is later."""
        segment: _Segment | None = self.segment
        while segment is not None:
            following = segment.following  # It is read first, since the packets are complete once it is set.
            yield from ((p.number, p) for p in segment.packets[:] if p.number >= start and not p.is_sound)
            segment = following

    def cursor(self) -> PacketCursor:
        """Returns a cursor at this frame's key frame."""
        return PacketCursor(self.buffer, self.segment)


class PacketCursor:
    """A place in a buffer, which keeps the packets after it alive. Any one thread at a time may move it.

    `lost` counts the packets of video that were freed before it reached them, since the buffer was full.
    """

    def __init__(self, buffer: PacketBuffer, segment: _Segment) -> None:
        self.buffer, self.lost = buffer, 0
        self._segment, self._position, self._next = segment, 0, segment.first

    def copy(self) -> PacketCursor:
        twin = PacketCursor(self.buffer, self._segment)
        twin._position, twin._next = self._position, self._next
        return twin

    def take(self) -> list[StoredPacket]:
        """Returns the next packets of video and sound, which are none if no more have been read yet.

        They are in the order of reading, and only the first can be a key frame. If `lost` has risen, there is a gap
        before them.
        """
        while True:
            segment = self._segment
            following = segment.following  # It is read first, since the packets are complete once it is set.
            if taken := segment.packets[self._position :]:
                self._position += len(taken)
                self._next = taken[-1].number + (not taken[-1].is_sound)
                return taken
            if following is None and not segment.is_freed:
                return []
            self._enter(following or self.buffer.oldest())

    def _enter(self, segment: _Segment) -> None:
        self.lost += segment.first - self._next
        self._segment, self._position, self._next = segment, 0, segment.first

    def skip_to(self, seconds: float) -> None:
        """Moves to the last key frame that is shown no later than `seconds`, if there is one ahead."""
        segment = self.buffer.oldest() if self._segment.is_freed else self._segment
        found = segment
        while (following := segment.following) is not None and (first := following.packets[:1]):
            if first[0].time > seconds:
                break
            segment = following
            found = segment if first[0].key else found
        if found is not self._segment:
            self._segment, self._position, self._next = found, 0, found.first


def copy_of(stream: _Stream) -> _Stream:
    """Returns a stream with the same description and a decoder of its own, which belongs to no file."""
    return av.open(io.BytesIO(), "w", "null").add_stream_from_template(stream, opaque=True)


class PacketBuffer:
    """Keeps the compressed packets of one connection. A packet is freed once no reference or cursor can reach it.

    `template` and `sound` describe the streams, and outlive the connection. A source that `drops` frames does not
    wait for anything. Without `keeps_data`, only the packets' times are stored. It `finds_edits` for recorders, which
    takes a pass over an MP4's index. `sound_log` has the sound alone, and `is_cut` says that only a span is read.

    `count` is the number of packets of video so far, and `latest` is their greatest time. Adding `origin` to a packet's
    time gives its time in its file, or its arrival on the monotonic clock if it `is_real_time`.
    `source` has the recorders of the frames.
    """

    def __init__(
        self,
        stream: av.VideoStream,
        period: float,
        sound: av.AudioStream | None,
        *,
        drops: bool,
        keeps_data: bool = True,
        finds_edits: bool = True,
    ) -> None:
        self.template, self.sound = copy_of(stream), sound and copy_of(sound)
        self.period, self.reorder_depth, self.ended, self.drops = (
            period,
            stream.codec_context.reorder_depth,
            False,
            drops,
        )
        self.aspect, self.sound_log, self.is_cut = stream.sample_aspect_ratio, SoundLog[StoredPacket](), False
        self.has_packet_times = has_packet_times(stream)
        self.last_hidden_reference = last_hidden_reference(stream) if finds_edits else -1
        self.has_alpha, self._keeps_data = has_alpha(stream), keeps_data
        self.latest, self.origin, self.is_real_time, self.has_key_frame = 0.0, 0.0, False, False
        self.source: PacketSource | None = None
        self._waits_for: PacketSource | None = None
        self._next_origin, self._origin_until = math.inf, -math.inf
        self.count = self._older_bytes = 0
        self._newest = _Segment(0)
        self._older: deque[tuple[weakref.ref[_Segment], int]] = deque()

    def offer(self, source: PacketSource) -> None:
        """Gives each of the source's followers a cursor. Call it before the first packet."""
        self._waits_for = None if self.drops else source
        for follower in list(source.followers.values()):
            follower.connect(PacketCursor(self, self._newest))

    def end(self) -> None:
        self.ended = True
        self._wait_for_followers()

    def _wait_for_followers(self) -> None:
        for follower in list(self._waits_for.followers.values()) if self._waits_for else ():
            follower.catch_up()

    def add(self, packet: av.Packet[av.VideoStream], seconds: float, arrived: float | None) -> PacketRef:
        """Stores a packet that is shown at `seconds`. A camera's has `arrived`, on the monotonic clock."""
        data, key = bytes(packet) if self._keeps_data else b"", packet.is_keyframe
        alpha = packet.get_sidedata(_ALPHA) if self.has_alpha and packet.has_sidedata(_ALPHA) else None
        size, number = len(data) + _PACKET_OVERHEAD + (0 if alpha is None else alpha.data_size), self.count
        if arrived is not None:
            self._place(arrived - seconds, arrived)
        stored = StoredPacket(data, seconds, key, packet.pts, packet.is_discard, alpha, size, number)
        segment = self._newest
        if segment.packets and (key or segment.size > _SEGMENT_BYTES):
            segment = self._begin_segment(stored)
        else:
            segment.packets.append(stored)
            segment.size += size
        self.count += 1
        self.has_key_frame |= key
        if seconds > self.latest:
            self.latest = seconds
        return PacketRef(self, segment, number, seconds)

    def add_sound(self, packet: av.Packet[Any], seconds: float, duration: float) -> None:
        size = packet.size + _PACKET_OVERHEAD
        stored = StoredPacket(
            bytes(packet), seconds, False, None, False, None, size, self.count, True, duration
        )
        self.sound_log.add(stored)
        if self._newest.size > _SEGMENT_BYTES:
            self._begin_segment(stored)
        else:
            self._newest.packets.append(stored)
            self._newest.size += size

    def _place(self, origin: float, now: float) -> None:
        """Sets `origin` by the least delayed packet of the last few seconds, so that it follows a drifting clock."""
        if origin < self._next_origin:
            self._next_origin = origin
        if now > self._origin_until:
            self.origin, self.is_real_time = self._next_origin, True
            self._next_origin, self._origin_until = origin, now + _ORIGIN_SECONDS
        elif origin < self.origin:
            self.origin = origin

    def oldest(self) -> _Segment:
        """Returns the oldest segment that has not been freed."""
        newest = self._newest
        kept = (reference() for reference, _ in self._older.copy())
        return next((each for each in kept if each is not None and not each.is_freed), newest)

    def _begin_segment(self, first: StoredPacket) -> _Segment:
        """Frees the oldest segments beyond `MAX_BYTES`, since a camera goes on while a run or a disk is stalled."""
        self._wait_for_followers()
        finished, segment = self._newest, _Segment(self.count, [first], size=first.size)
        self._older.append((weakref.ref(finished), finished.size))
        self._newest = finished.following = segment
        self._older_bytes += finished.size
        while self._older and ((oldest := self._older[0][0]()) is None or self._older_bytes > MAX_BYTES):
            self._older_bytes -= self._older.popleft()[1]
            if oldest is not None:
                oldest.is_freed, oldest.following, oldest.packets = True, None, []
        return segment
