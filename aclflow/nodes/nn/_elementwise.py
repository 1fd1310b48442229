"""Arithmetic, comparison and logic on each element."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt

from ...graph.records import DType
from ...graph.stream import Stream
from ...ir.network import Symbol
from ...layers import formulas as f
from ..build import checks as check
from ..build.construction import node
from ..build.network import network, tensor
from ._arguments import Weights, alike, holding, in_32_bits, layer

_TYPES = "bool uint8 int8 uint16 int16 uint32 int32 int64 float16 float32"
_OF_FLOATS = "Applies the function of the same name to each element. The elements must be floats."
_OF_NUMBERS = "Applies the function of the same name to each element. `round` rounds halves to even."
_ARITHMETIC = """Computes an arithmetic operation on each pair of elements, with NumPy's broadcasting.

Either operand may be an array or a number. Integers wrap around on overflow. Integer division rounds towards zero,
and returns 0 where `b` is 0. The result of `mod` has the sign of `b`.
"""
_COMPARISON = "Compares each pair of elements, with NumPy's broadcasting, and returns booleans."
_LOGIC = "Computes a logical operation on each pair of booleans, with NumPy's broadcasting."


class Unary(Protocol):
    def __call__(self, s: Stream, *, device: str | None = None) -> Stream: ...


class Binary(Protocol):
    def __call__(self, a: Weights, b: Weights, *, device: str | None = None) -> Stream: ...


def _named(build: Any, name: str, doc: str) -> Any:
    build.__name__, build.__qualname__, build.__doc__ = name, name, doc
    return node(build)


def unary(name: str, formula: Callable[[Symbol], Symbol], kinds: str, doc: str) -> Unary:
    def build(s: Stream, *, device: str | None = None) -> Stream:
        return layer(formula, s, kinds, device)

    named: Unary = _named(build, name, doc)
    return named


def _binary(name: str, formula: Callable[[Symbol, Symbol], Symbol], kinds: str, doc: str) -> Binary:
    def define(*operands: Symbol) -> Symbol:
        return formula(*(holding(each, kinds) for each in alike(operands)))

    def build(a: Weights, b: Weights, *, device: str | None = None) -> Stream:
        return network(define, tensor("a", a, exact=True), tensor("b", b, exact=True), device=device)

    named: Binary = _named(build, name, doc)
    return named


abs = unary("abs", f.absolute, "numbers", _OF_NUMBERS)
ceil = unary("ceil", f.ceil, "numbers", _OF_NUMBERS)
floor = unary("floor", f.floor, "numbers", _OF_NUMBERS)
negative = unary("negative", f.negative, "numbers", _OF_NUMBERS)
round = unary("round", f.rint, "numbers", _OF_NUMBERS)
sign = unary("sign", f.sign, "numbers", _OF_NUMBERS)
square = unary("square", f.square, "numbers", _OF_NUMBERS)

cos = unary("cos", f.cos, "floats", _OF_FLOATS)
erf = unary("erf", f.erf, "floats", _OF_FLOATS)
exp = unary("exp", f.exp, "floats", _OF_FLOATS)
log = unary("log", f.log, "floats", _OF_FLOATS)
reciprocal = unary("reciprocal", f.reciprocal, "floats", _OF_FLOATS)
rsqrt = unary("rsqrt", f.rsqrt, "floats", _OF_FLOATS)
sin = unary("sin", f.sin, "floats", _OF_FLOATS)
sqrt = unary("sqrt", f.sqrt, "floats", _OF_FLOATS)

add = _binary("add", f.add, "numbers", _ARITHMETIC)
subtract = _binary("subtract", f.subtract, "numbers", _ARITHMETIC)
multiply = _binary("multiply", f.multiply, "numbers", _ARITHMETIC)
divide = _binary("divide", f.divide, "numbers", _ARITHMETIC)
mod = _binary("mod", f.modulo, "numbers", _ARITHMETIC)
power = _binary("power", f.power, "numbers", _ARITHMETIC)
maximum = _binary("maximum", f.maximum, "numbers", _ARITHMETIC)
minimum = _binary("minimum", f.minimum, "numbers", _ARITHMETIC)
squared_difference = _binary(
    "squared_difference", lambda a, b: f.square(f.subtract(a, b)), "numbers", _ARITHMETIC
)

equal = _binary("equal", f.equal, "anything", _COMPARISON)
not_equal = _binary("not_equal", lambda a, b: f.logical_not(f.equal(a, b)), "anything", _COMPARISON)
less = _binary("less", f.less, "anything", _COMPARISON)
less_equal = _binary("less_equal", f.less_equal, "anything", _COMPARISON)
greater = _binary("greater", f.greater, "anything", _COMPARISON)
greater_equal = _binary("greater_equal", f.greater_equal, "anything", _COMPARISON)

logical_and = _binary("logical_and", f.bitwise_and, "booleans", _LOGIC)
logical_or = _binary("logical_or", f.bitwise_or, "booleans", _LOGIC)
logical_xor = _binary("logical_xor", f.bitwise_xor, "booleans", _LOGIC)
logical_not = unary("logical_not", f.logical_not, "booleans", "Negates each boolean.")


@node
def select(condition: Weights, a: Weights, b: Weights, *, device: str | None = None) -> Stream:
    """Returns `a` where the boolean `condition` is true and `b` elsewhere, with NumPy's broadcasting."""

    def define(where: Symbol, *choices: Symbol) -> Symbol:
        if where.shape and not any(each.shape and each.value is None for each in choices):
            # The choices make a tensor, so floats have 32 bits.
            choices = tuple(e if e.dtype.kind != "f" else in_32_bits(e) for e in choices)
        return f.select(holding(where, "booleans"), *alike(choices))

    choices = tensor("a", a, exact=True), tensor("b", b, exact=True)
    return network(define, tensor("condition", condition), *choices, device=device)


@node
def clip(
    s: Stream, low: Weights | None = None, high: Weights | None = None, *, device: str | None = None
) -> Stream:
    """Clamps `s` between `low` and `high`. Use it for a bounded ReLU: ReLU6 is `clip(s, 0, 6)`."""

    bounds = {
        name: tensor(name, e, exact=True) for name, e in (("low", low), ("high", high)) if e is not None
    }

    def define(x: Symbol, *limits: Symbol) -> Symbol:
        x, *ends = alike([holding(x, "numbers"), *limits])
        given = dict(zip(bounds, ends, strict=True))
        return f.clipped(x, given.get("low"), given.get("high"))

    return network(define, check.stream(s), *bounds.values(), device=device)


def element_type(dtype: npt.DTypeLike) -> DType:
    return check.data_type(dtype, list(map(np.dtype, _TYPES.split())))


@node
def cast(s: Stream, dtype: npt.DTypeLike, *, device: str | None = None) -> Stream:
    """Converts `s` to another type. Fractions are truncated, and integers wrap around.

    Floats outside the range of int64 saturate, and NaN becomes 0. The result is unspecified for a float outside the
    range of a narrower integer type. To round and saturate instead, use `quantize`.
    """
    chosen = element_type(dtype)
    return layer(lambda x: f.as_type(x, chosen), s, "anything", device)
