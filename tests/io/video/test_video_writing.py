"""The options, times, aspect ratio and tags of written videos."""

from dataclasses import replace
from fractions import Fraction
from types import SimpleNamespace

import av
import numpy as np
import pytest

from aclflow import Graph, Item, SinkError
from aclflow import nodes as n
from aclflow.graph.spec import image_spec
from aclflow.graph.values import Datum, FrameInfo
from aclflow.io.output_file import OutputFile
from aclflow.io.video.encoding import Encoding
from aclflow.io.video.writer import VideoWriter
from tests.support import finish, noise

NOW = 1.8e9
SPEC = image_spec(32, 48, "i420")


def times_in(path):
    with av.open(path) as container:
        return [frame.time for frame in container.decode(video=0)]


@pytest.mark.parametrize(
    ("name", "codec", "options", "message"),
    [
        ("a.mp4", None, {"crff": 20}, "libx264 has no option 'crff'; did you mean 'crf'"),
        ("{source}.mp4", None, {"b:v": "1M"}, "no option 'b:v'; did you mean 'b'"),
        ("a.mp4", None, {"movflags": "+faststart"}, "no option 'movflags'.*none to the container"),
        ("a.mp4", None, {"ar": 8000}, "no option 'ar'"),
        ("a.avi", "mpeg4", {"crf": 20}, "mpeg4 has no option 'crf'"),
        ("a.webm", None, {"preset": "fast"}, "libvpx-vp9 has no option 'preset'"),
        ("a.mp4", None, {"g": 10, "crf": "high"}, "refuses crf='high';"),
        ("a.mp4", None, {"preset": "quick"}, "refuses preset='quick';"),
        ("a.mp4", None, {"x264-params": "ref=2:keyintt=5"}, "cannot use 'keyintt'"),
        ("a.mp4", None, {"x264-params": "keyint=soon"}, "cannot use 'keyint'"),
        ("a.mp4", "libx265", {"x265-params": "crff=1"}, "cannot use 'crff'"),
        ("a.mp4", None, {"x264-params": r"deblok=1\:1"}, "cannot use 'deblok'"),
        ("a.webm", "libx264", {}, "webm cannot hold h264"),
        ("a.ts", "mjpeg", {}, "mpegts cannot hold mjpeg"),
    ],
)
def test_an_option_that_would_be_ignored_is_refused_as_the_run_starts(
    tmp_path, name, codec, options, message
):
    (path := tmp_path / name).write_text("precious")
    sink = n.write_video(n.input("image"), path, codec=codec, options=options, if_exists="replace")
    with pytest.raises(SinkError, match=message), Graph(sink).run("cpu"):
        pass
    assert [each.read_text() for each in tmp_path.iterdir()] == ["precious"]


def test_a_value_that_does_not_suit_the_pictures_is_refused_before_the_file_is_touched(tmp_path):
    (path := tmp_path / "a.mp4").write_text("precious")
    sink = n.write_video(n.frames([noise((33, 33))] * 3), path, options={"profile": "baseline"})
    with pytest.raises(SinkError, match="refuses profile='baseline'"):
        finish(Graph(sink))
    assert [each.read_text() for each in tmp_path.iterdir()] == ["precious"]


@pytest.mark.parametrize(
    ("small", "large"),
    [
        ({"crf": 45}, {"crf": 5}),
        ({"b": "20k"}, {"b": "5M"}),
        ({"qp": 45}, {"qp": 5}),
        ({"x264-params": r"crf=45:sar=4\:3:psy-rd='1.0:0.1'"}, {"x264-params": "crf=5"}),
        ({"x264-params": "crf=45:deblock=1,1"}, {"x264-params": "crf=5"}),
    ],
)
def test_options_win_over_the_defaults(tmp_path, small, large):
    s = n.frames([noise((64, 64), seed=seed) for seed in range(10)])
    paths = tmp_path / "small.mp4", tmp_path / "large.mp4"
    finish(Graph(n.write_video(s, paths[0], options=small), n.write_video(s, paths[1], options=large)))
    assert 2 * paths[0].stat().st_size < paths[1].stat().st_size


@pytest.mark.parametrize("name", ["a.mp4", "a.mov"])
def test_h265_has_the_tag_that_apples_players_need(tmp_path, name):
    options = {"x265-params": "log-level=error:keyint=2"}
    finish(
        Graph(n.write_video(n.frames([noise((64, 64))] * 3), tmp_path / name, codec="hevc", options=options))
    )
    content = (tmp_path / name).read_bytes()
    assert (b"hvc1" in content, b"hev1" in content, len(times_in(tmp_path / name))) == (True, False, 3)


@pytest.mark.parametrize(
    ("container", "codec"),
    [
        *((each, "libx264") for each in ("mp4", "mov", "matroska", "mpegts", "avi")),
        *((each, "libvpx-vp9") for each in ("webm", "mp4", "matroska")),
        ("avi", "ffv1"),
        ("avi", "huffyuv"),
    ],
)
def test_the_pixels_aspect_ratio_is_written(tmp_path, container, codec):
    writer = VideoWriter(OutputFile(tmp_path / "a", "keep"), Encoding(container, codec, {}))
    for index in range(3):
        picture = Datum(noise(SPEC.shape), replace(SPEC, aspect=Fraction(3, 2)))
        writer.write(FrameInfo("a", index, index / 10, None, 0, False, inputs=[picture]))
    writer.close()
    with av.open(tmp_path / "a") as written:
        assert written.streams.video[0].sample_aspect_ratio == Fraction(3, 2)
        assert "title" not in written.streams.video[0].metadata
        assert len(list(written.decode(video=0))) == 3


