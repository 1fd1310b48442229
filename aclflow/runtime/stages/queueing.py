"""The stage of a sink that has peers, for whom frames wait in a backlog."""

from __future__ import annotations

import time
from dataclasses import replace

from ...compiler.stages import Stage
from ...devices.backend import Completion
from ...graph.operations import Write
from ...observe.stats import StageStats
from ...system.waking import result_of
from ..session import Session
from ..ticket import Ticket
from .sink import SinkStage

_RESERVE_SECONDS = 0.1  # of the time for ending a run, what flushing leaves to the rest


class QueueingStage(SinkStage):
    def __init__(self, stage: Stage, session: Session, operation: Write) -> None:
        super().__init__(stage, session, operation)
        self.queue = self._writer

    async def start(self, ticket: Ticket) -> tuple[Completion, None]:
        return self._workers.submit(self._write, ticket, self._operands(ticket)), None

    async def drain(self) -> None:
        await result_of(self._workers.submit(self._flush, None))

    def _flush(self, seconds: float | None) -> None:
        try:
            self.queue.finish() if seconds is None else self.queue.interrupt(seconds)
        except Exception as error:
            self._failure = self._failure or error

    def close(self, deadline: float) -> None:
        self._flush(max(0.0, deadline - time.monotonic() - _RESERVE_SECONDS))
        self._workers.close(time.monotonic() + _RESERVE_SECONDS)
        self.queue.close()
        if self._failure is not None:
            raise self.wrap_error(self._failure)

    def stats(self, elapsed: float) -> StageStats:
        return replace(super().stats(elapsed), dropped=self.queue.dropped)
