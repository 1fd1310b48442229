"""Live streams that arrive in bursts, on a clock that the tests control."""

import itertools
import threading
import time

import numpy as np
import pytest

from aclflow import Graph
from aclflow import nodes as n
from aclflow.io.video import reader as video_reader
from aclflow.io.video.playout import Playout
from aclflow.runtime.sources import reader
from tests.support.cameras import PATIENCE, http_server, respond, wait_until
from tests.support.footage import make, number_of

PERIOD = 0.04


class Clock:
    """Stands in for a source's context."""

    def __init__(self):
        self.seconds = 0.0

    def sleep(self, seconds):
        self.seconds += seconds

    def now(self):
        return self.seconds


def play(arrivals, stamps=None, *, segmented=False):
    """Returns when each frame was handed on, and its time, both from the start."""
    clock, played = Clock(), []
    playout = Playout(clock, PERIOD, segmented=segmented)
    stamps = np.arange(len(arrivals)) * PERIOD if stamps is None else stamps
    for arrival, stamp in zip(arrivals, stamps, strict=True):
        clock.seconds = max(clock.seconds, arrival)
        frame_time = playout.release(stamp)
        played.append((clock.seconds, frame_time))
    released, times = np.transpose(played)
    assert np.all(np.diff(times) > 0) and np.all(times <= released + 1e-3)
    return released, times


def bursts(count, size, period=PERIOD):
    return np.arange(count) // size * size * period


@pytest.mark.parametrize("period", [PERIOD, 0.9 * PERIOD, 1.0])
@pytest.mark.parametrize("stamps", [None, [None] * 200, [7.0] * 200], ids=["rising", "none", "stuck"])
def test_a_steady_camera_is_not_delayed_whatever_its_stamps_say(period, stamps):
    arrivals = np.arange(200) * period
    released, times = play(arrivals, stamps)
    assert released == pytest.approx(arrivals)
    assert times[2:] == pytest.approx(arrivals[2:], abs=1e-6)


@pytest.mark.parametrize("size", [5, 25, 50])
def test_bursts_are_spread_out_and_keep_the_spacing_of_their_stamps(size):
    released, times = play(arrivals := bursts(500, size))
    assert np.diff(released).min() > PERIOD / 4
    assert (released - arrivals).max() < size * PERIOD / 2
    assert np.diff(times[size:]) == pytest.approx(PERIOD, abs=2e-3)


def test_bursts_without_stamps_are_spread_out():
    released, _ = play(bursts(200, 10), [None] * 200)
    assert np.diff(released).min() > PERIOD / 4


@pytest.mark.parametrize("stamps", [None, [None] * 3000], ids=["too far apart", "none"])
def test_a_camera_that_is_faster_than_it_says_builds_up_no_delay(stamps):
    released, _ = play(arrivals := np.arange(3000) / 120, stamps)
    assert (released - arrivals).max() < 1
    assert released[-2000:] == pytest.approx(arrivals[-2000:])


def test_the_delay_of_a_stall_does_not_last():
    arrivals = np.arange(300) * PERIOD
    arrivals[50:125] = arrivals[125]
    released, times = play(arrivals)
    assert released[200:] == pytest.approx(arrivals[200:])
    assert times[202:] == pytest.approx(arrivals[202:], abs=1e-6)


@pytest.mark.parametrize("in_hand", [0, 4])
def test_segments_are_played_at_their_own_speed_even_if_some_are_late(in_hand):
    arrivals = np.maximum(0, bursts(1000, 50) - in_hand)
    arrivals[300:350] += 0.8
    released, times = play(arrivals, segmented=True)
    assert np.diff(times) == pytest.approx(PERIOD, rel=2e-3)
    assert np.diff(released).min() > PERIOD / 4 and (released - times).max() < 1


@pytest.mark.parametrize("drift", [-5e-4, 5e-4])
def test_a_server_whose_clock_drifts_is_followed(drift):
    arrivals = bursts(50_000, 10, 1 + drift)
    released, times = play(arrivals, np.arange(50_000.0), segmented=True)
    assert (released - arrivals).max() < 10 and (released - times).max() < 10


@pytest.mark.parametrize("jump", [-3600, 3600])
def test_a_jump_in_the_stamps_neither_stalls_nor_shows(jump):
    stamps = np.arange(200) * PERIOD + jump * (np.arange(200) >= 75)
    _, times = play(bursts(200, 50), stamps, segmented=True)
    assert np.diff(times).max() < 1.01 * PERIOD


@pytest.fixture
def fast_reader(monkeypatch):
    """A playout's time passes only while it sleeps, and the reader then takes whatever is waiting.

    While the event that this returns is clear, time passes without waiting for the reader.
    """
    (keeps_up := threading.Event()).set()

    def playout(context, period, segmented):
        clock = Clock()
        clock.seconds, pass_time = context.now(), clock.sleep
        clock.sleep = lambda seconds: (
            (keeps_up.is_set() and context.wait_for_delivery()) or pass_time(seconds)
        )
        return Playout(clock, period, segmented=segmented)

    monkeypatch.setattr(video_reader, "Playout", playout)
    return keeps_up


