"""Writes a clip or a segment by copying its packets into a file as they are."""

from __future__ import annotations

import heapq
import itertools
import math
import sys
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path

import av

from .containers import ISO_FORMATS, LONGEST_GUESS, MILLISECOND, TICK, VideoFile, can_hold
from .encoded_clip import EncodedClip
from .key_frames import Layout
from .packet_buffer import PacketBuffer, StoredPacket
from .sound import SoundTrack
from .timing import longest_pause

_LEAST_STEP = 2 * MILLISECOND  # AVI counts in 600ths of a second
_LOOK_AHEAD, _MOST_REORDERED = 32, 16  # packets
_EMPTY_HEVC_HEADER = 23  # This many bytes hold no parameter set.


def _add_stream(
    container: av.container.OutputContainer, buffer: PacketBuffer, layout: Layout
) -> av.VideoStream:
    stream = container.add_stream_from_template(buffer.template, opaque=True)
    codec = stream.codec_context
    codec.height, codec.width = layout.size
    codec.extradata = layout.headers or codec.extradata
    stream.time_base = TICK
    return stream


def fits(format: str, buffer: PacketBuffer, key_frame: StoredPacket, layout: Layout) -> bool:
    """Returns whether a file of this format can hold a copy of the packets from `key_frame` on."""

    def start(trial: av.container.OutputContainer) -> av.VideoStream:
        stream = _add_stream(trial, buffer, layout)
        packet = key_frame.to_packet()
        packet.stream, packet.time_base, packet.pts, packet.dts = stream, TICK, 0, 0
        trial.mux(packet)  # Some muxers refuse only now, as MOV does VP9, and AVI an MP4's H.264.
        return stream

    if format == "mpegts" and buffer.template.codec_context.name == "mpeg4" and not layout.headers:
        return False  # A transport stream has no place for headers that are not in the packets.
    return can_hold(format, start)


def open_clip(
    path: Path,
    format: str,
    buffer: PacketBuffer,
    packets: Iterable[StoredPacket],
    layout: Layout,
    sound: av.AudioStream | None,
    threads: int,
) -> CopiedClip | EncodedClip:
    """Returns a file for a clip or a segment whose video begins with `packets`, the first of which is a key frame.

    Frames that an edit hides must stay hidden. An MP4's own edit list can hide those at its start. Any others
    can be left out only by encoding the clip again, with up to `threads` threads.
    """
    following = iter(packets)
    first = next(following)
    shown = (each.time for each in packets if not each.hidden and each.time >= first.time)
    start = min(itertools.islice(shown, _LOOK_AHEAD), default=first.time)
    is_encoded = first.number <= buffer.last_hidden_reference or (first.hidden and format not in ISO_FORMATS)
    with ExitStack() as on_failure:
        file = VideoFile(path, format)
        on_failure.callback(file.close)
        if is_encoded:
            made: CopiedClip | EncodedClip = EncodedClip(file, format, buffer, start, sound, threads)
        else:
            group = itertools.takewhile(lambda each: not each.key, itertools.islice(following, _LOOK_AHEAD))
            times = [first.time, *(each.time for each in group)]
            made = CopiedClip(file, format, buffer, times, start, layout, sound)
        on_failure.pop_all()
    return made


class CopiedClip:
    """A file that holds the source's own packets. `times` are those of its first few, and `start` becomes time 0.

    In an open GOP, frames that follow the first key frame are shown before it, and need the pictures of the file
    before. They are kept, so that the files together hold every packet, but they are not shown.
    """

    def __init__(
        self,
        file: VideoFile,
        format: str,
        buffer: PacketBuffer,
        times: Sequence[float],
        start: float,
        layout: Layout,
        sound: av.AudioStream | None,
    ) -> None:
        self.file, self._start = file, start
        self._stream = _add_stream(file.container, buffer, layout)
        if buffer.has_alpha:
            self._stream.metadata["alpha_mode"] = "1"
        if buffer.aspect:
            file.set_aspect(buffer.aspect)
        if len(self._stream.codec_context.extradata or b"") > _EMPTY_HEVC_HEADER:
            file.tag_hevc()
        self._sound = None if sound is None else SoundTrack(file.container, format, sound)
        self.has_sound = sound is not None
        self._first_sound = -math.inf if format in ISO_FORMATS else 0.0  # An edit list hides what is earlier.
        # Matroska has no times before 0, and would move the whole file.
        self._first_shown = 0 if format in ("matroska", "webm") else -sys.maxsize
        self._step = max(_LEAST_STEP, round(buffer.period / TICK))
        passed = (sum(each > time for each in times[:place]) for place, time in enumerate(times))
        self._buffer, depth = buffer, max(buffer.reorder_depth, *passed)
        lead = round((min(times) - start) / TICK)
        # Cameras and Matroska give no decoding times. They are the showing times, sorted and delayed.
        self._times = [lead + number * self._step for number in range(-depth, 0)]
        self._decoded_at: int | None = None
        self._latest, self._longest_pause = times[0], longest_pause(format)

    def write(self, stored: StoredPacket) -> None:
        if stored.hidden and stored.time >= self._start:  # It follows the trimmed end.
            return
        if stored.time > self._latest:
            self._start += max(0, stored.time - self._latest - self._longest_pause)
            self._latest = stored.time
        shown = round((stored.time - self._start) / TICK)
        decoded = heapq.heappushpop(self._times, shown)
        if (last := self._decoded_at) is not None:
            if shown < last and len(self._times) < _MOST_REORDERED:  # The stream has begun to reorder more.
                heapq.heappush(self._times, last)
                self._buffer.reorder_depth = len(self._times)
            decoded = max(decoded, last + _LEAST_STEP)
            self._step = decoded - last
        self._decoded_at = decoded
        packet = stored.to_packet()
        packet.stream, packet.time_base = self._stream, TICK
        packet.pts, packet.dts, packet.duration = (
            max(shown, decoded, self._first_shown),
            decoded,
            min(self._step, LONGEST_GUESS),
        )
        self.file.write(packet)

    def write_sound(self, stored: StoredPacket) -> None:
        if self._sound is not None and (seconds := stored.time - self._start) >= self._first_sound:
            for packet in self._sound.packets(stored, seconds):
                self.file.write(packet)

    def save(self) -> None:
        if self.file.is_quiet:
            self.file.save()

    def close(self) -> None:
        try:
            for packet in self._sound.finish() if self._sound else ():
                self.file.write(packet)
        finally:
            self.file.close()
