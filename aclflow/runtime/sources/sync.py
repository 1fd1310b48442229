"""Gives each frame of a leading source the nearest frame of each follower."""

from __future__ import annotations

import logging
import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Generic, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import trio

from ...graph.errors import Error, printable
from ...graph.joins import Intermittent, Sync, source_of
from ...graph.stream import Node
from ..admission import AdmissionQueue
from ..records import InFlightFrame, SourceState, Value
from .group import GroupServices, ReaderGroup
from .reader import OPEN_GATE, ReaderSetup
from .timeline import LOOKAHEAD, Stamp, Timeline, gap_between

T = TypeVar("T")
LATE_SECONDS = 1.0  # how late a follower that has its own times may be
_JITTER_SECONDS = 0.5  # how much later than its last frame suggests
_LONGEST_WAIT = 0.5  # for a nearer frame, under an explicit tolerance
_LONGEST_DEFAULT_WAIT = 5.0
_SILENT_SECONDS = 10.0  # after which an intermittent follower is no longer waited for
LOOKAHEAD_SECONDS = 2.0  # for the frames that settle a stamp
_ROUNDING = 1e-9
_log = logging.getLogger("aclflow")
KEPT_LIVE = 128  # frames of a live source that wait to be matched
_POLL_SECONDS = 0.05
_AGE_SHARE = 0.8  # of `max_age`, what a frame may spend in waiting for its followers


class Timed(NamedTuple, Generic[T]):
    """A frame, with its stamp and the timeline that gave it."""

    frame: T
    stamp: Stamp
    timeline: Timeline

    @property
    def period(self) -> float | None:
        return self.stamp.period or self.timeline.period


class _Search(NamedTuple, Generic[T]):
    """The result of a search: the nearest frame, its distance, and the first frame that is not before the leader's."""

    nearest: Timed[T] | None
    distance: float
    beyond: Timed[T] | None
    is_exact: bool  # the nearest has the leader's very time, so later frames cannot change the choice


