"""Binds the arguments of a call to a node function's signature, and makes the checks that need only the signature."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from inspect import BoundArguments, Parameter, Signature, formatannotation
from numbers import Real
from os import PathLike

from ...graph.errors import GraphError, WrongUse, brief
from ...graph.params import check_switch
from ...graph.stream import Stream


def _usage(name: str, signature: Signature) -> str:
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return f"call it as {name}{Signature(bare)}"


def _annotation(parameter: Parameter) -> str:
    """Returns a parameter's annotation as text without module names, whether or not Python has evaluated it."""
    hint = parameter.annotation
    return hint if isinstance(hint, str) else re.sub(r"\w+\.", "", formatannotation(hint))


def _is_swapped(signature: Signature, args: Sequence[object]) -> bool:
    """Returns whether the first two arguments are a stream and a path, function or number in the wrong order."""
    if len(args) < 2:
        return False
    wanted = _annotation(next(iter(signature.parameters.values())))
    if isinstance(args[0], Stream):
        return "PathLike" in wanted or wanted.startswith("Callable")
    return wanted == "Stream" and isinstance(args[0], str | PathLike | Real) and isinstance(args[1], Stream)


def bind(
    name: str, signature: Signature, args: Sequence[object], kwargs: Mapping[str, object]
) -> BoundArguments:
    """Binds a call and fills in its defaults. A call that does not fit raises an error that shows the usage.

    Arguments that are annotated as `bool` are checked too.
    """
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise WrongUse(f"{error}; {_usage(name, signature)}") from None
    if _is_swapped(signature, args):
        raise GraphError(f"{brief(args[0])} cannot come first; {_usage(name, signature)}")
    bound.apply_defaults()
    for key, value in bound.arguments.items():
        wanted = _annotation(signature.parameters[key])
        if wanted == "bool" or (wanted == "bool | None" and value is not None):
            bound.arguments[key] = check_switch(key, value)
    return bound
