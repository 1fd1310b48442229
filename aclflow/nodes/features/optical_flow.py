"""Sparse optical flow."""

from __future__ import annotations

from functools import partial

from ...compiler.dialect import kernel_source
from ...graph.errors import GraphError
from ...graph.records import COORDINATES, KEYPOINT
from ...graph.spec import records_spec
from ...graph.stream import Stream
from ...ir.routine import Launch, Target, routine
from ...ir.settings import real, whole
from ...ir.tensor import Tensor
from ..build import checks as check
from ..build.checks import Number
from ..build.construction import compute, node, records_of
from ..build.operands import BYTES, gray, records
from ..filters.pyramids import halved
from ._lucas_kanade import LIMITS, track_level

_MAX_WINDOW = 127
_MAX_ITERATIONS = 100
_GROUPS_ACROSS = 1 << 15


def _pyramid(picture: Tensor, levels: int, window: int) -> list[Tensor]:
    """Returns an image pyramid. Like OpenCV's, it stops before a level that is no larger than the window."""
    images = [picture]
    while len(images) < levels and (min(images[-1].spec.height, images[-1].spec.width) + 1) // 2 > window:
        images.append(halved(images[-1]))
    return images


def _launches(capacity: int, window: int, target: Target) -> list[Launch]:
    group = 1 if target.schedule == "strips" else 32 if window < 8 else 128
    grid = min(capacity, _GROUPS_ACROSS) * group, -(-capacity // _GROUPS_ACROSS)
    # Staging takes six words of shared memory for each cell of the window, with its margins and padding.
    fits = 24 * ((window + 3) ** 2 + group + 16) <= target.shared_bytes
    staging = group == 1 or (target.few_registers and fits)
    constants = {"WINDOW": window, "STAGING": staging, **LIMITS}
    return [Launch(kernel_source("lucas_kanade"), "track_level", grid, (group, 1), constants)]


@node
def optical_flow(
    before: Stream,
    after: Stream,
    points: Stream,
    window: int = 21,
    levels: int = 4,
    *,
    iterations: Number = 30,
    epsilon: Number = 0.01,
    device: str | None = None,
) -> Stream:
    """Tracks `points` from the uint8 gray image `before` to the image `after`, by the pyramidal Lucas-Kanade method.

    `points` are `KEYPOINT` or `COORDINATES` records. The result has one `KEYPOINT` for each of them, in the same order,
    whatever the input point's status. Its `tracking_status` is 1 if the point was found, and 0 if its window has too
    little texture or has left the image. Its `error` is the mean absolute difference over the window.

    - `window` is the side of the square window around each point, in pixels.
    - `levels` is the number of pyramid levels including the full image, so it equals OpenCV's `maxLevel + 1`. Each
      extra level doubles the motion that can be tracked.
    - `iterations` is the maximum number of steps at each level. A level also ends after a step of at most `epsilon`
      pixels.

    Accuracy: for at least 99% of points, the status equals that of `cv2.calcOpticalFlowPyrLK` and the position is
    within 0.02 pixels. Rounding can send a point that does not converge to a different position.
    """
    window = check.fixed("window", window, 3, _MAX_WINDOW)
    levels = check.fixed("levels", levels, 1, 16)
    check.number("iterations", iterations, 1, _MAX_ITERATIONS, whole=True)
    check.number("epsilon", epsilon, 0)

    def define(first: Tensor, second: Tensor, starts: Tensor) -> Tensor:
        if first.spec.shape[:2] != second.spec.shape[:2]:
            raise GraphError(
                f"before and after must have the same size, and are {first.spec} and {second.spec}"
            )
        pairs = list(zip(_pyramid(first, levels, window), _pyramid(second, levels, window), strict=True))
        capacity, tracked = starts.spec.shape[0], starts
        for level, (earlier, later) in reversed(list(enumerate(pairs))):
            [tracked] = routine(
                "optical_flow",
                {"before": earlier, "after": later, "points": starts, "guesses": tracked},
                {"tracked": records_spec(KEYPOINT, capacity)},
                scalars={
                    "whole_points": int(starts.spec.dtype == COORDINATES),
                    "coarsest": int(tracked is starts),
                    "shrink": 0.5**level,
                    "iterations": whole(iterations, (1, _MAX_ITERATIONS)),
                    "epsilon": real(epsilon),
                    "height": earlier.spec.height,
                    "width": earlier.spec.width,
                },
                numpy=partial(track_level, window),
                launches=partial(_launches, capacity, window),
            )
        return tracked

    operands = gray(before, BYTES), gray(after, BYTES), records(points, KEYPOINT, COORDINATES)
    return compute(define, *operands, gives=records_of(KEYPOINT), device=device)
