"""Turns the packets of one connection into frames, passing over damage."""

from __future__ import annotations

import itertools
import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TypeAlias

import av

from ...graph.errors import DeviceError
from ...graph.protocols import ReadContext
from ..selection import TimeGrid
from .alpha import codec_for, has_alpha
from .connection import Connection, ReadFailure
from .fallback import Decode, FallbackCodec
from .hardware import find_standalone, has_hardware_for, warn_of_no_decoder
from .packet_buffer import PacketBuffer, PacketRef, copy_of
from .packet_intake import COUNTED_FORMATS, PacketIntake, period_of, tick_of
from .packet_source import PacketSource
from .read_ahead import ReadAhead
from .seeking import has_packet_times
from .skipping import Skipper, Step
from .standalone import LONGEST_DELAY, StandaloneDecoder

_log = logging.getLogger("aclflow")
_MAX_THREADS, _LIVE_THREADS = 16, 4
_ONE_THREAD_PIXELS = 1920 * 1200
_MAX_PENDING = 64

# A frame, its timestamp in seconds if the source gave it one, and its packet if packets are kept. This is a plain
# tuple because a class's constructor would cost a Python call for each frame.
Decoded: TypeAlias = tuple[av.VideoFrame, float | None, PacketRef | None]
_Packet: TypeAlias = "tuple[av.Packet[av.VideoStream], PacketRef | None]"


def _set_threads(codec: av.VideoCodecContext, threads: int, *, low_delay: bool) -> bool:
    """Gives a decoder up to `threads` threads, and returns whether they may work on several frames at once.

    Each thread that decodes whole frames delays the stream by a frame. So with `low_delay`, only large pictures
    get such threads.
    """
    count = min(threads, _LIVE_THREADS if low_delay else _MAX_THREADS)
    slices_only = low_delay and codec.width * codec.height <= _ONE_THREAD_PIXELS
    codec.thread_type, codec.thread_count = "SLICE" if slices_only else "AUTO", count
    return count > 1 and not slices_only


