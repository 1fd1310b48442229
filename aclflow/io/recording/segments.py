"""Records every packet of each source, in files of about equal length."""

from __future__ import annotations

import time
from collections import deque
from functools import partial
from pathlib import Path

from ...graph.values import Datum, FrameInfo
from ..video.key_frames import Layout
from ..video.packet_buffer import PacketBuffer, PacketCursor, StoredPacket
from ..video.packet_source import PacketSource
from ..video.packet_span import PacketSpan
from .retention import Retention
from .series import FileSeries, create_file
from .settings import Limits, RecordingSettings
from .sink import Order, PacketSink, Recorder, lacks_packets, recorder_of, ref_of

_MOST_CONNECTIONS = 4  # that wait for a stalled disk, each with a buffer of its own


class _SegmentRecorder(Recorder):
    sink: SegmentSink

    def __init__(self, sink: SegmentSink, name: str, packets: PacketSource) -> None:
        super().__init__(sink, name, packets)
        self._waiting: deque[PacketCursor] = deque()
        self._current: tuple[PacketCursor, FileSeries, PacketSpan] | None = None
        self._number = 0

    def _connect(self, cursor: PacketCursor) -> None:
        if len(self._waiting) >= _MOST_CONNECTIONS:
            lost = self._waiting.pop().buffer.count
            self.use.lost += lost
            if lost:
                self.warnings.warn(
                    f"the recording of {self.name!r} misses {lost:,} frames: the disk is stalled"
                )
        self._waiting.append(cursor)

    @property
    def is_idle(self) -> bool:
        return self._current is None and not self._waiting

    def _write(self, *, is_closing: bool) -> None:
        while not self.is_idle:
            if self._current is None:
                cursor, sink = self._waiting.popleft(), self.sink
                create = partial(self._create, cursor.buffer)
                series = FileSeries(
                    self, cursor.buffer, create, seconds=sink.seconds, retention=sink.retention
                )
                self._current = cursor, series, PacketSpan(cursor.buffer, self.packets)
            cursor, series, span = self._current
            has_ended, end = cursor.buffer.ended or is_closing, cursor.buffer.count
            while packets := cursor.take():
                if cursor.lost:
                    series.on_gap(cursor.lost)
                    cursor.lost = 0
                series.add(span.chosen(packets) if self.packets.selection.is_cut else packets)
                # On a slow disk more always comes, and the other sources must have their turn.
                if packets[-1].number >= end and not cursor.buffer.ended:
                    break
            if not has_ended:
                series.save()
                return
            series.finish()
            self._current = None

    def _create(self, buffer: PacketBuffer, key_frame: StoredPacket, layout: Layout) -> tuple[Path, str]:
        seconds = buffer.origin + key_frame.time
        seconds = seconds + time.time() - time.monotonic() if buffer.is_real_time else max(0.0, seconds)
        made = create_file(
            self, buffer, key_frame, layout, FrameInfo(self.name, self._number, seconds, None, 0, False)
        )
        self._number += 1
        return made


class SegmentSink(PacketSink[_SegmentRecorder]):
    """The sink of `write_segments`. It is given a frame only to raise the failure of that frame's source."""

    def __init__(self, settings: RecordingSettings, seconds: float, limits: Limits) -> None:
        self.seconds, self.retention = seconds, Retention(settings.path, limits)
        super().__init__(settings)
        self.retention.start()

    @property
    def error(self) -> str | None:
        return self.retention.error

    def _new_recorder(self, name: str, packets: PacketSource) -> _SegmentRecorder:
        return _SegmentRecorder(self, name, packets)

    def close(self) -> None:
        try:
            super().close()
        finally:
            self.retention.close()


def check_frame(settings: RecordingSettings, frame: FrameInfo) -> Datum | None:
    """Returns an order to fail if the frame's source cannot be recorded."""
    if (ref := ref_of(frame, settings)) is None:
        return None
    if (recorder := recorder_of(ref, settings)) is None:
        return Datum(lacks_packets(frame))
    return None if recorder.failure is None else Datum(Order(recorder.failure))
