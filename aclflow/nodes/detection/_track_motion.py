"""The motion of tracks, and how well a box fits one. It is the NumPy definition of `kernels/track_motion.kernel`.

Each axis of a track's centre has a Kalman filter of position and velocity. Neither of its noises is fixed. The
detector's jitter is estimated from the changes between successive residuals, and the object's agility rises while
those residuals agree in sign, which shows that the filter lags. The size is a moving average.

Every device must round alike, so the arithmetic is only sums and products of float32, in the kernel's order.
Logarithms are integers, in which `BIT` is a factor of two.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...graph.records import Array

TRACK = np.dtype(
    [
        ("centre", "f4", 2),  # where it was last seen
        ("velocity", "f4", 2),
        ("centre_variance", "f4", 2),
        ("covariance", "f4", 2),
        ("velocity_variance", "f4", 2),
        ("jitter", "f4", 2),  # the variance of a box's centre about the true one
        ("residual", "f4", 2),
        ("extent", "f4", 2),
        ("extent_variance", "f4", 2),
        ("extent_trend", "f4", 2),  # how far its latest boxes' extents were above its own, on average
        ("unseen", "f4"),  # seconds since it was last seen
        ("agility", "i4"),  # the logarithm of the variance that its velocity gains in a second, over its area
        ("missed", "i4"),  # the source's frames since it was last seen
        ("sightings", "i4"),
        ("hits", "i4"),  # the sightings that count towards confirmation
        ("name", "i4"),  # its id, or 0 until it is confirmed
        ("kind", "i4"),
        ("best_score", "i4"),
        ("look_distance", "i4"),  # the logarithm of the usual distance of its boxes' embeddings from its own
    ]
)
BIT = 256
STEPS = 1 << 12  # overlaps and scores are whole multiples of 1 / STEPS
LONGEST_UNSEEN = 30.0  # seconds; this and the other bounds keep every product finite
MOST_VARIANCE, MOST_SPEED, MOST_SPREAD = 1e18, 1e7, 1e8
LEAST_AGILITY, MOST_AGILITY = -5 * BIT, 12 * BIT
VOTE, CALMING = BIT // 4, 3  # the most that an axis changes the agility in a frame, and its steady fall
TURNING = 0.25  # the variance that a velocity gains in a second, over its square
GROWTH = 0.2  # the usual change of size in a second, as a share
# These variances are shares of the box's area.
LEAST_JITTER, LEAST_SPREAD, FIRST_SPREAD = 1e-4, 1e-3, 0.09
SWERVE_COST = 3 * BIT  # of leaving the predicted path
ALIGNED = 0.65
CLEAR_TREND = 0.1  # a track grows or shrinks if its extent's trend is more than this share of the extent
LEAVING_SLOPE = 4.0  # a track that leaves moves this many times as fast along the shrinking axis as across it
FASTEST_SHRINKING = 4.0  # as a multiple of the centre's speed; any more is not due to motion
REACH = 100.0  # a box is not considered beyond this many variances, unless it overlaps


def reciprocal(x: Array) -> Array:
    """Returns just under 1 / x, by Newton's method."""
    guess = (0x7EF311C7 - x.view(np.int32)).view(np.float32)
    guess = guess * (2 - x * guess)
    return np.asarray(guess * (2 - x * guess))


def logarithm(x: Array) -> Array:
    """Returns the logarithm of a positive number, from its exponent and a parabola through its mantissa."""
    bits = np.asarray(x, np.float32).view(np.int32) >> 15
    return np.asarray(bits - 127 * BIT + (((bits & 255) * (256 - (bits & 255)) * 88) >> 16))


def power(exponent: Array | int) -> Array:
    """Returns roughly the number that has this logarithm."""
    return np.asarray((exponent + 127 * BIT) << 15, np.int32).view(np.float32)


def areas(extents: Array) -> Array:
    return np.asarray(extents[..., :1] * extents[..., 1:])


