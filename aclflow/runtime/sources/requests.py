"""The source of a graph that is built on `input` nodes, whose frames are the calls of `submit` and `apply`."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from ...graph.errors import Error, GraphError, SourceError, wrap_error
from ...graph.operations import Input, Read
from ...graph.params import Param
from ...graph.protocols import GeneratorSource, ReadContext
from ...graph.stream import Node
from ...graph.values import Capture, Item
from ...system.waking import Notifier, OneShot
from ..records import Request


class Requests:
    """A queue of submitted inputs, which `read` turns into frames.

    Each waiting request has a waiting caller, and that is what bounds the queue.
    """

    def __init__(self, inputs: Sequence[Node]) -> None:
        self.read = Read(GeneratorSource.factory(self._captures), "input")
        self._inputs = {
            node.operation.name: (node, node.operation)
            for node in inputs
            if isinstance(node.operation, Input)
        }
        self._waiting: OrderedDict[OneShot, tuple[Mapping[Param, Any], Mapping[str, Any]]] = OrderedDict()
        self._unanswered: set[OneShot] = set()
        self._closed: Error | None = None
        self._notifier = Notifier()

    @contextmanager
    def submitted(self, params: Mapping[Param, Any], values: Mapping[str, Any]) -> Iterator[OneShot]:
        """Queues a request, and gives the event that receives its frame or its error.

        Leaving the block withdraws a request that is still waiting.
        """
        if values.keys() != self._inputs.keys():
            raise GraphError(
                f"this graph takes the inputs {sorted(self._inputs)}, and was given {sorted(values)}"
            )
        reply = OneShot()
        try:
            self._unanswered.add(reply)
            if self._closed is not None:
                raise self._closed.with_traceback(None)
            self._waiting[reply] = params, values
            self._notifier.notify()
            yield reply
        finally:
            self._unanswered.discard(reply)
            self._waiting.pop(reply, None)

    def close(self, error: Error | None) -> None:
        """Fails the requests that have no answer yet, and all later ones."""
        self._closed = error or GraphError("the run has closed; submit inside its `with` block")
        self._notifier.notify()
        for reply in self._unanswered.copy():
            reply.set(self._closed)

    def _captures(self, context: ReadContext) -> Iterator[Capture]:
        context.report("running")
        while self._closed is None:
            if not self._waiting:
                self._notifier.block_until(lambda: self._waiting or self._closed)
            else:
                yield from self._take(context)

    def _take(self, context: ReadContext) -> list[Capture]:
        """Returns the capture of the oldest request, unless that has been withdrawn or cannot be read."""
        try:
            reply, (params, values) = self._waiting.popitem(last=False)
        except KeyError:
            return []
        capture = Capture({}, request=Request(params, reply))
        for name, (node, operation) in self._inputs.items():
            value = values[name]
            if isinstance(value, Item):
                capture.time, capture.tag = value.time, value.tag
                value, capture.discontinuity = value.array, capture.discontinuity or value.discontinuity
            try:
                capture.values[name] = context.adopt(value, operation.format)
            except Exception as error:
                reply.set(wrap_error(node, error, SourceError))
                return []
        return [capture]
