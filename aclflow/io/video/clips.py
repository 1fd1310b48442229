"""Saves the packets round each event, source by source."""

from __future__ import annotations

import itertools
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from ...graph.values import FrameInfo
from ..files import source_failure
from ..naming import PathPattern
from . import packet_buffer
from .clip_file import CopiedClip, fits, open_clip
from .encoded_clip import EncodedClip
from .packet_buffer import PacketRef, StoredPacket
from .per_source import PerSourceSink

_log = logging.getLogger("aclflow")
_ROUNDING = 1e-6
_IDLE_SECONDS = 5.0
_FALLBACK_SUFFIXES = {"matroska": ".mkv", "mov": ".mov", "avi": ".avi"}  # by format, in the order of choice


@dataclass(frozen=True)
class ClipSettings:
    """Where clips go, FFmpeg's name for their format, and the seconds that they hold on each side of an event."""

    path: PathPattern
    format: str
    before: float
    after: float


_Clip: TypeAlias = CopiedClip | EncodedClip
_OpenClip: TypeAlias = Callable[[FrameInfo, PacketRef, Sequence[StoredPacket], int], _Clip]


class _Recorder:
    """Writes the clips of one connection, for as long as its pictures keep their size.

    `ref` is the latest frame's packet, and `next` is the number of the first packet that has not been read. The
    backlog holds the packets from the key frame at which a clip would start now. The last `_unwritten` of them are
    not in the open clip.
    """

    def __init__(self, settings: ClipSettings, ref: PacketRef) -> None:
        self.ref, self.next, self.seen_at = ref, ref.segment.first, time.monotonic()
        self._settings = settings
        self._backlog: deque[StoredPacket] = deque()
        self._key_times: deque[float] = deque()
        self._bytes = self._unwritten = 0
        self._file: _Clip | None = None
        self._waiting_event: FrameInfo | None = None  # an event that has no file yet, for want of a key frame
        self._until = -math.inf
        self._last_was_event = False

    def advance(self, ref: PacketRef, event: FrameInfo | None, open_clip: _OpenClip) -> None:
        """Takes the packets up to a frame's own, and starts, extends or finishes a clip as events require."""
        self.seen_at = time.monotonic()
        self.read(self.ref, ref.number + 1)
        self.read(ref, ref.number + 1)  # The old reference does not lead past packets that were freed.
        self.ref, now = ref, ref.time
        if event is not None and self._last_was_event:  # One event goes on, however short its span is.
            self._until = max(self._until, now)
        self._last_was_event = event is not None
        # The file stays open for as long as the lead-in of another event would overlap it.
        if now - self._settings.before > self._until + _ROUNDING:
            self.close()
        self._write()
        while len(self._key_times) > 1 and self._key_times[1] <= now - self._settings.before + _ROUNDING:
            self._drop_oldest()
        if event is not None:
            self._until = max(self._until, now + self._settings.after)
            self._waiting_event = None if self._file else self._waiting_event or event
        if self._waiting_event is not None and self._key_times:
            if not self._backlog[0].key:
                self._drop_oldest()
            event, self._waiting_event, self._unwritten = self._waiting_event, None, len(self._backlog)
            self._file = open_clip(event, ref, self._backlog, self.next - len(self._backlog))
        self._write()

    def read(self, ref: PacketRef, end: float) -> None:
        """Takes the packets before number `end`, those of dropped frames included."""
        for number, packet in itertools.takewhile(lambda each: each[0] < end, ref.packets_from(self.next)):
            if number > self.next:
                _log.warning("clips miss some seconds of video: the run fell too far behind its camera")
                self.close()
                while self._backlog:
                    self._drop_oldest()
            self.next = number + 1
            if packet.key:
                self._key_times.append(packet.time)
            if self._key_times or self._file:
                self._backlog.append(packet)
                self._bytes += packet.size
                self._unwritten += 1
            if self._bytes > packet_buffer.MAX_BYTES:
                self._write()
                self._drop_oldest()

    def _drop_oldest(self) -> None:
        """Drops the backlog up to its next key frame, and finishes the clip if it lacks any of those packets."""
        if self._backlog[0].key:
            self._key_times.popleft()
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
        wanted = list(itertools.dropwhile(lambda packet: packet.time > self._until + _ROUNDING, waiting))
        self._unwritten -= len(wanted)
        for packet in reversed(wanted):
            self._file.write(packet)

    def save(self) -> None:
        if self._file is not None:
            self._file.save()

    def close(self) -> None:
        try:
            self._write()
        finally:
            file, self._file, self._waiting_event = self._file, None, None
            if file is not None:
                file.close()