def _both(pair: Array) -> Array:
    return np.asarray(pair[:, :1] + pair[:, 1:])


def predicted(tracks: Array, seconds: Array) -> Array:
    """Returns the tracks as they are expected to be, `seconds` after the previous frame."""
    ahead = tracks.copy()
    ahead["unseen"] = np.minimum(tracks["unseen"] + seconds, LONGEST_UNSEEN)
    t, velocity = ahead["unseen"][:, None], tracks["velocity"]
    drift = power(tracks["agility"])[:, None] * areas(tracks["extent"]) + TURNING * _both(velocity * velocity)
    gained, slope, cross = drift * t, tracks["velocity_variance"], tracks["covariance"]
    ahead["centre"] += velocity * t
    ahead["centre_variance"] += t * (2 * cross + t * (slope + gained * 0.333))
    ahead["covariance"] += t * (slope + gained * 0.5)
    ahead["velocity_variance"] += gained
    return ahead


def is_growing(tracks: Array) -> Array:
    """Returns which tracks grow along an axis, as objects do that enter the picture."""
    return np.asarray((tracks["extent_trend"] > CLEAR_TREND * tracks["extent"]).any(1))


def is_leaving(tracks: Array) -> Array:
    """Returns which tracks shrink along their direction of travel, as objects do that leave the picture."""
    speed, shrinks = abs(tracks["velocity"]), tracks["extent_trend"] < -CLEAR_TREND * tracks["extent"]
    return np.asarray((shrinks & (speed > LEAVING_SLOPE * speed[:, ::-1])).any(1))


def _extent_spread(ahead: Array) -> Array:
    grown = ahead["extent"] * (GROWTH * ahead["unseen"][:, None]) + np.maximum(ahead["extent_trend"], 0)
    return np.asarray(ahead["extent_variance"] + areas(ahead["extent"]) * LEAST_SPREAD + grown * grown)


def _surprise(squares: Array, spread: Array, inverse_freedom: float) -> tuple[Array, Array]:
    """Returns the two terms of the logarithm of Student's density in two dimensions: the distance and the spread."""
    volume = areas(spread)
    whole = volume + _both(np.minimum(squares, MOST_VARIANCE) * spread[:, ::-1]) * inverse_freedom
    return (logarithm(whole) - logarithm(volume))[:, 0], logarithm(volume)[:, 0]


class Pairs(NamedTuple):
    """The pairs of a box and a track that are near each other.

    `cost` is the negative logarithm of the box's likelihood. `shared` and `united` are the areas of the
    intersection and the union of the box and the predicted one. They are aligned if they nearly agree along one
    axis, as when an object's legs are hidden.
    """

    box: Array
    track: Array
    cost: Array
    shared: Array
    united: Array
    is_aligned: Array


def near_pairs(centres: Array, extents: Array, ahead: Array) -> Pairs:
    area = areas(ahead["extent"])
    scale = reciprocal(area)
    spread = np.minimum((ahead["centre_variance"] + ahead["jitter"]) * scale + LEAST_SPREAD, MOST_SPREAD)
    spread = np.maximum(spread, np.float32(FIRST_SPREAD) * (ahead["sightings"] == 1)[:, None])
    reach = spread * area * REACH + ahead["extent"] * ahead["extent"]
    travel = ahead["velocity"] * ahead["unseen"][:, None]
    travelled = _both(travel * travel)
    reach += 6 * travelled
    across, down = (centres[:, None, axis] - ahead["centre"][:, axis] for axis in range(2))
    box, track = np.nonzero((across * across <= reach[:, 0]) & (down * down <= reach[:, 1]))

    seen, hoped, scale = extents[box], ahead["extent"][track], scale[track]
    offset, change = centres[box] - ahead["centre"][track], seen - hoped
    distance, volume = _surprise(offset * offset * scale, spread[track], 0.25)
    extent_spread = np.minimum(_extent_spread(ahead)[track] * scale, MOST_SPREAD)
    misfit, extent_volume = _surprise(change * change * scale, extent_spread, 0.125)
    # The object may instead have stopped, or set off in any direction from where it was last seen.
    back, wide = (
        offset + travel[track],
        np.minimum(spread[track] + travelled[track] * scale * 0.5, MOST_SPREAD),
    )
    far, wide_volume = _surprise(back * back * scale, wide, 0.125)
    placed = np.minimum(7 * distance + volume, 14 * far + wide_volume + 2 * SWERVE_COST)
    cost = (placed + 8 * misfit + extent_volume) >> 1
    sides = np.maximum(np.minimum((seen + hoped) * 0.5 - abs(offset), np.minimum(seen, hoped)), 0)
    shared, is_aligned = areas(sides), (sides >= ALIGNED * np.maximum(seen, hoped)).any(1)
    return Pairs(box, track, cost, shared[:, 0], (areas(seen) + area[track] - shared)[:, 0], is_aligned)


