"""Transposed convolutions as phases, and the other variants of a convolution, against SciPy and NumPy."""

import math

import numpy as np
import pytest

from aclflow import Graph, GraphError
from aclflow import nodes as n
from aclflow.compiler.network.passes import ordered
from aclflow.ir.network import Symbol, constant
from aclflow.layers.convolution import Convolution
from aclflow.layers.convolution_phases import transposed_convolution
from aclflow.nodes import nn
from tests.support import apply, finish_in_batches, noise, on, same
from tests.support.environment import require
from tests.support.onnx_support import agree, by_aclflow, by_onnx_runtime, saved
from tests.support.products import close, normal, reference
from tests.support.twins import twin


def random_layers(count):
    """Shapes and windows, including strides beyond the window, and dilations that share a factor with the stride."""
    random = np.random.default_rng(1)
    while count:
        rank, groups = random.integers(1, 4), int(random.integers(1, 3))
        sides, taps, stride, dilation = random.integers(1, [[6], [6], [5], [4]], (4, rank))
        padding, extra = random.integers(0, 4, 2 * rank), random.integers(0, 5, rank)
        made = (sides - 1) * stride + (taps - 1) * dilation + 1 + extra - padding[:rank] - padding[rank:]
        if made.min() > 0:
            count -= 1
            window = {"stride": stride, "dilation": dilation, "padding": padding, "output_padding": extra}
            filters = int(random.choice([1, 3, 9]))
            yield (2, 2 * groups, *sides), (2 * groups, filters, *taps), {**window, "groups": groups}


@on("cpu")
def test_any_window_matches_scipy(device):
    for x_shape, w_shape, window in random_layers(60):
        x, w, bias = normal(*x_shape), normal(*w_shape, seed=1), normal(w_shape[1] * window["groups"])
        result = apply(
            lambda s, w=w, b=bias, k=window: nn.transposed_convolution(s, w, b, method="direct", **k),
            x,
            device=device,
        )
        close(result, reference(x, w, transposed=True, **window) + bias.reshape(-1, *[1] * (x.ndim - 2)))


@pytest.mark.parametrize(
    ("taps", "stride", "dilation"), [(2, 2, 1), (3, 2, 1), (4, 2, 1), (16, 8, 1), (3, 4, 2), (2, 5, 1)]
)
def test_each_input_meets_each_tap_about_once(taps, stride, dilation):
    x, w = Symbol((1, 3, 100, 100), np.dtype(np.float32)), constant(normal(3, 5, taps, taps))
    steps = ordered([transposed_convolution(x, w, strides=[stride] * 2, dilations=[dilation] * 2)])
    parts = [each.layer.geometry for each in steps if isinstance(each.layer, Convolution)]
    products = sum(math.prod(g.shape) * g.channels * g.taps for g in parts)
    assert len(parts) <= 4
    assert 1 <= products / (100 * 100 * w.size) < 1.03  # The rest are at the edges.


@on("cpu")
def test_an_infinite_weight_reaches_only_its_own_phase(device):
    x, w = np.abs(normal(1, 2, 4, 4)), normal(2, 3, 2, 2)
    w[0, 1, 1, 0] = np.inf
    result = apply(lambda s: nn.transposed_convolution(s, w, stride=2), x, device=device)
    expected = np.ones(result.shape, bool)
    expected[0, 1, 1::2, ::2] = False
    same(np.isfinite(result), expected)


@on("cpu", "gles")
def test_what_follows_is_fused_and_batched(device):
    w, bias, arrays = normal(4, 10, 3, 3), normal(10), [normal(1, 4, 5, 6, seed=k) for k in range(12)]
    y = nn.relu(nn.transposed_convolution(n.frames(arrays), w, bias, stride=2, padding=1))
    frames, _, plan = finish_in_batches(Graph(y=y), device, depth=12, strict=True)
    for frame, x in zip(frames, arrays, strict=True):
        close(frame["y"], np.maximum(reference(x, w, 2, 1, transposed=True) + bias[:, None, None], 0))
    assert "interleave+add+relu: " in plan


@on("cpu")
def test_integers_are_exact_and_int64_is_checked(device):
    x, w = noise((1, 3, 4, 5)), noise((3, 2, 3, 3), np.int8)
    expected = np.rint(reference(x, w, stride=4, transposed=True))
    same(
        apply(lambda s: nn.transposed_convolution(s, w, stride=4), x, device=device),
        expected.astype(np.int32),
    )
    build = lambda s: nn.transposed_convolution(s, w.astype(np.int64), stride=4)  # noqa: E731
    same(apply(build, x.astype(np.int64), device=device), expected.astype(np.int64))
    large = Graph(y=build(n.input("x"))).apply(x=x.astype(np.int64) << 20, device=device)["y"]
    same(large, expected.astype(np.int64) << 20)


