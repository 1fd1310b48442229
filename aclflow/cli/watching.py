"""`--preview`: its address, and a pipeline's arguments as controls."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Annotated, Any

import typer

from .._facade import Graph
from ..graph.errors import GraphError, brief
from ..graph.params import Param
from ..graph.stream import Node, Stream
from ..preview.settings import Preview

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
        help="What viewers must give. Needed beyond loopback.",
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
    """`video` is left to the page, which has it drawn only while someone is watching."""
    others = {name: s for name, s in streams.items() if name != "video"}
    return Graph(*sinks, **({} if sinks else others or streams)), replace(page, picture=streams.get("video"))


def with_params(pipeline: Callable[..., Any], arguments: Mapping[str, object]) -> dict[str, object]:
    """Only an argument whose annotation or default says `Param` is known to take one."""
    tunable: dict[str, object] = {}
    for name, parameter in list(inspect.signature(pipeline).parameters.items())[1:]:
        default = parameter.default
        value = arguments.get(name, default)
        if isinstance(default, Param):
            default.name = default.name or name
            if name in arguments:
                default.value = value
            tunable[name] = default
        elif re.search(r"\bParam\b", str(parameter.annotation)) and isinstance(value, Real | list | tuple):
            tunable[name] = Param(value, name=name)
    return {**arguments, **tunable}
