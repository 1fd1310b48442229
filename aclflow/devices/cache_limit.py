"""Keeps the cache folder within its size limit, by removing what was used least recently.

Only entries with the names that aclflow and PoCL give them are counted or removed, and no link is followed. So the
tuning file, and anything else that a user keeps there, is left alone. So are the small records of models' addresses,
without which a cached model could not be found offline.
"""

from __future__ import annotations

import logging
import os
import re
import shutil
import stat
import time
import uuid
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from filelock import BaseFileLock

VARIABLE, DEFAULT_LIMIT = "ACLFLOW_CACHE_LIMIT", 5 * 10**9

_log = logging.getLogger("aclflow")
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_UNITS |= {"ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30, "ti": 1 << 40}
_INTERVAL_SECONDS = 3600  # between two surveys, each of which reads the size of every file
_FRESH_SECONDS = 600  # What was used as recently as this may be about to be read, and is kept.
_BLOCK_BYTES = 4096  # the least room that a file takes
_HASH, _REMOVED = "[0-9a-f]{32}", ".removed"
# Each gives the names of the folders that lead to a kind of entry, and then the entry's own.
_ENTRIES = (
    ("devices|opencl|placement", rf"{_HASH}(\.{_HASH})?"),
    ("models", ".+", r"[0-9a-f]{40}-[0-9a-f]{8}(\.draft)?"),
    ("pocl", "[A-P]{2}", "[A-P]{30,}"),
    ("pocl", r"tempfile_\w{6}(\.\w+)*"),
    ("pocl", "aclflow", _HASH),
)
_held: dict[Path, BaseFileLock] = {}


class _Entry(NamedTuple):
    used_at: float
    nbytes: int
    path: Path


def limit() -> float:
    """Returns the limit in bytes. A value that cannot be read gets a warning, and then nothing is removed."""
    text = os.environ.get(VARIABLE, "").strip()
    if not text:
        return DEFAULT_LIMIT
    if size := re.fullmatch(r"(\d+(?:\.\d+)?) *([kmgt]i?|)b?", text.lower()):
        return float(size[1]) * _UNITS[size[2]]
    if text.lower() != "none":
        _log.warning(
            "%s=%r is not valid, so the cache has no limit; use a size like 500MB, or none", VARIABLE, text
        )
    return float("inf")


def mark_used(path: Path) -> None:
    """Records that an entry has just been used. Access times will not do, since many disks do not keep them."""
    with suppress(OSError):
        os.utime(path)


def hold(folder: Path) -> None:
    """Keeps a model's folder from being removed until this process ends. It may have been removed already."""
    from filelock import FileLock

    mark_used(folder)
    if folder in _held:
        return
    marker = folder.with_suffix(f".{uuid.uuid4().hex}.used")
    with suppress(OSError), FileLock(folder.with_suffix(".lock")):  # A removal has that lock too.
        _is_held(folder)  # This clears away the markers of processes that were killed.
        (lock := FileLock(marker, thread_local=False)).acquire()
        _held[folder] = lock
        weakref.finalize(lock, _let_go, folder, marker, os.getpid())


def _let_go(folder: Path, marker: Path, owner: int) -> None:
    if os.getpid() == owner:
        mark_used(folder)
        with suppress(OSError):
            if lock := _held.pop(folder, None):
                lock.release()
            marker.unlink()


def _is_held(folder: Path) -> bool:
    """Returns whether a living process holds a model's folder. The caller must have the folder's lock."""
    from filelock import FileLock, Timeout

    is_held = False
    for marker in folder.parent.glob(f"{folder.stem}.*.used"):
        try:
            with FileLock(marker, blocking=False):
                pass
            mark_used(folder)  # A process was using it when it was killed, perhaps by a restart just now.
            marker.unlink(missing_ok=True)
        except Timeout:
            is_held = True
    return is_held


def trim_if_due(root: Path) -> None:
    """Calls `trim` unless some process has done so within the hour. Call it after adding something small."""
    with suppress(OSError):
        if abs(time.time() - (root / "trimmed").stat().st_mtime) < _INTERVAL_SECONDS:
            return
    trim(root)


def trim(root: Path) -> None:
    """Removes entries from the cache at `root`, oldest first, until it is within the limit or the rest are in use.

    Several processes may do so at once, since they choose the same entries. Whatever cannot be removed is left.
    """
    try:
        (root / "trimmed").touch()
    except OSError:
        return
    if (most := limit()) == float("inf"):
        return
    entries = []
    for path in (path for names in _ENTRIES for path in _matching(root, *names)):
        with suppress(OSError):
            if path.suffix == _REMOVED:
                _delete(path)
            else:
                entries.append(_measured(path))
    excess, fresh = sum(each.nbytes for each in entries) - most, time.time() - _FRESH_SECONDS
    for entry in sorted(entries):
        if excess <= 0 or entry.used_at > fresh:
            break
        with suppress(OSError):  # That includes the `Timeout` of a lock.
            is_model = entry.path.relative_to(root).parts[0] == "models"
            if _remove_model(entry) if is_model else _remove(entry):
                excess -= entry.nbytes


def _is_link(status: os.stat_result) -> bool:
    """Returns whether a file is a symbolic link, or on Windows a junction."""
    return stat.S_ISLNK(status.st_mode) or bool(getattr(status, "st_reparse_tag", 0))


def _matching(folder: Path, pattern: str, *deeper: str) -> Iterator[Path]:
    """Yields what lies under `folder` by way of names that match these patterns, with any half-removed entries."""
    with suppress(OSError):
        for path in list(folder.iterdir()):
            if re.fullmatch(pattern if deeper else rf"({pattern})(\.{_HASH}\{_REMOVED})?", path.name):
                with suppress(OSError):
                    if not _is_link(path.lstat()):
                        yield from _matching(path, *deeper) if deeper else [path]


def _statuses(path: str | Path) -> Iterator[os.stat_result]:
    yield (status := os.lstat(path))
    if stat.S_ISDIR(status.st_mode) and not _is_link(status):
        with os.scandir(path) as listing:
            children = [each.path for each in listing]
        for child in children:
            yield from _statuses(child)


def _measured(path: Path) -> _Entry:
    """A file that is shared with Hugging Face's cache, by a hard link, counts for nothing: it would stay."""
    statuses = list(_statuses(path))
    own = (each for each in statuses if stat.S_ISDIR(each.st_mode) or each.st_nlink == 1)
    nbytes = sum(max(each.st_size, _BLOCK_BYTES) for each in own)
    return _Entry(max(each.st_mtime for each in statuses), nbytes, path)


def _remove_model(entry: _Entry) -> bool:
    from filelock import FileLock

    with FileLock(entry.path.with_suffix(".lock"), blocking=False):  # A process that is building it has that.
        return not _is_held(entry.path) and _remove(entry)


def _remove(entry: _Entry) -> bool:
    """Removes an entry unless it has been used since the survey, and returns whether it is gone.

    It is renamed first, so that nobody finds a part of it. Windows refuses that while one of its files is open.
    """
    with suppress(FileNotFoundError):
        if _measured(entry.path).used_at > entry.used_at:
            return False
        _delete(entry.path.rename(f"{entry.path}.{uuid.uuid4().hex}{_REMOVED}"))
    return True


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
