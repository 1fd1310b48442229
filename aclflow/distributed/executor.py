"""The executor that shares a merge's sources among workers, and the interface of the pools that provide them."""

from __future__ import annotations

import logging
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, NoReturn

import trio

from ..graph.errors import Error, GraphError, SinkError, printable, wrap_error, wrapping_errors
from ..graph.joins import Merge, source_of
from ..graph.operations import Control, Write
from ..graph.params import Param
from ..graph.stream import Node
from ..io.saved_file import SavedFile
from ..observe.page.observed import Activity, Picture
from ..observe.page.tap import Tap
from ..observe.plan import Plan
from ..observe.stats import Stats
from ..observe.trace import KEPT_SPANS, Trace
from ..runtime.executor import Executor, Options
from ..system import deadlines
from ..system.caller_loop import CallerLoop
from .coordinator import Coordinator
from .messages import Explanation, Job, WorkerGraph

_log = logging.getLogger("aclflow")
_TICK_SECONDS, _SINK_SECONDS = 0.1, 0.6


class WorkerPool(ABC):
    """Starts workers, carries the messages between them and the coordinator, and replaces those that are lost.

    `keeps_places` is as for the `Assigner`, and `least_backlog` as for the `Coordinator`. If the pool `is_remote`, its
    workers have disks of their own.
    """

    keeps_places: bool
    least_backlog: int
    is_remote = False

    @abstractmethod
    def pack_source(self, name: str, source: Any, width: int) -> tuple[Node, bytes]:
        """Returns a source's node and its pickled streams, or raises `GraphError` if no worker can read it."""

    @abstractmethod
    def start(self, coordinator: Coordinator, job: Job) -> None:
        """Starts the workers and returns. The pool later calls the coordinator's `begin`, or its `fail`."""

    def grow(self, sources: int) -> str | None:
        """Starts one more worker if this many sources need it, and returns its place."""
        return None

    @abstractmethod
    def stop(self, *, has_completed: bool, has_files: bool) -> None:
        """Tells the workers to end. They are given longer if each `has_files` of its own to finish."""

    @abstractmethod
    def join(self) -> None:
        """Waits for the workers, and ends those that take too long."""


