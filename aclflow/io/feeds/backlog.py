"""The bounded queue of messages that are waiting to be sent to one peer."""

from __future__ import annotations

import threading
from collections import deque
from dataclasses import dataclass

from .connection import SocketConnection
from .encoder import Parts

_MAX_MESSAGES = 256
_MAX_REPLACEMENTS = 1 << 14


@dataclass
class BacklogPolicy:
    """The settings that all the backlogs of one sink share, and the number of messages that they have dropped.

    `limit` is the size of each backlog in bytes. With `drops`, a full backlog drops its oldest messages instead
    of making the sink wait.
    """

    limit: int
    drops: bool
    dropped: int = 0

    def __post_init__(self) -> None:
        self._lock = threading.Lock()

    def count(self, messages: int) -> None:
        """Adds to the number of dropped messages."""
        with self._lock:
            self.dropped += messages


class Backlog:
    """A thread-safe queue of outgoing messages for one peer.

    It accepts messages until it reaches the policy's limit, so it can exceed that by less than one message. A
    message may come with a replacement: a short message that is sent instead if the original is dropped.
    """

    def __init__(self, policy: BacklogPolicy) -> None:
        self._policy = policy
        self._waiting: deque[tuple[Parts, Parts | None]] = deque()
        self._replacements: deque[Parts] = deque()  # for dropped messages, so older than all in `_waiting`
        self._bytes = 0
        self._ended = self.closed = False
        self._changed = threading.Condition()

    def _has_room(self) -> bool:
        return self._bytes < self._policy.limit and len(self._waiting) < _MAX_MESSAGES

    def _is_low(self) -> bool:
        return 4 * self._bytes <= self._policy.limit and 4 * len(self._waiting) <= _MAX_MESSAGES

    def wait_for_room(self) -> None:
        """Blocks if the backlog is full and may not drop, or if too many replacements are queued.

        It then waits until the backlog is a quarter full, so that the producers wake once for several messages.
        """
        if not self._policy.drops and not self._has_room():
            with self._changed:
                self._changed.wait_for(self._is_low)
        elif len(self._replacements) >= _MAX_REPLACEMENTS:
            with self._changed:
                self._changed.wait_for(lambda: not self._replacements)

    def put(self, message: Parts, replacement: Parts | None = None) -> None:
        """Queues a message without blocking. If the policy is to drop, the oldest messages make room for it."""
        with self._changed:
            if self.closed:
                return
            while self._policy.drops and not self._has_room():
                dropped, substitute = self._waiting.popleft()
                self._bytes -= sum(map(len, dropped))
                self._policy.count(1)
                if substitute is not None:
                    self._replacements.append(substitute)
            self._waiting.append((message, replacement))
            self._bytes += sum(map(len, message))
            self._changed.notify_all()

    def wait_for_message(self) -> bool:
        """Blocks until a message is queued and returns True, or returns False once there will be no more."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._ended)
            return bool(self._waiting)

    def write_next(self, connection: SocketConnection, timeout: float | None) -> None:
        """Writes the oldest message. One that fails is not retried, since it may be why the peer disconnected."""
        with self._changed:
            if not self._waiting:
                return
            if self._replacements:
                message = self._replacements.popleft()
            else:
                message, _ = self._waiting.popleft()
                self._bytes -= sum(map(len, message))
            if self._is_low() or self._policy.drops:
                self._changed.notify_all()
        try:
            connection.write(message, timeout)
        except OSError:
            self._policy.count(1)
            raise

    def end(self) -> None:
        """Marks the end of the stream. Messages that are already queued are still written."""
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    def close(self) -> None:
        """Drops every queued message, and wakes all the threads that are waiting."""
        with self._changed:
            self._policy.count(len(self._waiting))
            self._waiting.clear()
            self._replacements.clear()
            self._bytes, self._ended, self.closed = 0, True, True
            self._changed.notify_all()
