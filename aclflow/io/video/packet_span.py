"""Chooses the packets that a recording of a file's `start` to `end` needs."""

from __future__ import annotations

from collections.abc import Iterable

from .packet_buffer import PacketBuffer, StoredPacket
from .packet_source import PacketSource
from .timing import REORDERED_FRAMES

_EARLY_SOUND_SECONDS = 1.0  # A decoder of sound needs a little from before its start.
_EPSILON = 1e-6


class PacketSpan:
    """Passes a file's packets from the last key frame at or before the source's `start`, up to its `end`.

    A reader goes further both ways, to find the sound and the frames that are out of order. So packets are held
    back until a frame of the span follows them, and those that none follows are left out.
    """

    def __init__(self, buffer: PacketBuffer, source: PacketSource) -> None:
        self._buffer, self._selection, self._start_time = buffer, source.selection, source.start_time
        self._held: list[StoredPacket] = []
        self._has_begun = False

    def chosen(self, packets: Iterable[StoredPacket]) -> list[StoredPacket]:
        """Takes the next packets in the order of reading, and returns those that are now known to be needed."""
        buffer, selection, chosen = self._buffer, self._selection, list[StoredPacket]()
        # Packets that are timed in the order of decoding may be shown this much sooner or later.
        slack = 0 if buffer.has_packet_times else REORDERED_FRAMES * buffer.period
        for packet in packets:
            seconds = self._start_time + buffer.origin + packet.time
            if packet.is_sound:
                if not selection.is_past(seconds):
                    (chosen if self._has_begun else self._held).append(packet)
                continue
            if (
                packet.key
                and not (packet.hidden or self._has_begun)
                and seconds + slack <= selection.start + _EPSILON
            ):
                earliest = packet.time - _EARLY_SOUND_SECONDS
                self._held = [each for each in self._held if each.is_sound and each.time > earliest]
            self._held.append(packet)
            if (
                not packet.hidden
                and seconds >= selection.start - _EPSILON
                and not selection.is_past(seconds - slack)
            ):
                chosen += self._held
                self._held, self._has_begun = [], True
        return chosen
