"""Builds the sinks and streams of a graph from the words of a command line."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .. import nodes as n
from ..config.pipeline import every_result, load, picture_of
from ..graph.operations import IfExists
from ..graph.stream import Node, Stream
from ..pipelines._calling import streams_of
from .options import without_append
from .pipeline import arguments_of
from .sources import open_sources


def video_sink(path: str | Path, if_exists: IfExists, _: Stream, streams: Mapping[str, Stream]) -> Node:
    """Returns the sink for `--output`."""
    return n.write_video(picture_of(streams, "--output"), path, if_exists=without_append(if_exists))


def results_sink(path: Path, if_exists: IfExists, frames: Stream, streams: Mapping[str, Stream]) -> Node:
    """Returns the sink for `--results`."""
    return n.write_jsonl(path, every_result(frames, streams), images=False, if_exists=if_exists)


def sinks_of(
    frames: Stream,
    streams: Mapping[str, Stream],
    output: str | Path | None,
    results: Path | None,
    if_exists: IfExists,
) -> list[Node]:
    sinks = [video_sink(output, if_exists, frames, streams)] if output else []
    return [*sinks, results_sink(results, if_exists, frames, streams)] if results else sinks


def assemble(
    name: str,
    sources: Sequence[str],
    settings: Sequence[str],
    output: str | Path | None,
    results: Path | None,
    *,
    if_exists: IfExists = "keep",
    watched: bool = False,
    reading: Mapping[str, Any] | None = None,
) -> tuple[list[Node], dict[str, Stream]]:
    arguments = arguments_of(pipeline := load(name), settings, sources, watched=watched)
    frames = open_sources(sources, endless=watched and not (output or results), reading=reading)
    streams = streams_of(name, pipeline, frames, arguments)
    return sinks_of(frames, streams, output, results, if_exists), streams
