"""Works out how long each source's frames have been waiting, and for which stage.

It only reads the scheduler's records, so any thread may call it, even while the scheduler's is blocked.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress

from ..observe.stats import SLOW_SECONDS, StageStats
from .records import InFlightFrame, SourceState, Wait
from .stages.stage import StageTask


class Waits:
    """The waits of a run's sources at the moment `now`.

    `unfinished` has the frames in the graph, oldest first, and `admitted_at` is when the latest entered. `untaken` is
    the seconds for which the oldest result has been waiting for the caller.
    """

    def __init__(
        self,
        now: float,
        stages: Mapping[StageTask, StageStats],
        unfinished: Sequence[InFlightFrame],
        admitted_at: float,
        untaken: float,
    ) -> None:
        self._now, self._stages, self._admitted_at = now, stages, admitted_at
        self._oldest = {frame.origin: frame for frame in reversed(unfinished)}
        self._compiled_at = max((task.compiled_at for task in stages), default=0.0)
        self._is_compiling = any(each.compiling for each in stages.values())
        self._slowest = max(stages, key=self._blame, default=None)
        if (
            self._slowest
            and not stages[self._slowest].compiling
            and self._longest_call(self._slowest) < untaken
        ):
            self._slowest = None

    def _longest_call(self, task: StageTask) -> float:
        return max(self._stages[task].running, self._stages[task].last_call)

    def _blame(self, task: StageTask) -> tuple[float, bool, float]:
        """Returns a key that is greatest for the stage that is most likely to be holding frames up."""
        stats = self._stages[task]
        return stats.running * (stats.running > SLOW_SECONDS), stats.compiling, self._longest_call(task)

    def of(self, source: SourceState) -> Wait:
        frame = self._oldest.get(source)
        since = min(frame.started, frame.wanted_at) if frame else self._outside_since(source)
        # A wait for the compiler that is over is not blamed on the stage that the frame has reached since.
        held = max(0.0, self._now - (since if self._is_compiling else max(since, self._compiled_at)))
        began, finished = source.last_wait
        last = finished - began if began > self._compiled_at else 0.0
        holder = max(
            (task for task in self._stages if frame and task.holds(frame)), key=self._blame, default=None
        )
        is_cause = holder and (self._stages[holder].compiling or self._longest_call(holder) > SLOW_SECONDS)
        if max(held, last) > SLOW_SECONDS and not is_cause:
            holder = (
                self._slowest
            )  # The frame is only queued behind others, or is passing through a quick stage.
        return Wait(held, last, holder.stage.name if holder else None)

    def _outside_since(self, source: SourceState) -> float:
        """Returns since when a source that has no frame in the graph has been waiting for one to be admitted."""
        queue, credit = source.queue, source.queue.credit
        with suppress(IndexError):
            if source.waiting:
                frame = queue.waiting[0]
                # Files take turns, so they are held up only while no frame at all is admitted.
                return frame.wanted_at if queue.is_live else max(frame.arrived, self._admitted_at)
        return (
            source.arrivals[-1]
            if source.arrivals and credit.received < credit.read >= credit.granted
            else self._now
        )
