"""Keeps a run's recent events and its latest counts, as the frames pass."""

from __future__ import annotations

import math
import time
import uuid
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Protocol, TypeVar

from ...graph.operations import Control, Map, Write
from ...graph.stream import Node, Port, Stream
from ...graph.values import Datum, FrameInfo
from ...io.events.sightings import ClipProgress, FollowEvents, PlanClips, Sighting, trigger_of
from ...io.naming import WALL_CLOCK
from ...io.saved_file import SavedFile
from .lifetime import Lifetime
from .observed import Event
from .summaries import Summary

MOST_EVENTS = 200
_ALWAYS_KEPT = 50  # the latest, or else the last event of each of many quiet sources would leave them no room
_MOST_COUNTED = 1024  # sources that are over


class _Listed(Protocol):
    @property
    def source(self) -> str: ...

    @property
    def end(self) -> float | None: ...


_E = TypeVar("_E", bound=_Listed)


def make_room(events: dict[str, _E]) -> None:
    """Drops events beyond the limit, each time the oldest of the source with the most. One that is open goes last."""
    while len(events) > MOST_EVENTS:
        shares = Counter(each.source for each in events.values())
        older = list(events.items())[:-_ALWAYS_KEPT]
        busiest = max((each.source for _, each in older), key=shares.__getitem__)
        own = [(key, each) for key, each in older if each.source == busiest]
        del events[next((key for key, each in own if each.end is not None), own[0][0])]


@dataclass(eq=False)
class _Entry:
    """An event, whose `last` trigger so far was at that time. It is over at `deadline`, on the monotonic clock."""

    id: str
    source: str
    lifetime: Lifetime
    start: float
    last: float
    summary: Summary
    deadline: float = math.inf
    snapshot: SavedFile | None = None
    clip: ClipProgress | None = None
    ends_with_clip: bool = False

    @property
    def end(self) -> float | None:
        is_saved = self.ends_with_clip and self.clip is not None and self.clip.is_finished
        is_over = is_saved or time.monotonic() > self.deadline or self.lifetime.is_over
        return max(self.start, self.last) if is_over else None

    def event(self) -> Event:
        clip = self.clip.file if self.clip else None
        return Event(self.id, self.source, self.start, self.end, self.summary.text, self.snapshot, clip)


def _time_of(frame: FrameInfo) -> float:
    """A file's times are positions in it, so its frames are dated as they pass."""
    return frame.time if frame.time > WALL_CLOCK else time.time()


