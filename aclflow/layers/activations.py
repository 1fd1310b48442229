"""The activation functions. A function's parameters, such as a slope, are the operands after the first."""

from __future__ import annotations

from ..ir.arithmetic import as_float, largest
from ..ir.expr import Expr, function, where
from ..ir.math_library import divide, expm1, fast_clip, fast_less, log1p, propagate_nan, tanh
from .formulas import erfc_of_size, sigmoid
from .pointwise import elementwise


@elementwise
def leaky_relu(x: Expr, slope: Expr) -> Expr:
    return where(fast_less(x, 0), x * slope, x)


@elementwise
def thresholded_relu(x: Expr, threshold: Expr) -> Expr:
    return where(x > threshold, x, 0)


@elementwise
def elu(x: Expr, alpha: Expr) -> Expr:
    return where(fast_less(x, 0), alpha * expm1(x), x)


@elementwise
def celu(x: Expr, alpha: Expr) -> Expr:
    return where(x < 0, alpha * expm1(divide(x, alpha)), x)


@elementwise
def selu(x: Expr, alpha: Expr, gamma: Expr) -> Expr:
    return elu.define(x, alpha) * gamma


@elementwise
def hard_sigmoid(x: Expr, alpha: Expr, beta: Expr) -> Expr:
    return propagate_nan(x, fast_clip(x * alpha + beta, 0, 1))


@elementwise
def hard_swish(x: Expr) -> Expr:
    return x * fast_clip(x * (1 / 6) + 0.5, 0, 1)


@elementwise
def silu(x: Expr) -> Expr:
    return x * sigmoid.define(x)


@elementwise
def swish(x: Expr, alpha: Expr) -> Expr:
    return x * sigmoid.define(x * alpha)


@elementwise
def softplus(x: Expr) -> Expr:
    return largest(x, 0) + log1p(function("exp", -abs(x)))


@elementwise
def softsign(x: Expr) -> Expr:
    return x / (1 + abs(x))


@elementwise
def mish(x: Expr) -> Expr:
    return x * tanh(softplus.define(x))


@elementwise
def gelu(x: Expr) -> Expr:
    tail = 0.5 * erfc_of_size(x * 0.5**0.5)
    return x * where(fast_less(x, 0), tail, 1 - tail)


@elementwise(name="gelu")
def gelu_tanh(x: Expr) -> Expr:
    """Returns the usual approximation of GELU with tanh, using `(1 + tanh(u)) / 2 == sigmoid(2 * u)`."""
    return x * sigmoid.define(x * (1.5957691216 + 0.0713548163 * x * x))


@elementwise
def shrink(x: Expr, limit: Expr, bias: Expr) -> Expr:
    x = as_float(x)
    return where(x < -limit, x + bias, where(x > limit, x - bias, 0))
