import cv2
import numpy as np
import pytest

from aclflow import GraphError, Param
from aclflow import nodes as n
from tests.support import SIZES, apply, noise, same, stream


def texture(shape, seed=0):
    return cv2.GaussianBlur(noise(shape, seed=seed), (5, 5), 0)


def winding_road(height, width):
    """A faint band that winds down and up across the whole picture, and is bright only at its far end."""
    image = np.zeros((height, width), np.uint8)
    lefts = range(4, width - 8, 8)
    for number, left in enumerate(lefts):
        image[4:-4, left : left + 4] = 20
        image[slice(4, 8) if number % 2 else slice(-8, -4), left : min(left + 8, lefts[-1])] = 20
    image[height // 2 :, lefts[-1] :][:4, :4] = 60
    return image


def test_canny_equals_opencv_at_every_size(device):
    step = np.zeros((37, 53), np.uint8)
    step[:, 20:], step[25:] = 100, 200
    images = [make(shape) for shape in (*SIZES, (131, 97), (1, 70)) for make in (noise, texture)]
    images += [step, np.full((37, 53), 90, np.uint8), noise((70, 264)) & 128]
    for edges, image in zip(
        stream(lambda s: n.canny(s, low=40, high=130), images, device=device), images, strict=True
    ):
        same(edges, cv2.Canny(image, 40, 130))


@pytest.mark.parametrize(("size", "norm"), [(3, "l2"), (5, "l1"), (7, "l1"), (7, "l2")])
def test_gradient_sizes_norms_and_changing_levels(device, size, norm):
    low, high, gain = Param(0), Param(0), {3: 1, 5: 12, 7: 150}[size]
    image = np.vstack([texture((50, 264)), noise((20, 264)), (noise((20, 264)) > 127) * np.uint8(255)])
    for levels in ((30.7, 99.5), (300, 60), (0, 0), (50, 1e5)):
        low.value, high.value = (gain * level for level in levels)
        edges = apply(lambda s: n.canny(s, low, high, size=size, norm=norm), image, device=device)
        same(edges, cv2.Canny(image, low.value, high.value, apertureSize=size, L2gradient=norm == "l2"))


def test_colour_takes_the_strongest_channel(device):
    image = texture((70, 264, 3))
    same(apply(lambda s: n.canny(s, 40, 130), image, device=device), cv2.Canny(image, 40, 130))


@pytest.mark.parametrize("format", ["nv12", "bayer_rggb"])
def test_encoded_colour_becomes_gray(format):
    def build(s):
        return n.canny(s, 40, 130), n.convert(s, "gray")

    edges, gray = apply(build, noise((36, 52)), device="cpu", format=format)
    same(edges, cv2.Canny(gray, 40, 130))


def test_a_constant_border_makes_an_edge(device):
    image = texture((37, 53))
    dx, dy = (cv2.Sobel(image, cv2.CV_16S, k, 1 - k, borderType=cv2.BORDER_CONSTANT) for k in (1, 0))
    edges = apply(lambda s: n.canny(s, 40, 130, border="constant"), image, device=device)
    same(edges, cv2.Canny(dx, dy, 40, 130))


@pytest.mark.rotated
def test_a_weak_chain_is_followed_across_a_4k_picture(device):
    image = winding_road(2160, 3840)
    expected = cv2.Canny(image, 40, 130)
    assert np.count_nonzero(cv2.Canny(image, 130, 130)) < 50 < 1_000_000 < np.count_nonzero(expected)
    lit, unlit = stream(lambda s: n.canny(s, 40, 130), [image, image.clip(0, 20)], device=device)
    assert np.array_equal(lit, expected)
    assert not unlit.any()


def test_canny_on_footage(device, data):
    video = cv2.VideoCapture(str(data / "video" / "one-by-one-person-detection.mp4"))
    image = cv2.cvtColor(video.read()[1], cv2.COLOR_BGR2GRAY)
    same(apply(lambda s: n.canny(s, 40, 130), image, device=device), cv2.Canny(image, 40, 130))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"size": 9}, "from 3 to 7"), ({"norm": "max"}, "'l1' or 'l2'"), ({"low": -1}, "at least 0")],
)
def test_bad_arguments(options, message):
    with pytest.raises(GraphError, match=message):
        n.canny(n.input("image"), **{"low": 1, "high": 2, **options})


def test_canny_takes_only_bytes():
    with pytest.raises(GraphError, match="uint8, not float32"):
        apply(lambda s: n.canny(s, 1, 2), noise((5, 5), "float32"), device="cpu")
