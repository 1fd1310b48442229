"""Drives the hardware decoders that FFmpeg has as codecs of their own, such as `h264_v4l2m2m` and `h264_qsv`.

Unlike an accelerated software decoder, these do their own parsing, and cannot be relied on for anything but pixels.
They round or lose timestamps, may pad the picture, and omit colour tags, rotation and aspect ratio. Those of V4L2
cannot be flushed, and may hang when the size changes.
"""

from __future__ import annotations

from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import av
import numpy as np

from ...graph.errors import DeviceError
from .nal_units import NalReader
from .orientation import UPRIGHT, Orientation, orientation_of
from .packet_buffer import copy_of

# In these, a packet is one frame, and every decoder must give the very same pixels.
CODECS = "h264", "hevc", "vp9", "av1"
LONGEST_DELAY = 64  # packets that may enter a decoder before the frame of an earlier one leaves it
_MOST_BEFORE_KEY_FRAME = 1024
_FORMATS = "yuv420p", "yuvj420p", "yuv420p10le"
_HARDWARE_FORMATS = *_FORMATS, "nv12", "nv21", "p010le"
_MOST_PADDING = 128
_TICKS = 40  # between the stamps of two packets, in milliseconds, which V4L2's and QSV's units hold exactly
_BT601, _UNSTATED, _FULL_RANGE = 6, 2, 2


def open_decoder(name: str, like: av.VideoCodecContext | None = None) -> av.VideoCodecContext:
    """Opens the decoder of this name, for the stream of the software decoder `like`. Raises FFmpeg's errors."""
    codec = av.CodecContext.create(name, "r")
    assert isinstance(codec, av.VideoCodecContext)
    codec.options = {"pkt_timebase": "1/1000"}  # Without it, V4L2 turns every stamp into zero.
    if name.endswith("_amf"):
        codec.options["timestamp_mode"] = (
            "0"  # Each frame keeps its packet's stamp. By default they are sorted.
        )
    codec.width, codec.height = (like.width, like.height) if like else (640, 480)
    if like and like.extradata:
        codec.extradata = like.extradata
    codec.open()
    return codec


class _Description(NamedTuple):
    """What the software decoder says of the frames from one key frame on."""

    width: int
    height: int
    pixels: str
    tags: tuple[int, int, int, int]
    turn: Orientation
    aspect: Fraction | None


class _Sent(NamedTuple):
    """A packet that is in the decoder."""

    pts: int | None
    is_key: bool
    is_shown: bool


def _luma(frame: av.VideoFrame) -> np.ndarray[Any, Any]:
    plane: Any = frame.planes[0]
    rows = np.frombuffer(plane, "u2" if frame.format.components[0].bits > 8 else "u1").reshape(
        plane.height, -1
    )
    return np.asarray(rows[:, : frame.width] >> (6 if frame.format.name == "p010le" else 0))


def packet_of(data: Any) -> av.Packet[Any]:
    """Returns a packet with a copy of these bytes, and no stamp or flag."""
    packet: av.Packet[Any] = av.Packet(len(memoryview(data)))
    packet.update(data)
    return packet


