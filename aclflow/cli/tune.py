"""The `tune` command."""

from __future__ import annotations

import itertools
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, TypeAlias

import typer
from rich.console import Console
from rich.table import Column, Table

from .._facade import Graph
from ..devices.tuning.file import Entry
from ..devices.tuning.search import MODES
from ..devices.tuning.tuner import Tuner, spell
from ..graph.errors import Error, GraphError, SinkError, one_of
from ..graph.operations import IfExists
from ..graph.stream import Node, Stream
from ..runtime.local import LocalExecutor
from .assembly import assemble, sinks_of
from .options import INTERRUPTED, PIPELINES, ConfigOption, SettingsOption
from .site import refuse_beside_config, site_of

_BY_DEFAULT = ("edges", "motion")
_Assembler: TypeAlias = Callable[..., tuple[list[Node], dict[str, Stream]]]


def _assemble_again(
    frames: Stream,
    streams: dict[str, Stream],
    output: Path | None,
    results: Path | None,
    *,
    if_exists: IfExists = "keep",
) -> tuple[list[Node], dict[str, Stream]]:
    """Does as `assemble` does, for a pipeline that has been built already."""
    return sinks_of(frames, streams, output, results, if_exists), streams


def tune(
    pipeline: Annotated[
        str | None,
        typer.Argument(metavar="PIPELINE", help=f"{PIPELINES} The default is {' and '.join(_BY_DEFAULT)}."),
    ] = None,
    sources: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="SOURCE",
            help="The same sources as for run. The results apply to their frame size and format.",
        ),
    ] = None,
    config: ConfigOption = None,
    device: Annotated[
        str, typer.Option(help="The device to tune: auto, cl, gles, or a numbered device such as cl:1.")
    ] = "auto",
    mode: Annotated[
        str, typer.Option(help="How thoroughly to search: rapid, normal or exhaustive.")
    ] = "normal",
    settings: SettingsOption = None,
    file: Annotated[
        Path | None,
        typer.Option(help="Save the results here, instead of in ACLFLOW_TUNING_FILE or the cache folder."),
    ] = None,
    frames: Annotated[
        int, typer.Option(min=1, help="The number of frames to run. Raise it if a kernel is never reached.")
    ] = 30,
) -> None:
    """Find the fastest way to run each kernel of a pipeline. Later runs use the results."""
    if mode not in MODES:
        raise GraphError(f"--mode {mode!r} is not valid; use {one_of(list(MODES))}")
    tuners: list[Tuner] = []
    assemblers: list[_Assembler]
    if config is None:
        names = [pipeline] if pipeline else _BY_DEFAULT
        assemblers = [partial(assemble, name, sources or [], settings or []) for name in names]
    else:
        refuse_beside_config({"SOURCE": sources, "--set": settings})
        site = site_of(config, pipeline)
        assemblers = [partial(_assemble_again, *site.trial())]
        device = site.config.run.device if device == "auto" else device

    def run_through(graph: Graph) -> None:
        with graph.run(device, tune=mode, tuning_file=file) as run:
            assert isinstance(run._executor, LocalExecutor)
            tuners.append(run._executor.tuner)
            for _ in itertools.islice(run, frames):
                pass

    try:
        with tempfile.TemporaryDirectory() as folder:
            for assembled in assemblers:
                run_through(Graph(**assembled(None, None)[1]))
                if tuners[-1].unsaved or "-" in (sources or []):  # standard input can be read only once
                    break
                # What `run` writes changes how kernels fuse.
                video, results = Path(folder, "{source}.mp4"), Path(folder, "results.jsonl")
                for outputs in ((None, results), (video, None), (video, results)):
                    with suppress(GraphError, SinkError):  # it may have no picture
                        run_through(Graph(*assembled(*outputs, if_exists="replace")[0]))
    except KeyboardInterrupt:
        print("interrupted; what was found is kept")
        raise typer.Exit(INTERRUPTED) from None
    if any(tuner.unsaved for tuner in tuners):
        raise Error(
            f"the results could not be saved in {str(tuners[0].path)!r}; name another file with --file"
        )
    if used := {key: entry for tuner in tuners for key, entry in tuner.used.items()}:
        _report(list(used.values()))
        print(f"results are in {tuners[0].path}")
    else:
        print("nothing to tune: NumPy and hand-written vision kernels have no choices")


def _report(entries: Sequence[Entry]) -> None:
    numbers = (Column(title, justify="right", no_wrap=True) for title in ("Default", "Tuned"))
    table = Table("Kernel", *numbers, "Choice", box=None, pad_edge=False)
    for entry in entries:
        times = (f"{seconds * 1e6:,.0f} us" for seconds in (entry.default_seconds, entry.seconds))
        table.add_row(entry.name, *times, spell(entry.choice))
    Console(markup=False, highlight=False, emoji=False).print(table)
