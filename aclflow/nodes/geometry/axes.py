"""Nodes that crop, pad, flip, transpose and rotate an image."""

from __future__ import annotations

import math

import numpy as np

from ...graph.errors import GraphError
from ...graph.limits import MAX_SIDE
from ...graph.params import Param
from ...graph.records import Array
from ...graph.stream import Stream
from ...ir.arithmetic import clamp
from ...ir.expr import Expr, X, Y, uniform
from ...ir.settings import current, whole
from ...ir.tensor import Tensor, per_channel
from ..build import checks as check
from ..build.borders import BorderOptions
from ..build.checks import Number, Numbers
from ..build.construction import compute, like, node
from ..build.operands import ANY, planes
from ._moving import bordered, transposed
from ._sampling import Sampler
from ._transforms import from_host, transformed

_MOST_DEGREES = 10**12
_FLIPS = {"horizontal": (False, True), "vertical": (True, False), "both": (True, True)}


@node
def crop(
    s: Stream, *, x: int | Param = 0, y: int | Param = 0, width: int, height: int, device: str | None = None
) -> Stream:
    """Extracts a `width` by `height` rectangle from an image. Later nodes read it in place, without a copy.

    `x` and `y` are the rectangle's top-left corner, in pixels. If a `Param` moves the rectangle, it stops at the edges
    of the image.

    Accuracy: exact.
    """
    width, height = check.fixed("width", width), check.fixed("height", height)
    for name, start in (("x", x), ("y", y)):
        check.number(name, start, whole=True) if isinstance(start, Param) else check.fixed(name, start, 0)
        check.useful_range(start, 0, math.inf)

    def place(start: int | Param, length: int, size: int, spec: object) -> Expr:
        if length + (0 if isinstance(start, Param) else start) > size:
            raise GraphError(f"the {width}x{height} rectangle at x={x}, y={y} does not fit in {spec}")
        if isinstance(start, Param):
            return clamp(whole(start, (0, MAX_SIDE)), 0, uniform(size - length))
        return uniform(int(start))

    def define(source: Tensor) -> Tensor:
        spec = source.spec
        top, left = place(y, height, spec.height, spec), place(x, width, spec.width, spec)
        return per_channel(source, lambda channel: channel.at(Y + top, X + left), spec.resized(height, width))

    return compute(define, planes(s, ANY), gives=like(s), device=device)


@node
def fill_border(
    s: Stream, width: int, border: str = "reflect", value: Numbers = 0, *, device: str | None = None
) -> Stream:
    """Adds `width` pixels on every side of the image, or of each plane of an NCHW tensor.

    Accuracy: equals `cv2.copyMakeBorder`.
    """
    width, borders = check.fixed("width", width, 0), BorderOptions(border, value)
    return compute(
        lambda source: bordered(source, width, borders.for_tensor(source)),
        planes(s, ANY),
        gives=like(s),
        device=device,
    )


def _flipped(source: Tensor, rows: bool, columns: bool) -> Tensor:
    y = uniform(source.spec.height - 1) - Y if rows else Y
    x = uniform(source.spec.width - 1) - X if columns else X
    return per_channel(source, lambda channel: channel.at(y, x))


@node
def flip(s: Stream, direction: str = "horizontal", *, device: str | None = None) -> Stream:
    """Mirrors the image: `horizontal` swaps left and right, `vertical` top and bottom, and `both` does both.

    Accuracy: equals `cv2.flip`.
    """
    sides = _FLIPS[check.choice("direction", direction, _FLIPS)]
    return compute(_flipped, planes(s, ANY), *sides, gives=like(s), device=device)


@node
def transpose(s: Stream, *, device: str | None = None) -> Stream:
    """Swaps the rows and the columns of the image, or of each plane of an NCHW tensor.

    Accuracy: equals `cv2.transpose`.
    """
    return compute(transposed, planes(s, ANY), gives=like(s), device=device)


def _turned(source: Tensor, quarters: int) -> Tensor:
    if quarters % 2:
        return transposed(source, rows=quarters == 3, columns=quarters == 1)
    return _flipped(source, True, True) if quarters else source


def _rotation(degrees: float) -> Array:
    """Returns the 2x2 matrix that takes the result's (x, y) to the input's."""
    angle = math.radians(degrees % 360)
    return np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]]).round(15)


@node
def rotate(
    s: Stream,
    degrees: Number,
    *,
    expand: bool = True,
    method: str = "bilinear",
    border: str = "constant",
    value: Numbers = 0,
    device: str | None = None,
) -> Stream:
    """Rotates an image anticlockwise around its centre.

    The result is just large enough to contain the whole image, so a rotation by 90 degrees swaps the width and height.
    With `expand=False`, the result keeps the input's size, and `degrees` may be a `Param`. `method` is `bilinear` or
    `nearest`.

    Accuracy: multiples of 90 degrees equal `cv2.rotate`; other angles are as accurate as `warp_affine`.
    """
    sampler = Sampler(method, BorderOptions(border, value))
    check.number("degrees", degrees, -_MOST_DEGREES, _MOST_DEGREES)
    if expand:
        if isinstance(degrees, Param):
            raise GraphError("degrees decides the result's size, so it can be a Param only with expand=False")
        if degrees % 90 == 0:
            return compute(_turned, planes(s, ANY), int(degrees // 90) % 4, gives=like(s), device=device)

    def define(source: Tensor) -> Tensor:
        size = np.array([source.spec.width, source.spec.height])
        larger = np.ceil(abs(_rotation(current(degrees))) @ size).astype(int) if expand else size

        def matrix(angle: float) -> Array:
            turn = _rotation(angle)
            return np.column_stack([turn, (size - 1 - turn @ (larger - 1)) / 2])

        y, x = transformed(from_host(matrix, degrees))
        return sampler.read(source, y, x, source.spec.resized(*larger[::-1].tolist()), ties_up=True)

    return compute(define, sampler.operand(s), gives=like(s), device=device)