@pytest.mark.parametrize(
    ("taps", "filters", "groups"),
    [(2, 32, 1), *(pytest.param(*each, marks=pytest.mark.heavy) for each in [(3, 16, 2), (2, 5, 1)])],
)
@pytest.mark.rotated
def test_the_phases_run_on_matrix_units(taps, filters, groups):
    half = np.float16
    x, w = normal(2, 32, 3, 5, dtype=half), normal(32, filters, taps, taps, dtype=half)
    bias, last = normal(filters * groups, dtype=half), normal(8, filters * groups, 1, 1, dtype=half)
    y = nn.relu(nn.transposed_convolution(n.input("x"), w, bias, stride=2, groups=groups))
    with Graph(y=nn.convolution(y, last)).run(twin(require("cl"), matrix_units=True), strict=True) as run:
        result, plan = run.submit(x=x)["y"], run.explain()
    middle = np.maximum(reference(x, w, 2, groups=groups, transposed=True) + bias[:, None, None], 0)
    close(result, reference(middle, last), 2e-3, half)
    assert plan.count("on matrix units: ") == (2 if taps == 2 else 5)
    assert plan.count("to blocks: ") == (
        2 if filters % 16 else 1
    )  # Whole blocks are interleaved as they are.


@on("cpu")
def test_an_overflow_of_float16_is_an_error(device, tmp_path):
    path = saved(
        """up (float[1, 1, 2, 2] x) => (float[1, 1, 1, 1] y)
        <float[1, 1, 2, 2] w = {1, 2, 3, 4}, float[1] b = {60000}> {
            t = ConvTranspose<strides = [2, 2]>(x, w, b)
            y = ReduceMin(t)
        }""",
        tmp_path,
    )
    x = np.ones((1, 1, 2, 2), np.float32)
    agree(by_aclflow(path, x, device=device, float16=True)[0], by_onnx_runtime(path, x), 1e-3)
    with pytest.raises(GraphError, match="65,504"):
        by_aclflow(path, 2000 * x, device=device, float16=True)


WINDOWS = [
    ((2, 4, 11, 13), (6, 2, 5, 4), {"padding": (2, 0, 3, 1), "groups": 2}),
    ((1, 3, 12, 9), (2, 3, 3, 2), {"stride": (2, 3), "dilation": (2, 1), "padding": 1}),
    ((2, 2, 50), (3, 2, 21), {"padding": 25}),
    ((1, 2, 4, 5, 3), (2, 2, 2, 3, 1), {}),
]


@on("cpu")
def test_fft_convolution_matches_scipy(device):
    for x_shape, w_shape, window in WINDOWS:
        x, w, bias = normal(*x_shape), normal(*w_shape, seed=1), normal(w_shape[0])
        build = lambda s, t, w=w, b=bias, k=window: [nn.fft_convolution(s, e, b, **k) for e in (w, t)]  # noqa: E731
        for result in apply(build, x, w, device=device):
            close(result, reference(x, w, **window) + bias.reshape(-1, *[1] * (x.ndim - 2)))


@on("cpu")
def test_locally_connected_is_a_convolution_at_each_position(device):
    for x_shape, w_shape, window in WINDOWS[1:]:
        x = normal(*x_shape)
        _, *made = reference(x, normal(*w_shape), **window).shape
        w, bias = normal(*made[1:], *w_shape), normal(*made)
        expected = np.zeros((len(x), *made))
        for place in np.ndindex(*made[1:]):
            expected[:, :, *place] = reference(x, w[place], **window)[:, :, *place]

        def build(s, w=w, bias=bias, window=window):
            return [
                nn.locally_connected(s, w, e, **window) for e in (bias, bias.reshape(len(bias), -1)[:, 0])
            ]

        each, shared = apply(build, x, device=device)
        close(each, expected + bias)
        close(shared, expected + bias[:, *[slice(1)] * (x.ndim - 2)])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda s: nn.transposed_convolution(s, normal(3, 2, 2, 2), normal(3), stride=2),
            r"bias must have shape \(2,\)",
        ),
        (lambda s: nn.transposed_convolution(s, normal(3, 2, 2, 2), stride=1 << 20), "too large"),
        (lambda s: nn.fft_convolution(nn.cast(s, "uint8"), np.ones((2, 3, 2, 2))), "takes floats"),
        (lambda s: nn.fft_convolution(s, normal(4, 2, 3, 3)), "take 2 channels"),
        (
            lambda s: nn.locally_connected(s, normal(4, 3, 3, 3)),
            r"\(rows, columns, filters, C, height, width\)",
        ),
        (
            lambda s: nn.locally_connected(s, normal(5, 6, 4, 3, 3, 3)),
            r"must have shape \(6, 6, 4, 3, 3, 3\)",
        ),
        (
            lambda s: nn.locally_connected(s, normal(6, 6, 4, 3, 3, 3), normal(6)),
            r"shape \(4, 6, 6\) or \(4,\)",
        ),
    ],
)
def test_mistakes_are_explained(build, message):
    with pytest.raises(GraphError, match=message):
        apply(build, normal(1, 3, 8, 8), device="cpu")
