"""What the queue of a publishing sink needs of a protocol."""

from __future__ import annotations

import socket
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

TIMEOUT_SECONDS = 10.0  # for connecting, and for each answer


@dataclass(slots=True, eq=False, repr=False)
class Message:
    """A payload with its topic or path. `refusals` counts the failures for which it may itself be to blame."""

    target: str
    payload: bytes
    refusals: int = 0

    @property
    def nbytes(self) -> int:
        return len(self.target) + len(self.payload)


class DeliveryError(Exception):
    """Says why a message could not be delivered this time, in words that hold no secret.

    If the message may be the cause, it is given up after `attempts` such failures. `wait` is the least number of
    seconds before the next attempt.
    """

    def __init__(self, reason: str, *, attempts: int | None = None, wait: float = 0.0) -> None:
        super().__init__(reason)
        self.attempts, self.wait = attempts, wait


def reason_for(error: Exception) -> str:
    """Describes a library's error without its text, which may quote the request or the server's answer."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, TimeoutError):
            return "it did not answer in time"
        if isinstance(cause, OSError) and cause.strerror:
            problem = getattr(cause, "verify_message", None)
            return f"its certificate is not trusted ({problem}); see ca_file=" if problem else cause.strerror
        cause = cause.__cause__
    return f"the connection failed ({type(error).__name__})"


class Transport(ABC):
    """A connection to a server, which is made when it is needed. One thread calls all methods but `abort`."""

    window = 1  # how many messages may be on their way at once

    @abstractmethod
    def send(self, messages: Sequence[Message]) -> Iterator[str | None]:
        """Yields for each message in turn None once it is delivered, or the reason why it never will be.

        An exception means that the rest may be sent again, after `disconnect`.
        """

    def keep_alive(self) -> None:  # noqa: B027
        """Looks after the connection while there is nothing to send. It may fail as `send` does."""

    @abstractmethod
    def disconnect(self) -> None:
        """Closes the connection, if there is one."""

    @abstractmethod
    def current_socket(self) -> object:
        """Returns the connection's socket, or None."""

    def abort(self) -> None:
        """Makes a call that is waiting for the server fail. Any thread may call it."""
        if isinstance(connection := self.current_socket(), socket.socket):
            with suppress(OSError):
                # The method of a TLS socket would also take its state away from the thread that is using it.
                socket.socket.shutdown(connection, socket.SHUT_RDWR)
