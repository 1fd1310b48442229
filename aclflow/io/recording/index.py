"""The list of the segments that one sink has written. docs/recording.md describes its format."""

from __future__ import annotations

import hashlib
import os
import sqlite3
import stat
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from ...graph.errors import SinkError
from ..naming import PathPattern
from .ages import AgeClock, Reading

VERSION = 1
_APPLICATION = int.from_bytes(b"aclS")
_BUSY_SECONDS = 20.0
_DIGEST_BYTES = 4096
_TIME_SLACK = 2.0  # FAT rounds a file's time by this much.
_DAMAGE = sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CONSTRAINT
_ADD = """INSERT OR IGNORE INTO totals VALUES (new.limits, 0);
    UPDATE totals SET size = size + new.size WHERE limits = new.limits;"""
_SUBTRACT = "UPDATE totals SET size = size - old.size WHERE limits = old.limits;"
_SCHEMA = (
    """CREATE TABLE segments (
        id INTEGER PRIMARY KEY AUTOINCREMENT, path BLOB NOT NULL, source BLOB NOT NULL, limits TEXT NOT NULL,
        finished REAL, size INTEGER NOT NULL, inode TEXT NOT NULL, modified REAL NOT NULL, digest TEXT NOT NULL)""",
    "CREATE INDEX by_limits ON segments (limits)",
    "CREATE INDEX by_source ON segments (source, limits)",
    "CREATE INDEX unfinished ON segments (limits) WHERE finished IS NULL",
    "CREATE TABLE totals (limits TEXT PRIMARY KEY, size INTEGER NOT NULL)",
    f"CREATE TRIGGER added AFTER INSERT ON segments BEGIN {_ADD} END",
    f"CREATE TRIGGER changed AFTER UPDATE ON segments BEGIN {_SUBTRACT} {_ADD} END",
    f"CREATE TRIGGER removed AFTER DELETE ON segments BEGIN {_SUBTRACT} END",
    "CREATE TABLE clock (seconds REAL NOT NULL, boot TEXT NOT NULL, uptime REAL NOT NULL, wall REAL NOT NULL)",
    "INSERT INTO clock VALUES (0, '', 0, 0)",
    f"PRAGMA application_id = {_APPLICATION}",
    f"PRAGMA user_version = {VERSION}",
)


class UnusableIndex(Exception):
    """The index is damaged, or a later version wrote it. The text says which."""


class Fingerprint(NamedTuple):
    """What tells a file from another that has taken its name. `digest` is that of the bytes just before `size`."""

    size: int
    inode: str
    modified: float
    digest: str


def fingerprint(path: Path, size: int | None = None) -> Fingerprint | None:
    """Returns that of a file's first `size` bytes, or of all. It is None if no regular file has the name."""
    try:
        if not stat.S_ISREG((found := path.lstat()).st_mode):
            return None
        size = found.st_size if size is None else size
        with path.open("rb") as file:
            start = file.seek(max(0, size - _DIGEST_BYTES))
            digest = hashlib.sha256(file.read(size - start)).hexdigest()[:32]
    except (FileNotFoundError, NotADirectoryError):
        return None
    return Fingerprint(size, str(found.st_ino), found.st_mtime, digest)


class Entry(NamedTuple):
    """One segment. `finished` is the `AgeClock` at its end, or None if it is in use or a crash left it."""

    id: int
    path: Path
    finished: float | None
    fingerprint: Fingerprint

    def is_present(self) -> bool:
        """Returns whether the path still leads to this very file, or to a copy of it that has kept its time."""
        listed, is_finished = self.fingerprint, self.finished is not None
        found = fingerprint(self.path, None if is_finished or not listed.size else listed.size)
        if found is None or (found.size, found.digest) != (listed.size, listed.digest):
            return False
        return found.inode == listed.inode or (
            is_finished and abs(found.modified - listed.modified) <= _TIME_SLACK
        )


