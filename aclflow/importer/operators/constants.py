"""Operators whose results are known once the shapes are, and those that change nothing."""

from __future__ import annotations

import math

import numpy as np

from ...graph.errors import GraphError
from ...graph.limits import check_size
from ...ir.network import Symbol, constant, counting
from ..table import Missing, OnnxNode, integers, operator


@operator("Constant")
def _constant(node: OnnxNode) -> Symbol:
    [(name, value)] = node.attributes.items()
    if isinstance(value, Symbol):
        return value
    return constant(value, np.float32 if "float" in name else np.int64 if "int" in name else object)


@operator("ConstantOfShape", constants=[0])
def _constant_of_shape(node: OnnxNode, shape: Symbol) -> Symbol:
    filler, sides = node.get("value") or constant(0, np.float32), integers(shape)
    check_size(sides, filler.dtype)
    return shape.derive(
        (node, "filled"), lambda _: np.full(sides, np.asarray(filler.value).item(), filler.dtype)
    )


@operator("Shape")
def _shape(node: OnnxNode, x: Symbol) -> Symbol:
    return constant(x.shape[node.get("start", 0) : node.get("end")], np.int64)


@operator("Size")
def _size(node: OnnxNode, x: Symbol) -> Symbol:
    return constant(x.size, np.int64)


@operator("Range", constants=[0, 1, 2])
def _range(node: OnnxNode, *bounds: Symbol) -> Symbol:
    start, limit, delta = (np.asarray(each.value).item() for each in bounds)
    if not delta:
        raise GraphError("its step is 0")
    count = max(0, math.ceil((limit - start) / delta))
    return constant(start + counting(count) * delta, bounds[0].dtype)


@operator("Identity")
def _identity(node: OnnxNode, x: Symbol) -> Symbol:
    return x


@operator("Dropout", constants=[2])
def _dropout(
    node: OnnxNode, x: Symbol, ratio: Symbol | None = None, training: Symbol | None = None
) -> list[Symbol]:
    drops = ratio is None or ratio.value is None or ratio.value.any()
    if training is not None and any(integers(training)) and drops:
        raise Missing("in training mode")
    return [x, constant(np.ones(x.shape, bool if node.opset >= 10 else x.dtype))] if node.wants(1) else [x]