class Pairing(Generic[T]):
    """Holds the frames of one follower. It has no thread and reads no clock.

    For each leading frame in turn, call `deadline` until that time has come, and then `match`. `discard` is
    called with each frame that is no longer needed. A `tolerance` of None follows the frame period.
    An `intermittent` follower may fall silent without ending, although it is not live.
    """

    def __init__(
        self, tolerance: float | None, discard: Callable[[T], None], *, intermittent: bool = False
    ) -> None:
        self._tolerance, self._discard, self._intermittent = tolerance, discard, intermittent
        self._frames: deque[Timed[T]] = deque()
        self._newest: Timed[T] | None = None
        self._first_asked: float | None = None
        self._behind = False  # the last leading frame waited in vain

    def add(self, frame: Timed[T]) -> None:
        self._frames.append(frame)
        self._newest = frame

    def keep(self, count: int) -> None:
        """Discards all but the newest `count` frames."""
        while len(self._frames) > count:
            self._discard(self._frames.popleft().frame)

    def has_reached(self, leading: Timed[T]) -> bool:
        return self._search(leading).beyond is not None

    def deadline(self, leading: Timed[T], since: float, *, live: bool) -> float:
        """Returns the time until which to wait for more frames. `leading` has waited from `since`.

        Unless either side is `live`, the wait has no limit, so that files match the same way on every run.
        """
        if self._first_asked is None:
            self._first_asked = since
        if leading.stamp.stray:  # of two first frames that disagree, only the third shows which is wrong
            return -math.inf if leading.stamp.settled else since + LATE_SECONDS
        search = self._search(leading)
        return self._live_deadline(leading, search, since) if live else self._lossless_deadline(search)

    def match(self, leading: Timed[T]) -> T | None:
        if leading.stamp.stray:
            return None
        search = self._search(leading)
        self._behind = search.beyond is None
        beyond = None if search.is_exact or leading.stamp.live else search.beyond
        if beyond and not (beyond.stamp.live or beyond.stamp.settled):
            beyond.timeline.settle()  # it was waited for in vain, and once is enough
        if (nearest := search.nearest) is None:
            return None
        if gap_between(nearest.stamp, leading.stamp).is_guess:
            return None
        return nearest.frame if search.distance <= self._reach(leading, nearest) + _ROUNDING else None

    def _reach(self, leading: Timed[T], frame: Timed[T] | None) -> float:
        """Returns the tolerance.

        By default it allows for jitter, but stops short of the neighbours of a frame that was lost. A slower
        leader widens it, since its frame stands for half of its own period on either side.
        """
        if self._tolerance is not None:
            return self._tolerance
        return max(0.9 * ((frame and frame.period) or 0), 0.6 * (leading.period or 0), 0.001)

    def _search(self, leading: Timed[T]) -> _Search[T]:
        """Finds the nearest frame, the earlier of two as near, and discards the others that are past."""
        nearest, distance, beyond, passed = None, math.inf, None, 0
        for each in self._frames:
            if not each.stamp.stray:
                gap = round(gap_between(each.stamp, leading.stamp).seconds, 9)
                if abs(gap) < distance or (gap < 0 and -gap == distance):
                    nearest, distance = each, abs(gap)
                if gap >= 0:
                    beyond = each
                    break
            passed += 1
        is_sure = leading.stamp.clocked or (leading.stamp.settled and not leading.stamp.stray)
        if is_sure and not (nearest and nearest.stamp.may_be_stray):
            kept = []
            for each in [self._frames.popleft() for _ in range(passed)]:
                if each is nearest or (each.stamp.stray and not each.stamp.settled):
                    kept.append(each)
                else:
                    self._discard(each.frame)
            self._frames.extendleft(reversed(kept))
        is_exact = nearest is not None and abs(nearest.stamp.time - leading.stamp.time) < _ROUNDING
        return _Search(nearest, distance, beyond, is_exact)

    def _lossless_deadline(self, search: _Search[T]) -> float:
        if (newest := self._newest) is None:
            return math.inf
        if search.beyond is None:
            silence = max(_SILENT_SECONDS, 3 * (newest.period or 0)) if self._intermittent else math.inf
            return newest.stamp.arrived + silence
        if search.is_exact or search.beyond.stamp.settled:
            return -math.inf
        return newest.stamp.arrived + LOOKAHEAD_SECONDS

    def _live_deadline(self, leading: Timed[T], search: _Search[T], since: float) -> float:
        assert self._first_asked is not None
        newest, by_default = self._newest, self._tolerance is None
        reach = self._reach(leading, newest)
        wait = min(search.distance, reach, _LONGEST_DEFAULT_WAIT if by_default else _LONGEST_WAIT)
        if newest is None:
            slow_start = by_default and leading.period is None
            return self._first_asked + (_LONGEST_DEFAULT_WAIT if slow_start else wait + LATE_SECONDS)
        stamp, period = newest.stamp, newest.timeline.period
        if by_default and period is None and search.distance > reach:
            # Its second frame will show the period, and with it the tolerance.
            slowest = max(LOOKAHEAD_SECONDS, 2 * (leading.period or math.inf))
            return stamp.arrived + min(slowest, _LONGEST_DEFAULT_WAIT)
        if search.beyond is not None:
            if not search.beyond.stamp.may_be_stray or search.distance <= reach:
                return -math.inf
            return since + wait + LATE_SECONDS
        if (by_default or stamp.clocked) and search.distance + min(search.distance, reach) < (
            period or 0
        ) / 2:
            return -math.inf  # its next frame is not due for so long that it would be no better
        if stamp.counter == stamp.arrived:  # a frame that is dated by its arrival is never late
            return since + wait
        due = stamp.arrived - gap_between(stamp, leading.stamp).seconds  # if it keeps its present delay
        if self._behind and due > since + LATE_SECONDS:
            return -math.inf
        stalled = stamp.arrived + 1.5 * (period or leading.period or 0) + LATE_SECONDS
        return min(since + wait + LATE_SECONDS, due + wait + _JITTER_SECONDS, stalled)


class _Timelines:
    """Receives the frames of one source node, and places each on the timeline of its camera."""

    def __init__(self, admission: AdmissionQueue) -> None:
        self._timelines: WeakKeyDictionary[SourceState, Timeline] = WeakKeyDictionary()
        self._admission = admission

    def add(self, frame: InFlightFrame) -> Timed[InFlightFrame]:
        queue = frame.queue
        if (timeline := self._timelines.get(frame.origin)) is None:
            timeline = self._timelines[frame.origin] = Timeline()
        stamp = timeline.add(
            frame.time, frame.arrived, live=queue.is_live, counter=frame.counter, period=frame.period
        )
        queue.credit.received += 1
        # A source that is read only a few frames ahead must still give those that settle this stamp.
        queue.credit.lookahead = LOOKAHEAD + 1 if timeline.is_in_doubt else 0
        self._admission.changed.add(queue)
        return Timed(frame, stamp, timeline)

    def settle(self, source: SourceState) -> None:
        if source in self._timelines:
            self._timelines[source].settle()


