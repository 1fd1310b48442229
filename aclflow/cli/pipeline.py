"""Reads the arguments that a command line gives to its pipeline."""

from __future__ import annotations

import ast
import os
from collections.abc import Callable, Sequence
from typing import Any

from ..config.pipeline import (
    as_declared,
    is_switch,
    parameters_of,
    takes_any_keyword,
    takes_param,
    with_params,
)
from ..graph.errors import GraphError, one_of


def _split(setting: str) -> tuple[str, str, str]:
    name, equals, text = (part.strip() for part in setting.partition("="))
    return name.replace("-", "_"), equals, text


def _value(text: str) -> object:
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text.lower(), text))
    except (ValueError, SyntaxError, TypeError):
        return text


def arguments_of(
    pipeline: Callable[..., Any], settings: Sequence[str], sources: Sequence[str], *, watched: bool
) -> dict[str, object]:
    """Returns the arguments that `--set` gives. A value is a Python literal if it is valid as one, or else text."""
    named, open_ended = parameters_of(pipeline), takes_any_keyword(pipeline)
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
        if name in named and is_switch(named[name]) and isinstance(arguments[name], str):  # "no" is true
            raise GraphError(f"--set {setting!r} is not valid; use {name}=true or {name}=false")
        if name in named and takes_param(named[name]):
            arguments[name] = as_declared(named[name], arguments[name])
    for name, each in named.items():
        if each.default is each.empty and name not in arguments:
            raise GraphError(f"this pipeline needs {name}; give it with --set {name}=VALUE")
    return with_params(pipeline, arguments) if watched else arguments
