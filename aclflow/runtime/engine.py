"""One run from start to end, on a trio thread of its own."""

from __future__ import annotations

import atexit
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

import trio

from ..compiler.stages import Stage
from ..devices import catalog
from ..devices.backend import Backend
from ..devices.workers import Workers
from ..graph.errors import DeviceError, Error, SinkError, blame
from ..graph.operations import Compute, Control, Function, Network, Sink, Source
from .admission.entrance import Entrance
from .admission.requests import Requests
from .admission.roster import Roster
from .blueprint import Blueprint
from .caller import CallerLoop
from .depth import default_depth
from .options import Options
from .outbox import Outbox
from .parameters import Parameters
from .placement import is_movable
from .reports.explain import explain, kernel_sources
from .reports.plan import Plan
from .reports.planning import plan_of_run
from .reports.trace import Trace
from .reports.traced import SlotWatcher, TracedWorkers
from .session import Session
from .stages.device import DeviceStage
from .stages.fallback import FallbackStage, reason_to_fall_back
from .stages.host import ControlStage, FunctionStage
from .stages.network import NetworkStage
from .stages.queueing import QueueingStage
from .stages.sink import SinkStage
from .stages.stage import StageTask
from .stats import Latency, Stats
from .waking import result_of

_PATIENCE_SECONDS = 0.4  # for a source or a user's function to return, before its thread is left behind


