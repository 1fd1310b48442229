"""Writes the packets of one connection to a series of files, each of which begins at a key frame."""

from __future__ import annotations

import math
import shutil
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import av

from ...graph.errors import SinkError, SourceError
from ...graph.values import FrameInfo
from ...system.cores import usable_cores
from ..files import source_failure
from ..naming import PathPattern
from ..video.clip_file import CopiedClip, fits, open_clip
from ..video.encoded_clip import EncodedClip
from ..video.key_frames import KeyFrames, Layout
from ..video.packet_buffer import PacketBuffer, StoredPacket
from .retention import Retention, Segment
from .sink import Recorder

_FALLBACK_SUFFIXES = {"matroska": ".mkv", "mov": ".mov", "avi": ".avi"}  # by format, in the order of choice
# A file is opened only once the packets after its key frame show how they are ordered, and whether sound comes.
_ORDER_SECONDS, _CAMERA_SOUND_SECONDS, _FILE_SOUND_SECONDS, _LONGEST_WAIT = 0.4, 1.0, 5.0, 0.7
_SOUND_LEAD = 1.2  # seconds by which sound may wait for the video of its time
_PRIMING_SECONDS = 0.15
_RETRY_SECONDS = 1.0
_LEAST_FREE_BYTES = 128 << 10


def create_file(
    recorder: Recorder, buffer: PacketBuffer, key_frame: StoredPacket, layout: Layout, info: FrameInfo
) -> tuple[Path, str]:
    """Creates an empty file that can hold the video from `key_frame` on, and returns its path and its format."""
    path, format = recorder.sink.settings.path, recorder.sink.settings.format
    kind = buffer.template.codec_context.name, buffer.template.codec_context.extradata, layout
    if kind == recorder.fitting or fits(format, buffer, key_frame, layout):
        recorder.fitting = kind
    else:
        codec = buffer.template.codec_context.codec.canonical_name
        problem = f"a {path.path.suffix} file cannot hold the {codec} video of {recorder.name!r}"
        format = next((each for each in _FALLBACK_SUFFIXES if fits(each, buffer, key_frame, layout)), "")
        if not format:
            raise source_failure(f"{problem}, nor can any other kind; use write_video")
        path = PathPattern(path.path.with_suffix(_FALLBACK_SUFFIXES[format]))
        if not recorder.has_other_format:
            recorder.has_other_format = True
            recorder.warnings.warn(f"{problem}, so it is saved as {path.path.suffix}")
    try:
        return path.create(info), format
    except SinkError:  # Retention may have just removed the folder, which was empty.
        return path.create(info), format


