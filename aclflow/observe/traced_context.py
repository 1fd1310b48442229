"""A device's context that records its jobs in a trace. A run with no trace does not use it, and pays nothing."""

from __future__ import annotations

import time
from typing import Any, NamedTuple

from ..devices.backend import Backend, Completion, Context, Function, Job, TracedJob
from ..devices.dispatching import Dispatches
from .trace import Span, Trace


class NamedInstance(NamedTuple):
    """A function's instance, and a name for each of its launches."""

    instance: Any
    names: list[str]

    @classmethod
    def of(cls, function: Function, name: str) -> NamedInstance:
        names = [name] * function.launches
        if isinstance(function, Dispatches) and function.launches > 1:
            names = [f"{name}: {dispatch.entry}" for dispatch, _ in function.compiled]
        return cls(function.instantiate(), names)


class TracedContext(Context):
    """Takes jobs whose functions are `NamedInstance`s. If the device has no clock, it times whole jobs from outside.

    `frames` says which frame each job belongs to, by the job's `id`. An entry is used once.
    """

    def __init__(self, trace: Trace, backend: Backend, slots: int) -> None:
        own = backend.setup_tracing(slots)
        self.frames: dict[int, tuple[str, int]] = {}
        self._trace, self._context, self._has_clock = trace, own or backend.setup_context(slots), bool(own)
        self._group = f"{backend.name} ({self._context.clock})"

    def submit(self, slot: int, job: Job) -> Completion:
        frame, add, group = self.frames.pop(id(job), None), self._trace.add, self._group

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
