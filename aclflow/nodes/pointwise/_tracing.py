"""Traces a user's `@kernel` function, by calling it with symbolic values that record its arithmetic."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from contextvars import ContextVar
from functools import partial, reduce
from typing import Any, NoReturn

import numpy as np

from ...graph.bounds import holds, hull, integer_bounds, type_bounds
from ...graph.errors import GraphError, brief, one_of
from ...graph.records import DType
from ...ir import arithmetic
from ...ir.borders import Border
from ...ir.expr import BOOL, FLOAT, INT, LONG, UINT, Expr, binary, convert, function, where, wrap
from ...ir.tensor import Channel

_MAX_PATHS = 256
_MAX_REACH = 127
_decide: ContextVar[Callable[[Expr], bool]] = ContextVar("decide")
_wraps: ContextVar[bool] = ContextVar("wraps")
_ARITHMETIC = {"add": "add", "subtract": "sub", "multiply": "mul"}

_UFUNCS: dict[str, Callable[..., Any]] = {
    **{
        name: partial(function, name)
        for name in ("sqrt", "exp", "log", "sin", "cos", "tanh", "floor", "rint")
    },
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "power": operator.pow,
    "negative": operator.neg,
    "absolute": abs,
    "square": lambda a: _compute("multiply", [a, a]),
    "ceil": partial(function, "ceil"),
    "hypot": lambda a, b: arithmetic.sqrt(arithmetic.as_float(a) ** 2 + arithmetic.as_float(b) ** 2),
    "arctan2": partial(binary, "atan2"),
    "minimum": arithmetic.smallest,
    "maximum": arithmetic.largest,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": arithmetic.equal,
    "not_equal": arithmetic.unequal,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "invert": operator.invert,
    "left_shift": operator.lshift,
    "right_shift": operator.rshift,
    "where": where,
    "clip": lambda a, low, high: arithmetic.smallest(arithmetic.largest(a, low), high),
    "round": partial(function, "rint"),
}


# These give the same relative precision whatever the size of their operands.
_SCALING = "multiply", "divide", "power", "hypot", "arctan2"


def has_32_bit_integers(types: Collection[DType]) -> bool:
    return any(dtype.kind in "iu" and dtype.itemsize == 4 for dtype in types)


def expression(value: object) -> Expr:
    """Converts a value that the user's function returned to an expression, in the precision of its pixels."""
    if isinstance(value, TracedNumber):
        return value._beside_pixels()
    return value._expr if isinstance(value, TracedValue) else wrap(value)


def _exact(name: str, operands: list[Expr]) -> list[Expr]:
    """Converts integer operands to the first type that holds them and their result, unless they are to wrap round."""
    if _wraps.get() or any(each.is_float or each.dtype == LONG for each in operands):
        return operands
    ranges = [each.bounds for each in operands]
    low, high = ranges[0]
    is_signed_square = name == "multiply" and operands[0] is operands[1] and low < 0
    if is_signed_square and 2**31 <= max(-low, high) ** 2 < 2**32:
        return _exact(name, [abs(operands[0])] * 2)  # a square has no sign, so it fits uint32
    if name in _ARITHMETIC:
        ranges.append(integer_bounds(_ARITHMETIC[name], *ranges))
    elif name == "left_shift":
        ranges.append(integer_bounds("shl", ranges[0], (0, min(max(ranges[1][1], 0), 63))))
    elif name in ("negative", "invert"):
        ranges.append((~high, -low))
    elif name in ("absolute", "floor_divide"):
        ranges.append((0, max(-low, 0)))
    dtype = next((each for each in (INT, UINT) if holds(type_bounds(each), hull(*ranges))), LONG)
    if dtype == INT and not any(each.dtype == UINT for each in operands):
        return operands
    return [each if each.dtype == BOOL else convert(each, dtype) for each in operands]


def _compute(name: str, operands: list[Expr]) -> Expr:
    if name == "where" and len(operands) == 3:
        return where(operands[0], *_exact(name, operands[1:]))
    if name == "power" and not any(each.is_float for each in operands) and not _wraps.get():
        base, exponent = operands
        if exponent.op == "const" and exponent.value in range(2, 9):
            return reduce(lambda a, b: _compute("multiply", [a, b]), [base] * exponent.value)
    result: Expr = _UFUNCS[name](*_exact(name, operands))
    return result


def _apply(name: str, *args: object) -> TracedValue:
    if name not in _UFUNCS:
        raise GraphError(f"np.{name} cannot be used on pixels; use {one_of(sorted(_UFUNCS))}")
    numbers = [arg for arg in args if isinstance(arg, TracedNumber)]
    pixels = [arg._expr for arg in args if isinstance(arg, TracedValue) and not isinstance(arg, TracedNumber)]
    adds_integers = name not in _SCALING and any(each.dtype.kind in "iu" for each in pixels)

    def operand(arg: object) -> object:
        if isinstance(arg, TracedNumber) and pixels:
            return arg._beside_pixels(adds_integers=adds_integers)
        return arg._expr if isinstance(arg, TracedValue) else arg

    exprs = [operand(arg) for arg in args]
    beside = max((each for each in exprs if isinstance(each, Expr)), key=lambda each: each.dtype.itemsize)
    result = _compute(name, [wrap(each, beside) for each in exprs])
    return TracedValue(result) if pixels else TracedNumber(result, numbers[0]._types)


