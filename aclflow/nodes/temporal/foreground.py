"""Finds what is in front of a fixed camera's background."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from ...graph.formats import Coding
from ...graph.spec import image_spec, plain_spec
from ...graph.stream import Stream
from ...ir.arithmetic import as_float, clamp, maximum, minimum, round_shift, total
from ...ir.borders import REPLICATE
from ...ir.expr import INT, Expr, X, Y, convert, uniform, where
from ...ir.settings import derived, real, table, whole
from ...ir.state import State
from ...ir.tensor import Channel, Tensor, computed, per_channel
from ..algorithms.colour import to_coding
from ..algorithms.separable import Pass, separable
from ..build import checks as check
from ..build.checks import Number
from ..build.construction import array_of, compute, node
from ..build.operands import image, raw_image, types
from ..build.polygons import Polygons, checked_polygons, scale_of
from ._changed_regions import ABSORB, BRIGHTEST, DARK, GAIN_BITS, HIDE, HOLD, judge_regions
from ._ignoring import watched_cells

_MODEL_SIDE = 400  # cells along the longer side, so that every resolution behaves alike
_LEAK = 1 / 64  # of the rate, at which the model learns even under an object
_SETTLING_RATE = 0.25  # the least rate just after the light has changed
_SPECK, _GAP = 3, 9  # in cells: thinner changes are noise, and nearer parts are one object
_DARKEST_SHADOW = 3  # A shadow leaves more than one part in this many of the light.
# A shadow may differ from what the model predicts by 3 levels, and by one part in 32.
_SHADOW_NOISE, _SHADOW_SHARE_BITS = 3, 5


def _sample_positions(cell: Expr, size: int, step: int) -> list[Expr]:
    """Return the two pixels that a cell samples along an axis of `size` pixels."""
    positions = [cell * step + step * k // 4 for k in (1, 3)]
    if step == 2 and size % 2 == 0:
        return positions  # with no limit in the way, the compiler sees that the two share a chroma sample
    return [minimum(each, uniform(size - 1)) for each in positions]


def _cells(picture: Tensor, step: int) -> Tensor:
    """Return one value for each square of `step` pixels, which is the mean of four pixels within it."""
    spec = picture.spec
    rows, columns = _sample_positions(Y, spec.height, step), _sample_positions(X, spec.width, step)

    def mean(channel: Channel) -> Expr:
        return round_shift(total(channel.at(y, x) for y in rows for x in columns), 2)

    # The channels are kept apart, which spares every later step from shuffling them.
    shape = 1, spec.channels, -(-spec.height // step), -(-spec.width // step)
    return per_channel(picture, mean, plain_spec(shape, spec.dtype))


def _swept(source: Tensor, *sweeps: tuple[Callable[..., Expr], int]) -> Tensor:
    for pick, size in sweeps:
        window = Pass(size, lambda values, pick=pick: pick(*values))  # type: ignore[misc]
        source = computed(source.spec, separable(source, window, window, REPLICATE))
    return source


def _here(tensor: Tensor) -> list[Expr]:
    return [channel.here for channel in tensor.channels]


def _rounded(level: Expr) -> Expr:
    return convert(level + 0.5, INT, (0, 255))


def _twice_excess(seen: Expr, expected: Channel, model: Expr) -> Expr:
    """Return twice the amount by which one channel of a cell lies outside what the model allows."""
    # A camera sways, so a cell may look like any of its neighbours in the model.
    nearby = [expected.near(dy, dx, REPLICATE) for dy in (-1, 0, 1) for dx in (-1, 0, 1)]
    # Exposure is not quite a gain, so half of the correction is allowed as well.
    correction = abs(expected.here - _rounded(minimum(model, 255)))
    return 2 * maximum(minimum(*nearby) - seen, seen - maximum(*nearby)) - correction


def _is_shadow(cells: Tensor, expected: Tensor) -> Expr:
    """Return whether a cell is the background in less light: darker, and with the same colour and texture."""
    count = len(cells.channels[:3])

    def brightness(planes: Tensor, dy: int = 0, dx: int = 0) -> Expr:
        return total(each.near(dy, dx, REPLICATE) for each in planes.channels[:3]) + DARK * count

    now, then = brightness(cells), brightness(expected)
    # Each of these is `then` times the error of predicting a value from the model and the ratio `now / then`.
    pairs = zip(_here(cells)[:3], _here(expected)[:3], strict=True)
    tints = [abs((seen + DARK) * then - (known + DARK) * now) for seen, known in pairs]
    steps = (-1, 0), (1, 0), (0, -1), (0, 1)
    edges = [abs(brightness(cells, *step) * then - brightness(expected, *step) * now) for step in steps]
    allowance = then * (_SHADOW_NOISE * count + (now >> _SHADOW_SHARE_BITS))
    is_darker = (now < then) & (now * _DARKEST_SHADOW > then)
    # The edge of a shadow lies on one side of a cell, whereas an object's own texture shows on both.
    texture = maximum(minimum(*edges[:2]), minimum(*edges[2:]))
    return is_darker & (maximum(0, *tints) * count <= allowance) & (texture <= allowance)


def _changed(
    cells: Tensor, twice_threshold: Expr, rate: Expr, patience: Expr, watched: Tensor | None, shadows: bool
) -> Tensor:
    """Return the mask of the cells that belong to objects, and update the background model.

    Cells at which `watched` is 0 are copied into the model, and count for nothing else.
    """
    background = State(per_channel(cells, lambda channel: channel.here, cells.spec.typed(np.float32)))
    verdict = judge_regions(cells, background, twice_threshold, patience, watched)
    gain, inverse_gain = (as_float(each) * 2.0**-GAIN_BITS for each in (verdict.gain, verdict.inverse_gain))
    now = _here(cells)
    model = [
        where(background.fresh, seen, old) for seen, old in zip(now, _here(background.stored), strict=True)
    ]
    exposed = [clamp((value + DARK) * gain - DARK, 0, 255) for value in model]
    expected = computed(cells.spec, [_rounded(value) for value in exposed])
    excesses = map(_twice_excess, now, expected.channels, model)
    mask_spec = image_spec(cells.spec.height, cells.spec.width, "gray")
    differs = _here(computed(mask_spec, [where(maximum(*excesses) > twice_threshold, 255, 0)]))[0] > 0

    action = verdict.action if watched is None else where(_here(watched)[0], verdict.action, ABSORB)
    absorbed, held = (action & ABSORB) > 0, differs | ((action & HOLD) > 0)
    rate = where(verdict.settling, maximum(rate, _SETTLING_RATE), rate)
    learnt = [
        where(
            absorbed,
            clamp((seen + DARK) * inverse_gain - DARK, 0, BRIGHTEST),
            value + rate * (where(held, hoped + _LEAK * (seen - hoped), seen) - value),
        )
        for seen, hoped, value in zip(now, exposed, model, strict=True)
    ]
    background.after = computed(background.before.spec, learnt)
    shown = differs & ((action & (ABSORB | HIDE)) < 1)
    level = 255 if shadows else where(_is_shadow(cells, expected), 0, 255)
    return computed(mask_spec, [where(shown, level, 0)])


@node
def foreground(
    s: Stream,
    threshold: Number = 25,
    *,
    rate: Number = 0.02,
    patience: Number = 60,
    ignore: Polygons | None = None,
    frame: Stream | None = None,
    shadows: bool = True,
    device: str | None = None,
) -> Stream:
    """Detects motion in front of a fixed camera. Returns a uint8 mask of the objects that differ from the background.

    - `threshold` is the difference from the background, in 8-bit levels, above which something counts as an object. A
      uint16 image is reduced to 8 bits, so use `cast` first to stretch the narrow range of a thermal camera.
    - `rate` is the learning rate of the background model, per frame. The model compensates for changes in exposure.
    - `patience` is the number of frames for which a whole object must be still before it becomes background. A person
      who stands in one place and fidgets stays in the mask for up to eight times as long.
    - `ignore` is a polygon or a list of polygons to exclude, such as a road or a clock. The mask is 0 in every cell
      that they touch, and changes there do not affect the rest of the mask. It may be a `Param`, which you can set for
      each source. Its points are in pixels, or in fractions of the size of the stream `frame` if you pass that.
    - `shadows=False` excludes moving shadows. A shadow is an area that has the background's colour and texture, and
      more than a third of its brightness. The plain parts of a gray object on lighter gray ground look the same, so
      they are excluded too.

    Once an object has moved clear of a spot, that spot is not marked, even if the object was there in the first frame.
    A stationary shadow or patch of light with a soft outline is not marked either. If the lighting changes over much of
    the view, or the camera switches to or from night mode, the model learns the new view within a few frames. Anything
    that is standing still at that moment becomes background.

    Specks are removed from the mask, and small gaps are filled. The mask consists of square cells, about 400 along its
    longer side.

    Accuracy: OpenCV has no counterpart. All devices produce the same mask, unless a driver fuses multiply-adds.
    """
    check.number("threshold", threshold, 0)
    check.useful_range(threshold, 0, 255)
    check.number("rate", rate, 0, 1)
    check.number("patience", patience, 1, whole=True)
    if ignore is not None:
        ignore = checked_polygons("ignore", ignore, fractions=frame is not None)
    sized = [] if frame is None or frame is s else [raw_image(check.stream(frame, "frame"))]

    def define(picture: Tensor, other: Tensor | None = None) -> Tensor:
        if picture.spec.dtype != np.uint8:
            picture = to_coding(picture, Coding(bits=8))
        height, width = picture.spec.height, picture.spec.width
        step = max(1, round(max(height, width) / _MODEL_SIDE))
        twice_threshold = derived(threshold, lambda level: int(2 * min(level, 255)), INT, (0, 510))
        watched = None
        if ignore is not None:
            scale = scale_of(None if frame is None else (other or picture).spec)
            watched = table(partial(watched_cells, scale=scale, size=(height, width), step=step), ignore)
        settings = twice_threshold, real(rate), whole(patience, (1, 0xFFFF))
        mask = _changed(_cells(picture, step), *settings, watched, shadows)
        mask = _swept(mask, (minimum, _SPECK), (maximum, _SPECK + _GAP - 1), (minimum, _GAP))
        if watched is not None:  # Closing the gaps may have filled a narrow polygon.
            mask = computed(mask.spec, [minimum(_here(mask)[0], _here(watched)[0])])
        [cleaned] = mask.channels
        return computed(image_spec(height, width, "gray"), [cleaned.at(Y // step, X // step)])

    return compute(
        define, image(s, types("uint8", "uint16")), *sized, gives=array_of(np.uint8), device=device
    )
