"""Makes a `Plan` of a run, or of a graph that has not run."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

from ...compiler.stages import Stage, partition
from ...graph.errors import redact
from ...graph.operations import Read
from ...graph.stream import Node
from ...ir.operations import Compute, Network
from ...observe.plan import RESULTS, SOURCE, Plan, PlannedKernel, PlannedStage
from ..blueprint import Blueprint
from ..stages.device import DeviceStage
from ..stages.network import NetworkStage
from ..stages.stage import StageTask


def plan_of_run(blueprint: Blueprint, sources: Iterable[str], tasks: Sequence[StageTask]) -> Plan:
    return _plan(blueprint, sources, {task.stage: tuple(_kernels(task)) for task in tasks})


def plan_of_graph(blueprint: Blueprint) -> Plan:
    """It opens no device and no source."""

    def device_of(node: Node) -> str | None:
        return (node.device or "auto") if isinstance(node.operation, Compute | Network) else None

    stages = partition(blueprint.nodes, blueprint.result_ports, device_of, fuse=True)
    return _plan(blueprint, blueprint.source_names, dict.fromkeys(stages, ()))


def _kernels(task: StageTask) -> Iterator[PlannedKernel]:
    for residence in task.latest if isinstance(task, DeviceStage) else ():
        segment = residence.segment
        if isinstance(task, NetworkStage) and (network := task.networks.get(residence)):
            yield PlannedKernel(_names(segment.nodes), segment.backend.name, network.batches[1].launches)
        for step, function in zip(segment.program.steps, segment.functions, strict=True):
            nodes = _names(segment.program.covers[step]) or ("copy",)
            yield PlannedKernel(nodes, segment.backend.name, function.launches)


def _names(nodes: Iterable[Node]) -> tuple[str, ...]:
    return tuple(node.name for node in nodes)


def _plan(
    blueprint: Blueprint, sources: Iterable[str], kernels: Mapping[Stage, tuple[PlannedKernel, ...]]
) -> Plan:
    home = {node: stage.name for stage in kernels for node in stage.nodes}
    reads = {stage.name: [s for node in stage.nodes for s in node.streams] for stage in kernels}
    reads[RESULTS] = list(blueprint.results.values())
    behind: dict[str, set[str]] = {SOURCE: {SOURCE}}
    edges = []
    for end, streams in reads.items():
        starts = {home.get(s._port.node, SOURCE) for s in streams} - {end}
        if not starts and end != RESULTS:  # such as `every`, which reads only a frame's number
            starts = {SOURCE}
        behind[end] = {end}.union(*(behind[start] for start in starts))
        # A gate gets an edge only where it begins to matter.
        gates = {home.get(gate.node, SOURCE) for s in streams for gate in s._gates} - behind[end]
        behind[end].update(*(behind[gate] for gate in gates))
        edges += [(start, end) for start in sorted(starts | gates)]
    stages = tuple(_stage(stage, each) for stage, each in kernels.items())
    return Plan(tuple(map(redact, sources)), stages, tuple(blueprint.results), tuple(edges))


def _stage(stage: Stage, kernels: tuple[PlannedKernel, ...]) -> PlannedStage:
    homes, first = {kernel.device for kernel in kernels}, stage.nodes[0]
    device = homes.pop() if len(homes) == 1 else stage.device or "host"
    gated = any(not isinstance(gate.node.operation, Read) for gate in first.gates)
    return PlannedStage(stage.name, device, _names(stage.nodes), kernels, first.site, gated)
