"""Adds the stages to a graph that give the live page its pictures, events and counts."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence

from ...compiler.stages import Stage, imports, summarize
from ...devices.backend import Backend
from ...graph.lazy_drawing import drawn_only_with
from ...graph.operations import Control, Input, Read, Write
from ...graph.stream import Node, Port, Stream, ancestry
from ...plans.checked_graph import CheckedGraph
from .activity import Journal
from .disks import Disks
from .observed import Activity, Picture
from .pictures import Pictures
from .undrawn import undrawn

OWN_STAGES = _GATE, _KEEPER, _JOURNAL = "preview gate", "preview", "preview journal"


class _TappedGraph(CheckedGraph):
    """A graph with the page's stages. The value at `optional` is not worth a download from a GPU for every frame."""

    optional: Port | None = None

    def stages(self, devices: Mapping[Node, Backend], *, fuse: bool) -> list[Stage]:
        """The user's stages keep the numbers that they have without a preview."""
        stages, numbers = super().stages(devices, fuse=fuse), itertools.count(1)
        for stage in stages:
            own = isinstance(stage.nodes[0].operation, Control) and stage.nodes[0].name in OWN_STAGES
            stage.name = stage.nodes[0].name if own else f"{next(numbers)}: {summarize(stage.nodes)}"
        if (port := self.optional) and port.node in devices and devices[port.node].is_gpu:
            producer = next(stage for stage in stages if port.node in stage.nodes)
            producer.exports[port] = port in self.result_ports or any(
                stage.name != _KEEPER and stage.device != producer.device and port in imports(stage.nodes)
                for stage in stages
            )
        return stages


class Tap:
    """Takes what the live page shows from a running graph.

    `graph` is the given graph with a few more stages, which look at values that are on the host already. `picture`
    and `counts` need not be in the given graph. The disks are those that `writers` write to, or else all its nodes.
    """

    def __init__(
        self,
        graph: CheckedGraph,
        picture: Stream | None,
        counts: Stream | None = None,
        *,
        writers: Sequence[Node] | None = None,
    ) -> None:
        own, declared = set(graph.nodes), [picture] if picture is not None else _declared(graph)
        streams = declared or _possible(graph)
        pictures = self._pictures = Pictures(len(streams), is_guessing=not declared)
        beneath = None
        if picture is not None:
            # A drawing that only the page reads is made while it is watched. Meanwhile the frame beneath is kept.
            gate = Port(_control(_GATE, Control(pictures.start_gate), picture._origin, []))
            beneath = undrawn(picture, own)
            streams = [
                drawn_only_with(picture, frozenset({gate}), own),
                *([] if beneath is None else [beneath]),
            ]
        keep = Control(lambda: pictures.keep, chooses=True, reads=pictures.worth_downloading)
        added = [_control(_KEEPER, keep, graph.origin, streams)]
        counts = graph.results.get("counts") if counts is None else counts
        journal = self._journal = Journal(graph.nodes, ancestry([*graph.nodes, *added]), counts)
        if journal.streams:
            note = Control(journal.start, chooses=True, restarts=False)
            added.append(_control(_JOURNAL, note, graph.origin, journal.streams))
        self._disks = Disks(graph.nodes if writers is None else writers)
        self.graph = _TappedGraph([*graph.nodes, *added], graph.results)
        self.graph.optional = None if beneath is None else beneath._port

    def pictures(
        self, seen: Mapping[str, int | None], width: int, *, is_watched: bool = True
    ) -> dict[str, Picture]:
        """Returns the pictures that are newer than those `seen`. If it `is_watched`, each source's next is drawn."""
        if is_watched:
            self._pictures.ask(seen)
        return self._pictures.newer(seen, width)

    def activity(self, sources: Collection[str]) -> Activity:
        """Returns the recent events and the disks, and the counts of these sources."""
        journal = self._journal
        return Activity(journal.events(), journal.counts(sources), self._disks.latest(), journal.has_events)

    def retain(self, sources: Collection[str]) -> None:
        """Stops waiting for the pictures of sources that have gone."""
        self._pictures.retain(sources)

    def clear(self) -> None:
        self._pictures.clear()
        self._disks.close()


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
