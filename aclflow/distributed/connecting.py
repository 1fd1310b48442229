"""This process's connection to Ray."""

from __future__ import annotations

import logging
import socket
import threading

from ..graph.errors import DeviceError, GraphError, brief

_CONNECT_SECONDS = 5.0
_lock = threading.Lock()
_aliases: dict[str, str] = {}


def check_address(address: object) -> tuple[str, int] | None:
    """Ray takes other words too, which would start a cluster or go through a proxy."""
    if address == "auto":
        return None
    host, _, port = address.rpartition(":") if isinstance(address, str) else ("", "", "")
    if not host or "/" in host or not (port.isdecimal() and 0 < int(port) < 1 << 16):
        raise GraphError(
            f"{brief(address)} is not the address of a cluster; use its head's HOST:PORT, or 'auto' on a node"
        )
    return host.strip("[]"), int(port)


def connect(address: str) -> None:
    """A process has one connection, which stays for later runs."""
    import ray

    with _lock:
        if ray.is_initialized():
            joined = ray.get_runtime_context().gcs_address
            if address != "auto" and _aliases.get(address, address) != joined:
                raise GraphError(f"this process has joined the cluster at {joined}; use that, or 'auto'")
            return
        try:
            if head := check_address(address):  # Ray itself would try for minutes
                socket.create_connection(head, _CONNECT_SECONDS).close()
            ray.init(address, logging_level=logging.ERROR)
        except Exception as error:
            # Of a wrong token or version, Ray's own words say what to do.
            is_absent = isinstance(error, OSError) and not isinstance(
                error, ray.exceptions.AuthenticationError
            )
            advice = "; start one with `ray start --head`" if is_absent else ""
            raise DeviceError(f"cannot join a Ray cluster at {address!r} ({error}){advice}") from None
        _aliases[address] = ray.get_runtime_context().gcs_address
