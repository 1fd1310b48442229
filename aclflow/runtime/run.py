"""The three front ends, trio, asyncio and blocking, as one object."""

from __future__ import annotations

import threading
from collections.abc import Awaitable, Generator, Mapping
from typing import Any, Self

from ..graph.errors import Error, GraphError, brief
from ..graph.params import Param
from ..graph.stream import Stream
from ..observe.plan import Plan
from ..observe.stats import Stats
from ..system.waking import checkpoint
from .admission.requests import Requests
from .admission.roster import unknown_source
from .block import Block
from .engine import Engine
from .frame import Frame
from .reports.explain import explain, kernel_sources
from .reports.planning import plan_of_run


class _Done:
    """Unlike a coroutine, it may be left unawaited."""

    def __await__(self) -> Generator[Any, None, None]:
        return checkpoint().__await__()


def _frame(outcome: Frame | Error) -> Frame:
    if isinstance(outcome, Error):
        raise outcome
    return outcome


class Run(Block):
    """One pass over a graph's source. Enter it with `with` or `async with`; leaving the block ends it."""

    @property
    def preview_url(self) -> str | None:
        """The address of the live page, once a run with `preview=` has been entered."""
        return None

    def _streaming(self) -> Engine:
        if self._engine.requests is not None:
            raise GraphError(
                "this graph has inputs and no source; give it frames with run.submit or graph.apply"
            )
        return self._engine

    def _has_news(self) -> bool:
        return bool(self._engine.outbox) or self._engine.finished.done()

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
        self._refuse_if_inherited()
        if not isinstance(values, Mapping):
            raise GraphError(f"set takes a dict, as in run.set({{param: value}}), not {brief(values)}")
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
