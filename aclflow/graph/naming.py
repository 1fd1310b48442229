"""Finds the name by which a user knows a function of theirs."""

from __future__ import annotations

import inspect
from functools import partial

from .errors import printable

_LONGEST = 60  # characters


def name_of(function: object) -> str:
    """Returns the name of a function, a class or a method, or that of the class of any other callable object.

    A partial has the name of what it calls. The name never includes arguments, which might be secrets.
    """
    while isinstance(function, partial):
        function = function.func
    name = getattr(function, "__name__", None)
    if not isinstance(name, str):
        name = type(function).__name__
    elif inspect.ismethod(function):
        owner = function.__self__
        name = f"{(owner if isinstance(owner, type) else type(owner)).__name__}.{name}"
    return printable(name.replace("<lambda>", "lambda"))[:_LONGEST]
