"""Nodes that send frames over sockets, and store them in recordings, as msgpack messages."""

from __future__ import annotations

import socket
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Literal, get_args

from ...graph.errors import GraphError
from ...graph.joins import Intermittent, Merge, Sync
from ...graph.operations import IfExists, Read, Write
from ...graph.protocols import GeneratorSource, ReadContext, Sink
from ...graph.stream import Node, Stream
from ...graph.values import Capture
from ...io.feeds.endpoint import Address, Endpoint
from ...io.output_file import OutputFile
from ..build import checks as check
from ..build.checks import PathLike
from ..build.construction import add_node, node
from ._arguments import Arrays, FeedStreams, checked_endpoint, named_streams

if TYPE_CHECKING:
    import ssl

    from ...io.feeds.receiving import ServerSource


_MOST_BYTES = 1 << 40


@dataclass(frozen=True, eq=False, kw_only=True)
class _Receiver(Intermittent):
    """The source of a `receive` node. It keeps its endpoint so that `send` can answer on the same one."""

    endpoint: Endpoint


def _receivers(origin: Node) -> Iterator[Endpoint]:
    """Yields the endpoints on which the source `origin`, or any source that it joins, is listening."""
    match origin.operation:
        case _Receiver(endpoint=endpoint) if endpoint.listen:
            yield endpoint
        case Merge(members=members):
            for streams in members.values():
                yield from _receivers(streams[0]._origin)
        case Sync(taps=taps):
            yield from _receivers(taps[0].node)


def _without_token(made: Node) -> Node:
    """Removes the token from a node's options, so that nothing that describes the node can show it."""
    made.options = {key: value for key, value in made.options.items() if key != "token"}
    return made


@node
def receive(
    address: PathLike | socket.socket,
    listen: bool = False,
    *,
    token: str | None = None,
    tls: ssl.SSLContext | None = None,
    insecure: bool = False,
    reconnect: bool = True,
    timeout: float | None = 60,
    max_clients: int = 64,
    max_bytes: int = 256 << 20,
    live: bool = False,
    max_age: float | None = None,
) -> FeedStreams:
    """Receives frames from other programs as msgpack messages. `receive(address)[name]` is the stream of one value.

    - `address` is `tcp://host:port`, `tls://host:port`, `unix://path`, or a socket that is already listening.
    - `listen=True` accepts clients instead of connecting to a server. Each client is a separate source, and there may
      be up to `max_clients`.
    - `token` is a secret that both ends must share, and `tls` is an `ssl.SSLContext`. To listen on an address other
      than loopback, you must pass a `token`, require client certificates in `tls`, or pass `insecure=True`.
    - `reconnect=False` ends the source when its peers leave. By default it continues.
    - `timeout` is the number of seconds after which an idle client is disconnected.
    - `max_bytes` is the maximum size of a message. A client that sends a larger or malformed message is disconnected.
    - `live=True` drops frames when the graph is slow. By default, a slow graph slows down the senders.

    If the graph cannot accept a frame, and it answers its clients with `send`, the client gets an error as the answer.
    Otherwise the client's connection is closed. See [Send frames between programs](feeds.md) and
    [The wire format](wire.md).
    """
    where = Address.parse(address)
    endpoint = checked_endpoint(
        Endpoint(where, listen, token, tls, insecure, reconnect, timeout, max_clients)
    )
    limit = check.fixed("max_bytes", max_bytes, 1, _MOST_BYTES)

    def read(context: ReadContext) -> Generator[Capture, None, None]:
        from ...io.feeds.receiving import subscribe

        yield from subscribe(endpoint, limit, context)

    def server() -> ServerSource:
        from ...io.feeds.receiving import ServerSource

        return ServerSource(endpoint, limit)

    source = _Receiver(
        GeneratorSource.factory(read),
        str(where),
        live,
        max_age,
        outputs=[],
        confined_to="process" if listen else "machine",
        endpoint=endpoint,
    )
    feed = FeedStreams(replace(source, spawns=True, factory=server) if listen else source)
    _without_token(feed._node)
    return feed


