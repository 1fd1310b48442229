"""OpenCL queues for a traced run, whose commands carry the device's own timestamps."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import pyopencl as cl

from ..backend import Completion, Job, TracedJob
from ..tracing import Piece, pieces
from .queues import Queues, _Flight


class _Command(NamedTuple):
    """The host's clock read `before` and `after` it was queued."""

    piece: Piece
    event: Any
    before: float
    after: float


class _TracedFlight(_Flight):
    report: Callable[[], None] | None = None

    def result(self) -> None:
        super().result()
        report, self.report = self.report, None  # the frames of a batch all ask
        if report is not None:
            report()


class TracedQueues(Queues):
    """Each command is a job of its own, so that it has an event."""

    clock = "OpenCL profiling events"
    properties = cl.command_queue_properties.PROFILING_ENABLE
    _offset = -math.inf  # from the device's clock to the host's

    def submit(self, slot: int, job: Job) -> Completion:
        assert isinstance(job, TracedJob)
        commands, computed = [], None
        for piece in pieces(job, lambda function: [[launch] for launch in function]):
            before = time.perf_counter()
            part = super().submit(slot, piece.job)
            assert isinstance(part, _Flight)
            commands += [_Command(piece, event, before, time.perf_counter()) for event in part.events]
            computed = part.computed or computed
        flight = _TracedFlight([command.event for command in commands], computed, self, slot)
        flight.report = partial(self._report, f"queue {slot}", commands)
        return flight

    def _report(self, lane: str, commands: list[_Command]) -> None:
        """OpenCL 1.2 cannot be asked for its clock. Each command bounds the offset, which so follows drift."""
        times = [command.event.profile for command in commands]
        for command, profile in zip(commands, times, strict=True):
            queued = profile.queued * 1e-9
            self._offset = min(max(self._offset, command.before - queued), command.after - queued)
        for command, profile in zip(commands, times, strict=True):
            command.piece.record(lane, profile.start * 1e-9 + self._offset, profile.end * 1e-9 + self._offset)
