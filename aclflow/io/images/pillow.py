"""Reads the formats that Pillow decodes in full, and holds every workaround for Pillow.

Pillow's settings belong to the whole process, so none is changed here. Files are opened by one named plugin
and never by `Image.open`, which would apply Pillow's own size limit and could start Ghostscript.
"""

from __future__ import annotations

import importlib
import io
import struct
from collections.abc import Iterator

import numpy as np
from PIL import ExifTags, IcoImagePlugin, Image, ImageFile

from ...graph.records import Array
from .picture import DecodedPicture, ImageContents, TruncatedImage, check_dimensions
from .samples import upright


class _File(io.BytesIO):
    """An in-memory file that records a read past its end, which Pillow ignores if `LOAD_TRUNCATED_IMAGES` is set."""

    exhausted = False

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        self.exhausted |= not data and size is not None and size > 0
        return data


def open_as(plugin: str, data: bytes) -> ImageFile.ImageFile:
    """Reads the header of a file with one of Pillow's plugins, such as "Bmp". No pixels are decoded."""
    module = importlib.import_module("PIL.BmpImagePlugin" if plugin == "Dib" else f"PIL.{plugin}ImagePlugin")
    image: ImageFile.ImageFile = getattr(module, f"{plugin}ImageFile")(_File(data))
    return image


def orientation_of(image: Image.Image) -> object:
    """Returns the orientation in an image's EXIF or XMP. Damaged metadata counts as none, as it does in viewers."""
    try:
        # The PNG plugin's own method would decode the whole picture to look for metadata after it.
        return Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, TypeError, OSError, struct.error):
        return None


def orientation_in(exif: bytes | None, xmp: bytes | None) -> object:
    """Returns the orientation in metadata that has been taken out of its file."""
    holder = Image.Image()
    holder.info.update(exif=exif, xmp=xmp)
    return orientation_of(holder)


def _usual_mode(image: Image.Image) -> str:
    if image.has_transparency_data:
        return "RGBA"
    if image.mode in ("1", "L"):
        # Pillow takes a palette of rising grays for no palette.
        return "RGB" if image.format == "GIF" else "L"
    return "RGB"


def samples_of(image: Image.Image, max_pixels: int, mode: str | None = None) -> Array:
    """Decodes the current frame as 8-bit gray, RGB or RGBA, or in `mode`. It is not turned upright."""
    check_dimensions(image.height, image.width, max_pixels)
    file = getattr(image, "fp", None)
    if isinstance(file, _File):
        file.exhausted = False
    image.load()
    if isinstance(file, _File) and file.exhausted and image.format != "JPEG2000":  # which always reads on
        raise TruncatedImage
    mode = mode or _usual_mode(image)
    return np.asarray(image if image.mode == mode else image.convert(mode))


def frames_of(image: ImageFile.ImageFile, count: int, max_pixels: int) -> Iterator[DecodedPicture]:
    """Yields the upright frames of an animation, all with the channels of the first."""
    mode, orientation = _usual_mode(image), orientation_of(image)
    for index in range(count):
        image.seek(index)
        samples = samples_of(image, max_pixels, mode)
        yield DecodedPicture(upright(samples, orientation), image.info.get("duration", 0) / 1000)


def read_single(plugin: str, data: bytes, max_pixels: int) -> ImageContents:
    """Reads a format that holds one picture. That of a Photoshop file is the composite of its layers."""
    image = open_as(plugin, data)
    return ImageContents(1, [DecodedPicture(upright(samples_of(image, max_pixels), orientation_of(image)))])


def read_icon(data: bytes, max_pixels: int) -> ImageContents:
    """Reads the largest of the sizes in which an icon holds its one picture."""
    # Pillow's plugin would decode the picture before its size could be checked.
    largest = IcoImagePlugin.IcoFile(_File(data)).frame(0)
    return ImageContents(1, [DecodedPicture(samples_of(largest, max_pixels))])


def read_gif(data: bytes, max_pixels: int) -> ImageContents:
    width, height = struct.unpack_from("<HH", data, 6)
    check_dimensions(height, width, max_pixels)  # opening it may already fill a canvas
    image = open_as("Gif", data)
    file = image.fp
    assert isinstance(file, _File)
    count: int = image.n_frames  # type: ignore[attr-defined]
    # Pillow takes the end of the data for the end of the animation, though a trailer must mark that.
    cut = file.exhausted and (count > 1 or "loop" in image.info)

    def pictures() -> Iterator[DecodedPicture]:
        yield from frames_of(image, count, max_pixels)
        if cut:
            raise TruncatedImage

    return ImageContents(count, pictures())
