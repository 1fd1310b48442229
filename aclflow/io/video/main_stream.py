"""Reads the stream that `record=` names, whose packets are saved and not decoded."""

from __future__ import annotations

import math
import random
import threading
import time
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace

from ...graph.errors import GraphError, SourceError
from ...graph.protocols import ReadContext
from ...graph.values import Capture
from ...system.warning_limiter import WarningLimiter
from ..locations import Location, ReadOptions
from ..pyav import ReadCanceller
from .connection import Connection, ImageFileFound, ReadFailure
from .duplicates import DuplicateFilter
from .packet_buffer import PacketBuffer, PacketRef
from .packet_intake import PacketIntake, period_of
from .packet_source import PacketSource

FIRST_PAUSE, LONGEST_PAUSE = 0.1, 5.0
_BLIND_SECONDS = 120.0
# Waking for each packet costs more than reading it. So once it is up to date, a reader lets the socket gather a few.
_REST_SECONDS = 0.2
_CHECK_SECONDS = 2.0  # how often it makes sure of being up to date, by waiting for a packet
_STOP_SECONDS = 0.5
_LEAD_SECONDS = 1.0  # by which a file is read ahead of the frames, since its packets are out of order


class MainStream:
    """The second stream of a source, which it reads for the followers of `source`.

    A camera is read on a thread of its own, and reconnects by itself. A file is read in step with the frames.
    """

    def __init__(
        self, location: Location, options: ReadOptions, context: ReadContext, source: PacketSource
    ) -> None:
        self._location, self._context, self._source = location, context, source
        self._options = replace(options, hardware=False)
        self._duplicates, self._canceller, self._closed = (
            DuplicateFilter(),
            ReadCanceller(),
            threading.Event(),
        )
        self._deadline = math.inf

    def beside(self, captures: Generator[Capture, None, None]) -> Generator[Capture, None, None]:
        """Yields the frames of the other stream, and reads this one for as long as they last."""
        with closing(captures):
            yield from (self._beside_camera if self._location.is_camera else self._beside_file)(captures)

    def _beside_camera(self, captures: Generator[Capture, None, None]) -> Generator[Capture, None, None]:
        thread = threading.Thread(target=self._follow_camera, name="aclflow main stream", daemon=True)
        thread.start()
        try:
            self._context.on_stop(self._cancel)
            yield from captures
        finally:
            self._cancel()
            thread.join(_STOP_SECONDS)  # The read of a silent camera ends by itself, at its timeout.

    def _cancel(self) -> None:
        self._closed.set()
        self._canceller.cancel()

    def _beside_file(self, captures: Generator[Capture, None, None]) -> Generator[Capture, None, None]:
        reached = -math.inf
        try:
            with closing(self._times(live=False)) as times:
                for capture in captures:
                    if isinstance(ref := capture.metadata, PacketRef):
                        while reached < ref.buffer.origin + ref.time + _LEAD_SECONDS:
                            reached = next(times, math.inf)
                    yield capture
                selection = self._options.selection  # A thinned file goes on after its last frame.
                end = selection.end - self._source.start_time + _LEAD_SECONDS
                while (selection.fps or selection.keyframes) and reached < end:
                    reached = math.inf if self._context.stopping else next(times, math.inf)
                return
        except ReadFailure as error:
            failure = str(error)
        raise SourceError(f"cannot read {self._location.shown!r}: {failure}")

    def _follow_camera(self) -> None:
        pause, logged, limiter = FIRST_PAUSE, None, WarningLimiter()
        while not self._closed.is_set():
            began, failure, has_run = time.monotonic(), "the stream ended", False
            self._deadline = began + _BLIND_SECONDS
            try:
                with self._canceller.scope():
                    for _ in self._times(live=True):
                        self._deadline = time.monotonic() + _BLIND_SECONDS
                        has_run, logged, self._source.error = True, None, None
            except (ReadFailure, GraphError) as error:
                failure = str(error)
            except Exception as error:  # Its text may quote the address.
                failure = f"it raised {type(error).__name__}"
            if self._closed.is_set():
                return
            self._source.error = f"cannot read {self._location.shown!r}: {failure}"
            if failure != logged:
                limiter.warn(f"{self._source.error}; trying again")
            if has_run and time.monotonic() - began > pause:
                pause = FIRST_PAUSE
            self._closed.wait(pause * random.uniform(0.8, 1))
            pause, logged = min(2 * pause, LONGEST_PAUSE), failure

    def _should_give_up(self) -> bool:
        return self._closed.is_set() or self._context.stopping or time.monotonic() > self._deadline

    def _times(self, *, live: bool) -> Generator[float, None, None]:
        """Opens the stream once. It yields the time of each packet of video that it has stored."""
        connection = Connection(
            self._location,
            self._options,
            self._context,
            self._should_give_up,
            self._duplicates,
            cancels_reads=False,
        )
        with closing(connection):
            try:
                connection.open(start_time=self._source.start_time)
            except ImageFileFound:
                raise ReadFailure("it is an image, which has no packets to copy") from None
            buffer = PacketBuffer(
                connection.stream, period_of(connection.stream), connection.sound, drops=live
            )
            connection.before_closing(buffer.end)
            buffer.offer(self._source)
            may_rest = live and self._location.kind == "rtsp" and self._options.transport == "tcp"
            asked, latest, checked = math.inf, 0.0, -math.inf
            for _, ref in PacketIntake(connection, buffer, live=live, timed=True).packets(lambda: None):
                now = time.monotonic()
                # `origin` comes from when packets are read, so by that alone a backlog would seem up to date.
                if now - asked > (buffer.latest - latest) / 2 > 0:
                    checked = now
                yield buffer.origin + ref.time
                is_up_to_date = now - buffer.origin - buffer.latest < buffer.period
                if may_rest and is_up_to_date and now < checked + _CHECK_SECONDS:
                    time.sleep(_REST_SECONDS)
                asked, latest = time.monotonic(), buffer.latest
