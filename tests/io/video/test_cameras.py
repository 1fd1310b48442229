"""Live sources: RTSP, HTTP, pipes and devices."""

import itertools
import logging
import os
import signal
import socket
import ssl
import struct
import subprocess
import sys
import threading
import time
import traceback
from contextlib import nullcontext, suppress
from pathlib import Path

import av
import av.logging
import cv2
import numpy as np
import pytest
import trustme
from local_rtsp import PASSWORD, free_port

from aclflow import Graph, GraphError, SourceError
from aclflow import nodes as n
from aclflow.io.pyav import ReadCanceller
from aclflow.runtime.sources.reader import Reader
from tests.io.video.test_odd_files import numbers, read
from tests.support.cameras import PATIENCE, RATE, RtspCamera, http_server, wait_until
from tests.support.footage import make, number_of, numbered, played


@pytest.fixture
def camera(tmp_path):
    camera = RtspCamera(tmp_path)
    yield camera
    camera.kill()


def status(run):
    [only] = run.stats().sources.values()
    return only


def readers():
    return [thread for thread in threading.enumerate() if thread.name.startswith("aclflow video")]


def mjpeg(count, *, then_silent=False):
    def answer(request, closing):
        request.send_response(200)
        request.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
        request.end_headers()
        for number in range(count):
            jpeg = cv2.imencode(".jpg", numbered(number))[1].tobytes()
            head = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n\r\n"
            request.wfile.write(head.encode() + jpeg + b"\r\n")
            closing.wait(0.01)
        closing.wait(PATIENCE if then_silent else 0)

    return answer


def test_a_camera_that_is_late_is_killed_comes_back_larger_and_freezes(camera, tmp_path, caplog):
    video = n.video(camera.address, timeout=4)
    graph = Graph(n.write_clips(video, n.time(video), tmp_path / "{time}.mp4"), picture=video)
    with graph.run("cpu") as run:
        wait_until(lambda: status(run).state == "reconnecting")
        camera.start()
        frames = list(itertools.islice(run, 12))
        camera.kill()
        camera.start((96, 128), bf="2", b_strategy="0")
        frames += [next(frame for frame in run if frame.discontinuity), *itertools.islice(run, 12)]
        camera.server.process.send_signal(signal.SIGSTOP)
        wait_until(lambda: "it sent nothing for 4 s" in caplog.text)
        camera.server.process.send_signal(signal.SIGCONT)
        frames += [next(frame for frame in run if frame.discontinuity), next(iter(run))]
        shown = f"{run.stats()} {run.explain()} {frames[0].source} {caplog.text}"
    assert [frame["picture"].shape[0] for frame in frames] == [48] * 12 + [96] * 15
    assert all(a.index < b.index and a.time < b.time for a, b in itertools.pairwise(frames))
    assert frames[-1].time == pytest.approx(time.time(), abs=PATIENCE)
    assert PASSWORD not in shown and "admin:***@" in frames[0].source
    clips = [played(path) for path in sorted(tmp_path.glob("2*Z.mp4"))]
    assert [clip[0][2] for clip in clips][:3] == [(48, 64), (96, 128), (96, 128)]
    for clip in clips[:2]:
        shown, times, _ = zip(*clip[:10], strict=True)
        assert shown == tuple(range(shown[0], shown[0] + 10))
        assert np.diff(times) == pytest.approx(1 / RATE, abs=2e-3)


def test_rtsp_over_udp_and_without_reconnecting(camera):
    camera.start()
    with Graph(picture=n.video(camera.address, transport="udp")).run("cpu") as run:
        assert np.all(np.diff(numbers(itertools.islice(run, 5))) > 0)
    read(camera.address.replace(PASSWORD, "wrong"), "401", reconnect=False)
    with Graph(picture=n.video(camera.address, reconnect=False)).run("cpu") as run:
        next(iter(run))
        camera.kill()
        with pytest.raises(SourceError, match=r"cannot read 'rtsp://admin:\*\*\*@.*after \d+ frames"):
            run.wait()


def test_an_mjpeg_camera_that_ends_has_disconnected():
    with http_server(mjpeg(8)) as host:
        with Graph(picture=n.video(f"http://{host}/live.mp4")).run("cpu") as run:
            breaks = (frame for frame in run if frame.discontinuity)
            assert next(breaks).time < next(breaks).time == pytest.approx(time.time(), abs=PATIENCE)
        assert numbers(read(f"http://{host}/", "the stream ended", reconnect=False)[0])[-1] == 7
        assert numbers(read(f"http://{host}/", live=False)[0]) == list(range(8))


