"""The source of a graph that is built on `input` nodes: calls of `submit` and `apply`."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from ...graph.errors import Error, GraphError, SourceError, wrap_error
from ...graph.operations import Input, Read
from ...graph.protocols import GeneratorSource, ReadContext
from ...graph.stream import Node
from ...graph.values import Capture, Item
from ...system.waking import Notifier, OneShot


class Requests:
    """Each waiting request is a waiting caller, which is what bounds the queue."""

    def __init__(self, inputs: Sequence[Node]) -> None:
        self.source = Read(GeneratorSource.factory(self._read), "input")
        self._inputs = {
            node.operation.name: (node, node.operation)
            for node in inputs
            if isinstance(node.operation, Input)
        }
        self._waiting: OrderedDict[OneShot, Mapping[str, Any]] = OrderedDict()
        self._unanswered: set[OneShot] = set()
        self._closed: Error | None = None
        self._bell = Notifier()

    @contextmanager
    def asking(self, values: Mapping[str, Any]) -> Iterator[OneShot]:
        """Gives the reply, to be set to a frame or an error. Leaving withdraws a request that still waits."""
        if values.keys() != self._inputs.keys():
            raise GraphError(
                f"this graph takes the inputs {sorted(self._inputs)}, and was given {sorted(values)}"
            )
        reply = OneShot()
        try:
            self._unanswered.add(reply)
            if self._closed is not None:
                raise self._closed.with_traceback(None)
            self._waiting[reply] = values
            self._bell.notify()
            yield reply
        finally:
            self._unanswered.discard(reply)
            self._waiting.pop(reply, None)

    def close(self, error: Error | None) -> None:
        self._closed = error or GraphError("the run has closed; submit inside its `with` block")
        self._bell.notify()
        for reply in self._unanswered.copy():
            reply.set(self._closed)

    def _next(self) -> tuple[OneShot, Mapping[str, Any]] | None:
        while self._closed is None:
            try:
                return self._waiting.popitem(last=False)
            except KeyError:
                self._bell.block_until(lambda: self._waiting or self._closed)
        return None

    def _read(self, context: ReadContext) -> Generator[Capture, None, None]:
        while (request := self._next()) is not None:
            reply, values = request
            capture = Capture({}, reply=reply)
            for name, (node, operation) in self._inputs.items():
                value = values[name]
                if isinstance(value, Item):
                    value, capture.time, capture.tag = value.array, value.time, value.tag
                try:
                    capture.values[name] = context.adopt(value, operation.format)
                except Exception as error:
                    reply.set(wrap_error(node, error, SourceError))
            if not reply.done():
                yield capture
            del request, values, reply, capture, value
