"""How large a model will be once its own functions are written out, which can double it at each level."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import onnx

from ..graph.limits import TooLarge

_MAX_NESTING = 100  # as in ONNX's checker


class Extent(NamedTuple):
    """`references` counts the attributes that a function's caller fills in."""

    nodes: int = 0
    bytes: int = 0
    references: int = 0


def _total(extents: Iterable[Extent]) -> Extent:
    return Extent(*map(sum, zip(*extents, strict=True)))


class _Measurer:
    def __init__(self, functions: Iterable[onnx.FunctionProto]) -> None:
        self._functions = {(each.domain, each.name, each.overload): each for each in functions}
        self._known: dict[tuple[str, str, str], tuple[Extent, list[Extent]]] = {}

    def graph(self, graph: onnx.GraphProto, depth: int) -> Extent:
        weights = sum(each.ByteSize() for each in (*graph.initializer, *graph.sparse_initializer) if depth)
        return _total([Extent(bytes=weights), self._nodes(graph.node, depth)])

    def _nodes(self, nodes: Iterable[onnx.NodeProto], depth: int) -> Extent:
        if depth > _MAX_NESTING:
            raise TooLarge(f"the model's functions call themselves, or nest more than {_MAX_NESTING} deep")
        return _total([self._node(node, depth + 1) for node in nodes])

    def _attribute(self, attribute: onnx.AttributeProto, depth: int) -> Extent:
        if attribute.ref_attr_name:
            return Extent(references=1)
        if graphs := [*attribute.graphs, *[attribute.g] * attribute.HasField("g")]:
            return _total([self.graph(each, depth) for each in graphs])
        return Extent(bytes=attribute.ByteSize())

    def _node(self, node: onnx.NodeProto, depth: int) -> Extent:
        attributes = [self._attribute(each, depth) for each in node.attribute]
        own = Extent(
            1, sum(len(name) + 2 for name in (*node.input, *node.output, node.name, node.doc_string))
        )
        if (function := self._functions.get(key := (node.domain, node.op_type, node.overload))) is None:
            return _total([own, *attributes])
        if key not in self._known:
            defaults = [self._attribute(each, depth) for each in function.attribute_proto]
            self._known[key] = self._nodes(function.node, depth), defaults
        body, defaults = self._known[key]
        filled = (body.references * max(column) for column in zip(*attributes, *defaults, strict=True))
        return _total([own, body._replace(references=0), Extent(*filled)])


def extent_of(model: onnx.ModelProto) -> Extent:
    """At most so much, apart from the weights of the main graph."""
    return _Measurer(model.functions).graph(model.graph, 0)
