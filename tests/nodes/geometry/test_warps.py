import cv2
import numpy as np
import pytest

from aclflow import Graph, GraphError, Param
from aclflow import nodes as n
from tests.support import CV_BORDERS, apply, noise, same

AFFINE = np.array([[0.83, 0.41, -3.3], [-0.37, 1.12, 6.7]])
HOMOGRAPHY = np.vstack([AFFINE, [1.1e-3, -2.3e-3, 1.05]])
FLATTER = np.array([[1, 1, 1], [1, 1, 1], [0.02, 0.02, 1]])
CAMERA = np.array([[190, 0.4, 128.3], [0, 185, 36.1], [0, 0, 1]])
DISTORTION = np.array([-28, 9, 1, -0.5, -2, 5, -3, 1, 1.5, -1, 2, 0.7, 3, -4]) / 100
WARPS = [(n.warp_affine, cv2.warpAffine, AFFINE), (n.warp_perspective, cv2.warpPerspective, HOMOGRAPHY)]


def beyond(border):
    return {"borderMode": CV_BORDERS[border], "borderValue": (9, 9, 9, 9)}


@pytest.mark.parametrize("border", CV_BORDERS)
def test_warps_match_opencv(device, border):
    def build(s):
        return [warp(s, matrix, width=91, height=47, border=border, value=9) for warp, _, matrix in WARPS]

    for shape in ((1, 1), (3, 2), (37, 53), (70, 264)):
        image = noise(shape)
        for result, (_, peer, matrix) in zip(apply(build, image, device=device), WARPS, strict=True):
            same(result, peer(image, matrix, (91, 47), **beyond(border)), 1)


@pytest.mark.parametrize(("warp", "peer", "matrix"), WARPS)
def test_a_matrix_may_be_a_stream_and_may_be_the_inverse(device, warp, peer, matrix):
    image = noise((37, 53))

    def build(s, m):
        return warp(s, m), warp(s, m, inverse=True), warp(s, matrix, inverse=True)

    forward, *backward = apply(build, image, matrix.astype("f4"), device=device)
    same(forward, peer(image, matrix, (53, 37)), 1)
    for result in backward:
        same(result, peer(image, matrix, (53, 37), flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP), 1)


def test_a_param_moves_the_warp_between_frames(device):
    image, matrix = noise((37, 53)), Param(np.eye(3)[:2])
    with Graph(out=n.warp_affine(n.input("image"), matrix)).run(device, strict=True) as run:
        same(run.submit(image=image)["out"], image)
        matrix.value = AFFINE
        same(run.submit(image=image)["out"], cv2.warpAffine(image, AFFINE, (53, 37)), 1)
    with pytest.raises(GraphError, match="has an inverse"):
        matrix.value = np.zeros((2, 3))


@pytest.mark.parametrize(("warp", "peer", "matrix"), WARPS)
def test_a_streamed_matrix_with_no_inverse(device, warp, peer, matrix):
    image, singular = noise((37, 53)), np.ones_like(matrix, "f4")
    same(apply(warp, image, singular, device=device), peer(image, singular, (53, 37)))
    same(apply(warp, image, singular * np.nan, device=device), np.zeros_like(image))


@pytest.mark.parametrize(("warp", "peer", "matrix"), WARPS)
def test_nearest_equals_opencv_away_from_ties(device, warp, peer, matrix):
    image = noise((70, 264, 3))
    pixels = np.indices((70, 264))[::-1].transpose(1, 2, 0).astype(float)
    places = cv2.perspectiveTransform(pixels, np.linalg.inv(np.vstack([matrix, np.eye(3)[len(matrix) :]])))
    clear = (abs(places % 1 - 0.5) > 1 / 500).all(axis=2)
    result = apply(lambda s: warp(s, matrix, method="nearest", value=(1, 2, 3)), image, device=device)
    same(result[clear], peer(image, matrix, (264, 70), flags=cv2.INTER_NEAREST, borderValue=(1, 2, 3))[clear])


def test_half_a_pixel_rounds_as_opencv():
    image, shift = noise((9, 20)), np.array([[1, 0, 0.5], [0, 1, -1.5], [0, 0, 1]])
    for warp, peer, matrix in WARPS:
        half = shift[: len(matrix)]
        result = apply(lambda s: warp(s, half, method="nearest", border="replicate"), image, device="cpu")  # noqa: B023
        same(result, peer(image, half, (20, 9), flags=cv2.INTER_NEAREST, **beyond("replicate")))


