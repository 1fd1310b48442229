"""The sinks behind `send`. Each peer has a backlog, a thread that writes it, and one that detects a disconnection."""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from ...graph.errors import SinkError, printable
from ...graph.protocols import AnsweringSink, Sink
from ...graph.values import FrameInfo
from ...system.warning_limiter import WarningLimiter
from .backlog import Backlog, BacklogPolicy
from .connection import SocketConnection, reason
from .connector import ConnectionFailed, Connector
from .encoder import Encoder, Parts, control_message
from .endpoint import Endpoint
from .listener import Listener
from .parser import Parser
from .peer import Peer, Request, ThreadGroup

_LINGER_SECONDS = 1.0  # at the end of a stream, for a peer that the graph does not wait for
_CALL_SITE = re.compile(r" \((?:built in|(?:[^()]|\([^()]*\))*?:\d+)\)| \(for the source .*\)$")


def _for_client(reason: object) -> str:
    """Returns an error's text without the places in the server's code, which are for its own log."""
    return printable(_CALL_SITE.sub("", str(reason)[:4096]))


def _discard(connection: SocketConnection, on_data: Callable[[], object] = tuple) -> None:
    """Reads and discards bytes until the stream ends, and calls `on_data` after each read.

    Closing a socket that has unread bytes would reset the connection, and lose what is still being sent.
    """
    buffer = memoryview(bytearray(1 << 16))
    while connection.read_into(buffer):
        on_data()


class _FeedSink(Sink):
    """The base of the sinks that send over sockets. Subclasses define how to flush and how to disconnect."""

    def __init__(self, encoder: Encoder, policy: BacklogPolicy) -> None:
        self._encoder, self._policy, self._threads = encoder, policy, ThreadGroup("send")

    @property
    def dropped(self) -> int:
        return self._policy.dropped

    def _flush_timeout(self, seconds: float | None) -> float | None:
        return _LINGER_SECONDS if seconds is None and self._policy.drops else seconds

    def _flush(self, seconds: float | None) -> None:
        """Waits for the backlog to be sent, after the last frame. Any thread may call it, any number of times."""

    def _disconnect(self) -> None:
        """Drops the backlog, which wakes a `write` or a `_flush` that is waiting."""

    def finish(self) -> None:
        self._flush(None)

    def interrupt(self, seconds: float) -> None:
        try:
            self._flush(seconds)
        finally:
            self._disconnect()

    def close(self) -> None:
        self._threads.join(_LINGER_SECONDS / 10)


class ClientSink(_FeedSink):
    """A sink that connects to one listener and sends it each frame. Frames are queued while it is disconnected."""

    def __init__(self, endpoint: Endpoint, encoder: Encoder, policy: BacklogPolicy) -> None:
        super().__init__(encoder, policy)
        self._connector, self._backlog = Connector(endpoint), Backlog(policy)
        self._failure: ConnectionFailed | None = None
        self._last_read_at = 0.0
        self._read_error: OSError | None = None
        self._writing = self._threads.start(self._serve)

    def _serve(self) -> None:
        try:
            while (connected := self._connector.connect()) and not self._write_all(connected[0]):
                if not self._backlog.wait_for_message():
                    return
        except ConnectionFailed as failure:
            self._failure = failure
        finally:
            self._backlog.close()

    def _write_all(self, connection: SocketConnection) -> bool:
        """Writes the backlog, and returns whether the connection lasted until the end of the stream."""
        self._read_error = None
        reading = self._threads.start(self._read_until_closed, connection)
        try:
            while self._backlog.wait_for_message():
                if connection.closed.is_set():
                    self._connector.disconnected(self._read_error)
                    return False
                self._backlog.write_next(connection, None)
        except OSError as error:
            reading.join(_LINGER_SECONDS / 10)  # the reading thread may have a more precise error
            self._connector.disconnected(self._read_error or error)
            return False
        connection.end_writing()
        self._last_read_at = time.monotonic()
        while reading.is_alive() and (left := self._last_read_at + _LINGER_SECONDS - time.monotonic()) > 0:
            reading.join(left)
        # OpenSSL answers the end of our bytes with this alert.
        if self._read_error and getattr(self._read_error, "reason", None) != "TLSV1_ALERT_DECODE_ERROR":
            self._connector.disconnected(self._read_error)
        return True

    def _read_until_closed(self, connection: SocketConnection) -> None:
        try:
            _discard(connection, lambda: setattr(self, "_last_read_at", time.monotonic()))
        except OSError as error:
            if not connection.closed.is_set():
                self._read_error = error
        connection.close()

    def _check(self) -> None:
        """Raises a `SinkError`, once, if connecting has failed for good."""
        if self._failure is not None:
            failure, self._failure = self._failure, None
            raise SinkError(str(failure))

    def write(self, info: FrameInfo, *_: object) -> None:
        values = info.inputs
        if any(values):
            self._backlog.wait_for_room()
            self._check()
            self._backlog.put(self._encoder.encode(info, values))

    def _flush(self, seconds: float | None) -> None:
        self._backlog.end()
        self._writing.join(self._flush_timeout(seconds))
        self._check()

    def _disconnect(self) -> None:
        self._connector.close()
        self._backlog.close()


