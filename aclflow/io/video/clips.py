"""Saves the packets round each event, source by source."""

from __future__ import annotations

import itertools
import logging
import math
import time
from collections import deque
from contextlib import ExitStack
from dataclasses import dataclass

from ...graph.errors import SinkError
from ...graph.protocols import Sink
from ...graph.values import FrameInfo
from ..naming import PathPattern
from . import packet_buffer as tape
from .clip_file import CopiedClip, check_fits, open_clip
from .encoded_clip import EncodedClip
from .packet_buffer import Coded, PacketRef

_log = logging.getLogger("aclflow")
_ROUNDING = 1e-6
_IDLE_SECONDS = 5.0


@dataclass(frozen=True)
class ClipRule:
    path: PathPattern
    format: str
    before: float
    after: float


class _Recorder:
    """Follows one tape at one size. `_backlog` reaches back to the lead-in's key frame; its tail is `_unwritten`."""

    def __init__(self, rule: ClipRule, place: PacketRef) -> None:
        self.place, self.next, self.seen_at = place, place.segment.first, time.monotonic()
        self._rule = rule
        self._backlog: deque[Coded] = deque()
        self._keys: deque[float] = deque()
        self._bytes = self._unwritten = 0
        self._file: CopiedClip | EncodedClip | None = None
        self._due: FrameInfo | None = None  # an event that has no file yet, for want of a key frame
        self._until = -math.inf
        self._last_was_event = False

    def advance(self, place: PacketRef, event: FrameInfo | None) -> None:
        self.seen_at = time.monotonic()
        self.read(self.place, place.number + 1)
        self.read(place, place.number + 1)  # where the tape was cut, the old place does not lead to the new
        self.place, now = place, place.time
        if event is not None and self._last_was_event:  # One event goes on, however short its span is.
            self._until = max(self._until, now)
        self._last_was_event = event is not None
        # The file stays open for as long as the lead-in of another event would overlap it.
        if now - self._rule.before > self._until + _ROUNDING:
            self.close()
        self._write()
        while len(self._keys) > 1 and self._keys[1] <= now - self._rule.before + _ROUNDING:
            self._drop_oldest()
        if event is not None:
            self._until = max(self._until, now + self._rule.after)
            self._due = None if self._file else self._due or event
        if self._due is not None and self._keys:
            if not self._backlog[0].key:
                self._drop_oldest()
            rule, self._unwritten = self._rule, len(self._backlog)
            path, self._due = rule.path.create(self._due), None
            number = self.next - len(self._backlog)
            self._file = open_clip(path, rule.format, place.tape, self._backlog, number, place.size)
        self._write()

    def read(self, place: PacketRef, end: float) -> None:
        """Takes the packets before number `end`, those of dropped frames included."""
        for number, coded in itertools.takewhile(lambda each: each[0] < end, place.onward(self.next)):
            if number > self.next:
                _log.warning("clips miss some seconds of video: the run fell too far behind its camera")
                self.close()
                while self._backlog:
                    self._drop_oldest()
            self.next = number + 1
            if coded.key:
                self._keys.append(coded.time)
            if self._keys or self._file:
                self._backlog.append(coded)
                self._bytes += coded.size
                self._unwritten += 1
            if self._bytes > tape.MAX_BYTES:
                self._write()
                self._drop_oldest()

    def _drop_oldest(self) -> None:
        """Up to the next key frame. A clip cannot go on without packets that it has not had."""
        if self._backlog[0].key:
            self._keys.popleft()
        self._bytes -= self._backlog.popleft().size
        while self._backlog and not self._backlog[0].key:
            self._bytes -= self._backlog.popleft().size
        if self._unwritten > len(self._backlog):
            self._unwritten = 0
            self.close()

    def _write(self) -> None:
        if self._file is None:
            return
        waiting = list(itertools.islice(reversed(self._backlog), self._unwritten))
        wanted = list(itertools.dropwhile(lambda coded: coded.time > self._until + _ROUNDING, waiting))
        self._unwritten -= len(wanted)
        for coded in reversed(wanted):
            self._file.write(coded)

    def save(self) -> None:
        if self._file is not None:
            self._file.save()

    def close(self) -> None:
        try:
            self._write()
        finally:
            file, self._file, self._due = self._file, None, None
            if file is not None:
                file.close()


class ClipWriter(Sink):
    """Its second value is the trigger, which is None on frames that are no event."""

    def __init__(self, rule: ClipRule, position: int) -> None:
        """`position` is that of the video among the streams of a `sync`."""
        self._position = position
        rule.path.check_folder()
        self._rule, self._swept_at = rule, time.monotonic()
        self._recorders: dict[str, _Recorder] = {}

    def write(self, info: FrameInfo, *_: object) -> None:
        values = info.inputs
        place, old = info.metadata, self._recorders.get(info.source)
        if info.synced_metadata and (place := info.synced_metadata[self._position]) is None:
            if old is None:
                return
            place = old.place  # the video has no frame near this one
        if not isinstance(place, PacketRef):
            raise SinkError(
                f"{info.source!r} has no packets to copy; give n.video of a video file or a camera, "
                "or use write_video"
            )
        if old is None or old.place.tape is not place.tape or old.place.size != place.size:
            resized = old is not None and old.place.tape is place.tape
            if old is not None:
                old.read(old.place, place.segment.first if resized else math.inf)
                old.close()
            check_fits(place.tape, self._rule.path.path, self._rule.format)
            self._recorders[info.source] = _Recorder(
                self._rule, place if resized else place.tape.rewound(place)
            )
        self._recorders[info.source].advance(place, info if values[1] else None)
        self._sweep()

    def _sweep(self) -> None:
        """Finishes the clips of cameras that have gone, without waiting for their return."""
        if (now := time.monotonic()) - self._swept_at > 1:
            self._swept_at = now
            for source, recorder in list(self._recorders.items()):
                if recorder.place.tape.ended and now - recorder.seen_at > _IDLE_SECONDS:
                    self.end_source(source)

    def save(self) -> None:
        for recorder in self._recorders.values():
            recorder.save()

    def end_source(self, source: str) -> None:
        if (recorder := self._recorders.pop(source, None)) is not None:
            recorder.close()

    def close(self) -> None:
        with ExitStack() as stack:
            for recorder in self._recorders.values():
                stack.callback(recorder.close)
