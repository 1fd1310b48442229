"""Delivers messages to an MQTT broker."""

from __future__ import annotations

import selectors
import socket
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion
from paho.mqtt.reasoncodes import ReasonCode

from .destination import Destination
from .transport import TIMEOUT_SECONDS, DeliveryError, Message, Transport

_WINDOW = 20
_KEEP_ALIVE_SECONDS = 30
_HEADER_BYTES = 16  # at most, besides the topic and the payload
_ATTEMPTS = 5
_UNSUPPORTED_VERSION, _QUOTA_EXCEEDED = 0x84, 0x97


class MqttTransport(Transport):
    """Publishes with MQTT 5, in which a broker says why it refuses a message, or else with 3.1.1.

    Each connection has a new client and a clean session. So paho never queues or repeats a message, and the sink's
    queue alone decides their order and how many are kept.
    """

    window = _WINDOW

    def __init__(self, destination: Destination, qos: int, *, retain: bool) -> None:
        self._destination, self._qos, self._retain = destination, qos, retain
        self._tls = destination.tls_context()
        self._client: Client | None = None
        self._greeting: tuple[ReasonCode, Any] | None = None  # the broker's CONNACK, with its properties
        self._outcomes: dict[int, ReasonCode] = {}
        self._is_aborted = False

    def _connect(self) -> Client:
        try:
            return self._connect_with(MQTTProtocolVersion.MQTTv5)
        except DeliveryError:
            # An older broker refuses the version, or just hangs up.
            if self._is_aborted or (self._greeting and self._greeting[0].value != _UNSUPPORTED_VERSION):
                raise
        self.disconnect()
        return self._connect_with(MQTTProtocolVersion.MQTTv311)

    def _connect_with(self, version: MQTTProtocolVersion) -> Client:
        destination, self._greeting, self._outcomes = self._destination, None, {}
        name = f"aclflow{uuid.uuid4().hex[:16]}"  # Every broker takes 23 letters and digits.
        client = Client(CallbackAPIVersion.VERSION2, name, protocol=version, reconnect_on_failure=False)
        client.connect_timeout, client.max_inflight_messages = TIMEOUT_SECONDS, _WINDOW
        client.on_connect = lambda _, __, ___, code, properties: setattr(
            self, "_greeting", (code, properties)
        )
        client.on_publish = lambda _, __, number, code, ___: self._outcomes.update({number: code})
        if destination.username is not None:
            client.username_pw_set(destination.username, destination.password)
        if self._tls is not None:
            client.tls_set_context(self._tls)
        self._client = client
        client.connect(destination.host, destination.port, _KEEP_ALIVE_SECONDS)
        self._set_option(socket.TCP_NODELAY)
        self._exchange_until(lambda: self._greeting is not None, "it closed the connection")
        assert self._greeting is not None
        if self._greeting[0].is_failure:
            raise DeliveryError(f"it refused the connection ({self._greeting[0]})")
        return client

    def _set_option(self, option: int) -> None:
        if isinstance(connection := self.current_socket(), socket.socket):
            connection.setsockopt(socket.IPPROTO_TCP, option, 1)

    def _exchange(self, seconds: float) -> bool:
        """Reads and writes what it can within `seconds`, and returns whether the socket was ready for either.

        paho's own loop uses `select`, which fails in a process that has over 1,023 open files.
        """
        client, connection = self._client, self.current_socket()
        assert client is not None and isinstance(connection, socket.socket)
        is_ready = bool(getattr(connection, "pending", int)())  # TLS may hold data that it has already read.
        if not is_ready:
            with selectors.DefaultSelector() as selector:
                selector.register(
                    connection, selectors.EVENT_READ | selectors.EVENT_WRITE * client.want_write()
                )
                is_ready = bool(selector.select(seconds))
        # Mosquitto holds each acknowledgement back until TCP has confirmed the last, which Linux delays by 40 ms.
        if hasattr(socket, "TCP_QUICKACK"):
            self._set_option(socket.TCP_QUICKACK)
        for step in client.loop_read, client.loop_write, client.loop_misc:
            if client.socket() is not None:
                step()
        return is_ready

    def _exchange_until(
        self, is_done: Callable[[], bool], if_closed: str, attempts: int | None = None
    ) -> None:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not is_done():
            if self.current_socket() is None:
                raise DeliveryError(if_closed, attempts=attempts)
            if time.monotonic() > deadline:
                raise TimeoutError
            self._exchange(1.0)

    def send(self, messages: Sequence[Message]) -> Iterator[str | None]:
        self._is_aborted = False
        self.keep_alive()
        client = self._client or self._connect()
        assert self._greeting is not None
        limits = self._greeting[1]
        qos, window = (
            min(self._qos, getattr(limits, "MaximumQoS", 2)),
            getattr(limits, "ReceiveMaximum", _WINDOW),
        )
        largest = getattr(limits, "MaximumPacketSize", 1 << 28) - _HEADER_BYTES
        for first in range(0, len(messages), window):
            numbers = [
                client.publish(each.target, each.payload, qos, self._retain).mid
                if len(each.target.encode()) + len(each.payload) <= largest
                else None
                for each in messages[first : first + window]
            ]
            for number in numbers:
                yield f"it takes at most {largest:,} bytes" if number is None else self._outcome(number)

    def _outcome(self, number: int) -> str | None:
        # A broker may hang up on a message that it will never take.
        self._exchange_until(lambda: number in self._outcomes, "it closed the connection", _ATTEMPTS)
        code = self._outcomes.pop(number)
        if code.value == _QUOTA_EXCEEDED:
            raise DeliveryError("its quota is exceeded")
        return f"it refused the message ({code})" if code.is_failure else None

    def keep_alive(self) -> None:
        if self.current_socket() is not None:
            self._exchange(0)
        if self.current_socket() is None:
            self.disconnect()

    def disconnect(self) -> None:
        client, self._client = self._client, None
        if client is not None and (connection := client.socket()) is not None:
            with suppress(OSError):
                client.disconnect()
            connection.close()

    def abort(self) -> None:
        self._is_aborted = True
        super().abort()

    def current_socket(self) -> object:
        client = self._client
        return client and client.socket()
