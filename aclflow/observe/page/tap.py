"""Keeps a reference to each source's latest picture, and encodes it only when asked."""

from __future__ import annotations

import itertools
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...compiler.stages import Stage, summarize
from ...devices.backend import Backend
from ...graph.lazy_drawing import drawn_only_with
from ...graph.operations import Control, Input, Read, Write
from ...graph.spec import Spec
from ...graph.stream import Node, Port, Stream
from ...graph.values import Datum, FrameInfo
from ...plans.checked_graph import CheckedGraph
from .observed import Activity, Picture

_KEPT_UNWATCHED = 32  # sources, as each picture that is kept holds a frame's memory
_SMALLEST_SIDE = 8  # what is smaller is more likely a matrix
_SWEEP_SECONDS = 5.0
OWN_STAGES = _GATE, _KEEPER = "preview gate", "preview"
_OPEN = Datum(True)


@dataclass(slots=True)
class _LatestPicture:
    serial: int
    rank: int
    data: Any
    spec: Spec
    at: float
    encoded: tuple[int, Picture] | None = None


class _TappedGraph(CheckedGraph):
    def stages(self, devices: Mapping[Node, Backend], *, fuse: bool) -> list[Stage]:
        """The user's stages keep the numbers that they have without a preview."""
        stages, numbers = super().stages(devices, fuse=fuse), itertools.count(1)
        for stage in stages:
            own = isinstance(stage.nodes[0].operation, Control) and stage.nodes[0].name in OWN_STAGES
            stage.name = stage.nodes[0].name if own else f"{next(numbers)}: {summarize(stage.nodes)}"
        return stages


class Tap:
    """Takes pictures for the live page from a running graph.

    `graph` is the given graph with one more stage, which looks at values that are on the host already.
    """

    def __init__(self, graph: CheckedGraph, picture: Stream | None) -> None:
        from .jpeg import encode  # now, and not while the graph runs

        self._encode = encode
        self._kept: dict[str, _LatestPicture] = {}
        self._asked: set[str] = set()
        self._serials = itertools.count(time.time_ns() // 1000)  # a restarted run repeats none
        self._sweep_at = 0.0
        self._own = set(graph.nodes)
        declared = [picture] if picture is not None else _declared(graph)
        self._guessing = not declared
        streams = [self._lazily_drawn(each) for each in declared] or _possible(graph)
        keep = Control(lambda: self._keep, chooses=True, reads=self._worth_downloading)
        keeper = _control(_KEEPER, keep, graph.origin, streams)
        self.graph = _TappedGraph([*graph.nodes, keeper], graph.results)

    def _lazily_drawn(self, stream: Stream) -> Stream:
        """Has a drawing that only the page reads made only while it is watched."""
        gate = Port(_control(_GATE, Control(self._start_gate), stream._origin, []))
        return drawn_only_with(stream, frozenset({gate}), self._own)

    def _start_gate(self) -> Any:
        """The first frame is drawn, so that a viewer's arrival never makes the graph wait for a compiler."""
        frames = itertools.count()
        return lambda info: _OPEN if not next(frames) or info.source in self._asked else None

    def _worth_downloading(self, info: FrameInfo, *values: Datum | None) -> Sequence[Datum | None]:
        """Returns the best picture if a viewer is waiting for one. Other frames that are on a device stay there."""
        pictures = (each for each in values if each and each.spec and self._is_picture(each.spec))
        return [next(pictures, None)] if info.source in self._asked else ()

    def _keep(self, info: FrameInfo, *values: Datum | None) -> None:
        source, now = info.source, time.monotonic()
        if now > self._sweep_at:
            self._sweep(now)
        kept = self._kept.get(source)
        if kept is None and len(self._kept) >= _KEPT_UNWATCHED and source not in self._asked:
            return
        for rank, value in enumerate(values[: kept.rank + 1] if kept else values):
            if value is not None and value.spec is not None and self._is_picture(value.spec):
                if isinstance(value.data, np.ndarray):  # Otherwise it is on a device.
                    self._kept[source] = _LatestPicture(
                        next(self._serials), rank, value.data, value.spec, now
                    )
                    self._asked.discard(source)
                return

    def _is_picture(self, spec: Spec) -> bool:
        if spec.format is None:
            return False
        return not self._guessing or (spec.dtype.kind in "ub" and min(spec.shape[:2]) >= _SMALLEST_SIDE)

    def _sweep(self, now: float) -> None:
        """Drops the oldest pictures, since sources and viewers come and go."""
        self._sweep_at = now + _SWEEP_SECONDS
        for source in sorted(self._kept.copy(), key=lambda name: -self._kept[name].at)[_KEPT_UNWATCHED:]:
            del self._kept[source]

    def pictures(self, seen: Mapping[str, int | None], width: int) -> dict[str, Picture]:
        """Returns the pictures that are newer than those `seen`, and has the next frame of each source drawn."""
        found = {}
        for source, serial in seen.items():
            self._asked.add(source)
            if (kept := self._kept.get(source)) is not None and kept.serial != serial:
                if kept.encoded is None or kept.encoded[0] != width:
                    kept.encoded = width, Picture(kept.serial, self._encode(kept.data, kept.spec, width))
                found[source] = kept.encoded[1]
        return found

    def activity(self, sources: Collection[str]) -> Activity:
        return Activity()

    def retain(self, sources: Collection[str]) -> None:
        """Stops waiting for the pictures of sources that have gone."""
        self._asked.intersection_update(sources)

    def clear(self) -> None:
        self._kept = {}


def _control(name: str, operation: Control, origin: Node, streams: Sequence[Stream]) -> Node:
    return Node(name, operation, tuple(streams), origin=origin, site="built in")


def _declared(graph: CheckedGraph) -> list[Stream]:
    """Returns the pictures that the user has made. No other is then shown, since these may hide faces, say."""
    if "video" in graph.results:
        return [graph.results["video"]]
    written = (node for node in graph.nodes if isinstance(node.operation, Write))
    return [node.streams[0] for node in written if node.name == "write_video"]


def _possible(graph: CheckedGraph) -> list[Stream]:
    """Returns the streams that may be pictures, the best first. Only their values can show which are."""
    sunk = [s for node in graph.nodes if isinstance(node.operation, Write) for s in node.streams]
    read = [port for port in graph.used_ports if isinstance(port.node.operation, Read | Input)]
    read.sort(key=lambda port: (port.node.serial, port.output))
    streams = [*graph.results.values(), *sunk, *map(Stream, read)]
    return [s for s in streams if s._known.kind in ("array", None)]
