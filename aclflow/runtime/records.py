"""The records that the scheduler keeps of sources and frames.

The scheduler's thread owns them. Where another thread writes a field, a comment says which, and no other
thread writes that field.
"""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

from cachetools import LRUCache

from ..devices.backend import Backend, DeviceTensor
from ..graph.cadence import Cadence
from ..graph.errors import Error, redact
from ..graph.foreign import Exporter
from ..graph.params import Param
from ..graph.protocols import DecoderUse, Progress, RecordingUse
from ..graph.records import Array
from ..graph.spec import Spec
from ..graph.stream import Port, Stream
from ..graph.values import Datum, FrameInfo
from ..ir.intervals import Interval
from ..observe.stats import SILENT_SECONDS, DecoderStats, RecordingStats, SourceStats
from ..system.waking import Notifier, OneShot

_KEPT_COUNTERS = 1 << 16
ON_DEVICE: Any = object()  # the `data` of a value that has no copy on the host
_RATE_FRAMES, _RATE_SECONDS = 64, 5.0
_DOWN = "reconnecting", "failed"


class ForeignLease(Protocol):
    """The hold of a value on memory that `exporter` owns. The memory is reused once this is dropped."""

    exporter: Exporter

    def download(self, spec: Spec) -> Array:
        """Returns a copy of the value on the host. It waits for the driver."""

    def share(self, value: Value) -> None:
        """Records that another value has this lease too, so that it can be moved to the host with the first."""


@dataclass(slots=True, weakref_slot=True)
class Value(Datum):
    """One value of a frame in flight, which may be on the host, on a device, or on both.

    If `shared` is set, something outside the frame may hold `data`, so the caller must be given a copy.
    `tensor` is the copy on `backend`, and is not complete while `is_uploading`. `interval` is the range in
    which a network's int64 output was proved to lie. `lease` is set if `tensor` is a decoder's memory.
    """

    shared: bool = False
    backend: Backend | None = None
    tensor: DeviceTensor = None
    is_uploading: bool = False
    interval: Interval | None = None
    lease: ForeignLease | None = None

    def shared_copy(self) -> Value:
        """Returns a value for another frame, which has the same memory."""
        copy = replace(self, shared=True)
        if self.lease is not None:
            self.lease.share(copy)
        return copy


class Request(NamedTuple):
    """A call of `submit`: the params that it sets, and the event that receives its `Frame` or its error."""

    params: Mapping[Param, Any]
    reply: OneShot


class Wait(NamedTuple):
    """The fields of `SourceStats` that have these names."""

    held: float
    last_held: float
    held_by: str | None


def _both_clocks() -> tuple[float, float]:
    return time.time(), time.perf_counter()


@dataclass(eq=False)
class SourceStatus:
    """The health of one reader, which writes it. The scheduler only ever sets it to "failed".

    `changed_at` is when it entered its state, on the system clock and on the performance counter. No frame is expected
    of it before `expected_from`, since it has been held back or is waiting for a frame to be due. One that
    `is_on_demand` gives frames only when a program submits them, and one that `is_file` never waits for them.
    """

    state: str = "connecting"
    error: str | None = None
    expected: int | None = None
    damaged: int = 0
    reconnects: int = 0
    decoder: DecoderUse = field(default_factory=DecoderUse)
    recordings: Mapping[str, RecordingUse] = field(default_factory=dict)
    changed_at: tuple[float, float] = field(default_factory=_both_clocks)
    expected_from: float = 0.0
    is_on_demand: bool = False
    is_file: bool = False
    is_paced: bool = False
    _has_run: bool = False

    def report(self, state: str, reason: object = None) -> None:
        if self.state == "failed":
            return
        if state == "running":
            self.reconnects += self._has_run and self.state != "running"
            self._has_run = True
        if state != self.state:
            self.changed_at = _both_clocks()
        self.state, self.error = state, None if reason is None else redact(str(reason))


@dataclass(eq=False)
class SourceEntry:
    """A source as the user gave it: a member of a merge, or the graph's only source, which has no `name`.

    Two fields serve only worker processes. `sources` lists the cameras of the entry. If the entry has moved here
    from another worker, `resume_at` says how far it had got there.
    """

    name: str | None
    is_removed: bool = False
    error: Error | None = None
    is_live: bool = False
    sources: list[SourceState] | None = None
    resume_at: Progress | None = None
    is_held: bool = False  # whether none of its frames may be admitted


class Continuation:
    """Holds the call that resumes a paused reader. Several threads may try to take it, and exactly one succeeds."""

    def __init__(self) -> None:
        self.calls: list[Callable[[], object]] = []

    def take(self) -> Callable[[], object] | None:
        try:
            return self.calls.pop()
        except IndexError:
            return None

    def resume(self) -> None:
        if call := self.take():
            call()


