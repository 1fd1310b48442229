"""`write_video` to an RTSP server on loopback, and as HLS."""

import itertools
import re
import signal
import socket
import threading
import time
from contextlib import suppress

import av
import numpy as np
import pytest
from local_rtsp import PASSWORD, free_port

from aclflow import Graph, GraphError, Item, SinkError, cluster
from aclflow import nodes as n
from aclflow.io.video import rtsp_output
from tests.support import beeps, footage
from tests.support.cameras import PATIENCE, RtspCamera, command_lines, wait_until

TCP = {"container_options": {"rtsp_transport": "tcp"}, "timeout": 10}


@pytest.fixture
def server(tmp_path):
    server = RtspCamera(tmp_path).server
    yield server
    if server.process is not None:
        server.kill()


def camera(rate=50):
    """Its frames are numbered within the graph, so that only the sink can leave a number out."""
    ticks, count = (time.sleep(1 / rate) or each for each in itertools.count()), itertools.count()
    return n.map(lambda _: footage.numbered(next(count) % 256), n.frames(ticks, live=True))


class Taking(threading.Thread):
    """Takes a run's frames in the background, and notes when each came."""

    def __init__(self, run):
        super().__init__(daemon=True)
        self._run, self.times = run, []
        self.start()

    def run(self):
        for _ in self._run:
            self.times.append(time.monotonic())


def once_published(watch):
    found = []

    def attempt():
        with suppress(av.FFmpegError):
            found.append(watch())
        time.sleep(0.1)
        return found

    wait_until(attempt)
    return found[0]


def watched(address, count=5):
    def watch():
        with av.open(address, **TCP) as container:
            frames = itertools.islice(container.decode(video=0), count)
            return [footage.number_of(frame.to_ndarray(format="rgb24")) for frame in frames]

    return once_published(watch)


def dropped(run):
    return sum(each.dropped for name, each in run.stats().stages.items() if "write_video" in name)


def test_publishing_outlasts_a_server_that_is_absent_and_restarts(server, caplog):
    address = server.address("out")
    graph = Graph(n.write_video(camera(), address))
    with graph.run(device="cpu") as run:
        Taking(run)
        wait_until(lambda: dropped(run))
        for _ in range(2):
            server.start()
            numbers = watched(address)
            assert len(numbers) == 5
            assert (np.diff(numbers) % 256 < 30).all()
            before = dropped(run)
            commands = "".join(command_lines())
            server.kill()
            wait_until(lambda before=before: dropped(run) > before)
        shown = caplog.text + str(run.stats()) + run.explain() + repr(run.plan())
    assert "cannot publish to 'rtsp://admin:***@127.0.0.1" in caplog.text
    assert "rtsp_relay" in commands
    assert PASSWORD not in shown + commands


def test_a_frozen_server_holds_up_nothing(server, monkeypatch):
    monkeypatch.setattr(rtsp_output, "_QUEUE_SECONDS", 0.2)
    server.start()
    port = int(re.search(r":(\d+)/", server.address("a"))[1])
    wait_until(lambda: _is_listening(port))
    server.process.send_signal(signal.SIGSTOP)
    noise = np.random.default_rng(0).integers(0, 256, (8, 120, 160, 3), np.uint8)
    source = n.frames((time.sleep(0.02) or each for each in itertools.cycle(noise)), live=True)
    with Graph(n.write_video(source, server.address("a"))).run(device="cpu") as run:
        taking = Taking(run)
        wait_until(lambda: dropped(run) > 40)  # So frames have gone on while the greeting is unanswered.
        wait_until(lambda: len(taking.times) > 40)
        server.process.send_signal(signal.SIGCONT)
        assert len(watched(server.address("a"))) == 5
        server.process.send_signal(signal.SIGSTOP)
    wait_until(lambda: not any("rtsp_relay" in each for each in command_lines()))


def test_stopping_before_the_server_has_answered_is_no_failure(caplog, monkeypatch):
    monkeypatch.setattr(rtsp_output, "_CLOSING_SECONDS", PATIENCE)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"rtsp://127.0.0.1:{silent.getsockname()[1]}/a"
        with Graph(n.write_video(camera(), address)).run(device="cpu") as run:
            Taking(run)
            wait_until(lambda: any("rtsp_relay" in each for each in command_lines()))
    wait_until(lambda: all(each.name != "aclflow rtsp" for each in threading.enumerate()))
    assert "cannot publish" not in caplog.text


