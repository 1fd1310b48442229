"""Converts between PyAV's frames and aclflow's arrays."""

from __future__ import annotations

from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any, NamedTuple

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from ...graph.errors import SourceError
from ...graph.formats import video_matrix
from ...graph.protocols import ReadContext
from ...graph.records import Array
from ...graph.spec import SQUARE, Spec, image_spec
from ...graph.values import Datum
from ...ir.tone_mapping import transfer_and_primaries
from .cuda import PlaneCopier
from .hardware import Hardware
from .orientation import UPRIGHT, Orientation, orientation_of

# FFmpeg's names for aclflow's formats. A planar one takes its depth as a suffix.
_PLANAR = {
    "gray": "gray",
    "i420": "yuv420p",
    "i422": "yuv422p",
    "i444": "yuv444p",
    "i420a": "yuva420p",
    "i444a": "yuva444p",
}
_OTHERS = {
    ("nv12", 8): "nv12",
    ("nv21", 8): "nv21",
    ("p010", 10): "p010le",
    ("rgb", 8): "rgb24",
    ("rgb", 16): "rgb48le",
    ("rgba", 8): "rgba",
    ("rgba", 16): "rgba64le",
    ("gray", 32): "grayf32le",
}
_SEMI_PLANAR = {"nv12": "nv12", "nv21": "nv21", "p010le": "p010"}

# The numbers are those of ITU-T H.273.
MATRIX_CODES = {"bt709": 1, "fcc": 4, "bt601": 6, "smpte240m": 7, "bt2020": 9}
_MATRICES = {code: name for name, code in MATRIX_CODES.items()} | {5: "bt601", 10: "bt2020"}
_UNSTATED, _YCGCO = 2, 8
_UNSUPPORTED_MATRICES = {14: "ICtCp", 15: "Dolby Vision profile 5"}
_DOLBY_TAGS = "dvh1", "dvhe"
LIMITED_RANGE, FULL_RANGE = 1, 2
_JPEG_CODECS = "h264", "hevc", "mjpeg"  # In software, their 8-bit frames of full range are "yuvj".
_WIDEST_PIXEL = 10  # Beyond this, a stated aspect ratio is a camera's mistake.


class _Tags(NamedTuple):
    """The pixel format, the size and the colour tags that FFmpeg states for a decoded frame."""

    pixels: str
    height: int
    width: int
    matrix: int
    levels: int
    transfer: int
    primaries: int
    is_jpeg: bool = False  # whether a software decoder would call the format "yuvj", though this is not


# It reads the first fields of `_Tags`, and then the rotation, with no Python call.
_TAGS_AND_ROTATION = attrgetter(
    "format.name", "height", "width", "colorspace", "color_range", "color_trc", "color_primaries", "rotation"
)


def _pixel_format(spec: Spec) -> str:
    format, bits = str(spec.format), spec.bit_depth
    return _OTHERS.get((format, bits)) or _PLANAR[format] + (f"{bits}le" if bits > 8 else "")


def _planes(array: Array, spec: Spec) -> list[Array]:
    flat = array.reshape(-1)
    return [
        flat[start : start + height * width * channels].reshape(height, width, channels)
        for start, _, height, width, channels in spec.layouts
    ]


def _pixels(plane: Any, like: Array) -> Array:
    """Returns a view of a frame's plane without its padding. Decoders reuse planes, so it is never handed out."""
    step, size = plane.line_size, like.itemsize
    start = 0 if step > 0 else (1 - len(like)) * step
    return np.ndarray(like.shape, like.dtype, plane, start, (step, like.shape[2] * size, size))


def _copy_planes(frame: av.VideoFrame, turn: Orientation, array: Array, spec: Spec) -> None:
    """Copies the frame's planes upright. A gray frame that is described as YUV gets neutral chroma."""
    targets, planes = _planes(array, spec), frame.planes
    for target, plane in zip(targets, planes, strict=False):
        stored = turn.stored(target)
        stored[:] = _pixels(plane, stored)
    for target in targets[len(planes) :]:
        target[:] = 1 << (spec.bit_depth - 1)


def _layout(tags: _Tags, transposed: bool) -> tuple[str, int]:
    """Chooses the format and the depth that hold all of a frame, with the least conversion."""
    source = av.VideoFormat(tags.pixels, 4, 4)
    bits = source.components[0].bits
    alpha = source.has_palette or any(part.is_alpha for part in source.components)
    if tags.pixels.startswith("gray"):
        if tags.levels == LIMITED_RANGE and bits <= 10:  # This is film in black and white.
            return "i444", bits
        if bits > 8:  # These are measurements, such as of heat or depth.
            return "gray", 32 if "f" in tags.pixels else min(bits, 16)
    if source.is_rgb or source.is_bayer or len(source.components) < 3:
        deep = source.bits_per_pixel > 8 if source.is_bayer else bits > 8
        return "rgba" if alpha else "rgb", 16 if deep else 8
    chroma = source.chroma_height(4), source.chroma_width(4)
    whole = tags.height % 2 == tags.width % 2 == 0 and tags.matrix != _YCGCO
    if whole and chroma == (2, 2):
        return "i420a" if alpha else _SEMI_PLANAR.get(tags.pixels, "i420"), bits
    if whole and chroma == (4, 2) and not (transposed or alpha):
        return "i422", bits
    return "i444a" if alpha else "i444", bits


