import cv2
import numpy as np
from case import Case, gray, picture

from aclflow import KEYPOINT
from aclflow import nodes as n

POINTS = 1000
FAST = cv2.FastFeatureDetector_create(20)


def places(points):
    return np.stack([points["x"], points["y"]], axis=1)


def same_places(ours, theirs):
    ours, theirs = ({*map(tuple, each.reshape(-1, 2).tolist())} for each in (places(ours), theirs))
    assert len(ours ^ theirs) <= len(theirs) // 100


def harris(image, out):
    return cv2.goodFeaturesToTrack(image, POINTS, 0.01, 5, useHarrisDetector=True)


def shifted_pair(width, height):
    before = picture(width, height)
    after = cv2.warpAffine(before, np.array([[1, 0, 3.4], [0, 1, -2.2]]), (width, height))
    points = np.zeros(POINTS, KEYPOINT)
    points["x"], points["y"] = cv2.goodFeaturesToTrack(before, POINTS, 1e-4, 5).reshape(-1, 2).T
    return [before, after, points]


def lucas_kanade(before, after, points, out):
    return cv2.calcOpticalFlowPyrLK(before, after, places(points), None)[0]


def same_tracks(ours, theirs):
    assert np.quantile(np.abs(places(ours) - theirs), 0.99) < 0.02


def matches(width, height):
    """Tracks of which a third are wrong."""
    before, after, starts = shifted_pair(width, height)
    ends = starts.copy()
    ends["x"], ends["y"] = lucas_kanade(before, after, starts, None).T
    ends["x"][::3] += np.random.default_rng(0).uniform(5, 50, len(ends[::3]))
    ends["tracking_status"] = 1
    return [starts, ends]


CASES = [
    Case(
        "fast_corners",
        gray,
        lambda s: n.fast_corners(s, 20, capacity=1 << 16),
        lambda image, out: FAST.detect(image),
        agree=lambda ours, theirs: same_places(ours, cv2.KeyPoint_convert(theirs)),
    ),
    Case("harris_corners", gray, lambda s: n.harris_corners(s, capacity=POINTS), harris, agree=same_places),
    Case("optical_flow", shifted_pair, n.optical_flow, lucas_kanade, agree=same_tracks, umat=False),
    Case(
        "estimate_motion",
        matches,
        n.estimate_motion,
        lambda starts, ends, out: cv2.estimateAffinePartial2D(places(starts), places(ends))[0],
        tolerance=0.1,
        umat=False,
    ),
    Case(
        "steady_motion", lambda *size: [picture(*size), np.eye(2, 3, dtype=np.float32)], n.steady_motion, None
    ),
]
