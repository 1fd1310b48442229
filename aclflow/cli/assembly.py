"""From the words of a command line to the sinks and streams of a graph."""

from __future__ import annotations

import ast
import inspect
import runpy
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from .. import nodes as n
from .. import pipelines
from .._calling import call, streams_of
from ..graph.errors import GraphError, one_of
from ..graph.stream import Node, Stream
from .sources import open_sources
from .watching import with_params


def _load(name: str) -> Callable[..., Any]:
    if name in pipelines.__all__:
        built_in: Callable[..., Any] = getattr(pipelines, name)
        return built_in
    file, _, function = name.rpartition(":")
    if not file:
        raise GraphError(f"unknown pipeline {name!r}; use {one_of([*pipelines.__all__, 'file.py:function'])}")
    if not Path(file).is_file():
        raise GraphError(f"there is no pipeline file {file!r}")
    sys.path.insert(0, str(Path(file).resolve().parent))  # as for a script, its neighbours can be imported
    defined = call(file, runpy.run_path, file, run_name="pipeline")
    if not callable(found := defined.get(function)):
        own = [key for key, value in defined.items() if getattr(value, "__module__", None) == "pipeline"]
        raise GraphError(f"{file} has no function {function!r}" + (f"; it has {one_of(own)}" if own else ""))
    return found  # type: ignore[no-any-return]


def _arguments(pipeline: Callable[..., Any], settings: Sequence[str]) -> dict[str, object]:
    """A value is read as a Python literal if it is one, and as text if not."""
    _, *parameters = inspect.signature(pipeline).parameters.values() or [None]
    names = [parameter.name for parameter in parameters if parameter]
    open_ended = any(parameter and parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    arguments: dict[str, object] = {}
    for setting in settings:
        name, equals, text = (part.strip() for part in setting.partition("="))
        name = name.replace("-", "_")
        if not equals or not (name in names or open_ended):
            valid = f"use NAME=VALUE with {one_of(names)}" if names else "this pipeline has no settings"
            raise GraphError(f"--set {setting!r} is not valid; {valid}")
        try:
            arguments[name] = ast.literal_eval({"true": "True", "false": "False"}.get(text.lower(), text))
        except (ValueError, SyntaxError):
            arguments[name] = text
    return arguments


def _picture(streams: Mapping[str, Stream]) -> Stream:
    """The stream named `video`, or else the first that is not known to be something else."""
    pictures = (s for s in streams.values() if s._known.kind == "array" and s._known.dtype in (None, "uint8"))
    unknown = (s for s in streams.values() if s._known.kind is None)
    picture = streams["video"] if "video" in streams else next(pictures, next(unknown, None))
    if picture is None:
        raise GraphError(f"--output needs an image, and the pipeline gives only {list(streams)}")
    return picture


def assemble(
    name: str,
    sources: Sequence[str],
    settings: Sequence[str],
    output: Path | None,
    results: Path | None,
    *,
    watched: bool = False,
) -> tuple[list[Node], dict[str, Stream]]:
    pipeline, frames = _load(name), open_sources(sources, endless=watched and not (output or results))
    arguments = _arguments(pipeline, settings)
    streams = streams_of(name, pipeline, frames, with_params(pipeline, arguments) if watched else arguments)
    sinks = [n.write_video(_picture(streams), output)] if output else []
    if results:
        # The picture is not even drawn for the sake of the results; `time` gives every frame its line.
        values = {key: s for key, s in streams.items() if key != "video"}
        sinks.append(n.write_jsonl(results, {**values, "time": n.time(frames)}, images=False))
    return sinks, streams
