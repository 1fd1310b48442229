"""The ways in which the CPU schedule reads and writes vectors, with x86's instructions and without."""

import cv2
import numpy as np
import pytest

from aclflow import nodes as n
from aclflow.compiler.strips import vector_text
from tests.support import apply, noise, same
from tests.support.environment import require


@pytest.fixture(params=["native", "portable"])
def cl(request, monkeypatch):
    if request.param == "portable":
        text = vector_text.kernel_source("vectors")
        assert "__AVX2__" in text
        monkeypatch.setattr(vector_text, "kernel_source", lambda _: text.replace("__AVX2__", "NO_SUCH_MACRO"))
    return require("cl")


def test_resizing_converted_video_equals_opencv_at_any_ratio(cl):
    """From four lanes in a window, through two, to gathers; and rows that end in a part of a vector."""
    for width, smaller in ((202, 67), (330, 49), (400, 41), (900, 37)):
        picture = noise((36, width), seed=width)

        def build(s, smaller=smaller):
            return n.resize(n.convert(s, "rgb"), width=smaller, height=5)

        expected = cv2.resize(cv2.cvtColor(picture, cv2.COLOR_YUV2RGB_NV12), (smaller, 5))
        same(apply(build, picture, device=cl, format="nv12"), expected)


@pytest.mark.parametrize(("dtype", "channels"), [("int16", (3,)), ("float32", ())])
def test_windows_serve_elements_of_every_size(dtype, channels):
    picture = noise((5, 61, *channels), dtype)

    def build(s):
        return n.cast(n.resize(s, width=53, height=3, method="nearest"), "float32")

    expected = cv2.resize(picture, (53, 3), interpolation=cv2.INTER_NEAREST)
    same(apply(build, picture, device=require("cl")), expected.astype(np.float32))


def test_wide_values_are_clamped_into_interleaved_bytes(cl):
    picture = noise((6, 70))
    same(
        apply(lambda s: n.convert(s, "bgr"), picture, device=cl, format="nv12"),
        cv2.cvtColor(picture, cv2.COLOR_YUV2BGR_NV12),
    )
