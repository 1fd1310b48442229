"""Nodes that estimate a camera's motion by RANSAC, and compute the warp that removes its shake."""

from __future__ import annotations

import numpy as np

from ...compiler.dialect import kernel_source
from ...graph.errors import GraphError
from ...graph.records import COORDINATES, KEYPOINT, Array, unpack_records
from ...graph.spec import plain_spec
from ...graph.stream import Stream
from ...ir.arithmetic import equal, maximum, minimum, total
from ...ir.expr import Expr, X, Y, uniform, where
from ...ir.routine import Launch, Target, routine
from ...ir.settings import real
from ...ir.state import State
from ...ir.tensor import Tensor, computed, constant_tensor
from ..build import checks as check
from ..build.checks import Number
from ..build.construction import compute, known_from, node
from ..build.operands import ANY, FLOATS, raw_image, records, values

_MATRIX = plain_spec((2, 3), np.float32)
_HYPOTHESES = 256  # enough to draw two good pairs when only one in five is good
_SCORING_PAIRS = 128  # the number of point pairs on which each hypothesis is scored
_SCORE_STEPS = 64.0  # scores are whole numbers, so that the order of a sum cannot change the winner
_SEARCH_STEPS = 16
_REFITS = 2
_MIN_SPREAD = 1.0  # in square pixels; points that are closer together determine no rotation or scale


def _sample_pairs(tracked: Array) -> Array:
    """Picks two point pairs for each hypothesis, with a hash that gives the same ones on every device.

    A pick that was not tracked moves on to the next pair, up to `_SEARCH_STEPS` times.
    """
    mixed = np.arange(1, 2 * _HYPOTHESES + 1, dtype=np.uint32) * np.uint32(2654435761)
    pairs = ((mixed ^ mixed >> 15) * np.uint32(2246822519) >> 8) % len(tracked)
    for _ in range(_SEARCH_STEPS):
        pairs = (pairs + ~tracked[pairs]) % len(tracked)
    return np.asarray(pairs).reshape(-1, 2).T


