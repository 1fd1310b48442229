"""Decides which worker reads which source."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable

from .records import SourceRecord, WorkerHandle

SUSPECT_LOSSES = 2
_SUSPECT_INTERRUPTIONS = 2
_TRIAL_SECONDS = 10.0  # for a suspect that stays silent, before the next one starts beside it


class Assigner:
    """Gives each source to the worker that has the fewest. The coordinator's lock guards it.

    Files wait in a queue until some worker has room, so that unequal files keep all workers busy. A source that has
    given no result while two workers were lost is a suspect. A worker starts its suspects one at a time, and a loss
    is then blamed on that one alone.

    With `keeps_places`, the sources of a lost worker wait for its replacement, so that one which kills workers
    disturbs no others. Otherwise they move, and a worker that joins takes its share of the cameras.

    A camera that gives results before each crash cannot be told from its neighbours in that way. `separate` moves
    half of such cameras to a spare worker at each crash, until the one that causes it is alone.
    """

    def __init__(self, *, keeps_places: bool) -> None:
        self.workers: list[WorkerHandle] = []
        self.has_begun, self.serials = False, itertools.count()
        self._keeps_places = keeps_places
        self._spare_places: set[str] = set()
        self._unplaced: dict[SourceRecord, None] = {}
        self._queued_files: dict[SourceRecord, None] = {}

    def add(self, source: SourceRecord) -> None:
        is_queued = source.can_be_postponed and source.home is None
        (self._queued_files if is_queued else self._unplaced)[source] = None

    def remove(self, source: SourceRecord) -> None:
        source.leave()
        self._unplaced.pop(source, None)
        self._queued_files.pop(source, None)

    def place(self) -> None:
        """Gives out the sources that can start now."""
        if not (self.has_begun and self.workers):
            return
        regular = [each for each in self.workers if each.place not in self._spare_places]
        while self._queued_files and (free := [w for w in regular if w.files < w.most_files]):
            source = next(iter(self._queued_files))
            del self._queued_files[source]
            source.join(min(free, key=lambda worker: (worker.files, len(worker.sources))))
        for source in sorted(self._unplaced, key=lambda each: each.losses):
            workers = [each for each in self.workers if each.place == source.home] if source.home else regular
            if is_suspect := source.losses >= SUSPECT_LOSSES:
                workers = [each for each in workers if not _is_trying_suspect(each)]
            if workers:
                del self._unplaced[source]
                source.join(worker := min(workers, key=lambda each: len(each.sources)))
                worker.suspect = source if is_suspect else worker.suspect

    def join(self, worker: WorkerHandle) -> None:
        self.workers.append(worker)
        self.workers.sort(key=lambda each: (len(each.place), each.place))
        self.place()
        while not self._keeps_places and (camera := self._surplus_camera(len(worker.sources) + 1)):
            camera.move(next(self.serials), f"it is moving to {worker.name}")
            camera.join(worker)

    def _surplus_camera(self, share: int) -> SourceRecord | None:
        """Returns a camera of the busiest worker that has more than `share`. Files stay, as they have an end."""
        busiest = sorted((w for w in self.workers if len(w.sources) > share), key=lambda w: -len(w.sources))
        return next((each for worker in busiest for each in worker.sources.values() if each.is_live), None)

    def lose(self, worker: WorkerHandle, reason: str) -> list[SourceRecord]:
        """Takes back the sources of a lost worker, blames those that may have caused the loss, and returns them all."""
        self.workers.remove(worker)
        sources = list(worker.sources.values())
        for source in [worker.suspect] if worker.suspect and _is_trying_suspect(worker) else sources:
            source.count_loss()
        for source in sources:
            source.move(next(self.serials), reason)
            source.home, self._unplaced[source] = worker.place if self._keeps_places else None, None
        return sources

    def separate(
        self, sources: list[SourceRecord], add_spare: Callable[[], str | None]
    ) -> list[SourceRecord]:
        """Moves half of a crashed worker's cameras that keep being interrupted to a spare worker, and returns those.

        `add_spare` starts that worker and returns its place, or None if there can be no more. It gets no other source.
        """
        for source in sources:
            source.count_interruption()
        suspects = [each for each in sources if each.interruptions >= _SUSPECT_INTERRUPTIONS]
        if not suspects or len(sources) == 1 or (place := add_spare()) is None:
            return []
        self._spare_places.add(place)
        for source in (moved := suspects[::2]):
            source.home = place
        return moved


def _is_trying_suspect(worker: WorkerHandle) -> bool:
    suspect = worker.suspect
    return (
        suspect is not None and suspect.losses > 0 and time.monotonic() < suspect.placed_at + _TRIAL_SECONDS
    )
