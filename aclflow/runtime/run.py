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
    """One execution of a graph. Enter it with `with` or `async with`, and iterate over it to get each `Frame`.

    Leaving the block for any reason ends the run and finishes its files. At most one error is raised.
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
                self._start(caller := CallerLoop.current())
                caller.poll_signals_until(self._executor.finished.done)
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
        """Ends the run in the same way as leaving its block. A loop over the run then ends without an error.

        This method returns immediately. You can call it from any thread or signal handler, even before the run has
        started.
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
        """Waits until the sources end, and discards the results. Inside `async with`, you must await it."""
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
        """Processes one set of `inputs`, and returns its `Frame`. Inside `async with`, you must await it.

        Many calls may be in progress at once. `params` maps params, or their names, to values that apply only to this
        call.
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
        """Changes one or more params together, starting with the next frame that enters the graph.

        `values` maps params, or their names, to new values. The change applies to this run, or only to the source named
        `source`. Values that you set before entering the run apply from its first frame.
        """
        self._refuse_if_inherited()
        self._executor.set(self._executor.by_param(values, "set"), source)

    def add_source(
        self, name: str, source: Stream | tuple[Stream, ...], *, params: Mapping[Any, Any] | None = None
    ) -> Awaitable[None]:
        """Adds a source to the graph's `merge`, and starts it. It takes effect immediately, so awaiting it is optional.

        `params` sets values for this source from its first frame, in the same form as for `set`.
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
        """Stops a source of the graph's `merge`, and discards its state, params and statistics.

        Frames that are already being processed still arrive. The call takes effect immediately, so awaiting it is
        optional.
        """
        self._with_sources().remove_source(name)
        return _Done()

    def stats(self) -> Stats:
        """Returns a `Stats` snapshot. You can call it from any thread, even after the run has ended."""
        return self._ready().stats()

    def plan(self) -> Plan:
        """Returns the `Plan`, which describes the stages, their devices and their fused kernels, and can be drawn."""
        return self._ready().plan()

    def explain(self, *, kernels: bool = False) -> str:
        """Returns the plan as text, including the kernels and the memory for each frame size that is in use.

        With `kernels=True`, the text also includes the kernels' generated source code.
        """
        return self._ready().explain(kernels=kernels)

    def placement(self) -> dict[str, str | None]:
        """Maps each running source to its device, as a key of `stats().devices`, or to None if it has none yet."""
        return self._with_sources().placement()

    @property
    def preview_url(self) -> str | None:
        """The address of the live page, once a run with `preview=` has been entered."""
        return self._page.url if self._page else None


def _frame(outcome: Frame | Error) -> Frame:
    if isinstance(outcome, Error):
        raise outcome
    return outcome
