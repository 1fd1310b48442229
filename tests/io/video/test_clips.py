"""Clips, a video for each camera, and what is left of both after a crash."""

import itertools
import re
import struct
import subprocess
import sys
import threading
from unittest import mock

import av
import numpy as np
import pytest

from aclflow import DETECTION, Graph, GraphError, SinkError
from aclflow import nodes as n
from aclflow.graph.spec import image_spec
from aclflow.graph.values import Datum, FrameInfo
from aclflow.io.naming import PathPattern
from aclflow.io.video import packet_buffer
from aclflow.io.video.encoding import Encoding
from aclflow.io.video.reader import VideoReader
from aclflow.io.video.writer import VideoWriters
from aclflow.nodes.sinks.recording import clip_path
from tests.io.video.test_reader import thread_count
from tests.support import finish, noise
from tests.support.cameras import wait_until
from tests.support.footage import add_video, encoded, make, number_of, numbers_in, packets_in, played

SPEC = image_spec(256, 320, "i420")


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


def at(video, *events):
    return n.map(lambda picture: number_of(picture) in events, video)


def clips(folder):
    return {str(path.relative_to(folder)): numbers_in(path) for path in folder.rglob("*") if path.is_file()}


def span(first, last):
    return list(range(first, last + 1))


@pytest.mark.parametrize(
    ("source", "target", "options"),
    [
        ("a.mp4", "mp4", {}),
        ("a.mkv", "mp4", {"bf": "3", "b_strategy": "0"}),
        ("a.ts", "mkv", {"bf": "2", "b_strategy": "0"}),
        ("a.mp4", "ts", {}),
        ("a.h264", "mov", {}),
        ("a.avi", "avi", {"codec": "mpeg4", "sc_threshold": "1000000000"}),
    ],
)
def test_a_clip_is_the_packets_from_a_key_frame_before_the_event(tmp_path, out, source, target, options):
    video = n.video(make(tmp_path / source, range(70), **options))
    finish(Graph(n.write_clips(video, at(video, 35), out / f"{{index}}.{target}", before=1, after=1.4)))
    numbers, times, _ = zip(*played(clip := out / f"35.{target}"), strict=True)
    assert list(numbers) == span(20, 49)
    assert np.diff(times) == pytest.approx(0.1, abs=1e-3)
    if source[2:] in ("mp4", "mkv") and target == "mp4":
        assert (times[0], packets_in(clip)) == (0, packets_in(tmp_path / source)[20:50])


def test_events_that_overlap_share_a_clip(tmp_path, out):
    video = n.video(make(tmp_path / "a.mp4", range(120)))
    trigger = at(video, 2, 6, 20, 60, 118)
    finish(Graph(n.write_clips(video, trigger, str(out / "{source}-{time}.mp4"), before=1, after=0.5)))
    assert clips(out) == {
        "a.mp4-0.200.mp4": span(0, 25),
        "a.mp4-6.000.mp4": span(50, 65),
        "a.mp4-11.800.mp4": span(100, 119),
    }


def test_a_trigger_may_be_a_number_records_or_skipped(tmp_path, out):
    video = n.video(make(tmp_path / "a.mp4"))
    event = at(video, 12)
    triggers = {
        "number": n.map(float, event),
        "records": n.map(lambda flag: np.zeros(int(flag), DETECTION), event),
        "skipped": n.when(event, n.time(video)),
        "never": at(video),
    }
    sinks = [n.write_clips(video, s, out / f"{name}.mp4", before=0, after=0) for name, s in triggers.items()]
    finish(Graph(*sinks))
    assert clips(out) == {f"{name}.mp4": span(10, 12) for name in ("number", "records", "skipped")}


def run_behind(path, out, count):
    """Its consumer takes nothing until the live source has ended."""
    video = n.video(path, live=True)
    graph = Graph(n.write_clips(video, n.map(lambda _: True, video), out / "a.mp4"))
    # On a slow machine, the sink would give up waiting for the graph, and end the clip.
    with mock.patch("aclflow.io.recording.clips._IDLE_SECONDS", 3600), graph.run("cpu", depth=1) as run:
        wait_until(lambda: run.stats().dropped >= count - 5)
        run.wait()


def test_a_clip_has_the_frames_that_were_dropped(tmp_path, out):
    run_behind(make(tmp_path / "a.mp4", range(100)), out, 100)
    assert clips(out) == {"a.mp4": span(0, 99)}


