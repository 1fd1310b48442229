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
    """Samples the image at column `map_x[y, x]` and row `map_y[y, x]`, for each pixel of the result.

    The maps have one (H, W) shape, which is the result's. Each is an array, a `Param` or a stream.
    `method` is `bilinear` or `nearest`. A place that is NaN counts as beyond the top or left edge.

    Accuracy: `nearest` equals `cv2.remap`; `bilinear` is within 1 of it for uint8 and uint16 and within a
    millionth of the range for float32, and does not round places to 1/32 pixel as OpenCV does for int16.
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
    """Warps the image by a 2x3 matrix, which takes (x, y, 1) of the input to (x, y) of the result.

    With `inverse=True` it takes the result to the input instead. It is an array, a `Param`, or a stream of
    float32, which stays on the device. The result has the input's size unless given another. `method` is
    `bilinear` or `nearest`.

    Accuracy: `bilinear` is within 1 of `cv2.warpAffine` for uint8, with places computed in float32; `nearest`
    equals it except within 1/500 pixel of a tie.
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
    """Warps the image by a 3x3 homography, which takes (x, y, 1) of the input to a multiple of the result's.

    The other arguments are those of `warp_affine`.

    Accuracy: `bilinear` is within 1 of `cv2.warpPerspective` for uint8, with places computed in float32;
    `nearest` equals it except within 1/500 pixel of a tie.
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
    """Removes a lens's distortion from the image.

    `camera_matrix` (3x3) and `distortion` (4, 5, 8, 12 or 14 coefficients) are what `cv2.calibrateCamera`
    gives. `new_camera_matrix` is that of the result, if it differs. Each may be a `Param`. Places are
    computed as they are needed, so there are no maps to store. `method` is `bilinear` or `nearest`.

    Accuracy: for uint8, within 1 of `cv2.remap` with the float32 maps of `cv2.initUndistortRectifyMap`;
    `cv2.undistort` itself rounds places to 1/32 pixel.
    """
    sampler = Sampler(method, BorderOptions(border, value))
    lens = Lens(camera_matrix, distortion, new_camera_matrix)
    return compute(
        lambda source: sampler.read(source, *lens.places(), source.spec),
        sampler.operand(s),
        gives=like(s),
        device=device,
    )