@dataclass(frozen=True, slots=True)
class _CopyPlan:
    """How frames with the same tags, orientation and aspect ratio become arrays that `spec` describes.

    `convert_to` is the pixel format to which they must first be converted, if any. `rows` is set if the planes can
    be copied as they are. It has each plane's offset in bytes, its height, and a type that is as long as a row.
    """

    spec: Spec
    turn: Orientation
    convert_to: str | None
    is_ycgco: bool
    rows: tuple[tuple[int, int, np.dtype[np.void]], ...] | None


@lru_cache(maxsize=64)
def _plan(tags: _Tags, turn: Orientation, aspect: tuple[int, int]) -> _CopyPlan:
    transposed = turn.transposed
    format, bits = _layout(tags, transposed)
    size = (tags.width, tags.height) if transposed else (tags.height, tags.width)
    spec = image_spec(*size, format, np.float32) if bits == 32 else image_spec(*size, format).at_depth(bits)
    shape = Fraction(*aspect[:: -1 if transposed else 1])
    spec = replace(spec, decoded=True, aspect=SQUARE if shape == 1 else shape)
    if format != "gray":
        transfer, primaries = transfer_and_primaries(tags.transfer, tags.primaries)
        spec = replace(spec, transfer=transfer, primaries=primaries)
    if spec.family == "yuv":
        jpeg = tags.is_jpeg or tags.pixels.startswith("yuvj")
        usual = "bt2020" if spec.transfer != "sdr" else "bt601" if jpeg else video_matrix(tags.height)
        full_range = jpeg or tags.levels == FULL_RANGE
        spec = replace(spec, matrix=_MATRICES.get(tags.matrix, usual), full_range=full_range)
    luma_only = spec.family == "yuv" and tags.pixels.startswith("gray")
    pixels = _pixel_format(replace(spec, format="gray") if luma_only else spec)
    convert_to = None if pixels == tags.pixels.replace("yuvj", "yuv") else pixels
    is_ycgco = tags.matrix == _YCGCO and spec.family == "yuv"
    sample_bytes = spec.dtype.itemsize
    rows = tuple(
        (start * sample_bytes, height, np.dtype((np.void, width * channels * sample_bytes)))
        for start, _, height, width, channels in spec.layouts
    )
    return _CopyPlan(spec, turn, convert_to, is_ycgco, rows if turn == UPRIGHT and not luma_only else None)


def _from_ycgco(planes: Array, spec: Spec, rgb: Array) -> None:
    """Converts YCgCo into `rgb`, since no `Spec` has that matrix."""
    y, green, orange, *alpha = planes.reshape(-1, spec.height, spec.width).astype(np.float64)
    step, peak, white = 1 << (spec.bit_depth - 8), spec.limits[1], np.iinfo(rgb.dtype).max
    black, span = (0, peak) if spec.full_range else (16 * step, 219 * step)
    y, green, orange = (y - black) / span, (green - 128 * step) / span, (orange - 128 * step) / span
    channels = [y - green + orange, y + green, y - green - orange, *(each / peak for each in alpha)]
    rgb[:] = np.rint(np.stack(channels, axis=-1).clip(0, 1) * white)


def _check_colours(matrix: int, stream: av.VideoStream) -> None:
    dolby = matrix == _UNSTATED and stream.codec_context.codec_tag in _DOLBY_TAGS
    if name := _UNSUPPORTED_MATRICES.get(15 if dolby else matrix):
        raise SourceError(f"this video's colours are {name}, which cannot be converted; export it as HDR10")


