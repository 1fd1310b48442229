"""The description of a tensor: its shape, type and meaning, without its contents."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from .bounds import Bounds, type_bounds
from .errors import GraphError
from .formats import FORMATS, Coding
from .limits import MAX_BYTES, MAX_PIXELS, MAX_SIDE, check_pixels, check_size
from .records import DType, packed_words, type_name

MAX_CHANNELS = 4
SQUARE = Fraction(1)
_NEARLY_SQUARE = 0.01  # Whole sizes cannot hit every ratio: 854x480 stands for 16:9.
_USUAL_FORMATS = {1: "gray", 3: "rgb", 4: "rgba"}


class PlaneLayout(NamedTuple):
    """The position of one plane in a tensor. It starts at element `offset`, and is dense in the other four fields."""

    offset: int
    depth: int
    height: int
    width: int
    channels: int


@dataclass(frozen=True)
class Spec:
    """The shape, type and meaning of a dense array.

    `bits` is set if the samples use fewer bits than their type has. With `records`, the shape is `(capacity,)`
    and the number of items varies from frame to frame. `aspect` is a pixel's width divided by its height.

    `decoded` marks video that is still in its decoder's format, which nodes convert when they read it. Only such
    an image can have a `transfer` other than "sdr" ("pq" or "hlg"), or `primaries` other than "bt709" ("bt2020"
    or "p3").
    """

    shape: tuple[int, ...]
    dtype: DType
    format: str | None = None
    bits: int | None = None
    matrix: str = "bt601"
    full_range: bool = False
    decoded: bool = False
    records: bool = False
    aspect: Fraction = field(default=SQUARE, hash=False)  # A fraction is slow to hash.
    transfer: str = "sdr"
    primaries: str = "bt709"

    def __post_init__(self) -> None:
        if self.format is not None and math.prod(self.shape) > MAX_PIXELS:
            check_pixels(self.height, self.width)
        check_size(self.shape, self.dtype)
        if max(self.shape, default=0) >= MAX_SIDE:
            raise GraphError(
                f"{self.dtype} of shape {self.shape} is too large; every side must be under {MAX_SIDE:,}"
            )

    @cached_property
    def nbytes(self) -> int:
        if self.records:
            return 4 * packed_words(self.dtype, self.shape[0])
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def element(self) -> DType:
        """The type that kernels load and store. Records are accessed as 32-bit words, and booleans as bytes."""
        if self.records:
            return np.dtype(np.int32)
        return np.dtype(np.uint8) if self.dtype.kind == "b" else self.dtype

    @property
    def family(self) -> str | None:
        return FORMATS[self.format].family if self.format else None

    @property
    def is_image(self) -> bool:
        return len(self.shape) == 2 or (len(self.shape) == 3 and self.shape[2] <= MAX_CHANNELS)

    @property
    def height(self) -> int:
        return self.layouts[0].height

    @property
    def width(self) -> int:
        return self.layouts[0].width

    @property
    def channels(self) -> int:
        return self.layouts[0].channels

    @property
    def bit_depth(self) -> int:
        return self.bits or 8 * self.dtype.itemsize

    @property
    def limits(self) -> Bounds:
        """The least and the greatest value of an integer sample."""
        return (0, (1 << self.bits) - 1) if self.bits else type_bounds(self.dtype)

    @property
    def needs_tone_mapping(self) -> bool:
        """Whether it is HDR or has a wide gamut."""
        return self.transfer != "sdr" or self.primaries != "bt709"

    @property
    def coding(self) -> Coding:
        """The coding from which `describe` would produce this description."""
        if self.family != "yuv":
            return Coding(self.format, self.bits)
        return Coding(self.format, self.bits, self.matrix, self.full_range)

    @cached_property
    def layouts(self) -> tuple[PlaneLayout, ...]:
        """The layout of each plane, in the order of memory."""
        if self.records:
            return (PlaneLayout(0, 1, 1, self.nbytes // 4, 1),)
        if self.format is not None:
            height, width = FORMATS[self.format].size(self.shape)
            layouts, offset = [], 0
            for letters, across, down in FORMATS[self.format].planes:
                layouts.append(PlaneLayout(offset, 1, height // down, width // across, len(letters)))
                offset += math.prod(layouts[-1][1:])
            return tuple(layouts)
        if self.is_image:
            return (PlaneLayout(0, 1, self.shape[0], self.shape[1], math.prod(self.shape[2:])),)
        *outer, height, width = (1, 1, *self.shape)
        depth = math.prod(outer)
        if depth > MAX_CHANNELS:
            return (PlaneLayout(0, depth, height, width, 1),)
        # A few planes are computed side by side, so that they share their coordinates and loads.
        return tuple(PlaneLayout(z * height * width, 1, height, width, 1) for z in range(depth))

    def resized(self, height: int, width: int) -> Spec:
        """Returns the description of the same kind of image or tensor at another size."""
        if self.format is not None and len(FORMATS[self.format].planes) > 1:
            return replace(self, shape=FORMATS[self.format].shape(height, width))
        if self.is_image:
            return replace(self, shape=(height, width, *self.shape[2:]))
        return replace(self, shape=(*self.shape[:-2], height, width))

    def scaled_aspect(self, height: int, width: int) -> Fraction:
        """Returns the aspect ratio of the pixels after the whole picture is scaled to a new size.

        Square pixels stay square. Others change so that the picture is still shown in its proportions.
        """
        if self.aspect == 1:
            return SQUARE
        aspect = self.aspect * Fraction(self.width * height, width * self.height)
        return SQUARE if abs(aspect - 1) < _NEARLY_SQUARE else aspect.limit_denominator(1000) or self.aspect

    def typed(self, dtype: npt.DTypeLike) -> Spec:
        """Returns the same shape and format with another element type."""
        return self if np.dtype(dtype) == self.dtype else replace(self, dtype=np.dtype(dtype), bits=None)

    def at_depth(self, bits: int) -> Spec:
        """Returns the same shape and format, with unsigned samples of 8 to 16 bits."""
        return replace(
            self, dtype=np.dtype(np.uint8 if bits == 8 else np.uint16), bits=bits if bits % 8 else None
        )

    def __str__(self) -> str:
        if self.records:
            return f"up to {self.shape[0]} {type_name(self.dtype)} records"
        if self.format is not None:
            return f"{self.width}x{self.height} {Coding(self.format, self.bits).text()} {self.dtype}"
        return f"{self.dtype} of shape {self.shape}" if self.shape else f"one {self.dtype}"


def plain_spec(shape: tuple[int, ...], dtype: npt.DTypeLike) -> Spec:
    """Returns the description of an array that is not an image."""
    return Spec(shape, np.dtype(dtype))


def records_spec(dtype: npt.DTypeLike, capacity: int) -> Spec:
    return Spec((capacity,), np.dtype(dtype), records=True)


def image_spec(height: int, width: int, format: str, dtype: npt.DTypeLike = np.uint8) -> Spec:
    down, across = FORMATS[format].steps
    if height % down or width % across:
        need = "an even width and height" if down > 1 else "an even width"
        raise GraphError(f"{format} needs {need}, not {width}x{height}")
    return Spec(FORMATS[format].shape(height, width), np.dtype(dtype), format)


@lru_cache(maxsize=256)
def describe(shape: tuple[int, ...], dtype: DType, format: str | None = None) -> Spec:
    """Returns the description of a user's array.

    `format` is a format's name, or the text of a `Coding`. Without one, an image is taken to be gray, RGB or RGBA
    according to its shape.
    """
    check_size(shape, dtype)
    if dtype.names is not None and len(shape) == 1:
        # Capacities are coarse, so that a varying number of records needs few plans.
        capacity = max(256, 1 << (shape[0] - 1).bit_length())
        if capacity * dtype.itemsize <= MAX_BYTES:
            return records_spec(dtype, capacity)
    if dtype.kind not in "biuf" or dtype.itemsize > 8 or dtype == np.uint64:
        raise GraphError(f"cannot compute on {dtype}; use bool, an integer up to int64, or a float")
    if 0 in shape:
        raise GraphError(f"the array is empty (shape {shape}); every side must be at least 1")
    coding = Coding.parse(format or "")
    if coding.format is None:
        channels = math.prod(shape[2:]) if len(shape) in (2, 3) else 0
        return stated(Spec(shape, dtype, _USUAL_FORMATS.get(channels)), coding)
    _check_shape(shape, coding.format)
    return stated(Spec(shape, dtype, coding.format), coding)


def stated(spec: Spec, coding: Coding) -> Spec:
    """Returns `spec` labelled with the depth, matrix and range in `coding`. No samples are converted."""
    if bits := coding.bits or (FORMATS[spec.format].high_bits if spec.format else None):
        if (needed := spec.at_depth(bits).dtype) != spec.dtype:
            raise GraphError(f"{bits}-bit samples are held in {needed}, not {spec.dtype}")
        spec = spec.at_depth(bits)
    return replace(spec, matrix=coding.matrix or spec.matrix, full_range=bool(coding.full_range))


def _check_shape(shape: tuple[int, ...], format: str) -> None:
    layout = FORMATS[format]
    squeezed = shape[:2] if shape[2:] == (1,) else shape
    if len(shape) < 2 or image_spec(*layout.size(shape), format).shape != squeezed:
        example = layout.shape(1080, 1920)
        raise GraphError(f"an array of shape {shape} is not {format}, whose shape at 1920x1080 is {example}")
