"""Compiles a device stage for the descriptions of its inputs."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from ...compiler.choices import Tunable
from ...compiler.kernel import Kernel, Step
from ...compiler.memory import MemoryPlan, lifetimes
from ...compiler.program import Program, lower
from ...compiler.render.step import tunable
from ...compiler.stages import Stage, imports, summarize
from ...devices import catalog
from ...devices.backend import Backend, Function
from ...devices.tuning.tuner import Tuner
from ...graph.errors import DeviceError, wrapping_errors
from ...graph.spec import Spec
from ...graph.stream import Node, Port
from ...ir.settings import is_wide_number
from ...ir.tensor import Storage
from ..homes import Moves


@dataclass(eq=False)
class Segment:
    """Consecutive nodes of a stage on one device. A stage is one segment, unless some node had to move."""

    backend: Backend
    nodes: Sequence[Node]
    program: Program
    functions: list[Function]
    memory: MemoryPlan
    to_host: set[Port]
    moved: Mapping[Node, str]
    tuned: Mapping[Step, str] = field(default_factory=dict)

    @cached_property
    def launches(self) -> int:
        return sum(function.launches for function in self.functions)

    @cached_property
    def names(self) -> list[str]:
        """One for each step."""
        return [summarize(self.program.covers[step]) or "copy" for step in self.program.steps]


def _lower(
    nodes: Sequence[Node], specs: Mapping[Port, Spec], exports: Sequence[Port], backend: Backend
) -> Program:
    return lower(nodes, {port: specs[port] for port in imports(nodes)}, exports, backend.kind, backend.target)


def _obstacle(program: Program, backend: Backend) -> str | None:
    return next(filter(None, map(backend.validate, program.steps)), None)


def _has_only_numbers(node: Node, specs: Mapping[Port, Spec], program: Program) -> bool:
    """Return whether all that `node` takes and gives are single numbers, of which some have 64 bits."""
    ends = [*(specs[port] for port in imports([node])), *(view.spec for view in program.outputs.values())]
    return not any(spec.shape for spec in ends) and any(map(is_wide_number, ends))


def configure(backend: Backend, steps: Iterable[tuple[Step, Node]], tuner: Tuner) -> list[Function]:
    """Compile each step. A failure names its node, and a run that is ending waits for one step only."""
    functions = []
    for step, owner in steps:
        tuner.check()
        with wrapping_errors(owner, DeviceError):
            functions.append(backend.configure(step))
    return functions


def plan_scratch(backend: Backend, functions: Sequence[Function], supplied: set[Storage]) -> MemoryPlan:
    """Places for all the buffers of `functions` that the runtime has not `supplied`."""
    affinity = backend.affinity if all(function.takes_offsets for function in functions) else "buffer"
    spans = lifetimes((function.storages for function in functions), supplied)
    return backend.create_memory_manager(affinity).plan(spans)


def plan_whole(stage: Stage, backend: Backend, specs: Mapping[Port, Spec], tuner: Tuner) -> Segment | None:
    """The stage as one segment, if `backend` can run all of it."""
    program = _lower(stage.nodes, specs, list(stage.exports), backend)
    if _obstacle(program, backend) is not None:
        return None
    return _segment(
        backend, stage.nodes, program, {p for p, host in stage.exports.items() if host}, {}, tuner
    )


def plan_segments(
    stage: Stage, backend: Backend, specs: dict[Port, Spec], moves: Moves, tuner: Tuner
) -> list[Segment]:
    """`specs` gains the values within the stage, if some node has to move."""
    if (whole := plan_whole(stage, backend, specs, tuner)) is not None:
        return [whole]

    wanted = list(dict.fromkeys([*stage.exports, *(s._port for node in stage.nodes for s in node.streams)]))
    homes: dict[Node, Backend] = {}
    moved: dict[Node, str] = {}
    for node in stage.nodes:
        home = backend
        while True:
            alone = _lower([node], specs, [port for port in wanted if port.node is node], home)
            if (reason := _obstacle(alone, home)) is None:
                break
            # Arithmetic on single numbers is the host's work, so `strict` allows this move.
            if home.name != "cpu" and _has_only_numbers(node, specs, alone):
                home, moved[node] = catalog.resolve("cpu"), "the host computes single numbers of 64 bits"
            else:
                home = moves.after(home, node, reason, moved)
        homes[node] = home
        specs.update({port: view.spec for port, view in alone.outputs.items()})

    segments = []
    for home, members in itertools.groupby(stage.nodes, homes.__getitem__):
        nodes = list(members)
        others = [node for node in stage.nodes if node not in nodes]
        exports = [port for port in dict.fromkeys([*stage.exports, *imports(others)]) if port.node in nodes]
        to_host = {port for port in exports if home is not backend or stage.exports.get(port, True)}
        reasons = {node: moved[node] for node in nodes if node in moved}
        segments.append(_segment(home, nodes, _lower(nodes, specs, exports, home), to_host, reasons, tuner))
    return segments


def _segment(
    backend: Backend,
    nodes: Sequence[Node],
    program: Program,
    to_host: set[Port],
    moved: Mapping[Node, str],
    tuner: Tuner,
) -> Segment:
    tunables: dict[Step, Tunable[Kernel]] = {
        step: tunable(step, summarize(program.covers[step]) or "copy", backend.target)
        for step in program.steps
        if isinstance(step, Kernel)
    }
    tuner.search(backend, tunables.values())
    tuned = {step: tuner.tuned(backend, each) for step, each in tunables.items()}
    steps = [(tuned.get(step) or step, (program.covers[step] or nodes)[-1]) for step in program.steps]
    functions = configure(backend, steps, tuner)
    memory = plan_scratch(backend, functions, set(program.ports))
    notes = {step: each.note for step, each in tunables.items()}
    return Segment(backend, nodes, program, functions, memory, to_host, moved, notes)
