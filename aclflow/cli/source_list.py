"""Reads the file of `--sources`, which lists one source on each line."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from ..graph.errors import GraphError, SourceError
from ..io.images.formats import SUFFIXES
from ..io.images.listing import list_images
from ..io.locations import STANDARD_INPUT, WEBCAM, locate_address, path_in, webcam_in
from ..io.output_file import is_stream
from ..io.text import STDIN_PATH, read_text

SourceListOption = Annotated[
    list[Path] | None,
    typer.Option("--sources", metavar="FILE", help="Read more sources from a text file, one per line."),
]

# Copying from a web page or from Windows' file properties brings these along unseen.
_INVISIBLE = re.compile("[\ufeff\u200b\u200e\u200f\u202a-\u202e\u2060]")
_QUOTES = "\"'\u201c\u201d\u2018\u2019"
_QUOTED = re.compile(rf"[{_QUOTES}](.*?)[{_QUOTES}][\s,;]*(?:#.*)?")
_COMMENT = re.compile(r"\s+#")
_EMPTY_CELLS = re.compile(r"[\s,;]+$")
_ADDRESS = re.compile(r"[A-Za-z][\w+.-]*://")
_SECOND_ADDRESS = re.compile(rf"[\s,;][{_QUOTES}]?{_ADDRESS.pattern}")
_SPACE_IN_PASSWORD = re.compile(rf"{_ADDRESS.pattern}[^/@:\s]+:[^/@\s]*\s+#\S*@")
_ONE_SOURCE = "give one source on each line, and put # before any remark"


def read_source_list(file: Path, *, must_exist: bool = True) -> list[str]:
    """Returns the sources in a list, as they would be typed on the command line.

    Blank lines, comments and quotes are left out. A relative path is looked for beside the list, and then in
    the current folder. A `GraphError` names the first line that is no source, without showing a password,
    or says that the list is empty. Without `must_exist`, a file may be one that only other machines have.
    """
    file = STDIN_PATH if str(file) == STANDARD_INPUT else file
    folders = [Path()] if is_stream(file) else list(dict.fromkeys([file.parent, Path()]))
    sources = []
    for number, typed in enumerate(re.split(r"\r\n|\r|\n", read_text(file)), 1):
        line = _INVISIBLE.sub("", typed).strip()
        try:
            sources += _sources(line, folders, must_exist)
        except GraphError as error:
            raise GraphError(f"line {number} of {str(file)!r}: {error}") from None
    if not sources:
        raise GraphError(f"the list {str(file)!r} is empty; give it a path or an address on each line")
    return sources


def _sources(line: str, folders: list[Path], must_exist: bool) -> list[str]:
    if line.startswith("#"):
        return []
    quoted = _QUOTED.fullmatch(line)
    readings = [quoted[1].strip()] if quoted else list(_without_comment(line))
    if (shortest := readings[-1]) in ("", STANDARD_INPUT):
        return [shortest] if shortest else []
    if shortest.lower().startswith("file://"):
        readings = [path_in(shortest)]
    elif "://" in shortest:
        return [_address(shortest if quoted else _bare_address(line))]
    if path := _path([*readings, line], folders):
        return [path]
    if shortest.startswith(WEBCAM) and webcam_in(shortest):  # A bare number is more likely a stray cell.
        return [shortest]
    return _matches(readings[-1], folders) or [_missing(readings[-1], folders[0], must_exist)]


def _without_comment(line: str) -> Iterator[str]:
    """Yields what a line may mean, longest first, since ` #` may also be part of a file's name."""
    for end in (len(line), *reversed([each.start() for each in _COMMENT.finditer(line)])):
        yield line[:end]
        yield _EMPTY_CELLS.sub("", line[:end])


def _bare_address(line: str) -> str:
    address = line if _SPACE_IN_PASSWORD.match(line) else _COMMENT.split(line)[0]
    address = _EMPTY_CELLS.sub("", address)
    if re.search(r"\s", address.rpartition("@")[2]):
        raise GraphError(f"it has a space beside or within an address; {_ONE_SOURCE}, or write %20")
    if address.endswith(tuple(_QUOTES)) or address.startswith(tuple(_QUOTES)):
        raise GraphError(f"its quotes do not enclose the whole line; {_ONE_SOURCE}")
    return address


def _address(address: str) -> str:
    if not _ADDRESS.match(address) or _SECOND_ADDRESS.search(address):
        raise GraphError(f"it holds more than an address; {_ONE_SOURCE}")
    locate_address(address)
    return address


def _path(readings: list[str], folders: list[Path]) -> str | None:
    """Returns the first reading that exists. A backslash may be Windows' separator, or a shell's escape."""
    for folder in folders:
        for reading in readings:
            for spelling in (reading, reading.replace("\\", "/"), re.sub(r"\\(.)", r"\1", reading)):
                name = os.fsdecode(spelling.encode())  # files' names are UTF-8 even under an ASCII locale
                if os.path.exists(path := folder / os.path.expanduser(name)):  # noqa: PTH110, PTH111, which may raise
                    return str(path)
    return None


def _matches(text: str, folders: list[Path]) -> list[str]:
    """Returns the sources of a pattern. One that finds images is a single source, and each video is its own."""
    if set(text) & set("*?["):
        for folder in folders:
            with suppress(SourceError, OSError, RuntimeError):
                found = list_images(pattern := folder / Path(text).expanduser())
                are_images = all(each.suffix.lower() in SUFFIXES for each in found)
                return list(map(str, [pattern] if are_images else found))
    return []


def _missing(text: str, folder: Path, must_exist: bool) -> str:
    """Returns a camera that may yet be plugged in or a file on another machine, and refuses anything else."""
    if text.startswith("/dev/") or (not must_exist and "@" not in text):
        return str(folder / text)
    if re.search(
        r"[:@=]", re.sub(r"^[A-Za-z]:[\\/]", "", text)
    ):  # It may hold a password, so it is not shown.
        raise GraphError("it is neither a file nor an address; an address starts as rtsp:// or http:// does")
    place = "" if Path(text).is_absolute() else f" in {str(folder.absolute())!r}"
    cure = _ONE_SOURCE if text.isascii() else "if its letters look wrong here, save the list as UTF-8"
    raise GraphError(f"there is no file {text!r}{place}; {cure}")
