"""The address at which a feed listens or connects, and its connection settings."""

from __future__ import annotations

import ipaddress
import os
import re
import socket
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import urlsplit

from ...graph.errors import GraphError, brief

if TYPE_CHECKING:
    import ssl

_ABSENT = -1
UNIX_FAMILY: int = getattr(socket, "AF_UNIX", _ABSENT)
_SECRETS = re.compile(r"(?<=://).*@|\?.*")


def _is_listening(given: socket.socket) -> bool:
    """macOS does not say whether a socket is listening, so there one that is bound and has no peer passes."""
    if given.fileno() < 0:
        return False
    with suppress(OSError):
        return bool(given.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
    with suppress(OSError):
        given.getpeername()
        return False
    name = given.getsockname()
    return bool(name[1] if isinstance(name, tuple) else name)


class Address(NamedTuple):
    """A parsed `tcp://`, `tls://` or `unix://` address.

    For a Unix socket, `host` is its path. `given` is a listening socket that the user passed in place of an
    address.
    """

    scheme: str
    host: str
    port: int = 0
    given: socket.socket | None = None

    @classmethod
    def parse(cls, text: object) -> Address:
        if isinstance(text, socket.socket):
            return cls._of(text)
        if isinstance(text, os.PathLike):
            text = f"unix://{os.fsdecode(text).removeprefix('unix:')}"
        if isinstance(text, str) and "\0" not in text:
            scheme, _, rest = text.partition("://")
            if scheme == "unix" and rest:
                if UNIX_FAMILY == _ABSENT:
                    raise GraphError("this system has no Unix sockets; use tcp://127.0.0.1:port")
                return cls(scheme, os.path.expanduser(rest))  # noqa: PTH111 (the path stays as it was spelt)
            try:
                parts = urlsplit(text)
                plain = not (parts.path.strip("/") or parts.query or parts.fragment or "@" in rest)
                if parts.scheme in ("tcp", "tls") and parts.hostname and parts.port is not None and plain:
                    return cls(parts.scheme, parts.hostname, parts.port)
            except ValueError:
                pass
        shown = brief(_SECRETS.sub("***", text) if isinstance(text, str) else text)
        raise GraphError(f"{shown} is no address; use tcp://host:port, tls://host:port or unix://path")

    @classmethod
    def _of(cls, given: socket.socket) -> Address:
        if not _is_listening(given):
            raise GraphError("a socket in place of an address must be listening; see socket.create_server")
        name = given.getsockname()
        if given.family == UNIX_FAMILY:
            return cls("unix", os.fsdecode(name), 0, given)
        return cls("tcp", name[0], name[1], given)

    def __str__(self) -> str:
        if self.scheme == "unix":
            return f"unix://{self.host}"
        return f"{self.scheme}://{f'[{self.host}]' if ':' in self.host else self.host}:{self.port}"


@dataclass(frozen=True)
class Endpoint:
    """One end of a feed: its address and connection settings. `timeout` is the seconds that a peer may be idle."""

    address: Address
    listen: bool
    token: str | None = field(repr=False)
    tls: ssl.SSLContext | None
    insecure: bool
    reconnect: bool
    timeout: float | None
    max_clients: int

    def check_exposure(self, host: str) -> None:
        """Raises a `GraphError` if listening at `host` would admit other machines without authentication.

        `host` is a numeric address, or a name that has not been resolved yet.
        """
        if self.address.scheme == "unix" or self.token is not None or self.insecure:
            return
        if self.tls is not None and self.tls.verify_mode.name == "CERT_REQUIRED":
            return
        if host != "localhost" and not is_loopback(host):
            raise GraphError(
                f"other machines can reach {self.address}, so it needs token=, or tls= with client "
                "certificates; or listen on 127.0.0.1, or let anyone in with insecure=True"
            )


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
