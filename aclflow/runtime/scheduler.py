"""Admits frames in batches, sends them through the stages, and delivers them."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import trio

from ..graph.spec import Spec
from ..graph.stream import Port
from ..ir.operations import feedback_ports
from ..observe.latencies import Latencies
from ..observe.stats import SILENT_SECONDS, StageStats
from ..system.warning_limiter import WarningLimiter
from .context import RunContext
from .failures import is_dropped, spares_the_run
from .gathering import Gatherer
from .handover import hand_over
from .parameters import Parameters, Snapshot
from .records import InFlightFrame
from .results import ResultQueue
from .sources.manager import SourceManager
from .stages.stage import Join, StageTask
from .waits import Waits

_TICK_SECONDS = 0.1


class _Rollback(NamedTuple):
    """The state of a client's source before a frame that restarts it, which is restored if that frame fails."""

    images: dict[Port, Spec]
    must_restart: bool
    epochs: int  # how far the frame raised the epoch


class Scheduler:
    """Moves the frames of one run, on the thread that owns the run's state.

    `advance` is called after anything has changed. It admits every frame that is waiting and that the window has
    room for, as one batch, and never waits to fill a batch, except that a `Gatherer` spaces those of a hardware
    decoder. The last stages call `receive` with the frames that they have finished. `run` returns when the run is over.
    """

    def __init__(
        self,
        context: RunContext,
        sources: SourceManager,
        stages: Sequence[StageTask],
        results: ResultQueue,
        parameters: Parameters,
    ) -> None:
        self._ticked_at = time.perf_counter()
        self.latencies = Latencies(self._ticked_at)
        self.input_waiting = 0.0  # the seconds in which some frame was waiting for admission
        self._context, self._admission, self._failures = context, context.admission, context.failures
        self._sources, self._stages, self._results, self._parameters = sources, stages, results, parameters
        self._first = [stage for stage in stages if not stage.stage.upstream]
        last = [stage for stage in stages if not stage.outputs]
        for stage in last:
            stage.outputs.append(self)
        self._join = Join(len(last)) if len(last) > 1 else None
        self._admitted, self._admitted_at = 0, 0.0
        self._unfinished: dict[int, InFlightFrame] = {}  # by number, from admission to delivery
        self._paused: list[InFlightFrame] = []
        self._rollbacks: dict[InFlightFrame, _Rollback] = {}
        # Other graphs do not roll back submitted frames, since frames of varied sizes would then run one at a time.
        self._is_recurrent = bool(feedback_ports(context.graph.nodes))
        self._warnings, self._ended = WarningLimiter(), trio.Event()
        self._is_handing_over, self._gatherer = False, Gatherer(context, self._send)

    async def run(self) -> None:
        """Does the periodic work of the stages and caches ten times a second, until the run is over."""
        while not self._ended.is_set():
            with trio.move_on_after(_TICK_SECONDS):
                await self._ended.wait()
            now = self._ticked_at = time.perf_counter()
            self.latencies.tick(now)
            for stage in self._stages:
                stage.tick(now)
            self._context.memory.idle_plans.expire()
            self._context.frames.expire()
            self._context.inbox.drain()  # This handles what was posted without a wake-up.

    def unresponsive(self, now: float) -> float:
        """Returns the seconds for which the scheduler's thread has been blocked, if that is long. It does not wait."""
        seconds = now - self._ticked_at
        return seconds if seconds > SILENT_SECONDS and not self._ended.is_set() else 0.0

    def waits(self, now: float, stages: Mapping[StageTask, StageStats]) -> Waits:
        """Returns what the sources' frames are waiting for. Any thread may call it."""
        unfinished = list(self._unfinished.copy().values())
        return Waits(now, stages, unfinished, self._admitted_at, self._results.untaken(now))

    def advance(self) -> None:
        """Retires the frames that the caller has taken, admits a batch, lets readers go on, and checks for the end."""
        admission, taken, sources = self._admission, self._results.taken, self._sources
        if taken:
            admission.retire(map(deque.popleft, [taken] * len(taken)))
        if sources.registry.is_changing:
            sources.registry.update()
        if self._failures.devices:
            self._hand_over_when_gathered()
        elif admission.ready and self._failures.error is None:
            self._admit()
            if sources.registry.is_changing:
                sources.registry.update()
        if admission.changed:
            admission.grant_credit()
        if sources.ending and sources.collect_ended():
            self._results.notifier.notify()
        self._results.wakes_on_demand = sources.is_spent
        if (sources.is_spent or self._failures.error) and self._is_over():
            sources.seal()
            self._ended.set()

    def _is_over(self) -> bool:
        if self._failures.error is not None:
            is_through = next(iter(self._unfinished), self._admitted + 1) >= self._failures.failed_at
            return is_through or any(stage.stalled for stage in self._stages)
        if self._unfinished or self._sources.stays_open or not self._sources.registry.is_empty:
            return False
        # A merge lasts until the caller asks for more, since the caller may add a source after any frame.
        return not self._sources.is_merge or (not self._admission.in_flight and self._results.is_demanded)

    def _admit(self) -> None:
        admission, window, ready = self._admission, self._context.window, self._admission.ready
        room, gathers = admission.room(), self._context.frames.is_used
        if (room := self._gatherer.room(room) if gathers else room) <= 0:
            return
        now, revision, batch = time.perf_counter(), self._parameters.revision(), []
        earliest = now
        while ready and room > 0:
            queue = ready.popleft()
            if queue.holds or not queue.waiting or queue.in_flight >= window.size:
                queue.is_ready = False  # It is offered again when that changes.
                continue
            if queue.max_age is not None and now - queue.waiting[0].arrived > queue.max_age:
                admission.drop_oldest(queue)
                ready.appendleft(queue)
                continue
            frame = queue.waiting.popleft()
            queue.is_ready = bool(queue.waiting)
            if queue.is_ready:
                ready.append(queue)
            admission.changed.add(queue)

            source = frame.origin
            if source.params_revision != revision:
                source.params, source.params_revision = self._parameters.snapshot(source.name), revision
            frame.source, frame.params = source.name, source.params
            if frame.request is not None and frame.request.params:
                frame.params = Snapshot({**frame.params, **frame.request.params})
            room -= 1
            if frame.specs != source.specs or frame.breaks != source.breaks or source.must_restart:
                size = window.size
                self._admit_change(frame)
                room += window.size - size
            frame.epoch = source.epoch
            frame.started, earliest = frame.arrived if queue.is_live else now, min(earliest, frame.arrived)
            frame.number = self._admitted = self._admitted + 1
            frame.sequence = queue.admitted
            queue.admitted, queue.in_flight = queue.admitted + 1, queue.in_flight + 1
            source.waiting, source.in_stages = source.waiting - 1, source.in_stages + 1
            self._unfinished[frame.number] = frame
            batch.append(frame)
        if batch:
            admission.in_flight += len(batch)
            self.input_waiting += now - max(earliest, self._admitted_at)
            self._admitted_at = now
            self._gatherer.take(batch) if self._context.frames.is_used else self._send(batch)
            # A reader does not wake the scheduler while it has frames waiting.
            if self._context.inbox.messages and not self._context.inbox.messages_to_wake:
                self._context.inbox.wake()

    def _send(self, frames: Sequence[InFlightFrame]) -> None:
        for stage in self._first:
            stage.receive(frames)

    def _admit_change(self, frame: InFlightFrame) -> None:
        """Handles a frame that is its source's first, differs from the one before, or follows a break."""
        source = frame.origin
        images = {port: v.spec for port, v in frame.values.items() if v.spec is not None and v.spec.is_image}
        has_break = source.must_restart or frame.breaks != source.breaks
        is_resized = any(source.images.get(port, spec) != spec for port, spec in images.items())
        frame.discontinuity = has_break or is_resized
        is_clients = frame.is_owed_answer or (frame.request is not None and self._is_recurrent)
        if is_clients and (frame.discontinuity or images.keys() - source.images.keys()):
            # A bad frame must not restart its client's state, so the next frame waits for its outcome.
            self._rollbacks[frame] = _Rollback(source.images, has_break, frame.discontinuity)
            self._admission.hold(frame.queue)
            frame.may_roll_back = True
        source.images, source.specs, source.has_entered = source.images | images, frame.specs, True
        source.breaks, source.must_restart = frame.breaks, False
        source.epoch += frame.discontinuity
        if (nbytes := sum(spec.nbytes for spec in frame.specs if spec is not None)) != source.frame_bytes:
            source.frame_bytes = nbytes
            self._sources.registry.fit_window()

    def _commit_or_roll_back(self, frame: InFlightFrame) -> None:
        """Keeps the restart that a client's frame caused, or undoes it if the frame failed, and admits the next."""
        rollback, source = self._rollbacks.pop(frame), frame.origin
        is_undone = frame.error is not None and not frame.has_changed_state
        if frame.error is not None:
            source.images, source.specs = rollback.images, None
            # If the old state is gone, the next frame says so.
            source.must_restart |= rollback.must_restart if is_undone else frame.discontinuity
            source.epoch -= rollback.epochs if is_undone else 0
        for stage in self._stages:
            stage.commit_or_roll_back(source, undo=is_undone)
        self._admission.release(frame.queue)

    def receive(self, frames: Sequence[InFlightFrame]) -> None:
        """Takes frames from a last stage, and delivers those that all stages and sinks have finished."""
        finished, paused_at, has_freed_slots = [], self._failures.paused_at, False
        for frame in self._join.add(frames) if self._join else frames:
            if frame.slots:
                for slot in frame.slots:
                    slot.release()
                frame.slots, has_freed_slots = (), True
            if frame.number >= paused_at:
                self._paused.append(frame)
                continue
            if self._rollbacks and frame in self._rollbacks:
                self._commit_or_roll_back(frame)
            frame.origin.in_stages -= 1
            if frame.writes or frame.queue.unwritten:
                frame.queue.unwritten.append(frame)
                self._admission.unwritten += 1
            else:
                finished.append(frame)
        if finished:
            self._deliver(finished)
        if has_freed_slots:
            self._context.memory.launch_ready()
        if not self._context.inbox.is_draining:
            self.advance()

    def on_written(self, frames: Sequence[InFlightFrame]) -> None:
        """Delivers the frames that were waiting only for a sink to write these."""
        finished = []
        for frame in frames:
            unwritten = frame.queue.unwritten
            while unwritten and not unwritten[0].writes:
                finished.append(unwritten.popleft())
        if finished:
            self._admission.unwritten -= len(finished)
            self._deliver(finished)

    def _deliver(self, frames: Sequence[InFlightFrame]) -> None:
        now, succeeded = time.perf_counter(), []
        self.latencies.tick(now)
        for frame in frames:
            del self._unfinished[frame.number]
            if frame.number >= self._failures.failed_at:
                continue
            if frame.error is None:
                succeeded.append(frame)
                self.latencies.add(now - (began := frame.started))
                frame.origin.last_wait = began if began < frame.wanted_at else frame.wanted_at, now
            else:
                self._reject(frame)
        if succeeded:
            self._context.window.observe(now - succeeded[-1].started, len(succeeded))
            self._results.put(succeeded, now)

    def _reject(self, frame: InFlightFrame) -> None:
        """Reports a frame that has failed alone to its caller or its client, or else ends its source."""
        error, source = frame.error, frame.origin
        assert error is not None and spares_the_run(frame, error)
        frame.values.clear()
        self._admission.retire([frame.queue])
        if frame.request is not None:
            frame.request.reply.set(error)
            return
        source.dropped += 1
        self._admission.dropped += 1
        if frame.is_owed_answer:
            self._warnings.warn(f"a client's frame was answered with an error: {error}")
            self._admission.refuse(frame, error)
        elif is_dropped(frame, error):
            self._warnings.warn(f"a live frame was dropped: {error}")
        elif source.fail is not None:
            source.fail(error)

    def _hand_over_when_gathered(self) -> None:
        """Starts the hand-over to another device, once no frame is left in the stages."""
        if not self._is_handing_over and len(self._paused) + self._admission.unwritten == len(
            self._unfinished
        ):
            self._is_handing_over = True
            self._context.nursery.start_soon(self._hand_over)

    async def _hand_over(self) -> None:
        frames, self._paused = sorted(self._paused, key=lambda frame: frame.number), []
        await hand_over(self._context, self._stages, frames, self._sources.registry.in_use.values())
        self._is_handing_over = False
        self._send(frames)
        self.advance()

    def close(self) -> None:
        """Waits for the scheduler's own thread, once `run` has returned."""
        self._gatherer.close()

    def release(self) -> None:
        """Drops the frames of a run that has ended."""
        for frame in self._unfinished.values():
            frame.values.clear()
            frame.queue.unwritten.clear()
            frame.slots = ()
        self._unfinished, self._paused, self._rollbacks, self._join = {}, [], {}, None
