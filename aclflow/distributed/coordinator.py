"""The coordinator: the caller's side of a run on several workers. It knows nothing of processes or of Ray."""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from ..graph.errors import Error, GraphError, SourceError, brief, printable, unknown_source
from ..graph.joins import SourceNames
from ..graph.operations import Read
from ..graph.params import Param
from ..graph.stream import Node
from ..io.saved_file import SavedFile
from ..observe.page.observed import Activity, Picture
from ..observe.stats import Stats
from ..observe.trace import Span
from ..runtime.failures import is_the_sources_fault, naming_source
from ..runtime.parameters import Parameters
from ..runtime.records import Counters
from ..runtime.results import Frame
from ..runtime.sources.manager import Outcomes
from ..system.waking import Notifier
from .assignment import Assigner
from .messages import Commands, Explanation, Opened, Report, Result, Start
from .records import SourceRecord, WaitingResult, WorkerHandle
from .serialization import unpack_error
from .sinks import CallerSink
from .totals import Totals, aged, aged_source
from .watching import PageReceiver

_log = logging.getLogger("aclflow")
_MOST_LOSSES = 5
_KEPT_ENDED = 256
_LOGGED_NAMES = 4
# Each live source adds only one to a backlog, since whatever waits there adds to the age of its results.
_BACKLOG_PER_FILE, _MOST_BACKLOG = 16, 64


class Coordinator:
    """Keeps the sources, the workers and the results of one run. Any thread may call its methods.

    A result counts as done only once it has arrived here, and a lost worker's later reports are ignored. So no result
    is lost or doubled.
    `results` is notified of each new result, and `changes` when the run has begun or may be over. The `sinks` run
    in this process. `least_backlog` results of each worker may always wait for the caller. With `is_remote`,
    the workers' files are on other machines.
    """

    def __init__(
        self,
        parameters: Parameters,
        sinks: Sequence[Node],
        results: Notifier,
        *,
        keeps_places: bool,
        least_backlog: int,
        is_remote: bool = False,
    ) -> None:
        self.ready: deque[WaitingResult] = deque()
        self.changes, self.outcomes = Notifier(), Outcomes()
        self.error: Error | None = None
        self.closing_error: Error | None = None
        self.explanation: Explanation | None = None
        self.spans: list[Span] = []
        self.is_stopping, self.wants_values = False, True
        self.sinks = [CallerSink(node, self, self.is_cut_short) for node in sinks]
        self._parameters, self._results, self._least_backlog = parameters, results, least_backlog
        self._lock, self._assigner = threading.RLock(), Assigner(keeps_places=keeps_places)
        self._sources: dict[str, SourceRecord] = {}
        self._ended: dict[str, None] = {}
        self._page = PageReceiver(is_remote=is_remote)
        self._names, self._counters, self._totals = SourceNames(), Counters(), Totals()
        self._sink_stages: Sequence[str] = ()
        self.running = self._first_sources = self._frames = self._unwritten = 0
        self._is_spent = self._is_sealed = self._is_demanded = self._is_discarding = False
        self._has_sink_failed = False

    @property
    def workers(self) -> list[WorkerHandle]:
        return self._assigner.workers.copy()

    @property
    def has_begun(self) -> bool:
        return self._assigner.has_begun

    def is_cut_short(self) -> bool:
        return self.is_stopping or self.error is not None

    def begin(self) -> None:
        """Gives out the sources. Until now none is, so that the first worker to start does not get them all."""
        with self._lock:
            self._assigner.has_begun, self._first_sources = True, len(self._sources)
            self._is_spent &= bool(self._first_sources)
            self._assigner.place()
        self.changes.notify()

    def fail(self, error: Error) -> None:
        self.error = self.error or error
        self.changes.notify()

    def tick(self, now: float) -> None:
        """Does what depends on time. Call it about ten times a second."""
        for sink in self.sinks:
            sink.writer.tick(now)
        with self._lock:
            self._assigner.place()

    def is_over(self) -> bool:
        """Returns whether the run has failed or has no more results. After that, no source can be added."""
        with self._lock:
            if self.error is not None:
                is_stalled = any(sink.writer.stalled for sink in self.sinks)
                self._is_sealed |= not self._unwritten or self._has_sink_failed or is_stalled
            # A merge lasts until the caller asks for more, since the caller may add a source after any frame.
            elif self._is_spent and self._is_demanded and not (self._unwritten or self.ready):
                self._is_sealed = True
            return self._is_sealed

    # Sources.

    def add_source(
        self,
        name: str,
        read: Read,
        packed: bytes,
        home: Callable[[int], str | None],
        values: Mapping[Param, Any],
    ) -> None:
        """Adds a source, with its own `values` of params.

        `home` is given the number now running, and returns the place of a worker just for it.
        """
        with self._lock:
            if self._is_sealed or self.is_stopping:
                raise GraphError("the run has ended; add sources while it still has one, or before reading")
            name = self._names.add(name, self._sources)
            if name in self._sources and not self._sources[name].has_ended:
                raise GraphError(f"a source is already named {brief(name)}; remove it, or use another name")
            self._forget(name)
            self.outcomes.forget(name)
            self.running, self._is_spent = self.running + 1, False
            serial, place = next(self._assigner.serials), home(self.running)
            source = SourceRecord(serial, name, packed, read.live, read.can_be_postponed, place)
            self._sources[name] = source
            if values:
                self._parameters.set(values, name)
            self._assigner.add(source)
            self._assigner.place()

    def remove_source(self, name: str) -> None:
        with self._lock:
            name = self._names.find(name)
            if not isinstance(name, str) or (
                name not in self._sources and not self.outcomes.failure_of(name)
            ):
                raise unknown_source(name, self._sources)
            if self._is_sealed:
                return
            if (source := self._sources.get(name)) and not source.has_ended:
                self._release(source)
                self._is_spent &= bool(self._first_sources)
            self._forget(name)
            self.outcomes.forget(name)
            self._names.remove(name)

    def _forget(self, name: str) -> None:
        self._ended.pop(name, None)
        if source := self._sources.pop(name, None):
            for each in source.latest:
                self._page.forget(each)

    def _release(self, source: SourceRecord) -> None:
        self._assigner.remove(source)
        source.has_ended, source.packed = True, b""
        for name in source.latest:
            self._parameters.forget(name)
        for sink in self.sinks:
            sink.feeders.discard(source)
            for name in {source.name, *source.epochs}:
                sink.writer.end_source(name)
        self.running -= 1
        self._is_spent = not self.running
        self._assigner.place()
        self.changes.notify()

    def _end(self, source: SourceRecord, error: Error | None) -> None:
        if error is None:
            self.outcomes.succeeded()
        else:
            self.outcomes.failed(source.name, error, live=source.is_live, had_succeeded=source.has_ended)
            source.show_failure(error)
        if not source.has_ended:
            self._release(source)
            self._ended[source.name] = None
            if len(self._ended) > max(_KEPT_ENDED, self._first_sources):
                self._forget(next(iter(self._ended)))

    def _owner(self, name: str) -> SourceRecord | None:
        """Returns the source that has this name, or that carries a camera of this name."""
        if not isinstance(name, str):
            return None
        return self._sources.get(name) or next((s for s in self._sources.values() if name in s.latest), None)

    def _worker_of(self, name: str) -> WorkerHandle | None:
        return source.worker if (source := self._owner(name)) else None

    def set(self, values: Mapping[Param, Any], name: str | None) -> None:
        with self._lock:
            if name is not None:
                if (source := self._owner(name := self._names.find(name))) is None:
                    raise unknown_source(name, self._sources)
                if source.has_ended:
                    self._parameters.checked(values)
                    return
            self._parameters.set(values, name)
        self._wake_workers()

    def _wake_workers(self) -> None:
        for worker in self.workers:
            worker.is_outdated = True
            worker.wake()

    # Workers.

    def join(
        self, place: str, opened: Opened, wake: Callable[[], None], *, log_prefix: str = ""
    ) -> WorkerHandle:
        """Adds a worker that has opened its devices."""
        # Two files for each core keep a worker busy. Any more would be kept from a worker that falls idle.
        most_files = 2 * opened.cores
        worker = WorkerHandle(place, opened.device, most_files, wake, log_prefix=log_prefix)
        self.receive(worker, opened.report)
        with self._lock:
            self._sink_stages = opened.sink_stages
            self._assigner.join(worker)
        return worker

    def lose(
        self, worker: WorkerHandle, reason: str, add_spare: Callable[[], str | None] | None = None
    ) -> None:
        """Takes a worker's sources back. `reason` completes a sentence that begins with the worker's name.

        `add_spare` is as for `Assigner.separate`, and is given if one of the sources may have caused the loss.
        """
        failures = []
        with self._lock:
            self._page.lose(worker)
            sources = self._assigner.lose(worker, f"{worker.name} {reason}")
            for source in sources:
                if source.losses >= _MOST_LOSSES:
                    problem = (
                        f"the source {source.name!r} gave no result while {_MOST_LOSSES} workers were lost"
                    )
                    failures.append(SourceError(problem))
                    self._end(source, failures[-1])
            sources = [each for each in sources if not each.has_ended]
            moved = self._assigner.separate(sources, add_spare) if add_spare else []
            self._assigner.place()
        _log.warning("%s %s; sources to resume: %s", worker.name, reason, _names_of(sources))
        if moved:
            _log.warning(
                "%s keeps crashing, so the extra %s takes %s", worker.place, moved[0].home, _names_of(moved)
            )
        for failure in failures:
            _log.warning("%s", printable(failure))

    def has_commands(self, worker: WorkerHandle) -> bool:
        is_stale = worker.params_revision != self._parameters.revision()
        return worker.is_outdated or is_stale or worker.is_owed_credit()

    def commands(self, worker: WorkerHandle) -> Commands:
        """Returns the difference between what a worker should be doing and what it has been told."""
        with self._lock:
            stop, start = list[int](), list[Start]()
            if worker.is_outdated:
                worker.is_outdated, sources = False, worker.sources
                stop = list(worker.started - sources.keys())
                start = [
                    self._start(each) for serial, each in sources.items() if serial not in worker.started
                ]
                held = {source.serial for sink in self.sinks if sink.is_full for source in sink.feeders}
                worker.started, worker.held = set(sources), frozenset(held & sources.keys())
                wanted = sum(1 if each.is_live else _BACKLOG_PER_FILE for each in sources.values())
                worker.backlog = max(self._least_backlog, min(wanted, _MOST_BACKLOG))
            revision, assignments = self._parameters.revision(), None
            if start or revision != worker.params_revision:
                worker.params_revision, assignments = revision, self._parameters.export()
            worker.credit, pictures, worker.wanted_pictures = (
                worker.credit_due(),
                worker.wanted_pictures,
                None,
            )
            files, worker.wanted_files = worker.wanted_files, []
            return Commands(
                worker.credit, stop, start, assignments, worker.held, self.wants_values, pictures, files
            )

    def _start(self, source: SourceRecord) -> Start:
        counters = {name: self._counters.of(name) for name in source.latest}
        return Start(
            source.serial, source.name, source.packed, source.progress() if source.moves else None, counters
        )

    def receive(self, worker: WorkerHandle, report: Report) -> None:
        """Takes a worker's report."""
        relay_logs(report, worker.log_prefix)
        with self._lock:
            for result in report.results:
                worker.received_frames += 1
                worker.received_bytes += result.nbytes
                if (source := worker.sources.get(result.serial)) and not self.is_cut_short():
                    self._accept(result, source, worker)
            if any([sink.update() for sink in self.sinks]):  # noqa: C419, since each must be updated
                self._wake_workers()
            self._note_state(worker, report)
            for ending in report.endings:
                if source := worker.sources.get(ending.serial):
                    source.is_live = ending.is_live
                    self._end(source, unpack_error(ending.error, worker.name) if ending.error else None)
        if report.results:
            self._results.notify()
        if report.error and report.is_last:
            self.closing_error = self.closing_error or unpack_error(report.error, worker.name)
        elif report.error and not self.is_stopping:
            self.fail(unpack_error(report.error, worker.name))

    def _note_state(self, worker: WorkerHandle, report: Report) -> None:
        for serial in report.counters.keys() & worker.sources.keys():
            for name, values in report.counters[serial].items():
                for counter, value in values.items():
                    self._counters.advance(counter, name, value)
        if report.stats:
            self._totals.add(worker.stats, report.stats, sum(bool(each.sources) for each in self.workers))
            worker.stats, worker.reported_at = report.stats, time.perf_counter()
        for serial, latest in report.sources.items():
            if latest and (source := worker.sources.get(serial)):
                source.latest = latest
        # A worker has kernels only for the stages that its own sources have reached.
        if (new := report.explanation) and new.kernels >= (self.explanation or new).kernels:
            self.explanation = new
        if worker in self._assigner.workers:
            self._page.receive(worker, report, lambda name: self._worker_of(name) is worker)
        self.spans += [span._replace(group=f"{worker.place}: {span.group}") for span in report.spans]

    # Results.

    def _accept(self, result: Result, source: SourceRecord, worker: WorkerHandle) -> None:
        frame = result.frame
        source.note_result(frame, is_live=result.is_live)
        if source.losses:
            source.losses = 0
            self._assigner.place()
        waiting = WaitingResult(frame, source, worker, result.nbytes)
        for sink, info in zip(self.sinks, result.writes, strict=True):
            if info is not None:
                source.epochs[info.source] = info.epoch = info.epoch + source.first_epochs.get(info.source, 0)
                info.live = result.is_live
                sink.put(waiting, info, is_awaited=not result.is_live)
                if source not in sink.feeders:
                    sink.feeders.add(source)
                    worker.is_outdated |= sink.is_full
        if waiting.writes or source.unwritten:
            source.unwritten.append(waiting)
            self._unwritten += 1
        else:
            self._deliver(waiting)

    def is_wanted(self, result: WaitingResult) -> bool:
        """Returns whether a frame that has not been delivered is still to be written."""
        return not (self.is_stopping or self._has_sink_failed or result.source.has_failed or result.error)

    def on_written(
        self, sink: CallerSink, result: WaitingResult, error: Error | None, *, is_awaited: bool
    ) -> None:
        with self._lock:
            source, sink.queued = result.source, sink.queued - 1
            result.writes -= is_awaited
            if error is not None:
                self._fail_write(
                    sink, result, naming_source(error, result.frame.source), is_awaited=is_awaited
                )
            while source.unwritten and not source.unwritten[0].writes:
                self._unwritten -= 1
                if self.is_wanted(written := source.unwritten.popleft()):
                    self._deliver(written)
            if sink.update():
                self._wake_workers()
        self._results.notify()
        if not self._unwritten and (self._is_spent or self.error):
            self.changes.notify()

    def _fail_write(self, sink: CallerSink, result: WaitingResult, error: Error, *, is_awaited: bool) -> None:
        result.error = error
        if not is_the_sources_fault(error):
            self._has_sink_failed = True
            self.fail(error) if is_awaited else sink.writer.fail(error)
        elif not result.source.has_failed:
            result.source.has_failed = True
            _log.warning("%s", printable(error))
            self._end(result.source, error)

    def _deliver(self, result: WaitingResult) -> None:
        if self._is_discarding:
            self._frames += 1
            result.source.frames[result.frame.source] += 1
        else:
            result.worker.queued_frames += 1
            result.worker.queued_bytes += result.nbytes
            self.ready.append(result)

    def take(self) -> Frame | None:
        """Returns the next result, or None if there is none yet. It takes no lock, so Ctrl-C can leave none held."""
        try:
            result = self.ready.popleft()
        except IndexError:
            self._is_demanded = True
            if self._is_spent:
                self.changes.notify()
            return None
        self._is_demanded, worker = self._is_discarding, result.worker
        self._frames += 1
        result.source.frames[result.frame.source] += 1
        worker.taken_frames += 1
        worker.taken_bytes += result.nbytes
        if worker.is_owed_credit():
            worker.wake()
        return result.frame

    def discard_results(self) -> None:
        with self._lock:
            self._is_discarding, self.wants_values = True, False
            while self.take() is not None:
                pass
        self._wake_workers()

    # Observing the run.

    def placement(self) -> dict[str, str | None]:
        with self._lock:
            running = [each for each in self._sources.values() if not each.has_ended]
            return {each.name: each.worker.name if each.worker else None for each in running}

    def source_names(self) -> list[str]:
        with self._lock:
            return [name for source in self._sources.values() for name in source.latest]

    def stats(self, elapsed: float, now: float = 0.0) -> Stats:
        """Returns the run's statistics, given the performance counter's time `now`, or else as they were reported."""
        with self._lock:
            # A worker that is finishing its files sends no reports.
            ages = (
                {}
                if self._is_sealed or self.is_stopping
                else {w: now - w.reported_at for w in self.workers if w.stats}
            )
            workers = {
                each.name: aged(each.stats, ages.get(each, 0.0)) for each in self.workers if each.stats
            }
            sources = {
                name: aged_source(each, ages.get(source.worker, 0.0) if source.worker else 0.0)
                for source in self._sources.values()
                for name, each in source.stats().items()
            }
            sinks = {
                name: sink.stats(elapsed) for name, sink in zip(self._sink_stages, self.sinks, strict=True)
            }
            return self._totals.stats(workers, self._frames, elapsed, sources, sinks)

    def pictures(self, seen: Mapping[str, int | None], width: int) -> dict[str, Picture]:
        """Returns the pictures that have arrived since the last call, and asks the workers for the next."""
        found: dict[str, Picture] = {}
        with self._lock:
            for name, serial in seen.items():
                if (
                    picture := self._page.picture(name, self._worker_of(name), width)
                ) and picture.serial != serial:
                    found[name] = picture
        return found

    def activity(self) -> Activity:
        """Returns what the workers have sent."""
        with self._lock:
            return self._page.activity()

    def read_on_node(self, file: SavedFile, offset: int, count: int) -> Future[bytes]:
        with self._lock:
            worker = next((each for each in self.workers if each.place == file.node), None)
            return self._page.read(worker, file, offset, count)


def _names_of(sources: Sequence[SourceRecord]) -> str:
    """Returns the first few names for a log message, and a count of the others."""
    names = ", ".join(repr(each.name) for each in sources[:_LOGGED_NAMES])
    others = len(sources) - _LOGGED_NAMES
    return f"{names} and {others} more" if others > 0 else names or "none"


def relay_logs(report: Report, prefix: str) -> None:
    """Logs a worker's records in this process, each with the logger that it was given to."""
    for name, level, message in report.logs:
        logging.getLogger(name).log(level, "%s%s", prefix, message)
