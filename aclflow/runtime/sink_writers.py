"""Opens the writers of sinks: one for each run, or one that the calls of `Graph.apply` share."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from contextlib import ExitStack

from ..graph.datum import Datum, Moment
from ..graph.operations import Sink, Writer
from ..io.output_file import OutputFile


def open_writer(sink: Sink) -> Writer:
    """Returns a new writer, which has the sink's file to itself until it is closed."""
    return sink.open() if sink.file is None else _writer_on(OutputFile(sink.file, sink.if_exists), sink)


def _writer_on(output: OutputFile, sink: Sink) -> Writer:
    with ExitStack() as on_failure:
        on_failure.callback(output.close)
        writer = sink.open(output)
        on_failure.pop_all()
    return writer


class SharedWriter:
    """One sink's writer for all the calls of `apply` on a graph, from any number of threads.

    The sink's `if_exists` applies until something has been written, and later calls append. Each call
    uses `open` and `close` once, and the file is locked only while a call is in progress.
    """

    def __init__(self, sink: Sink) -> None:
        self._sink, self._mutex = sink, threading.Lock()
        self._calls = 0
        self._left: os.stat_result | None = None

    def open(self) -> Writer:
        assert self._sink.file is not None
        with self._mutex:
            if not self._calls:
                if_exists = self._sink.if_exists if self._left is None else "append"
                self._output = OutputFile(self._sink.file, if_exists, self._left)
                self._writer = _writer_on(self._output, self._sink)
            self._calls += 1
        return self

    def write(self, moment: Moment, values: Sequence[Datum | None]) -> None:
        with self._mutex:
            self._writer.write(moment, values)

    def close(self) -> None:
        with self._mutex:
            self._calls -= 1
            if not self._calls:
                try:
                    self._writer.close()
                finally:
                    self._left = self._output.status or self._left