@pytest.mark.parametrize("name", ["a.mp4", "a.webm"])
def test_a_copy_of_anamorphic_video_plays_as_16_to_9(tmp_path, data, name):
    finish(Graph(n.write_video(n.video(data / "awkward" / "anamorphic.mp4"), tmp_path / name)))
    with av.open(tmp_path / name) as written:
        video = written.streams.video[0]
        assert video.sample_aspect_ratio * video.codec_context.width / video.codec_context.height == Fraction(
            16, 9
        )


STEADY = [0, 0.1, 0.2, 0.3, 0.4, 0.5]


def written_times(path, times, gate=lambda s: s):
    finish(Graph(n.write_video(gate(n.frames([Item(noise((16, 16)), time=t) for t in times])), path)))
    return times_in(path)


@pytest.mark.parametrize("start", [0, NOW])
@pytest.mark.parametrize("error", [-3e9, -5000, -61, 61, 5000, 3e9])
def test_one_stray_time_leaves_no_mark(tmp_path, start, error):
    for stray in range(len(STEADY)):
        times = [start + t + error * (number == stray) for number, t in enumerate(STEADY)]
        assert written_times(tmp_path / "a.mp4", times) == pytest.approx(STEADY, abs=1e-3), stray


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ([0, 0.1, 2, 0.3, 0.4, 0.5], STEADY),
        ([0, 0.1, 0.2, 0, 0.4, 0.5], STEADY),
        ([0, 0.1, 0.1, 0.3, 0.4, 0.5], STEADY),
        ([0, 0.1, 0.2, 0, 0.1, 0.2], STEADY),
        ([9000, 0, 0.1, 0.2, 0.3, 0.4], STEADY),
        ([NOW, NOW + 0.1, NOW + 0.2, 0, 0.1, 0.2], STEADY),
        ([0, 0.1, 0.2, NOW, NOW + 0.1, NOW + 0.2], STEADY),
        ([0, 0.1, 9000, 0.3, 600, 600.1], [0, 0.1, 0.2, 0.3, 600, 600.1]),
        ([0, 0.1, 600, 600.1, 630], None),
        ([0, 20, 20.1, 20.2], None),
        ([0, 600, 1200, 1800], None),
        ([0, 600], None),
    ],
)
def test_a_clock_that_resets_leaves_no_jump_and_pauses_are_kept(tmp_path, times, expected):
    assert written_times(tmp_path / "a.mkv", times) == pytest.approx(expected or times, abs=1e-3)


def test_a_gate_makes_real_pauses_even_after_the_first_frame_and_before_the_last(tmp_path):
    def gate(s):
        return n.when(n.map(lambda t: t in (0, 100, 101, 102, 200), n.time(s)), s)

    assert written_times(tmp_path / "a.mkv", range(201), gate) == pytest.approx([0, 100, 101, 102, 200])


@pytest.fixture
def camera(tmp_path, monkeypatch):
    """Plays frames as (seconds waited, error of the system's clock, epoch), and gives the file's times."""

    def play(frames, stray=None):
        clock = SimpleNamespace(monotonic=lambda: elapsed, time=lambda: NOW + elapsed + error)
        for module in ("timeline", "encoder"):
            monkeypatch.setattr(f"aclflow.io.video.{module}.time", clock)
        writer = VideoWriter(OutputFile(tmp_path / "a.mp4", "replace"), Encoding("mp4", "libx264", {}))
        elapsed = 0
        for index, (waited, error, epoch) in enumerate(frames):  # noqa: B007, since the clock reads it
            elapsed += waited
            writer.save()
            time = clock.time() + (stray or {}).get(index, 0)
            writer.write(
                FrameInfo("a", index, time, None, epoch, False, inputs=[Datum(noise(SPEC.shape), SPEC)])
            )
        writer.close()
        return times_in(tmp_path / "a.mp4")

    return play


@pytest.mark.parametrize("step", [-NOW + 30, -3600, -5, 5, 3600, 1e8])
@pytest.mark.parametrize("before", [1, 3, 5])
def test_setting_the_system_clock_leaves_no_jump(camera, step, before):
    frames = [(0.1, -step, 0)] * before + [(0.1, 0, 1)] * (6 - before)
    assert camera(frames) == pytest.approx(STEADY, abs=1e-3)


@pytest.mark.parametrize("step", [0, -9000, 9000])
def test_a_camera_that_was_away_keeps_its_pause(camera, step):
    frames = [(0.1, 0, 0)] * 3 + [(300, step, 1), (0.1, step, 1)]
    assert camera(frames) == pytest.approx([0, 0.1, 0.2, 300.2, 300.3], abs=1e-3)


@pytest.mark.parametrize("error", [-9000, 9000])
def test_a_stray_time_of_a_slow_source_is_saved_before_the_next_frame_can_show_it(camera, error):
    assert camera([(2, 0, 0)] * 6, {3: error}) == pytest.approx(np.arange(6) * 2, abs=1e-3)
