import cv2
import numpy as np
import pytest

from aclflow import COORDINATES, GraphError
from aclflow import nodes as n
from tests.nodes.features.test_optical_flow import keypoints, scattered
from tests.support import apply, stream

WIDTH, HEIGHT = 3840, 2160
CORNERS = np.array([[0, WIDTH, 0, WIDTH], [0, 0, HEIGHT, HEIGHT], [1, 1, 1, 1]])


def apart(first, second):
    """How differently two matrices place the corners of a frame."""
    return np.abs((first - second) @ CORNERS).max()


def tracked_to(places):
    points = keypoints(places)
    points["tracking_status"] = 1
    return points


@pytest.mark.parametrize("count", [40, 100_000])
def test_estimate_ignores_lost_stray_and_separately_moving_points(device, count):
    random = np.random.default_rng(3)
    truth = cv2.getRotationMatrix2D((900, 700), 2.5, 1.03) + np.array([[0, 0, 14.5], [0, 0, -8.25]])
    starts = scattered(count, HEIGHT, WIDTH, 0).round()
    ends = cv2.transform(starts[None], truth)[0] + random.normal(0, 0.1, (count, 2))
    kind = random.permutation(count) % 10
    ends[kind == 0] += random.uniform(10, 200, ((kind == 0).sum(), 2))
    ends[(kind == 1) | (kind == 2)] += (12, 3)
    ends[kind >= 6] = starts[kind >= 6]  # these would win, were they not lost
    after = tracked_to(ends)
    after["tracking_status"][kind >= 6] = 0
    after["x"][kind == 9] = np.nan
    expected = cv2.estimateAffinePartial2D(starts[kind < 6], ends[kind < 6], ransacReprojThreshold=2)[0]
    for before in (keypoints(starts), keypoints(starts, COORDINATES)):
        motion = apply(n.estimate_motion, before, after, device=device)
        assert motion.dtype == np.float32
        assert apart(motion, expected) < 0.1
        assert apart(motion, truth) < 0.3


def test_estimate_from_too_few_points(device):
    before, after = keypoints([(5, 7), (5, 7)]), tracked_to([(8, 6), (8, 6)])
    for count, shift in ((0, (0, 0)), (1, (3, -1)), (2, (3, -1))):
        motion = apply(n.estimate_motion, before[:count], after[:count], device=device)
        assert np.array_equal(motion, np.column_stack([np.eye(2), shift]))
    after["tracking_status"] = 0
    assert np.array_equal(apply(n.estimate_motion, before, after, device=device), np.eye(2, 3))


def test_steadying_follows_its_recurrence_within_the_limit(device):
    random = np.random.default_rng(0)
    motions = [
        cv2.getRotationMatrix2D((0, 0), random.normal(0, 0.2), 1) + np.array([[0, 0, pan], [0, 0, 1]])
        for pan in (*random.normal(0, 5, 10), *[90] * 10)
    ]
    motions[4], motions[6] = np.zeros((2, 3)), np.full((2, 3), np.nan)

    def build(motion):
        frame = n.resize(motion, width=WIDTH, height=HEIGHT, method="nearest")
        return n.steady_motion(frame, motion, smoothing=0.9)

    expected, limited = np.eye(3), 0
    results = stream(build, [each.astype(np.float32) for each in motions], device=device)
    for index, (motion, result) in enumerate(zip(motions, results, strict=True)):
        undone = expected if index in (4, 6) else expected @ np.linalg.inv(np.vstack([motion, [0, 0, 1]]))
        furthest = np.abs((undone @ CORNERS - CORNERS)[:2] / [[WIDTH], [HEIGHT]]).max()
        expected = np.eye(3) + (undone - np.eye(3)) * min(0.9, 0.1 / furthest)
        limited += 0.1 / furthest < 0.9
        assert apart(result, expected[:2]) < 0.01
    assert limited > 2


def test_steadying_needs_a_matrix():
    with pytest.raises(GraphError, match="2x3 matrix, not"):
        apply(n.steady_motion, np.zeros((9, 9), np.uint8), np.eye(3, dtype=np.float32), device="cpu")
