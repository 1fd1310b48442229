"""Serves HTTP connections with Hypercorn's private trio classes.

Hypercorn's public `serve` stops altogether on some malformed requests, and cannot shut down while a client is not
reading. Because the classes used here are private, pyproject.toml pins Hypercorn to one minor version.
"""

from __future__ import annotations

import logging
import socket
from typing import Any

import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext
from hypercorn.typing import ConnectionState

_log = logging.getLogger("aclflow.preview")
_MOST_CONNECTIONS = 128  # viewers must leave descriptors for the cameras


async def _close_when_cancelled(stream: trio.SocketStream) -> None:
    try:
        await trio.sleep_forever()
    finally:
        stream.socket.close()


async def accept(app: Any, listener: socket.socket) -> None:
    """Serves the ASGI `app` until cancelled. When there are too many connections, the oldest is closed."""
    config = Config()
    context: Any = WorkerContext(None)
    config.errorlog, config.include_server_header = _log, False
    streams: list[trio.SocketStream] = []

    async def serve_connection(stream: Any) -> None:
        streams.append(stream)
        if len(streams) > _MOST_CONNECTIONS:
            streams.pop(0).socket.close()
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(_close_when_cancelled, stream)
                await TCPServer(ASGIWrapper(app), config, context, ConnectionState({}), stream).run()
                nursery.cancel_scope.cancel()
        except Exception:
            _log.debug("a connection to the preview failed", exc_info=True)
        finally:
            if stream in streams:
                streams.remove(stream)

    await trio.serve_listeners(
        serve_connection, [trio.SocketListener(trio.socket.from_stdlib_socket(listener))]
    )
