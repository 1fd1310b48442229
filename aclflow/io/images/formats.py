"""The image formats that are read, and how a file's first bytes tell them apart."""

from __future__ import annotations

import importlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ...graph.errors import GraphError, printable
from .picture import DecodedPicture, ImageContents, Unreadable

_HEAD_BYTES = 4096


@dataclass(frozen=True)
class ImageFormat:
    """One image format.

    `signature` is a regular expression for the start of a file. It is `weak` if a video may match it by chance.
    `reader` names a function of this package, and `plugin` is Pillow's name for a format that needs no other.
    """

    name: str
    suffixes: str
    signature: bytes
    reader: str = "pillow.read_single"
    plugin: str | None = None
    weak: bool = False

    def read(self, data: bytes, max_pixels: int) -> ImageContents:
        module, function = self.reader.split(".")  # imported late, since each brings its own library
        reader = getattr(importlib.import_module(f".{module}", __package__), function)
        with self._wrapping_errors():
            length, pictures = reader(*([self.plugin] if self.plugin else []), data, max_pixels)

        def checked_pictures() -> Iterator[DecodedPicture]:
            with self._wrapping_errors():
                yield from pictures

        return ImageContents(length, checked_pictures())

    @contextmanager
    def _wrapping_errors(self) -> Iterator[None]:
        """Turns any exception from the block into `Unreadable`."""
        try:
            yield
        except Unreadable:
            raise
        except GraphError as error:
            raise Unreadable(str(error)) from None
        except Exception as error:  # decoders answer bad data with errors of every type
            detail = printable(str(error).strip() or type(error).__name__)[:200]
            raise Unreadable(
                f"it is cut short or damaged, or is a kind of {self.name} that is not supported ({detail})"
            ) from error


def _brands(names: bytes) -> bytes:
    """Returns the signature of an ISO media file whose main brand, or an early other brand, is in `names`."""
    return rb"\0\0..ftyp(?:.{4}){0,12}?(?:%b)" % names


JPEG = ImageFormat("JPEG", ".jpg .jpeg .jpe .jfif .mpo", rb"\xff\xd8\xff", "jpeg.read")
FORMATS = (
    JPEG,
    ImageFormat("PNG", ".png .apng", rb"\x89PNG\r\n\x1a\n", "png.read"),
    ImageFormat("TIFF", ".tif .tiff .btf", rb"II[*+]\0|MM\0[*+]", "tiff.read"),
    ImageFormat("WebP", ".webp", rb"RIFF....WEBP", "webp.read"),
    ImageFormat("AVIF", ".avif .avifs", _brands(b"avif|avis"), "avif.read"),
    ImageFormat("HEIC", ".heic .heif .hif", _brands(b"hei[cxms]|mif1"), "heic.read"),
    ImageFormat("GIF", ".gif", rb"GIF8[79]a", "pillow.read_gif"),
    ImageFormat("BMP", ".bmp", rb"BM.{12}[\x0c-\x7c]\0\0\0", plugin="Bmp"),
    ImageFormat(
        "JPEG 2000",
        ".jp2 .j2k .j2c .jpc .jpf .jpx",
        rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  (?!.{12}mjp2)",
        "jpeg2000.read",
    ),
    ImageFormat("Netpbm", ".pbm .pgm .ppm .pnm .pam .pfm", rb"P[1-7fF][\s#]", "netpbm.read"),
    ImageFormat("QOI", ".qoi", rb"qoif", plugin="Qoi"),
    ImageFormat("PSD", ".psd", rb"8BPS", plugin="Psd"),
    ImageFormat("DDS", ".dds", rb"DDS \x7c", plugin="Dds"),
    ImageFormat("Sun raster", ".ras", rb"\x59\xa6\x6a\x95", plugin="Sun"),
    ImageFormat("XPM", ".xpm", rb"/\* XPM \*/", plugin="Xpm"),
    ImageFormat("XBM", ".xbm", rb"\s*#define\s+\S*_width\s", plugin="Xbm"),
    # Pillow would cut SGI's 16-bit samples to 8, so only files with one byte a sample match.
    ImageFormat("8-bit SGI", ".sgi", rb"\x01\xda[\0\x01]\x01", plugin="Sgi", weak=True),
    ImageFormat("DIB", ".dib", rb"[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0", plugin="Dib", weak=True),
    ImageFormat("ICO", ".ico", rb"\0\0\x01\0[^\0]\0", "pillow.read_icon", weak=True),
    ImageFormat("PCX", ".pcx", rb"\x0a[\0\x02\x03\x05]\x01[\x01\x02\x04\x08]", plugin="Pcx", weak=True),
    ImageFormat(
        "TGA",
        ".tga",
        rb".(?:\0[\x02\x03\n\v]|\x01[\x01\x02\x03\t\n\v]).{13}[\x01\x08\x10\x18\x20]",
        plugin="Tga",
        weak=True,
    ),
)
SUFFIXES = frozenset(suffix for format in FORMATS for suffix in format.suffixes.split())

# A GIF does not say at its start whether it has more than one picture.
_ANIMATION = rb"GIF8|\x89PNG(?:(?!IDAT).)*?acTL|RIFF....WEBPVP8X.*?ANIM|" + _brands(b"avis")
# A HEIF sequence is an H.265 track beside a cover picture, and libheif would give only the cover.
_HEIF_SEQUENCE = rb"(?!%b)%b" % (_brands(b"avi[fs]"), _brands(b"msf1|hev[cx]"))


def _starts_with(data: bytes, signature: bytes) -> bool:
    return re.match(signature, data, re.DOTALL) is not None


def format_of(data: bytes) -> ImageFormat | None:
    """Returns the format of the image that begins with `data`, or None if it is none of those that are read."""
    if _starts_with(data, _HEIF_SEQUENCE):
        return None
    return next((format for format in FORMATS if _starts_with(data, format.signature)), None)


def _head(path: Path) -> bytes:
    """Returns the first bytes of a regular file, or none for any other, since reading a pipe would consume its data."""
    try:
        if not path.is_file():
            return b""
        with path.open("rb") as file:
            return file.read(_HEAD_BYTES)
    except OSError:
        return b""


def format_of_file(path: Path) -> ImageFormat | None:
    """Returns the format of a file that is surely an image: a weak signature counts only with an image's suffix."""
    format = format_of(_head(path))
    return None if format and format.weak and path.suffix.lower() not in SUFFIXES else format


def is_animation(path: Path) -> bool:
    """Returns whether a file's header allows for frames with times of their own."""
    return _starts_with(_head(path), _ANIMATION + b"|" + _HEIF_SEQUENCE)


def read_image(data: bytes, max_pixels: int) -> ImageContents:
    """Returns the pictures in the bytes of an image file. Every failure, here or while iterating, is `Unreadable`."""
    if format := format_of(data):
        return format.read(data, max_pixels)
    if _starts_with(data, _HEIF_SEQUENCE):
        raise Unreadable("it is a HEIF sequence, which is video; read it with n.video")
    names = ", ".join(format.name for format in FORMATS)
    raise Unreadable(f"it is damaged, or is no image in a known format ({names}); it begins {data[:8]!r}")
