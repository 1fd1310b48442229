"""Runs a model's nodes on symbols, which turns it into layers for one size of input."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from ..graph.errors import GraphError, brief
from ..ir.network import Symbol
from ..layers import formulas
from . import operators as operators
from .body import Body
from .bounded import Bounded, Tabulated, either, stored, varies
from .bounded_rules import translated_with_bounds
from .definitions import function_of
from .folding import folded
from .precision import nodes_for_boxes
from .table import TABLE, Missing, OnnxNode, integers, shown_name
from .translation import Symbols, translated, variable_input

Scope = Mapping[str, Symbol]
# These convert their constants to the type of their other inputs.
_NARROWING_CONSTANTS = {"Concat", "Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul", "Pad"}
_NARROWING_CONSTANTS |= {"Scatter", "ScatterElements", "ScatterND", "TensorScatter"}
_SHOWN_INPUTS = 9


class UnsupportedNode(GraphError):
    """Raised for a valid node that aclflow cannot run.

    `what` names the operator, followed by the feature if only that feature is unsupported.
    """

    def __init__(self, node: OnnxNode, missing: Missing) -> None:
        self.what = f"{shown_name(node.operator)} {missing}".rstrip()
        super().__init__(f"{node}: aclflow lacks {self.what}")


def _exceeds_float16(symbol: Symbol | None) -> bool:
    """Returns whether `symbol` is a float32 constant with a finite value that float16 cannot hold."""
    if symbol is None or symbol.value is None or symbol.dtype != np.float32:
        return False
    largest = symbol.derive(
        "largest finite", lambda array: np.abs(array).max(initial=0, where=np.isfinite(array))
    )
    return bool(np.asarray(largest.value) > np.finfo(np.float16).max)


def _with_infinities(symbol: Symbol | None) -> Symbol | None:
    """Returns a constant with infinity in place of the greatest float32, and any other symbol as it is.

    Models add that number where they mean infinity, as RT-DETR does for the anchors that it rules out.
    """
    if symbol is None or not _exceeds_float16(symbol):
        return symbol
    greatest = np.finfo(np.float32).max
    return symbol.derive(
        "with infinities", lambda array: np.where(array == greatest, np.float32(np.inf), array)
    )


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
    is computed in float32, and so are the boxes of a NonMaxSuppression. Bounded tensors stay in float32 too, since
    their spare rows must not be checked for overflow.
    """

    def __init__(self, *, float16: bool = False) -> None:
        self._float16 = float16
        self._unrounded: dict[Symbol, Symbol] = {}

    def results(self, body: Body, inputs: Scope) -> list[Symbol]:
        """Returns the outputs of a whole model, in the types in which they are stored. Some may be `Bounded`."""
        results = self.run(body, {name: self._stored(each) for name, each in inputs.items()})
        return [each if isinstance(each, Bounded) else stored(each) for each in results if each is not None]

    def _stored(self, symbol: Symbol) -> Symbol:
        if not self._float16 or symbol.value is not None or symbol.dtype != np.float32 or varies(symbol):
            return symbol
        rounded = formulas.cast(symbol, dtype=np.float16)
        self._unrounded[rounded] = symbol
        return rounded

    def _in_float32(self, node: OnnxNode, scope: Scope) -> Scope:
        """Returns a scope in which the node's inputs are not float16."""
        given = {name: scope[name] for name in node.inputs if name in scope and not varies(scope[name])}
        return nested_scope(
            {k: self._unrounded.get(e) or formulas.widened(e) for k, e in given.items()}, scope
        )

    def run(self, body: Body, outer: Scope) -> Symbols:
        """Returns the outputs of a graph, branch or function, which reads its inputs from the `outer` scope."""
        scope = nested_scope(body.constants, outer)
        precise = nodes_for_boxes(body) if self._float16 else set()
        for node in body.nodes:
            widens = node in precise or (
                self._float16 and any(varies(scope.get(name)) for name in node.inputs)
            )
            made = self.visit(node, self._in_float32(node, scope) if widens else scope)
            for name, symbol in zip(node.outputs, made, strict=False):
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
            return self._branch(node, scope, *inputs)
        if node.operator in TABLE and any(map(varies, inputs)):
            return translated_with_bounds(node, inputs)
        if self._float16 and node.operator in _NARROWING_CONSTANTS and any(map(_exceeds_float16, inputs)):
            inputs = [each and formulas.widened(each) for each in inputs]
        if self._float16 and node.operator == "Add":
            inputs = [_with_infinities(each) for each in inputs]
        try:
            return translated(node, inputs) if node.operator in TABLE else _expanded(node, inputs)
        except Missing:
            if (results := folded(node, inputs)) is None:
                raise
            return results

    def _branch(self, node: OnnxNode, scope: Scope, condition: Symbol | None) -> Symbols:
        """Returns the outputs of an If."""
        if isinstance(condition, Tabulated):
            pairs = zip(
                self.run(node["then_branch"], scope), self.run(node["else_branch"], scope), strict=True
            )
            return [first and second and either(condition, first, second) for first, second in pairs]
        if condition is None or condition.value is None:
            raise variable_input(node, 0)
        return self.run(node["then_branch" if any(integers(condition)) else "else_branch"], scope)


def _expanded(node: OnnxNode, inputs: Symbols) -> Symbols:
    """Returns the outputs of a node that has no translation, by tracing ONNX's definition of its operator."""
    function = function_of(node, inputs)
    scope = {name: each for name, each in zip(function.inputs, inputs, strict=False) if each is not None}
    try:
        return Tracer().run(function.body, scope)
    except UnsupportedNode as unsupported:
        raise Missing(f"(for want of {unsupported.what})") from None
