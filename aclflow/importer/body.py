"""An ONNX graph as plain data, with its tensors as constant symbols."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, numpy_helper

from ..graph.limits import check_size
from ..graph.records import Array
from ..ir.network import Symbol, constant
from .table import TABLE, OnnxNode

Opsets = Mapping[str, int]


@dataclass(eq=False)
class Body:
    """The nodes of an ONNX graph, branch or function.

    `nodes` holds only those that `outputs` depend on. `reads` are the names that it takes from an outer scope.
    """

    nodes: Sequence[OnnxNode]
    constants: Mapping[str, Symbol]
    outputs: Sequence[str]
    reads: set[str]


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(each.domain): each.version for each in imports}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def schema_of(node: onnx.NodeProto, opset: int) -> Any:
    """Returns the node's `OpSchema`, or None if ONNX has none. The type is `Any` since its stubs are incomplete."""
    try:
        return onnx.defs.get_schema(node.op_type, opset, _domain(node.domain))
    except onnx.defs.SchemaError:
        return None


def read_graph(graph: onnx.GraphProto, opsets: Opsets) -> Body:
    constants = {each.name: _tensor(each) for each in graph.initializer}
    constants |= {each.values.name: _dense(each) for each in graph.sparse_initializer}
    return read_nodes(graph.node, constants, [each.name for each in graph.output], opsets)


def read_nodes(
    protos: Sequence[onnx.NodeProto], constants: Mapping[str, Symbol], outputs: Sequence[str], opsets: Opsets
) -> Body:
    """Returns the body made of those nodes that `outputs` depend on."""
    nodes, needed = [], set(outputs) - {""}
    for proto in reversed(protos):
        if needed.isdisjoint(proto.output):
            continue
        wanted = [name if name in needed else "" for name in proto.output]
        nodes.append(read_node(proto, wanted, opsets))
        needed.difference_update(wanted)
        needed.update(filter(None, proto.input), *(each.reads for each in bodies_of(nodes[-1])))
    return Body(nodes[::-1], constants, outputs, needed - constants.keys())


def read_node(proto: onnx.NodeProto, wanted: Sequence[str], opsets: Opsets) -> OnnxNode:
    domain = _domain(proto.domain)
    attributes = {
        name: _attribute(each, opsets) for name, each in attributes_of(proto, opsets[domain]).items()
    }
    operator = f"{domain}.{proto.op_type}" if domain else proto.op_type
    return OnnxNode(operator, opsets[domain], attributes, list(proto.input), wanted, proto)


def attributes_of(node: onnx.NodeProto, opset: int) -> dict[str, AttributeProto]:
    """Returns the node's attributes, with ONNX's defaults for those that it leaves out."""
    schema = schema_of(node, opset)
    defaults = {name: each.default_value for name, each in schema.attributes.items()} if schema else {}
    return {name: each for name, each in defaults.items() if each.type} | {a.name: a for a in node.attribute}


def standard(name: str, *inputs: Symbol | None, **attributes: Any) -> Symbol:
    """Applies a standard ONNX operator and returns its first output, for translations that build on others."""
    node = read_node(onnx.helper.make_node(name, [], ["y"], **attributes), ["y"], {"": 21})
    made = TABLE[name].translate(node, *inputs)
    result = made if isinstance(made, Symbol) else made[0]
    assert result is not None
    return result


def bodies_of(node: OnnxNode) -> list[Body]:
    return [each for each in node.attributes.values() if isinstance(each, Body)]


def _attribute(attribute: AttributeProto, opsets: Opsets) -> Any:
    def plain(value: object) -> object:
        match value:
            case bytes():
                return value.decode(errors="replace")
            case list():
                return tuple(map(plain, value))
            case onnx.TensorProto():
                return _tensor(value)
            case onnx.SparseTensorProto():
                return _dense(value)
            case onnx.GraphProto():
                return read_graph(value, opsets)
        return value

    return plain(onnx.helper.get_attribute_value(attribute))


def _tensor(tensor: onnx.TensorProto) -> Symbol:
    return constant(_array(tensor))


def _array(tensor: onnx.TensorProto) -> Array:
    if tensor.data_type == onnx.TensorProto.STRING:  # `to_array` would pad them all to the longest
        return np.array([each.decode() for each in tensor.string_data], object).reshape(tensor.dims)
    return numpy_helper.to_array(tensor)


def _dense(sparse: onnx.SparseTensorProto) -> Symbol:
    values, indices = _array(sparse.values), _array(sparse.indices)
    check_size(sparse.dims, values.dtype)
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    dense.put(indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape), values)
    return constant(dense)
