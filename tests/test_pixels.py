import cv2
import numpy as np
import pytest
from support import CV_BORDERS, SIZES, apply, noise, same

from aclflow import Param
from aclflow import nodes as n

INTEGERS = ["uint8", "int8", "uint16", "int16", "int32", "uint32"]


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint16", "float32"])
def test_arithmetic_equals_opencv(device, dtype):
    a, b = noise((37, 53, 3), dtype), noise((37, 53, 3), dtype, 1)
    results = apply(lambda p, q: (n.add(p, q), n.subtract(p, q), n.absdiff(p, q)), a, b, device=device)
    for result, peer in zip(results, (cv2.add, cv2.subtract, cv2.absdiff), strict=True):
        same(result, peer(a, b))


def test_arithmetic_with_numbers_arrays_and_params(device):
    image, other = noise((37, 53, 3)), noise((37, 53, 3), seed=1)

    def build(s):
        return (
            n.add(s, 70),
            n.subtract(s, (1, -300, 20)),
            n.absdiff(s, Param(other)),
            n.add(s, Param([5, 6, -7])),
        )

    wide = image.astype(int)
    expected = wide + 70, wide - (1, -300, 20), abs(wide - other), wide + (5, 6, -7)  # noqa: RUF005
    for result, values in zip(apply(build, image, device=device), expected, strict=True):
        same(result, values.clip(0, 255).astype("uint8"))


def test_mixed_types_give_the_wider(device):
    a, b = noise((37, 53)), noise((37, 53), "int16")
    same(apply(n.add, a, b, device=device), cv2.add(a, b, dtype=cv2.CV_16S))


def test_rgb_and_bgr_are_matched_by_colour(device):
    same(
        apply(lambda s: n.absdiff(s, n.convert(s, "bgr")), noise((4, 20, 3)), device=device),
        np.zeros((4, 20, 3), "u1"),
    )


def test_threshold(device):
    for shape in SIZES:
        image = noise(shape)
        levels = [100, 99.5, -1, 255, Param(30.7)]
        results = apply(lambda s: [n.threshold(s, level) for level in levels], image, device=device)  # noqa: B023
        for result, level in zip(results, [100, 99.5, -1, 255, 30.7], strict=True):
            same(result, cv2.threshold(image, level, 255, cv2.THRESH_BINARY)[1])


def test_threshold_of_other_types_and_at_a_computed_level(device):
    for dtype in ("int16", "uint32", "float32"):
        image = noise((37, 53), dtype)
        same(apply(lambda s: n.threshold(s, 20.5), image, device=device), (image > 20.5) * np.uint8(255))
    image = noise((37, 53))
    result = apply(lambda s: n.threshold(s, n.mean_stddev(s)[0]), image, device=device)
    same(result, (image > image.mean()) * np.uint8(255))


@pytest.mark.parametrize("source", [*INTEGERS, "float32"])
def test_cast_saturates(device, source):
    image = noise((5, 40), source)
    if source == "float32":
        image[0, :12] = 0.5, 1.5, 2.5, -0.5, 255.5, 3e9, 5e9, -3e9, np.inf, -np.inf, 2**31, 32767.5
    results = apply(lambda s: [n.cast(s, dtype) for dtype in (*INTEGERS, "float32")], image, device=device)
    for result, dtype in zip(results, INTEGERS, strict=False):
        same(
            result, np.rint(image.astype(float)).clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
        )
    same(results[-1], image.astype("float32"))


def test_float16_converts_exactly(device):
    every = np.arange(1 << 16, dtype="uint16").view("float16").reshape(256, 256)
    same(apply(lambda s: n.cast(s, "float32"), every, device=device), every.astype("float32"))
    floats = noise((256, 256), "float32") * np.float32(2) ** (noise((256, 256)) % 44 - np.float32(33))
    with np.errstate(over="ignore"):
        same(apply(lambda s: n.cast(s, "float16"), floats, device=device), floats.astype("float16"))


def test_to_tensor(device):
    image, mean, std = noise((37, 53, 3)), (120, 110.5, 100), (58, 57, 56)
    expected = (image.astype("f4") - np.float32(mean)) / np.float32(std)
    same(
        apply(lambda s: n.to_tensor(s, mean, std), image, device=device),
        expected.transpose(2, 0, 1)[None],
        1e-6,
    )
    same(apply(n.to_tensor, image[..., 0], device=device), image[None, None, ..., 0].astype("f4"))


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


def test_inputs_may_have_any_strides_and_byte_order(device):
    base = noise((74, 106), "uint16")
    for image in (
        base[::2, ::-2],
        base[:53, :37].T,
        np.broadcast_to(base[0, :53], (37, 53)),
        base[:37, :53].astype(">u2"),
    ):
        same(apply(lambda s: n.add(s, 0), image, device=device), image.astype("uint16"))
