"""The address of the live page, and the graph that is run when it is watched."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from .._facade import Graph
from ..graph.errors import GraphError, brief
from ..graph.stream import Node, Stream
from ..observe.page.settings import Preview

TOKEN_VARIABLE = "ACLFLOW_PREVIEW_TOKEN"


def preview_of(address: str | None, token: str | None, *, option: str = "--preview") -> Preview | None:
    if address is None:
        return None
    host, _, port = address.rpartition(":")
    if not re.fullmatch(r"[0-9]{1,5}", port):
        raise GraphError(f"{option} {brief(address)} is not valid; use a port such as 8000, or HOST:PORT")
    return Preview(int(port), host=host.strip("[]") or "127.0.0.1", token=token or None)


def watched_graph(
    sinks: Sequence[Node], streams: Mapping[str, Stream], page: Preview
) -> tuple[Graph, Preview]:
    """Returns a graph without the result `video`, and a page that has it drawn only while someone watches.

    With sinks, its only result is `counts`, which the page shows.
    """
    others = {name: s for name, s in streams.items() if name != "video"}
    counts = {name: s for name, s in streams.items() if name == "counts"}
    return Graph(*sinks, **(counts if sinks else others or streams)), replace(
        page, picture=streams.get("video")
    )
