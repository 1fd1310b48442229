"""Canny's edge detector."""

from __future__ import annotations

import math

import numpy as np

from ...graph.spec import image_spec
from ...graph.stream import Stream
from ...ir.arithmetic import maximum, minimum
from ...ir.borders import Border
from ...ir.expr import INT, Expr, where, wrap
from ...ir.settings import derived
from ...ir.tensor import Channel, Tensor, computed, computed_plane
from ..algorithms.colour import to_format
from ..algorithms.gradient import gradients, sobel_filter
from ..algorithms.rounding import nearest_quotient
from ..build import checks as check
from ..build.borders import BorderOptions
from ..build.checks import Number, Numbers
from ..build.construction import array_of, compute, node
from ..build.operands import BYTES, raw_image
from ._hysteresis import STRONG, WEAK, hysteresis

_TAN_22_5 = 27146  # in 65,536ths
_SHRINK = {3: 1, 5: 1, 7: 16}  # OpenCV divides the widest gradient, so that it fits 16 bits
_ACROSS, _DOWN, _FALLING, _RISING = range(4)
_ZERO_BORDER = Border("constant", (wrap(0), wrap(0)))


def _strongest_gradient(source: Tensor, size: int, norm: str, border: Border) -> tuple[Expr, Expr, Expr]:
    """Returns the strength, `dx` and `dy` of the channel with the strongest gradient.

    The first channel wins a tie. An L2 strength is squared.
    """
    found = []
    for pair in zip(*gradients(source, sobel_filter(size), border), strict=True):
        dx, dy = (nearest_quotient(each, _SHRINK[size]) for each in pair)
        found.append((abs(dx) + abs(dy) if norm == "l1" else abs(dx) ** 2 + abs(dy) ** 2, dx, dy))
    strength, dx, dy = found[0]
    for other, other_dx, other_dy in found[1:]:
        dx, dy = where(other > strength, other_dx, dx), where(other > strength, other_dy, dy)
        strength = maximum(strength, other)
    return strength, dx, dy


def _sector(dx: Expr, dy: Expr) -> Expr:
    """Returns which of four directions is nearest to the gradient's. It uses tan 67.5° = tan 22.5° + 2."""
    shallow = abs(dx) * _TAN_22_5 >> 16
    diagonal = where((dx ^ dy) < 0, _RISING, _FALLING)
    return where(abs(dy) <= shallow, _ACROSS, where(abs(dy) > shallow + 2 * abs(dx), _DOWN, diagonal))


def _ridge_threshold(strength: Channel, sector: Expr) -> Expr:
    """Returns the strength that a pixel must exceed to be a local maximum along its gradient.

    Of two equal neighbours in a row or a column, the first counts as the maximum.
    """

    def beside(dy: int, dx: int) -> Expr:
        after = strength.near(dy, dx, _ZERO_BORDER)
        return maximum(strength.near(-dy, -dx, _ZERO_BORDER), after if dy and dx else after - 1)

    straight = where(sector < _DOWN, beside(0, 1), beside(1, 0))
    return where(sector < _FALLING, straight, where(sector < _RISING, beside(1, 1), beside(1, -1)))


def _level(setting: object, size: int, norm: str, most: int) -> Expr:
    """Converts a user's threshold to the units of `_strongest_gradient`."""

    def as_strength(level: float) -> int:
        level = min(level / _SHRINK[size], most)
        return math.floor(level if norm == "l1" else min(level * level, most))

    return derived(setting, as_strength, INT, (0, most))


@node
def canny(
    s: Stream,
    low: Number,
    high: Number,
    *,
    size: int = 3,
    norm: str = "l1",
    border: str = "replicate",
    value: Numbers = 0,
    device: str | None = None,
) -> Stream:
    """Finds thin edges with Canny's method. Returns a gray uint8 image that is 255 on edges and 0 elsewhere.

    An edge is a ridge in the gradient's magnitude that is above `high`, or that is above `low` and is connected to such
    a ridge by a chain of any length. The two thresholds may be `Param`s, and the smaller one is always used as `low`.
    `size` is the size of the Sobel filter (3, 5 or 7), and `norm` is `"l1"` or `"l2"`. The image is not blurred first.

    `s` must be uint8. Video, YUV and Bayer images are converted to gray. In other colour images, each pixel uses the
    channel with the strongest gradient.

    Accuracy: equals `cv2.Canny`.
    """
    check.number("low", low, 0)
    check.number("high", high, 0)
    size, borders = check.fixed("size", size, 3, 7, odd=True), BorderOptions(border, value)
    check.choice("norm", norm, ("l1", "l2"))

    def define(source: Tensor) -> Tensor:
        if source.spec.family in ("yuv", "bayer") or source.spec.decoded:
            source = to_format(source, "gray")
        spec, domain = image_spec(source.spec.height, source.spec.width, "gray"), source.planes[0].domain
        steepness, dx, dy = _strongest_gradient(source, size, norm, borders.for_tensor(source))
        strength, sector = computed_plane(domain, [steepness, _sector(dx, dy)])
        levels = [_level(each, size, norm, steepness.bounds[1]) for each in (low, high)]
        here = strength.here
        ridge = here > maximum(_ridge_threshold(strength, sector.here), minimum(*levels))
        marks = computed(spec, [where(ridge, where(here > maximum(*levels), STRONG, WEAK), 0)])
        return computed(spec, [where(hysteresis(marks), 255, 0)])

    return compute(define, raw_image(s, BYTES), gives=array_of(np.uint8), device=device)
