"""Pulls frames from one source, and posts them to the scheduler."""

from __future__ import annotations

import itertools
import logging
import math
import threading
import time
from collections.abc import AsyncIterable, Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from cachetools import LRUCache

from ...graph.errors import Error, SourceError, wrap_error
from ...graph.joins import Sync
from ...graph.operations import Read
from ...graph.protocols import ConnectionState, Progress, ReadContext, Source
from ...graph.stream import Node, Port
from ...graph.values import Capture
from ...system.heap import trim_heap
from ...system.waking import Notifier
from ...system.workers import Workers
from ..context import RunContext
from ..host_pools import HostAllocator, finish_writing
from ..records import Continuation, InFlightFrame, ReadCredit, SourceQueue, SourceState, SourceStatus, Value
from .clock import LiveClock, Pacer, with_strays_flagged

_log = logging.getLogger("aclflow")
OPEN_GATE = Value(True, shared=True)
_KEPT_CAMERAS = 256
_SHORT_TURN, _LONG_TURN = 0.004, 0.05  # seconds for which a reader keeps a thread of the pool
_NEAR_SECONDS = 60.0  # A live source's own times follow the system clock if they are this near to it.
_WARM_UP_SECONDS, _POLL_SECONDS = 10.0, 0.01


@dataclass(frozen=True)
class ReaderSetup:
    """What the readers of one source node have in common.

    `ports` says where each value of a `Capture` goes, and `marks` are gates that every frame opens. `member` is
    the node's name in a merge. A reader that is not the leader of a `sync` has `leads` unset.
    `resume_at` is that of the `SourceEntry`.
    """

    context: RunContext
    clock: LiveClock
    node: Node
    member: str | None
    ports: Sequence[tuple[str, Port]]
    marks: Sequence[Port] = ()
    is_synced: bool = False
    leads: bool = True
    resume_at: Progress | None = None

    @property
    def place(self) -> object:
        """The words that name the source in an error."""
        return self.node if self.member is None else f"{self.node}, as the source {self.member!r}"


class ReaderOwner(Protocol):
    """The scheduler's side of a reader. The reader calls the first three itself, and posts the others."""

    def new_source(self, reader: Reader, queue: SourceQueue, camera: str | None) -> SourceState: ...

    def threads_per_source(self) -> int: ...

    def spawn(self, reader: Reader, read: Callable[[ReadContext], Iterable[Any]], name: str) -> None: ...

    def open_source(self, source: SourceState) -> None: ...

    def withdraw_source(self, source: SourceState) -> None: ...

    def evict_source(self, source: SourceState) -> None: ...

    def on_kind_change(self) -> None: ...

    def on_end(self, reader: Reader, sources: Sequence[SourceState], error: Error | None) -> None: ...


@dataclass(eq=False)
class _Camera:
    """The reader's side of one name in `Frame.source`."""

    source: SourceState
    next_index: int = 0
    breaks: int = 0
    # This counts the live clock's steps up to the last frame, and is None if that frame had a time of its own.
    clock_steps: int | None = None
    pacer: Pacer = field(default_factory=Pacer)


