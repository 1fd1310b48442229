"""A pool of child processes that compile. `compiler_process.py` is their program, and describes the protocol."""

from __future__ import annotations

import base64
import json
import subprocess
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from typing import TypeAlias

Process: TypeAlias = subprocess.Popen[bytes]
Request: TypeAlias = Mapping[str, object]
_IDLE_SECONDS = 5
_REPLY = b"aclflow reply: "


class CompilerPool:
    """A queue of requests, and the processes that work on it. Any thread may use it.

    Each process has a thread that feeds it, and both end after a few idle seconds. A request whose process dies gets
    an empty reply. If a process cannot be started, the pool starts no more.
    """

    def __init__(self, spawn: Callable[[], Process]) -> None:
        self._spawn = spawn
        self._changed = threading.Condition()  # It guards all of the fields below.
        self._queued: OrderedDict[Hashable, Request] = OrderedDict()
        self._replies: dict[Hashable, bytes | None] = {}  # None while a process works on the request
        self._working: set[Process] = set()
        self._threads: list[threading.Thread] = []
        self._may_grow = self._is_open = True
        # NVIDIA's driver creates one context at a time, and if several processes ask at once, all of them are late.
        self._creating_context = threading.Lock()

    @property
    def backlog(self) -> int:
        """The number of requests that no process has taken yet."""
        return len(self._queued)

    def add(self, key: Hashable, request: Request) -> None:
        """Queues a request, unless the pool already has one with this key."""
        with self._changed:
            if self._is_open and key not in self._replies:
                self._queued.setdefault(key, request)
                self._changed.notify_all()

    def grow(self, count: int) -> None:
        """Starts processes until there are `count`."""
        with self._changed:
            self._threads = [each for each in self._threads if each.is_alive()]
            while self._may_grow and len(self._working) < count:
                try:
                    process = self._spawn()
                except OSError:
                    self._may_grow = False
                    return
                thread = threading.Thread(
                    target=self._feed, args=(process,), name="aclflow compiler process", daemon=True
                )
                thread.start()
                self._working.add(process)
                self._threads.append(thread)

    def take(self, key: Hashable, *, withdraws: bool) -> bytes:
        """Moves a request to the front of the queue, and waits for its reply.

        The reply is empty if there is no such request or no process. With `withdraws`, a request that no process
        has taken yet is dropped, so that the caller can do the work without waiting.
        """
        with self._changed:
            if key in self._queued:
                self._queued.move_to_end(key, last=False)
            self._changed.wait_for(lambda: withdraws or key not in self._queued or not self._working)
            self._queued.pop(key, None)
            self._changed.wait_for(lambda: self._replies.get(key, b"") is not None)
            return self._replies.pop(key, None) or b""

    def close(self) -> None:
        """Drops the queue, kills the processes and waits for them to end."""
        with self._changed:
            self._may_grow = self._is_open = False
            self._queued.clear()
            for process in self._working:
                process.kill()
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()

    def _feed(self, process: Process) -> None:
        has_started = False
        try:
            with self._creating_context:
                has_started = _ask(process, {}) is not None
            while has_started and self._serve_one(process):
                pass
        finally:
            with self._changed:
                self._may_grow &= has_started
                self._working.discard(process)
                self._changed.notify_all()
            with suppress(OSError), process:
                process.kill()

    def _serve_one(self, process: Process) -> bool:
        """Has the process work on the next request. Returns False if there was none, or if the process has died."""
        with self._changed:
            self._changed.wait_for(lambda: self._queued or not self._is_open, _IDLE_SECONDS)
            if not self._queued:
                self._working.discard(process)  # under this lock, so that no later request counts on it
                return False
            key, request = self._queued.popitem(last=False)
            self._replies[key] = reply = None
        try:
            reply = _ask(process, request)
        finally:
            with self._changed:
                self._replies[key] = reply or b""
                self._changed.notify_all()
        return reply is not None


def _ask(process: Process, request: Request) -> bytes | None:
    """Returns the process's reply, or None if it has died."""
    assert process.stdin is not None and process.stdout is not None
    try:
        process.stdin.write(json.dumps(request).encode() + b"\n")
        process.stdin.flush()
        # Python's start-up and the driver's loading may have printed other lines.
        line = next((each for each in process.stdout if each.startswith(_REPLY)), b"")
        return base64.b64decode(line.removeprefix(_REPLY)) if line.endswith(b"\n") else None
    except (OSError, ValueError):
        return None
