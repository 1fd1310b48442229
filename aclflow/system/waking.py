"""Waiting for another thread, from a plain thread, a trio task or an asyncio task alike."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Protocol

import sniffio
import trio

# Python handles a signal only once the main thread runs. Ctrl-C does not wake that thread on Windows, nor elsewhere if
# it reaches another thread or comes just as a wait begins. A wait therefore wakes by itself at this interval.
SIGNAL_POLL_SECONDS = 0.1


class Work(Protocol):
    """Something that another thread will finish, such as a `Future` or a device's job."""

    def done(self) -> bool: ...

    def add_done_callback(self, callback: Callable[[Any], object], /) -> None: ...

    def result(self) -> Any: ...


def _alarm() -> tuple[Callable[..., None], Callable[[], Awaitable[object]]]:
    """Returns a function that any thread may call, and one that puts this task to sleep until that call."""
    if sniffio.current_async_library() == "trio":
        event: Any = trio.Event()
        schedule: Callable[..., object] = trio.lowlevel.current_trio_token().run_sync_soon
    else:
        import asyncio

        event, schedule = asyncio.Event(), asyncio.get_running_loop().call_soon_threadsafe

    def wake(*_: object) -> None:
        with suppress(RuntimeError):  # the loop has ended
            schedule(event.set)

    return wake, event.wait


async def checkpoint() -> None:
    if sniffio.current_async_library() == "trio":
        await trio.lowlevel.checkpoint()
    else:
        import asyncio

        await asyncio.sleep(0)


def shielded() -> AbstractContextManager[object]:
    """Returns a scope that trio does not cancel. asyncio needs none, since it cancels a task only once."""
    return trio.CancelScope(shield=True) if sniffio.current_async_library() == "trio" else nullcontext()


async def completed(work: Work) -> None:
    """Waits until `work` has ended, whether it succeeded or not."""
    if not work.done():
        wake, sleep = _alarm()
        work.add_done_callback(wake)
        await sleep()


async def result_of(work: Work) -> Any:
    await completed(work)
    return work.result()


class Notifier:
    """Lets threads and tasks wait for a condition that another thread makes true.

    Call `notify` after changing anything that a waiter's `ready` function looks at. It takes no lock, and
    costs nothing if no one is waiting.
    """

    def __init__(self) -> None:
        self._sleepers: list[Callable[[], object]] = []

    def notify(self) -> None:
        if self._sleepers:
            for wake in self._sleepers.copy():
                wake()
                self._forget(wake)  # only now, so that Ctrl-C in between loses no sleeper

    async def until(self, ready: Callable[[], object]) -> None:
        while not ready():
            wake, sleep = _alarm()
            self._sleepers.append(wake)
            try:
                if not ready():
                    await sleep()
            finally:
                self._forget(wake)

    def block_until(self, ready: Callable[[], object]) -> None:
        while not ready():
            wakes: SimpleQueue[None] = SimpleQueue()
            self._sleepers.append(wake := partial(wakes.put, None))
            try:
                if not ready():
                    wakes.get(timeout=SIGNAL_POLL_SECONDS)
            except Empty:
                pass
            finally:
                self._forget(wake)

    def block_for(self, ready: Callable[[], object], seconds: float) -> None:
        """Waits until `ready`, or else for at most this long."""
        deadline = time.monotonic() + seconds
        while not ready() and (left := deadline - time.monotonic()) > 0:
            wakes: SimpleQueue[None] = SimpleQueue()
            self._sleepers.append(wake := partial(wakes.put, None))
            try:
                if not ready():
                    wakes.get(timeout=left)
            except Empty:
                return
            finally:
                self._forget(wake)

    def _forget(self, wake: Callable[[], object]) -> None:
        if self._sleepers:
            try:  # noqa: SIM105, as this is on every frame's way
                self._sleepers.remove(wake)
            except ValueError:
                pass


class OneShot:
    """An event that happens once and carries a value. Unlike a `Future`, it has no lock for Ctrl-C to leave held."""

    def __init__(self) -> None:
        self._outcomes: list[Any] = []
        self._notifier = Notifier()

    def set(self, outcome: object = None) -> None:
        """Wakes the waiters. Only the outcome of the first call counts."""
        self._outcomes.append(outcome)
        self._notifier.notify()

    def done(self) -> bool:
        return bool(self._outcomes)

    def block(self) -> Any:
        self._notifier.block_until(self.done)
        return self._outcomes[0]

    async def wait(self) -> Any:
        await self._notifier.until(self.done)
        return self._outcomes[0]
