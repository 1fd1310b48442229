import cv2
import numpy as np
import pytest

from aclflow import GraphError, Param
from aclflow import nodes as n
from tests.support import SIZES, apply, noise, same

INTEGERS = ["uint8", "int8", "uint16", "int16", "int32", "uint32"]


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


def test_inputs_may_have_any_strides_and_byte_order(device):
    base = noise((74, 106), "uint16")
    for image in (
        base[::2, ::-2],
        base[:53, :37].T,
        np.broadcast_to(base[0, :53], (37, 53)),
        base[:37, :53].astype(">u2"),
    ):
        same(apply(lambda s: n.add(s, 0), image, device=device), image.astype("uint16"))


def test_threshold_with_values_of_its_own(device):
    image = noise((37, 53))
    result = apply(lambda s: n.threshold(s, 99, true_value=Param(7), false_value=200), image, device=device)
    same(result, np.where(image > 99, 7, 200).astype("u1"))


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32"])
def test_in_range_equals_opencv(device, dtype):
    image, low, high = noise((37, 53, 3)).astype(dtype), (20, -5, 100), (200, 180, 300)

    def build(s):
        return n.in_range(s, low, high), n.in_range(s, Param(low), Param(high)), n.in_range(s, 9, 8)

    fixed, variable, empty = apply(build, image, device=device)
    same(fixed, cv2.inRange(image, low, high))
    same(variable, fixed)
    same(empty, np.zeros((37, 53), "u1"))


def test_in_range_with_fractions_and_computed_bounds(device):
    def build(s):
        return (
            n.in_range(s, 10.2, 99.9, true_value=1, false_value=2),
            n.in_range(s, Param(10.2), Param(99.9), true_value=1, false_value=2),
            n.in_range(s, n.mean_stddev(s)[0], np.inf),
        )

    image = noise((37, 53))
    fixed, variable, bright = apply(build, image, device=device)
    same(fixed, np.where((image > 10) & (image < 100), 1, 2).astype("u1"))
    same(variable, fixed)
    same(bright, (image >= image.mean()) * np.uint8(255))


def test_in_range_of_a_tensor_is_by_element():
    tensor = noise((1, 3, 5, 7), "uint32")
    result = apply(lambda s: n.in_range(s, -1, 3e9), tensor, device="cpu")
    same(result, (tensor <= 3e9) * np.uint8(255))


@pytest.mark.parametrize("source", ["uint8", "int16", "uint32"])
def test_cast_wraps_and_shifts(device, source):
    image = noise((5, 40), source)
    ways = [(dtype, shift) for dtype in ("uint8", "int16", "int32") for shift in (0, -3, 7, 20)]

    def build(s):
        return [
            n.cast(s, dtype, shift=shift, overflow=way)
            for dtype, shift in ways
            for way in ("wrap", "saturate")
        ]

    results = iter(apply(build, image, device=device))
    for dtype, shift in ways:
        exact = image.astype(int) << shift if shift > 0 else image.astype(int) >> -shift
        same(next(results), exact.astype(dtype))
        same(next(results), exact.clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype))


def test_cast_scales(device):
    image = noise((37, 53), "uint16")

    def build(s):
        return (
            n.cast(s, "uint8", scale=Param(0.0051), offset=-20),
            n.cast(s, "float32", scale=1 / 65535),
            n.cast(s, "int8", scale=-0.5, overflow="wrap"),
        )

    stretched, unit, wrapped = apply(build, image, device=device)
    same(stretched, np.rint(image * 0.0051 - 20).clip(0, 255).astype("u1"), 1)
    same(unit, (image / 65535).astype("f4"), 1e-6)
    same(wrapped, np.rint(image * -0.5).astype(int).astype("i1"))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda s: n.cast(s, "uint8", overflow="clip"), "'clip'.*'saturate' or 'wrap'"),
        (lambda s: n.cast(n.cast(s, "float32"), "uint8", shift=1), "integers, not float32"),
        (lambda s: n.threshold(s, 1, true_value=256), "256.*0 to 255"),
        (lambda s: n.in_range(s, (1, 2), 9), "2 values.*3 channels"),
    ],
)
def test_wrong_arguments(build, message):
    with pytest.raises(GraphError, match=message):
        apply(build, noise((4, 6, 3)), device="cpu")


def test_a_whole_number_past_64_bits_is_taken_as_a_float():
    image = noise((4, 6))
    same(apply(lambda s: n.to_tensor(s, std=10**30), image, device="cpu")[0, 0], image / np.float32(1e30))
