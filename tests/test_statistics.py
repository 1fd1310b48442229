import cv2
import numpy as np
import pytest
from support import SIZES, apply, noise, same, stream

from aclflow import Param
from aclflow import nodes as n


def by_the_rule(image, bins, offset, span):
    values = image.astype(np.int64).ravel() - offset
    return np.bincount(values[(values >= 0) & (values < span)] * bins // span, minlength=bins).astype(
        "uint32"
    )


def test_histogram_of_bytes_at_any_width(device):
    for shape in [*SIZES, (1, 15), (3, 17), (1081, 1923)]:
        image = noise(shape)
        same(
            apply(n.histogram, image, device=device),
            cv2.calcHist([image], [0], None, [256], [0, 256]).ravel().astype("u4"),
        )


def test_a_flat_image_fills_one_bin(device):
    counts = apply(n.histogram, np.full((1080, 1920), 7, "uint8"), device=device)
    assert (counts[7], counts.sum()) == (1080 * 1920, 1080 * 1920)


@pytest.mark.parametrize(
    ("dtype", "bins", "offset", "span"),
    [
        ("uint8", 64, 0, None),
        ("uint8", 7, 13, 100),
        ("uint8", 300, -20, 290),
        ("uint16", 256, 0, None),
        ("uint16", 65536, 0, None),
        ("int16", 10, -1000, 5001),
    ],
)
def test_histogram_bins_offset_and_range(device, dtype, bins, offset, span):
    image = noise((137, 253), dtype)
    result = apply(lambda s: n.histogram(s, bins=bins, offset=offset, range=span), image, device=device)
    same(result, by_the_rule(image, bins, offset, span or 1 << 8 * image.itemsize))


def test_histogram_window_may_be_params(device):
    image, offset, span = noise((37, 53)), Param(0), Param(256)
    for offset.value, span.value in ((0, 256), (30, 77)):
        result = apply(lambda s: n.histogram(s, bins=9, offset=offset, range=span), image, device=device)
        same(result, by_the_rule(image, 9, offset.value, span.value))


def test_counters_start_at_zero_on_every_frame(device):
    images = [noise((37, 53), seed=seed) for seed in range(12)]
    for result, image in zip(stream(n.histogram, images, device=device, depth=3), images, strict=True):
        same(result, by_the_rule(image, 256, 0, 256))


def test_equalize_equals_opencv(device):
    images = [noise(shape, seed=seed) // (seed + 1) for seed in range(6) for shape in SIZES[2:]]
    images += [noise((1, 1)), np.full((37, 53), 9, "uint8"), np.arange(7, dtype="uint8")[None]]
    for result, image in zip(stream(n.equalize, images, device=device), images, strict=True):
        same(result, cv2.equalizeHist(image))


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32"])
def test_mean_stddev_agrees_with_opencv(device, dtype):
    for shape in [(1, 1), (37, 53), (1081, 643), (37, 53, 3)]:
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


def test_running_average_agrees_with_opencv(device):
    images = [noise((37, 53), seed=seed) for seed in range(20)]
    average = images[0].astype("float32")
    for result, image in zip(
        stream(lambda s: n.running_average(s, 0.3), images, device=device), images, strict=True
    ):
        same(result, cv2.accumulateWeighted(image, average, 0.3), 1e-3)
