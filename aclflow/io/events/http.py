"""Delivers messages as the bodies of POST requests."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from http.client import responses

import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection

from ..._version import __version__
from .destination import Destination
from .transport import TIMEOUT_SECONDS, DeliveryError, Message, Transport

_UNAVAILABLE = (
    502,
    503,
    504,
)  # These say nothing about the message, so it is tried for as long as it is queued.
_BUSY = 408, 425, 429
_ATTEMPTS = 20
_LONGEST_WAIT = 60
_ANSWER_BYTES = 1 << 16


class HttpTransport(Transport):
    """Sends one request at a time on one connection. It follows no redirect, so credentials reach only their server."""

    def __init__(self, destination: Destination, headers: Mapping[str, str]) -> None:
        self._headers = urllib3.HTTPHeaderDict(
            {"Content-Type": "application/json", "User-Agent": f"aclflow/{__version__}"}
        )
        if destination.username is not None:
            credentials = f"{destination.username}:{destination.password or ''}"
            self._headers.update(urllib3.make_headers(basic_auth=credentials, basic_auth_encoding="utf-8"))
        self._headers.update(headers)
        host, port, context = destination.host, destination.port, destination.tls_context()
        self._connection = (
            HTTPConnection(host, port, timeout=TIMEOUT_SECONDS)
            if context is None
            else HTTPSConnection(host, port, timeout=TIMEOUT_SECONDS, ssl_context=context)
        )

    def send(self, messages: Sequence[Message]) -> Iterator[str | None]:
        for message in messages:
            status, wait = self._post(message)
            reason = f"it answered {status} {responses.get(status, '')}".rstrip()
            if status >= 500 or status in _BUSY:
                raise DeliveryError(reason, attempts=None if status in _UNAVAILABLE else _ATTEMPTS, wait=wait)
            if 300 <= status < 400:
                reason += ", and redirects are not followed"
            yield None if 200 <= status < 300 else reason

    def _post(self, message: Message) -> tuple[int, float]:
        """Returns the answer's status, and the seconds in its Retry-After."""
        connection = self._connection
        if not connection.is_connected:
            connection.close()
            connection.connect()
        try:
            # A server may refuse a large body and hang up before it has all been sent. Its answer is still there.
            with suppress(BrokenPipeError, ConnectionResetError):
                connection.request(
                    "POST", message.target, message.payload, self._headers, preload_content=False
                )
            answer = connection.getresponse()
        except ConnectionError:
            raise DeliveryError("it closed the connection without an answer") from None
        is_reusable = False
        with suppress(urllib3.exceptions.HTTPError, OSError):  # The status is all that matters.
            if answer.length_remaining is not None and answer.length_remaining <= _ANSWER_BYTES:
                answer.read(decode_content=False)
                is_reusable = True
        answer.close()
        if not is_reusable:
            connection.close()
        wait = answer.headers.get("Retry-After", "")
        return answer.status, min(float(wait), _LONGEST_WAIT) if wait.isdecimal() else 0

    def disconnect(self) -> None:
        self._connection.close()

    def current_socket(self) -> object:
        return self._connection.sock
