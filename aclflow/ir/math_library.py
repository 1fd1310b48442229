"""The math library of networks: functions on expressions that follow NumPy's rules on every device.

NumPy evaluates a call with its own function of the same name. A device calls `<name>_<type>` in
`kernels/nn_math.kernel`, which only the kernels of networks include. Pixel operators use the devices' built-in
functions instead, which are faster but less accurate, and are undefined for some arguments.

A function belongs here only if it cannot be composed from the others, as when it needs a loop or the bits of a float.
"""

from __future__ import annotations

from collections.abc import Callable

from .expr import BOOL, FLOAT, INT, Expr, Operand, binary, call, wrap


def _of_one_float(name: str) -> Callable[[Operand], Expr]:
    return lambda x: call(name, x, least=FLOAT)


expm1, log, log1p = map(_of_one_float, ("expm1", "log", "log1p"))
tan, arcsin, arccos, arctan = map(_of_one_float, ("tan", "arcsin", "arccos", "arctan"))
sinh, cosh, tanh = map(_of_one_float, ("sinh", "cosh", "tanh"))
arcsinh, arccosh, arctanh = map(_of_one_float, ("arcsinh", "arccosh", "arctanh"))


def divide(a: Operand, b: Operand) -> Expr:
    """Returns `a / b` as ONNX defines it.

    A quotient of floats is corrected on devices whose own division is inexact. A quotient of integers is rounded
    toward zero, and is 0 where `b` is 0.
    """
    return call("divide", a, b)


def fmod(a: Operand, b: Operand) -> Expr:
    """Returns the exact remainder that has the sign of `a`. For integers it is 0 where `b` is 0."""
    return call("fmod", a, b)


def remainder(a: Operand, b: Operand) -> Expr:
    """Returns the exact remainder that has the sign of `b`. For integers it is 0 where `b` is 0."""
    return call("remainder", a, b)


def power(base: Operand, exponent: Operand) -> Expr:
    """Returns `base ** exponent`. For two integers, the result wraps round and loses its fraction."""
    return call("power", base, exponent)


def left_shift(x: Operand, amount: Operand) -> Expr:
    """Returns `x << amount`. Unlike that operator, it shifts all bits out if `amount` is the width or more."""
    return call("left_shift", x, amount)


def right_shift(x: Operand, amount: Operand) -> Expr:
    """Returns `x >> amount`. Unlike that operator, it shifts all bits out if `amount` is the width or more."""
    return call("right_shift", x, amount)


def sign(x: Operand) -> Expr:
    """Returns -1, 0 or 1 by the sign of `x`, and NaN for NaN."""
    return call("sign", x)


def copysign(size: Operand, signed: Operand) -> Expr:
    return call("copysign", size, signed, least=FLOAT)


def float_bits(x: Expr) -> Expr:
    """Returns the bits of a float32 as an int32."""
    return call("bits", x, result=INT)


def fast_less(a: Operand, b: Operand) -> Expr:
    """Returns `a < b` without the test for NaN that `<` makes, so a device may give either answer for a NaN."""
    return call("less", a, b, result=BOOL) if _has_float(a, b) else binary("lt", a, b)


def fast_clip(x: Operand, low: Operand, high: Operand) -> Expr:
    """Returns a float held between two limits. A device may turn a NaN into any value."""
    return call("clip", x, low, high, least=FLOAT)


def propagate_nan(x: Expr, result: Expr) -> Expr:
    """Returns `result`, which must be NaN in NumPy wherever `x` is, and makes that hold on every device."""
    return call("propagate_nan", x, result, least=FLOAT)


def _has_float(*operands: Operand) -> bool:
    return any(wrap(each).is_float for each in operands)
