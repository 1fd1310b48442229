"""Starts, adds, removes and stops the sources of a run, and decides which of their failures the caller hears of."""

from __future__ import annotations

import logging
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from ...graph.errors import Error, GraphError, brief, printable, unknown_source
from ...graph.joins import Merge, SourceNames, Sync, source_of
from ...graph.operations import Input, Read
from ...graph.params import Param
from ...graph.protocols import Progress
from ...graph.stream import Node, Port, Stream
from ..context import RunContext
from ..parameters import Parameters
from ..records import SourceEntry, SourceState, SourceStatus
from .clock import LiveClock
from .group import GroupServices, ReaderGroup
from .reader import ReaderSetup
from .registry import SourceRegistry
from .sync import Matcher
from .threads import ReaderThreads

_KEPT_FAILURES = 256
_log = logging.getLogger("aclflow")


class Outcomes:
    """The ways in which a run's sources have ended. A camera that has died is no error if another source has not."""

    def __init__(self) -> None:
        self._failures: dict[str | None, tuple[Error, bool]] = {}  # with whether the source was live
        self._successes = 0

    def succeeded(self) -> None:
        self._successes += 1

    def failed(self, name: str | None, error: Error, *, live: bool, had_succeeded: bool = False) -> None:
        """Records a failure. A source that was read to its end `had_succeeded` until one of its frames failed."""
        self._successes -= had_succeeded
        if len(self._failures) < _KEPT_FAILURES:
            self._failures.setdefault(name, (error, live))

    def failure_of(self, name: str) -> Error | None:
        return self._failures[name][0] if name in self._failures else None

    def forget(self, name: str) -> None:
        self._failures.pop(name, None)

    def error(self) -> Error | None:
        errors = (error for error, live in self._failures.values() if not (live and self._successes))
        return next(errors, None)


