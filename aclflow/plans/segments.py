"""Compiles the nodes of a stage for one device, and for the descriptions of their inputs."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from ..compiler.choices import Tunable
from ..compiler.kernel import Kernel, Step
from ..compiler.memory import MemoryPlan, lifetimes
from ..compiler.program import Program, lower
from ..compiler.render.step import tunable
from ..compiler.stages import Stage, imports, summarize
from ..devices.backend import Backend, Function
from ..devices.tuning.tuner import Tuner
from ..graph.errors import DeviceError, wrapping_errors
from ..graph.spec import Spec
from ..graph.stream import Node, Port
from ..ir.operations import feedback_ports
from ..ir.settings import Table
from ..ir.tensor import Storage, View

S = TypeVar("S", bound=Step)
_OVERHEAD_BYTES = 1 << 16  # about what the Python objects of one compiled step take


@dataclass(eq=False)
class Code:
    """Compiled steps in the order in which they run, and the layout of their scratch memory."""

    functions: list[Function]
    names: list[str]
    notes: list[str]  # how each step was tuned
    scratch: MemoryPlan

    @cached_property
    def launches(self) -> int:
        return sum(function.launches for function in self.functions)

    @cached_property
    def constants(self) -> list[Storage]:
        """The buffers that are the same for every frame, such as weights."""
        used = dict.fromkeys(storage for function in self.functions for storage in function.storages)
        return [each for each in used if isinstance(each.origin, Table) and not each.origin.params]

    @property
    def overhead_bytes(self) -> int:
        return _OVERHEAD_BYTES * (1 + len(self.functions))


@dataclass(eq=False)
class Segment:
    """Consecutive nodes of a stage, compiled for one device. It holds no memory, so runs can share it.

    A stage is one segment unless some of its nodes had to move, in which case `moved` has the reasons.
    `code` computes one frame. `to_host` has the outputs that something reads on the host.
    """

    backend: Backend
    nodes: Sequence[Node]
    inputs: Mapping[Port, Storage]
    outputs: Mapping[Port, View]
    code: Code
    to_host: Collection[Port]
    moved: Mapping[Node, str]

    @cached_property
    def kept_on_device(self) -> list[Port]:
        """The outputs that a recurrent network writes to the memory of the frame's source, for its next frame."""
        return [each.after for each in feedback_ports(self.nodes) if each.after not in self.to_host]


@dataclass(eq=False)
class PixelSegment(Segment):
    """A segment of vision nodes. It may carry state from frame to frame, and read params."""

    program: Program


def lower_for(
    backend: Backend, nodes: Sequence[Node], specs: Mapping[Port, Spec], exports: Sequence[Port]
) -> Program:
    """Returns the steps with which `backend` would compute `exports`."""
    return lower(nodes, {port: specs[port] for port in imports(nodes)}, exports, backend.kind, backend.target)


def start_pixels(backend: Backend, stage: Stage, specs: Mapping[Port, Spec], tuner: Tuner) -> Program:
    """Returns the steps of a whole stage of vision nodes, and has `backend` start to compile them."""
    program = lower_for(backend, stage.nodes, specs, list(stage.exports))
    precompile(backend, program.steps, tuner)
    return program


def precompile(backend: Backend, steps: Iterable[Step], tuner: Tuner) -> None:
    """Has `backend` start to compile steps in the background, unless that would disturb the timings of tuning."""
    if not tuner.searches:
        backend.precompile(steps)


def first_refusal(backend: Backend, steps: Iterable[S], tuner: Tuner) -> tuple[S, str] | None:
    """Returns the first step that `backend` cannot run and the reason, or None.

    A backend may compile a step to find out, so a run that is ending waits for one step only.
    """
    for step in steps:
        tuner.check()
        if reason := backend.validate(step):
            return step, reason
    return None


def configure(backend: Backend, steps: Iterable[tuple[Step, Node]], tuner: Tuner) -> list[Function]:
    """Compiles each step. A failure names the step's node, and a run that is ending waits for one step only."""
    functions = []
    for step, owner in steps:
        tuner.check()
        with wrapping_errors(owner, DeviceError):
            functions.append(backend.configure(step))
    return functions


def plan_scratch(backend: Backend, functions: Sequence[Function], supplied: set[Storage]) -> MemoryPlan:
    """Lays out all the buffers of `functions` that the runtime has not `supplied`."""
    affinity = backend.affinity if all(function.takes_offsets for function in functions) else "buffer"
    spans = lifetimes((function.storages for function in functions), supplied)
    return backend.create_memory_manager(affinity).plan(spans)


def compile_pixels(
    backend: Backend,
    nodes: Sequence[Node],
    program: Program,
    to_host: Collection[Port],
    moved: Mapping[Node, str],
    tuner: Tuner,
) -> PixelSegment:
    """Tunes and compiles the steps of `program`, all of which `backend` can run."""
    names = {step: summarize(program.covers[step]) or "copy" for step in program.steps}
    tunables: dict[Step, Tunable[Kernel]] = {
        step: tunable(step, names[step], backend.target) for step in program.steps if isinstance(step, Kernel)
    }
    tuner.search(backend, tunables.values())
    tuned = {step: tuner.tuned(backend, each) for step, each in tunables.items()}
    steps = [(tuned.get(step) or step, (program.covers[step] or nodes)[-1]) for step in program.steps]
    functions = configure(backend, steps, tuner)
    notes = [tunables[step].note if step in tunables else "" for step in program.steps]
    code = Code(functions, list(names.values()), notes, plan_scratch(backend, functions, set(program.ports)))
    return PixelSegment(backend, nodes, program.inputs, program.outputs, code, to_host, moved, program)
