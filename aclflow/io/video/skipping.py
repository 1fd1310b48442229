"""Keeps from the decoder the packets that no wanted frame depends on."""

from __future__ import annotations

import bisect
import math
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

import av

from ..selection import Selection, TimeGrid
from .connection import ReadFailure
from .nal_units import Entry, NalReader
from .packet_buffer import PacketRef
from .packet_intake import VideoPacket, tick_of
from .seeking import SOUND_SECONDS
from .timing import REORDERED_FRAMES, USUAL_PERIODS, reordering, without_strays

_MOST_HELD, _MOST_HELD_BYTES = 2048, 64 << 20
_KEPT_STAMPS, _KEPT_WANTED = 64, 256
# These decoders can be told, packet by packet, to pass over a picture that no other refers to.
_DISCARDING = "h264", "hevc", "mpeg2video", "mpeg1video"

Item: TypeAlias = "tuple[VideoPacket, PacketRef | None]"
# A packet of None has the decoder give up its frames and start afresh. Only a wanted packet keeps its reference.
Step: TypeAlias = "tuple[VideoPacket | None, PacketRef | None]"


@dataclass(slots=True)
class _Packet:
    packet: VideoPacket
    ref: PacketRef | None
    stamp: float
    entry: Entry
    layer: int
    is_candidate: bool = False  # It is in the span, and is a key frame if it must be.
    is_doubtful: bool = False  # It precedes the stream's first key frame, so it may give no frame.