@pytest.mark.parametrize("kind", ["mp4", "mkv"])
def test_a_file_on_a_web_server_is_a_file(tmp_path, kind):
    muxing = {"movflags": "faststart"} if kind == "mp4" else {}
    whole = make(tmp_path / f"a.{kind}", range(60), muxing=muxing).read_bytes()

    def answer(request, _):
        body = whole[: len(whole) // 2] if "half" in request.path else whole
        request.send_response(200)
        request.send_header("Content-Length", str(len(body)))
        request.end_headers()
        request.wfile.write(body)

    with http_server(answer) as host:
        frames, _ = read(f"http://{host}/download?id=1")
        assert (numbers(frames), frames[-1].time) == (list(range(60)), pytest.approx(5.9))
        assert len(read(f"http://{host}/half.{kind}", "cut short")[0]) > 20


@pytest.mark.parametrize("kind", ["rtsp", "http", "tcp", "stalled", "pipe"])
def test_a_silent_source_times_out_and_does_not_outlive_its_run(tmp_path, kind):
    os.mkfifo(tmp_path / "pipe")
    serving = http_server(mjpeg(20, then_silent=True)) if kind == "stalled" else nullcontext()
    with socket.create_server(("127.0.0.1", 0)) as mute, serving as host:
        uri = {"pipe": tmp_path / "pipe", "stalled": f"http://{host}/"}.get(
            kind, f"{kind}://127.0.0.1:{mute.getsockname()[1]}/"
        )
        read(uri, "it sent nothing for 0.3 s", timeout=0.3, reconnect=False)
        with Graph(picture=n.video(uri, timeout=10 * PATIENCE)).run("cpu") as run:
            if kind == "stalled":
                next(frame for frame in run if number_of(frame["picture"]) >= 18)
            wait_until(readers)
            time.sleep(0.1)
        wait_until(lambda: not readers())


def test_cancelling_a_read_leaves_other_users_of_pyav_alone():
    canceller, outcomes = ReadCanceller(), {}

    def wait(name, timeout):
        began = time.monotonic()
        with suppress(av.FFmpegError):
            av.open(f"tcp://127.0.0.1:{mute.getsockname()[1]}", timeout=timeout)
        outcomes[name] = time.monotonic() - began

    def ours():
        with canceller.scope():
            wait("ours", 10 * PATIENCE)
            other.join()

    with socket.create_server(("127.0.0.1", 0)) as mute:
        (other := threading.Thread(target=wait, args=("other", 0.7))).start()
        (reader := threading.Thread(target=ours, daemon=True)).start()
        with mute.accept()[0], mute.accept()[0]:
            assert av.container.core.time is time
            canceller.cancel()
            reader.join(PATIENCE)
    assert outcomes["other"] >= 0.7 and "ours" in outcomes
    assert av.container.core.time is time


@pytest.mark.parametrize("scheme", ["https", "rtsps", "rtmps"])
def test_only_a_server_with_a_known_certificate_is_spoken_to(scheme, tmp_path, monkeypatch):
    signer, context, heard = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), []
    signer.issue_cert("127.0.0.1").configure_cert(context)
    signer.cert_pem.write_to_path(signers := tmp_path / "signers.pem")

    def greet():
        with suppress(OSError), server.accept()[0] as peer:
            heard.extend(peer.recv(1))

    def is_spoken_to(message, **options):
        heard.clear()
        (greeter := threading.Thread(target=greet)).start()
        address = f"{scheme}://127.0.0.1:{server.getsockname()[1]}/a"
        read(address, message, options=options, reconnect=False, timeout=PATIENCE)
        greeter.join()
        return bool(heard)

    with context.wrap_socket(socket.create_server(("127.0.0.1", 0)), server_side=True) as server:
        server.settimeout(PATIENCE)
        assert not is_spoken_to("certificate .*ca_file")
        assert is_spoken_to(".", ca_file=str(signers))
        assert is_spoken_to(".", tls_verify=0)
        monkeypatch.setenv("SSL_CERT_FILE", str(signers))
        assert is_spoken_to(".")


