import cv2
import numpy as np
import pytest

from aclflow import Graph, GraphError, Param
from aclflow import nodes as n
from tests.support import SIZES, apply, noise, rotation, same


def saturated(values, dtype):
    return values.clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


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


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16", "int32"])
def test_both_overflow_policies_are_exact(device, dtype):
    a, b = noise((9, 53), dtype), noise((9, 53), dtype, 1)
    b[:4] >>= noise((4, 53)) % (8 * b.itemsize)  # so that some products fit
    a[:2] >>= 4 * a.itemsize
    ends = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1, -1]).astype(dtype)
    a[-1, :25], b[-1, :25] = ends.repeat(5), np.tile(ends, 5)

    def build(p, q):
        nodes = n.add, n.subtract, n.multiply
        return [
            *(each(p, q, overflow=way) for each in nodes for way in ("wrap", "saturate")),
            n.absdiff(p, q),
        ]

    results, p, q = iter(apply(build, a, b, device=device)), a.astype(int), b.astype(int)
    for exact in (p + q, p - q, p * q):
        same(next(results), exact.astype(dtype))
        same(next(results), saturated(exact, dtype))
    same(next(results), saturated(abs(p - q), dtype))


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("uint8", 1), ("int16", 1), ("uint16", 1), ("float32", 1e-4)]
)
def test_scaled_products_and_blends_agree_with_opencv(device, dtype, tolerance):
    a, b = noise((37, 53), dtype), noise((37, 53), dtype, 1)
    scale = 1 / float(a.max())

    def build(p, q):
        return (
            n.multiply(p, q, scale=scale),
            n.add_weighted(p, q, alpha=Param(0.3)),
            n.add_weighted(p, q, alpha=1.5, beta=-0.5, offset=7),
        )

    product, faded, sharpened = apply(build, a, b, device=device)
    same(product, cv2.multiply(a, b, scale=scale), tolerance)
    same(faded, cv2.addWeighted(a, 0.3, b, 0.7, 0), tolerance)
    same(sharpened, cv2.addWeighted(a, 1.5, b, -0.5, 7), tolerance)


def test_constant_factors_keep_their_fractions(device):
    image, field = noise((37, 53, 3)), noise((37, 53)) / 128

    def build(s):
        return (
            n.multiply(s, 1.5),
            n.multiply(s, Param([1, 0.25, 2])),
            n.multiply(s, field),
            n.multiply(s, 3, overflow="wrap"),
            n.add(s, 1_000_001, overflow="wrap"),
        )

    *scaled, tripled, added = apply(build, image, device=device)
    for result, factor in zip(scaled, (1.5, (1, 0.25, 2), field[..., None]), strict=True):
        same(result, saturated(np.rint(image * np.array(factor)), "u1"))
    same(tripled, image * np.uint8(3))
    same(added, image + np.uint8(1_000_001 % 256))


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint32", "bool"])
def test_bitwise(device, dtype):
    def build(p, q):
        return (
            n.bitwise_and(p, q),
            n.bitwise_or(p, q),
            n.bitwise_xor(p, q),
            n.bitwise_not(p),
            n.bitwise_and(p, 1),
        )

    for shape in SIZES if dtype == "uint8" else [(37, 53)]:
        a, b = (noise(shape, seed=i) > 99 if dtype == "bool" else noise(shape, dtype, i) for i in range(2))
        expected = a & b, a | b, a ^ b, ~a, a & np.ones_like(a)
        for result, values in zip(apply(build, a, b, device=device), expected, strict=True):
            same(result, values)


def test_bit_patterns_may_exceed_the_type(device):
    image = noise((9, 53), "int32")
    result = apply(lambda s: n.bitwise_xor(s, 0xFF00_0000), image, device=device)
    same(result, (image.view("u4") ^ 0xFF00_0000).view("i4"))


def test_an_array_may_have_the_image_type(device):
    image, other = noise((37, 53)), noise((37, 53), seed=1)
    same(apply(lambda s: n.subtract(s, other), image, device=device), cv2.subtract(image, other))