class ClipWriter(PerSourceSink[_Recorder]):
    """The sink of `write_clips`. Its second value is the trigger, which is None on frames that are no event.

    `position` is that of the video among the streams of a `sync`. The clips of a source whose codec does not
    fit the chosen format are written in one that it fits, usually Matroska, with one warning.
    """

    def __init__(self, settings: ClipSettings, position: int) -> None:
        super().__init__()
        settings.path.check_folder()
        self._settings, self._position, self._swept_at = settings, position, time.monotonic()
        self._warned: set[str] = set()

    def _write(self, frame: FrameInfo) -> None:
        ref, old = frame.metadata, self._writers.get(frame.source)
        if frame.synced_metadata and (ref := frame.synced_metadata[self._position]) is None:
            if old is None:
                return
            ref = old.ref  # The video has no frame near this one.
        if not isinstance(ref, PacketRef):
            raise source_failure(
                f"{frame.source!r} has no packets to copy; give n.video of a video file or a camera, "
                "or use write_video"
            )
        if old is None or old.ref.buffer is not ref.buffer or old.ref.picture_size != ref.picture_size:
            resized = old is not None and old.ref.buffer is ref.buffer
            if old is not None:
                old.read(old.ref, ref.segment.first if resized else math.inf)
                old.close()
            if ref.buffer.template.codec_context.name == "rawvideo":
                raise source_failure(
                    "this video is not compressed, so it has no packets to copy; "
                    'ask a webcam for options={"input_format": "mjpeg"}, or use write_video'
                )
            self._writers[frame.source] = _Recorder(
                self._settings, ref if resized else ref.buffer.rewound(ref)
            )
        self._writers[frame.source].advance(ref, frame if frame.inputs[1] else None, self._open_clip)
        self._finish_idle_clips()

    def _open_clip(
        self, event: FrameInfo, ref: PacketRef, packets: Sequence[StoredPacket], number: int
    ) -> _Clip:
        """Makes the file for a clip that begins with `packets`, the first of which has this number."""
        path, format, buffer, size = self._settings.path, self._settings.format, ref.buffer, ref.picture_size
        if not fits(format, buffer, packets[0], size):
            codec = buffer.template.codec_context.codec.canonical_name
            problem = f"a {path.path.suffix} file cannot hold the {codec} video of {event.source!r}"
            format = next((each for each in _FALLBACK_SUFFIXES if fits(each, buffer, packets[0], size)), "")
            if not format:
                raise source_failure(f"{problem}, nor can any other kind; use write_video")
            path = PathPattern(path.path.with_suffix(_FALLBACK_SUFFIXES[format]))
            if event.source not in self._warned:
                self._warned.add(event.source)
                _log.warning("%s, so its clips are written as %s", problem, path.path.suffix)
        return open_clip(path.create(event), format, buffer, packets, number, size, self._encoder_threads())

    def _finish_idle_clips(self) -> None:
        """Finishes the clips of cameras that have disconnected, without waiting for their return."""
        if (now := time.monotonic()) - self._swept_at > 1:
            self._swept_at = now
            for source, recorder in list(self._writers.items()):
                if recorder.ref.buffer.ended and now - recorder.seen_at > _IDLE_SECONDS:
                    self._close_writer(source)

    def end_source(self, source: str) -> None:
        self._warned.discard(source)
        super().end_source(source)
