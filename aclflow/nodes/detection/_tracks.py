"""One frame's step of the tracker. It is the NumPy definition of `kernels/track.kernel`.

The state of a source is a `SOURCE` record and then its tracks, those seen most lately first. The gain of pairing a
box with a track is the logarithm of the odds that the box is that track's object and not a new one.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ...graph.records import DETECTION, Array, pack_records, unpack_records
from ._assignment import Assignment, Edge
from ._looks import LOOK_LENGTH, LOOK_NORM
from ._track_clock import FASTEST_MODEL, SLOWEST_MODEL, USUAL_PERIOD, Interval, interval
from ._track_motion import (
    BIT,
    STEPS,
    TRACK,
    areas,
    corrected,
    is_growing,
    is_leaving,
    logarithm,
    near_pairs,
    power,
    predicted,
    reciprocal,
)

# What is known of a source. It is all 0 before the first frame, so the priors are offsets from FIRST_PRIORS.
SOURCE = np.dtype(
    [
        (name, "i4")
        for name in (
            *("track_count", "age", "last_index", "last_low", "last_high", "period"),
            "top_score",  # the highest of late
            "clutter_score",  # the highest of late among tracks that were lost as soon as they began
            *(
                "strong_births",
                "weak_births",
                "early_losses",
                "arrivals",
                "returns",
            ),  # for each frame, in 1 / STEPS
            *("jitter_prior", "extent_prior", "speed_prior", "agility_prior", "look_prior"),
        )
    ]
)
PRIORS = tuple(name for name in SOURCE.names or () if name.endswith("_prior"))
# The logarithms of what a new track starts with, relative to its size: the variances of its centre, its extent and
# its velocity, its agility, and the distance between its embeddings.
FIRST_PRIORS = -2212, -1956, 1700, 0, 21 * BIT
CHOICES = 6  # the tracks that are considered for each box
# llvmpipe ends a work-item's loops after 65,535 iterations. The search has those that the rest does not need.
MOST_ITERATIONS, BOX_ITERATIONS = 63_000, CHOICES + 9
MOST_SIGHTINGS = 1 << 16
LEAST_EXTENT, MOST_COORDINATE = 1e-3, 1e6

BASE_GAIN = -2 * BIT
WEAK_COST, TENTATIVE_COST, CLASS_COST = 2 * BIT, 1 * BIT, 1 * BIT
UNPROVEN_COST = 4 * BIT  # for a track that has an id and no velocity yet, where a mistake would show at once
LEAVING_COST = 4 * BIT  # for a track that is leaving, since the box may be of an object that enters there
PRIORITY = 4 * BIT  # of a confirmed track, where a tentative one wants the same box
TURNOVER, SPARE_TRACKS = 96, 10  # the weight of the arrivals for each track, and tracks added to their count
RETURN_WEIGHT, LEAST_ABSENCE = 4, 3  # a track that returns after missing 3 frames cancels 4 arrivals
# The most that FAIR_OVERLAP rises to: for a track just seen that is new, growing or aligned, and for any other.
LIKELY_OVERLAP, AMPLE_OVERLAP = STEPS // 5, STEPS // 2
LEAST_BIRTHS = STEPS // 32
FAIR_OVERLAP = (
    STEPS // 10
)  # a pair that overlaps by more gains something, unless the object has probably left
LOOK_REACH = 8 * BIT  # how much an embedding can make up for
LEAST_LOOK_DISTANCE = LOOK_NORM**2 // 1000

# These are percentages of the top score.
STARTING_SHARE, STRONG_SHARE, LEAST_TRUSTED, MOST_TRUSTED = 30, 60, 35, 72
CLUTTERED = STEPS // 10  # early losses for each frame, beyond which new tracks are doubted
YOUNG = 4  # the frames that it takes to tell whether a source is cluttered
CLUTTER_MARGIN = 115  # a trusted score, as a percentage of the clutter's
DOUBT = 4  # a doubted track needs this many times the hits
CLEAR_OVERLAP, CLUTTERED_OVERLAP = STEPS // 20, STEPS // 4  # with less, a second sighting is no hit


def track_type(has_looks: bool) -> np.dtype[Any]:
    return np.dtype([*TRACK.descr, ("look", "i4", LOOK_LENGTH + 1)]) if has_looks else TRACK


def _seconds(step: Interval) -> Array:
    moved, period, model = np.array([[min(step.moved, 1 << 24)], [step.period], [step.period]], np.float32)
    model = model.clip(FASTEST_MODEL, SLOWEST_MODEL)
    return np.asarray(np.maximum(moved * 1e-6 * (model * reciprocal(period)), 1e-3))


def _look_distances(looks: Array, tracks: Array) -> tuple[Array, Array]:
    """Returns the logarithm of the squared distance of each embedding from its track's, and whether both exist."""
    squares = np.square(looks - tracks["look"]).sum(1) + LEAST_LOOK_DISTANCE
    return logarithm(squares >> 2) + 2 * BIT, (looks[:, -1] & tracks["look"][:, -1]) == 1


