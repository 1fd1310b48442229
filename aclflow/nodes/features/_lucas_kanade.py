"""One pyramid level of Lucas-Kanade in NumPy: the definition of `kernels/lucas_kanade.kernel`."""

from __future__ import annotations

import numpy as np

from ...graph.records import COORDINATES, KEYPOINT, Array, pack_records, unpack_records

# OpenCV's thresholds. The first two reject a window with too little texture. SWING detects two steps that cancel.
LIMITS = {"MIN_EIGENVALUE": 1e-4, "MIN_DETERMINANT": 2.0**-23, "SWING": 0.01}
_BATCH_CELLS = 1 << 18


def positions(points: Array) -> Array:
    """Returns the `(x, y)` of each record, as float32."""
    return np.stack([points["x"], points["y"]], axis=1).astype(np.float32)


def _in_reach(corners: Array, image: Array, window: int) -> Array:
    return np.asarray(((corners >= -window) & (corners < image.shape[::-1])).all(axis=1))


def _patches(image: Array, corners: Array, offsets: Array) -> tuple[Array, Array]:
    """Returns the square of pixels at `offsets` from each corner, and a mask of those that are inside the image.

    Pixels outside the image are reflected.
    """
    folded, inside = [], []
    for starts, size in zip(np.floor(corners).astype(int).T, image.shape[::-1], strict=True):
        places, period = starts[:, None] + offsets, max(2 * size - 2, 1)
        folded.append(np.minimum(places % period, -places % period))
        inside.append(folded[-1] == places)
    pixels = image[folded[1][:, :, None], folded[0][:, None]]
    return pixels.astype(np.int32), inside[1][:, :, None] & inside[0][:, None]


def _blended(patches: Array, corners: Array, bits: int) -> Array:
    """Interpolates patches bilinearly at the fractional part of `corners`, in OpenCV's fixed point."""
    across, down = (corners - np.floor(corners)).T[..., None, None]
    shares = (1 - across) * (1 - down), across * (1 - down), (1 - across) * down
    first, second, third = np.rint(np.array(shares) * 16384).astype(np.int32)
    upper = patches[:, :-1, :-1] * first + patches[:, :-1, 1:] * second
    lower = patches[:, 1:, :-1] * third + patches[:, 1:, 1:] * (16384 - first - second - third)
    return np.asarray((upper + lower + (1 << bits - 1)) >> bits)


def _scharr(patches: Array) -> Array:
    """Returns the horizontal Scharr gradient of each patch."""
    rise = patches[:, :, 2:] - patches[:, :, :-2]
    return np.asarray(3 * (rise[:, :-2] + rise[:, 2:]) + 10 * rise[:, 1:-1])


def _product(first: Array, second: Array) -> Array:
    return np.asarray((first * second).sum(axis=(1, 2), dtype=np.int64) / 2**20, np.float32)


def _track(
    before: Array, after: Array, starts: Array, ends: Array, window: int, iterations: int, epsilon: float
) -> tuple[Array, Array, Array]:
    """Refines the estimates in `ends`, and returns them with each point's status and error.

    A status is true if the point's window had enough texture and stayed within reach of the image.
    """
    middle = (window - 1) / 2
    found = _in_reach(starts - middle, before, window)
    corners = np.where(found[:, None], starts - middle, 0)
    patches, inside = _patches(before, corners, np.arange(-1, window + 2))
    levels = _blended(patches[:, 1:-1, 1:-1], corners, 9)
    gradients = _scharr(patches), _scharr(patches.swapaxes(1, 2)).swapaxes(1, 2)
    dx, dy = (_blended(each * inside[:, 1:-1, 1:-1], corners, 14) for each in gradients)
    xx, xy, yy = _product(dx, dx), _product(dx, dy), _product(dy, dy)
    determinant = xx * yy - xy * xy
    weakest = (xx + yy - np.sqrt((xx - yy) ** 2 + 4 * xy * xy)) / (2 * window * window)
    found &= (weakest >= LIMITS["MIN_EIGENVALUE"]) & (determinant >= LIMITS["MIN_DETERMINANT"])

    def compare(chosen: Array, corners: Array) -> tuple[Array, Array]:
        """Returns those of `chosen` that are within reach of the image, and the differences of their windows."""
        found[chosen] = _in_reach(corners[chosen], after, window)
        chosen = chosen[found[chosen]]
        seen = _patches(after, corners[chosen], np.arange(window + 1))[0]
        return chosen, _blended(seen, corners[chosen], 9) - levels[chosen]

    moving, corners, last = np.flatnonzero(found), ends - middle, np.full_like(ends, np.inf)
    for _ in range(iterations):
        if not len(moving):
            break
        moving, change = compare(moving, corners)
        along_x, along_y = _product(change, dx[moving]), _product(change, dy[moving])
        pulls = xy[moving] * along_y - yy[moving] * along_x, xy[moving] * along_x - xx[moving] * along_y
        steps = (np.array(pulls) * (1 / determinant[moving])).T
        corners[moving] += steps
        settled = (steps * steps).sum(axis=1) <= epsilon * epsilon
        swinging = ~settled & (abs(steps + last[moving]) < LIMITS["SWING"]).all(axis=1)
        ends[moving], last[moving] = corners[moving] + middle - steps * swinging[:, None] / 2, steps
        moving = moving[~(settled | swinging)]
    errors = np.zeros(len(ends), np.float32)
    measured, change = compare(np.flatnonzero(found), ends - middle)
    errors[measured] = abs(change).sum(axis=(1, 2)) / (32 * window * window)
    return ends, found, errors


def track_level(
    window: int,
    before: Array,
    after: Array,
    points: Array,
    guesses: Array,
    tracked: Array,
    whole_points: int,
    coarsest: int,
    shrink: float,
    iterations: int,
    epsilon: float,
    height: int,
    width: int,
) -> None:
    given = unpack_records(points, COORDINATES if whole_points else KEYPOINT)[0]
    results = np.zeros(len(given), KEYPOINT) if whole_points else given
    images = before.reshape(height, width), after.reshape(height, width)
    starts = positions(given) * np.float32(shrink)
    ends = starts.copy() if coarsest else 2 * positions(unpack_records(guesses, KEYPOINT)[0])
    batch = max(1, _BATCH_CELLS // window**2)
    for part in (slice(first, first + batch) for first in range(0, len(given), batch)):
        moved, found, errors = _track(*images, starts[part], ends[part], window, iterations, epsilon)
        results["x"][part], results["y"][part] = moved.T
        results["tracking_status"][part], results["error"][part] = found, errors
    pack_records(results, len(results), tracked)