def test_a_file_that_ends_before_the_server_has_answered_is_reported(caplog, monkeypatch):
    monkeypatch.setattr(rtsp_output, "_CLOSING_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        write_all(n.frames([footage.numbered(0)]), f"rtsp://127.0.0.1:{silent.getsockname()[1]}/a")
        wait_until(lambda: "cannot publish" in caplog.text)


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


SOUNDS = {"aac": ("a.mp4", 16000), "pcm_mulaw": ("b.mov", 8000)}


def beeping(folder, sound):
    name, samples = SOUNDS[sound]
    return n.video(beeps.make(folder / name, 10, sound=sound, samples=samples), reconnect=True)


def test_files_are_paced_and_published_with_their_sound(server, tmp_path):
    server.start()
    sources = n.merge({"front door": beeping(tmp_path, "aac"), "yard": beeping(tmp_path, "pcm_mulaw")})
    began = time.monotonic()
    with Graph(n.write_video(sources, server.address("site/{source}"))).run(device="cpu") as run:
        taking = Taking(run)
        for name, codec in (("front_door", "aac"), ("yard", "pcm_mulaw")):
            address = server.address(f"site/{name}")
            played = once_published(lambda address=address: beeps.Played(address, beeps=2, **TCP))
            assert played.codec == codec and len(played.beeps) >= 2 and len(played.flashes)
        assert len(taking.times) < 2 * beeps.RATE * (time.monotonic() - began + 1)


@pytest.mark.parametrize("sound", SOUNDS)
def test_published_sound_is_in_step(tmp_path, sound):
    """FFmpeg is the server. It goes by the stream's stamps, whereas mediamtx goes by when the packets arrive."""
    address = f"rtsp://127.0.0.1:{free_port()}/a"
    listening = {"container_options": {"rtsp_flags": "listen", "listen_timeout": "10"}}

    def receive():
        while True:  # The sink's first connection only finds out whether there is a server.
            with suppress(av.FFmpegError):
                return beeps.Played(address, beeps=4, **listening)
            assert time.monotonic() < deadline

    with Graph(n.write_video(beeping(tmp_path, sound), address)).run(device="cpu") as run:
        Taking(run)
        deadline = time.monotonic() + PATIENCE
        played = receive()
    assert max(np.abs(played.beeps - each).min() for each in played.whole_flashes()) < 0.03


@pytest.mark.parametrize(
    ("address", "words"),
    [
        ("rtmp://user:secret@127.0.0.1/a", "use a path, rtsp://"),
        ("rtsp://user:secret@127.0.0.1/{time}", "its only field is"),
        ("rtsp://user:secret@127.0.0.1/a", "2 sources cannot share"),
        ("rtsp://user:secret@127.0.0.1:port/{source}", "not a valid address"),
    ],
)
def test_a_wrong_address_is_refused_without_its_password(address, words):
    with pytest.raises(GraphError, match=words) as error:
        n.write_video(n.merge({"a": n.pattern(), "b": n.pattern()}), address)
    assert "secret" not in str(error.value)


def listed(playlist):
    return [line for line in playlist.read_text().splitlines() if not line.startswith("#")]


def write_all(s, path, **options):
    with Graph(n.write_video(s, path, **options)).run(device="cpu") as run:
        run.wait()


def test_a_file_becomes_a_complete_playlist(tmp_path):
    (folder := tmp_path / "100% x").mkdir()
    source, playlist = n.video(footage.make(tmp_path / "a.mp4", range(250), rate=4)), folder / "my #1.m3u8"
    write_all(source, playlist)
    assert footage.numbers_in(playlist) == list(range(250))
    assert playlist.read_text().endswith("#EXT-X-ENDLIST\n")
    assert {each.name for each in folder.iterdir()} == {playlist.name, *listed(playlist)}
    write_all(source, playlist)
    write_all(source, playlist, if_exists="replace")
    kept = folder / "my #1.1.m3u8"
    assert {each.name for each in folder.iterdir()} == {
        playlist.name,
        kept.name,
        *listed(playlist),
        *listed(kept),
    }
    assert footage.numbers_in(kept) == list(range(250))
    with pytest.raises(SinkError, match="for a number"):
        write_all(source, tmp_path / "%v.m3u8")


def test_a_camera_has_a_sliding_window_that_plays_meanwhile(tmp_path):
    others = [tmp_path / name for name in ("gate0.ts", "gate-00000000-0.ts")]
    for each in others:
        each.write_bytes(b"mine")
    turn = threading.Semaphore()

    def frames():
        for number in range(100):
            turn.acquire(timeout=30)
            yield Item(footage.numbered(number), number / 2)

    playlist = tmp_path / "gate.m3u8"
    sources = n.merge({"gate": n.frames(frames(), live=True)})
    with Graph(n.write_video(sources, tmp_path / "{source}.m3u8")).run(device="cpu") as run:
        for frame in run:
            if frame.index == 80:
                wait_until(lambda: playlist.exists() and "-38.ts" in playlist.read_text())
                [segment] = (each for each in listed(playlist) if each.endswith("-38.ts"))
                assert "ENDLIST" not in playlist.read_text()
                assert footage.numbers_in(tmp_path / segment) == [76, 77]
                with pytest.raises(SinkError, match=r"another run is writing .*/gate\.m3u8"):
                    write_all(n.pattern(count=2), playlist)
            turn.release()
    assert footage.numbers_in(playlist) == list(range(76, 100))
    assert len(list(tmp_path.glob("*.ts"))) <= 24 + len(others)
    assert [each.read_bytes() for each in others] == [b"mine"] * 2


def test_the_actors_of_a_cluster_cannot_share_an_address():
    def pipeline(frames):
        return {"video": frames}

    def sinks(frames, streams):
        return [n.write_video(streams["video"], "rtsp://127.0.0.1/a")]

    with pytest.raises(GraphError, match="every actor would publish"):
        cluster.run(pipeline, {"a": n.pattern()}, "127.0.0.1:1", sinks=sinks)
