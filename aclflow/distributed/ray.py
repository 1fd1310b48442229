"""Runs a graph on a Ray cluster, with an actor for each device. This is the only module that imports Ray."""

from __future__ import annotations

import logging
import math
import os
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from importlib import metadata, util
from pathlib import Path
from types import ModuleType
from typing import Any

from .. import nodes as n
from ..graph.errors import DeviceError, Error, GraphError, brief, printable, wrap_error
from ..graph.joins import Sync, check_member, confined_part
from ..graph.stream import Node
from ..system.waking import Notifier
from ..system.warning_limiter import WarningLimiter
from .coordinator import Coordinator
from .executor import WorkerPool
from .messages import Commands, Job, Opened, Report
from .records import WorkerHandle
from .serialization import own_modules, pack, pack_report, unpack_error, unpack_message
from .worker import Worker

_log = logging.getLogger("aclflow")
_PATIENCE_SECONDS = 0.1  # for which a call waits for a result, and so the longest that the next commands wait
_CALLS_A_SECOND = 100  # to all actors together, unless their backlogs fill sooner
_CONNECT_SECONDS, _SURVEY_SECONDS = 5.0, 1.0
_STRAGGLER_SECONDS = 20.0  # for which the start waits for the other actors, once one is ready
_EMPTY_SECONDS = 300.0  # for which a run waits with no actor at all
_PARTING_SECONDS, _FILES_SECONDS = 0.5, 5.0  # the least for an actor to end, without and with files to finish
_Place = tuple[str, str]  # a node, and the device that is asked of it
_connecting = threading.Lock()
_joined_addresses: dict[str, str] = {}  # with the name that Ray has for each


def _import_ray() -> Any:
    """Imports Ray without its crash handler, which would abort the process three seconds after a SIGTERM."""
    os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")
    import ray

    return ray


def _head_of(address: object) -> tuple[str, int] | None:
    """Returns the host and port in an address. It refuses Ray's other forms, which start a cluster or use a proxy."""
    if address == "auto":
        return None
    host, _, port = address.rpartition(":") if isinstance(address, str) else ("", "", "")
    if not host or "/" in host or not (port.isdecimal() and 0 < int(port) < 1 << 16):
        raise GraphError(
            f"{brief(address)} is not the address of a cluster; use its head's HOST:PORT, or 'auto' on a node"
        )
    return host.strip("[]"), int(port)


def _connect(address: str) -> Any:
    """Joins the cluster, and returns the `ray` module. A process has one connection, which stays for later runs."""
    ray = _import_ray()
    with _connecting:
        if ray.is_initialized():
            joined = ray.get_runtime_context().gcs_address
            if address != "auto" and _joined_addresses.get(address, address) != joined:
                raise GraphError(f"this process has joined the cluster at {joined}; use that, or 'auto'")
            return ray
        try:
            if head := _head_of(address):  # Ray itself would try for minutes.
                socket.create_connection(head, _CONNECT_SECONDS).close()
            ray.init(address, logging_level=logging.ERROR)
        except Exception as error:
            # For a wrong token or version, Ray's own words say what to do.
            is_absent = isinstance(error, OSError) and not isinstance(
                error, ray.exceptions.AuthenticationError
            )
            advice = "; start one with `ray start --head`" if is_absent else ""
            raise DeviceError(f"cannot join a Ray cluster at {address!r} ({error}){advice}") from None
        _joined_addresses[address] = ray.get_runtime_context().gcs_address
    return ray


class WorkerActor:
    """A `Worker` behind the calls of a Ray actor, which come one at a time."""

    def prepare(self, folder: str) -> str:
        """Makes paths start from the caller's folder, and returns the version of aclflow.

        This is the first call, so every version must keep it as it is.
        """
        with suppress(OSError):
            os.chdir(folder)
        return metadata.version("aclflow")

    def open(self, job: Job) -> Opened:
        self._worker = Worker()
        _log.addHandler(self._worker.log_handler)
        _log.propagate = False
        return self._worker.open(job)

    def exchange(self, commands: Commands, linger: float) -> bytes:
        """Applies commands and returns a report. That is pickled here, since Ray would make its arrays read-only."""
        worker = self._worker
        worker.apply(commands)
        return pack_report(worker.report(_PATIENCE_SECONDS if worker.has_credit else 0.0, linger))

    def close(self, has_completed: bool) -> Report:
        return self._worker.close(has_completed=has_completed)


