"""The settings of the live page."""

from __future__ import annotations

import ipaddress
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral

from ...graph.errors import GraphError, brief
from ...graph.stream import Stream

_SHORTEST_TOKEN = 8


def is_loopback(host: str) -> bool:
    """Returns whether `host` is `localhost` or a loopback address.

    No name is resolved, since the owner of a name decides what it resolves to.
    """
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


@dataclass(frozen=True)
class Preview:
    """The settings of the live page. Pass it as `graph.run(preview=...)` if you need more than a port number.

    A `port` of 0 picks any free port. A `host` other than loopback requires a `token`, which is the page's password.
    `picture` is the stream to display, which does not have to be part of the graph.
    """

    port: int
    _: KW_ONLY
    host: str = "127.0.0.1"
    token: str | None = field(default=None, repr=False)
    picture: Stream | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.port, Integral) or isinstance(self.port, bool) or not 0 <= self.port < 1 << 16:
            raise GraphError(
                f"preview={brief(self.port)} is not valid; use a port up to 65535, or 0 for any that is free"
            )
        if not isinstance(self.host, str) or not self.host:
            raise GraphError(f"the preview's host={brief(self.host)} is not valid; use one such as '0.0.0.0'")
        if self.token is None and not is_loopback(self.host):
            raise GraphError(
                f"serving the preview on {brief(self.host)}, beyond loopback, needs a token; "
                "give Preview(token=...), or --preview-token or ACLFLOW_PREVIEW_TOKEN"
            )
        token = self.token
        if token is not None and not (
            isinstance(token, str)
            and len(token) >= _SHORTEST_TOKEN
            and token.isascii()
            and token.isprintable()
        ):
            raise GraphError(
                f"the preview's token must be {_SHORTEST_TOKEN} or more printable ASCII characters"
            )
        if not isinstance(self.picture, Stream | None):
            raise GraphError(f"the preview's picture must be a Stream, not {brief(self.picture)}")

    @classmethod
    def _of(cls, given: int | Preview) -> Preview:
        return given if isinstance(given, Preview) else cls(given)
