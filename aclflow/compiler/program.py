"""Runs the definitions of some nodes on symbolic tensors, and lowers the result to a list of steps."""

from __future__ import annotations

import bisect
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..graph.errors import GraphError, wrapping_errors
from ..graph.spec import Spec
from ..graph.stream import Node, Port, Stream
from ..ir.operations import Compute
from ..ir.routine import Routine, Target
from ..ir.settings import Table, is_wide_number
from ..ir.state import State
from ..ir.tensor import Plane, Storage, Tensor, View, serials, stored
from . import registry
from .fuse import fuse
from .hoisting import hoist_numbers
from .in_place import Readers
from .kernel import Kernel, Step
from .reads import reads_of


class Carried(NamedTuple):
    """A state that is carried between frames, and the buffer `after` that receives its next value.

    `key` identifies the state in every program that is compiled for its node. With `in_place`, the old and the
    new value share one buffer.
    """

    key: Hashable
    state: State
    after: Storage
    in_place: bool


@dataclass(eq=False)
class Program:
    """The compiled form of some nodes: steps in order, and the buffers through which the runtime exchanges values.

    `numbers` are the streams of one number for each frame, which the host passes to kernels as arguments.
    `covers` lists the nodes that each step computes. `checks` has the node of each buffer that has a `check`.
    """

    inputs: dict[Port, Storage] = field(default_factory=dict)
    outputs: dict[Port, View] = field(default_factory=dict)
    numbers: set[Port] = field(default_factory=set)
    states: list[Carried] = field(default_factory=list)
    tables: dict[Storage, Table] = field(default_factory=dict)
    checks: dict[Storage, Node] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    covers: dict[Step, list[Node]] = field(default_factory=dict)

    @property
    def ports(self) -> list[Storage]:
        """The buffers that the runtime supplies; all others are scratch."""
        return [
            *self.inputs.values(),
            *(view.storage for view in self.outputs.values()),
            *(storage for carried in self.states for storage in (carried.state.storage, carried.after)),
            *self.tables,
            *self.checks,
        ]


def define(node: Node, tensors: Mapping[Port, Tensor], kind: str, target: Target) -> list[Tensor]:
    """Returns the output tensors of a device node, given the tensors of its streams."""
    operation = node.operation
    assert isinstance(operation, Compute)
    with wrapping_errors(node, GraphError):
        operands = [tensors[item._port] if isinstance(item, Stream) else item for item in node.operands]
        arguments = operation.arguments(operands, target)
        inputs = [argument for argument in arguments if isinstance(argument, Tensor)]
        return registry.substitute(node, kind, target, inputs, operation.results(arguments))


def lower(
    nodes: Sequence[Node], specs: Mapping[Port, Spec], exports: Sequence[Port], kind: str, target: Target
) -> Program:
    """Compiles `nodes` into a program that computes `exports` from inputs described by `specs`."""
    inputs = {port: Storage(spec) for port, spec in specs.items()}
    tensors = {port: stored(storage) for port, storage in inputs.items()}
    starts = []
    for node in nodes:
        starts.append(next(serials))
        for number, tensor in enumerate(define(node, tensors, kind, target)):
            tensors[Port(node, number)] = tensor
    end = next(serials)

    def owner(serial: int) -> Node:
        return nodes[bisect.bisect(starts, serial) - 1]

    program = Program()
    claimed = set(inputs.values())
    for port in exports:
        program.outputs[port] = View(_own_storage(tensors[port], claimed), tensors[port].spec)
    reachable = _Reachable(claimed)
    reachable.visit([view.storage for view in program.outputs.values()])

    program.inputs = {port: storage for port, storage in inputs.items() if storage in reachable.storages}
    program.tables = {each: each.origin for each in reachable.storages if isinstance(each.origin, Table)}
    for storage in reachable.storages:
        if storage.check is not None and isinstance(storage.origin, Routine):
            program.checks[storage] = owner(storage.origin.serial)
    required = {plane for storage in reachable.storages for plane in storage.fill}
    program.steps = fuse(reachable.items, required, target)
    _pass_numbers_as_arguments(program)
    counts: Counter[Node] = Counter()
    readers = Readers(program.steps if reachable.states else ())
    for state, after in sorted(reachable.states, key=lambda pair: pair[0].serial):
        counts[node := owner(state.serial)] += 1
        in_place = readers.update_in_place(state.storage, after, target)
        program.states.append(Carried((node, counts[node]), state, after, in_place))
    for step in program.steps:
        made = [step.serial] if isinstance(step, Routine) else [plane.serial for plane in step.planes]
        covered = [owner(serial) for serial in sorted(made) if starts[0] < serial < end]
        program.covers[step] = list(dict.fromkeys(covered))
    return program


def _pass_numbers_as_arguments(program: Program) -> None:
    """Moves arithmetic on 64-bit numbers to the host, and drops the inputs that no step then reads from memory."""
    numbers = {storage: port for port, storage in program.inputs.items() if is_wide_number(storage.spec)}
    read: set[Storage | None] = set()
    for step in program.steps:
        if isinstance(step, Kernel):
            program.numbers.update(*(each.ports for each in hoist_numbers(step, numbers)))
            read.update(plane.storage for plane in (step.loaded if numbers else ()))
        else:
            read.update(view.storage for view in step.inputs.values())
    for storage in numbers.keys() - read:
        del program.inputs[numbers[storage]]


def _own_storage(tensor: Tensor, claimed: set[Storage]) -> Storage:
    """Returns a buffer of `tensor` that the program uses for no other input, output, table or state."""
    storage = tensor.dense()
    if storage in claimed or isinstance(storage.origin, Table | State):
        storage = tensor.copy_to_storage()
    claimed.add(storage)
    return storage


class _Reachable:
    """The planes, routines, buffers and states that the outputs depend on. Nothing else is computed."""

    def __init__(self, claimed: set[Storage]) -> None:
        self.items: set[Plane | Routine] = set()
        self.storages: dict[Storage, None] = {}
        self.states: list[tuple[State, Storage]] = []
        self._claimed = claimed

    def visit(self, roots: Sequence[Storage]) -> None:
        stack: list[Storage | Plane | Routine] = list(roots)
        while stack:
            item = stack.pop()
            if isinstance(item, Storage):
                if item not in self.storages:
                    self.storages[item] = None
                    stack += self._dependencies(item)
            elif item not in self.items:
                self.items.add(item)
                if isinstance(item, Routine):
                    stack += [view.storage for view in (*item.inputs.values(), *item.outputs.values())]
                elif item.exprs:
                    stack += reads_of(item)
                elif item.storage is not None:
                    stack.append(item.storage)

    def _dependencies(self, storage: Storage) -> list[Storage | Plane | Routine]:
        dependencies: list[Storage | Plane | Routine] = list(storage.fill)
        if isinstance(storage.origin, Routine):
            dependencies.append(storage.origin)
        elif isinstance(storage.origin, State):
            after = _own_storage(storage.origin.after, self._claimed)
            self.states.append((storage.origin, after))
            dependencies.append(after)
        return dependencies
