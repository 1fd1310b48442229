"""Gives each frame of a leading source the nearest frame of each follower."""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from ...graph.datum import Datum
from ...graph.errors import Error
from ...graph.joins import Sync, source_of
from ..ticket import Value
from .account import Account, Member
from .crew import Site
from .follower import KEPT_LIVE, Follower, crew_for
from .mailbox import Arrival

_LONGEST_WAIT = 0.5  # seconds that a live match waits for a nearer frame, whatever the tolerance


class Matcher:
    """It has a thread of its own, so that waiting for a follower never holds up the reading of the leader."""

    def __init__(
        self, site: Site, member: Member, sync: Sync, on_done: Callable[[Error | None], None]
    ) -> None:
        self._site, self._sync, self._on_done = site, sync, on_done
        self._changed = threading.Condition()
        self._pending: deque[Arrival] = deque()
        self._closing: deque[Account] = deque()
        self._ended = self._stopping = False
        self._error: Error | None = None
        self._leader, *others = dict.fromkeys(tap.node for tap in sync.taps)
        self._crews = [crew_for(site, member, sync, self._leader, self, self._end)]
        self._followers = {node: Follower(site, member, sync, node, self._changed) for node in others}
        self._crews += [each.crew for each in self._followers.values()]

    @property
    def live(self) -> bool:
        return self._crews[0].live

    def start(self) -> None:
        for crew in self._crews:
            crew.start()
        self._site.launch(self._serve, "sync")

    def stop(self) -> None:
        with self._changed:
            self._stopping = True
            self._changed.notify()
        for crew in self._crews:
            crew.stop()

    def put(self, arrival: Arrival) -> None:
        with self._changed:
            self._pending.append(arrival)
            if self._stopping or (arrival.account.mailbox.live and len(self._pending) > KEPT_LIVE):
                self._site.lobby.drop(self._pending.popleft())
            self._changed.notify()

    def close(self, account: Account) -> None:
        with self._changed:
            self._closing.append(account)
            self._close_accounts()

    def _close_accounts(self) -> None:
        while self._closing and not any(each.account is self._closing[0] for each in self._pending):
            self._site.lobby.close(self._closing.popleft())

    def _end(self, error: Error | None) -> None:
        with self._changed:
            self._ended, self._error = True, error
            self._changed.notify()

    def _serve(self) -> None:
        with self._changed:
            error = self._match_all()
            self._stopping = True
            while self._pending:
                self._site.lobby.drop(self._pending.popleft())
            self._close_accounts()
            for follower in self._followers.values():
                follower.release()
        self.stop()
        self._on_done(error)

    def _match_all(self) -> Error | None:
        followers = self._followers.values()
        while not self._stopping:
            if not self._pending:
                if self._ended:
                    return self._error
                self._changed.wait()
                continue
            moment = self._pending[0].time
            if (wait := max(map(self._patience, followers), default=0)) > 0:
                self._changed.wait(None if wait == math.inf else min(wait, _LONGEST_WAIT))
            elif errors := [each.error for each in followers if each.error and not each.has_reached(moment)]:
                return errors[0]
            else:
                self._site.lobby.put(self._joined(self._pending.popleft()))
                self._close_accounts()
        return None

    def _patience(self, follower: Follower) -> float:
        """Seconds that the oldest leading frame should still wait for a nearer one from `follower`."""
        leading = self._pending[0]
        distance = follower.distance(leading.time)
        if follower.ended or follower.has_reached(leading.time):
            return 0
        if not (follower.crew.live or leading.account.mailbox.live):
            return math.inf
        wait = min(distance, self._sync.tolerance, _LONGEST_WAIT) + follower.grace
        return leading.arrived + wait - time.perf_counter()

    def _joined(self, leading: Arrival) -> Arrival:
        found = {
            node: each.match(leading.time, self._sync.tolerance) for node, each in self._followers.items()
        }
        found[self._leader] = leading
        values: dict[str, Datum] = {}
        envelopes = []
        for name, tap in zip(self._sync.outputs, self._sync.taps, strict=True):
            arrival = found[tap.node]
            envelopes.append(arrival and arrival.capture.envelope)
            datum = arrival.capture.values.get(source_of(tap.node).outputs[tap.output]) if arrival else None
            if datum is not None:  # a follower's frame may serve again, so the caller must get a copy
                alone = arrival is leading and self._sync.taps.count(tap) == 1
                values[name] = datum if alone else Value(datum.data, datum.spec, datum.total, shared=True)
        breaks = leading.breaks + sum(each.breaks for each in self._followers.values())
        capture = replace(leading.capture, values=values)
        return leading._replace(capture=capture, breaks=breaks, envelopes=envelopes)
