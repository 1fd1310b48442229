"""Reads a video file to its end, or a camera for ever."""

from __future__ import annotations

import math
import random
import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from operator import itemgetter
from typing import TypeAlias

import av

from ...graph.cadence import Cadence
from ...graph.errors import DeviceError, GraphError, SourceError
from ...graph.protocols import Progress, ReadContext
from ...graph.values import Capture
from ...system.warning_limiter import WarningLimiter
from ..images.stills import timed_pictures
from ..locations import Location, ReadOptions
from ..pyav import ReadCanceller
from ..selection import Selection, TimeGrid, no_span
from .connection import Connection, ImageFileFound, ReadFailure
from .decoding import Decoded, Decoder
from .duplicates import DuplicateFilter
from .main_stream import FIRST_PAUSE, LONGEST_PAUSE, MainStream
from .packet_source import PacketSource
from .pictures import PictureCopier
from .playout import Playout
from .seeking import start_time_of
from .timing import FrameClock, without_strays

_BLIND_SECONDS = (
    120.0  # the longest wait for a picture, which is far longer than any camera's for a key frame
)
_SAME_TIME = 1e-6
_EMPTY = "it has no frame between start and end"
_Stamped: TypeAlias = Iterator[tuple[Decoded, float | None]]


class _Refused(Exception):
    """The hardware decoder has refused a file, whose first frame FFmpeg has decoded in software instead."""


class _NotResumed(Exception):
    """Seeking has not found the frame that was delivered last, so the frames must be counted from the start."""


