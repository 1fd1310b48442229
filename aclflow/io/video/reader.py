"""Reads a video file to its end, or a camera for ever."""

from __future__ import annotations

import math
import random
import time
from collections.abc import Generator, Iterator
from contextlib import closing

import av

from ...graph.errors import SourceError
from ...graph.protocols import ReadContext
from ...graph.values import Capture
from ...system.warning_limiter import WarningLimiter
from ..images.stills import timed_pictures
from ..locations import Location, Reading
from .connection import Broken, Connection, HoldsImage
from .decoding import Decoder
from .pictures import VideoPictures
from .playout import Playout
from .repeats import Repeats
from .timing import FrameClock, without_strays

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0
_BLIND_SECONDS = 120.0  # far longer than any camera's wait for a key frame
_running: set[VideoReader] = set()


class VideoReader:
    """Gives the frames of one `video` source, over as many connections as it takes."""

    def __init__(self, location: Location, reading: Reading, context: ReadContext) -> None:
        self._location, self._reading, self._context = location, reading, context
        self._pictures, self._clock = VideoPictures(context), FrameClock()
        self._finite = not location.is_camera
        self._frames, self._image_time = 0, 0.0
        self._failure: str | None = None
        self._warnings, self._repeats = WarningLimiter(), Repeats()
        # Sound, or packets that do not decode, keep a connection from ever being silent.
        self._patience = max(_BLIND_SECONDS, 2 * (reading.timeout or 0))
        self._picture_due, self._blind = math.inf, False

    @property
    def _live(self) -> bool:
        return not self._finite if self._reading.live is None else self._reading.live

    @property
    def _reconnects(self) -> bool:
        """A live file still ends, unless it is told to reconnect."""
        usual = self._live and (not self._finite or self._location.kind == "pipe")
        wanted = usual if self._reading.reconnect is None else self._reading.reconnect
        return wanted and self._location.can_reopen

    def read(self) -> Generator[Capture, None, None]:
        _running.add(self)
        try:
            yield from self._keep_reading()
        finally:
            _running.discard(self)

    def _keep_reading(self) -> Iterator[Capture]:
        pause = _FIRST_PAUSE
        while True:
            began, before, failure = time.monotonic(), self._frames, None
            try:
                yield from self._read_once()
            except HoldsImage as image:
                yield from self._read_image(image.data)
            except Broken as error:
                failure = f"it gave no picture for {self._patience:g} s" if self._blind else str(error)
            if self._context.stopping:
                return
            if not self._reconnects:
                if failure is None:
                    return
                after = f", after {self._frames:,} frames" if self._frames else ""
                raise SourceError(f"cannot read {self._location.shown!r}: {failure}{after}")
            if self._frames > before and (failure is None or time.monotonic() - began > pause):
                pause = _FIRST_PAUSE
            if failure is not None:
                self._note(failure)
                # Cameras that went down together should not all come back at once.
                self._context.sleep(pause * random.uniform(0.8, 1))
                pause = min(2 * pause, _LONGEST_PAUSE)
            if self._context.stopping:
                return

    def _note(self, failure: str) -> None:
        self._context.report("reconnecting", failure)
        if failure != self._failure:
            self._warnings.warn(f"cannot read {self._location.shown!r}: {failure}; trying again")
        self._failure = failure

    def _gives_up(self) -> bool:
        self._blind |= time.monotonic() > self._picture_due
        return self._blind or self._context.stopping

    def _read_image(self, data: bytes) -> Iterator[Capture]:
        self._finite, again = True, self._frames > 0
        self._context.set_live(self._live)
        for picture, seconds in timed_pictures(self._location.shown, data, self._context, self._reading):
            yield Capture({"": picture}, round(self._image_time, 9), discontinuity=again)
            self._frames, self._image_time, again = self._frames + 1, self._image_time + seconds, False

    def _read_once(self) -> Iterator[Capture]:
        context, before = self._context, self._frames
        # Opening an HTTP address includes the wait for its first picture.
        self._picture_due = time.monotonic() + self._patience if self._location.kind == "http" else math.inf
        self._blind = False
        connection = Connection(self._location, self._reading, context, self._gives_up, self._repeats)
        with closing(connection):
            connection.open()
            if self._frames and not self._finite and connection.is_finite and connection.is_segmented:
                raise Broken("the stream ended")  # its playlist is now a recording of what has been read
            if not self._frames and self._finite != connection.is_finite:
                self._finite = connection.is_finite
                context.set_live(self._live)
            # A file that is only played as if live keeps its own times.
            arriving = self._live and not (self._finite and self._location.kind != "pipe")
            decoder = Decoder(
                connection,
                live=arriving,
                drops=self._live,
                videos=len(_running),
                on_damage=context.count_damaged,
            )
            if self._finite and not self._reconnects:
                stream = connection.stream  # Its own duration comes first, since sound may go on for longer.
                own = float((stream.duration or 0) * (stream.time_base or 0))
                seconds = own or (connection.container.duration or 0) / av.time_base
                if expected := connection.frame_count or round(seconds / decoder.period):
                    context.expect(expected)
            self._clock.restart()
            playout = Playout(context, decoder.period, segmented=connection.is_segmented)
            watched = arriving and self._reconnects and self._location.kind not in ("pipe", "device")
            patience = self._patience if watched else math.inf
            self._picture_due = time.monotonic() + patience
            stamped = (
                ((each, each.stamp) for each in decoder.frames())
                if arriving
                else without_strays(decoder.frames(), lambda each: each.stamp, decoder.period)
            )
            for (frame, _, place), stamp in stamped:
                first = self._frames == before
                self._frames, self._failure = self._frames + 1, None
                yield Capture(
                    {"": self._pictures.take(frame, connection.stream)},
                    playout.release(stamp) if arriving else self._clock.time(stamp, decoder.period),
                    discontinuity=first and before > 0,
                    metadata=place,
                )
                if arriving and connection.is_segmented and self._frames == 1:
                    context.wait_for_warm_up()  # unlike a camera, a playlist keeps its frames meanwhile
                self._picture_due = time.monotonic() + patience
        if arriving and (not self._finite or self._reconnects):
            raise Broken("the stream ended")
        if self._frames == before:
            raise Broken("no frame of it could be decoded")
