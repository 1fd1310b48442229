"""Conversions between pixel formats. The integer arithmetic is OpenCV's, where OpenCV has the conversion."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ..graph.arithmetic import clamp, maximum, round_shift, total
from ..graph.bounds import type_bounds
from ..graph.errors import GraphError
from ..graph.expr import Expr, Operand, X, Y, where, wrap
from ..graph.formats import FORMATS, MATRICES
from ..graph.spec import Spec, image_spec
from ..graph.tensor import Channel, Tensor, computed

_SHIFT = 20
_HALF = 1 << (_SHIFT - 1)
_LUMA_RANGE, _CHROMA_RANGE = 219 / 255, 224 / 255
_GRAY_WEIGHTS, _GRAY_SHIFT = (9798, 19235, 3735), 15
# OpenCV rounds limited-range BT.601 to three decimals, and so must anything that is to equal it.
_OPENCV_DECODING = 1220542, 1673527, -409993, -852492, 2116026
_OPENCV_ENCODING = (269484, 528482, 102760), (-155188, -305135, 460324), (460324, -385875, -74448)


def _decoding(spec: Spec) -> Sequence[int]:
    """The weights of Y in all, of V in red, of U and V in green, and of U in blue."""
    if spec.matrix == "bt601" and not spec.full_range:
        return _OPENCV_DECODING
    red, blue = MATRICES[spec.matrix]
    luma, chroma = (1, 1) if spec.full_range else (_LUMA_RANGE, _CHROMA_RANGE)
    v, u, green = 2 * (1 - red) / chroma, 2 * (1 - blue) / chroma, 1 - red - blue
    return [round(each * (1 << _SHIFT)) for each in (1 / luma, v, -u * blue / green, -v * red / green, u)]


def _encoding(spec: Spec) -> Sequence[Sequence[int]]:
    """The weights of red, green and blue in each of Y, U and V."""
    if spec.matrix == "bt601" and not spec.full_range:
        return _OPENCV_ENCODING
    red, blue = MATRICES[spec.matrix]
    luma, chroma = (1, 1) if spec.full_range else (_LUMA_RANGE, _CHROMA_RANGE)
    y = np.array([red, 1 - red - blue, blue])
    rows = y * luma, ((0, 0, 1) - y) * chroma / (2 - 2 * blue), ((1, 0, 0) - y) * chroma / (2 - 2 * red)
    return [[round(weight * (1 << _SHIFT)) for weight in row] for row in rows]


def _read(channel: Channel, y: Expr, x: Expr, size: tuple[int, int]) -> Expr:
    return channel.here if y is Y and x is X and channel.plane.domain[1:] == size else channel.at(y, x)


def _stored(image: Tensor, letter: str, y: Expr, x: Expr, size: tuple[int, int]) -> Expr:
    """A letter that the image's format holds, read from a plane of `size`. Chroma is enlarged by repetition."""
    assert image.spec.format is not None
    for (letters, across, down), plane in zip(FORMATS[image.spec.format].planes, image.planes, strict=True):
        if letter in letters:
            return _read(Channel(plane, letters.index(letter)), y // down, x // across, size)
    return Channel(image.planes[0], letters.index("c")).at(y, x // 2 * 2 + "uv".index(letter))


def _rgb(image: Tensor, read: Callable[[str], Expr]) -> list[Expr]:
    if image.spec.family != "yuv":
        return [read(letter) for letter in ("rgb" if image.spec.family == "rgb" else "yyy")]
    luma, v_red, u_green, v_green, u_blue = _decoding(image.spec)
    y = (read("y") if image.spec.full_range else maximum(read("y") - 16, 0)) * luma + _HALF
    u, v = read("u") - 128, read("v") - 128
    return [
        clamp((y + part) >> _SHIFT, 0, 255) for part in (v * v_red, u * u_green + v * v_green, u * u_blue)
    ]


def _gray(image: Tensor, read: Callable[[str], Expr]) -> Expr:
    spec = image.spec
    if spec.family == "gray" or (spec.family == "yuv" and spec.full_range):
        return read("y")
    if spec.family == "yuv":
        return ((clamp(read("y"), 16, 235) - 16) * 255 + 219 // 2) // 219
    if spec.dtype.kind == "f":
        return total(
            read(letter) * weight for letter, weight in zip("rgb", (0.299, 0.587, 0.114), strict=True)
        )
    return round_shift(
        total(read(c) * weight for c, weight in zip("rgb", _GRAY_WEIGHTS, strict=True)), _GRAY_SHIFT
    )


def _yuv(image: Tensor, letter: str, read: Callable[[str], Expr], target: Spec) -> Expr:
    spec = image.spec
    if spec.family == "yuv" and (spec.matrix, spec.full_range) == (target.matrix, target.full_range):
        return read(letter)
    if spec.family == "gray" and letter != "y":
        return wrap(128)
    weights = _encoding(target)["yuv".index(letter)]
    offset = 128 if letter != "y" else 0 if target.full_range else 16
    weighted = total(value * weight for value, weight in zip(_rgb(image, read), weights, strict=True))
    return clamp((weighted + (offset << _SHIFT) + _HALF) >> _SHIFT, 0, 255)


def _opaque(spec: Spec) -> Operand:
    return 1.0 if spec.dtype.kind == "f" else min(type_bounds(spec.dtype)[1], (1 << spec.bit_depth) - 1)


def _value(image: Tensor, letter: str, target: Spec, y: Expr, x: Expr, size: tuple[int, int]) -> Operand:
    """One letter of `target` at a pixel of `image`."""
    assert image.spec.format is not None

    def read(stored: str) -> Expr:
        return _stored(image, stored, y, x, size)

    if letter == "a":
        return read("a") if "a" in FORMATS[image.spec.format].planes[0][0] else _opaque(target)
    if target.family == "rgb":
        return _rgb(image, read)["rgb".index(letter)]
    return _gray(image, read) if target.family == "gray" else _yuv(image, letter, read, target)


def _chroma(
    image: Tensor, letter: str, target: Spec, y: Expr, x: Expr, size: tuple[int, int], average: bool
) -> Expr:
    """The mean over the pixels that share a chroma sample; for RGB to 4:2:0, OpenCV takes the first alone."""
    assert image.spec.format is not None and target.format is not None
    (down, across), (own_down, own_across) = FORMATS[target.format].steps, FORMATS[image.spec.format].steps
    if image.spec.family != "yuv" and down > 1 and not average:
        down = across = 1
    places = [(dy, dx) for dy in range(0, down, own_down) for dx in range(0, across, own_across)]
    values = [_value(image, letter, target, y + dy, x + dx, size) for dy, dx in places]
    return round_shift(total(values), len(values) // 2)


def recoded(image: Tensor, target: Spec, *, average_chroma: bool = False) -> Tensor:
    """`image` in the format, matrix and range of `target`."""
    spec = image.spec
    if spec.format is None:
        raise GraphError(f"{spec} has no pixel format; give one with format= where it enters the graph")
    if "yuv" in (spec.family, target.family) and spec.dtype != np.uint8:
        raise GraphError(f"YUV is converted as uint8, not {spec.dtype}; change it with n.cast")
    if (spec.format, spec.matrix, spec.full_range) == (target.format, target.matrix, target.full_range):
        return Tensor(replace(spec, decoded=False), image.planes, image.storage)
    if target.family == "gray" and spec.full_range and len(image.planes) > 1:
        return image.viewed(target)  # the luma plane as it lies
    assert target.format is not None
    values: list[Operand] = []
    for (letters, across, down), layout in zip(FORMATS[target.format].planes, target.layouts, strict=True):
        size = layout.height, layout.width
        for letter in letters:
            if letter == "c":
                u, v = (_chroma(image, each, target, Y, X // 2 * 2, size, True) for each in "uv")
                values.append(where(X & 1, v, u))
            elif letter in "uv":
                values.append(_chroma(image, letter, target, Y * down, X * across, size, average_chroma))
            else:
                values.append(_value(image, letter, target, Y, X, size))
    return computed(target, values)


def to_format(image: Tensor, format: str) -> Tensor:
    """YUV keeps its matrix and range, and is limited-range BT.601 when it comes from anything else."""
    if format not in image.derived:
        spec = image.spec
        target = replace(image_spec(spec.height, spec.width, format, spec.dtype), bits=spec.bits)
        if spec.family == target.family == "yuv":
            target = replace(target, matrix=spec.matrix, full_range=spec.full_range)
        image.derived[format] = recoded(image, target)
    return image.derived[format]
