"""Fusion, expressions and `@aclflow.kernel`."""

import operator

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

import aclflow
from aclflow import Graph, Param
from aclflow import nodes as n
from aclflow.nodes.build import X, Y, array_of, compute, computed, maximum, node, plain_spec
from aclflow.nodes.build import image as image_operand
from tests.support import apply, device_stats, finish, noise, same


def edges(s):
    return n.threshold(n.magnitude(*n.sobel(n.gaussian(s, size=5)), norm="l1"), 100)


def launches(build, image, device, format=None, **options):
    stats = finish(Graph(out=build(n.frames([image], format))), device, strict=True, **options)[1]
    return device_stats(stats, device).launches


def test_edges_is_one_launch_and_equals_opencv(device):
    for shape in ((1080, 1920), (541, 963)):
        blurred = cv2.GaussianBlur(noise(shape), (5, 5), 0)
        strength = abs(cv2.Sobel(blurred, cv2.CV_16S, 1, 0)) + abs(cv2.Sobel(blurred, cv2.CV_16S, 0, 1))
        same(apply(edges, noise(shape), device=device), (strength > 100) * np.uint8(255))
    assert launches(edges, noise((70, 264)), device) == 1
    assert launches(edges, noise((70, 264)), device, fuse=False) == 4


def test_sampling_fuses_where_that_costs_less(device):
    def prepare(width):
        return lambda s: n.to_tensor(n.resize(n.convert(s, "rgb"), width=width, height=width // 4))

    assert launches(prepare(80), noise((105, 264)), device, "nv12") == 1
    assert launches(prepare(800), noise((105, 264)), device, "nv12") == 3  # convert, across, down
    assert (
        launches(lambda s: n.threshold(n.crop(s, x=3, y=1, width=40, height=9), 9), noise((70, 264)), device)
        == 1
    )


def test_planes_that_sample_the_same_positions_share_what_they_sample(device):
    @node
    def halved_planes(s):
        def define(rgb):
            pixels = [
                [channel.at(2 * Y + k // 2, 2 * X + k % 2) for k in range(4)] for channel in rgb.channels
            ]
            return computed(plain_spec((1, 3, 35, 132), np.uint8), [maximum(*each) for each in pixels])

        return compute(define, image_operand(s), gives=array_of(np.uint8), device=None)

    video = noise((105, 264))
    expected = cv2.cvtColor(video, cv2.COLOR_YUV2RGB_NV12).reshape(35, 2, 132, 2, 3).max((1, 3))
    same(apply(halved_planes, video, device=device, format="nv12"), expected.transpose(2, 0, 1)[None])
    assert launches(halved_planes, video, device, "nv12") == 1


def test_a_new_size_needs_no_new_kernel(driver):
    backend = aclflow.devices.catalog.resolve(driver)
    apply(edges, noise((70, 264)), device=driver)
    before = len(backend._programs._programs)
    apply(edges, noise((90, 400)), device=driver)
    assert len(backend._programs._programs) == before


def test_long_chains_and_wide_joins(device):
    def chain(s):
        for step in range(1200):
            s = n.add(s, 1) if step % 2 else n.subtract(s, 1)
        return s

    def join(*streams):
        return streams[0] if len(streams) == 1 else n.add(join(*streams[1:]), streams[0])

    image = noise((4, 40))
    same(apply(chain, image, device=device), np.maximum(image, 1))
    assert (apply(join, *[np.ones((4, 40), "uint8")] * 40, device=device) == 40).all()


def test_deep_stencil_chains(device):
    def build(s):
        for _ in range(9):
            s = n.gaussian(s, size=7)
        return s

    expected = image = noise((70, 264))
    for _ in range(9):
        expected = cv2.GaussianBlur(expected, (7, 7), 0)
    same(apply(build, image, device=device), expected)


STEPS = [
    lambda a, b: n.gaussian(a, size=3, border="constant", value=77),
    lambda a, b: n.box(a, size=4, border="replicate"),
    lambda a, b: n.erode(a, size=5, border="reflect"),
    lambda a, b: n.absdiff(a, b),
    lambda a, b: n.add(n.threshold(a, 120), b),
    lambda a, b: n.cast(n.magnitude(*n.sobel(a)), "uint8"),
    lambda a, b: n.crop(n.fill_border(a, 2), x=1, y=3, width=67, height=23),
    lambda a, b: n.resize(n.resize(a, width=40, height=31), width=67, height=23),
    lambda a, b: n.cast(n.add(n.cast(a, "float16"), 0.3), "uint8"),
]
RECIPES = st.lists(
    st.tuples(st.sampled_from(STEPS), st.integers(1, 2), st.integers(1, 4)), min_size=3, max_size=7
)


@settings(max_examples=8)
@given(RECIPES, st.sampled_from([(), (3,)]))
def test_fusion_never_changes_an_integer_result(device, recipe, channels):
    def build(s):
        streams = [s] * 4
        for step, first, second in recipe:
            streams.append(step(streams[-first], streams[-second]))
        return streams[-1], streams[-3]

    image = noise((23, 67, *channels))
    for fused, plain in zip(
        apply(build, image, device=device), apply(build, image, device="cpu", fuse=False), strict=True
    ):
        same(fused, plain)


OPERATORS = [
    operator.add,
    operator.sub,
    operator.mul,
    operator.and_,
    operator.or_,
    operator.xor,
    np.minimum,
    np.maximum,
]
OPERATORS += [operator.floordiv, operator.mod, lambda a, b: a >> (b & 31), lambda a, b: a << (b & 7)]
OPERATORS += [lambda a, b: np.where(a < b, abs(a), -b), lambda a, b: np.where((a > 9) ^ (b == a), a, ~b)]
FORMULAS = st.lists(
    st.tuples(st.sampled_from(OPERATORS), st.integers(0, 99), st.integers(0, 99)), min_size=25, max_size=25
)


@settings(max_examples=6)
@given(FORMULAS)
def test_integer_expressions_wrap_at_32_bits_as_numpy_does(device, formula):
    def compute(a, b, c):
        values = [a, b, c, a & 15, b + 3, a * 0 + 200, a * 0 - 7]
        for function, first, second in formula:
            values.append(function(values[first % len(values)], values[second % len(values)]))
        checksum = values[0]
        for value in values[1:]:
            checksum = checksum * 31 + value
        return checksum

    arrays = [noise((9, 50), dtype, seed) for seed, dtype in enumerate(("uint8", "int8", "int16"))]
    with np.errstate(all="ignore"):
        expected = compute(*(array.astype("int32") for array in arrays))
    same(apply(aclflow.kernel(dtype="int32")(compute), *arrays, device=device), expected)


@aclflow.kernel
def blend(a, b, share=0.5):
    return a * share + b * (1 - share)


def test_a_kernel_takes_streams_numbers_and_params_and_fuses(device):
    a, b = noise((37, 53, 3)), noise((37, 53, 3), seed=1)
    results = apply(lambda p, q: (blend(p, q), blend(p, q, share=Param(0.25))), a, b, device=device)
    same(results[0], cv2.addWeighted(a, 0.5, b, 0.5, 0))
    same(results[1], cv2.addWeighted(a, 0.25, b, 0.75, 0))
    assert launches(lambda s: n.gaussian(blend(n.dilate(s), s)), a[..., 0], device) == 1


def test_a_kernel_may_branch(device):
    @aclflow.kernel
    def solarize(p, level):
        if 20 < p <= level or p == 255:
            return min(2 * p, 200)
        return 255 - p if p > level else 0

    image = noise((37, 53))
    expected = np.vectorize(lambda p: solarize.__wrapped__(int(p), 128))(image).astype("uint8")
    same(apply(lambda s: solarize(s, 128), image, device=device), expected)


def test_a_kernel_reads_neighbours_and_channels(device):
    @aclflow.kernel(dtype="int16", border="replicate")
    def laplace(p):
        return p[-1, 0] + p[1, 0] + p[0, -1] + p[0, 1] - 4 * p

    @aclflow.kernel
    def is_red(pixel):
        r, g, b = pixel
        return r > g + b

    @aclflow.kernel
    def tint(p):
        return p, p // 2, 9

    image = noise((37, 52, 3))
    edge, red, tinted = apply(lambda s: (laplace(s), is_red(s), tint(is_red(s))), image, device=device)
    wide = image.astype("int16")
    same(edge, ndimage.laplace(wide, mode="nearest", axes=(0, 1)))
    same(red, (wide[..., 0] > wide[..., 1] + wide[..., 2]) * np.uint8(255))
    same(tinted, np.dstack([red, red // 2, np.full_like(red, 9)]))


def test_a_high_product_in_a_short_row(device):
    image = noise((3, 2), "int16") >> 5
    result = apply(aclflow.kernel(lambda p: (abs(p) & 1023) * 27146 >> 16), image, device=device)
    same(result, ((abs(image) & 1023) * np.int32(27146) >> 16).astype("int16"))


def test_a_kernel_may_call_numpys_functions(device):
    def formula(p):
        x = p / 64 + 0.1
        waves = np.sin(x) * np.cos(x) + np.tanh(x) + np.arctan2(x, 2.0)
        return (
            np.sqrt(x)
            + np.exp(-x) * np.log(x)
            + x**1.5
            + np.clip(waves, 0, 2)
            + np.floor(x)
            + np.ceil(x)
            + x % 1
        )

    image = noise((9, 50))
    same(
        apply(aclflow.kernel(dtype="float32")(formula), image, device=device),
        formula(image).astype("f4"),
        1e-3,
    )


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda p: float(p), aclflow.GraphError, "np.sqrt"),
        (lambda p: np.sort(p), aclflow.GraphError, "np.sort cannot"),
        (lambda p: "1); evil(", aclflow.GraphError, "takes numbers"),
        (lambda p: p[0.5, 0], aclflow.GraphError, r"p\[dy, dx\]"),
        (lambda p: (p / 2) & 1, aclflow.GraphError, "take integers"),
        (lambda p: p.nonsense, aclflow.NodeError, "nonsense"),
    ],
)
def test_a_kernel_that_cannot_be_traced_says_why(function, error, message):
    with pytest.raises(error, match=rf"^<lambda> \(.*support.__init__.py.*{message}"):
        apply(aclflow.kernel(function), noise((4, 4)), device="cpu")
