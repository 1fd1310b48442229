"""The three front ends, trio, asyncio and blocking, as one object."""

from __future__ import annotations

import logging
import threading
from collections.abc import Awaitable, Generator, Mapping
from typing import Any, Self, cast

from ..graph.errors import Error, GraphError, printable
from ..graph.params import Param
from ..graph.stream import Stream
from .admission.requests import Requests
from .admission.roster import unknown_source
from .blueprint import Blueprint
from .caller import CallerLoop
from .engine import Engine
from .frame import Frame
from .options import Options
from .parameters import Parameters
from .process import open_engines
from .reports.explain import explain, kernel_sources
from .reports.plan import Plan
from .reports.planning import plan_of_run
from .stats import Stats
from .waking import checkpoint, shielded

_log = logging.getLogger("aclflow")
# The collector may close a generator that holds a run on one of that run's own threads, which cannot outwait it.
_COLLECTED_SECONDS = 1.0


class _Done:
    """Unlike a coroutine, it may be left unawaited."""

    def __await__(self) -> Generator[Any, None, None]:
        return checkpoint().__await__()


def _frame(outcome: Frame | Error) -> Frame:
    if isinstance(outcome, Error):
        raise outcome
    return outcome


class Run:
    """One pass over a graph's source. Enter it with `with` or `async with`; leaving the block ends it."""

    _started: Engine | None = None

    def __init__(self, blueprint: Blueprint, options: Options) -> None:
        self._blueprint, self._options = blueprint, options
        self._parameters = Parameters(blueprint.params)
        self._caller: CallerLoop | None = None
        self._reported: Error | None = None
        self._stopped = False

    def __del__(self) -> None:
        if self._started is not None:
            self._started.abandon()

    @property
    def _engine(self) -> Engine:
        if self._started is not None and self._started.assembled:
            return self._started
        if self._started is not None and self._started.inherited:
            raise GraphError(
                "this run belongs to the process that forked this one; "
                "start processes with `spawn`, and a run of their own in each"
            )
        raise GraphError("the run has not started; use `with graph.run() as run:` or `async with`")

    @property
    def preview_url(self) -> str | None:
        """The address of the live page, once a run with `preview=` has been entered."""
        return None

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
            Run.__exit__(self, type(error))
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

    def _streaming(self) -> Engine:
        if self._engine.requests is not None:
            raise GraphError(
                "this graph has inputs and no source; give it frames with run.submit or graph.apply"
            )
        return self._engine

    def _has_news(self) -> bool:
        return bool(self._engine.outbox) or self._engine.finished.done()

    def _raise_failure(self) -> None:
        error: Error | None = self._engine.error or self._engine.closing_error
        if error is not None and self._reported is None:
            self._reported = error
            raise error

    def __iter__(self) -> Self:
        self._streaming()
        return self

    def __next__(self) -> Frame:
        engine = self._streaming()
        if self._caller is not None and self._caller.thread is threading.current_thread():
            raise GraphError("a plain `for` would block the event loop; after `async with`, use `async for`")
        while (frame := engine.outbox.take()) is None:
            if engine.finished.done() and not engine.outbox:
                self._raise_failure()
                raise StopIteration
            engine.outbox.bell.block_until(self._has_news)
        return frame

    def __aiter__(self) -> Self:
        self._streaming()
        return self

    async def __anext__(self) -> Frame:
        engine = self._streaming()
        if self._has_news():
            await checkpoint()
        while (frame := engine.outbox.take()) is None:
            if engine.finished.done() and not engine.outbox:
                self._raise_failure()
                raise StopAsyncIteration
            await engine.outbox.bell.until(self._has_news)
        return frame

    def wait(self) -> Any:
        """Run to the end of the source, throwing results away. After `async with`, await it."""
        engine = self._streaming()
        engine.outbox.drain()
        if self._caller is not None:
            return self._wait()
        engine.finished.block()
        self._raise_failure()
        return None

    async def _wait(self) -> None:
        await checkpoint()
        await self._engine.finished.wait()
        self._raise_failure()

    def submit(self, /, **inputs: Any) -> Any:
        """The `Frame` for these inputs. After `async with`, await it. Many may be submitted at once."""
        if self._caller is not None:
            return self._submit(inputs)
        with self._requests.asking(inputs) as reply:
            return _frame(reply.block())

    @property
    def _requests(self) -> Requests:
        if self._engine.requests is None:
            raise GraphError(
                f"this graph reads from {self._blueprint.origin}; build it on n.input(name) to submit"
            )
        return self._engine.requests

    async def _submit(self, inputs: Mapping[str, Any]) -> Frame:
        with self._requests.asking(inputs) as reply:
            return _frame(await reply.wait())

    def set(self, values: Mapping[Param, Any], source: str | None = None) -> None:
        """Change params together, from the next frame admitted, for this run or for one of its sources."""
        if self._started is not None and (source is not None or self._started.inherited):
            return self._engine.roster.set(values, cast(str, source))
        if source is not None and source not in (names := self._blueprint.source_names):
            raise unknown_source(source, names)
        return self._parameters.set(values, source)

    def add_source(self, name: str, source: Stream | tuple[Stream, ...]) -> Awaitable[None]:
        """Start one more source of the graph's `merge`. It acts at once, so awaiting it is optional."""
        self._engine.roster.add(name, source)
        return _Done()

    def remove_source(self, name: str) -> Awaitable[None]:
        """Stop a source of the graph's `merge`, and forget its state, params and statistics.

        Its frames that are in flight still arrive. It acts at once, so awaiting it is optional.
        """
        self._engine.roster.remove(name)
        return _Done()

    def stats(self) -> Stats:
        """Counts and times so far. Any thread may ask, also after the run has closed."""
        return self._engine.stats()

    def plan(self) -> Plan:
        """The stages, their devices and what has fused, as data that can be drawn."""
        return plan_of_run(self._blueprint, self._engine.stats().sources, self._engine.tasks)

    def explain(self, *, kernels: bool = False) -> str:
        """The stages, and for each size of frame seen so far, their kernels and memory.

        With `kernels`, their generated source follows.
        """
        engine = self._engine
        plan = explain(engine.session, engine.roster.label, engine.tasks)
        return "\n\n".join([plan, *(kernel_sources(engine.tasks) if kernels else ())])

    def stop(self) -> None:
        """End the run as leaving its block does, so that a loop over it ends, with no error.

        It returns at once. Any thread or signal handler may call it, also before the run has started.
        """
        self._stopped = True
        if (engine := self._started) is not None:
            engine.stop_once_started()
