"""Under `float16=True`, a value that float16 cannot hold fails its frame."""

from concurrent.futures import ThreadPoolExecutor

import models
import numpy as np
import pytest

from aclflow import Graph, GraphError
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


def test_a_weight_that_float16_cannot_hold_is_refused_at_once(tmp_path):
    with pytest.raises(GraphError, match="a weight of 70,000"):
        n.onnx(saved(amplifier(7e4), tmp_path), n.input("image"), float16=True)


def test_the_mask_of_a_softmax_may_be_any_negative_number(anywhere, tmp_path):
    net = models.Builder()
    mask = net.Mul(net.Cast(net.Less("image", 0.0), to=1), float(np.finfo(np.float32).min))
    scores = net.Add(net.MatMul("image", net.Transpose("image", perm=[0, 1, 3, 2])), mask)
    path = saved(net.model(SHAPE, chances=net.Softmax(scores)), tmp_path)
    array = np.random.default_rng(0).uniform(-0.3, 1, SHAPE).astype(np.float32)
    agree(by_aclflow(path, array, device=anywhere, float16=True)[0], by_onnx_runtime(path, array), 3e-3)
    with pytest.raises(GraphError, match="65,504"):  # float32 would share the chances equally
        by_aclflow(path, -np.abs(array), device=anywhere, float16=True)
