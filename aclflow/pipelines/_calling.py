"""Calls a pipeline function, and checks its result."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from traceback import extract_tb
from typing import Any

from ..graph.errors import Error, GraphError, NodeError, brief, wrap_error
from ..graph.stream import Stream


def call(what: str, function: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
    """Calls a user's function. An exception that is not aclflow's becomes a `NodeError` that names `what`."""
    try:
        return function(*args, **kwargs)
    except Error:
        raise
    except Exception as error:
        # The command line shows no traceback, so the message needs the line. There, `what` begins with the file.
        lines = [each.lineno for each in extract_tb(error.__traceback__) if what.startswith(each.filename)]
        raise wrap_error(f"{what}, line {lines[-1]}" if lines else what, error, NodeError) from error


def streams_of(
    name: str, pipeline: Callable[..., Any], frames: Stream, arguments: Mapping[str, object]
) -> dict[str, Stream]:
    """Calls a pipeline function, and returns its streams by name. A single stream is named "video"."""
    given = call(name, pipeline, frames, **arguments)
    streams = {"video": given} if isinstance(given, Stream) else given
    if not (
        isinstance(streams, Mapping) and streams and all(isinstance(s, Stream) for s in streams.values())
    ):
        raise GraphError(f"{name} must return a dict from names to streams, not {brief(given)}")
    return dict(streams)
