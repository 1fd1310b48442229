"""The stage that hands frames to a sink, through a bounded queue."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import trio

from ...compiler.stages import Stage
from ...graph.errors import Error, SinkError, printable, wrap_error
from ...graph.operations import Write
from ...graph.protocols import AnsweringSink, Sink
from ...graph.values import FrameInfo
from ...io.output_file import is_stream
from ...observe.stats import StageStats
from ...system.waking import OneShot
from ...system.warning_limiter import WarningLimiter
from ..context import RunContext
from ..failures import attributed, spares_the_run
from ..records import InFlightFrame, SourceQueue, SourceState, Value
from .host import WorkerStage, read_only

_log = logging.getLogger("aclflow")
_SAVE_SECONDS = 0.25
_QUEUE_SECONDS, _QUEUE_FRAMES, _QUEUE_BYTES = 0.25, 64, 256 << 20
_STALL_SECONDS, _WARNING_SECONDS = 1.0, 2.0
_RESERVE_SECONDS = 0.1  # of the time for ending a run, what each step of closing a sink leaves to the next
_PATIENCE_SECONDS = 0.5  # for one call of a sink, while the run is being stopped
_POLL_SECONDS = 0.05


class _Write(NamedTuple):
    """What the sink is to be given. If `is_awaited`, the frame is not delivered until it has been written."""

    info: FrameInfo
    is_awaited: bool


class SinkStage(WorkerStage[_Write]):
    """Queues frames for a sink, which is made, called and closed on a thread of its own.

    Frames pass on at once. The scheduler delivers a live frame without waiting for the sink, and any other once it
    has been written, so that an error comes in its place. The queue has room for about a quarter of a second of
    the sink's work. While it is full, the sources that feed the sink are held at admission, and others go on.
    """

    def __init__(
        self, stage: Stage, context: RunContext, number: int, operation: Write, factory: Callable[[], Sink]
    ) -> None:
        super().__init__(stage, context, number, 1)
        self.on_written: Callable[[Sequence[InFlightFrame]], None] | None = None
        self._operation, self._factory = operation, factory
        self._may_block = operation.may_block or (operation.file is not None and is_stream(operation.file))
        self._sink: Sink | None = None
        self._feeders: dict[SourceQueue, bool] = {}  # whether each is being held
        self._awaited: set[InFlightFrame] = set()
        self._is_full = self._is_saving = self._has_warned = self._is_closing = False
        self._save_at, self._frame_bytes, self._warnings = 0.0, 1, WarningLimiter()
        self._drained, self._closed = threading.Event(), threading.Event()
        # The sink's thread writes these.
        self._seconds_each, self._last_seconds = _QUEUE_SECONDS / 4, 0.0
        self._call_began: float | None = None
        self._closing_error: Error | None = None
        self._has_failed = False

    async def open(self) -> None:
        await self._call_and_wait(self._open)
        if (error := self._closing_error) is not None:
            self._closing_error = None
            raise error
        if isinstance(self._sink, AnsweringSink):
            self.context.admission.answering.append(self._sink)

    def _open(self) -> None:
        self._sink = self._factory()

    async def _call_and_wait(self, method: Callable[[], None]) -> None:
        """Makes a call before the first frame or after the last. If that blocks, stopping the run ends the wait."""
        done = OneShot()
        self.workers.post(self._call, method)
        self.workers.post(done.set)
        while not done.done():
            with trio.move_on_after(2 * _POLL_SECONDS):
                await done.wait()
            self._check_for_stall(time.perf_counter())
            if self._may_block and self.context.is_cut_short():
                return

    def start(self, frames: list[InFlightFrame]) -> None:
        items, skipped = [], []
        for frame in frames:
            is_awaited = not frame.queue.is_live or frame.is_owed_answer
            inputs = self.operands(frame, may_keep=self._may_block or not is_awaited)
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
        room = min(_QUEUE_FRAMES, _QUEUE_BYTES / self._frame_bytes, _QUEUE_SECONDS / self._seconds_each)
        was_full, self._is_full = self._is_full, self._in_hand >= max(2, room)
        admission = self.context.admission
        for queue, is_held in self._feeders.items() if was_full or self._is_full else ():
            if is_held != self._is_full:
                admission.hold(queue) if self._is_full else admission.release(queue)
                self._feeders[queue] = self._is_full

    def work(self, items: Sequence[tuple[InFlightFrame, _Write]]) -> list[Sequence[Value]]:
        [(frame, (info, is_awaited))] = items
        assert self._sink is not None
        # A frame that is not awaited may have been delivered, so it is written even if the run is stopping.
        if self._has_failed or not (self.is_wanted(frame) if is_awaited else frame.error is None):
            return [()]
        self._call_began = began = time.perf_counter()
        try:
            self._sink.write(info, *[each and read_only(each.data) for each in info.inputs])
        except BaseException as error:
            self._fail(frame, wrap_error(self.node, error, SinkError), is_awaited=is_awaited)
        self._call_began, self._last_seconds = None, time.perf_counter() - began
        # One long stall says little about the writes to come.
        self._seconds_each += (min(self._last_seconds, _QUEUE_SECONDS) - self._seconds_each) / 8
        return [()]

    def _fail(self, frame: InFlightFrame, error: Error, *, is_awaited: bool) -> None:
        if is_awaited:
            self.context.failures.fail(frame, error)
        elif spares_the_run(frame, error):
            self.context.inbox.post(frame.origin.fail, attributed(frame, error))
        else:
            self._fail_run(attributed(frame, error))

    def _fail_run(self, error: Error) -> None:
        """Reports a failure that no undelivered frame can carry."""
        self._has_failed, self._closing_error = True, self._closing_error or error
        self.context.failures.fail_run(error)
        self.context.inbox.wake()

    def _call(self, method: Callable[..., None], *args: object) -> None:
        self._call_began = time.perf_counter()
        try:
            if not self._has_failed:
                method(*args)
        except BaseException as error:
            self._fail_run(wrap_error(self.node, error, SinkError))
        self._call_began = None

    def _save(self, sink: Sink) -> None:
        if not self.is_stopping:
            self._call(sink.save)
        self._is_saving = False

    def _check_for_stall(self, now: float) -> None:
        blocked = 0.0 if (began := self._call_began) is None else now - began
        self.stalled = blocked if blocked > _STALL_SECONDS else 0.0
        if blocked > _WARNING_SECONDS and not self._has_warned:
            self._warnings.warn(
                f"{self.node} is stalled: it has been blocked for {blocked:.0f} s, so the files that feed it "
                "are waiting and the cameras are dropping frames"
            )
        self._has_warned = blocked > _WARNING_SECONDS

    def tick(self, now: float) -> None:
        self._check_for_stall(now)
        if self._sink is not None and now > self._save_at and not self._is_saving:
            self._save_at, self._is_saving = now + _SAVE_SECONDS, True
            self.workers.post(self._save, self._sink)

    def forget(self, source: SourceState) -> None:
        if self._feeders.pop(source.queue, False):
            self.context.admission.release(source.queue)
        if self._sink is not None:
            self.workers.post(self._call, self._sink.end_source, source.name)

    async def complete(self) -> None:
        assert self._sink is not None
        await self._call_and_wait(self._sink.finish)

    def stop(self) -> None:
        self.is_stopping = True
        self.workers.post(self._drained.set)
        # A sink that cannot be interrupted closes at once, so that several blocked ones cost no more time than one.
        if self._sink is None or type(self._sink).interrupt is Sink.interrupt:
            self._begin_closing()

    def _begin_closing(self) -> None:
        if not self._is_closing:
            self._is_closing = True
            self.workers.post(self._close)
            self.workers.shut_down()

    def close(self, deadline: float) -> None:
        """Closes the sink. One that is blocked is left behind at `deadline`, unless the run has ended by itself.

        A sink that is only slow is given the time to write the frames that the caller has already had.
        """
        self._drained.wait(max(0.0, deadline - 3 * _RESERVE_SECONDS - time.monotonic()))
        try:
            if self._sink is not None:
                self._sink.interrupt(max(0.0, deadline - 2 * _RESERVE_SECONDS - time.monotonic()))
        finally:
            self._begin_closing()
            self._wait_until_closed(deadline)
        if self._closing_error is not None:
            raise self._closing_error

    def _wait_until_closed(self, deadline: float) -> None:
        while not self._closed.wait(_POLL_SECONDS):
            self._check_for_stall(now := time.perf_counter())
            patience = max(_PATIENCE_SECONDS, 2 * self._last_seconds * (self._last_seconds < _STALL_SECONDS))
            is_blocked = self._may_block and now - (self._call_began or now) > patience
            if is_blocked and self.context.is_cut_short() and time.monotonic() > deadline:
                self._has_failed = True
                problem = (
                    f"{self.node} is blocked, and was left unfinished with {self._in_hand:,} frames unwritten"
                )
                _log.warning("%s", printable(problem))
                return
        self.workers.close()

    def _close(self) -> None:
        self._call_began = time.perf_counter()
        try:
            if self._sink is not None:
                self._sink.close()
        except BaseException as error:
            self._closing_error = self._closing_error or wrap_error(self.node, error, SinkError)
        self._call_began, self.stalled = None, 0.0
        self._closed.set()

    def stats(self, now: float, elapsed: float) -> StageStats:
        dropped = 0 if self._sink is None else self._sink.dropped
        queued = 0 if self._closed.is_set() else self._in_hand
        return replace(super().stats(now, elapsed), dropped=dropped, queued=queued, stalled=self.stalled)
