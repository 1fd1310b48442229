"""The bounded queue of a publishing sink, and the thread that delivers from it."""

from __future__ import annotations

import math
import random
import threading
import time
from collections import deque
from contextlib import suppress

from ...system.warning_limiter import WarningLimiter
from .transport import TIMEOUT_SECONDS, DeliveryError, Message, Transport, reason_for

_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.1, 5.0
_IDLE_SECONDS = 1.0
_HEALTHY_SECONDS = 1.5  # A server that has taken nothing for this long is not waited for.
_FINAL_SECONDS = 5.0  # the same, at the end of a run
_POLL_SECONDS = 0.05
_REPEAT_SECONDS = 60.0  # between two warnings of one kind


class Outbox:
    """Delivers messages in order, and tries again after a failure, with exponential backoff.

    It holds at most `max_messages` and `max_bytes`, those on their way included, and drops the oldest to make room.
    `dropped` counts every message that it has given up. `server` is what its warnings call the other side.
    """

    def __init__(self, transport: Transport, server: str, max_messages: int, max_bytes: int) -> None:
        self.dropped = 0
        self._transport, self._server = transport, server
        self._max_messages, self._max_bytes = max_messages, max_bytes
        self._changed = threading.Condition()
        self._queue: deque[Message] = deque()
        self._bytes = self._sending = 0  # The first `_sending` messages of the queue are on their way.
        self._failure: str | None = None  # why the latest attempt failed, if it did
        self._backoff, self._retry_at = _FIRST_BACKOFF, 0.0
        self._progress_at = 0.0  # when a message was last settled, or came to an empty queue
        self._attempt_at = 0.0
        self._close_at, self._is_closed = math.inf, False
        self._warnings, self._warned_at = WarningLimiter(), dict[str, float]()
        self._has_reported_failure = False
        self._thread = threading.Thread(target=self._serve, name="aclflow publish", daemon=True)
        self._thread.start()

    def _warn(self, kind: str, text: str) -> bool:
        """Logs a warning unless one of its kind was logged lately, and returns whether it did."""
        now = time.monotonic()
        if now < self._warned_at.get(kind, -math.inf) + _REPEAT_SECONDS:
            return False
        self._warned_at[kind] = now
        self._warnings.warn(f"publishing to {self._server} {text}")
        return True

    def _drop(self, reason: str, kind: str | None = None) -> None:
        self.dropped += 1
        self._warn(kind or reason, f"dropped a message, as {reason} ({self.dropped:,} so far)")

    def _remove(self, place: int) -> None:
        self._bytes -= self._queue[place].nbytes
        del self._queue[place]

    # The sink's thread calls these.

    def put(self, message: Message, *, may_wait: bool) -> None:
        """Queues a message. With `may_wait`, it waits for room for as long as the server is taking messages."""

        def is_full() -> bool:
            return len(self._queue) >= self._max_messages or self._bytes + message.nbytes > self._max_bytes

        with self._changed:
            if message.nbytes > self._max_bytes:
                self._drop(f"its {message.nbytes:,} bytes exceed queue_bytes", "size")
                return
            while may_wait and is_full() and self._is_healthy():
                self._changed.wait(_POLL_SECONDS)
            while is_full():
                self._drop("the queue is full")
                if len(self._queue) == self._sending:
                    return
                self._remove(self._sending)
            if not self._queue:
                self._progress_at = time.monotonic()
            self._queue.append(message)
            self._bytes += message.nbytes
            self._changed.notify_all()

    def _is_healthy(self) -> bool:
        return self._close_at == math.inf and time.monotonic() < self._progress_at + _HEALTHY_SECONDS

    def check_progress(self) -> None:
        """Ends an attempt that has gone on too long, since an answer that trickles in never times out."""
        with self._changed:
            if (
                self._sending
                and time.monotonic() > max(self._attempt_at, self._progress_at) + 2 * TIMEOUT_SECONDS
            ):
                self._transport.abort()

    def drain(self, seconds: float = math.inf) -> None:
        """Waits up to `seconds` until the queue is empty, or the server has taken nothing for a while."""
        began = time.monotonic()
        with self._changed:
            self._retry_now()
            while self._queue:
                limit = min(self._close_at, began + seconds, max(began, self._progress_at) + _FINAL_SECONDS)
                if time.monotonic() >= limit:
                    self._close_at = min(self._close_at, limit)
                    return
                self._changed.wait(min(_POLL_SECONDS, limit - time.monotonic()))

    def _retry_now(self) -> None:
        self._backoff, self._retry_at = _FIRST_BACKOFF, 0.0
        self._changed.notify_all()

    def interrupt(self, seconds: float) -> None:
        """Allows `seconds` more for delivering. Any thread may call it."""
        with self._changed:
            self._close_at = min(self._close_at, time.monotonic() + seconds)
            self._changed.notify_all()

    def close(self) -> None:
        """Delivers what it can in the time that is left, and counts the rest as dropped."""
        self.drain()
        with self._changed:
            self._is_closed, left = True, len(self._queue)
            self.dropped += left
            if self._sending:
                self._transport.abort()
            if self.dropped:
                cause = f", as {self._failure or 'it did not take them in time'}" if left else ""
                self._warn("end", f"ended with {self.dropped:,} messages dropped{cause}")
            self._changed.notify_all()
        self._thread.join(2 * _POLL_SECONDS)  # Connecting cannot be interrupted, but ends by itself.

    # The rest runs on the outbox's own thread.

    def _serve(self) -> None:
        try:
            while (batch := self._next_batch()) is not None:
                try:
                    if not batch:
                        self._transport.keep_alive()
                    for refusal in self._transport.send(batch) if batch else ():
                        if not self._settle(refusal):
                            return
                except Exception as error:
                    with suppress(OSError):
                        self._transport.disconnect()
                    if batch:
                        self._fail(
                            error if isinstance(error, DeliveryError) else DeliveryError(reason_for(error))
                        )
        finally:
            with suppress(OSError):
                self._transport.disconnect()

    def _next_batch(self) -> list[Message] | None:
        """Waits for messages to send. It returns none of them after a second of idling, and None once it is closed."""
        with self._changed:
            idle_until = time.monotonic() + _IDLE_SECONDS
            while not self._is_closed:
                now = time.monotonic()
                if self._queue and now >= self._retry_at:
                    # After a failure one message goes alone, so that a second failure can be put down to it.
                    self._sending = min(len(self._queue), 1 if self._failure else self._transport.window)
                    self._attempt_at = now
                    return [self._queue[place] for place in range(self._sending)]
                if now >= idle_until:
                    return []
                self._changed.wait(min(idle_until, self._retry_at if self._queue else math.inf) - now)
        return None

    def _settle(self, refusal: str | None) -> bool:
        """Removes the first message, which has been delivered or refused. Returns whether to go on."""
        with self._changed:
            if self._is_closed:
                return False
            self._remove(0)
            self._sending -= 1
            self._failure, self._backoff, self._progress_at = None, _FIRST_BACKOFF, time.monotonic()
            if refusal is not None:
                self._drop(refusal)
            elif self._has_reported_failure:
                self._has_reported_failure = False
                self._warnings.warn(f"publishing to {self._server} works again")
            self._changed.notify_all()
            return True

    def _fail(self, error: DeliveryError) -> None:
        with self._changed:
            if self._is_closed:
                return
            was_alone, self._sending, self._failure = self._sending == 1, 0, str(error)
            self._has_reported_failure |= self._warn("failure", f"failed, and will be tried again: {error}")
            if error.attempts is not None and was_alone:
                self._queue[0].refusals += 1
                if self._queue[0].refusals >= error.attempts:
                    self._remove(0)
                    self._drop(f"{error} {error.attempts} times")
            # The jitter keeps many senders from all returning at the same moment.
            self._retry_at = time.monotonic() + max(error.wait, self._backoff * random.uniform(0.5, 1))
            self._backoff = min(_LONGEST_BACKOFF, 2 * self._backoff)
            self._changed.notify_all()
