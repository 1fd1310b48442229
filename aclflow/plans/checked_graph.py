"""A checked graph, and the plans that its runs share."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ..compiler.stages import Stage, partition
from ..devices.backend import Backend
from ..graph.errors import GraphError
from ..graph.joins import Merge
from ..graph.operations import Input, Read, Write
from ..graph.stream import Node, Stream, ancestry, common_origin
from ..io.output_file import is_stream
from .cache import PlanCache


class CheckedGraph:
    """The nodes that a graph's sinks and results need, in an order in which they can run.

    `origin` is the one node that all frames come from. `plans` is the cache of compiled plans that the graph's
    runs share.
    """

    def __init__(self, sinks: Sequence[Node], results: Mapping[str, Stream]) -> None:
        self.results = dict(results)
        self.result_ports = [port for s in results.values() for port in (s._port, *s._gates)]
        self.nodes = ancestry([*sinks, *(port.node for port in self.result_ports)])
        self.origin = common_origin(dict.fromkeys(node.origin or node for node in self.nodes))
        self.inputs = [node for node in self.nodes if isinstance(node.operation, Input)]
        named: dict[str, Node] = {}
        for node in self.inputs:
            assert isinstance(node.operation, Input)
            if (first := named.setdefault(node.operation.name, node)).operation != node.operation:
                raise GraphError(
                    f"{first} gives {node.operation.name!r} another format; make them agree"
                )._at(node)
        self.params = list(dict.fromkeys(param for node in self.nodes for param in node.params))
        self.used_ports = {port for node in self.nodes for port in node.needs} | set(self.result_ports)
        writes = [node.operation for node in self.nodes if isinstance(node.operation, Write)]
        self.keeps_sound = any(each.reads_sound for each in writes)
        self.keeps_packets = self.keeps_sound or any(each.reads_packets for each in writes)
        self.paces = any(each.paces for each in writes)
        self.plans = PlanCache()
        self._stages: dict[tuple[object, ...], list[Stage]] = {}

    def as_read(self, read: Read) -> Read:
        """Returns a source as this graph reads it. If a sink paces files, none may wait for its turn to be opened."""
        return replace(read, pace=True) if self.paces and read.can_be_postponed else read

    @property
    def source_names(self) -> list[str]:
        """The names of the sources that are known before a run."""
        source = self.origin.operation
        if isinstance(source, Merge):
            return list(source.members)
        return [source.label if isinstance(source, Read) else "input"]

    def stages(self, devices: Mapping[Node, Backend], *, fuse: bool) -> list[Stage]:
        """Returns the stages, given the device of each node that runs on one."""
        key = fuse, *devices.items()
        if key not in self._stages:
            names = {node: backend.name for node, backend in devices.items()}
            self._stages[key] = partition(self.nodes, self.result_ports, names.get, fuse=fuse)
        return self._stages[key]

    def check_files(
        self, trace: Path | None = None, added: Mapping[str, Node] | None = None, *, option: str = "trace="
    ) -> None:
        """Refuses to write a file that the graph or an `added` source reads, or that it writes already."""
        outputs: list[tuple[object, Path]] = [(option, trace)] if trace else []
        outputs += [
            (n, n.operation.file) for n in self.nodes if isinstance(n.operation, Write) and n.operation.file
        ]
        uses = {
            _identity(path): f"the input of {node}"
            for node in (self.origin, *(added or {}).values())
            if outputs and isinstance(node.operation, Read)
            for path in node.operation.files()
        }
        for writer, path in outputs:
            if use := uses.get(_identity(path)):
                raise GraphError(f"{str(path)!r} is also {use}; write to another file")._at(writer)
            if not is_stream(path):
                uses[_identity(path)] = f"written by {writer}"


def _identity(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino
