"""The worker: a local run on a merge, whose sources the coordinator gives and takes away."""

from __future__ import annotations

import logging
import pickle
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ..devices import catalog
from ..graph.errors import Error, GraphError, NodeError, SourceError, brief, wrap_error
from ..observe.page.tap import Tap
from ..observe.trace import Trace
from ..runtime.local import Delivery, LocalExecutor, WorkerRole
from ..runtime.records import SourceEntry
from ..system.caller_loop import CallerLoop
from ..system.cores import usable_cores
from .messages import Amount, Commands, CounterValues, Ending, Explanation, Job, Opened, Report, Result, Start
from .serialization import pack_error
from .watching import PageSender

_STATS_SECONDS, _PLAN_SECONDS = 0.25, 1.0
_KEPT_LOGS = 256


class _LogRelay(logging.Handler):
    """Keeps log records until a report takes them to the caller."""

    def __init__(self) -> None:
        super().__init__()
        self.records: deque[tuple[str, int, str]] = deque(maxlen=_KEPT_LOGS)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.records.append((record.name, record.levelno, self.format(record)))
        except Exception:
            self.handleError(record)


class Worker:
    """Runs a share of a graph's sources, whether in a process of this machine or in a Ray actor.

    One thread may call `apply` while another waits in `report`. Results leave the run only as credit allows, so
    a caller that takes none slows the sources as in a local run. `log_handler` is for its host to install.
    """

    def __init__(self) -> None:
        self.log_handler = _LogRelay()
        self._lock = threading.Lock()
        self._entries: dict[int, SourceEntry] = {}
        self._serials: dict[SourceEntry, int] = {}
        self._unstarted: list[Ending] = []
        self._credit, self._sent_frames, self._sent_bytes = Amount(), 0, 0
        self._without_results: set[int] = set()
        self._wants_values, self._has_reported_end, self._is_interrupted = True, False, False
        self._stats_at = self._plan_at = 0.0
        self._explained = ""
        self._page: PageSender | None = None

    def open(self, job: Job) -> Opened:
        """Builds the graph and opens its devices and sinks."""
        options, self._job, self._trace = job.options, job, Trace(None) if job.spans else None
        try:
            graph, picture, forwarded, counts = pickle.loads(job.build)()
            writers = [each for each in graph.nodes if job.is_remote and each not in forwarded]
            tap = Tap(graph, picture, counts, writers=writers) if job.is_watched else None
            self._executor = LocalExecutor(graph, options, tap=tap, role=WorkerRole(forwarded, self._trace))
            self._executor.start(_start_asyncio() if job.uses_asyncio else None)
            self._executor.started.block()
            if not self._executor.is_ready:
                raise self._executor.error or GraphError("the run did not start")
            backend = catalog.resolve(options.device)
        except Exception as error:
            failure = error if isinstance(error, Error) else wrap_error("the pipeline", error, NodeError)
            return Opened(Report(error=pack_error(failure), logs=self._take_logs()))
        # A counter's key has a node, which goes by its place in the graph between workers.
        self._nodes, self._places = graph.nodes, {node: place for place, node in enumerate(graph.nodes)}
        peers = catalog.inventory() if backend.is_gpu and job.uses_all_gpus else []
        others = [
            e.name for e in peers if e.rank == backend.rank and not e.problem and e.name != backend.name
        ]
        stages = list(map(self._executor.stage_name, forwarded))
        report = self._describe(Report())
        self._page = PageSender(tap, self._executor.notifier.notify) if tap else None
        return Opened(report, backend.name, usable_cores(), others, stages)

    # Commands.

    def apply(self, commands: Commands) -> None:
        executor = self._executor
        with self._lock:
            self._credit, self._wants_values = commands.credit, commands.wants_values
            for serial in commands.stop:
                self._stop(serial)
            if commands.assignments is not None:
                executor.parameters.restore(commands.assignments)
            for start in commands.start:
                self._start(start)
            for serial, entry in self._entries.items():
                executor.hold_source(entry, serial in commands.held)
            if self._page is not None:
                self._page.apply(commands, self._source_names)
        if self._has_news():
            executor.notifier.notify()

    def _start(self, start: Start) -> None:
        for name, values in start.counters.items():
            for key, value in values.items():
                place, state = key  # type: ignore[misc]
                self._executor.counters.advance((self._nodes[place], state), name, value)  # type: ignore[has-type]
        try:
            entry = self._executor.start_source(start.name, pickle.loads(start.packed), start.resume_at)
        except Exception as error:
            if not self._executor.has_ended:  # Otherwise the run's own error is on its way.
                failure = wrap_error(f"the source {brief(start.name)} cannot be started", error, SourceError)
                self._unstarted.append(Ending(start.serial, pack_error(failure), is_live=False))
            return
        self._entries[start.serial], self._serials[entry] = entry, start.serial
        self._without_results.add(start.serial)

    def _stop(self, serial: int) -> None:
        if (entry := self._entries.pop(serial, None)) is not None:
            del self._serials[entry]
            self._without_results.discard(serial)
            if self._page is not None:
                self._page.forget(_names_in(entry))
            with suppress(GraphError):  # It is one of many that have ended, and is no longer listed.
                self._executor.remove_source(str(entry.name))

    def _source_names(self) -> set[str]:
        return {name for entry in self._entries.values() for name in _names_in(entry)}

    # Reports.

    @property
    def has_credit(self) -> bool:
        return self._sent_frames < self._credit.frames and self._sent_bytes < self._credit.nbytes

    def _has_news(self) -> bool:
        executor = self._executor
        if (
            self._is_interrupted
            or executor.ended_sources
            or self._unstarted
            or (self._page and self._page.has_news)
        ):
            return True
        if executor.has_results():
            return self.has_credit
        return executor.finished.done() and not self._has_reported_end

    def interrupt(self) -> None:
        """Makes `report` return without waiting, from now on."""
        self._is_interrupted = True
        self._executor.notifier.notify()

    def report(self, patience: float, linger: float = 0.0) -> Report:
        """Waits up to `patience` seconds for news, and returns it. Results go on gathering for `linger` seconds."""
        executor, report, leaves_at = self._executor, Report(), time.monotonic() + linger
        executor.notifier.block_for(self._has_news, patience)
        while True:
            with self._lock:
                self._gather(report)
            left = leaves_at - time.monotonic()
            if left <= 0 or not self.has_credit or report.endings or self._has_reported_end:
                break
            if self._page and self._page.has_news:
                break
            executor.notifier.block_for(self._has_news, left)
        with self._lock:
            return self._describe(report)

    def _gather(self, report: Report) -> None:
        executor, with_results = self._executor, set()
        while self.has_credit and (delivery := executor.take_delivery()):
            if (serial := self._serials.get(delivery.entry)) is not None:
                report.results.append(self._result(serial, delivery))
                with_results.add(serial)
        if with_results & self._without_results or executor.ended_sources:  # There may be new kernels.
            self._without_results -= with_results
            self._stats_at = self._plan_at = 0.0
        for serial in with_results:
            if counters := self._counters_of(self._entries[serial]):
                report.counters[serial] = counters
        if executor.ended_sources:
            ended = [executor.ended_sources.popleft() for _ in range(len(executor.ended_sources))]
            self._add_stats(report)
            if self._page is not None:
                self._page.add_activity(report, self._source_names())
            for entry in ended:
                if (serial := self._serials.get(entry)) is not None:
                    if self._page is not None:
                        self._page.add_last(report, _names_in(entry), is_camera=entry.is_live)
                    report.endings.append(Ending(serial, pack_error(entry.error), entry.is_live))
                    self._stop(serial)
        report.endings, self._unstarted = report.endings + self._unstarted, []
        if executor.finished.done() and not executor.has_results() and not self._has_reported_end:
            report.error, self._has_reported_end = pack_error(executor.error or executor.closing_error), True

    def _result(self, serial: int, delivery: Delivery) -> Result:
        frame, nbytes = delivery.frame if self._wants_values else delivery.frame._without_results(), 0
        values: list[Any] = [each.data for info in delivery.writes if info for each in info.inputs if each]
        for value in *frame.values(), *values:
            nbytes += len(value) if type(value) is bytes else getattr(value, "nbytes", 0)
        self._sent_frames, self._sent_bytes = self._sent_frames + 1, self._sent_bytes + nbytes
        return Result(serial, frame, delivery.writes, nbytes, delivery.is_live)

    def _counters_of(self, entry: SourceEntry) -> CounterValues:
        counters: dict[str, Any] = {}
        for source in entry.sources or ():
            values: dict[Any, int] = self._executor.counters.of(source.name)
            if values:
                counters[source.name] = {(self._places[key[0]], key[1]): each for key, each in values.items()}
        return counters

    def _add_stats(self, report: Report) -> None:
        stats, self._stats_at = self._executor.stats(), time.monotonic() + _STATS_SECONDS
        report.stats = replace(stats, sources={})
        for serial, entry in self._entries.items():
            names = (source.name for source in entry.sources or ())
            report.sources[serial] = {name: stats.sources[name] for name in names if name in stats.sources}

    def _describe(self, report: Report) -> Report:
        executor, now = self._executor, time.monotonic()
        if now > self._stats_at:
            self._add_stats(report)
        if now > self._plan_at and (self._entries or report.endings or not self._explained):
            self._plan_at = now + _PLAN_SECONDS
            if (text := executor.explain(kernels=False)) != self._explained:
                report.explanation = Explanation(executor.plan(), text, executor.explain(kernels=True))
            self._explained = text
        if self._page is not None:
            self._page.describe(report, self._source_names)
        report.logs = self._take_logs()
        return report

    def _take_logs(self) -> list[tuple[str, int, str]]:
        records = self.log_handler.records
        return [records.popleft() for _ in range(len(records))]

    def close(self, *, has_completed: bool) -> Report:
        """Ends the run and finishes its files. The report's error is what went wrong in doing so."""
        executor, report = self._executor, Report(is_last=True)
        self._add_stats(report)
        if has_completed:
            for serial in list(self._entries):  # These were removed just as the run ended.
                self._stop(serial)
            executor.let_end()
            executor.finished.block()
        if self._page is not None:
            self._page.close()
        executor.close()
        if self._page is not None:
            self._page.add_activity(report, ())
        report.error = pack_error((has_completed and executor.error) or executor.closing_error)
        report.spans = list(self._trace.spans)[-self._job.spans :] if self._trace else ()
        report.logs = self._take_logs()
        return report


def _names_in(entry: SourceEntry) -> list[str]:
    return [source.name for source in entry.sources or ()]


def _start_asyncio() -> CallerLoop:
    """Starts an asyncio loop on a thread of its own, which lasts as long as the process."""
    import asyncio

    async def current() -> CallerLoop:
        return CallerLoop.current()

    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="aclflow asyncio", daemon=True).start()
    return asyncio.run_coroutine_threadsafe(current(), loop).result()
