"""The one way in which other threads reach the scheduler."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

import trio

from ..system.waking import OneShot
from .records import InFlightFrame

T = TypeVar("T")


class Inbox:
    """A queue of messages, which the scheduler's thread handles in order and in batches.

    A message is a new frame, or a tuple of a function and its arguments. Any thread may append to `messages` and
    call `wake`. Neither takes a lock, so both are safe under Ctrl-C and in a signal handler.
    """

    def __init__(self) -> None:
        self.messages: deque[InFlightFrame | tuple[Any, ...]] = deque()
        self.is_waking = False  # whether a call of `drain` is on its way
        self.is_draining = False
        # While this is set, a timer will call `drain`, so readers wake the scheduler only for so many messages.
        self.messages_to_wake = 0
        self._token: trio.lowlevel.TrioToken | None = None
        self._thread: threading.Thread | None = None
        self._after: Callable[[], None] | None = None
        self._on_error: Callable[[Exception], None] | None = None
        self.is_closed = False

    def open(self, after: Callable[[], None], on_error: Callable[[Exception], None]) -> None:
        """Starts handling messages on the calling thread's trio loop. `after` is called after each batch."""
        self._after, self._on_error, self._thread = after, on_error, threading.current_thread()
        self._token = trio.lowlevel.current_trio_token()
        self.drain()

    def pause(self) -> None:
        """Leaves all further messages for `close`, since the tasks that they might start could no longer run."""
        self._after = None

    def close(self) -> None:
        """Stops handling messages. From now on, `call` runs its function on the calling thread."""
        self.is_closed, self._token, self._after, self._on_error = True, None, None, None
        self.discard()

    def discard(self) -> None:
        """Drops the messages of a closed inbox, but answers each `call` that is waiting."""
        while self.messages:
            try:
                message = self.messages.popleft()
            except IndexError:
                return
            if type(message) is tuple and message[0] is _answer:
                _answer(*message[1:])

    def post(self, *call: Any) -> None:
        """Has the scheduler call a function with its arguments."""
        if not self.is_closed:
            self.messages.append(call)
            if not self.is_waking:
                self.wake()

    def wake(self) -> None:
        if not self.is_waking and (token := self._token) is not None:
            self.is_waking = True
            try:  # noqa: SIM105, since `suppress` is slow
                token.run_sync_soon(self.drain)
            except trio.RunFinishedError:
                pass

    def call(self, function: Callable[..., T], *args: object) -> T:
        """Has the scheduler call a function, and returns its result or raises its exception."""
        if threading.current_thread() is self._thread:
            return function(*args)
        reply = OneShot()
        self.messages.append((_answer, reply, function, *args))
        self.discard() if self.is_closed else self.wake()
        result, error = reply.block()
        if error is not None:
            raise error
        return result  # type: ignore[no-any-return]

    def drain(self) -> None:
        """Handles the messages that are there now. Those that come meanwhile wake the scheduler again."""
        self.is_waking = False
        if self._after is None or self._on_error is None:
            return
        messages, self.is_draining = self.messages, True
        try:
            for _ in range(len(messages)):
                message: Any = messages.popleft()
                if type(message) is tuple:
                    message[0](*message[1:])
                else:
                    message.origin.receive(message)
            self.is_draining = False
            self._after()
        except Exception as error:
            self._on_error(error)


def _answer(reply: OneShot, function: Callable[..., object], *args: object) -> None:
    try:
        reply.set((function(*args), None))
    except Exception as error:
        reply.set((None, error))
