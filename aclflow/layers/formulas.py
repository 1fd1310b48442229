"""The element-wise layers for arithmetic, comparison, logic and conversion."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import numpy.typing as npt

from ..graph.records import DType
from ..ir import arithmetic
from ..ir import math_library as library
from ..ir.expr import BOOL, Expr, convert, function, where
from ..ir.intervals import Interval
from ..ir.network import Symbol, constant
from .pointwise import elementwise
from .truncation import Truncate


@elementwise
def add(a: Expr, b: Expr) -> Expr:
    return a + b


@elementwise
def subtract(a: Expr, b: Expr) -> Expr:
    return a - b


@elementwise
def multiply(a: Expr, b: Expr) -> Expr:
    return a * b


@elementwise
def divide(a: Expr, b: Expr) -> Expr:
    return library.divide(a, b)


@elementwise
def fmod(a: Expr, b: Expr) -> Expr:
    return library.fmod(a, b)


@elementwise
def modulo(a: Expr, b: Expr) -> Expr:
    return library.remainder(a, b)


@elementwise
def power(base: Expr, exponent: Expr) -> Expr:
    return library.power(base, exponent)


@elementwise
def maximum(a: Expr, b: Expr) -> Expr:
    return arithmetic.largest(a, b)


@elementwise
def minimum(a: Expr, b: Expr) -> Expr:
    return arithmetic.smallest(a, b)


@elementwise
def clip(x: Expr, low: Expr, high: Expr) -> Expr:
    return arithmetic.smallest(arithmetic.largest(x, low), high)


@elementwise
def relu(x: Expr) -> Expr:
    return arithmetic.largest(x, 0)


@elementwise
def sigmoid(x: Expr) -> Expr:
    return library.propagate_nan(x, 1 / (1 + function("exp", -x)))


@elementwise
def negative(x: Expr) -> Expr:
    return -x


@elementwise(name="abs")
def absolute(x: Expr) -> Expr:
    return abs(x)


@elementwise
def sign(x: Expr) -> Expr:
    return library.sign(x)


@elementwise
def square(x: Expr) -> Expr:
    return x * x


@elementwise
def floor(x: Expr) -> Expr:
    return function("floor", x) if x.is_float else x


@elementwise
def ceil(x: Expr) -> Expr:
    return function("ceil", x) if x.is_float else x


@elementwise(name="round")
def rint(x: Expr) -> Expr:
    return function("rint", x) if x.is_float else x


@elementwise
def reciprocal(x: Expr) -> Expr:
    return 1 / x


@elementwise
def sqrt(x: Expr) -> Expr:
    return arithmetic.sqrt(x)


@elementwise
def rsqrt(x: Expr) -> Expr:
    return 1 / arithmetic.sqrt(x)


@elementwise
def exp(x: Expr) -> Expr:
    return function("exp", x)


@elementwise
def expm1(x: Expr) -> Expr:
    return library.expm1(x)


@elementwise
def log(x: Expr) -> Expr:
    return library.log(x)


@elementwise
def log1p(x: Expr) -> Expr:
    return library.log1p(x)


def erfc_of_size(x: Expr) -> Expr:
    """Returns `1 - erf(abs(x))`, by formula 7.1.26 of Abramowitz and Stegun."""
    t = 1 / (1 + 0.3275911 * abs(x))
    total = 0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429)))
    return t * total * function("exp", -(x * x))


@elementwise(limits=Interval(-1, 1))
def erf(x: Expr) -> Expr:
    x = arithmetic.as_float(x)
    s = x * x
    # Near zero, `1 - erfc` would lose most of its digits, so Taylor's series takes over.
    series = 1.1283791671 * x * (1 + s * (-1 / 3 + s * (0.1 + s * (s * (1 / 216) - 1 / 42))))
    return where(library.fast_less(s, 0.16), series, library.copysign(1 - erfc_of_size(x), x))


@elementwise
def sin(x: Expr) -> Expr:
    return function("sin", x)


@elementwise
def cos(x: Expr) -> Expr:
    return function("cos", x)


@elementwise
def tan(x: Expr) -> Expr:
    return library.tan(x)


@elementwise
def asin(x: Expr) -> Expr:
    return library.arcsin(x)


@elementwise
def acos(x: Expr) -> Expr:
    return library.arccos(x)


@elementwise
def atan(x: Expr) -> Expr:
    return library.arctan(x)


@elementwise
def sinh(x: Expr) -> Expr:
    return library.sinh(x)


@elementwise
def cosh(x: Expr) -> Expr:
    return library.cosh(x)


@elementwise
def tanh(x: Expr) -> Expr:
    return library.tanh(x)


@elementwise
def asinh(x: Expr) -> Expr:
    return library.arcsinh(x)


@elementwise
def acosh(x: Expr) -> Expr:
    return library.arccosh(x)


@elementwise
def atanh(x: Expr) -> Expr:
    return library.arctanh(x)


@elementwise(dtype=BOOL)
def equal(a: Expr, b: Expr) -> Expr:
    return ~(a ^ b) if a.dtype == b.dtype == BOOL else arithmetic.equal(a, b)


@elementwise(dtype=BOOL)
def less(a: Expr, b: Expr) -> Expr:
    return a < b


@elementwise(dtype=BOOL)
def less_equal(a: Expr, b: Expr) -> Expr:
    return a <= b


@elementwise(dtype=BOOL)
def greater(a: Expr, b: Expr) -> Expr:
    return a > b


@elementwise(dtype=BOOL)
def greater_equal(a: Expr, b: Expr) -> Expr:
    return a >= b


@elementwise(dtype=BOOL)
def is_nan(x: Expr) -> Expr:
    return arithmetic.is_nan(x)


@elementwise(name="not")
def logical_not(x: Expr) -> Expr:
    return ~convert(x, BOOL)


@elementwise(name="not")
def bitwise_not(x: Expr) -> Expr:
    return ~x


@elementwise(name="and")
def bitwise_and(a: Expr, b: Expr) -> Expr:
    return a & b


@elementwise(name="or")
def bitwise_or(a: Expr, b: Expr) -> Expr:
    return a | b


@elementwise(name="xor")
def bitwise_xor(a: Expr, b: Expr) -> Expr:
    return a ^ b


@elementwise
def shift_left(x: Expr, amount: Expr) -> Expr:
    return library.left_shift(x, amount)


@elementwise
def shift_right(x: Expr, amount: Expr) -> Expr:
    return library.right_shift(x, amount)


@elementwise(name="select")
def _select(if_true: Expr, if_false: Expr, condition: Expr) -> Expr:
    return where(condition, if_true, if_false)


def select(condition: Symbol, if_true: Symbol, if_false: Symbol) -> Symbol:
    return _select(if_true, if_false, condition)  # the first operand gives the type of the result


@elementwise
def cast(x: Expr) -> Expr:
    """Returns `x`. Like every formula's result, it is then converted to the `dtype` that the caller gives."""
    return x


