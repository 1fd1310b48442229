"""The one object through which a caller uses a run, from a plain thread, from trio or from asyncio."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Awaitable, Generator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

from ..graph.errors import Error, GraphError, brief, printable
from ..graph.params import Param
from ..graph.stream import Stream
from ..observe.page.page import Page
from ..observe.plan import Plan
from ..observe.stats import Stats
from ..system.caller_loop import CallerLoop
from ..system.waking import checkpoint, shielded
from .executor import Executor, open_executors
from .results import Frame

_log = logging.getLogger("aclflow")
_COLLECTED_SECONDS, _POLL_SECONDS = 1.0, 0.005


class _Done:
    """An awaitable that, unlike a coroutine, may be left unawaited."""

    def __await__(self) -> Generator[Any, None, None]:
        return checkpoint().__await__()


class Run:
    """One pass over a graph's sources. Enter it with `with` or `async with`, and iterate over it to get frames.

    Leaving the block ends the run and finishes its files, however the block is left, and at most one error is raised.
    """

    def __init__(self, executor: Executor, page: Page | None = None) -> None:
        self._executor, self._page = executor, page
        self._caller: CallerLoop | None = None
        self._reported: Error | None = None
        self._is_entered = self._is_stopped = False
        self._warns_if_unused = True

    def __del__(self) -> None:
        if self._is_entered:
            self._executor.abandon()
            if self._page is not None and not self._executor.is_inherited:
                self._page.stop()
        elif self._warns_if_unused and not self._is_stopped:
            _log.warning(
                "a run was never entered, so it did nothing; use `with graph.run() as run: run.wait()`"
            )

    # Entering and leaving.

    def _opening_page(self) -> AbstractContextManager[None]:
        """Takes the page's port before anything else starts. Requests wait in its backlog until the run has."""
        if self._is_entered:
            raise GraphError("a run can be entered once; call graph.run() again for another")
        self._warns_if_unused = False
        return self._page.opening(self._executor) if self._page else nullcontext()

    def _start(self, caller: CallerLoop | None) -> None:
        self._caller, self._is_entered = caller, True
        open_executors.add(self._executor)
        if self._is_stopped:
            self._executor.stop(once_started=True)
        self._executor.start(caller)

    def _raise_failure_to_start(self) -> None:
        if self._executor.error is not None and not self._executor.is_ready:
            raise self._executor.error

    def __enter__(self) -> Self:
        page = self._opening_page()
        try:
            with page:
                self._start(None)
                self._executor.started.block()
                self._raise_failure_to_start()
        except BaseException as error:
            self.__exit__(type(error))
            raise
        return self

    async def __aenter__(self) -> Self:
        page = self._opening_page()
        try:
            with page:
                self._start(CallerLoop.current())
                await self._executor.started.wait()
                self._raise_failure_to_start()
        except BaseException as error:
            await self.__aexit__(type(error))
            raise
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        executor = self._executor
        if not self._is_entered or executor.is_inherited:
            return
        if kind is GeneratorExit and threading.current_thread().name.startswith("aclflow"):
            # The collector is closing a generator that holds the run, perhaps on a thread that the run would wait for.
            executor.abandon()
            deadline = time.monotonic() + _COLLECTED_SECONDS
            while not executor.finished.done() and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
            return
        try:
            if self._page is not None:
                executor.stop()
                self._page.close()
        finally:
            executor.close()
        if executor.closing_error is None or isinstance(self._reported, type(executor.closing_error)):
            return  # What could not be written cannot be finished either.
        if kind is None and self._reported is None:
            raise executor.closing_error
        _log.error("%s", printable(executor.closing_error))  # Another exception must not hide it.

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Finishes the run's files even if the task is being cancelled."""
        try:
            try:
                await self._ending()
            except BaseException:
                # This is Ctrl-C or asyncio's cancellation. After a second one, `__exit__` blocks.
                await self._ending()
                raise
        except BaseException as error:
            self.__exit__(type(error))
            raise
        self.__exit__(kind)

    async def _ending(self) -> None:
        executor, caller = self._executor, self._caller
        if executor.is_inherited or caller is None or not caller.is_running_here:
            return
        executor.stop()
        if self._page is not None:
            self._page.stop()
        with shielded():
            await executor.finished.wait()
            await caller.unwound()

    def stop(self) -> None:
        """Ends the run as leaving its block does, so that a loop over it ends, with no error.

        It returns at once. Any thread or signal handler may call it, also before the run has started.
        """
        self._is_stopped = True
        if self._is_entered:
            self._executor.stop(once_started=True)

    # Taking frames.

    def _refuse_if_inherited(self) -> None:
        if self._executor.is_inherited:
            raise GraphError(
                "this run belongs to the process that forked this one; "
                "start processes with `spawn`, and a run of their own in each"
            )

    def _ready(self) -> Executor:
        if self._executor.is_ready:
            return self._executor
        self._refuse_if_inherited()
        self._warns_if_unused = False  # This error says as much.
        raise GraphError("the run has not started; use `with graph.run() as run:` or `async with`")

    def _with_sources(self) -> Executor:
        self._refuse_if_inherited()
        return self._executor if self._executor.has_sources_before_start else self._ready()

    def _streaming(self) -> Executor:
        if self._ready().takes_inputs:
            raise GraphError(
                "this graph has inputs and no source; give it frames with run.submit or graph.apply"
            )
        return self._executor

    def _has_news(self) -> bool:
        return self._executor.has_results() or self._executor.finished.done()

    def _is_at_end(self) -> bool:
        """Returns whether the last frame has been taken. It first raises the run's error, once."""
        if not self._executor.finished.done() or self._executor.has_results():
            return False
        self._raise_failure()
        return True

    def _raise_failure(self) -> None:
        error = self._executor.error or self._executor.closing_error
        if error is not None and self._reported is None:
            self._reported = error
            raise error

    def __iter__(self) -> Self:
        self._streaming()
        return self

    def __next__(self) -> Frame:
        executor = self._executor
        if self._caller is not None and self._caller.thread is threading.current_thread():
            raise GraphError("a plain `for` would block the event loop; after `async with`, use `async for`")
        while not executor.is_ready or (frame := executor.take()) is None:
            self._streaming()
            if self._is_at_end():
                raise StopIteration
            executor.notifier.block_until(self._has_news)
        return frame

    def __aiter__(self) -> Self:
        self._streaming()
        return self

    async def __anext__(self) -> Frame:
        executor = self._streaming()
        if self._has_news():
            await checkpoint()
        while (frame := executor.take()) is None:
            if self._is_at_end():
                raise StopAsyncIteration
            await executor.notifier.until(self._has_news)
        return frame

    def wait(self) -> Any:
        """Runs to the end of the sources, and discards the results. After `async with`, await it."""
        self._streaming().discard_results()
        if self._caller is not None:
            return self._wait()
        self._executor.finished.block()
        self._raise_failure()
        return None

    async def _wait(self) -> None:
        await checkpoint()
        await self._executor.finished.wait()
        self._raise_failure()

    def submit(self, params: Mapping[Any, Any] | None = None, /, **inputs: Any) -> Any:
        """Returns the `Frame` for these inputs. After `async with`, await it. Many may be submitted at once.

        `params` gives values to params, or to their names, for this call alone.
        """
        values = {} if params is None else self._executor.by_param(params, "submit")
        if self._caller is not None:
            return self._submit(values, inputs)
        with self._ready().submit(values, inputs) as reply:
            return _frame(reply.block())

    async def _submit(self, params: Mapping[Param, Any], inputs: Mapping[str, Any]) -> Frame:
        with self._ready().submit(params, inputs) as reply:
            return _frame(await reply.wait())

    # Changing and observing the run.

    def set(self, values: Mapping[Any, Any], source: str | None = None) -> None:
        """Changes params together, from the next frame admitted, for this run or for one of its sources.

        A key is a `Param` or its name. Values that are set before the run is entered hold from the first frame.
        """
        self._refuse_if_inherited()
        self._executor.set(self._executor.by_param(values, "set"), source)

    def add_source(
        self, name: str, source: Stream | tuple[Stream, ...], *, params: Mapping[Any, Any] | None = None
    ) -> Awaitable[None]:
        """Starts one more source of the graph's `merge`. It acts at once, so awaiting it is optional.

        `params` gives the source its own values, as `set` does, from its first frame.
        """
        executor = self._with_sources()
        try:
            if not isinstance(params, Mapping | None):
                raise GraphError(f"params={brief(params)} is not valid; use a dict such as {{param: value}}")
            values = executor.by_param(params or {}, "add_source")
            executor.parameters.checked(values)
            executor.add_source(name, source, values)
        except Error as error:
            raise error._at("add_source") from error.__cause__
        return _Done()

    def remove_source(self, name: str) -> Awaitable[None]:
        """Stops a source of the graph's `merge`, and forgets its state, params and statistics.

        Its frames that are in flight still arrive. It acts at once, so awaiting it is optional.
        """
        self._with_sources().remove_source(name)
        return _Done()

    def stats(self) -> Stats:
        """Returns the counts and times so far. Any thread may ask, also after the run has closed."""
        return self._ready().stats()

    def plan(self) -> Plan:
        """Returns the stages, their devices and what has fused, as data that can be drawn."""
        return self._ready().plan()

    def explain(self, *, kernels: bool = False) -> str:
        """Returns the stages as text, with the kernels and the memory for each size of frame that is in use.

        With `kernels`, their generated source follows.
        """
        return self._ready().explain(kernels=kernels)

    def placement(self) -> dict[str, str | None]:
        """Returns where each running source is processed, as a key of `stats().devices`, or None if nowhere yet."""
        return self._with_sources().placement()

    @property
    def preview_url(self) -> str | None:
        """The address of the live page, once a run with `preview=` has been entered."""
        return self._page.url if self._page else None


def _frame(outcome: Frame | Error) -> Frame:
    if isinstance(outcome, Error):
        raise outcome
    return outcome
