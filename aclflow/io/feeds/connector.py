"""Connects to a listener, and reconnects when the connection is lost."""

from __future__ import annotations

import math
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from ...graph.errors import brief
from ...graph.protocols import ConnectionState
from ...system.warning_limiter import WarningLimiter
from .arrays import BadMessage
from .connection import SocketConnection, reason
from .encoder import control_message
from .endpoint import UNIX_FAMILY, Endpoint
from .frames import Meta
from .listener import HANDSHAKE_BYTES, HANDSHAKE_SECONDS
from .parser import Parser

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
_TLS_HANGUPS = ssl.SSLEOFError, ssl.SSLZeroReturnError, ssl.SSLSyscallError


class ConnectionFailed(Exception):
    """Raised when connecting has failed for good: a retry would not help, or reconnecting is turned off."""


class Connector:
    """The client end of a feed. It connects to an endpoint, and retries with exponential backoff.

    One thread calls `connect` and `disconnected`. Any thread may call `close`.
    """

    def __init__(
        self, endpoint: Endpoint, report: Callable[[ConnectionState, str], None] | None = None
    ) -> None:
        self._endpoint, self._report = endpoint, report
        self._connection: SocketConnection | None = None
        self._closed, self._lock = threading.Event(), threading.Lock()
        self._pause, self._connected_at = 0.0, math.inf
        self._warned: str | None = None
        self._warnings = WarningLimiter()

    def connect(self) -> tuple[SocketConnection, Parser] | None:
        """Returns a connection that has completed its handshake, and its parser, or None once `close` was called."""
        while not self._closed.wait(self._pause):
            self._connected_at = math.inf
            try:
                connection = self._open()
                parser = Parser(connection.read_into)
                self._handshake(connection, parser)
            except (OSError, UnicodeError, BadMessage) as error:
                self.disconnected(error)
            else:
                self._connected_at = time.monotonic()
                return connection, parser
        return None

    def _targets(self) -> Iterator[tuple[int, Any]]:
        scheme, host, port, _ = self._endpoint.address
        if scheme == "unix":
            yield UNIX_FAMILY, host
        else:
            yield from ((f, to) for f, *_, to in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))

    def _open(self) -> SocketConnection:
        for family, target in self._targets():
            with self._lock:
                connection = self._connection = SocketConnection(socket.socket(family))
                if self._closed.is_set():
                    connection.close()
            try:
                connection.connect(target, HANDSHAKE_SECONDS)
                return connection
            except OSError as error:
                connection.close()
                failure = error
        raise failure

    def _handshake(self, connection: SocketConnection, parser: Parser) -> None:
        endpoint = self._endpoint
        if endpoint.tls is not None or endpoint.address.scheme == "tls":
            context = endpoint.tls or ssl.create_default_context()
            connection.secure(context, HANDSHAKE_SECONDS, endpoint.address.host)
        if endpoint.token is not None:
            connection.write(control_message(token=endpoint.token), HANDSHAKE_SECONDS)
            connection.deadline = time.monotonic() + HANDSHAKE_SECONDS
            if (error := Meta.taken_from(parser.message(HANDSHAKE_BYTES)).error) is not None:
                raise ConnectionFailed(f"{endpoint.address} refused the connection: {brief(error)}")
            connection.deadline = None

    def disconnected(self, error: BaseException | None) -> None:
        """Records that the connection has failed with `error`, or has ended if that is None.

        It raises `ConnectionFailed` if there is to be no retry. If the connection was short-lived, the next
        `connect` waits longer.
        """
        if self._connection is not None:
            self._connection.close()
        if self._closed.is_set():
            return
        why = "it closed the connection" if error is None else reason(error)
        is_permanent = isinstance(error, ssl.SSLError) and not isinstance(error, _TLS_HANGUPS)
        if is_permanent or not self._endpoint.reconnect:
            raise ConnectionFailed(f"no connection to {self._endpoint.address}: {why}")
        if time.monotonic() - self._connected_at > _LONGEST_PAUSE:
            self._pause, self._warned = 0.0, None
        self._pause = min(_LONGEST_PAUSE, 2 * self._pause or _FIRST_PAUSE)
        if self._report is not None:
            self._report("reconnecting", why)
        if why != self._warned:
            self._warnings.warn(f"no connection to {self._endpoint.address}: {why}; trying again")
        self._warned = why

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            if self._connection is not None:
                self._connection.close()
