"""Puts a source's sound where its frames have been put in a video that is encoded anew."""

from __future__ import annotations

import io
import logging
import math
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import av

from .frame_sound import Sound, SoundFormat
from .packet_buffer import StoredPacket
from .sound import SoundTrack

_log = logging.getLogger("aclflow")
_SLIP_SECONDS = 0.1  # The sound is moved once the frames are this far from where it would have them.
_OVERLAP_SECONDS, _ROUNDING = 0.03, 1e-3
_LONGEST_SILENCE = 60.0  # A longer gap is left empty.
_FIRST_WAIT = 0.7  # An MP4 is not started until each of its tracks has a packet.
_SILENT_ENCODERS = {
    "aac": "aac",
    "opus": "libopus",
    "mp3": "libmp3lame",
    "mp2": "mp2",
    "ac3": "ac3",
    "eac3": "eac3",
}
_PCM_SECONDS = 0.02


class SoundPlacer:
    """Gives sound its times in a video whose first frame is at `start`, and then makes its packets.

    The sound runs on through frames that were left out. Where the source had none, as while it reconnected,
    silence is put in, since many players take no notice of a gap. `source` names the source in a warning.
    """

    def __init__(self, format: SoundFormat, start: float, source: str) -> None:
        self._format, self._source, self._start = format, source, start
        self._serial, self._is_usable = format.serial, True
        self._shift: float | None = None  # from the clock of the packets to that of the video
        self._waiting: deque[StoredPacket] = deque()
        self._placed: deque[tuple[float, StoredPacket]] = deque()
        self._end = start  # of what has been written
        self._has_begun = False
        self._knows_end = True  # whether the last packet said how long it lasts
        self._track: SoundTrack | None = None

    def open(self, container: av.container.OutputContainer, format: str) -> None:
        """Adds the track to a container that has its stream of video. Sound that FFmpeg refuses is left out."""
        try:
            with av.open(io.BytesIO(), "w", "null") as trial:
                SoundTrack(trial, format, self._format.template)
                trial.start_encoding()
        except (av.FFmpegError, ValueError):
            _log.warning("the sound of %r cannot be copied or converted, so it is left out", self._source)
        else:
            self._track = SoundTrack(container, format, self._format.template)
            self._end = (
                0.0 if format == "avi" else self._end
            )  # Its sound has no times, and plays from the start.

    def add(self, sound: Sound | None, position: float) -> None:
        """Takes the sound that came with a frame that is shown at `position`."""
        if sound is None:
            return
        if sound.format.serial != self._serial:
            self.add_rest(sound.earlier, position)
            self._serial, self._shift = sound.format.serial, None
            was_usable, self._is_usable = self._is_usable, sound.format.matches(self._format)
            if was_usable and not self._is_usable:
                _log.warning(
                    "the sound of %r has changed its format, so it is left out from here", self._source
                )
        self._waiting += sound.packets if self._is_usable else ()
        slips = self._shift is None or abs(position - sound.time - self._shift) > _SLIP_SECONDS
        self._place(sound.time, position if slips else math.inf)
        if slips:
            self._shift = position - sound.time

    def add_rest(self, packets: list[StoredPacket], until: float) -> None:
        """Takes the last packets of a connection, of which those that start before `until` are kept."""
        self._waiting += packets if self._is_usable else ()
        self._place(math.inf, until)

    def _place(self, before: float, until: float) -> None:
        """Places the packets from before a time on their own clock, or drops them if they fall after `until`."""
        waiting, shift = self._waiting, self._shift
        while waiting and waiting[0].time < before - _ROUNDING:
            packet = waiting.popleft()
            if shift is not None and packet.time + shift < until - _ROUNDING:
                self._placed.append((packet.time + shift, packet))

    def packets(self, now: float) -> Iterator[av.Packet[Any]]:
        """Yields the packets that start before `now` in the video."""
        placed, track = self._placed, self._track
        if track is None:
            placed.clear()
            return
        while placed and placed[0][0] < now:
            seconds, packet = placed.popleft()
            if seconds >= max(self._start - _ROUNDING, self._end - max(_OVERLAP_SECONDS, packet.duration)):
                yield from self._silence_until(track, seconds)
                yield from track.packets(packet, max(seconds, self._start))
                self._end = (
                    seconds + packet.duration if packet.duration else math.nextafter(seconds, math.inf)
                )
                self._has_begun, self._knows_end = True, packet.duration > 0
        if not self._has_begun and now > self._start + _FIRST_WAIT and (silence := self._silence):
            self._has_begun = True
            yield from self._silence_until(track, self._start + 3 * silence.duration)

    def _silence_until(self, track: SoundTrack, seconds: float) -> Iterator[av.Packet[Any]]:
        gap = seconds - self._end
        if self._knows_end and _OVERLAP_SECONDS < gap < _LONGEST_SILENCE and (silence := self._silence):
            for _ in range(int(gap / silence.duration + _ROUNDING)):
                yield from track.packets(silence, self._end)
                self._end += silence.duration

    @cached_property
    def _silence(self) -> StoredPacket | None:
        with suppress(av.FFmpegError, ValueError):
            return _silent_packet(self._format.template.codec_context)
        return None

    def finish(self) -> Iterator[av.Packet[Any]]:
        yield from self.packets(self._placed[-1][0] + 1 if self._placed else self._start)
        if self._track is not None:
            yield from self._track.finish()


def _silent_packet(source: av.AudioCodecContext) -> StoredPacket | None:
    """Returns a packet of silence that can stand among those of a source, if its codec allows that."""
    name, rate = source.codec.canonical_name, source.sample_rate
    encoder = name if name.startswith("pcm_") else _SILENT_ENCODERS.get(name)
    if encoder is None or (name == "aac" and source.profile not in ("LC", None)):
        return None
    chunks: list[bytes] = []
    has_headers = name == "aac" and not source.extradata  # as in a transport stream
    with av.open(SimpleNamespace(write=chunks.append), "w", "adts" if has_headers else "null") as container:
        stream = container.add_stream(encoder, rate)
        assert isinstance(stream, av.AudioStream)
        codec = stream.codec_context
        codec.layout = f"{source.layout.nb_channels}c"
        container.start_encoding()
        samples = codec.frame_size or round(_PCM_SECONDS * rate)
        frame = av.AudioFrame(
            codec.format.name, codec.layout.name, 4 * samples if codec.frame_size else samples
        )
        frame.sample_rate, frame.pts, frame.time_base = rate, 0, Fraction(1, rate)
        for plane in frame.planes:
            plane.update((b"\x80" if codec.format.name.startswith("u8") else b"\0") * plane.buffer_size)
        packets = [*stream.encode(frame), *stream.encode(None)]
        packet = packets[len(packets) // 2]
        container.mux(packet)
    data = b"".join(chunks) if has_headers else bytes(packet)
    return StoredPacket(data, 0.0, False, None, False, None, len(data), 0, True, samples / rate)
