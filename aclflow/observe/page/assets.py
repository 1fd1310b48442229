"""The page's own HTML, scripts and styles."""

from __future__ import annotations

from importlib import resources
from pathlib import PurePosixPath

from starlette.responses import Response

# These are fixed, since the system's table of types may say that a script is plain text, as it can on Windows.
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_FOLDER = resources.files(__package__).joinpath("static")


def asset_names() -> list[str]:
    return [each.name for each in _FOLDER.iterdir() if PurePosixPath(each.name).suffix in _TYPES]


def asset(name: str, status: int = 200) -> Response:
    """Returns a response that holds the file with this name, which must be one of `asset_names`."""
    return Response(
        _FOLDER.joinpath(name).read_bytes(), status, media_type=_TYPES[PurePosixPath(name).suffix]
    )
