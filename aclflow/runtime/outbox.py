"""Where finished tickets wait for the caller. Taking one's frame is what frees the ticket."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping

from ..graph.errors import Error
from ..graph.stream import Stream
from .frame import Frame
from .requests import answer
from .stage import Links
from .ticket import Ticket
from .waking import Bell

_LATENCY_SAMPLES = 4096


class Outbox:
    def __init__(self, results: Mapping[str, Stream], retire: Callable[[Ticket], None]) -> None:
        self.links, self.bell = Links(), Bell()
        self.frames = 0
        self.latencies: deque[float] = deque(maxlen=_LATENCY_SAMPLES)
        self._results, self._retire = list(results.items()), retire
        self._ready: deque[Ticket] = deque()
        self._lock = threading.Lock()
        self._draining = False

    def __bool__(self) -> bool:
        return bool(self._ready)

    async def run(self) -> Error | None:
        """Until the stream ends, or fails with the error returned."""
        while (ticket := await self.links.next()) is not None:
            if ticket.error is None:
                self.latencies.append(time.perf_counter() - ticket.started)
            elif ticket.reply is None:
                return ticket.error
            if ticket.reply is not None:
                self.frames += ticket.error is None
                answer(ticket.reply, ticket.error or self._frame(ticket))
                ticket.reply = None
                self._retire(ticket)
                continue
            self._ready.append(ticket)
            if self._draining:
                self.drain()
            else:
                self.bell.ring()
        return None

    def _frame(self, ticket: Ticket) -> Frame:
        values = {name: value.deliver() if (value := ticket.read(s)) else None for name, s in self._results}
        return Frame(values, ticket.moment)

    def take(self) -> Frame | None:
        with self._lock:
            if not self._ready:
                return None
            frame = self._frame(self._ready[0])
            self.frames += 1
            self._retire(self._ready.popleft())
        return frame

    def drain(self, *, count: bool = True) -> None:
        """Throw away what is waiting, and all that follows."""
        self._draining = True
        with self._lock:
            while self._ready:
                self.frames += count
                self._retire(self._ready.popleft())
