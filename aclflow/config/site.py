"""A site whose file has been read and whose graph has been built, ready to be run."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from .. import cluster
from .. import nodes as n
from .._facade import Graph
from ..graph.errors import Error, GraphError
from ..graph.joins import confined_part
from ..graph.stream import Node, Stream
from ..pipelines._calling import streams_of
from ..runtime.executor import Options
from ..runtime.run import Run
from .arguments import Arguments
from .loading import SiteFile
from .outputs import Outputs
from .pipeline import load
from .problems import Problems
from .saving import SiteSettings
from .schema import Config
from .watching import watched_graph

_READING = "transport", "timeout", "start", "end", "fps", "keyframes", "pace", "reconnect", "options"


def reading_of(config: Config, name: str) -> dict[str, Any]:
    """Returns the arguments of `n.video` for a camera. Its main stream is opened only if something records it."""
    camera = config.cameras[name]
    reading = {key: value for key, value in camera.given(*_READING).items() if key in camera.model_fields_set}
    if camera.substream and (config.segments or config.clips):
        reading["record"] = camera.url
    return reading | {"uri": camera.substream or camera.url, "hardware": config.run.hardware}


def sources_of(config: Config, problems: Problems) -> dict[str, Stream]:
    """Returns a source for each camera whose addresses are valid. Nothing is opened."""
    sources, run = {}, config.run
    bounds = ("process", "machine") if run.cluster else ("process",) if run.processes else ()
    for name in config.cameras:
        if not any(problems.concern("cameras", name, key) for key in ("url", "substream")):
            with problems.at("cameras", name):
                sources[name] = n.video(**reading_of(config, name))
                if part := confined_part(sources[name]._origin, bounds):
                    raise GraphError(
                        f"{part.shown} belongs to one {part.confined_to}, so no worker can read it"
                    )
    return sources


class Site:
    """A site as its file described it when this was made. Making it raises a `ConfigError` with every problem.

    Its graph reads a merge that starts empty, and so lasts while cameras are replaced. `RunningSite` adds them.
    """

    def __init__(self, file: SiteFile) -> None:
        loaded = file.load()
        self.file, self.config, self.page = file, loaded.config, loaded.page
        self.outputs, problems = Outputs(loaded.config, file.path), loaded.problems
        self._frames: Any = n.merge({})
        self._streams: dict[str, Stream] = {}
        self._sinks: list[Node] = []
        self.sources = sources_of(self.config, problems)
        self.outputs.check(self.config, problems)
        if not problems.concern("pipeline"):
            with problems.at("pipeline"):
                self._build(load(self.config.pipeline, advice=""), problems)
        if self._streams:
            self._sinks = self.outputs.sinks(self._frames, self._streams, problems)
        problems.raise_any()

    def _build(self, pipeline: Callable[..., Any], problems: Problems) -> None:
        self._pipeline, before = pipeline, len(problems)
        arguments = self.arguments = Arguments(pipeline, self.file.folder, self.config, problems)
        failure = None
        try:
            self._streams = self._streams_of(self._frames)
        except Error as error:
            failure = error
            # The pipeline stops at the first value that it refuses. Built with the defaults, it can judge each one.
            arguments.take_defaults()
            try:
                self._streams = self._streams_of(self._frames)
            except Error as lasting:
                if len(problems) == before:
                    problems.add(("pipeline",), str(lasting))
                failure = None
        if self._streams:
            arguments.take_own_params(Graph(**self._streams)._checked.params)
        arguments.check(self.config, problems)
        if failure and not problems:
            raise failure

    def _streams_of(self, frames: Stream) -> dict[str, Stream]:
        return streams_of(self.config.pipeline, self._pipeline, frames, self.arguments.keywords())

    def trial(self) -> tuple[Stream, dict[str, Stream]]:
        """Returns the cameras' frames and the pipeline's streams, for a short run that has none of the outputs."""
        frames = n.merge(self.sources)
        return frames, self._streams_of(frames)

    def run(
        self, trace: Path | None = None, trace_if_exists: Literal["keep", "replace", "error"] = "keep"
    ) -> Run:
        """Makes the outputs' folders, and returns a run that has no cameras yet."""
        run = self._new_run(trace, trace_if_exists)
        # The page is served while the run is still starting, and must show and save the file's values even then.
        run._executor.settings_file = SiteSettings(self.file, self.config, self.arguments, run._executor)
        return run

    def _new_run(self, trace: Path | None, trace_if_exists: Literal["keep", "replace", "error"]) -> Run:
        settings, page = self.config.run, self.page
        options = Options(settings.device, trace=trace, trace_if_exists=trace_if_exists)
        if settings.cluster is not None and trace:
            raise GraphError(
                "--trace needs one machine's clock; leave out the cluster to trace a node's share"
            )
        self.outputs.make_folders()
        if settings.cluster is not None:
            results = () if self._sinks else None
            recipe = cluster._Recipe(
                self._pipeline, self.arguments.keywords(), results, self.outputs, forwards_shared=True
            )
            return cluster._run(recipe, {}, settings.cluster, options, page, wants_values=False)
        if page is None:
            graph = Graph(*self._sinks, **({} if self._sinks else self._streams))
        else:
            graph, page = watched_graph(self._sinks, self._streams, page)
        return graph._run(options, page, settings.processes, wants_values=False)
