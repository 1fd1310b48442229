"""The options for the live page, and the graph that a command runs when it is watched."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated

import typer

from .._facade import Graph
from ..graph.errors import GraphError, brief
from ..graph.stream import Node, Stream
from ..observe.page.settings import Preview

PreviewOption = Annotated[
    str | None,
    typer.Option(
        metavar="[HOST:]PORT", help="Serve a live page, /metrics and /healthz. 0 takes a free port."
    ),
]
TokenOption = Annotated[
    str | None,
    typer.Option(
        metavar="TOKEN",
        envvar="ACLFLOW_PREVIEW_TOKEN",
        help="The password for the live page. It is required unless the page is served on loopback.",
    ),
]


def preview_of(address: str | None, token: str | None) -> Preview | None:
    if address is None:
        return None
    host, _, port = address.rpartition(":")
    if not re.fullmatch(r"[0-9]{1,5}", port):
        raise GraphError(f"--preview {brief(address)} is not valid; use a port such as 8000, or HOST:PORT")
    return Preview(int(port), host=host.strip("[]") or "127.0.0.1", token=token or None)


def watched_graph(
    sinks: Sequence[Node], streams: Mapping[str, Stream], page: Preview
) -> tuple[Graph, Preview]:
    """Returns a graph without the result `video`, and a page that has it drawn only while someone watches."""
    others = {name: s for name, s in streams.items() if name != "video"}
    return Graph(*sinks, **({} if sinks else others or streams)), replace(page, picture=streams.get("video"))
