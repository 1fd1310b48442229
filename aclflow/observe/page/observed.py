"""The interface between the live page and the run that it shows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from ..plan import Plan
from ..stats import Stats


class Control(NamedTuple):
    """A named `Param` and its value, in plain numbers and lists.

    `low` and `high` are None where there is no limit.
    """

    name: str
    value: Any
    low: float | None
    high: float | None


class Picture(NamedTuple):
    """A source's latest picture as a JPEG. `serial` changes whenever the picture does."""

    serial: int
    jpeg: bytes


class ObservedRun(Protocol):
    """What the page needs from the run that it shows.

    The methods are called on worker threads, so they may block briefly. Everything that they return can be
    pickled.
    """

    def stats(self) -> Stats: ...

    def plan(self) -> Plan: ...

    def controls(self, source: str | None) -> Sequence[Control]:
        """Returns the params with their values for one source, or with their shared values if `source` is None."""

    def adjust(self, values: Mapping[str, Any], source: str | None) -> None:
        """Sets params by name, all or none. A wrong name or value raises a `GraphError`."""

    def pictures(self, seen: Mapping[str, int | None], width: int) -> Mapping[str, Picture]:
        """Returns the latest picture of each source in `seen`, at most `width` pixels wide.

        `seen` has the serial of the picture that the viewer already has. A source with nothing newer is left out.
        """
