"""Frames over sockets and in recordings, as msgpack."""

from __future__ import annotations

import socket
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Literal, NoReturn

from ..graph.datum import Capture
from ..graph.errors import GraphError, brief
from ..graph.joins import Merge, Sync
from ..graph.operations import QueueingWriter, Sink, Source, SourceContext, Writer
from ..graph.stream import Node, Stream
from ..io.feeds.endpoint import Address, Endpoint
from . import _checks as check
from ._build import add_node, named_output, node
from ._checks import PathLike

if TYPE_CHECKING:
    import ssl

    from ..io.feeds.receiving import Reception

__all__ = ["receive", "record", "replay", "send"]

Arrays = Literal["numpy", "lists"]
_MOST_BYTES = 1 << 40


class Feed:
    """A source of named values: `feed[name]` is the stream of one."""

    def __init__(self, source: Source) -> None:
        if source.max_age is not None:
            check.positive("max_age", source.max_age)
        self._node = add_node(source)
        self._streams: dict[str, Stream] = {}

    def __getitem__(self, name: str) -> Stream:
        try:
            _check_name(name)
        except GraphError as error:
            raise error._at(self._node) from None
        return self._streams.setdefault(name, named_output(self._node, name))

    def __iter__(self) -> NoReturn:
        raise GraphError("a feed's names are not known until it runs; pick one, as in feed['image']")

    def __repr__(self) -> str:
        return f"<{self._node.name}(...): pick a stream, as in feed['image']>"


@dataclass(frozen=True, eq=False, kw_only=True)
class _Receiver(Source):
    endpoint: Endpoint


def _check_name(name: object) -> None:
    if not isinstance(name, str) or name in ("", "meta"):
        raise GraphError(f"{brief(name)} cannot name a value; use any text but 'meta'")


def _named(streams: Mapping[str, Stream], arrays: Arrays) -> tuple[list[str], list[Stream]]:
    check.choice("arrays", arrays, ("numpy", "lists"))
    if not isinstance(streams, Mapping) or not streams:
        raise GraphError(f"it takes a dict from names to streams, not {brief(streams)}")
    for name in streams:
        _check_name(name)
    return list(streams), [check.stream(each, repr(name))._presented() for name, each in streams.items()]


def _checked(endpoint: Endpoint) -> Endpoint:
    import ssl

    address, tls, token = endpoint.address, endpoint.tls, endpoint.token
    if token is not None and not (isinstance(token, str) and token.isprintable() and 0 < len(token) <= 512):
        raise GraphError("token= must be printable text of 1 to 512 characters")
    if tls is not None and not isinstance(tls, ssl.SSLContext):
        raise GraphError(f"tls={brief(tls)} is not valid; use an ssl.SSLContext")
    if tls is not None and address.scheme != "tls" and address.given is None:
        raise GraphError(f"tls= is for a tls:// address, and {address} would not be encrypted")
    if endpoint.timeout is not None:
        check.positive("timeout", endpoint.timeout)
    check.fixed("max_clients", endpoint.max_clients)
    if endpoint.listen:
        if address.scheme == "tls" and tls is None:
            raise GraphError(f"listening on {address} needs tls=, an ssl.SSLContext with your certificate")
        if tls is not None and tls.protocol == ssl.PROTOCOL_TLS_CLIENT:
            raise GraphError(
                "tls= is a client's context; use ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)"
            )
        endpoint.check_exposure(address.host)
    elif address.given is not None or (address.scheme != "unix" and not address.port):
        raise GraphError(f"cannot connect to {'a socket' if address.given else 'port 0'}; add listen=True")
    return endpoint


def _receivers(origin: Node) -> Iterator[Endpoint]:
    match origin.operation:
        case _Receiver(endpoint=endpoint) if endpoint.listen:
            yield endpoint
        case Merge(members=members):
            for streams in members.values():
                yield from _receivers(streams[0]._origin)
        case Sync(taps=taps):
            yield from _receivers(taps[0].node)


