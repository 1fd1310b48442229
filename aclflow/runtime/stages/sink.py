"""The stage that hands frames to a sink through a bounded queue, and the thread that calls the sink."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import trio

from ...compiler.stages import Stage
from ...graph.errors import Error, SinkError, printable, wrap_error
from ...graph.operations import Control, Write
from ...graph.protocols import AnsweringSink, RecordingSink, Sink
from ...graph.stream import Node
from ...graph.values import Datum, FrameInfo
from ...io.output_file import is_stream
from ...observe.stats import StageStats
from ...system import deadlines
from ...system.waking import OneShot
from ...system.warning_limiter import WarningLimiter
from ...system.workers import Workers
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
_LEAST_QUEUED = 2  # one frame that is being written, and the next


class SinkWriter:
    """The life of one node's sink, whose methods it calls on the single thread of `workers`.

    Its owner queues the calls of `write` on that thread. `on_failure` is given each error that ends the run and
    that no frame can carry. `is_cut_short` says whether the run has failed or been stopped.
    """

    def __init__(
        self,
        node: Node,
        factory: Callable[[], Sink],
        workers: Workers,
        on_failure: Callable[[Error], None],
        is_cut_short: Callable[[], bool],
    ) -> None:
        operation = node.operation
        assert isinstance(operation, Write)
        self.sink: Sink | None = None
        self.closed = threading.Event()
        self.may_block = operation.may_block or (operation.file is not None and is_stream(operation.file))
        self._node, self._factory, self._is_cut_short = node, factory, is_cut_short
        self._workers, self._on_failure, self._reports_delays = workers, on_failure, operation.reports_delays
        self._is_saving = self._has_warned = self._is_stopping = self._is_closing = False
        self._save_at, self._warnings, self._drained = 0.0, WarningLimiter(), threading.Event()
        # The sink's thread writes these.
        self._seconds_each, self._last_seconds = _QUEUE_SECONDS / 4, 0.0
        self.is_slow = self.may_block  # until a write has shown that a stopped run can afford to wait for it
        self._call_began: float | None = None
        self._waited_since = 0.0  # the same moment on the clock of the deadlines
        self._closing_error: Error | None = None
        self._has_failed = False

    async def open(self) -> None:
        await self._call_and_wait(self._open)
        if (error := self._closing_error) is not None:
            self._closing_error = None
            raise error

    def _open(self) -> None:
        self.sink = self._factory()

    async def _call_and_wait(self, method: Callable[[], None]) -> None:
        """Makes a call before the first frame or after the last. If that blocks, stopping the run ends the wait."""
        done = OneShot()
        self._workers.post(self._call, method)
        self._workers.post(done.set)
        while not done.done():
            with trio.move_on_after(2 * _POLL_SECONDS):
                await done.wait()
            self._check_for_stall(time.perf_counter())
            if self.may_block and self._is_cut_short():
                return

    def room(self, frame_bytes: int) -> float:
        """Returns how many frames of this size may wait for the sink: about a quarter of a second of its work."""
        return min(_QUEUE_FRAMES, _QUEUE_BYTES / frame_bytes, _QUEUE_SECONDS / self._seconds_each)

    def write(self, info: FrameInfo) -> Error | None:
        """Writes one frame, and returns the error if that fails. It must be called on the sink's thread."""
        assert self.sink is not None
        if self._has_failed:
            return None
        failure, values = None, []
        began = self._begin_call()
        try:
            for each in info.inputs:
                values.append(each and read_only(each.data))
            self.sink.write(info, *values)
        except BaseException as error:
            failure = wrap_error(self._node, error, SinkError)
        self._call_began, self._last_seconds = None, time.perf_counter() - began
        self.is_slow = self.may_block and self._last_seconds > _QUEUE_SECONDS
        # One long stall says little about the writes to come.
        self._seconds_each += (min(self._last_seconds, _QUEUE_SECONDS) - self._seconds_each) / 8
        return failure

    def _begin_call(self) -> float:
        self._waited_since = deadlines.clock.now()
        self._call_began = began = time.perf_counter()
        return began

    def fail(self, error: Error) -> None:
        """Reports a failure that no undelivered frame can carry. The sink is then only closed."""
        self._has_failed, self._closing_error = True, self._closing_error or error
        self._on_failure(error)

    def _call(self, method: Callable[..., None], *args: object) -> None:
        self._begin_call()
        try:
            if not self._has_failed:
                method(*args)
        except BaseException as error:
            self.fail(wrap_error(self._node, error, SinkError))
        self._call_began = None

    def _save(self, sink: Sink) -> None:
        if not self._is_stopping:
            self._call(sink.save)
        self._is_saving = False

    def running(self, now: float) -> float:
        """Returns the seconds for which the sink's present call has run. Any thread may ask."""
        return 0.0 if (began := self._call_began) is None else max(0.0, now - began)

    @property
    def stalled(self) -> float:
        """The seconds for which the present call has been blocked, once that is long."""
        return _stall(self.running(time.perf_counter()))

    def stats(self, now: float, work: StageStats, queued: int) -> StageStats:
        """Returns the `work` of the sink's stage, with what only the sink and its thread know."""
        running, dropped = self.running(now), 0 if self.sink is None else self.sink.dropped
        return replace(
            work,
            dropped=dropped,
            queued=0 if self.closed.is_set() else queued,
            stalled=_stall(running),
            running=running,
            last_call=self._last_seconds,
        )

    def _check_for_stall(self, now: float) -> None:
        blocked = self.running(now)
        if blocked > _WARNING_SECONDS and not (self._has_warned or self._reports_delays):
            self._warnings.warn(
                f"{self._node} is stalled: it has been blocked for {blocked:.0f} s, so the files that feed it "
                "are waiting and the cameras are dropping frames"
            )
        self._has_warned = blocked > _WARNING_SECONDS

    def tick(self, now: float) -> None:
        """Looks for a stall, and has the sink save what it holds. Call it about ten times a second."""
        self._check_for_stall(now)
        if self.sink is not None and now > self._save_at and not self._is_saving:
            self._save_at, self._is_saving = now + _SAVE_SECONDS, True
            self._workers.post(self._save, self.sink)

    def end_source(self, name: str) -> None:
        if self.sink is not None:
            self._workers.post(self._call, self.sink.end_source, name)

    async def finish(self) -> None:
        assert self.sink is not None
        await self._call_and_wait(self.sink.finish)

    def stop(self) -> None:
        self._is_stopping = True
        self._workers.post(self._drained.set)
        # A sink that cannot be interrupted closes at once, so that several blocked ones cost no more time than one.
        if self.sink is None or type(self.sink).interrupt is Sink.interrupt:
            self._begin_closing()

    def _begin_closing(self) -> None:
        if not self._is_closing:
            self._is_closing = True
            self._workers.post(self._close)
            self._workers.shut_down()

    def interrupt(self, deadline: float) -> None:
        """Wakes the sink and has it begin to close. Do so to all sinks first, so that their waits overlap."""
        clock = deadlines.clock
        clock.wait(self._drained, deadline - 3 * _RESERVE_SECONDS)
        try:
            if self.sink is not None:
                self.sink.interrupt(max(0.0, deadline - 2 * _RESERVE_SECONDS - clock.now()))
        finally:
            self._begin_closing()

    def close(self, deadline: float, unwritten: int) -> None:
        """Follows `interrupt`. A sink that is blocked is left behind at `deadline`, unless the run has ended by itself.

        A sink that is only slow is given the time to write the frames that the caller has already had.
        """
        self._wait_until_closed(deadline, unwritten)
        if self._closing_error is not None:
            raise self._closing_error

    def _wait_until_closed(self, deadline: float, unwritten: int) -> None:
        clock = deadlines.clock
        # Of several blocked sinks, only the first costs the time of a poll.
        while not clock.wait(self.closed, clock.now() + _POLL_SECONDS * (not self._is_overdue(deadline))):
            self._check_for_stall(time.perf_counter())
            if self._is_overdue(deadline):
                self._has_failed = True
                problem = (
                    f"{self._node} is blocked, and was left unfinished with {unwritten:,} frames unwritten"
                )
                _log.warning("%s", printable(problem))
                return
        self._workers.close()

    def _is_overdue(self, deadline: float) -> bool:
        """Returns whether the sink is blocked, and a run that is cut short can wait for it no longer."""
        patience = max(_PATIENCE_SECONDS, 2 * self._last_seconds * (self._last_seconds < _STALL_SECONDS))
        is_calling, now = self._call_began is not None, deadlines.clock.now()
        is_blocked = self.may_block and is_calling and now - self._waited_since > patience
        return is_blocked and self._is_cut_short() and now > deadline

    def _close(self) -> None:
        self._begin_call()
        try:
            if self.sink is not None:
                self.sink.close()
        except BaseException as error:
            self._closing_error = self._closing_error or wrap_error(self._node, error, SinkError)
        self._call_began = None
        self.closed.set()


