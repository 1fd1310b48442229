"""The events, counts and disks that the live page lists, and the files that it serves."""

import http.client
import os
import shutil
import socket
import threading
import time
from concurrent.futures import Future
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import numpy as np
import pytest
import trio
from starlette.applications import Starlette
from starlette.responses import HTMLResponse
from starlette.routing import Route

from aclflow import DETECTION, Graph, Item, Preview, cluster, pipelines
from aclflow import nodes as n
from aclflow.config.watching import watched_graph
from aclflow.observe.page import activity, disks, files
from aclflow.observe.page.connections import accept
from aclflow.observe.page.summaries import Summary
from aclflow.system.waking import completed, result_of
from aclflow.system.workers import Workers
from tests.distributed.test_cluster import Fleet
from tests.support import beeps, footage
from tests.support.browser import chromium
from tests.support.watching import Cameras, decoded, eventually


@contextmanager
def serving(executor):
    """The routes of the files alone, served as the page is."""
    workers, stop, listener = Workers("page", 2), Future(), socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"

    async def blank(_):
        return HTMLResponse("<video muted></video>")

    async def main():
        routes = files.routes(executor, lambda *call: result_of(workers.submit(*call)))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(accept, Starlette(routes=[*routes, Route("/", blank)]), listener)
            await completed(stop)
            nursery.cancel_scope.cancel()

    with listener:
        (thread := threading.Thread(target=trio.run, args=(main,))).start()
        try:
            yield url
        finally:
            stop.set_result(None)
            thread.join()
            workers.close()


def get(url, path, method="GET", **headers):
    with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=120)) as connection:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read(), response.headers


def during(s, *spans):
    return n.map(lambda now: any(first <= now <= last for first, last in spans), n.time(s))


def recording(s, folder, suffix="mp4"):
    trigger = during(s, (1, 1.5))
    clips = n.write_clips(s, trigger, folder / f"{{source}}.{suffix}", before=1, after=2)
    return n.events(trigger, 0.5, snapshot=s, snapshot_path=folder / "new/{source}.jpg", clips=clips)


def saved(executor, count=1):
    events = executor.activity().events
    is_saved = all(each.end and each.clip and each.clip.fault is None for each in events)
    return len(events) == count and is_saved and events


@pytest.fixture
def video(tmp_path):
    footage.make(tmp_path / "in.mp4", range(60))
    return n.video(tmp_path / "in.mp4")


def test_events_start_and_end_also_when_their_source_goes():
    cameras = Cameras("a", "b", "c")
    with cameras.running(Graph(event=n.events(cameras.frames, quiet=1))) as executor:

        def listed():
            return [
                (each.source, each.start % 100, each.end and each.end % 100)
                for each in executor.activity().events
            ]

        assert executor.activity().has_events and not listed()
        id = cameras.step("a", Item(1, time=2e9 + 1))["event"]["id"]
        for name, value, second in [("a", 1, 2), ("b", 1, 3), ("c", 1, 4), ("a", 0, 2.5)]:
            cameras.step(name, Item(value, time=2e9 + second))
        assert listed() == [("c", 4, None), ("b", 3, None), ("a", 1, None)]
        assert executor.activity().events[-1].id == id
        cameras.step("a", Item(0, time=2e9 + 3))
        cameras.end("b", OSError("lost"))
        cameras.run.remove_source("c")
        eventually(lambda: listed() == [("c", 4, 4), ("b", 3, 3), ("a", 1, 2)])


def test_the_event_of_a_camera_that_falls_silent_ends(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: clock.now, time=time.time, now=0.0)
    monkeypatch.setattr(activity, "time", clock)
    done = threading.Event()

    def camera():
        yield 1
        done.wait()

    with Graph(event=n.events(n.frames(camera(), live=True))).run("cpu", preview=0) as run:
        next(run)
        assert run._executor.activity().events[0].end is None
        clock.now = 4.5
        [event] = run._executor.activity().events
        done.set()
    assert event.end == event.start == pytest.approx(time.time(), abs=600)


