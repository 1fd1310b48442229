"""Describes the stages of a run, as text and as a `Plan`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ..compiler.stages import Stage, partition
from ..devices.dispatching import Dispatches
from ..graph.errors import redact
from ..graph.operations import Read
from ..graph.stream import Node
from ..ir.operations import Compute, Network
from ..ir.routine import Routine
from ..plans.checked_graph import CheckedGraph
from ..plans.networks import NetworkSegment
from ..plans.segments import PixelSegment, Segment
from .plan import RESULTS, SOURCE, Plan, PlannedKernel, PlannedStage


@dataclass(frozen=True)
class StageReport:
    """What one stage has compiled so far.

    `plans` has the segments for each description of the stage's inputs, and `latest` those of the latest frame.
    """

    stage: Stage
    device: str = "host"
    plans: Mapping[str, Sequence[Segment]] = field(default_factory=dict)
    latest: Sequence[Segment] = ()
    note: str = ""


def explain(headings: Sequence[str], reports: Sequence[StageReport], *, kernels: bool) -> str:
    """Returns the plan as text, followed by the generated source if `kernels`."""
    lines = list(headings)
    for report in reports:
        stage = report.stage
        after = ", ".join(each.name.partition(":")[0] for each in stage.upstream)
        gated = ", unless skipped" if stage.nodes[0].gates else ""
        device = report.device if stage.device else "the host"
        lines.append(f"stage {stage.name}, on {device}{after and ', after '}{after}{gated}")
        if stage.device and not report.plans:
            lines.append("  compiled when its first frame arrives")
        for inputs, segments in report.plans.items():
            lines.append(f"  for {inputs}:")
            lines += [f"    {line}" for segment in segments for line in _segment_lines(segment)]
        if report.note:
            lines.append(f"  {report.note}")
    return "\n\n".join(["\n".join(lines), *(_kernel_sources(reports) if kernels else ())])


def counted(number: int, noun: str, plural: str = "s") -> str:
    return f"{number:,} {noun}{plural if number != 1 else ''}"


def _kernel_sources(reports: Sequence[StageReport]) -> Iterator[str]:
    """Yields each distinct program of the latest frame, under a comment that says what it is for."""
    seen: set[str] = set()
    for report in reports:
        for segment in report.latest:
            code = segment.code
            place = f"// stage {report.stage.name.partition(':')[0]}, on {segment.backend.name}:"
            if not any(isinstance(function, Dispatches) for function in code.functions):
                yield f"{place} this device runs no generated source; try cl or gles"
            for name, function in zip(code.names, code.functions, strict=True):
                for dispatch, _ in function.compiled if isinstance(function, Dispatches) else ():
                    grid, group = ("x".join(map(str, each)) for each in (dispatch.groups, dispatch.group))
                    source = "// the same program as above" if dispatch.source in seen else dispatch.source
                    seen.add(dispatch.source)
                    yield f"{place} {name}, {dispatch.entry} in {grid} groups of {group}\n{source.strip()}"


def _segment_lines(segment: Segment) -> Iterator[str]:
    code, device, names = segment.code, segment.backend.name, segment.code.names
    for node, reason in segment.moved.items():
        yield f"{node} moved to {device}, as {reason}"
    if isinstance(segment, PixelSegment):
        steps = zip(segment.program.steps, names, strict=True)
        names = [f"{step.name} kernel" if isinstance(step, Routine) else name for step, name in steps]
    for name, function, note in zip(names, code.functions, code.notes, strict=True):
        yield f"{name}: {counted(function.launches, 'launch', 'es')} on {device}{note and ', '}{note}"
    if isinstance(segment, NetworkSegment):
        yield from _network_lines(segment)
    elif (unshared := sum(storage.spec.nbytes for storage in code.scratch.places)) > 1024:
        buffers = counted(len(code.scratch.places), "scratch buffer")
        yield f"{buffers} of {unshared:,} bytes fit in {sum(code.scratch.blocks):,}"
    for port, view in segment.outputs.items():
        yield f"gives {view.spec} from {port.node.name}{', to the host' if port in segment.to_host else ''}"


def _network_lines(segment: NetworkSegment) -> Iterator[str]:
    net, batches = segment.net, sorted(segment.batches.copy().items())
    weights = sum(storage.spec.nbytes for storage in segment.code.constants)
    launches = counted(segment.code.launches, "launch", "es")
    yield f"{counted(net.layers, 'layer')} in {launches}, with {weights:,} bytes of weights"
    yield f"activations of {net.activation_bytes:,} bytes fit in {segment.frame_bytes:,} for each frame"
    yield f"planned for batches of {', '.join(str(size) for size, _ in batches)}"
    for size, code in batches[1:]:
        if tuned := sum(map(bool, code.notes)):
            yield f"{counted(tuned, 'step')} tuned for batches of {size}"


def plan_of_graph(graph: CheckedGraph) -> Plan:
    """Returns the plan of a graph that has not run. It opens no device and no source."""

    def device_of(node: Node) -> str | None:
        return (node.device or "auto") if isinstance(node.operation, Compute | Network) else None

    stages = partition(graph.nodes, graph.result_ports, device_of, fuse=True)
    return plan_of_run(graph, graph.source_names, [StageReport(stage) for stage in stages])


def plan_of_run(graph: CheckedGraph, sources: Iterable[str], reports: Sequence[StageReport]) -> Plan:
    stage_of = {node: report.stage.name for report in reports for node in report.stage.nodes}
    reads = {each.stage.name: [s for node in each.stage.nodes for s in node.streams] for each in reports}
    reads[RESULTS] = list(graph.results.values())
    behind: dict[str, set[str]] = {SOURCE: {SOURCE}}
    edges = []
    for end, streams in reads.items():
        starts = {stage_of.get(s._port.node, SOURCE) for s in streams} - {end}
        if not starts and end != RESULTS:  # A stage such as `every` reads only a frame's number.
            starts = {SOURCE}
        behind[end] = {end}.union(*(behind[start] for start in starts))
        # A gate gets an edge only where it begins to matter.
        gates = {stage_of.get(gate.node, SOURCE) for s in streams for gate in s._gates} - behind[end]
        behind[end].update(*(behind[gate] for gate in gates))
        edges += [(start, end) for start in sorted(starts | gates)]
    stages = tuple(map(_planned_stage, reports))
    return Plan(tuple(map(redact, sources)), stages, tuple(graph.results), tuple(edges))


def _planned_stage(report: StageReport) -> PlannedStage:
    stage, first = report.stage, report.stage.nodes[0]
    kernels = tuple(kernel for segment in report.latest for kernel in _planned_kernels(segment))
    devices = {kernel.device for kernel in kernels}
    device = devices.pop() if len(devices) == 1 else stage.device or "host"
    gated = any(not isinstance(gate.node.operation, Read) for gate in first.gates)
    return PlannedStage(stage.name, device, _names(stage.nodes), kernels, first.site, gated)


def _planned_kernels(segment: Segment) -> Iterator[PlannedKernel]:
    if not isinstance(segment, PixelSegment):
        yield PlannedKernel(_names(segment.nodes), segment.backend.name, segment.code.launches)
        return
    for step, function in zip(segment.program.steps, segment.code.functions, strict=True):
        nodes = _names(segment.program.covers[step]) or ("copy",)
        yield PlannedKernel(nodes, segment.backend.name, function.launches)


def _names(nodes: Iterable[Node]) -> tuple[str, ...]:
    return tuple(node.name for node in nodes)
