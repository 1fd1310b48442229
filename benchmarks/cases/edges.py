import cv2
import numpy as np
from case import Case, gray, picture

from aclflow import nodes as n


def both(derive):
    """`derive(image, order_x, order_y, dst)` along each axis."""

    def run(image, out):
        dx, dy = out or (None, None)
        return derive(image, 1, 0, dx), derive(image, 0, 1, dy)

    return run


def sobel(size, depth=cv2.CV_16S):
    return both(lambda image, x, y, dst: cv2.Sobel(image, depth, x, y, dst, ksize=size))


def float_gradients(width, height):
    return sobel(3, cv2.CV_32F)(picture(width, height), None)


def canny(name, low, high, size=3, norm="l1"):
    return Case(
        name,
        gray,
        lambda s: n.canny(s, low, high, size=size, norm=norm),
        lambda image, out: cv2.Canny(image, low, high, out, size, norm == "l2"),
    )


def same_direction(ours, theirs):
    assert np.abs(np.sin((ours - theirs) / 2)).max() < 1e-3


def bright_patches(width, height):
    return [cv2.compare(cv2.blur(picture(width, height), (5, 5)), 150, cv2.CMP_GT)]


def components(mask, out):
    return cv2.connectedComponentsWithStats(mask, labels=out and out[1], connectivity=8)


def same_regions(ours, theirs):
    fields = ours[["x", "y", "width", "height", "score"]]
    assert sorted(fields.tolist()) == sorted(map(tuple, theirs[2][1:].tolist()))


CASES = [
    Case("sobel 3", gray, n.sobel, lambda image, out: cv2.spatialGradient(image, *(out or ()))),
    Case("sobel 5", gray, lambda s: n.sobel(s, 5), sobel(5)),
    Case("sobel 7", gray, lambda s: n.sobel(s, 7), sobel(7, cv2.CV_32F)),
    Case("scharr", gray, n.scharr, both(lambda image, x, y, dst: cv2.Scharr(image, cv2.CV_16S, x, y, dst))),
    Case("derivative", gray, n.derivative, sobel(1)),
    Case("magnitude", float_gradients, n.magnitude, lambda dx, dy, out: cv2.magnitude(dx, dy, out), 1e-2),
    Case("phase", float_gradients, n.phase, lambda dx, dy, out: cv2.phase(dx, dy, out), agree=same_direction),
    canny("canny", 50, 150),
    canny("canny, low levels", 10, 60),
    canny("canny 5, L2", 400, 1200, 5, "l2"),
    Case("blobs", bright_patches, lambda s: n.blobs(s, capacity=16384), components, agree=same_regions),
]