class Decoder:
    """Decodes the video of one open connection. `period` is the usual number of seconds between two frames.

    The frames of a `live` source arrive as they are made, and one that `drops` frames does not wait for the
    graph. Packets are kept only if a sink reads them, or if a threaded decoder may need them a second time.
    They are offered to the followers of `source`, unless those record another stream.

    Frames that the connection's `selection` does not want are left out as far as their packets show that. The
    caller makes the final choice, with `grid`.
    """

    def __init__(
        self,
        connection: Connection,
        context: ReadContext,
        source: PacketSource,
        grid: TimeGrid | None,
        *,
        live: bool,
        drops: bool,
        is_cut: bool,
    ) -> None:
        stream, format = connection.stream, connection.container.format.name
        self._connection, self._codec, self._context = connection, codec_for(stream), context
        self.period = period_of(stream)
        self._tick_numerator, self._tick_denominator = tick_of(stream)
        self._has_stamps = not (live and format in COUNTED_FORMATS)
        # AVI stamps frames in the order of decoding, so there each frame takes the earliest stamp not yet used.
        self._unused_stamps: deque[int] | None = deque(maxlen=_MAX_PENDING) if format == "avi" else None
        self._is_joining = not connection.is_finite  # What precedes a camera's first key frame is no damage.
        self._has_given_frame = False

        self._decode: Decode = self._codec.decode
        self._reset, threads = self._codec.flush_buffers, context.threads
        if connection.wants_hardware and not has_alpha(stream) and (fallback := self._hardware_codec()):
            self._decode, context.decoder.hardware, threads = fallback.decode, "used", 1
            self._reset = fallback.reset
        elif context.decoder.hardware != "failed":
            is_unused = not connection.wants_hardware and has_hardware_for(self._codec)
            context.decoder.hardware = "unused" if is_unused else "absent"

        is_compressed = self._codec.name != "rawvideo"
        has_frame_threads = _set_threads(self._codec, threads, low_delay=live or connection.is_pipe)
        self._recovers_end = has_frame_threads and is_compressed and not live
        self._intake: PacketIntake | None = None
        self._reads_ahead = False
        if (timed := context.keeps_packets) or self._recovers_end:
            buffer = PacketBuffer(
                stream,
                self.period,
                connection.sound,
                drops=drops and timed,
                keeps_data=is_compressed,
                finds_edits=bool(source.followers),
            )
            buffer.is_cut = is_cut
            self._intake, buffer.source = PacketIntake(connection, buffer, live=live, timed=timed), source
            connection.before_closing(buffer.end)
            if source.followers and not source.is_separate:
                buffer.offer(source)
                self._reads_ahead = live and is_compressed
        self._pending: deque[tuple[int | None, PacketRef]] = deque(maxlen=_MAX_PENDING)  # with no frame yet
        self._last_packet: PacketRef | None = None
        self._last_shown_pts: int | None = None
        self._skipper: Skipper | None = None
        if not connection.selection.is_everything and (live or has_packet_times(stream)):
            self._unused_stamps, self._skipper = (
                None,
                Skipper(
                    stream,
                    self._codec,
                    connection.selection,
                    grid,
                    self.period,
                    live=live,
                    stamped=self._has_stamps,
                    lags=has_frame_threads
                    or (context.decoder.hardware == "used" and not connection.hardware),
                ),
            )

    def _hardware_codec(self) -> FallbackCodec | None:
        """Returns the stream's hardware decoder. If there is none, a warning says why, once for each codec."""
        connection, stream = self._connection, self._connection.stream
        codec, report = (
            self._codec.codec.canonical_name,
            partial(_report_failure, self._context, connection.shown),
        )
        if connection.hardware:
            if decode := connection.hardware.decoder_of(stream):
                return FallbackCodec(decode, stream, report)
        elif name := find_standalone(codec):
            decode = StandaloneDecoder(name, stream, self._count_damage).decode
            return FallbackCodec(decode, stream, partial(self._on_standalone_failure, report), LONGEST_DELAY)
        warn_of_no_decoder(codec, connection.hardware)
        return None

    def _on_standalone_failure(self, report: Callable[[str], None], reason: str) -> None:
        if self._connection.is_finite and not (self._connection.is_pipe or self._has_given_frame):
            raise DeviceError(reason)  # The file is opened again, and then gets all of software's threads.
        report(reason)

    @property
    def skips(self) -> bool:
        return self._skipper is not None

    @property
    def has_wanted_frames(self) -> bool:
        """Whether it has met the packet of a wanted frame. It is False where packets do not show that."""
        return self._skipper is not None and self._skipper.has_chosen

    def frames(self) -> Iterator[Decoded]:
        """Yields the frames. If the connection fails, those still in the decoder come before its `ReadFailure`."""
        decode, unused_stamps, failure = self._decode, self._unused_stamps, None
        use, now = self._context.decoder, time.perf_counter
        asked = now()
        try:
            for packet, ref in self._steps():
                if packet is None:
                    yield from filter(None, map(self._accept, _decode_or_skip(decode, None)))
                    self._reset()
                    continue
                if unused_stamps is not None and packet.dts is not None:
                    unused_stamps.append(packet.dts)
                if ref is not None:
                    self._last_packet = ref
                    if not packet.is_discard:
                        self._pending.append((packet.pts, ref))
                began = now()
                try:
                    frames = decode(packet)
                except av.FFmpegError:
                    self._count_damage()
                    frames = []
                use.waiting, use.busy = use.waiting + began - asked, use.busy + now() - began
                for frame in frames:
                    if decoded := self._accept(frame):
                        yield decoded
                asked = now()
        except ReadFailure as error:
            failure = str(error)
        yield from self._drain()
        if failure is not None:
            raise ReadFailure(failure)

    def _steps(self) -> Iterable[Step]:
        packets = (
            self._packets() if self._context.decoder.packets is None else map(self._marked, self._packets())
        )
        if self._skipper is None:
            return packets
        return self._skipper.steps(packets, with_sound=self._connection.sound is not None)

    def _marked(self, packet: _Packet) -> _Packet:
        if (cadence := self._context.decoder.packets) is not None:
            cadence.mark(time.perf_counter())
        return packet

    def _packets(self) -> Iterable[_Packet]:
        """Returns the packets, each with its place in the buffer if packets are kept."""
        if self._intake is None:
            return zip(self._connection.packets(self._count_damage), itertools.repeat(None))
        packets = self._intake.packets(self._count_damage)
        return ReadAhead(packets, self._connection, self._context) if self._reads_ahead else packets

    def _count_damage(self) -> None:
        if not self._is_joining:
            self._context.count_damaged()

    def _accept(self, frame: av.VideoFrame) -> Decoded | None:
        """Returns a frame with its stamp and its packet, or counts it and returns None if it is damaged."""
        pts, skipper = frame.pts, self._skipper
        if skipper is not None and pts not in skipper.wanted:
            return None
        self._last_shown_pts = pts
        ref = None if self._intake is None else self._packet_of(frame)
        ticks = self._unused_stamps.popleft() if self._unused_stamps else pts
        if frame.is_corrupt:
            self._count_damage()
            return None
        self._is_joining, self._has_given_frame = False, True
        if skipper is not None:
            return frame, skipper.wanted[pts], ref
        if ticks is None or not self._has_stamps:
            return frame, None, ref
        return frame, ticks * self._tick_numerator / self._tick_denominator, ref

    def _packet_of(self, frame: av.VideoFrame) -> PacketRef:
        """Returns the pending packet that has the frame's stamp, or else the latest packet."""
        pending, last, pts, size = self._pending, self._last_packet, frame.pts, (frame.height, frame.width)
        assert last is not None
        last.buffer.reorder_depth = self._codec.reorder_depth
        # These gave no frame, unless packets have been skipped since.
        while self._skipper is None and pending and pending[0][1].number < last.number - _MAX_PENDING:
            pending.popleft()
        for position, (its_pts, ref) in enumerate(pending):
            if its_pts == pts:
                del pending[position]
                ref.picture_size = size
                return ref
        return PacketRef(last.buffer, last.segment, last.number, last.time, size)

    def _drain(self) -> Iterator[Decoded]:
        """Yields the frames that are still in the decoder after the last packet."""
        yield from filter(None, map(self._accept, _decode_or_skip(self._decode, None)))
        if self._recovers_end:
            yield from self._decode_lost_end()

    def _decode_lost_end(self) -> Iterator[Decoded]:
        """Decodes the last packets again, if PyAV stopped emptying a threaded decoder at a damaged one."""
        shown = self._last_shown_pts
        lost: dict[int | None, PacketRef] = {
            pts: ref for pts, ref in self._pending if pts is not None and (shown is None or pts > shown)
        }
        if self._last_packet not in lost.values():
            return
        first = next(iter(lost.values()))
        codec = copy_of(first.buffer.template).codec_context
        codec.thread_count = 1
        for packet in itertools.chain((each.to_packet() for _, each in first.packets_from(0)), [None]):
            frames = [frame for frame in _decode_or_skip(codec.decode, packet) if lost.pop(frame.pts, None)]
            yield from filter(None, map(self._accept, frames))
        for _ in lost:
            self._count_damage()


def _report_failure(context: ReadContext, shown: str, reason: str) -> None:
    context.decoder.hardware = "failed"
    _log.warning("the hardware decoder failed on %r (%s), so software takes over", shown, reason)


def _decode_or_skip(decode: Decode, packet: av.Packet[av.stream.Stream] | None) -> list[av.VideoFrame]:
    try:
        return decode(packet)
    except av.FFmpegError:
        return []