def test_a_clip_has_the_frames_before_the_first_that_was_admitted(tmp_path, out, monkeypatch):
    read = VideoReader.read
    monkeypatch.setattr(
        VideoReader, "read", lambda self: (each for each in itertools.islice(read(self), 25, None))
    )
    run_behind(make(tmp_path / "a.mp4", range(40)), out, 0)
    assert clips(out) == {"a.mp4": span(0, 39)}


@pytest.mark.parametrize(
    ("events", "after", "expected"),
    [
        pytest.param([1], 10, {"1.mp4": span(0, 29)}, id="the late frames follow the event"),
        pytest.param([1, 3], 10, {"1.mp4": span(0, 29)}, id="the clip already holds a late event"),
        pytest.param(
            [1, *span(3, 29)], 1, {"1.mp4": span(0, 11), "3.mp4": span(0, 29)}, id="late events need more"
        ),
    ],
)
def test_frames_that_reach_the_graph_after_their_clip_was_saved_do_not_repeat_it(
    tmp_path, out, monkeypatch, events, after, expected
):
    """The graph stalls at frame 3 until the camera has gone, and the sink has stopped waiting for it."""
    read, saved, paths = VideoReader.read, [], []
    is_stalled = threading.Event()

    def read_in_step(self):
        for index, frame in enumerate(read(self)):
            wait_until(is_stalled.is_set if index > 3 else lambda index=index: len(paths) == index)
            yield frame

    def fires(picture):
        if (number := number_of(picture)) == 3:
            with mock.patch("aclflow.io.recording.clips._IDLE_SECONDS", 0):
                is_stalled.set()
                wait_until(lambda: saved)
        return number in events

    monkeypatch.setattr(VideoReader, "read", read_in_step)
    monkeypatch.setattr("aclflow.io.recording.clips._IDLE_SECONDS", 3600)
    video = n.video(make(tmp_path / "a.mp4", range(30)), live=True)
    sink = n.write_clips(video, n.map(fires, video), out / "{index}.mp4", after=after, on_saved=saved.append)
    with Graph(sink, path=clip_path(sink)).run("cpu") as run:
        for frame in run:
            paths.append(frame["path"])
    assert clips(out) == expected
    assert set(paths[3:]) == {str(out / max(expected))}


