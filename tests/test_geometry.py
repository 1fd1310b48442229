import cv2
import numpy as np
import pytest
from support import CV_BORDERS, apply, noise, same

from aclflow import Param
from aclflow import nodes as n

INTEGERS = ["uint8", "int8", "uint16", "int16", "int32", "uint32"]


def test_crop(device):
    image = noise((70, 264, 3))
    same(apply(lambda s: n.crop(s, x=7, y=3, width=41, height=20), image, device=device), image[3:23, 7:48])


def test_a_crop_has_edges_of_its_own(device):
    image = noise((70, 264))
    result = apply(lambda s: n.gaussian(n.crop(s, x=7, y=3, width=41, height=20)), image, device=device)
    same(result, cv2.GaussianBlur(image[3:23, 7:48].copy(), (5, 5), 0))


def test_a_moving_crop_stops_at_the_edge(device):
    image, x = noise((70, 264)), Param(0)
    for x.value, left in ((9, 9), (999, 224), (-4, 0)):
        same(
            apply(lambda s: n.crop(s, x=x, y=1, width=40, height=9), image, device=device),
            image[1:10, left : left + 40],
        )


@pytest.mark.parametrize("border", CV_BORDERS)
def test_fill_border_equals_opencv(device, border):
    for shape, width in (((1, 1), 2), ((3, 2), 9), ((37, 53), 4), ((37, 53, 3), 4), ((5, 5), 0)):
        image = noise(shape)
        result = apply(lambda s: n.fill_border(s, width, border=border, value=7), image, device=device)  # noqa: B023
        same(result, cv2.copyMakeBorder(image, *[width] * 4, CV_BORDERS[border], value=(7, 7, 7)))


@pytest.mark.parametrize("dtype", [*INTEGERS[1:], "float16", "float32"])
def test_fill_border_on_tensors(device, dtype):
    tensor, pad = noise((2, 3, 9, 21), dtype), [(0, 0), (0, 0), (2, 2), (2, 2)]
    results = apply(
        lambda s: [
            n.fill_border(s, 2, border=mode, value=100) for mode in ("constant", "replicate", "undefined")
        ],
        tensor,
        device=device,
    )
    same(results[0], np.pad(tensor, pad, constant_values=100))
    same(results[1], np.pad(tensor, pad, "edge"))
    same(results[2][..., 2:-2, 2:-2], tensor)


@pytest.mark.parametrize("channels", [(), (3,), (4,)])
@pytest.mark.parametrize(("method", "flag"), [("bilinear", cv2.INTER_LINEAR), ("nearest", cv2.INTER_NEAREST)])
def test_resize_equals_opencv(device, method, flag, channels):
    for shape, (width, height) in (
        ((70, 264), (101, 33)),
        ((37, 53), (131, 90)),
        ((70, 264), (132, 35)),
        ((1, 1), (3, 2)),
    ):
        image = noise(shape + channels)
        result = apply(lambda s: n.resize(s, width=width, height=height, method=method), image, device=device)  # noqa: B023
        same(result, cv2.resize(image, (width, height), interpolation=flag))


def test_resize_of_other_types(device):
    for dtype, tolerance in (("uint16", 1), ("int16", 1), ("float32", 1e-2)):
        image = noise((37, 53), dtype)
        same(
            apply(lambda s: n.resize(s, width=80, height=21), image, device=device),
            cv2.resize(image, (80, 21)),
            tolerance,
        )