@dataclass(eq=False)
class ReadCredit:
    """The flow control of one reader, as counts of frames. It may read while `read` is less than `granted`."""

    granted: int = 2  # More is granted once the size of the frames is known.
    read: int = 0  # The reader writes this.
    received: int = 0
    done: int = 0  # dropped, or taken by the caller
    least_lead: int = 1  # how far ahead it may read, however little memory there is
    lookahead: int = 0  # how many `sync` needs beyond the usual limit
    paused: Continuation = field(default_factory=Continuation)
    changed: Notifier | None = None  # The reader sets this if it waits for `done`.


@dataclass(eq=False)
class SourceQueue:
    """The frames of one source that wait for admission, and the order of those that have been admitted.

    Frames of one queue stay in order through every stage, but may overtake those of another. A live queue
    keeps only its newest frame. A queue that has any `holds` is passed over.
    """

    credit: ReadCredit
    is_live: bool  # The reader may correct this before its first frame.
    max_age: float | None
    waiting: deque[InFlightFrame] = field(default_factory=deque)
    is_ready: bool = False  # whether it is in the rotation of the `AdmissionQueue`
    holds: int = 0
    admitted: int = 0
    in_flight: int = 0
    # This has the number of frames that have left each stage, by the stage's bit.
    forwarded: dict[int, int] = field(default_factory=dict)
    unwritten: deque[InFlightFrame] = field(default_factory=deque)  # past all stages, but waiting for a sink


@dataclass(eq=False)
class SourceState:
    """Everything that belongs to one name in `Frame.source`. A reader that carries several cameras has several.

    `receive` takes each of its frames from the inbox. `fail` ends this source alone, and is None if a failure
    must end the run.
    """

    name: str
    entry: SourceEntry
    status: SourceStatus
    queue: SourceQueue
    receive: Callable[[InFlightFrame], None] | None
    fail: Callable[[Error], None] | None
    is_closed: bool = False  # whether no more frames will come
    waiting: int = 0
    in_stages: int = 0
    has_entered: bool = False
    dropped: int = 0
    frames: int = 0  # Whoever takes the results writes this.
    arrivals: deque[float] = field(default_factory=lambda: deque(maxlen=_RATE_FRAMES))  # from the reader
    cadence: Cadence = field(default_factory=Cadence)  # from the reader
    last_wait: tuple[float, float] = (0.0, 0.0)  # the start and end of that of its latest finished frame

    epoch: int = 0  # rises each time that the source's state must start afresh
    breaks: int = 0  # the discontinuities that its reader had reported by the latest admitted frame
    must_restart: bool = False  # whether its next frame is a discontinuity in any case
    specs: list[Spec | None] | None = None  # those of the latest admitted frame
    images: dict[Port, Spec] = field(default_factory=dict)  # the latest description of each image
    frame_bytes: int = 0
    params: Mapping[Param, Any] = field(default_factory=dict)
    params_revision: object = None

    def _silence(self, now: float) -> tuple[float, float]:
        """Returns the seconds for which its next frame has been awaited, and for how many that is usual."""
        status, last = self.status, self.cadence.last
        patience = max(SILENT_SECONDS, self.cadence.patience())
        if last is None or status.state not in ("running", "reconnecting"):
            return 0.0, patience
        if status.state == "reconnecting":
            return max(0.0, now - last), patience
        if status.is_on_demand or (status.is_file and not self.queue.is_live):
            return 0.0, patience
        began, packets = max(last, status.expected_from), status.decoder.packets
        if packets is not None and packets.last is not None:
            by_packets = max(0.0, packets.last - began) + max(SILENT_SECONDS, packets.patience())
            patience = min(by_packets, max(patience, status.decoder.longest_gap))
        return max(0.0, now - began), patience

    def _rate(self, now: float) -> float:
        arrivals = list(self.arrivals.copy())
        recent = [each for each in arrivals if 0 < now - each < _RATE_SECONDS]
        if len(recent) > 1:
            return (len(recent) - 1) / (now - recent[0])
        if len(arrivals) > 1 and now - arrivals[-1] < self.cadence.patience():
            return 1 / max(arrivals[-1] - arrivals[-2], now - arrivals[-1], 1 / _RATE_FRAMES)
        return 0.0

    def stats(self, now: float, wait: Wait, unresponsive: float) -> SourceStats:
        status, (silent, patience) = self.status, self._silence(now)
        (since, counter), is_down = status.changed_at, status.state in _DOWN
        if is_down and (last := self.cadence.last) is not None:
            since -= counter - last
        rate = 0.0 if is_down or silent > patience else self._rate(now)
        health = status.state, status.error, status.damaged, status.reconnects
        use = status.decoder
        decoder = use.hardware and DecoderStats(use.hardware, use.busy, use.waiting)
        recordings = {
            label: RecordingStats(each.state, each.error, each.files, each.lost)
            for label, each in status.recordings.items()
        }
        return SourceStats(
            self.frames,
            self.dropped,
            status.expected,
            *health,
            rate,
            decoder,
            recordings,
            since=since,
            live=self.queue.is_live or status.is_paced or status.is_on_demand,
            silent=silent,
            patience=patience,
            held=wait.held,
            last_held=wait.last_held,
            held_by=wait.held_by,
            unresponsive=unresponsive,
        )


