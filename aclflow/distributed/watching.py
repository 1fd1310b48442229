"""Carries what the live page shows from the workers to the caller: pictures, events, counts and parts of files."""

from __future__ import annotations

import copy
import itertools
import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any

from ..io.saved_file import SavedFile, UnavailableFile
from ..observe.page.activity import latest_first, make_room
from ..observe.page.observed import Activity, Disk, Event, Picture
from ..observe.page.pictures import WATCHED_SECONDS
from ..observe.page.tap import Tap
from ..system.warning_limiter import WarningLimiter
from ..system.workers import Workers
from .messages import Commands, FileRequest, Report
from .records import WorkerHandle

# These are shares of one core: for pictures that a viewer wants, for those that are sent in case the worker is lost,
# and for the last ones of files. A burst of the last may use up that share of the seconds before it.
_WANTED_SHARE, _SPARE_SHARE, _LAST_SHARE = 0.1, 0.01, 0.05
_LONGEST_REST, _BURST_SECONDS = 2.0, 20.0
_SPARE_SECONDS = (
    WATCHED_SECONDS  # Any less, and one without its drawings would come between those of a viewer.
)
_UNASKED_WIDTH = 640
_ACTIVITY_SECONDS = 0.25
_FIRST_LOOK_SECONDS = 1.5  # for a worker to send a current picture, before an old one is shown


class PageSender:
    """A worker's side. The worker's lock guards it, and `wake` is called when a part of a file is ready."""

    def __init__(self, tap: Tap, wake: Callable[[], None]) -> None:
        self._tap, self._wake, self._warnings = tap, wake, WarningLimiter()
        self._encoder, self._reader = Workers("pictures"), Workers("files")
        self._encoding: Future[Mapping[str, Picture]] | None = None
        self._wanted: dict[str, int | None] = {}
        self._sent: dict[
            str, tuple[float, int | None]
        ] = {}  # when each source last had its turn, and the serial
        self._width = _UNASKED_WIDTH
        self._rested_at = self._spare_at = self._activity_at = 0.0
        self._last_at = -math.inf
        self._activity = Activity()
        self._chunks: dict[int, bytes | UnavailableFile] = {}

    @property
    def has_news(self) -> bool:
        return bool(self._chunks)

    def apply(self, commands: Commands, sources: Callable[[], Collection[str]]) -> None:
        if commands.pictures:
            self._wanted.update(commands.pictures[0])
            self._width = commands.pictures[1]
            self._encode_next(sources())
        for request in commands.files:
            self._reader.submit(self._read, request)

    def _read(self, request: FileRequest) -> None:
        try:
            self._chunks[request.number] = request.file.read(request.offset, request.size)
        except UnavailableFile as error:
            self._chunks[request.number] = error.with_traceback(None)
        self._wake()

    def _encode_next(self, sources: Collection[str]) -> None:
        """Starts on the pictures that a viewer wants, or else on the one that was sent longest ago."""
        now = time.monotonic()
        if self._encoding is not None or now < self._rested_at:
            return
        if self._wanted:
            seen, self._wanted = {name: each for name, each in self._wanted.items() if name in sources}, {}
            self._sent |= {name: (now, serial) for name, serial in seen.items()}
            self._tap.retain(sources)
            self._encoding = self._encoder.submit(self._encode_wanted, seen, self._width)
        elif sources and now > self._spare_at:
            self._sent = {name: self._sent.get(name, (-math.inf, None)) for name in sources}
            name = min(self._sent, key=lambda each: self._sent[each][0])
            if now > (sent := self._sent[name])[0] + _SPARE_SECONDS:
                self._sent[name] = now, sent[1]
                self._encoding = self._encoder.submit(self._encode_spare, name, sent[1])

    def _encode_wanted(self, seen: Mapping[str, int | None], width: int) -> Mapping[str, Picture]:
        began, spent = time.monotonic(), time.thread_time()
        pictures = self._tap.pictures(seen, width)
        self._rested_at = began + min(_LONGEST_REST, (time.thread_time() - spent) / _WANTED_SHARE)
        return pictures

    def _encode_spare(self, name: str, serial: int | None) -> Mapping[str, Picture]:
        began, spent = time.monotonic(), time.thread_time()
        pictures = self._tap.pictures({name: serial}, _UNASKED_WIDTH, is_watched=False)
        self._spare_at = began + (time.thread_time() - spent) / _SPARE_SHARE
        return pictures

    def _add_pictures(self, report: Report, encode: Callable[[], Mapping[str, Picture]]) -> None:
        try:
            pictures = encode()
        except Exception as error:
            self._warnings.warn(f"a picture cannot be shown, and the run goes on: {error}")
            return
        report.pictures = {**pictures, **report.pictures}
        self._sent |= {name: (time.monotonic(), each.serial) for name, each in pictures.items()}

    def add_last(self, report: Report, names: Collection[str], *, is_camera: bool) -> None:
        """Adds the last pictures of sources that have ended. Those of files may be left out if they come fast."""
        now, spent = time.monotonic(), time.thread_time()
        if is_camera or now > self._last_at:
            seen, width = dict.fromkeys(names), max(self._width, _UNASKED_WIDTH)
            self._add_pictures(report, lambda: self._tap.pictures(seen, width, is_watched=False))
            self._last_at = (
                max(self._last_at, now - _BURST_SECONDS) + (time.thread_time() - spent) / _LAST_SHARE
            )

    def add_activity(self, report: Report, sources: Collection[str]) -> None:
        """Adds what has changed since the last call."""
        before, now = self._activity, self._tap.activity(sources)
        known = {each.id: each for each in before.events}
        report.events += [each for each in reversed(now.events) if _has_changed(known.get(each.id), each)]
        report.counts |= {name: each for name, each in now.counts.items() if each != before.counts.get(name)}
        if now.disks != before.disks:
            report.disks = (now.disks,)
        self._activity, self._activity_at = now, time.monotonic() + _ACTIVITY_SECONDS

    def forget(self, names: Collection[str]) -> None:
        """Has the counts of any later source with one of these names sent, even if they are the same."""
        counts = {name: each for name, each in self._activity.counts.items() if name not in names}
        self._activity = self._activity._replace(counts=counts)

    def describe(self, report: Report, sources: Callable[[], Collection[str]]) -> None:
        if self._encoding and self._encoding.done():
            encoded, self._encoding = self._encoding, None
            self._add_pictures(report, encoded.result)
        if is_due := time.monotonic() > self._activity_at:
            self.add_activity(report, sources())
        if is_due or self._wanted:
            self._encode_next(sources())
        report.chunks = {number: self._chunks.pop(number) for number in list(self._chunks)}

    def close(self) -> None:
        self._encoder.close()
        self._reader.close(time.monotonic() + _LONGEST_REST)


