"""Waiting for another thread, from a plain thread, a trio task or an asyncio task alike."""

from __future__ import annotations

import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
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


async def completed(work: Completion) -> None:
    """Asking first spares a thread's wake-up, which costs more than most kernels."""
    if not work.done():
        wake, sleep = _alarm()
        work.add_done_callback(wake)
        await sleep()


async def result_of(work: Completion) -> Any:
    await completed(work)
    return work.result()


class Bell:
    """Ring it after changing what a waiter's `ready` looks at. With no one waiting that costs nothing."""

    def __init__(self) -> None:
        self._sleepers: list[Callable[[], object]] = []

    def ring(self) -> None:
        while self._sleepers:
            with suppress(IndexError):
                self._sleepers.pop()()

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
            lock = threading.Lock()
            lock.acquire()
            self._sleepers.append(wake := lock.release)
            try:
                if not ready():
                    lock.acquire()
            finally:
                self._forget(wake)

    def _forget(self, wake: Callable[[], object]) -> None:
        if self._sleepers:
            with suppress(ValueError):
                self._sleepers.remove(wake)
