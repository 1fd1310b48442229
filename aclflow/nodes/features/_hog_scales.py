"""The image pyramid that a HOG detector scans."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from ...graph.spec import Spec
from ...ir.arithmetic import round_shift
from ...ir.expr import INT, Expr, X, Y, convert, uniform
from ...ir.settings import table
from ...ir.tensor import Channel, Tensor, per_channel
from ._hog_windows import HogDetector, WindowScan


def sizes(
    spec: Spec, detectors: Sequence[HogDetector], scale_step: float, levels: int
) -> Iterator[tuple[int, int, list[WindowScan]]]:
    """Yields the height, the width and the scans of each scale at which some detector's window fits."""
    scale = 1.0
    for _ in range(levels if scale_step > 1 else 1):
        height, width = round(spec.height / scale), round(spec.width / scale)
        scans = [
            WindowScan(each, scale, each.down.windows(height), each.across.windows(width))
            for each in detectors
        ]
        if not (scans := [scan for scan in scans if scan.rows and scan.columns]):
            return
        yield height, width, scans
        scale *= scale_step


def _neighbours(size: int, count: int, position: Expr) -> tuple[Expr, Expr, Expr]:
    """Returns the source pixels on either side of an output, and the second one's weight in 256ths."""
    places = np.rint(((np.arange(count) + 0.5) * (1 / (count / size)) - 0.5) * 256).astype(np.uint32)
    place = table(np.asarray, places[None]).channels[0].at(0, position)
    before = convert(place >> 8, INT)
    return before, before + convert(before < uniform(size - 1), INT), convert(place & 255, INT)


def shrunk(pixels: Tensor, height: int, width: int) -> Tensor:
    """Shrinks a uint8 image as OpenCV's `INTER_LINEAR_EXACT` does.

    `resize` rounds differently. Normalising a flat area magnifies that difference, and would move scores by 0.5.
    """
    if (height, width) == (pixels.spec.height, pixels.spec.width):
        return pixels
    top, bottom, down = _neighbours(pixels.spec.height, height, Y)
    left, right, across = _neighbours(pixels.spec.width, width, X)

    def blend(channel: Channel) -> Expr:
        upper, lower = (
            channel.at(y, left) * (256 - across) + channel.at(y, right) * across for y in (top, bottom)
        )
        return round_shift(upper * (256 - down) + lower * down, 16)

    return per_channel(pixels, blend, pixels.spec.resized(height, width))
