"""Recognises the packets that a live playlist gives a second time after a reconnect."""

from __future__ import annotations

import zlib
from collections import deque
from collections.abc import Iterator

import av

_REMEMBERED = 4096  # more than the last three segments hold, which is where FFmpeg starts


class DuplicateFilter:
    """A filter that remembers the latest packets of a source from one connection to the next."""

    def __init__(self) -> None:
        self._seen: deque[tuple[int | None, int]] = deque(maxlen=_REMEMBERED)

    def filter(self, packets: Iterator[av.Packet[av.VideoStream]]) -> Iterator[av.Packet[av.VideoStream]]:
        """Yields the packets of a connection, from the first that no earlier connection gave."""
        old = set(self._seen)
        for packet in packets:
            if packet.size and (fingerprint := (packet.pts, zlib.crc32(packet))) not in old:
                old.clear()
                self._seen.append(fingerprint)
                yield packet