class HeldSlot(Protocol):
    """Device memory in which a frame has values that a later stage reads."""

    def release(self) -> None: ...


@dataclass(eq=False, init=False, kw_only=True, repr=False, slots=True)
class InFlightFrame(FrameInfo):
    """A frame from its reading to its delivery, and the values that it gathers on the way.

    The reader makes it and hands it to the scheduler. A value that is missing from `values` was skipped.
    """

    # Set by the reader.
    origin: SourceState
    queue: SourceQueue
    values: dict[Port, Value]
    specs: list[Spec | None]
    arrived: float  # on the performance counter
    breaks: int  # Discontinuities are counted and not flagged, so that a dropped frame does not lose one.
    request: Request | None
    is_owed_answer: bool  # whether a client waits for its results
    counter: float | None  # its time on the performance counter, if the live clock dated it
    period: float | None  # set if its time is only its index times this
    held: float  # the seconds for which it waited under `sync`

    # Set on admission.
    wanted_at: (
        float  # for a live frame, the arrival of the first of those that it has replaced, or else its own
    )
    number: int  # its place among all the frames of the run
    sequence: int  # its place among those of its queue
    params: Mapping[Param, Any]
    started: float
    may_roll_back: bool  # whether the restart of state that it causes is undone if it fails

    # Set by the stages.
    visited: int  # a bit for each stage that has worked on it
    writes: int  # the sinks that must write it before it is delivered
    slots: tuple[HeldSlot, ...]
    has_changed_state: bool  # on a device, or of a recurrent network
    error: Error | None

    def __init__(
        self,
        origin: SourceState,
        index: int,
        time: float,
        tag: Any,
        metadata: Any,
        values: dict[Port, Value],
        specs: list[Spec | None],
        arrived: float,
        breaks: int,
    ) -> None:
        self.origin, self.queue, self.values, self.specs = origin, origin.queue, values, specs
        self.index, self.time, self.tag, self.metadata = index, time, tag, metadata
        self.arrived, self.breaks, self.source, self.held = arrived, breaks, "", 0.0
        self.request = self.counter = self.period = self.error = None
        self.discontinuity = self.is_owed_answer = self.may_roll_back = self.has_changed_state = False
        self.epoch = self.visited = self.writes = 0
        self.wanted_at = math.inf
        self.synced_metadata = self.inputs = self.slots = ()

    def read(self, stream: Stream) -> Value | None:
        """Returns the frame's value of a stream, or None if that is skipped."""
        for gate in stream._gates:
            if gate not in self.values:
                return None
        return self.values.get(stream._port)

    __hash__, __eq__ = object.__hash__, object.__eq__


class Counters:
    """The highest value that each counter has reached for each source name. Any thread may use it.

    The values outlast the devices and the sources themselves. Names can come and go without end, so only the
    most recently used are kept. Any other name goes on from the highest value that was dropped, so no value falls.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._values: LRUCache[tuple[Hashable, str], int] = LRUCache(_KEPT_COUNTERS + 1)
        self._dropped: dict[Hashable, int] = {}  # the highest, for each counter

    def of(self, source: str) -> dict[Hashable, int]:
        """Returns the value of each counter for `source`. A counter that is missing is at 0."""
        with self._lock:
            return {each: self._values.get((each, source), floor) for each, floor in self._dropped.items()}

    def advance(self, counter: Hashable, source: str, value: int) -> None:
        """Records `value`, unless a higher one is known."""
        with self._lock:
            if value > self._values.get((counter, source), self._dropped.setdefault(counter, 0)):
                self._values[counter, source] = value
            if len(self._values) > _KEPT_COUNTERS:
                (oldest, _), reached = self._values.popitem()
                self._dropped[oldest] = max(self._dropped[oldest], reached)