class Engine:
    """`started` ends once the devices are open, and `finished` once files are closed and threads ended."""

    session: Session
    roster: Roster
    entrance: Entrance
    outbox: Outbox

    def __init__(
        self, blueprint: Blueprint, options: Options, parameters: Parameters, caller: CallerLoop | None
    ):
        self.started: Future[None] = Future()
        self.finished: Future[None] = Future()
        self.error: Error | None = None  # what ended the stream
        self.closing_error: Error | None = None  # what went wrong in finishing files
        self.requests = Requests(blueprint.inputs) if blueprint.inputs else None
        self._blueprint, self._options, self._parameters, self._caller = (
            blueprint,
            options,
            parameters,
            caller,
        )
        trace = self._trace = Trace(options.trace) if options.trace else None
        self._builder = TracedWorkers(trace, "prepare", "builder") if trace else Workers("builder")
        self._tasks: list[StageTask] = []
        self._cancel: Callable[[], object] | None = None
        self._stopping = self.assembled = False
        self._began = self._ended = 0.0
        self._thread = threading.Thread(target=self._serve, name="aclflow engine", daemon=True)

    def start(self) -> None:
        atexit.register(self.close)
        self._thread.start()

    def stop(self) -> None:
        self._stopping = True
        if self._cancel is not None:
            with suppress(trio.RunFinishedError):
                self._cancel()

    def close(self) -> None:
        """Stop, wait for the end, and give back the run's memory."""
        self.stop()
        self._thread.join()
        atexit.unregister(self.close)
        if self.assembled:
            self.outbox.drain(count=False)
            for task in self._tasks:
                if isinstance(task, DeviceStage):
                    task.release()
            for device in self.session.devices.values():
                device.release()

    def _serve(self) -> None:
        try:
            trio.run(self._main)
        except BaseException as error:
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
            self.error = blame("the run failed", error, Error) if not isinstance(error, Error) else error
        self._ended = time.perf_counter()
        try:
            self._wind_down()
        finally:
            if not self.started.done():
                self.started.set_result(None)
            self.finished.set_result(None)
            if self.assembled:
                self.outbox.bell.ring()

    async def _main(self) -> None:
        async with trio.open_nursery() as nursery:
            token = trio.lowlevel.current_trio_token()
            self._cancel = partial(token.run_sync_soon, nursery.cancel_scope.cancel)
            if self._stopping:
                return
            await result_of(self._builder.submit(self._assemble, self._caller or CallerLoop.current()))
            self.assembled, self._began = True, time.perf_counter()
            nursery.start_soon(self.entrance.run)
            for task in self._tasks:
                nursery.start_soon(task.run)
            await result_of(self._builder.submit(self.roster.start))
            self.started.set_result(None)
            self.error = await self.outbox.run() or self.roster.error()
            self.session.complete = self.error is None
            nursery.cancel_scope.cancel()

    def _assemble(self, caller: CallerLoop) -> None:
        blueprint, options = self._blueprint, self._options
        blueprint.check_files(options.trace)
        backends: dict[str | None, Backend] = {None: catalog.resolve(options.device)}
        for node in blueprint.nodes:
            if node.device not in backends:
                try:
                    backends[node.device] = catalog.resolve(node.device or "auto")
                except Error as error:
                    raise error._at(node) from None
        source = self.requests.source if self.requests else blueprint.origin.operation
        assert isinstance(source, Source)
        depth = options.depth or default_depth(blueprint, source, backends[None])
        session = self.session = Session(blueprint, options, depth, caller, self._builder, self._trace)
        by_name = {backend.name: backend for backend in backends.values()}
        homes = {n: backends[n.device] for n in blueprint.nodes if isinstance(n.operation, Compute | Network)}
        reasons = {
            node: why for node, home in homes.items() if (why := reason_to_fall_back(node, home, session))
        }
        stages = blueprint.stages({n: homes[n] for n in homes if n not in reasons}, fuse=options.fuse)
        # Frames are read into the memory of the first device that will want them.
        first = next((by_name[stage.device] for stage in stages if stage.device), backends[None])
        try:
            intake_device = session.use(first)
        except Exception as error:
            raise blame(first.name, error, DeviceError) from error
        tasks: dict[Stage, StageTask] = {}
        for stage in stages:
            match stage.nodes[0].operation:
                case Control() as control:
                    tasks[stage] = ControlStage(stage, session, control)
                case Function() as function:
                    tasks[stage] = FunctionStage(stage, session, function, intake_device)
                case Sink() as sink:
                    tasks[stage] = (QueueingStage if sink.queues else SinkStage)(stage, session, sink)
                case Network() if stage.device is None:
                    tasks[stage] = FallbackStage(stage, session, reasons[stage.nodes[0]])
                case Network():
                    tasks[stage] = NetworkStage(stage, session, by_name[str(stage.device)])
                case _:
                    tasks[stage] = fused = DeviceStage(stage, session, by_name[str(stage.device)])
                    fused.is_movable = is_movable(stage, options)
            self._tasks.append(tasks[stage])
        on_devices = [task for task in self._tasks if isinstance(task, DeviceStage)]
        self.roster = Roster(session, source, intake_device, self._parameters)
        self.entrance = Entrance(session, self.roster, on_devices)
        self.outbox = Outbox(blueprint.results, self.entrance.retire, self.entrance.on_demand)
        for stage, task in tasks.items():
            task.links.follow([tasks[each].links for each in stage.upstream] or [self.entrance.links], depth)
        last = [task.links for task in self._tasks if not task.links.outputs]
        self.outbox.links.follow(last or [self.entrance.links], depth)
        if session.trace is not None:
            self.entrance.links.outputs.append(SlotWatcher(session.trace))

    def _wind_down(self) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        if self.requests is not None:
            self.requests.close(self.error)
        if self.assembled:
            self.session.tuner.stop()
        # Opening devices touches no file and can take seconds, so it may be left behind.
        self._builder.close(None if self.assembled else deadline)
        if self.assembled:
            self.session.caller.cancel()
            self.roster.stop()
        for task in self._tasks:
            self._attempt(task.stage.name, Error, task.close, deadline)
        if not self.assembled:
            return
        for backend, device in self.session.devices.items():
            self._attempt(backend.name, DeviceError, device.context.close)
        if self.session.trace is not None:
            self._attempt("trace=", SinkError, self.session.trace.write)
        self.roster.close(deadline)

    def _attempt(self, place: str, kind: type[Error], step: Callable[..., None], *args: object) -> None:
        try:
            step(*args)
        except Exception as error:
            self.closing_error = self.closing_error or blame(place, error, kind)

    def explain(self, kernels: bool = False) -> str:
        plan = explain(self.session, self.roster.label, self._tasks)
        return "\n\n".join([plan, *(kernel_sources(self._tasks) if kernels else ())])

    def plan(self) -> Plan:
        return plan_of_run(self._blueprint, self.stats().sources, self._tasks)

    def stats(self) -> Stats:
        now = self._ended or time.perf_counter()
        elapsed, (dropped, sources) = now - self._began, self.roster.lobby.stats(now)
        return Stats(
            self.outbox.frames,
            dropped,
            elapsed,
            Latency.of(list(self.outbox.latencies.copy())),
            sources,
            {task.stage.name: task.stats(elapsed) for task in self._tasks},
            {each.name: use.stats() for each, use in list(self.session.devices.items())},
            self.entrance.waited,
            self.outbox.waited(now),
        )
