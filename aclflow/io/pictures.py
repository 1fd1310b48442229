"""Between PyAV's frames and aclflow's arrays."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any

import av
import numpy as np
from av.video.reformatter import Interpolation, VideoReformatter

from ..graph.datum import Datum
from ..graph.formats import video_matrix
from ..graph.operations import SourceContext
from ..graph.records import Array
from ..graph.spec import Spec, image_spec
from .orientation import UPRIGHT, Orientation, orientation_of

# FFmpeg's names for the layouts that need no conversion.
_NATIVE = {
    "yuv420p": "i420",
    "yuv422p": "i422",
    "yuv444p": "i444",
    "nv12": "nv12",
    "nv21": "nv21",
    "gray": "gray",
    "gray16le": "gray",
    "rgb24": "rgb",
    "rgb48le": "rgb",
    "rgba": "rgba",
    "rgba64le": "rgba",
}
_PIXEL_FORMATS = {ours: theirs for theirs, ours in reversed(_NATIVE.items())}
MATRIX_CODES = {"bt709": 1, "fcc": 4, "bt601": 6, "smpte240m": 7, "bt2020": 9}
_MATRICES = {code: name for name, code in MATRIX_CODES.items()} | {5: "bt601", 10: "bt2020"}
_YCGCO = 8
LIMITED_RANGE, FULL_RANGE = 1, 2


def _planes(array: Array, spec: Spec) -> list[Array]:
    flat = array.reshape(-1)
    return [
        flat[start : start + height * width * channels].reshape(height, width, channels)
        for start, _, height, width, channels in spec.layouts
    ]


def _pixels(plane: Any, like: Array) -> Array:
    """A plane of a frame without its padding. Decoders keep using these, so they are never handed out."""
    step, size = plane.line_size, like.itemsize
    start = 0 if step > 0 else (1 - len(like)) * step
    return np.ndarray(like.shape, like.dtype, plane, start, (step, like.shape[2] * size, size))


def _copy_out(frame: av.VideoFrame, turn: Orientation, array: Array, spec: Spec) -> Array:
    for target, plane in zip(_planes(array, spec), frame.planes, strict=True):
        stored = target if turn is UPRIGHT else turn.stored(target)
        stored[:] = _pixels(plane, stored)
    return array


@lru_cache(maxsize=64)
def _video_coding(
    pixels: str, height: int, width: int, matrix: int, levels: int, transposed: bool
) -> tuple[str | None, Spec]:
    """The pixel format that frames must be converted to, if any, and the description of the result."""
    source, size = av.VideoFormat(pixels, 4, 4), (width, height) if transposed else (height, width)
    if source.is_rgb or source.has_palette or source.is_bayer or len(source.components) < 3:
        return "rgb24", image_spec(*size, "rgb")
    chroma = source.chroma_height(4), source.chroma_width(4)
    whole = height % 2 == width % 2 == 0 and matrix != _YCGCO
    own = _NATIVE.get(pixels.replace("yuvj", "yuv"))
    if whole and chroma == (2, 2):
        format = own or "i420"
    else:
        format = "i422" if whole and chroma == (4, 2) and not transposed else "i444"
    jpeg = pixels.startswith("yuvj")
    return None if format == own else _PIXEL_FORMATS[format], replace(
        image_spec(*size, format),
        matrix=_MATRICES.get(matrix) or ("bt601" if jpeg else video_matrix(height)),
        full_range=jpeg or levels == FULL_RANGE,
        decoded=True,
    )


def _full_range(samples: Array, black: int, span: int) -> Array:
    return (samples.astype(np.float32) - black) * (255 / span)


def _from_ycgco(planes: Array, spec: Spec) -> Array:
    """No `Spec` has this matrix, so such video becomes RGB here."""
    y, green, orange = planes.reshape(3, spec.height, spec.width)
    black, span = (0, 255) if spec.full_range else (16, 219)
    y, green, orange = _full_range(y, black, span), *(_full_range(c, 128, span) for c in (green, orange))
    return np.stack([y - green + orange, y + green, y - green - orange], axis=-1)


class VideoPictures:
    """Gives decoded frames upright and in 8 bits, left as YUV with their matrix and range where they are YUV."""

    def __init__(self, context: SourceContext) -> None:
        self._allocate, self._scaler = context.allocate, VideoReformatter()

    def take(self, frame: av.VideoFrame, stream: av.VideoStream) -> Datum:
        turn, source, matrix, levels = (
            orientation_of(frame),
            frame.format,
            frame.colorspace,
            frame.color_range,
        )
        pixels, spec = _video_coding(source.name, frame.height, frame.width, matrix, levels, turn.transposed)
        if pixels is not None:
            frame.colorspace = MATRIX_CODES[spec.matrix]  # the scaler refuses those that it does not know
            kept = None if not spec.decoded else FULL_RANGE if spec.full_range else LIMITED_RANGE
            frame = self._scaler.reformat(
                frame, format=pixels, src_color_range=kept, dst_color_range=kept, threads=1
            )
        array = _copy_out(frame, turn, self._allocate(spec), spec)
        if spec.decoded and matrix == _YCGCO:
            return self._rounded(_from_ycgco(array, spec))
        if levels == LIMITED_RANGE and source.name.startswith("gray"):  # the scaler takes all gray as full
            return self._rounded(_full_range(array, 16, 219))
        return Datum(array, spec)

    def _rounded(self, rgb: Array) -> Datum:
        array = self._allocate(spec := image_spec(rgb.shape[0], rgb.shape[1], "rgb"))
        array[:] = np.rint(rgb).clip(0, 255)
        return Datum(array, spec)


def _has_alpha(frame: av.VideoFrame) -> bool:
    if frame.format.has_palette:
        return bool((np.frombuffer(bytes(frame.planes[1]), np.uint32) >> 24 != 255).any())
    return any(part.is_alpha for part in frame.format.components)


def still_picture(frame: av.VideoFrame, allocate: Callable[[Spec], Array], *, opaque: bool) -> Datum:
    """A decoded image, upright, as gray, RGB or RGBA of 8 or 16 bits."""
    parts, turn = frame.format.components, orientation_of(frame)
    deep = parts[0].bits > 8
    if not opaque and _has_alpha(frame):
        name = "rgba64le" if deep else "rgba"
    elif len(parts) == 1 and not frame.format.has_palette:
        name = "gray16le" if deep else "gray"
    else:
        name = "rgb48le" if deep else "rgb24"
    spec = image_spec(*turn.size(frame), _NATIVE[name], np.uint16 if deep else np.uint8)
    careful = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
    converted = frame.reformat(format=name, interpolation=careful, threads=1)
    return Datum(_copy_out(converted, turn, allocate(spec), spec), spec)


def to_frame(array: Array, spec: Spec) -> av.VideoFrame:
    """A frame for an encoder, which may keep it long after the array is reused."""
    assert spec.format is not None
    frame = av.VideoFrame(spec.width, spec.height, _PIXEL_FORMATS[spec.format])
    for source, plane in zip(_planes(array, spec), frame.planes, strict=True):
        _pixels(plane, source)[:] = source
    frame.colorspace, frame.color_range = (
        MATRIX_CODES[spec.matrix],
        FULL_RANGE if spec.full_range else LIMITED_RANGE,
    )
    return frame
