"""The file that a run writes. It is locked against other runs, and its earlier content is not lost by accident."""

from __future__ import annotations

import errno
import itertools
import logging
import os
import re
import stat
import weakref
from collections.abc import Callable
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import BinaryIO

from ..graph.errors import SinkError
from ..graph.operations import IfExists
from ..system.open_files import CAN_MOVE_OPEN_FILES, try_lock, unlock
from .files import cannot_write

_log = logging.getLogger("aclflow")
_MOST_LINKS = 40  # as in Linux
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
_STANDARD_STREAMS = {Path("/dev/stdin"): 0, Path("/dev/stdout"): 1, Path("/dev/stderr"): 2}  # even on Windows
_locked: weakref.WeakSet[FileIO] = weakref.WeakSet()


def _close_inherited() -> None:
    """Closes the locked files in a forked child, which would otherwise hold the locks after its parent died."""
    for file in list(_locked):
        file.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)


def descriptor_of(path: Path) -> int | None:
    """Returns the descriptor of this process that a path such as `/dev/stdout` stands for, if any."""
    if path in _STANDARD_STREAMS:
        return _STANDARD_STREAMS[path]
    for _ in range(_MOST_LINKS):
        if path.name.isdecimal() and os.path.realpath(path.parent) == os.path.realpath("/dev/fd"):
            return int(path.name)
        try:
            path = path.parent / path.readlink()
        except (OSError, ValueError):  # The second is for a file that OneDrive or the like keeps.
            break
    return None


def is_stream(path: Path) -> bool:
    """Returns whether the path is a pipe or a device. `/dev/stdout` is one even if it leads to a file."""
    with suppress(OSError):
        if stat.S_IFMT(path.stat().st_mode) not in (stat.S_IFREG, stat.S_IFDIR):
            return True
    return descriptor_of(path) is not None


class _InUse(SinkError):
    """Windows does not let a file be renamed, because another program has it open."""