class Skipper:
    """Chooses the packets of one connection that are to be decoded for a `Selection`.

    Packets are held from a key frame on, and are decoded only once a wanted one follows. So the end of a group of
    pictures is left out, and so is a whole group with no wanted frame. Of the rest, the decoder passes over those
    that nothing refers to. A file is judged some packets ahead, since they are not in the order of showing.

    A `live` source is judged at once, which may choose too many frames, and by their arrival if they are not
    `stamped`. If its decoder `lags`, nothing is held, since a frame leaves it only when later packets go in.

    `wanted` maps the `pts` of the latest chosen packets to their stamps, which go on rising where the source's own
    clock is reset. The caller checks the frames against the same `grid`.
    """

    def __init__(
        self,
        stream: av.VideoStream,
        codec: av.VideoCodecContext,
        selection: Selection,
        grid: TimeGrid | None,
        period: float,
        *,
        live: bool,
        stamped: bool,
        lags: bool,
    ) -> None:
        self.wanted: dict[int | None, float | None] = {}
        self.has_chosen = False
        self._codec, self._selection, self._grid, self._period = codec, selection, grid, period
        self._live, self._stamped, self._lags = live, stamped, lags
        self._reader, self._tick = NalReader(stream.codec_context), tick_of(stream)
        self._is_avi = stream.container.format.name == "avi"
        self._can_discard, self._is_discarding = codec.name in _DISCARDING, False
        self._ahead: deque[_Packet] = deque()
        self._held: list[_Packet] = []
        self._held_bytes = self._top_layer = self._count = 0
        self._must_reset = False
        self._stamps: list[float] = []  # of the latest candidates, in order
        self._first_key: float | None = None
        self._latest: float | None = None
        self._offset = 0.0

    def steps(self, items: Iterable[Item], *, with_sound: bool) -> Iterator[Step]:
        """Yields what the decoder is to be given. It reads no further than the end of the span needs."""
        ahead, depth, selection = self._ahead, 0 if self._live else REORDERED_FRAMES, self._selection
        margin, past, failure = SOUND_SECONDS * with_sound, 0, None
        try:
            for (packet, ref), stamp in self._stamped_items(items):
                ahead.append(described := self._describe(packet, ref, stamp))
                if len(ahead) > depth:
                    yield from self._judge(ahead.popleft())
                past = past + 1 if selection.is_past(described.stamp) and not packet.is_discard else 0
                if past > depth and selection.is_past(described.stamp - margin):
                    break
        except ReadFailure as error:
            failure = None if past else str(error)  # What is lost after the span does not matter.
        while ahead:
            yield from self._judge(ahead.popleft())
        if failure is not None:
            raise ReadFailure(failure)

    def _stamped_items(self, items: Iterable[Item]) -> Iterable[tuple[Item, float | None]]:
        if self._live:
            return ((item, self._stamp_of(item)) for item in items)
        return without_strays(items, self._stamp_of, self._period, reordered=True)

    def _stamp_of(self, item: Item) -> float | None:
        packet = item[0]
        if not self._stamped:
            packet.pts, self._count = self._count, self._count + 1
            return time.monotonic()
        if self._is_avi:
            packet.pts = packet.dts
        return None if (ticks := packet.pts) is None else ticks * self._tick[0] / self._tick[1]

    def _describe(self, packet: VideoPacket, ref: PacketRef | None, stamp: float | None) -> _Packet:
        entry, layer, selection = self._reader.entry(packet), self._reader.layer(packet), self._selection
        self._top_layer = max(self._top_layer, layer)
        if packet.is_discard:
            self._first_key = -math.inf if entry else self._first_key
            return _Packet(packet, ref, -math.inf, entry, layer)
        shown = self._rising(stamp, is_key=entry is not None)
        if self._offset and packet.pts is not None:  # Frames are known by it, so it must not repeat.
            packet.pts += round(self._offset * self._tick[1] / self._tick[0])
        if entry and self._first_key is None:
            self._first_key = shown
        is_candidate = selection.holds(shown) and (entry is not None or not selection.keyframes)
        is_doubtful = self._first_key is None or shown < self._first_key
        if is_candidate and not is_doubtful and self._grid is not None:
            bisect.insort(self._stamps, shown)
            del self._stamps[:-_KEPT_STAMPS]
        return _Packet(packet, ref, shown, entry, layer, is_candidate, is_doubtful)

    def _rising(self, stamp: float | None, *, is_key: bool) -> float:
        """Returns a packet's stamp as `FrameClock` would correct it, if it saw every frame."""
        if (latest := self._latest) is None:
            self._latest = stamp or 0.0
            return self._latest
        following = latest + self._period
        allowed = USUAL_PERIODS * self._period if is_key else reordering(self._period)
        if stamp is not None and stamp + self._offset < latest - allowed:
            self._offset = following - stamp
        shown = following if stamp is None else stamp + self._offset
        self._latest = max(latest, shown)
        return shown

    def _is_wanted(self, each: _Packet) -> bool:
        """Returns whether a packet is a candidate, and no other is known to come before it in its interval."""
        grid, stamps = self._grid, self._stamps
        if not each.is_candidate or each.is_doubtful or grid is None:
            return each.is_candidate
        grid.interval_of(stamps[0])  # The first candidate is the origin.
        place = bisect.bisect_left(stamps, each.stamp)
        return not place or grid.interval_of(stamps[place - 1]) != grid.interval_of(each.stamp)

    def _judge(self, each: _Packet) -> Iterator[Step]:
        is_wanted = self._is_wanted(each)
        is_eager = self._live and (self._lags or self._codec.has_b_frames)
        if self._selection.keyframes:
            if is_wanted:
                if each.entry == "intra":
                    yield None, None
                yield self._step(each, is_wanted=True)
                if is_eager:
                    yield None, None
            return
        if each.entry and self._held and not self._has_wanted_leader(each):
            self._held, self._held_bytes, self._must_reset = [], 0, each.entry == "intra"
        is_full = len(self._held) >= _MOST_HELD or self._held_bytes > _MOST_HELD_BYTES
        if not (is_wanted or is_eager or is_full):
            self._held.append(each)
            self._held_bytes += each.packet.size
            return
        if self._must_reset:
            yield None, None
        held, self._held, self._held_bytes, self._must_reset = self._held, [], 0, False
        for earlier in held:
            yield self._step(earlier, is_wanted=False)
        yield self._step(each, is_wanted=is_wanted)

    def _has_wanted_leader(self, key: _Packet) -> bool:
        """Returns whether a wanted frame is stored after a key frame but shown before it, as in an open group."""
        return any(each.stamp < key.stamp and self._is_wanted(each) for each in self._ahead)

    def _step(self, each: _Packet, *, is_wanted: bool) -> Step:
        """Prepares the decoder for a packet, which it must be given next."""
        # In H.265, a higher temporal layer may refer to a picture that its own layer does not.
        discards = self._can_discard and not is_wanted and each.layer == self._top_layer
        if discards != self._is_discarding:
            self._is_discarding, self._codec.skip_frame = discards, "NONREF" if discards else "DEFAULT"
        wanted, pts = self.wanted, each.packet.pts
        if not each.packet.is_discard:
            wanted.pop(pts, None)
        if not is_wanted:
            return each.packet, None
        wanted[pts], self.has_chosen = each.stamp if self._stamped else None, True
        if len(wanted) > _KEPT_WANTED:
            del wanted[next(iter(wanted))]
        return each.packet, each.ref
