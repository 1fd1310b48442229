"""The arguments and options that several commands have."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated

import typer

from .. import pipelines
from ..graph.errors import GraphError

INTERRUPTED = 130
PIPELINES = f"{', '.join(pipelines.__all__)}, or file.py:function."
_PRECIOUS = {".py", ".onnx", ".mp4", ".m4v", ".mov", ".mkv", ".webm", ".ts", ".avi", ".jpg", ".jpeg", ".png"}

PipelineArgument = Annotated[str, typer.Argument(metavar="PIPELINE", help=PIPELINES)]
DeviceOption = Annotated[str, typer.Option(help="auto, cpu, cl, gles, or one of several such as cl:1.")]
SettingsOption = Annotated[
    list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="An argument of the pipeline.")
]


def check_text_files(files: dict[str, Path | None]) -> None:
    """An option whose file was left out takes the next word, which may be the user's only copy of a video."""
    for option, path in files.items():
        if path == Path("-"):
            raise GraphError(f"{option} cannot write to standard output; give it a file or a named pipe")
        if path and path.suffix.lower() in _PRECIOUS and os.path.isfile(path):  # noqa: PTH113, which may raise
            raise GraphError(f"{option} would replace {str(path)!r} with text; write to another file")