def corrected(ahead: Array, centres: Array, extents: Array, is_strong: Array, seconds: Array) -> Array:
    """Returns predicted tracks after each has been given a box."""
    tracks, sightings, t = ahead.copy(), ahead["sightings"][:, None], ahead["unseen"][:, None]
    residual, jitter, is_settled = centres - ahead["centre"], ahead["jitter"], sightings > 2
    noise = jitter * np.where(is_strong, np.float32(1), np.float32(2))[:, None]
    expected = ahead["centre_variance"] + noise
    inverse, agreement = reciprocal(expected), residual * ahead["residual"]
    rate = np.maximum(reciprocal((sightings + 4).astype(np.float32)), 0.1)

    jump = residual - ahead["residual"]
    sample = np.minimum(jump * jump * 0.5 * (noise * inverse), 9 * jitter)
    learnt = np.where(is_settled & (ahead["missed"] == 0)[:, None], jitter + rate * (sample - jitter), jitter)
    tracks["jitter"] = np.maximum(learnt, areas(ahead["extent"]) * LEAST_JITTER)
    votes = (np.clip(agreement * inverse, -1, 1) * VOTE).astype(np.int32)
    tracks["agility"] += (_both(votes) - CALMING)[:, 0] * is_settled[:, 0]
    tracks["agility"] = tracks["agility"].clip(LEAST_AGILITY, MOST_AGILITY)

    # A first step that is longer than expected, or two large residuals in a row, show that the velocity is wrong.
    excess = np.where(sightings == 1, residual * residual - expected, agreement - 2 * expected)
    excess = np.maximum(excess, 0)
    pace = reciprocal(np.where(sightings == 1, t, np.maximum(t, 3 * seconds)))
    variance, cross = ahead["centre_variance"] + excess, ahead["covariance"] + excess * pace
    slope = ahead["velocity_variance"] + excess * pace * pace
    inverse = reciprocal(variance + noise)
    tracks["centre"] = centres - noise * inverse * residual
    tracks["velocity"] = (ahead["velocity"] + cross * inverse * residual).clip(-MOST_SPEED, MOST_SPEED)
    tracks["centre_variance"], tracks["covariance"] = variance * inverse * noise, cross * inverse * noise
    tracks["velocity_variance"] = (slope - cross * inverse * cross).clip(0, MOST_VARIANCE)
    tracks["residual"] = np.where(sightings > 1, residual, 0)

    change = extents - ahead["extent"]
    explained = np.maximum(change, -FASTEST_SHRINKING * abs(ahead["velocity"]) * t)
    tracks["extent_trend"] += 0.3 * (explained - ahead["extent_trend"])
    sample = np.minimum(change * change, 9 * _extent_spread(ahead))
    tracks["extent_variance"] += rate * (sample - ahead["extent_variance"])
    share = np.maximum(reciprocal((sightings + 1).astype(np.float32)), 0.3)
    tracks["extent"] += change * np.minimum(share + t, 0.9)
    return tracks
