"""Typed scalar expressions, which define both pixel operators and the element-wise layers of networks.

Equal expressions are one object, so common subexpressions are shared and compared with `is`.
Integers wrap at the width of their type; each knows its range, and constants fold as they are built.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np

from ..graph.bounds import Bounds, holds, hull, integer_bounds, type_bounds
from ..graph.errors import GraphError, brief
from ..graph.limits import MAX_SIDE
from ..graph.records import DType

BOOL, INT, UINT, LONG, FLOAT, DOUBLE = (np.dtype(name) for name in ("?", "i4", "u4", "i8", "f4", "f8"))
ULONG = np.dtype("u8")  # only in networks that NumPy evaluates
_RANK = {dtype: rank for rank, dtype in enumerate((BOOL, INT, UINT, LONG, ULONG, FLOAT, DOUBLE))}
ALONG_X, ALONG_Y, ALONG_Z = 1, 2, 4
COMPARISONS = {"lt": operator.lt, "le": operator.le, "eq": operator.eq, "ne": operator.ne}
BITWISE = ("and", "or", "xor")
_WITHOUT_NAN = {"smaller": "min", "larger": "max"}

Operand: TypeAlias = "Expr | int | float"
_interned: weakref.WeakValueDictionary[Hashable, Expr] = weakref.WeakValueDictionary()


def _forward(op: str) -> Callable[[Expr, Operand], Expr]:
    return lambda a, b: binary(op, a, b)


def _reflected(op: str) -> Callable[[Expr, Operand], Expr]:
    return lambda a, b: binary(op, b, a)


class Expr:
    """An expression with one value at each position of a plane, or at each element of a tensor.

    It applies the operation `op` to `args`. `bounds` is the range of an integer's values, `value` holds what is not
    an expression (such as a constant's number), and `varies` says along which axes of a plane the value changes.
    """

    __slots__ = ("__weakref__", "args", "bounds", "dtype", "op", "value", "varies")

    def __init__(
        self, op: str, args: tuple[Expr, ...], dtype: DType, bounds: Bounds, value: Any, varies: int
    ) -> None:
        self.op, self.args, self.dtype = op, args, dtype
        self.bounds, self.value, self.varies = bounds, value, varies

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    @property
    def operation(self) -> str:
        """The name of the function for a call of the math library, and otherwise `op`."""
        return str(self.value) if self.op == "call" else self.op

    __add__, __radd__ = _forward("add"), _reflected("add")
    __sub__, __rsub__ = _forward("sub"), _reflected("sub")
    __mul__, __rmul__ = _forward("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _forward("fdiv"), _reflected("fdiv")
    __floordiv__, __rfloordiv__ = _forward("div"), _reflected("div")
    __mod__, __rmod__ = _forward("mod"), _reflected("mod")
    __pow__, __rpow__ = _forward("pow"), _reflected("pow")
    __and__, __rand__ = _forward("and"), _reflected("and")
    __or__, __ror__ = _forward("or"), _reflected("or")
    __xor__, __rxor__ = _forward("xor"), _reflected("xor")
    __lshift__, __rlshift__ = _forward("shl"), _reflected("shl")
    __rshift__, __rrshift__ = _forward("shr"), _reflected("shr")
    __lt__, __gt__ = _forward("lt"), _reflected("lt")
    __le__, __ge__ = _forward("le"), _reflected("le")

    def __neg__(self) -> Expr:
        return self * -1 if self.is_float else 0 - self

    def __invert__(self) -> Expr:
        return self ^ (
            True if self.dtype == BOOL else type_bounds(self.dtype)[1] if self.dtype == UINT else -1
        )

    def __abs__(self) -> Expr:
        if self.is_float:
            return make("abs", (self,), self.dtype)
        low, high = self.bounds
        return self if low >= 0 else make("abs", (self,), self.dtype, (max(low, -high, 0), max(-low, high)))

    def __bool__(self) -> bool:
        raise TypeError("a pixel expression has no truth value; choose with where()")

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}>"


def _identity(value: object) -> Hashable:
    """Returns a key for `value` that keeps no plane alive.

    A plane of state refers back to the expressions that read it, so a strong reference would keep their entries in
    the table for ever.
    """
    if isinstance(value, tuple):
        return tuple(map(_identity, value))
    if isinstance(value, float):
        return value.hex()
    return id(value) if type(value).__hash__ is object.__hash__ else value


def make(
    op: str,
    args: tuple[Expr, ...],
    dtype: DType,
    bounds: Bounds | None = None,
    value: Hashable = None,
    varies: int = 0,
) -> Expr:
    """Returns the unique expression with these parts. Bounds that overflow `dtype` become its whole range."""
    limits = type_bounds(dtype)
    if bounds is None or not holds(limits, bounds):
        bounds = limits
    if bounds[0] == bounds[1] and dtype.kind != "f" and op != "const":
        return const(bounds[0], dtype)
    key = op, dtype, bounds, _identity(value), *map(id, args)
    if (found := _interned.get(key)) is None:
        for arg in args:
            varies |= arg.varies
        found = _interned.setdefault(key, Expr(op, args, dtype, bounds, value, varies))
    return found


def const(value: float, dtype: DType) -> Expr:
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return make("const", (), dtype, value=float(dtype.type(value)))
    low, high = type_bounds(dtype)
    wrapped = (int(value) - low) % (high - low + 1) + low
    return make("const", (), dtype, (wrapped, wrapped), wrapped)


def uniform(value: float) -> Expr:
    """Wraps a number that depends on the frame's size, and returns it as an expression.

    The number is passed to the kernel as an argument, so that all frame sizes share one kernel.
    """
    if isinstance(value, float):
        return make("uniform", (), FLOAT, value=float(np.float32(value)))
    return make("uniform", (), INT, (0, MAX_SIDE) if 0 <= value <= MAX_SIDE else None, value)


X, Y, Z = (
    make(name, (), INT, (0, MAX_SIDE), varies=axis)
    for name, axis in (("x", ALONG_X), ("y", ALONG_Y), ("z", ALONG_Z))
)


def wrap(value: object, beside: object = None) -> Expr:
    """Returns `value` as an expression. A Python number takes the precision of the operand `beside` it."""
    if isinstance(value, Expr):
        return value
    if isinstance(value, bool | np.bool_):
        return const(bool(value), BOOL)
    other = beside.dtype if isinstance(beside, Expr) else INT
    if isinstance(value, int | np.integer):
        if other.kind == "f":
            return const(int(value), other)
        fitting = (kind for kind in (INT, UINT, LONG) if holds(type_bounds(kind), (int(value), int(value))))
        return const(int(value), next(fitting, DOUBLE))
    if isinstance(value, float | np.floating):
        return const(float(value), DOUBLE if other.itemsize > 4 else FLOAT)
    raise GraphError(f"a pixel expression takes numbers, not {brief(value)}")


def convert(value: Operand, dtype: DType, bounds: Bounds | None = None) -> Expr:
    """Converts `value` as C does.

    Integers wrap round. Floats are truncated and must fit, and `bounds` is their range.
    """
    a = wrap(value)
    if a.dtype == dtype:
        return a
    if dtype == BOOL:
        return binary("ne", a, 0)
    if a.op == "const" and np.isfinite(a.value):
        return const(a.value, dtype)
    return make("convert", (a,), dtype, None if dtype.kind == "f" else bounds if a.is_float else a.bounds)


def _promote(first: Operand, second: Operand, least: DType) -> tuple[Expr, Expr]:
    a, b = wrap(first, second), wrap(second, first)
    dtype = max(a.dtype, b.dtype, least, key=_RANK.__getitem__)
    if dtype == FLOAT and max(a.dtype.itemsize, b.dtype.itemsize) > 4:
        dtype = DOUBLE
    return convert(a, dtype), convert(b, dtype)


def where(condition: Operand, chosen: Operand, otherwise: Operand) -> Expr:
    """Returns `chosen` where `condition` is true or non-zero, and `otherwise` elsewhere."""
    test = convert(condition, BOOL)
    a, b = _promote(chosen, otherwise, BOOL)
    if test.op == "const" or a is b:
        return b if test.value == 0 else a
    if a.dtype == BOOL:
        return (test & a) | (~test & b)
    return make("select", (test, a, b), a.dtype, hull(a.bounds, b.bounds))


def function(name: str, value: Operand) -> Expr:
    """Returns `sqrt`, `floor`, `rint` or another built-in function of one float."""
    a = _promote(value, value, FLOAT)[0]
    return make(name, (a,), a.dtype)


def variable(name: Hashable, dtype: DType, bounds: Bounds | None = None) -> Expr:
    """Returns an input of an expression. Kernels refer to it by `name`, and NumPy's evaluator asks for its value."""
    return make("variable", (), dtype, bounds, name)


def call(name: str, *operands: Operand, least: DType = INT, result: DType | None = None) -> Expr:
    """Returns a call of a function of the math library. See `ir/math_library.py` for the functions.

    The operands are converted to one type, which is at least `least`. That is the result's type too, unless
    `result` gives another.
    """
    widest = wrap(operands[0])
    for operand in operands:
        widest = _promote(widest, operand, least)[0]
    args = tuple(convert(wrap(operand, widest), widest.dtype) for operand in operands)
    return make("call", args, widest.dtype if result is None else result, value=name)


def binary(op: str, first: Operand, second: Operand) -> Expr:
    least = FLOAT if op in ("fdiv", "atan2") else BOOL if op in BITWISE else INT
    a, b = _promote(first, second, least)
    if op in COMPARISONS:
        return _compare(op, a, b)
    if op == "pow":
        return _power(a, b)
    if not a.is_float:
        op = _WITHOUT_NAN.get(op, op)
    if a.op == "const" and op in ("add", "mul", "min", "max", *BITWISE):
        a, b = b, a
    return _float_binary(op, a, b) if a.is_float else _integer_binary(op, a, b)


def _compare(op: str, a: Expr, b: Expr) -> Expr:
    if not a.is_float:
        if a is b:
            return const(COMPARISONS[op](0, 0), BOOL)
        low, high = integer_bounds("sub", a.bounds, b.bounds)
        answers = {COMPARISONS[op](difference, 0) for difference in (low, high, min(max(low, 0), high))}
        if len(answers) == 1:
            return const(answers.pop(), BOOL)
    return make(op, (a, b), BOOL)


def _power(base: Expr, exponent: Expr) -> Expr:
    if exponent.op == "const" and exponent.value in range(9):
        result = const(1, base.dtype)
        for _ in range(int(exponent.value)):
            result = result * base
        return result
    a, b = _promote(base, exponent, FLOAT)
    return make("pow", (a, b), a.dtype)


def _float_binary(op: str, a: Expr, b: Expr) -> Expr:
    if op in (*BITWISE, "shl", "shr"):
        raise GraphError("bitwise operators and shifts take integers, not floats")
    if op in ("div", "mod"):
        quotient = function("floor", a / b)
        return quotient if op == "div" else a - quotient * b
    if b.op == "const" and b.value == {"add": 0, "sub": 0, "mul": 1, "fdiv": 1}.get(op):
        return a
    if op == "mul" and b.op == "const" and b.value == 0 and a.dtype == FLOAT:
        b = uniform(b.value)  # a shader compiler would make the product 0 even of a NaN
    return make(op, (a, b), a.dtype)


def _integer_binary(op: str, a: Expr, b: Expr) -> Expr:
    if op in ("shl", "shr") and not holds((0, 8 * a.dtype.itemsize - 1), b.bounds):
        b = b & (8 * a.dtype.itemsize - 1)
    if a.op == b.op == "const" and op in (*BITWISE, "mod"):
        fold = getattr(operator, f"__{op}__")
        return const(fold(a.value, b.value) if b.value or op != "mod" else 0, a.dtype)
    if b.op == "const" and (simpler := _with_constant(op, a, b.value)) is not None:
        return simpler
    if op in ("div", "mod") and (a.bounds[0] < 0 or b.bounds[0] <= 0):
        return _floor_divide(op, a, b)
    if op in ("min", "max"):
        for smaller, larger in ((a, b), (b, a)):
            if smaller.bounds[1] <= larger.bounds[0]:
                return smaller if op == "min" else larger
    return make(op, (a, b), a.dtype, None if a.dtype == BOOL else integer_bounds(op, a.bounds, b.bounds))


def _with_constant(op: str, a: Expr, k: int) -> Expr | None:
    if a.dtype == BOOL:
        return None if op == "xor" and k else a if bool(k) == (op == "and") else const(k, BOOL)
    if (k == 0 and op in ("add", "sub", "or", "xor", "shl", "shr")) or (k == 1 and op == "mul"):
        return a
    if op == "sub" and a.dtype == INT:
        return a + const(-k, INT)
    if op == "add" and a.op == "add" and a.args[1].op == "const":
        return a.args[0] + const(a.args[1].value + k, a.dtype)
    if op in ("div", "mod") and k > 0 and k & (k - 1) == 0:
        return a >> (k.bit_length() - 1) if op == "div" else a & (k - 1)
    return None


def _floor_divide(op: str, a: Expr, b: Expr) -> Expr:
    """Returns Python's `//` or `%`, or 0 for a divisor of 0.

    It divides the magnitudes, since that is the only division that every device defines.
    """
    if a.dtype == LONG:
        return make(op, (a, b), LONG)
    size, step = convert(abs(a), UINT), binary("max", convert(abs(b), UINT), 1)
    whole = convert(size // step, a.dtype)
    inexact = binary("ne", size % step, 0)
    quotient = where((a < 0) ^ (b < 0), -whole - inexact, whole)
    return where(binary("eq", b, 0), 0, quotient if op == "div" else a - quotient * b)


def walk(roots: Iterable[Expr]) -> Iterator[Expr]:
    """Yields every expression under `roots` once, operands first. It is not recursive, since chains can be long."""
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        expr, expanded = stack.pop()
        if expanded:
            yield expr
        elif expr not in seen:
            seen.add(expr)
            stack.append((expr, True))
            stack.extend((arg, False) for arg in reversed(expr.args))


def rewrite(roots: Iterable[Expr], change: Callable[[Expr], Expr]) -> tuple[Expr, ...]:
    """Returns `roots` with `change` applied to every expression, operands first.

    A sum whose operands changed is only rebuilt, and is not passed to `change`.
    """
    roots = tuple(roots)
    new: dict[Expr, Expr] = {}
    for expr in walk(roots):
        args = tuple(new[arg] for arg in expr.args)
        if args != expr.args and expr.op == "add":
            new[expr] = args[0] + args[1]  # offsets combine, so that neighbouring pixels share their loads
        else:
            new[expr] = change(
                make(expr.op, args, expr.dtype, expr.bounds, expr.value, expr.varies & ALONG_Z)
                if args != expr.args
                else expr
            )
    return tuple(new[root] for root in roots)
