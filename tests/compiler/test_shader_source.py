"""What users give reaches a device as data, never as the text of a kernel."""

import re

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper, save

import aclflow
from aclflow import Graph, Param
from aclflow import nodes as n
from aclflow.backend import render, render_numpy
from aclflow.devices import catalog
from aclflow.nodes import nn
from tests.support import noise, same

IMAGE = noise((64, 96))
TEXT = 'zebra"*/ }\n#error\n'


@pytest.fixture
def sources(monkeypatch, driver):
    """Gives the source that the driver would get for a graph. NumPy runs it, so nothing is compiled."""
    found, target = [], catalog.resolve(driver).target

    def spy(step):
        found.extend(dispatch.source for dispatch in render(step, target))
        return render_numpy(step)

    def of(result):
        found.clear()
        Graph(**{TEXT: result}).apply(device="cpu", **{TEXT: IMAGE})
        assert found
        return list(found)

    monkeypatch.setattr("aclflow.devices.cpu.render_numpy", spy)
    return of


def floats(s):
    return n.cast(s, "float32")


def numbered(s, k):
    share = k / 100
    return [
        n.threshold(s, k, true_value=k + 1, false_value=k + 2),
        n.threshold(floats(s), share),
        n.in_range(s, k, 2 * k),
        n.add(s, k),
        n.subtract(floats(s), share),
        n.multiply(s, k, scale=share),
        n.bitwise_xor(s, k),
        n.add_weighted(s, n.bitwise_not(s), alpha=share, beta=share / 2, offset=k),
        n.cast(s, "int16", scale=share, offset=k),
        n.to_tensor(s, mean=k, std=share),
        n.letterbox(s, width=32, height=32, mean=k, std=share, value=k)[0],
        n.box(s, border="constant", value=k),
        n.fill_border(s, 2, "constant", k),
        n.crop(s, x=k, y=k // 2, width=8, height=8),
        n.rotate(s, k, expand=False, value=k),
        n.canny(s, k, 2 * k),
        n.running_average(s, share),
        n.draw_mask(s, s, color=k, opacity=share),
        n.draw_points(s, n.fast_corners(s, k), color=k, radius=k),
        n.harris_corners(s, quality=share, min_distance=k, k=share / 10),
        n.draw_boxes(s, n.track(n.blobs(s, k), patience=k), thickness=k),
        n.histogram(s, offset=k, range=2 * k),
        n.clahe(s, clip_limit=k),
        n.foreground(s, k, rate=share, patience=k),
        nn.clip(nn.leaky_relu(n.to_tensor(s), slope=share), -share, k),
        nn.layer_norm(nn.pad(n.to_tensor(s), 1, value=k), epsilon=share),
    ]


def test_other_numbers_give_the_same_source(sources):
    s = n.input(TEXT)
    for first, second in zip(numbered(s, 37), numbered(s, 43), strict=True):
        assert sources(first) == sources(second), first


def test_names_and_paths_stay_out(sources, tmp_path):
    def named(p, **zebra):
        return p + zebra[TEXT]

    named.__name__ = TEXT
    tensors = [helper.make_tensor_value_info(TEXT + end, TensorProto.FLOAT, [1, 1, "h", "w"]) for end in "io"]
    weights = numpy_helper.from_array(np.ones((1, 1, 1, 1), np.float32), TEXT)
    conv = helper.make_node("Conv", [TEXT + "i", TEXT], [TEXT + "o"], TEXT)
    model = helper.make_model(helper.make_graph([conv], TEXT, tensors[:1], tensors[1:], [weights]))
    save(model, path := tmp_path / "zebra.onnx")

    s = aclflow.kernel(named)(n.input(TEXT), **{TEXT: Param(3, name=TEXT)})
    assert not re.search("zebra", "".join(sources(n.onnx(path, n.to_tensor(s))[TEXT + "o"])))


class Loud(float):
    def __format__(self, *_):
        return TEXT

    __str__ = __repr__ = __format__


@pytest.mark.parametrize("number", [Loud(2.5), np.float64(-1e-30), -np.inf, 1e300], ids=list("abcd"))
def test_a_number_in_a_kernels_own_code_is_written_from_its_value(driver, number):
    result = aclflow.kernel(lambda p: (p + 1) * number, dtype="float32")(n.input("image"))
    actual = Graph(out=result).apply(device=driver, strict=True, image=IMAGE)["out"]
    with np.errstate(over="ignore"):
        same(actual, (IMAGE + np.float32(1)) * np.float32(number))