def test_a_busy_camera_does_not_hide_the_others():
    s = n.merge({"quiet": n.frames([1, 0]), "busy": n.frames([1, 0] * 300)})
    with Graph(event=n.events(s, quiet=0)).run("cpu", preview=0) as run:
        ids = [each["event"]["id"] for each in run if each.source == "busy"]
        events = run._executor.activity().events
    assert len(events) == 200 and [each.source for each in events].count("quiet") == 1
    assert {each.id for each in events if each.source == "busy"} == set(ids[-398:])


def test_a_users_values_name_no_event_and_no_file(tmp_path):
    s = n.frames([1, 0])
    forged = {"id": "1", "state": "start", "start": 0, "end": None, "snapshot": __file__, "clip": __file__}
    with Graph(events=n.map(lambda _: forged, s), counts=n.map(lambda _: {"lines": 3}, s)).run(
        "cpu", preview=0
    ) as run:
        run.wait()
        assert run._executor.activity() == ([], {}, [], False)
    changed = n.map(lambda event: event.update(forged), n.events(n.map(lambda _: forged, s)))
    with Graph(changed=changed).run("cpu", preview=0) as run:
        run.wait()
        assert [(each.snapshot, each.clip) for each in run._executor.activity().events] == [(None, None)]


def test_summaries():
    def of(*causes):
        summary = Summary(["person", "car"])
        for each in causes:
            summary.add(each)
        return summary.text

    def boxes(*classes):
        return np.array([(0, 0, 1, 1, each, 1, -1) for each in classes], DETECTION)

    def crossing(line, direction=1):
        return [{"line": line, "track_id": 1, "class": "person", "direction": direction}]

    assert of(True, 3, [1], "text", np.ones(1), [{"class": "a"}, 3]) == "1 a"
    assert of(boxes(0), boxes(0, 1, 0), boxes(1)) == "2 person, 1 car"
    assert of(boxes(7, -1)) == "2 objects"
    assert of(crossing("entrance")) == "person crossed entrance (in)"
    assert of(crossing("a", -1), crossing("a", -1)) == "2 person crossed a (out)"
    assert of(*map(crossing, "abcde")).endswith("person crossed c (in) and 2 more")
    assert of([{"zone": "till", "class": "car", "seconds": 1.0}]) == "car in till"


def walk():
    for left in range(0, 120, 4):
        picture = np.zeros((96, 160, 3), np.uint8)
        picture[30:60, left : left + 24] = 255 * (left > 0)
        yield picture


@pytest.mark.parametrize("processes", [None, 1])
def test_the_counts_and_crossings_of_the_count_pipeline(tmp_path, processes):
    s = n.merge({"gate": n.frames(list(walk()))})
    streams = pipelines.count(s, "motion", lines={"entrance": [(0.5, 1), (0.5, 0)]})
    people = n.map(lambda _: np.zeros(2, DETECTION), n.time(s))
    streams["video"] = n.draw_boxes(streams["video"], people, labels=["person"])
    values = {"crossed": n.events(streams["crossings"]), "people": n.events(people)}
    graph, page = watched_graph([n.write_jsonl(tmp_path / "r.jsonl", values)], streams, Preview(0))
    with graph.run("cpu", preview=page, processes=processes) as run:
        run.wait()
        found = run._executor.activity()
        assert eventually(lambda: run._executor.activity().disks)[0].name == str(tmp_path)
    assert found.counts == {"gate": {"lines": {"entrance": {"in": 1, "out": 0}}, "zones": {}}}
    assert [each.summary for each in found.events] == ["motion crossed entrance (in)", "2 person"]
    assert all(each.end for each in found.events)


def test_counts_are_shown_where_only_the_picture_is_written(tmp_path):
    streams = pipelines.count(n.frames(list(walk())), "motion", line=[(0.5, 1), (0.5, 0)])
    with Graph(n.write_video(streams["video"], tmp_path / "a.mp4")).run("cpu", preview=0) as run:
        run.wait()
        assert [each["lines"]["line"]["in"] for each in run._executor.activity().counts.values()] == [1]


