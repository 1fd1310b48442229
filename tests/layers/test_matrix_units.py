"""Products on matrix units, against SciPy, NumPy and ONNX Runtime. Without such units, their portable form runs."""

import re

import models
import numpy as np
import pytest

from aclflow import Graph
from aclflow import nodes as n
from aclflow.compiler.choices import Chooser
from aclflow.compiler.network.program import Net
from aclflow.devices import catalog
from aclflow.graph.spec import plain_spec
from aclflow.layers.matrix import tiles
from aclflow.nodes import nn
from tests.support import noise, same
from tests.support.environment import require
from tests.support.onnx_support import agree, by_aclflow, by_onnx_runtime, photo, quantized, saved
from tests.support.products import close, normal, reference
from tests.support.twins import twin

HALF, TILES = np.float16, tiles.TILES


@pytest.fixture(scope="module")
def units():
    return twin(require("cl"), matrix_units=True)


@pytest.fixture(autouse=True)
def one_tile(monkeypatch):
    """Each tile is a kernel to compile, so only the test of tiles uses them all."""
    monkeypatch.setattr(tiles, "TILES", [tiles.WarpTile(2, 2, 2)])


def steps_of(plan):
    return re.findall(r"([\w +]+): \d+ launch", plan)


def on_units(build, *arrays, device):
    """The result of `build`, which must have used the units."""
    graph = Graph(y=build(*(n.input(f"in{k}") for k in range(len(arrays)))))
    with graph.run(device, strict=True) as run:
        frame = run.submit(**{f"in{k}": array for k, array in enumerate(arrays)})
        assert "on matrix units" in run.explain()
    return frame["y"]


CONVOLUTIONS = {
    "whole blocks": ((1, 32, 9, 11), (48, 32, 3, 3), {"padding": 1}),
    "part blocks": ((2, 21, 5, 37), (7, 21, 3, 2), {"padding": (0, 3, 2, 1), "stride": (3, 2)}),
    "dilated": ((1, 5, 11, 9), (18, 5, 3, 3), {"padding": 2, "dilation": (2, 3), "stride": 2}),
    "one pixel": ((3, 40, 1, 1), (33, 40, 1, 1), {}),
    "first layer": ((2, 3, 21, 18), (16, 3, 7, 7), {"padding": 3, "stride": 2}),
    "patches": ((1, 3, 12, 17), (20, 3, 4, 4), {"stride": 4}),
    "groups": ((2, 64, 6, 5), (32, 32, 3, 3), {"padding": 1, "groups": 2}),
    "small groups": ((1, 24, 6, 5), (24, 4, 3, 3), {"padding": 1, "groups": 6}),
    "depthwise": ((2, 40, 13, 9), (40, 1, 5, 5), {"padding": 2, "stride": 2, "groups": 40}),
    "one axis": ((2, 17, 40), (5, 17, 9), {"padding": (4, 0), "dilation": 3}),
}


def test_convolutions_match_scipy(units):
    for x_shape, w_shape, window in CONVOLUTIONS.values():
        x, w, bias = (normal(*shape, dtype=HALF) for shape in (x_shape, w_shape, w_shape[:1]))
        result = on_units(lambda s, w=w, b=bias, k=window: nn.convolution(s, w, b, **k), x, device=units)
        expected = reference(x, w, **window) + bias.reshape(-1, *[1] * (x.ndim - 2))
        close(result, expected, 1e-3, HALF)


@pytest.mark.parametrize("tile", [TILES[0], TILES[-1]], ids=str)
@pytest.mark.parametrize("name", ["part blocks", "first layer", "patches", "small groups", "depthwise"])
@pytest.mark.rotated
def test_an_infinity_or_a_nan_reaches_only_the_outputs_that_read_it(name, tile, units, monkeypatch):
    monkeypatch.setattr(tiles, "TILES", [tile])
    x_shape, w_shape, window = CONVOLUTIONS[name]
    x, w = normal(*x_shape, dtype=HALF), normal(*w_shape, dtype=HALF)
    places = np.random.default_rng(0).choice(x.size, 6, replace=False)
    x.flat[places] = [np.inf, -np.inf, np.nan] * 2
    w.flat[::7] = -0.0  # A real zero makes a NaN of an infinity, whatever its sign.
    result = on_units(lambda s: nn.convolution(s, w, **window), x, device=units)
    with np.errstate(invalid="ignore"):
        expected = reference(x, w, **window)
    assert not np.isfinite(expected).all()
    np.testing.assert_allclose(result, expected, rtol=2e-3, atol=2e-2)


