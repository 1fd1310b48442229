"""The interface between the live page and the run that it shows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from ..plan import Plan
from ..stats import Stats

ControlKind: TypeAlias = Literal[
    "integer", "number", "switch", "text", "array", "line", "polygon", "polygons", "lines", "zones"
]


class Control(NamedTuple):
    """A named `Param` and its value, in plain numbers, lists and dicts.

    The kinds from "line" on hold points: a "line" or a "polygon" is one list of points, "polygons" is a list of
    those, and "lines" and "zones" map names to them. The points are pixels unless `in_fractions` is set.

    `low` and `high` are valid values, or None where there is no limit. Only multiples of `step` from `low` are valid,
    if there is a step. `differing` names the sources that have a value of their own in place of the shared one.
    """

    name: str
    value: Any
    low: float | None
    high: float | None
    kind: ControlKind = "number"
    step: float | None = None
    in_fractions: bool = False
    differing: Sequence[str] = ()


class Picture(NamedTuple):
    """A source's latest picture as a JPEG. `serial` changes whenever the picture does.

    `size` is the width and height of the picture before it was shrunk, and `time` is when its frame went through the
    graph, in seconds since 1970.
    """

    serial: int
    jpeg: bytes
    size: tuple[int, int]
    time: float


class Event(NamedTuple):
    """Something that a source saw, with times in seconds since 1970. `end` is None while it lasts.

    `id` is unique in the run and safe in an address. `summary` says what happened, if more than that is known.
    `snapshot` and `clip` are the paths of its files, which the run's own sinks have made.
    """

    id: str
    source: str
    start: float
    end: float | None
    summary: str
    snapshot: str | None
    clip: str | None


class Disk(NamedTuple):
    """A file system that the run writes to, named by an output's folder, with its free and total bytes."""

    name: str
    free: int
    total: int


class Activity(NamedTuple):
    """What a run has lately seen and stored.

    `events` has the latest first. `counts` maps each source to its latest result named `counts`, in plain values.
    `has_events` says whether the graph can make events at all.
    """

    events: Sequence[Event] = ()
    counts: Mapping[str, Any] = {}
    disks: Sequence[Disk] = ()
    has_events: bool = False


class Change(NamedTuple):
    """A param whose value in the run is not the one in the file, for one source or, with None, for all."""

    name: str
    source: str | None


class SettingsFile(Protocol):
    """The file that a run's params came from. A method that fails raises an `Error` and changes nothing."""

    @property
    def name(self) -> str:
        """The file's name, without its folder."""

    def unsaved(self) -> Sequence[Change]: ...

    def save(self) -> None:
        """Writes the unsaved values into the file."""

    def discard(self) -> None:
        """Gives the unsaved params the values that the file has for them."""


class ObservedRun(Protocol):
    """What the page needs from the run that it shows.

    The methods are called on worker threads, so they may block briefly. Everything that they return can be
    pickled. `settings_file` is None unless the run was made from a site file.
    """

    settings_file: SettingsFile | None

    def stats(self) -> Stats: ...

    def plan(self) -> Plan: ...

    def activity(self) -> Activity: ...

    def controls(self, source: str | None) -> Sequence[Control]:
        """Returns the params with their values for one source, or with their shared values if `source` is None."""

    def adjust(self, values: Mapping[str, Any], source: str | None, *, keeps_own: bool = False) -> None:
        """Sets params by name, all or none. A wrong name or value raises a `GraphError`.

        A shared value replaces the sources' own values, unless `keeps_own` is set.
        """

    def share(self, names: Sequence[str], source: str | None) -> None:
        """Has one source, or each source, give up its own values of these params for the shared ones."""

    def pictures(self, seen: Mapping[str, int | None], width: int) -> Mapping[str, Picture]:
        """Returns the latest picture of each source in `seen`, at most `width` pixels wide.

        `seen` has the serial of the picture that the viewer already has. A source with nothing newer is left out.
        """
