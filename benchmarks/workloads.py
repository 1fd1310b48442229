"""The whole-stream workloads, each as an aclflow graph and as the OpenCV loop that an expert would write."""

from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np

import aclflow
from aclflow import nodes as n

LEVEL = 100
TENSOR_WIDTH, TENSOR_HEIGHT = 640, 384
KEY = (0, 60, 40), (110, 255, 255)  # hue, saturation and value
INK = 8  # how much darker than the paper round it


@dataclass(frozen=True)
class Workload:
    """`opencv` takes one input, allocates every output once, and gives the function for a frame."""

    format: str
    graph: Callable
    opencv: Callable
    tolerance: float = 0


def edges(frames):
    return n.threshold(n.magnitude(*n.sobel(n.gaussian(frames, size=5)), norm="l1"), LEVEL)


def opencv_edges(example):
    blurred, sum_ = np.empty_like(example), np.empty_like(example)
    dx, dy = np.empty(example.shape, np.int16), np.empty(example.shape, np.int16)
    size_x, size_y, mask = (np.empty_like(example) for _ in range(3))

    def step(image):
        cv2.GaussianBlur(image, (5, 5), 0, dst=blurred)
        cv2.spatialGradient(blurred, dx, dy)  # both Sobel filters in one pass
        # Saturating at 255 cannot change a comparison with a level below it.
        cv2.add(cv2.convertScaleAbs(dx, size_x), cv2.convertScaleAbs(dy, size_y), sum_)
        return cv2.threshold(sum_, LEVEL, 255, cv2.THRESH_BINARY, mask)[1]

    return step


def prepare(frames):
    return n.to_tensor(n.resize(n.convert(frames, "rgb"), width=TENSOR_WIDTH, height=TENSOR_HEIGHT), std=255)


def opencv_prepare(example):
    rgb = np.empty((example.shape[0] * 2 // 3, example.shape[1], 3), np.uint8)
    small = np.empty((TENSOR_HEIGHT, TENSOR_WIDTH, 3), np.uint8)
    planes = np.empty((3, TENSOR_HEIGHT, TENSOR_WIDTH), np.uint8)
    tensor = np.empty((1, *planes.shape), np.float32)

    def step(image):
        cv2.cvtColor(image, cv2.COLOR_YUV2RGB_NV12, rgb)
        cv2.split(cv2.resize(rgb, (TENSOR_WIDTH, TENSOR_HEIGHT), small), list(planes))
        np.multiply(planes, np.float32(1 / 255), out=tensor[0])
        return tensor

    return step


def opencv_histogram(example):
    counts = np.empty(256, np.float32)
    return lambda image: cv2.calcHist([image], [0], None, [256], [0, 256], counts).ravel()


def sharpen(frames):
    return n.add_weighted(frames, n.gaussian(frames, size=5), alpha=1.5, beta=-0.5)


def opencv_sharpen(example):
    blurred, sharp = np.empty_like(example), np.empty_like(example)
    return lambda image: cv2.addWeighted(
        image, 1.5, cv2.GaussianBlur(image, (5, 5), 0, blurred), -0.5, 0, sharp
    )


def colour_key(frames):
    return n.dilate(n.erode(n.in_range(n.convert(frames, "hsv"), *KEY), size=3), size=7)


def opencv_colour_key(example):
    hsv, small, large = np.empty_like(example), np.ones((3, 3), np.uint8), np.ones((7, 7), np.uint8)
    keyed, thinned, mask = (np.empty(example.shape[:2], np.uint8) for _ in range(3))

    def step(image):
        cv2.inRange(cv2.cvtColor(image, cv2.COLOR_RGB2HSV, hsv), *KEY, keyed)
        return cv2.dilate(cv2.erode(keyed, small, thinned), large, mask)

    return step


def document(frames):
    clean = n.median(n.convert(frames, "gray"), size=3)
    return n.threshold(n.subtract(n.box(clean, size=15), clean), INK)


def opencv_document(example):
    gray, clean, paper, ink = (np.empty(example.shape[:2], np.uint8) for _ in range(4))

    def step(image):
        cv2.medianBlur(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY, gray), 3, clean)
        cv2.subtract(cv2.blur(clean, (15, 15), paper), clean, paper)
        return cv2.threshold(paper, INK, 255, cv2.THRESH_BINARY, ink)[1]

    return step


WORKLOADS = {
    "edges": Workload("gray", edges, opencv_edges),
    "prepare": Workload("nv12", prepare, opencv_prepare, 1e-6),
    "histogram": Workload("gray", n.histogram, opencv_histogram),
    "sharpen": Workload("rgb", sharpen, opencv_sharpen),
    "colour_key": Workload("rgb", colour_key, opencv_colour_key),
    "document": Workload("rgb", document, opencv_document),
}


def pictures(format, width, height, count=8):
    """Frames of the generated street, with some noise so that no two are alike."""
    scene = n.every(n.pattern(width=width, height=height, count=10 * count), 10)
    with aclflow.Graph(picture=n.convert(scene, format)).run("cpu") as run:
        clean = [frame["picture"] for frame in run if frame["picture"] is not None]
    random = np.random.default_rng(0)
    return [cv2.add(each, random.integers(0, 12, each.shape, np.uint8)) for each in clean]


def pinned(arrays, device):
    copies = [aclflow.empty(array.shape, array.dtype, device=device) for array in arrays]
    for copy, array in zip(copies, arrays, strict=True):
        copy[:] = array
    return copies