def _has_changed(old: Event | None, new: Event) -> bool:
    """A clip that has been finished has the same path as before, in a new `SavedFile`."""
    return old is None or old != new or old.clip is not new.clip


class PageReceiver:
    """The caller's side. It keeps what a lost worker has sent. The coordinator's lock guards it."""

    def __init__(self, *, is_remote: bool) -> None:
        self._is_remote = is_remote
        self._pictures: dict[str, Picture] = {}
        self._asked_at: dict[str, float] = {}
        self._withheld_until: dict[str, float] = {}
        self._events: dict[str, Event] = {}
        self._makers: dict[str, WorkerHandle] = {}
        self._counts: dict[str, Any] = {}
        self._disks: dict[WorkerHandle, Sequence[Disk]] = {}
        self._requests: dict[int, tuple[WorkerHandle, Future[bytes]]] = {}
        self._numbers = itertools.count()

    def receive(self, worker: WorkerHandle, report: Report, is_its_own: Callable[[str], bool]) -> None:
        """Takes the report of a worker that has not been lost. `is_its_own` says whether it still has a source."""
        for name in filter(is_its_own, report.pictures):
            self._pictures[name] = report.pictures[name]
            self._withheld_until.pop(name, None)
        self._counts |= {name: report.counts[name] for name in filter(is_its_own, report.counts)}
        for event in report.events:
            for file in event.snapshot, event.clip:
                if isinstance(file, SavedFile) and self._is_remote:
                    file.node = worker.place
            self._events[event.id], self._makers[event.id] = event, worker
        if report.events:
            make_room(self._events)
            self._makers = {each: self._makers[each] for each in self._events}
        if report.disks:
            self._disks[worker] = report.disks[0]
        for number in report.chunks.keys() & self._requests.keys():
            _settle(self._requests.pop(number)[1], report.chunks[number])

    def lose(self, worker: WorkerHandle) -> None:
        """Ends the events that a worker had open, and the requests that it had not answered."""
        self._disks.pop(worker, None)
        for event in [each for each in self._events.values() if self._makers[each.id] is worker]:
            if isinstance(clip := event.clip, SavedFile) and clip.fault == "writing":
                clip = copy.copy(clip)
                clip.fault = "abandoned"
            end = max(event.start, time.time()) if event.end is None else event.end
            self._events[event.id] = event._replace(end=end, clip=clip)
        for number in [number for number, (asked, _) in self._requests.items() if asked is worker]:
            _settle(self._requests.pop(number)[1], UnavailableFile("unreachable"))

    def forget(self, name: str) -> None:
        for each in self._pictures, self._asked_at, self._withheld_until, self._counts:
            each.pop(name, None)

    def picture(self, name: str, worker: WorkerHandle | None, width: int) -> Picture | None:
        """Returns a source's picture, and asks its worker for the next.

        What was sent while nobody watched may be old, so at a first look the worker is given time to answer.
        """
        picture, now = self._pictures.get(name), time.monotonic()
        if worker is None:
            return picture
        if now > self._asked_at.get(name, -math.inf) + WATCHED_SECONDS:
            self._withheld_until[name] = now + _FIRST_LOOK_SECONDS
        self._asked_at[name] = now
        picture = None if now < self._withheld_until.get(name, 0.0) else picture
        earlier = worker.wanted_pictures[0] if worker.wanted_pictures else {}
        worker.wanted_pictures = {**earlier, name: picture.serial if picture else None}, width
        worker.is_outdated = True
        return picture

    def activity(self) -> Activity:
        disks = {
            (name := f"{worker.place}: {disk.name}"): disk._replace(name=name)
            for worker, each in self._disks.items()
            for disk in each
        }
        return Activity(latest_first(self._events.values()), dict(self._counts), sorted(disks.values()))

    def read(self, worker: WorkerHandle | None, file: SavedFile, offset: int, count: int) -> Future[bytes]:
        """Asks a worker on the file's node for a part of it."""
        answer: Future[bytes] = Future()
        if worker is None:
            _settle(answer, UnavailableFile("unreachable"))
            return answer
        self._requests = {number: each for number, each in self._requests.items() if not each[1].done()}
        self._requests[number := next(self._numbers)] = worker, answer
        worker.wanted_files.append(FileRequest(number, file, offset, count))
        worker.is_outdated = True
        worker.wake()
        return answer


def _settle(answer: Future[bytes], outcome: bytes | UnavailableFile) -> None:
    with suppress(InvalidStateError):  # The viewer has gone.
        answer.set_result(outcome) if isinstance(outcome, bytes) else answer.set_exception(outcome)
