from itertools import pairwise

import cv2
import pytest

from aclflow import GraphError
from aclflow import nodes as n
from tests.support import CV_BORDERS, apply, noise, same

IMAGES = [((37, 53, 3), "uint8"), ((70, 264), "uint16")]
SMALL = [(height, width) for height in (1, 2, 3, 6) for width in (1, 2, 3, 4, 5)]


def halves(image, levels, border="reflect"):
    pyramid = [image]
    while len(pyramid) < levels:
        pyramid.append(cv2.pyrDown(pyramid[-1], borderType=CV_BORDERS[border]))
    return pyramid


def all_same(results, expected):
    for result, peer in zip(results, expected, strict=True):
        same(result, peer)


def check_gaussian(image, border, device):
    all_same(
        apply(lambda s: n.gaussian_pyramid(s, 3, border=border), image, device=device),
        halves(image, 3, border),
    )


def check_laplacian(image, device, levels=3):
    def build(s):
        pyramid = n.laplacian_pyramid(s, levels)
        return [*pyramid, n.laplacian_reconstruct(pyramid, dtype=image.dtype)]

    smaller, wide = halves(image, levels), f"i{2 * image.itemsize}"
    details = [
        fine.astype(wide) - cv2.pyrUp(coarse)[: len(fine), : fine.shape[1]]
        for fine, coarse in pairwise(smaller)
    ]
    all_same(apply(build, image, device=device), [*details, smaller[-1].astype(wide), image])


def test_gaussian_pyramid_equals_opencv(device):
    check_gaussian(noise((70, 264)), "replicate", device)
    check_gaussian(noise((37, 53, 3)), "reflect", device)


@pytest.mark.parametrize(("shape", "dtype"), IMAGES)
def test_laplacian_pyramid_equals_opencv_and_inverts(device, shape, dtype):
    check_laplacian(noise(shape, dtype), device)


def test_one_pixel(device):
    check_laplacian(noise((1, 1)), device, levels=2)


@pytest.mark.parametrize("dtype", ["uint8", "int16"])
def test_every_edge_of_small_images(dtype):
    for shape in SMALL:
        check_laplacian(noise(shape, dtype), "cpu")
        for border in ("reflect", "replicate"):
            check_gaussian(noise(shape, dtype), border, "cpu")


def test_a_float_tensor_comes_back(device):
    tensor = noise((2, 3, 19, 36), "float32")
    result = apply(lambda s: n.laplacian_reconstruct(n.laplacian_pyramid(s, 2)), tensor, device=device)
    same(result, tensor, 4e-4)


def test_changed_levels_saturate():
    def build(s):
        detail, rest = n.laplacian_pyramid(s, 2)
        return n.laplacian_reconstruct([detail, n.add(rest, 100)])

    image = noise((37, 53))
    same(apply(build, image, device="cpu"), cv2.add(image, 100))


def test_orb_pyramid(device):
    expected = [noise((70, 101))]
    for size in (85, 59), (72, 50), (61, 42), (51, 35), (43, 30):
        expected.append(cv2.resize(cv2.GaussianBlur(expected[-1], (5, 5), 0), size))
    all_same(apply(lambda s: n.gaussian_pyramid(s, 6, scale="orb"), expected[0], device=device), expected)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda s: n.gaussian_pyramid(s, 0), "from 1 to 32"),
        (lambda s: n.gaussian_pyramid(s, 2, scale=0.5), "'orb'"),
        (lambda s: n.gaussian_pyramid(s, 2, border="constant"), "'replicate'"),
        (n.laplacian_reconstruct, "sequence of streams"),
        (lambda s: n.laplacian_reconstruct(n.gaussian_pyramid(s, 2)), "int16.*not uint8"),
        (
            lambda s: n.laplacian_reconstruct(n.laplacian_pyramid(s, 2)[::-1]),
            "must be 1x1 gray int16, not 4x4",
        ),
    ],
)
def test_wrong_arguments_say_what_is_valid(build, message):
    with pytest.raises(GraphError, match=message):
        apply(build, noise((4, 4)), device="cpu")
