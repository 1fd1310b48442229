"""Helpers that many tests share."""

from unittest import mock

import cv2
import numpy as np
import pytest

from aclflow import Graph
from aclflow import nodes as n
from aclflow.runtime.stages.device import DeviceStage
from tests.support.environment import KINDS

# Sizes do not reach kernel source, so these cost few compiles: tiny, narrow, prime, and several tiles.
SIZES = [(1, 1), (3, 2), (37, 53), (70, 264)]
CV_BORDERS = {
    "reflect": cv2.BORDER_REFLECT_101,
    "replicate": cv2.BORDER_REPLICATE,
    "constant": cv2.BORDER_CONSTANT,
}


def on(*quick):
    """Runs a test on every device. It is too slow for CI, and so marked heavy, on all but those named."""
    kinds = [pytest.param(kind, marks=[] if kind in quick else pytest.mark.heavy) for kind in KINDS]
    return pytest.mark.parametrize("device", kinds, indirect=True)


def noise(shape, dtype=np.uint8, seed=0):
    random, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "f":
        return random.uniform(-100, 300, shape).astype(dtype)
    return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def apply(build, *arrays, device, format=None, **options):
    """What `build` makes of these arrays, strictly on `device`: one result, or a list for a tuple of streams."""
    names = [f"in{number}" for number in range(len(arrays))]
    built = build(*(n.input(name, format) for name in names))
    streams = built if isinstance(built, tuple | list) else [built]
    graph = Graph(**{f"out{number}": stream for number, stream in enumerate(streams)})
    frame = graph.apply(device=device, strict=True, **options, **dict(zip(names, arrays, strict=True)))
    return list(frame.values()) if streams is built else frame["out0"]


def stream(build, items, *, device="cpu", format=None, **options):
    """The result of `build` for each of `items`."""
    with Graph(result=build(n.frames(items, format))).run(device, strict=True, **options) as run:
        return [frame["result"] for frame in run]


def finish(graph, device="cpu", **options):
    """All the frames of a run, its statistics at the end, and its plan."""
    with graph.run(device, **options) as run:
        return list(run), run.stats(), run.explain()


def finish_in_batches(graph, device="cpu", **options):
    """Like `finish`, but frames wait for each size of batch, so that a short run of a network uses them."""
    with mock.patch.object(DeviceStage, "_waits_for_batches", return_value=True):
        return finish(graph, device, **options)


def device_stats(stats, device):
    [found] = [each for name, each in stats.devices.items() if name.partition(":")[0] == device]
    return found


def same(actual, expected, tolerance=0):
    expected = np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    with np.errstate(invalid="ignore"):  # NaNs must match too
        np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol=0, atol=tolerance)
