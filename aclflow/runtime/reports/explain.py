"""A run's plan as text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ...compiler.stages import summarize
from ...devices.dispatching import Dispatches
from ...ir.routine import Routine
from ..session import Session
from ..stages.device import DeviceStage
from ..stages.fallback import FallbackStage
from ..stages.network import NetworkStage
from ..stages.network_plans import NetworkPlan
from ..stages.segments import Segment
from ..stages.stage import StageTask


def explain(session: Session, source: str, tasks: Sequence[StageTask]) -> str:
    lines = [f"{source}: from {session.blueprint.origin}, up to {_count(session.depth, 'frame')} in flight"]
    lines += session.homes.handovers
    for task in tasks:
        stage = task.stage
        after = ", ".join(each.name.partition(":")[0] for each in stage.upstream)
        gated = ", unless skipped" if stage.nodes[0].gates else ""
        device = task.device if stage.device else "the host"
        lines.append(f"stage {stage.name}, on {device}{after and ', after '}{after}{gated}")
        if isinstance(task, DeviceStage):
            if not task.plans:
                lines.append("  compiled when its first frame arrives")
            for specs, residences in list(task.plans.items()):
                lines.append(f"  for {', '.join(map(str, specs))}:")
                for each in residences:
                    network = task.networks.get(each) if isinstance(task, NetworkStage) else None
                    lines += [f"    {line}" for line in _segment(each.segment, network)]
        elif isinstance(task, FallbackStage):
            lines.append(f"  {task.explanation}")
    return "\n".join(lines)


def kernel_sources(tasks: Sequence[StageTask]) -> Iterator[str]:
    """Each distinct program of the latest frame, under a comment that says what it is for."""
    seen: set[str] = set()
    for task in tasks:
        for residence in task.latest if isinstance(task, DeviceStage) else ():
            segment = residence.segment
            steps = list(zip(segment.names, segment.functions, strict=True))
            if isinstance(task, NetworkStage) and (network := task.networks.get(residence)):
                single = network.batches[1]
                steps = list(zip((step.name for step in single.batch.steps), single.functions, strict=True))
            place = f"// stage {task.stage.name.partition(':')[0]}, on {segment.backend.name}:"
            if not any(isinstance(function, Dispatches) for _, function in steps):
                yield f"{place} this device runs no generated source; try cl or gles"
            for name, function in steps:
                for dispatch, _ in function.compiled if isinstance(function, Dispatches) else ():
                    grid, group = ("x".join(map(str, each)) for each in (dispatch.groups, dispatch.group))
                    source = "// the same program as above" if dispatch.source in seen else dispatch.source
                    seen.add(dispatch.source)
                    yield f"{place} {name}, {dispatch.entry} in {grid} groups of {group}\n{source.strip()}"


def _count(number: int, noun: str, plural: str = "s") -> str:
    return f"{number:,} {noun}{plural if number != 1 else ''}"


def _network(network: NetworkPlan, device: str) -> Iterator[str]:
    single, net = network.batches[1], network.net
    for step, function in zip(single.batch.steps, single.functions, strict=True):
        note = ways.note if (ways := single.batch.tunables.get(step)) else ""
        yield f"{step.name}: {_count(function.launches, 'launch', 'es')} on {device}{note and ', '}{note}"
    weights = sum(storage.spec.nbytes for storage in single.weights)
    launches = _count(single.launches, "launch", "es")
    yield f"{_count(net.layers, 'layer')} in {launches}, with {weights:,} bytes of weights"
    yield f"activations of {net.activation_bytes:,} bytes fit in {network.planned_bytes:,} for each frame"
    yield f"planned for batches of {', '.join(map(str, sorted(network.batches)))}"
    for size, plan in sorted(network.batches.items())[1:]:
        if tuned := sum(bool(ways.note) for ways in plan.batch.tunables.values()):
            yield f"{_count(tuned, 'step')} tuned for batches of {size}"


def _segment(segment: Segment, network: NetworkPlan | None) -> Iterator[str]:
    for node, reason in segment.moved.items():
        yield f"{node} moved to {segment.backend.name}, as {reason}"
    if network is not None:
        yield from _network(network, segment.backend.name)
    for step, function in zip(segment.program.steps, segment.functions, strict=True):
        what = (
            f"{step.name} kernel"
            if isinstance(step, Routine)
            else summarize(segment.program.covers[step]) or "copy"
        )
        note = segment.tuned.get(step, "")
        yield f"{what}: {_count(function.launches, 'launch', 'es')} on {segment.backend.name}{note and ', '}{note}"
    memory = segment.memory
    if (unshared := sum(storage.spec.nbytes for storage in memory.places)) > 1024:
        yield f"{_count(len(memory.places), 'scratch buffer')} of {unshared:,} bytes fit in {sum(memory.blocks):,}"
    for port, view in segment.program.outputs.items():
        yield f"gives {view.spec} from {port.node.name}{', to the host' if port in segment.to_host else ''}"
