"""What the sinks of clips and segments share: the thread that writes, and the record of each source's health."""

from __future__ import annotations

import logging
import threading
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from ...graph.errors import SinkError, printable
from ...graph.protocols import RecordingSink, RecordingUse
from ...graph.values import FrameInfo
from ...system.warning_limiter import WarningLimiter
from ...system.workers import Workers
from ..files import source_failure
from ..video.packet_buffer import PacketBuffer, PacketCursor, PacketRef
from ..video.packet_source import PacketSource
from .settings import RecordingSettings

_log = logging.getLogger("aclflow")
_POLL_SECONDS = 0.4
_UNCOMPRESSED = (
    "this video is not compressed, so it has no packets to copy; "
    'ask a webcam for options={"input_format": "mjpeg"}, or use write_video'
)


class Recorder(ABC):
    """One sink's `Follower` of one source.

    `pause` is the reason why files cannot be written now. A `failure` ends the source.
    """

    def __init__(self, sink: PacketSink[Any], name: str, packets: PacketSource) -> None:
        self.sink, self.name, self.packets, self.use = sink, name, packets, RecordingUse()
        self.warnings, self.is_released = WarningLimiter(), False
        self.pause: str | None = None
        self.failure: str | None = None
        self.fitting: object = None  # the last kind of video that the chosen format was found to hold
        self.retry_at, self.open_files, self.has_other_format = 0.0, 0, False
        self._writing, self._lost_before_pause = threading.Lock(), 0

    def connect(self, cursor: PacketCursor) -> None:
        if cursor.buffer.template.codec_context.name == "rawvideo":
            self.failure = _UNCOMPRESSED
            return
        self._connect(cursor)
        self.is_released = False
        self.sink.keep(self)

    def catch_up(self, *, is_closing: bool = False) -> None:
        with self._writing:
            if self.sink.is_closing and not is_closing:  # A reader may outlast the sink.
                return
            self._write(is_closing=is_closing)
            self.use.state = "paused" if self.pause else "recording" if self.open_files else "idle"
            self.use.error = self.failure or self.pause or self.packets.error or self.sink.error

    @abstractmethod
    def _connect(self, cursor: PacketCursor) -> None: ...

    @abstractmethod
    def _write(self, *, is_closing: bool) -> None:
        """Writes what is due. If the run `is_closing`, it finishes every file."""

    @property
    @abstractmethod
    def is_idle(self) -> bool:
        """Whether nothing is left to write."""

    def release(self) -> None:
        """Is told that the graph has seen the last frame of a source of this name."""
        self.is_released = True

    def on_pause(self, reason: str, buffer: PacketBuffer) -> None:
        if self.pause is None:
            self.warnings.warn(f"recording of {self.name!r} is paused: {reason}")
            self._lost_before_pause = self.use.lost
        self.pause = reason
        if not buffer.drops:  # A file must lose nothing, so the run has to end in an error.
            self.sink.late_failure = self.sink.late_failure or reason

    def on_progress(self) -> None:
        if self.pause is not None:
            lost, self.pause = self.use.lost - self._lost_before_pause, None
            self.warnings.warn(f"recording of {self.name!r} has resumed, having lost {lost:,} frames")


@dataclass(frozen=True)
class Order:
    """What a frame asks of the sink: to raise a `failure`, or to write what `recorder` has for it.

    `cause` is the value of the trigger of a `clip`, on the frames where that is true.
    """

    failure: str | None
    recorder: Recorder | None = None
    clip: Any = None
    cause: object = None


def ref_of(frame: FrameInfo, settings: RecordingSettings) -> object:
    """Returns the metadata of the sink's video, which is None if a `sync` has no frame of it near this one."""
    return frame.synced_metadata[settings.position] if frame.synced_metadata else frame.metadata or False


def recorder_of(ref: object, settings: RecordingSettings) -> Any:
    """Returns the sink's recorder of the source that gave `ref`, or None if that has no packets."""
    source = ref.buffer.source if isinstance(ref, PacketRef) else None
    return source and source.followers.get(settings)


def lacks_packets(frame: FrameInfo) -> Order:
    return Order(
        f"{frame.source!r} has no packets to copy; give n.video of a video file or a camera, or use write_video"
    )


R = TypeVar("R", bound=Recorder)


class PacketSink(RecordingSink, Generic[R]):
    """A sink whose recorders write on a thread of its own, so that a slow disk never holds up a camera's frames.

    Its one value is an `Order`. `close` raises the `late_failure`, which no frame could carry.
    """

    def __init__(self, settings: RecordingSettings) -> None:
        settings.path.check_folder()
        self.settings, self.position, self.label = settings, settings.position, str(settings.path.path)
        self.late_failure: str | None = None
        self._recorders: dict[R, None] = {}
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._callbacks, self._warnings = Workers("on_saved"), WarningLimiter()
        self._crash: BaseException | None = None
        self._thread = threading.Thread(target=self._serve, name="aclflow recorder", daemon=True)
        self._thread.start()

    @property
    def error(self) -> str | None:
        """A fault that concerns all of the sources, and that does not keep files from being written."""
        return None

    @property
    def is_closing(self) -> bool:
        return self._closing.is_set()

    @property
    def source_count(self) -> int:
        return len(self._recorders)

    @abstractmethod
    def _new_recorder(self, name: str, packets: PacketSource) -> R: ...

    def attach(self, source: str, packets: PacketSource) -> RecordingUse:
        recorder = packets.followers[self.settings] = self._new_recorder(source, packets)
        self.keep(recorder)
        return recorder.use

    def keep(self, recorder: R) -> None:
        with self._lock:
            if not self._closing.is_set():
                self._recorders[recorder] = None

    def _all(self) -> list[R]:
        with self._lock:
            return list(self._recorders)

    def write(self, frame: FrameInfo, /, *values: Any) -> None:
        order: Order = values[0]
        if order.recorder is not None and not order.clip.buffer.drops:
            order.recorder.catch_up()
        if failure := order.failure or (order.recorder and order.recorder.failure):
            if self.late_failure == failure:
                self.late_failure = None
            raise source_failure(failure)

    def save(self) -> None:
        if self._crash is not None:
            raise self._crash

    def end_source(self, source: str) -> None:
        for recorder in self._all():
            if recorder.name == source:
                recorder.release()

    def on_saved(self, path: Path) -> None:
        if self.settings.on_saved is not None:
            self._callbacks.post(self._call_back, self.settings.on_saved, path)

    def _call_back(self, on_saved: Any, path: Path) -> None:
        try:
            on_saved(path)
        except BaseException as error:
            self._warnings.warn(f"on_saved raised {type(error).__name__} for {str(path)!r}: {error}")

    def _serve(self) -> None:
        try:
            while not self._closing.wait(_POLL_SECONDS):
                for recorder in self._all():
                    recorder.catch_up()
                    with self._lock:
                        if recorder.is_released and recorder.is_idle:
                            del self._recorders[recorder]
        except BaseException as error:
            self._crash = error

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        try:
            for recorder in self._all():
                try:
                    recorder.catch_up(is_closing=True)
                except Exception as error:  # The other sources' files must still be finished.
                    self._crash = self._crash or error
                if recorder.pause is not None:
                    ending = f"recording of {recorder.name!r} lost {recorder.use.lost:,} frames"
                    _log.warning("%s", printable(ending))
        finally:
            self._callbacks.close()
        self.save()
        if self.late_failure is not None:
            raise SinkError(self.late_failure)
