"""Puts a source's sound in a video file: as it is if the file can hold it, and otherwise converted."""

from __future__ import annotations

import io
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import av

from .containers import can_hold
from .packet_buffer import StoredPacket

# FFmpeg accepts other codecs in these formats too, but most players then give no sound.
_BROADCAST = "aac", "mp3", "ac3", "eac3"
_PLAYABLE = {
    "mp4": (*_BROADCAST, "opus", "flac", "alac"),
    "mov": (*_BROADCAST, "alac", "pcm_mulaw", "pcm_alaw", "pcm_s16le", "pcm_s16be", "pcm_s24le"),
    "mpegts": (*_BROADCAST, "mp2", "opus"),
    "hls": _BROADCAST,
    "rtsp": ("aac", "opus", "pcm_mulaw", "pcm_alaw"),
    "webm": ("opus", "vorbis"),
    "avi": ("mp3", "ac3", "pcm_mulaw", "pcm_alaw", "pcm_s16le"),
}
_AAC_RATES = 8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000
_OPUS_RATE = 48000
_MOST_BITS, _BITS_A_SAMPLE = 80_000, 4  # for each channel
_SLIP_SECONDS = 0.06  # Converted sound is put back in step once it is this far out.
_LONGEST_FILLED = 2.0


def _copy_stream(container: av.container.OutputContainer, template: av.AudioStream) -> av.AudioStream:
    stream = container.add_stream_from_template(template, opaque=True)
    stream.time_base = Fraction(1, template.codec_context.sample_rate)
    return stream


def can_copy(format: str, template: av.AudioStream) -> bool:
    """Returns whether a file of this format can hold the sound as it is."""
    codec = template.codec_context.codec.canonical_name
    if format in _PLAYABLE:
        return codec in _PLAYABLE[format] and (format != "rtsp" or codec != "aac" or _has_header(template))

    def start(trial: av.container.OutputContainer) -> av.AudioStream:
        stream = _copy_stream(trial, template)
        trial.start_encoding()
        return stream

    return codec == "aac" or can_hold(format, start)


def _has_header(template: av.AudioStream) -> bool:
    return bool(template.codec_context.extradata)


class SoundTrack:
    """The track of sound in one file of FFmpeg's `format`. Make it after the video's stream, and before any packet.

    `template` is `PacketBuffer.sound`. What the format cannot hold becomes AAC, or Opus in WebM. The packets that
    the methods yield are ready to be written, and their times always rise.
    """

    def __init__(
        self, container: av.container.OutputContainer, format: str, template: av.AudioStream
    ) -> None:
        source = template.codec_context
        self._last: int | None = None  # the start of the last packet that was copied, in samples
        self._next: int | None = None  # the start of the next frame that is converted
        self._decoder: av.AudioCodecContext | None = None
        self._filter: av.BitStreamFilterContext | None = None
        if can_copy(format, template):
            self._stream, self._rate = _copy_stream(container, template), source.sample_rate
            self._tick = Fraction(1, self._rate)
            if source.name == "aac" and not _has_header(template) and format not in ("mpegts", "hls"):
                # FFmpeg would do this itself, but not in a fragmented MP4.
                self._filter = av.BitStreamFilterContext("aac_adtstoasc", template)
            return
        self._owner = av.open(io.BytesIO(), "w", "null")
        self._decoder = self._owner.add_stream_from_template(template, opaque=True).codec_context
        is_opus, channels = format == "webm", min(2, source.layout.nb_channels)
        rates = (each for each in _AAC_RATES if each >= source.sample_rate)
        self._rate = _OPUS_RATE if is_opus else next(rates, _AAC_RATES[-1])
        stream = container.add_stream(
            "libopus" if is_opus else "aac", self._rate, {} if is_opus else {"aac_coder": "fast"}
        )
        assert isinstance(stream, av.AudioStream)
        codec = stream.codec_context
        codec.layout, codec.time_base = "mono" if channels == 1 else "stereo", Fraction(1, self._rate)
        codec.bit_rate = channels * min(_MOST_BITS, _BITS_A_SAMPLE * source.sample_rate)
        self._stream, self._resampler = stream, av.AudioResampler(codec.format, codec.layout, self._rate)

    def packets(self, stored: StoredPacket, seconds: float) -> Iterator[av.Packet[Any]]:
        """Yields the packets for a stored one that starts at `seconds` in the file."""
        packet, start = stored.to_packet(), round(seconds * self._rate)
        if self._decoder is not None:
            yield from self._converted(self._decoder, packet, start)
            return
        if self._last is not None and start < self._last - _SLIP_SECONDS * self._rate:
            return  # Its clock has gone back, to a time that has its sound already.
        if self._filter is not None:
            try:
                [packet] = self._filter.filter(packet)
            except (av.FFmpegError, ValueError):  # It is damaged.
                return
        # Matroska counts in milliseconds.
        self._last = start if self._last is None else max(start, self._last + self._rate // 1000 + 1)
        packet.stream, packet.time_base = self._stream, self._tick
        packet.pts = packet.dts = self._last
        packet.duration = round(stored.duration * self._rate)
        yield packet

    def _converted(
        self, decoder: av.AudioCodecContext, packet: av.Packet[Any], start: int
    ) -> Iterator[av.Packet[Any]]:
        packet.pts = None
        try:
            frames = [each for frame in decoder.decode(packet) for each in self._resampler.resample(frame)]
        except (av.FFmpegError, ValueError):  # The packet is damaged, and becomes silence.
            return
        gap = 0 if self._next is None else start - self._next
        if gap < -_SLIP_SECONDS * self._rate:
            return
        if self._next is None or gap > _LONGEST_FILLED * self._rate:
            self._next = start
        elif gap > _SLIP_SECONDS * self._rate:
            frames.insert(0, self._silence(gap))
        for frame in frames:
            frame.pts, frame.time_base = self._next, Fraction(1, self._rate)
            self._next += frame.samples
            yield from self._stream.encode(frame)

    def _silence(self, samples: int) -> av.AudioFrame:
        codec = self._stream.codec_context
        frame = av.AudioFrame(codec.format.name, codec.layout.name, samples)
        frame.sample_rate = self._rate
        for plane in frame.planes:
            plane.update(bytes(plane.buffer_size))
        return frame

    def finish(self) -> Iterator[av.Packet[Any]]:
        """Yields the packets that are still in the encoder. Call it once, before the file is closed."""
        if self._next is not None:
            yield from self._stream.encode(None)
