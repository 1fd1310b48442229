"""What a user does, with its checks: python -m tests.support.other_system.scenes MODEL SCENE...

Each scene has a folder of its own in the current one. It prints its name and its traceback, or null if it passed.
"""

import json
import os
import socket
import subprocess
import sys
import traceback
from contextlib import chdir, closing
from pathlib import Path

import numpy as np
import pytest

from aclflow import Graph, GraphError, SinkError, SourceError, pipelines
from aclflow import nodes as n
from aclflow.config.rewriting import TextFile
from aclflow.graph.values import FrameInfo
from aclflow.io.naming import PathPattern
from aclflow.io.output_file import OutputFile
from tests.support.browser import ask
from tests.support.cameras import http_server, respond
from tests.support.footage import make, numbers_in, played

MODEL = Path(sys.argv[1])
IS_WINDOWS = "win32" in Path(os.environ["OTHER_SYSTEM"]).name
FRAMES = 60


def lines_in(*paths):
    return [json.loads(line) for path in paths for line in path.read_text().splitlines()]


def film(path):
    """Six seconds, in the second and third of which the model finds two objects."""
    pictures = [np.full((64, 64, 3), (230 * (10 <= i < 30), 20, 0), np.uint8) for i in range(FRAMES)]
    with Graph(n.write_video(n.frames(pictures, fps=10), path, options={"g": "10"})).run("cpu") as run:
        run.wait()
    return path


def main_job(device, processes):
    video = film(Path("gate.mp4").absolute())
    (results := Path("results.jsonl")).write_text("{}\n")
    with (
        http_server(lambda request, _: respond(request, video.read_bytes())) as host,
        socket.create_server(("127.0.0.1", 0)) as listening,
    ):
        cameras = n.merge({"gate": n.video(video.as_uri()), "yard": n.video(f"http://{host}/yard.mp4")})
        tracks = n.track(pipelines.detect(cameras, MODEL)["boxes"])
        clips = n.write_clips(cameras, tracks, "{source}-clip.mp4", before=0, after=0.5)
        events = n.events(tracks, 1, snapshot=cameras, snapshot_path="{source}.jpg")
        graph = Graph(
            clips,
            n.write_segments(cameras, "{source}/{index:03}.mp4", seconds=1, keep_bytes=8000),
            n.write_jsonl(results, {"tracks": tracks}, rotate_bytes=8000),
            n.write_jsonl("events.jsonl", {"event": events}),
            n.send(f"tcp://127.0.0.1:{listening.getsockname()[1]}", {"tracks": tracks}),
            picture=cameras,
        )
        fed = []
        receiver = Graph(fed=n.map(fed.append, n.receive(listening, listen=True, reconnect=False)["tracks"]))
        with receiver.run("cpu") as receiving:
            with graph.run(device, processes=int(processes) or None, preview=0) as run:
                next(run)
                assert [ask(run.preview_url, path)[0] for path in ("/", "/metrics")] == [200, 200]
                assert 1 + len(list(run)) == 2 * FRAMES
            receiving.wait()
    assert any(device in name for name in run.stats().devices), run.stats().devices
    assert len(fed) == 2 * FRAMES and max(map(len, fed)) == 2
    kept, *rotated = sorted(Path().glob("results.*.jsonl"))
    assert kept.read_text() == "{}\n" and rotated
    for name in "gate", "yard":
        lines = [line for line in lines_in(*rotated, results) if line["source"] == name]
        assert [line["index"] for line in lines] == list(range(FRAMES))
        ids = {tuple(sorted(box["track_id"] for box in line["tracks"])) for line in lines[12:30]}
        assert ids == {(1, 2)}, ids
        states = [line["event"]["state"] for line in lines_in(Path("events.jsonl")) if line["source"] == name]
        assert states == ["start", "end"] and Path(f"{name}.jpg").stat().st_size
        assert 20 <= len(played(Path(f"{name}-clip.mp4"))) < FRAMES
    segments = list(Path().glob("*/*.mp4"))
    assert 0 < len(segments) < 12 and all(len(played(each)) == 10 for each in segments)


