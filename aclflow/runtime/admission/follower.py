"""A source that `sync` matches to the leader."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable

from ...graph.errors import Error, printable
from ...graph.joins import Sync, source_of
from ...graph.stream import Node
from .account import Account, Member
from .crew import Crew, Outlet, Site
from .mailbox import Arrival

_log = logging.getLogger("aclflow")
KEPT_LIVE = 64  # frames of a live source that wait to be matched
_GRACE = 0.1  # seconds more to wait for a frame that brings its own time, and so may be late
_ROUNDING = 1e-9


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


class Follower:
    """Its recent frames. Those that were matched count as its `frames`, and the others as `dropped`."""

    def __init__(
        self, site: Site, member: Member, sync: Sync, node: Node, changed: threading.Condition
    ) -> None:
        self.crew, self.ended = crew_for(site, member, sync, node, self, self.end), False
        self.error: Error | None = None
        self.breaks = 0
        self._frames: deque[Arrival] = deque()
        self._matched: Arrival | None = None
        self._changed, self._lobby = changed, site.lobby

    def put(self, arrival: Arrival) -> None:
        with self._changed:
            self._frames.append(arrival)
            self.keep(0 if self.ended else KEPT_LIVE if self.crew.live else len(self._frames))
            self._changed.notify()

    def close(self, account: Account) -> None:
        self._lobby.close(account)

    def end(self, error: Error | None) -> None:
        if error and self.crew.live:
            _log.warning("%s; its frames are skipped from now on", printable(error))
        with self._changed:
            self.ended, self.error = True, None if self.crew.live else error
            self._changed.notify()

    def release(self) -> None:
        self.keep(0)
        self.ended, self._matched = True, None

    def keep(self, count: int) -> None:
        while len(self._frames) > count:
            account = (gone := self._frames.popleft()).account
            account.dropped += gone is not self._matched
            account.mailbox.retired += 1
            account.mailbox.room.ring()

    def distance(self, moment: float) -> float:
        """Put the nearest frame first, the earlier of two as near. Gives how far off it is."""
        ranks = [
            (round(abs(each.time - moment), 9), each.time, -place if each.time < moment else place)
            for place, each in enumerate(self._frames)
        ]
        if not ranks:
            return math.inf
        nearest = min(ranks)
        self.keep(len(ranks) - abs(nearest[2]))
        return nearest[0]

    def has_reached(self, moment: float) -> bool:
        """Or its clock has gone back, so that it has no room left and will get no nearer."""
        is_full = not self.crew.live and len(self._frames) >= self._lobby.lead
        return is_full or (bool(self._frames) and self._frames[-1].time >= moment - _ROUNDING)

    @property
    def grace(self) -> float:
        return 0.0 if self.crew.live and self._frames and self._frames[-1].capture.time is None else _GRACE

    def match(self, moment: float, tolerance: float) -> Arrival | None:
        if self.distance(moment) > tolerance + _ROUNDING:
            return None
        nearest = self._frames[0]
        if nearest.account.mailbox.is_stale(nearest, time.perf_counter()):
            return None
        if nearest is not self._matched:
            nearest.account.frames += 1
            if (last := self._matched) is not None:
                same = last.account is nearest.account
                self.breaks += same and last.breaks != nearest.breaks
        self._matched = nearest
        return nearest