class VideoReader:
    """Gives the frames of one `video` source, over as many connections as it takes.

    The generator of a local file may be resumed on any thread. That of an address must stay on one.
    Sinks record the packets of `record`, if it is given, in place of those that are decoded.
    """

    def __init__(
        self, location: Location, options: ReadOptions, context: ReadContext, record: Location | None = None
    ) -> None:
        self._record, self._source = record, PacketSource(options.selection, is_separate=record is not None)
        self._location, self._options, self._context = location, options, context
        self._copier, self._clock = PictureCopier(context), FrameClock()
        self._is_finite = not location.is_camera
        self._frame_count, self._image_time = 0, 0.0
        self._logged_failure: str | None = None
        self._warnings, self._duplicates, self._canceller = (
            WarningLimiter(),
            DuplicateFilter(),
            ReadCanceller(),
        )
        # Sound, or packets that do not decode, keep a connection from ever being silent.
        self._interval = 1 / (options.selection.fps or math.inf)
        self._picture_timeout = max(_BLIND_SECONDS, 2 * (options.timeout or 0), 2 * self._interval)
        self._is_empty = False  # whether the last connection was sound, but had no frame in the selection
        can_seek = location.kind in ("file", "http") and not options.reconnect
        self._progress = context.progress if can_seek else None
        self._picture_deadline, self._picture_is_overdue = math.inf, False

    @property
    def _is_live(self) -> bool:
        return not self._is_finite if self._options.live is None else self._options.live

    @property
    def _reconnects(self) -> bool:
        """Whether the source is opened again when it ends. A live file is not, unless it is told to be."""
        usual = self._is_live and (not self._is_finite or self._location.kind == "pipe")
        wanted = usual if self._options.reconnect is None else self._options.reconnect
        return wanted and self._location.can_reopen

    def read(self) -> Generator[Capture, None, None]:
        """Yields the frames. Raises a `SourceError` if the source fails and is not to reconnect."""
        if self._context.keeps_packets:
            self._context.offer_packets(self._source)
        if self._record is None or not self._source.followers:
            return self._read()
        return MainStream(self._record, self._options, self._context, self._source).beside(self._read())

    def _read(self) -> Generator[Capture, None, None]:
        pause, is_local = FIRST_PAUSE, self._location.is_local
        if not is_local:
            self._context.on_stop(self._canceller.cancel)
        while True:
            began, before, failure = time.monotonic(), self._frame_count, None
            try:
                with nullcontext() if is_local else self._canceller.scope(), self._connect() as frames:
                    yield from frames
            except ImageFileFound as image:
                yield from self._options.selection.of_pictures(self._read_image(image.data))
            except _NotResumed:
                self._progress, self._clock = None, FrameClock()
                continue
            except _Refused:  # Opened again, it gets the threads that a hardware decoder has no use for.
                self._give_up_hardware()
                continue
            except DeviceError as error:
                self._give_up_hardware()
                self._warnings.warn(f"{self._location.shown!r} is no longer decoded in hardware: {error}")
                # A frame is counted before its picture is copied, so the one that failed has been counted too.
                if self._frame_count <= before + 1 and self._location.kind != "pipe":
                    self._frame_count = before
                    continue
                failure = str(error)
            except ReadFailure as error:
                overdue = self._picture_is_overdue
                failure = f"it gave no picture for {self._picture_timeout:g} s" if overdue else str(error)
            if self._context.stopping:
                return
            if not self._reconnects:
                if failure is None:
                    return
                after = f", after {self._frame_count:,} frames" if self._frame_count else ""
                raise SourceError(f"cannot read {self._location.shown!r}: {failure}{after}")
            if self._frame_count > before and (failure is None or time.monotonic() - began > pause):
                pause = FIRST_PAUSE
            if failure is not None:
                self._report_disconnect(failure)
                # Cameras that went down together should not all come back at once.
                self._context.sleep(pause * random.uniform(0.8, 1))
                pause = min(2 * pause, LONGEST_PAUSE)
            if self._context.stopping:
                return

    def _give_up_hardware(self) -> None:
        self._options, self._context.decoder.hardware = replace(self._options, hardware=False), "failed"

    def _check_refusal(self, frame: av.VideoFrame) -> None:
        """Reports it if the first frame of a connection came from software, although hardware was to decode it."""
        use, hardware = self._context.decoder, self._copier.hardware
        if use.hardware == "used" and hardware and hardware.has_refused(frame):
            use.hardware = "failed"
            self._warnings.warn(
                f"the hardware decoder refuses {self._location.shown!r}, so software decodes it"
            )
            if self._location.kind == "file":
                raise _Refused

    def _report_disconnect(self, failure: str) -> None:
        self._context.report("reconnecting", failure)
        if failure != self._logged_failure:
            self._warnings.warn(f"cannot read {self._location.shown!r}: {failure}; trying again")
        self._logged_failure = failure

    def _should_give_up(self) -> bool:
        self._picture_is_overdue |= time.monotonic() > self._picture_deadline
        return self._picture_is_overdue or self._context.stopping

    def _read_image(self, data: bytes) -> Iterator[Capture]:
        self._is_finite, is_repeat = True, self._frame_count > 0
        self._context.set_live(self._is_live)
        for picture, seconds in timed_pictures(self._location.shown, data, self._context, self._options):
            yield Capture({"": picture}, round(self._image_time, 9), discontinuity=is_repeat)
            self._frame_count += 1
            self._image_time, is_repeat = self._image_time + seconds, False

    @contextmanager
    def _connect(self) -> Iterator[Iterator[Capture]]:
        """Opens the source once and gives its frames. Raises `ReadFailure` unless it ends as a whole file does."""
        location, context, before = self._location, self._context, self._frame_count
        # Opening an HTTP address includes the wait for its first picture.
        self._picture_deadline = (
            time.monotonic() + self._picture_timeout if location.kind == "http" else math.inf
        )
        self._picture_is_overdue = False
        options, selection, progress = self._options, self._options.selection, self._progress
        if progress is not None:
            options = replace(options, selection=replace(selection, start=progress.last_time))
        connection = Connection(location, options, context, self._should_give_up, self._duplicates)
        with closing(connection):
            connection.open()
            self._update_liveness(connection)
            self._source.start_time = start_time_of(connection.stream)
            self._copier.hardware = connection.hardware
            # A file that is only played as if live keeps its own times.
            is_real_time = self._is_live and not (self._is_finite and location.kind != "pipe")
            if is_real_time and selection.is_cut:
                raise GraphError(no_span(location.shown))
            if is_real_time and progress is not None:
                raise _NotResumed
            grid = selection.grid(progress and progress.first_time)
            decoder = Decoder(
                connection,
                context,
                self._source,
                grid,
                live=is_real_time,
                drops=self._is_live,
                is_cut=selection.is_cut,
            )
            if self._is_finite and not self._reconnects:
                self._report_length(connection, decoder.period)
            self._picture_deadline = math.inf
            yield (self._live_frames if is_real_time else self._recorded_frames)(connection, decoder, grid)
        if is_real_time and (not self._is_finite or self._reconnects):
            raise ReadFailure("the stream ended")
        if self._frame_count == before and progress is None:
            if not self._is_empty:
                raise ReadFailure("no frame of it could be decoded")
            if self._reconnects:
                raise ReadFailure(_EMPTY)
            self._warnings.warn(f"{location.shown!r} gives nothing: {_EMPTY}")

    def _update_liveness(self, connection: Connection) -> None:
        """Takes the server's answer as to whether an address is a file, until the first frame has been read."""
        if self._frame_count and not self._is_finite and connection.is_finite and connection.is_segmented:
            raise ReadFailure("the stream ended")  # Its playlist is now a recording of what has been read.
        if not self._frame_count and self._is_finite != connection.is_finite:
            self._is_finite = connection.is_finite
            self._context.set_live(self._is_live)

    def _report_length(self, connection: Connection, period: float) -> None:
        stream = connection.stream  # Its own duration comes first, since sound may go on for longer.
        own = float((stream.duration or 0) * (stream.time_base or 0))
        seconds = own or (connection.container.duration or 0) / av.time_base
        expected: int | None = connection.frame_count or round(seconds / period)
        if not (selection := self._options.selection).is_everything:
            expected = selection.expected(start_time_of(stream), seconds, expected or 0)
        if expected:
            self._context.expect(expected)

    def _recorded_frames(
        self, connection: Connection, decoder: Decoder, grid: TimeGrid | None
    ) -> Iterator[Capture]:
        """Yields the frames of a file or a pipe at once, with their own times."""
        copy, time_of, stream, period = self._copier.copy, self._clock.time, connection.stream, decoder.period
        is_reconnect, before, mark = self._frame_count > 0, self._frame_count, self._options.selection.mark
        self._clock.restart()
        stamped = without_strays(decoder.frames(), itemgetter(1), period)
        if not connection.selection.is_everything:
            stamped = self._selected(stamped, connection.selection, decoder, grid)
        if self._progress is not None:
            stamped = self._resumed(stamped, self._progress)
        for (frame, _, ref), stamp in stamped:
            if self._frame_count == before:
                self._check_refusal(frame)
            self._frame_count, self._logged_failure = self._frame_count + 1, None
            yield Capture(
                {"": copy(frame, stream)},
                time_of(stamp, period),
                discontinuity=is_reconnect,
                metadata=ref or mark,
            )
            is_reconnect = False

    def _selected(
        self, stamped: _Stamped, selection: Selection, decoder: Decoder, grid: TimeGrid | None
    ) -> _Stamped:
        """Yields the chosen frames, each with the time that it has in the whole file."""
        clock, takes_all_kinds, has_decoded = FrameClock(), decoder.skips or not selection.keyframes, False
        for decoded, stamp in stamped:
            seconds, has_decoded = clock.time(stamp, decoder.period), True
            if selection.is_past(seconds):
                break
            is_candidate = selection.holds(seconds) and (takes_all_kinds or decoded[0].key_frame)
            if is_candidate and (grid is None or grid.passes(seconds)):
                yield decoded, seconds
        self._is_empty = selection.is_cut and (
            not decoder.has_wanted_frames if decoder.skips else has_decoded
        )

    def _resumed(self, stamped: _Stamped, progress: Progress) -> _Stamped:
        """Leaves out the first frame, which must be the last that another worker delivered."""
        _, seconds = next(stamped, (None, None))
        if seconds is None or abs(seconds - progress.last_time) > _SAME_TIME:
            raise _NotResumed
        self._context.report_resumed()
        yield from stamped

    def _live_frames(
        self, connection: Connection, decoder: Decoder, grid: TimeGrid | None
    ) -> Iterator[Capture]:
        """Yields the frames of a live source as each is due, with times on the live clock."""
        copy, stream, is_segmented = self._copier.copy, connection.stream, connection.is_segmented
        playout = Playout(self._context, max(decoder.period, self._interval), segmented=is_segmented)
        is_watched = self._reconnects and not self._location.is_local
        timeout, is_reconnect = self._picture_timeout if is_watched else math.inf, self._frame_count > 0
        self._picture_deadline = time.monotonic() + timeout
        if self._interval or self._options.selection.keyframes:
            use = self._context.decoder
            use.longest_gap, use.packets = self._picture_timeout, Cadence()
        before = self._frame_count
        for frame, stamp, ref in decoder.frames():
            if grid is not None and stamp is not None and not grid.passes(stamp):
                continue
            if self._frame_count == before:
                self._check_refusal(frame)
            self._frame_count, self._logged_failure = self._frame_count + 1, None
            self._picture_deadline = math.inf  # Packets are read meanwhile, however long the graph takes.
            yield Capture(
                {"": copy(frame, stream)}, playout.release(stamp), discontinuity=is_reconnect, metadata=ref
            )
            if is_segmented and self._frame_count == 1:
                self._context.wait_for_warm_up()  # Unlike a camera, a playlist keeps its frames meanwhile.
            self._picture_deadline, is_reconnect = time.monotonic() + timeout, False
