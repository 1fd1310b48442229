"""OpenCL queues for a traced run, whose commands carry the device's own timestamps."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import pyopencl as cl

from ..backend import Completion, Context, Job, TracedJob
from ..tracing import Command, commands_of
from .mapping import unmap_results
from .queues import Batch, Queues


class _Queued(NamedTuple):
    """A command with its event, and the host's time just `before` and `after` it was queued."""

    command: Command
    event: Any
    before: float
    after: float


class _TracedBatch(Batch):
    report: Callable[[], None] | None = None

    def result(self) -> None:
        super().result()
        report, self.report = self.report, None  # It may be asked more than once.
        if report is not None:
            report()


class TracedQueues(Queues):
    """Queues that submit each command as a job of its own, so that it has an event."""

    clock = "OpenCL profiling events"
    properties = cl.command_queue_properties.PROFILING_ENABLE
    _offset = -math.inf  # from the device's clock to the host's

    def submit_batch(self, slot: int, jobs: Sequence[Job]) -> Sequence[Completion]:
        return Context.submit_batch(self, slot, jobs)

    def submit(self, slot: int, job: Job) -> Completion:
        assert isinstance(job, TracedJob)
        queued, queue = [], self._queues[slot]
        if self._maps_memory:
            try:
                unmap_results(queue.commands, [job])
            except cl.Error as error:
                self.fail(queue, error)
        for command in commands_of(job, lambda kernels: [[kernel] for kernel in kernels]):
            # The download of a mapped block copies nothing, but it is the command that maps it.
            downloads = () if self._maps_memory else command.job.downloads
            if not any(tensor.coherent for _, tensor in (*command.job.uploads, *downloads)):
                before = time.perf_counter()
                queued.append(_Queued(command, self._event(slot, command.job), before, time.perf_counter()))
        batch = _TracedBatch(self, queue, [job])
        batch.events = [each.event for each in queued] or [
            self._event(slot, Job((), (), {}, {}, (), job.after))
        ]
        batch.report = partial(self._report, f"queue {slot}", queued)
        batch.queue.running.append(batch)
        return batch

    def _event(self, slot: int, job: Job) -> Any:
        [batch] = super().submit_batch(slot, [job])
        assert isinstance(batch, Batch)
        return batch.events[-1]

    def _report(self, lane: str, queued: list[_Queued]) -> None:
        """Records the commands on the host's clock.

        OpenCL 1.2 cannot be asked for its own clock. Each command bounds the offset between the two, which
        therefore follows their drift.
        """
        times = [each.event.profile for each in queued]
        for each, profile in zip(queued, times, strict=True):
            entered = profile.queued * 1e-9
            self._offset = min(max(self._offset, each.before - entered), each.after - entered)
        for each, profile in zip(queued, times, strict=True):
            each.command.record(lane, profile.start * 1e-9 + self._offset, profile.end * 1e-9 + self._offset)
