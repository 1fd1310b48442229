"""Which sources can move between nodes, and how one takes up where it stopped."""

from __future__ import annotations

import os
from collections.abc import Generator, Iterable, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any, TypeAlias

from .. import nodes as n
from ..graph.errors import Error, GraphError, SourceError, brief, wrap_error
from ..graph.joins import MAX_NAME, check_member, source_of, unused_name
from ..graph.protocols import GeneratorSource
from ..graph.stream import Stream
from ..graph.values import Capture
from ..nodes.sources.media import _locate

Given: TypeAlias = Stream | str | os.PathLike[str]
_MOVABLE = ("video", "images", "pattern", "frames")


def _opened(given: Given) -> Stream:
    return n.video(given) if isinstance(given, str | os.PathLike) else given


def checked(name: str, given: Given) -> Stream:
    (stream,) = check_member(name, _opened(given), 1)
    node = stream._origin
    if node.name not in _MOVABLE:
        raise GraphError(
            f"{brief(name)} is {node}, which cannot move between nodes; use video, images, pattern or frames"
        )
    if node.name == "video" and (place := _locate(node.options["uri"])).kind in ("pipe", "device"):
        raise GraphError(f"{place.shown} belongs to one machine; give an address, or a file that nodes share")
    return stream


def named(given: Mapping[str, Given] | Iterable[Given] | Given) -> dict[str, Stream]:
    """A source with no name gets its file's or its address, with a number if that is taken."""
    if isinstance(given, Mapping):
        return {name: checked(name, each) for name, each in given.items()}
    alone = isinstance(given, Stream | str | os.PathLike) or not isinstance(given, Iterable)
    many: Any = [given] if alone else given
    streams: dict[str, Stream] = {}
    for stream in map(_opened, many):
        checked("a source", stream)
        streams[unused_name(source_of(stream._origin).label[10 - MAX_NAME :], streams)] = stream
    return streams


class Resumed:
    """One source on one actor, from frame `start` on. It changes `stream`, which must be the actor's own copy.

    Each frame's tag becomes (this, the tag), since a name may be used again while its frames are in flight.
    """

    def __init__(self, serial: int, name: str, stream: Stream, start: int, moved: bool) -> None:
        self.serial, self.name, self.stream, self._start, self._moved = serial, name, stream, start, moved
        self.read = self.taken = 0
        self.error: Error | None = None
        self._source = source_of(stream._origin)
        self.live = self._source.live
        stream._origin.operation = replace(self._source, factory=GeneratorSource.factory(self._read))

    def _read(self, reader: Any) -> Generator[Capture, None, None]:
        try:
            with closing(self._source.factory().read(reader)) as captures:  # type: ignore[type-var]
                for number, capture in enumerate(captures):
                    # What has an end, or loses nothing, is read again. Only counting finds a frame exactly.
                    self.live = reader.live
                    endless = self.live and reader.expected is None
                    if not endless and number < self._start:
                        if reader.stopping:
                            return
                        continue
                    capture.index, capture.tag = self._start + self.read, (self, capture.tag)
                    capture.discontinuity |= self._moved and not self.read
                    self.read += 1
                    yield capture
        except Exception as error:
            self.error = wrap_error(f"{self.stream._origin}, as the source {self.name!r}", error, SourceError)
            raise self.error from self.error.__cause__
