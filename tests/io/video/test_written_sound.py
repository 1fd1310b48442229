"""The sound of `write_video`, which is checked by decoding flashes and beeps."""

import itertools
import shutil

import av
import numpy as np
import pytest

from aclflow import Graph
from aclflow import nodes as n
from aclflow.io.video import packet_buffer, pictures, sound_log
from tests.support import beeps, footage
from tests.support.beeps import Played
from tests.support.cameras import wait_until
from tests.support.exact_camera import exact_camera

CLOSE = 0.03  # seconds


def written(s, path, *, run=None, **options):
    with Graph(n.write_video(s, path, **options)).run(device="cpu", **run or {}) as running:
        running.wait()
    return path


def sound_packets(path):
    with av.open(str(path)) as container:
        return [bytes(packet) for packet in container.demux(audio=0) if packet.size]


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return beeps.make(tmp_path_factory.mktemp("beeps") / "a.mp4")


@pytest.mark.parametrize(
    ("source", "sound", "suffix", "codec"),
    [
        ("mp4", "aac", "mp4", "aac"),
        ("mp4", "aac", "mkv", "aac"),
        ("mp4", "aac", "ts", "aac"),
        ("mp4", "aac", "m3u8", "aac"),
        ("mp4", "aac", "webm", "opus"),
        ("ts", "aac", "mp4", "aac"),
        ("nut", "pcm_mulaw", "mp4", "aac"),
        ("nut", "pcm_mulaw", "mov", "pcm_mulaw"),
        ("nut", "pcm_mulaw", "avi", "pcm_mulaw"),
        ("mkv", "libopus", "m3u8", "aac"),
    ],
)
def test_sound_is_copied_or_converted_in_step(tmp_path, source, sound, suffix, codec):
    path = beeps.make(tmp_path / f"in.{source}", 3, sound=sound)
    played = Played(written(n.video(path), tmp_path / f"out.{suffix}"))
    assert (played.codec, len(played.frames), len(played.flashes), len(played.beeps)) == (codec, 60, 3, 3)
    assert played.lag(skip=1) < (CLOSE if suffix != "avi" else 0.06)
    assert played.sound == pytest.approx(3, abs=0.15)


def test_copied_sound_is_the_same_bytes_and_can_be_left_out(tmp_path, clip):
    copied = sound_packets(written(n.video(clip), tmp_path / "a.mp4"))
    assert copied == sound_packets(clip)[1 : 1 + len(copied)]  # The first only primes the decoder.
    assert len(copied) >= len(sound_packets(clip)) - 2
    assert Played(written(n.video(clip), tmp_path / "b.mp4", audio=False)).codec is None
    assert Played(written(n.video(footage.make(tmp_path / "mute.mp4")), tmp_path / "c.mp4")).codec is None


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_a_cut_starts_at_zero_with_its_sound(tmp_path, clip, suffix):
    played = Played(written(n.video(clip, start=2.6, end=5.5), tmp_path / f"a.{suffix}"))
    assert played.frames[0] == 0
    assert played.flashes == pytest.approx([0.4, 1.4, 2.4])
    assert played.beeps == pytest.approx(played.flashes, abs=CLOSE)
    assert played.sound == pytest.approx(2.9, abs=0.1)
    assert Played(written(n.video(clip, start=2.6), tmp_path / f"b.{suffix}", audio=False)).frames[0] == 0


@pytest.mark.parametrize(
    "thinned",
    [
        lambda path: n.video(path, fps=2),
        lambda path: n.every(n.video(path), seconds=0.5),
        lambda path: n.when(n.map(lambda t: not 1.6 < t < 3.9, n.time(s := n.video(path))), s),
        lambda path: n.sync(n.pattern(width=16, height=16, count=120, fps=20), n.video(path))[1],
    ],
)
def test_sound_runs_on_through_frames_that_are_left_out(tmp_path, clip, thinned, monkeypatch):
    monkeypatch.setattr(packet_buffer, "MAX_BYTES", 1)  # The sound does not depend on the video's being kept.
    played = Played(written(thinned(clip), tmp_path / "a.mp4"))
    assert played.beeps == pytest.approx(range(6), abs=0.04)
    assert played.lag(skip=1) < CLOSE
    assert played.sound == pytest.approx(6, abs=0.1)


def test_a_slow_graph_loses_frames_but_no_sound(tmp_path, monkeypatch):
    """The graph holds every fourth frame until the next four have been read."""
    copy, read, held = pictures.PictureCopier.copy, [], set()

    def copy_in_turn(*arguments):
        read.append(number := len(read))
        wait_until(lambda: number % 4 != 1 or number - 1 in held)
        return copy(*arguments)

    def slow(picture, seconds):
        held.add(number := round(seconds * beeps.RATE))
        wait_until(lambda: number % 4 or number == 36 or len(read) > number + 5)
        return picture

    monkeypatch.setattr(pictures.PictureCopier, "copy", copy_in_turn)
    source = n.video(beeps.make(tmp_path / "in.mp4", 2), live=True)
    played = Played(written(n.map(slow, source, n.time(source)), tmp_path / "a.mkv", run={"depth": 1}))
    assert len(played.frames) < 30
    assert played.beeps[-1] == pytest.approx(1, abs=CLOSE)
    assert played.sound == pytest.approx(played.frames[-1] - played.frames[0], abs=0.35)