class SourceManager:
    """The sources that the user gave to one run. Its methods are called on the scheduler's thread.

    `read` is the graph's origin. `is_spent` is set once no source is left to read, and `forget` is called for each
    source whose last frame has left the stages.

    While a merge `stays_open`, the run goes on even with no source. Its entries then pass through `ending` to
    `ended`, which they reach once their last result has been taken.
    """

    def __init__(
        self, context: RunContext, read: Read, parameters: Parameters, forget: Callable[[SourceState], None]
    ) -> None:
        self.is_merge, self.is_spent = isinstance(read, Merge), False
        self.stays_open = False
        self.ending: list[SourceEntry] = []
        self.ended: deque[SourceEntry] = deque()
        members = read.members if isinstance(read, Merge) else {}
        self.threads, self.outcomes = ReaderThreads(), Outcomes()
        self.registry = SourceRegistry(
            context, parameters, forget, len(members), self.threads.start_waiting_files
        )
        self._context, self._parameters, self._clock = context, parameters, LiveClock()
        self._running: dict[str | None, tuple[SourceEntry, ReaderGroup | Matcher]] = {}
        self._names, self._began_empty, self._is_sealed = SourceNames(), not members, False
        if not self.is_merge:
            self._add_entry(SourceEntry(None), context.graph.origin, read, self._own_ports(read), ())
        for name, streams in members.items():
            self._add_member(SourceEntry(self._names.add(name, members)), streams)
        self.registry.update()

    def _own_ports(self, read: Read) -> list[tuple[str, Port]]:
        graph = self._context.graph
        if graph.inputs:
            return [(n.operation.name, Port(n)) for n in graph.inputs if isinstance(n.operation, Input)]
        ports = [(name, Port(graph.origin, number)) for number, name in enumerate(read.outputs)]
        return [(name, port) for name, port in ports if port in graph.used_ports or not name]

    def _add_member(self, entry: SourceEntry, streams: Sequence[Stream]) -> None:
        origin, node = self._context.graph.origin, streams[0]._origin
        read = source_of(node)
        ports = [(read.outputs[s._port.output], Port(origin, place)) for place, s in enumerate(streams)]
        marks = [Port(origin, len(streams) + place) for place, s in enumerate(streams) if s._present]
        self._add_entry(entry, node, read, ports, marks)

    def _add_entry(
        self,
        entry: SourceEntry,
        node: Node,
        read: Read,
        ports: Sequence[tuple[str, Port]],
        marks: Sequence[Port],
    ) -> None:
        fail = partial(self._fail_entry, entry) if self.is_merge else None
        services, on_done = (
            GroupServices(self.registry, self.threads, entry, fail),
            partial(self._on_done, entry),
        )
        setup = ReaderSetup(
            self._context, self._clock, node, entry.name, ports, marks, resume_at=entry.resume_at
        )
        readers: ReaderGroup | Matcher
        if isinstance(read, Sync):
            readers = Matcher(services, read, setup, on_done)
        else:
            receive = self._context.admission.receive
            readers = ReaderGroup(services, read, setup, receive, self.registry.close, on_done)
        self._running[entry.name], self.is_spent = (entry, readers), False

    def _on_done(self, entry: SourceEntry, error: Error | None) -> None:
        if entry.is_removed:
            return
        _, readers = self._running.pop(entry.name)
        self.is_spent, entry.is_live = not self._running, readers.is_live
        if self.stays_open:
            self.ending.append(entry)
        if error is not None:
            entry.error = entry.error or error
            self.outcomes.failed(entry.name, error, live=entry.is_live)
            if self.is_merge:
                _log.warning("%s", printable(error))
                for each in _chain(error):
                    traceback.clear_frames(each.__traceback__)
        elif entry.error is None:
            self.outcomes.succeeded()

    def _fail_entry(self, entry: SourceEntry, status: SourceStatus, error: Error) -> None:
        """Ends a member of a merge whose frame the graph cannot take. It may have been read to its end already."""
        status.report("failed", error)
        if entry.is_removed or entry.error is not None:
            return
        running, readers = self._running.get(entry.name, (None, None))
        if readers is not None and running is entry:
            entry.is_live = readers.is_live
            readers.stop()
        entry.error = error
        self.outcomes.failed(entry.name, error, live=entry.is_live, had_succeeded=running is not entry)
        _log.warning("%s", printable(error))
        for each in _chain(error):
            each.__traceback__ = None  # Clearing its frames would end the coroutines of the stage.

    def add(self, name: str, streams: Sequence[Stream], resume_at: Progress | None = None) -> SourceEntry:
        if self._is_sealed or self._context.inbox.is_closed:
            raise GraphError("the run has ended; add sources while it still has one, or before reading")
        self.registry.update()
        name = self._names.add(name, self.registry.listed)
        if name in self._running or name in self.registry.in_use:
            raise GraphError(f"a source is already named {brief(name)}; remove it, or use another name")
        self.outcomes.forget(name)
        entry = SourceEntry(name, sources=[] if self.stays_open else None, resume_at=resume_at)
        self._add_member(entry, streams)
        self.threads.start_added()
        return entry

    def hold(self, entry: SourceEntry, is_held: bool) -> None:
        """Stops admitting the frames of an entry, or goes on with them."""
        admission, was_held, entry.is_held = self._context.admission, entry.is_held, is_held
        for source in entry.sources or () if is_held != was_held else ():
            admission.hold(source.queue) if is_held else admission.release(source.queue)

    def collect_ended(self) -> bool:
        """Moves the entries that have no frame left from `ending` to `ended`. Returns whether there were any."""
        over = [
            entry
            for entry in self.ending
            if not any(each.waiting or each.queue.in_flight for each in entry.sources or ())
        ]
        self.ending = [entry for entry in self.ending if entry not in over]
        self.ended += over
        return bool(over)

    def let_end(self) -> None:
        """Lets a merge that stays open end, once its sources have."""
        self.stays_open, self.is_spent = False, not self._running

    def remove(self, name: str) -> None:
        name, registry = self._names.find(name), self.registry
        sources = *registry.listed.values(), *registry.in_use.values()
        entries = {each.entry for each in sources if each.entry.name == name}
        if not entries and self.outcomes.failure_of(name) is None:
            raise unknown_source(name, {str(each.entry.name): None for each in sources})
        if self._context.inbox.is_closed:
            return
        self.outcomes.forget(name)
        self._names.remove(name)
        for entry in entries:
            registry.remove(entry)
        if name in self._running:
            entry, readers = self._running.pop(name)
            entry.is_removed, self.is_spent = True, not self._running and not self._began_empty
            readers.stop()

    def set(self, values: Mapping[Param, Any], name: str) -> None:
        name = self._names.find(name)
        if not isinstance(name, str) or name not in self.registry.listed:
            raise unknown_source(name, self.registry.listed)
        self._parameters.set(values, name)
        if name not in self.registry.in_use:  # It has ended.
            self._parameters.forget(name)

    def seal(self) -> None:
        """Refuses any further source."""
        self._is_sealed = True

    def close(self, deadline: float) -> None:
        """Waits for the readers, which have been stopped, and drops the frames that never entered."""
        self.threads.close(deadline)
        for _, readers in self._running.values():
            if isinstance(readers, Matcher):
                readers.release()
        for source in self.registry.in_use.values():
            source.queue.waiting.clear()
        self._running.clear()


def _chain(error: Error) -> Iterable[BaseException]:
    """Yields an error and its causes. A failure may be kept for months, and their tracebacks hold pictures."""
    return filter(None, (error, error.__cause__, error.__context__))