class TracedValue(np.lib.mixins.NDArrayOperatorsMixin):
    """A symbolic number at the pixel being computed. Python's operators reach it as NumPy's ufuncs."""

    def __init__(self, expr: Expr) -> None:
        self._expr = expr

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: object, **options: object) -> TracedValue:
        return _apply(ufunc.__name__, *args)

    def __array_function__(
        self, called: Callable[..., Any], _: object, args: Sequence[object], __: object
    ) -> TracedValue:
        return _apply(called.__name__, *args)

    def __bool__(self) -> bool:
        test = convert(self._expr, BOOL)
        return bool(test.value) if test.op == "const" else _decide.get()(test)

    def __round__(self) -> TracedValue:
        return _apply("rint", self)

    def __float__(self) -> NoReturn:
        raise GraphError("a pixel is not a Python number; use NumPy's functions (np.sqrt, np.floor) on it")

    __int__ = __index__ = __float__


class TracedNumber(TracedValue):
    """A symbolic 64-bit number that is the same at every pixel: a `Param`, or a number from Python.

    Arithmetic among such numbers keeps all their digits. One is rounded to float32 only when it is combined with
    a pixel. `types` are the types of the kernel's images, and wide ones may prevent that rounding.
    """

    def __init__(self, expr: Expr, types: Collection[DType]) -> None:
        super().__init__(expr)
        self._types = types

    def _beside_pixels(self, *, adds_integers: bool = False) -> Expr:
        has_64_bits = any(dtype.itemsize > 4 for dtype in self._types)
        if (
            self._expr.dtype.itemsize <= 4
            or has_64_bits
            or (adds_integers and has_32_bit_integers(self._types))
        ):
            return self._expr
        return convert(self._expr, FLOAT)


class TracedPixel(TracedValue):
    """A symbolic pixel of an input image. `p[dy, dx]` is a neighbour, and `p.channels` has all of its channels."""

    def __init__(self, channel: Channel, border: Border) -> None:
        super().__init__(channel.here)
        self._channel, self._border = channel, border
        self._unpacked = False

    def __getitem__(self, offset: tuple[int, int]) -> TracedValue:
        valid = isinstance(offset, tuple) and len(offset) == 2
        if not (valid and all(isinstance(d, int | np.integer) and abs(d) <= _MAX_REACH for d in offset)):
            raise GraphError(
                f"a neighbour is p[dy, dx], with whole numbers up to {_MAX_REACH}, not {brief(offset)}"
            )
        return TracedValue(self._channel.near(int(offset[0]), int(offset[1]), self._border))

    @property
    def channels(self) -> tuple[TracedPixel, ...]:
        self._unpacked = True
        return tuple(TracedPixel(channel, self._border) for channel in self._channel.plane)

    def __iter__(self) -> Iterator[TracedPixel]:
        return iter(self.channels)


def trace_branches(call: Callable[[], object], *, wraps: bool) -> list[Expr]:
    """Traces `call` along every path that its `if`s, `min`s and `and`s can take, and joins the results with `where`.

    It returns an expression for each value that `call` returns. With `wraps`, integers wrap round at 32 bits.
    Otherwise they take the type that their values need.
    """
    paths = 0

    def follow(answers: dict[Expr, bool]) -> list[Expr]:
        nonlocal paths
        if (paths := paths + 1) > _MAX_PATHS or len(answers) > _MAX_PATHS:
            raise GraphError(
                f"it branches in over {_MAX_PATHS} ways; use np.where, np.minimum and np.maximum"
            )
        taken = dict(answers)

        def decide(test: Expr) -> bool:
            if len(taken) > _MAX_PATHS:
                raise GraphError("a loop in it runs for a number of turns that depends on a pixel")
            return taken.setdefault(test, True)

        token = _decide.set(decide)
        try:
            returned = call()
        finally:
            _decide.reset(token)
        results = [
            expression(each) for each in (returned if isinstance(returned, tuple | list) else [returned])
        ]
        tests = list(taken)
        for depth in reversed(range(len(answers), len(tests))):
            others = follow({**{test: taken[test] for test in tests[:depth]}, tests[depth]: False})
            if len(others) != len(results):
                raise GraphError("every branch must return the same number of channels")
            results = [_compute("where", [tests[depth], *pair]) for pair in zip(results, others, strict=True)]
        return results

    wrapping = _wraps.set(wraps)
    try:
        return follow({})
    finally:
        _wraps.reset(wrapping)
