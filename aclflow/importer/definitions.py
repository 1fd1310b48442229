"""ONNX's own definitions of operators that have no translation: as other operators, or in NumPy."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper

from ..graph.network import Symbol, constant
from .body import Body, attributes_of, bodies_of, opsets_of, read_nodes, schema_of
from .table import Missing, OnnxNode

_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")


@dataclass(frozen=True)
class Function:
    inputs: Sequence[str]
    body: Body


def type_of(symbol: Symbol | None) -> onnx.TypeProto:
    if symbol is None:
        return onnx.TypeProto()
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(symbol.dtype), symbol.shape)


def has_function(node: OnnxNode) -> bool:
    schema = schema_of(node.proto, node.opset)
    return bool(
        schema and (schema.function_opset_versions or schema.context_dependent_function_opset_versions)
    )


def function_of(node: OnnxNode, inputs: Sequence[Symbol | None]) -> Function:
    key = tuple(each and (each.dtype, each.ndim) for each in inputs)
    if key not in node.expansions:
        proto = _function_proto(node, inputs)
        absent = {name for k, name in enumerate(proto.input) if k >= len(inputs) or inputs[k] is None}
        _bind(proto.node, attributes_of(node.proto, node.opset), absent)
        wanted = [name if node.wants(k) else "" for k, name in enumerate(proto.output)]
        opsets = {"": node.opset} | opsets_of(proto.opset_import)
        node.expansions[key] = Function(list(proto.input), read_nodes(proto.node, {}, wanted, opsets))
    function: Function = node.expansions[key]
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
    """Put the caller's attributes in a function's nodes, and take out the inputs that it leaves out."""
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


def folded(node: OnnxNode, inputs: Sequence[Symbol | None]) -> list[Symbol] | None:
    """The outputs by ONNX's reference implementation, if the inputs are constants and it has one."""
    given = {name: each for name, each in zip(node.inputs, inputs, strict=False) if each is not None}
    fixed = given and all(each.value is not None for each in given.values())
    if not fixed or node.operator.startswith(_RANDOM) or bodies_of(node):
        return None
    from onnx.reference import ReferenceEvaluator

    memory, key = (
        max(given.values(), key=lambda each: each.size).derived,
        (node, *map(_identity, given.values())),
    )
    if not isinstance(results := memory.get(key), list):
        try:
            with np.errstate(all="ignore"):
                evaluator = ReferenceEvaluator(node.proto, opsets={node.proto.domain: node.opset})
                arrays = evaluator.run(None, {name: each.value for name, each in given.items()})
        except Exception:
            return None
        if not all(isinstance(each, np.ndarray | np.generic) for each in arrays):
            return None
        results = memory[key] = [constant(each) for each in arrays]
    return results


def _identity(symbol: Symbol) -> object:
    return symbol if symbol.size > 16 else (symbol.shape, symbol.dtype, np.asarray(symbol.value).tobytes())
