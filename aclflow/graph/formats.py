"""The pixel formats, and how each is laid out in an array."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from .errors import GraphError, brief, one_of


@dataclass(frozen=True)
class PixelFormat:
    """The layout of one pixel format.

    `planes` has, for each plane, its channel letters and how many pixels across and down share one sample. A
    format with `high_bits` keeps samples of that depth in the top bits of 16-bit words.
    """

    family: Literal["gray", "rgb", "yuv", "hsv", "bayer"]
    planes: tuple[tuple[str, int, int], ...]
    width_step: int = 1
    high_bits: int | None = None

    @property
    def steps(self) -> tuple[int, int]:
        """The numbers that the height and the width must be multiples of."""
        return (
            max(down for _, _, down in self.planes),
            max(self.width_step, *(across for _, across, _ in self.planes)),
        )

    @property
    def samples(self) -> float:
        """The number of array elements for each pixel."""
        return sum(len(letters) / (across * down) for letters, across, down in self.planes)

    @property
    def letters(self) -> str:
        """The letters of all the channels, in the order of memory."""
        return "".join(letters for letters, _, _ in self.planes)

    def shape(self, height: int, width: int) -> tuple[int, ...]:
        """Returns the shape of the array that holds a picture of this size.

        Several planes are stacked as extra rows. The channels of a single plane are the last axis.
        """
        if len(self.planes) == 1 and self.samples > 1:
            return height, width, int(self.samples)
        return int(height * self.samples), width

    def size(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """Returns the height and width of the picture in an array of `shape`."""
        return (int(shape[0] / self.samples) if len(self.planes) > 1 else shape[0]), shape[1]


# "c" is U in even columns and V in odd ones; "m" is whichever colour the mosaic has there.
PUBLIC_FORMATS = {
    "gray": PixelFormat("gray", (("y", 1, 1),)),
    "rgb": PixelFormat("rgb", (("rgb", 1, 1),)),
    "bgr": PixelFormat("rgb", (("bgr", 1, 1),)),
    "rgba": PixelFormat("rgb", (("rgba", 1, 1),)),
    "bgra": PixelFormat("rgb", (("bgra", 1, 1),)),
    "hsv": PixelFormat("hsv", (("hsv", 1, 1),)),
    "nv12": PixelFormat("yuv", (("y", 1, 1), ("uv", 2, 2))),
    "nv21": PixelFormat("yuv", (("y", 1, 1), ("vu", 2, 2))),
    "p010": PixelFormat("yuv", (("y", 1, 1), ("uv", 2, 2)), high_bits=10),
    "i420": PixelFormat("yuv", (("y", 1, 1), ("u", 2, 2), ("v", 2, 2))),
    "i422": PixelFormat("yuv", (("y", 1, 1), ("u", 2, 1), ("v", 2, 1))),
    "i444": PixelFormat("yuv", (("y", 1, 1), ("u", 1, 1), ("v", 1, 1))),
    "yuv444": PixelFormat("yuv", (("yuv", 1, 1),)),
    "yuyv": PixelFormat("yuv", (("yc", 1, 1),), width_step=2),
    "uyvy": PixelFormat("yuv", (("cy", 1, 1),), width_step=2),
    **{f"bayer_{cell}": PixelFormat("bayer", (("m", 1, 1),)) for cell in ("rggb", "bggr", "grbg", "gbrg")},
}
# Only decoders give these two, so users never see an array of either.
FORMATS = PUBLIC_FORMATS | {
    f"{name}a": PixelFormat("yuv", (*PUBLIC_FORMATS[name].planes, ("a", 1, 1))) for name in ("i420", "i444")
}

# The share of red and of blue in luma.
MATRICES = {
    "bt601": (0.299, 0.114),
    "bt709": (0.2126, 0.0722),
    "bt2020": (0.2627, 0.0593),
    "smpte240m": (0.212, 0.087),
    "fcc": (0.30, 0.11),
}
MIN_BITS, MAX_BITS = 8, 16
_DEPTHS = {f"{bits}-bit": bits for bits in range(MIN_BITS, MAX_BITS + 1)}
_RANGES = "limited-range", "full-range"


def check_format(name: object) -> str:
    if not isinstance(name, str) or name not in PUBLIC_FORMATS:
        raise GraphError(f"unknown format {brief(name)}; use {one_of(PUBLIC_FORMATS)}")
    return name


class Coding(NamedTuple):
    """What is known of how an image's samples are encoded. A field that is None is not stated.

    It is passed between nodes and over feeds as text, such as "i420 10-bit bt709".
    """

    format: str | None = None
    bits: int | None = None
    matrix: str | None = None
    full_range: bool | None = None

    def text(self) -> str | None:
        span = None if self.full_range is None else _RANGES[self.full_range]
        words = self.format, self.bits and f"{self.bits}-bit", self.matrix, span
        return " ".join(word for word in words if word) or None

    @classmethod
    def parse(cls, text: str) -> Coding:
        coding = cls()
        for word in text.split():
            if word in _DEPTHS:
                coding = coding._replace(bits=_DEPTHS[word])
            elif word in MATRICES:
                coding = coding._replace(matrix=word)
            elif word in _RANGES:
                coding = coding._replace(full_range=bool(_RANGES.index(word)))
            else:
                coding = coding._replace(format=check_format(word))
        return coding


def video_matrix(height: int) -> str:
    """Returns the matrix that players assume for a video which states none."""
    return "bt709" if height >= 720 else "bt601"
