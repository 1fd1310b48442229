"""Convolutions and matrix products, against SciPy and NumPy."""

from dataclasses import replace

import numpy as np
import pytest

from aclflow import Graph, GraphError
from aclflow import nodes as n
from aclflow.compiler.choices import Chooser
from aclflow.compiler.network.work import StepWork, flat_spec
from aclflow.devices import catalog
from aclflow.ir.network import Placed, Symbol, constant
from aclflow.ir.tensor import Storage
from aclflow.layers import convolution, gemm
from aclflow.nodes import nn
from tests.support import apply, finish, finish_in_batches, noise, rotation, same
from tests.support.environment import require
from tests.support.products import close, normal, reference


@pytest.fixture(autouse=True)
def one_tile(monkeypatch):
    """Each tile is a kernel to compile, so only the test of tiles uses them all."""
    monkeypatch.setattr(gemm, "_TILES", TILES[-1:])


TILES = gemm._TILES
CONVOLUTIONS = [
    ((2, 5, 9, 37), (7, 5, 3, 3), {"padding": 1}),
    (
        (1, 6, 11, 9),
        (10, 3, 3, 2),
        {"stride": (3, 2), "padding": (0, 3, 2, 1), "dilation": (2, 1), "groups": 2},
    ),
    ((2, 150, 5, 7), (6, 75, 1, 1), {"groups": 2}),
    ((1, 3, 5, 7), (4, 3, 1, 1), {"stride": 2, "padding": 1, "dilation": 2}),
    ((1, 4, 29, 43), (8, 1, 3, 3), {"stride": 2, "padding": 1, "groups": 4}),
    ((2, 3, 40), (5, 3, 9), {"padding": (4, 0), "dilation": 3}),
    ((1, 2, 5, 6, 7), (3, 2, 2, 3, 2), {"stride": (2, 1, 1), "padding": (1, 0, 1)}),
]
TRANSPOSED = [
    ((2, 4, 5, 19), (4, 3, 3, 3), {"stride": 2, "padding": 1, "output_padding": 1}),
    (
        (1, 6, 4, 5),
        (6, 2, 2, 3),
        {"stride": (3, 2), "padding": (0, 3, 1, 0), "dilation": (1, 3), "groups": 3},
    ),
    ((1, 3, 40), (3, 2, 4), {"padding": 5}),
    ((1, 3, 4, 4), (3, 5, 1, 1), {}),
    ((1, 2, 2, 3, 4), (2, 2, 2, 2, 2), {"stride": 2}),
]


@pytest.mark.parametrize("method", ["direct", "gemm"])
def test_convolutions_match_scipy(device, method):
    for x_shape, w_shape, window in CONVOLUTIONS:
        x, w = normal(*x_shape), normal(*w_shape, seed=1)
        fixed, streamed = apply(
            lambda s, t, w=w, window=window: [nn.convolution(s, e, method=method, **window) for e in (w, t)],
            x,
            w,
            device=device,
        )
        close(fixed, expected := reference(x, w, **window))
        close(streamed, expected)


@pytest.mark.parametrize("method", ["direct", "gemm"])
def test_transposed_convolutions_match_scipy(device, method):
    for x_shape, w_shape, window in TRANSPOSED:
        x, w = normal(*x_shape), normal(*w_shape, seed=1)
        fixed, streamed = apply(
            lambda s, t, w=w, window=window: [
                nn.transposed_convolution(s, e, method=method, **window) for e in (w, t)
            ],
            x,
            w,
            device=device,
        )
        close(fixed, expected := reference(x, w, transposed=True, **window))
        close(streamed, expected)


def test_winograd_matches_scipy(driver):
    for shape, padding in [((2, 40, 9, 14), 1), ((1, 40, 3, 3), 0), ((1, 40, 8, 5), (0, 3, 2, 1))]:
        x, w = normal(*shape), normal(21, 40, 3, 3)
        result = apply(
            lambda s, w=w, p=padding: nn.convolution(s, w, padding=p, method="winograd"), x, device=driver
        )
        close(result, reference(x, w, padding=padding))


def test_matmul_broadcasts_as_numpy_does(device):
    shapes = [
        ((7,), (7,)),
        ((5, 7), (7,)),
        ((7,), (2, 7, 3)),
        ((2, 1, 4, 5), (3, 5, 6)),
        ((2, 3, 9), (9, 20)),
    ]
    for a_shape, b_shape in [*shapes, ((35, 140), (2, 140, 18))]:
        a, b = normal(*a_shape), normal(*b_shape, seed=1)
        build = lambda s, t, a=a, b=b: [nn.matmul(s, t), nn.matmul(a, t), nn.matmul(s, b)]  # noqa: E731
        for result in apply(build, a, b, device=device):
            close(np.asarray(result, np.float32), np.asarray(a.astype(float) @ b))


