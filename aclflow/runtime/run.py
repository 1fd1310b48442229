"""The three front ends, trio, asyncio and blocking, as one object."""

from __future__ import annotations

import logging
import threading
from collections.abc import Awaitable, Generator, Mapping
from concurrent.futures import Future
from typing import Any, Self

import sniffio
import trio

from ..graph.errors import Error, GraphError, printable
from ..graph.params import Param
from ..graph.stream import Stream
from .admission.roster import unknown_source
from .blueprint import Blueprint
from .caller import CallerLoop
from .engine import Engine
from .frame import Frame
from .options import Options
from .parameters import Parameters
from .reports.plan import Plan
from .stats import Stats
from .waking import checkpoint, completed, result_of

_log = logging.getLogger("aclflow")


class _Done:
    """Unlike a coroutine, it may be left unawaited."""

    def __await__(self) -> Generator[Any, None, None]:
        return checkpoint().__await__()


class Run:
    """One pass over a graph's source. Enter it with `with` or `async with`; leaving the block ends it."""

    def __init__(self, blueprint: Blueprint, options: Options) -> None:
        self._blueprint, self._options = blueprint, options
        self._parameters = Parameters(blueprint.params)
        self._started: Engine | None = None
        self._caller: CallerLoop | None = None
        self._reported = self._stopped = False

    @property
    def _engine(self) -> Engine:
        if self._started is None or not self._started.assembled:
            raise GraphError("the run has not started; use `with graph.run() as run:` or `async with`")
        return self._started

    @property
    def preview_url(self) -> str | None:
        """The address of the live page, once a run with `preview=` has been entered."""
        return None

    def _start(self) -> Engine:
        if self._started is not None:
            raise GraphError("a run can be entered once; call graph.run() again for another")
        self._started = Engine(self._blueprint, self._options, self._parameters, self._caller)
        self._started.start()
        if self._stopped:
            self.stop()
        return self._started

    def __enter__(self) -> Self:
        engine = self._start()
        try:
            engine.started.result()
            self._raise_failure_to_start(engine)
        except BaseException:
            engine.close()
            raise
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        engine = self._engine
        engine.close()
        if engine.closing_error is not None and not self._reported:
            if kind is None:
                raise engine.closing_error
            if not issubclass(kind, Exception):  # an interrupt goes on its way, and must not hide this
                _log.error("%s", printable(engine.closing_error))

    async def __aenter__(self) -> Self:
        self._caller = CallerLoop.current()
        engine = self._start()
        try:
            await completed(engine.started)
            self._raise_failure_to_start(engine)
        except BaseException:
            await self._stop(engine)
            engine.close()
            raise
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await self._stop(self._engine)
        self.__exit__(kind)

    async def _stop(self, engine: Engine) -> None:
        """Files are finished even if the task is being cancelled."""
        assert self._caller is not None
        engine.stop()
        if sniffio.current_async_library() == "trio":
            with trio.CancelScope(shield=True):
                await completed(engine.finished)
                await self._caller.unwound()
            return
        try:
            await completed(engine.finished)
            await self._caller.unwound()
        except BaseException:  # asyncio cannot be shielded from a second cancellation, so this one blocks
            engine.close()
            raise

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
        if error is not None and not self._reported:
            self._reported = True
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
        engine.finished.result()
        self._raise_failure()
        return None

    async def _wait(self) -> None:
        await checkpoint()
        await self._engine.outbox.bell.until(self._engine.finished.done)
        self._raise_failure()

    def submit(self, /, **inputs: Any) -> Any:
        """The `Frame` for these inputs. After `async with`, await it. Many may be submitted at once."""
        return self._request(inputs).result() if self._caller is None else self._submit(inputs)

    def _request(self, inputs: Mapping[str, Any]) -> Future[Frame]:
        if self._engine.requests is None:
            raise GraphError(
                f"this graph reads from {self._blueprint.origin}; build it on n.input(name) to submit"
            )
        return self._engine.requests.add(inputs)

    async def _submit(self, inputs: Mapping[str, Any]) -> Frame:
        reply = self._request(inputs)
        try:
            frame: Frame = await result_of(reply)
        finally:
            reply.cancel()
        return frame

    def set(self, values: Mapping[Param, Any], source: str | None = None) -> None:
        """Change params together, from the next frame admitted, for this run or for one of its sources."""
        if source is not None and self._started is not None:
            return self._engine.roster.set(values, source)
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
        return self._engine.stats()

    def plan(self) -> Plan:
        """The stages, their devices and what has fused, as data that can be drawn."""
        return self._engine.plan()

    def explain(self, *, kernels: bool = False) -> str:
        """The stages, and for each size of frame seen so far, their kernels and memory.

        With `kernels`, their generated source follows.
        """
        return self._engine.explain(kernels)

    def stop(self) -> None:
        """End the run as leaving its block does, so that a loop over it ends, with no error.

        It returns at once. Any thread or signal handler may call it, also before the run has started.
        """
        self._stopped = True
        if (engine := self._started) is not None:
            engine.started.add_done_callback(lambda _: engine.stop())
