"""The messages that wait for one peer."""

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
    """What a sink allows each of its peers, in bytes; and the messages that it has dropped for all of them."""

    limit: int
    drops: bool
    dropped: int = 0

    def __post_init__(self) -> None:
        self._lock = threading.Lock()

    def count(self, messages: int) -> None:
        with self._lock:
            self.dropped += messages


class Backlog:
    """It is full at the limit, so it holds less than the limit and one message.

    A message may have a stand-in, a short one that is written in its place if it is dropped.
    """

    def __init__(self, policy: BacklogPolicy) -> None:
        self._policy = policy
        self._waiting: deque[tuple[Parts, Parts | None]] = deque()
        self._replacements: deque[Parts] = deque()  # those of dropped messages, all older than any that waits
        self._bytes = 0
        self._ended = self.closed = False
        self._changed = threading.Condition()

    def _has_room(self) -> bool:
        return self._bytes < self._policy.limit and len(self._waiting) < _MAX_MESSAGES

    def _is_low(self) -> bool:
        return 4 * self._bytes <= self._policy.limit and 4 * len(self._waiting) <= _MAX_MESSAGES

    def wait_for_room(self) -> None:
        """Once full, it waits for room for several, so that all before it wake once for those."""
        if not self._policy.drops and not self._has_room():
            with self._changed:
                self._changed.wait_for(self._is_low)
        elif len(self._replacements) >= _MAX_REPLACEMENTS:
            with self._changed:
                self._changed.wait_for(lambda: not self._replacements)

    def put(self, message: Parts, replacement: Parts | None = None) -> None:
        """It never waits. If its terms are to drop, the oldest messages make way."""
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
        """False if there will be no more."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._ended)
            return bool(self._waiting)

    def write_next(self, connection: SocketConnection, timeout: float | None) -> None:
        """A message that fails is not tried again: it may be why the peer hung up."""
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
        """No more will be put, and what waits is still to be written."""
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._policy.count(len(self._waiting))
            self._waiting.clear()
            self._replacements.clear()
            self._bytes, self._ended, self.closed = 0, True, True
            self._changed.notify_all()
