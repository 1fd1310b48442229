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
    """Returns a copy of an array that passes the test `accepts`, or raises a `GraphError` that asks for `needs`.

    A `Param` is returned as it is, and is tested now and whenever it is set.
    """
    if isinstance(value, Param):
        value._require((name, needs), lambda each: array_setting(name, each, needs, accepts))
        value._usage.note_node("number")
        return value
    array = as_array(value)
    if array.dtype.kind not in "iuf" or not accepts(array):
        raise GraphError(f"{name}={brief(value)} is not valid; use {needs}")
    return array


def as_3x3(matrix: Array) -> Array:
    """Extends a 2x3 matrix to 3x3. A 3x3 matrix is unchanged."""
    return np.vstack([matrix, np.eye(3)[len(matrix) :]])


def matrix_setting(name: str, value: object, rows: int, *, invertible: bool) -> Array | Param:
    def accepts(matrix: Array) -> object:
        sound = matrix.shape == (rows, 3) and np.isfinite(matrix).all()
        return sound and (not invertible or np.linalg.det(as_3x3(matrix)) != 0)

    needs = f"a {rows}x3 matrix of finite numbers{' that has an inverse' * invertible}"
    return array_setting(name, value, needs, accepts)


def entries(matrix: Tensor) -> Rows:
    """Returns the elements of a matrix tensor as rows of float expressions."""
    [channel] = matrix.channels
    height, width = matrix.spec.shape
    return [[convert(channel.at(row, column), FLOAT) for column in range(width)] for row in range(height)]


def from_host(derive: Callable[..., Array], *settings: object) -> Rows:
    """Returns the matrix that `derive` computes from values or `Param`s, on the host and in double precision."""
    return entries(table(lambda *values: derive(*values).astype(np.float32), *settings))


def inverted(matrix: Rows) -> Rows:
    """Returns the inverse of a 2x3 affine matrix, or a multiple of the inverse of a 3x3 one.

    A singular matrix gives zeros.
    """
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
    """Applies a 2x3 or 3x3 matrix to a position, and returns the result as (y, x)."""
    across, down, *depth = (a * x + (b * y + c) for a, b, c in matrix)
    return (down / depth[0], across / depth[0]) if depth else (down, across)
