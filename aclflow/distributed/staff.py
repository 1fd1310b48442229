"""Keeps an actor on each device of the cluster, and a thread in touch with each."""

from __future__ import annotations

import logging
import math
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ..graph.errors import DeviceError, Error, printable, wrap_error
from ..system.warning_limiter import WarningLimiter
from .connecting import connect
from .ledger import Ledger
from .messages import PATIENCE, Opened, Orders
from .records import Post
from .shipping import unpack_error
from .worker import Worker

_log = logging.getLogger("aclflow")
_SURVEY_SECONDS = 1.0
_STRAGGLER_SECONDS = 20.0  # that the start waits for the other actors, once one is ready
_EMPTY_SECONDS = 300.0  # that a run waits with no actor at all
_PARTING_SECONDS = 0.5  # for an actor's last statistics, if it has no files to finish
_Seat = tuple[str, str]  # a node, and the device asked of it


class _Lost(Exception):
    pass


class _Stopped(Exception):
    pass


class Staff:
    """`started` ends once cameras are given out, and `finished` once the actors have gone."""

    def __init__(self, ledger: Ledger, job: bytes, device: str, address: str, timeout: float, sinks: bool):
        self.started: Future[None] = Future()
        self.finished: Future[None] = Future()
        self._ledger, self._job, self._device, self._address = ledger, job, device, address
        self._timeout, self._parting = timeout, max(timeout, 5.0) if sinks else _PARTING_SECONDS
        self._folder = str(Path.cwd())
        self._stopping, self._changed = threading.Event(), threading.Event()
        self._threads: dict[_Seat, threading.Thread] = {}
        self._siblings: dict[str, list[str]] = {}
        self._refusals: dict[_Seat, Error] = {}
        self._lock = threading.RLock()
        self._joined, self._warnings = False, WarningLimiter()
        self._supervisor = threading.Thread(target=self._supervise, name="aclflow cluster", daemon=True)
        self._supervisor.start()
        threading.Thread(target=self._see_off, name="aclflow cluster", daemon=True).start()

    def stop(self) -> None:
        self._stopping.set()
        self._changed.set()

    def _see_off(self) -> None:
        """Joining Ray cannot be interrupted, nor can a question to a frozen head, so those are left behind."""
        self._stopping.wait()
        self._supervisor.join(self._parting + _PARTING_SECONDS if self._joined else 0)
        self._settle(self.started, self.finished)

    def _settle(self, *futures: Future[None]) -> None:
        with self._lock:
            for future in futures:
                if not future.done():
                    future.set_result(None)

    def _supervise(self) -> None:
        try:
            connect(self._address)
            self._joined = True
            self._keep_staffed()
        except Exception as error:
            self._ledger.fail(error if isinstance(error, Error) else wrap_error("Ray", error, DeviceError))
        self._stopping.set()
        for thread in self._threads.values():
            thread.join()

    def _keep_staffed(self) -> None:
        ledger, actor_class = self._ledger, ray.remote(Worker)
        staffed_at, deadline = time.monotonic(), math.inf
        while not self._stopping.is_set():
            nodes = {n["NodeID"]: n for n in ray.nodes() if n["Alive"] and n["Resources"].get("CPU")}
            seats = [(n, device) for n in nodes for device in (self._device, *self._siblings.get(n, ()))]
            self._threads = {seat: each for seat, each in self._threads.items() if each.is_alive()}
            refusals = [self._refusals[seat] for seat in seats if seat in self._refusals]
            for seat in seats:
                if seat not in self._threads and seat not in self._refusals:
                    name = f"{nodes[seat[0]]['NodeName']}-{seat[0][:6]}"
                    self._threads[seat] = thread = threading.Thread(
                        target=self._serve, args=(actor_class, seat, name), name="aclflow actor", daemon=True
                    )
                    thread.start()
            now = time.monotonic()
            if ledger.posts:
                staffed_at, deadline = now, min(deadline, now + _STRAGGLER_SECONDS)
                if not self.started.done() and (
                    len(ledger.posts) + len(refusals) >= len(seats) or now > deadline
                ):
                    ledger.begin()
                    self._settle(self.started)
            elif len(refusals) == len(seats) and (refusals or not self.started.done()):
                raise refusals[0] if refusals else DeviceError("no node of the cluster has a CPU to offer")
            elif now > staffed_at + _EMPTY_SECONDS:
                raise DeviceError(f"no node of the cluster has answered for {_EMPTY_SECONDS:.0f} s")
            self._changed.wait(_SURVEY_SECONDS)
            self._changed.clear()

    def _answer(self, call: Any, seconds: float, *, stoppable: bool = True) -> Any:
        """Waits are counted, not timed, so that a pause of this process is not blamed on the actor."""
        for _ in range(math.ceil(seconds / PATIENCE)):
            if stoppable and self._stopping.is_set():
                raise _Stopped
            try:
                return ray.get(call, timeout=PATIENCE)
            except GetTimeoutError:
                continue
            except RayTaskError:
                raise
            except RayError as error:
                raise _Lost("has died") from error
        raise _Lost(f"has been silent for {seconds:g} s")

    def _serve(self, actor_class: Any, seat: _Seat, node: str) -> None:
        where = NodeAffinitySchedulingStrategy(seat[0], soft=False)
        actor = actor_class.options(num_cpus=0, scheduling_strategy=where).remote()
        try:
            if post := self._open(actor, seat, node):
                self._keep_in_touch(actor, post)
        except _Stopped:
            pass
        except Exception as error:
            self._ledger.fail(wrap_error(node, error, DeviceError))
        finally:
            ray.kill(actor)  # a frozen one dies when it thaws

    def _open(self, actor: Any, seat: _Seat, node: str) -> Post | None:
        try:
            version = self._answer(actor.settle.remote(self._folder), _EMPTY_SECONDS)
            if version != (own := metadata.version("aclflow")):
                refusal: Error | None = DeviceError(
                    f"{node} has aclflow {version}; install {own} on every node"
                )
            else:
                opened: Opened = self._answer(actor.open.remote(self._job, seat[1]), _EMPTY_SECONDS)
                refusal = unpack_error(opened.error, node) if opened.error else None
        except _Lost as lost:
            if not getattr(lost.__cause__, "actor_init_failed", False):
                self._warnings.warn(f"an actor that was starting on {node} {lost}")
                return None  # the next survey tries again, if the node is still there
            said = str(lost.__cause__).strip().splitlines()[-1]
            refusal = DeviceError(f"{node} cannot start an actor ({said}); install aclflow on every node")
        self._changed.set()
        if refusal:
            self._refusals[seat] = refusal
            _log.warning("%s gets no cameras: %s", node, printable(refusal))
            return None
        self._siblings.setdefault(seat[0], list(opened.siblings))
        return Post(f"{node}/{opened.device}")

    def _keep_in_touch(self, actor: Any, post: Post) -> None:
        """Every call is also a heartbeat, so calls go on while the caller takes no results."""
        ledger = self._ledger
        try:
            ledger.hear(post, self._answer(actor.exchange.remote(Orders(wants_frames=False)), _EMPTY_SECONDS))
        except _Lost:
            return
        ledger.join(post)
        self._changed.set()
        try:
            while True:
                post.news.clear()
                if not ledger.has_room(post) or ledger.error:
                    post.news.wait(PATIENCE)
                ledger.hear(post, self._answer(actor.exchange.remote(ledger.orders(post)), self._timeout))
        except _Lost as lost:
            ledger.lose(post, str(lost))
        except _Stopped:
            with suppress(_Lost):
                report = self._answer(actor.close.remote(), self._parting, stoppable=False)
                ledger.hear(post, replace(report, error=None))
                if report.error:
                    ledger.closing_error = unpack_error(report.error, post.name)
