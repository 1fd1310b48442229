"""Finds the pipeline function that a command or a site's file names, and says what its parameters take."""

from __future__ import annotations

import inspect
import re
import runpy
import sys
from collections.abc import Callable, Mapping
from numbers import Real
from pathlib import Path
from typing import Any

from .. import nodes as n
from .. import pipelines
from ..graph.errors import GraphError, one_of
from ..graph.params import Param
from ..graph.stream import Stream
from ..nodes.sinks.files import check_result_names
from ..pipelines._calling import call

_MODULE = "pipeline"  # not "__main__", so a script's own main part is not run


def load(name: str, *, advice: str = ", before the sources") -> Callable[..., Any]:
    if name in pipelines.__all__:
        built_in: Callable[..., Any] = getattr(pipelines, name)
        return built_in
    file, _, function = (name + ":" * name.endswith(".py")).rpartition(":")
    if not file or "://" in name:
        choices = one_of([*pipelines.__all__, "file.py:function"])
        raise GraphError(f"unknown pipeline {name!r}; use {choices}{advice}")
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


def parameters_of(pipeline: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Returns the parameters that can be given by name, except the first, which takes the source."""
    every = list(inspect.signature(pipeline).parameters.values())[1:]
    return {each.name: each for each in every if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)}


def takes_any_keyword(pipeline: Callable[..., Any]) -> bool:
    return any(each.kind is each.VAR_KEYWORD for each in inspect.signature(pipeline).parameters.values())


def takes_param(parameter: inspect.Parameter) -> bool:
    """Returns whether a parameter is known to take a `Param`, because its annotation or its default says so."""
    return isinstance(parameter.default, Param) or bool(re.search(r"\bParam\b", str(parameter.annotation)))


def is_switch(parameter: inspect.Parameter) -> bool:
    if parameter.annotation is parameter.empty:
        return isinstance(parameter.default, bool)
    return parameter.annotation in (bool, bool | None, "bool", "bool | None")


def with_params(pipeline: Callable[..., Any], arguments: Mapping[str, object]) -> dict[str, object]:
    """Returns the arguments with named `Param`s in place of numbers, so that the live page has controls for them.

    Only a parameter whose annotation or default mentions `Param` is known to take one.
    """
    tunable: dict[str, object] = {}
    for name, parameter in parameters_of(pipeline).items():
        default = parameter.default
        value = arguments.get(name, default)
        if isinstance(default, Param):
            default.name = default.name or name
            if name in arguments:
                default.value = value
            tunable[name] = default
        elif takes_param(parameter) and isinstance(value, Real | list | tuple | Mapping):
            tunable[name] = Param(value, name=name)
    return {**arguments, **tunable}


def picture_of(streams: Mapping[str, Stream], asker: str) -> Stream:
    """Returns the stream named `video`, or else the first that may be a picture."""
    pictures = (s for s in streams.values() if s._known.kind == "array" and s._known.dtype in (None, "uint8"))
    unknown = (s for s in streams.values() if s._known.kind is None)
    picture = streams["video"] if "video" in streams else next(pictures, next(unknown, None))
    if picture is None:
        raise GraphError(f"{asker} needs an image, and the pipeline gives only {list(streams)}")
    return picture


def every_result(frames: Stream, streams: Mapping[str, Stream]) -> dict[str, Stream]:
    """Returns what a file of results holds unless it is told otherwise."""
    # The picture is not even drawn for the sake of the results; `time` gives every frame its line.
    values = {key: s for key, s in streams.items() if key != "video"}
    check_result_names(values)
    return values | {"time": n.time(frames)}