def _stall(seconds: float) -> float:
    return seconds if seconds > _STALL_SECONDS else 0.0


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
        if isinstance(self._writer.sink, RecordingSink):
            self.context.recorders.append(self._writer.sink)

    def start(self, frames: list[InFlightFrame]) -> None:
        items, skipped = [], []
        for frame in frames:
            is_awaited = not frame.queue.is_live or frame.is_owed_answer or self._writer.is_slow
            inputs = self.operands(frame, may_keep=self._writer.may_block or not is_awaited)
            if not (any(inputs) or self._operation.sees_skipped):
                skipped.append(frame)
                continue
            identity = frame.source, frame.index, frame.time, frame.tag, frame.epoch, frame.discontinuity
            info = FrameInfo(*identity, frame.metadata, frame.synced_metadata, inputs, frame.queue.is_live)
            items.append((frame, _Write(info, is_awaited)))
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

    def interrupt(self, deadline: float) -> None:
        self._writer.interrupt(deadline)

    def close(self, deadline: float) -> None:
        self.context.pools.device.queued.pop(self.bit, None)
        self._writer.close(deadline, self._in_hand)

    def holds(self, frame: InFlightFrame) -> bool:
        return frame in self._awaited

    def stats(self, now: float, elapsed: float) -> StageStats:
        return self._writer.stats(now, super().stats(now, elapsed), self._in_hand)


def _fail_run(context: RunContext, error: Error) -> None:
    context.failures.fail_run(error)
    context.inbox.wake()


def forwarding(operation: Write) -> Control:
    """Returns what stands in for a sink that runs in another process. It gives the `FrameInfo` to be written."""

    def collect(
        metadata_of: Callable[[FrameInfo], object] | None, frame: FrameInfo, *values: Datum | None
    ) -> Datum | None:
        if not (any(values) or operation.sees_skipped):
            return None
        inputs = list(values)
        if operation.ignores_pictures:
            inputs = [
                Datum(None, each.spec) if each and each.spec and each.spec.format else each for each in inputs
            ]
        identity = frame.source, frame.index, frame.time, frame.tag, frame.epoch, frame.discontinuity
        return Datum(FrameInfo(*identity, metadata_of and metadata_of(frame), inputs=inputs))

    return Control(lambda: partial(collect, operation.forwarder and operation.forwarder()))
