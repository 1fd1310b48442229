"""OpenCV tests one point at a time against a polygon, so its side is a loop in Python."""

import cv2
import numpy as np
from case import Case

from aclflow import DETECTION
from aclflow import nodes as n

ZONE = np.float32([(50, 50), (600, 80), (300, 200), (620, 400), (40, 450)])


def boxes(width, height):
    random, found = np.random.default_rng(0), np.zeros(300, DETECTION)
    found["x"], found["y"] = (random.integers(0, side, len(found)) for side in (width, height))
    found["width"], found["height"], found["score"] = 40, 80, random.random(len(found))
    return [found]


def in_zone(found, out):
    strong = found[found["score"] >= 0.3]
    places = zip(
        (strong["x"] + strong["width"] / 2).tolist(), (strong["y"] + strong["height"]).tolist(), strict=True
    )
    return strong[[cv2.pointPolygonTest(ZONE, place, False) >= 0 for place in places]]


def equal(ours, theirs):
    assert ours.tolist() == theirs.tolist()


CASES = [
    Case(
        "filter_boxes, 300",
        boxes,
        lambda found: n.filter_boxes(found, min_score=0.3, inside=ZONE),
        in_zone,
        agree=equal,
        umat=False,
    )
]
