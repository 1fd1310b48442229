"""Between PyAV's frames and aclflow's arrays."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from typing import Any

import av
import numpy as np

from ..graph.datum import Datum
from ..graph.formats import video_matrix
from ..graph.operations import SourceContext
from ..graph.records import Array
from ..graph.spec import Spec, image_spec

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
LIMITED_RANGE, FULL_RANGE = 1, 2


def _planes(array: Array, spec: Spec) -> list[Array]:
    flat = array.reshape(-1)
    shapes = [(at.offset, at.height, at.width * at.channels) for at in spec.layouts]
    return [flat[start : start + rows * length].reshape(rows, length) for start, rows, length in shapes]


def _rows(plane: Any, like: Array) -> Array:
    """A plane of a frame without its padding. Decoders keep using these, so they are never handed out."""
    rows = np.frombuffer(plane, np.uint8)[: len(like) * abs(plane.line_size)].reshape(len(like), -1)
    return rows[:: 1 if plane.line_size > 0 else -1, : like[0].nbytes].view(like.dtype)


def _copy_out(frame: av.VideoFrame, spec: Spec, context: SourceContext) -> Datum:
    array = context.allocate(spec)
    for target, plane in zip(_planes(array, spec), frame.planes, strict=True):
        target[:] = _rows(plane, target)
    return Datum(array, spec)


@lru_cache(maxsize=64)
def _video_spec(height: int, width: int, format: str, matrix: str, full_range: bool) -> Spec:
    return replace(image_spec(height, width, format), matrix=matrix, full_range=full_range, decoded=True)


def video_picture(frame: av.VideoFrame, context: SourceContext) -> Datum:
    """A decoded frame, left as YUV with its matrix and range wherever it is YUV."""
    source, height, width = frame.format, frame.height, frame.width
    if source.is_rgb or source.has_palette or source.is_bayer or len(source.components) < 3:
        return _copy_out(frame.reformat(format="rgb24"), image_spec(height, width, "rgb"), context)
    jpeg = source.name.startswith("yuvj")
    full_range = jpeg or frame.color_range == FULL_RANGE
    matrix = _MATRICES.get(frame.colorspace) or ("bt601" if jpeg else video_matrix(height))
    format = _NATIVE.get(source.name.replace("yuvj", "yuv"))
    if format is None or (format != "i444" and (height % 2 or width % 2)):
        format, levels = "i444", FULL_RANGE if full_range else LIMITED_RANGE
        frame = frame.reformat(format="yuv444p", src_color_range=levels, dst_color_range=levels)
    return _copy_out(frame, _video_spec(height, width, format, matrix, full_range), context)


def still_picture(frame: av.VideoFrame, context: SourceContext) -> Datum:
    """A decoded image as gray, RGB or RGBA, of 8 or 16 bits."""
    parts = frame.format.components
    deep = parts[0].bits > 8
    if any(part.is_alpha for part in parts):
        name = "rgba64le" if deep else "rgba"
    elif len(parts) == 1 and not frame.format.has_palette:
        name = "gray16le" if deep else "gray"
    else:
        name = "rgb48le" if deep else "rgb24"
    spec = image_spec(frame.height, frame.width, _NATIVE[name], np.uint16 if deep else np.uint8)
    flags = av.video.reformatter.Interpolation
    careful = flags.BILINEAR | flags.ACCURATE_RND | flags.FULL_CHR_H_INT
    return _copy_out(frame.reformat(format=name, interpolation=careful), spec, context)


def to_frame(array: Array, spec: Spec) -> av.VideoFrame:
    """A frame for an encoder, which may keep it long after the array is reused."""
    assert spec.format is not None
    frame = av.VideoFrame(spec.width, spec.height, _PIXEL_FORMATS[spec.format])
    for source, plane in zip(_planes(array, spec), frame.planes, strict=True):
        _rows(plane, source)[:] = source
    frame.colorspace, frame.color_range = (
        MATRIX_CODES[spec.matrix],
        FULL_RANGE if spec.full_range else LIMITED_RANGE,
    )
    return frame
