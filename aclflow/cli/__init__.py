"""The `aclflow` command."""

from __future__ import annotations

import io
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from .._facade import Graph
from .._version import __version__
from ..config.problems import ConfigError
from ..config.watching import preview_of, watched_graph
from ..devices import catalog
from ..graph.errors import Error, GraphError
from ..runtime.executor import Options
from ..runtime.run import Run
from .assembly import assemble
from .explain import explain
from .options import (
    INTERRUPTED,
    ClusterOption,
    ConfigOption,
    DeviceOption,
    OverwriteOption,
    PipelineArgument,
    PreviewOption,
    ProcessesOption,
    SettingsOption,
    TokenOption,
    check_text_files,
    if_exists_of,
    required,
    without_append,
)
from .progress import drive
from .site import catch_hangups, check, refuse_beside_config, site_of
from .source_list import SourceListOption, read_source_list
from .tune import tune
from .webcams import print_webcams

app = typer.Typer(
    help="Stream video through vision pipelines on OpenCL, OpenGL ES and the CPU.",
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print("aclflow", __version__)
        raise typer.Exit


@app.callback()
def _before_any_command(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def _terminate(number: int, _: object) -> None:
    """Handles SIGTERM or Ctrl-Break: finishes the files as Ctrl-C does, with status 0. A second one is ignored."""
    signal.signal(number, lambda *_: None)
    raise SystemExit(0)


def _drive(
    running: Run, files: Sequence[str | Path], beside: AbstractContextManager[object] | None = None
) -> None:
    signal.signal(signal.SIGTERM, _terminate)
    if sys.platform == "win32":
        signal.signal(signal.SIGBREAK, _terminate)
    try:
        drive(running, files, beside)
    except KeyboardInterrupt:
        raise typer.Exit(INTERRUPTED) from None


def _given(**options: object) -> dict[str, object]:
    """Returns the options that were given. Zero is a value like any other."""
    return {name: value for name, value in options.items() if value is not None and value is not False}


@app.command()
def run(
    pipeline: PipelineArgument = None,
    sources: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="SOURCE",
            help="Video files, camera addresses, a webcam's number or webcam:NAME, - for standard input, "
            "images, folders of images, or quoted glob patterns. The default is a generated scene.",
        ),
    ] = None,
    config: ConfigOption = None,
    source_lists: SourceListOption = None,
    device: DeviceOption = "auto",
    hardware: Annotated[
        bool, typer.Option("--hardware", help="Use a hardware video decoder, if there is one.")
    ] = False,
    start: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Start each file at this time, by seeking.")
    ] = None,
    end: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="End each file before this time.")
    ] = None,
    fps: Annotated[
        float | None,
        typer.Option(metavar="RATE", help="Process at most this many frames per second from each source."),
    ] = None,
    keyframes: Annotated[bool, typer.Option("--keyframes", help="Decode only keyframes.")] = False,
    output: Annotated[
        str | None,
        typer.Option(
            metavar="VIDEO",
            help="Write the pipeline's video to a file, an HLS playlist (.m3u8) or an rtsp:// address. "
            "With several sources, it must contain {source}.",
        ),
    ] = None,
    results: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.jsonl",
            help="Write the results other than the video, as one line of JSON per frame.",
        ),
    ] = None,
    overwrite: OverwriteOption = False,
    append: Annotated[bool, typer.Option("--append", help="Add to an existing --results file.")] = False,
    settings: SettingsOption = None,
    trace: Annotated[Path | None, typer.Option(metavar="FILE.json", help="Write a Chrome trace.")] = None,
    preview: PreviewOption = None,
    preview_token: TokenOption = None,
    processes: ProcessesOption = None,
    cluster: ClusterOption = None,
) -> None:
    """Run a pipeline over one source or several, or run a site file."""
    check_text_files({"--results": results, "--trace": trace})
    if_exists = if_exists_of(overwrite=overwrite, append=append)
    reading = _given(hardware=hardware, start=start, end=end, fps=fps, keyframes=keyframes)
    if config is not None:
        cutting = {f"--{name}": True for name in reading if name != "hardware"}
        others = {"SOURCE": sources, "--sources": source_lists, "--set": settings, "--output": output}
        writing = {"--results": results, "--append": append, "--overwrite": overwrite and not trace}
        refuse_beside_config(others | cutting | writing)
        overrides = _given(hardware=hardware, processes=processes, cluster=cluster, preview=preview)
        overrides |= _given(device=device != "auto" and device)
        serving = catch_hangups()
        site = site_of(config, pipeline, overrides, preview_token)
        running = site.run(trace, without_append(if_exists))
        _drive(running, site.outputs.files, serving(site, running))
        return
    pipeline = required(pipeline)
    if append and not results:
        raise GraphError("--append adds to a file of results, and a video cannot be added to; give --results")
    if processes is not None and cluster is not None:
        raise GraphError("--processes is for one machine, and --cluster for several; give one of them")
    page = preview_of(preview, preview_token)
    files = [path for path in (output, results, trace) if path]
    words, settings = [*(sources or [])], settings or []
    for listed in source_lists or []:
        words += read_source_list(listed, must_exist=cluster is None)
        if any(os.path.exists(path) and listed.samefile(path) for path in files):  # noqa: PTH110, which may raise
            raise GraphError(f"{str(listed)!r} is the list of sources; write to another file")
    options = Options(device, trace=trace, trace_if_exists=without_append(if_exists))
    if cluster is None:
        sinks, streams = assemble(
            pipeline,
            words,
            settings,
            output,
            results,
            if_exists=if_exists,
            watched=bool(page),
            reading=reading,
        )
        if page:
            graph, page = watched_graph(sinks, streams, page)
        else:
            graph = Graph(*sinks, **({} if sinks else streams))
        running = graph._run(options, page, processes, wants_values=False)
    else:
        from .cluster import on_cluster

        running = on_cluster(
            cluster, pipeline, words, settings, options, output, results, if_exists, page, reading=reading
        )
    _drive(running, files)


@app.command()
def devices() -> None:
    """Test every device, explain the problem with any that does not work, and list the webcams."""
    entries = catalog.inventory(fresh=True)
    working = [entry for entry in entries if entry.problem is None]
    table = Table("Device", "Description", "", box=None, pad_edge=False)
    for entry in working:
        table.add_row(entry.name, entry.description, "used by auto" if entry is working[0] else "")
    console = Console(markup=False, highlight=False)
    console.print(table)
    for entry in entries:
        if entry.problem is not None:
            console.print(f"{entry.name} is not available: {entry.problem}", soft_wrap=True)
    console.print()
    print_webcams(console)


app.command()(check)
app.command()(explain)
app.command()(tune)


def main() -> None:
    # Output that is redirected on Windows has a code page, which may lack the letters of a camera's name.
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except ConfigError as error:
        sys.exit("\n".join(f"aclflow: error: {line}" for line in error.lines))
    except Error as error:
        sys.exit(f"aclflow: error: {' '.join(str(error).splitlines())}")
