"""What every actor builds. The caller's process builds it too, to find mistakes and to know its params."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from .. import nodes as n
from .._facade import Graph
from ..graph.errors import GraphError, brief, one_of
from ..graph.joins import source_of
from ..graph.operations import Control, Write
from ..graph.stream import Node, Stream
from ..graph.values import Datum, FrameInfo
from ..nodes.build.construction import add_node, output
from ..pipelines._calling import call, streams_of
from ..runtime.blueprint import Blueprint
from ..runtime.options import Options

Sinks: TypeAlias = Callable[[Stream, Mapping[str, Stream]], Node | Iterable[Node]]


@dataclass(frozen=True)
class Job:
    """With `describes_pictures`, a result that proves to be an image travels as its `Spec`."""

    pipeline: Callable[..., Any]
    arguments: Mapping[str, object]
    results: tuple[str, ...] | None
    sinks: Sinks | None
    options: Options
    watched: bool = False
    describes_pictures: bool = False

    def build(self) -> tuple[Blueprint, Stream | None]:
        """The graph, on a merge with no sources yet, and the picture for the page."""
        if not callable(self.pipeline):
            raise GraphError(
                f"a pipeline is a function such as aclflow.pipelines.motion, not {brief(self.pipeline)}"
            )
        frames: Any = n.merge({})
        origin = frames._origin
        origin.operation = replace(source_of(origin), live=False)  # or it would get a single camera's depth
        name = getattr(self.pipeline, "__name__", "the pipeline")
        streams = streams_of(name, self.pipeline, frames, self.arguments)
        sinks = self._sinks(frames, streams)
        results = {key: streams[key] for key in self._travelling(streams, bool(sinks))}
        if self.describes_pictures:
            results = {key: _described(s) for key, s in results.items()}
        blueprint = Graph(*sinks, **results)._checked
        if blueprint.origin is not origin:
            raise GraphError(f"{name} reads from {blueprint.origin}; use only the stream that it is given")
        for sink in sinks:
            if isinstance(sink.operation, Write) and sink.operation.file:
                raise GraphError(
                    f"every actor would write {str(sink.operation.file)!r}; put {{source}} in the path of a "
                    "video, and write other results as they arrive"
                )._at(sink)
        return blueprint, streams.get("video")

    def _sinks(self, frames: Stream, streams: Mapping[str, Stream]) -> list[Node]:
        made = () if self.sinks is None else call("sinks=", self.sinks, frames, streams)
        return list(made) if isinstance(made, Iterable) and not isinstance(made, Stream) else [made]

    def _travelling(self, streams: Mapping[str, Stream], has_sinks: bool) -> Iterable[str]:
        if self.results is None:
            return [key for key in streams if key != "video"] or ([] if has_sinks else streams)
        for key in self.results:
            if key not in streams:
                raise GraphError(f"the pipeline has no result {brief(key)}; use {one_of(map(repr, streams))}")
        return self.results


def _describe(_: FrameInfo, value: Datum) -> Datum:
    return Datum(value.spec) if value.spec and value.spec.format else value


def _described(s: Stream) -> Stream:
    if s._known.kind not in ("array", None):
        return s
    return output(add_node(Control(lambda: _describe), [s._presented()], name="describe"))