def test_places_stay_precise_at_4k():
    image = noise((2160, 3840))
    for warp, peer, matrix in (
        (n.warp_affine, cv2.warpAffine, AFFINE),
        (*WARPS[1][:2], HOMOGRAPHY * FLATTER),
    ):
        same(apply(lambda s: warp(s, matrix), image, device="cpu"), peer(image, matrix, (3840, 2160)), 1)  # noqa: B023


def scattered(shape):
    """Places in and far around an image, a quarter of them whole or halves."""
    xs, ys = (noise((23, 41), "float32", seed) / 200 * size for seed, size in enumerate(shape[1::-1]))
    xs[::2, ::2], ys[::2, ::2] = np.rint(xs[::2, ::2] * 2) / 2, np.rint(ys[::2, ::2] * 2) / 2
    xs[-1] *= 7
    return xs, ys


@pytest.mark.parametrize("border", CV_BORDERS)
def test_remap_matches_opencv(device, border):
    def build(*streams):
        return [
            n.remap(*streams, method=method, border=border, value=9) for method in ("nearest", "bilinear")
        ]

    for shape in ((2, 2, 4), (37, 53, 4)):
        image, maps = noise(shape), scattered(shape)
        nearest, bilinear = apply(build, image, *maps, device=device)
        same(nearest, cv2.remap(image, *maps, cv2.INTER_NEAREST, **beyond(border)))
        same(bilinear, cv2.remap(image, *maps, cv2.INTER_LINEAR, **beyond(border)), 1)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("uint16", 1), ("int16", 1), ("float16", 0.3), ("float32", 4e-4)]
)
def test_remap_of_other_types_with_an_array_and_a_param(device, dtype, tolerance):
    image, (xs, ys) = noise((37, 53), dtype), scattered((37, 53))
    result = apply(lambda s: n.remap(s, xs, Param(ys), value=9), image, device=device)
    expected = cv2.remap(image.astype("f4"), xs, ys, cv2.INTER_LINEAR, **beyond("constant"))
    same(result, (expected if result.dtype.kind == "f" else np.rint(expected)).astype(dtype), tolerance)


def test_wild_places_read_the_border(device):
    image, xs = noise((37, 53)), np.resize(np.float32([np.nan, np.inf, -np.inf, 1e30, -3e9]), (2, 20))

    def build(s, wild):
        return [n.remap(s, wild, wild, method=method, value=9) for method in ("nearest", "bilinear")]

    for result in apply(build, image, xs, device=device):
        same(result, np.full(xs.shape, 9, "uint8"))


def test_nan_does_not_spread_to_where_it_has_no_weight(device):
    depth = noise((9, 20), "float32")
    depth[4, 5] = depth[-2, -2] = np.nan
    result = apply(lambda s: n.warp_affine(s, [[1, 0, 0], [0, 1, 1]], value=np.nan), depth, device=device)
    same(result, np.vstack([np.full((1, 20), np.nan, "f4"), depth[:-1]]))


@pytest.mark.parametrize("count", [4, 5, 8, 12, 14])
def test_undistort_matches_opencv(device, count):
    image, distortion = noise((70, 264)), DISTORTION[None, :count]
    new = None if count == 5 else CAMERA * [[0.7], [0.8], [1]]
    result = apply(
        lambda s: n.undistort(s, Param(CAMERA), distortion, new_camera_matrix=new), image, device=device
    )
    maps = cv2.initUndistortRectifyMap(
        CAMERA, distortion, None, CAMERA if new is None else new, (264, 70), cv2.CV_32FC1
    )
    same(result, cv2.remap(image, *maps, cv2.INTER_LINEAR), 1)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda s: n.warp_affine(s, np.eye(3)), "2x3 matrix"),
        (lambda s: n.warp_affine(s, [[1, 0, 0], [0, 1]]), "2x3 matrix"),
        (lambda s: n.warp_affine(s, AFFINE, width=Param(3)), "cannot be a Param"),
        (lambda s: n.warp_affine(s, AFFINE, method="area"), "'nearest'"),
        (lambda s: n.warp_perspective(s, np.ones((3, 3))), "has an inverse"),
        (lambda s: n.warp_perspective(s, n.cast(s, "float32")), r"3x3 matrices, not of shape \(4, 4\)"),
        (lambda s: n.remap(s, np.ones((2, 3)), s), r"\(2, 3\) and \(4, 4\)"),
        (lambda s: n.remap(s, 1, 2), r"map_x=1.*\(H, W\)"),
        (lambda s: n.undistort(s, CAMERA, [0, 0, 0]), "12 or 14"),
        (lambda s: n.undistort(s, CAMERA.T, [0, 0, 0, 0]), "last row"),
    ],
)
def test_wrong_arguments_say_what_is_valid(build, message):
    with pytest.raises(GraphError, match=message):
        apply(build, noise((4, 4)), device="cpu")
