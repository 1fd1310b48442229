"""Runs the definitions of some network nodes on symbols, and lowers the result for a number of frames."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial

import numpy as np

from ...graph.errors import GraphError, wrapping_errors
from ...graph.records import DType
from ...graph.spec import Spec, describe, plain_spec
from ...graph.stream import Node, Port, Stream
from ...ir.network import Application, Mover, Placed, Shape, Symbol, next_serial
from ...ir.operations import Network, feedback_ports
from ...ir.routine import Routine, Target
from ...ir.settings import Table
from ...ir.tensor import Storage
from ..choices import Tunable
from .batch import batch_copies
from .host_steps import HostSteps
from .layout import TensorAliases
from .overflow import OverflowCheck, masks
from .passes import fused, ordered
from .ranges import RangeAnalysis
from .work import flat_spec, frame_step, tunable


def input_symbol(spec: Spec) -> Symbol:
    if spec.records or spec.decoded:
        advice = "" if spec.records else "; make one with n.to_tensor or n.letterbox"
        raise GraphError(f"a network takes tensors, not {spec}{advice}")
    return Symbol(spec.shape, spec.dtype)


def output_spec(symbol: Symbol) -> Spec:
    if not symbol.size:
        raise GraphError(f"its result would be empty (shape {symbol.shape})")
    return result_spec(symbol.shape, symbol.dtype)


def result_spec(shape: Shape, dtype: DType) -> Spec:
    """Returns the description of a network's result.

    A first axis of 1, as in scores of shape (1, 1000) or boxes of shape (1, N, 4), means a batch of one and not
    an image that is one pixel high.
    """
    spec = describe(shape, dtype)
    return plain_spec(shape, dtype) if shape[:1] == (1,) else spec


def initial_specs(nodes: Sequence[Node]) -> dict[Port, Spec]:
    """Returns the description of the first value of each state. A state that keeps its shape then needs one plan."""
    return {
        each.before: result_spec(each.initial.shape, each.initial.dtype) for each in feedback_ports(nodes)
    }


@dataclass(eq=False)
class Batch:
    """A network's steps for a batch of `len(members)` frames.

    Each member has one frame's buffer for every input and output. `owners` has the node that each step came from.
    If any step checks for float16's overflow, `overflow_flags` has for each frame the position of the first step at
    fault, counted from 1. It must hold zeros beforehand.
    """

    members: list[dict[Port, Storage]]
    steps: list[Routine] = field(default_factory=list)
    owners: dict[Routine, Node] = field(default_factory=dict)
    tunables: dict[Routine, Tunable[Routine]] = field(default_factory=dict)
    overflow_flags: Storage | None = None


class Net:
    """A network of nodes after constant folding, for inputs of fixed descriptions.

    `specs` describes the streams that the nodes read. `inputs` describes what the device reads. There the results
    of the `host` steps, under ports of their own, replace the numbers that they are computed from.
    """

    def __init__(self, nodes: Sequence[Node], specs: Mapping[Port, Spec], exports: Sequence[Port]) -> None:
        self.nodes, self.specs = nodes, dict(specs)
        self._starts: list[int] = []
        self._symbols: dict[Port, Symbol] = {}
        self.outputs: dict[Port, Spec] = {}
        for node in nodes:
            self._starts.append(next_serial())
            with wrapping_errors(node, GraphError):
                self._define(node, exports)
        results = [self._symbols[port] for port in self.outputs]
        self.ports = {self._symbols[port]: port for port in specs}
        self.host = HostSteps(self.ports, results)
        self.inputs = {p: spec for p, spec in specs.items() if self._symbols[p] not in self.host.only_on_host}
        for number, symbol in enumerate(self.host.results):
            self.ports[symbol] = port = Port(nodes[0], ~number)
            self._symbols[port], self.inputs[port] = symbol, plain_spec(symbol.shape, symbol.dtype)
        self.ranges = RangeAnalysis(results)
        written = ordered(results)
        for step in written:
            if _operation(self.owner(step.serial)).checks_overflow:
                step.layer = step.layer.without_rounding()
        self.layers = len(written)
        self.activation_bytes = sum(s.size * s.dtype.itemsize for step in written for s in step.outputs)
        integers = [s for step in written for s in step.outputs if s.dtype.kind != "f"]
        self._exact = {step.origin for step in ordered(integers)}
        self._results, self._masks = results, masks(results)
        self._layouts: dict[bool, TensorAliases] = {}

    def _define(self, node: Node, exports: Sequence[Port]) -> None:
        states = [each.before for each in feedback_ports([node])]
        for port in (*(stream._port for stream in node.streams), *states):
            if port not in self._symbols:
                self._symbols[port] = input_symbol(self.specs[port])
        operands = [self._symbols[each._port] if isinstance(each, Stream) else each for each in node.operands]
        operands += [self._symbols[port] for port in states]
        for number, symbol in enumerate(_operation(node).results(operands)):
            self._symbols[port := Port(node, number)] = symbol
            if port in exports:
                self.outputs[port] = output_spec(symbol)

    def owner(self, serial: int) -> Node:
        """Returns the node that made the step with this serial number."""
        return self.nodes[bisect.bisect(self._starts, serial) - 1]

    def symbol(self, port: Port) -> Symbol:
        return self._symbols[port]

    def _layout(self, target: Target) -> TensorAliases:
        """Returns the fused steps for this kind of device, and the places of their tensors."""
        has_units = target.matrix_units is not None
        if has_units not in self._layouts:
            results = (_operation(self.nodes[0]).for_matrix_units if has_units else fused)(self._results)
            self._layouts.setdefault(has_units, TensorAliases(ordered(results), results))
        return self._layouts[has_units]

    def _may_overflow(self, step: Application) -> bool:
        return (
            _operation(self.owner(step.origin)).checks_overflow
            and step.origin not in self._masks
            and any(each.dtype == np.float16 for each in step.outputs)
            and not (isinstance(step.layer, Mover) and step.inputs[0].dtype == np.float16)
        )

    def lower(self, target: Target, frames: int, make: Callable[[Tunable[Routine]], Routine]) -> Batch:
        """Returns the steps for a batch of `frames`. `make` builds each step from its tunable variants.

        A single frame is read and written in its own buffers. Several are gathered into one buffer first, and
        scattered at the end.
        """
        aliases, specs = self._layout(target), {**self.inputs, **self.outputs}
        batch = Batch([{port: Storage(spec) for port, spec in specs.items()} for _ in range(frames)])
        boundary = {port: self._symbols[port] for port in self.inputs}
        boundary.update(zip(self.outputs, aliases.outputs, strict=True))
        direct = {root: batch.members[0][port] for port, root in boundary.items() if frames == 1}

        @cache
        def storage(root: Symbol) -> Storage:
            if root.value is not None:
                return _weights(root)
            return direct.get(root) or Storage(flat_spec(frames * frame_step(root), root.dtype))

        def locate(symbol: Symbol) -> tuple[Storage, Placed]:
            root, start = aliases.place(symbol)
            return storage(root), Placed(symbol, start, frame_step(root) if root.value is None else 0)

        def transfers(ports: Mapping[Port, Spec], *, inward: bool) -> list[Routine]:
            return [
                step
                for port in (ports if frames > 1 else ())
                for step in batch_copies(
                    [m[port] for m in batch.members], storage(boundary[port]), target, inward=inward
                )
            ]

        batch.steps += transfers(self.inputs, inward=True)
        flags = Symbol((1,), np.dtype(np.int32))
        for step in aliases.steps:
            owner, check = self.owner(step.origin), None
            if self._may_overflow(step):
                check = OverflowCheck(flags, len(batch.steps) + 1)
                batch.overflow_flags = storage(flags)
            exact, steady = step.origin in self._exact, any(s._padded for s in owner.streams)
            variants = tunable(step, locate, target, frames, exact=exact, steady=steady, check=check)
            with wrapping_errors(owner, GraphError):
                batch.steps.append(make(variants))
            batch.owners[batch.steps[-1]], batch.tunables[batch.steps[-1]] = owner, variants
        batch.steps += transfers(self.outputs, inward=False)
        return batch


def _operation(node: Node) -> Network:
    assert isinstance(node.operation, Network)
    return node.operation


def _weights(symbol: Symbol) -> Storage:
    """Returns the buffer of a constant, which all the plans that read it share."""
    if (storage := symbol.derived.get(Storage)) is None:
        origin = Table((), partial(np.asarray, symbol.value))
        storage = symbol.derived.setdefault(
            Storage, Storage(flat_spec(frame_step(symbol), symbol.dtype), origin)
        )
    assert isinstance(storage, Storage)
    return storage
