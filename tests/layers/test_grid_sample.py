"""Sampling at computed coordinates, beside ONNX Runtime."""

import itertools

import numpy as np
import pytest

from aclflow import Graph, GraphError
from aclflow import nodes as n
from tests.support import apply, finish_in_batches, on, same
from tests.support.onnx_support import by_operator, saved

RANDOM = np.random.default_rng(5)


def floats(*shape, reach=1):
    return RANDOM.uniform(-reach, reach, shape).astype(np.float32)


@on("cpu")
@pytest.mark.parametrize("sides", [(5, 7), (1, 4), (3, 4, 5)])
def test_every_mode_agrees_with_onnx_runtime(sides, device):
    x, grid = floats(2, 5, *sides), floats(2, *[6] * len(sides), len(sides), reach=3.5)
    modes = ("linear", "nearest", "cubic")[: 5 - len(sides)]  # ONNX Runtime has no cubic volumes
    ways = list(itertools.product(modes, ("zeros", "border", "reflection"), (0, 1)))
    results = apply(
        lambda *two: [n.nn.grid_sample(*two, mode=m, padding=p, align_corners=a) for m, p, a in ways],
        *(x, grid),
        device=device,
    )
    for (mode, padding, aligned), result in zip(ways, results, strict=True):
        [expected] = by_operator(
            "GridSample", x, grid, mode=mode, padding_mode=padding, align_corners=aligned
        )
        same(result, expected, 1e-5)


def test_far_points_are_zero_even_beside_an_infinity(device):
    x = np.full((1, 1, 2, 2), np.inf, np.float32)
    grid = np.float32([[[[np.nan, 0], [np.inf, 0], [0, -1e30], [3, 3]]]])
    same(apply(n.nn.grid_sample, x, grid, device=device), np.zeros((1, 1, 1, 4), np.float32))


@pytest.mark.parametrize("float16", [False, True])
def test_deformable_attention_in_batches(float16, device, tmp_path):
    model = """m (float[4, 18, 10, 12] x, float[4, 30, 4, 2] grid) => (float[4, 18, 30, 4] y) {
        y = GridSample(x, grid)
    }"""
    frames, grid = [floats(4, 18, 10, 12) for _ in range(5)], floats(4, 30, 4, 2, reach=1.2)
    outputs = n.onnx(saved(model, tmp_path), n.frames(frames), grid, float16=float16)
    results, *_ = finish_in_batches(Graph(**outputs), device, strict=True)
    for x, result in zip(frames, results, strict=True):
        same(result["y"], by_operator("GridSample", x, grid)[0], 2e-3 if float16 else 1e-5)


def test_a_wrong_grid_is_explained():
    with pytest.raises(GraphError, match=r"must be floats of shape \(1, height, width, 2\)"):
        apply(n.nn.grid_sample, floats(1, 2, 3, 4), floats(1, 2, 3, 4), device="cpu")
