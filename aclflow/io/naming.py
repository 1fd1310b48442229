"""Path patterns with fields such as `{source}`, which name a new file each time that they are filled in."""

from __future__ import annotations

import bisect
import errno
import os
import re
import sys
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from ..graph.errors import GraphError, SinkError
from ..graph.values import FrameInfo
from .files import cannot_write, source_failure

WALL_CLOCK = 1e8  # larger times are taken to be Unix timestamps
_LAST_DATE = 1e11
_FIELD = re.compile(r"\{(source|time|index)(?::([^{}/]*|[^{}]*%[^{}]*))?\}")
_UNSAFE = re.compile(r"^[.-]|[^\w .+=-]")
_STRFTIME = re.compile(r"%.")  # A format that only ends in % is Python's percentage.
_NAME_BYTES = 120
# Windows refuses these characters, except that a colon silently writes into a hidden stream of another file. It also
# drops a dot or a space at a name's end, and takes names such as NUL for devices.
_NOT_ON_WINDOWS = re.compile(r'[<>:"|?*\x00-\x1f]|[. ]$')
_WINDOWS_DEVICE = re.compile(r"^(?=(con|prn|aux|nul|(com|lpt)[\d¹²³]) *(\.|$))", re.IGNORECASE)
# These concern one name, or a folder that is named after one source, and not the whole disk.
_NAME_ERRORS = errno.EACCES, errno.EEXIST, errno.EILSEQ, errno.EINVAL, errno.ENAMETOOLONG, errno.ENOTDIR


def _date(seconds: float) -> datetime:
    return datetime(1970, 1, 1, tzinfo=UTC) + timedelta(
        seconds=seconds
    )  # `fromtimestamp` ends sooner on Windows


def _for_this_system(text: str) -> str:
    return _WINDOWS_DEVICE.sub("_", _NOT_ON_WINDOWS.sub("_", text)) if sys.platform == "win32" else text


def _text(name: str, style: str | None, info: FrameInfo) -> str:
    """Returns the value of a field as text that is safe within a file name, whatever the source is called."""
    value = getattr(info, name)
    if name == "time" and style and _STRFTIME.search(style):
        # The user wrote this format, so its slashes make folders.
        return _date(float(min(max(value, 0), _LAST_DATE))).strftime(style)
    if name != "time" or style:
        text = format(value, style or "")
    elif WALL_CLOCK < value < _LAST_DATE:
        text = _date(float(value)).strftime("%Y%m%dT%H%M%S.%f")[:-3] + "Z"
    else:
        text = f"{value:.3f}"
    return _UNSAFE.sub("_", text).encode()[:_NAME_BYTES].decode(errors="ignore") or "_"


def _free_name(taken: Path) -> Path:
    """Returns `taken` with a number that is not in use.

    It uses exponential and then binary search, since a year's clips may all have asked for the same name.
    """

    def numbered(number: int) -> Path:
        return taken.with_stem(f"{taken.stem}-{number}")

    def is_free(number: int) -> bool:
        return not os.path.lexists(numbered(number))

    free = 2
    while not is_free(free):
        free *= 2
    return numbered(bisect.bisect_left(range(free), True, free // 2 + 1, key=is_free))


class PathPattern:
    """A path that may have the fields `{source}`, `{time}` and `{index}`, each with an optional format.

    `{time}` also takes the formats of `strftime`, in UTC. `folder` is the deepest folder that has no field.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.fields = {field[1] for field in _FIELD.finditer(str(path))}
        self.folder = Path(_FIELD.split(str(path))[0] + "_").parent
        try:
            self._filled(FrameInfo("", 0, 0.0, None, 0, False))
        except ValueError as error:
            raise GraphError(
                f"cannot fill in {str(path)!r} ({error}); write a field as {{time:.1f}} or {{time:%H%M%S}}"
            ) from None

    def _filled(self, info: FrameInfo) -> Path:
        return Path(
            _FIELD.sub(lambda field: _for_this_system(_text(field[1], field[2], info)), str(self.path))
        )

    def check_folder(self) -> None:
        """Raises a `SinkError` unless the deepest folder without a field exists and is writable."""
        if not self.folder.is_dir():
            raise SinkError(f"cannot write {str(self.path)!r}: there is no folder {str(self.folder)!r}")
        if not os.access(self.folder, os.W_OK):
            raise SinkError(f"cannot write {str(self.path)!r}: the folder is read-only")

    def prepare(self, info: FrameInfo) -> Path:
        """Returns the path for a frame, whether or not it is taken, and makes its folder if that is possible."""
        self.check_folder()
        path = self._filled(info)
        with suppress(OSError):  # Opening the file names the cause.
            path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def create(self, info: FrameInfo) -> Path:
        """Creates an empty file for a frame, and returns its path. A name that is taken gets `-2`, `-3` and so on."""
        self.check_folder()
        path = wanted = self._filled(info)
        try:
            wanted.parent.mkdir(parents=True, exist_ok=True)
            while True:
                try:
                    path.touch(exist_ok=False)
                    return path
                except FileExistsError:
                    path = _free_name(wanted)
        except OSError as error:
            if error.errno not in _NAME_ERRORS:
                raise cannot_write(path, error) from None
            failure = source_failure(f"cannot write {str(path)!r}: {error.strerror}")
        raise failure