def test_a_mask_applies_to_every_channel(device):
    image, mask = noise((37, 53, 3)), (noise((37, 53)) > 99) * np.uint8(255)

    def build(p, m):
        return n.bitwise_and(p, m), n.bitwise_and(m, p), n.multiply(p, m, scale=1 / 255)

    for result in apply(build, image, mask, device=device):
        same(result, cv2.bitwise_and(image, image, mask=mask))


def test_a_number_may_come_first():
    image = noise((5, 7))
    result = apply(lambda s: n.subtract(n.count_nonzero(s), s), image, device="cpu")
    same(result, saturated(np.count_nonzero(image) - image.astype(int), "u1"))


def test_results_stay_within_the_bit_depth(device):
    image = noise((37, 53), "uint16") >> 6

    def build(s):
        s = n.combine_channels(s, bits=10)
        return n.add(s, s), n.add(s, 900, overflow="wrap"), n.bitwise_not(s), n.add(n.cast(s, "uint16"), s)

    expected = np.minimum(2 * image, 1023), (image + 900) % 1024, 1023 - image, 2 * image
    for result, values in zip(apply(build, image, device=device), expected, strict=True):
        same(result, values)


def test_lookup_equals_opencv(device):
    plain, coloured = noise(256, seed=1), noise((256, 3), seed=2)

    def build(gray, rgb):
        return (
            n.lookup(gray, plain.tolist()),
            n.lookup(rgb, plain),
            n.lookup(rgb, coloured),
            n.lookup(gray, coloured),
        )

    for shape in rotation.share(SIZES, 2):
        gray, rgb = noise(shape), noise((*shape, 3))
        expected = cv2.LUT(gray, plain), cv2.LUT(rgb, plain), cv2.LUT(rgb, coloured[None]), coloured[gray]
        for result, values in zip(apply(build, gray, rgb, device=device), expected, strict=True):
            same(result, values)


def test_lookup_of_16_bits(device):
    whole, short, floats = noise(65536, "int16", 1), noise(1000, "uint16", 2), noise(65536, "float32", 3)
    unsigned, signed = noise((37, 53), "uint16"), noise((37, 53), "int16") >> 5

    def build(u, s):
        return (
            n.lookup(u, whole),
            n.lookup(s, whole),
            n.lookup(s, short),
            n.lookup(u, floats),
            n.lookup(u, floats, dtype="uint8"),
        )

    index = signed.astype(int)
    expected = (
        whole[unsigned],
        whole[index + 32768],
        short[(index + 500).clip(0, 999)],
        floats[unsigned],
        saturated(np.rint(floats), "u1")[unsigned],
    )
    for result, values in zip(apply(build, unsigned, signed, device=device), expected, strict=True):
        same(result, values)


def test_a_table_can_state_its_bit_depth():
    image, table = noise((9, 53)), np.arange(256, dtype="u2") * 5
    result = apply(lambda s: n.bitwise_not(n.lookup(s, table, bits=10)), image, device="cpu")
    same(result, 1023 - np.minimum(table, 1023)[image])


def test_a_table_can_change(device):
    image, table = noise((37, 53)), Param(np.arange(256))
    with Graph(result=n.lookup(n.input("image"), table)).run(device, strict=True) as run:
        same(run.submit(image=image)["result"], image)
        table.value = 300.0 - np.arange(256)
        same(run.submit(image=image)["result"], saturated(300 - image.astype(int), "u1"))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda s: n.add(s, s, overflow="clip"), "'clip'.*'saturate' or 'wrap'"),
        (lambda s: n.add(s, "one"), "numbers, not 'one'"),
        (lambda s: n.add(s, n.convert(s, "gray")), "same shape"),
        (lambda s: n.multiply(s, np.ones((6, 4))), "same shape"),
        (lambda s: n.bitwise_or(n.cast(s, "float32"), 1), "uint8.*not float32"),
        (lambda s: n.lookup(n.cast(s, "int32"), [1]), "int16, not int32"),
        (lambda s: n.lookup(s, np.ones((256, 2))), "2 columns"),
        (lambda s: n.lookup(s, 5), r"shape \(\)"),
        (lambda s: n.accumulate_squared(s, shift=16), "16.*0 to 15"),
    ],
)
def test_wrong_arguments(build, message):
    with pytest.raises(GraphError, match=message):
        apply(build, noise((4, 6, 3)), device="cpu")
