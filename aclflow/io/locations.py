"""What the argument of `video` stands for, and how it is to be read."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Literal
from urllib.parse import urlsplit

from ..graph.errors import GraphError, one_of, redact

Kind = Literal["file", "pipe", "device", "rtsp", "http", "stream"]

_SCHEMES: dict[str, Kind] = {"rtsp": "rtsp", "rtsps": "rtsp", "http": "http", "https": "http"}
_SCHEMES |= dict.fromkeys(("rtmp", "rtmps", "tcp", "udp"), "stream")
_FILE_SUFFIXES = {".avi", ".m4v", ".mkv", ".mov", ".mp4", ".ts", ".webm"}
_CAMERA_DEVICE = re.compile(r"/dev/(video\d+|v4l/.+)")
_USER = re.compile(r"(?<=://)(?P<name>[^:]*)(?P<password>:.*)?@", re.DOTALL)
_BARE_USER = re.compile(r"^([^/:]+):.*@", re.DOTALL)
STANDARD_INPUT = "-"


@dataclass(frozen=True)
class Location:
    """`target` may hold a password, so only `shown` goes into messages."""

    kind: Kind
    target: str = field(repr=False)
    shown: str
    label: str

    @property
    def is_camera(self) -> bool:
        """As far as the name tells. The server's answer settles it for HTTP."""
        if self.kind == "http":
            return PurePosixPath(urlsplit(self.target).path).suffix.lower() not in _FILE_SUFFIXES
        return self.kind not in ("file", "pipe")

    @property
    def can_reopen(self) -> bool:
        """A pipe with no name is finished once its writer has gone."""
        return self.kind != "pipe" or (self.target != STANDARD_INPUT and Path(self.target).resolve().exists())


@dataclass(frozen=True)
class Reading:
    """The arguments of `video`. None leaves a choice to the kind of location."""

    live: bool | None
    reconnect: bool | None
    timeout: float | None
    transport: str
    hardware: bool
    options: Mapping[str, str] = field(repr=False)


def locate_address(address: str) -> Location:
    shown = redact(_USER.sub(lambda user: f"{user['name']}:***@" if user["password"] else user[0], address))
    scheme, _, rest = address.partition("://")
    if (kind := _SCHEMES.get(scheme.lower())) is None:
        raise GraphError(f"cannot open {shown!r}; use a path, or an address of {one_of(_SCHEMES)}")
    try:
        parts = urlsplit(address)
        valid = bool(parts.hostname) and parts.port != 0 and address.isprintable()
    except ValueError:  # its text may quote the password, so it must not become the error's context
        valid = False
    if not valid:
        raise GraphError(
            f"{shown!r} is not a valid address; write {scheme}://user:password@host:port/path, "
            "with / ? # in a password as %2F %3F %23"
        )
    return Location(kind, f"{scheme.lower()}://{rest}", shown, shown)


def locate_path(path: Path) -> Location:
    name = str(path)
    is_camera = _CAMERA_DEVICE.fullmatch(name) or _CAMERA_DEVICE.fullmatch(os.path.realpath(path))
    try:
        is_pipe = path.is_fifo() or path.is_char_device()
    except OSError:  # reading it will name the cause
        is_pipe = False
    # It may be an address whose scheme was forgotten.
    shown = name if os.path.lexists(path) else _BARE_USER.sub(r"\1:***@", name)
    kind: Kind = "device" if is_camera else "pipe" if is_pipe else "file"
    return Location(kind, name, shown, Path(shown).name)


def locate_standard_input() -> Location:
    return Location("pipe", STANDARD_INPUT, "standard input", "stdin")
