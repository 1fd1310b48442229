import cv2
import numpy as np
import pytest

from aclflow import Graph, GraphError
from aclflow import nodes as n
from tests.support import apply, noise, same

CV_METHODS = {"bilinear": cv2.INTER_LINEAR, "nearest": cv2.INTER_NEAREST_EXACT}


def restored(frame, dense, device, fit="pad", **options):
    def build(s, d):
        return n.unletterbox(d, n.letterbox(s, width=64, height=64, fit=fit)[1], **options)

    return apply(build, np.zeros((*frame, 3), "uint8"), dense, device=device)


@pytest.mark.parametrize("method", CV_METHODS)
def test_it_equals_opencv_on_what_is_not_padding(device, method):
    for frame, fit, shape, kept in [
        ((160, 320), "pad", (1, 1, 64, 64), np.s_[16:48]),
        ((160, 80), "pad", (1, 16, 16), np.s_[:, 4:12]),
        ((24, 48), "pad", (16, 16), np.s_[4:12]),
        ((48, 96), "stretch", (1, 1, 16, 32), np.s_[:]),
    ]:
        dense = noise(shape, "float32")
        expected = cv2.resize(dense.squeeze()[kept], frame[::-1], interpolation=CV_METHODS[method])
        same(restored(frame, dense, device, fit, method=method), expected, 0.04 * (method == "bilinear"))


@pytest.mark.parametrize(("count", "dtype"), [(2, "float32"), (3, "uint8"), (7, "float16")])
def test_a_few_channels_make_an_image_and_more_a_tensor(device, count, dtype):
    dense = noise((1, count, 16, 16), dtype)
    maps = np.stack([cv2.resize(each[4:12].astype("float32"), (90, 45)) for each in dense[0]])
    expected = (maps[None] if count > 4 else maps.transpose(1, 2, 0)).astype(dtype)
    same(restored((45, 90), dense, device), expected, 1)


def test_what_a_crop_left_out_gets_the_value(device):
    dense = noise((32, 32), "float32")
    expected = np.full((96, 192), -1, "float32")
    expected[:, 48:144] = cv2.resize(dense, (96, 96))
    same(restored((96, 192), dense, device, "crop", value=-1), expected, 0.04)


@pytest.mark.parametrize("fit", ["pad", "crop"])
def test_padding_that_ends_within_a_cell_shifts_nothing(device, fit):
    """Each cell holds its own row in the input, so each pixel must get the row that `letterbox` put it on."""
    rows = np.repeat(np.arange(4, 64, 8, dtype="float32")[:, None], 8, 1)
    height, scale, top = (61, 39 / 61, 12) if fit == "pad" else (141, 90 / 141, -13)
    expected = (np.arange(height) + 0.5) * scale + top
    inner = (expected > 12) & (expected < 52)
    assert inner.sum() > 55
    np.testing.assert_allclose(
        restored((height, 100), rows, device, fit)[inner, 50], expected[inner], atol=1e-3
    )


def test_class_numbers_of_a_network_become_a_picture(device):
    scores = noise((1, 6, 16, 16), "float32")

    def build(s, d):
        classes = n.nn.cast(n.nn.argmax(d, axis=1), "uint8")
        labels = n.unletterbox(classes, n.letterbox(s, width=64, height=64)[1], method="nearest")
        return labels, n.colormap(labels, "gray", low=0, high=5)

    labels, picture = apply(build, np.zeros((48, 96), "uint8"), scores, device=device)
    expected = scores[0].argmax(0)[4:12].repeat(6, 0).repeat(6, 1)
    assert np.array_equal(labels, expected)
    assert np.array_equal(picture[..., 1], expected * 51)


def test_each_camera_gets_its_own_size(device):
    pictures = {"wide": noise((32, 64)), "tall": noise((64, 48))}
    frames = n.merge({name: n.frames([picture] * 2) for name, picture in pictures.items()})
    tensor, geometry = n.letterbox(frames, width=64, height=64, format="gray")
    with Graph(back=n.unletterbox(tensor, geometry)).run(device, strict=True) as run:
        results = list(run)
    assert len(results) == 4
    for frame in results:
        same(frame["back"], pictures[frame.source].astype("float32"))


def test_mistakes_are_explained():
    tensor, geometry = n.letterbox(n.input("s"), width=64, height=64)
    with pytest.raises(GraphError, match=r"straight from n\.letterbox"):
        n.unletterbox(tensor, n.hold(geometry))
    with pytest.raises(GraphError, match="'bilinear' or 'nearest'"):
        n.unletterbox(tensor, geometry, method="area")
    with pytest.raises(GraphError, match="permute"):
        restored((9, 9), np.zeros((1, 64, 64, 1), "float32"), "cpu")
    with pytest.raises(GraphError, match=r"takes \(1, C, h, w\)"):
        restored((9, 9), np.zeros((2, 1, 64, 64), "float32"), "cpu")
