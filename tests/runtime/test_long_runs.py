"""What only months of running would meet. Each test starts near the limit, or is told that time has passed."""

import os
import threading
from types import SimpleNamespace
from unittest.mock import Mock

import av
import numpy as np
import pytest

from aclflow import Graph, Item
from aclflow import nodes as n
from aclflow.graph.values import FrameInfo
from aclflow.io.feeds import connector
from aclflow.io.feeds.endpoint import Address, Endpoint
from aclflow.io.naming import PathPattern
from aclflow.io.video import reader as video_reader
from aclflow.system import warning_limiter as warning_limiter
from tests.devices.test_device_faults import python
from tests.support import finish, stream
from tests.support.cameras import http_server, wait_until
from tests.support.environment import ROOT
from tests.support.feeds import Client, loopback
from tests.support.footage import make, number_of, numbered, numbers_in, played

HOUR = 3600
LONGEST_PAUSES = [("mp4", HOUR), ("mkv", HOUR), ("avi", 90)]


@pytest.fixture
def clock(monkeypatch):
    """Gives a module a clock that the test moves."""
    fake = SimpleNamespace(now=0.0, monotonic=lambda: fake.now)
    fake.give_to = lambda module: monkeypatch.setattr(module, "time", fake)
    return fake


def logged(caplog, words):
    return [message for message in caplog.messages if words in message]


def sending(data, for_ever=b""):
    def answer(handler, closing):
        handler.send_response(200)
        handler.end_headers()
        handler.wfile.write(data)
        while for_ever and not closing.wait(0.01):
            handler.wfile.write(for_ever)

    return answer


def delayed(seconds, first):
    """An edit for `make` that puts the packets from number `first` on so much later."""

    def edit(packets):
        for packet in packets[first:]:
            ticks = round(seconds / packet.time_base)
            packet.pts, packet.dts = packet.pts + ticks, packet.dts + ticks
        return packets

    return edit


@pytest.mark.parametrize(("suffix", "longest"), LONGEST_PAUSES)
def test_a_video_outlasts_its_cameras_outages_and_32_bits_of_time(tmp_path, suffix, longest):
    times = [day * 24 * HOUR + number / 25 for day in range(15) for number in range(2)]
    frames = n.frames([Item(numbered(number), time=each) for number, each in enumerate(times)])
    finish(Graph(n.write_video(frames, path := tmp_path / f"a.{suffix}")))
    assert numbers_in(path) == list(range(30))
    with av.open(str(path)) as container:
        stamp = "dts" if suffix == "avi" else "pts"
        shown = [getattr(each, stamp) * float(each.time_base) for each in container.demux() if each.size]
    assert np.diff(shown) == pytest.approx(([0.04, longest] * 15)[:-1], abs=0.01)


@pytest.mark.parametrize(("suffix", "longest"), LONGEST_PAUSES)
def test_a_clip_may_reach_back_across_a_night_of_silence(tmp_path, suffix, longest):
    video = n.video(
        make(tmp_path / "a.mkv", range(20), codec="mjpeg", pixels="yuvj420p", edit=delayed(8 * HOUR, 10))
    )
    trigger = n.map(lambda picture: number_of(picture) == 12, video)
    finish(Graph(n.write_clips(video, trigger, path := tmp_path / f"b.{suffix}", before=1, after=1)))
    numbers, shown, _ = zip(*played(path), strict=True)
    assert list(numbers) == list(range(9, 20))
    assert np.diff(shown) == pytest.approx([longest] + [0.1] * 9, abs=0.01)


def test_a_clip_goes_on_where_the_stamps_of_mpeg_ts_wrap(tmp_path):
    """FFmpeg hides the wrap until a minute before the first stamp comes round again."""
    again = (1 << 33) / 90_000 - 60
    jumps = delayed(100, 0), delayed(again / 3, 10), delayed(again / 3, 20), delayed(again / 3 - 3.65, 30)

    def edit(packets):
        return [jump(packets) for jump in jumps][-1]

    path = make(tmp_path / "a.ts", range(60), bf="3", b_strategy="0", edit=edit)
    with av.open(str(path)) as container:
        stamps = [packet.pts for packet in container.demux() if packet.size]
    assert np.diff(stamps[30:50]).min() < -1 << 32
    video = n.video(path)
    trigger = n.map(lambda picture: number_of(picture) == 38, video)
    finish(Graph(n.write_clips(video, trigger, clip := tmp_path / "b.mp4", before=0.5, after=1.1)))
    numbers, shown, _ = zip(*played(clip), strict=True)
    assert list(numbers) == list(range(30, 50))
    assert np.diff(shown) == pytest.approx(0.1, abs=1e-3)


