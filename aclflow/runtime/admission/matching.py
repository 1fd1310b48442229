"""Gives each frame of a leading source the nearest frame of each follower."""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from ...graph.errors import Error
from ...graph.joins import Sync, source_of
from ...graph.values import Datum
from ..ticket import Value
from .account import Account, Member
from .crew import Site
from .follower import KEPT_LIVE, Follower, Timelines, crew_for
from .mailbox import Arrival
from .pairing import LOOKAHEAD_SECONDS, Timed

_POLL_SECONDS = 0.05
_AGE_SHARE = 0.8  # of `max_age`, what a frame may spend in waiting for its followers


class Matcher:
    """Reads the sources of a `sync`, and puts the joined frames in the lobby.

    It has a thread of its own, so that waiting for a follower never holds up the reading of the leader.
    """

    def __init__(
        self, site: Site, member: Member, sync: Sync, on_done: Callable[[Error | None], None]
    ) -> None:
        self._site, self._sync, self._on_done = site, sync, on_done
        self._changed = threading.Condition()
        self._pending: deque[Timed[Arrival]] = deque()
        self._timelines = Timelines()
        # Since when the oldest leading frame has been next, with room to read those after it.
        self._turn = 0.0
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
            self._pending.append(self._timelines.add(arrival))
            if self._stopping or (arrival.account.mailbox.live and len(self._pending) > KEPT_LIVE):
                self._site.lobby.drop(self._pending.popleft().frame)
            self._changed.notify()

    def close(self, account: Account) -> None:
        with self._changed:
            self._timelines.settle(account)
            self._closing.append(account)
            self._close_accounts()
            self._changed.notify()

    def _close_accounts(self) -> None:
        while self._closing and not any(each.frame.account is self._closing[0] for each in self._pending):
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
                self._site.lobby.drop(self._pending.popleft().frame)
            self._close_accounts()
            for follower in self._followers.values():
                follower.release()
        self.stop()
        self._on_done(error)

    def _match_all(self) -> Error | None:
        while not self._stopping:
            if not self._pending:
                if self._ended:
                    return self._error
                self._changed.wait()
                continue
            leading, now = self._pending[0], time.perf_counter()
            if (wait := self._deadline(leading, now) - now) > 0:
                self._changed.wait(min(wait, threading.TIMEOUT_MAX))
            elif errors := [error for each in self._followers.values() if (error := each.failure(leading))]:
                return errors[0]
            else:
                self._site.lobby.put(self._joined(self._pending.popleft(), now))
                self._close_accounts()
                self._turn = now
        return None

    def _deadline(self, leading: Timed[Arrival], now: float) -> float:
        """Returns the time on the performance counter until which the oldest leading frame should wait."""
        stamp, followers = leading.stamp, self._followers.values()
        mailbox, latest = leading.frame.account.mailbox, math.inf
        if (max_age := mailbox.max_age) is not None:
            latest = stamp.arrived + _AGE_SHARE * max_age
        if stamp.live and len(self._pending) >= KEPT_LIVE - 1:
            latest = -math.inf  # more waiting would lose frames
        if not (stamp.settled or stamp.clocked or all(each.crew.live for each in followers)):
            # A file that is read up to a stray time cannot go back, so the next frames must confirm this one.
            if not (stamp.live or self._site.lobby.has_room(mailbox)):
                self._turn = now
            if now < min(latest, max(self._turn, self._pending[-1].stamp.arrived) + LOOKAHEAD_SECONDS):
                return now + _POLL_SECONDS
            leading.timeline.settle()
        since = stamp.arrived if stamp.live else max(stamp.arrived, self._turn)
        return min(latest, max((each.deadline(leading, since) for each in followers), default=-math.inf))

    def _joined(self, timed: Timed[Arrival], now: float) -> Arrival:
        leading, found = timed.frame, {node: each.match(timed) for node, each in self._followers.items()}
        found[self._leader] = leading
        values: dict[str, Datum] = {}
        synced_metadata = []
        for name, tap in zip(self._sync.outputs, self._sync.taps, strict=True):
            arrival = found[tap.node]
            synced_metadata.append(arrival and arrival.capture.metadata)
            datum = arrival.capture.values.get(source_of(tap.node).outputs[tap.output]) if arrival else None
            if datum is not None:  # a follower's frame may serve again, so the caller must get a copy
                alone = arrival is leading and self._sync.taps.count(tap) == 1
                values[name] = datum if alone else Value(datum.data, datum.spec, datum.total, shared=True)
        breaks = leading.breaks + sum(each.breaks for each in self._followers.values())
        capture = replace(leading.capture, values=values)
        return leading._replace(
            capture=capture, breaks=breaks, synced_metadata=synced_metadata, held=now - leading.arrived
        )
