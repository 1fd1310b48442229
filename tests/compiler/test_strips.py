"""The ways in which the CPU schedule reads and writes vectors, with x86's instructions and without."""

import cv2
import numpy as np
import pytest

import aclflow
from aclflow import nodes as n
from aclflow.compiler.render.strips import even_odd, vector_text
from aclflow.nodes.build import X, Y, array_of, compute, computed, gray, node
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


@pytest.fixture
def layouts(monkeypatch):
    """Whether each kernel that is rendered holds its even and odd columns apart."""
    answers = []

    def suits(*args, real=even_odd.suits):
        answers.append(real(*args))
        return answers[-1]

    monkeypatch.setattr(even_odd, "suits", suits)
    return answers


@pytest.mark.parametrize(
    ("border", "mode"),
    [
        ("reflect", cv2.BORDER_REFLECT_101),
        ("replicate", cv2.BORDER_REPLICATE),
        ("constant", cv2.BORDER_CONSTANT),
    ],
)
def test_even_and_odd_columns_apart_equal_opencv_at_every_border(cl, layouts, border, mode):
    """One vector, rows that end in a part of one, interleaved channels, and an odd width that cannot be split."""
    for shape in ((9, 32), (9, 34), (9, 126), (9, 22, 3), (9, 35)):
        picture = noise(shape)
        blurred = apply(lambda s: n.gaussian(s, size=5, border=border), picture, device=cl)
        same(blurred, cv2.GaussianBlur(picture, (5, 5), 0, borderType=mode))
        assert layouts[-1] == (shape != (9, 35))


def test_even_and_odd_columns_apart_keep_signs_and_masks(cl, layouts):
    @aclflow.kernel(dtype="int16", border="replicate")
    def down(p):
        return 3 * p[-1, 0] - p[1, 0]

    @aclflow.kernel(dtype="int8", border="replicate")
    def across(wide, p):
        return wide[0, 3] - wide[0, -2] if p > 0 else p if wide > 9 else wide >> 2

    picture = noise((9, 70), "int8")
    rows = np.pad(picture.astype(int), ((1, 1), (2, 3)), "edge")
    padded = 3 * rows[:-2] - rows[2:]
    wide = padded[:, 2:-3]
    expected = np.select([picture > 0, wide > 9], [padded[:, 5:] - padded[:, :-5], picture], wide >> 2)
    same(apply(lambda s: across(down(s), s), picture, device=cl), expected.clip(-128, 127).astype("int8"))
    assert layouts[-1]


def test_even_and_odd_columns_apart_know_their_positions(cl, layouts):
    @node
    def ramped(s):
        def define(picture):
            ramp = ((X & 63) * 3 + ((X & 31) >> 2)) ^ 5
            return computed(picture.spec, [picture.channels[0].here + ramp - (Y & 7) - (X & 1)])

        return compute(define, gray(s), gives=array_of(np.uint8), device=None)

    picture, (y, x) = noise((9, 70)), np.indices((9, 70))
    expected = cv2.GaussianBlur(picture, (5, 5), 0) + (((x & 63) * 3 + (x >> 2 & 7)) ^ 5) - (y & 7) - (x & 1)
    same(
        apply(lambda s: ramped(n.gaussian(s, size=5)), picture, device=cl),
        expected.clip(0, 255).astype("uint8"),
    )
    assert layouts[-1]


def test_the_loops_of_one_kernel_may_differ_in_their_lanes(cl):
    """Both resizes gather, with fewer lanes than the erosion between them has."""
    small, other = noise((5, 23)), noise((7, 31), seed=1)

    def build(*pictures):
        first, second = (n.resize(each, width=77, height=11, method="nearest") for each in pictures)
        return n.add(n.erode(first, size=3), second)

    first, second = (cv2.resize(each, (77, 11), interpolation=cv2.INTER_NEAREST) for each in (small, other))
    same(apply(build, small, other, device=cl), cv2.add(cv2.erode(first, np.ones((3, 3))), second))
