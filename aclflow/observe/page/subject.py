"""What the page asks of the thing that it shows: one run, or a fleet of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from ..plan import Plan
from ..stats import Stats


class Control(NamedTuple):
    """A named `Param`, in plain numbers and lists. `low` and `high` are None where there is no limit."""

    name: str
    value: Any
    low: float | None
    high: float | None


class Picture(NamedTuple):
    """`serial` changes whenever the picture does."""

    serial: int
    jpeg: bytes


class ObservedRun(Protocol):
    """Its methods are called on worker threads, so they may wait briefly. All that they give can be pickled."""

    def stats(self) -> Stats: ...

    def plan(self) -> Plan: ...

    def controls(self, source: str | None) -> Sequence[Control]:
        """The values that hold for one source, or for those with none of their own."""

    def adjust(self, values: Mapping[str, Any], source: str | None) -> None:
        """Set params by name, all or none. A wrong name or value is a `GraphError`."""

    def pictures(self, seen: Mapping[str, int | None], width: int) -> Mapping[str, Picture]:
        """The latest of each source in `seen`, at most `width` across, unless it has the serial given there."""
