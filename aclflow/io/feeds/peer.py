"""The server's end of one client's connection, and the threads of a feed."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from .answer_order import AnswerOrder
from .backlog import Backlog, BacklogPolicy
from .connection import SocketConnection, reason
from .encoder import Parts
from .listener import Listener

_MAX_EARLY_ANSWERS = 4096
_POLL_SECONDS = 0.05


class ThreadGroup:
    """A set of daemon threads that share a name and can be joined together."""

    def __init__(self, name: str) -> None:
        self._name, self._lock = f"aclflow {name}", threading.Lock()
        self._running: list[threading.Thread] = []

    def start(self, function: Callable[..., object], *args: object) -> threading.Thread:
        thread = threading.Thread(target=function, args=args, name=self._name, daemon=True)
        with self._lock:
            thread.start()
            self._running = [thread, *(each for each in self._running if each.is_alive())]
        return thread

    def join(self, seconds: float | None, only: Iterable[threading.Thread | None] | None = None) -> None:
        """Waits for all the threads, or for those in `only`, for at most `seconds` in total."""
        began = time.monotonic()
        for thread in filter(None, self._running if only is None else only):
            thread.join(None if seconds is None else max(0, began + seconds - time.monotonic()))


class Request(NamedTuple):
    """The metadata of a client's frame: the client that sent it, and the number of its earlier frames."""

    peer: Peer
    number: int


class Peer:
    """One client of a listener. It gets a backlog, and a thread that writes it, when a sink calls `open_backlog`."""

    def __init__(
        self, listener: Listener, connection: SocketConnection, name: str, threads: ThreadGroup
    ) -> None:
        self.listener, self.connection, self.name, self._threads = listener, connection, name, threads
        self._backlog: Backlog | None = None
        self._writing: threading.Thread | None = None
        self._lock = threading.Lock()
        self._requests, self.answered_at = 0, time.monotonic()
        self._orders: dict[object, AnswerOrder[tuple[Parts, Parts | None]]] = {}

    def request(self) -> Request:
        """Counts a frame from this client, and returns its metadata."""
        self._requests += 1
        return Request(self, self._requests - 1)

    def expect_answers(self, sink: object, policy: BacklogPolicy) -> None:
        """Notes that `sink` answers each of this client's frames."""
        if sink not in self._orders:
            self.open_backlog(policy)
            with self._lock:
                self._orders.setdefault(sink, AnswerOrder())

    def answer(self, sink: object, number: int, message: Parts, replacement: Parts | None) -> None:
        """Queues the answer once those to all earlier requests are queued. It never waits."""
        with self._lock:
            self.answered_at = time.monotonic()
            for due in self._orders[sink].put(number, (message, replacement)):
                self.put(*due)

    @property
    def awaits_answers(self) -> bool:
        with self._lock:
            return any(order.released < self._requests for order in self._orders.values())

    def open_backlog(self, policy: BacklogPolicy) -> None:
        with self._lock:
            if self._backlog is None and not self.connection.closed.is_set():
                self._backlog = Backlog(policy)
                self._writing = self._threads.start(self._write_all, self._backlog)

    def _write_all(self, backlog: Backlog) -> None:
        try:
            while backlog.wait_for_message():
                backlog.write_next(self.connection, self.listener.endpoint.timeout)
        except TimeoutError as error:
            self.listener.warn_of_closing(self.name, reason(error))
        except OSError:  # it has left, but what it sent before that is still to be read
            return backlog.close()
        return self.close()

    def wait_for_room(self) -> None:
        """Blocks while the backlog is full, or while too many answers are waiting for an earlier one."""
        if self._backlog is not None:
            self._backlog.wait_for_room()
        while max(map(len, list(self._orders.values())), default=0) >= _MAX_EARLY_ANSWERS:
            if self.connection.closed.wait(_POLL_SECONDS):
                return

    def put(self, message: Parts, replacement: Parts | None = None) -> None:
        if self._backlog is not None:
            self._backlog.put(message, replacement)

    def end(self) -> threading.Thread | None:
        """Closes the connection once the backlog is written.

        It returns the writing thread, which ends at that point.
        """
        with self._lock:
            if self._backlog is None or self._backlog.closed:
                self.connection.close()
            else:
                self._backlog.end()
            return self._writing

    def close(self) -> None:
        with self._lock:
            self.connection.close()
            if self._backlog is not None:
                self._backlog.close()
