"""The 8-bit operators that ONNX Runtime's quantiser writes: each dequantises, computes and quantises."""

from __future__ import annotations

import numpy as np

from ...ir.network import Symbol, constant
from ...layers import formulas
from ...layers.integer_products import integer_matmul
from ..body import standard
from ..table import Missing, OnnxNode, operator

_PREFIX = "com.microsoft.QLinear"


def _real(x: Symbol, scale: Symbol, zero: Symbol | None = None) -> Symbol:
    return standard("DequantizeLinear", x, scale, zero)


def _quantized(y: Symbol, like: Symbol, scale: Symbol, zero: Symbol | None = None) -> Symbol:
    return standard("QuantizeLinear", y, scale, zero or constant(0, like.dtype))


@operator("com.microsoft.QuantizeLinear", "com.microsoft.DequantizeLinear")
def _conversion(node: OnnxNode, *inputs: Symbol) -> Symbol:
    return standard(node.proto.op_type, *inputs, axis=node.get("axis", 1))


@operator(
    *(_PREFIX + name for name in ("Sigmoid", "LeakyRelu", "Softmax", "GlobalAveragePool", "AveragePool"))
)
def _unary(node: OnnxNode, x: Symbol, scale: Symbol, zero: Symbol | None, *output: Symbol) -> Symbol:
    attributes = dict(node.attributes)
    if attributes.pop("channels_last", 0):
        raise Missing("with the channels last")
    y = standard(node.operator.removeprefix(_PREFIX), _real(x, scale, zero), **attributes)
    return _quantized(y, x, *output)


@operator(_PREFIX + "Add", _PREFIX + "Mul")
def _binary(node: OnnxNode, *inputs: Symbol) -> Symbol:
    y = standard(node.operator.removeprefix(_PREFIX), _real(*inputs[:3]), _real(*inputs[3:6]))
    return _quantized(y, inputs[0], *inputs[6:])


@operator(_PREFIX + "Where")
def _where(node: OnnxNode, condition: Symbol, *inputs: Symbol) -> Symbol:
    y = standard("Where", condition, _real(*inputs[:3]), _real(*inputs[3:6]))
    return _quantized(y, inputs[0], *inputs[6:])


@operator(_PREFIX + "Concat")
def _concat(node: OnnxNode, scale: Symbol, zero: Symbol, *inputs: Symbol) -> Symbol:
    parts = [_quantized(_real(*inputs[k : k + 3]), zero, scale, zero) for k in range(0, len(inputs), 3)]
    return standard("Concat", *parts, axis=node["axis"])


@operator("com.microsoft.QGemm")
def _gemm(
    node: OnnxNode,
    a: Symbol,
    a_scale: Symbol,
    a_zero: Symbol,
    b: Symbol,
    b_scale: Symbol,
    b_zero: Symbol,
    bias: Symbol | None = None,
    *output: Symbol,
) -> Symbol:
    a, b = (standard("Transpose", m) if node.get(flag) else m for m, flag in ((a, "transA"), (b, "transB")))
    sums = integer_matmul(a, b, a_zero, b_zero)
    if bias is not None:
        sums = formulas.add(sums, bias)
    scale = formulas.multiply(formulas.multiply(a_scale, b_scale), constant(node.get("alpha", 1), np.float32))
    y = formulas.multiply(formulas.cast(sums, dtype=np.float32), scale)
    return _quantized(y, a, *output) if output else y
