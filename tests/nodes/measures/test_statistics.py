import cv2
import numpy as np
import pytest

from aclflow import nodes as n
from tests.support import SIZES, apply, noise, same


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32"])
def test_mean_stddev_agrees_with_opencv(device, dtype):
    for shape in [(1, 1), (37, 53), (2160, 3840), (37, 53, 3)]:
        image = noise(shape, dtype)
        results = apply(n.mean_stddev, image, device=device)
        for result, expected in zip(results, cv2.meanStdDev(image), strict=True):
            assert isinstance(result, float if len(shape) == 2 else np.ndarray)
            np.testing.assert_allclose(result, expected.ravel(), rtol=1e-5, atol=1e-4)


def test_a_small_spread_on_a_bright_image_is_not_lost(device):
    image = np.full((1081, 643), 255, "uint8")
    image[0, 0] = 254
    assert apply(n.mean_stddev, image, device=device)[1] == pytest.approx(image.std(), abs=1e-4)


def test_count_nonzero(device):
    for shape in [*SIZES, (1081, 643), (37, 53, 3)]:
        image = noise(shape) // 200
        result = apply(n.count_nonzero, image, device=device)
        assert (type(result), result) == (int, np.count_nonzero(image))


@pytest.mark.parametrize(("dtype", "channels"), [("uint8", ()), ("float32", (3,))], ids=["gray", "colour"])
def test_masked_sums(device, dtype, channels):
    for shape, least in zip([*SIZES, (1081, 643)], (0, 255, 250, 100, 100), strict=True):
        image, mask = noise(shape + channels, dtype) // 9, noise(shape, seed=1) > least
        *results, count = apply(
            lambda s, m: (*n.mean_stddev(s, mask=m), n.count_nonzero(s, mask=m)), image, mask, device=device
        )
        assert count == np.count_nonzero(image[mask])
        for result, expected in zip(results, cv2.meanStdDev(image, mask=mask.astype("uint8")), strict=True):
            np.testing.assert_allclose(result, expected.ravel(), rtol=1e-5, atol=1e-4)


def test_a_full_4k_image_overflows_no_sum(device):
    image = np.full((2160, 3840), 255, "uint8")
    assert apply(lambda s: (*n.mean_stddev(s), n.count_nonzero(s)), image, device=device) == [
        255,
        0,
        image.size,
    ]


def located(s, mask=None):
    low, high, *places = n.min_max_locations(s, mask=mask, capacity=50)
    return low, high, *places, *map(n.count, places)


def check_locations(results, image, mask):
    for value, places, total in zip(results[:2], results[2:4], results[4:], strict=True):
        expected = np.argwhere((image == value) & mask)[:, ::-1]
        assert (total, places.tolist()) == (len(expected), list(map(tuple, expected[:50])))


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32"])
def test_min_max_and_locations_equal_opencv(device, dtype):
    images = [noise(shape, dtype) for shape in [*SIZES, (2160, 3840)]] + [np.full((300, 401), 7, dtype)]
    for image in images:
        results = apply(located, image, device=device)
        assert (*results[:2], results[2][0].tolist(), results[3][0].tolist()) == cv2.minMaxLoc(image)
        check_locations(results, image, True)


def test_masked_min_max(device):
    for shape, least in zip([*SIZES, (1081, 643)], (0, 255, 250, 100, 100), strict=True):
        image, mask = noise(shape), noise(shape, seed=1) > least
        results = apply(located, image, mask, device=device)
        assert tuple(results[:2]) == cv2.minMaxLoc(image, mask.astype("uint8"))[:2]
        check_locations(results, image, mask)


def test_min_max_passes_over_nan_and_has_one_zero(device):
    for values, extremes in (
        ([np.nan, -np.inf, 3, -np.nan], [-np.inf, 3]),
        ([0.0, -0.0, np.inf, np.nan], [0, np.inf]),
        ([np.nan], [0, 0]),
        ([-5, -2, -9], [-9, -2]),
        ([5, 2, 9], [2, 9]),
    ):
        image = np.float32([values * 33])
        results = apply(located, image, device=device)
        assert results[:2] == extremes
        check_locations(results, image, True)


@pytest.mark.parametrize("dtype", ["int8", "uint32", "float16"])
def test_min_max_of_other_types(device, dtype):
    image = noise((37, 53), dtype)
    assert apply(n.min_max, image, device=device) == [image.min(), image.max()]


@pytest.mark.parametrize(
    ("dtype", "channels", "result"),
    [("uint8", (), "uint32"), ("uint8", (3,), "uint32"), ("int16", (), "int32"), ("float32", (), "float32")],
    ids=["gray", "colour", "int16", "float32"],
)
def test_integral_equals_opencv(device, dtype, channels, result):
    for shape in [
        *SIZES,
        *([(70001, 3), (2160, 3840)] if (dtype, channels) == ("uint8", ()) else [(541, 643)]),
    ]:
        image = noise(shape + channels, dtype)
        expected = cv2.integral(image, sdepth=cv2.CV_64F)[1:, 1:]
        tolerance = 1e-5 * abs(expected).max() if dtype == "float32" else 0
        is_long = dtype == "int16" and shape[0] * shape[1] > 1 << 16
        same(
            apply(n.integral, image, device=device),
            expected.astype("int64" if is_long else result),
            tolerance,
        )


def test_an_integral_in_32_bits_wraps_round(device):
    counts = np.outer(np.arange(1, 301), np.arange(1, 402))
    white = np.full((300, 401), 65535, "uint16")
    same(apply(lambda s: n.integral(s, dtype="uint32"), white, device=device), (counts * 65535).astype("u4"))


def test_a_small_mean_of_large_values(device):
    image = np.full((34, 39), 9001, np.int16)
    image[16:] = -8003
    assert apply(n.mean_stddev, image, device=device)[0] == pytest.approx(image.mean(), abs=1e-3)
