"""Nodes that call users' functions."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from ...graph.errors import GraphError
from ...graph.formats import check_format
from ...graph.operations import Map
from ...graph.params import Param
from ...graph.stream import Stream
from ..build import checks as check
from ..build.construction import add_node, node, output

_MAX_WORKERS = 256


def _python(operation: Map, inputs: tuple[Stream | Param, ...]) -> Stream:
    operands = [each if isinstance(each, Param) else check.stream(each)._presented() for each in inputs]
    if not any(isinstance(each, Stream) for each in operands):
        raise GraphError("it needs at least one stream after the function")
    return output(add_node(operation, operands), may_skip=operation.skips_errors)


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


@node
def map(
    fn: Callable[..., Any],
    *streams: Stream | Param,
    workers: int = 1,
    on_error: str = "raise",
    format: str | None = None,
) -> Stream:
    """`fn` of each frame's values, which are read-only. Results keep their order.

    A plain function runs on `workers` threads; an async one runs on the caller's loop, `workers` at a time.
    With `on_error="skip"`, a failure is logged and skips the frame. An image that it returns has the
    format of its first input if the channels agree; `format` says otherwise.
    """
    check.function("fn", fn)
    workers = check.fixed("workers", workers, 1, _MAX_WORKERS)
    return _python(Map(lambda: fn, workers, _skips(on_error), False, _format(format)), streams)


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
    return _python(Map(factory, 1, _skips(on_error), restart, _format(format)), streams)