class Playlist:
    """Serves six one-second HLS segments, of which the playlist names those in `listed`."""

    def __init__(self, folder, kind="mpegts"):
        muxing = {"hls_time": "1", "hls_list_size": "0", "hls_segment_type": kind}
        lines = make(folder / "a.m3u8", range(60), muxing=muxing).read_text().splitlines()
        self._folder, self._head, self._entries = folder, lines[:-13], lines[-13:-1]
        self.listed, self.finished, self.is_down, self.requests = 3, False, False, 0

    def __call__(self, request, _):
        self.requests += 1
        if self.is_down:
            return request.send_error(503)
        if not request.path.endswith(".m3u8"):
            return respond(request, (self._folder / request.path[1:]).read_bytes())
        lines = self._head + self._entries[: 2 * self.listed] + ["#EXT-X-ENDLIST"] * self.finished
        return respond(request, "\n".join([*lines, ""]).encode())


def frames_until(run, number):
    frames = []
    while not frames or number_of(frames[-1]["picture"]) < number:
        frames.append(next(iter(run)))
    return frames


@pytest.mark.parametrize("kind", ["mpegts", "fmp4"])
def test_a_fast_reader_gets_every_frame_of_live_hls(tmp_path, fast_reader, kind):
    playlist = Playlist(tmp_path, kind)
    with http_server(playlist) as host, Graph(picture=n.video(f"http://{host}/a.m3u8")).run("cpu") as run:
        frames = frames_until(run, 0)
        playlist.listed = 6
        frames += frames_until(run, 55)
    assert [number_of(frame["picture"]) for frame in frames] == list(range(56))
    assert np.diff([frame.time for frame in frames]) == pytest.approx(0.1, abs=2e-3)
    assert frames[0].time == pytest.approx(time.time(), abs=PATIENCE)
    assert not any(frame.discontinuity for frame in frames)


def test_live_hls_loses_no_frame_while_the_graph_warms_up(tmp_path, fast_reader, monkeypatch):
    def warm_up(picture):
        fast_reader.wait(0.3)
        fast_reader.set()
        return picture

    fast_reader.clear()
    monkeypatch.setattr(reader, "_WARM_UP_SECONDS", PATIENCE)
    with (
        http_server(Playlist(tmp_path)) as host,
        Graph(picture=n.map(warm_up, n.video(f"http://{host}/a.m3u8"))).run("cpu") as run,
    ):
        assert [number_of(frame["picture"]) for frame in frames_until(run, 20)] == list(range(21))


def test_live_hls_repeats_no_frame_after_a_reconnect_or_once_it_is_finished(tmp_path, fast_reader, caplog):
    playlist = Playlist(tmp_path)
    with http_server(playlist) as host, Graph(picture=n.video(f"http://{host}/a.m3u8")).run("cpu") as run:
        frames = frames_until(run, 22)
        playlist.is_down = True
        frames += frames_until(run, 29)
        wait_until(lambda: "trying again" in caplog.text)
        playlist.listed, playlist.is_down = 4, False
        frames += frames_until(run, 30)
        playlist.finished = True
        frames += frames_until(run, 39)
        requests = playlist.requests
        wait_until(lambda: playlist.requests > requests + 8)
        assert run.stats().frames == 40
    assert [number_of(frame["picture"]) for frame in frames] == list(range(40))
    assert [frame.index for frame in frames if frame.discontinuity] == [30]


def test_a_playlist_is_known_by_its_contents(tmp_path):
    playlist = Playlist(tmp_path)

    def answer(request, closing):
        request.path = request.path.replace("/live", "/a.m3u8")
        playlist(request, closing)

    with (
        http_server(answer) as host,
        Graph(picture=n.video(f"http://{host}/live", reconnect=False)).run("cpu") as run,
    ):
        assert number_of(next(iter(run))["picture"]) == 0


def test_a_finished_playlist_is_a_file(tmp_path):
    playlist = Playlist(tmp_path)
    playlist.listed, playlist.finished = 6, True
    with http_server(playlist) as host, Graph(picture=n.video(f"http://{host}/a.m3u8")).run("cpu") as run:
        frames = list(run)
    assert [number_of(frame["picture"]) for frame in frames] == list(range(60))
    assert [frame.time for frame in frames] == pytest.approx(frames[0].time + np.arange(60) / 10)
    assert frames[0].time < 10


@pytest.mark.parametrize("kind", ["ts", "flv", "mkv"])
def test_a_stream_that_comes_at_once_is_asked_for_once_and_loses_no_frame(tmp_path, fast_reader, kind):
    # A file that was written to a pipe states no duration, as a live stream does not.
    muxing = {"flv": {"flvflags": "no_duration_filesize"}, "mkv": {"live": "1"}}.get(kind)
    body, requests = make(tmp_path / f"a.{kind}", range(40), muxing=muxing).read_bytes(), []

    def answer(request, closing):
        requests.append(request.path)
        respond(request, body, sized=False)
        closing.wait()

    with http_server(answer) as host, Graph(picture=n.video(f"http://{host}/live")).run("cpu") as run:
        assert [number_of(frame["picture"]) for frame in itertools.islice(run, 30)] == list(range(30))
    assert requests == ["/live"]
