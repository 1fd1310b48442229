"""Where one source's frames wait for admission."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...graph.values import Capture
from ...system.waking import Notifier
from .account import Account


class Arrival(NamedTuple):
    capture: Capture
    account: Account
    number: int
    time: float  # of the frame, as `Frame.time`
    arrived: float  # on the performance counter
    breaks: int  # the discontinuities that its source has reported so far
    synced_metadata: Sequence[Any] = ()
    counter: float | None = None  # its time on the performance counter, if the live clock dated it
    period: float | None = None  # if its time is only its index times this
    held: float = 0.0  # the seconds for which it waited to be matched

    def supersedes(self, older: Arrival) -> bool:
        """Returns whether a live source's `older` frame, which still waits, should make way for this one.

        It should not if it was held for a follower and has only just been released, with no time to enter.
        """
        return older.held - self.held <= (self.arrived - older.arrived) / 2


class Mailbox:
    """A live source overwrites the frame that is waiting. Any other waits for `room`.

    Each counter has one writer at a time: `read` the reader, `retired` whoever hands tickets back.
    """

    def __init__(self, *, live: bool, max_age: float | None, room: Notifier | None = None) -> None:
        self.live, self.max_age = live, max_age
        self.waiting: deque[Arrival] = deque()
        self.read = self.retired = self.dropped = 0
        self.lookahead = 0  # frames that it may read beyond the usual limit
        self.queued = False  # it has a place among those that are ready
        self.room = room or Notifier()

    @property
    def ahead(self) -> int:
        return self.read - self.retired - self.dropped

    def is_stale(self, arrival: Arrival, now: float) -> bool:
        return self.max_age is not None and now - arrival.arrived > self.max_age
