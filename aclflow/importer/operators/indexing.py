"""Operators that read or write by computed indices."""

from __future__ import annotations

import numpy as np

from ...graph.errors import GraphError, brief
from ...ir.network import Symbol, constant, counting
from ...layers import formulas as f
from ...layers.gathering import gather_nd, one_hot
from ...layers.scattering import max_unpool, scatter_elements, scatter_nd
from ...layers.shapes import axis_of, expand, reshape, split
from ..table import OnnxNode, integers, operator

_REDUCTIONS = {"none": "replace", "add": "sum", "mul": "product", "max": "max", "min": "min", "mean": "mean"}


@operator("GatherND")
def _gather_nd(node: OnnxNode, x: Symbol, indices: Symbol) -> Symbol:
    return gather_nd(x, indices, node.get("batch_dims", 0))


@operator("Scatter", "ScatterElements", "ScatterND")
def _scatter(node: OnnxNode, x: Symbol, indices: Symbol, updates: Symbol) -> Symbol:
    if (reduction := _REDUCTIONS.get(node.get("reduction", "none"))) is None:
        raise GraphError(f"ONNX has no reduction {brief(node['reduction'])}")
    if node.operator == "ScatterND":
        return scatter_nd(x, indices, updates, reduction)
    return scatter_elements(x, indices, updates, node["axis"], reduction)


@operator("TensorScatter")
def _tensor_scatter(node: OnnxNode, cache: Symbol, update: Symbol, starts: Symbol | None = None) -> Symbol:
    if not (axis := axis_of(cache, node["axis"])) or update.ndim != cache.ndim:
        raise GraphError(f"{update} cannot be written along axis {axis} of {cache}")
    places = constant(counting(update.shape[axis]).reshape(-1, *[1] * (cache.ndim - 1 - axis)))
    if starts is not None:
        starts, side = reshape(starts, (starts.size, *[1] * (cache.ndim - 1))), constant(cache.shape[axis])
        is_circular = node["mode"] == "circular"
        places = f.add(f.modulo(starts, side) if is_circular else f.clip(starts, constant(0), side), places)
        places = f.modulo(places, side) if is_circular else places
    return scatter_elements(cache, expand(places, update.shape), update, axis)


@operator("OneHot", constants=[1])
def _one_hot(node: OnnxNode, indices: Symbol, depth: Symbol, values: Symbol) -> Symbol:
    off, on = (reshape(each, ()) for each in split(values, (1, 1), 0))
    whole = f.as_type(indices, np.int64) if indices.dtype.kind == "f" else indices
    return f.select(one_hot(whole, integers(depth)[0], node["axis"]), on, off)


@operator("MaxUnpool", constants=[2])
def _max_unpool(node: OnnxNode, x: Symbol, indices: Symbol, shape: Symbol | None = None) -> Symbol:
    if shape is not None:
        return max_unpool(x, indices, integers(shape))
    rank = len(sizes := node["kernel_shape"])
    strides, pads = node.get("strides") or (1,) * rank, node.get("pads") or (0,) * 2 * rank
    axes = zip(x.shape[2:], sizes, strides, pads[:rank], pads[rank:], strict=True)
    sides = [(side - 1) * stride + size - before - after for side, size, stride, before, after in axes]
    return max_unpool(x, indices, (*x.shape[:2], *sides))
