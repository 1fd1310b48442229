"""Gives threads to the readers of a run, and limits how many files are open."""

from __future__ import annotations

from collections.abc import Sequence

from ...system import deadlines
from ...system.cores import usable_cores
from ...system.workers import Workers
from ..records import SourceState
from .reader import Reader

_LEAST_OPEN_FILES, _MOST_OPEN_FILES = 16, 64


class ReaderThreads:
    """Starts readers, each on a thread of its own or on a shared pool with a thread for each core.

    The pool serves the sources whose reads never block, such as local files. Those that are decoded in hardware
    have a larger pool, since each has only one picture in the decoder while its thread waits.

    Only a few files for each core are open at a time, and the others are queued. A live, paced or synced source is
    always opened at once. A file counts as open until its frames have left the stages, since sinks may keep files
    of their own for it.
    """

    def __init__(self) -> None:
        self._cores = usable_cores()
        self._pool, self._own = Workers("reader", max(2, self._cores)), list[Workers]()
        self._most_files = min(max(_LEAST_OPEN_FILES, 2 * self._cores), _MOST_OPEN_FILES)
        self._hardware_pool = Workers("hardware reader", self._most_files)
        self._added: dict[Reader, str] = {}  # with the kind of their node
        self._running: set[Reader] = set()
        self._open_files: set[Reader] = set()
        self._waiting_files: dict[Reader, None] = {}
        # These files have been read to their end, but still count as open.
        self._finishing: dict[Reader, Sequence[SourceState]] = {}

    def threads_per_source(self) -> int:
        count = max(1, len(self._running))
        share = self._cores // count
        # Extra threads keep the cores busy while the reader copies a frame, or one frame waits for another.
        return 1 if count >= max(2, self._cores) else share + min(share, 2)

    def add(self, reader: Reader, kind: str, *, is_synced: bool) -> None:
        """Takes a reader that `start_added` is to start, or that must wait until other files have ended."""
        if reader.read.can_be_postponed and not is_synced:
            if len(self._open_files) >= self._most_files:
                self._waiting_files[reader] = None
                reader.status.report("waiting")
                return
            self._open_files.add(reader)
        self._added[reader] = kind
        self._running.add(reader)

    @property
    def listeners(self) -> list[Reader]:
        """The readers that have not started, and that must be open before the run's block is entered."""
        return [reader for reader in self._added if reader.read.spawns]

    def start_added(self) -> None:
        added, self._added = self._added, {}
        self._own = [each for each in self._own if each.is_alive]
        for reader, kind in added.items():
            if reader.read.never_waits and not reader.read.live:
                self._start_pooled(reader)
            else:
                self._own.append(own := Workers(kind))
                reader.start(own, is_pooled=False)

    def stop(self, reader: Reader) -> None:
        reader.stop()
        if reader in self._waiting_files:
            self._start_file(reader)  # It ends at once, without opening its file.

    def on_end(self, reader: Reader, sources: Sequence[SourceState]) -> None:
        self._running.discard(reader)
        if reader in self._open_files:
            self._finishing[reader] = sources
            self.start_waiting_files()

    def start_waiting_files(self) -> None:
        """Opens one waiting file for each file whose frames have all left the stages."""
        for reader, sources in list(self._finishing.items()):
            if not any(source.waiting or source.in_stages for source in sources):
                del self._finishing[reader]
                self._open_files.remove(reader)
        while self._waiting_files and len(self._open_files) < self._most_files:
            self._open_files.add(following := next(iter(self._waiting_files)))
            self._start_file(following)

    def _start_file(self, reader: Reader) -> None:
        del self._waiting_files[reader]
        self._running.add(reader)
        self._start_pooled(reader)

    def _start_pooled(self, reader: Reader) -> None:
        reader.start(self._hardware_pool if reader.read.uses_hardware else self._pool, is_pooled=True)

    def stop_all(self) -> None:
        self._waiting_files.clear()
        for reader in self._running:
            reader.stop()
        self.start_added()  # Each closes what it has opened.

    def close(self, deadline: float) -> None:
        """Waits for the readers to end. One that is stuck in a read is left behind, and ends when that returns."""
        for reader in self._running:
            deadlines.clock.wait(reader.ended, deadline)
        for workers in self._pool, self._hardware_pool, *self._own:
            workers.close(deadline)
        self._running, self._open_files, self._finishing = set(), set(), {}
