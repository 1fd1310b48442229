"""What a run knows of each of its sources."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ...graph.errors import Error, redact
from ...graph.spec import Spec
from ...graph.stream import Port
from ...observe.stats import SourceStats
from .pacing import Pacer

if TYPE_CHECKING:
    from .mailbox import Mailbox

_RATE_FRAMES, _RATE_SECONDS = 64, 5.0


@dataclass(eq=False)
class Member:
    """A source that the user gave: one of a merge's, or the graph's own, which has no `name`.

    `ports` says where each value of a capture goes, and `marks` are gates that it always opens.
    `reject` ends one of a merge's, whose frame does not suit the graph.
    """

    name: str | None
    ports: Sequence[tuple[str, Port]]
    marks: Sequence[Port] = ()
    reject: Callable[[Member, Status, Error], None] | None = None
    removed: bool = False
    failed: bool = False
    was_live: bool = False


@dataclass(eq=False)
class Status:
    """How one reader is doing."""

    state: str = "connecting"
    error: str | None = None
    expected: int | None = None
    damaged: int = 0
    reconnects: int = 0
    _has_run: bool = False

    def report(self, state: str, reason: object = None) -> None:
        if self.state == "failed":
            return
        if state == "running":
            self.reconnects += self._has_run and self.state != "running"
            self._has_run = True
        self.state, self.error = state, None if reason is None else redact(str(reason))


@dataclass(eq=False)
class Account:
    """All that follows one name in `Frame.source`. A reader has several if it carries several cameras."""

    name: str
    member: Member
    status: Status
    mailbox: Mailbox
    expel: Callable[[Error], None] | None = None  # ends one of many, whose frame does not suit the graph
    frames: int = 0
    dropped: int = 0
    closed: bool = False
    waiting: int = 0  # in the mailbox

    # The reader's side.
    next_index: int = 0
    pacer: Pacer = field(default_factory=Pacer)
    breaks: int = 0  # a count, so that a dropped frame cannot take a discontinuity with it
    clock_steps: int | None = None  # of the live clock at the last frame, if that frame's time followed it
    arrivals: deque[float] = field(default_factory=lambda: deque(maxlen=_RATE_FRAMES))

    # The entrance's side.
    entered: bool = False
    breaks_seen: int = 0
    epoch: int = 0
    specs: dict[Port, Spec] = field(default_factory=dict)

    def stats(self, now: float) -> SourceStats:
        status = self.status
        recent = [each for each in self.arrivals.copy() if 0 < now - each < _RATE_SECONDS]
        rate = (len(recent) - 1) / (now - recent[0]) if recent else 0.0
        health = status.state, status.error, status.damaged, status.reconnects
        return SourceStats(self.frames, self.dropped, status.expected, *health, rate)