def _setup_for(node: Node, sync: Sync, joined: ReaderSetup) -> ReaderSetup:
    """Returns the setup of one of the sources of a `sync`, whose frames keep their values under its own ports."""
    ports = [
        (source_of(node).outputs[tap.output], tap) for tap in dict.fromkeys(sync.taps) if tap.node is node
    ]
    return replace(joined, node=node, ports=ports, marks=(), is_synced=True, leads=node is sync.taps[0].node)


class Follower:
    """Reads one follower into a `Pairing`, and calls `on_change` whenever that has news.

    Its frames that were matched count as its `frames`, and the others as `dropped`. `breaks` counts the
    discontinuities between those that were matched.
    """

    def __init__(
        self, services: GroupServices, sync: Sync, setup: ReaderSetup, on_change: Callable[[], None]
    ) -> None:
        read = source_of(setup.node)
        self.breaks, self._has_ended = 0, False
        self._admission, self._registry, self._on_change = (
            setup.context.admission,
            services.registry,
            on_change,
        )
        self._timelines = _Timelines(self._admission)
        self._pairing = Pairing(sync.tolerance, self._discard, intermittent=isinstance(read, Intermittent))
        self._matched: InFlightFrame | None = None
        self._error: Error | None = None
        self.group = ReaderGroup(services, read, setup, self._receive, self._close, self._end)

    def _receive(self, frame: InFlightFrame) -> None:
        self._pairing.add(self._timelines.add(frame))
        if self._has_ended or self.group.is_live:
            self._pairing.keep(0 if self._has_ended else KEPT_LIVE)
        self._on_change()

    def _close(self, source: SourceState) -> None:
        self._timelines.settle(source)
        self._registry.close(source)

    def _end(self, error: Error | None) -> None:
        if error and self.group.is_live:
            _log.warning("%s; its frames are skipped from now on", printable(error))
        self._has_ended, self._error = True, None if self.group.is_live else error
        self._on_change()

    def release(self) -> None:
        self._pairing.keep(0)
        self._has_ended, self._matched = True, None

    def _discard(self, frame: InFlightFrame) -> None:
        frame.origin.dropped += frame is not self._matched
        frame.queue.credit.done += 1
        self._admission.changed.add(frame.queue)

    def deadline(self, leading: Timed[InFlightFrame], since: float) -> float:
        """Returns the time on the performance counter until which `leading` waits for this follower."""
        if self._has_ended:
            return -math.inf
        return self._pairing.deadline(leading, since, live=self.group.is_live or leading.stamp.live)

    def failure(self, leading: Timed[InFlightFrame]) -> Error | None:
        """Returns the error of a file that failed before it reached the time of `leading`."""
        return self._error if self._error and not self._pairing.has_reached(leading) else None

    def match(self, leading: Timed[InFlightFrame], now: float) -> InFlightFrame | None:
        if (nearest := self._pairing.match(leading)) is None:
            return None
        if (max_age := nearest.queue.max_age) is not None and now - nearest.arrived > max_age:
            return None
        if nearest is not self._matched:
            nearest.origin.frames += 1
            if (last := self._matched) is not None:
                self.breaks += last.origin is nearest.origin and last.breaks != nearest.breaks
        self._matched = nearest
        return nearest


