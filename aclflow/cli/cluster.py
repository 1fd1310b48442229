"""`--cluster`: the same words, run on Ray."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Self

from .. import nodes as n
from ..distributed.job import Job
from ..distributed.running import TIMEOUT, ClusterRun
from ..distributed.sources import named
from ..graph.errors import GraphError
from ..graph.joins import Merge
from ..graph.operations import IfExists
from ..graph.spec import Spec
from ..graph.stream import Node, Stream
from ..graph.values import Datum, FrameInfo
from ..io.events.jsonl import JsonlWriter
from ..io.output_file import OutputFile
from ..nodes.sinks.files import check_result_names
from ..observe.page.settings import Preview
from ..runtime.blueprint import Blueprint
from ..runtime.frame import Frame
from ..runtime.options import Options
from .assembly import picture_of
from .pipeline import arguments_of, load
from .sources import open_sources


def _sinks(output: Path | None, has_results: bool, _: Stream, streams: Mapping[str, Stream]) -> list[Node]:
    if has_results:
        check_result_names(streams)
    return [n.write_video(picture_of(streams), output)] if output else []


class _RecordedRun(ClusterRun):
    """A run whose caller writes the results as they arrive, so that one file has each frame once."""

    path: Path
    if_exists: IfExists

    def __enter__(self) -> Self:
        with ExitStack() as on_failure:
            output = on_failure.enter_context(closing(OutputFile(self.path, self.if_exists)))
            self._writer = JsonlWriter(output, [], images=False)
            super().__enter__()
            on_failure.pop_all()
        return self

    def __next__(self) -> Frame:
        try:
            frame = super().__next__()
        except StopIteration:
            self._writer.finish()
            raise
        self._writer.write_named(
            FrameInfo(frame.source, frame.index, frame.time, frame.tag, 0, frame.discontinuity),
            [(name, _datum(value)) for name, value in frame.items() if name != "video"],
        )
        return frame

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with closing(self._writer):
            super().__exit__(kind)


def _datum(value: object) -> Datum | None:
    """A picture has travelled as its description alone."""
    return Datum(None, value) if isinstance(value, Spec) else None if value is None else Datum(value)


def on_cluster(
    address: str,
    name: str,
    words: Sequence[str],
    settings: Sequence[str],
    options: Options,
    output: Path | None,
    results: Path | None,
    if_exists: IfExists,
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
        partial(_sinks, output, results is not None),
        options,
        watched=page is not None,
        describes_pictures=True,
    )
    merge = frames._origin.operation
    sources = named({key: s for key, (s,) in merge.members.items()} if isinstance(merge, Merge) else frames)
    if results is None:
        return ClusterRun(job, sources, address, TIMEOUT, page)
    run = _RecordedRun(job, sources, address, TIMEOUT, page)
    run.path, run.if_exists = results, if_exists
    return run
