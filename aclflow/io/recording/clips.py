"""Saves the packets round each event, source by source.

The graph only decides what each clip spans. The sink's thread copies the packets as they arrive.
"""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import av

from ...graph.errors import SinkError
from ...graph.values import Datum, FrameInfo
from ..events.sightings import ClipProgress
from ..saved_file import SavedFile
from ..video.key_frames import KeyFrames, Layout
from ..video.packet_buffer import PacketBuffer, PacketCursor, PacketRef, StoredPacket
from ..video.packet_source import PacketSource
from .series import FileSeries, create_file, report_failure
from .settings import RecordingSettings
from .sink import Order, PacketSink, Recorder, lacks_packets, recorder_of, ref_of

_ROUNDING = 1e-6
_IDLE_SECONDS = 5.0
_OVERRUN_SECONDS = 1.0  # Packets of a time come no later than this, whatever their order.
_STALL_SECONDS = 1.0
_MOST_CONNECTIONS = 4


class Clip:
    """The span of one connection that goes into a file, from the key frame at `cursor` to the time `until`.

    The graph has decided all frames up to `decided`. While the clip `is_held`, the last of them was an event. Once it
    `is_final`, `until` stays as it is. `path` is that of its file, if `reserve` has been able to make one.
    """

    def __init__(self, recorder: _ClipRecorder, cursor: PacketCursor, event: FrameInfo, at: float) -> None:
        self.buffer, self.until, self.decided = cursor.buffer, at, at
        self.is_held = self.is_final = self.is_reserved = False
        self.path: Path | None = None
        self.progress = ClipProgress()
        self._recorder, self._cursor, self._event, self._at = recorder, cursor, event, at
        self._reserving, self._reserved_format = threading.Lock(), ""
        self._waiting: list[StoredPacket] = []  # those that have been taken, and are past the limit so far
        self._latest = -math.inf
        self._series = FileSeries(
            recorder,
            self.buffer,
            self._create,
            follows_size=recorder.packets.is_separate,
            on_closed=self._on_closed,
        )

    def holds(self, buffer: PacketBuffer, until: float) -> bool:
        """Returns whether the clip is cut from this buffer, and lasts at least until the time `until`.

        If the buffer ended before that time, the clip only has to reach the buffer's last frame.
        """
        last = min(until, buffer.latest) if buffer.ended else until
        return buffer is self.buffer and last <= self.until + _ROUNDING

    def reserve(self) -> None:
        """Creates the clip's file, unless that has been tried. Any thread that may wait for the disk can call it."""
        with self._reserving:
            if self.is_reserved:
                return
            try:
                key_frames = KeyFrames(self.buffer)
                if (key_frame := self._find_start(key_frames)) is not None:
                    made = create_file(
                        self._recorder, self.buffer, key_frame, key_frames.layout(key_frame), self._event
                    )
                    self.path, self._reserved_format = made
                    self.progress.file = SavedFile(self.path)
            except (av.FFmpegError, SinkError) as error:
                report_failure(self._recorder, self.buffer, error)
            self.is_reserved = True

    def _find_start(self, key_frames: KeyFrames) -> StoredPacket | None:
        """Returns the first key frame. The lead-in is cut short where the video's layout changes within it."""
        found, ahead = None, self._cursor.copy()
        while (packets := ahead.take()) and (found is None or packets[0].time <= self._at + _ROUNDING):
            if (first := packets[0]).key and (found is None or key_frames.differs(first)):
                if found is not None:
                    self._cursor.skip_to(first.time)
                found = first
                key_frames.layout(first)
        return found

    def _create(self, key_frame: StoredPacket, layout: Layout) -> tuple[Path, str]:
        format, self._reserved_format = self._reserved_format, ""
        if not format or self.path is None:
            self.path, format = create_file(self._recorder, self.buffer, key_frame, layout, self._event)
        return self.path, format

    def _on_closed(self, path: Path) -> None:
        """A clip that goes on in further files, as after a full disk, is known by its first."""
        if self.progress.file is None or self.progress.file.fault is not None:
            self.progress.file = SavedFile.finished(path)

    def write(self, limit: float, *, is_last: bool) -> bool:
        """Writes the packets up to the time `limit`, and returns whether the clip is finished.

        If this limit `is_last`, that is so once the packets have passed it.
        """
        self.reserve()
        cursor, has_ended = self._cursor, self.buffer.ended
        self._pass_on(limit)
        while self._latest <= limit + _OVERRUN_SECONDS and (packets := cursor.take()):
            if cursor.lost:
                self._waiting.clear()
                if self._latest < limit:
                    self._series.on_gap(cursor.lost)
                cursor.lost = 0
            self._waiting += packets
            self._latest = max((each.time for each in packets if not each.is_sound), default=self._latest)
            self._pass_on(limit)
        if is_last and (has_ended or self._latest > limit + _OVERRUN_SECONDS):
            self.finish()
            return True
        self._series.save()
        return False

    def _pass_on(self, limit: float) -> None:
        """Gives the series the sound up to `limit`, and the video that is needed to show the frames up to it."""
        waiting, limit = self._waiting, limit + _ROUNDING
        last = next((p.number for p in reversed(waiting) if p.time <= limit and not p.is_sound), -1)
        wanted, self._waiting = list[StoredPacket](), []
        for packet in waiting:
            is_due = packet.time < limit + self.buffer.period if packet.is_sound else packet.number <= last
            (wanted if is_due else self._waiting).append(packet)
        if wanted:
            self._series.add(wanted)

    def finish(self) -> None:
        self._series.finish()
        if self._reserved_format and self.path is not None:  # Nothing was written to it.
            with suppress(OSError):
                self.path.unlink()
        if self.progress.file is not None and self.progress.file.fault == "writing":
            self.progress.file = None
        self.progress.is_finished = True


