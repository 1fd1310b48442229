"""The `tune` command."""

from __future__ import annotations

import itertools
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Column, Table

from .. import pipelines
from .._facade import Graph
from ..devices.tuner import spell
from ..devices.tuning_file import Entry, Key
from ..devices.tuning_search import MODES
from ..graph.errors import GraphError, SinkError, one_of
from .assembly import assemble

_BY_DEFAULT = ("edges", "motion")


def tune(
    pipeline: Annotated[
        str | None,
        typer.Argument(
            help=f"{', '.join(pipelines.__all__)}, or file.py:function. Without one, {' and '.join(_BY_DEFAULT)}."
        ),
    ] = None,
    sources: Annotated[
        list[str] | None,
        typer.Argument(metavar="[SOURCE]...", help="As for run. Results hold for their size and format."),
    ] = None,
    device: Annotated[str, typer.Option(help="auto, cl, gles, or one of several such as cl:1.")] = "auto",
    mode: Annotated[str, typer.Option(help="rapid, normal or exhaustive.")] = "normal",
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="An argument of the pipeline.")
    ] = None,
    file: Annotated[
        Path | None,
        typer.Option(help="Where results go, in place of ACLFLOW_TUNING_FILE or the cache folder."),
    ] = None,
    frames: Annotated[int, typer.Option(min=1, help="How many frames to run, to meet every kernel.")] = 30,
) -> None:
    """Find the fastest way to run each kernel of a pipeline. Later runs use the results."""
    if mode not in MODES:
        raise GraphError(f"--mode {mode!r} is not valid; use {one_of(list(MODES))}")
    used: dict[Key, Entry] = {}
    try:
        with tempfile.TemporaryDirectory() as folder:
            for name in [pipeline] if pipeline else _BY_DEFAULT:
                for graph in _forms(name, sources or [], settings or [], Path(folder)):
                    with graph.run(device, tune=mode, tuning_file=file) as run:
                        tuner = run._engine.session.tuner
                        for _ in itertools.islice(run, frames):
                            pass
                    used |= tuner.used
                    if tuner.unsaved:
                        raise SinkError(
                            f"cannot save results in {str(tuner.path)!r}; name another with --file"
                        )
    except KeyboardInterrupt:
        print("interrupted; what was found is kept")
        raise typer.Exit(130) from None
    if used:
        _report(list(used.values()))
        print(f"results are in {tuner.path}")
    else:
        print(f"nothing to tune on {', '.join(run.stats().devices)}")


def _forms(name: str, sources: Sequence[str], settings: Sequence[str], folder: Path) -> Iterator[Graph]:
    """What `run` writes changes how kernels fuse, so the pipeline is tuned with each set of its outputs."""
    yield Graph(**assemble(name, sources, settings, None, None)[1])
    if "-" in sources:  # it can be read only once
        return
    video, results = folder / "{source}.mp4", folder / "results.jsonl"
    for outputs in ((None, results), (video, None), (video, results)):
        with suppress(GraphError):  # it may have no picture
            yield Graph(*assemble(name, sources, settings, *outputs)[0])


def _report(entries: Sequence[Entry]) -> None:
    numbers = (Column(title, justify="right", no_wrap=True) for title in ("Default", "Tuned"))
    table = Table("Kernel", *numbers, "Choice", box=None, pad_edge=False)
    for entry in entries:
        times = (f"{seconds * 1e6:,.0f} us" for seconds in (entry.default_seconds, entry.seconds))
        table.add_row(entry.name, *times, spell(entry.choice))
    Console(markup=False, highlight=False, emoji=False).print(table)