def _without_token(made: Node) -> Node:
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
) -> Feed:
    """Frames that arrive as [msgpack](wire.md); `receive(address)[name]` is the stream of one value.

    `address` is `tcp://host:port`, `tls://host:port`, `unix://path`, or a socket that is listening. With
    `listen`, each client is a source of its own, and beyond loopback it needs a `token`, or client
    certificates in `tls`, unless `insecure`. It goes on when its peers leave, unless `reconnect=False`.
    A slow graph slows the senders, unless `live`. A client is closed if it is idle for `timeout` seconds,
    or sends a message of over `max_bytes`, or one that is malformed or that the graph cannot take.
    """
    where = Address.parse(address)
    endpoint = _checked(Endpoint(where, listen, token, tls, insecure, reconnect, timeout, max_clients))
    limit = check.fixed("max_bytes", max_bytes, 1, _MOST_BYTES)

    def read(context: SourceContext) -> Generator[Capture, None, None]:
        from ..io.feeds.receiving import subscribe

        yield from context.opened.serve(context) if listen else subscribe(endpoint, limit, context)

    def reception() -> closing[Reception]:
        from ..io.feeds.receiving import Reception

        return closing(Reception(endpoint, limit, Source(read, "client", live, max_age)))

    source = _Receiver(read, str(where), live, max_age, outputs=[], endpoint=endpoint)
    feed = Feed(replace(source, spawns=True, open=reception) if listen else source)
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
    """A sink that sends each frame's named values as [msgpack](wire.md).

    With `listen`, a frame goes to whoever is connected, and waits until `min_clients` are. On the address of
    the graph's own listening `receive`, it goes back to the client that sent it, on the terms of that
    `receive`. When `backlog` bytes wait for a peer, `on_full` either blocks the graph or drops that peer's
    oldest frames. `arrays="lists"` serves readers without NumPy. The other arguments are as for `receive`.
    """
    names, operands = _named(streams, arrays)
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
    endpoint = shared or _checked(endpoint)
    check.fixed("min_clients", min_clients, 0, max_clients if listen and shared is None else 0)

    def open_writer() -> QueueingWriter:
        from ..io.feeds.backlog import Terms
        from ..io.feeds.encoder import Encoder
        from ..io.feeds.sending import Answerer, Publisher, Pusher

        kind = Answerer if shared else partial(Publisher, min_clients=min_clients) if listen else Pusher
        return kind(endpoint, Encoder(names, lists=arrays == "lists"), Terms(backlog, drops))

    return _without_token(add_node(Sink(open_writer, queues=True), operands, follows=[]))


@node
def record(path: PathLike, streams: Mapping[str, Stream], *, arrays: Arrays = "numpy") -> Node:
    """A sink that writes what `send` would send to a file, for `replay`.

    Nothing is compressed, and each frame is flushed. A frame whose values are all skipped is left out.
    """
    file = check.file_path(path)
    names, operands = _named(streams, arrays)

    def open_writer() -> Writer:
        from ..io.feeds.encoder import Encoder
        from ..io.feeds.recording import Recorder

        return Recorder(file, Encoder(names, lists=arrays == "lists"))

    return add_node(Sink(open_writer, file), operands, follows=[])


@node
def replay(
    path: PathLike,
    *,
    pace: bool = False,
    max_bytes: int = 4 << 30,
    live: bool = False,
    max_age: float | None = None,
) -> Feed:
    """The frames of a recording, with their `index`, `time` and `source`; `replay(path)[name]` is a stream.

    It runs flat out, or with `pace` as it was recorded. A recording that was cut gives its whole frames,
    then a `SourceError`. So does a frame of over `max_bytes`.
    """
    file = check.file_path(path)
    limit = check.fixed("max_bytes", max_bytes, 1, _MOST_BYTES)

    def read(context: SourceContext) -> Generator[Capture, None, None]:
        from ..io.feeds.recording import read_recording

        yield from read_recording(file, context, limit)

    return Feed(Source(read, file.name, live, max_age, pace=pace, files=lambda: [file], outputs=[]))
