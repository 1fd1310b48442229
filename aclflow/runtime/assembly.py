"""The parts of a run: putting them together, and taking them apart."""

from __future__ import annotations

import time
from collections.abc import Callable

from ..graph.errors import DeviceError, Error, SinkError, wrap_error
from ..graph.operations import Read
from ..ir.operations import Compute, Network
from ..observe.stats import Stats, latency_of
from ..system.workers import Workers
from .admission.answers import Answers
from .admission.entrance import Entrance
from .admission.requests import Requests
from .admission.roster import Roster
from .blueprint import Blueprint
from .caller import CallerLoop
from .depth import default_depth
from .homes import Homes
from .options import Options
from .outbox import Outbox
from .parameters import Parameters
from .recovery import Recovery
from .reports.trace import Trace
from .reports.traced import SlotWatcher, TracedWorkers
from .session import Session
from .stages.device import DeviceStage
from .stages.fallback import reason_to_fall_back, stop_fallbacks
from .stages.host import FunctionStage
from .stages.making import task_for
from .stages.queueing import QueueingStage
from .stages.stage import StageTask

_PATIENCE_SECONDS = 0.4  # for a source or a user's function to return, before its thread is left behind


class Assembly:
    """All its parts exist once it is `assembled`. One that failed or was stopped before has only some."""

    session: Session
    roster: Roster
    entrance: Entrance
    outbox: Outbox

    def __init__(self, blueprint: Blueprint, options: Options, parameters: Parameters) -> None:
        self.error: Error | None = None  # what ended the stream
        self.closing_error: Error | None = None  # what went wrong in finishing files
        self.requests = Requests(blueprint.inputs) if blueprint.inputs else None
        self.tasks: list[StageTask] = []
        self.assembled = self._has_session = self._stopping = False
        self._blueprint, self._options, self._parameters = blueprint, options, parameters
        trace = self._trace = Trace(options.trace) if options.trace else None
        self._builder = TracedWorkers(trace, "prepare", "builder") if trace else Workers("builder")
        self._began = self._ended = 0.0

    def _assemble(self, caller: CallerLoop) -> Recovery | None:
        """None if the run has been stopped while the devices were opening."""
        blueprint, options = self._blueprint, self._options
        blueprint.check_files(options.trace)
        homes = Homes(blueprint.nodes, options)
        source = self.requests.source if self.requests else blueprint.origin.operation
        assert isinstance(source, Read)
        depth = options.depth or default_depth(blueprint, source, homes.of(None))
        session = self.session = Session(blueprint, options, homes, depth, caller, self._builder, self._trace)
        self._has_session = True
        if self._stopping:
            return None
        nodes = [node for node in blueprint.nodes if isinstance(node.operation, Compute | Network)]
        fallbacks = {node: why for node in nodes if (why := reason_to_fall_back(node, session))}
        stages = blueprint.stages({n: homes.of(n) for n in nodes if n not in fallbacks}, fuse=options.fuse)
        # Frames are read into the memory of the first device that will want them.
        intake = session.open(homes.of(next((stage.nodes[0] for stage in stages if stage.device), None)))
        for stage in stages:
            self.tasks.append(task_for(stage, session, intake, fallbacks))
        answers = Answers(task.queue for task in self.tasks if isinstance(task, QueueingStage))
        self.roster = Roster(session, source, intake, self._parameters, answers)
        self.entrance = Entrance(session, self.roster, [t for t in self.tasks if isinstance(t, DeviceStage)])
        self.outbox = Outbox(session, self.entrance.retire, self.entrance.on_demand, answers)
        self._link()
        self.assembled, self._began = True, time.perf_counter()
        shelves = [self.roster.shelf, *(task.shelf for task in self.tasks if isinstance(task, FunctionStage))]
        return Recovery(session, self.tasks, shelves, self.roster.lobby, self.entrance.links)

    def _link(self) -> None:
        links, depth = {task.stage: task.links for task in self.tasks}, self.session.depth
        for stage, own in links.items():
            own.follow([links[each] for each in stage.upstream] or [self.entrance.links], depth)
        last = [each for each in links.values() if not each.outputs]
        self.outbox.links.follow(last or [self.entrance.links], depth)
        if self._trace is not None:
            self.entrance.links.outputs.append(SlotWatcher(self._trace))

    def _wind_down(self) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        if self.requests is not None:
            self.requests.close(self.error)
        if (
            not self._has_session
        ):  # opening devices touches no file and can take seconds, so may be left behind
            return self._builder.close(deadline)
        session = self.session
        session.tuner.stop()
        self._builder.close()
        session.caller.cancel()
        if self.assembled:
            self.roster.stop()
        deadline = max(deadline, time.monotonic() + _PATIENCE_SECONDS / 2)  # a compiler may have used it up
        for task in self.tasks:
            self._attempt(task.stage.name, Error, task.close, deadline)
        stop_fallbacks(session)
        for backend, device in session.devices.items():
            self._attempt(backend.name, DeviceError, device.close)
        if self.assembled:
            if self._trace is not None:
                self._attempt("trace=", SinkError, self._trace.write)
            self.roster.close(deadline)
        return None

    def _attempt(self, place: str, kind: type[Error], step: Callable[..., None], *args: object) -> None:
        try:
            step(*args)
        except Exception as error:
            self.closing_error = self.closing_error or wrap_error(place, error, kind)

    def _release(self) -> None:
        if self.assembled:
            self.outbox.drain(count=False)
            self.entrance.links.release()
            self.outbox.links.release()
            for task in self.tasks:
                task.links.release()
                if isinstance(task, DeviceStage):
                    task.release()
            for device in self.session.devices.values():
                device.release()

    def stats(self) -> Stats:
        now = self._ended or time.perf_counter()
        elapsed, (dropped, sources) = now - self._began, self.roster.lobby.stats(now)
        return Stats(
            self.outbox.frames,
            dropped,
            elapsed,
            latency_of(list(self.outbox.latencies.copy())),
            sources,
            {task.stage.name: task.stats(elapsed) for task in self.tasks},
            {each.name: use.stats() for each, use in list(self.session.devices.items())},
            self.entrance.waited,
            self.outbox.waited(now),
        )
