"""Convolutions and matrix products of 8-bit tensors, summed exactly in 32 bits."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..graph.errors import GraphError
from ..ir.network import Symbol
from . import formulas
from .convolution import convolution
from .matmul import matmul
from .quantization import Quantized, saturated
from .shapes import along, reshape


def _along(name: str, values: Symbol, operand: Symbol, axis: int) -> Symbol:
    """Returns `values` shaped to broadcast along `axis`. Values with several axes are taken to broadcast already."""
    return values if values.ndim > 1 and values.size > 1 else along(values, operand, axis, name)


def _centred(operand: Symbol, zero: Symbol | None, axis: int) -> Symbol:
    """Returns the 8-bit operand minus its zero point, as int16."""
    if operand.dtype not in (np.uint8, np.int8):
        raise GraphError(f"it takes uint8 or int8 tensors, not {operand.dtype}")
    wide = formulas.cast(operand, dtype=np.int16)
    zero = zero and _along("a zero point", zero, operand, axis)
    return Quantized(operand, zero, None).stands_for(wide if zero is None else formulas.subtract(wide, zero))


def _requantized(sums: Symbol, first: Symbol, second: Symbol, scale: Symbol, zero: Symbol) -> Symbol:
    """Returns int32 sums of operands with the scales `first` and `second`, quantized to `scale` and `zero`."""
    if zero.dtype not in (np.uint8, np.int8) or (scale.size, zero.size) != (1, 1):
        raise GraphError(f"the result takes one scale and one 8-bit zero point, not {scale} and {zero}")
    first, second, scale = (formulas.as_type(each, np.float32) for each in (first, second, scale))
    factor = formulas.divide(formulas.multiply(first, second), reshape(scale, ()))
    return saturated(
        formulas.multiply(formulas.cast(sums, dtype=np.float32), factor), zero.dtype, reshape(zero, ())
    )


def integer_convolution(
    x: Symbol,
    weights: Symbol,
    x_zero: Symbol | None = None,
    weights_zero: Symbol | None = None,
    bias: Symbol | None = None,
    **window: Any,
) -> Symbol:
    """Returns the int32 convolution of the operands minus their zero points. `window` is passed to `convolution`."""
    centred = _centred(x, x_zero, 1 - x.ndim), _centred(weights, weights_zero, -weights.ndim)
    return convolution(*centred, bias, **window)


def integer_matmul(
    a: Symbol, b: Symbol, a_zero: Symbol | None = None, b_zero: Symbol | None = None
) -> Symbol:
    """Returns the int32 product of the operands minus their zero points.

    There may be a zero point for each row of `a`, and for each column of `b`.
    """
    return matmul(_centred(a, a_zero, -2), _centred(b, b_zero, -1))


def quantized_convolution(
    x: Symbol,
    x_scale: Symbol,
    x_zero: Symbol,
    weights: Symbol,
    weights_scale: Symbol,
    weights_zero: Symbol,
    y_scale: Symbol,
    y_zero: Symbol,
    bias: Symbol | None = None,
    **window: Any,
) -> Symbol:
    """Returns the 8-bit result of a convolution of 8-bit operands, as ONNX's QLinearConv does.

    The weights may have a scale and a zero point for each filter. `bias` is int32.
    """
    if x_scale.size != 1:
        raise GraphError(f"the input takes one scale, not {x_scale}")
    sums = integer_convolution(x, weights, x_zero, weights_zero, bias, **window)
    by_filter = _along("the weights' scale", weights_scale, sums, 1 - sums.ndim)
    return _requantized(sums, reshape(x_scale, ()), by_filter, y_scale, y_zero)


def quantized_matmul(
    a: Symbol,
    a_scale: Symbol,
    a_zero: Symbol,
    b: Symbol,
    b_scale: Symbol,
    b_zero: Symbol,
    y_scale: Symbol,
    y_zero: Symbol,
) -> Symbol:
    scales = _along("a scale", a_scale, a, -2), _along("a scale", b_scale, b, -1)
    return _requantized(integer_matmul(a, b, a_zero, b_zero), *scales, y_scale, y_zero)