def test_the_tiles_of_a_gpu(monkeypatch):
    """An emulator compiles slowly, so it gets a quarter of the tiles, in rotation."""
    x, w = normal(1, 15, 9, 16), normal(70, 15, 3, 3)
    for tile in TILES if catalog.resolve(require("gles")).is_gpu else rotation.share(TILES, 4):
        monkeypatch.setattr(gemm, "_TILES", [tile])
        result = apply(lambda s: nn.convolution(s, w, padding=1, method="gemm"), x, device="gles")
        close(result, reference(x, w, padding=1))


def test_tiles_are_valid_opencl():
    """They are compiled but not run, since PoCL takes minutes to make a CPU's loops of them."""
    backend, x = catalog.resolve(require("cl")), Symbol((1, 5, 9, 7), np.dtype(np.float32))
    y = convolution.convolution(x, constant(normal(18, 5, 3, 3)), method="gemm")
    target = replace(backend.target, schedule="tiles")
    work = StepWork(
        y.step,
        lambda each: (Storage(flat_spec(1, each.dtype)), Placed(each, 0, 0)),
        target,
        1,
        Chooser(),
        False,
    )
    [(dispatch, program)] = backend.configure(work.routine()).compiled
    assert dispatch.entry == program.built.kernel_names == "multiply_tiles"


@pytest.mark.parametrize("setting", [4, 7, 8])
def test_depthwise_kernels(setting, monkeypatch):
    every = convolution.candidates
    monkeypatch.setattr(
        convolution, "candidates", lambda *a: [c for c in every(*a) if c.setting == setting] or every(*a)
    )
    for channels, window in [
        (1, {"padding": 1}),
        (2, {"padding": (2, 0, 1, 3), "dilation": (1, 2), "stride": (1, 3)}),
    ]:
        x, w = normal(2, 3 * channels, 15, 19), normal(6, channels, 3, 3)
        build = lambda s, w=w, window=window: nn.convolution(s, w, groups=3, method="direct", **window)  # noqa: E731
        close(
            apply(build, x, device=require("cl" if setting == 8 else "gles")),
            reference(x, w, groups=3, **window),
        )


def test_long_sums_are_whole(driver):
    a, b = np.ones((1, 300_000), np.float32), np.ones((300_000, 1), np.float32)
    assert apply(nn.matmul, a, b, device=driver) == 300_000


@pytest.mark.parametrize("method", ["gemm", "winograd"])
def test_a_residual_block_is_fused_and_batched(device, method):
    w, bias, dense = normal(6, 6, 3, 3), normal(6), normal(5, 6 * 7 * 9)
    scale, shift, mean, variance = (
        normal(6, seed=1),
        normal(6, seed=2),
        normal(6, seed=3),
        normal(6, seed=4) ** 2 + 1,
    )
    arrays = [normal(1, 6, 7, 9, seed=seed) for seed in range(24)]
    s = n.frames(arrays)
    y = nn.batch_norm(
        nn.convolution(s, w, bias, padding="same", method=method), mean, variance, scale, shift, epsilon=0.5
    )
    graph = Graph(y=nn.fully_connected(nn.relu(nn.add(y, s)), dense))
    frames, _, plan = finish_in_batches(graph, device, depth=12, strict=True)
    for frame, x in zip(frames, arrays, strict=True):
        sums = np.moveaxis(reference(x, w, padding=1), 1, -1) + bias
        normalized = np.moveaxis((sums - mean) / np.sqrt(variance + 0.5) * scale + shift, -1, 1)
        close(frame["y"], np.maximum(normalized + x, 0).reshape(1, -1) @ dense.T)
    assert "convolution+add+add+relu: " in plan
    assert "planned for batches of 1, " in plan


def test_scales_fold_into_every_kind_of_weights():
    x, w, by_filter = normal(2, 4, 5, 6), normal(4, 3, 2, 2), normal(6, 1, 1)
    matrix, by_column, across = normal(6, 3), normal(3), normal(5, 1)
    s = n.frames([x])
    graph = Graph(
        spread=nn.divide(nn.subtract(nn.transposed_convolution(s, w, groups=2), by_filter), by_filter + 9),
        product=nn.multiply(by_column, nn.matmul(s, matrix)),
        dense=nn.multiply(nn.fully_connected(s, matrix.T, by_column), by_column),
        unfolded=nn.multiply(nn.subtract(by_column, nn.matmul(s, matrix)), across),
    )
    [frame], _, plan = finish(graph)
    close(frame["spread"], (reference(x, w, groups=2, transposed=True) - by_filter) / (by_filter + 9))
    close(frame["product"], x @ matrix * by_column)
    close(frame["dense"], (x @ matrix + by_column) * by_column)
    close(frame["unfolded"], (by_column - x @ matrix) * across)
    assert (plan.count("+add: 1 launch"), plan.count("matmul+subtract+multiply: 1 launch")) == (3, 1)


