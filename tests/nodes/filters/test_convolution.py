import cv2
import numpy as np
import pytest
from scipy import ndimage

from aclflow import GraphError, Param
from aclflow import nodes as n
from tests.support import CV_BORDERS, SIZES, apply, noise, same
from tests.support.environment import require

MODES = {"reflect": "mirror", "replicate": "nearest", "constant": "constant"}
SHARPEN = np.array([[0, -1, 0], [-1, 5, -1], [0, -1, 0]])


def whole_weights(shape, seed=0):
    return noise(shape, seed=seed).astype(int) % 19 - 8


def float_weights(shape, seed=0):
    weights = noise(shape, "float32", seed)
    return weights / weights.sum()


def exactly(image, weights, divisor=1, dtype=None, border="reflect", value=0):
    weights = weights.reshape(weights.shape + (1,) * (image.ndim - 2))
    sums = ndimage.correlate(image.astype(float), weights, mode=MODES[border], cval=value)
    limits = np.iinfo(dtype or image.dtype)
    return np.rint(sums / divisor).clip(limits.min, limits.max).astype(limits.dtype)


def test_whole_weights_equal_opencv_at_every_size(device):
    for shape in SIZES:
        image = noise(shape)
        same(apply(lambda s: n.convolve(s, SHARPEN), image, device=device), cv2.filter2D(image, -1, SHARPEN))


@pytest.mark.parametrize("border", ["reflect", "constant"])
def test_whole_weights_are_exact(device, border):
    image = noise((37, 53))
    cases = [
        (whole_weights((3, 7)), 6, "int16"),
        (whole_weights((4, 2)) / 8, -1, "int8"),
        (np.outer([2, -4, 0, 6], [3, 1, -2]), 7, "uint8"),
        (whole_weights((17, 20)), 10, "int32"),
        (np.zeros((3, 3)), 1, "uint8"),
    ]

    def build(s):
        return [n.convolve(s, w, divisor=d, dtype=dtype, border=border, value=77) for w, d, dtype in cases]

    for result, case in zip(apply(build, image, device=device), cases, strict=True):
        same(result, exactly(image, *case, border, 77))


@pytest.mark.parametrize(
    ("dtype", "tolerance", "border"), [("int16", 1, "constant"), ("float32", 2e-3, "reflect")]
)
def test_float_weights(device, dtype, tolerance, border):
    image = noise((37, 53, 3), dtype)
    cases = [float_weights((3, 5)), np.outer(float_weights(9), float_weights(6)), float_weights((11, 12))]
    results = apply(lambda s: [n.convolve(s, each, border=border) for each in cases], image, device=device)
    for result, weights in zip(results, cases, strict=True):
        same(result, cv2.filter2D(image, -1, weights, borderType=CV_BORDERS[border]), tolerance)


def test_sums_too_large_for_32_bits_saturate(device):
    image, weights = noise((37, 53), "uint16"), np.array([[40000, -39999], [1, 50000]])
    same(apply(lambda s: n.convolve(s, weights), image, device=device), exactly(image, weights))


def test_the_largest_weights(device):
    image, weights = noise((3, 4)), whole_weights((255, 255))
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(image, 127, "edge"), weights.shape)
    result = apply(lambda s: n.convolve(s, weights, dtype="int32", border="replicate"), image, device=device)
    same(result, (windows * weights).sum((2, 3)).astype("int32"))


@pytest.mark.parametrize("shape", [(3, 5), (16, 17)])
def test_weights_and_divisor_may_be_params(device, shape):
    image, weights, divisor = noise((37, 53)), Param(np.zeros(shape)), Param(1)

    def build(s):
        return [n.convolve(s, each, divisor=divisor, dtype="float32") for each in (weights, SHARPEN)]

    for seed, divisor.value in ((1, 4), (2, -0.5)):
        weights.value = whole_weights(shape, seed)
        for result, used in zip(apply(build, image, device=device), (weights.value, SHARPEN), strict=True):
            same(result, exactly(image, used, dtype="int32").astype("float32") / divisor.value)


def test_large_weights_at_4k():
    image, weights = noise((2160, 3840)), float_weights((16, 16))
    result = apply(lambda s: n.convolve(s, weights), image, device=require("cl"))
    assert cv2.absdiff(result, cv2.filter2D(image, -1, weights)).max() <= 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1, 2, 1]}, "2-D array"),
        ({"weights": [[np.inf]]}, "finite"),
        ({"weights": Param(3)}, "2-D array"),
        ({"divisor": 0}, "other than 0"),
        ({"divisor": Param(0)}, "other than 0"),
        ({"dtype": "bool"}, "uint8"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(GraphError, match=message):
        n.convolve(n.input("image"), **{"weights": SHARPEN, **options})