class Journal:
    """Follows the nodes of a graph that make events, and the stream of its counts.

    A stage must give the values of `streams` to what `start` returns for each source. Any thread may read the
    results. Among the `shown` nodes are the drawings, whose labels name the classes.
    """

    def __init__(self, nodes: Sequence[Node], shown: Sequence[Node], counts: Stream | None) -> None:
        self._followers = [each for each in nodes if isinstance(each.operation, FollowEvents)]
        self._planners = [each for each in nodes if isinstance(each.operation, PlanClips)]
        self.streams = [Stream(Port(each)) for each in (*self._followers, *self._planners)]
        self.has_events = bool(self.streams)
        self._classes = [_classes_of(trigger_of(each), shown) for each in self.streams]
        self._clips_of = [
            [place for place, planner in enumerate(self._planners) if _records(planner, follower)]
            for follower in self._followers
        ]
        if counts is None:  # Those of the `count` pipeline are there even if only its picture is wanted.
            counts = next((Stream(Port(each)) for each in shown if each.name == "totals"), None)
        # Only Python makes a dict, and an array of this name is not to be downloaded.
        self._has_counts = counts is not None and isinstance(counts._port.node.operation, Control | Map)
        if counts is not None and self._has_counts:
            self.streams.append(counts)
        self._entries: dict[str, _Entry] = {}
        self._counts: dict[str, tuple[Lifetime, object]] = {}

    def start(self) -> Callable[..., None]:
        """Returns the function that takes the frames of one source."""
        latest: dict[int, _Entry] = {}  # by the place of its stream
        named: dict[int, ClipProgress] = {}  # the last clip of each sink that has been listed
        followers, planners = len(self._followers), len(self._planners)

        def note(frame: FrameInfo, *values: Datum | None) -> None:
            if self._has_counts and values[-1] is not None:
                self._note_counts(frame, values[-1].data)
            orders = [each and each.data.clip and each.data for each in values[followers:][:planners]]
            for place, value in enumerate(values[:followers]):
                if value is not None:
                    self._note_sighting(frame, latest, place, value.data[-1])
                for sink in self._clips_of[place] if place in latest else ():
                    if order := orders[sink]:
                        named[sink] = order.clip.progress
                        latest[place].clip = latest[place].clip or named[sink]
            for sink, order in enumerate(orders):
                if order:
                    self._note_clip(frame, latest, followers + sink, order, named.get(sink))
                    named[sink] = order.clip.progress

        return note

    def _open(self, frame: FrameInfo, latest: dict[int, _Entry], place: int, id: str) -> _Entry:
        now, summary = _time_of(frame), Summary(self._classes[place])
        entry = latest[place] = self._entries[id] = _Entry(
            id, frame.source, Lifetime(frame), now, now, summary
        )
        make_room(self._entries)
        return entry

    def _note_sighting(self, frame: FrameInfo, latest: dict[int, _Entry], place: int, seen: Sighting) -> None:
        if place in latest and latest[place].id != seen.id:
            latest.pop(place).deadline = -math.inf
        if seen.id is not None:
            entry = latest.get(place) or self._open(frame, latest, place, seen.id)
            entry.snapshot, entry.deadline = seen.snapshot, time.monotonic() + seen.patience
            _note_cause(entry, frame, seen.cause)

    def _note_clip(
        self, frame: FrameInfo, latest: dict[int, _Entry], place: int, order: Any, named: ClipProgress | None
    ) -> None:
        """Makes an event of a clip that no other event names."""
        clip = order.clip.progress
        if place in latest and latest[place].clip is not clip:
            latest.pop(place).deadline = -math.inf
        if clip is not named:
            entry = self._open(frame, latest, place, uuid.uuid4().hex)
            entry.clip, entry.ends_with_clip = clip, True
        if place in latest:
            _note_cause(latest[place], frame, order.cause)

    def _note_counts(self, frame: FrameInfo, counts: object) -> None:
        known = self._counts.get(frame.source)
        if known is None or not known[0].is_of(frame):
            known = Lifetime(frame), None
            if len(self._counts) >= _MOST_COUNTED:
                self._counts = {name: each for name, each in self._counts.items() if not each[0].is_over}
        self._counts[frame.source] = known[0], counts

    def events(self) -> list[Event]:
        """Returns the recent events, with the latest first."""
        return latest_first([each.event() for each in self._entries.copy().values()])

    def counts(self, sources: Collection[str]) -> dict[str, Any]:
        found = self._counts.copy().items()
        plain = {
            name: _plain_counts(each)
            for name, (life, each) in found
            if name in sources and not life.is_removed
        }
        return {name: each for name, each in plain.items() if each is not None}


def latest_first(events: Collection[Event]) -> list[Event]:
    return sorted(events, key=lambda event: event.start)[::-1]


def _note_cause(entry: _Entry, frame: FrameInfo, cause: object) -> None:
    if cause is not None:
        entry.last = _time_of(frame)
        entry.summary.add(cause)


def _records(planner: Node, follower: Node) -> bool:
    """Returns whether a sink of clips was given to a node of events, or is triggered by it."""
    given = (each._port.node for each in follower.streams)
    if any(isinstance(each.operation, Write) and each.streams[0]._port.node is planner for each in given):
        return True
    return any(each._port.node is follower for s in planner.streams for each in s._port.node.streams)


def _classes_of(trigger: Stream | None, nodes: Sequence[Node]) -> Sequence[str]:
    """Returns the names with which a trigger's boxes are drawn, since records have only the numbers of classes."""
    port = None if trigger is None else trigger._port
    for node in nodes:
        labels = node.options.get("labels") if node.name == "draw_boxes" else None
        if isinstance(labels, list | tuple) and any(each._port == port for each in node.streams):
            return labels
    return ()


def _plain_counts(counts: Any) -> dict[str, Any] | None:
    """Returns a copy of counts that have the form of the `count` pipeline's, or None for anything else."""

    def whole(number: object) -> int:
        if not isinstance(number, Integral):
            raise TypeError
        return int(number)

    if not isinstance(counts, Mapping) or not ("lines" in counts or "zones" in counts):
        return None
    try:
        lines, zones = (dict(counts.get(key, {})) for key in ("lines", "zones"))
        return {
            "lines": {
                str(name): {way: whole(each[way]) for way in ("in", "out")} for name, each in lines.items()
            },
            "zones": {str(name): whole(each) for name, each in zones.items()},
        }
    except (LookupError, TypeError, ValueError):
        return None