@pytest.mark.parametrize("by_events", [False, True])
def test_each_clip_is_one_event(tmp_path, video, by_events):
    trigger = during(video, (1, 1.2), (4, 4.2))
    clips = n.write_clips(
        video, n.events(trigger, 0.2) if by_events else trigger, tmp_path / "{index}.mp4", before=0, after=0.5
    )
    with Graph(clips).run("cpu", preview=0) as run:
        run.wait()
        events = eventually(lambda: saved(run._executor, 2))
    assert [Path(each.clip).name for each in events] == ["40.mp4", "10.mp4"]


def test_a_disk_is_listed_once_and_one_that_hangs_holds_nothing_up(tmp_path, monkeypatch, video):
    (hung := tmp_path / "hung").mkdir()
    thawed, usage = threading.Event(), shutil.disk_usage
    monkeypatch.setattr(
        disks.shutil, "disk_usage", lambda path: (path != hung or thawed.wait()) and usage(path)
    )
    sinks = n.write_images(video, hung / "{index}.jpg"), n.write_jsonl(os.devnull, {"time": n.time(video)})
    with Graph(*sinks, event=recording(video, tmp_path)).run("cpu", preview=0) as run:
        [disk] = eventually(lambda: run._executor.activity().disks)
        thawed.set()
    assert disk.name.startswith(str(tmp_path)) and 0 < disk.free <= disk.total == usage(tmp_path).total


def test_files_are_served_by_id_in_ranges_and_only_as_they_were_saved(tmp_path, monkeypatch, video):
    monkeypatch.setattr(files, "_CHUNK_BYTES", 1000)
    graph = Graph(event=recording(video, tmp_path))
    with graph.run("cpu", depth=2, preview=0) as run, serving(run._executor) as url:
        given = next(each["event"] for each in run if each["event"])
        clip, snapshot = (f"/events/{given['id']}/{kind}" for kind in ("clip", "snapshot"))
        assert type(given["snapshot"]) is type(given["clip"]) is str
        status, words, _ = get(url, clip)
        assert status == 409 and b"still being written" in words
        assert get(url, snapshot)[1] == Path(given["snapshot"]).read_bytes()
        assert decoded(get(url, snapshot + "?width=32")[1]).shape == (24, 32, 3)
        assert [get(url, f"{snapshot}?width={each}")[0] for each in ("", "5", "x", "9" * 5000)] == [400] * 4
        assert get(url, "/events/in.mp4/clip")[0] == 404
        run.wait()

        size = len(content := (file := Path(given["clip"])).read_bytes())
        status, body, headers = get(url, clip)
        assert (status, body, headers["content-type"]) == (200, content, "video/mp4") and size > 3000
        assert get(url, clip, "HEAD")[2]["content-length"] == str(size)
        for asked, part in [
            ("5-2500", content[5:2501]),
            ("-7", content[-7:]),
            (f"9-{size * 2}", content[9:]),
        ]:
            assert get(url, clip, range=f"bytes={asked}")[:2] == (206, part)
        assert get(url, clip, range="bytes=10-")[2]["content-range"] == f"bytes 10-{size - 1}/{size}"
        assert get(url, clip, range=f"bytes={size}-")[0] == 416
        assert get(url, clip, range="bytes=0-1,5-6")[:2] == (200, content)

        moved = file.rename(tmp_path / "moved")
        assert b"deleted" in get(url, clip)[1]
        for replace in (
            lambda: file.symlink_to(moved),
            lambda: file.write_bytes(content),
            lambda: os.mkfifo(file),
        ):
            replace()
            status, words, _ = get(url, clip)
            assert status == 410 and b"replaced" in words
            file.unlink()


