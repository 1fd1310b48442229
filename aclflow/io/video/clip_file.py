"""Writes a clip by copying its packets into a file as they are."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from pathlib import Path

import av

from .containers import ISO_FORMATS, LONGEST_GUESS, MILLISECOND, TICK, VideoFile, can_hold
from .encoded_clip import EncodedClip
from .packet_buffer import PacketBuffer, StoredPacket
from .timing import longest_pause

_LEAST_STEP = 2 * MILLISECOND  # AVI counts in 600ths of a second
_IN_BAND_HEADERS = "h264", "hevc", "mpeg4"
_EMPTY_HEVC_HEADER = 23  # This many bytes hold no parameter set.


def _headers(buffer: PacketBuffer, key_frame: StoredPacket) -> bytes | None:
    """Returns the parameter sets in a key frame. After a change of size, the stream's first ones are wrong."""
    if buffer.template.codec_context.name not in _IN_BAND_HEADERS:
        return None
    if (buffer.template.codec_context.extradata or b"\0")[0]:  # as in MP4, where they cannot be looked for
        return None
    try:
        packets = av.BitStreamFilterContext("extract_extradata", buffer.template).filter(
            key_frame.to_packet()
        )
    except av.FFmpegError:
        return None
    return next((bytes(each.get_sidedata("new_extradata")) for each in packets), None) or None


def _add_stream(
    container: av.container.OutputContainer,
    buffer: PacketBuffer,
    key_frame: StoredPacket,
    size: tuple[int, int],
) -> av.VideoStream:
    stream = container.add_stream_from_template(buffer.template, opaque=True)
    codec = stream.codec_context
    codec.height, codec.width = size
    codec.extradata = _headers(buffer, key_frame) or codec.extradata
    stream.time_base = TICK
    return stream


def fits(format: str, buffer: PacketBuffer, key_frame: StoredPacket, size: tuple[int, int]) -> bool:
    """Returns whether a file of this format can hold a copy of the packets from `key_frame` on."""

    def start(trial: av.container.OutputContainer) -> av.VideoStream:
        stream = _add_stream(trial, buffer, key_frame, size)
        packet = key_frame.to_packet()
        packet.stream, packet.time_base, packet.pts, packet.dts = stream, TICK, 0, 0
        trial.mux(packet)  # Some muxers refuse only now, as MOV does VP9, and AVI an MP4's H.264.
        return stream

    if (
        format == "mpegts"
        and buffer.template.codec_context.name == "mpeg4"
        and not _headers(buffer, key_frame)
    ):
        return False  # A transport stream has no place for headers that are not in the packets.
    return can_hold(format, start)


def open_clip(
    path: Path,
    format: str,
    buffer: PacketBuffer,
    packets: Sequence[StoredPacket],
    number: int,
    size: tuple[int, int],
    threads: int,
) -> CopiedClip | EncodedClip:
    """Returns a file for a clip that begins with `packets`, the first of which is key frame `number` of the buffer.

    Frames that an edit hides must stay hidden. An MP4's own edit list can hide those at its start. Any others
    can be left out only by encoding the clip again, with up to `threads` threads.
    """
    if number <= buffer.last_hidden_reference or (packets[0].hidden and format not in ISO_FORMATS):
        return EncodedClip(path, format, buffer, threads)
    return CopiedClip(path, format, buffer, packets, size)


class CopiedClip:
    """A clip that holds the source's own packets. Time 0 is that of the first of `packets` that is shown."""

    def __init__(
        self,
        path: Path,
        format: str,
        buffer: PacketBuffer,
        packets: Sequence[StoredPacket],
        size: tuple[int, int],
    ) -> None:
        first = packets[0]
        self._file = VideoFile(path, format)
        self._stream = _add_stream(self._file.container, buffer, first, size)
        if buffer.has_alpha:
            self._stream.metadata["alpha_mode"] = "1"
        if buffer.aspect:
            self._file.set_aspect(buffer.aspect)
        if len(self._stream.codec_context.extradata or b"") > _EMPTY_HEVC_HEADER:
            self._file.tag_hevc()
        shown = (each.time for each in packets if not each.hidden and each.time >= first.time)
        self._key_time, self._start = first.time, min(shown, default=first.time)
        self._step = max(_LEAST_STEP, round(buffer.period / TICK))
        lead = round((first.time - self._start) / TICK)
        # Cameras and Matroska give no decoding times. They are the showing times, sorted and delayed.
        self._times = [lead + number * self._step for number in range(-buffer.reorder_depth, 0)]
        self._decoded_at: int | None = None
        self._latest, self._longest_pause = first.time, longest_pause(format)

    def write(self, stored: StoredPacket) -> None:
        if stored.time < self._key_time:  # It refers to a picture from before the key frame.
            return
        if stored.hidden and stored.time >= self._start:  # It follows the trimmed end.
            return
        if stored.time > self._latest:
            self._start += max(0, stored.time - self._latest - self._longest_pause)
            self._latest = stored.time
        shown = round((stored.time - self._start) / TICK)
        decoded = heapq.heappushpop(self._times, shown)
        if self._decoded_at is not None:
            decoded = max(decoded, self._decoded_at + _LEAST_STEP)
            self._step = decoded - self._decoded_at
        self._decoded_at = decoded
        packet = stored.to_packet()
        packet.stream, packet.time_base = self._stream, TICK
        packet.pts, packet.dts, packet.duration = max(shown, decoded), decoded, min(self._step, LONGEST_GUESS)
        self._file.write(packet)

    def save(self) -> None:
        if self._file.is_quiet:
            self._file.save()

    def close(self) -> None:
        self._file.close()
