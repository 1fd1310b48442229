import cv2
import numpy as np
from case import Case, gray, picture, rgb

from aclflow import nodes as n

CLAHE = cv2.createCLAHE(3)


def binary(width, height):
    return [cv2.threshold(picture(width, height), 0, 255, cv2.THRESH_OTSU)[1]]


def masked(width, height):
    return gray(width, height) + binary(width, height)


def floats(width, height):
    return [picture(width, height).astype(np.float32) / 255]


def counts(image, mask=None, *, out):
    return cv2.calcHist([image], [0], mask, [256], [0, 256], hist=out)


def moments(image, mask=None, *, out):
    return cv2.meanStdDev(image, mask=mask)


def close(ours, theirs):
    np.testing.assert_allclose(np.ravel(ours), np.ravel(theirs), rtol=1e-5)


def same_places(ours, theirs):
    assert (*ours[:2], *(places[0].tolist() for places in ours[2:])) == theirs


CASES = [
    Case("histogram", gray, n.histogram, counts, agree=close),
    Case("histogram, masked", masked, lambda s, mask: n.histogram(s, mask=mask), counts, agree=close),
    Case("equalize", gray, n.equalize, lambda image, out: cv2.equalizeHist(image, dst=out)),
    Case("clahe", gray, lambda s: n.clahe(s, clip_limit=3), lambda image, out: CLAHE.apply(image, dst=out)),
    Case(
        "otsu_level and threshold",
        gray,
        lambda s: n.threshold(s, n.otsu_level(s)),
        lambda image, out: cv2.threshold(image, 0, 255, cv2.THRESH_OTSU, dst=out)[1],
    ),
    Case("mean_stddev", gray, n.mean_stddev, moments, agree=close),
    Case("mean_stddev, RGB", rgb, n.mean_stddev, moments, agree=close),
    Case("mean_stddev, float32", floats, n.mean_stddev, moments, agree=close),
    Case("mean_stddev, masked", masked, lambda s, mask: n.mean_stddev(s, mask=mask), moments, agree=close),
    Case("count_nonzero", binary, n.count_nonzero, lambda image, out: cv2.countNonZero(image)),
    Case("min_max", gray, n.min_max, lambda image, out: cv2.minMaxLoc(image)[:2]),
    Case("min_max, float32", floats, n.min_max, lambda image, out: cv2.minMaxLoc(image)[:2]),
    Case(
        "min_max_locations",
        gray,
        n.min_max_locations,
        lambda image, out: cv2.minMaxLoc(image),
        agree=same_places,
    ),
    Case(
        "integral",
        gray,
        n.integral,
        lambda image, out: cv2.integral(image, sum=out, sdepth=cv2.CV_32S),
        agree=lambda ours, theirs: np.testing.assert_array_equal(ours.view(np.int32), theirs[1:, 1:]),
    ),
]
