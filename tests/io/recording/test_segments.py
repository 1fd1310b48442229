"""Segments and clips of files: their packets, their sound, and what a crash or a full disk leaves."""

import json
import shutil
import subprocess
import sys
import threading

import av
import pytest

from aclflow import Graph, GraphError, SinkError
from aclflow import nodes as n
from aclflow.io.recording import series
from aclflow.io.video import packet_buffer
from aclflow.nodes.sinks.recording import clip_path
from tests.io.recording.beeping import beep_errors, beeping, sound_codec, sound_packets
from tests.io.video.test_clips import at, span
from tests.support import finish
from tests.support.cameras import wait_until
from tests.support.footage import make, numbers_in, packets_in, played

B_FRAMES = {"bf": "3", "b_strategy": "0"}


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file() and not path.name.startswith("."))


def joined(read, paths):
    return [each for path in paths for each in read(path)]


def record(source, path, **options):
    finish(Graph(n.write_segments(n.video(source), path, **options)))


@pytest.mark.parametrize(
    ("source", "target", "options"),
    [
        ("mp4", "mp4", {}),
        ("mp4", "mp4", B_FRAMES),
        ("mkv", "mkv", B_FRAMES),
        ("ts", "mp4", {}),
        ("ts", "ts", {}),
        ("ts", "mkv", {}),
    ],
)
def test_segments_hold_every_packet_once_with_the_sound_in_step(tmp_path, out, source, target, options):
    path, saved = beeping(tmp_path / f"a.{source}", 70, **options), []
    record(path, out / f"{{index}}.{target}", seconds=2, on_saved=saved.append)
    assert saved == files(out) == [out / f"{k}.{target}" for k in range(4)]
    assert [numbers_in(each) for each in saved] == [span(0, 19), span(20, 39), span(40, 59), span(60, 69)]
    errors = joined(beep_errors, saved)
    assert len(errors) == 7 and max(errors) < 0.03
    if target != "ts":
        assert [played(each)[0][1] for each in saved] == [0] * 4
    if source == target == "mp4":
        assert joined(packets_in, saved) == packets_in(path)
        assert joined(sound_packets, saved) == sound_packets(path)


@pytest.mark.parametrize("target", ["mp4", "mkv"])
def test_an_open_gop_loses_no_packet(tmp_path, out, target):
    path = beeping(tmp_path / "a.mp4", **B_FRAMES, **{"x264-params": "open-gop=1"})
    record(path, out / f"{{index}}.{target}", seconds=2)
    assert joined(packets_in, files(out)) == packets_in(path)
    shown = [numbers_in(each) for each in files(out)]
    assert [played(each)[0][:2] for each in files(out)] == [(0, 0), (20, 0), (40, 0)]
    assert all(each == span(each[0], each[-1]) and len(each) >= 17 for each in shown)
    assert sum(map(len, shown)) < 60  # Otherwise the GOPs would not be open.
    assert max(joined(beep_errors, files(out))) < 0.03


@pytest.mark.parametrize(
    ("target", "codec"),
    [("mp4", "aac"), ("mkv", "aac"), ("mov", "pcm_mulaw"), ("ts", "aac"), ("webm", "opus")],
)
def test_sound_that_does_not_fit_is_converted(tmp_path, out, target, codec):
    video = {"codec": "libvpx", "keyint_min": "10"} if target == "webm" else {}
    record(
        beeping(tmp_path / "a.nut", 40, sound="pcm_mulaw", **video), out / f"{{index}}.{target}", seconds=2
    )
    assert [sound_codec(each) for each in files(out)] == [codec] * 2
    errors = joined(beep_errors, files(out))
    assert len(errors) == 4 and max(errors) < 0.03


def test_clips_have_sound_unless_it_is_turned_off(tmp_path, out):
    video, saved = n.video(beeping(tmp_path / "a.mp4", **B_FRAMES)), []
    sinks = (
        n.write_clips(video, at(video, 35), out / "a.mp4", before=1, after=1.4, on_saved=saved.append),
        n.write_clips(video, at(video, 35), out / "mute.mp4", audio=False),
        n.write_segments(video, out / "whole.mp4", audio=False),
    )
    finish(Graph(*sinks))
    assert saved == [out / "a.mp4"] and numbers_in(out / "a.mp4") == span(20, 49)
    assert len(errors := beep_errors(out / "a.mp4")) == 3 and max(errors) < 0.03
    assert [sound_codec(each) for each in files(out)] == ["aac", None, None]


