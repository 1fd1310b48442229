"""Writes packets into a file as they are."""

from __future__ import annotations

import heapq
from pathlib import Path

import av

from ..graph.errors import SinkError
from .containers import LONGEST_GUESS, MILLISECOND, TICK, VideoFile, open_container
from .tape import Coded, Tape
from .timing import longest_pause

_LEAST_STEP = 2 * MILLISECOND  # AVI counts in 600ths of a second
_IN_BAND_HEADERS = "h264", "hevc", "mpeg4"


def _headers(tape: Tape, key_frame: Coded) -> bytes | None:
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


def check_fits(tape: Tape, path: Path, format: str) -> None:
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


class ClipFile:
    """It starts at time 0 with the key frame `first`."""

    def __init__(self, path: Path, format: str, tape: Tape, first: Coded, size: tuple[int, int]) -> None:
        self._file = VideoFile(path, format)
        self._stream = self._file.container.add_stream_from_template(tape.template, opaque=True)
        codec = self._stream.codec_context
        codec.height, codec.width = size
        codec.extradata = _headers(tape, first) or codec.extradata
        self._stream.time_base = TICK
        self._start, self._step = first.time, max(_LEAST_STEP, round(tape.period / TICK))
        # Cameras and Matroska give no decoding times. They are the showing times, sorted and delayed.
        self._times = [(number - tape.reorder_depth) * self._step for number in range(tape.reorder_depth)]
        self._decoded_at: int | None = None
        self._latest, self._longest_pause = first.time, longest_pause(format)

    def write(self, coded: Coded) -> None:
        if coded.time < self._start:  # it refers to a picture from before the key frame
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
