"""Finds the pipeline function that a command line names, and reads its arguments."""

from __future__ import annotations

import ast
import inspect
import os
import re
import runpy
import sys
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

from .. import pipelines
from ..graph.errors import GraphError, one_of
from ..graph.params import Param
from ..pipelines._calling import call

_MODULE = "pipeline"  # not "__main__", so a script's own main part is not run


def load(name: str) -> Callable[..., Any]:
    if name in pipelines.__all__:
        built_in: Callable[..., Any] = getattr(pipelines, name)
        return built_in
    file, _, function = (name + ":" * name.endswith(".py")).rpartition(":")
    if not file or "://" in name:
        choices = one_of([*pipelines.__all__, "file.py:function"])
        raise GraphError(f"unknown pipeline {name!r}; use {choices}, before the sources")
    if not Path(file).is_file():
        raise GraphError(f"there is no pipeline file {file!r}")
    sys.path.insert(0, str(Path(file).resolve().parent))  # as for a script, its neighbours can be imported
    defined = call(file, runpy.run_path, file, run_name=_MODULE)
    if not callable(found := defined.get(function)):
        own = [
            f"{file}:{key}" for key, value in defined.items() if getattr(value, "__module__", 0) == _MODULE
        ]
        problem = f"{file} has no function {function!r}" if function else f"name a function of {file}"
        raise GraphError(problem + (f"; use {one_of(own)}" if own else ""))
    return found  # type: ignore[no-any-return]


def _parameters(pipeline: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Returns the pipeline's parameters, except the first, which takes the source."""
    return dict(list(inspect.signature(pipeline).parameters.items())[1:])


def _split(setting: str) -> tuple[str, str, str]:
    name, equals, text = (part.strip() for part in setting.partition("="))
    return name.replace("-", "_"), equals, text


def _value(text: str) -> object:
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text.lower(), text))
    except (ValueError, SyntaxError, TypeError):
        return text


def _is_switch(parameter: inspect.Parameter) -> bool:
    if parameter.annotation is parameter.empty:
        return isinstance(parameter.default, bool)
    return parameter.annotation in (bool, bool | None, "bool", "bool | None")


def arguments_of(
    pipeline: Callable[..., Any], settings: Sequence[str], sources: Sequence[str], *, watched: bool
) -> dict[str, object]:
    """Returns the arguments that `--set` gives. A value is a Python literal if it is valid as one, or else text."""
    every = _parameters(pipeline).values()
    named = {
        each.name: each for each in every if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
    }
    open_ended = any(each.kind is each.VAR_KEYWORD for each in every)
    for word in sources:
        name, equals, _ = _split(word)
        if equals and name in named and not os.path.exists(word):  # noqa: PTH110, which may raise
            raise GraphError(f"{word!r} is no source; write --set before each NAME=VALUE")
    arguments: dict[str, object] = {}
    for setting in settings:
        name, equals, text = _split(setting)
        if not equals or not (name in named or open_ended):
            valid = f"use NAME=VALUE with {one_of(named)}" if named else "this pipeline has no settings"
            raise GraphError(f"--set {setting!r} is not valid; {valid}")
        arguments[name] = _value(text)
        if name in named and _is_switch(named[name]) and isinstance(arguments[name], str):  # "no" is true
            raise GraphError(f"--set {setting!r} is not valid; use {name}=true or {name}=false")
    for name, each in named.items():
        if each.default is each.empty and name not in arguments:
            raise GraphError(f"this pipeline needs {name}; give it with --set {name}=VALUE")
    return with_params(pipeline, arguments) if watched else arguments


def with_params(pipeline: Callable[..., Any], arguments: Mapping[str, object]) -> dict[str, object]:
    """Returns the arguments with named `Param`s in place of numbers, so that the live page has controls for them.

    Only a parameter whose annotation or default mentions `Param` is known to take one.
    """
    tunable: dict[str, object] = {}
    for name, parameter in _parameters(pipeline).items():
        default = parameter.default
        value = arguments.get(name, default)
        if isinstance(default, Param):
            default.name = default.name or name
            if name in arguments:
                default.value = value
            tunable[name] = default
        elif re.search(r"\bParam\b", str(parameter.annotation)) and isinstance(value, Real | list | tuple):
            tunable[name] = Param(value, name=name)
    return {**arguments, **tunable}
