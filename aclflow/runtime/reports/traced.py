"""The stand-ins that a traced run uses, so that any other run does no work for tracing."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from ...devices.backend import Backend, Completion, Context, Function, Job, TracedJob
from ...devices.dispatching import Dispatches
from ...devices.tracing import this_thread
from ...graph.values import Capture
from ...system.workers import Workers
from ..ticket import Ticket
from .trace import Span, Trace, frame_of

T = TypeVar("T")
_HOST = "host"


class Named(NamedTuple):
    """A function's instance, and a name for each of its launches."""

    instance: Any
    names: list[str]


def named(function: Function, name: str) -> Named:
    names = [name] * function.launches
    if isinstance(function, Dispatches) and function.launches > 1:
        names = [f"{name}: {dispatch.entry}" for dispatch, _ in function.compiled]
    return Named(function.instantiate(), names)


class TracedContext(Context):
    """Takes jobs of `Named` functions. Where a device has no clock, whole jobs are timed from outside."""

    def __init__(self, trace: Trace, backend: Backend, slots: int) -> None:
        own = backend.setup_tracing(slots)
        self._trace, self._context, self._has_clock = trace, own or backend.setup_context(slots), bool(own)
        self._group = f"{backend.name} ({self._context.clock})"

    def submit(self, slot: int, job: Job) -> Completion:
        frame, add, group = self._trace.frames.get(slot), self._trace.add, self._group

        def record(name: str, lane: str | None, began: float, ended: float) -> None:
            add(Span(began, ended, group, lane, name, frame))

        functions = [each.instance for each in job.functions]
        names = [name for each in job.functions for name in each.names]
        parts = job.uploads, functions, job.tensors, job.arguments, job.downloads, job.after
        began = time.perf_counter()
        work = self._context.submit(slot, TracedJob(*parts, names=names, record=record))
        if not self._has_clock:
            whole = ", ".join(dict.fromkeys(names)) or ("upload" if job.uploads else "download")
            work.add_done_callback(lambda _: record(whole, None, began, time.perf_counter()))
        return work

    def close(self) -> None:
        self._context.close()


class TracedWorkers(Workers):
    """Each call is a span named `work`. One that begins with a ticket belongs to its frame."""

    def __init__(self, trace: Trace, work: str, name: str, count: int = 1) -> None:
        super().__init__(name, count)
        self._trace, self._work = trace, work

    def submit(self, function: Callable[..., T], *args: object) -> Future[T]:
        return super().submit(self._timed, function, *args)

    def _timed(self, function: Callable[..., T], *args: object) -> T:
        frame = frame_of(args[0]) if args and isinstance(args[0], Ticket) else None
        began = time.perf_counter()
        try:
            return function(*args)
        finally:
            self._trace.add(Span(began, time.perf_counter(), _HOST, this_thread(), self._work, frame))


class SlotWatcher:
    """Follows the entrance as a channel would, to learn whose jobs each slot holds."""

    def __init__(self, trace: Trace) -> None:
        self._frames = trace.frames

    def send_nowait(self, ticket: Ticket, /) -> None:
        if ticket.account is not None:
            self._frames[ticket.slot] = frame_of(ticket)

    def close(self) -> None:
        pass


def traced_reads(trace: Trace, source: str, captures: Iterator[Capture]) -> Iterator[Capture]:
    """It keeps no capture, whose memory must be free to return to its pool."""
    lane, name = this_thread(), f"read {source}"

    def read() -> Capture | None:
        began, capture = time.perf_counter(), next(captures, None)
        if capture is not None:
            trace.add(Span(began, time.perf_counter(), _HOST, lane, name, None))
        return capture

    return iter(read, None)
