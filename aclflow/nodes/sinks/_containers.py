"""Chooses the container of a video file from its suffix."""

from __future__ import annotations

from pathlib import Path

from ...graph.errors import GraphError, one_of

_CONTAINERS = {
    ".mp4": "mp4",
    ".m4v": "mp4",
    ".mov": "mov",
    ".mkv": "matroska",
    ".webm": "webm",
    ".ts": "mpegts",
    ".avi": "avi",
}


def container_of(file: Path) -> str:
    if (container := _CONTAINERS.get(file.suffix.lower())) is None:
        raise GraphError(f"cannot tell the kind of video from {str(file)!r}; end it in {one_of(_CONTAINERS)}")
    return container
