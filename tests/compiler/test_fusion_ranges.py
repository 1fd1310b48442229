"""Fusion tells a node the range of its operands, and nothing that it gives may depend on knowing that."""

import numpy as np
import pytest

import aclflow
from aclflow import Graph, Param
from aclflow import nodes as n
from tests.support import apply, noise, on, same


def fused_and_not(build, *arrays, device="cpu"):
    fused, plain = (apply(build, *arrays, device=device, fuse=fuse) for fuse in (True, False))
    same(fused, plain)
    return fused


@pytest.mark.parametrize("level", [100, 255])
def test_a_kernel_of_whole_pixels_gives_one_channel_even_if_it_is_constant(level):
    @aclflow.kernel
    def is_red(pixel):
        r, _, _ = pixel
        return r > level

    result = fused_and_not(lambda s: is_red(n.bitwise_and(s, 15)), noise((4, 5, 3)))
    same(result, np.zeros((4, 5), np.uint8))


def test_a_kernels_type_counts_the_branches_that_are_never_taken():
    mask_or_number = aclflow.kernel(lambda p: 7 if p > 100 else p > 3)
    image = noise((4, 5))
    same(fused_and_not(lambda s: mask_or_number(n.bitwise_and(s, 15)), image), np.uint8(image & 15 > 3))

    whole_or_not = aclflow.kernel(lambda p, q: 0.5 if q > 100 else p)
    wide = noise((4, 5), np.int32) >> 1
    result = fused_and_not(lambda p, q: whole_or_not(p, n.bitwise_and(q, 15)), wide, image)
    same(result, wide.astype(np.float32).astype(np.int32))


def test_the_magnitude_of_widened_gradients():
    dx, dy = noise((40, 50), np.int16), noise((40, 50), np.int16, seed=1)
    dx[0, 0], dy[0, 0] = -32768, 0
    result = fused_and_not(lambda *pair: n.magnitude(*(n.cast(s, "int32") for s in pair)), dx, dy)
    same(result, np.hypot(dx, dy, dtype=float).round().astype(np.int32), 1)
    assert result[0, 0] == 32768


EDGES = [
    -(2**40),
    -(2**31),
    -1_500_000_001,
    -1,
    0,
    1,
    2**24,
    2**24 + 1,
    1_500_000_001,
    2**31 - 1,
    2**31,
    2**40,
]


def edges(dtype):
    limits = np.finfo(dtype) if dtype == "float32" else np.iinfo(dtype)
    return np.unique(np.clip(EDGES, float(limits.min), float(limits.max)).astype(dtype))


@on("cpu", "cl")
@pytest.mark.parametrize("dtype", ["int32", "uint32"])
def test_levels_meet_32_bit_pixels_exactly(device, dtype):
    """Each kind of level has a result of its own, so that all are one kernel."""
    image, s, param = edges(dtype)[None], n.input("image"), Param(0)
    kinds = "int32", "uint32", "float32"
    levels = {kind: n.input(kind) for kind in kinds} | {"param": param}
    graph = Graph(
        **{f"above {kind}": n.threshold(s, level) for kind, level in levels.items()},
        **{f"at {kind}": n.in_range(s, level, level) for kind, level in levels.items()},
    )
    with graph.run(device, strict=True) as run:
        for number, edge in enumerate(EDGES):
            run.set({param: edge})
            given = {kind: edges(kind)[[number % len(edges(kind))]] for kind in kinds}
            frame = run.submit(image=image, **given)
            for kind, level in {**given, "param": np.array(edge)}.items():
                same(frame[f"above {kind}"], (image > float(level.item())) * np.uint8(255))
                same(frame[f"at {kind}"], (image == float(level.item())) * np.uint8(255))
