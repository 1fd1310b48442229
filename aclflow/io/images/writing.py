"""Encodes pictures, and saves each as a file of its own."""

from __future__ import annotations

import io
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ...graph.errors import GraphError, SinkError, one_of
from ...graph.protocols import Sink
from ...graph.records import Array
from ...graph.values import FrameInfo
from ..files import cannot_write
from ..naming import PathPattern

DEFAULT_QUALITY = 90


def _png(picture: Array, _: int) -> bytes:
    import imagecodecs

    return bytes(
        imagecodecs.png_encode(picture, level=1)
    )  # Higher levels take many times as long on photographs.


def _tiff(picture: Array, _: int) -> bytes:
    import tifffile

    file, photometric = io.BytesIO(), "minisblack" if picture.ndim == 2 else "rgb"
    tifffile.imwrite(
        file, picture, photometric=photometric, compression="zlib", predictor=True, metadata=None
    )
    return file.getvalue()


def _by_pillow(format: str) -> Callable[[Array, int], bytes]:
    def encode(picture: Array, quality: int) -> bytes:
        from PIL import Image

        Image.fromarray(picture).save(file := io.BytesIO(), format, quality=quality)
        return file.getvalue()

    return encode


class ImageEncoding(NamedTuple):
    """A kind of image file, and whether it can hold gray, alpha and 16 bits. `function` also takes the quality."""

    suffixes: tuple[str, ...]
    function: Callable[[Array, int], bytes]
    has_gray: bool = True
    has_alpha: bool = False
    is_deep: bool = False

    def encode(self, picture: Array, quality: int = DEFAULT_QUALITY) -> bytes:
        try:
            return self.function(picture[..., 0] if picture.shape[2:] == (1,) else picture, quality)
        except (OSError, RuntimeError, ValueError) as error:
            height, width = picture.shape[:2]
            raise SinkError(f"cannot encode {width}x{height} pixels as {self.suffixes[0]}: {error}") from None


JPEG = ImageEncoding((".jpg", ".jpeg"), _by_pillow("JPEG"))
_ENCODINGS = (
    ImageEncoding((".png",), _png, has_alpha=True, is_deep=True),
    JPEG,
    ImageEncoding((".tif", ".tiff"), _tiff, has_alpha=True, is_deep=True),
    ImageEncoding((".webp",), _by_pillow("WEBP"), has_gray=False, has_alpha=True),
    ImageEncoding((".avif",), _by_pillow("AVIF"), has_alpha=True),
    ImageEncoding((".bmp",), _by_pillow("BMP")),
)


def encoding_of(file: Path) -> ImageEncoding:
    """Returns the encoding that a path's suffix stands for."""
    encodings = {suffix: each for each in _ENCODINGS for suffix in each.suffixes}
    if (encoding := encodings.get(file.suffix.lower())) is None:
        raise GraphError(f"cannot tell the kind of image from {str(file)!r}; end it in {one_of(encodings)}")
    return encoding


class ImageFiles:
    """Saves files under the names of a path pattern. A file appears whole or not at all, and replaces no other."""

    def __init__(self, path: Path) -> None:
        self.pattern = PathPattern(path)

    def save(self, info: FrameInfo, content: bytes) -> Path:
        """Returns the path of the new file, or raises a `SinkError`."""
        path = self.pattern.create(info)
        unfinished = path.with_name(f".{uuid.uuid4().hex}.part")
        try:
            unfinished.write_bytes(content)
            unfinished.replace(path)
        except OSError as error:
            for each in unfinished, path:
                with suppress(OSError):
                    each.unlink()
            raise cannot_write(path, error) from None
        return path


class ImageWriter(Sink):
    """Saves each frame's picture as a file."""

    def __init__(self, files: ImageFiles, encoding: ImageEncoding, quality: int) -> None:
        files.pattern.check_folder()
        self._files, self._encoding, self._quality = files, encoding, quality

    def write(self, frame: FrameInfo, /, *values: Array) -> None:
        self._files.save(frame, self._encoding.encode(values[0], self._quality))
