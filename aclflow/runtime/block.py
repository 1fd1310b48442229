"""Entering and leaving a run, from any of the three front ends."""

from __future__ import annotations

import logging
import threading
from typing import Self

from ..graph.errors import Error, GraphError, printable
from ..system.waking import shielded
from .blueprint import Blueprint
from .caller import CallerLoop
from .engine import Engine
from .options import Options
from .parameters import Parameters
from .process import open_engines

_log = logging.getLogger("aclflow")
# The collector may close a generator that holds a run on one of that run's own threads, which cannot outwait it.
_COLLECTED_SECONDS = 1.0


class Block:
    """However it is left, files are finished and one error is raised."""

    _started: Engine | None = None
    _warns_if_unused = True

    def __init__(self, blueprint: Blueprint, options: Options) -> None:
        self._blueprint, self._options = blueprint, options
        self._parameters = Parameters(blueprint.params)
        self._caller: CallerLoop | None = None
        self._reported: Error | None = None
        self._stopped = False

    def __del__(self) -> None:
        if self._started is not None:
            self._started.abandon()
        elif self._warns_if_unused and not self._stopped:
            _log.warning(
                "a run was never entered, so it did nothing; use `with graph.run() as run: run.wait()`"
            )

    @property
    def _engine(self) -> Engine:
        if self._started is not None and self._started.assembled:
            return self._started
        self._refuse_if_inherited()
        self._warns_if_unused = False  # this says as much
        raise GraphError("the run has not started; use `with graph.run() as run:` or `async with`")

    def _refuse_if_inherited(self) -> None:
        if self._started is not None and self._started.inherited:
            raise GraphError(
                "this run belongs to the process that forked this one; "
                "start processes with `spawn`, and a run of their own in each"
            )

    def _make_engine(self, caller: CallerLoop | None) -> Engine:
        if self._started is not None:
            raise GraphError("a run can be entered once; call graph.run() again for another")
        self._caller = caller
        engine = self._started = Engine(self._blueprint, self._options, self._parameters, caller)
        open_engines.add(engine)
        if self._stopped:
            engine.stop_once_started()
        return engine

    def __enter__(self) -> Self:
        engine = self._make_engine(None)
        try:
            engine.start()
            engine.started.block()
            self._raise_failure_to_start(engine)
        except BaseException as error:
            self.__exit__(type(error))
            raise
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if (engine := self._started) is None or engine.inherited:
            return
        if kind is GeneratorExit and threading.current_thread().name.startswith("aclflow"):
            engine.abandon(_COLLECTED_SECONDS)
            return
        engine.close()
        open_engines.discard(engine)
        if engine.closing_error is None or isinstance(self._reported, type(engine.closing_error)):
            return  # whatever could not be written cannot be finished either
        if kind is None and self._reported is None:
            raise engine.closing_error
        _log.error("%s", printable(engine.closing_error))  # another exception must not hide it

    async def __aenter__(self) -> Self:
        engine = self._make_engine(CallerLoop.current())
        try:
            engine.start()
            await engine.started.wait()
            self._raise_failure_to_start(engine)
        except BaseException as error:
            await self.__aexit__(type(error))
            raise
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Files are finished even if the task is being cancelled."""
        try:
            try:
                await self._ending()
            except BaseException:  # Ctrl-C, or asyncio's cancellation. After a second one, `__exit__` blocks
                await self._ending()
                raise
        except BaseException as error:
            self.__exit__(type(error))
            raise
        self.__exit__(kind)

    async def _ending(self) -> None:
        engine, caller = self._started, self._caller
        if engine is None or engine.inherited or caller is None or not caller.is_running_here:
            return
        engine.stop()
        with shielded():
            await engine.finished.wait()
            await caller.unwound()

    @staticmethod
    def _raise_failure_to_start(engine: Engine) -> None:
        if engine.error is not None and not engine.assembled:
            raise engine.error

    def _raise_failure(self) -> None:
        error: Error | None = self._engine.error or self._engine.closing_error
        if error is not None and self._reported is None:
            self._reported = error
            raise error
