"""A socket that one thread reads while another writes, and that any thread can close."""

from __future__ import annotations

import errno
import os
import select
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, TypeVar

from .arrays import BadMessage

T = TypeVar("T")

_POLL_MILLISECONDS = 200  # a close that falls between a try and its poll is noticed after this
_KEEPALIVE = {"TCP_KEEPIDLE": 20, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}  # finds a peer that lost its power


def reason(error: BaseException) -> str:
    if isinstance(error, BadMessage):
        return f"a message was refused, as {error}"
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


class Connection:
    """`patience` is the longest wait for bytes to read. Past the monotonic `deadline`, no read waits.

    The socket never blocks, and is used under a lock, since TLS cannot read and write at the same moment.
    """

    def __init__(self, raw: socket.socket) -> None:
        self.patience: float | None = None
        self.deadline: float | None = None
        self.closed = threading.Event()
        self._socket, self._lock = raw, threading.Lock()
        raw.setblocking(False)
        if raw.family != socket.AF_UNIX:
            with suppress(OSError):  # the peer has left already, which the first read will show
                raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                raw.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                for option, value in _KEEPALIVE.items():
                    if hasattr(socket, option):
                        raw.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)

    def connect(self, target: Any, seconds: float) -> None:
        def step() -> None:
            if (code := self._socket.connect_ex(target)) not in (0, errno.EISCONN):
                raise OSError(code, os.strerror(code))  # a BlockingIOError while it is under way

        self._attempt(step, select.POLLOUT, seconds, "it did not answer")

    def secure(self, context: ssl.SSLContext, seconds: float, hostname: str | None = None) -> None:
        """The TLS handshake: as the client if there is a `hostname`."""
        with self._lock:
            secured = self._socket = context.wrap_socket(
                self._socket, hostname is None, do_handshake_on_connect=False, server_hostname=hostname
            )
        self._attempt(secured.do_handshake, select.POLLIN, seconds, "it did not finish the TLS handshake")

    def read_into(self, target: memoryview) -> int:
        seconds, lapse = self.patience, "it was idle"
        if self.deadline is not None:
            seconds, lapse = self.deadline - time.monotonic(), ""
        return self._attempt(lambda: self._socket.recv_into(target), select.POLLIN, seconds, lapse)

    def write(self, parts: Iterable[bytes | memoryview], patience: float | None = None) -> None:
        rest = memoryview(b"")

        def step() -> int:
            return self._socket.send(rest)

        for part in parts:
            rest = memoryview(part)
            while rest:
                rest = rest[self._attempt(step, select.POLLOUT, patience, "it read nothing") :]

    def _attempt(self, step: Callable[[], T], event: int, seconds: float | None, lapse: str) -> T:
        began = time.monotonic()
        while True:
            with self._lock:
                if self.closed.is_set():
                    raise ConnectionAbortedError("the connection is closed")
                try:
                    return step()
                except BlockingIOError:
                    awaited = event
                except ssl.SSLWantReadError:
                    awaited = select.POLLIN
                except ssl.SSLWantWriteError:
                    awaited = select.POLLOUT
                poller = select.poll()
                poller.register(self._socket, awaited)
            if seconds is not None and time.monotonic() - began >= seconds:
                raise TimeoutError(f"{lapse} for {seconds:g} s" if lapse else "its message took too long")
            poller.poll(_POLL_MILLISECONDS)

    def _shut(self, how: int) -> None:
        with suppress(OSError):
            socket.socket.shutdown(self._socket, how)  # SSLSocket's own would go on in plain text

    def end_writing(self) -> None:
        with self._lock:
            self._shut(socket.SHUT_WR)

    def close(self) -> None:
        with self._lock:
            self.closed.set()
            self._shut(socket.SHUT_RDWR)
            self._socket.close()
