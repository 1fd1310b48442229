from functools import cache

import cv2
import numpy as np
from case import Case, gray, rgb

from aclflow import nodes as n

HAS_HOG = hasattr(cv2, "HOGDescriptor")  # only in the contrib build of OpenCV 5
WEIGHTS = np.random.default_rng(0).normal(0, 0.05, 3781).astype(np.float32)
if HAS_HOG:
    WEIGHTS = cv2.HOGDescriptor.getDefaultPeopleDetector()


@cache
def people():
    hog = cv2.HOGDescriptor()
    hog.setSVMDetector(WEIGHTS)
    return hog


@cache
def each_block():
    """With a window of one block, OpenCV computes every block once."""
    return cv2.HOGDescriptor((16, 16), (16, 16), (8, 8), (8, 8), 9, _gammaCorrection=True)


def same_magnitudes(ours, theirs):
    np.testing.assert_allclose(ours[0], theirs[0].sum(2), atol=1e-4)


def same_blocks(ours, theirs):
    np.testing.assert_allclose(ours.ravel(), theirs.ravel(), atol=0.002)


def found_by_opencv(ours, theirs):
    scores = np.ravel(theirs[1])
    assert len(ours) <= len(scores)
    assert abs(ours["score"].max(initial=0) - scores.max(initial=0)) < 0.005


def case(name, inputs, graph, opencv, agree, **options):
    return Case(name, inputs, graph, opencv if HAS_HOG else None, agree=agree, **options)


def gradient(image, out):
    return people().computeGradient(image, *(out or (None, None)))


def all_scales(image, out):
    return people().detectMultiScale(image, winStride=(8, 8), groupThreshold=0)


CASES = [
    case("hog_gradient", gray, n.hog_gradient, gradient, same_magnitudes, umat=False),
    case("hog_gradient, RGB", rgb, n.hog_gradient, gradient, same_magnitudes, umat=False),
    case(
        "hog_descriptor", gray, n.hog_descriptor, lambda image, out: each_block().compute(image), same_blocks
    ),
    case(
        "hog_detect, one scale",
        gray,
        lambda s: n.hog_detect(s, WEIGHTS, levels=1),
        lambda image, out: people().detect(image),
        found_by_opencv,
    ),
    case("hog_detect, all scales", gray, lambda s: n.hog_detect(s, WEIGHTS), all_scales, found_by_opencv),
    case(
        "hog_detect, all scales, BGR",
        rgb,
        lambda s: n.hog_detect(s, WEIGHTS),
        all_scales,
        found_by_opencv,
        format="bgr",
    ),
]
