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
from ..naming import PathPattern, _free_name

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


class ImageFiles(PathPattern):
    """A path pattern whose files appear whole or not at all, and replace no other."""

    def save(self, info: FrameInfo, content: bytes) -> Path:
        """Returns the path of the new file, or raises a `SinkError`."""
        self.check_folder()
        wanted = self._filled(info)
        unfinished = wanted.with_name(f".{uuid.uuid4().hex}.part")
        try:
            try:
                wanted.parent.mkdir(parents=True, exist_ok=True)
            except OSError:
                self.create(
                    info
                ).unlink()  # This raises the error, and knows whether it concerns only one source.
            unfinished.write_bytes(content)
            return self._linked(unfinished, wanted) or self._renamed(unfinished, info)
        except OSError as error:
            raise cannot_write(wanted, error) from None
        finally:
            with suppress(OSError):
                unfinished.unlink()

    def _linked(self, file: Path, wanted: Path) -> Path | None:
        """Gives a file its name with a hard link, which unlike a rename fails if the name is taken."""
        path = wanted
        while True:
            try:
                path.hardlink_to(file)
                return path
            except FileExistsError:
                path = _free_name(wanted)
            except OSError:
                return None

    def _renamed(self, file: Path, info: FrameInfo) -> Path:
        """Does the same where there are no hard links, as on FAT. An empty file holds the name for a moment."""
        return file.replace(self.create(info))


class ImageWriter(Sink):
    """Saves each frame's picture as a file."""

    def __init__(self, files: ImageFiles, encoding: ImageEncoding, quality: int) -> None:
        files.check_folder()
        self._files, self._encoding, self._quality = files, encoding, quality

    def write(self, frame: FrameInfo, /, *values: Array) -> None:
        self._files.save(frame, self._encoding.encode(values[0], self._quality))
