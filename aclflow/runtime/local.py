"""The executor that runs a graph in this process."""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, AsyncExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

import trio

from ..compiler import registry
from ..compiler.stages import Stage, reread_ports
from ..devices.tuning.tuner import Tuner
from ..graph.errors import (
    DeviceError,
    Error,
    GraphError,
    SinkError,
    printable,
    unknown_source,
    wrap_error,
    wrapping_errors,
)
from ..graph.joins import Merge, check_member, source_of
from ..graph.operations import Control, Input, Map, Read, Write
from ..graph.params import Param
from ..graph.protocols import Progress
from ..graph.stream import Node, Port, Stream
from ..graph.values import FrameInfo
from ..io.file_sinks import SharedSink, open_sink
from ..ir.operations import Compute, Network, feedback_ports
from ..observe.explain import StageReport, counted, explain, plan_of_run
from ..observe.latencies import percentiles
from ..observe.page.observed import Activity, Picture
from ..observe.page.tap import OWN_STAGES, Tap
from ..observe.plan import Plan
from ..observe.stats import Stats
from ..observe.trace import Trace
from ..plans.checked_graph import CheckedGraph
from ..plans.lookahead import Lookahead
from ..plans.placement import Placement, fallback_of
from ..system import deadlines
from ..system.caller_loop import CallerLoop
from ..system.waking import OneShot, result_of
from ..system.workers import Workers
from .admission import AdmissionQueue, Window
from .context import RunContext
from .executor import Executor, Options
from .failures import Failures
from .frame_pools import FramePools
from .host_pools import HostPools
from .inbox import Inbox
from .memory import Memory
from .records import Counters, SourceEntry, SourceState
from .results import Frame, ResultQueue
from .scheduler import Scheduler
from .sources.manager import SourceManager
from .sources.requests import Requests
from .stages.device import DeviceStage
from .stages.host import (
    ControlStage,
    FallbackStage,
    MapStage,
    RecurrentFallbackStage,
    ResultDownloadStage,
    SharedControlStage,
)
from .stages.sink import SinkStage, forwarding
from .stages.stage import StageTask

_log = logging.getLogger("aclflow")
_PATIENCE_SECONDS = 0.4  # for a source or a user's function to return, before its thread is left behind
_SINK_SECONDS = 0.6


class WorkerRole(NamedTuple):
    """Makes a run a part of a larger one, whose merge stays open until `let_end`.

    The `forwarded` sinks are not opened, and what they would be given comes with each result. `trace` gathers spans.
    """

    forwarded: Sequence[Node]
    trace: Trace | None


class Delivery(NamedTuple):
    """A result with its source, and with what each forwarded sink is to write of it, if anything."""

    frame: Frame
    entry: SourceEntry
    is_live: bool
    writes: list[FrameInfo | None]


