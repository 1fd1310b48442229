"""Reads AVIF: with Pillow, or with imagecodecs where samples have 10 or 12 bits."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator

import av
import imagecodecs
import numpy as np
from PIL import ImageFile

from ...graph.limits import check_size
from ..pyav import LENIENT_TAGS
from . import pillow
from .picture import DecodedPicture, ImageContents, Unreadable, check_dimensions
from .samples import stretched, tone_mapped, upright, without_gray_alpha

_CONFIGURATION = re.compile(rb"av1C\x81.(.)", re.DOTALL)
_HIGH_DEPTH, _TWELVE_BITS = 0x40, 0x20


def _bit_depth(data: bytes) -> int:
    """Returns the greatest depth of the file's AV1 streams, which neither library reports."""
    flags = [found[0] for found in _CONFIGURATION.findall(data)]
    return max((12 if each & _TWELVE_BITS else 10 for each in flags if each & _HIGH_DEPTH), default=8)


def _colour_codes(data: bytes) -> tuple[int, int]:
    """Returns the codes of the main picture's transfer and primaries, which only FFmpeg's demuxer reports."""
    try:
        with av.open(io.BytesIO(data), "r", format="mov", **LENIENT_TAGS) as container:
            codec = container.streams.video[0].codec_context
            return codec.color_trc, codec.color_primaries
    except (av.FFmpegError, IndexError):
        raise Unreadable("its colours are not stated in a form that can be read") from None


def _deep_frames(data: bytes, image: ImageFile.ImageFile, count: int, bits: int) -> Iterator[DecodedPicture]:
    # imagecodecs corrupts memory when it is asked for one frame of a sequence, so all are decoded at once.
    check_size((count, image.height, image.width, len(image.getbands())), np.dtype(np.uint16))
    frames = imagecodecs.avif_decode(data).reshape(count, image.height, image.width, -1)
    white = 255 if frames.dtype == np.uint8 else (1 << bits) - 1  # only a gain map may have been deep
    orientation, codes = pillow.orientation_of(image), _colour_codes(data)
    for index, frame in enumerate(frames):
        if count > 1:  # Pillow tells a frame's duration only once it has decoded the frame
            image.seek(index)
            image.load()
        samples = tone_mapped(without_gray_alpha(stretched(frame, white)), *codes)
        yield DecodedPicture(upright(samples, orientation), image.info.get("duration", 0) / 1000)


def read(data: bytes, max_pixels: int) -> ImageContents:
    image = pillow.open_as("Avif", data)
    check_dimensions(image.height, image.width, max_pixels)
    count: int = image.n_frames  # type: ignore[attr-defined]
    if (bits := _bit_depth(data)) > 8:
        return ImageContents(count, _deep_frames(data, image, count, bits))
    return ImageContents(count, pillow.frames_of(image, count, max_pixels))
