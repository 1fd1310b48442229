"""What element-wise layers compute: arithmetic, comparison and logic."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
import numpy.typing as npt

from ..graph.errors import GraphError
from ..graph.records import Array, DType
from ..ir.network import Symbol, constant
from .pointwise import Formula
from .truncation import Truncate


def by_type(floats: str, signed: str, unsigned: str | None = None) -> Callable[..., str]:
    """The code for the type of the first operand. Only uint32 needs code for `unsigned`."""
    return lambda _, first, *__: (
        floats if first.kind == "f" else unsigned if unsigned and first == np.uint32 else signed
    )


def number(value: float) -> Symbol:
    return constant(value, np.float32)


def _divide(a: Array, b: Array) -> Array:
    return np.asarray(a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b)


def _power(base: Array, exponent: Array) -> Array:
    if "f" in (base.dtype.kind, exponent.dtype.kind):
        return np.asarray(np.power(base, exponent))
    whole = np.power(base, np.abs(exponent).astype(base.dtype))
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, whole)


def _power_code(_: DType, base: DType, exponent: DType) -> str:
    floats = "f" in (base.kind, exponent.kind)
    return "raised(float({0}), float({1}))" if floats else "raised_whole(int({0}), int({1}))"


def _erf(x: Array) -> Array:
    """As `error_function` of the kernels."""
    t, s = 1 / (1 + 0.3275911 * np.abs(x)), x * x
    total = 0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429)))
    series = 1.1283791671 * x * (1 + s * (-1 / 3 + s * (0.1 + s * (s / 216 - 1 / 42))))
    return np.asarray(np.where(s < 0.16, series, np.copysign(1 - t * total * np.exp(-s), x)))


def _cast_code(result: DType, source: DType) -> str:
    if result == np.float16:
        return "half_value(half_bits(float({0})))"
    if source.kind == "f" and result.kind == "b":
        return "floatBitsToInt({0}) & 0x7fffffff"
    return "uint({0})" if result == np.uint32 else "{0}"


def _comparison(name: str, sign: str, numpy: Callable[..., Array]) -> Formula:
    code = f"{{0}} {sign} {{1}}"
    return Formula(name, by_type(f"!is_nan({{0}}) && !is_nan({{1}}) && {code}", code), numpy, np.dtype(bool))


add = Formula("add", "{0} + {1}", np.add)
subtract = Formula("subtract", "{0} - {1}", np.subtract)
multiply = Formula("multiply", "{0} * {1}", np.multiply)
divide = Formula(
    "divide", by_type("divided({0}, {1})", "quotient({0}, {1})", "{1} == 0u ? 0u : {0} / {1}"), _divide
)
_UNSIGNED_REST = "{1} == 0u ? 0u : {0} % {1}"
fmod = Formula("fmod", by_type("left_over({0}, {1})", "left_over_whole({0}, {1})", _UNSIGNED_REST), np.fmod)
modulo = Formula("modulo", by_type("modulo({0}, {1})", "modulo_whole({0}, {1})", _UNSIGNED_REST), np.mod)
power = Formula("power", _power_code, _power)
maximum = Formula("maximum", by_type("larger({0}, {1})", "max({0}, {1})"), np.maximum)
minimum = Formula("minimum", by_type("smaller({0}, {1})", "min({0}, {1})"), np.minimum)
clip = Formula(
    "clip",
    by_type("smaller(larger({0}, {1}), {2})", "min(max({0}, {1}), {2})"),
    lambda x, low, high: np.minimum(np.maximum(x, low), high),
)
relu = Formula("relu", by_type("larger({0}, 0.0f)", "max({0}, 0)", "{0}"), lambda x: np.maximum(x, 0))
sigmoid = Formula("sigmoid", "sigmoid({0})", lambda x: 1 / (1 + np.exp(-x)))
cast = Formula("cast", _cast_code, lambda x: x)

negative = Formula("negative", "-{0}", np.negative)
absolute = Formula("abs", by_type("fabs({0})", "size_of({0})", "{0}"), np.abs)
sign = Formula(
    "sign",
    by_type("is_nan({0}) ? {0} : sign({0})", "clamp({0}, -1, 1)", "min({0}, 1u)"),
    np.sign,
)
square = Formula("square", "{0} * {0}", np.square)
floor = Formula("floor", by_type("floor({0})", "{0}"), np.floor)
ceil = Formula("ceil", by_type("ceil({0})", "{0}"), np.ceil)
rint = Formula("round", by_type("rint({0})", "{0}"), np.round)
reciprocal = Formula("reciprocal", "1.0f / float({0})", lambda x: 1 / x)
sqrt = Formula("sqrt", "sqrt(float({0}))", np.sqrt)
rsqrt = Formula("rsqrt", "1.0f / sqrt(float({0}))", lambda x: 1 / np.sqrt(x))
exp = Formula("exp", "exp(float({0}))", np.exp)
expm1 = Formula("expm1", "exp_less_one({0})", np.expm1)
log = Formula("log", "logarithm(float({0}))", np.log)
log1p = Formula("log1p", "log_one_plus({0})", np.log1p)
erf = Formula("erf", "error_function(float({0}))", _erf)
sin = Formula("sin", "sin({0})", np.sin)
cos = Formula("cos", "cos({0})", np.cos)
tan = Formula("tan", "tan({0})", np.tan)
asin = Formula("asin", "arc_tangent({0} / sqrt((1.0f - {0}) * (1.0f + {0})))", np.arcsin)
acos = Formula("acos", "2.0f * arc_tangent(sqrt((1.0f - {0}) / (1.0f + {0})))", np.arccos)
atan = Formula("atan", "arc_tangent({0})", np.arctan)
sinh = Formula("sinh", "hyperbolic_sine({0})", np.sinh)
cosh = Formula("cosh", "0.5f * (exp({0}) + exp(-{0}))", np.cosh)
tanh = Formula("tanh", "hyperbolic_tangent({0})", np.tanh)
asinh = Formula("asinh", "area_sine({0})", np.arcsinh)
acosh = Formula("acosh", "area_cosine({0})", np.arccosh)
atanh = Formula("atanh", "0.5f * (log_one_plus({0}) - log_one_plus(-{0}))", np.arctanh)

equal = _comparison("equal", "==", np.equal)
less = _comparison("less", "<", np.less)
less_equal = _comparison("less equal", "<=", np.less_equal)
greater = _comparison("greater", ">", np.greater)
greater_equal = _comparison("greater equal", ">=", np.greater_equal)
is_nan = Formula("is nan", "is_nan({0})", np.isnan, np.dtype(bool))
logical_not = Formula("not", "{0} == 0", np.logical_not)
bitwise_not = Formula("not", "~{0}", np.invert)
bitwise_and = Formula("and", "{0} & {1}", np.bitwise_and)
bitwise_or = Formula("or", "{0} | {1}", np.bitwise_or)
bitwise_xor = Formula("xor", "{0} ^ {1}", np.bitwise_xor)
shift_left = Formula("shift left", "uint({1}) < 32u ? uint({0}) << uint({1}) : 0u", np.left_shift)
shift_right = Formula(
    "shift right",
    by_type("", "{0} >> min(uint({1}), 31u)", "{1} < 32u ? {0} >> {1} : 0u"),
    np.right_shift,
)
_select = Formula("select", "{2} != 0 ? {0} : {1}", lambda a, b, condition: np.where(condition, a, b))


def select(condition: Symbol, if_true: Symbol, if_false: Symbol) -> Symbol:
    return _select(if_true, if_false, condition)


def as_type(x: Symbol, dtype: npt.DTypeLike) -> Symbol:
    if x.dtype.kind == "f" and np.dtype(dtype) == np.int64:
        return Truncate()(x)
    return x if x.dtype == np.dtype(dtype) else cast(x, dtype=dtype)


def number_as(number: Symbol, dtype: DType) -> Symbol:
    """Return one number of 64 bits in a narrower type. A frame on which an integer type cannot hold it is an error.

    The host runs the steps on numbers that Python gave, and so makes this check.
    """
    if dtype.kind == "f" or number.dtype == dtype:
        return as_type(number, dtype)
    return Formula("cast", _cast_code, partial(_fitting, dtype))(number, dtype=dtype)


def _fitting(dtype: DType, number: Array) -> Array:
    if (narrowed := number.astype(dtype)) != number:
        raise GraphError(f"the number {number} does not fit {dtype}, the type that it must take here")
    return narrowed


def widened(x: Symbol) -> Symbol:
    """float16 as float32, for sums that would overflow it."""
    return as_type(x, np.float32) if x.dtype == np.float16 else x


def clipped(x: Symbol, low: Symbol | None, high: Symbol | None) -> Symbol:
    if low and high:
        return clip(x, low, high)
    return maximum(x, low) if low else minimum(x, high) if high else x
