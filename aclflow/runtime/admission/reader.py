"""The thread that pulls frames from a source."""

from __future__ import annotations

import logging
import threading
import time
import weakref
from collections.abc import AsyncIterable, Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from typing import TYPE_CHECKING, Any

from ...graph.errors import Error, SourceError, wrap_error
from ...graph.operations import Read
from ...graph.protocols import GeneratorSource, SourceState
from ...graph.values import Capture
from ...system.cores import usable_cores
from ...system.heap import trim_heap
from ...system.warning_limiter import WarningLimiter
from ..reports.traced import traced_reads
from .account import Account, Status
from .book import Book
from .bridge import iterate
from .intake import Intake
from .mailbox import Arrival, Mailbox
from .pacing import with_strays_flagged

if TYPE_CHECKING:
    from .crew import Crew

_log = logging.getLogger("aclflow")
_NEAR_SECONDS = 60.0  # a live source's own times follow the system clock if they are this near to it
_WARM_UP_SECONDS, _POLL_SECONDS = 10.0, 0.01


class Reader:
    """Also the source's `ReadContext`."""

    keeps_packets = True

    def __init__(
        self, crew: Crew, source: Read, name: str, *, keeps_name: bool = False, spawned: bool = False
    ) -> None:
        self.source, self.name, self.wanted = source, name, crew.wanted
        self.opened: Any = None
        self._resources = ExitStack()
        self._failure: Error | None = None
        self._crew, self._lobby = crew, crew.site.lobby
        self._clock, self._uses_steady_clock = crew.site.clock, False
        self._intake, self._status = Intake(crew.site.shelf), Status()
        self.allocate, self.adopt = self._intake.allocate, self._intake.adopt
        self._mailbox = Mailbox(live=source.live, max_age=source.max_age)
        expel = crew.member.reject and partial(crew.member.reject, crew.member, self._status)
        if spawned:
            expel = partial(_expel, weakref.ref(self), self._status, crew.warning_limiter)
        self._book = Book(
            crew, name, self._status, self._mailbox, expel, keeps_name=keeps_name, listed=not source.spawns
        )
        self._stopping, self._lock = threading.Event(), threading.Lock()
        self._callbacks: list[Callable[[], object]] = []

    @property
    def live(self) -> bool:
        return self._mailbox.live

    @property
    def expected(self) -> int | None:
        return self._status.expected

    def start(self, kind: str) -> None:
        try:
            self.opened = self._resources.enter_context(closing(self.source.factory()))
            self._crew.site.launch(self._serve, kind)
        except Exception as error:
            self._failure = wrap_error(self._crew.place, error, SourceError)
            self._serve()

    def stop(self) -> None:
        with self._lock:
            self._stopping.set()
            callbacks, self._callbacks = self._callbacks, []
        self._mailbox.room.notify()
        for callback in callbacks:
            try:
                callback()
            except Exception:
                _log.exception("could not wake the source %r", self.name)

    @property
    def stopping(self) -> bool:
        return self._stopping.is_set()

    def on_stop(self, callback: Callable[[], object]) -> None:
        with self._lock:
            self._callbacks.append(callback)
        if self.stopping:
            self.stop()

    def expect(self, frames: int) -> None:
        self._status.expected = frames

    def report(self, state: SourceState, reason: object = None) -> None:
        self._status.report(state, reason)

    def set_live(self, live: bool) -> None:
        self._mailbox.live = live

    def now(self) -> float:
        """Returns a time that never steps.

        A source that calls this gives its frames times on that clock, and they are converted to the system's.
        """
        self._uses_steady_clock = True
        return self._clock.steady()

    def wait_for_delivery(self) -> None:
        for mailbox in self._book.mailboxes:
            mailbox.room.block_until(lambda box=mailbox: not box.ahead or self.stopping)  # type: ignore[misc]

    def wait_for_warm_up(self) -> None:
        if self._crew.outlet is not self._lobby:
            return
        deadline = time.monotonic() + _WARM_UP_SECONDS
        while any(box.ahead for box in self._book.mailboxes) and time.monotonic() < deadline:
            if self._stopping.wait(_POLL_SECONDS):
                return

    def count_damaged(self) -> None:
        self._status.damaged += 1

    def sleep(self, seconds: float) -> None:
        self._stopping.wait(min(seconds, threading.TIMEOUT_MAX))

    @property
    def threads(self) -> int:
        cores, count = usable_cores(), len(self._lobby.in_use)
        return 1 if count >= max(2, cores) else cores // max(1, count) + 1

    def spawn(self, read: Any, name: str) -> None:
        self._crew.spawn(Read(GeneratorSource.factory(read), name, self.source.live, self.source.max_age))

    def iterate(self, items: AsyncIterable[Any]) -> Iterator[Any]:
        return iterate(items, self._crew.site.caller, self)

    def _serve(self) -> None:
        try:
            with (
                self._resources,
                closing(iter(self.opened.read(self)) if self.opened else (x for x in "")) as captures,
            ):
                if self._failure is None:
                    trace = self._crew.site.trace
                    self._pump(traced_reads(trace, self.name, captures) if trace else captures)
        except BaseException as error:
            if not self.stopping:
                self._failure = wrap_error(self._crew.place, error, SourceError)
        failure = self._failure
        self._status.report("failed" if failure else "ended", failure or self._status.error)
        self._callbacks, self.opened = [], None
        self._intake.close()
        self._book.close(failed=failure is not None)
        self._crew.on_end(self, failure)
        del self._crew, self._book  # a cycle would keep the source, and all that it holds, until a collection

    def _may_read(self) -> bool:
        return self.live or self._lobby.has_room(self._mailbox) or self._stopping.is_set()

    def _pump(self, captures: Iterator[Capture]) -> None:
        # Unlike a generator, `map` keeps no frame alive while the next one is awaited.
        flagged = with_strays_flagged(captures) if self.source.pace else map(_unflagged, captures)
        while True:
            self._mailbox.room.block_until(self._may_read)
            if self._stopping.is_set() or (item := next(flagged, None)) is None:
                return
            capture, is_stray = item
            if is_new := self._status.state != "running":
                self._status.report("running")
            account = self._book.account(capture.source)
            if capture.error is None or (self._crew.leads and self._lobby.answers.is_owed(capture.metadata)):
                self._crew.outlet.put(self._stamp(capture, account, is_stray))
            else:
                assert account.expel is not None
                account.expel(capture.error)
            del capture, item
            if is_new and self.live:
                trim_heap()

    def _stamp(self, capture: Capture, account: Account, is_stray: bool) -> Arrival:
        source = self.source
        number = account.next_index if capture.index is None else capture.index
        own_time = number / source.fps if capture.time is None else capture.time
        if source.pace and not is_stray:
            stepped = capture.time is not None and account.clock_steps not in (None, self._clock.read().steps)
            self.sleep(
                account.pacer.wait(own_time, time.perf_counter(), afresh=capture.discontinuity or stepped)
            )
        now = self._clock.read()
        on_arrival = self.live or capture.timed_on_arrival or capture.reply is not None
        counter = now.counter if capture.time is None and on_arrival else None
        if counter is None and self._uses_steady_clock:
            counter = self._clock.counter_at(own_time)
        own_time = own_time if counter is None else now.time_at(counter)
        # Under `sync`, a frame has the leader's time, so one step of the clock gives one mark.
        stepped = self._crew.leads and account.clock_steps not in (None, now.steps)
        follows = counter is not None or (self.live and abs(own_time - now.time) < _NEAR_SECONDS)
        account.clock_steps = now.steps if follows else None
        account.next_index = number + 1
        account.breaks += capture.discontinuity or stepped
        account.arrivals.append(now.counter)
        account.mailbox.read += 1
        period = 1 / source.fps if capture.time is None and counter is None else None
        return Arrival(capture, account, number, own_time, now.counter, account.breaks, (), counter, period)


def _unflagged(capture: Capture) -> tuple[Capture, bool]:
    return capture, False


def _expel(
    reference: weakref.ref[Reader], status: Status, warning_limiter: WarningLimiter, error: Error
) -> None:
    """Statistics outlive a reader, and must not keep it and its source alive."""
    if status.state != "failed":
        warning_limiter.warn(f"a source was ended, since the graph cannot take its frame: {error}")
        status.report("failed", error)
    if reader := reference():
        reader.stop()
