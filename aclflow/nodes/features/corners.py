"""Corner detectors."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ...graph.records import KEYPOINT, Array
from ...graph.spec import image_spec
from ...graph.stream import Stream
from ...ir.arithmetic import as_float, maximum, minimum, total
from ...ir.borders import REFLECT, REPLICATE, inside
from ...ir.expr import Expr, X, Y, where
from ...ir.settings import real, table, whole
from ...ir.tensor import Channel, Tensor, computed
from ..algorithms.gradient import gradients, sobel_filter
from ..algorithms.separable import Pass, separable
from ..algorithms.strongest import MAX_CAPACITY
from ..build import checks as check
from ..build.checks import Number
from ..build.construction import compute, node, records_of
from ..build.operands import BYTES, gray, types
from ._peaks import fast_points, harris_points

_HALF_CIRCLE = (-3, 0), (-3, 1), (-2, 2), (-1, 3), (0, 3), (1, 3), (2, 2), (3, 1)
_CIRCLE = *_HALF_CIRCLE, *((-dy, -dx) for dy, dx in _HALF_CIRCLE)
_MAX_DISTANCE = 30_000  # the kernels square distances in 32 bits


def _best_arc(circle: Sequence[Expr], worst: Callable[..., Expr], best: Callable[..., Expr]) -> Expr:
    """Reduces each arc of nine pixels with `worst`, and reduces those results with `best`.

    Neighbouring arcs share the partial results for their runs of two, four and eight pixels.
    """
    runs = [worst(circle[start], circle[start + 1]) for start in range(0, 16, 2)]
    for step in (1, 2):
        runs = [worst(run, runs[(k + step) % 8]) for k, run in enumerate(runs)]
    return best(
        *(worst(run, best(circle[2 * k - 1], circle[(2 * k + 8) % 16])) for k, run in enumerate(runs))
    )


def _contrast(channel: Channel) -> Expr:
    """Returns the greatest amount by which a whole arc is brighter, or darker, than the centre."""
    circle, centre = [channel.near(dy, dx, REPLICATE) for dy, dx in _CIRCLE], channel.here
    bright, dark = _best_arc(circle, minimum, maximum), _best_arc(circle, maximum, minimum)
    # Neither difference can be negative. Masking tells the compiler so, which lets it compute in bytes.
    return maximum((maximum(bright, centre) - centre) & 255, (centre - minimum(dark, centre)) & 255)


def _inner_columns(width: int) -> Array:
    """Returns a mask of the columns that have room for the circle.

    Comparing `X` in the kernel instead would need wider lanes, and so halve the pixels in each vector.
    """
    columns = np.zeros(width, np.uint8)
    columns[3:-3] = 1
    return columns


def _greatest_neighbour(channel: Channel) -> Expr:
    return maximum(*(channel.near(dy, dx) for dy in (-1, 0, 1) for dx in (-1, 0, 1) if dy or dx))


@node
def fast_corners(
    s: Stream,
    threshold: Number = 10,
    *,
    suppress: bool = True,
    capacity: int = 8192,
    device: str | None = None,
) -> Stream:
    """Finds the FAST-9 corners of a uint8 gray image, and returns them as `KEYPOINT` records in raster order.

    A pixel is a corner if nine adjacent pixels on the circle of radius 3 around it are all brighter, or all darker, by
    more than `threshold`. A corner's `strength` is the highest threshold at which it is still a corner. With
    `suppress`, a corner must also be stronger than its eight neighbours. If there are more than `capacity` corners, the
    strongest are kept.

    Accuracy: equals `cv2.FastFeatureDetector`, except that `strength` is also computed without `suppress`.
    """
    check.number("threshold", threshold, 0, 255)
    capacity = check.fixed("capacity", capacity, 1, MAX_CAPACITY)

    def define(picture: Tensor) -> Tensor:
        height, width = picture.spec.height, picture.spec.width
        spec, contrast = image_spec(height, width, "gray"), _contrast(picture.channels[0])
        within = inside(Y - 3, height - 6) & (table(_inner_columns, width).channels[0].at(0, X) > 0)
        peaks = computed(
            spec, [where(within & (contrast > whole(threshold, (0, 255), "floor")), contrast, 0)]
        )
        if suppress:
            [score] = peaks.channels
            strongest_neighbour = maximum(_greatest_neighbour(score), 1)
            peaks = computed(spec, [where(score.here > strongest_neighbour, score.here, 0)])
        return fast_points(peaks, capacity)

    return compute(define, gray(s, BYTES), gives=records_of(KEYPOINT), device=device)


def _harris_response(picture: Tensor, block_size: int, gradient_size: int, k: Expr) -> Expr:
    dx, dy = (as_float(each) for [each] in gradients(picture, sobel_filter(gradient_size), REFLECT))
    spec = image_spec(picture.spec.height, picture.spec.width, "rgb", np.float32)
    block = Pass(block_size, total)
    sums = separable(computed(spec, [dx * dx, dx * dy, dy * dy]), block, block, REFLECT)
    unit = (1 << gradient_size - 1) * block_size * (255 if picture.spec.dtype == np.uint8 else 1)
    xx, xy, yy = (each * unit**-2 for each in sums)
    return xx * yy - xy * xy - k * (xx + yy) * (xx + yy)


@node
def harris_corners(
    s: Stream,
    *,
    quality: Number = 0.01,
    min_distance: Number = 5,
    block_size: int = 3,
    gradient_size: int = 3,
    k: Number = 0.04,
    capacity: int = 4096,
    device: str | None = None,
) -> Stream:
    """Finds the Harris corners of a uint8 or float32 gray image, and returns `KEYPOINT` records in raster order.

    A corner is a local maximum of the response `det - k * trace**2`, which becomes its `strength`.

    - `quality` is the response that a corner must exceed, as a fraction of the highest response in the image.
    - `min_distance` removes a corner if a stronger one is closer than this many pixels.
    - `block_size` is the side of the window over which the gradients are summed.
    - `gradient_size` is the size of the Sobel filter: 3, 5 or 7.
    - `capacity` is the maximum number of corners. The strongest are kept.

    llvmpipe, the software OpenGL driver, cannot run long loops. At 1080p it raises a `DeviceError` if `min_distance` is
    well over 100, or if a pattern of equally strong corners less than 16 pixels apart spans the frame.

    Accuracy: finds the same corners as `cv2.goodFeaturesToTrack` with `useHarrisDetector`, except where rounding
    decides between two responses. OpenCV lists them strongest first. The responses agree to within 1e-5 of the highest.
    """
    check.number("quality", quality, 0, 1)
    check.number("min_distance", min_distance, 0, _MAX_DISTANCE)
    check.number("k", k, 0, 0.25)
    block_size = check.fixed("block_size", block_size, 2, 63)
    gradient_size = check.fixed("gradient_size", gradient_size, 3, 7, odd=True)
    capacity = check.fixed("capacity", capacity, 1, MAX_CAPACITY)

    def define(picture: Tensor) -> Tensor:
        spec = image_spec(picture.spec.height, picture.spec.width, "gray", np.float32)
        [response] = computed(spec, [_harris_response(picture, block_size, gradient_size, real(k))]).channels
        is_peak = (response.here >= _greatest_neighbour(response)) & (response.here > 0)
        return harris_points(
            computed(spec, [where(is_peak, response.here, 0)]), quality, min_distance, capacity
        )

    return compute(define, gray(s, types("uint8", "float32")), gives=records_of(KEYPOINT), device=device)
