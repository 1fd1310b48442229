"""Estimates a model's size once its local functions are inlined, which can double it at each level of nesting."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import onnx

from ..graph.limits import TooLarge

_MAX_NESTING = 100  # as in ONNX's checker


class InlinedSize(NamedTuple):
    """The size of a part of a model. `references` counts the attributes that a function's caller fills in."""

    nodes: int = 0
    bytes: int = 0
    references: int = 0


def _total(sizes: Iterable[InlinedSize]) -> InlinedSize:
    return InlinedSize(*map(sum, zip(*sizes, strict=True)))


class _SizeCounter:
    """Adds up the sizes of nodes without inlining them. Each function's body is measured only once."""

    def __init__(self, functions: Iterable[onnx.FunctionProto]) -> None:
        self._functions = {(each.domain, each.name, each.overload): each for each in functions}
        self._known: dict[tuple[str, str, str], tuple[InlinedSize, list[InlinedSize]]] = {}

    def graph(self, graph: onnx.GraphProto, depth: int) -> InlinedSize:
        weights = sum(each.ByteSize() for each in (*graph.initializer, *graph.sparse_initializer) if depth)
        return _total([InlinedSize(bytes=weights), self._nodes(graph.node, depth)])

    def _nodes(self, nodes: Iterable[onnx.NodeProto], depth: int) -> InlinedSize:
        if depth > _MAX_NESTING:
            raise TooLarge(f"the model's functions call themselves, or nest more than {_MAX_NESTING} deep")
        return _total([self._node(node, depth + 1) for node in nodes])

    def _attribute(self, attribute: onnx.AttributeProto, depth: int) -> InlinedSize:
        if attribute.ref_attr_name:
            return InlinedSize(references=1)
        if graphs := [*attribute.graphs, *[attribute.g] * attribute.HasField("g")]:
            return _total([self.graph(each, depth) for each in graphs])
        return InlinedSize(bytes=attribute.ByteSize())

    def _node(self, node: onnx.NodeProto, depth: int) -> InlinedSize:
        attributes = [self._attribute(each, depth) for each in node.attribute]
        own = InlinedSize(
            1, sum(len(name) + 2 for name in (*node.input, *node.output, node.name, node.doc_string))
        )
        if (function := self._functions.get(key := (node.domain, node.op_type, node.overload))) is None:
            return _total([own, *attributes])
        if key not in self._known:
            defaults = [self._attribute(each, depth) for each in function.attribute_proto]
            self._known[key] = self._nodes(function.node, depth), defaults
        body, defaults = self._known[key]
        filled = (body.references * max(column) for column in zip(*attributes, *defaults, strict=True))
        return _total([own, body._replace(references=0), InlinedSize(*filled)])


def inlined_size(model: onnx.ModelProto) -> InlinedSize:
    """Returns an upper bound on the model's size after inlining, without the weights of the main graph."""
    return _SizeCounter(model.functions).graph(model.graph, 0)
