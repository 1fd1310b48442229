"""Moves a file to a key frame before a time, and checks that it has got there."""

from __future__ import annotations

import itertools
from contextlib import suppress

import av
import av.logging

from .nal_units import NalReader

SOUND_SECONDS = 1.5  # by how much a file may store its sound before or after the picture
_SEEKABLE = "mov", "matroska", "mpegts", "avi", "flv", "nut"
_UNSTAMPED = "h264", "hevc", "mpeg"  # formats in which some packets, or all, do not say when they are shown
_NEAR_SECONDS = 1.0  # so little is quicker to read than to seek over
_PROBES, _LAST_PROBE_BYTES = 16, 64 << 10


class SeekFailure(Exception):
    """A seek has left the file at an unknown place, so it must be opened again."""


def has_packet_times(stream: av.VideoStream) -> bool:
    """Returns whether a file's packets say when their frames are shown. AVI's have the order of decoding."""
    format = stream.container.format.name
    return not (format in _UNSTAMPED or (format == "avi" and stream.codec_context.has_b_frames))


def start_time_of(stream: av.VideoStream) -> float:
    """Returns the time in seconds at which a file's video begins."""
    return float((stream.start_time or 0) * (stream.time_base or 0))


def seek(container: av.container.InputContainer, stream: av.VideoStream, seconds: float) -> bool:
    """Moves to where decoding gives every frame from `seconds` on. Returns False if it has not moved at all.

    Demuxers go by the time of decoding, or land between key frames, so each attempt is checked, and the next goes
    further back. It raises `SeekFailure` if none is right.
    """
    if not (container.format.name.startswith(_SEEKABLE) and has_packet_times(stream) and stream.time_base):
        return False
    tick = stream.time_base.numerator / stream.time_base.denominator
    first = start_time_of(stream)
    seconds = (
        min(seconds, first + (container.duration or 0) / av.time_base + 1) if container.duration else seconds
    )
    if seconds < first + _NEAR_SECONDS or not container.size:
        return False
    with suppress(av.FFmpegError, IndexError, OverflowError), av.logging.Capture():
        if container.format.name == "mpegts" and not _times_rise(container, stream):
            raise SeekFailure
        back, reader = 0.0, NalReader(stream.codec_context)
        while (target := seconds - back) > first:
            container.seek(round(target / tick), stream=stream)
            if _starts_by(container, stream, reader, round(seconds / tick)):
                container.seek(round(target / tick), stream=stream)
                return True
            back = max(1.0, 4 * back)
    raise SeekFailure


def _starts_by(
    container: av.container.InputContainer, stream: av.VideoStream, reader: NalReader, latest: int
) -> bool:
    """Reads on, and returns whether decoding can start at a packet that is shown no later than `latest`."""
    is_avi = container.format.name == "avi"
    for packet in container.demux(stream):
        shown = packet.dts if is_avi else packet.pts
        if reader.entry(packet):  # The times of hidden packets overlap those of the edit before.
            return shown is not None and shown <= latest and not packet.is_discard
        if packet.dts is not None and packet.dts > latest:
            break
    return False


def _times_rise(container: av.container.InputContainer, stream: av.VideoStream) -> bool:
    """Returns whether a transport stream's clock runs on, which that of several joined recordings does not."""
    size, times = container.size or 0, list[int]()
    places = {size * number // _PROBES for number in range(_PROBES)} | {max(0, size - _LAST_PROBE_BYTES)}
    for place in sorted(places):
        container.seek(place, unsupported_byte_offset=True)
        times += itertools.islice((each.dts for each in container.demux(stream) if each.dts is not None), 1)
    return times == sorted(times)