def test_packets_are_kept_within_a_limit(tmp_path, out, monkeypatch, caplog):
    path = make(tmp_path / "a.mp4", range(100))
    monkeypatch.setattr(packet_buffer, "MAX_BYTES", path.stat().st_size // 3)
    run_behind(path, out, 100)
    kept = sorted(itertools.chain(*clips(out).values()))
    assert kept[-10:] == span(90, 99) and len(kept) < 70
    assert "fell too far behind" in caplog.text
    video = n.video(path)
    finish(Graph(n.write_clips(video, at(video, 95), out / "late.mp4", before=60)))
    assert 10 <= len(numbers_in(out / "late.mp4")) < 50


def test_a_change_of_size_and_a_reconnect_each_close_the_clip(tmp_path, out):
    parts = [make(tmp_path / "0.ts", range(10)), make(tmp_path / "1.ts", range(10, 20), size=(64, 96))]
    (tmp_path / "a.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    video = n.video(tmp_path / "a.ts", reconnect=True)
    with Graph(n.write_clips(video, at(video, 5, 15), out / "{index}.mp4")).run("cpu") as run:
        assert [frame.index for frame in itertools.islice(run, 31) if frame.discontinuity] == [10, 20, 30]
    found = clips(out)
    assert [found[f"{index}.mp4"] for index in (5, 15, 25)] == [span(0, 9), span(10, 19), span(0, 9)]
    with av.open(out / "15.mp4") as container:
        codec = container.streams.video[0].codec_context
        assert (codec.height, codec.width) == (64, 96)


def test_a_clip_stands_as_its_video_does(tmp_path, out):
    with av.open(tmp_path / "a.mp4", "w") as container:
        (stream := add_video(container)).set_display_rotation(90)
        container.mux(list(encoded(stream, range(3))))
    video = n.video(tmp_path / "a.mp4")
    finish(Graph(n.write_clips(video, n.time(video), out / "a.mp4")))
    with av.open(out / "a.mp4") as container:
        assert next(container.decode(video=0)).rotation == 90


@pytest.mark.parametrize("sink", [n.write_video, lambda s, path: n.write_clips(s, n.time(s), path)])
def test_no_source_name_leaves_the_folder_or_overwrites_a_file(tmp_path, out, sink):
    names = [
        "..",
        "../up",
        "/up",
        "_up",
        "{time}",
        "é" * 200,
        "é" * 199,
        "old",
        "a\0b",
        "a\\..\n",
        "\ud800",
        ".",
    ]
    (out / "old").mkdir()
    make(out / "old" / "v.mp4", [200])
    videos = {name: n.video(make(tmp_path / f"{k}.mp4", span(k, k + 2))) for k, name in enumerate(names)}
    finish(Graph(sink(n.merge(videos), out / "{source}" / "v.mp4")))
    assert sorted(clips(out).values()) == [*(span(k, k + 2) for k in range(len(names))), [200]]


def test_clips_of_a_follower_in_a_sync(tmp_path, out):
    left, right = n.sync(*(n.video(make(tmp_path / f"{k}.mp4", range(k, k + 30))) for k in (0, 100)))
    finish(Graph(n.write_clips(right, at(left, 12), out / "a.mp4", before=0, after=0.2)))
    assert clips(out) == {"a.mp4": span(110, 114)}


def test_mistakes_are_named(tmp_path, out):
    video, drawn = n.video(make(tmp_path / "a.mp4", range(3))), n.pattern(width=16, height=16, count=3)
    for source in (drawn, n.gaussian(video), n.merge({"a": drawn})):
        with pytest.raises(GraphError, match="has no packets"):
            n.write_clips(source, n.time(source), out / "a.mp4")
    with pytest.raises(GraphError, match="before=-1"):
        n.write_clips(video, n.time(video), out / "a.mp4", before=-1)
    with pytest.raises(GraphError, match="cannot fill in"):
        n.write_clips(video, n.time(video), out / "{index:%H}.mp4")
    both = n.merge({"a": video, "b": drawn})
    for sink, cause in (
        (n.write_clips(video, at(video), tmp_path / "no" / "{time}.mp4"), "there is no folder"),
        (n.write_clips(both, at(both), out / "a.mp4"), "'b' has no packets"),
    ):
        with pytest.raises(SinkError, match=cause):
            finish(Graph(sink))
    with pytest.raises(GraphError, match=re.escape("put {source} in the path")):
        n.write_video(both, out / "a.mp4")
    assert clips(out) == {}


def always(video):
    return n.map(lambda _: True, video)


@pytest.mark.parametrize(
    ("codec", "pixels", "target", "fallback"),
    [
        ("libvpx", "yuv420p", "mp4", "mkv"),
        ("libvpx-vp9", "yuv420p", "mov", "mkv"),
        ("mjpeg", "yuvj420p", "ts", "mkv"),
        ("mjpeg", "yuvj420p", "webm", "mkv"),
        ("libx264", "yuv420p", "webm", "mkv"),
        ("libx264", "yuv420p", "avi", "mkv"),
        ("mpeg4", "yuv420p", "ts", "mkv"),
        ("huffyuv", "yuv422p", "mp4", "avi"),
    ],
)
def test_clips_of_a_codec_that_does_not_fit_go_to_a_container_that_does(
    tmp_path, out, caplog, codec, pixels, target, fallback
):
    coding = {"sc_threshold": "1000000000"} if codec == "mpeg4" else {}
    odd = make(tmp_path / f"odd.{fallback}", codec=codec, pixels=pixels, keyint_min="10", **coding)
    usual = make(
        tmp_path / f"usual.{target}", codec="libvpx" if target == "webm" else "libx264", keyint_min="10"
    )
    both = n.merge({"odd": n.video(odd), "usual": n.video(usual)})
    finish(
        Graph(
            n.write_clips(both, at(both, 0, 20), out / f"{{source}}{{index}}.{target}", before=0, after=0.2)
        )
    )
    names = {"odd": fallback, "usual": target}.items()
    assert clips(out) == {f"{name}{k}.{suffix}": span(k, k + 2) for name, suffix in names for k in (0, 20)}
    assert packets_in(out / f"odd0.{fallback}") == packets_in(odd)[:3]
    [warning] = caplog.messages
    assert f"a .{target} file cannot hold" in warning and "'odd'" in warning


def ends_alone(sink, message):
    """Runs a sink whose source "bad" must fail, which is raised only once the others have ended."""
    with Graph(sink).run("cpu") as run:
        with pytest.raises(SinkError, match=message):
            run.wait()
        assert {name: each.state for name, each in run.stats().sources.items()} == {
            "bad": "failed",
            "good": "ended",
        }


@pytest.mark.parametrize("kind", ["drawn", "uncompressed"])
def test_a_source_with_no_packets_to_copy_ends_alone(tmp_path, out, kind):
    raw = make(tmp_path / "raw.avi", range(100), codec="rawvideo")
    bad = n.pattern(width=64, height=48) if kind == "drawn" else n.video(raw)
    both = n.merge({"bad": bad, "good": n.video(make(tmp_path / "a.mp4", range(100)))})
    ends_alone(n.write_clips(both, always(both), out / "{source}.mp4"), "has no packets to copy")
    assert clips(out) == {"good.mp4": span(0, 99)}


@pytest.mark.parametrize("sink", [n.write_video, lambda s, path: n.write_clips(s, always(s), path)])
def test_a_source_whose_folder_cannot_be_made_ends_alone(tmp_path, out, sink):
    (out / "bad").write_text("a file")
    path = make(tmp_path / "a.mp4", range(100))
    both = n.merge({"bad": n.video(path), "good": n.video(path)})
    ends_alone(sink(both, out / "{source}" / "a.mp4"), "cannot write .*bad")
    assert numbers_in(out / "good" / "a.mp4") == span(0, 99)


@pytest.mark.parametrize("count", [1, 100])
def test_a_source_whose_encoder_cannot_start_ends_alone(tmp_path, out, count):
    """With one frame, the encoder starts only as the file is closed, and no frame is left to carry its failure."""
    odd = n.frames([noise((33, 33, 3))] * count)
    both = n.merge({"bad": odd, "good": n.video(make(tmp_path / "a.mp4", range(100)))})
    with pytest.raises(SinkError, match="refuses profile='baseline'"):
        finish(Graph(n.write_video(both, out / "{source}.mp4", options={"profile": "baseline"})))
    assert clips(out) == {"good.mp4": span(0, 99)}


@pytest.mark.parametrize("codec", ["libx264", "libx265", "libvpx-vp9"])
def test_the_encoders_of_many_sources_share_the_cores(out, monkeypatch, codec):
    monkeypatch.setattr("aclflow.io.video.per_source.usable_cores", lambda: 4)
    picture, before = Datum(noise(SPEC.shape), SPEC), thread_count()
    writers = VideoWriters(PathPattern(out / "{source}.mkv"), Encoding("matroska", codec, {}))
    for index, source in itertools.product(range(3), "abcdefgh"):
        writers.write(FrameInfo(source, index, index / 10, None, 0, False, inputs=[picture]))
    started = thread_count() - before
    writers.close()
    assert started <= (8 if codec == "libx265" else 0)  # x265 always encodes on a thread of its own.
    assert [len(played(path)) for path in out.iterdir()] == [3] * 8


CRASH = """
import os, sys
from aclflow import Graph, nodes as n
video, out = n.video(sys.argv[1]), sys.argv[2]
sinks = [n.write_video(video, f"{out}/video.{kind}") for kind in ("mp4", "mov", "mkv", "webm", "ts", "avi")]
sinks += [n.write_clips(video, n.time(video), f"{out}/clip.{kind}") for kind in ("mp4", "mkv")]
with Graph(*sinks, n.write_jsonl(f"{out}/../lines", {"time": n.time(video)})).run("cpu", depth=1) as run:
    for frame in run:
        if frame.index == 24:
            os.kill(os.getpid(), 9)
"""


def test_a_killed_process_loses_under_two_seconds(tmp_path, out):
    source = make(tmp_path / "a.mp4", range(40), rate=5, g="250")
    assert subprocess.run([sys.executable, "-c", CRASH, source, out], timeout=120).returncode == -9
    found = clips(out)
    assert {name: numbers[:18] for name, numbers in found.items()} == dict.fromkeys(found, span(0, 17))
    assert len(found) == 8
    assert len((tmp_path / "lines").read_text().splitlines()) >= 25


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_closed_video_has_an_index_to_seek_by(tmp_path, out, name):
    finish(Graph(n.write_video(n.video(make(tmp_path / "a.mp4", range(40))), out / name, options={"g": 10})))
    with av.open(out / name) as container:
        assert container.duration == 4 * av.time_base
        assert container.streams.video[0].frames == (40 if name == "a.mp4" else 0)
        container.seek(int(2.5 * av.time_base))
        assert 15 <= number_of(next(container.decode(video=0)).to_ndarray(format="rgb24")) <= 25


@pytest.mark.parametrize("options", [{}, {"bf": "3", "b_strategy": "0"}])
def test_events_on_consecutive_frames_are_one_clip_however_short_their_spans(tmp_path, out, options):
    video = n.video(make(tmp_path / "a.mp4", range(45), **options))
    finish(Graph(n.write_clips(video, n.map(lambda _: True, video), out / "all.mp4", before=0, after=0)))
    trigger = at(video, *range(12, 25), 40)
    finish(Graph(n.write_clips(video, trigger, out / "{index}.mp4", before=0, after=0)))
    assert clips(out) == {"all.mp4": span(0, 44), "12.mp4": span(10, 24), "40.mp4": [40]}


def trimmed(path, *edits):
    """A video of 60 frames whose edit list shows only these (first frame, count) spans."""
    data = make(path, range(60), bf="3", b_strategy="0").read_bytes()
    start = data.rindex(b"elst") - 4
    delay = struct.unpack_from(">i", data, start + 20)[0]
    ticks = struct.unpack_from(">I", data, data.rindex(b"mdhd") + 16)[0] // 10
    entries = b"".join(
        struct.pack(">III", 100 * count, delay + ticks * first, 1 << 16) for first, count in edits
    )
    data = bytearray(data[: start + 12] + struct.pack(">I", len(edits)) + entries + data[start + 28 :])
    for box in (b"moov", b"trak", b"edts", b"elst"):
        at = data.rindex(box) - 4
        struct.pack_into(">I", data, at, struct.unpack_from(">I", data, at)[0] + len(entries) - 12)
    path.write_bytes(data)
    return path


@pytest.mark.parametrize("target", ["mp4", "mkv", "ts"])
@pytest.mark.parametrize("edits", [[(17, 43)], [(14, 29)], [(0, 45)], [(3, 12), (36, 24)]])
def test_frames_that_an_edit_hides_stay_out_of_clips(tmp_path, out, target, edits):
    shown = [number for first, count in edits for number in range(first, first + count)]
    source = trimmed(tmp_path / "a.mp4", *edits)
    assert numbers_in(source) == shown
    video = n.video(source)
    finish(Graph(n.write_clips(video, at(video, shown[0]), clip := out / f"a.{target}", after=99)))
    numbers, times, _ = zip(*played(clip), strict=True)
    assert list(numbers) == shown
    assert np.diff(times) == pytest.approx(0.1, abs=1e-3)
    if target == "mp4" and edits == [(17, 43)]:
        assert (times[0], packets_in(clip)) == (0, packets_in(source))


def test_a_clip_of_a_video_that_ffmpeg_trimmed(data, out):
    video = n.video(data / "awkward" / "trimmed.mp4")
    finish(Graph(n.write_clips(video, n.map(lambda _: True, video), out / "a.mp4")))
    assert len(played(out / "a.mp4")) == 51


@pytest.mark.parametrize("source", ["a.mp4", "a.ts", "a.mkv"])
def test_h265_clips_have_the_tag_that_apples_players_need(tmp_path, out, source):
    video = n.video(make(tmp_path / source, codec="libx265", **{"x265-params": "log-level=error"}))
    finish(Graph(n.write_clips(video, at(video, 0), out / "a.mp4")))
    with av.open(str(out / "a.mp4")) as clip:
        assert clip.streams.video[0].codec_context.codec_tag == "hvc1"
    assert numbers_in(out / "a.mp4") == span(0, 29)


@pytest.mark.parametrize("target", ["mp4", "mkv"])
def test_a_clip_keeps_its_pixels_aspect_ratio(data, out, target):
    video = n.video(data / "awkward" / "anamorphic.mp4")
    finish(Graph(n.write_clips(video, n.map(lambda _: True, video), out / f"a.{target}")))
    with av.open(str(out / f"a.{target}")) as clip:
        assert clip.streams.video[0].display_aspect_ratio == pytest.approx(16 / 9)


def test_a_clip_of_webm_keeps_its_alpha(data, out):
    video = n.video(data / "awkward" / "alpha.webm")
    sink = n.write_clips(video, n.map(lambda _: True, video), out / "a.webm")
    source = finish(Graph(sink, rgba=n.convert(video, "rgba")))[0]
    copy = finish(Graph(rgba=n.convert(n.video(out / "a.webm"), "rgba")))[0]
    assert source[0]["rgba"][..., 3].min() == 0
    np.testing.assert_array_equal(*([frame["rgba"] for frame in frames] for frames in (copy, source)))
