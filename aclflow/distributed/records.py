"""The records that the coordinator keeps of workers, sources and results."""

from __future__ import annotations

import time
from collections import Counter, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from ..graph.errors import Error
from ..graph.protocols import Progress
from ..observe.stats import SourceStats, Stats
from ..runtime.results import Frame
from .messages import Amount, FileRequest

BACKLOG_BYTES = 32 << 20
_NO_STATS = SourceStats(0, 0, None, "connecting", None, 0, 0, 0.0)
_HARMLESS_SECONDS = 600.0


@dataclass(eq=False)
class WorkerHandle:
    """The coordinator's record of one worker.

    `name` is as in `Stats.devices`, and begins with the `place` that a replacement would take. The worker reads
    up to `most_files` at a time, and `backlog` of its results may wait for the caller. `wake` has the thread that
    talks to it look for new commands, and takes no lock.
    """

    place: str
    device: str
    most_files: int
    wake: Callable[[], None]
    sources: dict[int, SourceRecord] = field(default_factory=dict)
    files: int = 0
    backlog: int = 1
    log_prefix: str = ""
    stats: Stats | None = None
    reported_at: float = 0.0  # when those came, on the performance counter
    wanted_pictures: tuple[Mapping[str, int | None], int] | None = None
    wanted_files: list[FileRequest] = field(default_factory=list)
    suspect: SourceRecord | None = None  # the source that is on trial here

    # What it has been told.
    is_outdated: bool = True  # whether its sources or their holds may have changed since
    started: set[int] = field(default_factory=set)
    held: frozenset[int] = frozenset()
    params_revision: object = None
    credit: Amount = field(default_factory=Amount)

    # Its results that have arrived, those of them that were queued for the caller, and those that were taken.
    received_frames: int = 0
    received_bytes: int = 0
    queued_frames: int = 0
    queued_bytes: int = 0
    taken_frames: int = 0  # Whoever takes the results writes this and the next.
    taken_bytes: int = 0

    @property
    def name(self) -> str:
        return f"{self.place}/{self.device}"

    def credit_due(self) -> Amount:
        """Returns the total that the worker may send, given the results that are still waiting for the caller."""
        frames = self.received_frames - self.queued_frames + self.taken_frames
        nbytes = self.received_bytes - self.queued_bytes + self.taken_bytes
        return Amount(frames + self.backlog, nbytes + BACKLOG_BYTES)

    def has_room(self) -> bool:
        """Returns whether at most half of the backlog is waiting for the caller."""
        frames, nbytes = self.queued_frames - self.taken_frames, self.queued_bytes - self.taken_bytes
        return 2 * frames <= self.backlog and 2 * nbytes <= BACKLOG_BYTES

    def is_owed_credit(self) -> bool:
        """Returns whether a quarter of the backlog has been freed. Less would not be worth a message."""
        frames, nbytes = self.credit_due()
        more_frames, more_bytes = frames - self.credit.frames, nbytes - self.credit.nbytes
        return 4 * more_frames >= self.backlog or 4 * more_bytes >= BACKLOG_BYTES