class FileSeries:
    """Takes packets in the order of reading, and puts each in one file. Sound goes with the video of its time.

    A new file begins at the first key frame that is `seconds` past the last one's start, or whose layout is new. If
    a file cannot be written, the recorder pauses, and a later key frame begins another. `create` makes each file.
    Without `follows_size`, the series ends at a change of size. `on_closed` is given each file that is kept.
    """

    def __init__(
        self,
        recorder: Recorder,
        buffer: PacketBuffer,
        create: Callable[[StoredPacket, Layout], tuple[Path, str]],
        *,
        seconds: float = math.inf,
        retention: Retention | None = None,
        follows_size: bool = True,
        on_closed: Callable[[Path], None] | None = None,
    ) -> None:
        self._on_closed = on_closed
        self._recorder, self._buffer, self._create, self._retention = recorder, buffer, create, retention
        self._seconds, self._follows_size = seconds - buffer.period / 2, follows_size
        self._wants_sound = recorder.sink.settings.audio and buffer.sound is not None
        self._video, self._sound = deque[StoredPacket](), deque[StoredPacket]()
        self._key_frames, self._waiting_since = KeyFrames(buffer), math.inf
        self._layout: Layout | None = None
        self._file: CopiedClip | EncodedClip | None = None
        self._path, self._start, self._latest = Path(), 0.0, -math.inf
        self._segment: Segment | None = None
        self._count = self._unsaved = 0  # the open file's frames, and those that a failed one has lost
        self._has_saved = self._is_over = self._lacks_sound = False

    def add(self, packets: Iterable[StoredPacket]) -> None:
        for packet in packets:
            if not packet.is_sound:
                self._video.append(packet)
            elif self._wants_sound:
                self._sound.append(packet)
        self._advance(is_last=False)

    def save(self) -> None:
        """Stores what is being held back, if no packet has come for a while."""
        self._advance(is_last=False)
        if self._file is not None:
            self._attempt(self._file.save)

    def finish(self, sound_until: float = math.inf) -> None:
        """Writes all that is waiting, and closes the file. Later packets begin another."""
        self._advance(is_last=True)
        self._attempt(self._write_sound, sound_until)
        self._attempt(self._close)
        self._sound.clear()

    def on_gap(self, lost: int) -> None:
        recorder = self._recorder
        self.finish()
        recorder.use.lost += lost
        recorder.warnings.warn(
            f"the recording of {recorder.name!r} misses {lost:,} frames: the run or the disk fell too far behind"
        )

    def _advance(self, *, is_last: bool) -> None:
        while self._attempt(self._write_video, is_last):
            pass
        if self._sound and not self._video:  # The video may pause, while the sound goes on.
            self._attempt(self._write_sound, max(self._latest, self._sound[-1].time - _SOUND_LEAD))
        if self._file is not None and not self._has_saved and self._file.file.saved_frames > 0:
            self._has_saved = True
            self._recorder.on_progress()
            self._note(self._file.file.size)

    def _write_video(self, is_last: bool) -> None:
        video, sound, recorder = self._video, self._sound, self._recorder
        while video:
            packet = video[0]
            if packet.key and self._begins_file(packet):
                if not (is_last or self._sees_past(packet)):
                    return
                self._waiting_since = math.inf
                self._write_sound(packet.time if self._file else packet.time - _PRIMING_SECONDS)
                self._close()
                self._open(packet)
            if sound and sound[0].time < packet.time:
                self._write_sound(packet.time)
            video.popleft()
            if packet.time > self._latest:
                self._latest = packet.time
            if self._file is not None:
                self._count += 1
                self._file.write(packet)
            elif recorder.pause is not None and not self._is_over:
                recorder.use.lost += 1

    def _write_sound(self, until: float) -> None:
        sound, file = self._sound, self._file
        while sound and sound[0].time < until:
            packet = sound.popleft()
            if file is not None and file.has_sound:
                file.write_sound(packet)
            elif file is not None:
                self._lacks_sound = True

    def _begins_file(self, key_frame: StoredPacket) -> bool:
        recorder = self._recorder
        if self._is_over or recorder.failure is not None:
            return False
        if self._file is None:
            return recorder.pause is None or self._may_resume(key_frame)
        is_due = self._lacks_sound or key_frame.time - self._start >= self._seconds
        return is_due or self._key_frames.differs(key_frame)

    def _may_resume(self, key_frame: StoredPacket) -> bool:
        """Returns whether another file is worth trying. A full disk is not to be strewn with useless ones."""
        if time.monotonic() < self._recorder.retry_at:
            return False
        try:
            free = shutil.disk_usage(self._recorder.sink.settings.path.folder).free
        except OSError:
            return False
        return free >= _LEAST_FREE_BYTES + 4 * key_frame.size

    def _sees_past(self, key_frame: StoredPacket) -> bool:
        last, now = self._video[-1], time.monotonic()
        ahead = 0.0 if last.hidden else last.time - key_frame.time
        if not self._wants_sound or (self._sound and self._sound[-1].time >= key_frame.time):
            needed = _ORDER_SECONDS
        else:
            needed = _CAMERA_SOUND_SECONDS if self._buffer.drops else _FILE_SOUND_SECONDS
        self._waiting_since = min(self._waiting_since, now)
        # A file that is merely being read slowly keeps its sound in the right place by waiting for it.
        may_hurry = not last.hidden and (self._buffer.drops or self._file is None)
        return ahead >= needed or (may_hurry and now - self._waiting_since > _LONGEST_WAIT)

    def _open(self, key_frame: StoredPacket) -> None:
        recorder, buffer, before = self._recorder, self._buffer, self._layout
        layout = self._layout = self._key_frames.layout(key_frame)
        if before is not None and before.size != layout.size and not self._follows_size:
            self._is_over = True
            return
        self._path, format = self._create(key_frame, layout)
        # An MP4 saves nothing until each of its tracks has a packet, and a camera may never send its sound.
        is_silent = buffer.drops and not (self._sound and self._sound[-1].time >= key_frame.time)
        sound = buffer.sound if self._wants_sound and not is_silent else None
        threads = max(1, usable_cores() // max(1, recorder.sink.source_count))
        try:
            self._file = open_clip(self._path, format, buffer, self._video, layout, sound, threads)
        except BaseException:
            with suppress(OSError):
                self._path.unlink()
            raise
        self._start, self._count = key_frame.time, 0
        self._has_saved = self._lacks_sound = False
        recorder.open_files += 1
        self._segment = Segment(self._path, recorder.name, is_first=not recorder.use.files)
        self._note(0)

    def _note(self, size: int | None) -> None:
        if self._retention is not None and self._segment is not None:
            self._retention.note(self._segment, size)

    def _close(self) -> None:
        file, recorder, path = self._file, self._recorder, self._path
        if file is None:
            return
        self._file, saved = None, max(0, file.file.saved_frames)
        recorder.open_files -= 1
        is_whole = is_kept = False
        try:
            file.close()
            is_whole = True
        finally:
            self._unsaved = 0 if is_whole else self._count - saved
            with suppress(OSError):
                if not (is_kept := bool((saved or is_whole) and path.stat().st_size)):
                    path.unlink()
            if is_kept:
                recorder.use.files += 1
                if self._on_closed is not None:
                    self._on_closed(path)
                recorder.sink.on_saved(path)
            self._note(None)
        if not self._has_saved and self._count:
            recorder.on_progress()

    def _attempt(self, step: Callable[..., object], *arguments: object) -> bool:
        """Takes a step, and returns whether it failed. The file is then given up."""
        self._unsaved = 0
        try:
            step(*arguments)
        except (av.FFmpegError, SinkError) as error:
            self._has_saved = True  # Closing the file must not count as progress.
            with suppress(av.FFmpegError, SinkError):
                self._close()
            report_failure(self._recorder, self._buffer, error)
            self._recorder.use.lost += self._unsaved
            return True
        return False


def report_failure(recorder: Recorder, buffer: PacketBuffer, error: av.FFmpegError | SinkError) -> None:
    """Pauses the recorder. A fault that belongs to a file's source, and not to the disk, ends that source."""
    reason, is_own = str(error), isinstance(error.__cause__, SourceError)
    if isinstance(error, av.FFmpegError):
        reason, is_own = f"FFmpeg cannot write the video of {recorder.name!r}: {error.strerror}", True
    if is_own and not buffer.drops:
        recorder.failure = reason
    recorder.on_pause(reason, buffer)
    recorder.retry_at = time.monotonic() + _RETRY_SECONDS
