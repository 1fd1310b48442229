"""The `explain` command."""

from __future__ import annotations

import itertools
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from .._facade import Graph
from ..graph.errors import GraphError
from ..io.files import cannot_write, write_all
from ..io.output_file import OutputFile, is_stream
from .assembly import assemble
from .options import (
    INTERRUPTED,
    ConfigOption,
    DeviceOption,
    OverwriteOption,
    PipelineArgument,
    SettingsOption,
    check_text_files,
    if_exists_of,
    required,
)
from .site import refuse_beside_config, site_of


def explain(
    pipeline: PipelineArgument = None,
    sources: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="SOURCE",
            help="The same sources as for run. The plan depends on their frame size and format.",
        ),
    ] = None,
    config: ConfigOption = None,
    device: DeviceOption = "auto",
    settings: SettingsOption = None,
    svg: Annotated[
        Path | None, typer.Option(metavar="FILE.svg", help="Save the plan as an SVG drawing.")
    ] = None,
    dot: Annotated[
        Path | None, typer.Option(metavar="FILE.dot", help="Save the plan in Graphviz's DOT language.")
    ] = None,
    overwrite: OverwriteOption = False,
    kernels: Annotated[bool, typer.Option("--kernels", help="Also print the generated kernels.")] = False,
    frames: Annotated[
        int,
        typer.Option(
            min=1, help="The maximum number of frames to run. Raise it if a stage is never reached."
        ),
    ] = 30,
) -> None:
    """Print a pipeline's plan, draw it, and show its generated kernels."""
    check_text_files(files := {"--svg": svg, "--dot": dot})
    if config is None:
        graph = Graph(**assemble(required(pipeline), sources or [], settings or [], None, None)[1])
    else:
        refuse_beside_config({"SOURCE": sources, "--set": settings})
        site = site_of(config, pipeline)
        graph, device = Graph(**site.trial()[1]), site.config.run.device if device == "auto" else device
    for option, path in files.items():
        graph._checked.check_files(path, option=option)
    if svg and dot and svg.resolve() == dot.resolve() and not is_stream(svg):
        raise GraphError(f"--svg and --dot both name {str(svg)!r}; give each a file")
    try:
        with graph.run(device) as run:
            for _ in itertools.islice(run, frames):
                if all(stage.kernels or stage.device == "host" for stage in run.plan().stages):
                    break
            plan, text = run.plan(), run.explain(kernels=kernels)
    except KeyboardInterrupt:
        raise typer.Exit(INTERRUPTED) from None
    print(text, flush=True)
    for path, draw in ((svg, plan.svg), (dot, plan.dot)):
        if path is not None:
            with closing(OutputFile(path, if_exists_of(overwrite=overwrite))) as file:
                try:
                    write_all(file.start(), draw().encode())
                except OSError as error:
                    raise cannot_write(path, error) from None
            print(f"wrote {path}")
