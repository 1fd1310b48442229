"""The event loop on which a user's async functions and iterables run."""

from __future__ import annotations

import contextvars
import inspect
import threading
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, Awaitable, Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

import sniffio
import trio

from ..graph.errors import SourceError
from ..graph.protocols import SourceContext
from .waking import SIGNAL_POLL_SECONDS, Notifier, completed


class CallerLoop(ABC):
    """Runs a user's coroutines on the trio or asyncio loop that entered the run, on behalf of other threads.

    It is made on that loop's thread. Any thread may call `spawn`, `iterate`, `abandon` and `cancel`.
    """

    is_asyncio = False

    def __init__(self, schedule: Callable[..., object]) -> None:
        self.thread = threading.current_thread()
        self._schedule = schedule
        self._context = contextvars.copy_context()
        self._cancels: dict[Future[Any], Callable[[], object]] = {}
        self._awaited: set[Future[Any]] = set()
        self._endings = Notifier()
        self.cancelled = False

    @staticmethod
    def current() -> CallerLoop:
        return _TrioLoop() if sniffio.current_async_library() == "trio" else _AsyncioLoop()

    @property
    def is_running_here(self) -> bool:
        with suppress(sniffio.AsyncLibraryNotFoundError):
            return threading.current_thread() is self.thread and bool(sniffio.current_async_library())
        return False

    def spawn(self, work: Awaitable[Any]) -> Future[Any]:
        future: Future[Any] = Future()
        self._awaited.add(future)
        future.add_done_callback(self._awaited.discard)
        with suppress(RuntimeError):  # the loop has ended
            if not self.cancelled:
                self._schedule(self._begin, work, future)
                return future
        _discard(work, future)
        return future

    def iterate(self, items: AsyncIterable[Any], context: SourceContext) -> Iterator[Any]:
        """Yields the items of an async iterable to a source's thread.

        One task does all of the iterating, as generators that hold cancel scopes require.
        """
        offers: SimpleQueue[tuple[Any, Future[None]] | None] = SimpleQueue()

        async def pump() -> None:
            iterator = aiter(items)
            try:
                async for item in iterator:
                    offers.put((item, taken := Future[None]()))
                    await completed(taken)
            finally:
                # It is still running if the collector is closing a task whose loop has gone.
                if inspect.isasyncgen(iterator) and not iterator.ag_running:
                    await iterator.aclose()

        task = self.spawn(pump())
        task.add_done_callback(lambda _: offers.put(None))
        context.on_stop(lambda: self.abandon(task))
        try:
            while (offer := offers.get()) is not None:
                yield offer[0]
                offer[1].set_result(None)
        except GeneratorExit:
            if not context.stopping:
                self.abandon(task)
            raise
        if not task.cancelled():
            task.result()
        elif not self.cancelled:
            raise SourceError("its async iterable was cancelled before it ended")

    def cancel(self) -> None:
        """Cancels all that was spawned. Threads stop waiting at once, since the loop may never run again."""
        self.cancelled = True
        with suppress(RuntimeError):
            self._schedule(lambda: [cancel() for cancel in list(self._cancels.values())])
        for future in self._awaited.copy():
            future.cancel()

    def abandon(self, future: Future[Any]) -> None:
        """Cancels one thing that was spawned."""
        if not self.cancelled:  # a second cancellation would cut its clean-up short
            with suppress(RuntimeError):
                self._schedule(lambda: self._cancels.get(future, lambda: None)())

    @abstractmethod
    def poll_signals_until(self, is_done: Callable[[], bool]) -> None:
        """Keeps the loop from sleeping through Ctrl-C, until `is_done` returns true. Call it on the loop's thread."""

    async def unwound(self) -> None:
        """Waits until all that was cancelled has ended."""
        await self._endings.until(lambda: not self._cancels)

    def _begin(self, work: Awaitable[Any], future: Future[Any]) -> None:
        with suppress(RuntimeError):  # the loop is ending
            if not self.cancelled:
                self._cancels[future] = self._start(work, future)
                return
        _discard(work, future)

    @abstractmethod
    def _start(self, work: Awaitable[Any], future: Future[Any]) -> Callable[[], object]:
        """Starts a task that awaits `_settle` and then calls `_ended`. Returns the function that cancels it."""

    @staticmethod
    async def _settle(work: Awaitable[Any], future: Future[Any]) -> None:
        try:
            outcome = partial(future.set_result, await work)
        except (Exception, SystemExit) as error:
            outcome = partial(future.set_exception, error)
        with suppress(InvalidStateError):  # it was cancelled meanwhile
            outcome()

    def _ended(self, work: Awaitable[Any], future: Future[Any]) -> None:
        del self._cancels[future]
        if future.cancel():
            _discard(work, future)
        self._endings.notify()


def _discard(work: Awaitable[Any], future: Future[Any]) -> None:
    getattr(work, "close", lambda: None)()  # or Python warns that it was never awaited
    future.cancel()


class _TrioLoop(CallerLoop):
    def __init__(self) -> None:
        super().__init__(trio.lowlevel.current_trio_token().run_sync_soon)

    def poll_signals_until(self, is_done: Callable[[], bool]) -> None:
        """Does nothing, since every signal wakes trio."""

    def _start(self, work: Awaitable[Any], future: Future[Any]) -> Callable[[], object]:
        scope = trio.CancelScope()

        async def task() -> None:
            try:
                with scope:
                    await self._settle(work, future)
            finally:
                self._ended(work, future)

        # A nursery round the user's block would turn their exceptions into groups.
        trio.lowlevel.spawn_system_task(task, context=self._context.copy())
        return scope.cancel


class _AsyncioLoop(CallerLoop):
    is_asyncio = True

    def __init__(self) -> None:
        import asyncio

        self._loop = asyncio.get_running_loop()
        super().__init__(self._loop.call_soon_threadsafe)

    def poll_signals_until(self, is_done: Callable[[], bool]) -> None:
        if not is_done():
            self._loop.call_later(SIGNAL_POLL_SECONDS, self.poll_signals_until, is_done)

    def _start(self, work: Awaitable[Any], future: Future[Any]) -> Callable[[], object]:
        task = self._loop.create_task(self._settle(work, future), context=self._context.copy())
        task.add_done_callback(lambda _: self._ended(work, future))
        return task.cancel
