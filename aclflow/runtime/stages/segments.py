"""Compiles a device stage for the descriptions of its inputs."""

from __future__ import annotations

import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar, cast

from ...compiler import registry
from ...compiler.choices import Tunable
from ...compiler.kernel import Kernel, Step
from ...compiler.memory import MemoryPlan, lifetimes
from ...compiler.program import Program, lower
from ...compiler.render.step import tunable
from ...compiler.stages import Stage, imports, summarize
from ...devices import catalog
from ...devices.backend import Backend, Function
from ...devices.tuning.tuner import Tuner
from ...graph.errors import DeviceError, blame
from ...graph.spec import Spec
from ...graph.stream import Node, Port

T = TypeVar("T")
_KEPT_PLANS = 2048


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


class Planner:
    """Remembers segments, which hold compiled code and no memory, for all the runs of a graph."""

    def __init__(self) -> None:
        self._plans: OrderedDict[tuple[object, ...], object] = OrderedDict()
        self._lock = threading.Lock()

    def plan(
        self, stage: Stage, backend: Backend, specs: Mapping[Port, Spec], tuner: Tuner, *, strict: bool
    ) -> list[Segment]:
        registered = tuple(registry.candidates(node.name, backend.kind) for node in stage.nodes)
        key = stage, tuple(specs.values()), strict, registered, backend.affinity
        return self.remembered(key, lambda: _plan(stage, backend, dict(specs), strict, tuner), tuner)

    def remembered(self, key: tuple[object, ...], make: Callable[[], T], tuner: Tuner) -> T:
        with tuner.holding(self._lock):
            key += (tuner.key,)
            if key not in self._plans:
                self._plans[key] = make()
                if len(self._plans) > _KEPT_PLANS:
                    self._plans.popitem(last=False)
            self._plans.move_to_end(key)
            return cast(T, self._plans[key])


def _lower(
    nodes: Sequence[Node], specs: Mapping[Port, Spec], exports: Sequence[Port], backend: Backend
) -> Program:
    return lower(nodes, {port: specs[port] for port in imports(nodes)}, exports, backend.kind, backend.target)


def _obstacle(program: Program, backend: Backend) -> str | None:
    return next(filter(None, map(backend.validate, program.steps)), None)


def move_on(node: Node, home: Backend, reason: str, moved: dict[Node, str], *, strict: bool) -> Backend:
    """The device to try after `home`, which cannot run `node`. `moved` keeps the node's first reason."""
    moved.setdefault(node, f"{home.name} cannot run it: {reason}")
    if strict or (following := catalog.next_after(home)) is None:
        advice = ". Drop strict=True to let it move to another device" if strict else ""
        raise DeviceError(moved[node] + advice)._at(node)
    return following


def plan_whole(stage: Stage, backend: Backend, specs: Mapping[Port, Spec], tuner: Tuner) -> Segment | None:
    """The stage as one segment, if `backend` can run all of it."""
    program = _lower(stage.nodes, specs, list(stage.exports), backend)
    if _obstacle(program, backend) is not None:
        return None
    return _configure(
        backend, stage.nodes, program, {p for p, host in stage.exports.items() if host}, {}, tuner
    )


def _plan(
    stage: Stage, backend: Backend, specs: dict[Port, Spec], strict: bool, tuner: Tuner
) -> list[Segment]:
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
            home = move_on(node, home, reason, moved, strict=strict)
        homes[node] = home
        specs.update({port: view.spec for port, view in alone.outputs.items()})

    segments = []
    for home, members in itertools.groupby(stage.nodes, homes.__getitem__):
        nodes = list(members)
        others = [node for node in stage.nodes if node not in nodes]
        exports = [port for port in dict.fromkeys([*stage.exports, *imports(others)]) if port.node in nodes]
        to_host = {port for port in exports if home is not backend or stage.exports.get(port, True)}
        reasons = {node: moved[node] for node in nodes if node in moved}
        segments.append(_configure(home, nodes, _lower(nodes, specs, exports, home), to_host, reasons, tuner))
    return segments


def _configure(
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
    functions = []
    for step in program.steps:
        try:
            tuned = tuner.tuned(backend, tunables[step]) if step in tunables else None
            functions.append(backend.configure(tuned or step))
        except Exception as error:
            failure = blame((program.covers[step] or nodes)[-1], error, DeviceError)
            raise failure from failure.__cause__
    spans = lifetimes((function.storages for function in functions), set(program.ports))
    affinity = backend.affinity if all(function.takes_offsets for function in functions) else "buffer"
    memory = backend.create_memory_manager(affinity).plan(spans)
    notes = {step: each.note for step, each in tunables.items()}
    return Segment(backend, nodes, program, functions, memory, to_host, moved, notes)
