"""Rank filters, which give the minimum, the maximum or the median of a window."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import numpy.typing as npt

from ...graph.bounds import type_bounds
from ...graph.errors import GraphError, brief
from ...graph.records import Array
from ...graph.stream import Stream
from ...ir.arithmetic import is_nan, largest, smallest
from ...ir.borders import REPLICATE, Border
from ...ir.expr import Expr, where
from ...ir.routine import Target
from ...ir.tensor import Tensor, computed
from ..algorithms.separable import Pass
from ..build import checks as check
from ..build.borders import BorderOptions
from ..build.checks import Numbers
from ..build.construction import compute, like, node
from ..build.operands import NUMBERS, planes
from ._large_median import large_median
from ._sorting_networks import in_order, ranked
from ._wide_boxes import over_box
from ._windows import MAX_SIZE, by_columns, check_window

_LARGEST_NETWORK = 150  # cells in a sorting network, over all channels; larger ones take too long to compile
_LARGEST_SHADER_NETWORK = 75  # NVIDIA's shader compiler takes 7 s for 81 cells, and 30 s for 121
_TALLEST_COLUMN = 15
_Pick = Callable[..., Expr]


def _cells(size: int | None, footprint: str | npt.ArrayLike, *, odd: bool = False) -> Array:
    """Checks `size` and `footprint`, and returns the window as a boolean array."""
    if getattr(size, "ndim", 0) == 2:
        raise GraphError(f"size is a number, not {brief(size)}; give a structuring element as footprint=")
    if isinstance(footprint, str):
        check.choice("footprint", footprint, ("box", "cross", "disk"))
        size = check.fixed("size", 3 if size is None else size, 1, MAX_SIZE, odd=odd or footprint != "box")
        y, x = np.indices((size, size)) - size // 2
        inside = {"box": y < size, "cross": x * y == 0, "disk": 4 * (x * x + y * y) <= size * size}
        return np.asarray(inside[footprint])
    if size is not None:
        raise GraphError(f"size={brief(size)} is not valid beside a footprint array, which has its own size")
    cells = check_window("footprint", footprint) != 0
    if not cells.any():
        raise GraphError("footprint is all zeros; at least one cell must be set")
    return np.asarray(cells)


def _optional_border(border: str | None, value: Numbers) -> BorderOptions | None:
    return None if border is None else BorderOptions(border, value)


def _neutral_border(source: Tensor, pick: _Pick) -> Border:
    """Returns a constant border whose value `pick` never prefers to a pixel."""
    dtype = source.spec.dtype
    lowest, highest = (-math.inf, math.inf) if dtype.kind == "f" else type_bounds(dtype)
    return BorderOptions("constant", lowest if pick is largest else highest).for_tensor(source)


def _column_summaries(
    source: Tensor, cells: Array, summarize: Callable[[list[Expr]], list[Expr]], border: Border
) -> Iterator[list[list[Expr]]]:
    """Yields, for each channel, the result of `summarize` for the cells in each column of the window.

    Columns with the same pattern of cells share the work.
    """
    height, width = cells.shape
    # From the centre outward, so that a longer column builds on a shorter one.
    outward = sorted(range(height), key=lambda row: abs(row - height // 2))
    columns = {
        x - width // 2: tuple(y for y in outward if cells[y, x]) for x in range(width) if cells[:, x].any()
    }
    places: dict[tuple[int, ...], slice] = {}

    def every_kind(values: Sequence[Expr]) -> list[Expr]:
        summaries: list[Expr] = []
        for rows in dict.fromkeys(columns.values()):
            first = len(summaries)
            summaries += summarize([values[row] for row in rows])
            places[rows] = slice(first, len(summaries))
        return summaries

    for parts in by_columns(source, height, every_kind, border):
        yield [[part(dx) for part in parts[places[rows]]] for dx, rows in columns.items()]


def _window_extremes(pick: _Pick, source: Tensor, cells: Array, border: Border) -> list[Expr]:
    """Returns the minimum or the maximum of each window, as `pick` chooses, for each channel."""
    if cells.all():
        down, across = (Pass(side, lambda values: pick(*values)) for side in cells.shape)
        return over_box(source, down, across, border)
    windows = _column_summaries(source, cells, lambda values: [pick(*values)], border)
    return [pick(*(value for [value] in columns)) for columns in windows]


def _extreme(
    pick: _Pick,
    s: Stream,
    size: int | None,
    footprint: str | npt.ArrayLike,
    borders: BorderOptions | None,
    device: str | None,
) -> Stream:
    cells = _cells(size, footprint)

    def define(source: Tensor) -> Tensor:
        if borders is not None:
            border = borders.for_tensor(source)
        else:  # with a named footprint, a replicated pixel is already in the window, so it changes nothing
            border = REPLICATE if isinstance(footprint, str) else _neutral_border(source, pick)
        return computed(source.spec, _window_extremes(pick, source, cells, border))

    return compute(define, planes(s, NUMBERS), gives=like(s), device=device)


@node
def erode(
    s: Stream,
    size: int | None = None,
    *,
    footprint: str | npt.ArrayLike = "box",
    border: str | None = None,
    value: Numbers = 0,
    device: str | None = None,
) -> Stream:
    """Replaces each pixel with the minimum of the `size` by `size` window around it.

    `size` defaults to 3. `footprint` selects the cells of the window, as for `median`, except that a box may have an
    even size. Positions outside the image are ignored unless you pass `border`. As with `np.min`, the result is NaN if
    the window contains a NaN.

    Accuracy: equals `cv2.erode` where there is no NaN.
    """
    return _extreme(smallest, s, size, footprint, _optional_border(border, value), device)


@node
def dilate(
    s: Stream,
    size: int | None = None,
    *,
    footprint: str | npt.ArrayLike = "box",
    border: str | None = None,
    value: Numbers = 0,
    device: str | None = None,
) -> Stream:
    """Replaces each pixel with the maximum of the `size` by `size` window around it.

    The arguments are the same as for `erode`. As in OpenCV, the footprint is not flipped. As with `np.max`, the result
    is NaN if the window contains a NaN.

    Accuracy: equals `cv2.dilate` where there is no NaN.
    """
    return _extreme(largest, s, size, footprint, _optional_border(border, value), device)


@node
def median(
    s: Stream,
    size: int | None = None,
    *,
    footprint: str | npt.ArrayLike = "box",
    border: str = "replicate",
    value: Numbers = 0,
    device: str | None = None,
) -> Stream:
    """Replaces each pixel with the median of the `size` by `size` window around it, in each channel.

    `size` must be odd, and defaults to 3. `footprint` selects the cells of the window:

    - `"box"` uses all of them.
    - `"cross"` uses the middle row and the middle column.
    - `"disk"` uses the cells within `size / 2` of the centre.
    - A 2-D array, such as one from `cv2.getStructuringElement`, uses its non-zero cells. It needs no `size`.

    If the number of cells is even, the result is the higher of the two middle values. As with `np.median`, the result
    is NaN if the window contains a NaN. Large windows are much faster for uint8 than for other types.

    Accuracy: exact, and so equal to `cv2.medianBlur` for a box.
    """
    cells, borders = _cells(size, footprint, odd=True), BorderOptions(border, value)
    count = int(cells.sum())

    def define(source: Tensor, target: Target) -> Tensor:
        beyond = borders.for_tensor(source)
        most = _LARGEST_SHADER_NETWORK if target.language == "glsl" else _LARGEST_NETWORK
        if count * len(source.channels) > most or cells.sum(axis=0).max() > _TALLEST_COLUMN:
            return large_median(source, cells, beyond)
        windows = _column_summaries(source, cells, in_order, beyond)
        medians = [ranked(columns, count // 2) for columns in windows]
        if source.spec.dtype.kind == "f":  # one pass for NaNs costs less than a test at each step of the sort
            peaks = _window_extremes(largest, source, cells, beyond)
            medians = [where(is_nan(peak), peak, each) for peak, each in zip(peaks, medians, strict=True)]
        return computed(source.spec, medians)

    return compute(define, planes(s, NUMBERS), Target, gives=like(s), device=device)


@node
def suppress_non_maxima(
    s: Stream, size: int = 3, *, border: str | None = None, value: Numbers = 0, device: str | None = None
) -> Stream:
    """Keeps each pixel that is the maximum of the `size` by `size` window around it, and sets the others to 0.

    If neighbours are equal, the last one in raster order is kept. Unless you pass `border`, positions outside the image
    count as the lowest value of the type. A pixel becomes 0 if its window contains a NaN.

    Accuracy: exact.
    """
    size, borders = check.fixed("size", size, 3, MAX_SIZE, odd=True), _optional_border(border, value)
    reach = size // 2

    def halves(column: Sequence[Expr]) -> list[Expr]:
        return [largest(*column[:reach]), column[reach], largest(*column[reach + 1 :])]

    def define(source: Tensor) -> Tensor:
        beyond = _neutral_border(source, largest) if borders is None else borders.for_tensor(source)
        peaks = []
        for parts in by_columns(source, size, halves, beyond):
            above, row, below = ([part(dx) for dx in range(-reach, reach + 1)] for part in parts)
            before, here, after = halves(row)
            peaks.append(where((here >= largest(before, *above)) & (here > largest(after, *below)), here, 0))
        return computed(source.spec, peaks)

    return compute(define, planes(s, NUMBERS), gives=like(s), device=device)