class StandaloneDecoder:
    """Decodes a stream with the hardware decoder `name`, and gives frames that are described as software's are.

    Software decodes the first key frame too, and any that may change the format. That gives the description, and
    a picture which the hardware's must equal. After a change or a flush, a new hardware decoder is opened.
    `on_damage` is called for each frame that the hardware leaves out in mid-stream.
    """

    def __init__(self, name: str, stream: av.VideoStream, on_damage: Callable[[], None]) -> None:
        self._name, self._stream, self._on_damage = name, stream, on_damage
        self._software, self._reader = copy_of(stream).codec_context, NalReader(stream.codec_context)
        self._software.thread_count = 1
        self._codec: av.VideoCodecContext | None = None
        self._description: _Description | None = None
        self._headers: list[bytes] | None = None
        self._expected: np.ndarray[Any, Any] | None = None  # the luma of the next key frame
        self._cropper: av.filter.Graph | None = None
        self._sent: dict[int, _Sent] = {}  # by the packet's number
        self._count = self._without_frame = 0
        self._start_pts: int | None = None  # set while packets may be shown before the first key frame
        self._last_pts: int | None = None

    def decode(self, packet: av.Packet[Any] | None) -> list[av.VideoFrame]:
        """Works as a codec's `decode` does, but may go on after None. Every failure is a `DeviceError`."""
        try:
            return self._drain() if packet is None else self._decode(packet)
        except (av.FFmpegError, DeviceError) as error:
            self._codec = None
            reason = error.strerror if isinstance(error, av.FFmpegError) else error
        raise DeviceError(f"{self._name}: {reason}")

    def _decode(self, packet: av.Packet[Any]) -> list[av.VideoFrame]:
        if packet.has_sidedata("new_extradata"):
            raise DeviceError("it cannot be given the stream's new header")
        frames = self._prepare_for(packet) if packet.is_keyframe else []
        self._without_frame += 1
        if self._codec is None:
            if self._without_frame > _MOST_BEFORE_KEY_FRAME:
                raise DeviceError("the stream has no key frame")
            return frames
        if packet.pts is None or self._start_pts is None or packet.pts > self._start_pts:
            self._start_pts = None
        is_leading = (
            self._start_pts is not None and packet.pts != self._start_pts
        )  # Its references are missing.
        self._count += 1
        self._sent[self._count] = _Sent(packet.pts, packet.is_keyframe, not (packet.is_discard or is_leading))
        numbered = packet_of(packet)
        numbered.pts = numbered.dts = self._count * _TICKS
        numbered.is_keyframe = packet.is_keyframe
        frames += self._restored(self._codec.decode(numbered))
        if self._without_frame >= LONGEST_DELAY:
            raise DeviceError("it gives no frames")
        while self._sent and (oldest := next(iter(self._sent))) <= self._count - 2 * LONGEST_DELAY:
            if self._sent.pop(oldest).is_shown:
                self._on_damage()
        return frames

    def _prepare_for(self, key: av.Packet[Any]) -> list[av.VideoFrame]:
        """Opens a decoder for a key frame if it needs a new one, and returns the last frames of the old one."""
        frames, headers = [], self._reader.sequence_headers(key)
        if self._description is None or headers is None or (headers and headers != self._headers):
            description, picture = self._describe(key)
            if description != self._description or headers != self._headers:
                frames = self._drain() if self._codec else []
                self._description, self._headers, self._expected = description, headers, _luma(picture)
        if self._codec is None:
            self._codec, self._cropper = open_decoder(self._name, self._software), None
            self._start_pts, self._last_pts, self._without_frame = key.pts, None, 0
        return frames

    def _describe(self, key: av.Packet[Any]) -> tuple[_Description, av.VideoFrame]:
        software = self._software
        plain = packet_of(key)  # It has no flag that would discard its frame.
        frames = [*software.decode(plain), *software.decode(None)]
        software.flush_buffers()
        if not frames or frames[0].interlaced_frame:
            raise DeviceError("it needs progressive video with whole key frames")
        frame = frames[0]
        if (pixels := frame.format.name) not in _FORMATS:
            raise DeviceError(f"it needs 4:2:0 of 8 or 10 bits, not {pixels}")
        matrix, levels = frame.colorspace, frame.color_range
        if pixels == "yuvj420p":  # That name implies these.
            matrix, levels = _BT601 if matrix == _UNSTATED else matrix, _FULL_RANGE
        tags = matrix, levels, frame.color_trc, frame.color_primaries
        turn, aspect = orientation_of(frame), software.sample_aspect_ratio
        return _Description(frame.width, frame.height, pixels, tags, turn, aspect), frame

    def _drain(self) -> list[av.VideoFrame]:
        if (codec := self._codec) is None:
            if self._description is None and self._without_frame:
                raise DeviceError("the stream has no key frame")
            return []
        frames, self._codec = self._restored(codec.decode(None)), None
        missing, last = [each.pts for each in self._sent.values() if each.is_shown], self._last_pts
        self._sent.clear()
        if any(pts is None or last is None or pts > last for pts in missing):
            raise DeviceError("it kept the last frames")
        for _ in missing:
            self._on_damage()
        return frames

    def _restored(self, frames: list[av.VideoFrame]) -> list[av.VideoFrame]:
        """Returns those of the hardware's frames that are to be shown, with their own stamps and descriptions."""
        restored, described = [], self._description
        assert described is not None
        for frame in frames:
            self._without_frame = 0
            if frame.pts is None or (sent := self._sent.pop(round(frame.pts / _TICKS), None)) is None:
                raise DeviceError("it loses the frames' timestamps")
            if frame.format.name not in _HARDWARE_FORMATS:
                raise DeviceError(f"it gives pixels in the format {frame.format.name}")
            frame = self._cropped(frame, described.width, described.height)
            if sent.is_key and self._expected is not None:
                if not np.array_equal(_luma(frame), self._expected):
                    raise DeviceError("its picture differs from the software decoder's")
                self._expected = None
                if described.aspect:
                    self._stream.codec_context.sample_aspect_ratio = described.aspect
            if sent.is_shown:
                frame.pts = self._last_pts = sent.pts
                frame.key_frame = sent.is_key  # type: ignore[misc, unused-ignore]
                frame.colorspace, frame.color_range, frame.color_trc, frame.color_primaries = described.tags
                if described.turn != UPRIGHT:
                    frame.opaque = described.turn
                restored.append(frame)
        return restored

    def _cropped(self, frame: av.VideoFrame, width: int, height: int) -> av.VideoFrame:
        """Returns the frame without the padding that makes 1,088 rows of 1,080. It copies no pixels."""
        if (frame.width, frame.height) == (width, height):
            return frame
        if not (0 <= frame.width - width < _MOST_PADDING and 0 <= frame.height - height < _MOST_PADDING):
            raise DeviceError(f"it gives {frame.width}x{frame.height} pixels for {width}x{height}")
        if (graph := self._cropper) is None:
            graph = self._cropper = av.filter.Graph()
            graph.threads = 1
            source = graph.add_buffer(
                width=frame.width, height=frame.height, format=frame.format, time_base=Fraction(1, 1000)
            )
            graph.link_nodes(
                source, graph.add("crop", f"{width}:{height}:0:0:exact=1"), graph.add("buffersink")
            )
            graph.configure()
        graph.vpush(frame)
        return graph.vpull()
