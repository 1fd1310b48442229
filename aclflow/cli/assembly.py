"""Builds the sinks and streams of a graph from the words of a command line."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from .. import nodes as n
from ..graph.errors import GraphError
from ..graph.operations import IfExists
from ..graph.stream import Node, Stream
from ..nodes.sinks.files import check_result_names
from ..pipelines._calling import streams_of
from .options import without_append
from .pipeline import arguments_of, load
from .sources import open_sources


def picture_of(streams: Mapping[str, Stream]) -> Stream:
    """Returns the stream named `video`, or else the first that may be a picture."""
    pictures = (s for s in streams.values() if s._known.kind == "array" and s._known.dtype in (None, "uint8"))
    unknown = (s for s in streams.values() if s._known.kind is None)
    picture = streams["video"] if "video" in streams else next(pictures, next(unknown, None))
    if picture is None:
        raise GraphError(f"--output needs an image, and the pipeline gives only {list(streams)}")
    return picture


def video_sink(path: Path, if_exists: IfExists, _: Stream, streams: Mapping[str, Stream]) -> Node:
    """Returns the sink for `--output`."""
    return n.write_video(picture_of(streams), path, if_exists=without_append(if_exists))


def results_sink(path: Path, if_exists: IfExists, frames: Stream, streams: Mapping[str, Stream]) -> Node:
    """Returns the sink for `--results`."""
    # The picture is not even drawn for the sake of the results; `time` gives every frame its line.
    values = {key: s for key, s in streams.items() if key != "video"}
    check_result_names(values)
    return n.write_jsonl(path, values | {"time": n.time(frames)}, images=False, if_exists=if_exists)


def assemble(
    name: str,
    sources: Sequence[str],
    settings: Sequence[str],
    output: Path | None,
    results: Path | None,
    *,
    if_exists: IfExists = "keep",
    watched: bool = False,
    hardware: bool = False,
) -> tuple[list[Node], dict[str, Stream]]:
    arguments = arguments_of(pipeline := load(name), settings, sources, watched=watched)
    frames = open_sources(sources, endless=watched and not (output or results), hardware=hardware)
    streams = streams_of(name, pipeline, frames, arguments)
    sinks = []
    if output:
        sinks.append(video_sink(output, if_exists, frames, streams))
    if results:
        sinks.append(results_sink(results, if_exists, frames, streams))
    return sinks, streams
