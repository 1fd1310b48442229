"""Validates the arguments that users pass to nodes. Each check raises a `GraphError` that says what is valid."""

from __future__ import annotations

import math
import os
from collections.abc import Collection, Mapping, Sequence
from numbers import Integral, Real
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np
import numpy.typing as npt

from ...graph.errors import GraphError, brief, one_of
from ...graph.limits import MAX_SIDE
from ...graph.params import Param
from ...graph.records import Array, DType
from ...graph.stream import Stream

# The checks that are public, as `aclflow.nodes.build.checks`.
__all__ = ["choice", "fixed", "number", "numbers", "positive"]

T = TypeVar("T")
Number: TypeAlias = float | Param
Numbers: TypeAlias = float | Sequence[float] | Array | Param
PathLike: TypeAlias = str | os.PathLike[str]


def stream(value: object, name: str = "its input") -> Stream:
    """Returns `value` if it is a `Stream`. The error for anything else says how to get one."""
    if isinstance(value, Stream):
        return value
    shown, hint = brief(value), ""
    if isinstance(value, np.ndarray):
        hint = "; arrays enter through n.frames([array]) or n.input(name)"
    elif isinstance(value, str | os.PathLike) and Path(value).suffix:
        hint = "; files enter through n.video(path) or n.images(path)"
    elif isinstance(value, tuple | list) and value and isinstance(value[0], Stream):
        shown, hint = f"a {type(value).__name__}", f"; unpack these {len(value)} streams first"
    elif isinstance(value, Mapping):
        hint = "; pick one of its streams by name"
    raise GraphError(f"{name} must be a Stream, not {shown}{hint}")


def fixed(name: str, value: object, low: int = 1, high: int = MAX_SIDE - 1, *, odd: bool = False) -> int:
    """Returns `value` as an `int`. It must be from `low` to `high`, and must be odd if `odd` is true.

    Use this check for a number that determines a shape or the generated code. Such a number cannot change during a run,
    so a `Param` is rejected.
    """
    if isinstance(value, Param):
        raise GraphError(f"{name} decides a shape, so it cannot be a Param; give a whole number")
    if (
        not isinstance(value, Integral)
        or isinstance(value, bool)
        or not low <= int(value) <= high
        or (odd and value % 2 == 0)
    ):
        is_far = high >= 1 << 40 and not (isinstance(value, Integral) and int(value) > high)
        span = f"of at least {low}" if is_far else f"from {low} to {high:,}"
        raise GraphError(
            f"{name}={brief(value)} is not valid; use {'an odd' if odd else 'a whole'} number {span}"
        )
    return int(value)


def number(
    name: str, value: object, low: float = -math.inf, high: float = math.inf, *, whole: bool = False
) -> None:
    """Checks that `value` is a number from `low` to `high`. A `Param` is checked again whenever it is set.

    `whole` declares that the node uses only integers, so the live page offers only integers for a `Param`.
    """
    if isinstance(value, Param):
        value._require((name, low, high), lambda each: number(name, each, low, high))
        value._usage.limit(low, high)
        value._usage.note_node("integer" if whole else "number")
    elif not isinstance(value, Real) or not low <= float(value) <= high:
        span = (
            ""
            if low == -math.inf
            else f" of at least {low}"
            if high == math.inf
            else f" from {low} to {high}"
        )
        raise GraphError(f"{name}={brief(value)} is not valid; use a number{span}")


def useful_range(value: object, low: float, high: float) -> None:
    """Keeps the live page to the values of a `Param` that make a difference, unless it starts beyond them.

    A program may still set any value that the node's checks accept.
    """
    if isinstance(value, Param) and low <= np.min(value.value) and np.max(value.value) <= high:
        value._usage.limit(low, high)


def takes_fractions(value: object) -> None:
    """Lets the live page give fractions to a `Param`, even if it starts with whole numbers."""
    if isinstance(value, Param):
        value._usage.note_node("number")


def numbers(name: str, value: object, *, nonzero: bool = False) -> None:
    """Checks that `value` is one number or a sequence of them. A `Param` is also checked whenever it is set."""
    if isinstance(value, Param):
        value._require((name, nonzero), lambda each: numbers(name, each, nonzero=nonzero))
        takes_fractions(value)
        return
    items = list(value) if isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 1 else [value]  # type: ignore[call-overload]
    if not items or not all(isinstance(item, Real) and (item != 0 or not nonzero) for item in items):
        raise GraphError(
            f"{name}={brief(value)} is not valid; use a {'non-zero ' * nonzero}number, or one for each channel"
        )


def positive(name: str, value: object) -> float:
    """Returns `value` as a float, which must be finite and above 0."""
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise GraphError(f"{name}={brief(value)} is not valid; use a number above 0")
    return float(value)


def choice(name: str, value: T, choices: Collection[T]) -> T:
    """Returns `value`, which must be one of `choices`."""
    if not isinstance(value, str | int) or value not in choices:
        raise GraphError(f"{name}={brief(value)} is not valid; use {one_of(map(repr, choices))}")
    return value


def data_type(value: npt.DTypeLike, choices: Collection[DType]) -> DType:
    """Returns `value` as a NumPy type, which must be one of `choices`."""
    try:
        dtype: Any = np.dtype(value)
    except TypeError:
        dtype = None
    if value is None or dtype is None or dtype not in choices:
        raise GraphError(f"dtype={brief(value)} is not valid; use {one_of(choices)}")
    return dtype  # type: ignore[no-any-return]


def file_path(value: object) -> Path:
    """Returns `value` as a local path, with `~` expanded. A URL is refused."""
    if not isinstance(value, str | os.PathLike) or not os.fspath(value) or "\0" in os.fsdecode(value):
        raise GraphError(f"expected the path of a file, not {brief(value)}")
    if isinstance(value, str) and "://" in value:
        raise GraphError(f"expected the path of a file, not the address {value!r}")
    return Path(os.fsdecode(value)).expanduser()


def function(name: str, value: object) -> None:
    if not callable(value):
        raise GraphError(f"{name} must be callable, not {brief(value)}")


def ffmpeg_options(options: object) -> dict[str, str]:
    """Returns a mapping of FFmpeg's options with its values as text. None gives an empty one."""
    if not isinstance(options, Mapping | None):
        raise GraphError(f"options={brief(options)} is not valid; use a dict of FFmpeg's options")
    return {key: str(value) for key, value in (options or {}).items()}
