"""The sources behind `receive`."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Generator
from contextlib import closing
from functools import partial
from typing import Any

from ...graph.errors import SourceError
from ...graph.protocols import ReadContext, Source
from ...graph.values import Capture
from .arrays import BadMessage
from .connection import reason
from .connector import ConnectionFailed, Connector
from .encoder import control_message
from .endpoint import Endpoint
from .frames import FrameReader, IncompatibleMessage
from .listener import Listener
from .parser import Parser
from .peer import Peer, ThreadGroup

Captures = Generator[Capture, None, None]

_LARGE_BYTES, _LARGE_SLOTS = 16 << 20, 4  # only this many messages at once may exceed this size
_KEPT_NAMES = 1024
_POLL_SECONDS, _LINGER_SECONDS = 0.1, 0.25


class _FrameMarker:
    """Marks the frames of one connection for timing and discontinuities.

    A frame with no time is to be timed by its arrival. The first frame of a source that an earlier connection
    carried is marked as a discontinuity. Frames that name no source are marked so only with `marks_unnamed`.
    """

    def __init__(self, earlier: deque[str | None], *, marks_unnamed: bool) -> None:
        self._earlier, self._marks_unnamed = earlier, marks_unnamed
        self._own: set[str | None] = set()

    def mark(self, capture: Capture) -> Capture:
        name = capture.source
        if name not in self._own and len(self._own) < _KEPT_NAMES and (name or self._marks_unnamed):
            self._own.add(name)
            if name in self._earlier.copy():
                capture.discontinuity = True
            else:
                self._earlier.append(name)
        capture.timed_on_arrival = True
        return capture


def subscribe(endpoint: Endpoint, limit: int, context: ReadContext) -> Captures:
    """Connects to a listener and yields its frames, reconnecting if the endpoint allows that."""
    earlier: deque[str | None] = deque(maxlen=_KEPT_NAMES)
    with closing(Connector(endpoint, context.report)) as connector:
        context.on_stop(connector.close)
        try:
            while connected := connector.connect():
                connection, parser = connected
                reader = FrameReader(parser, context, limit)
                marker = _FrameMarker(earlier, marks_unnamed=True)
                try:
                    while parser.has_more():
                        # The timeout applies only within a message, since results may be rare.
                        connection.read_timeout = endpoint.timeout
                        capture = reader.read()[1]
                        connection.read_timeout = None
                        if capture is not None:
                            yield marker.mark(capture)
                        del capture
                except IncompatibleMessage as error:
                    raise SourceError(f"cannot read a message from {endpoint.address}: {error}") from None
                except (OSError, BadMessage) as error:
                    connector.disconnected(error)
                    continue
                if not endpoint.reconnect:
                    return
                connector.disconnected(None)
        except ConnectionFailed as failure:
            raise SourceError(str(failure)) from None


def _has_more(parser: Parser, peer: Peer) -> bool:
    """Waits for a client's next message. A client that is waiting for an answer is not idle."""
    while True:
        began = time.monotonic()
        try:
            return parser.has_more()
        except TimeoutError as error:
            is_dead = error.errno is not None  # keepalive failed, as opposed to the idle timeout
            if is_dead or not (peer.awaits_answers or peer.answered_at > began):
                raise


class ServerSource(Source):
    """A source that listens for clients, and spawns a source for each."""

    def __init__(self, endpoint: Endpoint, limit: int) -> None:
        self._listener, self._limit = Listener(endpoint, SourceError), limit
        self._threads, self._large_slots = ThreadGroup("answer"), threading.Semaphore(_LARGE_SLOTS)
        self._peers: list[Peer] = []
        self._names: deque[str | None] = deque(maxlen=_KEPT_NAMES)
        self._served = False

    def read(self, context: Any) -> Captures:
        listener = self._listener
        while not context.stopping:
            while client := listener.accept():
                self._peers.append(peer := Peer(listener, *client, self._threads))
                context.spawn(partial(self._read, peer), peer.name)
            self._peers = [each for each in self._peers if not each.connection.closed.is_set()]
            if self._served and not self._peers and not listener.endpoint.reconnect:
                break
            listener.wait()
        yield from ()

    def _read(self, peer: Peer, context: ReadContext) -> Captures:
        context.on_stop(peer.end)
        try:
            try:
                yield from self._frames(peer, context)
            except (OSError, BadMessage) as error:
                if not context.stopping and not peer.connection.closed.is_set():
                    self._listener.warn_of_closing(peer.name, reason(error))
            context.wait_for_delivery()  # the frames that came whole are answered, however the stream ended
        finally:
            peer.end()

    def _frames(self, peer: Peer, context: ReadContext) -> Captures:
        connection, endpoint = peer.connection, self._listener.endpoint
        parser, large = Parser(connection.read_into), False
        self._listener.handshake(connection, parser)
        if endpoint.token is not None:
            connection.write(control_message(), endpoint.timeout)

        def on_growth(size: int) -> None:
            nonlocal large
            while size > _LARGE_BYTES and not large:
                large = self._large_slots.acquire(timeout=_POLL_SECONDS)
                if connection.closed.is_set():
                    raise ConnectionAbortedError
                if large and endpoint.timeout is not None:  # or a slow sender could hold the slot for ever
                    connection.deadline = time.monotonic() + endpoint.timeout

        parser.on_growth, connection.read_timeout = on_growth, endpoint.timeout
        reader = FrameReader(parser, context, self._limit, of_client=True)
        marker, first = _FrameMarker(self._names, marks_unnamed=False), endpoint.token is None
        while _has_more(parser, peer):
            try:
                meta, capture = reader.read()
            finally:
                if large:
                    large, connection.deadline = False, None
                    self._large_slots.release()
            if capture is not None:
                capture.metadata, self._served = peer.request(), True
                yield marker.mark(capture)
            elif first and meta.token is not None:  # no token is needed, but the client awaits a reply
                connection.write(control_message(), endpoint.timeout)
            first = False
            del capture
            peer.wait_for_room()

    def close(self) -> None:
        """Gives queued answers a moment to be sent, and then closes every connection."""
        self._threads.join(_LINGER_SECONDS, [peer.end() for peer in self._peers])
        self._listener.close()
        self._threads.join(_POLL_SECONDS)
