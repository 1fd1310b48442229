import cv2
import numpy as np
import pytest

from aclflow import GraphError, Param
from aclflow import nodes as n
from tests.support import CV_BORDERS, SIZES, apply, noise, same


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
    for shape, width in (((1, 1), 2), ((3, 2), 9), ((37, 53), 4), ((5, 5), 0)):
        image = noise((*shape, 3))
        result = apply(lambda s: n.fill_border(s, width, border=border, value=7), image, device=device)  # noqa: B023
        same(result, cv2.copyMakeBorder(image, *[width] * 4, CV_BORDERS[border], value=(7, 7, 7)))


@pytest.mark.parametrize("dtype", ["float16", "uint32"])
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


@pytest.mark.parametrize("channels", [(), (3,)])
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
    for dtype, channels, tolerance in (("uint16", (), 1), ("int16", (4,), 1), ("float32", (), 1e-2)):
        image = noise((37, 53, *channels), dtype)
        same(
            apply(lambda s: n.resize(s, width=80, height=21), image, device=device),
            cv2.resize(image, (80, 21)),
            tolerance,
        )


def resizes(image, sizes, method, device):
    return apply(
        lambda s: [n.resize(s, width=w, height=h, method=method) for w, h in sizes], image, device=device
    )


def test_area_equals_opencv_for_whole_factors_and_enlargements(device):
    image, sizes = (
        noise((48, 264)),
        [(132, 24), (33, 8), (301, 77), (101, 96), (264, 48)],
    )
    for result, size in zip(resizes(image, sizes, "area", device), sizes, strict=True):
        same(result, cv2.resize(image, size, interpolation=cv2.INTER_AREA))


@pytest.mark.parametrize(("dtype", "channels"), [("uint8", (3,)), ("float32", ())])
def test_area_at_any_ratio(device, dtype, channels):
    image, sizes = noise((71, 301, *channels), dtype), [(201, 70), (17, 3)]
    for result, size in zip(resizes(image, sizes, "area", device), sizes, strict=True):
        same(result, cv2.resize(image, size, interpolation=cv2.INTER_AREA), 0.03 if dtype == "float32" else 1)


def test_area_keeps_a_flat_image_flat():
    for shape, size in (((1, 1), (3, 2)), ((1, 4099), (2, 1)), ((601, 70), (1, 1)), ((37, 53), (36, 7))):
        [result] = resizes(np.full(shape, 65535, "uint16"), [size], "area", "cpu")
        same(result, np.full(size[::-1], 65535, "uint16"))


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_exactly_half_the_size_rounds_as_opencv(channels):
    image = noise((20, 66, channels))
    for method, flag in (("bilinear", cv2.INTER_LINEAR), ("area", cv2.INTER_AREA)):
        [result] = resizes(image, [(33, 10)], method, "cpu")
        same(result, cv2.resize(image, (33, 10), interpolation=flag).reshape(10, 33, channels))


def symmetries(s):
    flips = [n.flip(s, direction) for direction in ("horizontal", "vertical", "both")]
    return [*flips, n.transpose(s), *(n.rotate(s, degrees) for degrees in (90, 180, -90.0, 360))]


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        *((shape, "uint8") for shape in SIZES),
        ((37, 53, 3), "uint8"),
        ((37, 53), "int16"),
    ],
)
def test_flips_and_quarter_turns_equal_opencv(device, shape, dtype):
    image = noise(shape, dtype)
    turns = cv2.ROTATE_90_COUNTERCLOCKWISE, cv2.ROTATE_180, cv2.ROTATE_90_CLOCKWISE
    expected = [
        *(cv2.flip(image, code) for code in (1, 0, -1)),
        cv2.transpose(image),
        *(cv2.rotate(image, code) for code in turns),
        image,
    ]
    for result, peer in zip(apply(symmetries, image, device=device), expected, strict=True):
        same(result, peer)


def test_turns_and_borders_at_4k(device):
    image = noise((2160, 3840))
    turned, larger = apply(lambda s: (n.rotate(s, 270), n.fill_border(s, 5)), image, device=device)
    assert np.array_equal(turned, np.rot90(image, 3))
    assert np.array_equal(larger, np.pad(image, 5, "reflect"))


@pytest.mark.parametrize(("channels", "dtype"), [(2, "int64")])
def test_wide_pixels_turn_and_take_a_border(device, channels, dtype):
    image = noise((19, 70, channels), dtype)
    turned, larger = apply(
        lambda s: (n.rotate(s, 90), n.fill_border(s, 1, "replicate")), image, device=device
    )
    assert np.array_equal(turned, np.rot90(image))
    assert np.array_equal(larger, np.pad(image, [(1, 1), (1, 1), (0, 0)], "edge"))


@pytest.mark.parametrize("depth", [3, 7])
def test_each_plane_of_a_tensor_moves_alone(device, depth):
    tensor = noise((1, depth, 21, 35))
    turned, small = apply(
        lambda s: (n.rotate(s, 90), n.resize(s, width=13, height=9, method="area")), tensor, device=device
    )
    same(turned, np.rot90(tensor, axes=(2, 3)))
    same(small[0], [cv2.resize(plane, (13, 9), interpolation=cv2.INTER_AREA) for plane in tensor[0]], 1)


def test_rotation_by_any_angle(device):
    image, angle = noise((37, 53)), Param(0)
    for angle.value in (30, -101.5, 180):
        matrix = cv2.getRotationMatrix2D((26, 18), angle.value, 1)
        result = apply(lambda s: n.rotate(s, angle, expand=False), image, device=device)
        same(result, cv2.warpAffine(image, matrix, (53, 37)), 1)
    matrix = cv2.getRotationMatrix2D((26, 18), 30, 1) + np.array([[0, 0, 6], [0, 0, 11]])
    same(apply(lambda s: n.rotate(s, 30), image, device=device), cv2.warpAffine(image, matrix, (65, 59)), 1)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda s: n.flip(s, 1), "'horizontal'"),
        (lambda s: n.rotate(s, Param(10)), "expand=False"),
        (lambda s: n.rotate(s, np.inf), "degrees=inf"),
        (lambda s: n.resize(s, width=3, height=3, method="cubic"), "'area'"),
        (lambda s: n.resize(n.cast(s, "int32"), width=3, height=3, method="area"), "uint8.*not int32"),
    ],
)
def test_wrong_arguments_say_what_is_valid(build, message):
    with pytest.raises(GraphError, match=message):
        apply(build, noise((4, 4)), device="cpu")
