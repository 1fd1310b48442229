"""The readers of one source node: its own, and those that it spawns."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from ...graph.errors import Error
from ...graph.operations import Read
from ...graph.protocols import GeneratorSource, ReadContext
from ...system.warning_limiter import WarningLimiter
from ..records import InFlightFrame, SourceEntry, SourceQueue, SourceState, SourceStatus
from .reader import Reader, ReaderSetup
from .registry import SourceRegistry
from .threads import ReaderThreads

_MOST_CLOSING = 64
_POLL_SECONDS = 0.05


class GroupServices(NamedTuple):
    """What a group uses of the run's `SourceManager`. `fail_entry` ends one member of a merge."""

    registry: SourceRegistry
    threads: ReaderThreads
    entry: SourceEntry
    fail_entry: Callable[[SourceStatus, Error], None] | None


class ReaderGroup:
    """The scheduler's side of one source node, which is the `ReaderOwner` of its readers.

    It passes each frame to `receive`, and each source that has ended to `close`. It calls `on_done` once: when the
    node's own reader fails, or else when all of its readers have ended.
    """

    def __init__(
        self,
        services: GroupServices,
        read: Read,
        setup: ReaderSetup,
        receive: Callable[[InFlightFrame], None],
        close: Callable[[SourceState], None],
        on_done: Callable[[Error | None], None],
    ) -> None:
        self._registry, self._threads, self._entry, self._fail_entry = services
        self._kind, self._setup, self._receive, self._close = setup.node.name, setup, receive, close
        self._on_done: Callable[[Error | None], None] | None = on_done
        self._prefix = "" if self._entry.name is None else f"{self._entry.name}/"
        self._readers: set[Reader] = set()
        self._warnings, self._is_stopping = WarningLimiter(), False
        self.threads_per_source, self.on_kind_change = (
            self._threads.threads_per_source,
            self._registry.note_change,
        )
        self._own: Reader | None = None
        name = self._entry.name if setup.leads else None
        self._own = self._add(read, name or self._prefix + read.label, keeps_name=name is not None)
        self._queue = self._own.first.queue

    @property
    def is_live(self) -> bool:
        return self._queue.is_live

    def _add(self, read: Read, name: str, *, keeps_name: bool = False) -> Reader:
        reader = Reader(
            self._setup.context.graph.as_read(read), self._setup, self, name, keeps_name=keeps_name
        )
        self._readers.add(reader)
        self._threads.add(reader, self._kind, is_synced=self._setup.is_synced)
        self._registry.open(reader.first, listed=not read.spawns)
        return reader

    def stop(self) -> None:
        self._is_stopping = True
        for reader in self._readers:
            self._threads.stop(reader)

    def new_source(self, reader: Reader, queue: SourceQueue, camera: str | None) -> SourceState:
        fail: Callable[[Error], None] | None
        if self._own is None or reader is self._own:
            fail = self._fail_entry and partial(self._fail_entry, reader.status)
        else:  # The statistics keep a source after its end, and must not keep its reader alive.
            fail = partial(_fail_spawned, weakref.ref(reader), reader.status, self._warnings)
        name = reader.name if camera is None else self._prefix + camera
        return SourceState(name, self._entry, reader.status, queue, self._receive, fail)

    def spawn(self, reader: Reader, read: Callable[[ReadContext], Iterable[Any]], name: str) -> None:
        while len(self._registry.closing) >= _MOST_CLOSING and not reader.stopping:
            reader.sleep(_POLL_SECONDS)
        spawned = replace(reader.read, factory=GeneratorSource.factory(read), spawns=False)
        self._setup.context.inbox.call(self._start_spawned, spawned, self._prefix + name)

    def _start_spawned(self, read: Read, name: str) -> None:
        if not (self._is_stopping or self._setup.context.inbox.is_closed):
            self._add(read, name)
            self._threads.start_added()

    def open_source(self, source: SourceState) -> None:
        self._registry.open(source, listed=True)

    def withdraw_source(self, source: SourceState) -> None:
        self._registry.withdraw(source)

    def evict_source(self, source: SourceState) -> None:
        if source.queue.is_live:
            self._setup.context.admission.drop_all(source.queue)
        self._close(source)

    def on_end(self, reader: Reader, sources: Sequence[SourceState], error: Error | None) -> None:
        self._readers.discard(reader)
        self._threads.on_end(reader, sources)
        # The graph's only source ends with the run.
        if self._entry.name is not None or reader is not self._own:
            reader.leave_pools()
        for source in sources:
            if error is not None:
                self._registry.show(source)
            source.receive = None
            self._close(source)
        fatal = error if reader is self._own else None
        if fatal:
            self.stop()
        elif error:
            self._warnings.warn(f"the source {reader.name!r} failed: {error}")
        if self._on_done and (fatal or not self._readers):
            on_done, self._on_done = self._on_done, None
            on_done(fatal)
        if not self._readers:
            self._own = None  # A cycle would keep the source, and all that it holds, until a collection.


def _fail_spawned(
    reference: weakref.ref[Reader], status: SourceStatus, limiter: WarningLimiter, error: Error
) -> None:
    if status.state != "failed":
        limiter.warn(f"a source was ended, since the graph cannot take its frame: {error}")
        status.report("failed", error)
    if reader := reference():
        reader.stop()