class Matcher:
    """Reads the sources of a `sync`, and queues the joined frames for admission.

    It is a task on the scheduler's thread, so waiting for a follower never holds up the reading of the leader.
    """

    def __init__(
        self, services: GroupServices, sync: Sync, setup: ReaderSetup, on_done: Callable[[Error | None], None]
    ) -> None:
        self._sync, self._setup, self._on_done = sync, setup, on_done
        self._context, self._admission, self._registry = (
            setup.context,
            setup.context.admission,
            services.registry,
        )
        self._pending: deque[Timed[InFlightFrame]] = deque()
        self._closing: deque[SourceState] = deque()
        self._timelines, self._changed = _Timelines(self._admission), trio.Event()
        # This is when the oldest leading frame came to the front, or when its reader last lacked credit.
        self._turn = 0.0
        self._has_ended = self._is_stopping = False
        self._error: Error | None = None
        self._leader, *others = dict.fromkeys(tap.node for tap in sync.taps)
        own = _setup_for(self._leader, sync, setup)
        self._group = ReaderGroup(
            services, source_of(self._leader), own, self._receive, self._close, self._end
        )
        self._followers = {
            node: Follower(services, sync, _setup_for(node, sync, setup), self._wake) for node in others
        }
        self._context.nursery.start_soon(self._run)

    @property
    def is_live(self) -> bool:
        return self._group.is_live

    def stop(self) -> None:
        self._is_stopping = True
        self._wake()
        for group in self._group, *(each.group for each in self._followers.values()):
            group.stop()

    def release(self) -> None:
        self._pending.clear()
        for follower in self._followers.values():
            follower.release()

    def _wake(self) -> None:
        self._changed.set()

    def _receive(self, frame: InFlightFrame) -> None:
        self._pending.append(self._timelines.add(frame))
        if self._is_stopping or (frame.queue.is_live and len(self._pending) > KEPT_LIVE):
            self._admission.drop(self._pending.popleft().frame)
        self._wake()

    def _close(self, source: SourceState) -> None:
        self._timelines.settle(source)
        self._closing.append(source)
        self._close_sources()
        self._wake()

    def _close_sources(self) -> None:
        while self._closing and not any(each.frame.origin is self._closing[0] for each in self._pending):
            self._registry.close(self._closing.popleft())

    def _end(self, error: Error | None) -> None:
        self._has_ended, self._error = True, error
        self._wake()

    async def _run(self) -> None:
        while (wait := self._match_ready()) is not None:
            self._changed = trio.Event()
            self._context.inbox.drain()  # The scheduler admits what has been joined.
            with trio.move_on_after(wait):
                await self._changed.wait()
        while self._pending:
            self._admission.drop(self._pending.popleft().frame)
        self._close_sources()
        self.release()
        self.stop()
        self._on_done(self._error)
        self._context.inbox.drain()

    def _match_ready(self) -> float | None:
        """Joins the frames whose time has come. Returns the seconds to wait for the next, or None at the end."""
        while not self._is_stopping:
            if not self._pending:
                return None if self._has_ended else math.inf
            leading, now = self._pending[0], time.perf_counter()
            if (wait := self._deadline(leading, now) - now) > 0:
                return wait
            if errors := [error for each in self._followers.values() if (error := each.failure(leading))]:
                self._error = errors[0]
                return None
            self._admission.put(self._joined(self._pending.popleft(), now))
            self._close_sources()
            self._turn = now
        self._error = None
        return None

    def _deadline(self, leading: Timed[InFlightFrame], now: float) -> float:
        """Returns the time on the performance counter until which the oldest leading frame should wait."""
        stamp, followers = leading.stamp, self._followers.values()
        queue, latest = leading.frame.queue, math.inf
        if queue.max_age is not None:
            latest = stamp.arrived + _AGE_SHARE * queue.max_age
        if stamp.live and len(self._pending) >= KEPT_LIVE - 1:
            latest = -math.inf  # More waiting would lose frames.
        if not (stamp.settled or stamp.clocked or all(each.group.is_live for each in followers)):
            # A file that is read up to a stray time cannot go back, so the next frames must confirm this one.
            if not stamp.live and queue.credit.read >= queue.credit.granted:
                self._turn = now
            if now < min(latest, max(self._turn, self._pending[-1].stamp.arrived) + LOOKAHEAD_SECONDS):
                return now + _POLL_SECONDS
            leading.timeline.settle()
        since = stamp.arrived if stamp.live else max(stamp.arrived, self._turn)
        return min(latest, max((each.deadline(leading, since) for each in followers), default=-math.inf))

    def _joined(self, timed: Timed[InFlightFrame], now: float) -> InFlightFrame:
        """Returns the leader's frame, with the values of all sources under the ports that the graph reads."""
        frame, taps = timed.frame, self._sync.taps
        found = {node: each.match(timed, now) for node, each in self._followers.items()} | {
            self._leader: frame
        }
        values: dict[str, Value] = {}
        for name, tap in zip(self._sync.outputs, taps, strict=True):
            if (part := found[tap.node]) and (value := part.values.get(tap)) is not None:
                # A follower's frame may serve again, so the caller must get a copy.
                values[name] = value if part is frame and taps.count(tap) == 1 else value.shared_copy()
        frame.synced_metadata = [part and part.metadata for part in (found[tap.node] for tap in taps)]
        frame.values = {port: values[name] for name, port in self._setup.ports if name in values}
        frame.values.update(dict.fromkeys(self._setup.marks, OPEN_GATE))
        frame.specs = [values[name].spec if name in values else None for name, _ in self._setup.ports]
        frame.breaks += sum(each.breaks for each in self._followers.values())
        frame.held = now - frame.arrived
        return frame
