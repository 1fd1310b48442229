"""Finds all that aclflow lacks to run a model, before any frame is seen."""

from __future__ import annotations

import contextlib

import onnx
from onnx import helper, numpy_helper

from ..graph.errors import GraphError
from ..graph.network import Symbol
from .body import Body, bodies_of, schema_of
from .definitions import has_function, type_of
from .table import TABLE, Missing, OnnxNode, data_type, printable
from .tracing import Lack, Scope, Symbols, Tracer, check_type

_ANY_SIDE = 4  # stands for a length that depends on the data
_SHAPE_SIZE = 64  # larger constants say nothing of shapes


class Survey(Tracer):
    """A trace that goes on past what it cannot do. `failures` are the nodes that did not take their inputs."""

    def __init__(self, body: Body, inputs: Scope, *, float16: bool) -> None:
        super().__init__(float16=float16)
        self.missing: dict[str, None] = {}
        self.failures: list[tuple[OnnxNode, GraphError]] = []
        results = self.results(body, inputs)
        for symbol in () if self.missing or self.failures else results:
            if not symbol.size:
                self.missing["empty results"] = None
            try:
                check_type(symbol, on_device=True)
            except Missing:
                self.missing[f"results of {symbol.dtype}"] = None

    def visit(self, node: OnnxNode, scope: Scope) -> Symbols:
        if all(name in scope for name in node.inputs if name):
            try:
                return super().visit(node, scope)
            except Lack as lack:
                self.missing[lack.what] = None
            except GraphError as error:
                self.failures.append((node, error))
        else:
            self._look_up(node)
        for body in bodies_of(node):
            self.run(body, scope)
        return _inferred(node, scope)

    def _look_up(self, node: OnnxNode) -> None:
        """Without the shapes of its inputs, only a node's name can be judged."""
        if node.operator not in TABLE and node.operator != "If" and not has_function(node):
            self.missing[printable(node.operator)] = None


def _inferred(node: OnnxNode, scope: Scope) -> Symbols:
    """The outputs by ONNX's rules, so that the nodes after this one can be judged too."""
    schema = schema_of(node.proto, node.opset)
    if schema is not None and not bodies_of(node):
        with contextlib.suppress(Exception):
            inputs = {name: scope[name] for name in node.inputs if name}
            values = {
                name: numpy_helper.from_array(each.value, name)
                for name, each in inputs.items()
                if each.value is not None and each.size <= _SHAPE_SIZE
            }
            types = onnx.shape_inference.infer_node_outputs(
                schema,
                node.proto,
                {name: type_of(each) for name, each in inputs.items()},
                values,
                opset_imports=[helper.make_opsetid(node.proto.domain, node.opset)],
            )
            return [_symbol(types[name].tensor_type) if name in types else None for name in node.outputs]
    return []


def _symbol(tensor: onnx.TypeProto.Tensor) -> Symbol | None:
    if not tensor.HasField("shape"):
        return None
    return Symbol(
        tuple(side.dim_value or _ANY_SIDE for side in tensor.shape.dim), data_type(tensor.elem_type)
    )