@pytest.mark.parametrize("tile", TILES, ids=str)
@pytest.mark.rotated
def test_every_tile_gives_the_same_bits(tile, units, monkeypatch):
    x, w = normal(3, 40, 9, 15, dtype=HALF), normal(150, 40, 3, 3, dtype=HALF)
    usual = on_units(lambda s: nn.convolution(s, w, padding=1), x, device=units)
    close(usual, reference(x, w, padding=1), 1e-3, HALF)
    monkeypatch.setattr(tiles, "TILES", [tile])
    for across in (1, 2, 4):
        monkeypatch.setattr("aclflow.layers.matrix.product.ranked_spreads", lambda *_, each=across: [each])
        same(on_units(lambda s: nn.convolution(s, w, padding=1), x, device=units), usual)


def test_sums_are_made_in_float32(units):
    a, b = np.ones((1, 4096 + 16), HALF), np.ones((4096 + 16, 2), HALF)  # float16 cannot count past 2,048
    same(on_units(lambda s: nn.matmul(s, b), a, device=units), np.full((1, 2), 4112, HALF))


def test_matmul_broadcasts_as_numpy_does(units):
    shapes = [
        ((7,), (7,)),
        ((5, 32), (32,)),
        ((2, 1, 4, 5), (3, 5, 6)),
        ((2, 3, 48), (48, 20)),
        ((35, 140), (2, 140, 19)),
    ]
    for a_shape, b_shape in shapes:
        a, b = normal(*a_shape, dtype=HALF), normal(*b_shape, seed=1, dtype=HALF)
        expected = np.asarray(a.astype(float) @ b)
        for result in (
            on_units(nn.matmul, a, b, device=units),
            on_units(lambda t, a=a: nn.matmul(a, t), b, device=units),
            on_units(lambda s, b=b: nn.matmul(s, b), a, device=units),
        ):
            close(np.asarray(result, HALF), expected, 1e-3, HALF)


def test_a_matrix_at_any_offset(units):
    a, b = normal(6, 35, dtype=HALF), normal(32, 10, dtype=HALF)
    result = on_units(lambda s: nn.matmul(nn.slice(s, np.s_[1:, 2:34]), b), a, device=units)
    close(result, a[1:, 2:34].astype(float) @ b, 1e-3, HALF)


@pytest.mark.parametrize(
    ("values", "weights", "zero_points"),
    [
        ("uint8", "int8", (0, 0, 3)),
        ("int8", "int8", (-100, 0, 0)),
        ("uint8", "uint8", (77, 90, 128)),
        ("int8", "uint8", (5, 0, 0)),
    ],
)
@pytest.mark.rotated
def test_8_bit_products_are_exact(values, weights, zero_points, units):
    for name in ("whole blocks", "part blocks", "first layer", "depthwise"):
        x_shape, w_shape, window = CONVOLUTIONS[name]
        x, w = noise(x_shape, values), noise(w_shape, weights, seed=1)

        def build(s, w=w, window=window):
            return nn.quantized_convolution(s, w, scales=(1, 1, 1024), zero_points=zero_points, **window)

        sums = reference(x.astype(int) - zero_points[0], w.astype(int) - zero_points[1], **window)
        limits = np.iinfo(values)
        expected = (np.rint(sums / 1024) + zero_points[2]).clip(limits.min, limits.max).astype(values)
        same(on_units(build, x, device=units), expected)


@pytest.mark.parametrize(
    ("shape", "build"),
    [
        ((1, 1, 8192, 8192), lambda s: nn.convolution(s, normal(8, 1, 3, 3, dtype=HALF))),
        ((1, 8, 8192, 8192), lambda s: nn.convolution(s, normal(8, 8, 1, 1, dtype=HALF))),
        ((2160, 3840, 3), lambda s: nn.matmul(s, normal(3, 3, dtype=HALF))),
    ],
)
def test_a_large_tensor_of_few_channels_is_not_padded(shape, build, units):
    result = build(source := n.input("x"))
    net = Net([result._port.node], {source._port: plain_spec(shape, HALF)}, [result._port])
    [step] = net.lower(catalog.resolve(units).target, 1, lambda ways: ways.make(Chooser())).steps
    assert "matrix units" not in step.name


