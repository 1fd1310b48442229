import cv2
import numpy as np
import pytest

from aclflow import Graph
from aclflow import nodes as n
from tests.nodes.pointwise.test_arithmetic import saturated
from tests.support import finish, noise, same, stream


def test_running_average_agrees_with_opencv(device):
    images = [noise((37, 53), seed=seed) for seed in range(20)]
    average = images[0].astype("float32")
    for result, image in zip(
        stream(lambda s: n.running_average(s, 0.3), images, device=device), images, strict=True
    ):
        same(result, cv2.accumulateWeighted(image, average, 0.3), 1e-3)


def test_accumulators_equal_opencv_and_restart_with_the_size(device):
    images = [noise(shape, seed=i) for i, shape in enumerate([(37, 53)] * 4 + [(1, 1)] * 2)]
    s = n.frames(images)
    graph = Graph(sum=n.accumulate(s), squares=n.accumulate_squared(s), mean=n.running_average(s, 0.25))
    sums = None
    for image, frame in zip(images, finish(graph, device, strict=True)[0], strict=True):
        if sums is None or sums.shape != image.shape:
            sums, squares, mean = np.zeros(image.shape, "f4"), np.zeros(image.shape, "f4"), image.astype("f4")
        same(frame["sum"], cv2.accumulate(image, sums))
        same(frame["squares"], cv2.accumulateSquare(image, squares))
        same(frame["mean"], cv2.accumulateWeighted(image, mean, 0.25), 1e-3)


@pytest.mark.parametrize(("source", "dtype"), [("uint8", "int16"), ("uint16", "int32"), ("int16", "int16")])
def test_integer_accumulators_saturate(device, source, dtype):
    images = [noise((9, 53), source, seed) for seed in range(5)]
    s = n.frames(images)
    graph = Graph(sum=n.accumulate(s, dtype=dtype), squares=n.accumulate_squared(s, shift=1, dtype=dtype))
    sums = squares = 0
    for image, frame in zip(images, finish(graph, device, strict=True)[0], strict=True):
        wide = image.astype(int)
        sums, squares = saturated(sums + wide, dtype), saturated(squares + (wide * wide >> 1), dtype)
        same(frame["sum"], sums)
        same(frame["squares"], squares)