def test_a_camera_that_sends_sound_but_no_more_pictures_is_reconnected(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(video_reader, "_BLIND_SECONDS", 0)
    data = make(tmp_path / "a.ts", range(20), sound=4).read_bytes()
    packets = [data[start : start + 188] for start in range(0, len(data), 188)]
    sound = b"".join(each for each in packets if int.from_bytes(each[1:3]) & 0x1FFF == 0x101)

    with http_server(sending(data, sound)) as host:
        camera = n.video(f"http://{host}/camera", timeout=0.5)
        with Graph(time=n.time(camera)).run("cpu") as run:
            wait_until(lambda: "it gave no picture for 1 s" in caplog.text)
            assert any(frame.discontinuity for frame in run)


def test_a_transport_stream_may_gain_a_track(tmp_path):
    parts = make(tmp_path / "a.ts", range(200)), make(tmp_path / "b.ts", range(20), sound=2)
    os.mkfifo(pipe := tmp_path / "pipe")
    data = b"".join(part.read_bytes() for part in parts)
    threading.Thread(target=pipe.write_bytes, args=(data,), daemon=True).start()
    with Graph(time=n.time(n.video(pipe))).run("cpu") as run:
        assert len(list(run)) == 220


def test_a_function_that_always_fails_does_not_flood_the_log(clock, caplog):
    clock.give_to(warning_limiter)

    def failing(number):
        clock.now = 60.0 * (number >= 150)
        raise ValueError

    stream(lambda s: n.map(failing, s, on_error="skip"), range(160))
    *burst, later = logged(caplog, "skipped frame")
    assert len(burst) == 100 and "frame 150" in later and "since the last: 50)" in later


@pytest.mark.parametrize(
    ("message", "words"),
    [({"other": 1}, "has no 'image'"), ({"image": np.zeros((2, 2), np.uint8)}, "does not fit")],
)
def test_clients_that_are_always_refused_do_not_flood_the_log(clock, monkeypatch, caplog, message, words):
    clock.give_to(warning_limiter)
    monkeypatch.setattr(warning_limiter, "_BURST", 2)
    with loopback() as server:
        corner = n.crop(n.receive(server, listen=True)["image"], x=4, y=4, width=4, height=4)
        with Graph(corner=corner).run("cpu"):
            for _ in range(4):
                with Client(server) as client:
                    client.send(**message)
                    assert client.is_closed()
    assert len(logged(caplog, words)) == 2


def test_a_camera_that_keeps_hanging_up_does_not_flood_the_log(tmp_path, clock, monkeypatch, caplog):
    clock.give_to(warning_limiter)
    monkeypatch.setattr(warning_limiter, "_BURST", 2)
    monkeypatch.setattr(video_reader, "FIRST_PAUSE", 0.001)
    data = make(tmp_path / "a.ts", range(3)).read_bytes()
    with (
        http_server(sending(data)) as host,
        Graph(time=n.time(n.video(f"http://{host}/camera"))).run("cpu") as run,
    ):
        wait_until(lambda: any(each.reconnects > 3 for each in run.stats().sources.values()))
    assert len(logged(caplog, host)) == 2


def test_a_listener_that_is_slow_to_be_missed_is_logged_once(clock, monkeypatch, caplog):
    clock.give_to(connector)
    monkeypatch.setattr(connector, "_FIRST_PAUSE", 0.001)
    calling = connector.Connector(Endpoint(Address("unix", "gone"), False, None, None, False, True, None, 1))

    def time_out():
        clock.now += 10
        if clock.now > 40:
            calling.close()
        raise TimeoutError("it did not answer")

    monkeypatch.setattr(calling, "_open", time_out)
    assert calling.connect() is None
    assert len(logged(caplog, "unix://gone")) == 1


def test_a_free_name_is_found_among_many_in_few_tries(tmp_path, monkeypatch):
    for name in ("a.mp4", *(f"a-{number}.mp4" for number in range(2, 1000))):
        (tmp_path / name).touch()
    for call in (calls := ("open", "lstat")):
        monkeypatch.setattr(os, call, Mock(wraps=getattr(os, call)))
    path = PathPattern(tmp_path / "{source}.mp4").create(FrameInfo("a", 0, 0.0, None, 0, False))
    assert sum(getattr(os, call).call_count for call in calls) < 50
    assert path.name == "a-1000.mp4" and path.exists()


GAPS = """
import ctypes, os, sys, numpy as np
sys.path.append(os.environ["BENCHMARKS"])
from long_run import resident_bytes
from aclflow import Graph, nodes as n
from aclflow.system import heap
heap._INTERVAL_SECONDS = 0
ctypes.CDLL(None).mallopt(-3, 1 << 24)  # M_MMAP_THRESHOLD, so that these lie in an arena
blocks = [np.ones(1 << 20, "uint8") for _ in range(200)]
del blocks[::2]
before = resident_bytes()
with Graph(out=n.frames([np.zeros((2, 2), "uint8")], live=True)).run("cpu") as run:
    list(run)
print((before - resident_bytes()) >> 20)
"""


def test_gaps_in_the_heap_go_back_to_the_system_when_a_camera_connects():
    assert int(python(GAPS, BENCHMARKS=ROOT / "benchmarks").stdout) > 50
