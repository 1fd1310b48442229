"""Checks the arguments of the feed nodes, and holds the streams that a feed gives."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, NoReturn

from ...graph.errors import GraphError, brief
from ...graph.operations import Read
from ...graph.stream import Stream
from ...io.feeds.endpoint import Endpoint
from ..build import checks as check
from ..build.construction import add_node, named_output

Arrays = Literal["numpy", "lists"]


class FeedStreams:
    """The streams of a source that gives named values. `feed[name]` is the stream of one value."""

    def __init__(self, source: Read) -> None:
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


def _check_name(name: object) -> None:
    if not isinstance(name, str) or name in ("", "meta"):
        raise GraphError(f"{brief(name)} cannot name a value; use any text but 'meta'")


def named_streams(streams: Mapping[str, Stream], arrays: Arrays) -> tuple[list[str], list[Stream]]:
    """Checks the `streams` and `arrays` of a feed's sink, and returns the names and the streams as two lists."""
    check.choice("arrays", arrays, ("numpy", "lists"))
    if not isinstance(streams, Mapping) or not streams:
        raise GraphError(f"it takes a dict from names to streams, not {brief(streams)}")
    for name in streams:
        _check_name(name)
    return list(streams), [check.stream(each, repr(name))._presented() for name, each in streams.items()]


def checked_endpoint(endpoint: Endpoint) -> Endpoint:
    """Returns `endpoint` if its address, token and TLS settings are valid together, or raises a `GraphError`."""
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
