import cv2
import numpy as np
import pytest
from scipy import ndimage
from support import CV_BORDERS, SIZES, apply, noise, same

from aclflow import Param
from aclflow import nodes as n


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


@pytest.mark.parametrize("size", [2, 3, 4, 5, 31, 32])
def test_box_equals_opencv(device, size):
    image = noise((70, 264))
    same(apply(lambda s: n.box(s, size=size), image, device=device), cv2.blur(image, (size, size)))


def test_box_on_other_types(device):
    for dtype, tolerance in (("int16", 0), ("float32", 1e-3)):
        image = noise((37, 53), dtype)
        same(apply(lambda s: n.box(s, size=5), image, device=device), cv2.blur(image, (5, 5)), tolerance)


@pytest.mark.parametrize("size", [3, 4, 11])
def test_erode_and_dilate_equal_opencv(device, size):
    for shape in SIZES if size == 3 else SIZES[2:3]:
        image, square = noise(shape), np.ones((size, size), np.uint8)
        eroded, dilated = apply(
            lambda s: (n.erode(s, size=size), n.dilate(s, size=size)), image, device=device
        )
        same(eroded, cv2.erode(image, square))
        same(dilated, cv2.dilate(image, square))


@pytest.mark.parametrize(("size", "dtype"), [(3, "int16"), (5, "int16"), (7, "int32")])
def test_sobel_equals_opencv(device, size, dtype):
    for shape in SIZES if size == 3 else SIZES[2:3]:
        image = noise(shape)
        dx, dy = apply(lambda s: n.sobel(s, size=size), image, device=device)
        same(dx, cv2.Sobel(image, cv2.CV_64F, 1, 0, ksize=size).astype(dtype))
        same(dy, cv2.Sobel(image, cv2.CV_64F, 0, 1, ksize=size).astype(dtype))


def test_magnitude_is_rounded_and_saturated(device):
    shrink = noise((70, 264), seed=2) % 12
    dx, dy = noise((70, 264), "int16") >> shrink, noise((70, 264), "int16", 1) >> shrink
    dx[0, :2], dy[0, :2] = -32768, (-32768, 0)
    l1, l2 = apply(lambda a, b: (n.magnitude(a, b, norm="l1"), n.magnitude(a, b)), dx, dy, device=device)
    x, y = dx.astype(float), dy.astype(float)
    same(l1, np.minimum(abs(x) + abs(y), 32767).astype("int16"))
    same(l2, np.minimum(np.rint(np.hypot(x, y)), 32767).astype("int16"))


def test_magnitude_of_floats(device):
    dx, dy = noise((37, 53), "float32"), noise((37, 53), "float32", 1)
    same(apply(n.magnitude, dx, dy, device=device), cv2.magnitude(dx, dy), 1e-3)


def test_filters_treat_each_plane_of_a_tensor_apart(device):
    tensor = noise((2, 3, 20, 40), "float32")
    expected = ndimage.maximum_filter(tensor, (1, 1, 3, 3), mode="nearest")
    same(apply(n.dilate, tensor, device=device), expected)
