"""Softmax, normalisation and quantisation."""

from __future__ import annotations

import numpy as np

from ...ir.network import Symbol, constant, counting
from ...layers import formulas as f
from ...layers import normalization as norm
from ...layers.quantization import dequantize, quantize, saturated
from ...layers.reductions import place_of, reduce
from ...layers.shapes import along, around, axis_of, reshape
from ..table import Missing, OnnxNode, data_type, operator


@operator("Softmax", "LogSoftmax", "Hardmax")
def _softmax(node: OnnxNode, x: Symbol) -> Symbol:
    first = axis_of(x, node["axis"])
    last = first if node.opset >= 13 else x.ndim - 1
    if node.operator != "Hardmax":
        return norm.normalize(x, "softmax" if node.operator == "Softmax" else "log softmax", first, last)
    lines = reshape(x, around(x.shape, first, last))
    is_first_max = f.equal(place_of(lines, "max", 1), constant(counting(lines.shape[1])[:, None]))
    return reshape(f.as_type(is_first_max, x.dtype), x.shape)


@operator("BatchNormalization")
def _batch_norm(node: OnnxNode, x: Symbol, *statistics: Symbol) -> Symbol:
    if node.get("training_mode") or any(node.proto.output[1:]):
        raise Missing("in training mode")
    names = "scale", "bias", "mean", "variance"
    scale, bias, mean, variance = (
        along(each, x, 1, name) if node.get("spatial", 1) else each
        for each, name in zip(statistics, names, strict=True)
    )
    return norm.batch_norm(x, scale, bias, mean, variance, node["epsilon"])


@operator("InstanceNormalization", "GroupNormalization")
def _group_norm(node: OnnxNode, x: Symbol, scale: Symbol, bias: Symbol) -> Symbol:
    groups = node.get("num_groups", x.shape[axis_of(x, 1)])
    standard = norm.standardize_groups(x, groups, node["epsilon"])
    if node.operator == "GroupNormalization" and scale.size == groups:  # as it was before opset 21
        standard = reshape(standard, (x.shape[0], groups, around(x.shape, 0)[2] // groups))
    return reshape(norm.scaled(standard, scale, bias, 1), x.shape)


@operator("LayerNormalization", "RMSNormalization")
def _layer_norm(node: OnnxNode, x: Symbol, scale: Symbol, bias: Symbol | None = None) -> list[Symbol]:
    axes, epsilon = range(axis_of(x, node["axis"]), x.ndim), node["epsilon"]
    kind = "standardize" if node.operator == "LayerNormalization" else "rms norm"
    result = norm.scaled(norm.normalize(x, kind, axes[0], axes[-1], epsilon), scale, bias)
    if not (node.wants(1) or node.wants(2)):
        return [result]
    mean = reduce(wide := f.widened(x), "mean", axes)
    variance = reduce(f.square(f.subtract(wide, mean)), "mean", axes)
    return [result, mean, f.rsqrt(f.add(variance, f.number(epsilon)))]


@operator("MeanVarianceNormalization")
def _mean_variance_norm(node: OnnxNode, x: Symbol) -> Symbol:
    centred = f.subtract(wide := f.widened(x), reduce(wide, "mean", node["axes"]))
    deviation = f.sqrt(reduce(f.square(centred), "mean", node["axes"]))
    return f.divide(centred, f.add(deviation, f.number(1e-9)), dtype=x.dtype)


@operator("LpNormalization")
def _lp_norm(node: OnnxNode, x: Symbol) -> Symbol:
    return norm.unit_length(x, "l1" if node["p"] == 1 else "l2", node["axis"])


@operator("LRN")
def _local_response_norm(node: OnnxNode, x: Symbol) -> Symbol:
    return norm.local_response_norm(x, 1, 1, node["size"], node["alpha"], node["beta"], node["bias"])


@operator("QuantizeLinear")
def _quantize(node: OnnxNode, x: Symbol, scale: Symbol, zero_point: Symbol | None = None) -> Symbol:
    if zero_point is None:
        dtype = data_type(node["output_dtype"]) if node.get("output_dtype") else np.dtype(np.uint8)
        if dtype.kind not in "iu" or np.dtype(dtype.type).isbuiltin != 1:
            raise Missing(f"to {dtype}")
        zero_point = constant(0, dtype)
    return quantize(x, scale, zero_point, node.get("axis", 1), node.get("block_size", 0))


@operator("DequantizeLinear")
def _dequantize(node: OnnxNode, x: Symbol, scale: Symbol, zero_point: Symbol | None = None) -> Symbol:
    real = dequantize(
        x, scale, zero_point or constant(0, x.dtype), node.get("axis", 1), node.get("block_size", 0)
    )
    return f.as_type(real, data_type(node["output_dtype"])) if node.get("output_dtype") else real


@operator("DynamicQuantizeLinear")
def _quantize_to_fit(node: OnnxNode, x: Symbol) -> list[Symbol]:
    x, zero = f.widened(x), f.number(0)
    least, most = (reduce(x, kind, range(x.ndim), keepdims=False) for kind in ("min", "max"))
    least = f.minimum(least, zero)
    span = f.subtract(f.maximum(most, zero), least)
    scale = f.select(f.equal(span, zero), f.number(1), f.divide(span, f.number(255)))
    zero_point = saturated(f.divide(f.negative(least), scale), np.uint8)
    return [quantize(x, scale, zero_point), scale, zero_point]