class DistributedExecutor(Executor):
    """Runs a graph on the workers of a pool.

    `built` is the caller's copy of the graph, and `build` is the pickled function that makes a worker's. A thread
    of its own opens the caller's sinks, starts the pool, and takes both down again when the run is over.
    """

    has_sources_before_start = True

    def __init__(
        self, pool: WorkerPool, built: WorkerGraph, build: bytes, options: Options, *, is_watched: bool
    ) -> None:
        graph, picture, forwarded, counts = built
        for each in graph.nodes:
            if isinstance(each.operation, Control) and each.operation.is_shared:
                raise GraphError(
                    "the sources are in several processes, so it can only go straight to n.write_video; "
                    "draw on the cameras before it, and leave it out of the results, or else use one process"
                )._at(each)
        # No frame passes this tap. It knows the page's params, and measures the disks of this machine.
        writers = forwarded if pool.is_remote else None
        self._tap = Tap(graph, picture, counts, writers=writers) if is_watched else None
        super().__init__((self._tap.graph if self._tap else graph).params)
        assert isinstance(graph.origin.operation, Merge)
        self._pool, self._graph, self._width, self._options = (
            pool,
            graph,
            graph.origin.operation.width,
            options,
        )
        spans = KEPT_SPANS if options.trace else 0
        self._job = Job(build, replace(options, trace=None), is_watched, spans, is_remote=pool.is_remote)
        self._has_files = bool(spans) or any(
            isinstance(n.operation, Write) and n not in forwarded for n in graph.nodes
        )
        self.coordinator = Coordinator(
            self.parameters,
            forwarded,
            self.notifier,
            keeps_places=pool.keeps_places,
            least_backlog=pool.least_backlog,
            is_remote=pool.is_remote,
        )
        self.take = self.coordinator.take
        self._thread: threading.Thread | None = None
        self._trace: Trace | None = None
        self._stops_once_started = False
        self._began = self._ended = 0.0

    def start(self, caller: CallerLoop | None) -> None:
        job = replace(self._job, uses_asyncio=caller is not None and caller.is_asyncio)
        self._thread = threading.Thread(
            target=self._serve, args=(job,), name="aclflow coordinator", daemon=True
        )
        self._thread.start()

    def _serve(self, job: Job) -> None:
        coordinator = self.coordinator
        try:
            self._open_files()
            if not coordinator.is_stopping:
                self._pool.start(coordinator, job)
                self._supervise()
        except BaseException as error:
            coordinator.fail(
                error if isinstance(error, Error) else wrap_error("the run failed", error, Error)
            )
        self._ended = time.perf_counter()
        try:
            self._shut_down()
            if self.is_abandoned and self.closing_error not in (None, self.error):
                _log.error("%s", printable(self.closing_error))
        finally:
            self.started.set()
            self.finished.set()
            self.notifier.notify()

    def _open_files(self) -> None:
        options = self._options
        self._graph.check_files(options.trace)
        if options.trace is not None:
            with wrapping_errors("trace=", SinkError):
                self._trace = Trace(options.trace, options.trace_if_exists)
        for sink in self.coordinator.sinks:
            trio.run(sink.writer.open)

    def _supervise(self) -> None:
        coordinator = self.coordinator

        def is_ending() -> bool:
            return coordinator.is_stopping or coordinator.is_over()

        while not (coordinator.has_begun or is_ending()):
            coordinator.changes.block_for(lambda: coordinator.has_begun or is_ending(), _TICK_SECONDS)
        if coordinator.has_begun:
            self._began, self.is_ready = time.perf_counter(), True
            self.started.set()
            coordinator.is_stopping |= self._stops_once_started
        while not is_ending():
            coordinator.changes.block_for(is_ending, _TICK_SECONDS)
            coordinator.tick(time.perf_counter())
        if not coordinator.is_cut_short() and (error := coordinator.outcomes.error()):
            coordinator.fail(error)

    def _shut_down(self) -> None:
        coordinator, sinks = self.coordinator, self.coordinator.sinks
        self._pool.stop(has_completed=not coordinator.is_cut_short(), has_files=self._has_files)
        for sink in sinks:
            if not coordinator.is_cut_short():
                trio.run(sink.writer.finish)
        self.error, deadline = coordinator.error, deadlines.clock.now() + _SINK_SECONDS
        coordinator.is_stopping |= self.error is not None
        for sink in sinks:
            sink.writer.stop()
        for sink in sinks:
            self._attempt(sink.writer.interrupt, deadline)
        for sink in sinks:
            self._attempt(sink.writer.close, deadline, sink.queued)
        self._pool.join()
        self.closing_error = self.closing_error or coordinator.closing_error
        if self._trace is not None:
            if self.is_ready:
                self._trace.spans += sorted(coordinator.spans, key=lambda span: span.ended)
                self._attempt(self._trace.write, deadline, coordinator.is_cut_short)
            self._attempt(self._trace.close)
        coordinator.spans = []

    def _attempt(self, step: Callable[..., None], *args: object) -> None:
        try:
            step(*args)
        except Exception as error:
            self.closing_error = self.closing_error or wrap_error("trace=", error, SinkError)

    def stop(self, *, once_started: bool = False) -> None:
        if self.is_inherited:
            return
        self._stops_once_started |= once_started
        if self.started.done() or not once_started:
            self.coordinator.is_stopping = True
            self.coordinator.changes.notify()

    def join(self) -> None:
        if self._thread is not None and self._thread.ident is not None:
            self.finished.block()  # An interrupted `join` takes the thread for ended from then on.
            self._thread.join()
            self.coordinator.ready.clear()
            if self._tap is not None:
                self._tap.clear()

    def has_results(self) -> bool:
        return bool(self.coordinator.ready)

    def discard_results(self) -> None:
        self.coordinator.discard_results()

    def submit(self, params: Mapping[Param, Any], inputs: Mapping[str, Any]) -> NoReturn:
        raise GraphError(f"this graph reads from {self._graph.origin}; build it on n.input(name) to submit")

    def set(self, values: Mapping[Param, Any], source: str | None) -> None:
        self.coordinator.set(values, source)

    def add_source(self, name: str, source: Any, values: Mapping[Param, Any]) -> None:
        node, packed = self._pool.pack_source(name, source, self._width)
        self._graph.check_files(self._options.trace, {name: node})
        self.coordinator.add_source(
            name, self._graph.as_read(source_of(node)), packed, self._pool.grow, values
        )

    def add_checked_sources(self, sources: Mapping[str, Any]) -> None:
        """Adds the sources of the graph's own merge, whose files the graph has checked already."""
        for name, source in sources.items():
            node, packed = self._pool.pack_source(name, source, self._width)
            self.coordinator.add_source(
                name, self._graph.as_read(source_of(node)), packed, self._pool.grow, {}
            )

    def remove_source(self, name: str) -> None:
        self.coordinator.remove_source(name)

    def stats(self) -> Stats:
        now = self._ended or time.perf_counter()
        return self.coordinator.stats(now - self._began, now)

    def _explanation(self) -> Explanation:
        assert self.coordinator.explanation is not None
        return self.coordinator.explanation

    def plan(self) -> Plan:
        return replace(self._explanation().plan, sources=tuple(self.coordinator.source_names()))

    def explain(self, *, kernels: bool) -> str:
        return self._explanation().with_kernels if kernels else self._explanation().text

    def placement(self) -> dict[str, str | None]:
        return self.coordinator.placement()

    def pictures(self, seen: Mapping[str, int | None], width: int) -> Mapping[str, Picture]:
        from ..observe.page.jpeg import shrunk

        found = self.coordinator.pictures(seen, width)  # Some were made for another viewer, or for none.
        return {name: each._replace(jpeg=shrunk(each.jpeg, width)) for name, each in found.items()}

    def activity(self) -> Activity:
        assert self._tap is not None
        own, sent = self._tap.activity(()), self.coordinator.activity()
        return sent._replace(disks=[*own.disks, *sent.disks], has_events=own.has_events)

    def read_on_node(self, file: SavedFile, offset: int, count: int) -> Future[bytes]:
        return self.coordinator.read_on_node(file, offset, count)
