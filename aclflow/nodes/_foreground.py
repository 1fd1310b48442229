"""A background model that follows the camera's exposure."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ..compiler.dialect import kernel_source
from ..graph.arithmetic import as_float, clamp, maximum, minimum, round_shift, total
from ..graph.borders import REPLICATE
from ..graph.expr import Expr, X, Y, function, uniform, where
from ..graph.records import Array
from ..graph.routine import Launch, routine
from ..graph.settings import real, whole
from ..graph.spec import image_spec, plain_spec
from ..graph.state import State
from ..graph.stream import Stream
from ..graph.tensor import Channel, Tensor, computed, constant_tensor, per_channel
from ._histograms import count_values
from ._parts import checks as check
from ._parts.build import array_of, compute, node
from ._parts.checks import Number
from ._parts.operands import BYTES, image
from ._parts.separable import Pass, separable

_MODEL_SIDE = 400  # cells along the longer side, so that every resolution behaves alike
_DARK = 4  # added to both sides of a ratio, so that black pixels vote for no change
_CURVE_SLACK = 0.5  # exposure is not quite a gain, so the threshold rises by this share of the correction
_LEAK = 0.05  # of the rate, at which the model learns even under what moves
_SWAY = 3
_SPECK, _GAP = 3, 9  # in cells: thinner changes are noise, and nearer parts are one object


def _cells(picture: Tensor, step: int) -> Tensor:
    """One value for each `step` by `step` pixels: the mean of four spread within them."""
    spec = picture.spec
    rows = [minimum(Y * step + step * k // 4, uniform(spec.height - 1)) for k in (1, 3)]
    columns = [minimum(X * step + step * k // 4, uniform(spec.width - 1)) for k in (1, 3)]

    def mean(channel: Channel) -> Expr:
        return round_shift(total(channel.at(y, x) for y in rows for x in columns), 2)

    # The channels are kept apart, which spares every later step from shuffling them.
    shape = 1, spec.channels, -(-spec.height // step), -(-spec.width // step)
    return per_channel(picture, mean, plain_spec(shape, spec.dtype))


def _median_bin(counts: Array, median: Array, size: int) -> None:
    reached = np.cumsum(counts, dtype=np.int64)
    middle = np.searchsorted(reached, size / 2)
    median[...] = middle + 1 - (reached[middle] - size / 2) / counts[middle]


def _gain(now: Sequence[Expr], model: Sequence[Expr], height: int, width: int) -> Expr:
    """The median ratio of the frame to the model, which what moves cannot sway until it fills half the view."""
    seen, known = (as_float(total(side)) + _DARK * len(now) for side in (now, model))
    shares = computed(
        image_spec(height, width, "gray"), [function("floor", 256 * seen / (seen + known) + 0.5)]
    )
    [median] = routine(
        "median",
        {"counts": count_values(shares, 256, None)},
        {"median": plain_spec((), np.float32)},
        scalars={"size": height * width},
        numpy=_median_bin,
        launches=lambda _: [Launch(kernel_source("median_bin"), "find_median", (1,), (1,))],
    )
    share = maximum(median.channels[0].at(0, 0) - 0.5, 0.5)
    return share / (256 - share)


def _swept(source: Tensor, *sweeps: tuple[Callable[..., Expr], int]) -> Tensor:
    for pick, size in sweeps:
        window = Pass(size, lambda values, pick=pick: pick(*values))  # type: ignore[misc]
        source = computed(source.spec, separable(source, window, window, REPLICATE))
    return source


def _here(tensor: Tensor) -> list[Expr]:
    return [channel.here for channel in tensor.channels]


def _changed(cells: Tensor, threshold: Expr, rate: Expr, patience: Expr) -> Tensor:
    """Which cells differ from the model. Also moves the model on."""
    height, width = cells.spec.height, cells.spec.width
    background = State(per_channel(cells, lambda channel: channel.here, cells.spec.typed(np.float32)))
    last, rested = State(cells), State(constant_tensor(image_spec(height, width, "gray", np.uint16)))
    now, model = _here(cells), _here(background.before)

    gain = _gain(now, model, height, width)

    def exposed(value: Expr) -> Expr:
        return clamp((value + _DARK) * gain - _DARK, 0, 255)

    # A camera sways, so a cell may look like any of its neighbours in the model.
    darkest, brightest = (_here(_swept(background.before, (pick, _SWAY))) for pick in (minimum, maximum))
    expected = [exposed(value) for value in model]
    excess = (
        maximum(exposed(low) - seen, seen - exposed(high)) - _CURVE_SLACK * abs(hoped - value)
        for seen, low, high, hoped, value in zip(now, darkest, brightest, expected, model, strict=True)
    )
    mask = computed(image_spec(height, width, "gray"), [where(maximum(*excess) > threshold, 255, 0)])
    moving = _here(mask)[0] > 0

    still = maximum(*(abs(a - b) for a, b in zip(now, _here(last.before), strict=True))) <= threshold / 2
    rest = where(moving & still, _here(rested.before)[0] + 1, 0)
    learnt = [
        where(
            rest >= patience,
            seen,
            value + rate * (where(moving, hoped + _LEAK * (seen - hoped), seen) - value),
        )
        for seen, hoped, value in zip(now, expected, model, strict=True)
    ]
    background.after, last.after = computed(background.before.spec, learnt), cells
    rested.after = computed(rested.before.spec, [rest])
    return mask


@node
def foreground(
    s: Stream,
    threshold: Number = 25,
    *,
    rate: Number = 0.02,
    patience: Number = 60,
    device: str | None = None,
) -> Stream:
    """A uint8 mask of what differs by more than `threshold` from a fixed camera's background.

    The model allows for exposure, learns at `rate` a frame, and takes in what has been still for
    `patience` frames. The mask is cleared of specks and gaps, and is about 400 cells fine.

    Accuracy: OpenCV has no counterpart; float rounding can move single cells between devices.
    """
    check.number("threshold", threshold, 0)
    check.number("rate", rate, 0, 1)
    check.number("patience", patience, 1)

    def define(picture: Tensor) -> Tensor:
        height, width = picture.spec.height, picture.spec.width
        step = max(1, round(max(height, width) / _MODEL_SIDE))
        mask = _changed(_cells(picture, step), real(threshold), real(rate), whole(patience, (1, 0xFFFF)))
        [cleaned] = _swept(mask, (minimum, _SPECK), (maximum, _SPECK + _GAP - 1), (minimum, _GAP)).channels
        return computed(image_spec(height, width, "gray"), [cleaned.at(Y // step, X // step)])

    return compute(define, image(s, BYTES), gives=array_of(np.uint8), device=device)
