"""Under `float16=True`, a value that float16 cannot hold fails its frame."""

from concurrent.futures import ThreadPoolExecutor

import models
import numpy as np
import pytest

from aclflow import DETECTION, Graph, GraphError
from aclflow import nodes as n
from tests.support.environment import KINDS, require
from tests.support.onnx_support import agree, by_aclflow, by_onnx_runtime, saved
from tests.support.twins import twin

SHAPE = 1, 3, 5, 5
SMALL, LARGE = np.full(SHAPE, 0.01, np.float32), np.full(SHAPE, 300, np.float32)


@pytest.fixture(params=[*KINDS, "matrix units"], scope="module")
def anywhere(request):
    return require(request.param) if request.param in KINDS else twin(require("cl"), matrix_units=True)


def amplifier(gain=100.0):
    """Its first layer overflows for LARGE, and the rest would hide that: the result would be finite, and wrong."""
    net = models.Builder()
    x = net.Conv("image", np.full((16, 3, 1, 1), gain))
    return net.model(SHAPE, chances=net.Sigmoid(net.Conv(x, np.full((16, 16, 1, 1), 1e-6))))


def test_an_overflow_is_an_error_that_names_the_layer(anywhere, tmp_path):
    with pytest.raises(GraphError, match=r"^onnx .*convolution.*65,504.*drop float16=True"):
        by_aclflow(saved(amplifier(), tmp_path), LARGE, device=anywhere, float16=True)


def test_only_the_frames_that_overflow_fail(anywhere, tmp_path):
    path = saved(amplifier(), tmp_path)
    arrays = [LARGE if index % 5 == 3 else SMALL * index for index in range(60)]
    with Graph(**n.onnx(path, n.input("image"), float16=True)).run(anywhere, strict=True) as run:

        def chances(array):
            try:
                return dict(run.submit(image=array))
            except GraphError as error:
                return error

        with ThreadPoolExecutor(12) as pool:
            results = list(pool.map(chances, arrays))
    for array, result in zip(arrays, results, strict=True):
        if array is LARGE:
            assert "65,504" in str(result)
        else:
            agree([result], by_onnx_runtime(path, array), 2e-3)


def test_a_result_that_is_never_stored_as_float16_may_be_large(anywhere, tmp_path):
    net = models.Builder()
    x = net.Conv("image", np.full((16, 3, 1, 1), 100.0), np.ones(16))
    path = saved(net.model(SHAPE, sums=x), tmp_path)
    agree(by_aclflow(path, LARGE, device=anywhere, float16=True)[0], by_onnx_runtime(path, LARGE), 1e-3)


@pytest.mark.parametrize("value", [1e5, np.nan])
def test_an_input_that_float16_cannot_hold_is_an_error(value, anywhere, tmp_path):
    array = SMALL.copy()
    array[0, 2, 4, 4] = value
    with pytest.raises(GraphError, match="65,504"):
        by_aclflow(saved(amplifier(0.001), tmp_path), array, device=anywhere, float16=True)


@pytest.mark.parametrize("operator", ["Conv", "Concat", "Pad"])
def test_a_constant_that_float16_cannot_hold_keeps_its_value(operator, anywhere, tmp_path):
    net = models.Builder()
    x = {
        "Conv": lambda: net.Conv("image", np.full((16, 3, 1, 1), 1e5)),
        "Concat": lambda: net.Concat("image", np.full(SHAPE, 1e5), axis=3),
        "Pad": lambda: net.Pad("image", [0, 0, 0, 1] * 2, 1e5),
    }[operator]()
    path = saved(net.model(SHAPE, result=net.Mul(x, 0.001)), tmp_path)
    agree(by_aclflow(path, SMALL, device=anywhere, float16=True)[0], by_onnx_runtime(path, SMALL), 2e-3)


def test_the_input_of_a_layer_before_a_softmax_is_checked(anywhere, tmp_path):
    net = models.Builder()
    path = saved(net.model(SHAPE, y=net.Softmax(net.Conv("image", np.full((16, 3, 1, 1), 1e-5)))), tmp_path)
    array = SMALL.copy()
    array[0, 0, 0, 0] = -1e5
    with pytest.raises(GraphError, match="65,504"):
        by_aclflow(path, array, device=anywhere, float16=True)


def test_an_exact_infinity_passes(anywhere, tmp_path):
    net = models.Builder()
    x = net.Add(net.Conv("image", np.ones((16, 3, 1, 1))), np.array([0, 0, -np.inf, 0, 0]))
    path = saved(net.model(SHAPE, y=net.MaxPool(x, kernel_shape=[2, 2])), tmp_path)
    agree(by_aclflow(path, SMALL, device=anywhere, float16=True)[0], by_onnx_runtime(path, SMALL), 2e-3)


@pytest.mark.parametrize("count", [0, 3])
def test_the_spare_rows_of_crops_fail_no_frame(count, anywhere, tmp_path):
    net = models.Builder()
    x = net.Flatten(net.GlobalAveragePool(net.Conv("image", np.ones((16, 3, 1, 1)))))
    x = net.MatMul(net.Div(x, net.ReduceL2(x, axes=[1])), np.ones((16, 4)))  # A black crop gives 0 / 0.
    picture, boxes = np.zeros((32, 32, 3), np.uint8), np.zeros(count, DETECTION)
    picture[8:, 8:], boxes["x"], boxes["y"], boxes["width"], boxes["height"] = 99, 10, 10, 9, 9
    crops = n.crops(n.input("picture", "rgb"), n.input("boxes"), width=5, height=5, std=255)
    graph = Graph(y=n.onnx(saved(net.model(SHAPE, y=x), tmp_path), crops, float16=True)[0])
    result = graph.apply(device=anywhere, strict=True, picture=picture, boxes=boxes)["y"]
    np.testing.assert_allclose(result, np.full((count, 4), 4), atol=0.01)


@pytest.mark.parametrize("form", ["Add", "Sub", "Attention"])
def test_the_mask_of_a_softmax_may_be_any_negative_number(form, anywhere, tmp_path):
    net = models.Builder()
    huge = float(np.finfo(np.float32).max)
    mask = net.Mul(net.Cast(net.Less("image", 0.0), to=1), huge if form == "Sub" else -huge)
    if form == "Attention":
        result = net.Attention("image", "image", "image", mask)
    else:
        scores = net.MatMul("image", net.Transpose("image", perm=[0, 1, 3, 2]))
        result = net.Softmax(getattr(net, form)(scores, mask))
    path = saved(net.model(SHAPE, 23, result=result), tmp_path)
    array = np.random.default_rng(0).uniform(-0.3, 1, SHAPE).astype(np.float32)
    agree(by_aclflow(path, array, device=anywhere, float16=True)[0], by_onnx_runtime(path, array), 3e-3)
    if form != "Attention":
        with pytest.raises(GraphError, match="65,504"):  # float32 would share the chances equally
            by_aclflow(path, -np.abs(array), device=anywhere, float16=True)


def test_adding_the_greatest_float32_is_adding_infinity(anywhere, tmp_path):
    net, anchors = models.Builder(), np.zeros((16, 5, 5))
    anchors[:, 0] = np.finfo(np.float32).max
    x = net.Add(net.Conv("image", np.full((16, 3, 1, 1), 10.0)), anchors)
    path = saved(net.model(SHAPE, places=net.Sigmoid(net.Transpose(x, perm=[0, 3, 2, 1]))), tmp_path)
    agree(by_aclflow(path, SMALL, device=anywhere, float16=True)[0], by_onnx_runtime(path, SMALL), 1e-3)
