"""A source that `sync` matches to the leader."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections.abc import Callable
from weakref import WeakKeyDictionary

from ...graph.errors import Error, printable
from ...graph.joins import Intermittent, Sync, source_of
from ...graph.stream import Node
from .account import Account, Member
from .crew import Crew, Outlet, Site
from .mailbox import Arrival
from .pairing import Pairing, Timed
from .timeline import LOOKAHEAD, Timeline

_log = logging.getLogger("aclflow")
KEPT_LIVE = 128  # frames of a live source that wait to be matched


def crew_for(
    site: Site,
    member: Member,
    sync: Sync,
    node: Node,
    outlet: Outlet,
    on_done: Callable[[Error | None], None],
) -> Crew:
    source = source_of(node)
    wanted = {source.outputs[tap.output] for tap in sync.taps if tap.node is node}
    return Crew(site, member, node, source, outlet, on_done, wanted, leads=node is sync.taps[0].node)


class Timelines:
    """A timeline for each camera that one source carries."""

    def __init__(self) -> None:
        self._timelines: WeakKeyDictionary[Account, Timeline] = WeakKeyDictionary()

    def add(self, arrival: Arrival) -> Timed[Arrival]:
        account = arrival.account
        if (timeline := self._timelines.get(account)) is None:
            timeline = self._timelines[account] = Timeline()
        stamp = timeline.add(
            arrival.time,
            arrival.arrived,
            live=account.mailbox.live,
            counter=arrival.counter,
            period=arrival.period,
        )
        # A source that is read only a few frames ahead must still give those that settle this stamp.
        account.mailbox.lookahead = LOOKAHEAD + 1 if timeline.is_in_doubt else 0
        return Timed(arrival, stamp, timeline)

    def settle(self, account: Account) -> None:
        if account in self._timelines:
            self._timelines[account].settle()


class Follower:
    """Reads one follower into a `Pairing`. The matcher's condition, `changed`, guards it.

    Its frames that were matched count as its `frames`, and the others as `dropped`.
    """

    def __init__(
        self, site: Site, member: Member, sync: Sync, node: Node, changed: threading.Condition
    ) -> None:
        self.crew, self._ended = crew_for(site, member, sync, node, self, self._end), False
        self.breaks = 0
        self._error: Error | None = None
        self._timelines, intermittent = Timelines(), isinstance(source_of(node), Intermittent)
        self._pairing = Pairing(sync.tolerance, self._discard, intermittent=intermittent)
        self._matched: Arrival | None = None
        self._changed, self._lobby = changed, site.lobby

    def put(self, arrival: Arrival) -> None:
        with self._changed:
            self._pairing.add(self._timelines.add(arrival))
            if self._ended or self.crew.live:
                self._pairing.keep(0 if self._ended else KEPT_LIVE)
            self._changed.notify()

    def close(self, account: Account) -> None:
        with self._changed:
            self._timelines.settle(account)
        self._lobby.close(account)

    def _end(self, error: Error | None) -> None:
        if error and self.crew.live:
            _log.warning("%s; its frames are skipped from now on", printable(error))
        with self._changed:
            self._ended, self._error = True, None if self.crew.live else error
            self._changed.notify()

    def release(self) -> None:
        self._pairing.keep(0)
        self._ended, self._matched = True, None

    def _discard(self, arrival: Arrival) -> None:
        account = arrival.account
        account.dropped += arrival is not self._matched
        account.mailbox.retired += 1
        account.mailbox.room.notify()

    def deadline(self, leading: Timed[Arrival], since: float) -> float:
        """Returns the time on the performance counter until which `leading` waits for this follower."""
        if self._ended:
            return -math.inf
        return self._pairing.deadline(leading, since, live=self.crew.live or leading.stamp.live)

    def failure(self, leading: Timed[Arrival]) -> Error | None:
        """Returns the error of a file that failed before it reached the time of `leading`."""
        return self._error if self._error and not self._pairing.has_reached(leading) else None

    def match(self, leading: Timed[Arrival]) -> Arrival | None:
        nearest = self._pairing.match(leading)
        if nearest is None or nearest.account.mailbox.is_stale(nearest, time.perf_counter()):
            return None
        if nearest is not self._matched:
            nearest.account.frames += 1
            if (last := self._matched) is not None:
                same = last.account is nearest.account
                self.breaks += same and last.breaks != nearest.breaks
        self._matched = nearest
        return nearest
