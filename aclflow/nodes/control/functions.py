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
    """Calls `fn` with each frame's values, which are read-only. Results keep their order.

    A plain function runs on `workers` threads, and an async one on the caller's loop, `workers` at a time.
    With `on_error="skip"`, a failure is logged and skips the frame. An image that it returns has the
    format of its first input if the channels agree, unless `format` says otherwise.

    With `batch=8`, `fn` gets a list for each stream, of up to eight frames that are waiting, from any sources, and
    returns a list with a result for each. It never waits for a batch to fill. If such a call raises, each of its frames
    is tried again alone. With `outputs=2`, each frame's result is a tuple of two, and so is the value of this call.
    In place of the list, `fn` may return an array or a tensor with a row for each frame, or with `outputs` a tuple
    of those.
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
    """Like `map`, with a callable that `factory` makes for each source and that is called in order.

    With `restart=True` a new one is made after each discontinuity.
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
