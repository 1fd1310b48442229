"""The stage that hands frames to a sink, through a bounded queue."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ...compiler.stages import Stage
from ...graph.errors import Error
from ...graph.operations import Control, Write
from ...graph.protocols import AnsweringSink, Sink
from ...graph.values import Datum, FrameInfo
from ...observe.stats import StageStats
from ..context import RunContext
from ..failures import attributed, spares_the_run
from ..records import InFlightFrame, SourceQueue, SourceState, Value
from .host import WorkerStage
from .sink_writer import SinkWriter

_LEAST_QUEUED = 2  # one frame that is being written, and the next


class _Write(NamedTuple):
    """What the sink is to be given. If `is_awaited`, the frame is not delivered until it has been written."""

    info: FrameInfo
    is_awaited: bool


class SinkStage(WorkerStage[_Write]):
    """Queues frames for a sink, which is made, called and closed on a thread of its own.

    Frames pass on at once. The scheduler delivers a live frame without waiting for the sink, and any other once it
    has been written, so that an error comes in its place. Live frames wait too for a sink that is so slow that a
    stopped run might leave it behind, so that it misses no frame that the caller has had.

    The queue has room for about a quarter of a second of the sink's work, within `memory_limit`. While it is
    full, the sources that feed the sink are held at admission, and others go on.
    """

    def __init__(
        self, stage: Stage, context: RunContext, number: int, operation: Write, factory: Callable[[], Sink]
    ) -> None:
        super().__init__(stage, context, number, 1)
        self.on_written: Callable[[Sequence[InFlightFrame]], None] | None = None
        self._operation = operation
        self._writer = SinkWriter(
            self.node, factory, self.workers, partial(_fail_run, context), context.is_cut_short
        )
        self._feeders: dict[SourceQueue, bool] = {}  # whether each is being held
        self._awaited: set[InFlightFrame] = set()
        self._is_full, self._frame_bytes = False, 1

    async def open(self) -> None:
        await self._writer.open()
        if isinstance(self._writer.sink, AnsweringSink):
            self.context.admission.answering.append(self._writer.sink)

    def start(self, frames: list[InFlightFrame]) -> None:
        items, skipped = [], []
        for frame in frames:
            is_awaited = not frame.queue.is_live or frame.is_owed_answer or self._writer.is_slow
            inputs = self.operands(frame, may_keep=self._writer.may_block or not is_awaited)
            if not (any(inputs) or self._operation.sees_skipped):
                skipped.append(frame)
                continue
            identity = frame.source, frame.index, frame.time, frame.tag, frame.epoch, frame.discontinuity
            items.append(
                (
                    frame,
                    _Write(FrameInfo(*identity, frame.metadata, frame.synced_metadata, inputs), is_awaited),
                )
            )
            self._feeders.setdefault(frame.queue, False)
            if is_awaited:
                frame.writes += 1
                self._awaited.add(frame)
        self._end_work(skipped)
        if items:
            self._frame_bytes = max(
                1, sum(each.spec.nbytes for each in items[-1][1].info.inputs if each and each.spec)
            )
            self.queue(items)
            self._hold_feeders_if_full()
        self._forward(frames)

    def on_worked(self, frames: Sequence[InFlightFrame]) -> None:
        self._end_work(frames)
        awaited = [frame for frame in frames if frame in self._awaited]
        self._awaited.difference_update(awaited)
        for frame in awaited:
            frame.writes -= 1
        self._hold_feeders_if_full()
        assert self.on_written is not None
        self.on_written(awaited)

    def _hold_feeders_if_full(self) -> None:
        device, was_full, size = self.context.pools.device, self._is_full, self._frame_bytes
        # The pools' reserve covers the frames that are awaited, and a window of others.
        uncovered = self._in_hand - len(self._awaited) - self.context.window.capacity - _LEAST_QUEUED
        device.queued[self.bit] = max(0, uncovered) * size
        room = min(self._writer.room(size), _LEAST_QUEUED - 1 + device.room_for_queue(self.bit) / size)
        self._is_full = self._in_hand >= max(_LEAST_QUEUED, room)
        admission = self.context.admission
        for queue, is_held in self._feeders.items() if was_full or self._is_full else ():
            if is_held != self._is_full:
                admission.hold(queue) if self._is_full else admission.release(queue)
                self._feeders[queue] = self._is_full

    def work(self, items: Sequence[tuple[InFlightFrame, _Write]]) -> list[Sequence[Value]]:
        [(frame, (info, is_awaited))] = items
        # A frame that is not awaited may have been delivered, so it is written even if the run is stopping.
        is_wanted = self.is_wanted(frame) if is_awaited else frame.error is None
        if is_wanted and (error := self._writer.write(info)):
            self._fail(frame, error, is_awaited=is_awaited)
        return [()]

    def _fail(self, frame: InFlightFrame, error: Error, *, is_awaited: bool) -> None:
        if is_awaited:
            self.context.failures.fail(frame, error)
        elif spares_the_run(frame, error):
            self.context.inbox.post(frame.origin.fail, attributed(frame, error))
        else:
            self._writer.fail(attributed(frame, error))

    def tick(self, now: float) -> None:
        self._writer.tick(now)
        self.stalled = self._writer.stalled

    def forget(self, source: SourceState) -> None:
        if self._feeders.pop(source.queue, False):
            self.context.admission.release(source.queue)
        self._writer.end_source(source.name)

    async def complete(self) -> None:
        await self._writer.finish()

    def stop(self) -> None:
        self.is_stopping = True
        self._writer.stop()

    def close(self, deadline: float) -> None:
        self.context.pools.device.queued.pop(self.bit, None)
        self._writer.close(deadline, self._in_hand)

    def stats(self, now: float, elapsed: float) -> StageStats:
        dropped = 0 if self._writer.sink is None else self._writer.sink.dropped
        queued = 0 if self._writer.closed.is_set() else self._in_hand
        return replace(
            super().stats(now, elapsed), dropped=dropped, queued=queued, stalled=self._writer.stalled
        )


def _fail_run(context: RunContext, error: Error) -> None:
    context.failures.fail_run(error)
    context.inbox.wake()


def forwarding(operation: Write) -> Control:
    """Returns what stands in for a sink that runs in another process. It gives the `FrameInfo` to be written."""

    def collect(frame: FrameInfo, *values: Datum | None) -> Datum | None:
        if not (any(values) or operation.sees_skipped):
            return None
        inputs = list(values)
        if operation.ignores_pictures:
            inputs = [
                Datum(None, each.spec) if each and each.spec and each.spec.format else each for each in inputs
            ]
        identity = frame.source, frame.index, frame.time, frame.tag, frame.epoch, frame.discontinuity
        return Datum(FrameInfo(*identity, inputs=inputs))

    return Control(lambda: collect)
