"""Opens the sinks that write one file: for a single run, or for all the calls of `Graph.apply`."""

from __future__ import annotations

import os
import threading
from contextlib import ExitStack

from ..graph.operations import Write
from ..graph.protocols import Sink
from ..graph.values import FrameInfo
from .output_file import OutputFile


def open_sink(operation: Write) -> Sink:
    """Returns a new sink, which has the node's file to itself until it is closed."""
    if operation.file is None:
        return operation.factory()
    return _sink_on(OutputFile(operation.file, operation.if_exists), operation)


def _sink_on(output: OutputFile, operation: Write) -> Sink:
    with ExitStack() as on_failure:
        on_failure.callback(output.close)
        sink = operation.factory(output)
        on_failure.pop_all()
    return sink


class SharedSink(Sink):
    """One node's sink for all the calls of `apply` on a graph, from any number of threads.

    The node's `if_exists` applies until something has been written, and later calls append. Each call
    uses `open` and `close` once, and the file is locked only while a call is in progress.
    """

    def __init__(self, operation: Write) -> None:
        self._operation, self._mutex = operation, threading.Lock()
        self._calls = 0
        self._left: os.stat_result | None = None

    def open(self) -> Sink:
        assert self._operation.file is not None
        with self._mutex:
            if not self._calls:
                if_exists = self._operation.if_exists if self._left is None else "append"
                self._output = OutputFile(self._operation.file, if_exists, self._left)
                self._sink = _sink_on(self._output, self._operation)
            self._calls += 1
        return self

    def write(self, frame: FrameInfo, /, *values: object) -> None:
        with self._mutex:
            self._sink.write(frame, *values)

    def close(self) -> None:
        with self._mutex:
            self._calls -= 1
            if not self._calls:
                try:
                    self._sink.close()
                finally:
                    self._left = self._output.status or self._left