@pytest.mark.parametrize("suffix", ["mp4", "ts"])
def test_sound_is_in_step_after_a_reconnect(tmp_path, suffix):
    source = n.video(beeps.make(tmp_path / f"in.{suffix}", 2), reconnect=True)
    with Graph(n.write_video(source, tmp_path / "a.mp4")).run(device="cpu") as run:
        next(frame for frame in run if frame.index == 170)
    played = Played(tmp_path / "a.mp4")
    assert len(played.flashes) >= 9
    assert played.lag(skip=1) < 0.04


@pytest.mark.parametrize(("suffix", "sound"), [("mkv", "aac"), ("ts", "aac"), ("nut", "pcm_alaw")])
def test_a_gap_in_the_sound_is_filled_with_silence(tmp_path, suffix, sound):
    with av.open(str(path := tmp_path / f"in.{suffix}"), "w") as container:
        packets = beeps.packets(container, 5, sound)
        container.mux([p for p in packets if p.stream.type == "video" or not 0.6 < p.pts * p.time_base < 3.5])
    played = Played(written(n.video(path), tmp_path / "a.mov"))
    assert len(played.beeps) == 2
    assert played.beeps[1] == pytest.approx(played.flashes[4], abs=CLOSE)
    assert played.sound == pytest.approx(5, abs=0.15)


def test_many_sources_keep_their_own_sound_in_worker_processes(tmp_path, clip):
    sources = n.merge({"a": n.video(clip, start=1.5), "b": n.video(clip, start=2.7), "c": n.pattern(count=3)})
    only_b = n.when(n.map(lambda name: name == "b", n.source(sources)), sources)
    sinks = n.write_video(sources, tmp_path / "{source}.mp4"), n.write_video(only_b, tmp_path / "caller.mp4")
    with Graph(*sinks).run(device="cpu", processes=2) as run:
        run.wait()
    for name, times in {"a": [0.5, 1.5, 2.5, 3.5], "b": [0.3, 1.3, 2.3], "caller": [0.3, 1.3, 2.3]}.items():
        played = Played(tmp_path / f"{name}.mp4")
        assert played.flashes == pytest.approx(times)
        assert played.beeps == pytest.approx(times, abs=CLOSE)
    assert Played(tmp_path / "c.mp4").codec is None


@pytest.mark.parametrize("is_heard", [True, False])
def test_an_unfinished_file_plays_whether_or_not_sound_has_come(tmp_path, is_heard):
    with av.open(str(path := tmp_path / "in.mkv"), "w") as container:
        packets = beeps.packets(container, 4)
        container.mux(
            [p for p in packets if is_heard or p.stream.type == "video" or p.pts * p.time_base > 3.9]
        )
    source = n.video(path, reconnect=True, pace=True)
    first = n.when(n.map(lambda t: t < 1.5, n.time(source)), source)

    def is_saved():
        try:
            return len(Played(shutil.copy(tmp_path / "a.mp4", tmp_path / "copy.mp4")).frames) >= 28
        except (av.FFmpegError, FileNotFoundError):
            return False

    with Graph(n.write_video(first, tmp_path / "a.mp4")).run(device="cpu") as run:
        next(frame for frame in run if frame.time > 1.5)
        wait_until(is_saved)
    assert len(Played(tmp_path / "copy.mp4").beeps) >= is_heard


def test_the_kept_sound_is_bounded(monkeypatch):
    class Reader:
        pass

    monkeypatch.setattr(sound_log, "MAX_BYTES", 4 << 20)
    log, quick, slow = sound_log.SoundLog(), Reader(), Reader()
    assert log.take(quick) == log.take(slow) == []
    packets = [np.empty(1 << 20, np.uint8) for _ in range(9)]
    for packet in packets:
        log.add(packet)
        assert [id(each) for each in log.take(quick)] == [id(packet)]
    assert [id(each) for each in log.take(slow)] == [id(each) for each in packets[-4:]]
    assert len(log.take(Reader())) == 1


def test_a_camera_that_reconnects_stays_in_step(tmp_path):
    frames, flashes = [], []

    def take_a_flash(run):
        """Takes frames until the first of a flash has come straight after a dark one, and ten more."""
        for before, frame in itertools.pairwise(frames.append(each) or each for each in run):
            if frame.index == before.index + 1 and before["picture"].mean() < 128 < frame["picture"].mean():
                break
        flashes.append(len(frames) - 1)
        frames.extend(itertools.islice(run, 10))

    with exact_camera(lambda file: beeps.packets(file, 2, "pcm_mulaw", 8000, bf="0"), 2) as (host, hang_up):
        video = n.video(f"rtsp://{host}/a")
        with Graph(n.write_video(video, tmp_path / "a.mp4"), picture=n.convert(video, "gray")).run(
            "cpu"
        ) as run:
            take_a_flash(run)
            hang_up()
            next(each for each in run if frames.append(each) or each.discontinuity)
            take_a_flash(run)
    played = Played(tmp_path / "a.mp4")
    assert played.codec == "aac"
    for seconds in played.frames[flashes]:
        assert seconds in played.flashes and np.abs(played.beeps - seconds).min() < CLOSE