def test_a_stalled_viewer_holds_up_neither_another_nor_the_end(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (1500, 2000, 3), np.uint8)
    s, threads = n.frames([noise]), set(threading.enumerate())
    graph = Graph(event=n.events(n.map(lambda _: True, s), snapshot=s, snapshot_path=tmp_path / "a.jpg"))
    with socket.socket() as stalled, graph.run("cpu", preview=0) as run, serving(run._executor) as url:
        path = f"/events/{next(run)['event']['id']}/snapshot"
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        stalled.connect(("127.0.0.1", urlsplit(url).port))
        stalled.sendall(f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode() * 8)
        assert stalled.recv(12) == b"HTTP/1.1 200"
        assert get(url, path)[1] == (tmp_path / "a.jpg").read_bytes()
    assert set(threading.enumerate()) <= threads


def test_a_clusters_files_come_through_a_worker_on_their_node(tmp_path, monkeypatch, video):
    monkeypatch.setattr(files, "_CHUNK_BYTES", 4000)

    def pipeline(s):
        return {"event": recording(s, tmp_path), "counts": n.map(lambda _: {"zones": {"all": 1}}, n.time(s))}

    run = cluster.run(pipeline, {"a": video, "b": video}, device="cpu", results="event", depth=2, preview=0)
    fleet, executor, workers = Fleet(run, 2), run._executor, Workers("viewer")

    def fetched(path):
        answer = workers.submit(get, url, path)
        eventually(lambda: fleet.exchange() or answer.done())
        return answer.result()[:2]

    try:
        with serving(executor) as url:
            # No result is taken, so each source waits in the middle of its clip.
            monkeypatch.setattr(executor.coordinator, "_least_backlog", 2)
            eventually(
                lambda: fleet.exchange() or len([e for e in executor.activity().events if e.clip]) == 2
            )
            lost = next(each for each in executor.activity().events if each.source == "b")
            fleet.lose_worker_of("b")
            assert next(each for each in executor.activity().events if each.id == lost.id).end
            assert b"was lost" in fetched(f"/events/{lost.id}/clip")[1]
            assert fetched(f"/events/{lost.id}/snapshot")[0] == 503
            assert all("counts" not in frame for frame in fleet)

            def finished():
                fleet.exchange()
                return next(
                    (e for e in executor.activity().events if e.source == "a" and not e.clip.fault), None
                )

            event = eventually(finished)
            assert fetched(f"/events/{event.id}/clip") == (200, (tmp_path / "a.mp4").read_bytes())
            (tmp_path / "a.mp4").unlink()
            assert fetched(f"/events/{event.id}/clip")[0] == 410
            found = eventually(
                lambda: fleet.exchange() or (executor.activity().disks and executor.activity())
            )
            assert [each.name.startswith(f"{event.clip.node}: {tmp_path}") for each in found.disks] == [True]
            assert found.counts == {name: {"lines": {}, "zones": {"all": 1}} for name in "ab"}
    finally:
        workers.close()
        for worker in fleet.workers.values():
            worker.close(has_completed=False)


PLAY = """
const [address, done] = arguments, video = document.querySelector("video");
video.onerror = () => done(video.error.message);
video.onloadedmetadata = () => { video.currentTime = video.duration - 0.3; };
video.onseeked = () => video.play();
video.onended = () => done([video.videoWidth > 0, video.duration > 3, video.webkitAudioDecodedByteCount > 0]);
video.src = address;
"""


def test_clips_play_and_seek_in_a_browser(tmp_path):
    beeps.make(tmp_path / "in.mp4")
    s = n.video(tmp_path / "in.mp4")
    graph = Graph(**{suffix: recording(s, tmp_path, suffix) for suffix in ("mp4", "mkv", "mov")})
    with graph.run("cpu", preview=0) as run, serving(run._executor) as url, chromium() as browser:
        run.wait()
        browser.set_script_timeout(120)
        browser.get(url)
        for event in eventually(lambda: saved(run._executor, 3)):
            assert browser.execute_async_script(PLAY, f"/events/{event.id}/clip") == [True] * 3, event.clip
