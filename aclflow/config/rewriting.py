"""Replaces a text file that someone keeps by hand, in one step and in the form that it had."""

from __future__ import annotations

import codecs
import errno
import os
import shutil
import stat
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from ..graph.errors import GraphError
from ..io.text import decoded, read_data

# That of UTF-32 begins with that of UTF-16, and so comes first.
_MARKED = "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8"
_FOLDER = (
    "Saving puts a new file in its place, so the command's user must be able to write to it and its folder"
)
_ADVICE = {
    errno.EACCES: _FOLDER,
    errno.EPERM: _FOLDER,
    errno.EROFS: "Under systemd with DynamicUser= or ProtectSystem=, keep the file in the service's StateDirectory=",
    errno.EBUSY: "In a container, mount the file's folder and not the file alone",
    errno.ENOSPC: "Free some space, and save again",
    errno.EDQUOT: "Free some space, and save again",
}


class TextFile:
    """A file's text as it was when this was made. A method that fails raises a `GraphError` and changes nothing."""

    def __init__(self, path: Path) -> None:
        self._path = path
        if os.path.exists(path) and not path.is_file():  # noqa: PTH110, which may raise
            raise GraphError(f"cannot save to {str(path)!r}: it is not a regular file")
        self._data = read_data(path)
        self.text, encoding = decoded(self._data, path)
        marked = [each for each in _MARKED if self._data.startswith("\ufeff".encode(each))]
        self._mark = "\ufeff" if marked else ""
        self._encoding = (
            marked[0] if marked else "utf-8" if codecs.lookup(encoding).name == "ascii" else encoding
        )

    def encoded(self, text: str) -> bytes | None:
        """Returns `text` in the file's encoding, or None if reading those bytes would not give it back."""
        try:
            data = (self._mark + text).encode(self._encoding)
            return data if decoded(data, self._path)[0] == text else None
        except (UnicodeError, GraphError):
            return None

    def replace(self, data: bytes) -> None:
        """Replaces the file, or the one that it links to, unless it has changed since it was read."""
        try:
            self._replace(self._path.resolve(), data)
        except OSError as error:
            advice = f". {_ADVICE[error.errno]}" if error.errno in _ADVICE else ""
            raise GraphError(f"cannot save to {str(self._path)!r}: {error.strerror}{advice}") from None

    def _replace(self, target: Path, data: bytes) -> None:
        status = target.stat()
        handle, name = tempfile.mkstemp(prefix=".aclflow-", suffix=".tmp", dir=target.parent)
        temporary = Path(name)
        try:
            with os.fdopen(handle, "wb") as file:
                # Renaming needs only the folder's permission, and would overrule whoever protected the file.
                if not (status.st_mode & 0o222 and os.access(target, os.W_OK)):
                    raise PermissionError(errno.EACCES, "The file is read-only")
                if sys.platform != "win32":
                    for owner in ((-1, status.st_gid), (status.st_uid, -1)):
                        with suppress(OSError):  # Only root may give a file away.
                            os.fchown(handle, *owner)
                with suppress(
                    OSError
                ):  # This copies access lists and labels, where the file system has them.
                    shutil.copystat(target, temporary)
                if stat.S_IMODE(temporary.stat().st_mode) != stat.S_IMODE(status.st_mode):
                    temporary.chmod(stat.S_IMODE(status.st_mode))
                file.write(data)
                file.flush()
                os.fsync(handle)
            if read_data(target) != self._data:
                raise GraphError(f"{str(self._path)!r} was changed while it was being saved; save again")
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
        with suppress(OSError):  # The file is in place, and some file systems cannot sync a folder.
            folder = os.open(target.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