def command():
    """A pipe in, and HLS and standard output out, with a name that the output's code page lacks."""
    ended = subprocess.run(
        [sys.executable, "-m", "aclflow", "run", "edges", "-", "--device", "cpu", "--output", "门.m3u8"],
        input=make(Path("a.ts"), range(20)).read_bytes(),
        capture_output=True,
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
    )
    assert ended.returncode == 0, ended.stderr.decode()
    assert ended.stdout.startswith(b"20 frames") and len(played(Path("门.m3u8"))) == 20


def pipes():
    os.mkfifo("silent")
    with (
        pytest.raises(SourceError, match="sent nothing"),
        Graph(a=n.video("silent", timeout=0.1)).run("cpu") as run,
    ):
        run.wait()


def videos():
    whole = make(Path("a.mkv")).read_bytes()
    Path("cut.mkv").write_bytes(whole[:-100])
    with pytest.raises(SourceError, match="cut short"), Graph(a=n.video("cut.mkv")).run("cpu") as run:
        run.wait()
    with pytest.raises(GraphError, match="write 'probesize'"):
        n.video("a.mkv", options={"probsize": 32})
    with Graph(n.write_video(n.video("a.mkv", options={"probesize": 5000}), "b.mp4")).run("cpu") as run:
        run.wait()
    assert numbers_in(Path("b.mp4")) == list(range(30))


def feeds():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        feed = n.receive(f"tcp://127.0.0.1:{unused.getsockname()[1]}", reconnect=False)
        with pytest.raises(SourceError, match="refused"), Graph(a=feed["a"]).run("cpu") as run:
            run.wait()
    with socket.socket() as unbound, pytest.raises(GraphError, match="must be listening"):
        n.receive(unbound, listen=True)
    if IS_WINDOWS:
        with pytest.raises(GraphError, match="no Unix sockets; use tcp://"):
            n.receive("unix://feed")
    pictures = np.random.default_rng(0).integers(
        0, 255, (3, 1000, 2000, 3), np.uint8
    )  # more than a socket holds
    with socket.create_server(("127.0.0.1", 0)) as listening:
        address = f"tcp://127.0.0.1:{listening.getsockname()[1]}" if IS_WINDOWS else "unix://feed"
        feed = n.receive(listening if IS_WINDOWS else address, listen=True, reconnect=False)
        sender = Graph(n.send(address, {"a": n.frames(list(pictures))}))
        with Graph(a=feed["a"]).run("cpu") as run, sender.run("cpu"):
            assert np.array_equal([frame["a"] for frame in run], pictures)


def files():
    with closing(OutputFile(path := Path("a.txt"), "keep")), pytest.raises(SinkError, match="another run"):
        OutputFile(path, "keep")
    assert not path.exists()
    with closing(OutputFile(path, "keep")) as output:
        output.start().write(b"1")
        with path.open("rb"):
            file = output.rotate()
            file.seek(0, os.SEEK_END)
            file.write(b"2")
        output.rotate().write(b"3")
    texts = [each.read_text() for each in sorted(Path().glob("a*"))]
    assert texts == (["12", "3"] if IS_WINDOWS else ["1", "2", "3"])
    Path("site.toml").write_text("a = 1\n")
    TextFile(Path("site.toml")).replace(b"a = 2\n")
    assert Path("site.toml").read_text() == "a = 2\n"
    pattern = PathPattern(Path("{source}/{time:%H:%M}.jpg"))
    names = [
        pattern.create(FrameInfo(name, 0, 60.0, None, 0, False)).as_posix() for name in ("Nul", "a.", "null")
    ]
    windows = ["_Nul/00_01.jpg", "a_/00_01.jpg", "null/00_01.jpg"]
    assert names == (windows if IS_WINDOWS else ["Nul/00:01.jpg", "a./00:01.jpg", "null/00:01.jpg"])


for scene in sys.argv[2:]:
    Path(scene).mkdir()
    name, *arguments = scene.split()
    failure = None
    try:
        with chdir(scene):
            globals()[name](*arguments)
    except (Exception, pytest.fail.Exception):
        failure = traceback.format_exc()
    print(json.dumps([scene, failure]), flush=True)
