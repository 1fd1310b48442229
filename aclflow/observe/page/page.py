"""Opens the page's port, and runs its server on a thread."""

from __future__ import annotations

import logging
import os
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from functools import partial

import trio

from ...graph.errors import GraphError, SinkError
from ...system.waking import completed
from .observed import ObservedRun
from .settings import Preview

_log = logging.getLogger("aclflow")
_LOOPBACK_FOR_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Page:
    """The web server of the live page. `url` is None until the port is open, and never includes the token."""

    def __init__(self, preview: Preview) -> None:
        try:
            from .server import serve
        except ModuleNotFoundError as error:
            raise GraphError(
                f"the preview needs {error.name}; install aclflow with its `preview` extra"
            ) from None
        self.url: str | None = None
        self._preview, self._serve = preview, serve
        self._thread: threading.Thread | None = None
        self._stop: Future[None] = Future()

    @contextmanager
    def opening(self, run: ObservedRun) -> Iterator[None]:
        """Opens the port on entry. If the block succeeds, serves the page for `run` from then until `close`."""
        if self.url is not None:
            raise GraphError("a run can be entered once; call graph.run() again for another")
        listener = self._listen()
        try:
            yield
        except BaseException:
            listener.close()
            raise
        main = partial(self._serve, run, listener, self._preview.token, partial(completed, self._stop))
        self._thread = threading.Thread(
            target=_serve_on_thread, args=(main, listener), name="aclflow page", daemon=True
        )
        self._thread.start()
        _log.info("the preview is at %s", self.url)

    def _listen(self) -> socket.socket:
        host, port = self._preview.host, int(self._preview.port)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            listener = socket.create_server((host, port), family=family)
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "the host is unknown"
            raise SinkError(
                f"cannot serve the preview on port {port} of {host}: {reason.lower()}; "
                "use another port, or 0 for any that is free"
            ) from None
        host = _LOOPBACK_FOR_WILDCARD.get(host, host)
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/"
        return listener

    def stop(self) -> None:
        """Has the server end, without waiting for it."""
        with suppress(InvalidStateError):
            self._stop.set_result(None)

    def close(self) -> None:
        """Stops the server, and waits for its thread."""
        if self._thread is not None:
            self.stop()
            self._thread.join()


def _serve_on_thread(main: Callable[[], object], listener: socket.socket) -> None:
    with listener:
        try:
            trio.run(main)  # type: ignore[arg-type]
        except Exception:
            _log.exception("the preview has stopped, and the run goes on")