class Transaction:
    """Exclusive use of the entries that have these `limits`. `now` is the age clock."""

    def __init__(self, database: sqlite3.Connection, folder: Path, limits: str, clock: AgeClock) -> None:
        self._database, self._folder, self._limits = database, folder, limits
        stored = database.execute("SELECT seconds, boot, uptime, wall FROM clock").fetchone()
        if stored is None or list(map(type, stored)) != [float, str, float, float]:
            raise sqlite3.DataError("it has no clock")
        self._reading = clock.read(Reading(*stored))
        self.now, self.unsaved_seconds = self._reading.seconds, self._reading.seconds - stored[0]

    def save_clock(self) -> None:
        self._database.execute("UPDATE clock SET seconds = ?, boot = ?, uptime = ?, wall = ?", self._reading)

    def add(self, id: int | None, path: Path, source: str, found: Fingerprint, *, is_finished: bool) -> int:
        """Lists a file under this id, or under a new one, and returns the id."""
        name, finished = os.fsencode(path.relative_to(self._folder)), self.now if is_finished else None
        row = id, name, source.encode(errors="replace"), self._limits, finished, *found
        return (
            self._database.execute("INSERT INTO segments VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", row).lastrowid
            or 0
        )

    def finish(self, id: int, found: Fingerprint) -> None:
        self._database.execute(
            "UPDATE segments SET finished = ?, size = ?, inode = ?, modified = ?, digest = ? WHERE id = ?",
            (self.now, *found, id),
        )
        self.save_clock()

    def remove(self, id: int, path: Path) -> bool:
        """Removes an entry, and returns whether its id is now free. In a new index, another file may have it."""
        name = os.fsencode(path.relative_to(self._folder))
        self._database.execute("DELETE FROM segments WHERE id = ? AND path = ?", (id, name))
        return self._database.execute("SELECT 1 FROM segments WHERE id = ?", (id,)).fetchone() is None

    def total_size(self) -> int:
        found = self._database.execute("SELECT size FROM totals WHERE limits = ?", (self._limits,)).fetchone()
        return int(found[0]) if found else 0

    def finished(self, after: int, count: int) -> list[Entry]:
        """Returns up to `count` finished entries whose ids are above `after`, oldest first."""
        condition = "WHERE limits = ? AND id > ? AND finished IS NOT NULL ORDER BY id LIMIT ?"
        return self._entries(condition, self._limits, after, count)

    def unfinished(self, limits: str | None = None) -> list[Entry]:
        return self._entries(
            "INDEXED BY unfinished WHERE limits = ? AND finished IS NULL", limits or self._limits
        )

    def other_limits(self, source: str) -> list[str]:
        """Returns the other limits under which this source's segments are listed."""
        query = "SELECT DISTINCT limits FROM segments WHERE source = ? AND limits != ?"
        return [
            row[0] for row in self._database.execute(query, (source.encode(errors="replace"), self._limits))
        ]

    def take_over(self, source: str, limits: str) -> None:
        """Puts the source's segments that have those limits under this sink's."""
        self._database.execute(
            "UPDATE segments SET limits = ? WHERE source = ? AND limits = ?",
            (self._limits, source.encode(errors="replace"), limits),
        )

    def _entries(self, condition: str, *values: object) -> list[Entry]:
        query = f"SELECT id, path, finished, size, inode, modified, digest FROM segments {condition}"
        entries = []
        for id, name, finished, *found in self._database.execute(query, values).fetchall():
            kinds = list(map(type, (name, finished or 0.0, *found)))
            if kinds != [bytes, float, int, str, float, str] or found[0] < 0 or b"\0" in name:
                raise sqlite3.DataError("an entry is malformed")
            if (path := Path(os.fsdecode(name))).anchor or ".." in path.parts:
                raise sqlite3.DataError("an entry leads out of the folder")
            entries.append(Entry(id, self._folder / path, finished, Fingerprint(*found)))
        return entries


class SegmentIndex:
    """The index of one path pattern, which is a file in the pattern's folder. Threads and processes may share it."""

    def __init__(self, pattern: PathPattern, limits: str) -> None:
        self.folder, self._limits, self._clock = pattern.folder, limits, AgeClock()
        name = hashlib.sha256(os.fsencode(pattern.path.relative_to(self.folder))).hexdigest()[:16]
        self.path = self.folder / f".aclflow-segments-{name}.sqlite"

    @contextmanager
    def transaction(self, *, checks: bool = False) -> Iterator[Transaction]:
        """Raises `UnusableIndex`, or a `SinkError` if the disk fails. With `checks`, it first reads the whole file."""
        try:
            with closing(sqlite3.connect(self.path, timeout=_BUSY_SECONDS, isolation_level=None)) as database:
                database.execute("BEGIN IMMEDIATE")
                self._prepare(database)
                if checks:
                    self._check(database)
                yield Transaction(database, self.folder, self._limits, self._clock)
                database.execute("COMMIT")
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF in _DAMAGE:
                raise UnusableIndex(f"the index {str(self.path)!r} is damaged ({error})") from None
            raise SinkError(f"cannot write {str(self.path)!r}: {error}") from None

    def _prepare(self, database: sqlite3.Connection) -> None:
        [[application]], [[version]] = (
            database.execute(f"PRAGMA {name}").fetchall() for name in ("application_id", "user_version")
        )
        if application == _APPLICATION and version > VERSION:
            raise UnusableIndex(
                f"the index {str(self.path)!r} has version {version}, and this aclflow reads only version {VERSION}"
            )
        if (application, version) != (_APPLICATION, VERSION):
            if database.execute("SELECT 1 FROM sqlite_master").fetchone():
                raise sqlite3.DataError("it is another kind of database")
            for statement in _SCHEMA:
                database.execute(statement)

    def _check(self, database: sqlite3.Connection) -> None:
        if database.execute("PRAGMA quick_check(1)").fetchone()[0] != "ok":
            raise sqlite3.DataError("it fails SQLite's check")
        sums = "SELECT limits, sum(size) FROM segments GROUP BY limits"
        if database.execute(f"SELECT * FROM totals WHERE size != 0 EXCEPT {sums}").fetchone():
            raise sqlite3.DataError("its totals are wrong")
