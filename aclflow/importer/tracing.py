"""Runs a model's nodes on symbols, which turns it into layers for one size of input."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from ..graph.errors import GraphError, brief
from ..ir.network import Symbol
from ..layers import formulas
from . import operators as operators
from .body import Body, schema_of
from .definitions import function_of
from .folding import folded
from .table import TABLE, Missing, OnnxNode, OperatorEntry, integers, shown_name

Scope = Mapping[str, Symbol]
Symbols = Sequence[Symbol | None]
_ON_DEVICES = set(map(np.dtype, ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "f2", "f4"]))
_IN_CONSTANTS = _ON_DEVICES | {np.dtype(np.float64), np.dtype(np.uint64)}
# These convert their constants to the type of their other inputs.
_NARROWING_CONSTANTS = {"Concat", "Conv", "ConvTranspose", "Gemm", "MatMul", "Pad"}
_SHOWN_INPUTS = 9
_OLDEST_OPSET = 7  # before it, broadcasting had other rules


class UnsupportedNode(GraphError):
    """Raised for a valid node that aclflow cannot run.

    `what` names the operator, followed by the feature if only that feature is unsupported.
    """

    def __init__(self, node: OnnxNode, missing: Missing) -> None:
        self.what = f"{shown_name(node.operator)} {missing}".rstrip()
        super().__init__(f"{node}: aclflow lacks {self.what}")


def check_type(symbol: Symbol, *, on_device: bool = False) -> None:
    """Raises `Missing` for an unsupported element type. Constants may have more types, unless `on_device` is set."""
    if symbol.dtype not in (_ON_DEVICES if on_device or symbol.value is None else _IN_CONSTANTS):
        raise Missing(f"on {'strings' if symbol.dtype.kind in 'OUS' else symbol.dtype}")


def _exceeds_float16(symbol: Symbol | None) -> bool:
    """Returns whether `symbol` is a float32 constant with a finite value that float16 cannot hold."""
    if symbol is None or symbol.value is None or symbol.dtype != np.float32:
        return False
    largest = symbol.derive(
        "largest finite", lambda array: np.abs(array).max(initial=0, where=np.isfinite(array))
    )
    return bool(np.asarray(largest.value) > np.finfo(np.float16).max)


def _variable_input(node: OnnxNode, position: int) -> Missing:
    schema = schema_of(node.proto, node.opset)
    name = schema.inputs[position].name if schema and position < len(schema.inputs) else position
    return Missing(f"whose input {name} depends on the data")


@contextmanager
def wrapping_node_errors(node: OnnxNode, scope: Scope) -> Iterator[None]:
    """Turns any exception from the block into a `GraphError` that names the node."""
    try:
        yield
    except Missing as missing:
        raise UnsupportedNode(node, missing) from None
    except UnsupportedNode:
        raise
    except GraphError as error:
        raise type(error)(f"{node}: {error}") from error.__cause__
    except Exception as error:
        given = " and ".join(str(scope[name]) for name in node.inputs[:_SHOWN_INPUTS] if name in scope)
        raise GraphError(f"{node} cannot take {given}: {error}") from error


def nested_scope(inner: Scope, outer: Scope) -> ChainMap[str, Symbol]:
    """Returns a scope that falls back on `outer`. Copying `outer` for each branch would take quadratic time."""
    return ChainMap(dict(inner), outer)  # type: ignore[arg-type]


class Tracer:
    """Translates a model's nodes into layers, by running them in order on symbols.

    With `float16`, the float32 tensors between nodes are stored as float16. A node whose constants float16 cannot hold
    is computed in float32.
    """

    def __init__(self, *, float16: bool = False) -> None:
        self._float16 = float16

    def results(self, body: Body, inputs: Scope) -> list[Symbol]:
        """Returns the outputs of a whole model, in the types in which they are stored."""
        stored = {name: self._stored(each) for name, each in inputs.items()}
        return [each for each in self.run(body, stored) if each is not None]

    def _stored(self, symbol: Symbol) -> Symbol:
        narrows = self._float16 and symbol.value is None and symbol.dtype == np.float32
        return formulas.cast(symbol, dtype=np.float16) if narrows else symbol

    def run(self, body: Body, outer: Scope) -> Symbols:
        """Returns the outputs of a graph, branch or function, which reads its inputs from the `outer` scope."""
        scope = nested_scope(body.constants, outer)
        for node in body.nodes:
            for name, symbol in zip(node.outputs, self.visit(node, scope), strict=False):
                if name and symbol is not None:
                    scope[name] = self._stored(symbol)
        return [scope.get(name) for name in body.outputs]

    def visit(self, node: OnnxNode, scope: Scope) -> Symbols:
        """Returns the outputs of one node. Subclasses override it to observe or alter the trace."""
        with wrapping_node_errors(node, scope):
            return self._outputs(node, scope)

    def _outputs(self, node: OnnxNode, scope: Scope) -> Symbols:
        if unmade := [name for name in node.inputs if name and name not in scope]:
            raise GraphError(f"nothing before it makes its input {brief(unmade[0])}")
        inputs = [scope[name] if name else None for name in node.inputs]
        while inputs and inputs[-1] is None:
            inputs.pop()
        if node.operator == "If":
            [condition] = inputs
            if condition is None or condition.value is None:
                raise _variable_input(node, 0)
            return self.run(node["then_branch" if any(integers(condition)) else "else_branch"], scope)
        if self._float16 and node.operator in _NARROWING_CONSTANTS and any(map(_exceeds_float16, inputs)):
            inputs = [each and formulas.widened(each) for each in inputs]
        try:
            entry = TABLE.get(node.operator)
            return _expanded(node, inputs) if entry is None else _translated(node, entry, inputs)
        except Missing:
            if (results := folded(node, inputs)) is None:
                raise
            return results


def _translated(node: OnnxNode, entry: OperatorEntry, inputs: Symbols) -> Symbols:
    if node.opset < _OLDEST_OPSET and node.get("broadcast") and "axis" in node.attributes:
        raise Missing(f"with the broadcasting of opset {node.opset}")
    for position, symbol in enumerate(inputs):
        if symbol is not None:
            if position in entry.constants and symbol.value is None:
                raise _variable_input(node, position)
            check_type(symbol)
    made = entry.translate(node, *inputs)
    results = [made] if isinstance(made, Symbol) else list(made)
    for number in filter(node.wants, range(len(node.outputs))):
        if number >= len(results) or (symbol := results[number]) is None:
            raise Missing(f"with {number + 1} outputs")
        check_type(symbol)
    return results


def _expanded(node: OnnxNode, inputs: Symbols) -> Symbols:
    """Returns the outputs of a node that has no translation, by tracing ONNX's definition of its operator."""
    function = function_of(node, inputs)
    scope = {name: each for name, each in zip(function.inputs, inputs, strict=False) if each is not None}
    try:
        return Tracer().run(function.body, scope)
    except UnsupportedNode as unsupported:
        raise Missing(f"(for want of {unsupported.what})") from None
