"""Reductions and pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...graph.errors import GraphError
from ...ir.network import Symbol, constant, counting
from ...layers import formulas as f
from ...layers.einsum import einsum
from ...layers.gathering import gather
from ...layers.pooling import Window, norm_pool, pool
from ...layers.reductions import place_of, reduce
from ...layers.scans import scan
from ..table import Missing, OnnxNode, integers, operator

REDUCTIONS = {
    "ReduceL1": "l1",
    "ReduceL2": "l2",
    "ReduceLogSum": "log_sum",
    "ReduceLogSumExp": "log_sum_exp",
    "ReduceMax": "max",
    "ReduceMean": "mean",
    "ReduceMin": "min",
    "ReduceProd": "product",
    "ReduceSum": "sum",
    "ReduceSumSquare": "sum_square",
}


def reduced_axes(node: OnnxNode, x: Symbol, axes: Symbol | None = None) -> Sequence[int]:
    given = node.get("axes") if axes is None else integers(axes)
    return given or (() if node.get("noop_with_empty_axes") else range(x.ndim))


@operator(*REDUCTIONS, constants=[1])
def _reduce(node: OnnxNode, x: Symbol, axes: Symbol | None = None) -> Symbol:
    return reduce(x, REDUCTIONS[node.operator], reduced_axes(node, x, axes), keepdims=bool(node["keepdims"]))


@operator("ArgMax", "ArgMin")
def _place(node: OnnxNode, x: Symbol) -> Symbol:
    kind, last = node.operator.removeprefix("Arg").lower(), bool(node.get("select_last_index"))
    return place_of(x, kind, node["axis"], keepdims=bool(node["keepdims"]), last=last)


@operator("CumProd", "CumSum", constants=[1])
def _scan(node: OnnxNode, x: Symbol, axis: Symbol) -> Symbol:
    kind = "sum" if node.operator == "CumSum" else "product"
    return scan(x, kind, integers(axis)[0], exclusive=bool(node["exclusive"]), reverse=bool(node["reverse"]))


@operator("Einsum")
def _einsum(node: OnnxNode, *operands: Symbol) -> Symbol:
    return einsum(node["equation"], operands)


@operator("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(node: OnnxNode, x: Symbol) -> Symbol:
    return reduce(x, "max" if node.operator == "GlobalMaxPool" else "mean", range(2, x.ndim))


@operator("GlobalLpPool")
def _global_norm_pool(node: OnnxNode, x: Symbol) -> Symbol:
    return norm_pool(x, node["p"], [Window(side) for side in x.shape[2:]])


def _windows(node: OnnxNode, x: Symbol) -> list[Window]:
    sizes, mode = node["kernel_shape"], node["auto_pad"]
    count = len(sizes)
    if count > 3:
        raise Missing("over more than three axes")
    pads = (node.get("pads") if mode == "NOTSET" else None) or (0,) * 2 * count
    columns = [sizes, *(node.get(name) or (1,) * count for name in ("strides", "dilations"))]
    columns += pads[:count], pads[count:]
    if any(len(column) != x.ndim - 2 for column in columns) or min(columns[1]) < 1:
        raise GraphError(f"its window, strides, dilations and pads do not suit {x}")
    windows = list(map(Window, *columns))
    if not mode.startswith("SAME"):
        return windows
    return [
        w.keeping(side, more_before=mode == "SAME_LOWER")
        for w, side in zip(windows, x.shape[2:], strict=True)
    ]


@operator("AveragePool", "LpPool", "MaxPool")
def _pool(node: OnnxNode, x: Symbol) -> list[Symbol]:
    windows, ceil = _windows(node, x), bool(node.get("ceil_mode"))
    if node.operator == "LpPool":
        return [norm_pool(x, node["p"], windows, ceil=ceil)]
    if node.operator == "AveragePool":
        counts_padding = bool(node.get("count_include_pad"))
        dilated = [(w, side) for w, side in zip(windows, x.shape[2:], strict=True) if w.dilation > 1]
        # ONNX's test cases count the taps of such a window that are past the padding; ONNX Runtime does not.
        if counts_padding and any(w.positions(side, ceil) > w.positions(side, False) for w, side in dilated):
            raise Missing("with count_include_pad and a dilated window that overhangs the padding")
        return [pool(x, "average", windows, ceil=ceil, counts_padding=counts_padding)]
    results = [pool(x, kind, windows, ceil=ceil) for kind in ("max", "argmax")[: 1 + node.wants(1)]]
    if node.wants(1) and node["storage_order"]:
        sides = x.shape[2:]
        by_column = constant(counting(math.prod(sides)).reshape(sides[::-1]).T.ravel())
        within = f.modulo(results[1], constant(by_column.size))
        results[1] = f.add(f.subtract(results[1], within), gather(by_column, within, 0))
    return results