class BroadcastSink(_FeedSink):
    """A sink that listens, and sends each frame to every connected client. It waits until there are `min_clients`."""

    def __init__(self, endpoint: Endpoint, encoder: Encoder, policy: BacklogPolicy, min_clients: int) -> None:
        super().__init__(encoder, policy)
        self._listener, self._min_clients = Listener(endpoint, SinkError), min_clients
        self._peers: list[Peer] = []
        self._changed = threading.Condition()
        self._threads.start(self._serve)

    def _serve(self) -> None:
        while not self._listener.closed:
            self._listener.wait()
            self._admit()

    def _admit(self) -> None:
        endpoint = self._listener.endpoint
        with self._changed:
            while client := self._listener.accept():
                peer = Peer(self._listener, *client, self._threads)
                if endpoint.token is None and endpoint.tls is None:
                    self._join(peer)
                self._threads.start(self._read_until_closed, peer)

    def _join(self, peer: Peer) -> None:
        with self._changed:
            peer.open_backlog(self._policy)
            if self._listener.endpoint.token is not None:
                peer.put(control_message())
            self._peers.append(peer)
            self._changed.notify_all()

    def _read_until_closed(self, peer: Peer) -> None:
        try:
            if peer not in self._peers:
                self._listener.handshake(peer.connection, Parser(peer.connection.read_into))
                self._join(peer)
            with suppress(OSError):
                _discard(peer.connection)
        except OSError as error:
            self._listener.warn_of_closing(peer.name, reason(error))
        with self._changed:
            self._peers = [each for each in self._peers if each is not peer]
        peer.close()

    def write(self, info: FrameInfo, *_: object) -> None:
        values = info.inputs
        self._admit()  # whoever has connected by now gets this frame
        with self._changed:
            self._changed.wait_for(lambda: len(self._peers) >= self._min_clients or self._listener.closed)
            peers = list(self._peers)
        if peers and any(values):
            message = self._encoder.encode(info, values)
            for peer in peers:
                peer.wait_for_room()
                peer.put(message)

    def _flush(self, seconds: float | None) -> None:
        self._threads.join(self._flush_timeout(seconds), [peer.end() for peer in list(self._peers)])

    def _disconnect(self) -> None:
        self._listener.close()
        with self._changed:
            self._changed.notify_all()


class ResponseSink(_FeedSink, AnsweringSink):
    """A sink that answers each frame to the client that sent it, in the order of that client's frames.

    It never blocks. If a client is slow to read its answers, the server stops reading that client's frames, which
    slows no other client.
    """

    def __init__(self, endpoint: Endpoint, encoder: Encoder, policy: BacklogPolicy) -> None:
        super().__init__(encoder, policy)
        self._address, self._warnings = endpoint.address, WarningLimiter()

    def answers(self, metadata: object) -> bool:
        if isinstance(metadata, Request) and metadata.peer.listener.endpoint.address == self._address:
            metadata.peer.expect_answers(self, self._policy)
            return True
        return False

    def write(self, info: FrameInfo, *_: object) -> None:
        values = info.inputs
        if not self.answers(info.metadata):
            return
        try:
            message = self._encoder.encode(info, values)
        except SinkError as error:
            self._warnings.warn(f"a client's frame was answered with an error: {error}")
            self.refuse(info, error)
        else:
            self._answer(info, message)

    def refuse(self, info: FrameInfo, reason: object) -> None:
        self._answer(info, self._encoder.refusal(info, _for_client(reason)))

    def _answer(self, info: FrameInfo, message: Parts) -> None:
        peer, number = info.metadata
        replacement = None
        if self._policy.drops:
            replacement = self._encoder.refusal(info, "the answer was dropped, as the client is slow to read")
        peer.answer(self, number, message, replacement)
