"""The steps of the `count` pipeline that follow tracks through named lines and zones, and add up what they find."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

from ...graph.operations import Control
from ...graph.params import Param
from ...graph.records import Array
from ...graph.stream import Known, Stream
from ...graph.values import Datum, FrameInfo
from ..build.construction import add_node, output
from ._tracks import MARGIN, Place, Size, follow_tracks
from .lines import LineCounter
from .zones import ZoneTimer

Shapes = Mapping[str, Array] | Array | Param
T = TypeVar("T")


def named_shapes(value: Any, name: str) -> Mapping[str, Array]:
    """Returns a mapping of shapes as it is, and a single shape under `name`."""
    return value if isinstance(value, Mapping) else {name: value}


class _Followers(Generic[T]):
    """An object for each named shape. It lasts for as long as its name does."""

    def __init__(self, make: Callable[[], T], name: str) -> None:
        self._make, self._name = make, name
        self._shapes: object = None
        self._current: list[tuple[str, Array, T]] = []

    def of(self, shapes: object) -> list[tuple[str, Array, T]]:
        if shapes is not self._shapes:
            known = {name: each for name, _, each in self._current}
            self._shapes = shapes
            self._current = [
                (name, points, known[name] if name in known else self._make())
                for name, points in named_shapes(shapes, self._name).items()
            ]
        return self._current


def _class_of(names: Sequence[str], kind: int) -> str | int:
    return names[kind] if 0 <= kind < len(names) else kind


class _Crossings:
    def __init__(self, names: Sequence[str]) -> None:
        self._names, self._counters = names, _Followers(LineCounter, "line")

    def __call__(self, _: FrameInfo, places: list[Place], lines: Any, scale: Size) -> Datum:
        return Datum(
            [
                {"line": name, "track_id": track_id, "class": _class_of(self._names, kind), "direction": way}
                for name, points, counter in self._counters.of(lines)
                for track_id, kind, way in counter.update(places, points, scale)
            ]
        )


class _Visits:
    def __init__(self, names: Sequence[str]) -> None:
        self._names, self._timers = names, _Followers(ZoneTimer, "zone")

    def __call__(self, now: FrameInfo, places: list[Place], zones: Any, scale: Size) -> Datum:
        return Datum(
            [
                {
                    "zone": name,
                    "track_id": track_id,
                    "class": _class_of(self._names, kind),
                    "seconds": seconds,
                }
                for name, points, timer in self._timers.of(zones)
                for track_id, kind, seconds in timer.update(now.time, places, points, scale)
            ]
        )


class _Totals:
    def __init__(self) -> None:
        self._lines = _Followers(lambda: {"in": 0, "out": 0}, "line")

    def __call__(self, _: FrameInfo, crossed: Datum, inside: Datum, lines: Datum, zones: Datum) -> Datum:
        totals = {name: total for name, _points, total in self._lines.of(lines.data)}
        for each in crossed.data:
            totals[each["line"]]["in" if each["direction"] > 0 else "out"] += 1
        present = dict.fromkeys(named_shapes(zones.data, "zone"), 0)
        for each in inside.data:
            present[each["zone"]] += 1
        return Datum({"lines": {name: dict(total) for name, total in totals.items()}, "zones": present})


def crossings(tracks: Stream, lines: Shapes, frames: Stream, names: Sequence[str]) -> Stream:
    """Gives a list with a dict for each crossing of any of `lines`. `names` are those of the classes."""
    return follow_tracks(partial(_Crossings, names), tracks, lines, frames, MARGIN, Known())


def dwell(tracks: Stream, zones: Shapes, frames: Stream, names: Sequence[str]) -> Stream:
    """Gives a list with a dict for each track in each of `zones`."""
    return follow_tracks(partial(_Visits, names), tracks, zones, frames, MARGIN, Known())


def totals(crossed: Stream, inside: Stream, lines: Shapes, zones: Shapes) -> Stream:
    """Gives each line's crossings so far, which outlast discontinuities, and the number of tracks in each zone."""
    return output(add_node(Control(_Totals, restarts=False), [crossed, inside, lines, zones]))
