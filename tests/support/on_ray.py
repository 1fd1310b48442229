"""What needs a real cluster. test_cluster.py runs these in order, in a loopback-only network namespace."""

import subprocess
import sys
import time
import urllib.request
from collections import defaultdict

import pytest
from local_cluster import is_isolated, local_cluster

from aclflow import NodeError, Param, cluster
from aclflow import nodes as n
from tests.cli.test_command import aclflow as command
from tests.cli.test_command import lines_of
from tests.config.test_saving import save_and_restart
from tests.config.test_site_reload import change_everything
from tests.observe.test_activity import get, saved, serving
from tests.support import footage
from tests.support.watching import eventually

pytestmark = pytest.mark.skipif(not is_isolated(), reason="test_cluster.py runs these")

HELPER = """
def number_of(picture):
    return sum(int(picture[12, 8 * bit + 4, 1] > 128) << bit for bit in range(8))
"""
PIPELINE = """
import os, aclflow, reading
from aclflow import nodes as n

os.remove(reading.__file__), os.remove(__file__)  # so no node can have them

@aclflow.kernel
def inverted(pixel):
    return 255 - pixel

def numbers(frames, offset=0):
    number = n.map(lambda picture: reading.number_of(picture) + offset, frames)
    return {"video": inverted(frames), "number": number, "gray": n.convert(frames, "gray")}
"""


@pytest.fixture(scope="module")
def nodes():
    with local_cluster(3) as started:
        yield started


def test_the_command_runs_a_users_own_file(nodes, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "reading.py").write_text(HELPER)
    (tmp_path / "code" / "mine.py").write_text(PIPELINE)
    for place, name in enumerate("abc"):
        footage.make(tmp_path / f"{name}.mp4", range(10 * place, 10 * place + 5))
    words = "run code/mine.py:numbers a.mp4 b.mp4 c.mp4 --device cpu --set offset=100 --results r.jsonl"
    ended = command(*words.split(), "--output", "{source}.mkv", "--cluster", nodes.address, cwd=tmp_path)
    assert (ended.returncode, ended.stderr) == (0, "")
    assert "15 frames in" in ended.stdout
    assert ended.stdout.count("/cpu") == 3
    assert sorted(lines_of(tmp_path / "r.jsonl"), key=lambda line: line["source"]) == [
        {"index": i, "time": pytest.approx(i / 10), "source": f"{name}.mp4", "number": 100 + 10 * place + i}
        for place, name in enumerate("abc")
        for i in range(5)
    ]
    with footage.av.open(tmp_path / "b.mp4.mkv") as written:
        pictures = [frame.to_ndarray(format="rgb24") for frame in written.decode(video=0)]
    assert [footage.number_of(255 - picture) for picture in pictures] == [10, 11, 12, 13, 14]


