"""Partitions a graph into stages, each of which runs as one task."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from ..graph.operations import Control, Input, Map, Read, Write
from ..graph.stream import Node, Port
from ..ir.operations import Network, feedback_ports


@dataclass(eq=False)
class Stage:
    """A group of nodes that run together. `device` is None for a stage on the host.

    `exports` maps each value that leaves the stage to whether anything needs it on the host.
    """

    name: str
    device: str | None
    nodes: list[Node] = field(default_factory=list)
    exports: dict[Port, bool] = field(default_factory=dict)
    upstream: list[Stage] = field(default_factory=list)


def imports(nodes: Sequence[Node]) -> list[Port]:
    """Returns the values that `nodes` read and do not compute themselves."""
    own = set(nodes)
    ports = (stream._port for node in nodes for stream in node.streams)
    return list(dict.fromkeys(port for port in ports if port.node not in own))


def planned_inputs(stage: Stage) -> list[Port]:
    """Returns the values whose descriptions decide a device stage's plan: its imports, and then a network's states."""
    return [*imports(stage.nodes), *(each.before for each in feedback_ports(stage.nodes))]


def reread_ports(stages: Sequence[Stage]) -> dict[Stage, set[Port]]:
    """Returns, for each device stage, those of its inputs and outputs that another may read on the device."""

    def aliases(port: Port) -> set[Port]:
        """A node that chooses among its inputs passes on the very same value, under a port of its own."""
        if isinstance(operation := port.node.operation, Control) and operation.chooses:
            return {port}.union(*(aliases(stream._port) for stream in port.node.streams))
        return {port}

    read = {stage: set[Port]().union(*map(aliases, imports(stage.nodes))) for stage in stages if stage.device}
    readers = Counter(port for ports in read.values() for port in ports)
    reread = {}
    for stage in read:
        own = set(stage.nodes)
        reread[stage] = {port for port in readers if port.node in own}
        reread[stage] |= {port for port in imports(stage.nodes) if any(readers[p] > 1 for p in aliases(port))}
    return reread


def partition(
    nodes: Sequence[Node], results: Iterable[Port], device_of: Callable[[Node], str | None], *, fuse: bool
) -> list[Stage]:
    """Returns the stages of `nodes`, each after those that it depends on. Sources belong to no stage.

    Device nodes share a stage if they have the same kind, device, gates and level. A node's level is the greatest
    number of stage boundaries on any path to it from the source. It rises along every edge between stages, so no
    cycle can form. A recurrent network has a stage of its own, since a source's frames must pass it one at a time.
    """
    kinds: dict[Node, Hashable] = {}
    levels: dict[Node, int] = {}
    members: dict[tuple[int, Hashable], list[Node]] = defaultdict(list)
    for node in nodes:
        shares = fuse and device_of(node) is not None and not feedback_ports([node])
        kinds[node] = (isinstance(node.operation, Network), device_of(node), node.gates) if shares else node
        steps = (levels[port.node] + (kinds[port.node] != kinds[node]) for port in node.needs)
        levels[node] = max(steps, default=0)
        if not isinstance(node.operation, Read | Input):
            members[levels[node], kinds[node]].append(node)

    stages: list[Stage] = []
    stage_of: dict[Node, Stage] = {}
    for key in sorted(members, key=lambda key: key[0]):
        group = members[key]
        device = device_of(group[0])
        stage = Stage(f"{len(stages) + 1}: {summarize(group)}", device, group)
        needed = sorted({port.node for node in group for port in node.needs}, key=lambda node: node.serial)
        stage.upstream = list(dict.fromkeys(stage_of[node] for node in needed if node in stage_of))
        for port in imports(group):
            if (producer := stage_of.get(port.node)) is not None:
                producer.exports[port] = producer.exports.get(port, False) or producer.device != device
        for _, after, initial in feedback_ports(group):
            # The host computes with single numbers, and looks at integers to see whether 32 bits are enough.
            stage.exports[after] = not initial.ndim or initial.dtype.kind in "iu"
        stage_of.update(dict.fromkeys(group, stage))
        stages.append(stage)
    for port in results:
        if port.node in stage_of:
            stage_of[port.node].exports[port] = True
    return stages


def _label(node: Node) -> str:
    """Returns a node's name, with that of the user's function if it calls one."""
    made_by = node.operation.made_by if isinstance(node.operation, Map | Write) else None
    return f"{node.name}({made_by})" if made_by else node.name


def summarize(nodes: Sequence[Node]) -> str:
    """Returns the nodes' names joined by `+`, abbreviated if there are many."""
    names = list(map(_label, nodes))
    return (
        "+".join(names) if len(names) <= 6 else f"{'+'.join(names[:3])}+...+{names[-1]} ({len(names)} nodes)"
    )
