import cv2
import numpy as np
import pytest
from support import apply, noise, same

from aclflow import nodes as n

SHAPES = {"nv12": (57, 54), "nv21": (57, 54), "i420": (57, 54), "yuyv": (38, 54, 2), "uyvy": (38, 54, 2)}


def converted(image, source, target, device):
    return apply(lambda s: n.convert(s, target), image, device=device, format=source)


@pytest.mark.parametrize("source", SHAPES)
def test_yuv_to_rgb_equals_opencv(device, source):
    image = noise(SHAPES[source])
    same(
        converted(image, source, "rgb", device),
        cv2.cvtColor(image, getattr(cv2, f"COLOR_YUV2RGB_{source.upper()}")),
    )


@pytest.mark.parametrize(
    ("source", "target"),
    [("rgb", "gray"), ("bgr", "gray"), ("rgb", "bgr"), ("rgb", "rgba"), ("bgra", "rgb"), ("gray", "rgb")],
)
def test_between_rgb_and_gray_equals_opencv(device, source, target):
    image = noise((37, 53) if source == "gray" else (37, 53, len(source)))
    code = getattr(cv2, f"COLOR_{source.upper()}2{target.upper()}")
    same(converted(image, source, target, device), cv2.cvtColor(image, code))


def test_gray_of_deeper_types(device):
    for dtype, tolerance in (("uint16", 0), ("float32", 1e-3)):
        image = noise((37, 53, 3), dtype)
        same(converted(image, "rgb", "gray", device), cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), tolerance)


@pytest.mark.parametrize(("target", "tolerance"), [("i420", 0), ("yuyv", 1), ("uyvy", 1)])
def test_rgb_to_yuv_agrees_with_opencv(device, target, tolerance):
    image = noise((38, 54, 3))
    expected = cv2.cvtColor(image, getattr(cv2, f"COLOR_RGB2YUV_{target.upper()}"))
    same(converted(image, "rgb", target, device), expected, tolerance)


def test_gray_is_full_range(device):
    image = np.vstack([np.arange(256, dtype="u1").reshape(4, 64), noise((2, 64))])
    same(
        converted(image, "nv12", "gray", device),
        np.rint((image[:4] - 16.0) * 255 / 219).clip(0, 255).astype("u1"),
    )


def test_between_yuv_layouts_samples_only_move(device):
    y, u, v = noise((38, 54)), noise((19, 27), seed=1), noise((19, 27), seed=2)
    i420 = np.concatenate([y.ravel(), u.ravel(), v.ravel()]).reshape(57, 54)

    def build(s):
        return n.convert(s, "nv21"), n.convert(s, "yuv444"), n.convert(n.convert(s, "uyvy"), "i420")

    nv21, yuv444, back = apply(build, i420, device=device, format="i420")
    same(nv21, np.vstack([y, np.dstack([v, u]).reshape(19, 54)]))
    same(yuv444, np.dstack([y, u.repeat(2, 0).repeat(2, 1), v.repeat(2, 0).repeat(2, 1)]))
    same(back, i420)


def test_yuv_becomes_rgb_when_a_node_needs_it(device):
    image = noise((105, 264))
    result = apply(
        lambda s: n.to_tensor(n.resize(s, width=90, height=31)), image, device=device, format="nv12"
    )
    expected = cv2.resize(cv2.cvtColor(image, cv2.COLOR_YUV2RGB_NV12), (90, 31))
    same(result, expected.transpose(2, 0, 1)[None].astype("f4"))
