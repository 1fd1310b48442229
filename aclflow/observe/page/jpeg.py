"""Any image as a small JPEG."""

from __future__ import annotations

from dataclasses import replace
from fractions import Fraction

import av
import numpy as np

from ...graph.records import Array
from ...graph.spec import Spec, image_spec
from ...io.video.pictures import FULL_RANGE, MATRIX_CODES, to_frame
from ...ir.tone_mapping import standard_array

_QUANTIZER = "4"
_AS_THEY_ARE = {"gray", "rgb", "rgba", "nv12", "nv21", "i420", "i422", "i444", "i420a", "i444a"}
_LONGEST_SIDE = 2160


def _bytes_of(array: Array, spec: Spec) -> Array:
    """Unsigned samples keep their scale. Measurements have none, so are stretched from their least to their most."""
    if array.dtype == np.uint8:
        return array
    if (
        spec.decoded and spec.family == "gray"
    ):  # A thermal camera's scene spans a few hundred of 65,536 levels.
        array = array.astype(np.float32) - np.nanmin(array)
    if array.dtype.kind == "u":
        bits = 16 if spec.format == "p010" else spec.bit_depth
        return np.asarray(np.minimum(array >> (bits - 8), 255), np.uint8)
    values = np.nan_to_num(array.astype(np.float32), posinf=0, neginf=0)
    low, high = min(0.0, float(values.min())), float(values.max())
    return np.asarray(np.rint((values - low) * (255 / (high - low or 1))).clip(0, 255), np.uint8)


def _frame(array: Array, spec: Spec) -> av.VideoFrame:
    array, format = _bytes_of(array, spec), "nv12" if spec.format == "p010" else str(spec.format)
    spec = replace(spec, dtype=array.dtype, bits=None, format=format)
    if format not in _AS_THEY_ARE:
        if format in ("bgr", "bgra"):
            array, format = array[..., 2::-1], "rgb"
        elif format == "yuv444":
            array, format = array.transpose(2, 0, 1), "i444"
        elif format in ("yuyv", "uyvy"):
            luma, chroma = array[..., format.index("y")], array[..., format.index("u")]
            array, format = (
                np.concatenate([luma.ravel(), chroma[:, ::2].ravel(), chroma[:, 1::2].ravel()]),
                "i422",
            )
        else:  # a mosaic as it lies, or the value of HSV
            array, format = array[..., 2] if format == "hsv" else array, "gray"
        spec = replace(
            image_spec(spec.height, spec.width, format), matrix=spec.matrix, full_range=spec.full_range
        )
    return to_frame(
        np.ascontiguousarray(array), spec if spec.family == "yuv" else replace(spec, full_range=True)
    )


def _tone_mapped(array: Array, spec: Spec, width: int, height: int) -> av.VideoFrame:
    """HDR or wide-gamut video as an ordinary RGB frame. It is shrunk first, so that little is converted."""
    source = to_frame(array, spec)
    levels = source.color_range if spec.family == "yuv" else FULL_RANGE
    deep = source.reformat(width, height, "rgb48le", src_color_range=levels, interpolation="AREA", threads=1)
    samples = standard_array(deep.to_ndarray(), spec.transfer, spec.primaries, 8)
    return _frame(samples, image_spec(height, width, "rgb"))


def encode(array: Array, spec: Spec, width: int) -> bytes:
    """Returns a JPEG of the image in the proportions in which it is shown, at most `width` pixels wide."""
    shown_width = spec.width * float(spec.aspect)
    scale = min(1.0, width / shown_width, _LONGEST_SIDE / spec.height)
    size = max(1, round(shown_width * scale)), max(1, round(spec.height * scale))
    source = _tone_mapped(array, spec, *size) if spec.needs_tone_mapping else _frame(array, spec)
    frame = source.reformat(
        *size,
        "yuv420p",
        src_color_range=source.color_range,
        dst_color_range=FULL_RANGE,
        dst_colorspace=MATRIX_CODES["bt601"] - 1,  # the scaler's number for it
        interpolation="AREA",
        threads=1,
    )
    encoder = av.CodecContext.create("mjpeg", "w")
    assert isinstance(encoder, av.VideoCodecContext)
    encoder.width, encoder.height, encoder.pix_fmt = frame.width, frame.height, "yuv420p"
    encoder.color_range, encoder.time_base, encoder.thread_count = FULL_RANGE, Fraction(1, 25), 1
    encoder.options = {"qmin": _QUANTIZER, "qmax": _QUANTIZER, "huffman": "default"}
    return b"".join(map(bytes, [*encoder.encode(frame), *encoder.encode(None)]))
