"""Builds the run for `aclflow run --cluster`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from .. import cluster
from ..config.pipeline import load
from ..graph.errors import GraphError
from ..graph.joins import Merge
from ..graph.operations import IfExists
from ..observe.page.settings import Preview
from ..runtime.executor import Options
from ..runtime.run import Run
from .assembly import results_sink, video_sink
from .pipeline import arguments_of
from .sources import open_sources


def on_cluster(
    address: str,
    name: str,
    words: Sequence[str],
    settings: Sequence[str],
    options: Options,
    output: str | None,
    results: Path | None,
    if_exists: IfExists,
    page: Preview | None,
    *,
    reading: Mapping[str, Any],
) -> Run:
    """Returns a run whose nodes write the videos, and whose caller writes the one file of results."""
    if options.trace:
        raise GraphError("--trace needs one machine's clock; leave out --cluster to trace a node's share")
    arguments = arguments_of(pipeline := load(name), settings, words, watched=bool(page))
    frames = open_sources(words, endless=bool(page) and not (output or results), reading=reading)
    recipe = cluster._Recipe(
        pipeline,
        arguments,
        () if output or results else None,
        partial(video_sink, output, "keep") if output else None,
        partial(results_sink, results, if_exists) if results else None,
    )
    merge = frames._origin.operation
    sources = {key: s for key, (s,) in merge.members.items()} if isinstance(merge, Merge) else frames
    return cluster._run(recipe, cluster._named(sources), address, options, page, wants_values=False)
