"""Uses ONNX's own definitions for operators that have no translation: their function bodies and shape inference."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import onnx
from onnx import helper, numpy_helper

from ..graph.limits import check_size
from ..ir.network import Symbol
from .body import Body, attributes_of, bodies_of, opsets_of, read_nodes, schema_of
from .table import Missing, OnnxNode, data_type

_SHAPE_SIZE = 64  # larger constants say nothing of shapes


@dataclass(frozen=True)
class OnnxFunction:
    """The definition of an operator in terms of other operators. `inputs` are its parameters' names."""

    inputs: Sequence[str]
    body: Body


def type_of(symbol: Symbol | None) -> onnx.TypeProto:
    if symbol is None:
        return onnx.TypeProto()
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(symbol.dtype), symbol.shape)


def has_function(node: OnnxNode) -> bool:
    """Returns whether ONNX defines the node's operator in terms of other operators."""
    schema = schema_of(node.proto, node.opset)
    return bool(
        schema and (schema.function_opset_versions or schema.context_dependent_function_opset_versions)
    )


def function_of(node: OnnxNode, inputs: Sequence[Symbol | None]) -> OnnxFunction:
    """Returns the definition of the node's operator for these inputs, or raises `Missing`.

    It is cached on the node.
    """
    key = tuple(each and (each.dtype, each.ndim) for each in inputs)
    if key not in node.expansions:
        proto = _function_proto(node, inputs)
        absent = {name for k, name in enumerate(proto.input) if k >= len(inputs) or inputs[k] is None}
        _bind(proto.node, attributes_of(node.proto, node.opset), absent)
        wanted = [name if node.wants(k) else "" for k, name in enumerate(proto.output)]
        opsets = {"": node.opset} | opsets_of(proto.opset_import)
        node.expansions[key] = OnnxFunction(list(proto.input), read_nodes(proto.node, {}, wanted, opsets))
    function: OnnxFunction = node.expansions[key]
    return function


def _function_proto(node: OnnxNode, inputs: Sequence[Symbol | None]) -> onnx.FunctionProto:
    schema, serialized = schema_of(node.proto, node.opset), b""
    if schema and (versions := schema.context_dependent_function_opset_versions):
        padded = [*inputs, *[None] * (len(node.inputs) - len(inputs))]
        serialized = schema.get_context_dependent_function_with_opset_version(
            _nearest(versions, node.opset),
            node.proto.SerializeToString(),
            [type_of(each).SerializeToString() for each in padded],
        )
    elif schema and (versions := schema.function_opset_versions):
        serialized = schema.get_function_with_opset_version(_nearest(versions, node.opset))
    if not serialized:
        raise Missing
    function: onnx.FunctionProto = onnx.FunctionProto.FromString(serialized)
    return function


def _nearest(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def _bind(
    nodes: Iterable[onnx.NodeProto], given: Mapping[str, onnx.AttributeProto], absent: set[str]
) -> None:
    """Substitutes the caller's attributes into a function's nodes, and removes the inputs that the caller omits."""
    for node in nodes:
        node.input[:] = ["" if name in absent else name for name in node.input]
        for attribute in list(node.attribute):
            name, reference = attribute.name, attribute.ref_attr_name
            if reference in given:
                attribute.CopyFrom(given[reference])
                attribute.name = name
            elif reference:
                node.attribute.remove(attribute)
            else:
                _bind(attribute.g.node, given, absent)


def inferred(node: OnnxNode, scope: Mapping[str, Symbol], any_side: int | None) -> list[Symbol | None]:
    """Returns the node's outputs by ONNX's shape inference, with None for each that it cannot determine.

    `any_side` is used for a length that inference leaves open. The list is empty if inference fails.
    """
    schema = schema_of(node.proto, node.opset)
    if schema is None or bodies_of(node):
        return []
    try:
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
        outputs = [_symbol(types.get(name, onnx.TypeProto()), any_side) for name in node.proto.output]
    except Exception:
        return []
    for each in filter(None, outputs):
        check_size(each.shape, each.dtype)
    return outputs


def _symbol(described: onnx.TypeProto, any_side: int | None) -> Symbol | None:
    tensor = described.tensor_type
    sides = [side.dim_value if side.HasField("dim_value") else any_side for side in tensor.shape.dim]
    shape = tuple(side for side in sides if side is not None and side >= 0)
    known = tensor.HasField("shape") and len(shape) == len(sides)
    return Symbol(shape, data_type(tensor.elem_type)) if known else None
