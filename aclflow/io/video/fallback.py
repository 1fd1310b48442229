"""Moves a stream from a hardware decoder that has failed to a software one, without losing a frame."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias

import av

from ...graph.errors import DeviceError
from .packet_buffer import copy_of

Decode: TypeAlias = Callable[["av.Packet[Any] | None"], list[av.VideoFrame]]
_MOST_PACKETS, _MOST_BYTES = 2048, 64 << 20  # Some cameras send no key frames after their first.


class FallbackCodec:
    """A stream's hardware decoder, which keeps the recent packets so that software can decode them again.

    Those are the packets from the key frame before the last, since frames leave a decoder later than their
    packets enter it. `on_failure` is called with the reason when the software decoder takes over. A decoder that
    may hold back more frames than lie between two key frames gives that number as its `delay`.
    """

    def __init__(
        self, decode: Decode, stream: av.VideoStream, on_failure: Callable[[str], None], delay: int = 0
    ) -> None:
        self._delay = delay
        self._decode, self._stream, self._on_failure = decode, stream, on_failure
        self._software: av.VideoCodecContext | None = None
        self._earlier: list[av.Packet[av.VideoStream]] = []
        self._latest: list[av.Packet[av.VideoStream]] = []
        # These are the stamps of the frames that those packets have given.
        self._given: deque[int | None] = deque(maxlen=4 * _MOST_PACKETS)
        self._latest_bytes = 0

    def decode(self, packet: av.Packet[av.VideoStream] | None) -> list[av.VideoFrame]:
        """Works as a codec's `decode` does."""
        if (software := self._software) is not None:
            frames = software.decode(packet)
            if frames and frames[0].key_frame and (aspect := software.sample_aspect_ratio):
                self._stream.codec_context.sample_aspect_ratio = aspect  # Pictures take theirs from there.
            # Hardware may have given frames that software still held back when it took over.
            if self._given and (frames := self._without_given(frames)):
                self._given.clear()
            return frames
        if packet is not None:
            is_start = packet.is_keyframe and len(self._latest) >= self._delay
            if is_start or len(self._latest) >= _MOST_PACKETS or self._latest_bytes > _MOST_BYTES:
                self._forget_earlier()
            self._latest.append(packet)
            self._latest_bytes += packet.size
        try:
            frames = self._decode(packet)
        except (av.error.ExternalError, av.error.MemoryError) as error:  # Other errors come of the stream.
            return self._decode_again(error.strerror or "an unknown error", is_last=packet is None)
        except DeviceError as error:
            return self._decode_again(str(error), is_last=packet is None)
        for frame in frames:
            self._given.append(frame.pts)
        return frames

    def reset(self) -> None:
        """Has the decoder start afresh, once it has given up all its frames."""
        (self._software or self._stream.codec_context).flush_buffers()
        self._earlier, self._latest, self._latest_bytes = [], [], 0
        self._given.clear()

    def _forget_earlier(self) -> None:
        # Packets before a stream's first key frame may have given no frames, so those without stamps are not counted.
        starts_well = bool(self._earlier) and self._earlier[0].is_keyframe
        for packet in self._earlier:
            if (
                not packet.is_discard
                and (starts_well or packet.pts is not None)
                and packet.pts in self._given
            ):
                self._given.remove(packet.pts)
        self._earlier, self._latest, self._latest_bytes = self._latest, [], 0

    def _decode_again(self, reason: str, *, is_last: bool) -> list[av.VideoFrame]:
        """Starts the software decoder, and returns the frames of the kept packets that have not been given yet."""
        self._on_failure(reason)
        software = self._software = copy_of(self._stream).codec_context
        software.thread_type = "SLICE"  # Threads that take whole frames can lose the last ones of a stream.
        packets, frames = [*self._earlier, *self._latest, *[None] * is_last], []
        self._earlier, self._latest = [], []
        for packet in packets:
            with suppress(av.FFmpegError):  # The hardware decoder has had the damage counted.
                frames += self._without_given(software.decode(packet))
        if frames:
            self._given.clear()
        return frames

    def _without_given(self, frames: list[av.VideoFrame]) -> list[av.VideoFrame]:
        missing = []
        for frame in frames:
            if frame.pts in self._given:  # Frames without stamps are thereby counted.
                self._given.remove(frame.pts)
            else:
                missing.append(frame)
        return missing
