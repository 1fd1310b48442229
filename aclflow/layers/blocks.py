"""Layers that move blocks of elements between the batch, channel and spatial axes of NCHW tensors."""

from __future__ import annotations

from ..graph.errors import GraphError
from ..ir.network import Shape, Symbol
from .shapes import reshape, transpose


def _sides(x: Symbol, divisors: Shape) -> list[int]:
    """Returns each side of `x` divided by its divisor, which must divide it exactly."""
    if x.ndim != len(divisors):
        raise GraphError(f"it takes a tensor of shape (N, C, H, W), not {x}")
    for name, side, divisor in zip(("batch", "channels", "height", "width"), x.shape, divisors, strict=True):
        if divisor < 1 or side % divisor:
            raise GraphError(f"the {name} of {x} must be a multiple of {divisor}")
    return [side // divisor for side, divisor in zip(x.shape, divisors, strict=True)]


def _moved(x: Symbol, parts: Shape, order: Shape, shape: Shape) -> Symbol:
    """Returns `x` reshaped to `parts`, transposed to `order`, and reshaped to `shape`."""
    return reshape(transpose(reshape(x, parts), order), shape)


def shuffle_channels(x: Symbol, groups: int) -> Symbol:
    n, c, h, w = _sides(x, (1, groups, 1, 1))
    return _moved(x, (n, groups, c, h * w), (0, 2, 1, 3), x.shape)


def space_to_depth(x: Symbol, block: int, *, channel_first: bool = False) -> Symbol:
    """Moves each square of `block` by `block` pixels into the channels.

    With `channel_first`, the new channels that come from one old channel are adjacent.
    """
    n, c, h, w = _sides(x, (1, 1, block, block))
    order = (0, 1, 3, 5, 2, 4) if channel_first else (0, 3, 5, 1, 2, 4)
    return _moved(x, (n, c, h, block, w, block), order, (n, c * block * block, h, w))


def depth_to_space(x: Symbol, block: int, *, channel_first: bool = False) -> Symbol:
    n, c, h, w = _sides(x, (1, block * block, 1, 1))
    shape = n, c, h * block, w * block
    if channel_first:
        return _moved(x, (n, c, block, block, h, w), (0, 1, 4, 2, 5, 3), shape)
    return _moved(x, (n, block, block, c, h, w), (0, 3, 4, 1, 5, 2), shape)


def space_to_batch(x: Symbol, rows: int, columns: int) -> Symbol:
    n, c, h, w = _sides(x, (1, 1, rows, columns))
    return _moved(x, (n, c, h, rows, w, columns), (3, 5, 0, 1, 2, 4), (n * rows * columns, c, h, w))


def batch_to_space(x: Symbol, rows: int, columns: int) -> Symbol:
    n, c, h, w = _sides(x, (rows * columns, 1, 1, 1))
    return _moved(x, (rows, columns, n, c, h, w), (2, 3, 4, 0, 5, 1), (n, c, h * rows, w * columns))
