"""OpenCV's model of a camera and its lens."""

from __future__ import annotations

import math

import numpy as np

from ...graph.errors import one_of
from ...graph.params import Param
from ...graph.records import Array
from ...ir.expr import Expr
from ._transforms import array_setting, from_host, matrix_setting, transformed

_COUNTS = (4, 5, 8, 12, 14)


def _is_distortion(array: Array) -> bool:
    return array.size in _COUNTS and array.size in array.shape and bool(np.isfinite(array).all())


def _tilt(about_x: float, about_y: float) -> Array:
    """Returns the homography from a sensor that faces the lens to one that is tilted by these angles."""
    cx, sx, cy, sy = math.cos(about_x), math.sin(about_x), math.cos(about_y), math.sin(about_y)
    return np.array([[cx, 0, 0], [-sx * sy, cy, 0], [sy, -cy * sx, cy * cx]])


def _to_pixels(camera: Array, distortion: Array) -> Array:
    """Returns the matrix from distorted camera coordinates to pixels. As in OpenCV, it ignores the camera's skew."""
    matrix = np.array([[camera[0, 0], 0, camera[0, 2]], [0, camera[1, 1], camera[1, 2]], [0, 0, 1]])
    return matrix @ _tilt(*distortion.flat[12:]) if distortion.size == 14 else matrix[:2]


class Lens:
    """The checked camera matrices and distortion coefficients of `undistort`. Each may be a `Param`."""

    def __init__(self, camera: object, distortion: object, new_camera: object) -> None:
        needs = f"{one_of(map(str, _COUNTS))} finite coefficients"
        self._distortion = array_setting("distortion", distortion, needs, _is_distortion)
        self._camera = self._new_camera = _camera_setting("camera_matrix", camera)
        if new_camera is not None:
            self._new_camera = _camera_setting("new_camera_matrix", new_camera)

    def places(self) -> tuple[Expr, Expr]:
        """Returns the position (y, x) in the distorted image of each pixel of the undistorted one."""
        y, x = transformed(from_host(lambda camera: np.linalg.inv(camera)[:2], self._new_camera))
        [[k1, k2, p1, p2, *more]] = from_host(lambda values: values.reshape(1, -1), self._distortion)
        r2, xy = x * x + y * y, 2 * x * y
        radial = _series(r2, [k1, k2, *more[:1]]) + 1
        if rational := more[1:4]:
            radial = radial / (_series(r2, rational) + 1)
        across = x * radial + p1 * xy + p2 * (r2 + 2 * x * x)
        down = y * radial + p2 * xy + p1 * (r2 + 2 * y * y)
        if prism := more[4:8]:
            across, down = across + _series(r2, prism[:2]), down + _series(r2, prism[2:])
        return transformed(from_host(_to_pixels, self._camera, self._distortion), down, across)


def _series(r2: Expr, coefficients: list[Expr]) -> Expr:
    """Evaluates the polynomial in `r2` that has these coefficients, from the first power up."""
    first, *rest = coefficients
    return r2 * (first + _series(r2, rest) if rest else first)


def _camera_setting(name: str, value: object) -> Array | Param:
    matrix = matrix_setting(name, value, 3, invertible=True)
    needs = "a camera matrix, whose last row is 0, 0, 1"
    return array_setting(name, matrix, needs, lambda array: (array[2] == (0, 0, 1)).all())
