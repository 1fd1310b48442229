"""The sinks that run in the caller's process, since all sources share them."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from typing import Protocol

from ..graph.errors import Error
from ..graph.operations import Write
from ..graph.stream import Node
from ..graph.values import FrameInfo
from ..io.file_sinks import open_sink
from ..observe.stats import StageStats
from ..runtime.stages.sink import SinkWriter
from ..system.workers import Workers
from .records import SourceRecord, WaitingResult


class SinkOwner(Protocol):
    """The coordinator, as a sink's thread sees it."""

    def is_wanted(self, result: WaitingResult) -> bool: ...

    def on_written(
        self, sink: CallerSink, result: WaitingResult, error: Error | None, *, is_awaited: bool
    ) -> None: ...

    def fail(self, error: Error) -> None: ...


class CallerSink:
    """The queue in front of one sink. The coordinator's lock guards it.

    As in a local run, a file's frame is delivered once it has been written, and a live one at once. While the queue
    `is_full`, the workers hold back the sources that are its `feeders`.
    """

    def __init__(self, node: Node, owner: SinkOwner, is_cut_short: Callable[[], bool]) -> None:
        assert isinstance(node.operation, Write)
        self.feeders: set[SourceRecord] = set()
        self.queued, self.is_full = 0, False
        self._owner, self._thread = owner, Workers(node.name)
        self.writer = SinkWriter(
            node, partial(open_sink, node.operation), self._thread, owner.fail, is_cut_short
        )
        self._frames, self._reported_busy, self._frame_bytes = 0, 0.0, 1
        self._work: tuple[float, float | None] = 0.0, None  # the seconds of past writes, and this one's start

    def put(self, result: WaitingResult, info: FrameInfo, *, is_awaited: bool) -> None:
        self.queued, self._frame_bytes = self.queued + 1, max(1, result.nbytes)
        result.writes += is_awaited
        self._thread.post(self._write, result, info, is_awaited)

    def update(self) -> bool:
        """Works out whether the queue is full, and returns whether that has changed."""
        was_full, self.is_full = self.is_full, self.queued >= self.writer.room(self._frame_bytes)
        return was_full != self.is_full

    def _write(self, result: WaitingResult, info: FrameInfo, is_awaited: bool) -> None:
        began, error = time.perf_counter(), None
        # A frame that is not awaited may have been delivered, so it is written even if the run is stopping.
        if not is_awaited or self._owner.is_wanted(result):
            self._work = (busy := self._work[0]), began
            error = self.writer.write(info)
            self._frames, self._work = self._frames + 1, (busy + time.perf_counter() - began, None)
        self._owner.on_written(self, result, error, is_awaited=is_awaited)

    def stats(self, elapsed: float) -> StageStats:
        now, (busy, began) = time.perf_counter(), self._work
        # The sink's thread may be about to record that a write ended a moment before `now`.
        busy = self._reported_busy = max(self._reported_busy, busy + max(0.0, now - (began or now)))
        return self.writer.stats(
            now, StageStats("host", self._frames, busy, max(0.0, elapsed - busy)), self.queued
        )
