"""The actor: an ordinary run on a merge, whose sources the caller gives and takes away."""

from __future__ import annotations

import logging
import os
import pickle
import threading
import time
from collections import deque
from collections.abc import Generator, Hashable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from importlib import metadata
from typing import cast

from ..devices import catalog
from ..graph.errors import Error, NodeError, SourceError, wrap_error
from ..graph.operations import Read
from ..graph.protocols import GeneratorSource, ReadContext
from ..graph.stream import Node, Port, Stream
from ..graph.values import Capture
from ..observe.page.observed import Picture
from ..preview.watched import WatchedRun
from ..runtime.admission.account import Account
from ..runtime.run import Run
from ..system.warning_limiter import WarningLimiter
from .job import Job
from .messages import PATIENCE, Ending, Opened, Orders, Report, is_full
from .shipping import pack_error, pickler
from .sources import Resumed

_log = logging.getLogger("aclflow")
_STATS_SECONDS, _PLAN_SECONDS = 0.25, 2.0
_KEPT_LOGS = 256
_PICTURE_SHARE = 0.1  # of one core
_IDLE = "\0idle"


def _idle(context: ReadContext) -> Generator[Capture, None, None]:
    """An unlisted source, so that the run outlasts its last camera."""
    context.sleep(threading.TIMEOUT_MAX)
    yield from ()


