"""Nodes that call users' functions."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, overload

from ...graph.errors import GraphError
from ...graph.formats import check_format
from ...graph.naming import name_of
from ...graph.operations import Map
from ...graph.params import Param
from ...graph.stream import Stream
from ..build import checks as check
from ..build.construction import add_node, node, output

_MAX_COUNT = 256


def _python(operation: Map, inputs: tuple[Stream | Param, ...]) -> Any:
    operands = [each if isinstance(each, Param) else check.stream(each)._presented() for each in inputs]
    if not any(isinstance(each, Stream) for each in operands):
        raise GraphError("it needs at least one stream after the function")
    made = add_node(operation, operands)
    streams = [
        output(made, None, place, may_skip=operation.skips_errors) for place in range(operation.outputs or 1)
    ]
    return streams[0] if operation.outputs is None else tuple(streams)


def _count(name: str, value: int | None) -> int | None:
    return None if value is None else check.fixed(name, value, 1, _MAX_COUNT)


def _skips(on_error: str) -> bool:
    return check.choice("on_error", on_error, ("raise", "skip")) == "skip"


def _format(format: str | None) -> str | None:
    return None if format is None else check_format(format)


def _needs_arguments(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    except ValueError:  # some built-in types have no signature
        pass
    return False


@overload
def map(
    fn: Callable[..., Any],
    *streams: Stream | Param,
    workers: int = 1,
    on_error: str = "raise",
    format: str | None = None,
    batch: int | None = None,
    outputs: None = None,
) -> Stream: ...
@overload
def map(
    fn: Callable[..., Any],
    *streams: Stream | Param,
    workers: int = 1,
    on_error: str = "raise",
    format: str | None = None,
    batch: int | None = None,
    outputs: int,
) -> tuple[Stream, ...]: ...
@node
def map(
    fn: Callable[..., Any],
    *streams: Stream | Param,
    workers: int = 1,
    on_error: str = "raise",
    format: str | None = None,
    batch: int | None = None,
    outputs: int | None = None,
) -> Stream | tuple[Stream, ...]:
    """Calls your function `fn` with each frame's values of `streams`, and returns a stream of its results.

    The values that `fn` receives are read-only. Results stay in the order of their frames.

    - `workers` is the maximum number of calls at once. An ordinary function runs on that many threads, and an async
      function runs on the caller's event loop.
    - `on_error="skip"` logs an exception from `fn` and skips that frame, instead of raising an error.
    - `format` is the pixel format of an image that `fn` returns. It defaults to the format of the first input, if both
      have the same number of channels.
    - `batch` is the maximum number of frames in one call. `fn` then receives a list for each stream, and returns a list
      with one result per frame. A batch contains frames that are already waiting, from any sources, and the run never
      waits for it to fill. If the call raises an exception, each frame is retried alone.
    - `outputs` is the number of results per frame. With `outputs=2`, each frame's result is a pair, and `map` returns
      two streams.

    With `batch`, `fn` may return an array or a tensor with one row per frame instead of a list. With `outputs` as well,
    it may return a tuple of such arrays.
    """
    check.function("fn", fn)
    workers = check.fixed("workers", workers, 1, _MAX_COUNT)
    counts = _count("batch", batch), _count("outputs", outputs)
    made: Stream | tuple[Stream, ...] = _python(
        Map(lambda: fn, workers, _skips(on_error), False, _format(format), *counts, made_by=name_of(fn)),
        streams,
    )
    return made


@node
def stateful(
    factory: Callable[[], Callable[..., Any]],
    *streams: Stream | Param,
    restart: bool = False,
    on_error: str = "raise",
    format: str | None = None,
) -> Stream:
    """Works like `map`, but gives each source its own callable, which can keep state between frames.

    `factory` is called with no arguments to create the callable for each source, so it can be a class. The callable
    receives that source's frames in order. With `restart=True`, a new callable is created after each discontinuity.
    `on_error` and `format` are the same as for `map`.
    """
    check.function("factory", factory)
    if _needs_arguments(factory):
        raise GraphError(
            "factory is called with no arguments, and must give the function for one source's frames; "
            "give a class, or `lambda: Tally(limit)`, or use n.map"
        )
    made: Stream = _python(
        Map(factory, 1, _skips(on_error), restart, _format(format), made_by=name_of(factory)), streams
    )
    return made
