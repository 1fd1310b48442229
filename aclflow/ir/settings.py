"""How a definition reads its arguments, each of which may be a plain value, a `Param` or a tensor."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..graph.bounds import Bounds
from ..graph.errors import GraphError
from ..graph.params import Param
from ..graph.records import Array, DType
from ..graph.spec import Spec
from .arithmetic import clamp, saturate
from .expr import FLOAT, INT, Expr, const, convert, function, make
from .network import Symbol
from .tensor import Storage, Tensor, stored

_SIMPLIFYING = -1, 0, 1, 255  # these let whole operations drop out


@dataclass(frozen=True, eq=False)
class Argument:
    """A scalar that is passed to kernels with each frame. It is the result of `derive` on the value of `source`."""

    source: object
    derive: Callable[[Any], float]


@dataclass(frozen=True, eq=False)
class Table:
    """An array that `derive` computes from the values of `params`.

    It is uploaded once, and again when one changes.
    """

    params: tuple[Param, ...]
    derive: Callable[..., Array]


def current(setting: object) -> Any:
    """Returns the present value of a `Param`, or a plain value unchanged."""
    return setting.value if isinstance(setting, Param) else setting


def given(value: float, dtype: DType) -> Expr:
    """Returns a user's number as an expression.

    Most numbers become kernel arguments rather than literals, so that one compiled kernel serves every value.
    """
    exact = const(value, dtype)
    if exact.value in _SIMPLIFYING or dtype.itemsize > 4:  # only NumPy has 64 bits
        return exact
    bounds = None if exact.is_float else (1, exact.value) if exact.value > 0 else (exact.value, -1)
    return make("uniform", (), dtype, bounds, exact.value)


def derived(
    setting: object, derive: Callable[[Any], float], dtype: DType, bounds: Bounds | None = None
) -> Expr:
    """Returns an expression for `derive` of a plain value or a `Param`. The host evaluates `derive`."""
    if isinstance(setting, Param):
        return make("argument", (), dtype, bounds, Argument(setting, derive))
    return given(derive(setting), dtype)


def is_wide_number(value: Spec | Symbol) -> bool:
    """Returns whether `value` is one number of 64 bits, which is how Python's numbers are described."""
    return not value.shape and value.dtype.itemsize > 4


def one_value(tensor: Tensor) -> Expr:
    """Returns the element of a tensor that holds a single number, or raises a `GraphError`."""
    if tensor.spec.records or math.prod(tensor.spec.shape) != 1:
        raise GraphError(f"expected one number for each frame, not {tensor.spec}")
    return tensor.channels[0].at(0, 0)


def real(setting: object, dtype: DType = FLOAT) -> Expr:
    """Converts a plain number, a `Param` or a one-element tensor to a floating-point expression."""
    if isinstance(setting, Tensor):
        return convert(one_value(setting), dtype)
    return derived(setting, float, dtype)


def whole(setting: object, bounds: Bounds, rounding: str = "rint", dtype: DType = INT) -> Expr:
    """Converts a plain number, a `Param` or a one-element tensor to an integer expression.

    The value is clamped to `bounds`, which must fit in `dtype`. `rounding` is "rint", "floor" or "ceil".
    """
    if not isinstance(setting, Tensor):
        return derived(
            setting, lambda v: int(getattr(np, rounding)(np.clip(float(v), *bounds))), dtype, bounds
        )
    value = one_value(setting)
    return clamp(saturate(function(rounding, value) if value.is_float else value, dtype), *bounds)


def table(derive: Callable[..., Array], *settings: object) -> Tensor:
    """Returns a tensor that contains the array `derive(*settings)`, where each setting is a plain value or a `Param`.

    The array is computed again when a `Param` changes, and must always have the same shape and type.
    """
    params = tuple(setting for setting in settings if isinstance(setting, Param))
    example = derive(*map(current, settings))

    def update(*values: object) -> Array:
        latest = dict(zip(params, values, strict=True))
        return derive(*(latest[each] if isinstance(each, Param) else each for each in settings))

    origin = Table(params, update if params else lambda: example)
    return stored(Storage(Spec(example.shape, example.dtype), origin))
