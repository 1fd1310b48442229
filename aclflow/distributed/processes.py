"""Runs a graph in worker processes on this machine."""

from __future__ import annotations

import logging
import math
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..graph.errors import DeviceError, Error, GraphError, brief, wrap_error
from ..graph.joins import Merge, check_member, confined_part
from ..graph.operations import Write
from ..graph.stream import Node, Stream
from ..plans.checked_graph import CheckedGraph
from ..runtime.executor import Options
from ..system import deadlines
from ..system.children import inheriting, kill_group, own_group
from ..system.cores import usable_cores
from ..system.polling import EVENT_READ, Poller
from .channel import Channel, socket_pair
from .coordinator import Coordinator, relay_logs
from .executor import DistributedExecutor, WorkerPool
from .messages import Close, Job, Opened, Report, WorkerGraph
from .records import WorkerHandle
from .serialization import pack, pack_graph, unpack_error
from .worker_process import Settings

_log = logging.getLogger("aclflow")
_POLL_SECONDS = 0.05  # the longest that an assignment to `Param.value` goes unnoticed
_MOST_FAILED_STARTS = 3
_KILLED = -9  # the status of a process that SIGKILL has ended
_STOP_SECONDS, _FILES_SECONDS = 0.8, 30.0  # for a worker to end, without and with files of its own to finish
_DEATH_SECONDS = 0.2  # from the end of a worker's socket until its exit status is known
_EXIT_SECONDS = 5.0  # for a worker's Python to exit, after a run that has ended by itself
_MOST_SPARES = 4  # Each halves the cameras that are under suspicion, so these find one among 16.
_THREAD_VARIABLES = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"
_MAIN = (
    "import sys; descriptor, parent, *sys.path[:] = sys.argv[1:]; del sys.argv[1:]; "
    "from aclflow.distributed.worker_process import main; main(int(descriptor), int(parent))"
)


