"""Runs a pipeline on a Ray cluster, with one actor for each device. docs/cluster.md is the manual."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from . import nodes as n
from ._facade import Graph
from .distributed.executor import DistributedExecutor
from .distributed.messages import WorkerGraph
from .distributed.ray import RayPool
from .distributed.serialization import own_modules, pack
from .graph.errors import GraphError, brief, one_of
from .graph.joins import MAX_NAME, check_source, source_of, unused_name
from .graph.operations import Write
from .graph.stream import Node, Stream
from .observe.page.page import Page
from .observe.page.settings import Preview
from .pipelines._calling import call, streams_of
from .runtime.executor import Options
from .runtime.run import Run

__all__ = ["run"]

_Given: TypeAlias = Stream | str | os.PathLike[str]
_Sinks: TypeAlias = Callable[[Stream, Mapping[str, Stream]], Node | Iterable[Node]]
_TIMEOUT = 5.0


@dataclass(frozen=True)
class _Recipe:
    """How each actor builds its graph. The caller builds it too, to find mistakes and to know its params.

    `sinks` gives those that run on the nodes, and `caller_sinks` those that run in the caller's process.
    With `forwards_shared`, so does any of `sinks` that all sources share, as under `processes=`.
    """

    pipeline: Callable[..., Any]
    arguments: Mapping[str, object]
    results: tuple[str, ...] | None
    sinks: _Sinks | None
    caller_sinks: _Sinks | None = None
    forwards_shared: bool = False

    def build(self) -> WorkerGraph:
        if not callable(self.pipeline):
            raise GraphError(
                f"a pipeline is a function such as aclflow.pipelines.motion, not {brief(self.pipeline)}"
            )
        frames: Any = n.merge({})
        name = getattr(self.pipeline, "__name__", "the pipeline")
        streams = streams_of(name, self.pipeline, frames, self.arguments)
        sinks, forwarded = (_sinks_of(each, frames, streams) for each in (self.sinks, self.caller_sinks))
        results = {key: streams[key] for key in self._result_names(streams, has_sinks=bool(sinks))}
        graph = Graph(*sinks, *forwarded, **results)._checked
        if graph.origin is not frames._origin:
            raise GraphError(f"{name} reads from {graph.origin}; use only the stream that it is given")
        if self.forwards_shared:
            forwarded = [
                each
                for each in graph.nodes
                if isinstance(each.operation, Write) and not each.operation.per_source
            ]
        for sink in sinks:
            write = sink.operation
            if isinstance(write, Write) and write.paces and not write.per_source and sink not in forwarded:
                raise GraphError("every actor would publish to one address; put {source} in it")._at(sink)
            if isinstance(sink.operation, Write) and sink.operation.file and sink not in forwarded:
                raise GraphError(
                    f"every actor would write {str(sink.operation.file)!r}; put {{source}} in the path of a "
                    "video, and write other results as they arrive"
                )._at(sink)
        return WorkerGraph(graph, streams.get("video"), forwarded, streams.get("counts"))

    def _result_names(self, streams: Mapping[str, Stream], *, has_sinks: bool) -> Iterable[str]:
        if self.results is None:
            return [key for key in streams if key != "video"] or ([] if has_sinks else streams)
        for key in self.results:
            if key not in streams:
                raise GraphError(f"the pipeline has no result {brief(key)}; use {one_of(map(repr, streams))}")
        return self.results


def _sinks_of(make: _Sinks | None, frames: Stream, streams: Mapping[str, Stream]) -> Sequence[Node]:
    made = () if make is None else call("sinks=", make, frames, streams)
    return list(made) if isinstance(made, Iterable) and not isinstance(made, Stream) else [made]


def _named(sources: Mapping[str, _Given] | Iterable[_Given] | _Given) -> Mapping[str, _Given]:
    """Names each source that has no name after its file or its address, with a number if that is taken."""
    if isinstance(sources, Mapping):
        return sources
    is_single = isinstance(sources, Stream | str | os.PathLike) or not isinstance(sources, Iterable)
    many: Any = [sources] if is_single else sources
    streams: dict[str, Stream] = {}
    for each in many:
        stream = n.video(each) if isinstance(each, str | os.PathLike) else check_source(each, "a source")
        streams[unused_name(source_of(stream._origin).label[10 - MAX_NAME :], streams)] = stream
    return streams


def _run(
    recipe: _Recipe,
    sources: Mapping[str, _Given],
    address: str,
    options: Options,
    preview: Preview | None,
    *,
    timeout: float = _TIMEOUT,
    wants_values: bool = True,
) -> Run:
    if preview and preview.picture is not None:
        raise GraphError("on a cluster the page shows the pipeline's `video`; leave picture= out")
    built = recipe.build()
    modules = own_modules([recipe.pipeline, recipe.sinks, *recipe.arguments.values()])
    pool, build = RayPool(address, timeout, modules), pack("the pipeline", recipe.build, modules)
    executor = DistributedExecutor(pool, built, build, options, is_watched=preview is not None)
    executor.coordinator.wants_values = wants_values
    for name, source in sources.items():
        executor.add_source(name, source, {})
    return Run(executor, None if preview is None else Page(preview))


def run(
    pipeline: Callable[..., Any],
    sources: Mapping[str, _Given] | Iterable[_Given] | _Given = (),
    address: str = "auto",
    *,
    device: str = "auto",
    arguments: Mapping[str, object] | None = None,
    results: Iterable[str] | None = None,
    sinks: _Sinks | None = None,
    timeout: float = _TIMEOUT,
    depth: int | None = None,
    fuse: bool = True,
    strict: bool = False,
    memory_limit: int | None = None,
    preview: int | Preview | None = None,
) -> Run:
    """Returns a `Run` of `pipeline(frames, **arguments)` on a Ray cluster. Enter it with `with` or `async with`.

    - `sources` maps names to addresses, paths, or sources such as `n.video(uri)`. `add_source` accepts the same values.
    - `address` is the address of the cluster.
    - `results` names the streams to send back to the caller. The default is all of them except `video`.
    - `sinks` is a function `sinks(frames, streams)` that creates sinks to run on the cluster's machines.
    - `timeout` is the number of seconds after which a silent actor's cameras are moved to the other actors.

    The other arguments are the same as for `Graph.run`, and apply to each actor.
    """
    wanted = None if results is None else (results,) if isinstance(results, str) else tuple(results)
    options = Options(device, depth, fuse, strict, memory_limit)
    page = None if preview is None else Preview._of(preview)
    recipe = _Recipe(pipeline, dict(arguments or {}), wanted, sinks)
    return _run(recipe, _named(sources), address, options, page, timeout=timeout)