def _approach(mean: int, sample: int) -> int:
    return mean + ((sample - mean) >> 4)


@dataclass(frozen=True)
class Settings:
    """The scalars of the routine. `least` is the least overlap in 1 / STEPS, or 0 if none is needed."""

    least: int
    patience: int
    min_hits: int
    start_score: float
    adapts: int
    by_class: int
    capacity: int


class _Step:
    """The work of one frame on a source's record, which it changes, and on its tracks."""

    def __init__(
        self,
        source: dict[str, int],
        old: Array,
        found: Array,
        looks: Array | None,
        step: Interval,
        settings: Settings,
    ) -> None:
        self.source, self.old, self.looks, self.step, self.settings = source, old, looks, step, settings
        self.seconds = _seconds(step)
        self.ahead = predicted(old, self.seconds)
        self.is_alive = (old["missed"] + step.frames - 1 <= settings.patience) | (
            (old["missed"] == 0) & step.is_brief
        )
        self.is_cluttered = source["early_losses"] > CLUTTERED

        values = np.stack([found[name] for name in ("x", "y", "width", "height")], 1)
        is_near, has_area = (abs(values) <= MOST_COORDINATE).all(1), (values[:, 2:] >= LEAST_EXTENT).all(1)
        self.is_valid = np.asarray(is_near & has_area)
        values[~self.is_valid] = 1
        self.centres, self.extents = values[:, :2] + values[:, 2:] * 0.5, values[:, 2:]
        self.kinds, raw = found["idx_class"], np.where(np.isnan(found["score"]), 0, found["score"])
        self.scores = (raw.clip(0, 1) * STEPS).astype(np.int32) * self.is_valid
        self.is_strong = (
            100 * self.scores >= STRONG_SHARE * source["top_score"]
            if settings.adapts
            else raw >= settings.start_score
        )

    def candidates(self) -> tuple[Array, Array, Array, Array]:
        """Returns the best pairs of each box, best first: their boxes, tracks and gains, and which would be hits."""
        source, settings = self.source, self.settings
        box, track, cost, shared, united, is_aligned = near_pairs(self.centres, self.extents, self.ahead)
        missed, sightings, name, kind = (
            self.old[each][track] for each in ("missed", "sightings", "name", "kind")
        )
        is_strong, differs = self.is_strong[box], self.kinds[box] != kind
        births = np.where(is_strong, source["strong_births"], source["weak_births"]) + LEAST_BIRTHS
        cost += logarithm(births) - 12 * BIT + logarithm(sightings + 4 * missed) - logarithm(sightings)
        cost += WEAK_COST * ~is_strong + CLASS_COST * differs
        was_weak = 100 * self.old["best_score"][track] < STRONG_SHARE * source["top_score"]
        cost += np.where(name == 0, TENTATIVE_COST + WEAK_COST * was_weak, UNPROVEN_COST * (sightings == 1))
        # The more often objects come and go, the likelier it is that an unseen one has left.
        arrivals = max(source["arrivals"] - RETURN_WEIGHT * source["returns"], 0)
        turnover = min(arrivals * TURNOVER // (len(self.old) + SPARE_TRACKS), 16 * STEPS)
        has_left = (np.minimum(missed + 1, 256) * turnover) >> 4
        cost += logarithm(BIT + has_left) - 8 * BIT
        overlap = (shared * reciprocal(united) * STEPS).astype(np.int32)
        is_likely = (missed < LEAST_ABSENCE) & (is_aligned | (sightings < 3) | is_growing(self.old)[track])
        ample = np.where(is_likely, LIKELY_OVERLAP, AMPLE_OVERLAP)
        leaves = is_leaving(self.old)[track] & (missed < LEAST_ABSENCE)
        cost += LEAVING_COST * leaves
        surplus = overlap - np.where(leaves, AMPLE_OVERLAP, np.minimum(FAIR_OVERLAP + 8 * has_left, ample))
        surplus -= CLUTTERED_OVERLAP * (~is_strong & self.is_cluttered)
        reach = 0 if self.looks is None else LOOK_REACH
        gain = np.where(surplus > 0, np.maximum(BASE_GAIN - cost, 0) + 1 + (surplus >> 3), BASE_GAIN - cost)
        is_hit = (sightings > 1) | (overlap >= (CLUTTERED_OVERLAP if self.is_cluttered else CLEAR_OVERLAP))
        allowed = (
            (gain > -reach) & self.is_valid[box] & self.is_alive[track] & ~(differs & bool(settings.by_class))
        )
        allowed &= STEPS * shared >= settings.least * united

        gain += PRIORITY * ((name > 0) & (gain > 0))
        order = np.lexsort((~is_hit, -gain, box))
        order = order[allowed[order]]
        order = order[np.arange(len(order)) - np.searchsorted(box[order], box[order]) < CHOICES]
        box, track, gain = box[order], track[order], gain[order]
        if self.looks is not None:
            distance, is_known = _look_distances(self.looks[box], self.old[track])
            weight = np.where(self.is_strong[box], 4, 1) * is_known
            gain += weight * (self.old["look_distance"][track] + BIT - distance)
        return box, track, gain, is_hit[order]

    def matches(self) -> tuple[Array, Array, Array]:
        """Returns the boxes that continue a track, their tracks, and which of them are hits."""
        box, track, gain, is_hit = self.candidates()
        edges: list[list[Edge]] = [[] for _ in self.scores]
        for row, column, worth in zip(box.tolist(), track.tolist(), gain.tolist(), strict=True):
            if worth > 0:
                edges[row].append((column, worth))
        assignment = Assignment(edges, MOST_ITERATIONS - BOX_ITERATIONS * max(len(edges), len(self.old)))
        for in_pass in (self.is_strong, ~self.is_strong):
            assignment.add(np.flatnonzero(in_pass).tolist())
        own = np.full(len(edges), -1)
        own[list(assignment.chosen)] = [column for column, _ in assignment.chosen.values()]
        taken = own[box] == track
        return box[taken], track[taken], is_hit[taken]

    def continued(self, box: Array, track: Array, is_hit: Array) -> Array:
        tracks = corrected(
            self.ahead[track], self.centres[box], self.extents[box], self.is_strong[box], self.seconds
        )
        if self.looks is not None:
            looks, mean = self.looks[box], tracks["look"]
            distance, is_known = _look_distances(looks, tracks)
            learns = is_known & self.is_strong[box]
            shift = np.minimum(tracks["sightings"], 3)
            tracks["look_distance"] += ((distance - tracks["look_distance"]) >> shift) * learns
            tracks["look"] = np.where(
                mean[:, -1:] == 0, looks, mean + ((looks - mean + 2) >> 2) * learns[:, None]
            )
        tracks["unseen"], tracks["missed"], tracks["kind"] = 0, 0, self.kinds[box]
        tracks["sightings"] = np.minimum(tracks["sightings"] + 1, MOST_SIGHTINGS)
        tracks["hits"] = np.minimum(tracks["hits"] + is_hit, MOST_SIGHTINGS)
        tracks["best_score"] = np.maximum(tracks["best_score"], self.scores[box])
        return tracks

    def started(self) -> Array:
        """Returns the track that each box would start."""
        jitter, wobble, speed, agility, look = (
            first + self.source[name] for name, first in zip(PRIORS, FIRST_PRIORS, strict=True)
        )
        tracks, squares = np.zeros(len(self.scores), self.old.dtype), self.extents * self.extents
        tracks["centre"], tracks["extent"], tracks["kind"] = self.centres, self.extents, self.kinds
        tracks["centre_variance"] = tracks["jitter"] = squares * power(jitter)
        tracks["extent_variance"] = squares * power(wobble)
        tracks["velocity_variance"] = areas(self.extents) * power(speed)
        tracks["agility"], tracks["look_distance"], tracks["best_score"] = agility, look, self.scores
        tracks["sightings"] = tracks["hits"] = 1
        if self.looks is not None:
            tracks["look"] = self.looks[: len(tracks)]
        return tracks

    def learn_priors(self) -> None:
        """Moves what new tracks start with towards the mean of the settled ones."""
        settled = self.old[(self.old["sightings"] > 3) & (self.old["missed"] == 0)]
        if not len(settled):
            return
        area, velocity = areas(settled["extent"])[:, 0], settled["velocity"] * settled["velocity"]
        wobble = settled["extent_variance"] + area[:, None] * 1e-5
        samples = (
            (logarithm(settled["jitter"]).sum(1) >> 1) - logarithm(area),
            (logarithm(wobble).sum(1) >> 1) - logarithm(area),
            logarithm(4 * area + 3 * (velocity[:, 0] + velocity[:, 1])) - logarithm(area),
            settled["agility"],
            settled["look_distance"],
        )
        for name, first, sample in zip(PRIORS, FIRST_PRIORS, samples, strict=True):
            mean = int((sample - first).clip(-12 * BIT, 12 * BIT).sum() // len(settled))
            self.source[name] += (mean - self.source[name]) >> 2

    def advance(self, last_id: int) -> tuple[Array, Array, int]:
        """Returns the next frame's tracks, each box's id, and the number of ids that were given out."""
        source, settings, old, count = self.source, self.settings, self.old, len(self.scores)
        box, track, is_hit = self.matches()
        tracks = self.started()
        tracks[box] = self.continued(box, track, is_hit)
        top = max(source["top_score"] - (count > 0), int(self.scores.max(initial=0)))
        is_new = self.is_valid.copy()
        is_new[box] = False
        starts = is_new & (100 * self.scores >= STARTING_SHARE * top if settings.adapts else self.is_strong)
        has_track = starts | (self.is_valid & ~is_new)

        is_unseen = self.is_alive.copy()
        is_unseen[track] = False
        unseen = old[is_unseen]
        lost_early = unseen[(unseen["missed"] == 0) & ((unseen["name"] == 0) | (unseen["sightings"] < 3))]
        unseen["unseen"], unseen["missed"] = (
            self.ahead["unseen"][is_unseen],
            unseen["missed"] + self.step.frames,
        )
        may_wait = (unseen["missed"] <= 2 * self.step.frames) & (not self.is_cluttered)
        unseen = unseen[(unseen["missed"] <= settings.patience) & ((unseen["name"] > 0) | may_wait)]

        self.learn_priors()
        source["top_score"] = top
        source["clutter_score"] = max(
            source["clutter_score"] - 8, int(lost_early["best_score"].max(initial=0))
        )
        source["early_losses"] = _approach(source["early_losses"], STEPS * len(lost_early))

        trusted = LEAST_TRUSTED * top
        if source["early_losses"] > CLUTTERED or source["age"] < YOUNG:
            trusted = min(
                max(CLUTTER_MARGIN * source["clutter_score"], STRONG_SHARE * top), MOST_TRUSTED * top
            )
        is_doubted = (100 * tracks["best_score"] < trusted) & bool(settings.adapts)
        needed = settings.min_hits * np.where(is_doubted, DOUBT, 1)
        confirmed = np.flatnonzero(has_track & (tracks["name"] == 0) & (tracks["hits"] >= needed))
        tracks["name"][confirmed] = last_id + 1 + np.arange(len(confirmed))

        arrivals = min(STEPS * len(confirmed), 4 * source["arrivals"] + 2 * STEPS)
        source["arrivals"] += (arrivals - source["arrivals"]) >> 5
        returns = int(np.count_nonzero(old["missed"][track] >= LEAST_ABSENCE))
        source["returns"] += (STEPS * returns - source["returns"]) >> 6
        source["age"] = min(source["age"] + 1, YOUNG)
        for name, among in (
            (("strong_births", self.is_strong), ("weak_births", ~self.is_strong)) if len(old) else ()
        ):
            births = min(STEPS * int(np.count_nonzero(is_new & among)), 8 * source[name] + 2 * STEPS)
            source[name] = _approach(source[name], births)
        ids = np.where(tracks["name"] > 0, tracks["name"], -1)
        return np.concatenate([tracks[has_track], unseen])[: settings.capacity], ids, len(confirmed)


def update_tracks(
    *,
    boxes: Array,
    before: Array,
    ids_before: Array,
    named: Array,
    after: Array,
    ids_after: Array,
    fresh: int,
    frame_index: int,
    time_low: int,
    time_high: int,
    dating: int,
    most_ids: int,
    looks: Array | None = None,
    **scalars: Any,
) -> None:
    """Advances a source's tracks by one frame."""
    settings, dtype, names = Settings(**scalars), track_type(looks is not None), SOURCE.names or ()
    source = dict(zip(names, [0] * len(names) if fresh else before[: len(names)].tolist(), strict=True))
    tracks = before[len(names) :].view(dtype)[: source["track_count"]]
    found, total = unpack_records(boxes, DETECTION)
    ids_after[:] = ids_before
    if total >= 0:  # Otherwise the frame has failed.
        now, step = (frame_index, time_low, time_high), Interval(1, USUAL_PERIOD, True, USUAL_PERIOD)
        if source["age"]:
            then = source["last_index"], source["last_low"], source["last_high"]
            step = interval(now, then, source["period"], dating)
            source["period"] = step.period
        source["last_index"], source["last_low"], source["last_high"] = now
        last_id, found["track_id"] = min(int(ids_before[0]), most_ids), -1
        work = _Step(source, tracks, found[: settings.capacity], looks, step, settings)
        tracks, found["track_id"][: settings.capacity], given = work.advance(last_id)
        source["track_count"], ids_after[0] = len(tracks), max(ids_before[0], last_id + given)
    after[: len(names)] = list(source.values())
    after[len(names) :].view(dtype)[: len(tracks)] = tracks
    pack_records(found, total, named)
