"""One run from start to end, on a trio thread of its own."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import trio

from ..graph.errors import Error, printable, wrap_error
from ..system.waking import OneShot, result_of
from .assembly import Assembly
from .blueprint import Blueprint
from .caller import CallerLoop
from .options import Options
from .parameters import Parameters

_log = logging.getLogger("aclflow")


class Engine(Assembly):
    """`started` ends once the devices are open, and `finished` once files are closed and threads ended."""

    def __init__(
        self, blueprint: Blueprint, options: Options, parameters: Parameters, caller: CallerLoop | None
    ):
        super().__init__(blueprint, options, parameters)
        self.started, self.finished = OneShot(), OneShot()
        self.inherited, self._caller = False, caller
        self._cancel: Callable[[], object] | None = None
        self._stops_once_started = self._abandoned = False
        self._thread = threading.Thread(target=self._serve, name="aclflow engine", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping = True
        if self._cancel is not None:
            with suppress(trio.RunFinishedError):
                self._cancel()

    def stop_once_started(self) -> None:
        self._stops_once_started = True
        if self.started.done():
            self.stop()

    def abandon(self, seconds: float = 0) -> None:
        """Stop with no one to hear of an error, and wait at most `seconds`. Any thread may, even its own."""
        self._abandoned = True
        self.stop()
        if seconds and self._thread is not threading.current_thread():
            self._thread.join(seconds)

    def disown(self) -> None:
        """In a forked child, which has none of its threads and must touch none of its files."""
        self.inherited, self.assembled, self._cancel = True, False, None

    def close(self) -> None:
        """Stop, wait for the end, and give back the run's memory. One Ctrl-C does not cut that short."""
        try:
            self._close()
        except BaseException:
            self._close()
            raise

    def _close(self) -> None:
        self.stop()
        if self._thread.ident is None:
            return
        self.finished.block()  # an interrupted `join` takes the thread for ended from then on
        self._thread.join()
        self._release()

    def _serve(self) -> None:
        try:
            trio.run(self._main)
        except BaseException as error:
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
            self.error = wrap_error("the run failed", error, Error) if not isinstance(error, Error) else error
        self._ended, self._stopping, self._cancel = time.perf_counter(), True, None
        try:
            self._wind_down()
            if self._abandoned and self.closing_error is not None:
                _log.error("%s", printable(self.closing_error))
        finally:
            self.started.set()
            self.finished.set()
            if self.assembled:
                self.outbox.bell.notify()

    async def _main(self) -> None:
        async with trio.open_nursery() as nursery:
            token = trio.lowlevel.current_trio_token()
            self._cancel = partial(token.run_sync_soon, nursery.cancel_scope.cancel)
            if self._stopping:
                return
            recovery = await result_of(
                self._builder.submit(self._assemble, self._caller or CallerLoop.current())
            )
            if recovery is None:
                return
            nursery.start_soon(self.entrance.run)
            for task in self.tasks:
                nursery.start_soon(task.run)
            await result_of(self._builder.submit(self.roster.start))
            self.started.set()
            if not self._stops_once_started:
                self.error = await self.outbox.run(recovery.resume) or self.roster.outcomes.error()
                self.session.complete = self.error is None
            nursery.cancel_scope.cancel()