def _fit(starts: Array, ends: Array, tracked: Array, tolerance: float) -> tuple[complex, complex]:
    """Fits `ends = turn * starts + shift`, where points are complex numbers, and returns `turn` and `shift`."""

    def closeness(turn: Array | complex, shift: Array | complex, stride: int = 1) -> Array:
        miss = abs(turn * starts[::stride] + shift - ends[::stride]) ** 2 / tolerance**2
        return np.where(tracked[::stride] & (miss < 1), 1 - miss, 0)

    first, second = _sample_pairs(tracked)
    spans = starts[second] - starts[first]
    turns = np.where(abs(spans) ** 2 >= _MIN_SPREAD, (ends[second] - ends[first]) / spans, 1)
    shifts = ends[first] - turns * starts[first]
    scores = closeness(turns[:, None], shifts[:, None], -(-len(starts) // _SCORING_PAIRS)) * _SCORE_STEPS
    score, best = max(zip(scores.astype(int).sum(axis=1), range(_HYPOTHESES), strict=True))
    turn, shift = (turns[best], shifts[best]) if score else (1, 0)
    for _ in range(_REFITS):
        if (near := closeness(turn, shift) > 0).any():
            centred = starts[near] - starts[near].mean()
            spread = (abs(centred) ** 2).mean()
            turn = (centred.conj() * ends[near]).mean() / spread if spread >= _MIN_SPREAD else 1
            shift = (ends[near] - turn * starts[near]).mean()
    return complex(turn), complex(shift)


def _fit_motion(before: Array, after: Array, motion: Array, whole_points: int, tolerance: float) -> None:
    sides = (
        unpack_records(before, COORDINATES if whole_points else KEYPOINT)[0],
        unpack_records(after, KEYPOINT)[0],
    )
    pairs = min(map(len, sides))
    with np.errstate(all="ignore"):  # lost points may hold anything
        starts, ends = (side["x"][:pairs].astype(float) + 1j * side["y"][:pairs] for side in sides)
        tracked = sides[1]["tracking_status"][:pairs] != 0
        turn, shift = _fit(starts, ends, tracked, tolerance) if pairs else (1 + 0j, 0j)
    motion[:] = (turn.real, -turn.imag, shift.real), (turn.imag, turn.real, shift.imag)


def _launches(target: Target) -> list[Launch]:
    group = (1 if target.schedule == "strips" else min(target.max_group, _HYPOTHESES),)
    constants = {
        "GUESSES": _HYPOTHESES,
        "JUDGES": _SCORING_PAIRS,
        "GRADES": _SCORE_STEPS,
        "SEARCH": _SEARCH_STEPS,
        "REFITS": _REFITS,
        "MIN_SPREAD": _MIN_SPREAD,
    }
    return [Launch(kernel_source("estimate_motion"), "fit_motion", group, group, constants)]


@node
def estimate_motion(
    before: Stream, after: Stream, *, tolerance: Number = 2, device: str | None = None
) -> Stream:
    """Estimates the rotation, scale and translation between two sets of points, as a float32 2x3 matrix.

    `before` is the points that you passed to `optical_flow`, and `after` is its result. The matrix maps the majority of
    the points in `before` to their positions in `after`.

    A point is ignored if its `tracking_status` in `after` is 0, or if it differs from the majority's motion by more
    than `tolerance` pixels, as points on moving objects do. If there are no points, the result is the identity. The
    same points always produce the same matrix.

    Accuracy: places points within 0.1 pixels of `cv2.estimateAffinePartial2D`, where the outliers are distinct.
    """
    check.number("tolerance", tolerance, 0.01)

    def define(starts: Tensor, ends: Tensor) -> Tensor:
        return routine(
            "estimate_motion",
            {"before": starts, "after": ends},
            {"motion": _MATRIX},
            scalars={"whole_points": int(starts.spec.dtype == COORDINATES), "tolerance": real(tolerance)},
            numpy=_fit_motion,
            launches=_launches,
        )[0]

    operands = records(before, KEYPOINT, COORDINATES), records(after, KEYPOINT)
    return compute(define, *operands, gives=known_from(_MATRIX), device=device)


def _compensated(offset: Tensor, motion: Tensor) -> Tensor:
    """Returns `(identity + offset) @ inverse(motion) - identity`, or `offset` if `motion` has no inverse."""
    (a, b, tx), (c, d, ty) = ([motion.channels[0].at(y, x) for x in range(3)] for y in range(2))
    determinant = a * d - b * c
    inverse = [(d, -b, b * ty - d * tx), (-c, a, c * tx - a * ty)]
    [old] = offset.channels

    def column(row: tuple[Expr, Expr, Expr]) -> Expr:
        return where(equal(X, 0), row[0], where(equal(X, 1), row[1], row[2])) / determinant

    product = total((old.at(Y, k) + equal(Y, k)) * column(row) for k, row in enumerate(inverse))
    moved = product + where(equal(X, 2), old.at(Y, 2), 0) - equal(X, Y)
    usable = (abs(determinant) > 1e-6) & (total(map(abs, (a, b, c, d, tx, ty))) < 1e9)
    return computed(_MATRIX, [where(usable, moved, old.here)])


@node
def steady_motion(
    s: Stream, motion: Stream, *, smoothing: Number = 0.95, limit: Number = 0.1, device: str | None = None
) -> Stream:
    """Computes the float32 2x3 matrix that removes camera shake from `s` when you pass it to `warp_affine`.

    - `motion` is the 2x3 matrix from the previous frame to this one, as returned by `estimate_motion`. The correction
      for each frame undoes that motion.
    - `smoothing` is the fraction of the accumulated correction that each frame keeps. The view follows a pan with a lag
      of about `1 / (1 - smoothing)` frames, and a value of 1 keeps the view still.
    - `limit` is the maximum distance that a corner of the frame is moved, as a fraction of the width or height.

    The node adds no delay, because it does not look at later frames.

    Accuracy: within 0.01 pixels of the same recurrence in float64.
    """
    check.number("smoothing", smoothing, 0, 1)
    check.number("limit", limit, 0)

    def define(picture: Tensor, step: Tensor) -> Tensor:
        if step.spec.shape != _MATRIX.shape:
            raise GraphError(f"motion must be a 2x3 matrix, not {step.spec}")
        offset = State(constant_tensor(_MATRIX))  # the correction, less the identity
        [wanted] = _compensated(offset.before, step).channels
        sides = [uniform(float(side)) for side in (picture.spec.width, picture.spec.height)]
        furthest = maximum(
            *(
                abs(wanted.at(axis, 0) * x + wanted.at(axis, 1) * y + wanted.at(axis, 2)) / sides[axis]
                for axis in range(2)
                for x in (0, sides[0])
                for y in (0, sides[1])
            )
        )
        kept = minimum(real(smoothing), real(limit) / maximum(furthest, 1e-9))
        offset.after = computed(_MATRIX, [wanted.here * kept])
        return computed(_MATRIX, [offset.after.channels[0].here + equal(X, Y)])

    return compute(
        define, raw_image(s, ANY), values(motion, FLOATS), gives=known_from(_MATRIX), device=device
    )
