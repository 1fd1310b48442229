"""The activation functions. Their parameters are operands after the first."""

from __future__ import annotations

import numpy as np

from ..ir.network import Symbol
from .formulas import by_type, divide, erf, expm1, less, multiply, number, select, sigmoid
from .pointwise import Formula

leaky_relu = Formula(
    "leaky relu",
    by_type("{0} < 0.0f ? {0} * {1} : {0}", "{0} < 0 ? {0} * {1} : {0}", "{0}"),
    lambda x, slope: np.where(x < 0, x * slope, x),
)
thresholded_relu = Formula(
    "thresholded relu",
    "!is_nan({0}) && {0} > {1} ? {0} : 0.0f",
    lambda x, threshold: np.where(x > threshold, x, 0),
)
elu = Formula(
    "elu",
    "{0} < 0.0f ? {1} * exp_less_one({0}) : {0}",
    lambda x, alpha: np.where(x < 0, alpha * np.expm1(x), x),
)
hard_sigmoid = Formula(
    "hard sigmoid",
    "is_nan({0}) ? {0} : clamp({0} * {1} + {2}, 0.0f, 1.0f)",
    lambda x, alpha, beta: np.clip(x * alpha + beta, 0, 1),
)
hard_swish = Formula(
    "hard swish",
    "{0} * clamp({0} * 0.16666667f + 0.5f, 0.0f, 1.0f)",
    lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
)
silu = Formula("silu", "{0} * sigmoid({0})", lambda x: x * sigmoid.numpy(x))
softplus = Formula("softplus", "softplus({0})", lambda x: np.logaddexp(x, 0))
softsign = Formula("softsign", "{0} / (1.0f + fabs({0}))", lambda x: x / (1 + np.abs(x)))
mish = Formula("mish", "{0} * hyperbolic_tangent(softplus({0}))", lambda x: x * np.tanh(np.logaddexp(x, 0)))
gelu = Formula("gelu", "gelu({0})", lambda x: x * 0.5 * (1 + erf.numpy(x * 0.5**0.5)))
gelu_tanh = Formula(
    "gelu",
    "{0} * sigmoid({0} * (1.5957691f + 0.071354816f * {0} * {0}))",
    lambda x: x * sigmoid.numpy(x * (1.5957691216 + 0.0713548163 * x * x)),
)
shrink = Formula(
    "shrink",
    "float({0}) < -{1} ? float({0}) + {2} : float({0}) > {1} ? float({0}) - {2} : 0.0f",
    lambda x, limit, bias: np.where(x < -limit, x + bias, np.where(x > limit, x - bias, 0)),
)


def celu(x: Symbol, alpha: Symbol) -> Symbol:
    return select(less(x, number(0)), multiply(expm1(divide(x, alpha)), alpha), x)


def selu(x: Symbol, alpha: Symbol, gamma: Symbol) -> Symbol:
    return multiply(elu(x, alpha), gamma)


def swish(x: Symbol, alpha: Symbol) -> Symbol:
    return multiply(x, sigmoid(multiply(x, alpha)))
