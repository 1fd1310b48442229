"""The queue in which results wait for the caller."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ..graph.stream import Stream
from ..system.waking import Notifier
from .frame import Frame
from .inbox import Inbox
from .records import InFlightFrame, SourceQueue, SourceState

_SLOW_CALLER_SECONDS = 0.001


class ResultQueue:
    """Turns finished frames into `Frame`s, and holds them until the caller takes them.

    A frame keeps its place in the window until then, so a slow caller slows the sources. The caller appends the
    queue of each frame that it takes to `taken`, and wakes the scheduler once for each batch. `is_demanded` says
    whether the caller has asked for a frame since it last got one.
    """

    def __init__(self, results: Mapping[Any, Stream], inbox: Inbox, notifier: Notifier) -> None:
        self.ready: deque[list[Any]] = deque()
        self.taken: deque[SourceQueue] = deque()
        self.is_demanded = self.is_discarding = False
        self.wakes_on_demand = False  # The scheduler sets this once only the caller can keep the run going.
        self.frames = 0
        self._streams = [(name, stream._port, tuple(stream._gates)) for name, stream in results.items()]
        self._inbox, self.notifier = inbox, notifier
        self._waited = self._taken_at = 0.0

    def put(self, frames: Sequence[InFlightFrame], now: float) -> None:
        """Takes frames that have succeeded. A submitted frame goes straight to its caller."""
        entries = []
        for frame in frames:
            results: dict[str, Any] = {}
            shared: tuple[str, ...] = ()
            values, specs = frame.values, {}
            for name, port, gates in self._streams:
                value = values.get(port)
                for gate in gates:
                    if gate not in values:
                        value = None
                if value is None:
                    results[name] = None
                    continue
                results[name], specs[name] = value.data, value.spec
                if value.shared and isinstance(value.data, np.ndarray):
                    shared += (name,)
                value.shared = True
            values.clear()
            if frame.request is None:
                entries.append([Frame(results, frame, specs), frame.origin, shared, now, False])
            else:
                self._count(frame.origin)
                results.update({name: results[name].copy() for name in shared})
                frame.request.reply.set(Frame(results, frame, specs))
        if entries:
            entries[-1][-1] = True
            self.ready += entries
            self.discard() if self.is_discarding else self.notifier.notify()

    def take(self) -> Frame | None:
        """Returns the next frame, or None if there is none yet."""
        try:
            frame, source, shared, finished, ends_batch = self.ready.popleft()
        except IndexError:
            self.is_demanded = True
            if self.wakes_on_demand:
                self._inbox.wake()
            return None
        self.is_demanded = False
        self.frames += 1
        source.frames += 1
        self.taken.append(source.queue)
        now, since = time.perf_counter(), max(finished, self._taken_at)
        self._waited, self._taken_at = self._waited + now - since, now
        if ends_batch or now - since > _SLOW_CALLER_SECONDS:
            self._inbox.wake()
        for name in shared:
            frame._results[name] = frame._results[name].copy()
        return frame  # type: ignore[no-any-return]

    def discard(self) -> None:
        """Counts and drops the frames that are waiting, and has all that follow dropped too."""
        self.is_discarding = self.is_demanded = True
        with suppress(IndexError):
            while self.ready:
                self._count(self.ready.popleft()[1])

    def _count(self, source: SourceState) -> None:
        self.frames += 1
        source.frames += 1
        self.taken.append(source.queue)

    def waited(self, now: float) -> float:
        """Returns the seconds in which some result was waiting for the caller."""
        waited, since = self._waited, now
        with suppress(IndexError):
            since = max(self.ready[0][3], self._taken_at)
        return waited + max(0.0, now - since)
