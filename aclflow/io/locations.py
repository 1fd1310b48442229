"""Describes what the argument of `video` stands for, and how it is to be read."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Literal
from urllib.parse import SplitResult, urlsplit

from ..graph.addresses import has_split_password, hide_secrets, may_have_split_password
from ..graph.errors import GraphError, one_of
from .selection import Selection

Kind = Literal["file", "pipe", "device", "rtsp", "http", "stream"]

_SCHEMES: dict[str, Kind] = {"rtsp": "rtsp", "rtsps": "rtsp", "http": "http", "https": "http"}
_SCHEMES |= dict.fromkeys(("rtmp", "rtmps", "tcp", "udp"), "stream")
_RTSP_PORTS = {"rtsp": 554, "rtsps": 322}
_FILE_SUFFIXES = {".avi", ".m4v", ".mkv", ".mov", ".mp4", ".ts", ".webm"}
_CAMERA_DEVICE = re.compile(r"/dev/(video\d+|v4l/.+)")
_OWN_DESCRIPTOR = re.compile(r"/dev/(stdin$|fd/)|/proc/self/|-$")
_BARE_USER = re.compile(r"[^/:]+:.*@", re.DOTALL)
_BARE_FIELDS = re.compile(r"[?&;]\w+=|password=")
# What stands in place of the port may be a password whose host was forgotten.
_NO_PORT = re.compile(r"^(\w+://[^:/@\[]*):(?!\d*(?:/|$))[^@]*$")
_ESCAPES = "write # in a password as %23, ? as %3F and / as %2F"
_CREDENTIALS = re.compile(r"(?<=://)[^/?#]*@")
_WEBCAM_NAME = re.compile(r"webcam:\s*([^@]*[^@\s])\s*|([0-9]{1,4})")  # With an @, it may hold a password.
STANDARD_INPUT = "-"
WEBCAM = "webcam:"  # what stands before a camera's name or number


@dataclass(frozen=True)
class Location:
    """The file, pipe, device or address that a video comes from.

    `target` may hold secrets, so messages use `shown` and names use `label`.
    """

    kind: Kind
    target: str = field(repr=False)
    shown: str
    label: str

    @property
    def is_local(self) -> bool:
        return self.kind in ("file", "pipe", "device")

    @property
    def confined_to(self) -> Literal["process", "machine"] | None:
        """What a pipe or a device belongs to. Standard input and other open descriptors belong to this process."""
        if _OWN_DESCRIPTOR.match(self.target):
            return "process"
        return "machine" if self.kind in ("pipe", "device") else None

    @property
    def scheme(self) -> str:
        """The scheme of an address, or the kind of anything else."""
        return self.kind if self.is_local else self.target.partition(":")[0]

    @property
    def suffix(self) -> str:
        """The suffix of an address's path, in lower case."""
        return PurePosixPath(_split(self.target).path).suffix.lower()

    @property
    def rtsp_server(self) -> tuple[str, int]:
        """The host and the port of an RTSP address."""
        parts = _split(self.target)
        return parts.hostname or "", parts.port or _RTSP_PORTS[self.scheme]

    @property
    def is_camera(self) -> bool:
        """Whether it is a camera, as far as its name tells. For HTTP, the server's answer settles it."""
        if self.kind == "http":
            return self.suffix not in _FILE_SUFFIXES
        return self.kind not in ("file", "pipe")

    @property
    def advice(self) -> str:
        """What to add to the message of a failure to open it, if a password in it may have been misread."""
        doubtful = not self.is_local and ("#" in self.target or may_have_split_password(self.target))
        return f"; {_ESCAPES}" if doubtful else ""

    @property
    def can_reopen(self) -> bool:
        """Whether it can be opened again. A pipe with no name is finished once its writer has gone."""
        return self.kind != "pipe" or (self.target != STANDARD_INPUT and Path(self.target).resolve().exists())


