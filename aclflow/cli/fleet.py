"""`--cluster`: the same words, run on Ray."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from .. import nodes as n
from ..cluster.job import Job
from ..cluster.running import TIMEOUT, ClusterRun
from ..cluster.sources import named
from ..graph.datum import Datum, Moment
from ..graph.errors import GraphError
from ..graph.joins import Merge
from ..graph.spec import Spec
from ..graph.stream import Node, Stream
from ..io.jsonl import JsonlWriter
from ..preview.settings import Preview
from ..runtime.blueprint import Blueprint
from ..runtime.frame import Frame
from ..runtime.options import Options
from .assembly import picture_of
from .pipeline import arguments_of, load
from .sources import open_sources

ClusterOption = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS", help="Share the sources out on a Ray cluster: HOST:PORT, or auto."),
]


def _video_sink(path: Path, _: Stream, streams: Mapping[str, Stream]) -> Node:
    return n.write_video(picture_of(streams), path)


class _RecordedRun(ClusterRun):
    """The lines are written here, as results arrive, so that there is one file with each frame once."""

    path: Path
    _writer: JsonlWriter | None = None

    def __next__(self) -> Frame:
        try:
            frame = super().__next__()
        except StopIteration:
            self._writer = self._writer or JsonlWriter(self.path, [], images=False)
            raise
        names = [name for name in frame if name != "video"]
        self._writer = self._writer or JsonlWriter(self.path, names, images=False)
        values = [frame[name] for name in names]
        self._writer.write(
            Moment(frame.source, frame.index, frame.time, frame.tag, 0, frame.discontinuity),
            [Datum(None, v) if isinstance(v, Spec) else None if v is None else Datum(v) for v in values],
        )
        return frame

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            super().__exit__(kind)
        finally:
            if self._writer:
                self._writer.close()


def on_cluster(
    address: str,
    name: str,
    words: Sequence[str],
    settings: Sequence[str],
    options: Options,
    output: Path | None,
    results: Path | None,
    page: Preview | None,
) -> ClusterRun:
    if options.trace:
        raise GraphError("--trace follows one process; leave out --cluster to trace a node's share")
    arguments = arguments_of(pipeline := load(name), settings, words, watched=bool(page))
    frames = open_sources(words, endless=bool(page) and not (output or results))
    if results:  # refuses to write over a source
        Blueprint([n.write_jsonl(results, {"time": n.time(frames)})], {}).check_files()
    job = Job(
        pipeline,
        arguments,
        None if results or not output else (),
        partial(_video_sink, output) if output else None,
        options,
        watched=page is not None,
        describes_pictures=True,
    )
    merge = frames._origin.operation
    sources = named({key: s for key, (s,) in merge.members.items()} if isinstance(merge, Merge) else frames)
    if results is None:
        return ClusterRun(job, sources, address, TIMEOUT, page)
    run = _RecordedRun(job, sources, address, TIMEOUT, page)
    run.path = results
    return run
