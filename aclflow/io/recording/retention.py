"""Lists the segments of one sink as they are written, and deletes the oldest."""

from __future__ import annotations

import math
import os
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ...graph.errors import SinkError
from ...system.open_files import sync_file, try_lock
from ...system.warning_limiter import WarningLimiter
from ..files import cannot_write
from ..naming import PathPattern
from .index import Entry, Fingerprint, SegmentIndex, Transaction, UnusableIndex, fingerprint
from .settings import Limits

_DAY = 86_400
_PASS_SECONDS, _CLOCK_SECONDS = 2.0, 60.0
_GATHER_SECONDS = 0.2  # Cameras that began together also change files together, and can share a commit.
_BATCH = 64  # deletions, after which those that are writing get their turn at the index
_AUDITED = 2000


def _is_in_use(path: Path) -> bool:
    """Returns whether any process has the file locked, as its writer does. In doubt, it has."""
    try:
        descriptor = os.open(path, os.O_RDWR | getattr(os, "O_NONBLOCK", 0))
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return False
    except OSError:
        return True
    try:
        return not try_lock(descriptor)
    except OSError:
        return True
    finally:
        os.close(descriptor)


@dataclass(eq=False)
class Segment:
    """A file that a sink is writing. It `is_first` if it is its source's first in this run. `id` is its entry's."""

    path: Path
    source: str
    is_first: bool
    id: int | None = None


