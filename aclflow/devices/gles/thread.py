"""The one thread that owns an OpenGL ES context. It takes calls, and watches the fences of jobs."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

from ...graph.errors import DeviceError
from ...system.workers import settle
from . import gl as constants
from .gl import Gl

T = TypeVar("T")
_WAIT_NANOSECONDS = 50_000  # the longest that a new job waits behind a wait for an old one


class GlThread:
    def __init__(self, gl: Gl, name: str) -> None:
        self._gl = gl
        self._calls: SimpleQueue[tuple[Any, ...]] = SimpleQueue()
        self._fences: deque[tuple[int, Future[None], object]] = deque()
        threading.Thread(target=self._serve, name=f"aclflow driver {name}", daemon=True).start()

    def call(self, function: Callable[..., T], *args: object) -> T:
        future: Future[T] = Future()
        self._calls.put((settle, future, function, *args))
        return future.result()

    def fenced(self, commands: Callable[[T], None], job: T) -> Future[None]:
        """Issue `commands`. The future ends when the device has carried them out."""
        future: Future[None] = Future()
        self._calls.put((self._issue, future, commands, job))
        return future

    def on_death(self, owner: object, function: Callable[..., object], *args: object) -> None:
        """Call `function` on this thread once `owner` is gone. A `SimpleQueue` is safe in a finalizer."""
        weakref.finalize(owner, self._calls.put, (function, *args)).atexit = False

    def _issue(self, future: Future[None], commands: Callable[[T], None], job: T) -> None:
        fence = 0
        try:
            commands(job)
            fence = self._gl.fence(constants.COMMANDS_COMPLETE, 0)
            self._gl.flush()
            self._gl.check("running a frame")
        except Exception as error:
            # What is already issued must let go of the job's memory before that is reused.
            self._gl.finish()
            self._gl.delete_sync(fence)
            self._gl.take_error()
            future.set_exception(error)
        else:
            self._fences.append((fence, future, job))

    def _serve(self) -> None:
        while True:
            if not self._fences or not self._calls.empty():
                function, *args = self._calls.get()
                with suppress(Exception):  # a failure to free something must not end the thread
                    function(*args)
                del function, args
            while self._fences and self._retire_oldest(_WAIT_NANOSECONDS * self._calls.empty()):
                pass

    def _retire_oldest(self, nanoseconds: int) -> bool:
        status = self._gl.client_ask(self._fences[0][0], 0, 0)
        if status == constants.TIMEOUT_EXPIRED and nanoseconds:
            status = self._gl.client_wait(self._fences[0][0], 0, nanoseconds)
        if status == constants.TIMEOUT_EXPIRED:
            return False
        fence, future, _ = self._fences.popleft()
        self._gl.delete_sync(fence)
        try:
            self._gl.check_ending(status)
        except DeviceError as error:
            future.set_exception(error)
        else:
            future.set_result(None)
        return True
