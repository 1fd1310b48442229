"""The stage that hands frames to a sink's writer."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

import trio

from ...compiler.stages import Stage
from ...devices.backend import Completion
from ...graph.errors import Error, SinkError, wrap_error, wrapping_errors
from ...graph.operations import Write
from ...graph.protocols import Sink
from ...graph.values import Datum
from ...system.waking import completed
from ...system.workers import Workers
from ..session import Session
from ..ticket import Ticket
from .host import HostStage

_SAVE_SECONDS = 0.25


class SinkStage(HostStage[Write]):
    """Opens the writer as the run starts, so that a file that cannot be written stops the run at once."""

    def __init__(self, stage: Stage, session: Session, operation: Write) -> None:
        super().__init__(stage, session, operation)
        self._workers = session.workers(self._node.name)
        self._failure: Exception | None = None  # one that no frame was there to carry
        self._has_frames = False
        with wrapping_errors(self._node, SinkError):
            self._writer: Sink = session.blueprint.open_writer(self._node)

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._keep_saved)
            await super().run()
            nursery.cancel_scope.cancel()

    async def _keep_saved(self) -> None:
        """A writer that holds frames back has a `save` method, so that a crash finds them in its file."""
        while save := getattr(self._writer, "save", None):
            await trio.sleep(_SAVE_SECONDS)
            await completed(Workers.submit(self._workers, self._save, save))  # no span in a trace

    def _save(self, save: Callable[[], None]) -> None:
        try:
            if self._failure is None:
                save()
        except Exception as error:
            self._failure = error

    async def start(self, ticket: Ticket) -> tuple[Completion, None] | None:
        values = self._operands(ticket, may_keep=False)
        return (self._workers.submit(self._write, ticket, values), None) if any(values) else None

    def _write(self, ticket: Ticket, values: list[Datum | None]) -> None:
        if self._failure is not None:
            raise self._failure
        if self.session.is_wanted(ticket):
            self._has_frames = True
            self._writer.write(replace(ticket.info, inputs=values), *(v and v.data for v in values))

    def forget(self, source: str) -> Completion:
        return self._workers.submit(self._forget, source)

    def _forget(self, source: str) -> None:
        """A writer that keeps something for each source has a `forget` method."""
        if forget := getattr(self._writer, "end_source", None):
            forget(source)

    def wrap_error(self, error: BaseException) -> Error:
        return wrap_error(self._node, error, SinkError)

    def close(self, deadline: float) -> None:
        """Closes the writer. If the source ended with no frame for it, its `write_empty` is called first."""
        self._workers.close()
        with wrapping_errors(self._node, SinkError), closing(self._writer):
            if self.session.complete:
                self._writer.finish()
        if self._failure is not None:
            raise self.wrap_error(self._failure)
