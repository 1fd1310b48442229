"""The arguments and options that several commands have."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated, Literal

import typer

from .. import pipelines
from ..config.watching import TOKEN_VARIABLE
from ..graph.errors import GraphError
from ..graph.operations import IfExists
from ..io.images.formats import SUFFIXES

INTERRUPTED = 130
PIPELINES = f"{', '.join(pipelines.__all__)}, or file.py:function."
_PRECIOUS = {".py", ".onnx", ".mp4", ".m4v", ".mov", ".mkv", ".webm", ".ts", ".avi", *SUFFIXES}

PipelineArgument = Annotated[
    str | None, typer.Argument(metavar="PIPELINE", help=f"{PIPELINES} Optional with --config.")
]
ClusterOption = Annotated[
    str | None,
    typer.Option(
        metavar="ADDRESS",
        help="Share the sources among the machines of the Ray cluster at HOST:PORT, or auto.",
    ),
]
DeviceOption = Annotated[
    str, typer.Option(help="The device to run on: auto, cpu, cl, gles, or a numbered device such as cl:1.")
]
OverwriteOption = Annotated[
    bool, typer.Option("--overwrite", help="Replace existing files, instead of keeping them as NAME.1.EXT.")
]
PreviewOption = Annotated[
    str | None,
    typer.Option(
        metavar="[HOST:]PORT", help="Serve the live page, /metrics and /healthz. Port 0 picks a free port."
    ),
]
TokenOption = Annotated[
    str | None,
    typer.Option(
        metavar="TOKEN",
        envvar=TOKEN_VARIABLE,
        help="The password for the live page. It is required unless the page is served on loopback.",
    ),
]
ConfigOption = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE.toml", help="Read the cameras, the pipeline and the outputs from a site file."
    ),
]
ProcessesOption = Annotated[
    int | None, typer.Option(metavar="N", help="Share the sources among N worker processes on this machine.")
]
SettingsOption = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="NAME=VALUE", help="Pass a keyword argument to the pipeline. Can be repeated."
    ),
]


def required(pipeline: str | None) -> str:
    if pipeline is None:
        raise GraphError(f"give a site file with --config, or name a pipeline: {PIPELINES.removesuffix('.')}")
    return pipeline


def if_exists_of(*, overwrite: bool, append: bool = False) -> IfExists:
    if overwrite and append:
        raise GraphError("--overwrite and --append contradict each other; give one of them")
    return "replace" if overwrite else "append" if append else "keep"


def without_append(if_exists: IfExists) -> Literal["keep", "replace", "error"]:
    """Returns the mode for a video or a trace, which cannot be appended to and is kept instead."""
    return "keep" if if_exists == "append" else if_exists


def check_text_files(files: dict[str, Path | None]) -> None:
    """Refuses to write text over a video, an image, a model or a Python file.

    An option whose file was left out takes the next word, which may be the user's only copy of a video.
    """
    for option, path in files.items():
        if path == Path("-"):
            raise GraphError(
                f"{option} cannot write to standard output as `-`; give it /dev/stdout or a file"
            )
        if path and path.suffix.lower() in _PRECIOUS and os.path.isfile(path):  # noqa: PTH113, which may raise
            raise GraphError(f"{option} would replace {str(path)!r} with text; write to another file")
