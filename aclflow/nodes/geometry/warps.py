"""Nodes that sample an image at computed positions."""

from __future__ import annotations

import numpy as np

from ...graph.errors import GraphError
from ...graph.records import Array
from ...graph.stream import Stream
from ...ir.expr import FLOAT, X, Y, convert
from ...ir.settings import table
from ...ir.tensor import Tensor
from ..build import checks as check
from ..build.borders import BorderOptions
from ..build.checks import Numbers
from ..build.construction import compute, like, node
from ..build.operands import FLOATS, values
from ._lens import Lens
from ._sampling import Sampler
from ._transforms import (
    Rows,
    Values,
    array_setting,
    as_3x3,
    entries,
    from_host,
    inverted,
    matrix_setting,
    transformed,
)


@node
def remap(
    s: Stream,
    map_x: Values | Stream,
    map_y: Values | Stream,
    *,
    method: str = "bilinear",
    border: str = "constant",
    value: Numbers = 0,
    device: str | None = None,
) -> Stream:
    """Builds an image in which pixel `(x, y)` is sampled from `s` at column `map_x[y, x]` and row `map_y[y, x]`.

    Both maps must have the same `(H, W)` shape, which becomes the size of the result. Each map may be an array, a
    `Param` or a stream. `method` is `bilinear` or `nearest`. A coordinate that is NaN is treated as beyond the top or
    left edge.

    Accuracy: `nearest` equals `cv2.remap`. `bilinear` is within 1 of it for uint8 and uint16, and within a millionth of
    the range for float32. Coordinates are not rounded to 1/32 pixel, as OpenCV rounds them for int16.
    """
    sampler = Sampler(method, BorderOptions(border, value))
    maps = [
        values(each)
        if isinstance(each, Stream)
        else array_setting(name, each, "an (H, W) array of numbers", lambda a: a.ndim == 2 and a.size)
        for name, each in (("map_x", map_x), ("map_y", map_y))
    ]

    def define(source: Tensor, *given: object) -> Tensor:
        xs, ys = (
            each if isinstance(each, Tensor) else table(lambda a: np.ascontiguousarray(a, np.float32), each)
            for each in given
        )
        if len(xs.spec.shape) != 2 or xs.spec.shape != ys.spec.shape:
            raise GraphError(
                f"map_x and map_y must have one (H, W) shape, not {xs.spec.shape} and {ys.spec.shape}"
            )
        y, x = (convert(each.channels[0].at(Y, X), FLOAT) for each in (ys, xs))
        return sampler.read(source, y, x, source.spec.resized(*xs.spec.shape))

    return compute(define, sampler.operand(s), *maps, gives=like(s), device=device)


def _output_to_input(matrix: object, rows: int, inverse: bool) -> Rows:
    def backwards(given: Array) -> Array:
        return given if inverse else np.linalg.inv(as_3x3(given))[:rows]

    if not isinstance(matrix, Tensor):
        return from_host(backwards, matrix)
    if matrix.spec.shape != (rows, 3):
        raise GraphError(f"matrix must be a stream of {rows}x3 matrices, not of shape {matrix.spec.shape}")
    return entries(matrix) if inverse else inverted(entries(matrix))


def _warp(
    s: Stream,
    matrix: object,
    rows: int,
    inverse: bool,
    size: tuple[int | None, int | None],
    sampler: Sampler,
    device: str | None,
) -> Stream:
    height, width = (
        None if side is None else check.fixed(name, side)
        for name, side in zip(("height", "width"), size, strict=True)
    )
    if isinstance(matrix, Stream):
        matrix = values(matrix, FLOATS)
    else:
        matrix = matrix_setting("matrix", matrix, rows, invertible=not inverse)

    def define(source: Tensor, given: object) -> Tensor:
        spec = source.spec.resized(height or source.spec.height, width or source.spec.width)
        y, x = transformed(_output_to_input(given, rows, inverse))
        return sampler.read(source, y, x, spec, ties_up=rows == 2)

    return compute(define, sampler.operand(s), matrix, gives=like(s), device=device)


@node
def warp_affine(
    s: Stream,
    matrix: Values | Stream,
    *,
    width: int | None = None,
    height: int | None = None,
    inverse: bool = False,
    method: str = "bilinear",
    border: str = "constant",
    value: Numbers = 0,
    device: str | None = None,
) -> Stream:
    """Warps an image with a 2x3 matrix that maps `(x, y, 1)` in the input to `(x, y)` in the result.

    With `inverse=True`, the matrix maps the result to the input instead. `matrix` may be an array, a `Param`, or a
    stream of float32, which stays on the device. `width` and `height` are the size of the result, and default to the
    input's size. `method` is `bilinear` or `nearest`.

    Accuracy: `bilinear` is within 1 of `cv2.warpAffine` for uint8, with coordinates computed in float32. `nearest`
    equals it, except within 1/500 pixel of a tie.
    """
    return _warp(
        s, matrix, 2, inverse, (height, width), Sampler(method, BorderOptions(border, value)), device
    )


@node
def warp_perspective(
    s: Stream,
    matrix: Values | Stream,
    *,
    width: int | None = None,
    height: int | None = None,
    inverse: bool = False,
    method: str = "bilinear",
    border: str = "constant",
    value: Numbers = 0,
    device: str | None = None,
) -> Stream:
    """Warps an image with a 3x3 homography that maps `(x, y, 1)` in the input to homogeneous result coordinates.

    The other arguments are the same as for `warp_affine`.

    Accuracy: `bilinear` is within 1 of `cv2.warpPerspective` for uint8, with coordinates computed in float32. `nearest`
    equals it, except within 1/500 pixel of a tie.
    """
    return _warp(
        s, matrix, 3, inverse, (height, width), Sampler(method, BorderOptions(border, value)), device
    )


@node
def undistort(
    s: Stream,
    camera_matrix: Values,
    distortion: Values,
    *,
    new_camera_matrix: Values | None = None,
    method: str = "bilinear",
    border: str = "constant",
    value: Numbers = 0,
    device: str | None = None,
) -> Stream:
    """Removes lens distortion from an image.

    `camera_matrix` (3x3) and `distortion` (4, 5, 8, 12 or 14 coefficients) are the values that `cv2.calibrateCamera`
    returns. `new_camera_matrix` is the camera matrix of the result, if it should differ. Each of the three may be a
    `Param`. `method` is `bilinear` or `nearest`. Coordinates are computed as they are needed, so no maps are stored.

    Accuracy: for uint8, within 1 of `cv2.remap` with the float32 maps of `cv2.initUndistortRectifyMap`. `cv2.undistort`
    itself rounds coordinates to 1/32 pixel.
    """
    sampler = Sampler(method, BorderOptions(border, value))
    lens = Lens(camera_matrix, distortion, new_camera_matrix)
    return compute(
        lambda source: sampler.read(source, *lens.places(), source.spec),
        sampler.operand(s),
        gives=like(s),
        device=device,
    )
