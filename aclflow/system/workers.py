"""A pool of threads that run calls in order. Unlike an executor's threads, they never delay the interpreter's exit."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

from . import deadlines

T = TypeVar("T")


def settle(future: Future[Any], function: Callable[..., object], *args: object) -> None:
    """Calls `function`, and gives its result or its exception to `future`."""
    try:
        result = function(*args)
    except BaseException as error:
        future.set_exception(error)
    else:
        future.set_result(result)


class Workers:
    """A pool of up to `count` threads, which are started as calls arrive. Any thread may give it work."""

    def __init__(self, name: str, count: int = 1) -> None:
        self._name, self._count = f"aclflow {name}", count
        self._calls: SimpleQueue[tuple[Any, ...] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._starting = threading.Lock()
        self._closed = False

    def submit(self, function: Callable[..., T], *args: object) -> Future[T]:
        """Queues a call and returns its future, which is cancelled if the pool closes before the call begins."""
        future: Future[T] = Future()
        if self._closed:
            future.cancel()
        else:
            self.post(self._settle, future, function, *args)
        return future

    def post(self, *call: Any) -> None:
        """Queues a function and its arguments, without the cost of a future. The function must not raise."""
        if len(self._threads) < self._count:
            self._start_thread()
        self._calls.put(call)

    def _settle(self, future: Future[Any], function: Callable[..., object], *args: object) -> None:
        if self._closed:
            future.cancel()
        else:
            settle(future, function, *args)

    def _start_thread(self) -> None:
        with self._starting:
            if len(self._threads) < self._count and not self._closed:
                thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
                thread.start()
                self._threads.append(thread)

    def _serve(self) -> None:
        while (call := self._calls.get()) is not None:
            call[0](*call[1:])
            del call  # An idle thread must not keep a frame's memory from returning to its pool.

    @property
    def has_queued_calls(self) -> bool:
        return not self._calls.empty()

    @property
    def is_alive(self) -> bool:
        return any(thread.is_alive() for thread in self._threads)

    def shut_down(self) -> None:
        """Lets the threads end after the calls that were posted, and cancels those that were submitted."""
        with self._starting:
            if not self._closed:
                self._closed = True
                for _ in self._threads:
                    self._calls.put(None)

    def close(self, deadline: float | None = None) -> None:
        """Shuts the pool down and waits for its threads, at most until `deadline` on `deadlines.clock`."""
        self.shut_down()
        for thread in self._threads:
            if deadline is None:
                thread.join()
            else:
                deadlines.clock.join(thread, deadline)
