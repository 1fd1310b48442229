"""Threads that take calls in order. Unlike an executor's, they never hold up the interpreter's exit."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


def settle(future: Future[Any], function: Callable[..., object], *args: object) -> None:
    """Give `future` the outcome of a call."""
    try:
        result = function(*args)
    except BaseException as error:
        future.set_exception(error)
    else:
        future.set_result(result)


class Workers:
    """Up to `count` threads, started as calls arrive. One thread at a time may call `submit`."""

    def __init__(self, name: str, count: int = 1) -> None:
        self._name, self._count = f"aclflow {name}", count
        self._calls: SimpleQueue[tuple[Any, ...] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._closed = False

    def submit(self, function: Callable[..., T], *args: object) -> Future[T]:
        future: Future[T] = Future()
        if self._closed:
            future.cancel()
            return future
        if len(self._threads) < self._count:
            thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
            thread.start()
            self._threads.append(thread)
        self._calls.put((future, function, *args))
        return future

    def _serve(self) -> None:
        while (call := self._calls.get()) is not None:
            if self._closed:
                call[0].cancel()
            else:
                settle(*call)
            del call  # an idle thread must not keep a frame's memory from the pool

    def close(self, deadline: float | None = None) -> None:
        """Drop the calls not yet begun, and wait for the others, at most until the monotonic `deadline`."""
        self._closed = True
        for _ in self._threads:
            self._calls.put(None)
        for thread in self._threads:
            thread.join(None if deadline is None else max(0, deadline - time.monotonic()))