class PictureCopier:
    """Copies decoded frames upright into pooled arrays, and describes them.

    The samples stay as they were decoded, at their own depth. Their colours are converted on the device. If `hardware`
    has left a frame on the GPU, the array is there too, unless the run's device cannot import it or the samples
    must be rearranged.
    """

    def __init__(self, context: ReadContext) -> None:
        self._allocate, self._scaler = context.allocate, VideoReformatter()
        self._write_on_device = context.write_on_device
        self.hardware: Hardware | None = None  # that of the present connection
        self._is_on_gpu = False  # whether the decoder left the latest frame there
        self._plane_copier: PlaneCopier | None = None
        self._stream: av.VideoStream | None = None
        self._key: tuple[Any, ...] = ()  # what `_plan` was made for
        self._plan: _CopyPlan | None = None
        self._coded_aspect: Fraction | None = None
        self._aspect = 1, 1

    def copy(self, frame: av.VideoFrame, stream: av.VideoStream) -> Datum:
        """Returns the picture of `frame`, which was decoded from `stream`, or raises a GPU's `DeviceError`."""
        plan, key = self._plan, _TAGS_AND_ROTATION(frame)
        # A mirror and an aspect ratio are slow to read, and a stream changes them only at a key frame.
        if plan is None or frame.key_frame or key != self._key or stream is not self._stream:
            plan = self._plan = self._make_plan(frame, stream, _Tags(*key[:-1]))
            self._key = key
        spec = plan.spec
        if (copier := self._plane_copier) is not None and (
            datum := self._write_on_device(spec, copier.device, partial(copier.copy, frame))
        ):
            return datum
        if self._is_on_gpu and self.hardware is not None:
            frame = self.hardware.download(frame, self._scaler)
        if plan.convert_to is not None:
            frame.colorspace = MATRIX_CODES[spec.matrix]  # The scaler refuses those that it does not know.
            kept = None if spec.family != "yuv" else FULL_RANGE if spec.full_range else LIMITED_RANGE
            frame = self._scaler.reformat(
                frame, format=plan.convert_to, src_color_range=kept, dst_color_range=kept, threads=1
            )
        array = self._allocate(spec)
        if plan.rows is None:
            _copy_planes(frame, plan.turn, array, spec)
        else:
            # Each row is one element. NumPy keeps the GIL for a copy of up to 500 elements, which for a small
            # picture is over sooner than another thread could take the GIL and give it back.
            planes: tuple[Any, ...] = frame.planes
            for (offset, height, row), plane in zip(plan.rows, planes, strict=True):
                step = plane.line_size
                start = 0 if step > 0 else (1 - height) * step
                np.ndarray(height, row, array, offset)[:] = np.ndarray(height, row, plane, start, (step,))
        return self._ycgco_as_rgb(array, spec) if plan.is_ycgco else Datum(array, spec)

    def _make_plan(self, frame: av.VideoFrame, stream: av.VideoStream, tags: _Tags) -> _CopyPlan:
        _check_colours(tags.matrix, stream)
        self._update_aspect(stream)
        self._stream, hardware, codec = stream, self.hardware, stream.codec_context
        on_gpu = hardware and hardware.pixel_format(frame)
        tags = tags._replace(pixels=on_gpu or tags.pixels)
        if hardware and tags.pixels == "nv12" and tags.levels == FULL_RANGE and codec.name in _JPEG_CODECS:
            tags = tags._replace(is_jpeg=True)
        plan = _plan(tags, orientation_of(frame), self._aspect)
        self._is_on_gpu, self._plane_copier = bool(on_gpu), None
        if on_gpu and hardware and hardware.cuda and plan.convert_to is None and not plan.is_ycgco:
            self._plane_copier = PlaneCopier(hardware.cuda, plan.spec, plan.turn)
        return plan

    def _ycgco_as_rgb(self, array: Array, spec: Spec) -> Datum:
        format = "rgba" if spec.format == "i444a" else "rgb"
        plain = image_spec(spec.height, spec.width, format, spec.dtype)
        coloured = replace(spec, shape=plain.shape, format=format, bits=None, full_range=False)
        _from_ycgco(array, spec, rgb := self._allocate(coloured))
        return Datum(rgb, coloured)

    def _update_aspect(self, stream: av.VideoStream) -> None:
        """Reads the pixels' aspect ratio. As in players, the container's holds until the codec states a new one."""
        coded = stream.codec_context.sample_aspect_ratio
        if stream is not self._stream:
            stated = stream.sample_aspect_ratio or coded
        elif coded != self._coded_aspect:
            stated = coded
        else:
            return
        self._coded_aspect = coded
        usable = stated and 1 / _WIDEST_PIXEL <= stated <= _WIDEST_PIXEL
        self._aspect = (stated.numerator, stated.denominator) if stated and usable else (1, 1)


def to_frame(array: Array, spec: Spec) -> av.VideoFrame:
    """Copies an image into a frame for an encoder, which may keep it long after the array is reused."""
    frame = av.VideoFrame(spec.width, spec.height, _pixel_format(spec))
    for source, plane in zip(_planes(array, spec), frame.planes, strict=True):
        _pixels(plane, source)[:] = source
    frame.colorspace, frame.color_range = (
        MATRIX_CODES[spec.matrix],
        FULL_RANGE if spec.full_range else LIMITED_RANGE,
    )
    return frame
