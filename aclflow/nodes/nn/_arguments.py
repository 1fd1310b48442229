"""Checks that the layers share."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from ...compiler.network.host_steps import is_host_number
from ...graph.errors import GraphError, brief
from ...graph.limits import MAX_SIDE
from ...graph.params import Param
from ...graph.records import DType
from ...graph.stream import Stream
from ...ir.network import Symbol
from ...layers.formulas import as_type, number_as
from ..build import checks as check
from ..build.network import network, tensor

Weights: TypeAlias = Stream | Param | npt.ArrayLike
Sides: TypeAlias = int | Sequence[int]
KINDS = {"floats": "f", "numbers": "fiu", "integers": "iu", "booleans": "b", "anything": "fiub"}


def sides(name: str, value: object, low: int) -> tuple[int, ...]:
    items = value if isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) == 1 else [value]
    return tuple(check.fixed(name, each, low) for each in items)  # type: ignore[attr-defined]


def each_axis(name: str, values: tuple[int, ...], x: Symbol) -> tuple[int, ...]:
    rank = x.ndim - 2
    if rank > 0 and len(values) not in (1, rank):
        raise GraphError(f"{name}={brief(values)} is not valid for shape {x.shape}; use one number or {rank}")
    return values * rank if len(values) == 1 else values


def signed(name: str, value: object) -> int:
    return check.fixed(name, value, 1 - MAX_SIDE)


def real(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> float:
    if not isinstance(value, Real) or not low <= float(value) <= high:
        span = f" from {low} to {high}" if high < math.inf else f" of at least {low}" * (low > -math.inf)
        raise GraphError(f"{name}={brief(value)} is not valid; use a fixed number{span}")
    return float(value)


def holding(x: Symbol, kinds: str) -> Symbol:
    """`x`, if it holds one of `KINDS`."""
    if x.dtype.kind not in KINDS[kinds]:
        raise GraphError(f"it takes {kinds}, not {x}; convert that with nn.cast")
    return x


def converted(x: Symbol, dtype: DType, name: str = "a constant") -> Symbol:
    """A constant in another type, which must hold it exactly unless it is a float."""
    result = as_type(x, dtype)
    if dtype.kind != "f" and not np.array_equal(np.asarray(result.value), np.asarray(x.value)):
        shown = brief(x.value if x.ndim else np.asarray(x.value).item())
        raise GraphError(f"{name} ({shown}) does not fit {dtype}, the type of the stream that it meets")
    return result


def _with_numbers_narrowed(symbols: Sequence[Symbol]) -> list[Symbol]:
    """Give Python's numbers the type of the tensors that they meet, or among themselves the widest type."""
    if not (numbers := set(filter(is_host_number, symbols))):
        return list(symbols)
    others = [each for each in symbols if each not in numbers]
    tensors = [e for e in others if e.value is None] or [
        e for e in others if e.shape and e.dtype.itemsize <= 4
    ]
    if tensors:
        dtype = np.result_type(*(each.dtype for each in tensors))
        return [number_as(each, dtype) if each in numbers else each for each in symbols]
    dtype = np.result_type(*(each.dtype for each in symbols))
    return [as_type(each, dtype) for each in symbols]


def alike(symbols: Sequence[Symbol]) -> list[Symbol]:
    """Return the symbols in one type. Constants take that of the streams, which must agree unless all are floats."""
    symbols = _with_numbers_narrowed(symbols)
    streams = [each for each in symbols if each.value is None]
    first, *others = streams or [max(symbols, key=lambda each: "buif".index(each.dtype.kind))]
    for other in others:
        if other.dtype != first.dtype and not other.dtype.kind == first.dtype.kind == "f":
            raise GraphError(f"{first} and {other} must have one type; convert one with nn.cast")
    dtype = np.result_type(first.dtype, *(each.dtype for each in others))
    if not streams and dtype == np.float64:
        dtype = np.dtype(np.float32)
    return [as_type(each, dtype) if each.value is None else converted(each, dtype) for each in symbols]


def in_32_bits(symbol: Symbol) -> Symbol:
    """Return one of Python's numbers as int32 or float32, and any other symbol as it is."""
    return number_as(symbol, np.dtype(f"{symbol.dtype.kind}4")) if is_host_number(symbol) else symbol


def layer(
    define: Callable[..., Symbol],
    s: Stream,
    kinds: str,
    device: str | None,
    optional: Sequence[str] = (),
    /,
    **weights: Any,
) -> Stream:
    """A node of `define(x, **weights)`, where `s` holds `kinds`. `optional` weights may be None."""
    given = {
        name: tensor(name, each) for name, each in weights.items() if each is not None or name not in optional
    }

    def checked(x: Symbol, *rest: Symbol) -> Symbol:
        if x.shape and x.dtype.itemsize <= 4:  # Python's numbers are narrowed to suit the tensor
            rest = tuple(map(in_32_bits, rest))
        return define(holding(x, kinds), **dict(zip(given, rest, strict=True)))

    return network(checked, check.stream(s), *given.values(), device=device)