def test_float16_is_summed_in_float32(device):
    x, w = np.abs(normal(1, 600, 4, 5, dtype=np.float16)), np.abs(normal(5, 600, 3, 3, dtype=np.float16))
    result = apply(lambda s: nn.convolution(s, w.astype(float), method="gemm"), x, device=device)
    close(result, reference(x, w), 1e-3, np.float16)


def test_8_bit_sums_are_exact(device):
    a, b = noise((3, 3000)) | 128, noise((3000, 5), np.int8) | -128
    same(apply(lambda s: nn.matmul(s, b), a, device=device), a.astype(np.int32) @ b)


def test_quantized_convolution(device):
    x, w, bias = noise((1, 8, 9, 10)), noise((4, 8, 3, 3), np.int8), [900, -7000, 0, 3]
    scales, zeros = 2.0 ** -np.arange(6, 10), np.array([3, -2, 0, 1])
    result = apply(
        lambda s: nn.quantized_convolution(
            s, w, bias, scales=(0.5, scales, 2), zero_points=(120, zeros, 101), padding=1
        ),
        x,
        device=device,
    )
    sums = np.moveaxis(reference(x - 120.0, w - zeros.reshape(4, 1, 1, 1), padding=1), 1, -1) + bias
    same(result, np.moveaxis(np.clip(np.rint(sums * scales / 4) + 101, 0, 255), -1, 1).astype(np.uint8))
    assert {0, 255} < set(result.flat)


def test_same_padding_scales_each_side_by_the_stride():
    x, w = normal(1, 2, 7, 8), normal(2, 2, 4, 1)
    smaller, larger = apply(
        lambda s: [
            each(s, w, stride=2, padding="same") for each in (nn.convolution, nn.transposed_convolution)
        ],
        x,
        device="cpu",
    )
    close(smaller, reference(x, w, stride=2, padding=(1, 0, 2, 0)))
    close(larger, reference(x, w, stride=2, padding=(1, 0), output_padding=(0, 1), transposed=True))
    assert (smaller.shape, larger.shape) == ((1, 2, 4, 4), (1, 2, 14, 16))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda s: nn.convolution(s, normal(4, 2, 3, 3)), "take 2 channels, but the input .* has 3"),
        (lambda s: nn.convolution(s, normal(4, 3, 3)), "3, 4 or 5 axes"),
        (lambda s: nn.convolution(s, normal(4, 3, 9, 9)), "too small for a window"),
        (lambda s: nn.convolution(s, normal(4, 1, 3, 3), groups=3), "cannot be split into 3 groups"),
        (lambda s: nn.convolution(s, normal(4, 3, 3, 3), normal(3)), r"bias must have shape \(4,\)"),
        (lambda s: nn.convolution(s, normal(4, 3, 3, 3), stride=0), "stride=0 is not valid"),
        (lambda s: nn.convolution(s, normal(4, 3, 3, 3), padding=(1, 2, 3)), "use one number or 2"),
        (lambda s: nn.convolution(s, normal(4, 3, 3, 3), method="fft"), "'winograd'"),
        (lambda s: nn.convolution(s, normal(4, 3, 1, 1), method="winograd"), "needs constant float weights"),
        (lambda s: nn.convolution(s, normal(4, 3, 17, 17), padding=8, method="gemm"), "at most 30"),
        (lambda s: nn.quantized_convolution(s, normal(4, 3, 1, 1), scales=(1, 1, 1)), "uint8 or int8"),
        (lambda s: nn.quantized_convolution(s, normal(4, 3, 1, 1), scales=(1, 0, 1)), "above 0"),
        (lambda s: nn.fully_connected(s, normal(4, 7)), "take 7 inputs"),
        (lambda s: nn.matmul(s, normal(7, 2)), "cannot multiply shapes"),
        (lambda s: nn.matmul(s, normal(2, 8, 2)), "do not broadcast"),
    ],
)
def test_mistakes_are_explained(build, message):
    with pytest.raises(GraphError, match=message):
        apply(build, normal(1, 3, 8, 8), device="cpu")
