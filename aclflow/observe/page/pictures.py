"""Keeps a reference to each source's latest picture, and encodes it only when asked."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...graph.spec import Spec
from ...graph.values import Datum, FrameInfo
from .lifetime import Lifetime
from .observed import Picture

_REFRESH_SECONDS = 1.0  # between pictures that nobody waits for, where each costs a drawing or a download
WATCHED_SECONDS = 3.0  # A viewer asks again sooner than this.
_ENDED_BYTES, _MOST_ENDED = 256 << 20, 1024  # for the pictures of all the sources that have ended or failed
_SMALLEST_SIDE = 8  # what is smaller is more likely a matrix
_SWEEP_SECONDS = 5.0
_OPEN = Datum(True)


@dataclass(slots=True)
class _Kept:
    """One picture. A newer one that lacks the drawings takes its place at `shown_until`, on the monotonic clock."""

    serial: int
    data: Any
    spec: Spec
    time: float
    shown_until: float = 0.0
    encoded: tuple[int, Picture] | None = None


@dataclass(slots=True)
class _Source:
    """One source's latest picture, which came from the stream at `rank`, and any later frame without its drawings."""

    lifetime: Lifetime
    rank: int
    picture: _Kept | None = None
    undrawn: _Kept | None = None
    has_undrawn: bool = False  # whether the frame beneath the drawings is on the host
    download_at: float = 0.0

    def latest(self) -> _Kept | None:
        """A viewer gets the drawing that it asked for, or else the drawings would flicker."""
        undrawn, picture = self.undrawn, self.picture
        is_awaited = picture and time.monotonic() < picture.shown_until and not self.lifetime.is_over
        return picture if is_awaited else undrawn or picture


class Pictures:
    """The latest picture of each source. The scheduler's thread gives the frames, and any other may ask.

    Each frame has `count` values that may be pictures, the best first. After them it may have the frame beneath the
    drawings of the first. While `is_guessing`, only what looks like a photograph is taken for a picture.
    """

    def __init__(self, count: int, *, is_guessing: bool) -> None:
        from .jpeg import encode  # now, and not while the graph runs

        self._encode, self._count, self._is_guessing = encode, count, is_guessing
        self._sources: dict[str, _Source] = {}
        self._asked: set[str] = set()
        self._serials = itertools.count(time.time_ns() // 1000)  # a restarted run repeats none
        self._sweep_at = 0.0

    def start_gate(self) -> Callable[[FrameInfo], Datum | None]:
        """Returns the function that chooses the frames of one source that are drawn.

        The first is, so that a viewer's arrival never makes the graph wait for a compiler.
        """
        drawn_at = -math.inf

        def gate(info: FrameInfo) -> Datum | None:
            nonlocal drawn_at
            if drawn_at > -math.inf and info.source not in self._asked:
                source = self._sources.get(info.source)
                if not source or source.has_undrawn or time.monotonic() < drawn_at + _REFRESH_SECONDS:
                    return None
            drawn_at = time.monotonic()
            return _OPEN

        return gate

    def worth_downloading(self, info: FrameInfo, *values: Datum | None) -> Sequence[Datum | None]:
        """Returns the best picture if a viewer is waiting or the last one is old. Others stay on their device."""
        source, now = self._source_of(info), time.monotonic()
        if now < source.download_at and info.source not in self._asked:
            return ()
        best = next(filter(self._is_picture, values[: min(source.rank + 1, self._count)]), None)
        if best is not None:
            source.download_at = now + _REFRESH_SECONDS
        return [best]

    def keep(self, info: FrameInfo, *values: Datum | None) -> None:
        source, now = self._source_of(info), time.monotonic()
        if now > self._sweep_at:
            self._sweep()
        if len(values) > self._count and values[-1] is not None:
            source.has_undrawn = isinstance(values[-1].data, np.ndarray)
        for rank, value in enumerate(values[: min(source.rank + 1, self._count)]):
            if self._is_picture(value):
                if kept := self._kept(value):
                    kept.shown_until = now + WATCHED_SECONDS if info.source in self._asked else 0.0
                    source.rank, source.picture, source.undrawn = rank, kept, None
                    self._asked.discard(info.source)
                return
        if source.has_undrawn and self._is_picture(values[-1]):
            source.undrawn = self._kept(values[-1])
            if source.picture and now > source.picture.shown_until:
                source.picture = None

    def _kept(self, value: Datum | None) -> _Kept | None:
        if (
            value is None or value.spec is None or not isinstance(value.data, np.ndarray)
        ):  # It is on a device.
            return None
        return _Kept(next(self._serials), value.data, value.spec, time.time())

    def _is_picture(self, value: Datum | None) -> bool:
        if value is None or (spec := value.spec) is None or spec.format is None:
            return False
        return not self._is_guessing or (spec.dtype.kind in "ub" and min(spec.shape[:2]) >= _SMALLEST_SIDE)

    def _source_of(self, info: FrameInfo) -> _Source:
        source = self._sources.get(info.source)
        if source is None or not source.lifetime.is_of(info):
            self._sources.pop(info.source, None)
            self._sweep()
            source = self._sources[info.source] = _Source(Lifetime(info), self._count)
        return source

    def _sweep(self) -> None:
        """Drops pictures of sources that are over. Those that failed are kept first, and then the latest."""
        self._sweep_at, room = time.monotonic() + _SWEEP_SECONDS, _ENDED_BYTES
        over = [(name, each) for name, each in reversed(self._sources.items()) if each.lifetime.is_over]
        over.sort(key=lambda pair: not pair[1].lifetime.has_failed)
        for place, (name, source) in enumerate(over):
            source.picture = last = source.latest()
            source.undrawn = None
            if last is None or source.lifetime.is_removed or place >= _MOST_ENDED or last.data.nbytes > room:
                del self._sources[name]
            else:
                room -= last.data.nbytes

    def newer(self, seen: Mapping[str, int | None], width: int) -> dict[str, Picture]:
        """Returns the pictures that are newer than those `seen`."""
        found = {}
        for name, serial in seen.items():
            source = self._sources.get(name)
            if (
                source
                and not source.lifetime.is_removed
                and (kept := source.latest())
                and kept.serial != serial
            ):
                if (encoded := kept.encoded) is None or encoded[0] != width:
                    jpeg, size = (
                        self._encode(kept.data, kept.spec, width),
                        (kept.spec.width, kept.spec.height),
                    )
                    encoded = kept.encoded = width, Picture(kept.serial, jpeg, size, kept.time)
                found[name] = encoded[1]
        return found

    def ask(self, sources: Collection[str]) -> None:
        """Has the next frame of each of these sources drawn and brought to the host."""
        self._asked.update(sources)

    def retain(self, sources: Collection[str]) -> None:
        """Stops waiting for the pictures of sources that have gone."""
        self._asked.intersection_update(sources)

    def clear(self) -> None:
        self._sources = {}
