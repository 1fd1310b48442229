"""A model with its constant inputs: a definition for the devices, and the same for ONNX Runtime."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from ..graph.errors import GraphError, brief
from ..graph.network import Symbol, constant
from ..graph.operations import Fallback
from ..layers import formulas
from .body import opsets_of, read_graph
from .loading import damaged, load
from .onnx_runtime import OnnxRuntime
from .signature import inputs_of
from .survey import survey
from .tracing import Tracer


class Model:
    """`inputs` are those that streams supply, and `fixed` are the others."""

    def __init__(self, path: Path, *, float16: bool = False) -> None:
        self.proto, self.float16 = load(path), float16
        self.inputs = inputs_of(self.proto.graph)
        self.fixed: dict[str, Symbol] = {}
        try:
            self.body = read_graph(self.proto.graph, opsets_of(self.proto.opset_import))
        except Exception as error:
            raise damaged(path, error) from error

    def check_count(self, count: int) -> None:
        if count != len(self.inputs):
            listed = "".join(f"; {brief(each.name)} is {each}" for each in self.inputs)
            plural = "s" * (len(self.inputs) != 1)
            raise GraphError(f"the model takes {len(self.inputs)} input{plural}, not {count}{listed}")

    def fix(self, values: Mapping[int, object]) -> None:
        """Make constants of the inputs at some positions."""
        for position, value in values.items():
            self.fixed[self.inputs[position].name] = constant(self.inputs[position].converted(value))
        self.inputs = [each for each in self.inputs if each.name not in self.fixed]

    def _scope(self, inputs: Sequence[Symbol]) -> dict[str, Symbol]:
        scope = dict(self.fixed)
        for declared, symbol in zip(self.inputs, inputs, strict=True):
            if declared.takes_number(symbol.shape, symbol.dtype) and symbol.dtype != declared.dtype:
                symbol = formulas.cast(symbol, dtype=declared.dtype)
            declared.check(symbol.shape, symbol.dtype)
            scope[declared.name] = symbol
        return scope

    def define(self, *inputs: Symbol) -> list[Symbol]:
        return [each for each in Tracer().run(self.body, self._scope(inputs)) if each is not None]

    def fallback(self, known: Sequence[Symbol | None]) -> Fallback:
        """`known` has those of the inputs whose shapes are certain already."""
        trial = [
            s or Symbol(tuple(1 if isinstance(e, str) else e for e in d.sides or ()), d.dtype)
            for d, s in zip(self.inputs, known, strict=True)
        ]
        missing = survey(self.body, self._scope(trial))
        return OnnxRuntime(self.proto, self.inputs, self.fixed).fallback(missing)