class _ClipRecorder(Recorder):
    """Decides the clips of one source, and writes them.

    `_start` is a cursor at the key frame where a clip would begin now. A frame's time is carried over to the
    stream of `record=` by the `origin` of each one's buffer.
    """

    sink: ClipSink

    def __init__(self, sink: ClipSink, name: str, packets: PacketSource) -> None:
        super().__init__(sink, name, packets)
        self._connections: deque[PacketCursor] = deque(maxlen=_MOST_CONNECTIONS)
        self._start: PacketCursor | None = None
        self._clips: deque[Clip] = deque()
        self._timed_out: Clip | None = None  # a clip that was ended because no more frames were expected
        self._deciding, self._decided_at = threading.Lock(), 0.0
        self._buffer: PacketBuffer | None = None  # of the last frame, as are the next three
        self._size, self._time, self._index = (0, 0), 0.0, -1
        self._was_event = self._is_within_event = False
        self._until = -math.inf  # on the clock of `_buffer`

    def _connect(self, cursor: PacketCursor) -> None:
        with self._deciding:
            self._connections.append(cursor)

    @property
    def is_idle(self) -> bool:
        return not self._clips

    @property
    def _open_clip(self) -> Clip | None:
        return next((clip for clip in list(self._clips)[-1:] if not clip.is_final), None)

    def _end_clip(self) -> None:
        if clip := self._open_clip:
            clip.is_final = True

    def decide(self, frame: FrameInfo, ref: PacketRef | None, trigger: object) -> Clip | None:
        """Takes a frame's trigger, which is None if it is no event. Returns the clip that holds the frame, if any.

        `ref` is None if the video has no frame near this one.
        """
        with self._deciding:
            if ref is not None and (ref.buffer is not self._buffer or ref.picture_size != self._size):
                self._restart(ref)
            if (buffer := self._buffer) is None:
                return None
            now, before = self._time if ref is None else ref.time, self.sink.before
            # The graph has not seen the frames in between, so an event on either side of them takes them in.
            has_gap = buffer.drops and (frame.index > self._index + 1 or now - self._time > _STALL_SECONDS)
            state = trigger.get("state") if isinstance(trigger, Mapping) and "id" in trigger else None
            is_event = self._is_within_event if trigger is None else state != "end"
            since = min(self._time, now) if has_gap and is_event else now
            if self._was_event and (is_event or has_gap or state == "end"):
                self._until = max(self._until, now)
            if since - before > self._until + _ROUNDING:  # Until then, another event's lead-in would overlap.
                self._end_clip()
            if state is not None and isinstance(trigger, Mapping):
                self._is_within_event = state == "start"
                if state == "end" and self._was_event:
                    ago = max(0.0, frame.time - trigger["end"])  # The system clock may have been set back.
                    self._until = max(self._until, now - ago + self.sink.after)
            elif trigger is not None:
                self._until = max(self._until, now + self.sink.after)
            if is_event:
                self._until = max(self._until, now)
            self._time, self._index, self._was_event = now, frame.index, is_event
            self._decided_at = time.monotonic()
            return self._follow(frame, buffer, since - before, now)

    def _restart(self, ref: PacketRef) -> None:
        """Takes the first frame of a connection, or of a size."""
        old, is_resized = self._buffer, ref.buffer is self._buffer
        self._buffer, self._size, self._timed_out = ref.buffer, ref.picture_size, None
        if self.packets.is_separate:
            if old is not None and not is_resized:  # The recorded stream goes on, and so does its clip.
                self._until += old.origin - ref.buffer.origin
                self._time = ref.time
                self._was_event &= self._is_within_event or ref.time <= self._until
            return
        if is_resized and (clip := self._open_clip):
            clip.until = min(clip.until, ref.time - 2 * _ROUNDING)
        self._end_clip()
        self._until, self._was_event = -math.inf, False
        self._start = next((each for each in self._connections if each.buffer is ref.buffer), None)
        while self._start is not None and self._connections.popleft() is not self._start:
            pass
        self._start, self._time = self._start or ref.cursor(), 0.0 if self._start else ref.time

    def _follow(self, frame: FrameInfo, buffer: PacketBuffer, first: float, now: float) -> Clip | None:
        """Starts or extends the clip, given the time from which a new one is wanted, and the frame's."""
        while self.packets.is_separate and self._connections:
            recorded = self._connections[0].buffer
            has_begun = recorded.has_key_frame and (
                self._start is None or recorded.origin <= buffer.origin + now
            )
            if not (has_begun or (recorded.ended and not recorded.has_key_frame)):
                break
            if (cursor := self._connections.popleft()).buffer.has_key_frame:
                self._end_clip()
                self._start = cursor
        if (start := self._start) is None:
            return None
        shift = 0.0 if start.buffer is buffer else buffer.origin - start.buffer.origin
        clip, is_wanted = self._open_clip, now <= self._until + _ROUNDING
        is_down = start.buffer.ended and now + shift > start.buffer.latest + _OVERRUN_SECONDS
        if clip is None and is_wanted and start.buffer.has_key_frame and not is_down:
            if (saved := self._timed_out) and saved.holds(start.buffer, self._until + shift):
                return saved  # The graph had only stalled, and a new clip would repeat this one.
            if first >= now - self.sink.before:
                start.skip_to(first + shift + _ROUNDING)
            event = FrameInfo(frame.source, frame.index, frame.time, None, frame.epoch, False)
            self._clips.append(clip := Clip(self, start.copy(), event, now + shift))
            self.sink.keep(self)
        start.skip_to(now - self.sink.before + shift + _ROUNDING)
        if clip is not None:
            clip.until, clip.decided, clip.is_held = self._until + shift, now + shift, self._was_event
            clip.is_final = is_down
        return clip if is_wanted and not is_down else None

    def release(self) -> None:
        with self._deciding:
            if self._buffer is None or self._buffer.ended:  # Otherwise a new source has taken the name.
                self._end_clip()
                self.is_released = True
            if self._buffer is not None and self._buffer.ended:
                self._start = self._timed_out = None
                self._connections.clear()

    def _write(self, *, is_closing: bool) -> None:
        with self._deciding:
            frames, idle = self._buffer, time.monotonic() - self._decided_at
            is_disconnected = frames is not None and frames.drops and frames.ended
            clip, is_blind = self._open_clip, is_disconnected and self.packets.is_separate
            # A camera's clip goes on while the graph is stalled within an event.
            if clip and clip.is_held and clip.buffer.drops and idle > _STALL_SECONDS and not is_blind:
                clip.until = max(clip.until, clip.buffer.latest)
            if is_closing or (is_disconnected and idle > _IDLE_SECONDS + self._seconds_left(clip)):
                self._timed_out = clip or self._timed_out
                self._end_clip()
            work = [
                (
                    each,
                    each.until if each.is_final or each.buffer.drops else min(each.until, each.decided),
                    each.is_final,
                )
                for each in self._clips
            ]
        for each, limit, is_final in work:
            is_finished = each.write(limit, is_last=is_final)
            if is_closing and not is_finished:
                each.finish()
            if is_finished or is_closing:
                with self._deciding:
                    self._clips.remove(each)

    def _seconds_left(self, clip: Clip | None) -> float:
        return 0.0 if clip is None or clip.buffer.ended else clip.until - clip.decided


class ClipSink(PacketSink[_ClipRecorder]):
    """The sink of `write_clips`, whose clips hold `before` and `after` seconds on each side of an event."""

    def __init__(self, settings: RecordingSettings, before: float, after: float) -> None:
        self.before, self.after = before, after
        super().__init__(settings)

    def _new_recorder(self, name: str, packets: PacketSource) -> _ClipRecorder:
        return _ClipRecorder(self, name, packets)


class ClipPlanner:
    """Gives the sink an `Order` for each of one source's frames that a clip holds. It never waits."""

    def __init__(self, settings: RecordingSettings) -> None:
        self._settings = settings
        self._recorder: _ClipRecorder | None = None

    def __call__(self, frame: FrameInfo, trigger: object) -> Datum | None:
        if (ref := ref_of(frame, self._settings)) is not None:
            self._recorder = recorder_of(ref, self._settings)
            if self._recorder is None:
                return Datum(lacks_packets(frame))
        if (recorder := self._recorder) is None:
            return None
        if recorder.failure is not None:
            return Datum(Order(recorder.failure))
        clip = recorder.decide(frame, ref if isinstance(ref, PacketRef) else None, trigger)
        return None if clip is None else Datum(Order(None, recorder, clip, trigger))
