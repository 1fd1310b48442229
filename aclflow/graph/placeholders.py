"""A `Stream` or a `Param` stands for values. What treats one as a value is told what to do instead."""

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
    raise WrongUse(f"{use} does not work on {thing!r}, which {reason}; {advice}")._at(call_site())


def refuse_comparison(thing: object, other: object, reason: str, advice: str) -> None:
    """Refuse `thing == other` if `other` is a value, for which Python would answer False whatever it is."""
    if isinstance(other, Number | np.generic | np.ndarray | list | tuple):
        refuse("== or !=", thing, reason, advice)


def placeholder(reason: str, default_advice: str, advice_by_use: Mapping[str, str]) -> Callable[[T], T]:
    """A class decorator. Type checkers do not see what it adds, so they still flag those uses."""

    def refusal(use: str) -> Callable[..., NoReturn]:
        return lambda self, *_, **__: refuse(use, self, reason, advice_by_use.get(use, default_advice))

    def decorate(kind: T) -> T:
        for use, names in _METHODS.items():
            for name in names:
                setattr(kind, f"__{name}__", refusal(use))
        return kind

    return decorate
