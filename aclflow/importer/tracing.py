"""Runs a model's nodes on symbols, which turns it into layers for one size of input."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence

import numpy as np

from ..graph.errors import GraphError, blame, brief
from ..graph.network import Symbol
from ..graph.records import DType
from . import operators as operators
from .body import Body, schema_of
from .table import TABLE, Missing, OnnxNode, integers

Scope = ChainMap[str, Symbol]
Inputs = Sequence[Symbol | None]
_ON_DEVICES = set(map(np.dtype, ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "f2", "f4"]))
_IN_CONSTANTS = _ON_DEVICES | {np.dtype(np.float64), np.dtype(np.uint64)}
_OLDEST_OPSET = 7  # before it, broadcasting had other rules


def check_type(dtype: DType, *, is_constant: bool = False) -> None:
    if dtype not in (_IN_CONSTANTS if is_constant else _ON_DEVICES):
        raise Missing(f"on {'strings' if dtype.kind in 'OUS' else dtype}")


def variable_input(node: OnnxNode, position: int) -> Missing:
    schema = schema_of(node.proto, node.opset)
    name = schema.inputs[position].name if schema and position < len(schema.inputs) else position
    return Missing(f"whose input {name} depends on the data")


class Tracer:
    def run(self, body: Body, outer: Mapping[str, Symbol]) -> list[Symbol | None]:
        scope: Scope = ChainMap({}, dict(body.constants), outer)  # type: ignore[arg-type]
        for node in body.nodes:
            results = self.visit(node, scope)
            scope.update({n: s for n, s in zip(node.outputs, results, strict=False) if n and s is not None})
        return [scope.get(name) for name in body.outputs]

    def visit(self, node: OnnxNode, scope: Scope) -> Inputs:
        try:
            return self.outputs(node, scope)
        except Missing as missing:
            raise GraphError(f"{node}: aclflow lacks {node.operator} {missing}".rstrip()) from None
        except Exception as error:
            failure = blame(node, error, GraphError)
            raise GraphError(str(failure)) from failure.__cause__

    def outputs(self, node: OnnxNode, scope: Scope) -> Inputs:
        if unmade := [name for name in node.inputs if name and name not in scope]:
            raise GraphError(f"nothing before it makes its input {brief(unmade[0])}")
        inputs = [scope[name] if name else None for name in node.inputs]
        while inputs and inputs[-1] is None:
            inputs.pop()
        if node.operator == "If":
            [condition] = inputs
            if condition is None or condition.value is None:
                raise variable_input(node, 0)
            return self.run(node["then_branch" if any(integers(condition)) else "else_branch"], scope)
        return self.translate(node, inputs)

    def translate(self, node: OnnxNode, inputs: Inputs) -> Inputs:
        if (entry := TABLE.get(node.operator)) is None:
            raise Missing
        if node.opset < _OLDEST_OPSET and node.get("broadcast") and "axis" in node.attributes:
            raise Missing(f"with the broadcasting of opset {node.opset}")
        for position, symbol in enumerate(inputs):
            if symbol is not None:
                if position in entry.constants and symbol.value is None:
                    raise variable_input(node, position)
                check_type(symbol.dtype, is_constant=symbol.value is not None)
        made = entry.translate(node, *inputs)
        results = [made] if isinstance(made, Symbol) else list(made)
        for number in filter(node.wants, range(len(node.outputs))):
            if number >= len(results) or (symbol := results[number]) is None:
                raise Missing(f"with {number + 1} outputs")
            check_type(symbol.dtype, is_constant=symbol.value is not None)
        return results
