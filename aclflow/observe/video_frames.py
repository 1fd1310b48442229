"""Converts an image of any format into an 8-bit PyAV frame, for display."""

from __future__ import annotations

from dataclasses import replace

import av
import numpy as np

from ..graph.records import Array
from ..graph.spec import Spec, image_spec
from ..io.video.pictures import to_frame

_FFMPEG_FORMATS = {"gray", "rgb", "rgba", "nv12", "nv21", "i420", "i422", "i444", "i420a", "i444a"}


def eight_bit_samples(array: Array, spec: Spec) -> Array:
    """Returns the samples as uint8.

    Unsigned samples keep their scale. Others are measurements with no fixed scale, so they are stretched.
    """
    if array.dtype == np.uint8:
        return array
    if spec.decoded and spec.family == "gray":
        # A thermal camera's scene spans only a few hundred of 65,536 levels.
        array = array.astype(np.float32) - np.nanmin(array)
    if array.dtype.kind == "u":
        bits = 16 if spec.format == "p010" else spec.bit_depth
        return np.asarray(np.minimum(array >> (bits - 8), 255), np.uint8)
    values = np.nan_to_num(array.astype(np.float32), posinf=0, neginf=0)
    low, high = min(0.0, float(values.min())), float(values.max())
    return np.asarray(np.rint((values - low) * (255 / (high - low or 1))).clip(0, 255), np.uint8)


def eight_bit_frame(array: Array, spec: Spec) -> av.VideoFrame:
    """Returns the image in a pixel format that FFmpeg's scaler reads.

    A Bayer mosaic becomes a gray image of its raw samples, and HSV a gray image of its value channel.
    """
    array, format = eight_bit_samples(array, spec), "nv12" if spec.format == "p010" else str(spec.format)
    spec = replace(spec, dtype=array.dtype, bits=None, format=format)
    if format not in _FFMPEG_FORMATS:
        if format in ("bgr", "bgra"):
            array, format = array[..., 2::-1], "rgb"
        elif format == "yuv444":
            array, format = array.transpose(2, 0, 1), "i444"
        elif format in ("yuyv", "uyvy"):
            luma, chroma = array[..., format.index("y")], array[..., format.index("u")]
            array = np.concatenate([luma.ravel(), chroma[:, ::2].ravel(), chroma[:, 1::2].ravel()])
            format = "i422"
        else:
            array, format = array[..., 2] if format == "hsv" else array, "gray"
        spec = replace(
            image_spec(spec.height, spec.width, format), matrix=spec.matrix, full_range=spec.full_range
        )
    return to_frame(
        np.ascontiguousarray(array), spec if spec.family == "yuv" else replace(spec, full_range=True)
    )