@dataclass(eq=False)
class SourceRecord:
    """The coordinator's record of one member of the merge, which `packed` holds.

    Its `serial` changes whenever it leaves a worker, so that whatever that worker still sends is ignored. `done`
    counts its frames up to the last result that has reached the caller's process. A source with a `home` waits for
    the worker in that place. `losses` counts the workers whose loss it was blamed for since its last result.
    `interruptions` counts the losses in a row that came while it was a camera that gave results.
    """

    serial: int
    name: str
    packed: bytes
    is_live: bool
    can_be_postponed: bool
    home: str | None = None
    worker: WorkerHandle | None = None
    has_ended: bool = False
    has_failed: bool = False
    done: int = 0
    first_time: float = 0.0  # of those results
    last_time: float = 0.0
    moves: int = 0
    losses: int = 0
    interruptions: int = 0
    done_when_placed: int = 0
    placed_at: float = 0.0
    unwritten: deque[WaitingResult] = field(default_factory=deque)

    # These are by the name in `Frame.source`, since a `sync` or a recording has several.
    frames: Counter[str] = field(default_factory=Counter)  # Whoever takes the results writes this.
    epochs: dict[str, int] = field(default_factory=dict)  # that of the latest frame that went to a sink
    first_epochs: Mapping[str, int] = field(default_factory=dict)  # from which its present worker counts
    latest: Mapping[str, SourceStats] = field(default_factory=dict)
    earlier: Mapping[str, SourceStats] = field(default_factory=dict)  # the counts from its former workers

    def __post_init__(self) -> None:
        self.latest = {self.name: _entering("waiting" if self.can_be_postponed else "connecting")}

    def stats(self) -> dict[str, SourceStats]:
        return {name: self._stats_of(name, each) for name, each in self.latest.items()}

    def _stats_of(self, name: str, latest: SourceStats) -> SourceStats:
        earlier, is_over = self.earlier.get(name, _NO_STATS), latest.state in ("ended", "failed")
        is_follower = name != self.name and name not in self.frames
        return replace(
            latest,
            frames=latest.frames if is_follower else self.frames[name],
            dropped=earlier.dropped + latest.dropped,
            # A file counts its damage again, or goes on from the earlier count.
            damaged=latest.damaged + (0 if latest.expected else earlier.damaged),
            reconnects=earlier.reconnects + latest.reconnects,
            state="running" if is_over and name == self.name and not self.has_ended else latest.state,
        )

    def note_result(self, frame: Frame, *, is_live: bool) -> None:
        self.first_time, self.last_time = self.first_time if self.done else frame.time, frame.time
        self.done = frame.index + 1 if is_live else self.done + 1

    def progress(self) -> Progress:
        damaged = self.earlier.get(self.name, _NO_STATS).damaged
        return Progress(self.done, self.first_time, self.last_time, damaged)

    def join(self, worker: WorkerHandle) -> None:
        self.worker, self.placed_at, self.done_when_placed = worker, time.monotonic(), self.done
        worker.sources[self.serial], worker.is_outdated = self, True
        worker.files += self.can_be_postponed
        if not self.moves:
            self.latest = {self.name: _entering("connecting")}
        worker.wake()

    def leave(self) -> None:
        if (worker := self.worker) is not None:
            del worker.sources[self.serial]
            worker.files -= self.can_be_postponed
            worker.suspect = None if worker.suspect is self else worker.suspect
            self.worker, worker.is_outdated = None, True
            worker.wake()

    def move(self, serial: int, reason: str) -> None:
        """Takes the source from its worker, to be resumed by another."""
        age = time.perf_counter() - self.worker.reported_at if self.worker and self.worker.stats else 0.0
        self.leave()
        self.earlier = {name: replace(s, reconnects=s.reconnects + 1) for name, s in self.stats().items()}
        moving = replace(_NO_STATS, state="reconnecting", error=reason)
        self.latest = {
            name: replace(moving, expected=each.expected, since=_down_since(each, age))
            for name, each in self.latest.items()
        }
        self.serial, self.moves, self.first_epochs = serial, self.moves + 1, dict(self.epochs)

    def count_loss(self) -> None:
        """Blames the source for the loss of its worker, unless it is a camera that had been running there for long."""
        self.losses = 0 if self._is_harmless() else self.losses + 1

    def count_interruption(self) -> None:
        """Notes that the source's worker has crashed, whether or not the source is blamed for that."""
        was_streaming = self.is_live and self.done != self.done_when_placed
        self.interruptions = 0 if self._is_harmless() else self.interruptions + was_streaming

    def _is_harmless(self) -> bool:
        return self.is_live and time.monotonic() - self.placed_at > _HARMLESS_SECONDS

    def show_failure(self, error: Error) -> None:
        own = self.latest.get(self.name, _NO_STATS)
        if own.state != "failed":
            failed = replace(own, state="failed", error=str(error), rate=0.0, since=_down_since(own, 0.0))
            self.latest = {**self.latest, self.name: failed}


def _entering(state: str) -> SourceStats:
    return replace(_NO_STATS, state=state, since=time.time())


def _down_since(source: SourceStats, age: float) -> float:
    """Returns the time of the last frame of a source that is going down, given a report that is `age` seconds old."""
    return source.since if source.state == "reconnecting" else time.time() - age - source.silent


@dataclass(eq=False, slots=True)
class WaitingResult:
    """A result in the caller's process. It waits for `writes` sinks, and then for the caller."""

    frame: Frame
    source: SourceRecord
    worker: WorkerHandle
    nbytes: int
    writes: int = 0
    error: Error | None = None