class _Relay(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.records: deque[tuple[int, str]] = deque(maxlen=_KEPT_LOGS)

    def emit(self, record: logging.LogRecord) -> None:
        self.records.append((record.levelno, self.format(record)))


class Worker:
    """Calls come one at a time. With none, the backlog fills and the run stands still."""

    def __init__(self) -> None:
        self._cameras: dict[int, tuple[Resumed, Account]] = {}
        self._backlog: list[tuple[int, bytes]] = []
        self._bytes = 0
        self._changed = threading.Condition()
        self._error: Error | None = None
        self._closing = self._has_frames = False
        self._stats_due = self._plan_due = self._rested_at = 0.0
        self._relay, self._warnings = _Relay(), WarningLimiter()
        self._encoder = ThreadPoolExecutor(1, "aclflow pictures")
        self._encoding: Future[Mapping[str, Picture]] | None = None
        self._pump = threading.Thread(target=self._collect, name="aclflow results", daemon=True)

    def settle(self, folder: str) -> str:
        """Make the process the actor's own: paths are relative to the caller's folder, and logs go there.

        It gives the version of aclflow. This is the first call, so every version must keep it as it is.
        """
        with suppress(OSError):
            os.chdir(folder)
        _log.addHandler(self._relay)
        _log.propagate = False
        return metadata.version("aclflow")

    def open(self, packed: bytes, device: str) -> Opened:
        try:
            job: Job = pickle.loads(packed)
            blueprint, picture = job.build()
            for param in blueprint.params:
                param.value = param.value  # the order of assignments is counted in each process
            backend = catalog.resolve(device)
            options = replace(job.options, device=device)
            self._run = WatchedRun(blueprint, options, picture) if job.watched else Run(blueprint, options)
            self._params, self._nodes = blueprint.params, blueprint.nodes
            self._run.__enter__()
        except Exception as error:
            failure = error if isinstance(error, Error) else wrap_error("the pipeline", error, NodeError)
            return Opened(error=pack_error(failure))
        self._run.add_source(
            _IDLE, Stream(Port(Node("idle", Read(GeneratorSource.factory(_idle), _IDLE, spawns=True))))
        )
        self._pump.start()
        peers = catalog.inventory() if backend.is_gpu and ":" not in device else []
        alike = [each.name for each in peers if each.rank == backend.rank and each.problem is None]
        return Opened(backend.name, [name for name in alike if name != backend.name])

    def _is_full(self, times: int = 1) -> bool:
        return is_full(times * len(self._backlog), times * self._bytes)

    def _collect(self) -> None:
        dumps = pickler().dumps
        try:
            for frame in self._run:
                camera, frame.tag = frame.tag
                frame._specs = {name: s for name, s in (frame._specs or {}).items() if s and s.format}
                packed = dumps(frame)
                del frame
                with self._changed:
                    self._backlog.append((camera.serial, packed))
                    self._bytes += len(packed)
                    camera.taken += 1
                    if len(self._backlog) == 1 or self._is_full(2):
                        self._changed.notify_all()
                    self._changed.wait_for(lambda: self._closing or not self._is_full())
        except Error as error:
            self._error = error
        except Exception as error:
            self._error = wrap_error("a result cannot be sent to the caller", error, NodeError)

    def exchange(self, orders: Orders) -> Report:
        began, report = time.monotonic(), Report()
        try:
            self._obey(orders)
        except Exception as error:
            self._error = self._error or wrap_error("a source cannot be started", error, SourceError)
        with self._changed:
            if orders.wants_frames:
                self._changed.wait_for(lambda: self._backlog, PATIENCE)
                self._changed.wait_for(lambda: self._is_full(2), began + orders.linger - time.monotonic())
                report.frames, self._backlog, self._bytes = self._backlog, [], 0
                self._changed.notify_all()
                for serial in self._cameras.keys() & {serial for serial, _ in report.frames}:
                    report.counts[serial] = self._counts_of(self._cameras[serial][0].name)
            if not self._backlog:
                report.endings = [ending for serial in list(self._cameras) if (ending := self._end(serial))]
                report.error = pack_error(self._error)
        if report.frames and not self._has_frames:  # only now does the plan have kernels
            self._has_frames, self._stats_due, self._plan_due = True, 0.0, 0.0
        if self._encoding and self._encoding.done():
            encoded, self._encoding = self._encoding, None
            try:
                report.pictures = encoded.result()
            except Exception as error:
                self._warnings.warn(f"a picture cannot be shown, and the run goes on: {error}")
        return self._describe(report)

    def _obey(self, orders: Orders) -> None:
        run = self._run
        for serial in orders.stop:
            self._stop(serial)
        starting = {each.serial: each.name for each in orders.start}
        for serial, values in orders.values.items():
            if serial in starting or serial in self._cameras:
                name = starting.get(serial) or self._cameras[serial][0].name
                run._parameters.set(dict(zip(self._params, values, strict=True)), name)
        for serial, name, source, first, moved, counts in orders.start:
            self._resume_counts(name, counts)
            camera = Resumed(serial, name, pickle.loads(source), first, moved)
            if not run._engine.finished.done():  # or else its own error is on the way
                run.add_source(name, camera.stream)
                self._cameras[serial] = camera, run._engine.roster.lobby.listed[name]
        if orders.pictures and self._encoding is None and time.monotonic() > self._rested_at:
            self._encoding = self._encoder.submit(self._encode, *orders.pictures)

    def _counts_of(self, name: str) -> dict[Hashable, int]:
        """Return a camera's counts, with each node as its place in the graph, which all actors agree on."""
        counts = cast("dict[tuple[Node, int], int]", self._run._engine.session.counts.of(name))
        return {(self._nodes.index(node), state): count for (node, state), count in counts.items()}

    def _resume_counts(self, name: str, counts: Mapping[Hashable, int]) -> None:
        for (place, state), count in cast("Mapping[tuple[int, int], int]", counts).items():
            self._run._engine.session.counts.advance((self._nodes[place], state), name, count)

    def _encode(self, seen: Mapping[str, int | None], width: int) -> Mapping[str, Picture]:
        assert isinstance(self._run, WatchedRun)
        began, spent = time.monotonic(), time.thread_time()
        pictures = self._run.pictures(seen, width)
        self._rested_at = began + min(2.0, (time.thread_time() - spent) / _PICTURE_SHARE)
        return pictures

    def _stop(self, serial: int) -> None:
        if serial in self._cameras:
            name = self._cameras.pop(serial)[0].name
            with suppress(Error):  # it is one of many that have ended, and is no longer listed
                self._run.remove_source(name)
            self._run._parameters.forget(name)

    def _end(self, serial: int) -> Ending | None:
        camera, account = self._cameras[serial]
        if not (account.closed and camera.taken + account.dropped == camera.read):
            return None
        stats = account.stats(time.perf_counter())
        unsuited = self._run._engine.roster.outcomes.failure_of(camera.name)
        self._stop(serial)
        return Ending(serial, stats, pack_error(camera.error or unsuited), camera.live)

    def _describe(self, report: Report) -> Report:
        now = time.perf_counter()
        if now > self._stats_due or report.endings:
            self._stats_due = now + _STATS_SECONDS
            report.stats = replace(self._run.stats(), sources={})
            report.sources = {serial: account.stats(now) for serial, (_, account) in self._cameras.items()}
        if now > self._plan_due:
            self._plan_due, report.plan = now + _PLAN_SECONDS, (self._run.plan(), self._run.explain())
        report.logs = [self._relay.records.popleft() for _ in range(len(self._relay.records))]
        return report

    def close(self) -> Report:
        """Finish the files. The error is what went wrong in doing so."""
        self._stats_due = self._plan_due = 0.0
        report = self._describe(Report())
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        self._run._engine.close()
        self._pump.join()
        self._encoder.shutdown()
        return replace(report, error=pack_error(self._run._engine.closing_error))
