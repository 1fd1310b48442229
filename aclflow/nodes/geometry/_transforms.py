"""Matrices and other arrays that describe a warp."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from ...graph.errors import GraphError, brief
from ...graph.params import Param
from ...graph.records import Array, as_array
from ...ir.arithmetic import total, unequal
from ...ir.expr import FLOAT, Expr, X, Y, convert, where
from ...ir.settings import table
from ...ir.tensor import Tensor

Values: TypeAlias = Array | Sequence[Any] | Param
Rows: TypeAlias = list[list[Expr]]


def array_setting(name: str, value: object, needs: str, accepts: Callable[[Array], object]) -> Array | Param:
    """A copy of an array that `accepts` passes, or a `Param` that is held to the same from now on."""
    if isinstance(value, Param):
        value._require((name, needs), lambda each: array_setting(name, each, needs, accepts))
        return value
    array = as_array(value)
    if array.dtype.kind not in "iuf" or not accepts(array):
        raise GraphError(f"{name}={brief(value)} is not valid; use {needs}")
    return array


def as_3x3(matrix: Array) -> Array:
    """A 2x3 or 3x3 matrix as 3x3."""
    return np.vstack([matrix, np.eye(3)[len(matrix) :]])


def matrix_setting(name: str, value: object, rows: int, *, invertible: bool) -> Array | Param:
    def accepts(matrix: Array) -> object:
        sound = matrix.shape == (rows, 3) and np.isfinite(matrix).all()
        return sound and (not invertible or np.linalg.det(as_3x3(matrix)) != 0)

    needs = f"a {rows}x3 matrix of finite numbers{' that has an inverse' * invertible}"
    return array_setting(name, value, needs, accepts)


def entries(matrix: Tensor) -> Rows:
    [channel] = matrix.channels
    height, width = matrix.spec.shape
    return [[convert(channel.at(row, column), FLOAT) for column in range(width)] for row in range(height)]


def from_host(derive: Callable[..., Array], *settings: object) -> Rows:
    """The matrix that `derive` makes of some values or `Param`s, worked out in double precision."""
    return entries(table(lambda *values: derive(*values).astype(np.float32), *settings))


def inverted(matrix: Rows) -> Rows:
    """The inverse of an affine matrix, or a multiple of that of a 3x3 one. Zeros if there is none."""
    if len(matrix) == 2:
        (a, b, x), (c, d, y) = matrix
        determinant = a * d - b * c
        scale = where(unequal(determinant, 0), 1 / determinant, 0.0)
        return [[p, q, -(p * x + q * y)] for p, q in ((d * scale, -b * scale), (-c * scale, a * scale))]

    def cofactor(row: int, column: int) -> Expr:
        upper, lower = matrix[row - 2], matrix[row - 1]
        return upper[column - 2] * lower[column - 1] - upper[column - 1] * lower[column - 2]

    exists = unequal(total(matrix[0][column] * cofactor(0, column) for column in range(3)), 0)
    return [[where(exists, cofactor(column, row), 0.0) for column in range(3)] for row in range(3)]


def transformed(matrix: Rows, y: Expr = Y, x: Expr = X) -> tuple[Expr, Expr]:
    """Where a 2x3 or 3x3 matrix takes a place, as (y, x)."""
    across, down, *depth = (a * x + (b * y + c) for a, b, c in matrix)
    return (down / depth[0], across / depth[0]) if depth else (down, across)