def executor_for(
    graph: CheckedGraph, options: Options, count: int, *, picture: Stream | None, is_watched: bool
) -> DistributedExecutor:
    """Returns an executor that shares the sources of the graph's merge among up to `count` processes."""
    merge = graph.origin.operation
    assert isinstance(merge, Merge)
    forwarded = [n for n in graph.nodes if isinstance(n.operation, Write) and not n.operation.per_source]
    built = WorkerGraph(graph, picture, forwarded)
    pool = ProcessPool(count, spares=_MOST_SPARES if options.memory_limit is None else 0)
    if options.memory_limit is not None:  # The workers share each device.
        options = replace(options, memory_limit=max(1, int(options.memory_limit // count)))
    executor = DistributedExecutor(
        pool, built, pack_graph(built, options.device), options, is_watched=is_watched
    )
    executor.add_checked_sources({name: tuple(streams) for name, streams in merge.members.items()})
    return executor


class _Alarm:
    """Wakes a thread that is polling. `ring` takes no lock and never waits, and does nothing after `close`."""

    def __init__(self) -> None:
        self._ringing, self._listening = socket_pair()
        self._ringing.setblocking(False)
        self.fileno, self._is_rung = self._listening.fileno, False

    def ring(self) -> None:
        if not self._is_rung:
            self._is_rung = True
            with suppress(OSError):
                self._ringing.send(b"!")

    def reset(self) -> None:
        self._listening.recv(4096)
        self._is_rung = False

    def close(self) -> None:
        self._ringing.close()
        self._listening.close()


class _WorkerProcess:
    """A fresh interpreter and the channel to it. Linux kills it if the thread that made it ends."""

    def __init__(self, cores: int, folder: Path | None, paths: list[str]) -> None:
        environment = dict.fromkeys(_THREAD_VARIABLES, str(cores)) | dict(os.environ)
        with ExitStack() as on_failure:
            self.alarm = on_failure.enter_context(closing(_Alarm()))
            ours, theirs = socket_pair()
            self.channel = on_failure.enter_context(closing(Channel(ours)))
            with theirs:
                self.process = subprocess.Popen(
                    [sys.executable, "-c", _MAIN, str(theirs.fileno()), str(os.getpid()), *paths],
                    stdin=subprocess.DEVNULL,
                    cwd=folder,
                    env=environment,
                    **inheriting(theirs),
                    **own_group(),
                )
            on_failure.pop_all()
        self._poller = Poller(EVENT_READ, self.channel.fileno(), self.alarm.fileno())

    def receive(self) -> Any:
        """Returns the next message, or None if the alarm rings or none comes soon. Raises `EOFError` if it has died.

        Silence is never taken for death, since a function that holds Python's lock keeps a worker silent.
        """
        has_exited = self.process.returncode is not None
        ready = self._poller.wait(_POLL_SECONDS)
        if self.alarm.fileno() in ready:
            self.alarm.reset()
        if self.channel.fileno() in ready:
            return self.channel.receive()
        if has_exited:  # A process that it forked may be keeping the socket open.
            raise EOFError
        if not ready:
            self.process.poll()
        return None

    def cause_of_death(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            if (status := self.process.wait(_DEATH_SECONDS)) >= 0:
                return f"has exited with status {status}"
            with suppress(ValueError):
                return f"was killed by {signal.Signals(-status).name}"
        return "has died"

    def close(self) -> None:
        """Ends the process, and on Unix any that it has started."""
        kill_group(self.process)
        self.process.wait()
        self.channel.close()
        self.alarm.close()


class ProcessPool(WorkerPool):
    """Keeps up to `count` worker processes, but no more than the sources need. A thread talks to each.

    It starts up to `spares` more, to separate cameras whose worker keeps crashing.
    """

    keeps_places, least_backlog = True, 2

    def __init__(self, count: int, *, spares: int) -> None:
        self._count, self._spares, self._lock = count, spares, threading.Lock()
        self._threads: list[threading.Thread] = []
        self._processes: set[_WorkerProcess] = set()
        self._starting: set[str] = set()  # the places that the run waits for before it begins
        self._close: Close | None = None
        self._stopped_at, self._has_files = 0.0, False

    def pack_source(self, name: str, source: Any, width: int) -> tuple[Node, bytes]:
        streams = check_member(name, source, width)
        if part := confined_part(streams[0]._origin, ("process",)):
            raise GraphError(
                f"the source {brief(name)} cannot be read by a worker, since {part.shown or part.label} "
                "belongs to this process; leave out processes=, or give a file or an address to connect to"
            )
        return streams[0]._origin, pack(f"the source {brief(name)}", streams)

    def start(self, coordinator: Coordinator, job: Job) -> None:
        first = min(self._count, coordinator.running)
        self._coordinator, self._job = coordinator, replace(job, spans=math.ceil(job.spans / max(1, first)))
        self._cores, self._paths = usable_cores(), [str(each) for each in sys.path]
        self._folder = None
        with suppress(OSError):
            self._folder = Path.cwd()
        with self._lock:
            self._starting = {_place(number) for number in range(max(1, first))}
            for _ in range(max(1, first)):
                self._add_worker(first or self._count)

    def grow(self, sources: int) -> str | None:
        with self._lock:
            if self._close is None and 0 < len(self._threads) < min(self._count, sources):
                return self._add_worker(self._count)
        return None

    def _add_spare(self) -> str | None:
        with self._lock:
            if self._close is None and self._spares:
                self._spares -= 1
                return self._add_worker(self._count)
        return None

    def _add_worker(self, sharers: int) -> str:
        place, cores = _place(len(self._threads)), math.ceil(self._cores / sharers)
        thread = threading.Thread(
            target=self._serve, args=(place, cores), name=f"aclflow {place}", daemon=True
        )
        thread.start()
        self._threads.append(thread)
        return place

    def _serve(self, place: str, cores: int) -> None:
        """Keeps a process in one place until the run ends."""
        failed_starts = 0
        try:
            while self._close is None:
                with closing(_WorkerProcess(cores, self._folder, self._paths)) as process:
                    self._processes.add(process)
                    try:
                        worker = self._open(process, place, cores)
                    except EOFError:
                        if (failed_starts := failed_starts + 1) == _MOST_FAILED_STARTS:
                            raise DeviceError(f"{place} {process.cause_of_death()} while starting") from None
                    else:
                        failed_starts = 0
                        if worker is not None:
                            self._talk(process, worker)
                    finally:
                        self._processes.discard(process)
        except BaseException as error:
            self._coordinator.fail(error if isinstance(error, Error) else wrap_error(place, error, Error))

    def _open(self, process: _WorkerProcess, place: str, cores: int) -> WorkerHandle | None:
        process.channel.send(Settings(self._job, cores, _log_levels()))
        opened: Opened | None = None
        while opened is None:
            if self._close is not None:
                return None
            opened = process.receive()
        if opened.report.error:
            relay_logs(opened.report, "")
            raise unpack_error(opened.report.error, place)
        worker = self._coordinator.join(place, opened, process.alarm.ring)
        with self._lock:
            is_last = self._starting == {place}
            self._starting.discard(place)
        if is_last:
            self._coordinator.begin()
        return worker

    def _talk(self, process: _WorkerProcess, worker: WorkerHandle) -> None:
        coordinator, is_closing = self._coordinator, False
        try:
            while True:
                if self._close is not None and not is_closing:
                    is_closing = True
                    process.channel.send(self._close)
                elif not is_closing and coordinator.has_commands(worker):
                    process.channel.send(coordinator.commands(worker))
                report: Report | None = process.receive()
                if report is not None:
                    coordinator.receive(worker, report)
                    if report.is_last:
                        self._wait_for_exit(process)
                        return
                    del report
        except EOFError:
            if self._close is None:
                reason = process.cause_of_death()
                # SIGKILL comes from a person or from a lack of memory, which another process would make worse.
                has_crashed = process.process.returncode != _KILLED
                coordinator.lose(worker, reason, self._add_spare if has_crashed else None)
            elif self._has_files:
                _log.warning("%s %s before it had finished its files", worker.name, process.cause_of_death())

    def _wait_for_exit(self, process: _WorkerProcess) -> None:
        """Gives a worker that has finished a little time to exit, which a user's thread may be preventing."""
        began = deadlines.clock.now()
        while process.process.poll() is None:
            is_cut_short = self._coordinator.is_cut_short()
            if deadlines.clock.now() > (
                self._stopped_at + _STOP_SECONDS if is_cut_short else began + _EXIT_SECONDS
            ):
                return
            time.sleep(0.01)

    def stop(self, *, has_completed: bool, has_files: bool) -> None:
        with self._lock:
            self._has_files, self._stopped_at, self._close = (
                has_files,
                deadlines.clock.now(),
                Close(has_completed),
            )
        for process in self._processes.copy():
            process.alarm.ring()

    def join(self) -> None:
        deadline = self._stopped_at + (_FILES_SECONDS if self._has_files else _STOP_SECONDS)
        for thread in self._threads:
            while thread.is_alive():
                if (now := deadlines.clock.now()) > deadline and self._coordinator.is_cut_short():
                    for each in self._processes.copy():
                        each.process.kill()
                    thread.join(_POLL_SECONDS)
                else:
                    deadlines.clock.join(thread, now + _POLL_SECONDS)


def _place(number: int) -> str:
    return f"worker {number + 1}"


def _log_levels() -> dict[str, int]:
    """Returns the level of each logger that has one, so that a worker sends only what the caller would show."""
    loggers = {"": logging.root, **logging.root.manager.loggerDict}
    return {
        name: each.level for name, each in loggers.items() if isinstance(each, logging.Logger) and each.level
    }