def every_blocked_layer():
    """A network in which each kind of layer that keeps the blocked layout lies between convolutions."""
    net = models.Builder()
    x = net.MaxPool(net.Relu(net.conv("image", 32, 3, 2)), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    first, second = net.Split(x, axis=1, outputs=2)
    x = net.Concat(second, net.Add(net.conv(second, 16, 3, groups=16), first), first, axis=1)
    x = net.Mul(x, net.Sigmoid(net.conv(net.GlobalAveragePool(x), 48)))
    small = net.Relu(net.conv(net.AveragePool(x, kernel_shape=[2, 2], strides=[2, 2]), 16))
    x = net.conv(net.Concat(x, net.doubled(small), axis=1), 32, 3)
    return net.model(features=net.Relu(net.conv(net.doubled(x), 21)))


@pytest.mark.rotated
def test_layout_changes_only_at_the_edges(units, tmp_path):
    path = saved(every_blocked_layer(), tmp_path)
    arrays = (
        photo("chelsea", 32, 24),
        np.concatenate([photo(name, 16, 40) for name in ("coffee", "astronaut")]),
    )
    for array in arrays:
        results, plan = by_aclflow(path, array, device=units, float16=True)
        agree(results, by_onnx_runtime(path, array), 3e-3)
        steps = [step.strip() for step in steps_of(plan)]
        assert steps[0] == "to blocks"
        assert steps[-1].endswith("on matrix units")
        assert not {"to blocks", "from blocks", "resample", "concatenate", "rearrange"} & set(steps[1:])


@pytest.mark.parametrize(
    "make",
    [
        lambda: models.vit(32, 2, 2, 8, (1, 3, 64, 64)),
        lambda: models.yolo(shape=(1, 3, 64, 64)),
        pytest.param(lambda: models.yolov5(16, 3, (1, 3, 64, 64)), marks=pytest.mark.heavy),
        pytest.param(models.mobilenet_v2, marks=pytest.mark.heavy),
    ],
    ids=["vit", "yolov8", "yolov5", "mobilenet"],
)
@pytest.mark.rotated
def test_whole_networks_agree_with_onnx_runtime(make, units, tmp_path):
    path, arrays = (
        saved(make(), tmp_path),
        [photo(name, 64, 64) for name in ("chelsea", "coffee", "astronaut")],
    )
    results, plan = by_aclflow(path, *arrays, device=units, float16=True)
    agree(results, by_onnx_runtime(path, *arrays), 5e-3)
    assert not any("matmul" in step and "matrix units" not in step for step in steps_of(plan))


@pytest.mark.parametrize(
    ("form", "activations"), [("QDQ", "QInt8"), ("QOperator", "QUInt8"), ("dynamic", None)]
)
@pytest.mark.rotated
def test_8_bit_models_use_8_bit_products(form, activations, units, tmp_path):
    net = models.Builder()
    x = net.Relu(net.conv("image", 16, 3, 2, norm=None))
    x = net.Add(x, net.conv(net.conv(x, 16, 3, groups=16, norm=None), 16, 3, norm=None))
    arrays = [photo(name, 16, 16) for name in ("chelsea", "coffee")]
    source = saved(net.model((1, 3, 16, 16), features=x, logits=net.classify(x)), tmp_path)
    path = quantized(source, tmp_path, arrays, form, activations, per_channel=True)
    results, plan = by_aclflow(path, *arrays, device=units)
    expected = by_onnx_runtime(path, *arrays, optimize=False)
    agree(results, expected, 0.02)  # a tie that rounds the other way moves a value by a step
    assert np.isclose(results[0]["features"], expected[0]["features"], atol=1e-4).mean() > 0.95
    products = [step for step in steps_of(plan) if re.search("convolution|matmul", step)]
    assert len(products) >= 4
    assert all(step.endswith("on matrix units") for step in products)
