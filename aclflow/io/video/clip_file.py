"""Writes a clip by copying its packets into a file as they are."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from pathlib import Path

import av

from ...graph.errors import SinkError
from .containers import LONGEST_GUESS, MILLISECOND, TICK, VideoFile, open_container
from .encoded_clip import EncodedClip
from .packet_buffer import Coded, PacketBuffer
from .timing import longest_pause

_LEAST_STEP = 2 * MILLISECOND  # AVI counts in 600ths of a second
_IN_BAND_HEADERS = "h264", "hevc", "mpeg4"
_ISO_FORMATS = "mp4", "mov"
_EMPTY_HEVC_HEADER = 23  # This many bytes hold no parameter set.


def _headers(tape: PacketBuffer, key_frame: Coded) -> bytes | None:
    """The parameter sets in a key frame. After a change of size, the stream's first ones are wrong."""
    if tape.template.codec_context.name not in _IN_BAND_HEADERS:
        return None
    if (tape.template.codec_context.extradata or b"\0")[0]:  # as in MP4, where they cannot be looked for
        return None
    try:
        packets = av.BitStreamFilterContext("extract_extradata", tape.template).filter(key_frame.packet())
    except av.FFmpegError:
        return None
    return next((bytes(each.get_sidedata("new_extradata")) for each in packets), None) or None


def check_fits(tape: PacketBuffer, path: Path, format: str) -> None:
    codec = tape.template.codec_context.codec
    if codec.name == "rawvideo":
        raise SinkError(
            "this video is not compressed, so it has no packets to copy; "
            'ask a webcam for options={"input_format": "mjpeg"}, or use write_video'
        )
    try:
        with open_container(path, format) as trial:  # no file is made before the first packet
            trial.add_stream_from_template(tape.template, opaque=True)
    except ValueError:
        raise SinkError(f"a {path.suffix} file cannot hold {codec.canonical_name}; use .mkv") from None


def open_clip(
    path: Path, format: str, tape: PacketBuffer, packets: Sequence[Coded], number: int, size: tuple[int, int]
) -> CopiedClip | EncodedClip:
    """Returns a file for a clip that begins with `packets`, the first of which is key frame `number` of the tape.

    Frames that an edit hides must stay hidden. An MP4's own edit list can hide those at its start. Any others
    can be left out only by encoding the clip again.
    """
    if number <= tape.last_hidden_reference or (packets[0].hidden and format not in _ISO_FORMATS):
        return EncodedClip(path, format, tape)
    return CopiedClip(path, format, tape, packets, size)


class CopiedClip:
    """A clip that holds the source's own packets. Time 0 is that of the first of `packets` that is shown."""

    def __init__(
        self, path: Path, format: str, tape: PacketBuffer, packets: Sequence[Coded], size: tuple[int, int]
    ) -> None:
        first = packets[0]
        self._file = VideoFile(path, format)
        self._stream = self._file.container.add_stream_from_template(tape.template, opaque=True)
        codec = self._stream.codec_context
        codec.height, codec.width = size
        codec.extradata = _headers(tape, first) or codec.extradata
        if tape.has_alpha:
            self._stream.metadata["alpha_mode"] = "1"
        if tape.aspect:
            self._file.set_aspect(tape.aspect)
        if len(codec.extradata or b"") > _EMPTY_HEVC_HEADER:
            self._file.tag_hevc()
        self._stream.time_base = TICK
        shown = (each.time for each in packets if not each.hidden and each.time >= first.time)
        self._key_time, self._start = first.time, min(shown, default=first.time)
        self._step = max(_LEAST_STEP, round(tape.period / TICK))
        lead = round((first.time - self._start) / TICK)
        # Cameras and Matroska give no decoding times. They are the showing times, sorted and delayed.
        self._times = [lead + number * self._step for number in range(-tape.reorder_depth, 0)]
        self._decoded_at: int | None = None
        self._latest, self._longest_pause = first.time, longest_pause(format)

    def write(self, coded: Coded) -> None:
        if coded.time < self._key_time:  # It refers to a picture from before the key frame.
            return
        if coded.hidden and coded.time >= self._start:  # It follows the trimmed end.
            return
        if coded.time > self._latest:
            self._start += max(0, coded.time - self._latest - self._longest_pause)
            self._latest = coded.time
        shown = round((coded.time - self._start) / TICK)
        decoded = heapq.heappushpop(self._times, shown)
        if self._decoded_at is not None:
            decoded = max(decoded, self._decoded_at + _LEAST_STEP)
            self._step = decoded - self._decoded_at
        self._decoded_at = decoded
        packet = coded.packet()
        packet.stream, packet.time_base = self._stream, TICK
        packet.pts, packet.dts, packet.duration = max(shown, decoded), decoded, min(self._step, LONGEST_GUESS)
        self._file.write(packet)

    def save(self) -> None:
        if self._file.is_quiet:
            self._file.save()

    def close(self) -> None:
        self._file.close()
