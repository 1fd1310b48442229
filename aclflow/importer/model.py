"""An ONNX model with its constant inputs bound, which runs as aclflow's layers or on ONNX Runtime."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from ..graph.errors import GraphError, brief
from ..graph.limits import TooLarge, check_size, folding
from ..graph.records import DType
from ..ir.arithmetic import HALF
from ..ir.expr import FLOAT
from ..ir.network import Shape, Symbol, constant
from ..ir.operations import Fallback
from ..layers import formulas
from .body import Body
from .bounded import Bounded, shape_of, stored
from .loaded import LoadedModel
from .metadata import Metadata
from .onnx_runtime import OnnxRuntime
from .probe import SupportProbe
from .provenance import ValueKind, kinds_of, selects_boxes
from .rows import trace_rows
from .sessions import CPU_ONLY, Provider, checked_providers
from .signature import declared as declared_as
from .state import StateInput, state_inputs
from .tracing import Tracer

_PROBE_SIDES = (224, 640, 32, 256)
_FLOATS: dict[int, DType] = {onnx.TensorProto.FLOAT: FLOAT, onnx.TensorProto.FLOAT16: HALF}


class Model:
    """One use of a loaded ONNX model.

    `inputs` are the inputs that streams supply, and `fixed` holds the values of the others. The inputs named in
    `stacked` are declared with a batch of 1, but accept any number of rows. `states` are the inputs to which
    outputs are fed back. Where they are passed, they follow the other inputs, and their next values the outputs.

    `bounded` has the positions of the outputs whose length depends on the data, once `fallback` has found them. They
    are given with spare rows, and their true shapes follow the model's own outputs.
    """

    def __init__(self, loaded: LoadedModel, *, float16: bool = False) -> None:
        self._loaded, self._bytes, self.float16 = loaded, loaded.nbytes, float16
        self.inputs = list(loaded.inputs)
        self.fixed: dict[str, Symbol] = {}
        self.stacked: set[str] = set()
        self.pads_rows = False
        self.bounded: Sequence[int] = ()
        self.states: list[StateInput] = []

    @property
    def path(self) -> Path:
        """The local ONNX file."""
        return self._loaded.path

    @property
    def proto(self) -> onnx.ModelProto:
        return self._loaded.proto

    @property
    def body(self) -> Body:
        return self._loaded.body

    @property
    def metadata(self) -> Metadata:
        return self._loaded.metadata

    @property
    def selects_boxes(self) -> bool:
        """Whether the graph holds a top-k or a non-maximum suppression."""
        return selects_boxes(self.body)

    def is_selected(self, output: str) -> bool:
        """Returns whether an output comes straight from a top-k."""
        return any(node.operator == "TopK" and output in node.outputs for node in self.body.nodes)

    def gives_floats(self, output: str) -> bool:
        """Returns whether an output is a tensor of floating-point numbers."""
        stated = declared_as(self.proto.graph.output[list(self.body.outputs).index(output)])
        return stated is not None and stated.dtype.kind == "f"

    def gives_probabilities(self, output: str) -> bool:
        """Returns whether every value of an output comes from a sigmoid or a softmax."""
        return kinds_of(self.body, output) == [ValueKind.PROBABILITY]

    def ends_in_convolutions(self, output: str) -> bool:
        """Returns whether every value of an output comes straight from a convolution."""
        return kinds_of(self.body, output) == [ValueKind.CONVOLUTION]

    def ends_in_probabilities(self, output: str, axis: int) -> bool:
        """Returns whether an output is, along `axis`, some computed values and then only probabilities."""
        return kinds_of(self.body, output, axis) == [ValueKind.ARITHMETIC, ValueKind.PROBABILITY]

    def has_filler_before_probabilities(self, output: str, axis: int) -> bool:
        """Returns whether an output is, along `axis`, computed values, others such as a constant, and probabilities."""
        kinds = [ValueKind.ARITHMETIC, ValueKind.UNKNOWN, ValueKind.PROBABILITY]
        return kinds_of(self.body, output, axis) == kinds

    def has_values_after_probabilities(self, output: str, axis: int) -> bool:
        """Returns whether an output has, along `axis`, probabilities between its first values and some others."""
        return ValueKind.PROBABILITY in kinds_of(self.body, output, axis)[1:-1]

    def output_shapes(self, *inputs: Symbol) -> dict[str, Shape]:
        """Returns the shape of each output for inputs like these, even where the file leaves sides open."""
        inputs = (*inputs, *self._first_states())
        self._scope(inputs)
        stated = [declared_as(each) for each in self.proto.graph.output]
        if all(each.is_fixed for each in self.inputs) and all(each and each.is_fixed for each in stated):
            shapes = [each.example(1).shape for each in stated if each]
        else:
            try:
                shapes = [each.shape for each in self._trace(inputs)]
            except GraphError:  # aclflow's layers cannot run it, so ONNX Runtime will
                run = self._runtime().fallback(()).start(1)
                shapes = [np.shape(each) for each in run(*(np.zeros(e.shape, e.dtype) for e in inputs))]
        return dict(zip(self.body.outputs, shapes, strict=False))

    def check_count(self, count: int) -> None:
        """Raises a `GraphError` unless the model takes `count` inputs."""
        if count != len(self.inputs):
            listed = "".join(f"; {brief(each.name)} is {each}" for each in self.inputs)
            plural = "s" * (len(self.inputs) != 1)
            besides = " besides those in state" * bool(self.states)
            raise GraphError(
                f"the model takes {len(self.inputs)} input{plural}{besides}, not {count}{listed}"
            )

    def feed_back(self, state: object, initial: object) -> None:
        """Takes out of `inputs` those that a user's `state` feeds from outputs. `initial` has first values by name."""
        self.states = state_inputs(self.inputs, self._loaded.outputs, state, initial)
        self.inputs = [
            each for each in self.inputs if all(each is not other.declared for other in self.states)
        ]

    def _first_states(self) -> list[Symbol]:
        return [Symbol(each.initial.shape, each.initial.dtype) for each in self.states]

    def fix(self, values: Mapping[int, object]) -> None:
        """Binds the inputs at the given positions to constant values."""
        for position, value in values.items():
            array = self.inputs[position].converted(value)
            self.fixed[self.inputs[position].name] = replace(constant(array), is_private=True)
            self._bytes += array.nbytes
        self.inputs = [each for each in self.inputs if each.name not in self.fixed]

    def stack(self, positions: Collection[int], *, as_tiles: bool = False) -> None:
        """Lets the inputs at these positions take any number of rows, if they are declared with a batch of 1.

        With `as_tiles`, a model that selects a varying number of boxes takes the rows one at a time, whatever its
        batch is, and each row's results are filled with zeros to the length of the longest.
        """
        if as_tiles and positions:
            self.pads_rows = any(
                node.operator in ("NonMaxSuppression", "NonZero") for node in self.body.nodes
            )
        for position, declared in enumerate(self.inputs):
            if position in positions and declared.sides and (declared.sides[0] == 1 or self.pads_rows):
                self.stacked.add(declared.name)
                self.inputs[position] = replace(declared, sides=("rows", *declared.sides[1:]))

    def _scope(self, inputs: Sequence[Symbol]) -> dict[str, Symbol]:
        scope = dict(self.fixed)
        for declared, symbol in zip(
            [*self.inputs, *(each.declared for each in self.states)], inputs, strict=True
        ):
            if declared.takes_number(symbol.shape, symbol.dtype) and symbol.dtype != declared.dtype:
                symbol = formulas.number_as(symbol, declared.dtype)
            declared.check(symbol.shape, symbol.dtype)
            scope[declared.name] = symbol
        return scope

    def _trace(self, inputs: Sequence[Symbol]) -> list[Symbol]:
        scope = self._scope(inputs)
        with folding(self._bytes):
            if self.stacked:
                return trace_rows(self.body, scope, self.stacked, float16=self.float16)
            return Tracer(float16=self.float16).results(self.body, scope)

    def define(self, *inputs: Symbol) -> list[Symbol]:
        """Applies the model's layers to `inputs`, and returns its outputs."""
        results, outputs = self._trace(inputs), []
        for position, (result, declared) in enumerate(zip(results, self.proto.graph.output, strict=True)):
            if isinstance(result, Bounded) and position not in self.bounded:
                raise GraphError(
                    f"for inputs of this size, the length of its output {brief(declared.name)} depends on the data; "
                    'run it with providers="CPUExecutionProvider"'
                )
            dtype = _FLOATS.get(declared.type.tensor_type.elem_type, result.dtype)
            outputs.append(
                formulas.as_type(stored(result), dtype if result.dtype.kind == "f" else result.dtype)
            )
        outputs += [stored(shape_of(results[position], np.int32)) for position in self.bounded]
        for state in self.states:
            outputs.append(result := outputs[self.body.outputs.index(state.output)])
            state.check_result(result.shape, result.dtype)
        return outputs

    def _runtime(self, providers: tuple[Provider, ...] = CPU_ONLY) -> OnnxRuntime:
        return OnnxRuntime(
            self._loaded,
            providers,
            self.inputs,
            self.fixed,
            self.stacked,
            self.states,
            self.bounded,
            self.pads_rows,
        )

    def on_providers(self, providers: object) -> Fallback:
        """Returns the way to run the model on the execution providers that a user has given."""
        return self._runtime(checked_providers(providers)).required()

    def fallback(self, known: Sequence[Symbol | None], *, reads_crops: bool = False) -> Fallback:
        """Returns the fallback to ONNX Runtime, with a list of what aclflow lacks to run the model.

        `known` has a symbol for each input whose shape is already certain, and None for the others. Several usual
        sizes are tried for those.
        """
        pairs = [(d, None if d.name in self.stacked else s) for d, s in zip(self.inputs, known, strict=True)]
        certain = all(symbol is not None or declared.is_fixed for declared, symbol in pairs)
        runtime = self._runtime()
        for each in self.states:
            if (
                not each.initial.size
                or each.initial.dtype.kind not in "biuf"
                or each.initial.dtype == np.uint64
            ):
                return runtime.fallback(
                    [f"state that starts as {each.initial.dtype} of shape {each.initial.shape}"]
                )
        probes: list[tuple[SupportProbe, list[Symbol]]] = []
        for length in _PROBE_SIDES[: 1 if certain else None]:
            examples = [symbol or declared.example(length) for declared, symbol in pairs]
            examples += self._first_states()
            try:
                probes.append((self._probe(examples), examples))
            except TooLarge:
                if not probes and (certain or length == _PROBE_SIDES[-1]):
                    raise
            if probes and not probes[-1][0].failures:
                break
        best = min((probe for probe, _ in probes), key=lambda each: len(each.failures))
        if best.failures and not best.missing:
            last, examples = probes[-1]
            node, failure = last.failures[0]
            if runtime.runs(examples):  # the model is valid, so the failure is aclflow's
                return runtime.fallback([f"{node.operator} as it is here ({failure})"])
            if certain:
                raise failure
        if best.missing or not best.bounded:
            return runtime.fallback(list(best.missing))
        fed_back = {self.body.outputs.index(each.output) for each in self.states}
        if reads_crops or not fed_back.isdisjoint(best.bounded):
            return runtime.fallback(["state or results for crops whose length depends on the data"])
        self.bounded = best.bounded
        return self._runtime().fallback(())

    def _probe(self, inputs: Sequence[Symbol]) -> SupportProbe:
        for each in inputs:
            check_size(each.shape, each.dtype)
        with folding(self._bytes):
            return SupportProbe(self.body, self._scope(inputs), float16=self.float16)
