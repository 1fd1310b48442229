"""The file of tuning results. docs/tuning.md gives its format."""

from __future__ import annotations

import itertools
import json
import logging
import os
import stat
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from ..caches import cache_folder

FORMAT, VERSION = "aclflow-tuning", 1
_MAX_BYTES, _MAX_ENTRIES = 1 << 25, 20_000
_LOCK_SECONDS = 5
_log = logging.getLogger("aclflow")


class Key(NamedTuple):
    device: str
    driver: str
    kernel: str


class Entry(NamedTuple):
    name: str
    mode: str
    choice: dict[str, str]
    default_seconds: float
    seconds: float


class Contents(NamedTuple):
    """What was read from a tuning file.

    `problem` says why there are no entries, and `damaged` that it was once a tuning file of this version.
    """

    entries: Mapping[Key, Entry]
    problem: str = ""
    damaged: bool = False


_TYPES = dict.fromkeys((*Key._fields, "name", "mode"), (str,)) | {
    "choice": (dict,),
    "default_seconds": (int, float),
    "seconds": (int, float),
}


def default_path() -> Path:
    return cache_folder() / "tuning.json"


def stamp(path: Path) -> tuple[int, ...] | None:
    """Returns a value that changes whenever the file does."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size


@lru_cache(maxsize=8)
def load(path: Path, version: object) -> Mapping[Key, Entry]:
    """Returns a file's entries. Each `version` of it is read, and warned of, only once."""
    contents = _read(path)
    if contents.problem:
        _log.warning("aclflow is ignoring the tuning file %r: %s", str(path), contents.problem)
    return contents.entries


def _read(path: Path) -> Contents:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode) or status.st_size > _MAX_BYTES:
            return Contents({}, "it is not a tuning file")
        data = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return Contents({})
    except OSError as error:
        return Contents({}, f"it cannot be read ({error.strerror})")
    if not data and path != default_path():  # as a temporary file starts
        return Contents({})
    ours = path == default_path() or f'"{FORMAT}"'.encode() in data[:64]
    try:
        document = json.loads(data)
        if document["format"] != FORMAT:
            return Contents({}, "it is not a tuning file", path == default_path())
        if type(version := document["version"]) is int and version > VERSION:
            return Contents({}, f"it has version {version}, and this aclflow reads version {VERSION}")
        if version != VERSION:
            raise ValueError
        return Contents(dict(map(_parse, document["entries"])))
    except (ValueError, KeyError, TypeError, RecursionError, OverflowError):
        return Contents({}, "it is damaged" if ours else "it is not a tuning file", ours)


def _parse(item: dict[str, object]) -> tuple[Key, Entry]:
    if not all(type(item[field]) in types for field, types in _TYPES.items()):
        raise TypeError
    key, entry = (kind._make(item[field] for field in kind._fields) for kind in (Key, Entry))
    assert isinstance(key, Key) and isinstance(entry, Entry)
    if not all(isinstance(option, str) for option in entry.choice.values()):
        raise TypeError
    return key, entry._replace(default_seconds=float(entry.default_seconds), seconds=float(entry.seconds))


def add(path: Path, found: Mapping[Key, Entry]) -> str | None:
    """Merges `found` with what is in the file now. It returns the reason if that cannot be done."""
    from filelock import FileLock, Timeout

    real = Path(os.path.realpath(path))
    if problem := _reason_to_leave(_read(path)):  # not even a lock file is left beside it
        return problem
    try:
        real.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{real}.lock", timeout=_LOCK_SECONDS):
            if problem := _reason_to_leave(contents := _read(path)):
                return problem
            if contents.damaged:
                _set_aside(real)
            kept = {key: entry for key, entry in contents.entries.items() if key not in found}
            _replace(real, {**kept, **found})
    except Timeout:
        return "another process is holding its lock"
    except OSError as error:
        return error.strerror or str(error)
    return None


def _reason_to_leave(contents: Contents) -> str:
    return "" if contents.damaged else contents.problem


def _set_aside(path: Path) -> None:
    names = (Path(f"{path}.damaged{number or ''}") for number in itertools.count())
    kept = path.rename(next(name for name in names if not name.exists()))
    _log.warning("aclflow has kept the damaged tuning file as %r, and started a new one", str(kept))


def _replace(path: Path, entries: Mapping[Key, Entry]) -> None:
    lines = [json.dumps(key._asdict() | entry._asdict()) for key, entry in entries.items()][-_MAX_ENTRIES:]
    text = f'{{"format": "{FORMAT}", "version": {VERSION}, "entries": [\n' + ",\n".join(lines) + "\n]}\n"
    draft = Path(f"{path}.new")  # the lock makes it ours
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        with suppress(FileNotFoundError):
            draft.chmod(stat.S_IMODE(path.stat().st_mode))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
