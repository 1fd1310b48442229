import cv2
import numpy as np
import pytest

from aclflow import Graph, GraphError
from aclflow import nodes as n
from tests.support import SIZES, apply, device_stats, finish, noise, same


def stacked(*planes):
    return np.concatenate([plane.ravel() for plane in planes]).reshape(-1, planes[0].shape[1])


# How many pixels down and across share chroma, and the array that Y, U and V make.
LAYOUTS = {
    "i420": (2, 2, stacked),
    "i422": (1, 2, stacked),
    "i444": (1, 1, stacked),
    "nv12": (2, 2, lambda y, u, v: stacked(y, np.dstack([u, v]))),
    "nv21": (2, 2, lambda y, u, v: stacked(y, np.dstack([v, u]))),
    "p010": (2, 2, lambda y, u, v: stacked(y, np.dstack([u, v])) << 6),
    "yuv444": (1, 1, lambda *planes: np.dstack(planes)),
    "yuyv": (1, 2, lambda y, u, v: np.dstack([y, np.dstack([u, v]).reshape(y.shape)])),
    "uyvy": (1, 2, lambda y, u, v: np.dstack([np.dstack([u, v]).reshape(y.shape), y])),
}


@pytest.mark.parametrize("format", LAYOUTS)
def test_yuv_comes_apart_and_goes_together(device, format):
    down, across, pack = LAYOUTS[format]
    shapes = (38, 54), *[(38 // down, 54 // across)] * 2
    planes = [noise(shape, seed=seed) for seed, shape in enumerate(shapes)]
    if format == "p010":
        planes = [plane * np.uint16(4) for plane in planes]
    same(apply(lambda *s: n.combine_channels(*s, format=format), *planes, device=device), pack(*planes))
    results = apply(
        lambda s: [n.extract_channel(s, c) for c in ("y", 1, "v")],
        pack(*planes),
        device=device,
        format=format,
    )
    for result, plane in zip(results, planes, strict=True):
        same(result, plane)


def test_colours_come_apart_and_go_together(device):
    def build(s):
        blue, green, red, alpha = (n.extract_channel(s, channel) for channel in ("b", 1, "r", "a"))
        return (
            alpha,
            n.combine_channels(red, green, blue),
            n.convert(n.combine_channels(blue, green, red, alpha, format="bgra"), "gray"),
            n.extract_channel(n.combine_channels(red, blue), 1),
        )

    for shape, dtype in ((SIZES[0], "uint8"), (SIZES[2], "uint8"), (SIZES[2], "uint16")):
        image = noise((*shape, 4), dtype)
        alpha, rgb, gray, blue = apply(build, image, device=device, format="bgra")
        same(alpha, cv2.extractChannel(image, 3))
        same(rgb, cv2.merge(cv2.split(image)[2::-1]))
        same(gray, cv2.cvtColor(image, cv2.COLOR_BGRA2GRAY))
        same(blue, image[..., 0])


def test_a_colour_of_yuv_is_converted(device):
    image = noise((57, 54))
    result = apply(lambda s: n.extract_channel(s, "b"), image, device=device, format="nv12")
    same(result, cv2.cvtColor(image, cv2.COLOR_YUV2RGB_NV12)[..., 2])


def test_the_channels_of_video_are_counted_as_rgb(data):
    s = n.video(data / "video" / "book.mkv")
    with Graph(rgb=s, last=n.extract_channel(s, 2), u=n.extract_channel(s, "u")).run("cpu") as run:
        frame = next(iter(run))
    same(frame["last"], frame["rgb"][..., 2])
    assert frame["u"].shape[1] == frame["rgb"].shape[1] // 2


def test_a_plane_is_read_in_place_and_has_edges_of_its_own(driver):
    image = noise((105, 264))
    graph = Graph(result=n.gaussian(n.extract_channel(n.frames([image], "i420"), "v")))
    [frame], stats, _ = finish(graph, driver, strict=True)
    same(frame["result"], cv2.GaussianBlur(image.ravel()[-35 * 132 :].reshape(35, 132), (5, 5), 0))
    assert device_stats(stats, driver).launches == 1


def test_one_plane_can_serve_twice(device):
    def build(s):
        inverse = n.bitwise_not(s)
        return n.combine_channels(s, inverse, inverse, format="i444"), inverse

    image = noise((37, 53))
    combined, inverse = apply(build, image, device=device)
    same(combined, stacked(image, ~image, ~image))
    same(inverse, ~image)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda s: n.extract_channel(s, "a"), "no channel 'a'; use 'y' or 0"),
        (lambda s: n.extract_channel(s, 1), "no channel 1"),
        (lambda s: n.extract_channel(s, "red"), "'red'.*'r'"),
        (lambda s: n.combine_channels(), "1 to 4 channels, not 0"),
        (lambda s: n.combine_channels(s, s, format="rgb"), "3 channels, not 2"),
        (lambda s: n.combine_channels(s, s, s, format="nv12"), "must be 3x2, not 6x4"),
        (lambda s: n.combine_channels(s, n.cast(s, "int16")), "one type.*uint8, int16"),
    ],
)
def test_wrong_arguments(build, message):
    with pytest.raises(GraphError, match=message):
        apply(build, noise((4, 6)), device="cpu")
