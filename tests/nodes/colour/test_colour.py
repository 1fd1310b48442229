import cv2
import numpy as np
import pytest

from aclflow import Graph, GraphError
from aclflow import nodes as n
from tests.support import apply, finish, noise, same

SHAPES = {"nv12": (57, 54), "nv21": (57, 54), "i420": (57, 54), "yuyv": (38, 54, 2), "uyvy": (38, 54, 2)}
CELLS = "rggb", "bggr", "grbg", "gbrg"
FORMATS = ["rgb", "bgr", "rgba", "bgra", "hsv", "p010", "i422", "i444", "yuv444", *SHAPES]
FORMATS += [f"bayer_{cell}" for cell in CELLS]
STANDARDS = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722), "bt2020": (0.2627, 0.0593)}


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


@pytest.mark.parametrize("target", ["i420", "yuyv", "uyvy"])
def test_rgb_to_yuv_equals_opencv(device, target):
    image = noise((38, 54, 3))
    expected = cv2.cvtColor(image, getattr(cv2, f"COLOR_RGB2YUV_{target.upper()}"))
    same(converted(image, "rgb", target, device), expected)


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


def described(build, image, device, format=None, **coding):
    s = n.input("image", format, **coding)
    graph = Graph(**{f"out{number}": each for number, each in enumerate(build(s))})
    return list(graph.apply(image=image, device=device, strict=True).values())


def deep_noise(shape, bits):
    return noise(shape) if bits == 8 else noise(shape, "uint16") >> (16 - bits)


def quantised(values, bits):
    return np.rint(values).clip(0, 2**bits - 1).astype("u1" if bits == 8 else "u2")


def levels(bits, full_range):
    """The offsets and spans of Y, U and V."""
    step = 2 ** (bits - 8)
    spans = [2**bits - 1] * 3 if full_range else np.array([219, 224, 224]) * step
    return np.array([0 if full_range else 16, 128, 128]) * step, spans


def standard_rgb(yuv, bits, matrix, full_range):
    """On a scale of 0 to 1."""
    (red, blue), (offsets, spans) = STANDARDS[matrix], levels(bits, full_range)
    y, u, v = np.moveaxis((yuv - offsets) / spans, -1, 0)
    r, b = y + 2 * (1 - red) * v, y + 2 * (1 - blue) * u
    return np.dstack([r, (y - red * r - blue * b) / (1 - red - blue), b])


def standard_yuv(rgb, bits, matrix, full_range):
    (red, blue), (offsets, spans) = STANDARDS[matrix], levels(bits, full_range)
    y = rgb @ (red, 1 - red - blue, blue)
    yuv = np.dstack([y, (rgb[..., 2] - y) / (2 - 2 * blue), (rgb[..., 0] - y) / (2 - 2 * red)])
    return quantised(yuv * spans + offsets, bits)


@pytest.mark.parametrize(
    ("bits", "matrix", "full_range"),
    [
        (8, "bt709", False),
        (8, "bt601", True),
        (10, "bt2020", False),
        (12, "bt709", True),
        (16, "bt601", False),
    ],
)
def test_matrices_ranges_and_depths_follow_the_standards(device, bits, matrix, full_range):
    image, coding = deep_noise((9, 53, 3), bits), {"matrix": matrix, "full_range": full_range}

    def decoded(s):
        return n.convert(s, "rgb"), n.convert(s, "rgb", bits=8), n.convert(s, "gray")

    rgb, rgb8, gray = described(decoded, image, device, "yuv444", bits=bits, **coding)
    expected, peak = standard_rgb(image, bits, matrix, full_range), 2**bits - 1
    same(rgb, quantised(expected * peak, bits), 1)
    same(rgb8, quantised(expected * 255, 8), 1)
    (black, *_), (span, *_) = levels(bits, full_range)
    same(gray, quantised((image[..., 0] - black) / span * peak, bits))
    [yuv] = described(lambda s: [n.convert(s, "yuv444", **coding)], image, device, bits=bits)
    same(yuv, standard_yuv(image / peak, bits, matrix, full_range), 1)


def test_yuv_changes_its_matrix_range_and_depth(device):
    rgb = noise((9, 53, 3)) / 255
    image = standard_yuv(rgb, 10, "bt709", True)

    def build(s):
        limited = n.convert(s, "yuv444", matrix="bt601", full_range=False)
        return n.convert(s, bits=8), n.convert(s, bits=12), limited, n.convert(limited, bits=8)

    bytes_, deeper, limited, limited8 = described(
        build, image, device, "yuv444", bits=10, matrix="bt709", full_range=True
    )
    seen = standard_rgb(image, 10, "bt709", True)
    same(bytes_, standard_yuv(seen, 8, "bt709", True), 1)
    same(deeper, standard_yuv(seen, 12, "bt709", True), 1)
    same(limited, standard_yuv(seen, 10, "bt601", False), 1)
    same(limited8, ((limited + 2) >> 2).astype("u1"))


def test_depths_keep_white_white(device):
    image = np.arange(1 << 16).reshape(256, 256)
    for own in (8, 10, 16):
        given = quantised(image % 2**own, own)
        results = described(lambda s: [n.convert(s, bits=b) for b in (8, 12, 16)], given, device, bits=own)
        for result, bits in zip(results, (8, 12, 16), strict=True):
            same(result, quantised(given / (2**own - 1) * (2**bits - 1), bits))


def test_p010_is_10_bit_nv12_in_the_high_bits(device):
    low = deep_noise((57, 54), 10)

    def build(s):
        return n.convert(s, "rgb"), n.convert(s, "i420"), n.convert(s, "p010"), n.extract_channel(s, "v")

    results = described(build, low << 6, device, "p010")
    for result, expected in zip(results, described(build, low, "cpu", "nv12", bits=10), strict=True):
        same(result, expected, 1)
    same(results[1][:38], low[:38])
    same(results[2], low << 6)


