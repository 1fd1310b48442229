"""Encodes an image of any format as a small JPEG."""

from __future__ import annotations

import io
from fractions import Fraction

import av
from PIL import Image

from ...graph.records import Array
from ...graph.spec import Spec, image_spec
from ...io.video.pictures import FULL_RANGE, MATRIX_CODES, to_frame
from ...ir.tone_mapping import standard_array
from ..video_frames import eight_bit_frame

_QUANTIZER = "4"
_LONGEST_SIDE = 2160


def _tone_mapped(array: Array, spec: Spec, width: int, height: int) -> av.VideoFrame:
    """Returns HDR or wide-gamut video as an ordinary RGB frame. It is shrunk first, to convert fewer pixels."""
    source = to_frame(array, spec)
    levels = source.color_range if spec.family == "yuv" else FULL_RANGE
    deep = source.reformat(width, height, "rgb48le", src_color_range=levels, interpolation="AREA", threads=1)
    samples = standard_array(deep.to_ndarray(), spec.transfer, spec.primaries, 8)
    return eight_bit_frame(samples, image_spec(height, width, "rgb"))


def encode(array: Array, spec: Spec, width: int) -> bytes:
    """Returns a JPEG of the image in the proportions in which it is shown, at most `width` pixels wide."""
    shown_width = spec.width * float(spec.aspect)
    scale = min(1.0, width / shown_width, _LONGEST_SIDE / spec.height)
    size = max(1, round(shown_width * scale)), max(1, round(spec.height * scale))
    source = _tone_mapped(array, spec, *size) if spec.needs_tone_mapping else eight_bit_frame(array, spec)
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


def shrunk(jpeg: bytes, width: int) -> bytes:
    """Returns a JPEG that is at most `width` pixels wide. One that is narrow enough is returned as it is."""
    with Image.open(io.BytesIO(jpeg), formats=["JPEG"]) as picture:
        if picture.width <= width:
            return jpeg
        picture.thumbnail((width, picture.height))
        picture.save(smaller := io.BytesIO(), "JPEG", quality=85)
    return smaller.getvalue()
