"""Convolutions and matrix products."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ...graph.errors import GraphError
from ...ir.network import Symbol, constant
from ...layers import formulas, integer_products
from ...layers.convolution import convolution
from ...layers.convolution_phases import transposed_convolution
from ...layers.matmul import gemm, matmul
from ...layers.shapes import Reshape
from ..body import standard
from ..table import Missing, OnnxNode, operator


def _window(node: OnnxNode, x: Symbol, weights: Symbol) -> dict[str, Any]:
    """A convolution's attributes, with its padding worked out."""
    rank = x.ndim - 2
    if rank < 1 or weights.ndim != x.ndim:
        raise GraphError(f"cannot convolve {x} with weights of shape {weights.shape}")
    if rank > 3:
        raise Missing(f"in {rank} dimensions")
    strides, dilations = (node.get(name) or (1,) * rank for name in ("strides", "dilations"))
    sides = x.shape[2:]
    reaches = [(taps - 1) * gap + 1 for taps, gap in zip(weights.shape[2:], dilations, strict=True)]
    mode, totals = node.get("auto_pad", "NOTSET"), None
    if node.operator == "ConvTranspose":
        wanted = node.get("output_shape", ())[-rank:]
        if not wanted and mode.startswith("SAME"):
            wanted = [side * stride for side, stride in zip(sides, strides, strict=True)]
        if wanted:
            axes = zip(
                sides, strides, reaches, node.get("output_padding") or (0,) * rank, wanted, strict=True
            )
            totals = [stride * (side - 1) + reach + more - out for side, stride, reach, more, out in axes]
    elif mode.startswith("SAME"):
        totals = [max(0, r - 1 - (side - 1) % s) for side, s, r in zip(sides, strides, reaches, strict=True)]
    pads = None if mode == "VALID" else node.get("pads") or None
    if totals is not None:
        # An output that is longer than the kernels reach grows at its end.
        before = [max(0, (total + (mode != "SAME_UPPER")) // 2) for total in totals]
        pads = (*before, *(total - first for total, first in zip(totals, before, strict=True)))
    return {"strides": strides, "pads": pads, "dilations": dilations, "groups": node.get("group", 1)}


def _alike(*operands: Symbol | None) -> list[Any]:
    """Weights are stored as float16 if the activations are."""
    if not any(each and each.dtype == np.float16 for each in operands):
        return list(operands)
    return [
        formulas.cast(each, dtype=np.float16) if each and each.dtype == np.float32 else each
        for each in operands
    ]


@operator("Conv")
def _conv(node: OnnxNode, x: Symbol, weights: Symbol, bias: Symbol | None = None) -> Symbol:
    return convolution(*_alike(x, weights, bias), **_window(node, x, weights))


@operator("ConvTranspose")
def _conv_transpose(node: OnnxNode, x: Symbol, weights: Symbol, bias: Symbol | None = None) -> Symbol:
    window = _window(node, x, weights)
    return transposed_convolution(
        *_alike(x, weights, bias), output_padding=node.get("output_padding") or None, **window
    )


@operator("ConvInteger")
def _conv_integer(node: OnnxNode, x: Symbol, weights: Symbol, *zeros: Symbol | None) -> Symbol:
    return integer_products.integer_convolution(x, weights, *zeros, **_window(node, x, weights))


@operator("QLinearConv")
def _qlinear_conv(node: OnnxNode, *inputs: Symbol) -> Symbol:
    return integer_products.quantized_convolution(*inputs, **_window(node, inputs[0], inputs[3]))


@operator("Gemm")
def _gemm(node: OnnxNode, a: Symbol, b: Symbol, c: Symbol | None = None) -> Symbol:
    a, b, c = _alike(a, b, c)
    options = {"alpha": node["alpha"], "beta": node["beta"], "transpose_b": bool(node["transB"])}
    if a.ndim == 2 or node.opset < 29:
        return gemm(a, b, c, transpose_a=bool(node["transA"]), **options)
    if node["transA"] and a.ndim > 2:
        a = standard("Transpose", a, perm=[*range(a.ndim - 2), a.ndim - 1, a.ndim - 2])
    *leading, inner = a.shape
    rows = gemm(Reshape((math.prod(leading), inner))(a), b, None, **options)
    y = Reshape((*leading, rows.shape[1]))(rows)
    if c is None or not node["beta"]:
        return y
    return formulas.add(y, c if node["beta"] == 1 else formulas.multiply(c, constant(node["beta"], c.dtype)))


@operator("MatMul")
def _matmul(node: OnnxNode, a: Symbol, b: Symbol) -> Symbol:
    return matmul(*_alike(a, b))


@operator("MatMulInteger")
def _matmul_integer(node: OnnxNode, a: Symbol, b: Symbol, *zeros: Symbol | None) -> Symbol:
    return integer_products.integer_matmul(a, b, *zeros)


@operator("QLinearMatMul")
def _qlinear_matmul(node: OnnxNode, *inputs: Symbol) -> Symbol:
    return integer_products.quantized_matmul(*inputs)
