"""Reading and writing video, images and JSON lines."""

import json
import os
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest

import aclflow
from aclflow import DETECTION, Graph, Item
from aclflow import nodes as n
from tests.support import finish, noise, same

COLOURS = np.array(
    [(0, 0, 0), (255, 255, 255), (200, 30, 40), (20, 180, 60), (30, 60, 220), (128, 128, 128)], "uint8"
)


def bars(height=48, width=96):
    return np.ascontiguousarray(np.broadcast_to(COLOURS[np.arange(width) * 6 // width], (height, width, 3)))


def bar_colours(picture):
    return picture[len(picture) // 2, (2 * np.arange(6) + 1) * picture.shape[1] // 12]


def read(path, device="cpu"):
    return finish(Graph(picture=n.video(path)), device, strict=True)[0]


def encode(path, picture, pixels, red, blue, full, tag):
    """A lossless clip whose YUV comes from the textbook formula."""
    rgb = picture.astype(float)
    y = rgb @ (red, 1 - red - blue, blue)
    chroma = np.stack([(rgb[..., 2] - y) / (2 - 2 * blue), (rgb[..., 0] - y) / (2 - 2 * red)])
    planes = np.stack([y, *(chroma + 128)] if full else [y * 219 / 255 + 16, *(chroma * 224 / 255 + 128)])
    frame = av.VideoFrame.from_ndarray(np.rint(planes).astype("uint8"), "yuv444p")
    frame.color_range = 2 if full else 1
    frame = frame.reformat(
        format=pixels, src_color_range=frame.color_range, dst_color_range=frame.color_range
    )
    with av.open(path, "w") as container:
        stream = container.add_stream("ffv1", 10, width=frame.width, height=frame.height, pix_fmt=pixels)
        frame.colorspace = stream.codec_context.colorspace = tag
        frame.color_range = stream.codec_context.color_range = 2 if full else 1
        container.mux([*stream.encode(frame), *stream.encode()])


BT601, BT709, BT2020 = (0.299, 0.114), (0.2126, 0.0722), (0.2627, 0.0593)


@pytest.mark.parametrize(
    ("size", "pixels", "matrix", "full", "tag"),
    [
        ((48, 96), "yuv420p", BT601, False, 6),
        ((48, 96), "yuv420p", BT709, False, 1),
        ((48, 96), "yuv420p", BT709, True, 1),
        ((48, 96), "yuv422p", BT601, True, 5),
        ((48, 96), "yuv444p", BT2020, False, 9),
        ((49, 97), "yuv420p", BT709, True, 1),
        ((48, 96), "yuv420p10le", BT709, False, 1),
        ((718, 96), "yuv420p", BT601, False, 2),
        ((720, 96), "yuv420p", BT709, False, 2),
    ],
)
def test_video_has_the_right_matrix_and_range(tmp_path, device, size, pixels, matrix, full, tag):
    encode(tmp_path / "bars.mkv", bars(*size), pixels, *matrix, full, tag)
    video = n.video(tmp_path / "bars.mkv")
    [frame] = finish(
        Graph(rgb=video, gray=n.convert(video, "gray"), seen=n.map(np.shape, video)), device, strict=True
    )[0]
    same(bar_colours(frame["rgb"]), COLOURS, 2)
    same(bar_colours(frame["gray"])[[0, 1, 5]], np.uint8([0, 255, 128]), 1)
    assert frame["seen"] == (*size, 3)


@pytest.mark.parametrize(
    "case",
    [
        ((48, 96), "yuv420p10le", BT2020, True, 9),
        ((49, 97), "yuv422p12le", BT709, False, 1),
        ((48, 96), "yuv444p16le", BT601, False, 6),
        ((48, 96), "yuv411p", BT601, False, 6),
        ((48, 96), "yuv440p", BT709, True, 1),
        ((48, 96), "yuva420p", (0.212, 0.087), False, 7),
    ],
)
def test_rarer_layouts_and_depths(tmp_path, case):
    test_video_has_the_right_matrix_and_range(tmp_path, "cpu", *case)


@pytest.mark.parametrize("name", ["book.mkv", "car-detection.mp4"])
def test_real_footage_agrees_with_ffmpeg(data, name):
    with (
        av.open(data / "video" / name) as container,
        Graph(picture=n.video(data / "video" / name)).run("cpu") as run,
    ):
        for _, theirs, ours in zip(range(20), container.decode(video=0), run, strict=False):
            assert ours.time == theirs.time
            assert np.abs(ours["picture"] - theirs.to_ndarray(format="rgb24").astype(int)).mean() < 1.5
    assert (ours.index, ours.source) == (19, name)


def test_video_stays_rgb_through_flow_nodes(tmp_path):
    encode(tmp_path / "bars.mkv", bars(), "yuv420p", *BT601, False, 6)
    video = n.video(tmp_path / "bars.mkv")
    graph = Graph(
        a=n.every(video, 2),
        b=n.previous(video),
        c=n.hold(video),
        d=n.gaussian(video),
        e=n.convert(video, "i420"),
    )
    [frame] = finish(graph)[0]
    assert [value.shape for value in frame.values()] == [(48, 96, 3)] * 4 + [(72, 96)]


@pytest.mark.parametrize("name", ["out.mp4", "OUT.MKV", "out.webm", "a:b é 100%d.mov"])
def test_write_video_keeps_times_and_colours(tmp_path, name):
    times = [0, 0.04, 0.08, 0.5, 0.52, 2]
    finish(Graph(n.write_video(n.frames([Item(bars(), time=t) for t in times]), tmp_path / name)))
    frames = read(tmp_path / name)
    assert [frame.time for frame in frames] == pytest.approx(times, abs=1e-3)
    same(bar_colours(frames[-1]["picture"]), COLOURS, 4)


@pytest.mark.parametrize("name", ["out.avi", "out.ts"])
def test_other_containers_get_every_frame(tmp_path, name):
    for times in (np.arange(9) / 25, np.array([0, 11, 12, 13, 14]) / 30):
        finish(Graph(n.write_video(n.frames([Item(bars(), time=t) for t in times]), tmp_path / name)))
        assert np.diff([frame.time for frame in read(tmp_path / name)]) == pytest.approx(
            np.diff(times), abs=1e-3
        )


def test_a_video_that_is_never_written_is_reported(tmp_path, caplog):
    (clip := tmp_path / "clip.mkv").write_text("precious")
    finish(Graph(n.write_video(n.frames([]), clip)))
    with pytest.raises(aclflow.SinkError, match="no video encoder 'h265'"):
        finish(Graph(n.write_video(n.frames([bars()]), clip, codec="h265")))
    assert "was not written" in caplog.text
    assert clip.read_text() == "precious"


def test_write_video_states_its_rate_and_matrix(tmp_path, device):
    finish(
        Graph(n.write_video(n.frames([bars(720, 96)] * 5, fps=12.5), tmp_path / "out.mp4")),
        device,
        strict=True,
    )
    with av.open(tmp_path / "out.mp4") as container:
        assert (container.streams.video[0].average_rate, container.duration) == (Fraction(25, 2), 400_000)
        same(bar_colours(next(container.decode(video=0)).to_ndarray(format="rgb24")), COLOURS, 5)


def test_write_video_takes_gray_odd_sizes_new_sizes_and_repeated_times(tmp_path):
    pictures = [bars(49, 97), bars(720, 960), bars(49, 97)[..., 1]]
    finish(Graph(n.write_video(n.frames([Item(each, time=0) for each in pictures]), tmp_path / "out.mp4")))
    first, scaled, gray = (frame["picture"] for frame in read(tmp_path / "out.mp4"))
    assert first.shape == scaled.shape == (49, 97, 3)
    same(bar_colours(scaled), COLOURS, 8)
    same(bar_colours(gray)[:, 0], COLOURS[:, 1], 8)


def test_images_come_in_natural_order_as_they_are_stored(tmp_path):
    stored = {
        "img2.png": noise((5, 7)),
        "IMG3.PNG": noise((5, 7, 3)),
        "img10.png": noise((5, 7, 4)),
        "img11.png": noise((5, 7), "uint16"),
    }
    for name, array in stored.items():
        cv2.imwrite(
            str(tmp_path / name), array[..., [2, 1, 0, 3][: array.shape[2]]] if array.ndim == 3 else array
        )
    (tmp_path / "notes.txt").write_text("not an image")
    for given in (tmp_path, str(tmp_path / "[iI]*"), [tmp_path / name for name in stored]):
        frames = finish(Graph(picture=n.images(given)))[0]
        assert [frame.tag.name for frame in frames] == list(stored)
        for frame, array in zip(frames, stored.values(), strict=True):
            same(frame["picture"], array)


def test_a_jpeg_agrees_with_opencv(tmp_path):
    cv2.imwrite(str(tmp_path / "bars.jpg"), bars()[..., ::-1])
    [frame] = finish(Graph(picture=n.images(tmp_path / "bars.jpg")))[0]
    same(bar_colours(frame["picture"]), bar_colours(cv2.imread(str(tmp_path / "bars.jpg"))[..., ::-1]), 2)


@pytest.mark.parametrize("source", [n.video, lambda path: n.images([path])])
def test_an_unreadable_file_names_the_cause_and_spares_the_output(tmp_path, source):
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "text.mp4").write_text("not a video\n" * 50)
    (output := tmp_path / "out.mp4").write_text("precious")
    for name, cause in (
        ("none.mp4", "No such file"),
        ("empty.mp4", "is empty"),
        ("text.mp4", "damaged, or is no"),
        ("", "directory"),
    ):
        with pytest.raises(aclflow.SourceError, match=f"{name}'.*{cause}"):
            finish(Graph(n.write_video(source(tmp_path / name), output)))
    assert output.read_text() == "precious"


def test_a_pattern_that_matches_nothing(tmp_path):
    with pytest.raises(aclflow.SourceError, match=r"no image file was found at .*\*\.png"):
        finish(Graph(picture=n.images(tmp_path / "*.png")))


def test_the_input_is_never_overwritten_under_any_name(tmp_path):
    (clip := tmp_path / "clip.mp4").write_text("precious")
    (tmp_path / "soft.mp4").symlink_to(clip)
    os.link(clip, tmp_path / "hard.mp4")
    video = n.video(clip)
    for path in (
        clip,
        tmp_path / "soft.mp4",
        tmp_path / "hard.mp4",
        tmp_path / ".." / tmp_path.name / "clip.mp4",
    ):
        for attempt in (
            lambda path: Graph(n.write_video(video, path)),
            lambda path: Graph(n.write_jsonl(path, {"a": video})),
            lambda path: finish(Graph(a=video), trace=path),
        ):
            with pytest.raises(aclflow.GraphError, match="is also the input"):
                attempt(path)
    with pytest.raises(aclflow.GraphError, match="is also written by"):
        Graph(n.write_video(video, tmp_path / "a.mp4"), n.write_jsonl(tmp_path / "a.mp4", {"a": video}))
    assert clip.read_text() == "precious"


def test_write_jsonl(tmp_path):
    boxes = np.array([(1, 2, 3, 4, 5, 0.5, -1)], DETECTION)
    source = n.frames([Item(boxes, time=0.5), boxes[:0]])
    odd = n.map(lambda _: {"é\n": [np.float32("nan"), np.uint8(3), np.eye(2)]}, n.every(source, 2))
    finish(Graph(n.write_jsonl(tmp_path / "out.jsonl", {"boxes": source, "odd": odd})))
    box = {"x": 1, "y": 2, "width": 3, "height": 4, "idx_class": 5, "score": 0.5, "track_id": -1}
    assert [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()] == [
        {
            "index": 0,
            "time": 0.5,
            "source": "frames",
            "boxes": [box],
            "odd": {"é\n": [None, 3, [[1, 0], [0, 1]]]},
        },
        {"index": 1, "time": 1 / 30, "source": "frames", "boxes": [], "odd": None},
    ]


def test_pattern_is_the_same_on_every_run_and_moves():
    graph = Graph(picture=n.pattern(width=64, height=36, count=30))
    first, second = ([frame["picture"] for frame in finish(graph)[0]] for _ in range(2))
    assert np.array_equal(first, second)
    assert (first[10] != first[29]).any()
    assert finish(Graph(picture=n.pattern(width=1, height=1, count=200)))[0][199]["picture"].shape == (
        1,
        1,
        3,
    )


def test_write_video_survives_a_long_pause_and_a_clock_that_jumps_back(tmp_path):
    times = [500, 500.1, 90_000, 90_000.1, 3, 3.2]
    finish(Graph(n.write_video(n.frames([Item(bars(), time=t) for t in times]), tmp_path / "out.mp4")))
    written = [frame.time for frame in read(tmp_path / "out.mp4")]
    assert written == pytest.approx(500 + np.cumsum([0, 0.1, 3600, 0.1, 0.1, 0.2]), abs=1e-3)
