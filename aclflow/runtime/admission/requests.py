"""The source of a graph that is built on `input` nodes: calls of `submit` and `apply`."""

from __future__ import annotations

import threading
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from ...graph.datum import Capture, Item
from ...graph.errors import Error, GraphError, SourceError, blame
from ...graph.operations import Input, Source, SourceContext
from ...graph.stream import Node
from ..frame import Frame


def answer(reply: Future[Frame], outcome: Frame | Error) -> None:
    with suppress(InvalidStateError):  # the caller has stopped waiting
        reply.set_exception(outcome) if isinstance(outcome, Error) else reply.set_result(outcome)


class Requests:
    """Each waiting request is a waiting caller, which is what bounds the queue."""

    def __init__(self, inputs: Sequence[Node]) -> None:
        self.source = Source(self._read, "input")
        self._inputs = {
            node.operation.name: (node, node.operation)
            for node in inputs
            if isinstance(node.operation, Input)
        }
        self._queue: SimpleQueue[tuple[Mapping[str, Any], Future[Frame]] | None] = SimpleQueue()
        self._unanswered: set[Future[Frame]] = set()
        self._closed: Error | None = None
        self._lock = threading.Lock()

    def check(self, values: Mapping[str, Any]) -> None:
        if values.keys() != self._inputs.keys():
            raise GraphError(
                f"this graph takes the inputs {sorted(self._inputs)}, and was given {sorted(values)}"
            )

    def add(self, values: Mapping[str, Any]) -> Future[Frame]:
        self.check(values)
        reply: Future[Frame] = Future()
        with self._lock:
            if self._closed is not None:
                raise self._closed
            self._unanswered.add(reply)
        reply.add_done_callback(self._unanswered.discard)
        self._queue.put((values, reply))
        return reply

    def close(self, error: Error | None) -> None:
        with self._lock:
            self._closed = error or GraphError("the run has closed; submit inside its `with` block")
        self._queue.put(None)
        for reply in self._unanswered.copy():
            answer(reply, self._closed)

    def _read(self, context: SourceContext) -> Generator[Capture, None, None]:
        while (request := self._queue.get()) is not None:
            values, reply = request
            capture = Capture({}, reply=reply)
            for name, (node, operation) in self._inputs.items():
                value = values[name]
                if isinstance(value, Item):
                    value, capture.time, capture.tag = value.array, value.time, value.tag
                try:
                    capture.values[name] = context.adopt(value, operation.format)
                except Exception as error:
                    answer(reply, blame(node, error, SourceError))
            if not reply.done():
                yield capture
            del request, values, reply, capture, value
