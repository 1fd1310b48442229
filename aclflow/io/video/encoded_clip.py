"""Writes a clip by decoding its packets and encoding the pictures again."""

from __future__ import annotations

from fractions import Fraction

import av

from ..pyav import display_matrix
from .containers import TICK, VideoFile
from .packet_buffer import PacketBuffer, StoredPacket, copy_of
from .sound import SoundTrack

# Both are close to lossless, and hold no frame back, so that a crash loses none.
_H264 = "libx264", {"preset": "veryfast", "crf": "14", "tune": "zerolatency"}
_VP9 = "libvpx-vp9", {"deadline": "realtime", "cpu-used": "6", "crf": "15", "b": "0", "lag-in-frames": "0"}


class EncodedClip:
    """A clip of an edited video, for when a copy of its packets would show frames that the edit hides.

    It takes the same packets as a `CopiedClip`, from a key frame on, and starts at time 0 with the first
    frame that is shown, whose own time is `start`.
    """

    def __init__(
        self,
        file: VideoFile,
        format: str,
        buffer: PacketBuffer,
        start: float,
        sound: av.AudioStream | None,
        threads: int,
    ) -> None:
        self.file, self._buffer, self._format, self._start = file, buffer, format, start
        self._template, self.has_sound = sound, sound is not None
        self._sound: SoundTrack | None = None
        self._early_sound: list[StoredPacket] = []  # The file has no streams until a frame has been decoded.
        self._decoder = copy_of(buffer.template).codec_context
        self._decoder.thread_count, self._threads = 1, threads
        self._stream: av.VideoStream | None = None
        self._offset = 0.0
        self._last_time: float | None = None

    def write(self, stored: StoredPacket) -> None:
        packet = stored.to_packet()
        packet.pts = None if stored.hidden else stored.pts  # So a frame with no stamp is a hidden one.
        self._decode(packet)

    def write_sound(self, stored: StoredPacket) -> None:
        if stored.time >= self._start:
            self._early_sound.append(stored)
        while self._sound is not None and self._early_sound:
            first = self._early_sound.pop(0)
            for packet in self._sound.packets(first, first.time - self._start):
                self.file.write(packet)

    def _decode(self, packet: av.Packet[av.stream.Stream] | None) -> None:
        try:
            frames = self._decoder.decode(packet)
        except av.FFmpegError:  # The reader has counted this packet as damaged.
            return
        for frame in frames:
            if frame.pts is not None:
                frame.pts, frame.time_base = round(self._time_of(frame.pts) / TICK), TICK
                frame.pict_type = av.video.frame.PictureType.NONE
                self._encode(self._stream or self._add_stream(frame), frame)

    def _time_of(self, stamp: int) -> float:
        """Returns a frame's time in the clip. FFmpeg's stamps may go back where two edits meet."""
        seconds, last = float(stamp * (self._buffer.template.time_base or TICK)), self._last_time
        if last is None or seconds + self._offset < last + self._buffer.period / 10:
            self._offset = (0.0 if last is None else last + self._buffer.period) - seconds
        self._last_time = seconds + self._offset
        return self._last_time

    def _add_stream(self, first: av.VideoFrame) -> av.VideoStream:
        encoder, options = _VP9 if self._format == "webm" else _H264
        rate = Fraction(1 / self._buffer.period).limit_denominator(1001)
        stream = self.file.container.add_stream(encoder, rate, options)
        assert isinstance(stream, av.VideoStream)
        codec = stream.codec_context
        formats = [each.name for each in codec.codec.video_formats or ()]
        codec.width, codec.height, codec.thread_type = first.width, first.height, "SLICE"
        codec.thread_count = self._threads
        codec.pix_fmt = first.format.name if first.format.name in formats else "yuv444p"
        codec.time_base = 1 / rate if self._format == "avi" else TICK
        codec.colorspace, codec.color_range = first.colorspace, first.color_range
        codec.color_trc, codec.color_primaries = first.color_trc, first.color_primaries
        if self._buffer.aspect:
            self.file.set_aspect(self._buffer.aspect)
        stream.set_display_matrix(display_matrix(first))
        self._stream = stream
        if self._template is not None:
            self._sound = SoundTrack(self.file.container, self._format, self._template)
        return stream

    def _encode(self, stream: av.VideoStream, frame: av.VideoFrame | None) -> None:
        for packet in stream.encode(frame):
            packet.duration = round(self._buffer.period / packet.time_base)
            self.file.write(packet)

    def save(self) -> None:
        if self.file.is_quiet:
            self.file.save()

    def close(self) -> None:
        try:
            self._decode(None)
            if self._stream is not None:
                self._encode(self._stream, None)
            for packet in self._sound.finish() if self._sound else ():
                self.file.write(packet)
        finally:
            self.file.close()
