"""Decides which changed regions of a frame are objects, and which the background model should take in.

It looks at one cell in nine, called a sample. Samples that differ from the model are joined into regions, and
each region is judged by its outline. An object has edges there that the model lacks. A ghost, which is the
place that something has left, has them only in the model. A shadow or a patch of light has them in neither.

The NumPy definition here and `kernels/changed_regions.kernel` use only integers, so all devices agree.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...compiler.dialect import kernel_source
from ...graph.records import Array
from ...graph.spec import image_spec, plain_spec
from ...ir.expr import Expr, X, Y
from ...ir.routine import Launch, Target, lone_group, routine
from ...ir.state import State
from ...ir.tensor import Tensor, constant_tensor
from ..algorithms.runs import find_runs

# What to do with a cell: copy it into the model, leave it out of the mask, or keep the model from learning it.
ABSORB, HIDE, HOLD = 1, 2, 4
DARK = 4  # added to both sides of a ratio, so that black pixels vote for no change
GAIN_BITS = 10  # of fraction
BRIGHTEST = 1023  # the model may pass 255 while the picture is darker than the model

_SPACING = 3  # in cells, so that the smallest speck that stays in the mask covers a sample
_LEAST_SHARE = 1008  # in 65536ths, which keeps the gain between 1/64 and 64
_CLEAR_CHANGE = 32  # twice the least difference that counts towards starting afresh, whatever the threshold
_TINT = 2  # channels that differ by no more than this are gray
_SETTLING_FRAMES = 16  # how long the model learns quickly after the light has changed
_BRIEF_REST = 5  # in frames
_OLD_AGE = 8  # in multiples of the patience; a sample then joins the model even if it moves
_MOST_FRAMES = 1 << 20
_SMALL_REGION = 8  # in samples
_STATE_HEADER = 2  # words: the frames of settling that are left, and the number of coloured samples
_WORK_WORDS = 14  # of scratch for each sample


class Verdict(NamedTuple):
    """What `judge_regions` found, as expressions on the grid of cells.

    `action` is a sum of `ABSORB`, `HIDE` and `HOLD`. `gain` is the frame's brightness over the model's, and
    `inverse_gain` is its reciprocal; both have `GAIN_BITS` of fraction. `settling` is true for a few frames
    after the light has changed.
    """

    action: Expr
    gain: Expr
    inverse_gain: Expr
    settling: Expr


def _sampled(planes: Array) -> Array:
    """Return the middle cell of each square of `_SPACING` cells, or the last cell where a square is cut."""
    rows, columns = (np.arange(1, side + 1, _SPACING).clip(max=side - 1) for side in planes.shape[-2:])
    return np.asarray(planes[0].take(rows, 1).take(columns, 2))


def _median_gain(seen: Array, known: Array) -> tuple[int, int]:
    """Return the median ratio and its reciprocal. What moves cannot sway it until it fills half the view."""
    if not seen.size:
        return 1 << GAIN_BITS, 1 << GAIN_BITS
    now, then = (side.sum(0).ravel() + DARK * len(seen) for side in (seen, known))
    counts = np.bincount(((256 * now + (now + then) // 2) // (now + then)).clip(max=255))
    reached = np.cumsum(counts)
    middle = int(np.searchsorted(2 * reached, now.size))
    count = int(counts[middle])
    share = 256 * middle - 128 + 128 * (now.size - 2 * (int(reached[middle]) - count)) // count
    share = min(max(share, _LEAST_SHARE), 65536 - _LEAST_SHARE)
    return (share << GAIN_BITS) // (65536 - share), ((65536 - share) << GAIN_BITS) // share


def _count_coloured(seen: Array) -> int:
    return int(np.count_nonzero(np.ptp(seen[:3], axis=0) > _TINT)) if len(seen) >= 3 else 0


def _count_edges(seen: Array, expected: Array, changed: Array, twice_threshold: int) -> Array:
    """Return three counts for each changed sample, in raster order.

    They are its unchanged neighbours, those with an edge that only the frame has, and those with an edge that
    only the model has.
    """
    ys, xs = np.nonzero(changed)
    # A step off the grid lands on the sample itself, which has changed and so is not counted.
    near_ys = (ys + np.array([[-1], [1], [0], [0]])).clip(0, changed.shape[0] - 1)
    near_xs = (xs + np.array([[0], [0], [-1], [1]])).clip(0, changed.shape[1] - 1)
    outside = ~changed[near_ys, near_xs]
    now, then = (abs(side[:, near_ys, near_xs] - side[:, None, ys, xs]).max(0) for side in (seen, expected))
    least = twice_threshold // 8
    kinds = outside, outside & (now > 2 * then + least), outside & (then > 2 * now + least)
    return np.asarray(np.sum(kinds, axis=1))


def _choose_actions(
    changed: Array, rests: Array, ages: Array, edges: Array, patience: int, settling: bool
) -> Array:
    """Return the action of each changed sample.

    `rests` has for how many frames each has been still, and `ages` for how many it has differed from the model.
    Noise keeps resetting the age of a sample that is near the threshold, so only most of a region need be old.
    """
    runs = find_runs(changed)
    regions = np.repeat(runs.roots, runs.lengths)
    brief = min(_BRIEF_REST, patience)
    size, moved, restless, waiting, recent, outline, new_edges, old_edges = (
        np.bincount(regions, each)[regions]
        for each in (
            None,
            rests == 0,
            rests < brief,
            rests < patience,
            np.minimum(rests, ages) < brief,
            *edges,
        )
    )
    still, steady, edgeless = 8 * moved <= size, 4 * recent <= size, 4 * new_edges < outline
    ghost = still & (old_edges > 2 * new_edges) & (4 * old_edges > outline)
    likely_ghost = (32 * restless <= size) & (3 * old_edges >= 2 * new_edges)
    lighting, parked = edgeless | settling, 32 * waiting <= size
    absorbed = ghost | (steady & (likely_ghost | lighting | parked)) | (ages >= _OLD_AGE * patience)
    return np.select(
        [absorbed, still & edgeless, (size > _SMALL_REGION) & (not settling)],
        [ABSORB, HIDE, HOLD],
    )


def _spread(chosen: Array, actions: Array) -> None:
    """Give each square between four samples their actions. `HOLD` reaches one square further."""
    held = np.pad(chosen & HOLD, 1)
    held = held[:, :-2] | held[:, 1:-1] | held[:, 2:]
    wide = np.pad(chosen | held[:-2] | held[1:-1] | held[2:], 1)
    actions[:] = wide[:-1, :-1] | wide[:-1, 1:] | wide[1:, :-1] | wide[1:, 1:]


def _judge(
    cells: Array,
    model: Array,
    before: Array,
    after: Array,
    actions: Array,
    light: Array,
    fresh: int,
    twice_threshold: int,
    patience: int,
    watched: Array | None = None,
) -> None:
    seen = _sampled(cells).astype(np.int32)
    known = seen if fresh else (_sampled(model) + np.float32(0.5)).astype(np.int32)
    counts = np.ones(seen.shape[1:], bool) if watched is None else _sampled(watched[None, None])[0] > 0
    size, voters = np.count_nonzero(counts), counts[::2, ::2]
    sparse, sparse_known = (each[:, ::2, ::2][:, voters] for each in (seen, known))
    gain, inverse_gain = _median_gain(sparse, sparse_known)
    expected = ((((known + DARK) * gain + (1 << GAIN_BITS - 1)) >> GAIN_BITS) - DARK).clip(0, 255)
    excess = (2 * abs(seen - expected) - abs(expected - known.clip(max=255))).max(0) * counts
    changed = excess > twice_threshold

    # A sample is compared with its value when it came to rest, so that slow movement adds up.
    coloured, shifts = _count_coloured(sparse), 8 * np.arange(len(seen), dtype=np.int32)[:, None, None]
    packed = np.bitwise_or.reduce(seen << shifts)
    settling, was_coloured = (0, coloured) if fresh else before[:_STATE_HEADER].tolist()
    anchors, rests, ages = (packed, -1, 0) if fresh else before[_STATE_HEADER:].reshape(3, *changed.shape)
    moved = (2 * abs(seen - (anchors >> shifts & 255)).max(0) > twice_threshold) & counts
    rests = np.where(moved, 0, np.minimum(rests + 1, _MOST_FRAMES))
    ages = np.where(changed, np.minimum(ages + 1, _MOST_FRAMES), 0)

    most, fewest = max(coloured, was_coloured), min(coloured, was_coloured)
    switched = 3 * most > sparse[0].size and most > 8 * fewest  # to night mode, or back
    relit = switched or 3 * np.count_nonzero(moved) > size or 3 * max(gain, inverse_gain) > 4 << GAIN_BITS
    settling = _SETTLING_FRAMES if relit else max(settling - 1, 0)
    after[:_STATE_HEADER] = settling, coloured
    after[_STATE_HEADER:].reshape(3, *changed.shape)[:] = np.where(moved, packed, anchors), rests, ages

    if (8 if switched else 2) * np.count_nonzero(excess > max(twice_threshold, _CLEAR_CHANGE)) > size:
        actions[:], light[:] = ABSORB, (1 << GAIN_BITS, 1 << GAIN_BITS, settling)
        return
    actions[:], light[:] = 0, (gain, inverse_gain, settling)
    if changed.any():
        chosen = np.zeros(changed.shape, np.uint8)
        edges = _count_edges(seen, expected, changed, twice_threshold)
        chosen[changed] = _choose_actions(
            changed, rests[changed], ages[changed], edges, patience, settling > 0
        )
        _spread(chosen, actions)


def judge_regions(
    cells: Tensor, background: State, twice_threshold: Expr, patience: Expr, watched: Tensor | None
) -> Verdict:
    """Compare a frame's `cells`, which are planes of bytes, with the float32 model in `background`.

    If most of the view differs from the model, or much of it does as colour comes or goes, every cell is to be
    absorbed, so that the model starts afresh. The view is the cells at which `watched` is not 0.
    """
    height, width = cells.spec.height, cells.spec.width
    rows, columns = -(-height // _SPACING), -(-width // _SPACING)

    def launches(target: Target) -> list[Launch]:
        constants = {
            "CHANNELS": len(cells.channels),
            "IGNORES": int(watched is not None),
            "ABSORB": ABSORB,
            "HIDE": HIDE,
            "HOLD": HOLD,
            "DARK": DARK,
            "GAIN_BITS": GAIN_BITS,
            "SPACING": _SPACING,
            "LEAST_SHARE": _LEAST_SHARE,
            "CLEAR_CHANGE": _CLEAR_CHANGE,
            "TINT": _TINT,
            "SETTLING_FRAMES": _SETTLING_FRAMES,
            "BRIEF_REST": _BRIEF_REST,
            "OLD_AGE": _OLD_AGE,
            "MOST_FRAMES": _MOST_FRAMES,
            "SMALL_REGION": _SMALL_REGION,
            "STATE_HEADER": _STATE_HEADER,
        }
        sizes = {"height": height, "width": width, "rows": rows, "columns": columns}
        scratch = {"work": plain_spec((_WORK_WORDS, rows + 1, columns + 1), np.int32)}
        group = lone_group(target)
        return [
            Launch(kernel_source("changed_regions"), "judge_regions", group, group, constants, sizes, scratch)
        ]

    samples = State(constant_tensor(plain_spec((_STATE_HEADER + 3 * rows * columns,), np.int32)))
    samples.after, actions, light = routine(
        "changed regions",
        {"cells": cells, "model": background.stored, "before": samples.stored}
        | ({} if watched is None else {"watched": watched}),
        {
            "after": samples.storage.spec,
            "actions": image_spec(rows + 1, columns + 1, "gray"),
            "light": plain_spec((3,), np.int32),
        },
        scalars={"fresh": samples.fresh, "twice_threshold": twice_threshold, "patience": patience},
        numpy=_judge,
        launches=launches,
    )
    gain, inverse_gain, settling = (light.channels[0].at(0, word) for word in range(3))
    action = actions.channels[0].at((Y + _SPACING - 1) // _SPACING, (X + _SPACING - 1) // _SPACING)
    return Verdict(action, gain, inverse_gain, settling > 0)
