"""Recording from RTSP servers on loopback."""

import itertools
import math
import signal
import threading
import time
from contextlib import ExitStack, closing

import pytest
from local_rtsp import MISSING, PASSWORD, RtspServer, find_mediamtx

from aclflow import Graph
from aclflow import nodes as n
from aclflow.io.video import main_stream, pictures
from tests.io.recording.beeping import Publisher, beep_errors, packets_of, sound_codec
from tests.io.recording.test_segments import files, joined
from tests.support.cameras import wait_until
from tests.support.environment import missing
from tests.support.exact_camera import exact_camera
from tests.support.footage import number_of, numbers_in, played


@pytest.fixture
def server(tmp_path):
    if not find_mediamtx():
        missing(MISSING)
    (tmp_path / "out").mkdir()
    (server := RtspServer(tmp_path)).start()
    yield server
    server.kill()


def recordings(run):
    return [each for source in run.stats().sources.values() for each in source.recordings.values()]


def test_a_camera_is_recorded_with_its_sound_while_its_decoder_is_stalled(tmp_path, monkeypatch, caplog):
    (tmp_path / "out").mkdir()
    out, go_on, copy, saved = tmp_path / "out", threading.Event(), pictures.PictureCopier.copy, []
    monkeypatch.setattr(pictures.PictureCopier, "copy", lambda *arguments: go_on.wait() and copy(*arguments))
    with exact_camera(lambda container: packets_of(container, 250, 25, "pcm_mulaw"), 10) as (host, _):
        video = n.video(f"rtsp://admin:{PASSWORD}@{host}/camera")
        sink = n.write_segments(video, out / "{source}-{time}.mp4", seconds=0.8, on_saved=saved.append)
        with Graph(sink).run("cpu"):
            wait_until(lambda: len(saved) >= 3)
            go_on.set()
    numbers = joined(numbers_in, saved)
    assert sorted(saved) == files(out) and numbers == [(numbers[0] + k) % 250 for k in range(len(numbers))]
    assert [sound_codec(each) for each in saved[:3]] == ["aac"] * 3
    assert max(joined(beep_errors, saved[1:3])) < 0.03 and played(saved[1])[0][1] == 0
    written = b"".join(bytes(each) + each.read_bytes() for each in out.iterdir())
    assert PASSWORD.encode() not in written and PASSWORD not in caplog.text


def test_the_main_stream_is_saved_and_reconnects_by_itself(tmp_path, server, caplog, monkeypatch):
    """Each connection to it begins with a backlog, as when a server sends all since its last key frame."""
    intake = main_stream.PacketIntake
    monkeypatch.setattr(main_stream, "PacketIntake", lambda *a, **k: time.sleep(1) or intake(*a, **k))
    monkeypatch.setattr("aclflow.io.recording.clips._STALL_SECONDS", math.inf)
    out, saved, clips = tmp_path / "out", [], []
    video = n.video(server.address("sub"), record=server.address("main"))
    wanted, seen = threading.Event(), []

    def fires(picture):
        if not wanted.is_set():
            return False
        seen.append(number_of(picture))
        return len(seen) == 1

    sinks = (
        n.write_segments(video, out / "{index}.mp4", on_saved=saved.append),
        n.write_clips(
            video, n.map(fires, video), out / "clip.mp4", before=0.4, after=0.4, on_saved=clips.append
        ),
    )
    with ExitStack() as stack:
        sub = stack.enter_context(closing(Publisher(server.address("sub"))))
        wait_until(lambda: sub.began)
        main = stack.enter_context(
            closing(Publisher(server.address("main"), began=sub.began, size=(96, 128)))
        )
        run = stack.enter_context(Graph(*sinks).run("cpu"))

        def read_until(condition):
            assert any(condition() for _ in itertools.islice(run, 1500))

        read_until(lambda: recordings(run)[0].state == "recording")
        main.close()
        read_until(lambda: (now := recordings(run)[0]).state == "idle" and "cannot read" in (now.error or ""))
        stack.enter_context(closing(Publisher(server.address("main"), began=sub.began, size=(64, 96))))
        read_until(lambda: saved and recordings(run)[0].state == "recording")
        # The graph's frames may be older than the new connection's first key frame, and no clip can hold those.
        assert len(list(itertools.islice(run, 75))) == 75
        wanted.set()
        read_until(lambda: clips)
        assert next(iter(run.stats().sources.values())).reconnects == 0
    assert [played(each)[0][2] for each in (*saved, *clips)] == [(96, 128), (64, 96), (64, 96)]
    numbers, (event, following) = numbers_in(clips[0]), seen[:2]
    after = max(10, (following - event) % 250)  # An event takes in the frames that are dropped just after it.
    assert abs(len(numbers) - 1 - numbers.index(event) - after) <= 3
    assert "trying again" in caplog.text and PASSWORD not in caplog.text


def test_a_frozen_main_stream_times_out_and_is_recorded_again(tmp_path, server):
    (tmp_path / "other").mkdir()
    (other := RtspServer(tmp_path / "other")).start()
    video = n.video(server.address("sub"), record=other.address("main"), timeout=2)
    with ExitStack() as stack:
        stack.callback(other.kill)
        for address in (server.address("sub"), other.address("main")):
            stack.enter_context(closing(Publisher(address)))
        run = stack.enter_context(Graph(n.write_segments(video, tmp_path / "out/{index}.mp4")).run("cpu"))

        def read_until(condition):
            assert any(condition(*recordings(run)) for _ in itertools.islice(run, 1500))

        read_until(lambda recording: recording.state == "recording")
        other.process.send_signal(signal.SIGSTOP)
        read_until(lambda recording: "sent nothing" in (recording.error or ""))
        other.process.send_signal(signal.SIGCONT)
        read_until(lambda recording: recording.state == "recording" and not recording.error)
    assert len(files(tmp_path / "out")) >= 2