class Retention:
    """Keeps a sink's segments within its limits, on a thread of its own. Any thread may call its methods.

    While the index is unusable nothing is listed or deleted, and `error` says why.
    """

    def __init__(self, pattern: PathPattern, limits: Limits) -> None:
        self._index, self._limits = SegmentIndex(pattern, str(limits)), limits
        self.error: str | None = None
        self._warnings, self._wake = WarningLimiter(), threading.Event()
        self._is_checked, self._closing = False, threading.Event()
        self._failure: str | None = None  # of the present pass
        self._notes: deque[tuple[Segment, Fingerprint | None, bool]] = deque()
        self._stuck_bytes = 0
        self._audited = 0  # the id at which the search for missing files goes on
        self._thread = threading.Thread(target=self._serve, name="aclflow retention", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._wake.set()
        self._thread.join()

    @contextmanager
    def _transaction(self) -> Iterator[Transaction]:
        try:
            with self._index.transaction(checks=not self._is_checked) as transaction:
                self._is_checked = True
                yield transaction
        except UnusableIndex as error:
            self._is_checked = False
            self._report(f"{error}, so no segment is deleted; move it away to start a new one")
            raise
        except OSError as error:
            raise cannot_write(self._index.path, error) from None

    def _report(self, error: str | None) -> None:
        if error is not None and error != self.error:
            self._warnings.warn(error)
        self.error = error

    def note(self, segment: Segment, size: int | None) -> None:
        """Has the index list the first `size` bytes of a file that is in use, or with None, a finished file.

        It does not wait for the index, since one commit can take a disk longer than a recording may be held up.
        """
        with suppress(OSError):
            self._notes.append((segment, fingerprint(segment.path, size), size is None))
            self._wake.set()

    def store_notes(self) -> None:
        """Puts all that has been noted in the index, in one commit. If the disk fails, the notes are kept."""
        if not (notes := list(self._notes.copy())):
            return
        for segment, found, is_finished in notes:
            if found and is_finished:  # The file must outlast a power cut, as its entry will.
                with suppress(OSError):
                    sync_file(segment.path)
        ids = {segment: segment.id for segment, _, _ in notes}
        with suppress(UnusableIndex):
            with self._transaction() as index:
                for segment, found, is_finished in notes:
                    if (id := ids[segment]) is None and segment.is_first:
                        self._take_over(index, segment.source)
                    if id is not None and not index.remove(id, segment.path):
                        id = None
                    if found is not None:
                        ids[segment] = index.add(
                            id, segment.path, segment.source, found, is_finished=is_finished
                        )
                index.save_clock()
            for segment, id in ids.items():
                segment.id = id
        for _ in notes:
            self._notes.popleft()

    def _take_over(self, index: Transaction, source: str) -> None:
        """Brings a source's earlier segments under this sink's limits, unless their own sink is still running."""
        for limits in index.other_limits(source):
            if not any(_is_in_use(each.path) for each in index.unfinished(limits)):
                index.take_over(source, limits)

    def _serve(self) -> None:
        while True:
            is_last = self._closing.is_set()
            self.apply()
            if is_last:
                return
            self._wake.wait(_PASS_SECONDS)
            self._closing.wait(_GATHER_SECONDS)
            self._wake.clear()

    def apply(self) -> None:
        """Brings the index up to date, and deletes what the limits do not keep."""
        after: int | None = 0
        self._failure, self._stuck_bytes = None, 0
        try:
            self.store_notes()
        except SinkError as error:  # Deleting may make room for them.
            self._failure = str(error)
        try:
            while after is not None and self._index.path.exists():
                with self._transaction() as index:
                    after = self._delete_some(index, after)
                    if index.unsaved_seconds > _CLOCK_SECONDS or self._closing.is_set():
                        index.save_clock()
        except UnusableIndex:
            return
        except SinkError as error:
            self._failure = str(error)
        self._report(self._failure)

    def _delete_some(self, index: Transaction, after: int) -> int | None:
        """Looks at the oldest entries that follow the id `after`. Returns the last one's id if more may have to go.

        The index is changed only after the files have gone, since a full disk has no room for that before.
        """
        days, most = self._limits.days, math.inf if self._limits.bytes is None else self._limits.bytes
        total, gone, left_over = index.total_size() - self._stuck_bytes, [], []
        for entry in index.unfinished():
            found = fingerprint(entry.path)
            if _is_in_use(entry.path):
                total += (found.size if found else 0) - entry.fingerprint.size
            elif found and found.size and entry.is_present():
                left_over.append((entry.id, found))
                total += found.size - entry.fingerprint.size
            elif self._delete(entry):
                gone.append(entry)
                total -= entry.fingerprint.size
        if total > most and not after:  # Files that someone else has removed must not count.
            missing = self._missing(index)
            gone, total = gone + missing, total - sum(each.fingerprint.size for each in missing)
        entries, last = index.finished(after, _BATCH), None
        known = {each.id for each in gone}
        # What a crash has left takes its place in the order first.
        first_left = min((id for id, _ in left_over), default=math.inf)
        for entry in entries:
            is_expired = days is not None and index.now - (entry.finished or 0.0) > days * _DAY
            if entry.id > first_left or not (is_expired or total > most):
                last = None
                break
            last = entry.id
            if entry.id not in known:
                total -= entry.fingerprint.size
                if self._delete(entry):
                    gone.append(entry)
                else:  # Newer files must not pay for one that cannot be deleted.
                    self._stuck_bytes += entry.fingerprint.size
        for entry in gone:
            index.remove(entry.id, entry.path)
        for id, found in left_over:
            index.finish(id, found)
        return (last or after) if left_over else last

    def _missing(self, index: Transaction) -> list[Entry]:
        """Returns the entries whose files are gone or have another size. A long index takes several calls."""
        entries = index.finished(self._audited, _AUDITED)
        self._audited = entries[-1].id if len(entries) == _AUDITED else 0
        missing = []
        for entry in entries:
            try:
                if entry.path.lstat().st_size != entry.fingerprint.size:
                    missing.append(entry)
            except (FileNotFoundError, NotADirectoryError):
                missing.append(entry)
        return missing

    def _delete(self, entry: Entry) -> bool:
        """Deletes the entry's file if it is still there, and returns whether the entry can be forgotten."""
        try:
            if not entry.is_present():
                return True
            entry.path.unlink(missing_ok=True)
        except OSError as error:
            self._failure = self._failure or f"cannot delete {str(entry.path)!r}: {error.strerror}"
            return False
        with suppress(OSError):  # A folder for each day would otherwise stay for ever.
            for folder in entry.path.relative_to(self._index.folder).parents[:-1]:
                (self._index.folder / folder).rmdir()
        return True
