"""Sources that are made of other sources."""

from __future__ import annotations

import itertools
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from .errors import GraphError, brief, redact
from .operations import Input, Read
from .stream import Node, Port, Stream

MAX_NAME = 200


def unused_name(name: str, taken: Container[str]) -> str:
    """`name`, or else the first of `name#2`, `name#3` and so on that is free."""
    names = itertools.chain([name], (f"{name}#{number}" for number in itertools.count(2)))
    return next(each for each in names if each not in taken)


class SourceNames:
    """The names under which a run shows its sources.

    People often name a camera by its address. Such a name is shown with its secrets hidden, and with a number if
    it would then be another's. Either form of the name finds the source.
    """

    def __init__(self) -> None:
        self._shown: dict[str, str] = {}

    def add(self, name: str, taken: Container[str]) -> str:
        """Returns the name to show for a new source, where `taken` holds those that are in use."""
        if name not in self._shown and (hidden := redact(name)) != name:
            given = set(self._shown.values())
            choices = itertools.chain([hidden], (f"{hidden}#{number}" for number in itertools.count(2)))
            self._shown[name] = next(each for each in choices if each not in taken and each not in given)
        return self.find(name)

    def find(self, name: str) -> str:
        """Returns the name that is shown for either form of a name."""
        return self._shown.get(name, name) if isinstance(name, str) else name

    def remove(self, shown: str) -> None:
        self._shown = {name: each for name, each in self._shown.items() if each != shown}


def _through_parts() -> NoReturn:
    raise AssertionError("a run reads the parts of a join, not the join")


@dataclass(frozen=True, eq=False, kw_only=True)
class Intermittent(Read):
    """A source that may fall silent without ending, even if it is not live. `sync` gives up waiting for it."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Merge(Read):
    """Each member gives `width` values. Output `width + i` is there when value `i` is decoded video."""

    members: Mapping[str, Sequence[Stream]]
    width: int

    @classmethod
    def of(cls, members: Mapping[str, Sequence[Stream]], width: int) -> Merge:
        parts = [source_of(streams[0]._origin) for streams in members.values()]
        live = all(part.live for part in parts)
        return cls(_through_parts, "merge", live, files=lambda: _files(parts), members=members, width=width)


@dataclass(frozen=True, eq=False, kw_only=True)
class Sync(Read):
    """Output `i` is the value of `taps[i]` that is nearest in time to the frame of the first.

    A `tolerance` of None follows the frame period.
    """

    taps: Sequence[Port]
    tolerance: float | None

    @classmethod
    def of(cls, taps: Sequence[Port], tolerance: float | None) -> Sync:
        parts = [source_of(tap.node) for tap in taps]
        return cls(
            _through_parts,
            parts[0].label,
            parts[0].live,
            files=lambda: _files(parts),
            outputs=[str(number) for number in range(len(taps))],
            taps=taps,
            tolerance=tolerance,
        )


def _files(parts: Sequence[Read]) -> list[Path]:
    return [path for part in parts for path in part.files()]


def source_of(node: Node) -> Read:
    assert isinstance(node.operation, Read)
    return node.operation


def confined_part(node: Node, bounds: Container[str]) -> Read | None:
    """Returns the source, or the part of a `sync`, that is `confined_to` one of these bounds, if any is."""
    source = source_of(node)
    parts = [source_of(tap.node) for tap in source.taps] if isinstance(source, Sync) else [source]
    return next((part for part in parts if part.confined_to and part.confined_to in bounds), None)


def check_source(value: object, what: str) -> Stream:
    """A stream that comes straight from a source which a join can read."""
    if not isinstance(value, Stream):
        hint = ", or one of a feed's streams such as feed['image']"
        raise GraphError(f"{what} must be a source such as n.video(uri){hint}, not {brief(value)}")
    node = value._port.node
    if isinstance(node.operation, Merge | Input):
        raise GraphError(f"{what} is {node}, which cannot be joined; give a source such as n.video(uri)")
    if not isinstance(node.operation, Read) or value._gates - {value._port}:
        raise GraphError(
            f"{what} has been through other nodes; join the sources first, then apply nodes to what that gives"
        )
    return value


def check_member(name: object, value: object, width: int | None) -> tuple[Stream, ...]:
    """The streams that one source gives to a merge."""
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME:
        raise GraphError(f"{brief(name)} cannot name a source; use text of 1 to {MAX_NAME} characters")
    given = value if isinstance(value, tuple) and value else (value,)
    streams = tuple(check_source(each, brief(name)) for each in given)
    if len({each._origin for each in streams}) > 1:
        raise GraphError(f"the streams of {brief(name)} come from several sources; pass them through n.sync")
    if width not in (None, len(streams)):
        raise GraphError(
            f"{brief(name)} gives {len(streams)} streams, and this merge takes {width} from each"
        )
    return streams