class _Lost(Exception):
    """An actor has died or is silent. The message completes a sentence that begins with its name."""


class _Stopped(Exception):
    """The run is ending."""


class RayPool(WorkerPool):
    """Keeps an actor on each device of a cluster. One thread looks for nodes, and one talks to each actor.

    An actor that is silent for `timeout` seconds is lost. Sources take what they use of `modules` with them.
    """

    keeps_places, least_backlog, is_remote = False, 128, True

    def __init__(self, address: str, timeout: float, modules: Sequence[ModuleType]) -> None:
        _head_of(address)
        if not isinstance(timeout, int | float) or not 0.5 <= timeout < math.inf:
            raise GraphError(f"timeout={brief(timeout)} is not valid; use 0.5 seconds or more")
        if util.find_spec("ray") is None:
            raise GraphError("a cluster needs ray; install aclflow with its `cluster` extra")
        self._address, self._timeout, self._modules = address, timeout, modules
        self._stopping, self._changed = threading.Event(), threading.Event()
        self._monitor = threading.Thread(target=self._monitor_nodes, name="aclflow cluster", daemon=True)
        self._threads: dict[_Place, threading.Thread] = {}
        self._other_gpus: dict[str, Sequence[str]] = {}
        self._refusals: dict[_Place, Error] = {}
        self._ray: Any = None
        self._has_completed, self._parting, self._warnings = False, _PARTING_SECONDS, WarningLimiter()

    def pack_source(self, name: str, source: Any, width: int) -> tuple[Node, bytes]:
        streams = check_member(
            name, n.video(source) if isinstance(source, str | os.PathLike) else source, width
        )
        node = streams[0]._origin
        if isinstance(node.operation, Sync):
            raise GraphError(
                f"{brief(name)} is {node}, which cannot move between nodes; give a single source"
            )
        if part := confined_part(node, ("process", "machine")):
            raise GraphError(
                f"{part.shown or part.label} belongs to one machine; give an address, or a file that nodes share"
            )
        arguments = (each for each in node.options.values() if not isinstance(each, os.PathLike))
        modules = [*self._modules, *own_modules(arguments)]
        return node, pack(f"the source {brief(name)}", streams, modules)

    def start(self, coordinator: Coordinator, job: Job) -> None:
        self._coordinator, self._job, self._folder = coordinator, job, str(Path.cwd())
        self._monitor.start()

    def stop(self, *, has_completed: bool, has_files: bool) -> None:
        self._has_completed = has_completed
        self._parting = max(self._timeout, _FILES_SECONDS) if has_files else _PARTING_SECONDS
        self._stopping.set()
        self._changed.set()

    def join(self) -> None:
        # Joining Ray cannot be interrupted, nor can a question to a frozen head, so those are left behind.
        if self._ray is not None:
            self._monitor.join(self._parting + _PARTING_SECONDS)

    def _monitor_nodes(self) -> None:
        try:
            self._ray = _connect(self._address)
            self._keep_actors()
        except Exception as error:
            self._coordinator.fail(
                error if isinstance(error, Error) else wrap_error("Ray", error, DeviceError)
            )
        self._stopping.wait()
        for thread in self._threads.values():
            thread.join()

    def _keep_actors(self) -> None:
        coordinator, actor_class = self._coordinator, self._ray.remote(WorkerActor)
        device, had_actors_at, deadline = self._job.options.device, time.monotonic(), math.inf
        while not self._stopping.is_set():
            nodes = {e["NodeID"]: e for e in self._ray.nodes() if e["Alive"] and e["Resources"].get("CPU")}
            places = [(node, each) for node in nodes for each in (device, *self._other_gpus.get(node, ()))]
            self._threads = {place: each for place, each in self._threads.items() if each.is_alive()}
            refusals = [self._refusals[place] for place in places if place in self._refusals]
            for place in places:
                if place not in self._threads and place not in self._refusals:
                    name = f"{nodes[place[0]]['NodeName']}-{place[0][:6]}"
                    self._threads[place] = thread = threading.Thread(
                        target=self._serve, args=(actor_class, place, name), name="aclflow actor", daemon=True
                    )
                    thread.start()
            now = time.monotonic()
            if workers := coordinator.workers:
                had_actors_at, deadline = now, min(deadline, now + _STRAGGLER_SECONDS)
                if not coordinator.has_begun and (
                    len(workers) + len(refusals) >= len(places) or now > deadline
                ):
                    coordinator.begin()
            elif len(refusals) == len(places) and (refusals or not coordinator.has_begun):
                raise refusals[0] if refusals else DeviceError("no node of the cluster has a CPU to offer")
            elif now > had_actors_at + _EMPTY_SECONDS:
                raise DeviceError(f"no node of the cluster has answered for {_EMPTY_SECONDS:.0f} s")
            self._changed.wait(_SURVEY_SECONDS)
            self._changed.clear()

    def _answer(self, call: Any, seconds: float, *, can_stop: bool = True) -> Any:
        """Returns a call's result. Waits are counted and not timed, so a pause of this process is not the actor's."""
        errors = self._ray.exceptions
        for _ in range(math.ceil(seconds / _PATIENCE_SECONDS)):
            if can_stop and self._stopping.is_set():
                raise _Stopped
            try:
                return self._ray.get(call, timeout=_PATIENCE_SECONDS)
            except errors.GetTimeoutError:
                continue
            except errors.RayTaskError:
                raise
            except errors.RayError as error:
                raise _Lost("has died") from error
        raise _Lost(f"has been silent for {seconds:g} s")

    def _serve(self, actor_class: Any, place: _Place, node: str) -> None:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        where = NodeAffinitySchedulingStrategy(place[0], soft=False)
        actor = actor_class.options(num_cpus=0, scheduling_strategy=where).remote()
        try:
            if opened := self._open(actor, place, node):
                news = Notifier()
                worker = self._coordinator.join(node, opened, news.notify, log_prefix=f"{node}: ")
                self._changed.set()
                self._talk(actor, worker, news)
        except _Stopped:
            pass
        except Exception as error:
            self._coordinator.fail(wrap_error(node, error, DeviceError))
        finally:
            self._ray.kill(actor)  # A frozen one dies when it thaws.

    def _open(self, actor: Any, place: _Place, node: str) -> Opened | None:
        options = replace(self._job.options, device=place[1])
        job = replace(self._job, options=options, uses_all_gpus=":" not in place[1])
        try:
            version = self._answer(actor.prepare.remote(self._folder), _EMPTY_SECONDS)
            if version != (own := metadata.version("aclflow")):
                refusal: Error = DeviceError(f"{node} has aclflow {version}; install {own} on every node")
            else:
                opened: Opened = self._answer(actor.open.remote(job), _EMPTY_SECONDS)
                if opened.report.error is None:
                    self._other_gpus.setdefault(place[0], opened.other_gpus)
                    return opened
                refusal = unpack_error(opened.report.error, node)
        except _Lost as lost:
            if not getattr(lost.__cause__, "actor_init_failed", False):
                self._warnings.warn(f"an actor that was starting on {node} {lost}")
                return None  # The next check tries again, if the node is still there.
            said = str(lost.__cause__).strip().splitlines()[-1]
            refusal = DeviceError(f"{node} cannot start an actor ({said}); install aclflow on every node")
        self._refusals[place] = refusal
        self._changed.set()
        _log.warning("%s gets no cameras: %s", node, printable(refusal))
        return None

    def _talk(self, actor: Any, worker: WorkerHandle, news: Notifier) -> None:
        """Exchanges messages with an actor. Each call is a heartbeat, so they go on while no results are taken."""
        coordinator = self._coordinator
        try:
            while True:
                news.block_for(worker.has_room, _PATIENCE_SECONDS)
                linger = min(_PATIENCE_SECONDS, len(coordinator.workers) / _CALLS_A_SECOND)
                call = actor.exchange.remote(coordinator.commands(worker), linger)
                coordinator.receive(worker, unpack_message(self._answer(call, self._timeout)))
        except _Lost as lost:
            coordinator.lose(worker, str(lost))
        except _Stopped:
            with suppress(_Lost):
                call = actor.close.remote(self._has_completed)
                coordinator.receive(worker, self._answer(call, self._parting, can_stop=False))
