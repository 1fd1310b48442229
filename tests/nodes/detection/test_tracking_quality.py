"""The tracker on the scenes of benchmarks/tracking.py, and its assignment beside SciPy's."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment
from tracking_scenes import HELD_OUT, SCENES, Shot, idf1, shots, switches, track_ids

from aclflow.nodes.detection._assignment import Assignment

ALL = SCENES | HELD_OUT
QUICK = (
    *("jitter", "gaps of 20 frames", "low scores for a while", "false boxes", "crossing", "fast and small"),
    *("flickering class", "all scores low", "half a second dropped", "every tenth frame"),
)


@pytest.mark.parametrize("name", QUICK)
def test_idf1_is_near_that_of_a_tracker_that_knows_the_truth(name):
    frames = shots(replace(SCENES[name], frames=120), 7)
    ids, truth = track_ids(frames, "cpu"), [each.truth for each in frames]
    # Confirmation costs each object its first box, and more if its boxes do not overlap from frame to frame.
    unconfirmed = len(np.unique(np.concatenate(truth))) / sum(each.present for each in frames)
    unconfirmed *= 2.5 if name == "fast and small" else 1
    assert idf1(frames, ids) >= idf1(frames, truth) - unconfirmed - 0.02
    assert switches(frames, ids) <= 2


@pytest.mark.parametrize(
    "name",
    [
        each if each in ("crowd", "poor detector") else pytest.param(each, marks=pytest.mark.heavy)
        for each in ALL
    ],
)
def test_every_device_gives_the_same_ids(driver, name):
    frames = shots(replace(ALL[name], frames=80), 8)
    np.testing.assert_array_equal(*(np.concatenate(track_ids(frames, each)) for each in (driver, "cpu")))


def test_the_scores_of_a_small_example():
    frames = [Shot(index, 0, None, np.array([0, -1]), 1) for index in range(4)]
    ids = np.array([[-1, -1], [1, 3], [2, -1], [2, -1]])
    assert (idf1(frames, ids), switches(frames, ids)) == (2 * 2 / (4 + 4), 1)


def test_the_assignment_gains_as_much_as_scipys():
    random = np.random.default_rng(0)
    for _ in range(200):
        shape = random.integers(1, 25, 2)
        gains = random.integers(1, random.choice([4, 1000]), shape) * (random.random(shape) < 0.3)
        assignment = Assignment([[(at, gain) for at, gain in enumerate(row) if gain] for row in gains], 10**9)
        assignment.add(range(len(gains)))
        columns = [column for column, _ in assignment.chosen.values()]
        assert len(set(columns)) == len(columns)
        best = gains[linear_sum_assignment(gains, maximize=True)].sum()
        assert gains[list(assignment.chosen), columns].sum() == best
