import cv2
import numpy as np
import pytest
from scipy import ndimage

from aclflow import Param
from aclflow import nodes as n
from tests.support import CV_BORDERS, SIZES, apply, noise, same


@pytest.mark.parametrize("size", [3, 5, 7, 9, 15])
def test_gaussian_equals_opencv(device, size):
    for shape in SIZES if size == 5 else SIZES[2:3]:
        image = noise(shape)
        same(
            apply(lambda s: n.gaussian(s, size=size), image, device=device),
            cv2.GaussianBlur(image, (size, size), 0),
        )


def test_gaussian_with_sigma_and_other_types(device):
    for dtype, tolerance in (("uint8", 0), ("uint16", 1), ("int16", 1), ("float32", 1e-3)):
        image = noise((37, 53, 3), dtype)
        result = apply(lambda s: n.gaussian(s, size=7, sigma=1.7), image, device=device)
        same(result, cv2.GaussianBlur(image, (7, 7), 1.7), tolerance)


def test_gaussian_is_exact_on_16_bits_and_rounds_float16_once(device):
    image = noise((37, 53), "uint16")
    same(apply(n.gaussian, image, device=device), cv2.GaussianBlur(image, (5, 5), 0))
    image = noise((37, 53), "float16")
    same(
        apply(n.gaussian, image, device=device),
        cv2.GaussianBlur(image.astype("f4"), (5, 5), 0).astype("f2"),
        0.25,
    )


@pytest.mark.parametrize("border", CV_BORDERS)
def test_borders(device, border):
    for shape in [(2, 3, 3), (37, 53, 3)]:
        image = noise(shape)
        padded = cv2.copyMakeBorder(image, 3, 3, 3, 3, CV_BORDERS[border], value=(9, 80, 200))
        result = apply(
            lambda s: n.gaussian(s, size=7, border=border, value=(9, 80, 200)), image, device=device
        )
        same(result, cv2.GaussianBlur(padded, (7, 7), 0)[3:-3, 3:-3])


def test_undefined_border_is_right_inside(device):
    image = noise((37, 53))
    result = apply(lambda s: n.box(s, size=3, border="undefined"), image, device=device)
    same(result[1:-1, 1:-1], cv2.blur(image, (3, 3))[1:-1, 1:-1])


def test_a_constant_border_may_be_a_param(device):
    image, value = noise((37, 53)), Param(0)
    for value.value in (10, 250):
        result = apply(lambda s: n.dilate(s, border="constant", value=value), image, device=device)
        same(result, ndimage.maximum_filter(image, 3, mode="constant", cval=value.value))


@pytest.mark.parametrize("size", [2, 3, 4, 5, 31, 32, 52, 255])
def test_box_equals_opencv(device, size):
    image = noise((70, 264))
    same(apply(lambda s: n.box(s, size=size), image, device=device), cv2.blur(image, (size, size)))


@pytest.mark.parametrize("size", [5, 45])
def test_box_on_other_types(device, size):
    for dtype, tolerance in (("int16", 0), ("float32", 1e-3)):
        image = noise((37, 53), dtype)
        same(apply(lambda s: n.box(s, size), image, device=device), cv2.blur(image, (size, size)), tolerance)


@pytest.mark.parametrize("border", CV_BORDERS)
def test_borders_of_a_wide_box(device, border):
    for shape in [(2, 3, 3), (67, 53, 3)]:
        image = noise(shape)
        padded = cv2.copyMakeBorder(image, 21, 21, 21, 21, CV_BORDERS[border], value=(9, 80, 200))
        result = apply(lambda s: n.box(s, 43, border=border, value=(9, 80, 200)), image, device=device)
        same(result, cv2.blur(padded, (43, 43))[21:-21, 21:-21])


@pytest.mark.parametrize(("size", "dtype"), [(3, "int16"), (5, "int16"), (7, "int32")])
def test_sobel_equals_opencv(device, size, dtype):
    for shape in SIZES if size == 3 else SIZES[2:3]:
        image = noise(shape)
        dx, dy = apply(lambda s: n.sobel(s, size=size), image, device=device)
        same(dx, cv2.Sobel(image, cv2.CV_64F, 1, 0, ksize=size).astype(dtype))
        same(dy, cv2.Sobel(image, cv2.CV_64F, 0, 1, ksize=size).astype(dtype))


