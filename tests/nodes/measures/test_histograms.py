import cv2
import numpy as np
import pytest

from aclflow import GraphError, Param
from aclflow import nodes as n
from tests.support import SIZES, apply, noise, same, stream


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


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_masked_histogram(device, dtype):
    for shape in [*SIZES, (1081, 643)]:
        image, mask = noise(shape, dtype), noise(shape, seed=1) // 200 * 16
        result = apply(lambda s, m: n.histogram(s, mask=m), image, mask, device=device)
        same(result, by_the_rule(image[mask > 0], 256, 0, 1 << 8 * image.itemsize))


def two_peaks(shape, seed):
    random = np.random.default_rng(seed)
    means, spreads = random.uniform(0, 255, 2), random.uniform(1, 60, 2)
    peak = (random.random(shape) < random.random()).astype(int)
    return random.normal(means[peak], spreads[peak]).clip(0, 255).astype("uint8")


def test_otsu_equals_opencv(device):
    images = [two_peaks((70, 264), seed) // (seed % 3 + 1) * (seed % 3 + 1) for seed in range(200)]
    images += [noise(shape) for shape in [*SIZES, (2160, 3840)]] + [np.full((37, 53), 9, "uint8")]
    levels = stream(n.otsu_level, images, device=device)
    assert levels == [cv2.threshold(image, 0, 255, cv2.THRESH_OTSU)[0] for image in images]
    binary = apply(lambda s: n.threshold(s, n.otsu_level(s)), images[0], device=device)
    same(binary, cv2.threshold(images[0], 0, 255, cv2.THRESH_OTSU)[1])


def test_otsu_tells_apart_splits_that_float32_cannot(device):
    image = np.repeat(np.uint8([10, 120, 230]), 2160 * 1280).reshape(2160, 3840)
    lighter, darker = image.copy(), image.copy()
    lighter[-1, -1], darker[0, 0] = 231, 9
    assert stream(n.otsu_level, [image, lighter, darker], device=device) == [10, 120, 10]


def test_masked_otsu(device):
    image, mask = two_peaks((37, 53), 1), noise((37, 53)) > 200
    image[~mask] = 255
    for picks, expected in ((mask, cv2.threshold(image[mask], 0, 1, cv2.THRESH_OTSU)[0]), (mask & False, 0)):
        assert apply(lambda s, m: n.otsu_level(s, mask=m), image, picks, device=device) == expected


@pytest.mark.parametrize("tiles", [(8, 8), (1, 1), (3, 13)], ids=str)
def test_clahe_equals_opencv(device, tiles):
    limit = Param(40)
    images = [two_peaks(shape, 2) for shape in [*SIZES, (64, 96), (64, 99)]] + [np.full((37, 53), 9, "uint8")]
    for image in [*images, cv2.resize(images[3], (3840, 2160))]:
        for limit.value in (40, 2.5, 0) if len(image) < 100 else (3,):
            result = apply(lambda s: n.clahe(s, clip_limit=limit, tiles=tiles), image, device=device)
            assert np.array_equal(result, cv2.createCLAHE(limit.value, tiles).apply(image))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda s: n.clahe(s, tiles=0), "from 1 to 128"),
        (lambda s: n.clahe(s, tiles=(1, 2, 3)), "across and down"),
        (lambda s: n.otsu_level(n.cast(s, "int16")), "takes uint8"),
        (lambda s: n.histogram(s, mask=np.ones((5, 7))), "mask must be a Stream"),
        (lambda s: n.histogram(s, mask=n.crop(s, x=0, y=0, width=2, height=2)), "one size"),
    ],
)
def test_wrong_arguments_say_what_is_valid(build, message):
    with pytest.raises(GraphError, match=message):
        apply(build, noise((5, 7)), device="cpu")
