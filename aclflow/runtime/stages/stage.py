"""What all stages do: take tickets in order, start work on them, and pass them on when it ends."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from typing import Any

import trio

from ...compiler.stages import Stage
from ...devices.backend import Completion
from ...graph.errors import Error
from ...observe.stats import StageStats
from ...system.waking import completed
from ..reports.trace import Span, frame_of
from ..session import Session
from ..ticket import Ticket
from .links import Links, receive


class StageTask(ABC):
    """`seen` is the last ticket that it has worked on. After a pause some come again, and are passed on."""

    def __init__(self, stage: Stage, session: Session) -> None:
        self.stage, self.session, self.links = stage, session, Links()
        self.device, self.seen = "host", 0
        self._gates = tuple(stage.nodes[0].gates)
        self._group = f"stage {stage.name}"  # in a trace
        self._frames, self._busy, self._busy_until = 0, 0.0, 0.0

    @abstractmethod
    async def start(self, ticket: Ticket) -> tuple[Completion, Any] | None:
        """Begin the work; give its completion and a note for `finish`, or None if it is done already."""

    async def wait_for(self, work: Completion) -> None:
        await completed(work)

    def finish(self, ticket: Ticket, result: Any, note: Any) -> None:  # noqa: B027
        """Put the outcome into the ticket."""

    @abstractmethod
    def wrap_error(self, error: BaseException) -> Error: ...

    def fail(self, ticket: Ticket, error: BaseException) -> None:
        self.session.fail(ticket, self.wrap_error(error))

    def forget(self, source: str) -> Completion | None:
        """Let go of what is kept for a source that has gone. A later frame of that name is another's."""
        return None

    async def drain(self) -> None:  # noqa: B027
        """Finish what outlasts the tickets. The run goes on until then, unless it is cancelled."""

    def close(self, deadline: float) -> None:  # noqa: B027
        """End the stage's threads, after its task has ended."""

    async def run(self) -> None:
        """Starting runs ahead of finishing, so that several frames are in the stage at once."""
        sender, receiver = trio.open_memory_channel[tuple[Ticket, float, Any]](self.session.depth)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._finish_all, receiver)
            with sender:
                await self._start_all(sender)

    async def _start_all(self, started: trio.MemorySendChannel[tuple[Ticket, float, Any]]) -> None:
        while (ticket := await self.links.next()) is not None:
            began, work = 0.0, None
            if not self.seen < ticket.number < self.session.paused_at:
                started.send_nowait((ticket, began, work))
                continue
            self.seen = ticket.number
            if ticket.account is None:
                forgetting = self.forget(ticket.info.source)
                work = None if forgetting is None else (forgetting, None)
            elif self.session.is_wanted(ticket) and ticket.has(self._gates):
                began = time.perf_counter()
                try:
                    work = await self.start(ticket)
                except Exception as error:
                    self.fail(ticket, error)
            started.send_nowait((ticket, began, work))

    async def _finish_all(self, started: trio.MemoryReceiveChannel[tuple[Ticket, float, Any]]) -> None:
        while True:
            try:
                ticket, began, work = await receive(started)
            except trio.EndOfChannel:
                await self.drain()
                return self.links.close()
            if work is not None:
                try:
                    await self.wait_for(work[0])
                    self.finish(ticket, work[0].result(), work[1])
                except trio.Cancelled:
                    raise
                except BaseException as error:  # a user's function may raise anything
                    self.fail(ticket, error)
            if began:
                self._account(ticket, began, time.perf_counter())
            self.links.forward(ticket)
            del work

    def _account(self, ticket: Ticket, began: float, ended: float) -> None:
        self._frames += 1
        self._busy += ended - (began if began > self._busy_until else self._busy_until)
        self._busy_until = ended
        if self.session.trace is not None:
            self.session.trace.add(Span(began, ended, self._group, None, None, frame_of(ticket)))

    def stats(self, elapsed: float) -> StageStats:
        return StageStats(self.device, self._frames, self._busy, max(0.0, elapsed - self._busy))