class LocalExecutor(Executor):
    """Builds the parts of a run, runs its scheduler on a thread of its own, and takes the parts down again.

    With a `tap`, the run has pictures for the live page. A call of `apply` gives the `shared_sinks` of its graph.
    A worker process gives its `role`, and then also uses the methods at the end of the class.
    """

    def __init__(
        self,
        graph: CheckedGraph,
        options: Options,
        *,
        tap: Tap | None = None,
        shared_sinks: Mapping[Node, SharedSink] | None = None,
        role: WorkerRole | None = None,
    ) -> None:
        self.graph = tap.graph if tap else graph
        super().__init__(self.graph.params)
        self.tuner, self.counters = Tuner(options.tune, options.tuning_file), Counters()
        self._options, self._tap, self._shared_sinks = options, tap, shared_sinks
        self._inbox, self._compiler = Inbox(), Workers("compiler")
        self._background_compiler = Workers("background compiler")
        self._is_worker, self._forwarded = role is not None, role.forwarded if role else ()
        wanted: dict[Any, Stream] = {node: Stream(Port(node)) for node in self._forwarded}
        self._results = ResultQueue(self.graph.results | wanted, self._inbox, self.notifier)
        self.take = self._results.take
        self._requests = Requests(graph.inputs) if graph.inputs else None
        self._read = self._requests.read if self._requests else source_of(graph.origin)
        self._thread: threading.Thread | None = None
        self._cancel: Callable[[], object] | None = None
        self._is_stopping = self._stops_once_started = self._has_devices = False
        self._began = self._ended = 0.0
        # A run that fails or is stopped as it starts has only some of these.
        self._trace = role.trace if role else None
        self._memory: Memory | None = None
        self._context: RunContext | None = None
        self._stages: list[StageTask] = []
        self._sources: SourceManager | None = None
        self._scheduler: Scheduler | None = None

    # Starting.

    def start(self, caller: CallerLoop | None) -> None:
        self._thread = threading.Thread(
            target=self._serve, args=(caller,), name="aclflow scheduler", daemon=True
        )
        self._thread.start()

    def _serve(self, caller: CallerLoop | None) -> None:
        try:
            trio.run(self._main, caller)
        except BaseException as error:
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
            self.error = error if isinstance(error, Error) else wrap_error("the run failed", error, Error)
        self._ended, self._cancel = time.perf_counter(), None
        try:
            self._shut_down()
            if self.is_abandoned and self.closing_error not in (None, self.error):
                _log.error("%s", printable(self.closing_error))
        finally:
            self.started.set()
            self.finished.set()
            self.notifier.notify()

    async def _main(self, caller: CallerLoop | None) -> None:
        async with trio.open_nursery() as nursery, AsyncExitStack() as stack:
            stack.callback(self._inbox.pause)
            token = trio.lowlevel.current_trio_token()
            self._cancel = partial(token.run_sync_soon, nursery.cancel_scope.cancel)
            if self._is_stopping:
                return
            placement = await result_of(self._compiler.submit(self._open_devices))
            self._has_devices = True
            context = await result_of(
                self._compiler.submit(self._build, placement, caller or CallerLoop.current(), nursery)
            )
            for stage in self._stages:
                await stage.open()
            sources = self._sources = SourceManager(context, self._read, self.parameters, self._forget)
            sources.stays_open = self._is_worker
            scheduler = self._scheduler = Scheduler(
                context, sources, self._stages, self._results, self.parameters
            )
            for stage in self._stages:
                nursery.start_soon(stage.run)
                if isinstance(stage, SinkStage):
                    stage.on_written = scheduler.on_written
            for reader in sources.threads.listeners:
                with suppress(Exception):  # The reader tries again, and reports the failure as its own.
                    await result_of(self._compiler.submit(reader.open))
            self._began = time.perf_counter()
            sources.threads.start_added()
            self._inbox.open(scheduler.advance, partial(self._crash, nursery))
            self.is_ready = True
            self.started.set()
            if not self._stops_once_started:
                await scheduler.run()
                self.error = context.failures.error or sources.outcomes.error()
                if self.error is None:
                    for stage in self._stages:
                        await stage.complete()
                    self.error = context.failures.error
            nursery.cancel_scope.cancel()

    def _crash(self, nursery: trio.Nursery, error: Exception) -> None:
        self.error = wrap_error("the run failed", error, Error)
        nursery.cancel_scope.cancel()

    def _open_devices(self) -> Placement:
        options = self._options
        self.graph.check_files(options.trace)
        measures = options.memory_limit is None
        return Placement(
            self.graph.nodes, options.device, self.tuner, strict=options.strict, measures=measures
        )

    def _build(self, placement: Placement, caller: CallerLoop, nursery: trio.Nursery) -> RunContext:
        """Makes the context and the stages. It waits for drivers and models, so it runs on the compiler's thread."""
        graph, options = self.graph, self._options
        if options.trace is not None:
            with wrapping_errors("trace=", SinkError):
                self._trace = Trace(options.trace, options.trace_if_exists)
        is_limited = options.memory_limit is not None
        window = Window(options.depth, placement.device_of(None), graph.nodes, is_limited=is_limited)
        nodes = [node for node in graph.nodes if isinstance(node.operation, Compute | Network)]
        fallbacks = {
            node: why
            for node in nodes
            if (why := placement.reason_to_fall_back(node, self._callers(node, window)))
        }
        stages = graph.stages(
            {n: placement.device_of(n) for n in nodes if n not in fallbacks}, fuse=options.fuse
        )
        # A registered implementation may be native source, which takes no offsets into its buffers.
        packs = not any(registry.candidates(node.name, placement.device_of(node).kind) for node in nodes)
        memory = self._memory = Memory(
            placement, window, options.memory_limit, self._trace, packs_tensors=packs
        )
        # Frames are read into the memory of the first device that will want them.
        first = placement.device_of(next((stage.nodes[0] for stage in stages if stage.device), None))
        pools = HostPools(memory.open_or_hand_over(first), window, reserves=self._requests is None)
        context = self._context = RunContext(
            graph=graph,
            placement=placement,
            lookahead=Lookahead(stages, placement, graph.plans),
            inbox=self._inbox,
            window=window,
            admission=AdmissionQueue(window),
            failures=Failures(),
            memory=memory,
            pools=pools,
            frames=FramePools(memory, pools),
            counters=self.counters,
            caller=caller,
            compiler=self._compiler,
            background_compiler=self._background_compiler,
            nursery=nursery,
            trace=self._trace,
            is_cut_short=lambda: self._is_stopping or self._stops_once_started or self.error is not None,
        )
        reread = reread_ports(stages)
        tasks: dict[Stage, StageTask] = {}
        for stage in stages:
            tasks[stage] = task = self._task_for(stage, context, reread.get(stage, ()), fallbacks)
            self._stages.append(task)
            for upstream in stage.upstream:
                tasks[upstream].outputs.append(task)
        results = [stream._port for stream in graph.results.values()]
        if ports := [port for port in results if isinstance(port.node.operation, Read | Input)]:
            self._stages.append(ResultDownloadStage(context, len(stages), ports))
        return context

    def _callers(self, node: Node, window: Window) -> int:
        """Returns how many frames a network can run at once. A recurrent one runs one frame of each source."""
        sources = len(self.graph.source_names) if feedback_ports([node]) else 0
        return min(window.most, sources or window.most)

    def _task_for(
        self, stage: Stage, context: RunContext, reread: Collection[Port], fallbacks: Mapping[Node, str]
    ) -> StageTask:
        node, number = stage.nodes[0], len(self._stages)
        if isinstance(node.operation, Control):
            control = SharedControlStage if node.operation.is_shared else ControlStage
            return control(stage, context, number, node.operation)
        if isinstance(node.operation, Map):
            return MapStage(stage, context, number, node.operation)
        if isinstance(node.operation, Write) and node in self._forwarded:
            return ControlStage(stage, context, number, forwarding(node.operation))
        if isinstance(node.operation, Write):
            shared = (self._shared_sinks or {}).get(node)
            factory = shared.open if shared else partial(open_sink, node.operation)
            return SinkStage(stage, context, number, node.operation, factory)
        if node in fallbacks and (fallback := fallback_of(node)):
            kind = RecurrentFallbackStage if feedback_ports([node]) else FallbackStage
            return kind(
                stage, context, number, fallback, fallbacks[node], self._callers(node, context.window)
            )
        return DeviceStage(stage, context, number, reread)

    def _forget(self, source: SourceState) -> None:
        sources = self._running()[0]
        if sources.is_merge or not sources.is_spent:  # Otherwise the run is ending, which frees everything.
            for stage in self._stages:
                stage.forget(source)

    # Ending.

    def stop(self, *, once_started: bool = False) -> None:
        if self.is_inherited:
            return
        self._stops_once_started |= once_started
        if once_started and not self.started.done():
            return
        self._is_stopping = True
        if (cancel := self._cancel) is not None:
            with suppress(trio.RunFinishedError):
                cancel()

    def _shut_down(self) -> None:
        began = deadlines.clock.now()
        self._inbox.close()
        if self._requests is not None:
            self._requests.close(self.error)
        self.tuner.stop()
        if self._sources is not None:
            self._sources.threads.stop_all()
        # Opening devices touches no file and can take seconds, so it may be left behind.
        self._compiler.close(None if self._has_devices else began + _PATIENCE_SECONDS)
        self._background_compiler.close()
        for stage in self._stages:
            stage.stop()
        if self._context is not None:
            self._context.caller.cancel()
        # A compiler may have used up the time.
        began = max(began, deadlines.clock.now() - _PATIENCE_SECONDS / 2)
        for stage in self._stages:
            if isinstance(stage, SinkStage):
                self._attempt(stage.stage.name, Error, stage.interrupt, began + _SINK_SECONDS)
        for stage in self._stages:
            seconds = _SINK_SECONDS if isinstance(stage, SinkStage) else _PATIENCE_SECONDS
            self._attempt(stage.stage.name, Error, stage.close, began + seconds)
        if self._shared_sinks is None:  # The next call of `apply` must not have to load its model again.
            for fallback in filter(None, map(fallback_of, self.graph.nodes)):
                fallback.stop()
        if self._scheduler is not None:
            self._scheduler.close()
        if self._memory is not None:
            self._memory.allocator.close()
            for backend, device in self._memory.devices.items():
                self._attempt(backend.name, DeviceError, device.close)
        if self._trace is not None:
            if self.is_ready:
                is_cut_short = self._running()[2].is_cut_short
                self._attempt("trace=", SinkError, self._trace.write, began + _SINK_SECONDS, is_cut_short)
            self._attempt("trace=", SinkError, self._trace.close)
        if self._sources is not None:
            self._sources.close(began + _PATIENCE_SECONDS)
        self._inbox.discard()

    def _attempt(self, place: str, kind: type[Error], step: Callable[..., None], *args: object) -> None:
        try:
            step(*args)
        except Exception as error:
            self.closing_error = self.closing_error or wrap_error(place, error, kind)

    def join(self) -> None:
        if self._thread is None or self._thread.ident is None:
            return
        self.finished.block()  # An interrupted `join` takes the thread for ended from then on.
        self._thread.join()
        self._results.ready.clear()
        if self._scheduler is not None:
            self._scheduler.release()
        for stage in self._stages:
            stage.release()
        if self._context is not None:
            self._context.pools.close()
            self._context.frames.close()
        if self._tap is not None:
            self._tap.clear()

    # What the caller does meanwhile.

    def has_results(self) -> bool:
        return bool(self._results.ready)

    def discard_results(self) -> None:
        self._inbox.call(self._results.discard)

    @property
    def takes_inputs(self) -> bool:
        return self._requests is not None

    def submit(
        self, params: Mapping[Param, Any], inputs: Mapping[str, Any]
    ) -> AbstractContextManager[OneShot]:
        if self._requests is None:
            raise GraphError(
                f"this graph reads from {self.graph.origin}; build it on n.input(name) to submit"
            )
        checked = self.parameters.checked(params) if params else {}
        return self._requests.submitted({param: each.value for param, each in checked.items()}, inputs)

    def set(self, values: Mapping[Param, Any], source: str | None) -> None:
        if source is not None and self.is_ready:
            return self._inbox.call(self._running()[0].set, values, source)
        if source is not None and source not in (names := self.graph.source_names):
            raise unknown_source(source, names)
        return self.parameters.set(values, source)

    def _merge(self, action: str) -> Merge:
        if not isinstance(self._read, Merge):
            raise GraphError(
                f"this graph reads from {self.graph.origin}; build it on n.merge({{name: source}}) to {action}"
            )
        return self._read

    def add_source(self, name: str, source: Any, values: Mapping[Param, Any]) -> None:
        streams = check_member(name, source, self._merge("add sources").width)
        self.graph.check_files(self._options.trace, {name: streams[0]._origin})
        sources = self._running()[0]

        def add() -> None:  # No frame is admitted between the two steps.
            sources.add(name, streams)
            if values:
                sources.set(values, name)

        self._inbox.call(add)

    def remove_source(self, name: str) -> None:
        self._merge("remove sources")
        self._inbox.call(self._running()[0].remove, name)

    def _running(self) -> tuple[SourceManager, Scheduler, RunContext]:
        assert self._sources is not None and self._scheduler is not None and self._context is not None
        return self._sources, self._scheduler, self._context

    def _shown_stages(self) -> list[StageTask]:
        """Returns the user's stages, without those that the run adds for itself."""
        return [each for each in self._stages if each.stage.nodes and each.stage.name not in OWN_STAGES]

    def stats(self) -> Stats:
        """Reads the scheduler's counts without waiting for it, so that a signal handler may ask too."""
        sources, scheduler, context = self._running()
        now = self._ended or time.perf_counter()
        elapsed, (recent, histogram) = now - self._began, scheduler.latencies.read(now)
        stages = {each: each.stats(now, elapsed) for each in self._shown_stages()}
        waits, unresponsive = (
            scheduler.waits(now, stages),
            0.0 if self._ended else scheduler.unresponsive(now),
        )
        return Stats(
            self._results.frames,
            context.admission.dropped,
            elapsed,
            percentiles([recent]),
            {
                name: each.stats(now, waits.of(each), unresponsive)
                for name, each in sources.registry.listed.copy().items()
            },
            {task.stage.name: each for task, each in stages.items()},
            {backend.name: device.stats() for backend, device in context.memory.devices.copy().items()},
            scheduler.input_waiting,
            self._results.waited(now),
            histogram,
            unresponsive,
            recent,
        )

    def _reports(self) -> list[StageReport]:
        return [each.report() for each in self._shown_stages()]

    def plan(self) -> Plan:
        return plan_of_run(self.graph, self._running()[0].registry.listed.copy(), self._reports())

    def explain(self, *, kernels: bool) -> str:
        context = self._running()[2]
        frames = counted(context.window.capacity, "frame")
        heading = f"{self._read.label}: from {self.graph.origin}, up to {frames} in flight"
        return explain([heading, *context.placement.handovers], self._reports(), kernels=kernels)

    def placement(self) -> dict[str, str | None]:
        sources, _, context = self._running()
        running, listed = sources.registry.in_use.copy(), sources.registry.listed.copy()
        device = context.placement.device_of(None).name
        return {
            name: None if running[name].status.state == "waiting" else device
            for name in sorted(running.keys() & listed.keys())
        }

    def pictures(self, seen: Mapping[str, int | None], width: int) -> Mapping[str, Picture]:
        assert self._tap is not None
        sources = self._running()[0].registry.listed.copy()
        self._tap.retain(sources)
        return self._tap.pictures({name: seen[name] for name in seen if name in sources}, width)

    def activity(self) -> Activity:
        assert self._tap is not None
        return self._tap.activity(self._running()[0].registry.listed.copy())

    # What a worker process does besides.

    def start_source(self, name: str, streams: Sequence[Stream], resume_at: Progress | None) -> SourceEntry:
        """Adds a source that has been checked, and returns the entry by which its results and its end are known."""
        return self._inbox.call(self._running()[0].add, name, streams, resume_at)

    def hold_source(self, entry: SourceEntry, is_held: bool) -> None:
        if is_held or entry.is_held:
            self._inbox.call(self._running()[0].hold, entry, is_held)

    @property
    def has_ended(self) -> bool:
        """Whether the run takes no more sources, although it may still be finishing its files."""
        return self._inbox.is_closed or self._running()[2].failures.error is not None

    def take_delivery(self) -> Delivery | None:
        """Returns the next result as `take` does, with its source. Only one thread may take results in this way."""
        if not self._results.ready:
            return None
        source, frame = self._results.ready[0][1], self.take()
        assert frame is not None
        results: dict[Any, Any] = frame._results
        frame._specs = {name: spec for name, spec in frame._specs.items() if spec and spec.format}
        return Delivery(frame, source.entry, source.queue.is_live, list(map(results.pop, self._forwarded)))

    @property
    def ended_sources(self) -> deque[SourceEntry]:
        """The sources whose last result has been taken. `notifier` is notified of each, and the worker removes it."""
        return self._running()[0].ended

    def stage_name(self, node: Node) -> str:
        return next(each.stage.name for each in self._stages if node in each.stage.nodes)

    def let_end(self) -> None:
        """Has the run end by itself once its sources have, and discards any further results."""
        self._inbox.call(self._running()[0].let_end)
        self.discard_results()
