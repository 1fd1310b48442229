"""Errors for code that treats a `Stream` or a `Param` as a value. Each message says what to do instead."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from numbers import Number
from typing import NoReturn, TypeVar

import numpy as np

from .errors import WrongUse, call_site

T = TypeVar("T", bound=type)

# Each use, and the special methods that it calls.
_METHODS = {
    "+": ["add", "radd"],
    "-": ["sub", "rsub", "neg"],
    "*": ["mul", "rmul"],
    "/": ["truediv", "rtruediv", "floordiv", "rfloordiv"],
    "%": ["mod", "rmod"],
    "**": ["pow", "rpow"],
    "@": ["matmul", "rmatmul"],
    "&": ["and", "rand"],
    "|": ["or", "ror"],
    "^": ["xor", "rxor"],
    "~": ["invert"],
    "a shift": ["lshift", "rlshift", "rshift", "rrshift"],
    "abs": ["abs"],
    "a comparison": ["lt", "le", "gt", "ge"],
    "a test of truth": ["bool"],
    "use as a number": ["int", "float", "round"],
    "len": ["len"],
    "indexing": ["getitem"],
    "assignment to a part": ["setitem"],
    "NumPy": ["array"],
}


def refuse(use: str, thing: object, reason: str, advice: str) -> NoReturn:
    """Raises `WrongUse` for an operation that `thing` does not support, naming the user's line."""
    raise WrongUse(f"{use} does not work on {thing!r}, which {reason}; {advice}")._at(call_site())


def refuse_comparison(thing: object, other: object, reason: str, advice: str) -> None:
    """Raises `WrongUse` if `thing` is compared with a value. Python would otherwise always answer False."""
    if isinstance(other, Number | np.generic | np.ndarray | list | tuple):
        refuse("== or !=", thing, reason, advice)


def placeholder(reason: str, default_advice: str, advice_by_use: Mapping[str, str]) -> Callable[[T], T]:
    """Returns a class decorator that makes operators, indexing and conversions raise `WrongUse`.

    The message gives `reason`, and then the advice for that use, or else `default_advice`. Type checkers do not
    see the added methods, so they still flag those uses.
    """

    def refusal(use: str) -> Callable[..., NoReturn]:
        return lambda self, *_, **__: refuse(use, self, reason, advice_by_use.get(use, default_advice))

    def decorate(kind: T) -> T:
        for use, names in _METHODS.items():
            for name in names:
                setattr(kind, f"__{name}__", refusal(use))
        return kind

    return decorate
