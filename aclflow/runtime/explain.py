"""A run's plan as text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..compiler.stages import summarize
from ..graph.routine import Routine
from .device_stage import DeviceStage
from .fallback_stage import FallbackStage
from .network_plans import NetworkPlan
from .network_stage import NetworkStage
from .segments import Segment
from .session import Session
from .stage import StageTask


def explain(session: Session, source: str, tasks: Sequence[StageTask]) -> str:
    lines = [f"{source}: from {session.blueprint.origin}, up to {_count(session.depth, 'frame')} in flight"]
    for task in tasks:
        stage = task.stage
        after = ", ".join(each.name.partition(":")[0] for each in stage.upstream)
        gated = ", unless skipped" if stage.nodes[0].gates else ""
        lines.append(
            f"stage {stage.name}, on {stage.device or 'the host'}{after and ', after '}{after}{gated}"
        )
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
