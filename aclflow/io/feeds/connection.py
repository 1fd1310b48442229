"""A socket that one thread reads while another writes, and that any thread can close."""

from __future__ import annotations

import ctypes
import os
import socket
import ssl
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, TypeVar

from ...system.polling import EVENT_READ, EVENT_WRITE, Poller
from .arrays import BadMessage
from .endpoint import UNIX_FAMILY, is_loopback

T = TypeVar("T")

_POLL_MILLISECONDS = 200
# A socket whose blocking call has timed out is unusable on Windows, and macOS may refuse to set the timeout.
_MAY_BLOCK = sys.platform == "linux"
_UNIX_BUFFER_BYTES = 1 << 20  # unlike TCP's, it does not grow by itself
# Keepalive detects a peer that has lost power. On loopback, Reno avoids the needless pacing of BBR.
_TCP_OPTIONS: dict[str, Any] = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 20, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}
_TCP_OPTIONS["TCP_KEEPALIVE"] = _TCP_OPTIONS["TCP_KEEPIDLE"]  # its name on macOS
_LOOPBACK_OPTIONS = {"TCP_CONGESTION": b"reno"}


def reason(error: BaseException) -> str:
    """Returns a clause that explains a connection's failure."""
    if isinstance(error, BadMessage):
        return f"a message was refused, as {error}"
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def _socket_error(code: int) -> OSError:
    if sys.platform == "win32":  # whose sockets have codes that `strerror` does not know
        return ctypes.WinError(code)
    return OSError(code, os.strerror(code))


def _set_options(raw: socket.socket) -> None:
    with suppress(OSError):  # it is not connected yet, or no longer; or the system forbids the last option
        if raw.family == UNIX_FAMILY:
            raw.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _UNIX_BUFFER_BYTES)
            return
        local = is_loopback(raw.getpeername()[0])
        raw.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in (_TCP_OPTIONS | (_LOOPBACK_OPTIONS if local else {})).items():
            if hasattr(socket, name):
                raw.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


class SocketConnection:
    """A stream socket, optionally with TLS, that one thread reads while another writes. Any thread may close it.

    `read_timeout` is the longest that a read waits for bytes, in seconds. Every read fails once the monotonic
    clock has passed `deadline`.

    On Linux a plain socket is blocking, with a short timeout, so that a frame takes few system calls. A TLS socket
    cannot be read and written at once, so it is non-blocking: the two threads share a lock, and wait outside it.
    """

    def __init__(self, raw: socket.socket) -> None:
        self.read_timeout: float | None = None
        self.deadline: float | None = None
        self.closed = threading.Event()
        self._socket, self._lock = raw, threading.Lock()
        self._reading, self._writing = threading.RLock(), threading.RLock()
        self._wait_all_flag = socket.MSG_WAITALL.value if _MAY_BLOCK else 0
        raw.setblocking(_MAY_BLOCK)
        for limit in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO) if _MAY_BLOCK else ():
            raw.setsockopt(socket.SOL_SOCKET, limit, struct.pack("ll", 0, 1000 * _POLL_MILLISECONDS))
        _set_options(raw)

    def connect(self, target: Any, seconds: float) -> None:
        raw, has_begun = self._socket, False

        def step() -> None:
            nonlocal has_begun
            # Only a Unix socket, whose listener's queue may be full, can be asked again on every system.
            if not has_begun or raw.family == UNIX_FAMILY:
                has_begun = True
                raw.connect(target)
            elif not Poller(EVENT_WRITE, raw.fileno()).wait(0):
                raise BlockingIOError
            elif code := raw.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                raise _socket_error(code)

        self._socket.setblocking(False)
        self._attempt(step, EVENT_WRITE, seconds, "it did not answer")
        self._socket.setblocking(_MAY_BLOCK)
        _set_options(self._socket)

    def secure(self, context: ssl.SSLContext, seconds: float, hostname: str | None = None) -> None:
        """Performs the TLS handshake: as the client if there is a `hostname`, and otherwise as the server."""
        with self._lock:
            self._socket.setblocking(False)
            self._writing, self._wait_all_flag = self._reading, 0
            secured = self._socket = context.wrap_socket(
                self._socket, hostname is None, do_handshake_on_connect=False, server_hostname=hostname
            )
        self._attempt(secured.do_handshake, EVENT_READ, seconds, "it did not finish the TLS handshake")

    def read_into(self, target: memoryview, promised: bool = False) -> int:
        """Reads into `target`, and returns the number of bytes, which is 0 at the end of the stream.

        `promised` says that the peer has announced enough bytes to fill `target`, so the call may wait for them
        all.
        """
        flags = self._wait_all_flag if promised else 0
        return self._attempt(
            lambda: self._socket.recv_into(target, 0, flags), EVENT_READ, self.read_timeout, "it was idle"
        )

    def write(self, parts: Iterable[bytes | memoryview], timeout: float | None = None) -> None:
        """Writes all of `parts`, or raises `TimeoutError` if the peer accepts nothing for `timeout` seconds."""
        rest = memoryview(b"")

        def step() -> int:
            return self._socket.send(rest)

        for part in parts:
            rest = memoryview(part)
            while rest:
                rest = rest[self._attempt(step, EVENT_WRITE, timeout, "it read nothing") :]

    def _attempt(self, step: Callable[[], T], event: int, seconds: float | None, timeout_text: str) -> T:
        """Repeats `step` until it no longer blocks, the connection is closed, or `seconds` have passed."""
        began, reads = time.monotonic(), event == EVENT_READ
        while True:
            if reads and self.deadline is not None and time.monotonic() > self.deadline:
                raise TimeoutError("its message took too long")
            with self._reading if reads else self._writing:
                if self.closed.is_set():
                    raise ConnectionAbortedError("the connection is closed")
                try:
                    return step()
                except BlockingIOError:
                    awaited = event
                except ssl.SSLWantReadError:
                    awaited = EVENT_READ
                except ssl.SSLWantWriteError:
                    awaited = EVENT_WRITE
                poller = Poller(awaited, self._socket.fileno())
            if seconds is not None and time.monotonic() - began >= seconds:
                raise TimeoutError(f"{timeout_text} for {seconds:g} s")
            poller.wait(_POLL_MILLISECONDS / 1000)

    def _shut(self, how: int) -> None:
        with suppress(OSError):
            socket.socket.shutdown(self._socket, how)  # SSLSocket.shutdown would continue in plain text

    def end_writing(self) -> None:
        with self._lock:
            self._shut(socket.SHUT_WR)

    def close(self) -> None:
        with self._lock:
            self.closed.set()
            self._shut(socket.SHUT_RDWR)  # wakes the threads that hold the other locks
            with self._reading, self._writing:
                self._socket.close()
