"""How a node that makes one picture of all sources, such as `mosaic`, tells `write_video` to encode it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from ...graph.operations import Control
from ...graph.protocols import Sink
from ...graph.stream import Node, Stream


class OneVideo(NamedTuple):
    """The streams that the sink is to read, and a function that wraps the encoder in a sink that reads them."""

    streams: list[Stream]
    join: Callable[[Sink], Sink]


class SourceJoiner(ABC):
    """The `start` of a shared control node whose pictures show all the sources."""

    @abstractmethod
    def one_video(self, node: Node, s: Stream, planes: Stream) -> OneVideo:
        """Returns the way to encode `s`, which is made from `node`. `planes` is `s` in the encoder's format."""


def as_one_video(s: Stream, planes: Stream) -> OneVideo | None:
    """Returns the way to encode `s` as one video, or None if its pictures belong to their own sources."""
    for node in sorted((gate.node for gate in s._gates), key=lambda node: -node.serial):
        if isinstance(node.operation, Control) and isinstance(joiner := node.operation.start, SourceJoiner):
            return joiner.one_video(node, s, planes)
    return None
