"""Waiting for another thread, from a plain thread, a trio task or an asyncio task alike."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

import sniffio
import trio

from ..devices.backend import Completion


def _alarm() -> tuple[Callable[..., None], Callable[[], Awaitable[object]]]:
    """A function for any thread to call, and one that puts this task to sleep until then."""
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
    """Keeps trio's cancellation out. That of asyncio comes once, so it can be caught."""
    return trio.CancelScope(shield=True) if sniffio.current_async_library() == "trio" else nullcontext()


async def completed(work: Completion) -> None:
    """Asking first spares a thread's wake-up, which costs more than most kernels."""
    if not work.done():
        wake, sleep = _alarm()
        work.add_done_callback(wake)
        await sleep()


async def result_of(work: Completion) -> Any:
    await completed(work)
    return work.result()


class Notifier:
    """Ring it after changing what a waiter's `ready` looks at. With no one waiting that costs nothing."""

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
            rings: SimpleQueue[None] = SimpleQueue()
            self._sleepers.append(wake := partial(rings.put, None))
            try:
                if not ready():
                    rings.get()
            finally:
                self._forget(wake)

    def _forget(self, wake: Callable[[], object]) -> None:
        if self._sleepers:
            try:  # noqa: SIM105, as this is on every frame's way
                self._sleepers.remove(wake)
            except ValueError:
                pass


class OneShot:
    """Something that happens once. Unlike a `Future` it has no lock, which Ctrl-C could leave held."""

    def __init__(self) -> None:
        self._outcomes: list[Any] = []
        self._bell = Notifier()

    def set(self, outcome: object = None) -> None:
        """The first outcome stands."""
        self._outcomes.append(outcome)
        self._bell.notify()

    def done(self) -> bool:
        return bool(self._outcomes)

    def block(self) -> Any:
        self._bell.block_until(self.done)
        return self._outcomes[0]

    async def wait(self) -> Any:
        await self._bell.until(self.done)
        return self._outcomes[0]