def test_a_change_of_size_begins_a_segment(tmp_path, out):
    parts = [make(tmp_path / "0.ts", range(10)), make(tmp_path / "1.ts", range(10, 30), size=(64, 96))]
    (tmp_path / "a.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    record(tmp_path / "a.ts", out / "{index}.mp4")
    assert [numbers_in(each) for each in files(out)] == [span(0, 9), span(10, 29)]
    with av.open(out / "1.mp4") as container:
        assert container.streams.video[0].codec_context.width == 96


def test_times_in_names_take_strftime_formats(tmp_path, out):
    record(make(tmp_path / "a.mp4"), out / "{source}/{time:%Y/%M:%S}.mp4", seconds=2)
    assert files(out) == [out / "a.mp4/1970/00:00.mp4", out / "a.mp4/1970/00:02.mp4"]


def test_segments_do_not_wait_for_a_stalled_graph(tmp_path, out):
    video, go_on = n.video(make(tmp_path / "a.mp4", range(100)), live=True), threading.Event()
    sink = n.write_segments(video, out / "{index}.mp4", seconds=5)
    with Graph(sink, stalled=n.map(lambda _: go_on.wait(), video)).run("cpu") as run:
        wait_until(lambda: run.stats().sources["a.mp4"].recordings and health(run, "a.mp4").files == 2)
        assert joined(numbers_in, files(out)) == span(0, 99)
        go_on.set()


def health(run, source):
    return next(iter(run.stats().sources[source].recordings.values()))


def before_each_packet(monkeypatch, call):
    """Has a reader call this with the number of each packet of video that it is about to store."""
    add = packet_buffer.PacketBuffer.add

    def add_later(buffer, *arguments):
        call(buffer.count)
        return add(buffer, *arguments)

    monkeypatch.setattr(packet_buffer.PacketBuffer, "add", add_later)


def test_a_slow_disk_loses_what_it_says_and_holds_up_no_frame(tmp_path, out, monkeypatch, caplog):
    path, go_on, create = make(tmp_path / "a.mp4", range(200)), threading.Event(), series.create_file
    monkeypatch.setattr(packet_buffer, "MAX_BYTES", path.stat().st_size // 3)
    stalled = threading.Event()
    monkeypatch.setattr(
        "aclflow.io.recording.segments.create_file", lambda *a: stalled.set() or (go_on.wait() and create(*a))
    )
    before_each_packet(monkeypatch, lambda number: number < 5 or wait_until(stalled.is_set))
    video = n.video(path, live=True)
    with Graph(n.write_segments(video, out / "{index:03}.mp4", seconds=1), t=n.time(video)).run("cpu") as run:
        assert any(frame.index == 199 for frame in run_until(run, 199))
        go_on.set()
        run.wait()
    kept, lost = joined(numbers_in, files(out)), health(run, "a.mp4").lost
    assert kept == sorted(set(kept)) and kept[-1] == 199 and len(kept) + lost == 200
    assert f"misses {lost} frames" in caplog.text


def run_until(run, index):
    for frame in run:
        yield frame
        if frame.index == index:
            return


@pytest.mark.parametrize("processes", [None, 2])
def test_many_sources_share_one_limit(tmp_path, out, processes):
    path = make(tmp_path / "a.mp4", range(60))
    videos, most = n.merge({name: n.video(path) for name in "abc"}), path.stat().st_size
    sink = n.write_segments(videos, out / "{source}-{index}.mp4", seconds=1, keep_bytes=most)
    with Graph(sink).run("cpu", processes=processes) as run:
        run.wait()
    assert [health(run, name).files for name in "abc"] == [6] * 3
    sizes = [each.stat().st_size for each in files(out)]
    assert most - 2 * max(sizes) < sum(sizes) <= most


def test_sources_come_and_go(tmp_path, out, monkeypatch):
    path, saved = make(tmp_path / "a.mp4", range(200)), []
    cameras, read = n.merge({}), []
    before_each_packet(monkeypatch, read.append)
    with Graph(n.write_segments(cameras, out / "{source}.mp4", on_saved=saved.append)).run("cpu") as run:
        for count in (1, 2):
            wait_until(lambda: "door" not in run.placement())
            run.add_source("door", n.video(path, live=True, pace=True))
            wait_until(
                lambda: run.stats().sources["door"].recordings and health(run, "door").state == "recording"
            )
            wait_until(lambda count=count: read.count(3) == count)
            run.remove_source("door")
            wait_until(lambda count=count: len(saved) == count)
    assert [each.name for each in saved] == ["door.mp4", "door-2.mp4"]
    assert all(numbers_in(each)[:3] == [0, 1, 2] for each in saved)


def test_the_main_stream_of_a_file_is_what_is_saved(tmp_path, out):
    main = beeping(tmp_path / "main.mp4", size=(96, 128), **B_FRAMES)
    video = n.video(make(tmp_path / "sub.ts", range(0, 60, 2), rate=5), record=main)
    clips = n.write_clips(video, at(video, 34), out / "clip.mp4", before=1, after=0.5)
    finish(Graph(clips, n.write_segments(video, out / "{index}.mp4", seconds=3)))
    assert joined(packets_in, files(out)[:2]) == packets_in(main)
    assert numbers_in(out / "clip.mp4") == span(20, 39) and played(out / "clip.mp4")[0][2] == (96, 128)


@pytest.mark.parametrize("thinning", [{}, {"fps": 1}])
@pytest.mark.parametrize("kind", ["mp4", "mkv", "ts"])
def test_segments_of_a_cut_hold_its_span_from_a_key_frame(tmp_path, out, kind, thinning):
    path = beeping(tmp_path / f"a.{kind}", 90)
    first = played(path)[0][1]
    video = n.video(path, start=first + 3.25, end=first + 5.45, **thinning)
    finish(Graph(n.write_segments(video, out / "{index}.mp4", seconds=2)))
    assert [numbers_in(each) for each in files(out)] == [span(30, 49), span(50, 54)]
    assert max(beep_errors(out / "0.mp4")) < 0.03


def test_a_cut_keeps_the_frames_that_its_last_ones_depend_on(tmp_path, out):
    video = n.video(beeping(tmp_path / "a.mp4", **B_FRAMES), start=2, end=3.15)
    finish(Graph(n.write_segments(video, out / "a.mp4")))
    assert numbers_in(out / "a.mp4") == [*span(20, 32), 34]  # 31 refers to 32, and that to 34.


def test_a_cut_is_on_the_clock_of_the_substream(tmp_path, out):
    sub = make(tmp_path / "sub.ts", range(90), muxing={"output_ts_offset": "100"})
    first = played(sub)[0][1]
    video = n.video(
        sub, record=beeping(tmp_path / "main.mp4", 90), start=first + 4.25, end=first + 5.45, fps=2
    )
    clips = n.write_clips(video, n.map(lambda _: True, video), out / "clip.mp4", before=0, after=0)
    finish(Graph(clips, n.write_segments(video, out / "all.mp4")))
    assert first > 99 and numbers_in(out / "all.mp4") == span(40, 54)
    assert numbers_in(out / "clip.mp4") == span(40, 53)


def test_each_frame_is_told_the_final_path_of_its_clip(tmp_path, out):
    video = n.video(make(tmp_path / "a.mkv", range(60), codec="libvpx", keyint_min="10"))
    clips = n.write_clips(video, at(video, 12, 40), out / "a.mp4", before=0, after=0.2)
    frames = finish(Graph(clips, path=clip_path(clips)))[0]
    names = {12: "a.mkv", 13: "a.mkv", 14: "a.mkv", 40: "a-2.mkv", 41: "a-2.mkv", 42: "a-2.mkv"}
    assert [each["path"] for each in frames] == [
        str(out / names[k]) if k in names else None for k in range(60)
    ]
    assert numbers_in(out / "a-2.mkv") == span(40, 42)


def test_a_clip_spans_an_event(tmp_path, out):
    video = n.video(make(tmp_path / "a.mp4", range(100)))
    events = n.events(at(video, *range(22, 60, 3)), quiet=0.5)
    finish(Graph(n.write_clips(video, events, out / "a.mp4", before=0, after=1)))
    assert [numbers_in(each) for each in files(out)] == [span(20, 68)]


def test_a_stall_within_an_event_leaves_no_hole(tmp_path, out, monkeypatch):
    """The last frame before the stall is no event, and the first after it, 19 seconds later, is one."""
    video, go_on = n.video(make(tmp_path / "a.mp4", range(200)), live=True), threading.Event()
    stalled = threading.Event()
    before_each_packet(monkeypatch, lambda number: number < 100 or wait_until(stalled.is_set))
    trigger = n.map(lambda seconds: stalled.set() or (go_on.wait() and seconds > 19), n.time(video))
    with Graph(n.write_clips(video, trigger, out / "a.mp4", before=1)).run("cpu", depth=1) as run:
        wait_until(lambda: run.stats().sources["a.mp4"].state == "ended")
        go_on.set()
        first = next(run).index
        run.wait()
    assert numbers_in(out / "a.mp4") == span(max(0, first - 10) // 10 * 10, 199)


def test_mistakes_in_segments_are_named(tmp_path, out, caplog):
    video = n.video(path := make(tmp_path / "a.mp4"))
    for name, value in (
        ("seconds", 0),
        ("keep_days", -1),
        ("keep_bytes", "1G"),
        ("on_saved", "x"),
        ("on_saved", 3),
    ):
        with pytest.raises(GraphError, match=f"{name}=.* is not valid"):
            n.write_segments(video, out / "a.mp4", **{name: value})
    with pytest.raises(GraphError, match="two cameras or two files"):
        n.video(path, record="rtsp://127.0.0.1/main")
    with pytest.raises(SinkError, match="'b' has no packets"):
        finish(
            Graph(n.write_segments(n.merge({"a": video, "b": n.pattern(width=16, height=16)}), out / "b.mp4"))
        )
    record(path, out / "a.mp4", on_saved=lambda _: 1 / 0)
    assert "on_saved raised ZeroDivisionError" in caplog.text and numbers_in(out / "a.mp4") == span(0, 29)


KILLED = """
import collections, os, sys, time
from aclflow import Graph, nodes as n
from aclflow.io.recording import sink
from aclflow.io.video.packet_buffer import PacketBuffer

# On a busy machine, the camera gets no further ahead of the recorders' turns than it does on an idle one.
turns, add, catch_up = collections.Counter(), PacketBuffer.add, sink.Recorder.catch_up
def add_in_turn(buffer, *arguments):
    while buffer.latest > sink._POLL_SECONDS * (2 + min(turns.values()) if len(turns) == 2 else 2):
        time.sleep(0.01)
    return add(buffer, *arguments)
PacketBuffer.add = add_in_turn
sink.Recorder.catch_up = lambda recorder, **how: catch_up(recorder, **how) or turns.update([recorder])

video = n.video(sys.argv[1], live=True, pace=True)
sinks = [n.write_segments(video, f"{sys.argv[2]}/{kind}{{index}}.{kind}", seconds=2) for kind in ("mp4", "mkv")]
with Graph(*sinks).run("cpu") as run:
    for frame in run:
        if frame.time >= 3.9:
            os.kill(os.getpid(), 9)
"""


def test_a_killed_recorder_loses_under_two_seconds_and_its_files_stay_listed(tmp_path, out):
    source = beeping(tmp_path / "a.mp4", 100, **B_FRAMES)
    assert subprocess.run([sys.executable, "-c", KILLED, source, out], timeout=120).returncode == -9
    for kind in ("mp4", "mkv"):
        left = sorted(out.glob(f"*.{kind}"))
        assert joined(numbers_in, left)[:23] == span(0, 22) and max(joined(beep_errors, left)) < 0.03
        record(source, out / f"{kind}{{index}}.{kind}", keep_bytes=1)
    assert files(out) == []


FULL = """
import json, sys, time
from pathlib import Path
from aclflow import Graph, nodes as n
source, disk = sys.argv[1], Path(sys.argv[2])
video = n.video(source, live=True, pace=True, reconnect=True)
sink = n.write_segments(video, disk / "{index:03}.mp4", 0.4, keep_days=1)
with Graph(sink, n.write_clips(video, n.time(video), disk / "c.mp4")).run("cpu") as run:
    def wait_for(state, files=0):
        for frame in run:
            segments, clips = run.stats().sources["a.mp4"].recordings.values()
            if segments.state == clips.state == state and segments.files >= files:
                return segments, clips
    wait_for("recording", 2)
    before = sorted(disk.glob("0*"))[:2]
    try:
        (disk / "ballast").write_bytes(bytes(32 << 20))
    except OSError:
        paused = wait_for("paused")
    (disk / "ballast").unlink()
    resumed = wait_for("recording", paused[0].files + 1)
errors = [each.error for each in paused + resumed]
print(json.dumps([errors, [each.lost for each in resumed], all(map(Path.exists, before))]))
"""


def test_a_full_disk_pauses_recording_and_deletes_nothing(tmp_path, out):
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=16m none "$0" && "$@"', out]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"]).returncode:
        pytest.skip("this user cannot mount a small disk")
    source = beeping(tmp_path / "a.mp4", 250, rate=25, size=(96, 128))
    ended = subprocess.run(
        [*mounted, sys.executable, "-c", FULL, source, out], capture_output=True, text=True, timeout=120
    )
    assert ended.returncode == 0, ended.stderr
    errors, lost, are_kept = json.loads(ended.stdout)
    assert all("No space" in each or "full" in each for each in errors[:2]) and errors[2:] == [None, None]
    assert min(lost) > 0 and are_kept
    assert ended.stderr.count("is paused") == ended.stderr.count("has resumed") == 2
