"""Finds the pipeline function that a command or a site file names, and says what its parameters take."""

from __future__ import annotations

import inspect
import re
import runpy
import sys
from collections.abc import Callable, Mapping
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from .. import nodes as n
from .. import pipelines
from ..graph.errors import GraphError, one_of
from ..graph.param_usage import Elements
from ..graph.params import Param, as_plain
from ..graph.records import as_array
from ..graph.stream import Stream
from ..nodes.sinks.files import check_result_names
from ..observe.page.controls import typed
from ..pipelines._calling import call

SHAPES = "lines", "zones"
_PLAIN_WORDS = {"class", "int", "bool", "Param", "None", "Optional", "Union", "list", "tuple", "Sequence"}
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


def can_hold(parameter: inspect.Parameter, value: object) -> bool:
    """Returns whether a parameter's `Param` may start with this value. Text needs an annotation of `str`."""
    if isinstance(value, str):
        return bool(re.search(r"\bstr\b(?!,)", str(parameter.annotation)))
    return isinstance(value, Real | list | tuple | Mapping | np.ndarray)


def is_switch(parameter: inspect.Parameter) -> bool:
    if parameter.annotation is parameter.empty:
        return isinstance(parameter.default, bool)
    return parameter.annotation in (bool, bool | None, "bool", "bool | None")


def _elements_of(parameter: inspect.Parameter) -> Elements | None:
    """Returns what a parameter's numbers are, if its annotation says so or its default has a fraction."""
    words = set(re.findall(r"\w+", str(parameter.annotation)))
    if words & {"float", "Real", "Number", "Numbers", "float32", "float64"}:
        return "number"
    if words & {"int", "bool"}:
        return "integer" if "int" in words else "switch"
    default = parameter.default.value if isinstance(parameter.default, Param) else parameter.default
    return "number" if as_array(default).dtype.kind == "f" and np.size(default) else None


def declare(param: Param, parameter: inspect.Parameter) -> Param:
    """Returns a param that has been told what the pipeline's parameter says of its numbers."""
    param._usage.declared = _elements_of(parameter)
    if parameter.name in SHAPES and holds_fractions(param):
        param._usage.note_figure("path", in_fractions=True)  # Any node that reads it knows better.
    return param


def holds_fractions(param: Param) -> bool:
    """Returns whether a param maps names to points that all lie from 0 to 1, as a site's lines and zones do."""
    value = param.value
    return isinstance(value, Mapping) and all(((each >= 0) & (each <= 1)).all() for each in value.values())


def as_declared(parameter: inspect.Parameter, value: Any) -> Any:
    """Returns a value for a parameter that is annotated as `int` or `bool` in that type, if it is a number.

    It raises a `GraphError` for one that the type cannot hold, such as 2.5.
    """
    if _elements_of(parameter) not in ("integer", "switch") or not isinstance(value, Real | list | tuple):
        return value
    if isinstance(value, bool) and re.search(r"\bbool\b", str(parameter.annotation)):
        return value
    words = set(re.findall(r"(\w+)(?![\w.])", str(parameter.annotation)))
    if not words <= _PLAIN_WORDS:  # Another of its types may take a fraction.
        return value
    result = typed(declare(Param(0, name=parameter.name), parameter), value)
    return value if as_array(result).dtype == as_array(value).dtype else as_plain(result)


def with_params(pipeline: Callable[..., Any], arguments: Mapping[str, object]) -> dict[str, object]:
    """Returns the arguments with named `Param`s in place of values, so that the live page has controls for them.

    Only a parameter whose annotation or default mentions `Param` is known to take one. `lines` and `zones` that are
    annotated as mappings start empty if they have no value, so that there is something to draw into.
    """
    tunable: dict[str, object] = {}
    for name, parameter in parameters_of(pipeline).items():
        default = parameter.default
        value = arguments.get(name, default)
        if value is None and name in SHAPES and re.search(r"Mapping|[dD]ict", str(parameter.annotation)):
            value = {}
        if isinstance(default, Param):
            declare(default, parameter)
            default.name = default.name or name
            if name in arguments:
                default.value = value
            tunable[name] = default
        elif takes_param(parameter) and can_hold(parameter, value):
            tunable[name] = declare(Param(value, name=name), parameter)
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
