"""Where finished tickets wait for the caller. Taking one's frame is what frees the ticket."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress

from ..graph.errors import Error
from ..system.waking import Notifier
from ..system.warning_limiter import WarningLimiter
from .admission.answers import Answers
from .frame import Frame
from .session import Session
from .stages.links import Links
from .ticket import Ticket

_LATENCY_SAMPLES = 4096


class Outbox:
    """`on_demand` is told whether the caller has asked for a frame since it last got one."""

    def __init__(
        self,
        session: Session,
        retire: Callable[[Ticket], None],
        on_demand: Callable[[bool], None],
        answers: Answers,
    ) -> None:
        self.links, self.bell = Links(), Notifier()
        self.frames = 0
        self.latencies: deque[float] = deque(maxlen=_LATENCY_SAMPLES)
        self._session, self._results = session, list(session.blueprint.results.items())
        self._retire, self._on_demand = retire, on_demand
        self._answers, self._warnings = answers, WarningLimiter()
        self._ready: deque[Ticket] = deque()
        self._lock = threading.Lock()
        self._draining = False
        self._waited = self._taken_at = 0.0

    def __bool__(self) -> bool:
        return bool(self._ready)

    async def run(self, resume: Callable[[Ticket, Links], Awaitable[None]]) -> Error | None:
        """Until the stream ends, or fails with the error returned."""
        session = self._session
        while (ticket := await self.links.next()) is not None:
            if ticket.number >= session.paused_at:
                await resume(ticket, self.links)
                continue
            session.passed = ticket.number
            session.passage.notify()
            if ticket.error is not None and not ticket.fails_alone:
                return ticket.error
            if _has_frame(ticket):
                ticket.finished = time.perf_counter()
                self.latencies.append(ticket.finished - ticket.started)
            if ticket.reply is not None:
                self._count(ticket)
                ticket.reply.set(ticket.error or self._frame(ticket))
                ticket.reply = None
                self._retire(ticket)
            elif not _has_frame(ticket):
                self._pass_over(ticket)
            else:
                self._ready.append(ticket)
                self.drain() if self._draining else self.bell.notify()
        return None

    def _pass_over(self, ticket: Ticket) -> None:
        if ticket.error and ticket.is_owed_answer:
            self._warnings.warn(f"a client's frame was answered with an error: {ticket.error}")
            self._answers.refuse(ticket.info, ticket.error)
        elif ticket.error and ticket.account and ticket.account.expel:
            ticket.account.expel(ticket.error)
        with self._lock:
            self._ready.append(ticket)
            self._retire_frameless()

    def _retire_frameless(self) -> None:
        while self._ready and not _has_frame(self._ready[0]):
            self._retire(self._ready.popleft())

    def _frame(self, ticket: Ticket) -> Frame:
        values, specs = {}, {}
        for name, stream in self._results:
            if value := ticket.read(stream):
                values[name], specs[name] = value.deliver(), value.spec
            else:
                values[name] = None
        return Frame(values, ticket.info, specs)

    def _count(self, ticket: Ticket) -> None:
        if ticket.account is not None and ticket.error is None:
            self.frames += 1
            ticket.account.frames += 1

    def take(self) -> Frame | None:
        with self._lock:
            self._on_demand(is_empty := not self._ready)  # looked at once, as tickets arrive without the lock
            if is_empty:
                return None
            now, finished = time.perf_counter(), self._ready[0].finished
            self._waited += now - (finished if finished > self._taken_at else self._taken_at)
            self._taken_at, frame = now, self._frame(self._ready[0])
            self._count(self._ready[0])
            self._retire(self._ready.popleft())
            self._retire_frameless()
        return frame

    def waited(self, now: float) -> float:
        """The seconds in which some result was waiting for the caller. A signal handler may ask, so no lock."""
        waited, since = self._waited, now
        with suppress(IndexError):
            since = max(self._ready[0].finished or now, self._taken_at)
        return waited + max(0.0, now - since)

    def drain(self, *, count: bool = True) -> None:
        """Throw away what is waiting, and all that follows."""
        self._draining = True
        with self._lock:
            self._on_demand(True)
            while self._ready:
                if count:
                    self._count(self._ready[0])
                self._retire(self._ready.popleft())


def _has_frame(ticket: Ticket) -> bool:
    return ticket.account is not None and ticket.error is None
