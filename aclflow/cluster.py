"""Runs a pipeline on a Ray cluster, with one actor for each device. docs/cluster.md is the manual."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from .distributed.job import Job, Sinks
from .distributed.running import TIMEOUT, ClusterRun
from .distributed.sources import Given, named
from .observe.page.settings import Preview
from .runtime.options import Options

__all__ = ["ClusterRun", "run"]


def run(
    pipeline: Callable[..., Any],
    sources: Mapping[str, Given] | Iterable[Given] | Given = (),
    address: str = "auto",
    *,
    device: str = "auto",
    arguments: Mapping[str, object] | None = None,
    results: Iterable[str] | None = None,
    sinks: Sinks | None = None,
    timeout: float = TIMEOUT,
    depth: int | None = None,
    fuse: bool = True,
    strict: bool = False,
    memory_limit: int | None = None,
    preview: int | Preview | None = None,
) -> ClusterRun:
    """A run of `pipeline(frames, **arguments)` on the cluster at `address`, for `with` or `async with`.

    `sources` maps names to addresses, paths or sources such as `n.video(uri)`. `results` names the streams
    that travel back: by default all but `video`. `sinks(frames, streams)` makes sinks that run on the
    nodes. An actor that is silent for `timeout` seconds loses its cameras to the others.
    The other arguments are those of `Graph.run`, for each actor.
    """
    wanted = None if results is None else (results,) if isinstance(results, str) else tuple(results)
    options = Options(device, depth, fuse, strict, memory_limit)
    page = None if preview is None else Preview._of(preview)
    job = Job(pipeline, dict(arguments or {}), wanted, sinks, options, watched=page is not None)
    return ClusterRun(job, named(sources), address, timeout, page)
