"""`write_images`, whose files OpenCV reads back."""

import errno
import os
from pathlib import Path

import cv2
import numpy as np
import pytest

from aclflow import Graph, GraphError, Item, SinkError
from aclflow import nodes as n
from tests.support import finish, noise, same


def saved(picture, path, format=None, device="cpu", **options):
    finish(Graph(n.write_images(n.frames([picture], format), path, **options)), device, strict=True)
    read = cv2.imread(str(path), cv2.IMREAD_UNCHANGED)
    return read if read.ndim == 2 else read[..., [2, 1, 0, 3][: read.shape[2]]]


@pytest.mark.parametrize("suffix", [".png", ".TIF"])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("channels", [(), (1,), (3,), (4,)])
def test_lossless_files_keep_every_sample(tmp_path, suffix, dtype, channels):
    picture = noise((3, 7, *channels), dtype)
    if channels == (4,) and suffix == ".TIF" and dtype == np.uint8:
        picture[..., 3] = 255  # OpenCV multiplies such a file's colours by its alpha.
    same(saved(picture, tmp_path / f"a{suffix}"), picture.squeeze())


@pytest.mark.parametrize(("suffix", "channels"), [(".jpg", 3), (".webp", 4), (".avif", 4), (".bmp", 3)])
def test_other_files_hold_what_they_can(tmp_path, suffix, channels):
    picture = np.full((16, 24, 4), (200, 100, 30, 128), np.uint8)
    same(saved(picture.astype(np.uint16) * 257, tmp_path / f"a{suffix}"), picture[..., :channels], 3)
    assert abs(saved(picture[..., 0], tmp_path / f"b{suffix}").astype(int) - 200).max() <= 2


def test_quality_is_passed_on(tmp_path):
    picture = noise((32, 32))
    errors = [cv2.norm(saved(picture, tmp_path / f"{q}.jpg", quality=q), picture) for q in (20, 100)]
    assert errors[0] > 10 * errors[1]


def test_any_format_becomes_rgb(tmp_path, device):
    planes, picture = noise((12, 10)), noise((8, 10, 3))
    same(saved(planes, tmp_path / "a.png", "nv12", device), cv2.cvtColor(planes, cv2.COLOR_YUV2RGB_NV12))
    same(saved(picture, tmp_path / "b.png", "bgr", device), picture[..., ::-1])


@pytest.mark.parametrize("has_links", [True, False])
def test_names_have_fields_and_replace_nothing(tmp_path, monkeypatch, has_links):
    def refuse(*_):
        raise OSError(errno.EPERM, "no hard links")

    if not has_links:
        monkeypatch.setattr(Path, "hardlink_to", refuse)
    frames = n.merge({"../door": n.frames([Item(noise((4, 4), seed=k), 1.7e9 + k) for k in range(3)])})
    graph = Graph(n.write_images(n.every(frames, 2), tmp_path / "{source}/{time:%Y/%H%M%S}-{index:02}.png"))
    finish(graph), finish(graph)
    names = sorted(str(each.relative_to(tmp_path)) for each in tmp_path.rglob("*") if each.is_file())
    assert names == [f"_._door/2023/22132{k}-0{k}{number}.png" for k in (0, 2) for number in ("-2", "")]
    same(cv2.imread(str(tmp_path / names[2]), cv2.IMREAD_UNCHANGED), noise((4, 4), seed=2))


def test_a_failed_write_shows_no_part_of_a_file(tmp_path, monkeypatch):
    visible = []

    def write_bytes(path, content):
        path.write_text("half")
        visible.extend(tmp_path.glob("*.png"))
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", write_bytes)
    with pytest.raises(SinkError, match="No space left"):
        saved(noise((4, 4)), tmp_path / "a.png")
    assert not visible and not list(tmp_path.iterdir())


def test_mistakes_are_explained(tmp_path):
    with pytest.raises(GraphError, match=r"end it in \.png"):
        n.write_images(n.pattern(), "a.mp4")
    with pytest.raises(GraphError, match=r"n\.cast"):
        saved(noise((4, 4), np.float32), tmp_path / "a.png")
    with pytest.raises(SinkError, match="there is no folder"):
        saved(noise((4, 4)), tmp_path / "absent" / "a.png")
    with pytest.raises(SinkError, match="cannot encode 17000x1"):
        saved(noise((1, 17000)), tmp_path / "a.webp")