@pytest.mark.parametrize(
    ("dtype", "result"), [("uint8", "int16"), ("int16", "int32"), ("float32", "float32")]
)
def test_each_gradient_equals_opencv(device, dtype, result):
    for shape in SIZES if dtype == "uint8" else SIZES[2:3]:
        image = noise(shape, dtype)
        ours = apply(lambda s: (*n.scharr(s), *n.derivative(s), *n.sobel(s)), image, device=device)
        sizes = (cv2.FILTER_SCHARR, 1, 3)
        theirs = [cv2.Sobel(image, cv2.CV_64F, x, 1 - x, ksize=size) for size in sizes for x in (1, 0)]
        for mine, other in zip(ours, theirs, strict=True):
            same(mine, other.astype(result), 1e-5 * abs(other).max() * (dtype == "float32"))


@pytest.mark.parametrize("dtype", ["int16", "float32"])
def test_phase(device, dtype):
    dx, dy = noise((37, 53), dtype), noise((37, 53), dtype, 1)
    dx[:3, :3], dy[:3, :3] = np.indices((3, 3)) - 1
    dx[3, 0], dy[3, 0] = 30000, -1 if dtype == "int16" else -1e-20
    turns = {"radians": 2 * np.pi, "degrees": 360, "byte": 256}
    cases = [(unit, signed) for unit in turns for signed in (True, False)]
    results = apply(
        lambda a, b: [n.phase(a, b, unit=unit, signed=signed) for unit, signed in cases],
        dx,
        dy,
        device=device,
    )

    def apart(first, second, span):
        return abs((first - second + span / 2) % span - span / 2).max()

    true = np.arctan2(dy.astype(float), dx.astype(float)) / (2 * np.pi)
    for result, (unit, signed) in zip(results, cases, strict=True):
        turn = turns[unit]
        span = turn if signed else turn / 2
        assert result.dtype == ("uint8" if unit == "byte" else "float32")
        assert 0 <= result.min() <= float(result.max()) < span
        assert apart(result, true * turn, span) <= 1e-5 * turn / (2 * np.pi) + (unit == "byte") / 2
    assert apart(results[0], cv2.phase(dx.astype("f4"), dy.astype("f4")), 2 * np.pi) < 1e-3


def test_magnitude_is_rounded_and_saturated(device):
    shrink = noise((70, 264), seed=2) % 12
    dx, dy = noise((70, 264), "int16") >> shrink, noise((70, 264), "int16", 1) >> shrink
    dx[0, :2], dy[0, :2] = -32768, (-32768, 0)
    l1, l2 = apply(lambda a, b: (n.magnitude(a, b, norm="l1"), n.magnitude(a, b)), dx, dy, device=device)
    x, y = dx.astype(float), dy.astype(float)
    same(l1, np.minimum(abs(x) + abs(y), 32767).astype("int16"))
    same(l2, np.minimum(np.rint(np.hypot(x, y)), 32767).astype("int16"))


def test_magnitude_of_32_bits_is_close_and_saturated(device):
    shrink = noise((70, 264), seed=2) % 28
    dx, dy = noise((70, 264), "int32") >> shrink, noise((70, 264), "int32", 1) >> shrink
    true = np.minimum(np.hypot(dx.astype(float), dy.astype(float)), 2**31 - 1)
    np.testing.assert_allclose(apply(n.magnitude, dx, dy, device=device), true, rtol=1e-5, atol=0.5)


def test_magnitude_of_floats(device):
    dx, dy = noise((37, 53), "float32"), noise((37, 53), "float32", 1)
    np.testing.assert_allclose(apply(n.magnitude, dx, dy, device=device), cv2.magnitude(dx, dy), rtol=1e-5)


def test_filters_treat_each_plane_of_a_tensor_apart(device):
    tensor = noise((2, 3, 20, 40), "float32")
    expected = ndimage.maximum_filter(tensor, (1, 1, 3, 3), mode="nearest")
    same(apply(n.dilate, tensor, device=device), expected)
