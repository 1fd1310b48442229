"""Operators that work on each element alone."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from ...graph.errors import GraphError
from ...graph.limits import check_size
from ...ir.network import Symbol, constant
from ...layers import activations
from ...layers import formulas as f
from ..table import Missing, OnnxNode, data_type, operator

_SAME_NAME = "Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Equal Erf Exp Expm1 Floor Greater Less Log Log1p"
_SAME_NAME += " Reciprocal Relu Sigmoid Sign Sin Sinh Sqrt Tan Tanh Add"
_PLAIN: dict[str, Callable[..., Symbol]] = {
    **{name: getattr(f, name.lower()) for name in _SAME_NAME.split()},
    "Abs": f.absolute,
    "And": f.bitwise_and,
    "BitwiseAnd": f.bitwise_and,
    "BitwiseNot": f.bitwise_not,
    "BitwiseOr": f.bitwise_or,
    "BitwiseXor": f.bitwise_xor,
    "Div": f.divide,
    "GreaterOrEqual": f.greater_equal,
    "HardSwish": activations.hard_swish,
    "IsNaN": f.is_nan,
    "LessOrEqual": f.less_equal,
    "Mish": activations.mish,
    "Mul": f.multiply,
    "Neg": f.negative,
    "Not": f.logical_not,
    "Or": f.bitwise_or,
    "Pow": f.power,
    "PRelu": activations.leaky_relu,
    "Round": f.rint,
    "Softplus": activations.softplus,
    "Softsign": activations.softsign,
    "Sub": f.subtract,
    "Where": f.select,
    "Xor": f.bitwise_xor,
}
_WITH_ATTRIBUTES: dict[str, tuple[Callable[..., Symbol], str]] = {
    "Celu": (activations.celu, "alpha"),
    "Elu": (activations.elu, "alpha"),
    "HardSigmoid": (activations.hard_sigmoid, "alpha beta"),
    "LeakyRelu": (activations.leaky_relu, "alpha"),
    "Selu": (activations.selu, "alpha gamma"),
    "Shrink": (activations.shrink, "lambd bias"),
    "Swish": (activations.swish, "alpha"),
    "ThresholdedRelu": (activations.thresholded_relu, "alpha"),
}
_OF_MANY = {"Max": f.maximum, "Mean": f.add, "Min": f.minimum, "Sum": f.add}
# Each element of these operators' results depends only on the elements of the inputs that broadcast to it.
ELEMENTWISE = frozenset(
    {*_PLAIN, *_WITH_ATTRIBUTES, *_OF_MANY, "BitShift", "Cast", "Clip", "Gelu", "IsInf", "Mod"}
)


@operator(*_PLAIN)
def _plain(node: OnnxNode, *inputs: Symbol) -> Symbol:
    return _PLAIN[node.operator](*inputs)


@operator(*_WITH_ATTRIBUTES)
def _with_attributes(node: OnnxNode, x: Symbol) -> Symbol:
    formula, names = _WITH_ATTRIBUTES[node.operator]
    return formula(x, *(f.number(node[name]) for name in names.split()))


@operator(*_OF_MANY)
def _of_many(node: OnnxNode, *inputs: Symbol) -> Symbol:
    result = functools.reduce(_OF_MANY[node.operator], inputs)
    return f.divide(result, f.number(len(inputs))) if node.operator == "Mean" else result


@operator("Gelu")
def _gelu(node: OnnxNode, x: Symbol) -> Symbol:
    return (activations.gelu_tanh if node["approximate"] == "tanh" else activations.gelu)(x)


@operator("Clip")
def _clip(node: OnnxNode, x: Symbol, low: Symbol | None = None, high: Symbol | None = None) -> Symbol:
    if node.opset < 11:
        low, high = f.number(node.get("min", -np.inf)), f.number(node.get("max", np.inf))
    return f.clipped(x, low, high)


@operator("Mod")
def _mod(node: OnnxNode, a: Symbol, b: Symbol) -> Symbol:
    return (f.fmod if node["fmod"] else f.modulo)(a, b)


@operator("BitShift")
def _bit_shift(node: OnnxNode, x: Symbol, amount: Symbol) -> Symbol:
    if x.dtype == np.int64 and (x.value is None or amount.value is None):
        raise Missing("on int64")
    if node["direction"] not in ("LEFT", "RIGHT"):
        raise GraphError(f"its direction is {node['direction']!r}, not 'LEFT' or 'RIGHT'")
    return (f.shift_left if node["direction"] == "LEFT" else f.shift_right)(x, amount)


@operator("IsInf")
def _is_inf(node: OnnxNode, x: Symbol) -> Symbol:
    above, below = (
        f.equal(x, f.number(end if node[name] else np.nan))
        for name, end in (("detect_positive", np.inf), ("detect_negative", -np.inf))
    )
    return f.bitwise_or(above, below)


@operator("Cast", "CastLike")
def _cast(node: OnnxNode, x: Symbol, model: Symbol | None = None) -> Symbol:
    dtype = data_type(node["to"]) if model is None else model.dtype
    if dtype.kind not in "biuf" or np.dtype(dtype.type).isbuiltin != 1:
        raise Missing(f"to {'strings' if dtype.kind == 'O' else dtype}")
    return f.as_type(x, dtype)


@operator("Trilu", constants=[1])
def _trilu(node: OnnxNode, x: Symbol, k: Symbol | None = None) -> Symbol:
    rows, columns = x.shape[-2:]
    check_size((rows, columns), np.dtype(np.int64))
    above = constant(np.arange(columns) - np.arange(rows)[:, None])
    kept = (f.greater_equal if node["upper"] else f.less_equal)(above, k or constant(0))
    return f.select(kept, x, constant(0, x.dtype))