class Reader:
    """Reads one `Source`, and is that source's `ReadContext`.

    It works in turns on the `Workers` that it is started with, which are its own or a shared pool. A turn ends
    when the reader has used up its credit, and the scheduler starts the next by granting more. On a shared pool a
    turn also ends after a few milliseconds, and the scheduler is woken once for all the frames of the turn. If
    frames are slow to read, the turn is longer, so that it still gives a batch. A decoder empties the processor's
    caches, after which a lone frame costs the scheduler many times as much as one in a batch.

    Frames that name no camera belong to `first`. With `keeps_name`, so do those of the first camera that is named.
    """

    def __init__(
        self, read: Read, setup: ReaderSetup, owner: ReaderOwner, name: str, *, keeps_name: bool
    ) -> None:
        self.read, self.name = read, name
        self.status = SourceStatus(is_on_demand=bool(setup.context.graph.inputs), is_file=read.never_waits)
        self.wanted = {name for name, _ in setup.ports}
        self.keeps_packets, self.stopping = setup.context.graph.keeps_packets, False
        self.keeps_sound = setup.context.graph.keeps_sound
        self._setup, self._owner, self._keeps_name = setup, owner, keeps_name
        self._inbox, self._credit, self._timer = setup.context.inbox, ReadCredit(), Continuation()
        if setup.is_synced:
            self._credit.least_lead = 2  # Only the next frame shows that this one is the nearest.
        elif setup.context.window.is_limited and setup.member is not None:
            self._credit.granted = 1
        self._allocator = HostAllocator(setup.context.pools)
        self.allocate, self.adopt = self._allocator.allocate, self._allocator.adopt
        self.write_on_device, self.decoder = setup.context.frames.write, self.status.decoder
        self._queue = SourceQueue(self._credit, read.live, read.max_age)
        self.first = owner.new_source(self, self._queue, None)
        self._cameras: LRUCache[str | None, _Camera] = LRUCache(_KEPT_CAMERAS)
        self._camera = self._cameras[None] = _Camera(self.first)
        self._camera_name: str | None = None
        self._source: Source | None = None
        self._captures: Iterator[Capture | float] | None = None
        self._resources, self.ended = ExitStack(), threading.Event()
        self._workers: Workers | None = None
        self._is_pooled = self._uses_steady_clock = self._has_resumed = False
        # It is held until the reader is stopped. Waiting for an `Event` costs ten times as many calls.
        self._running, self._stop_callbacks = threading.Lock(), list[Callable[[], object]]()
        self._running.acquire()

    @property
    def is_live(self) -> bool:
        return self._queue.is_live

    # The scheduler calls these.

    def open(self) -> Source:
        """Makes the source, if that has not been done. It may wait, so the scheduler calls it on another thread."""
        if self._source is None:
            self._source = self.read.factory()
            self._resources.callback(self._source.close)
        return self._source

    def start(self, workers: Workers, *, is_pooled: bool) -> None:
        self._workers, self._is_pooled = workers, is_pooled
        self.status.report("connecting")
        workers.post(self._take_turn)

    def leave_pools(self) -> None:
        """Gives up the reader's pooled memory, once it has ended."""
        self._allocator.close()

    def stop(self) -> None:
        """Has the reader end. Any thread may call it."""
        self.stopping = True
        with suppress(RuntimeError):  # It has been called before.
            self._running.release()
        for continuation in self._credit.paused, self._timer:
            continuation.resume()
        if self._credit.changed is not None:
            self._credit.changed.notify()
        while self._stop_callbacks:
            try:
                self._stop_callbacks.pop()()
            except IndexError:  # Another thread took the last one.
                return
            except Exception:
                _log.exception("could not wake the source %r", self.name)

    # The source calls these.

    @property
    def threads(self) -> int:
        return self._owner.threads_per_source()

    @property
    def device_uuid(self) -> bytes | None:
        return self._setup.context.pools.device.backend.uuid

    def on_stop(self, callback: Callable[[], object]) -> None:
        self._stop_callbacks.append(callback)
        if self.stopping:
            self.stop()

    def expect(self, frames: int) -> None:
        self.status.expected = frames

    def report(self, state: ConnectionState, reason: object = None) -> None:
        self.status.report(state, reason)

    def count_damaged(self) -> None:
        self.status.damaged += 1

    @property
    def progress(self) -> Progress | None:
        progress = self._setup.resume_at
        return progress if progress is not None and progress.done and self._setup.leads else None

    def report_resumed(self) -> None:
        if not self._has_resumed and (progress := self.progress) is not None:
            self._has_resumed = True
            # The statistics add the earlier counts only for a source of unknown length.
            self.status.damaged += progress.damaged if self.status.expected else 0

    def offer_packets(self, packets: Any) -> None:
        setup, recordings = self._setup, dict(self.status.recordings)
        origin = setup.context.graph.origin.operation
        for sink in setup.context.recorders:
            if origin.taps[sink.position].node is setup.node if isinstance(origin, Sync) else setup.leads:
                recordings[sink.label] = sink.attach(self.name, packets)
        self.status.recordings = recordings

    def set_live(self, live: bool) -> None:
        self._queue.is_live = live
        self._inbox.post(self._owner.on_kind_change)

    def now(self) -> float:
        self._uses_steady_clock = True
        return self._setup.clock.steady()

    def sleep(self, seconds: float) -> None:
        self.decoder.waiting += seconds
        if (
            self.decoder.hardware
        ):  # A decoder sleeps until a frame is due, whereas another source may be polling.
            self.status.expected_from = time.perf_counter() + seconds
        if self._running.acquire(timeout=min(max(seconds, 0), threading.TIMEOUT_MAX)):
            with suppress(RuntimeError):  # `stop` has been called again.
                self._running.release()

    def wait_for_delivery(self) -> None:
        credit = self._credit
        credit.changed = credit.changed or Notifier()
        self.status.expected_from = math.inf
        credit.changed.block_until(lambda: credit.done == credit.read or self.stopping)
        self.status.expected_from = time.perf_counter()

    def wait_for_warm_up(self) -> None:
        deadline, credit = time.monotonic() + _WARM_UP_SECONDS, self._credit
        while not (self._setup.is_synced or self.stopping or credit.done == credit.read):
            if time.monotonic() > deadline:
                return
            self.sleep(_POLL_SECONDS)

    def spawn(self, read: Callable[[ReadContext], Iterable[Any]], name: str) -> None:
        self._owner.spawn(self, read, name)

    def iterate(self, items: AsyncIterable[Any]) -> Iterator[Any]:
        return self._setup.context.caller.iterate(items, self)

    # The rest runs on the reader's thread.

    def _take_turn(self) -> None:
        failure = None
        try:
            try:
                if not self.stopping and self._read_frames():
                    return
            except BaseException:
                self._resources.close()
                raise
            self._resources.close()
        except BaseException as error:
            if not self.stopping:
                failure = wrap_error(self._setup.place, error, SourceError)
        self._end(failure)

    def _begin(self) -> Iterator[Capture | float]:
        captures = iter(self.open().read(self))
        if close := getattr(captures, "close", None):
            self._resources.callback(close)
        if self._setup.resume_at is not None and self._setup.leads:
            captures = self._resumed(captures, self._setup.resume_at.done)
        if (trace := self._setup.context.trace) is not None:
            captures = trace.timed_items(f"read {self.name}", captures)
        if self.read.pace:
            return self._paced(captures)
        return self._paced_unless_live(captures) if self._setup.context.graph.paces else captures

    def _paced_unless_live(self, captures: Iterator[Capture]) -> Iterator[Capture | float]:
        """Paces a source for a sink that is watched as it is written. Only its first frame shows if it is live."""
        for first in captures:
            has_own_pace = self.is_live or first.timed_on_arrival or first.request
            captures = itertools.chain(iter([first]), captures)
            del first  # Its memory must be free to return to the pool.
            yield from captures if has_own_pace else self._paced(captures)
            return

    def _resumed(self, captures: Iterator[Capture], done: int) -> Iterator[Capture]:
        """Yields the frames that follow the first `done`, and marks each camera's first as a discontinuity.

        A source that has an end, or that loses nothing, is read again and counted, unless it finds its own place.
        """
        marked = set()
        for number, capture in enumerate(captures):
            camera = self._camera_for(capture.source)
            if self._has_resumed or self.read.confined_to or (self.is_live and self.status.expected is None):
                camera.next_index += 0 if number else done
            elif number < done:
                camera.next_index += 1
                if self.stopping:
                    return
                continue
            capture.discontinuity |= capture.source not in marked
            marked.add(capture.source)
            yield capture

    def _read_frames(self) -> bool:
        """Reads for one turn. Returns whether another turn will follow.

        It need not wake the scheduler while earlier frames are waiting for room, since admitting those has the
        scheduler look at its inbox again.
        """
        if (captures := self._captures) is None:
            captures = self._captures = self._begin()
        assert self._workers is not None
        credit, queue, inbox, is_pooled = self._credit, self._queue, self._inbox, self._is_pooled
        began, batch_end = time.perf_counter(), credit.read + self._setup.context.window.lead_of_each // 4
        self.status.expected_from = began
        while not self.stopping:
            if credit.read >= credit.granted:
                if is_pooled and not queue.waiting:
                    inbox.wake()
                self.status.expected_from = math.inf
                credit.paused.calls.append(partial(self._workers.post, self._take_turn))
                # Credit may have come before the scheduler could see that this reader had paused.
                if not (credit.read < credit.granted or self.stopping) or not credit.paused.take():
                    return True
                self.status.expected_from = began
                continue
            capture = next(captures, None)
            if not isinstance(capture, Capture):
                if capture is None:
                    return False
                self._timer.calls.append(partial(self._workers.post, self._take_turn))
                inbox.post(self._setup.context.call_later, capture - time.perf_counter(), self._timer.resume)
                return not (self.stopping and self._timer.take())
            now = self._post(capture)
            del capture  # Its memory must be free to return to the pool while the next read waits.
            if enough := inbox.messages_to_wake:
                if len(inbox.messages) >= enough:
                    inbox.wake()
            elif not (is_pooled or inbox.is_waking) and (queue.is_live or not queue.waiting):
                inbox.wake()
            if is_pooled and now - began > (_SHORT_TURN if credit.read >= batch_end else _LONG_TURN):
                if not enough:
                    inbox.wake()
                elif not self._workers.has_queued_calls:  # Nobody needs waking, and nobody needs the thread.
                    began = now
                    continue
                self._workers.post(self._take_turn)
                return True
        return False

    def _paced(self, captures: Iterator[Capture]) -> Iterator[Capture | float]:
        """Yields each frame when it is due. On a shared thread, it yields that time first and does not sleep."""
        self.status.is_paced = True
        for capture, is_stray in with_strays_flagged(captures):
            if not is_stray:
                camera, now = self._camera_for(capture.source), time.perf_counter()
                index = camera.next_index if capture.index is None else capture.index
                own_time = index / self.read.fps if capture.time is None else capture.time
                steps = self._setup.clock.read().steps
                stepped = capture.time is not None and camera.clock_steps not in (None, steps)
                if (wait := camera.pacer.wait(own_time, now, afresh=capture.discontinuity or stepped)) > 0:
                    self.status.expected_from = now + wait
                    if self._is_pooled:
                        self.decoder.waiting += wait
                        yield now + wait
                    else:
                        self.sleep(wait)
            yield capture

    def _post(self, capture: Capture) -> float:
        """Puts a frame in the inbox, and returns the time of its arrival."""
        setup, status = self._setup, self.status
        if status.state != "running":
            status.report("running")
            if self._queue.is_live:
                trim_heap()
        camera = self._camera if capture.source == self._camera_name else self._camera_for(capture.source)
        source, metadata, is_owed_answer = camera.source, capture.metadata, False
        for sink in setup.context.admission.answering if setup.leads else ():
            is_owed_answer |= sink.answers(metadata)
        if capture.error is not None and not is_owed_answer:
            self._inbox.post(source.fail, capture.error)
            self.stop()
            return 0.0
        values, specs = {}, []
        for name, port in setup.ports:
            if (datum := capture.values.get(name)) is not None:
                values[port] = datum if type(datum) is Value else Value(datum.data, datum.spec, datum.total)
            specs.append(None if datum is None else datum.spec)
        if setup.context.pools.device.maps_memory:
            for value in values.values():
                finish_writing(value)
        for port in setup.marks:
            values[port] = OPEN_GATE
        index = camera.next_index if capture.index is None else capture.index
        own_time = index / self.read.fps if capture.time is None else capture.time
        camera.next_index, camera.breaks = index + 1, camera.breaks + capture.discontinuity
        now = time.perf_counter()
        frame = InFlightFrame(
            source, index, own_time, capture.tag, metadata, values, specs, now, camera.breaks
        )
        if self._queue.is_live or self._uses_steady_clock or capture.timed_on_arrival or capture.request:
            self._date(frame, capture, camera)
        if setup.is_synced and capture.time is None and frame.counter is None:
            frame.period = 1 / self.read.fps
        if is_owed_answer:
            frame.is_owed_answer, frame.error, status.is_on_demand = True, capture.error, True
        source.arrivals.append(now)
        source.cadence.mark(now)
        self._credit.read += 1
        self._inbox.messages.append(frame)
        return now

    def _date(self, frame: InFlightFrame, capture: Capture, camera: _Camera) -> None:
        """Puts a frame's time on the system clock if it has none of its own, and marks a step of that clock."""
        clock, is_live = self._setup.clock, self._queue.is_live
        now, frame.request = clock.read(), capture.request
        frame.arrived = now.counter
        if capture.time is None and (is_live or capture.timed_on_arrival or capture.request):
            frame.counter = now.counter
        elif self._uses_steady_clock:
            frame.counter = clock.counter_at(frame.time)
        if frame.counter is not None:
            frame.time = now.time_at(frame.counter)
        # Under `sync` a frame has the leader's time, so only the leader marks a step.
        if self._setup.leads and camera.clock_steps not in (None, now.steps) and not capture.discontinuity:
            frame.breaks = camera.breaks = camera.breaks + 1
        follows = frame.counter is not None or (is_live and abs(frame.time - now.time) < _NEAR_SECONDS)
        camera.clock_steps = now.steps if follows else None

    def _camera_for(self, name: str | None) -> _Camera:
        cameras, owner = self._cameras, self._owner
        if name not in cameras and None in cameras and not cameras[None].source.arrivals:
            unused = cameras.pop(None)
            if self._keeps_name:
                cameras[name] = unused
            else:
                self._inbox.post(owner.withdraw_source, unused.source)
        if name not in cameras:
            if len(cameras) == cameras.maxsize:
                self._inbox.post(owner.evict_source, cameras.popitem()[1].source)
            # Live cameras each keep their newest frame. Others share a queue, which keeps them in order.
            queue = SourceQueue(self._credit, True, self.read.max_age) if self.is_live else self._queue
            cameras[name] = _Camera(owner.new_source(self, queue, name))
            self._inbox.post(owner.open_source, cameras[name].source)
        self._camera, self._camera_name = cameras[name], name
        return self._camera

    def _end(self, failure: Error | None) -> None:
        self._source, self._captures, self._stop_callbacks = None, None, []
        self.status.report("failed" if failure else "ended", failure or self.status.error)
        sources = [camera.source for camera in self._cameras.values()]
        self._inbox.post(self._owner.on_end, self, sources, failure)
        if self._workers is not None and not self._is_pooled:
            self._workers.shut_down()
        self.ended.set()
