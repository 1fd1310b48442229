"""The node that writes to a user's own `Sink`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from ...graph.errors import GraphError, SinkError, brief
from ...graph.naming import name_of
from ...graph.operations import Write
from ...graph.params import Param
from ...graph.protocols import Sink
from ...graph.stream import Node, Stream
from ...graph.values import FrameInfo
from ..build import checks as check
from ..build.construction import node
from ._open_events import add_sink


class _MinimalSink(Sink):
    """Gives the optional methods of `Sink` to an object that does not derive from it."""

    def __init__(self, sink: Any) -> None:
        self._sink = sink

    def write(self, frame: FrameInfo, /, *values: Any) -> None:
        self._sink.write(frame, *values)

    def close(self) -> None:
        if close := getattr(self._sink, "close", None):
            close()


def _make(factory: Callable[[], Any]) -> Sink:
    sink = factory()
    if not callable(getattr(sink, "write", None)):
        raise SinkError(f"its factory gave {brief(sink)}, which has no method write(frame, *values)")
    if any(inspect.iscoroutinefunction(getattr(sink, name, None)) for name in ("write", "close")):
        raise SinkError(
            "a sink runs on a thread of its own, so its methods cannot be async; await in n.map instead"
        )
    return sink if isinstance(sink, Sink) else _MinimalSink(sink)


@node
def write(factory: Callable[[], Sink], *streams: Stream | Param) -> Node:
    """Creates a sink from your own [`Sink`](extending.md#write-a-sink). `factory` is called to make one for each run.

    The sink's `write(frame, *values)` is called for each frame in which at least one stream is not skipped, in each
    source's order. Its `close()` is called once, no matter how the run ends. An exception in the sink becomes a
    `SinkError`.

    The sink has its own thread and a bounded queue, so a slow sink holds back only the sources that feed it.
    """
    if not callable(factory):
        raise GraphError(
            f"it takes a class or a function that makes a sink for each run, not {brief(factory)}"
        )
    operands = [each if isinstance(each, Param) else check.stream(each)._presented() for each in streams]
    if not any(isinstance(each, Stream) for each in operands):
        raise GraphError("it needs at least one stream after the factory")
    return add_sink(Write(partial(_make, factory), may_block=True, made_by=name_of(factory)), operands)
