import cv2
import numpy as np
import pytest
from scipy import ndimage

from aclflow import GraphError
from aclflow import nodes as n
from tests.support import SIZES, apply, noise, same, stream
from tests.support.environment import require

CROSS = cv2.getStructuringElement(cv2.MORPH_CROSS, (5, 5))
DISK = np.array([[0, 1, 1, 1, 0], *[[1] * 5] * 3, [0, 1, 1, 1, 0]], np.uint8)
# An even width, an even number of cells, an empty column, and no cell at the centre.
LOPSIDED = np.array([[1, 0, 0, 1], [1, 0, 0, 0], [1, 0, 1, 1]], np.uint8)


def sorted_windows(image, footprint, border="replicate", value=0):
    """The median by sorting each window."""
    pads = [(side // 2, (side - 1) // 2) for side in footprint.shape] + [(0, 0)] * (image.ndim - 2)
    options = {"constant_values": value} if border == "constant" else {}
    padded = np.pad(image, pads, {"replicate": "edge"}.get(border, border), **options)
    windows = np.lib.stride_tricks.sliding_window_view(padded, footprint.shape, axis=(0, 1))
    return np.sort(windows[..., footprint != 0])[..., np.count_nonzero(footprint) // 2]


@pytest.mark.parametrize("size", [1, 3, 5, 9, 13, 51])
def test_median_equals_opencv(device, size):
    shapes = SIZES if size in (3, 13) else SIZES[3:]
    images = [*map(noise, shapes), *(np.full(SIZES[3], level, np.uint8) for level in (0, 255))]
    images.append(noise(SIZES[3]) // 128 * 255)
    for result, image in zip(stream(lambda s: n.median(s, size), images, device=device), images, strict=True):
        same(result, cv2.medianBlur(image, size))


def test_the_largest_median(device):
    image = noise((5, 7))
    same(apply(lambda s: n.median(s, 255), image, device=device), sorted_windows(image, np.ones((255, 255))))


@pytest.mark.parametrize("size", [3, 9])
def test_median_of_colour(device, size):
    image = noise((37, 153, 3))
    same(apply(lambda s: n.median(s, size), image, device=device), cv2.medianBlur(image, size))


@pytest.mark.parametrize("size", [3, 7])
def test_each_channel_has_its_own_border_value(size):
    image, values = noise((9, 11, 3)), (0, 100, 255)
    result = apply(lambda s: n.median(s, size, border="constant", value=values), image, device="cpu")
    for channel, value in enumerate(values):
        same(
            result[..., channel],
            sorted_windows(image[..., channel], np.ones((size, size)), "constant", value),
        )


@pytest.mark.parametrize("dtype", ["int8", "uint16", "float16", "float32"])
def test_median_of_other_types(device, dtype):
    image = noise((23, 53), dtype)
    small, large = apply(lambda s: (n.median(s), n.median(s, 13)), image, device=device)
    same(small, sorted_windows(image, np.ones((3, 3))))
    same(large, sorted_windows(image, np.ones((13, 13))))


@pytest.mark.parametrize("dtype", ["uint8", "int32"])
def test_a_large_median_treats_each_plane_of_a_tensor_apart(device, dtype):
    tensor = noise((2, 3, 20, 40), dtype)
    expected = ndimage.median_filter(tensor, (1, 1, 13, 13), mode="nearest")
    same(apply(lambda s: n.median(s, 13), tensor, device=device), expected)


def test_a_large_median_at_4k():
    image = noise((2160, 3840))
    assert np.array_equal(
        apply(lambda s: n.median(s, 13), image, device=require("cl")), cv2.medianBlur(image, 13)
    )


@pytest.mark.parametrize("border", ["reflect", "constant"])
def test_median_under_footprints(device, border):
    image, ragged = noise((70, 53)), noise((18, 21)) > 100
    footprints = [({"size": 5, "footprint": "cross"}, CROSS), ({"size": 5, "footprint": "disk"}, DISK)]
    footprints += [
        ({"footprint": footprint}, footprint) for footprint in (LOPSIDED, ragged, np.ones((40, 2)))
    ]
    results = apply(
        lambda s: [n.median(s, **options, border=border, value=99) for options, _ in footprints],
        image,
        device=device,
    )
    for result, (_, footprint) in zip(results, footprints, strict=True):
        same(result, sorted_windows(image, footprint, border, 99))


def test_median_under_random_footprints():
    image = noise((9, 11))
    for seed in range(40):
        footprint = noise((1 + seed % 7, 1 + seed % 9), seed=seed) > 80
        footprint[0, 0] = True
        result = apply(lambda s, footprint=footprint: n.median(s, footprint=footprint), image, device="cpu")
        same(result, sorted_windows(image, footprint))


@pytest.mark.parametrize("size", [3, 4, 11])
def test_erode_and_dilate_equal_opencv(device, size):
    for shape in SIZES if size == 3 else SIZES[2:3]:
        image, square = noise(shape), np.ones((size, size), np.uint8)
        eroded, dilated = apply(lambda s: (n.erode(s, size), n.dilate(s, size)), image, device=device)
        same(eroded, cv2.erode(image, square))
        same(dilated, cv2.dilate(image, square))


@pytest.mark.parametrize(("dtype", "box"), [("uint8", (58, 58)), ("float16", (1, 47)), ("int32", (255, 2))])
def test_erode_and_dilate_over_wide_boxes(device, dtype, box):
    tensor, footprint = noise((2, 1, 300, 90), dtype), np.ones(box)
    tensor[:, :, 20:280, 10:70] //= 4
    eroded, dilated = apply(
        lambda s: (n.erode(s, footprint=footprint), n.dilate(s, footprint=footprint)), tensor, device=device
    )
    for result, extreme in ((eroded, ndimage.minimum_filter), (dilated, ndimage.maximum_filter)):
        same(result, extreme(tensor.astype(float), (1, 1, *box), mode="nearest").astype(dtype))


@pytest.mark.parametrize(("dtype", "channels"), [("uint8", 3), ("int16", 1), ("float32", 1)])
def test_erode_and_dilate_under_footprints(device, dtype, channels):
    image = noise((37, 53, channels), dtype).squeeze()
    ellipse = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (11, 7))

    def build(s):
        named = n.erode(s, 5, footprint="cross"), n.dilate(s, 5, footprint="disk")
        return (
            *named,
            n.erode(s, footprint=LOPSIDED),
            n.dilate(s, footprint=LOPSIDED),
            n.dilate(s, footprint=ellipse),
        )

    expected = [cv2.erode(image, CROSS), cv2.dilate(image, DISK), cv2.erode(image, LOPSIDED)]
    expected += [cv2.dilate(image, LOPSIDED), cv2.dilate(image, ellipse)]
    for result, theirs in zip(apply(build, image, device=device), expected, strict=True):
        same(result, theirs)


def peaks(image, size, beyond):
    order = np.arange(size * size).reshape(size, size) - size * size // 2
    before, after = (
        ndimage.maximum_filter(image.astype(float), footprint=cells, mode="constant", cval=beyond)
        for cells in (order < 0, order > 0)
    )
    return image * ((image >= before) & (image > after))


def test_suppress_non_maxima(device):
    for image in [*(noise(shape) // 32 for shape in SIZES), noise((37, 53), "float32") - 400]:
        results = apply(
            lambda s: (n.suppress_non_maxima(s), n.suppress_non_maxima(s, 5, border="constant", value=6)),
            image,
            device=device,
        )
        same(results[0], peaks(image, 3, -np.inf))
        same(results[1], peaks(image, 5, 6))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 4}, "an odd number from 1 to 255"),
        ({"footprint": "ring"}, "'cross' or 'disk'"),
        ({"footprint": [1, 1, 1]}, "2-D array"),
        ({"footprint": [[1, 1], [1]]}, "2-D array"),
        ({"footprint": np.zeros((3, 3))}, "at least one cell"),
        ({"footprint": CROSS, "size": 3}, "its own size"),
    ],
)
def test_bad_windows(options, message):
    with pytest.raises(GraphError, match=message):
        n.median(n.input("image"), **options)
