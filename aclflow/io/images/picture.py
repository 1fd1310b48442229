"""The results and the errors that the readers of all image formats share."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from ...graph.limits import MAX_PIXELS, check_pixels
from ...graph.records import Array


class DecodedPicture(NamedTuple):
    """One upright picture. In an animation, `seconds` is how long it is shown."""

    samples: Array
    seconds: float | None = None


class ImageContents(NamedTuple):
    """The pictures of one file, each of which is decoded only when the iteration reaches it."""

    length: int
    pictures: Iterable[DecodedPicture]


class Unreadable(Exception):
    """An image cannot be read. The message is a clause that gives the reason, such as "it is cut short"."""


class TruncatedImage(Unreadable):
    """Raised when an image's data ends too early."""

    def __init__(self) -> None:
        super().__init__("it is cut short")


def check_dimensions(height: int, width: int, max_pixels: int) -> None:
    """Refuses a picture that is too large. Readers call this before they take memory for the picture."""
    if max_pixels < min(height * width, MAX_PIXELS):
        raise Unreadable(f"its picture of {width}x{height} is larger than max_pixels={max_pixels:,}")
    check_pixels(height, width)
