"""The sink that sends results to an MQTT broker or an HTTP server."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import cast

from ...graph.errors import GraphError
from ...graph.operations import Control, Write
from ...graph.protocols import Sink
from ...graph.stream import Node, Stream
from ...graph.values import Datum
from ...io.events.destination import Destination
from ...io.events.outbox import Outbox
from ...io.events.publisher import Publisher
from ...io.events.transport import Transport
from ...runtime.records import InFlightFrame
from ..build import checks as check
from ..build.checks import PathLike
from ..build.construction import add_node, node, output
from ._open_events import add_sink
from .files import check_named_streams

_HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_HEADER_VALUE = re.compile(r"[\t -~]*")
_FRAMING = "content-length", "transfer-encoding"


def _destination(address: str, username: object, password: object, ca_file: PathLike | None) -> Destination:
    destination = Destination.parse(address)
    if not isinstance(username, str | None) or not isinstance(password, str | None):
        raise GraphError("username and password must be text")
    destination = replace(
        destination,
        username=destination.username if username is None else username,
        password=destination.password if password is None else password,
        ca_file=None if ca_file is None else check.file_path(ca_file),
    )
    if destination.password is not None and destination.username is None:
        raise GraphError("a password needs a user's name; give username=")
    if ca_file is not None and not destination.uses_tls:
        raise GraphError(f"ca_file is for TLS, which {destination.scheme} lacks; use {destination.scheme}s")
    return destination


def _checked_headers(headers: object) -> dict[str, str]:
    """Returns the headers as a dict. Its errors quote no value, since that may be a token."""
    if not isinstance(headers, Mapping | None):
        raise GraphError("headers must be a dict from names to text")
    for name, value in (headers or {}).items():
        if not isinstance(name, str) or not _HEADER_NAME.fullmatch(name):
            raise GraphError(
                'a name in headers is not valid; use one such as "Authorization", with no colon or space'
            )
        if name.lower() in _FRAMING:
            raise GraphError(f"the header {name} is set for each message; leave it out")
        if not isinstance(value, str) or not _HEADER_VALUE.fullmatch(value):
            raise GraphError(f"the header {name} is not valid; use one line of ASCII text")
    return dict(headers or {})


def _is_live(frame: InFlightFrame, *values: Datum | None) -> Datum | None:
    return Datum(frame.queue.is_live) if any(values) else None


@node
def publish(
    address: str,
    streams: Mapping[str, Stream],
    *,
    username: str | None = None,
    password: str | None = None,
    ca_file: PathLike | None = None,
    headers: Mapping[str, str] | None = None,
    qos: int = 1,
    retain: bool = False,
    images: bool = True,
    queue_messages: int = 10_000,
    queue_bytes: int = 64 << 20,
) -> Node:
    """Creates a sink that sends each frame's values to an MQTT broker, or POSTs them to an HTTP server.

    Each message is the JSON that `write_jsonl` would write, so nothing is sent if all of a frame's values are skipped.

    - `address` looks like `"mqtt://broker/cameras/{source}"` or `"https://example.com/events"`. The scheme may also be
      `mqtts` or `http`. If the address contains `{name}`, each value that is not skipped is sent as a separate message.
    - `username` and `password` override any credentials in the address.
    - `ca_file` contains the certificate authorities that verify the server. The default is the system's authorities.
    - `headers` applies to HTTP. `qos` and `retain` apply to MQTT.
    - `images=False` leaves out images.
    - `queue_messages` and `queue_bytes` limit the queue in which messages wait while the server is unavailable. The
      graph keeps running meanwhile. When the queue is full, the oldest messages are dropped, and counted in the stage's
      `dropped`.

    Messages are delivered in order, at least once. If the source is a file and the server is merely slow, the file is
    read more slowly and nothing is lost. See [Publish to MQTT or HTTP](events.md#publish-to-mqtt-or-http) for details.
    """
    destination, extra_headers = _destination(address, username, password, ca_file), _checked_headers(headers)
    check_named_streams(streams, "an address")
    qos = check.fixed("qos", qos, 0, 2)
    if destination.is_mqtt and extra_headers:
        raise GraphError("headers are for HTTP; leave them out for MQTT")
    if not destination.is_mqtt and (qos != 1 or retain):
        raise GraphError("qos and retain are for MQTT; leave them out for HTTP")
    max_messages = check.fixed("queue_messages", queue_messages, 1, 1 << 40)
    max_bytes, names = check.fixed("queue_bytes", queue_bytes, 1, 1 << 40), list(streams)

    def open_transport() -> Transport:
        if destination.is_mqtt:
            from ...io.events.mqtt import MqttTransport

            return MqttTransport(destination, qos, retain=bool(retain))
        from ...io.events.http import HttpTransport

        return HttpTransport(destination, extra_headers)

    def open_sink() -> Sink:
        outbox = Outbox(open_transport(), str(destination), max_messages, max_bytes)
        return Publisher(outbox, destination, names, images=images)

    operands = [each._presented() for each in streams.values()]
    is_live = add_node(Control(lambda: _is_live, reads=lambda *_: ()), operands, follows=[])
    sink = Write(open_sink, may_block=True, reports_delays=True, ignores_pictures=not images)
    made = add_sink(sink, [*operands, output(is_live, may_skip=True)])
    # All the nodes that this call has made share one dict of its arguments, which must not show a secret.
    options = cast("dict[str, object]", made.options)
    options.update(address=str(destination), username=None, password=None, headers=None)
    return made
