"""Opens the writers of sinks: one for each run, or one that the calls of `Graph.apply` share."""

from __future__ import annotations

import os
import threading
from contextlib import ExitStack

from ..graph.operations import Write
from ..graph.protocols import Sink
from ..graph.values import FrameInfo
from ..io.output_file import OutputFile


def open_writer(sink: Write) -> Sink:
    """Returns a new writer, which has the sink's file to itself until it is closed."""
    return sink.factory() if sink.file is None else _writer_on(OutputFile(sink.file, sink.if_exists), sink)


def _writer_on(output: OutputFile, sink: Write) -> Sink:
    with ExitStack() as on_failure:
        on_failure.callback(output.close)
        writer = sink.factory(output)
        on_failure.pop_all()
    return writer


class SharedWriter(Sink):
    """One sink's writer for all the calls of `apply` on a graph, from any number of threads.

    The sink's `if_exists` applies until something has been written, and later calls append. Each call
    uses `open` and `close` once, and the file is locked only while a call is in progress.
    """

    def __init__(self, sink: Write) -> None:
        self._sink, self._mutex = sink, threading.Lock()
        self._calls = 0
        self._left: os.stat_result | None = None

    def open(self) -> Sink:
        assert self._sink.file is not None
        with self._mutex:
            if not self._calls:
                if_exists = self._sink.if_exists if self._left is None else "append"
                self._output = OutputFile(self._sink.file, if_exists, self._left)
                self._writer = _writer_on(self._output, self._sink)
            self._calls += 1
        return self

    def write(self, info: FrameInfo, *values: object) -> None:
        with self._mutex:
            self._writer.write(info, *values)

    def close(self) -> None:
        with self._mutex:
            self._calls -= 1
            if not self._calls:
                try:
                    self._writer.close()
                finally:
                    self._left = self._output.status or self._left
