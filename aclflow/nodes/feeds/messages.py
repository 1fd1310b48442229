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
    """Receives frames as [msgpack](wire.md). `receive(address)[name]` is the stream of one value.

    `address` is `tcp://host:port`, `tls://host:port`, `unix://path`, or a socket that is listening. With
    `listen`, each client is a source of its own, and beyond loopback it needs a `token`, or client
    certificates in `tls`, unless `insecure`. It goes on when its peers leave, unless `reconnect=False`.
    A slow graph slows the senders, unless `live`. A client is closed if it is idle for `timeout` seconds,
    or sends a message that is malformed or over `max_bytes`. A frame that the graph cannot take is
    answered with an error if the graph answers its clients, and otherwise closes its connection.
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
    """Makes a sink that sends each frame's named values as [msgpack](wire.md).

    With `listen`, a frame goes to whoever is connected, and waits until `min_clients` are. On the address of
    the graph's own listening `receive`, it goes back to the client that sent it, on the terms of that
    `receive`. Each frame then gets one answer, in order; for one that failed or was dropped, that has nil
    for each name and `meta.error`. When `backlog` bytes wait for a peer, `on_full` either blocks the graph
    or drops that peer's oldest frames. `arrays="lists"` serves readers without NumPy. The other arguments
    are as for `receive`.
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
    """Makes a sink that writes to a file what `send` would send, for `replay`.

    Nothing is compressed, and each frame is flushed. A frame whose values are all skipped is left out.
    `if_exists` is as for `write_jsonl`. Appending reads the file through once, to check that it is a
    recording, and marks each source's first new frame as a discontinuity.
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
    """Reads a recording's frames, with their `index`, `time` and `source`. `replay(path)[name]` is one value's stream.

    It runs as fast as it can, or with `pace` at the recorded rate. A truncated recording gives its complete
    frames, and then a `SourceError`. A frame of over `max_bytes` is a `SourceError` too.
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
