"""The one thread that owns an OpenGL ES context. It takes calls, and watches the fences of jobs."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

from ...graph.errors import DeviceError
from ...system.workers import settle
from ..completion import HostCompletion
from . import gl as constants
from .gl import Gl

T = TypeVar("T")
_WAIT_NANOSECONDS = 50_000  # the longest that a new job waits behind a wait for an old one


class GlThread:
    """Runs calls in order on the thread to which the context is current."""

    def __init__(self, gl: Gl, name: str) -> None:
        self._gl = gl
        self._calls: SimpleQueue[tuple[Any, ...]] = SimpleQueue()
        self._fences: deque[tuple[int, HostCompletion, object]] = deque()
        threading.Thread(target=self._serve, name=f"aclflow driver {name}", daemon=True).start()

    def call(self, function: Callable[..., T], *args: object) -> T:
        future: Future[T] = Future()
        self._calls.put((settle, future, function, *args))
        return future.result()

    def fenced(self, commands: Callable[[T], None], jobs: T) -> HostCompletion:
        """Issues `commands(jobs)` and a fence, and keeps `jobs` alive until the device has passed that."""
        completion = HostCompletion()
        self._calls.put((self._issue, completion, commands, jobs))
        return completion

    def on_collection(self, owner: object, function: Callable[..., object], *args: object) -> None:
        """Calls `function` on this thread once `owner` has been collected. A `SimpleQueue` is safe in a finalizer."""
        weakref.finalize(owner, self._calls.put, (function, *args)).atexit = False

    def _issue(self, completion: HostCompletion, commands: Callable[[T], None], jobs: T) -> None:
        fence = 0
        try:
            commands(jobs)
            fence = self._gl.fence(constants.COMMANDS_COMPLETE, 0)
            self._gl.flush()
            self._gl.check("running a frame")
        except Exception as error:
            # What is already issued must let go of the job's memory before that is reused.
            self._gl.finish()
            self._gl.delete_sync(fence)
            self._gl.take_error()
            completion.finish(error)
        else:
            self._fences.append((fence, completion, jobs))

    def _serve(self) -> None:
        while True:
            if not self._fences or not self._calls.empty():
                function, *args = self._calls.get()
                try:  # noqa: SIM105 (`suppress` costs three calls)
                    function(*args)
                except Exception:
                    pass  # A failure to free something must not end the thread.
                del function, args
            while self._fences and self._retire_oldest(_WAIT_NANOSECONDS * self._calls.empty()):
                pass

    def _retire_oldest(self, nanoseconds: int) -> bool:
        status = self._gl.client_ask(self._fences[0][0], 0, 0)
        if status == constants.TIMEOUT_EXPIRED and nanoseconds:
            status = self._gl.client_wait(self._fences[0][0], 0, nanoseconds)
        if status == constants.TIMEOUT_EXPIRED:
            return False
        fence, completion = self._fences.popleft()[:2]
        self._gl.delete_sync(fence)
        try:
            self._gl.check_fence(status)
        except DeviceError as error:
            completion.finish(error)
        else:
            completion.finish()
        return True