@node
def send(
    address: PathLike | socket.socket,
    streams: Mapping[str, Stream],
    listen: bool = False,
    *,
    arrays: Arrays = "numpy",
    on_full: Literal["block", "drop"] = "block",
    backlog: int = 16 << 20,
    token: str | None = None,
    tls: ssl.SSLContext | None = None,
    insecure: bool = False,
    reconnect: bool = True,
    timeout: float | None = 60,
    min_clients: int = 0,
    max_clients: int = 64,
) -> Node:
    """Creates a sink that sends each frame's values to other programs as a msgpack message.

    - `streams` maps the names in the message to streams.
    - `listen=True` accepts clients, and sends each frame to all that are connected. Frames wait until there are at
      least `min_clients`.
    - `arrays="lists"` sends arrays as lists, for readers that do not have NumPy.
    - `backlog` is the maximum number of bytes that may wait for one peer. When the backlog is full, `on_full="block"`
      holds back the graph, and `on_full="drop"` drops that peer's oldest frames.

    The other arguments are the same as for `receive`.

    If you listen on the same address as the graph's own `receive`, each frame's values go back to the client that sent
    the frame, using the settings of that `receive`. Every frame then gets exactly one answer, in order. If a frame
    failed or was dropped, its answer has nil for each name and the reason in `meta.error`. See
    [Send frames between programs](feeds.md) and [The wire format](wire.md).
    """
    names, operands = named_streams(streams, arrays)
    drops = check.choice("on_full", on_full, ("block", "drop")) == "drop"
    check.fixed("backlog", backlog, 1, _MOST_BYTES)
    where = Address.parse(address)
    endpoint = Endpoint(where, listen, token, tls, insecure, reconnect, timeout, max_clients)
    shared = next((each for each in _receivers(operands[0]._origin) if each.address == where), None)
    if shared is not None and not listen:
        raise GraphError(
            f"this graph listens on {where}, so it would feed itself; to answer, add listen=True"
        )
    if shared is not None and (token not in (None, shared.token) or tls not in (None, shared.tls)):
        raise GraphError(f"it answers the clients of {where}, so give token= and tls= to that receive")
    endpoint = shared or checked_endpoint(endpoint)
    check.fixed("min_clients", min_clients, 0, max_clients if listen and shared is None else 0)

    def open_writer() -> Sink:
        from ...io.feeds.backlog import BacklogPolicy
        from ...io.feeds.encoder import Encoder
        from ...io.feeds.sending import BroadcastSink, ClientSink, ResponseSink

        own_socket = partial(BroadcastSink, min_clients=min_clients) if listen else ClientSink
        kind = ResponseSink if shared else own_socket
        return kind(endpoint, Encoder(names, lists=arrays == "lists"), BacklogPolicy(backlog, drops))

    return _without_token(
        add_node(Write(open_writer, sees_skipped=True, may_block=True), operands, follows=[])
    )


@node
def record(
    path: PathLike, streams: Mapping[str, Stream], *, arrays: Arrays = "numpy", if_exists: IfExists = "keep"
) -> Node:
    """Creates a sink that saves the messages that `send` would send to a file, which `replay` can read.

    Nothing is compressed, and the file is flushed after each frame. A frame is left out if all its values are skipped.
    `arrays` is the same as for `send`, and `if_exists` is the same as for `write_jsonl`. Appending first reads the
    whole file to check that it is a recording, and marks each source's first new frame as a discontinuity.

    To record a camera's video, use `write_segments` or `write_clips` instead.
    """
    file = check.file_path(path)
    names, operands = named_streams(streams, arrays)
    check.choice("if_exists", if_exists, get_args(IfExists))

    def open_writer(output: OutputFile) -> Sink:
        from ...io.feeds.encoder import Encoder
        from ...io.feeds.recording import Recorder

        return Recorder(output, Encoder(names, lists=arrays == "lists"))

    return add_node(Write(open_writer, file, if_exists=if_exists, appends=True), operands, follows=[])


@node
def replay(
    path: PathLike,
    *,
    pace: bool = False,
    max_bytes: int = 4 << 30,
    live: bool = False,
    max_age: float | None = None,
) -> FeedStreams:
    """Reads the frames that `record` saved. `replay(path)[name]` is the stream of one value.

    Each frame keeps its `index`, `time` and `source`. Frames are read as fast as possible, or with `pace` at the
    recorded rate. A truncated file yields its complete frames, and then raises a `SourceError`. A frame larger than
    `max_bytes` also raises a `SourceError`.
    """
    file = check.file_path(path)
    limit = check.fixed("max_bytes", max_bytes, 1, _MOST_BYTES)

    def read(context: ReadContext) -> Generator[Capture, None, None]:
        from ...io.feeds.recording import read_recording

        yield from read_recording(file, context, limit)

    return FeedStreams(
        Read(
            GeneratorSource.factory(read),
            file.name,
            live,
            max_age,
            pace=pace,
            files=lambda: [file],
            never_waits=file.is_file(),
            outputs=[],
        )
    )
