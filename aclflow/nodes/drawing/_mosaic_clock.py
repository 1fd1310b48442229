"""Decides when a mosaic of several sources has a picture, and which frame of each source that picture shows."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ...graph.records import Array
from ...graph.values import FrameInfo
from ._grid import Tile

LONGEST_GAP = (
    60.0  # seconds between two frames of a file; after a longer gap, its clock is taken to have been set
)
_QUEUE_BYTES = 128 << 20
_STARTING_SECONDS = 10.0  # for which the first frame of a file is waited for
_MOST_LATE = 1.0  # seconds; a live mosaic that is further behind leaves pictures out
_ROUNDING = 1e-3  # seconds; containers round their times


@dataclass
class _Feed:
    """One source. `latest` and `shown_at` are on the mosaic's clock, and `arrived` is on the monotonic one."""

    name: str
    picture: Array | None = None
    shown_at: float = 0.0
    queue: deque[tuple[int, Array]] = field(default_factory=deque)  # each with the tick at which it is due
    latest: float = 0.0
    last: tuple[float, int] | None = None  # the time and the epoch of its last frame
    arrived: float | None = None
    has_ended: bool = False


class MosaicClock:
    """Counts *ticks*, `fps` to a second, and gives the tiles of each.

    From the first live frame on, the ticks follow the system's clock, and show the newest frame of each source.
    Until then they follow the frames' own times, counted from the first of each source. If it `waits`, a tick then
    comes only when every source has reached it, so that files stay in step. A source is not waited for once it has
    ended, or has been silent for `timeout` seconds, or has made the others queue too much.
    """

    def __init__(self, names: Sequence[str], fps: float, timeout: float, *, waits: bool) -> None:
        self._feeds = [_Feed(name) for name in names]
        self._by_name = {each.name: each for each in self._feeds}
        self._fps, self._timeout, self._waits = fps, timeout, waits
        self._next, self._newest, self._queued = 0, -math.inf, 0
        self._first_arrival: float | None = None
        self._last_arrival = 0.0
        self._zero: float | None = None  # the time of tick 0 on the monotonic clock, once it is live

    @property
    def is_live(self) -> bool:
        return self._zero is not None

    def _feed(self, name: str) -> _Feed:
        """Returns a source's record. A new source takes the place of one that has ended, or else one more."""
        if name not in self._by_name:
            feed = _Feed(name, latest=max(self._next - 1, 0) / self._fps)
            place = next((k for k, each in enumerate(self._feeds) if each.has_ended and not each.queue), None)
            if place is None:
                self._feeds.append(feed)
            else:
                del self._by_name[self._feeds[place].name]
                self._feeds[place] = feed
            self._by_name[name] = feed
        return self._by_name[name]

    def add(self, frame: FrameInfo, picture: Array) -> None:
        """Takes a source's next picture, which it keeps."""
        feed, now = self._feed(frame.source), time.monotonic()
        if self._first_arrival is None:
            self._first_arrival = now
        if frame.live and self._zero is None:
            self._zero = now - self._next / self._fps
        if self._zero is not None:
            feed.latest = now - self._zero
        elif feed.has_ended:
            feed.latest = max(feed.latest, self._next / self._fps)
        elif feed.last is not None:
            gap = frame.time - feed.last[0]
            feed.latest += gap if 0 <= gap <= LONGEST_GAP and frame.epoch == feed.last[1] else 1 / self._fps
        feed.last, feed.has_ended = (frame.time, frame.epoch), False
        feed.arrived = self._last_arrival = now
        self._newest = max(self._newest, feed.latest)
        tick = self._next
        if self._waits and self._zero is None:
            tick = max(tick, math.ceil((feed.latest - _ROUNDING) * self._fps))
        while feed.queue and feed.queue[-1][0] >= tick:
            self._queued -= feed.queue.pop()[1].nbytes
        feed.queue.append((tick, picture))
        self._queued += picture.nbytes

    def end(self, name: str) -> None:
        if name in self._by_name:
            self._by_name[name].has_ended = True

    def _is_awaited(self, feed: _Feed) -> bool:
        if feed.arrived is None:
            return not feed.has_ended and self._last_arrival - (self._first_arrival or 0) < _STARTING_SECONDS
        return not feed.has_ended and self._last_arrival - feed.arrived < self._timeout

    def _reached(self, is_final: bool) -> float:
        """Returns the time up to which the ticks are due."""
        if self._zero is not None:
            return time.monotonic() - self._zero
        if is_final or not self._waits or self._queued > _QUEUE_BYTES:
            return self._newest
        awaited = filter(self._is_awaited, self._feeds)
        return min((each.latest if each.last else -1.0 for each in awaited), default=self._newest)

    def due(self, *, is_final: bool = False) -> Iterator[tuple[int, list[Tile]]]:
        """Yields each tick that is due, with its tiles. One that does not wait yields only the last of them."""
        while self._first_arrival is not None:
            last = math.floor((self._reached(is_final) + _ROUNDING) * self._fps)
            if last < self._next:
                return
            is_late = self.is_live and last - self._next > _MOST_LATE * self._fps
            tick = last if is_late or not self._waits else self._next
            self._next = tick + 1
            yield tick, [self._tile(feed, tick) for feed in self._feeds]
            if is_final and self.is_live:
                return

    def _tile(self, feed: _Feed, tick: int) -> Tile:
        while feed.queue and feed.queue[0][0] <= tick:
            feed.picture, feed.shown_at = feed.queue.popleft()[1], tick / self._fps
            self._queued -= feed.picture.nbytes
        return Tile(feed.name, feed.picture, tick / self._fps - feed.shown_at > self._timeout)
