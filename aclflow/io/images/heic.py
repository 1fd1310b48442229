"""Reads HEIC with pillow-heif, which comes with the `heic` extra."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...graph.limits import check_size
from .picture import DecodedPicture, ImageContents, Unreadable, check_dimensions
from .samples import stretched, tone_mapped, unpremultiplied, without_gray_alpha


def _picture(image: Any, max_pixels: int) -> DecodedPicture:
    (width, height), bits = image.size, image.info["bit_depth"]
    check_dimensions(height, width, max_pixels)
    check_size((height, width, 3 + image.has_alpha), np.dtype(np.uint16 if bits > 8 else np.uint8))
    image.load()  # NumPy would hide its errors
    # libheif has turned the picture as the container says. EXIF only repeats that, and must not be applied.
    samples = stretched(np.asarray(image), (1 << bits) - 1)
    samples = without_gray_alpha(unpremultiplied(samples) if image.premultiplied_alpha else samples)
    if tags := image.info.get("nclx_profile"):
        samples = tone_mapped(samples, tags["transfer_characteristics"], tags["color_primaries"])
    return DecodedPicture(samples)


def read(data: bytes, max_pixels: int) -> ImageContents:
    """Reads every main picture. Thumbnails, depth maps, gain maps and stereo views belong to a photograph."""
    try:
        import pillow_heif
    except ImportError:
        raise Unreadable("HEIC needs pillow-heif; install aclflow with its `heic` extra") from None

    file = pillow_heif.open_heif(data, convert_hdr_to_8bit=False, hdr_to_16bit=False)
    groups = file.info.get("entity_groups", [])
    views = {index for group in groups if group["type"] == "ster" for index in group["images"]}
    images = [file[k] for k in range(len(file)) if k == file.primary_index or k not in views]
    return ImageContents(len(images), (_picture(image, max_pixels) for image in images))