def test_attempts_grow_further_apart(monkeypatch):
    pauses = []
    monkeypatch.setattr(Reader, "sleep", lambda _, seconds: pauses.append(seconds) or time.sleep(0.001))
    with Graph(picture=n.video(f"rtsp://127.0.0.1:{free_port()}/")).run("cpu"):
        wait_until(lambda: len(pauses) > 9)
    assert pauses[:9] == pytest.approx([0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 5, 5, 5], rel=0.21)


def test_pipes_lose_nothing_and_know_a_cut(tmp_path):
    whole = make(tmp_path / "a.mkv", range(60)).read_bytes()
    os.mkfifo(pipe := tmp_path / "pipe")
    for data, error in ((whole, None), (whole[: len(whole) // 2], "cut short")):
        (writer := threading.Thread(target=pipe.write_bytes, args=(data,))).start()
        found = numbers(read(pipe, error)[0])
        writer.join()
        assert found == list(range(max(20, len(found)) if error else 60))
    program = "import aclflow as a\nwith a.Graph(v=a.nodes.video('-')).run('cpu') as r: print(len(list(r)))"
    ended = subprocess.run(
        [sys.executable, "-c", program], input=whole, capture_output=True, timeout=PATIENCE
    )
    assert (ended.stdout, ended.stderr) == (b"60\n", b"")


@pytest.mark.parametrize("kind", ["ts", "h264", "mkv", "mjpeg"])
def test_a_pipe_gives_frames_before_its_writer_has_finished(tmp_path, kind):
    outlet, inlet = os.pipe()
    coding = {"codec": "mjpeg", "pixels": "yuvj420p"} if kind == "mjpeg" else {}
    os.write(inlet, make(tmp_path / f"a.{kind}", range(10), **coding).read_bytes())
    try:
        with Graph(picture=n.video(f"/dev/fd/{outlet}", timeout=PATIENCE)).run("cpu") as run:
            assert [number_of(frame["picture"]) for frame in itertools.islice(run, 8)] == list(range(8))
            assert status(run).state == "running"
            assert run.stats().elapsed < PATIENCE  # the timeout would also let them go
    finally:
        os.close(inlet), os.close(outlet)


def test_a_live_pipe_waits_for_its_next_writer(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with Graph(picture=n.video(pipe, live=True)).run("cpu") as run:
        for first in (0, 50):
            pipe.write_bytes(make(tmp_path / "a.ts", range(first, first + 10)).read_bytes())
            assert next(f for f in run if number_of(f["picture"]) == first + 9).time > 1e9
            wait_until(lambda: status(run).state == "reconnecting")


def test_a_missing_webcam_is_named_or_waited_for():
    read(987, "'/dev/video987': No such file", reconnect=False)
    with Graph(picture=n.video("/dev/video987")).run("cpu") as run:
        wait_until(lambda: status(run).state == "reconnecting")


@pytest.mark.parametrize(
    "address",
    [
        "rtsp://admin:hunter2@{}/a",
        "http://admin:p@ss hunter2@{}/a",
        "http://{}/a.cgi?user=admin&pwd=hunter2&token=hunter2",
        "rtsp://admin:hunter2#/@{}/a",
        Path("rtsp://admin:hunter2@{}/a"),
        "ftp://admin:hunter2@{}/a",
    ],
)
def test_a_password_is_never_shown(address, caplog):
    caplog.set_level(logging.DEBUG)
    av.logging.set_level(av.logging.DEBUG)
    try:
        with pytest.raises((SourceError, GraphError)) as caught:
            address = type(address)(str(address).format(f"127.0.0.1:{free_port()}"))
            with Graph(picture=n.video(address, reconnect=False)).run("cpu") as run:
                run.wait()
    finally:
        av.logging.set_level(None)
    error, shown = caught.value, caplog.text
    while error is not None:
        shown += "".join(traceback.format_exception_only(error))
        error = error.__cause__ or error.__context__
    assert "***" in shown and PASSWORD not in shown


@pytest.mark.parametrize(
    "argument", [{"timeout": 0}, {"transport": "sctp"}, {"hardware": "yes"}, {"options": 1}]
)
def test_bad_arguments(argument):
    with pytest.raises(GraphError, match=f"video .*{next(iter(argument))}=.* is not valid"):
        n.video("a.mp4", **argument)


@pytest.mark.parametrize(("name", "cure"), [("crff", "leave it out"), ("rtsp_transprt", "'rtsp_transport'")])
def test_an_option_that_ffmpeg_lacks_is_refused_as_the_node_is_built(name, cure):
    with pytest.raises(GraphError, match=f"options has '{name}'.*{cure}"):
        n.video("rtsp://127.0.0.1/a", options={name: 1})


@pytest.mark.parametrize(
    ("name", "value"),
    [("probesize", "lots"), ("analyzeduration", -5), ("rtsp_transport", "tpc"), ("tls_verify", "never")],
)
def test_a_value_that_ffmpeg_does_not_accept_is_refused_as_the_node_is_built(name, value):
    with pytest.raises(GraphError, match=f"options has '{name}' as '{value}'"):
        n.video("rtsps://127.0.0.1/a", options={name: value})


def test_an_option_that_this_source_does_not_use_is_refused_and_not_retried(tmp_path):
    with http_server(mjpeg(8)) as host:
        for uri, name in [
            (f"rtsp://127.0.0.1:{free_port()}/", "headers"),  # refused though the camera is down
            (f"http://{host}/", "rtsp_transport"),
            (make(tmp_path / "a.mkv"), "ignore_editlist"),
            (tmp_path / "a.mkv", "user_agent"),
        ]:
            graph = Graph(picture=n.video(uri, options={name: 1}))
            with (
                pytest.raises(GraphError, match=f"'{name}', which nothing that reads"),
                graph.run("cpu") as run,
            ):
                next(iter(run))


def test_options_that_are_used_pass(tmp_path):
    options = {"probesize": 100_000, "ignore_editlist": 1, "blocksize": 4096, "fflags": "+genpts"}
    assert len(read(make(tmp_path / "a.mp4"), options=options)[0]) == 30
    with http_server(mjpeg(8)) as host:
        options = {"user_agent": "x", "rw_timeout": 10**8, "tcp_nodelay": 1, "fflags": "nobuffer"}
        assert len(read(f"http://{host}/", live=False, options=options)[0]) == 8
    options = {"rtsp_flags": "prefer_tcp", "timeout": 10**8}
    read(f"rtsp://127.0.0.1:{free_port()}/", "refused", reconnect=False, options=options)


def test_the_frames_that_an_edit_list_cuts_from_the_middle_are_not_expected(tmp_path):
    path = make(tmp_path / "a.mp4", range(250), muxing={"video_track_timescale": "1000"})
    whole = bytearray(path.read_bytes())
    at = whole.rindex(b"elst") - 4
    _, delay = struct.unpack_from(">II", whole, at + 16)
    edits = struct.pack(">6I", 10_200, delay, 1 << 16, 6_300, delay + 18_700, 1 << 16)
    whole[at + 12 : at + 28] = struct.pack(">I", 2) + edits
    for box in (b"elst", b"edts", b"trak", b"moov"):  # Each has grown by one edit.
        size_at = whole.rindex(box) - 4
        struct.pack_into(">I", whole, size_at, struct.unpack_from(">I", whole, size_at)[0] + 12)
    path.write_bytes(whole)
    frames, stats = read(path)
    assert len(frames) == stats.expected == 165


def test_the_hidden_frames_of_a_trimmed_file_are_not_expected(data):
    frames, stats = read(data / "awkward" / "trimmed.mp4")
    assert len(frames) == stats.expected == 51


@pytest.mark.parametrize("b_frames", ["0", "2"])
@pytest.mark.parametrize(("start", "end"), [(3, 40), (0, 24), (13, 27)])
def test_an_edit_list_that_hides_either_end_sets_what_is_expected(tmp_path, start, end, b_frames):
    path = make(tmp_path / "a.mp4", range(40), bf=b_frames, muxing={"video_track_timescale": "1000"})
    whole = bytearray(path.read_bytes())
    at = whole.rindex(b"elst") + 12  # its one entry: a duration and a start, both in milliseconds here
    _, delay = struct.unpack_from(">II", whole, at)
    struct.pack_into(">II", whole, at, 100 * (end - start), delay + 100 * start)
    path.write_bytes(whole)
    frames, stats = read(path)
    assert (numbers(frames), stats.expected) == (list(range(start, end)), end - start)