class OutputFile:
    """A file that one run has exclusive use of.

    The constructor locks the file, or raises a `SinkError` if another run has it. Nothing is renamed or erased
    until `start`, so a run that ends sooner leaves everything as it was. The lock is the operating system's, on
    the file itself: it covers all of the file's names, and ends with the process. A symbolic link is followed,
    and stays in place. A pipe or a device is not locked, and is opened by `start`.

    When a graph adds to a file that it wrote before, `left` is the `status` with which it closed the file.
    """

    def __init__(self, path: Path, if_exists: IfExists, left: os.stat_result | None = None) -> None:
        self.path, self._if_exists = path, if_exists
        self.is_stream, self.is_started = is_stream(path), False
        self.status: os.stat_result | None = None  # set on closing a file that was started
        self._target = path.absolute() if self.is_stream else Path(os.path.realpath(path))
        self._file: FileIO | None = None
        self._is_new = self.is_overdue = False
        self.earlier: FileIO | None = None  # another run's content, which is to be checked and added to
        if not self.is_stream:
            file = self._lock()
            found = os.fstat(file.fileno())
            if found.st_size and if_exists == "error":
                self.close()
                raise SinkError(
                    f"{str(path)!r} already exists; move it, write to another file, or change if_exists="
                )
            if found.st_size and if_exists == "append" and not (left and _is_unchanged(left, found)):
                self.earlier = file

    def _lock(self, permissions: int = 0o666) -> FileIO:
        try:
            while True:
                file, is_new = self._open(permissions)
                try:
                    self._take_lock(file)
                    # The run that had the lock may have renamed or removed the file since it was opened.
                    with suppress(FileNotFoundError):
                        if os.path.samestat(os.fstat(file.fileno()), self._target.stat()):
                            self._file, self._is_new = file, is_new
                            _locked.add(file)
                            return file
                except BaseException:
                    file.close()
                    raise
                file.close()
        except OSError as error:
            raise cannot_write(self.path, error) from None

    def _open(self, permissions: int) -> tuple[FileIO, bool]:
        """Returns the file, which is not truncated, and whether it had to be made."""
        mode = "a+" if self._if_exists == "append" else "w"

        def opened(extra: int) -> FileIO:
            return FileIO(
                str(self._target),
                mode,
                opener=lambda name, flags: os.open(name, flags & ~os.O_TRUNC | extra, permissions),
            )

        try:
            return opened(os.O_EXCL), True
        except FileExistsError:
            return opened(0), False

    def _take_lock(self, file: FileIO) -> None:
        try:
            if not try_lock(file.fileno()):
                raise SinkError(
                    f"another run is writing {str(self.path)!r}; stop that run, or write to another file"
                )
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            _log.warning("the file system of %r has no locks, so other runs are not kept out", str(self.path))

    @property
    def is_closed(self) -> bool:
        return self._file is not None and self._file.closed

    def start(self, *, in_order: bool = False) -> FileIO:
        """Applies `if_exists` at the first call, and returns the unbuffered file to write to.

        With `in_order`, a file that is kept is numbered as by `rotate`.
        """
        if not self.is_started:
            try:
                if self._file is None:
                    descriptor = _STANDARD_STREAMS.get(self.path, descriptor_of(self._target))
                    # Opening /dev/stdout again would erase a redirected file, and fails on a socket.
                    self._file = FileIO(self._target if descriptor is None else os.dup(descriptor), "w")
                elif self._if_exists == "replace":
                    self._file.truncate(0)
                elif self._if_exists != "append":
                    advice = 'write to another file, or allow its loss with if_exists="replace" (--overwrite)'
                    for kept in self._begin_anew(advice, in_order=in_order):
                        _log.warning("%r already existed, and has been kept as %r", str(self.path), str(kept))
            except OSError as error:
                raise cannot_write(self.path, error) from None
            self.is_started = True
        assert self._file is not None
        return self._file

    def revise(self, change: Callable[[BinaryIO], None]) -> None:
        """Has `change` read and write what the file holds, unless it has been moved or cannot be read."""
        try:
            with suppress(FileNotFoundError, PermissionError), self._target.open("r+b") as file:
                if os.path.sameopenfile(file.fileno(), self.start().fileno()):
                    change(file)
        except OSError as error:
            raise cannot_write(self.path, error) from None

    def rotate(self) -> FileIO:
        """Renames the file to `name.N.ext`, with a number above all that are in use, and returns a new one.

        On Windows it returns the same file for as long as another program has that open, and sets `is_overdue`.
        """
        try:
            self._begin_anew("rotation needs a folder in which files can be made", in_order=True)
            self.is_overdue = False
        except _InUse:
            self._lock()
            if not self.is_overdue:
                _log.warning("%r is rotated once no other program has it open", str(self.path))
            self.is_overdue = True
        return self.start()

    def _begin_anew(self, advice: str, *, in_order: bool) -> list[Path]:
        """Renames the file until an empty one is locked in its place, and returns the new names."""
        assert self._file is not None
        kept = []
        while (found := os.fstat(self._file.fileno())).st_size:
            with self._file:
                if not CAN_MOVE_OPEN_FILES:  # Another run that takes it meanwhile makes the renaming fail.
                    self._release(self._file)
                kept.append(self._move_aside(advice, in_order=in_order))
                self._lock(stat.S_IMODE(found.st_mode))  # private results stay private
        return kept

    def _move_aside(self, advice: str, *, in_order: bool) -> Path:
        try:
            kept = _reserve_numbered(self._target, _highest_number(self._target) + 1 if in_order else 1)
            try:
                self._target.replace(kept)
            except OSError as error:
                kept.unlink()
                if isinstance(error, PermissionError) and not CAN_MOVE_OPEN_FILES:
                    raise _InUse(
                        f"cannot rename {str(self.path)!r} to keep what it holds; close the program that has it open"
                    ) from None
                raise
        except OSError as error:
            raise SinkError(
                f"cannot rename {str(self.path)!r} to keep what it holds: {error.strerror}; {advice}"
            ) from None
        return kept

    def close(self) -> None:
        """Unlocks the file. One that was made only to be locked is removed."""
        if (file := self._file) is None or file.closed:
            return
        try:
            with file:
                found = os.fstat(file.fileno())
                if self.is_started:
                    self.status = found
                elif self._is_new and not found.st_size:
                    with suppress(OSError):
                        if os.path.samestat(found, self._target.stat()):
                            if not CAN_MOVE_OPEN_FILES:
                                self._release(file)
                            self._target.unlink()
                self._release(file)
        except OSError as error:
            raise cannot_write(self.path, error) from None

    def _release(self, file: FileIO) -> None:
        if not (self.is_stream or file.closed):
            with suppress(OSError):  # closing is not enough while a starting subprocess has a copy
                unlock(file.fileno())
        file.close()


def _is_unchanged(before: os.stat_result, now: os.stat_result) -> bool:
    return os.path.samestat(before, now) and before.st_size == now.st_size


def _highest_number(path: Path) -> int:
    """Returns the highest N for which there is a `name.N.ext`, or 0."""
    numbered = re.compile(rf"{re.escape(path.stem)}\.([0-9]+){re.escape(path.suffix)}")
    matches = (numbered.fullmatch(each.name) for each in path.parent.iterdir())
    return max((int(each[1]) for each in matches if each), default=0)


def _reserve_numbered(path: Path, first: int) -> Path:
    """Creates and returns the first free one of `name.1.ext`, `name.2.ext` and so on, from the number `first`.

    The name has to be reserved, since a rename silently replaces an existing file.
    """
    numbers = itertools.count(first)
    while True:
        numbered = path.with_name(f"{path.stem}.{next(numbers)}{path.suffix}")
        with suppress(FileExistsError):
            numbered.touch(exist_ok=False)
            return numbered
