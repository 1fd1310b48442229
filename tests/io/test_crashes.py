"""What is left of each kind of file after `kill -9`, and on a full disk."""

import itertools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import av
import numpy as np
import pytest

from aclflow import Graph, Item, SinkError
from aclflow import nodes as n
from tests.support import finish, noise
from tests.support.cameras import wait_until
from tests.support.faults import nothing_leaked
from tests.support.footage import make, numbers_in

CONTAINERS = ("mp4", "mov", "mkv", "webm", "ts", "avi")


@pytest.fixture
def impatient(monkeypatch):
    for name in (
        "video.encoder.QUIET_SECONDS",
        "video.encoder._FIRST_QUIET_SECONDS",
        "video.containers.QUIET_SECONDS",
    ):
        monkeypatch.setattr(f"aclflow.io.{name}", 0)
    monkeypatch.setattr("aclflow.runtime.stages.sink._SAVE_SECONDS", 0.01)


def times_in(path):
    """As a crash would leave it: what the process has not handed to the system is not in a copy either."""
    try:
        with av.open(shutil.copy(path, path.with_stem("copy"))) as container:
            return [frame.time for frame in container.decode(video=0)]
    except (av.FFmpegError, OSError, IndexError):
        return []


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize(
    ("kind", "codec"),
    [*((kind, None) for kind in CONTAINERS), *(("mkv", codec) for codec in ("h264", "hevc", "vp8", "mpeg4"))],
)
def test_each_frame_of_a_slow_source_is_saved_before_the_next_and_keeps_its_time(tmp_path, kind, codec):
    path, times = tmp_path / f"slow.{kind}", [0, 0.1, 0.2, 5.2, 5.3, 20]

    def camera():
        for count, time in enumerate(times, 1):
            yield Item(noise((64, 64), seed=count), time=time)
            wait_until(lambda count=count: len(times_in(path)) == count)

    assert len(finish(Graph(n.write_video(n.frames(camera), path, codec=codec)))[0]) == len(times)
    found = np.array(times_in(path))
    assert kind == "avi" or found - found[0] == pytest.approx(times, abs=0.002)


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("kind", ["mp4", "mkv"])
def test_a_clip_is_saved_when_its_frames_stop(tmp_path, kind):
    video, out = n.video(make(tmp_path / "a.mp4", range(12), bf="0")), tmp_path / "out"
    out.mkdir()
    with Graph(n.write_clips(video, n.time(video), out / f"clip.{kind}")).run("cpu", depth=1) as run:
        for _ in range(3):  # and one more is in flight
            next(run)
        wait_until(lambda: len(times_in(out / f"clip.{kind}")) == 4)
        run.wait()
    assert times_in(out / f"clip.{kind}") == pytest.approx(np.arange(12) / 10)
    assert numbers_in(out / f"clip.{kind}") == list(range(12))


FULL_DISK = """
import json, logging, resource, sys, numpy as np, aclflow
from aclflow import Graph, nodes as n
from tests.support.faults import nothing_leaked
logging.getLogger("aclflow").addFilter(lambda record: not record.getMessage().startswith("recording of"))
source, out = sys.argv[1:]
video = n.video(source)
sinks = {f"a.{kind}": lambda path: n.write_video(video, path) for kind in %r}
sinks |= {f"clip.{kind}": lambda path: n.write_clips(video, n.time(video), path) for kind in ("mp4", "mkv")}
sinks["lines"] = lambda path: n.write_jsonl(path, {"counts": n.histogram(n.convert(video, "gray"))})
sinks["recording"] = lambda path: n.record(path, {"small": n.resize(video, width=16, height=16)})
runs = {name: Graph(sink(f"{out}/{name}")).run("cpu") for name, sink in sinks.items()}
runs["trace"] = Graph(video=video).run("cpu", trace=f"{out}/trace")
with nothing_leaked():
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))
    for name, run in runs.items():
        try:
            with run:
                run.wait()
        except aclflow.SinkError as error:
            print(json.dumps([name, str(error)]))
"""


def test_a_disk_that_fills_gives_one_error_and_leaves_files_that_open(tmp_path):
    with av.open(tmp_path / "source.mkv", "w") as container:
        stream = container.add_stream("libx264", 5, width=48, height=48, options={"preset": "ultrafast"})
        for seed in range(100):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(noise((48, 48, 3), seed=seed))))
        container.mux(stream.encode(None))
    command = [sys.executable, "-Bc", FULL_DISK % (CONTAINERS,), tmp_path / "source.mkv", tmp_path]
    ended = subprocess.run(
        command, capture_output=True, text=True, timeout=300, cwd=Path(__file__).parents[2]
    )
    assert (ended.returncode, ended.stderr) == (0, "")
    errors = dict(map(json.loads, ended.stdout.splitlines()))
    assert len(errors) == len(CONTAINERS) + 5
    for name, error in errors.items():
        assert error.endswith(f"cannot write '{tmp_path / name}': File too large")
        if "." in name:
            with av.open(tmp_path / name) as container:
                assert len(list(itertools.islice(container.decode(video=0), 3))) == 3, name
    indices = [json.loads(line)["index"] for line in (tmp_path / "lines").read_text().splitlines()]
    assert indices == list(range(max(5, len(indices))))
    assert len(finish(Graph(small=n.replay(tmp_path / "recording")["small"]))[0]) > 5


@pytest.mark.parametrize("name", [*(f"a.{kind}" for kind in CONTAINERS), "lines", "recording", "trace"])
@pytest.mark.parametrize("count", [1, 40])
def test_a_disk_that_is_full_from_the_start(tmp_path, caplog, name, count):
    (path := tmp_path / name).symlink_to("/dev/full")
    source = n.frames([noise((16, 16))] * count)
    if name == "trace":
        run = Graph(out=source).run("cpu", trace=path)
    else:
        sink = {"lines": n.write_jsonl, "recording": n.record}.get(name)
        run = Graph(sink(path, {"a": source}) if sink else n.write_video(source, path)).run("cpu")
    with nothing_leaked(), pytest.raises(SinkError, match=f"cannot write .*{name}': No space left"), run:
        run.wait()
    assert caplog.records == []