def test_frames_carry_their_depth_through_other_nodes():
    image = deep_noise((9, 53), 10)
    s = n.map(np.copy, n.frames([image], bits=10))
    [frame] = finish(Graph(counts=n.histogram(s, bins=4), rgba=n.convert(s, "rgba")))[0]
    assert frame["counts"].tolist() == np.bincount(image.ravel() >> 8).tolist()
    same(frame["rgba"], np.dstack([image] * 3 + [np.full_like(image, 1023)]))


def test_hsv_agrees_with_opencv(device):
    image = noise((700, 1024, 3))
    image[0], image[1] = image[0, :, :1], image[1] >> 6  # gray, and nearly black
    same(converted(image, "bgr", "hsv", device), cv2.cvtColor(image, cv2.COLOR_BGR2HSV))
    same(converted(image, "hsv", "rgb", device), cv2.cvtColor(image, cv2.COLOR_HSV2RGB), 1)


def test_hsv_of_floats(device):
    image = noise((37, 53, 3)) / np.float32(255)
    image[0], image[1] = 0, 0.5
    hsv = cv2.cvtColor(image, cv2.COLOR_RGB2HSV)
    same(converted(image, "rgb", "hsv", device), hsv, 1e-2)
    same(converted(hsv, "hsv", "rgb", device), cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB), 1e-5)


@pytest.mark.parametrize(("cell", "dtype"), [*((cell, "uint8") for cell in CELLS), ("grbg", "uint16")])
def test_demosaicing_equals_opencv(device, cell, dtype):
    def build(s):
        return n.convert(s, "bgr"), n.convert(s, "gray")

    for shape in [(37, 53), (70, 264), *([(3, 4)] if cell == "grbg" else [])]:
        image, name = noise(shape, dtype), f"COLOR_Bayer{cell.upper()}2"
        bgr, gray = apply(build, image, device=device, format=f"bayer_{cell}")
        same(bgr, cv2.cvtColor(image, getattr(cv2, name + "BGR")))
        same(gray, cv2.cvtColor(image, getattr(cv2, name + "GRAY")))


def test_tiny_mosaics_are_interpolated(device):
    colour = np.full((2, 2, 3), (200, 90, 10), "u1")
    same(converted(np.array([[200, 90], [90, 10]], "u1"), "bayer_rggb", "rgb", device), colour)
    same(converted(np.array([[7]], "u1"), "bayer_rggb", "rgb", device), np.full((1, 1, 3), 7, "u1"))


def test_mosaics_of_floats_and_from_rgb(device):
    image = noise((37, 53, 3))

    def build(s):
        mosaic = n.convert(s, "bayer_gbrg")
        floats = n.combine_channels(n.cast(n.extract_channel(s, "g"), "float32"), format="bayer_gbrg")
        return mosaic, n.convert(floats, "rgb")

    mosaic, floats = apply(build, image, device=device)
    expected = image[..., 1].copy()
    expected[::2, 1::2], expected[1::2, ::2] = image[::2, 1::2, 2], image[1::2, ::2, 0]
    same(mosaic, expected)
    same(floats, cv2.cvtColor(image[..., 1].copy(), cv2.COLOR_BayerGBRG2RGB).astype("f4"), 0.5)


def test_bayer_becomes_rgb_or_gray_when_a_node_needs_it(device):
    image = noise((37, 53), "uint16")
    blurred, channel = apply(
        lambda s: (n.box(s, size=3), n.combine_channels(s)), image, device=device, format="bayer_bggr"
    )
    same(blurred, cv2.blur(cv2.cvtColor(image, cv2.COLOR_BayerBGGR2RGB), (3, 3)), 1)
    same(channel, cv2.cvtColor(image, cv2.COLOR_BayerBGGR2GRAY))


@pytest.mark.parametrize("source", FORMATS)
def test_any_format_becomes_any_other(source):
    image = np.full((4, 6, 3), (200, 90, 30), "u1")

    def build(s):
        s = n.convert(s, source)
        return [
            n.convert(n.convert(s, target, bits=8 if target == "hsv" else None), "rgb", bits=8)
            for target in FORMATS
        ]

    for result in apply(build, image, device="cpu"):
        same(result, image, 3)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda s: n.convert(s), "a format or a depth"),
        (lambda s: n.convert(s, "rgb", bits=17), "17.*8 to 16"),
        (lambda s: n.convert(s, "p010", bits=12), "p010 has 10 bits"),
        (lambda s: n.convert(s, "rgb", matrix="bt709"), "describe YUV.*nv12"),
        (lambda s: n.convert(s, "nv12", matrix="709"), "'709'.*'bt709'"),
        (lambda s: n.convert(s, "nv12", full_range="yes"), "True or False"),
        (lambda s: n.convert(s, "hsv", bits=10), "uint8.*not uint16"),
        (lambda s: n.convert(n.cast(s, "int16"), bits=8), "uint8 or uint16, not int16"),
        (lambda s: n.convert(n.cast(s, "float32"), "i420"), "uint8 or uint16, not float32"),
    ],
)
def test_wrong_arguments(build, message):
    with pytest.raises(GraphError, match=message):
        apply(build, noise((4, 6, 3)), device="cpu")


def test_a_stated_depth_must_suit_the_type():
    for coding in ({"bits": 10}, {"format": "p010"}):
        with pytest.raises(GraphError, match="10-bit samples are held in uint16, not uint8"):
            described(lambda s: [s], noise((6, 4)), "cpu", **coding)