def test_the_command_serves_the_fleets_page_and_stops_on_sigterm(nodes):
    words = f"-m aclflow run motion --device cpu --preview 0 --cluster {nodes.address}".split()
    with subprocess.Popen(
        [sys.executable, *words], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as child:
        try:
            url = child.stderr.readline().split()[-1]
            with urllib.request.urlopen(url + "metrics") as page:
                text = page.read().decode()
        finally:
            child.terminate()
        assert (child.communicate()[1], child.returncode) == ("", 0)
    assert all(nodes.holds(node, text) for node in nodes.nodes)


def test_a_site_is_reloaded(nodes, tmp_path):
    change_everything(tmp_path, cluster=nodes.address)


def test_a_site_is_saved(nodes, tmp_path):
    save_and_restart(tmp_path, cluster=nodes.address)


def test_a_sites_nodes_record_and_its_caller_writes_the_events(nodes, tmp_path):
    footage.make(tmp_path / "a.mp4", [0] * 15 + [3] * 15, size=(96, 128))
    (tmp_path / "site.toml").write_text("""
        pipeline = "motion"
        cameras.moving.url = "a.mp4"
        cameras.deaf = { url = "a.mp4", params.min_area = 100000 }
        segments.path = "all/{source}.mp4"
        clips.path = "clips/{source}.mp4"
        events.snapshots = "snapshots/{source}.jpg"
        results = { path = "r.jsonl", streams = ["events"] }
    """)
    ended = command("run", "--config", tmp_path / "site.toml", "--device", "cpu", "--cluster", nodes.address)
    assert (ended.returncode, ended.stderr) == (0, "")
    lines = [(line["source"], line["events"]["state"]) for line in lines_of(tmp_path / "r.jsonl")]
    assert lines == [("moving", "start"), ("moving", "end")]
    written = sorted(str(path.relative_to(tmp_path)) for path in tmp_path.glob("*/[!.]*"))
    assert written == ["all/deaf.mp4", "all/moving.mp4", "clips/moving.mp4", "snapshots/moving.jpg"]


def test_the_page_gets_events_disks_and_clips_from_the_nodes(nodes, tmp_path):
    def pipeline(frames):
        trigger = n.map(lambda now: 1 <= now < 2, n.time(frames))
        return {"event": n.events(trigger, clips=n.write_clips(frames, trigger, tmp_path / "a.mp4", after=0))}

    footage.make(tmp_path / "in.mp4")
    with cluster.run(pipeline, {"a": tmp_path / "in.mp4"}, nodes.address, device="cpu", preview=0) as run:
        executor = run._executor
        assert [next(run).index for _ in range(30)][-1] == 29  # The run lasts until it is asked for more.
        [event] = eventually(lambda: saved(executor))
        with serving(executor) as url:
            assert get(url, f"/events/{event.id}/clip")[:2] == (200, (tmp_path / "a.mp4").read_bytes())
        assert event.clip.node and eventually(lambda: len(executor.activity().disks) == 3)
        assert eventually(lambda: executor.pictures({"a": None}, 64))["a"].size == (64, 48)


def numbers(frames, offset):
    def number(picture, offset):
        if offset < 0:
            raise KeyError(offset)
        return sum(int(picture[12, 8 * bit + 4, 1] > 128) << bit for bit in range(8)) + offset

    return {"video": frames, "number": n.map(number, frames, offset)}


async def test_cameras_outlive_a_killed_node_and_a_frozen_one(nodes, tmp_path):
    footage.make(tmp_path / "long.mp4", [index % 256 for index in range(400)])
    offset, files = Param(0, name="offset"), ["a", "b", "c"]
    sources = dict.fromkeys(files, tmp_path / "long.mp4")
    sources |= {
        f"live {name}": n.pattern(width=64, height=48, fps=10, live=True, pace=True) for name in files
    }
    _, killed, frozen = nodes.nodes
    seen, marks = defaultdict(list), defaultdict(int)

    async def until(condition):
        while not condition():
            frame = await anext(run)
            seen[frame.source].append((frame.index, frame["number"]))
            marks[frame.source] += frame.discontinuity

    def on(node):
        return [name for name, actor in run.placement().items() if nodes.holds(node, actor)]

    options = {"device": "cpu", "arguments": {"offset": offset}}
    async with cluster.run(numbers, sources, nodes.address, **options) as run:
        assert [len(on(node)) for node in nodes.nodes] == [2, 2, 2]
        await until(lambda: len(seen) == 6)
        assert "no generated source" in run.explain(kernels=True) and "a" in run.plan().sources
        run.set({"offset": 1000}, source="live a")

        moves = defaultdict(int)
        for fault, node in ((nodes.kill, killed), (nodes.freeze, frozen)):
            for name in on(node):
                moves[name] += 1
            fault(node)
            deadline = time.monotonic() + 120
            while on(node):  # no results are taken meanwhile, so no file can end
                assert time.monotonic() < deadline
                time.sleep(0.05)
        nodes.thaw()  # what it had ready must not arrive now

        await until(lambda: all(len(seen[name]) == 400 for name in files))
        await until(lambda: all(marks[name] for name in moves) and seen["live a"][-1][1] >= 1000)
        for name in files:
            assert seen[name] == [(index, index % 256) for index in range(400)]
            assert bool(moves.get(name)) <= marks[name] <= run.stats().sources[name].reconnects
        for name in sources:
            assert [index for index, _ in seen[name]] == sorted({index for index, _ in seen[name]})
            assert run.stats().sources[name].frames == len(seen[name])

        await until(lambda: on(frozen))  # it gets a new actor, and cameras again

        await run.remove_source("live b")
        await run.add_source("new", n.pattern(width=64, height=48, count=3))
        await until(lambda: len(seen["new"]) == 3)
        assert "live b" not in run.stats().sources

        offset.value = -1
        with pytest.raises(NodeError, match=r"map \(.*on_ray.py:\d+\).*KeyError") as raised:
            await until(lambda: False)
        assert isinstance(raised.value.__cause__, KeyError)