@dataclass(frozen=True)
class ReadOptions:
    """The keyword arguments of `video` that say how to read. None leaves a choice to the kind of location."""

    live: bool | None
    reconnect: bool | None
    timeout: float | None
    transport: str
    hardware: bool
    ffmpeg: Mapping[str, str] = field(repr=False)  # the options for FFmpeg's demuxer and protocol
    selection: Selection = field(default_factory=Selection)


def _split(address: str) -> SplitResult:
    """Splits an address without its credentials, since `urlsplit` refuses a password that has a bracket."""
    return urlsplit(_CREDENTIALS.sub("", address, count=1))


def address_in(uri: object) -> str | None:
    """Returns `uri` as text if it is an address, and otherwise None."""
    # A Path takes a slash out of an address, and the password must not pass for a name.
    if (
        isinstance(uri, Path)
        and re.match("[a-z]{3,5}:/", uri.as_posix())
        and not os.path.lexists(uri.parts[0])
    ):
        return uri.as_posix().replace(":/", "://", 1)
    return uri.strip() if isinstance(uri, str) and "://" in uri else None


def locate_address(address: str) -> Location:
    """Checks an address. One whose password has a bare `#`, `?` or `/` is refused, since its host is in doubt."""
    shown = _NO_PORT.sub(r"\1:***", hide_secrets(address))
    scheme, _, rest = address.partition("://")
    if (kind := _SCHEMES.get(scheme.lower())) is None:
        raise GraphError(f"cannot open {shown!r}; use a path, or an address of {one_of(_SCHEMES)}")
    try:
        parts = _split(address)
        valid = bool(parts.hostname) and parts.port != 0 and address.isprintable()
    except ValueError:  # its text may quote the password, so it must not become the error's context
        valid = False
    if has_split_password(address):
        raise GraphError(f"{shown!r} is not a valid address; {_ESCAPES}, and any @ after the host as %40")
    if not valid:
        raise GraphError(
            f"{shown!r} is not a valid address; its form is {scheme}://user:password@host:port/path; {_ESCAPES}"
        )
    return Location(kind, f"{scheme.lower()}://{rest}", shown, shown)


def path_in(address: str) -> str:
    """Returns the path that a `file://` address stands for, with its drive on Windows."""
    from urllib.request import url2pathname

    return url2pathname(urlsplit(address).path)


def webcam_in(uri: object) -> str | None:
    """Returns the number or the name of the camera that `uri` asks for, if any. A file of that name comes first."""
    if isinstance(uri, int) and not isinstance(uri, bool) and uri >= 0:
        return str(uri)
    if isinstance(uri, str) and "://" not in uri and (found := _WEBCAM_NAME.fullmatch(uri)):
        return None if os.path.lexists(uri) else found[1] or found[2]
    return None


def locate_webcam(wanted: str) -> Location:
    """Returns the camera with this number or name, which is looked for each time that it is opened."""
    if wanted.isdecimal() and sys.platform not in ("darwin", "win32"):
        return locate_path(Path(f"/dev/video{int(wanted)}"))
    label = f"video{wanted}" if wanted.isdecimal() else wanted
    return Location("device", WEBCAM + wanted, WEBCAM + wanted, label)


def locate_path(path: Path) -> Location:
    name = str(path)
    is_camera = _CAMERA_DEVICE.fullmatch(name) or _CAMERA_DEVICE.fullmatch(os.path.realpath(path))
    try:
        is_pipe = path.is_fifo() or path.is_char_device()
    except OSError:  # reading it will name the cause
        is_pipe = False
    shown = name
    if not os.path.lexists(path):  # it may be an address whose scheme was forgotten
        is_address = _BARE_USER.match(name) or _BARE_FIELDS.search(name)
        shown = hide_secrets(f"://{name}").removeprefix("://") if is_address else name
    kind: Kind = "device" if is_camera else "pipe" if is_pipe else "file"
    return Location(kind, name, shown, Path(shown).name)


def locate_standard_input() -> Location:
    return Location("pipe", STANDARD_INPUT, "standard input", "stdin")
