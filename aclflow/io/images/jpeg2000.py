"""Reads JPEG 2000: with Pillow, or with imagecodecs where samples are signed or do not have 8 bits."""

from __future__ import annotations

import struct

import imagecodecs
import numpy as np

from ...graph.limits import check_size
from . import pillow
from .picture import DecodedPicture, ImageContents, TruncatedImage, check_dimensions
from .samples import from_cmyk, stretched, without_gray_alpha

_CODESTREAM, _END_MARKER = b"\xff\x4f\xff\x51", b"\xff\xd9"
_SIGNED = 0x80


def read(data: bytes, max_pixels: int) -> ImageContents:
    start = 0 if data.startswith(_CODESTREAM) else data.find(b"jp2c")
    if start < 0 or (start := data.find(_CODESTREAM, start)) < 0:
        raise TruncatedImage
    right, bottom, left, top, channels, depth = struct.unpack_from(">4I16xHB", data, start + 8)
    height, width, bits = bottom - top, right - left, depth % _SIGNED + 1
    check_dimensions(height, width, max_pixels)
    if data.find(_END_MARKER, start) < 0:  # the decoder would leave the missing tiles black
        raise TruncatedImage
    image = pillow.open_as("Jpeg2K", data) if channels <= 4 else None
    if image is not None and (image.mode in ("P", "PA") or (bits == 8 and not depth & _SIGNED)):
        return ImageContents(1, [DecodedPicture(pillow.samples_of(image, max_pixels))])
    check_size((height, width, channels), np.min_scalar_type((1 << bits) - 1))
    samples = imagecodecs.jpeg2k_decode(data, planar=False)
    if bits <= 16 and not depth & _SIGNED:
        samples = stretched(samples, (1 << bits) - 1)
    is_cmyk = image is not None and image.mode == "CMYK"
    return ImageContents(1, [DecodedPicture(from_cmyk(samples) if is_cmyk else without_gray_alpha(samples))])
