"""Listens at an address, and accepts and authenticates clients."""

from __future__ import annotations

import errno
import hmac
import itertools
import logging
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path

from ...graph.errors import Error
from ...system.polling import EVENT_READ, Poller
from ...system.warning_limiter import WarningLimiter
from .arrays import BadMessage
from .connection import SocketConnection, reason
from .encoder import control_message
from .endpoint import UNIX_FAMILY, Endpoint
from .frames import Meta
from .parser import Parser

_log = logging.getLogger("aclflow")
HANDSHAKE_SECONDS = 10
HANDSHAKE_BYTES = 4096
_POLL_SECONDS = 0.1


class Listener:
    """The listening socket of a feed.

    The constructor binds it, and raises an error of class `failure` if it cannot.
    """

    def __init__(self, endpoint: Endpoint, failure: type[Error]) -> None:
        self.endpoint, self.address = endpoint, endpoint.address
        self.closed, self._warnings = False, WarningLimiter()
        self._clients: list[SocketConnection] = []
        self._serials, self._lock = itertools.count(1), threading.Lock()
        self._file: tuple[Path, int] | None = None
        try:
            self._socket = self._bind()
        except (OSError, UnicodeError) as error:
            raise failure(f"cannot listen on {self.address}: {reason(error)}") from None
        self._socket.setblocking(False)
        self._poller = Poller(EVENT_READ, self._socket.fileno())
        if self.address.scheme != "unix":
            self.address = self.address._replace(port=self._socket.getsockname()[1])
        _log.info("listening on %s", self.address)

    def _bind(self) -> socket.socket:
        scheme, host, port, given = self.address
        if given is not None:
            return given.dup()
        if scheme != "unix":
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            family, *_, target = min(found, key=lambda each: each[0] != socket.AF_INET)
            self.endpoint.check_exposure(str(target[0]))
            return socket.create_server(target, family=family)
        path = Path(host).absolute()
        if path.is_socket() and not path.is_symlink():
            with socket.socket(UNIX_FAMILY) as probe:
                probe.setblocking(False)
                if probe.connect_ex(host) == errno.ECONNREFUSED:  # its owner has died
                    path.unlink(missing_ok=True)
        elif path.exists():
            raise OSError("a file that is no socket is there; remove it, or choose another path")
        server = socket.create_server(host, family=UNIX_FAMILY)
        self._file = path, path.stat().st_ino
        return server

    def wait(self) -> None:
        """Waits until a client is ready to be accepted, or for a tenth of a second."""
        self._poller.wait(_POLL_SECONDS)

    def accept(self) -> tuple[SocketConnection, str] | None:
        """Returns a waiting client's connection and name, or None if there is none. It does not wait for one."""
        with self._lock:
            while not self.closed:
                try:
                    raw, peer = self._socket.accept()
                except BlockingIOError:
                    break
                except OSError as error:  # out of descriptors, or the client has left
                    self._warnings.warn(f"{self.address} could not take a client: {reason(error)}")
                    time.sleep(_POLL_SECONDS)
                    break
                name = f"{peer[0]}:{peer[1]}" if isinstance(peer, tuple) else f"client-{next(self._serials)}"
                self._clients = [each for each in self._clients if not each.closed.is_set()]
                if len(self._clients) < self.endpoint.max_clients:
                    self._clients.append(SocketConnection(raw))
                    return self._clients[-1], name
                self.warn_of_closing(name, f"it has max_clients={self.endpoint.max_clients} already")
                raw.close()
        return None

    def handshake(self, connection: SocketConnection, parser: Parser) -> None:
        """Performs the TLS handshake and checks the client's token, if the endpoint has those.

        A client gets little time and memory until it is authenticated. A missing or wrong token raises
        `PermissionError`.
        """
        token, seconds = (
            self.endpoint.token,
            min(HANDSHAKE_SECONDS, self.endpoint.timeout or HANDSHAKE_SECONDS),
        )
        if self.endpoint.tls is not None:
            connection.secure(self.endpoint.tls, seconds)
        if token is None:
            return
        connection.deadline = time.monotonic() + seconds
        try:
            given = Meta.taken_from(parser.message(HANDSHAKE_BYTES)).token
        except (BadMessage, TimeoutError):
            given = None
        connection.deadline = None
        if given is None:
            raise PermissionError("it did not begin with a token")
        if not hmac.compare_digest(given, token.encode()):
            connection.write(control_message(error="the token is wrong"), seconds)
            raise PermissionError("its token is wrong")

    def warn_of_closing(self, client: str, why: str) -> None:
        """Logs why a client's connection was closed, unless the listener itself is closed."""
        if not self.closed:
            self._warnings.warn(f"{self.address} closed the connection of {client}: {why}")

    def close(self) -> None:
        with self._lock:
            self.closed = True
            if self._file is not None:
                path, inode = self._file
                self._file = None
                with suppress(OSError):
                    if path.stat().st_ino == inode:
                        path.unlink()
            self._socket.close()
            for client in self._clients:
                client.close()
