import cv2
import numpy as np
from case import Case, gray, picture, rgb, two_grays

from aclflow import nodes as n

GAMMA = np.rint(255 * np.linspace(0, 1, 256) ** 0.45).astype(np.uint8)
DEEP_GAMMA = np.rint(65535 * np.linspace(0, 1, 65536) ** 0.45).astype(np.uint16)
LOW, HIGH = (20, 40, 60), (120, 200, 250)


def deep(width, height):
    return [picture(width, height) * np.uint16(257)]


def between_two(node, peer):
    return Case(node.__name__, two_grays, node, lambda a, b, out: peer(a, b, dst=out))


def accumulating(node, peer, *arguments):
    """OpenCV only updates its total. A whole result would be a copy besides, so ours hands over a corner.

    OpenCV's first call makes the total, from zero or, for an average, from the image.
    """

    def step(image, out):
        if out is None:
            return cv2.multiply(image, image if peer is cv2.accumulateSquare else 1, dtype=cv2.CV_32F)
        return peer(image, out, *arguments)

    def agree(ours, theirs):
        np.testing.assert_array_equal(ours, theirs[:1, :256])

    return Case(node.__name__, gray, lambda s: n.crop(node(s), width=256, height=1), step, agree=agree)


CASES = [
    between_two(n.add, cv2.add),
    between_two(n.subtract, cv2.subtract),
    between_two(n.absdiff, cv2.absdiff),
    between_two(n.multiply, cv2.multiply),
    between_two(n.bitwise_and, cv2.bitwise_and),
    between_two(n.bitwise_or, cv2.bitwise_or),
    between_two(n.bitwise_xor, cv2.bitwise_xor),
    Case("bitwise_not", gray, n.bitwise_not, lambda image, out: cv2.bitwise_not(image, dst=out)),
    Case(
        "add a number, RGB",
        rgb,
        lambda s: n.add(s, 40),
        lambda image, out: cv2.add(image, (40, 40, 40, 0), dst=out),
    ),
    Case(
        "multiply, scaled",
        two_grays,
        lambda a, b: n.multiply(a, b, scale=1 / 255),
        lambda a, b, out: cv2.multiply(a, b, dst=out, scale=1 / 255),
        tolerance=1,
    ),
    Case(
        "add_weighted",
        two_grays,
        lambda a, b: n.add_weighted(a, b, alpha=0.3),
        lambda a, b, out: cv2.addWeighted(a, 0.3, b, 0.7, 0, dst=out),
        tolerance=1,
    ),
    Case(
        "threshold",
        gray,
        lambda s: n.threshold(s, 100),
        lambda image, out: cv2.threshold(image, 100, 255, cv2.THRESH_BINARY, dst=out)[1],
    ),
    Case(
        "in_range, RGB",
        rgb,
        lambda s: n.in_range(s, LOW, HIGH),
        lambda image, out: cv2.inRange(image, LOW, HIGH, dst=out),
    ),
    Case("lookup", gray, lambda s: n.lookup(s, GAMMA), lambda image, out: cv2.LUT(image, GAMMA, dst=out)),
    Case(
        "lookup, 16 bits",
        deep,
        lambda s: n.lookup(s, DEEP_GAMMA),
        lambda image, out: cv2.LUT(image, DEEP_GAMMA, dst=out),
        umat=False,
    ),
    Case(
        "cast, scaled to uint8",
        deep,
        lambda s: n.cast(s, "uint8", scale=1 / 257),
        lambda image, out: cv2.convertScaleAbs(image, dst=out, alpha=1 / 257),
    ),
    Case(
        "to_tensor",
        rgb,
        lambda s: n.to_tensor(s, std=255),
        lambda image, out: cv2.dnn.blobFromImage(image, 1 / 255),
        tolerance=1e-6,
        umat=False,
    ),
    accumulating(n.accumulate, cv2.accumulate),
    accumulating(n.accumulate_squared, cv2.accumulateSquare),
    accumulating(n.running_average, cv2.accumulateWeighted, 0.05),
]
