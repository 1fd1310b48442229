import cv2
import numpy as np
from case import Case, gray, rgb

from aclflow import nodes as n

SQUARE = np.ones((3, 3), np.uint8)
ELLIPSE = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (15, 15))
BELL = cv2.getGaussianKernel(9, 1.7, cv2.CV_32F)


def median(size, inputs=gray, suffix=""):
    return Case(
        f"median {size}{suffix}",
        inputs,
        lambda s: n.median(s, size),
        lambda image, out: cv2.medianBlur(image, size, out),
    )


def morphology(name, ours, theirs, footprint):
    return Case(
        name, gray, lambda s: ours(s, footprint=footprint), lambda image, out: theirs(image, footprint, out)
    )


def convolve(name, weights, tolerance=0):
    weights = np.float32(weights)
    return Case(
        f"convolve {name}",
        gray,
        lambda s: n.convolve(s, weights),
        lambda image, out: cv2.filter2D(image, -1, weights, out),
        tolerance,
    )


def random_weights(size):
    weights = np.random.default_rng(0).random((size, size))
    return weights / weights.sum()


def peaks(image, out):
    """Cheaper than the node, in that it keeps every one of equal neighbours."""
    greatest = cv2.dilate(image, SQUARE, out)
    return cv2.bitwise_and(image, cv2.compare(image, greatest, cv2.CMP_EQ, greatest), greatest)


def among_peaks(ours, theirs):
    assert ours.any()
    assert (ours == theirs)[ours != 0].all()


CASES = [
    Case("gaussian 5", gray, n.gaussian, lambda image, out: cv2.GaussianBlur(image, (5, 5), 0, dst=out)),
    Case("gaussian 5, RGB", rgb, n.gaussian, lambda image, out: cv2.GaussianBlur(image, (5, 5), 0, dst=out)),
    Case("box 3", gray, n.box, lambda image, out: cv2.blur(image, (3, 3), out)),
    Case("box 15", gray, lambda s: n.box(s, 15), lambda image, out: cv2.blur(image, (15, 15), out)),
    Case("erode 3", gray, n.erode, lambda image, out: cv2.erode(image, SQUARE, out)),
    Case("dilate 3", gray, n.dilate, lambda image, out: cv2.dilate(image, SQUARE, out)),
    morphology("erode 15", n.erode, cv2.erode, np.ones((15, 15), np.uint8)),
    morphology("dilate 15, ellipse", n.dilate, cv2.dilate, ELLIPSE),
    *map(median, (3, 5, 7, 15, 51)),
    median(3, rgb, ", RGB"),
    Case("suppress_non_maxima", gray, n.suppress_non_maxima, peaks, agree=among_peaks),
    convolve("3, whole", [[0, -1, 0], [-1, 5, -1], [0, -1, 0]]),
    convolve("5", random_weights(5), 1),
    convolve("9", random_weights(9), 1),
    convolve("21", random_weights(21), 1),
    Case(
        "convolve 9, separable",
        gray,
        lambda s: n.convolve(s, BELL @ BELL.T),
        lambda image, out: cv2.sepFilter2D(image, -1, BELL, BELL, out),
        1,
    ),
]