_checked_cast = replace(cast, must_fit=True)


def number(value: float) -> Symbol:
    """Returns a float32 constant."""
    return constant(value, np.float32)


def as_type(x: Symbol, dtype: npt.DTypeLike) -> Symbol:
    """Returns `x` converted to `dtype`. Floats lose their fractions, and integers wrap round."""
    if x.dtype.kind == "f" and np.dtype(dtype) == np.int64:
        return Truncate()(x)
    return x if x.dtype == np.dtype(dtype) else cast(x, dtype=dtype)


def number_as(number: Symbol, dtype: DType) -> Symbol:
    """Returns a single 64-bit number converted to a narrower type.

    A frame fails if `dtype` is an integer type that cannot hold the number. The host makes this check, since it runs
    the steps on numbers that came from Python.
    """
    if dtype.kind == "f" or number.dtype == dtype:
        return as_type(number, dtype)
    return _checked_cast(number, dtype=dtype)


def widened(x: Symbol) -> Symbol:
    """Returns `x` as float32 if it is float16, which sums would overflow."""
    return as_type(x, np.float32) if x.dtype == np.float16 else x


def clipped(x: Symbol, low: Symbol | None, high: Symbol | None) -> Symbol:
    """Returns `x` held within whichever of the two limits are given."""
    if low and high:
        return clip(x, low, high)
    return maximum(x, low) if low else minimum(x, high) if high else x
