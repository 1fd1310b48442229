"""The live page's server, through plain HTTP."""

import asyncio
import base64
import io
import queue
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote, urlsplit

import numpy as np
import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

import aclflow
from aclflow import Graph, GraphError, Param, Preview, SinkError, pipelines
from aclflow import nodes as n
from aclflow.config.pipeline import with_params
from aclflow.config.watching import preview_of
from aclflow.observe.page import jpeg, server
from tests.support import noise
from tests.support.browser import ask

ORANGE = np.full((48, 64, 3), (230, 120, 30), np.uint8)
TOKEN = "correct horse;battery"


@contextmanager
def fed(build, preview=lambda frames: 0, format=None):
    """A run, and a function that passes one picture through it."""
    waiting = queue.SimpleQueue()
    frames = n.merge({"cam": n.frames((item[0] for item in iter(waiting.get, None)), format=format)})
    with build(frames).run("cpu", preview=preview(frames)) as run:

        def step(picture=ORANGE):
            waiting.put([picture])
            return next(run)

        try:
            yield run, step
        finally:
            waiting.put(None)


def pictures(run, seen=None, width=640):
    status, found, _ = ask(run.preview_url, "/pictures", {"seen": seen or {"cam": None}, "width": width})
    assert status == 200, found
    return found


def shown(run, **options):
    [found] = pictures(run, **options)
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(found["jpeg"]))).convert("RGB")).astype(int)


def counting(frames):
    return Graph(lit=n.count_nonzero(n.threshold(n.convert(frames, "gray"), Param(100, name="level"))))


def test_the_picture_is_the_one_that_the_user_made(tmp_path):
    def inverse(frames):
        return n.map(lambda each: 255 - each, frames)

    for build, expected in [
        (lambda s: Graph(raw=s, video=inverse(s)), 255 - ORANGE),
        (lambda s: Graph(n.write_video(inverse(s), tmp_path / "a.mp4"), raw=s), 255 - ORANGE),
        (lambda s: Graph(matrix=n.map(lambda _: np.eye(3), s), other=inverse(s)), 255 - ORANGE),
        (lambda s: Graph(n.write_jsonl(tmp_path / "a.jsonl", {"time": n.time(s)})), ORANGE),
        (counting, ORANGE),
    ]:
        with fed(build) as (run, step):
            step()
            assert abs(shown(run) - expected).max() <= 4


@pytest.mark.parametrize(
    "format", ["bgr", "bgra", "rgba", "nv12", "nv21", "p010", "i420", "yuv444", "yuyv", "uyvy"]
)
def test_every_format_shows_its_colours(format):
    halves = np.concatenate([ORANGE, 255 - ORANGE], axis=1)
    with fed(lambda s: Graph(video=n.convert(s, format))) as (run, step):
        step(halves)
        picture = shown(run, width=64)
    assert picture.shape == (24, 64, 3)
    assert abs(picture[:, [8, 56]] - halves[:24, [16, 112]]).max() <= 5


@pytest.mark.parametrize(("dtype", "top"), [("uint8", 255), ("uint16", 65535), ("float32", 0.5), ("bool", 1)])
def test_other_types_fill_the_range(dtype, top):
    steps = np.zeros((33, 47), dtype)
    steps[:, 24:] = top
    with fed(lambda s: Graph(video=s)) as (run, step):
        step(steps)
        assert abs(shown(run)[16, [4, 40], 0] - [0, 255]).max() <= 2


def test_high_definition_video_is_shown_in_its_own_matrix():
    def coded(frames):
        return Graph(video=n.convert(frames, "i420", matrix="bt709"))

    with fed(coded) as (run, step):
        step()
        assert abs(shown(run) - ORANGE).max() <= 4


def test_with_no_viewer_nothing_is_drawn_or_encoded(monkeypatch):
    encoded, encode = [], jpeg.encode
    monkeypatch.setattr(jpeg, "encode", lambda *args: encoded.append(1) or encode(*args))
    box = np.array([(8, 8, 40, 30, 0, 1, -1)], aclflow.DETECTION)

    def preview(frames):
        return Preview(0, picture=n.draw_boxes(frames, n.map(lambda _: box, frames), thickness=6))

    with fed(counting, preview) as (run, step):

        def drawn():
            return sum(stage.frames for name, stage in run.stats().stages.items() if "draw" in name)

        for _ in range(5):
            assert list(step()) == ["lit"]
        for path in ("/", "/state", "/metrics", "/healthz"):
            assert ask(run.preview_url, path)[0] == 200
        assert (drawn(), encoded) == (1, [])  # the first frame, which compiles it

        [first] = pictures(run)
        assert pictures(run) == [first] and pictures(run, {"cam": first["serial"]}) == []
        assert encoded == [1]
        for _ in range(3):
            step(255 - ORANGE)
        picture = shown(run)
        assert drawn() == 2
    assert abs(picture[24, 28] - (255 - ORANGE[0, 0])).max() < 12
    assert picture[10, 28, 1] > 200 and picture[10, 28, 2] < 100


def test_a_preview_changes_no_result_and_no_stage():
    graph = Graph(**pipelines.motion(n.pattern(width=160, height=96, count=6), min_area=10))
    seen = []
    for preview in (None, 0):
        with graph.run("cpu", preview=preview) as run:
            seen.append([[each[name].tobytes() for name in each] for each in run] + [run.plan()])
        assert (run.preview_url is None) == (preview is None)
    assert seen[0] == seen[1]


def test_params_are_set_by_name_for_all_or_for_one_source():
    with fed(counting) as (run, step):
        assert step()["lit"] == 48 * 64
        status, params, _ = ask(run.preview_url, "/params", {"level": 200})
        assert (status, [(each["name"], each["value"]) for each in params]) == (200, [("level", 200)])
        assert step()["lit"] == 0
        assert ask(run.preview_url, "/params?source=cam", {"level": 7})[1][0]["value"] == 7
        assert ask(run.preview_url, "/params")[1][0]["value"] == 200
        for path, body, status, words in [
            ("/params", {"level": 250, "other": 1}, 400, "no Param is named 'other'; use level"),
            ("/params", {"level": "high"}, 400, "not 'high'"),
            ("/params", {"level": [1, 2]}, 400, "holds one number"),
            ("/params", b'{"level": NaN}', 400, "not nan"),
            ("/params", b"[" * 60_000, 400, "JSON object"),
            ("/params", b" " * 70_000, 413, "65,536 bytes"),
            ("/params?source=gate", {"level": 250}, 400, "no source is named 'gate'"),
            ("/pictures", {"seen": {}, "width": 1 << 20}, 400, "use 16 to 1920"),
            ("/pictures", {"seen": dict.fromkeys(map(str, range(65))), "width": 64}, 400, "up to 64"),
        ]:
            answer = ask(run.preview_url, path, body)
            assert answer[0] == status and words in answer[1]["error"]
        assert step()["lit"] == 48 * 64


def test_other_sites_can_change_and_read_nothing():
    with fed(counting) as (run, step):
        url, port = run.preview_url, urlsplit(run.preview_url).port
        for headers in [
            {"origin": "http://other.example"},
            {"origin": "null"},
            {"origin": f"http://127.0.0.1:{port + 1}"},
            {"host": f"other.example:{port}", "origin": f"http://other.example:{port}"},
            {"host": "127.0.0.1.other.example"},
            {"host": "["},
        ]:
            assert ask(url, "/params", {"level": 255}, **headers)[0] == 403
            assert ask(url, "/state", **headers)[0] == 403
        assert ask(url, "/params", {"level": 255}, content_type="text/plain")[0] == 415
        assert step()["lit"]
        assert ask(url, "/params", {"level": 255}, host="localhost:9", origin="http://localhost:9")[0] == 200
        policy = ask(url, "/")[2]["content-security-policy"]
        assert (
            "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy
        )


def test_beyond_loopback_needs_a_token():
    with pytest.raises(GraphError, match="needs a token"):
        preview_of("0.0.0.0:8000", None)
    with pytest.raises(GraphError, match="8 or more") as refused:
        Preview(0, token="short")
    assert "short" not in str(refused.value) and TOKEN not in repr(Preview(0, host="::", token=TOKEN))
    with fed(counting, lambda _: Preview(0, token=TOKEN)) as (run, _):
        url = run.preview_url
        for path in ("/", "/state", "/metrics", "/params", "/?token=wrong", "/?token=%ff"):
            assert ask(url, path, cookie="a=b")[0] == 401
        assert ask(url, "/healthz")[0] == 200
        assert ask(url, "/metrics", authorization=f"Bearer {TOKEN}", host="cameras.example")[0] == 200
        cookie = ask(url, f"/?token={quote(TOKEN)}")[2]["set-cookie"].partition(";")[0]
        assert ask(url, "/params", {"level": 1}, cookie=cookie)[0] == 200
        assert ask(url, "/params", {"level": 1}, cookie=cookie, origin="http://other.example")[0] == 403


def test_the_access_rules_cover_every_route(monkeypatch):
    routes, starlette = [], server.Starlette
    monkeypatch.setattr(
        server, "Starlette", lambda **given: routes.extend(given["routes"]) or starlette(**given)
    )
    with fed(counting, lambda _: Preview(0, token=TOKEN)) as (run, _):
        url, bearer, open_paths = run.preview_url, f"Bearer {TOKEN}", []
        assert "token" in ask(url, "/")[1] and {"/save", "/events/{id}/clip"} <= {
            each.path for each in routes
        }
        for route in routes:
            path, body = route.path.format(id="1"), {} if "POST" in route.methods else None
            if ask(url, path, body)[0] != 401:
                open_paths.append(path)
            assert ask(url, path, body, authorization=bearer)[0] != 401
            assert ask(url, path, body, authorization=bearer, origin="http://other.example")[0] == 403
        assert sorted(open_paths) == ["/healthz", "/icon.svg", "/page.css", "/sign-in.js"]
        for path in ("/save", "/discard", "/share"):
            assert ask(url, path, {}, authorization=bearer, content_type="text/plain")[0] == 415
        assert "--config" in ask(url, "/save", {}, authorization=bearer)[1]["error"]


def test_a_cameras_own_values_are_listed_without_its_password():
    frames = n.merge({f"rtsp://admin:hunter2@{name}/1": n.frames([ORANGE] * 99) for name in ("gate", "yard")})
    with counting(frames).run("cpu", preview=0) as run:
        next(run)
        gate, url = "rtsp://admin:***@gate/1", run.preview_url
        ask(url, f"/params?source={quote(gate)}", {"level": 7})
        assert ask(url, "/params?own=keep", {"level": 8})[1][0]["differing"] == [gate]
        assert "hunter" not in str(ask(url, "/state")[1])
        assert ask(url, "/params", {"level": 9})[1][0]["differing"] == []


def test_metrics_and_health_follow_the_run_and_hide_passwords():
    def broken():
        raise OSError("lost rtsp://admin:hunter2@yard/1")
        yield

    names = ["rtsp://admin:hunter2@gate/1", "rtsp://admin:hunter3@gate/1", 'a "b"\n\udc80']
    frames = n.merge({name: n.frames([ORANGE] * count) for count, name in enumerate(names, 1)})
    with counting(frames).run("cpu", preview=0) as run:
        for _ in range(6):
            next(run)
        text, state = (ask(run.preview_url, path)[1] for path in ("/metrics", "/state"))
        found = pictures(run, {each["name"]: None for each in state["sources"]})
    assert "hunter" not in f"{text}{state}{found}" and len(found) == 3
    samples = [each for family in text_string_to_metric_families(text) for each in family.samples]
    assert all(each.name.startswith("aclflow_") for each in samples)
    assert [each.value for each in samples if each.name == "aclflow_frames_total"] == [6]
    assert {
        each.labels["source"]: each.value for each in samples if each.name == "aclflow_source_frames_total"
    } == {
        "rtsp://admin:***@gate/1": 1,
        "rtsp://admin:***@gate/1#2": 2,
        r'a "b"\n\udc80': 3,
    }

    with counting(n.frames(broken())).run("cpu", preview=0) as run:
        with pytest.raises(aclflow.SourceError):
            run.wait()
        status, body, _ = ask(run.preview_url, "/healthz")
        assert (status, body["status"], body["sources"]) == (503, "down", {"failed": 1})
        assert "hunter" not in str(ask(run.preview_url, "/state")[1])


def test_stuck_viewers_hold_up_neither_the_graph_nor_its_end():
    def held():
        return len(list(Path("/proc/self/fd").iterdir())), set(threading.enumerate())

    before = held()
    with fed(lambda s: Graph(video=s)) as (run, step):
        address = "127.0.0.1", urlsplit(run.preview_url).port
        viewers = [socket.create_connection(address) for _ in range(3)]
        start = b"POST /pictures HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        whole = start + b'Content-Length: 37\r\n\r\n{"seen": {"cam": null}, "width": 640}'
        busy = noise((360, 640, 3))
        step(busy)
        for viewer, sent in zip(viewers, [whole * 50, whole[:-9], start], strict=True):
            viewer.sendall(sent)
        assert [step(busy).index for _ in range(20)] == list(range(1, 21))
        assert ask(run.preview_url, "/healthz")[0] == 200
    for viewer in viewers:
        viewer.close()
    after = held()
    assert after[0] <= before[0] and after[1] <= before[1]
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(address)


def test_malformed_requests_do_not_end_the_page():
    upgrade = b"GET / HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade\r\nUpgrade: h2c\r\nHTTP2-Settings: x"
    with fed(counting) as (run, _):
        for request in (b"\0\xff", b"GET / HTTP/1.0", upgrade):
            with socket.create_connection(("127.0.0.1", urlsplit(run.preview_url).port), 60) as client:
                client.sendall(request + b"\r\n\r\n")
                while client.recv(4096):
                    pass
            assert ask(run.preview_url, "/healthz")[0] == 200


def test_a_port_that_is_taken_or_wrong_is_a_clear_error(tmp_path):
    graph = Graph(n.write_jsonl(tmp_path / "a.jsonl", {"time": n.time(n.pattern(count=1))}))
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        with pytest.raises(SinkError, match=f"port {port} of 127.0.0.1: address already in use"):
            graph.run("cpu", preview=port).__enter__()
    with pytest.raises(aclflow.DeviceError):
        graph.run("cl:99", preview=port).__enter__()
    assert not list(tmp_path.iterdir())
    with graph.run("cpu", preview=port) as run:
        assert run.preview_url == f"http://127.0.0.1:{port}/"
    for wrong in (-1, 65536, True, "80", 1.5):
        with pytest.raises(GraphError, match="use a port"):
            graph.run(preview=wrong)


def test_submitted_frames_are_shown_under_asyncio():
    async def main():
        async with counting(n.input("image")).run("cpu", preview=0) as run:
            source = (await run.submit(image=ORANGE)).source
            return shown(run, seen={source: None})

    assert abs(asyncio.run(main()) - ORANGE).max() <= 4


def test_only_arguments_that_say_so_become_params():
    own = Param(3)

    def pipeline(frames, a: float | Param = 1, b=2, c=own, d: "Param | None" = None):
        pass

    arguments = with_params(pipeline, {"a": 5, "b": 6, "c": 7})
    assert repr(arguments) == "{'a': Param(5, name='a'), 'b': 6, 'c': Param(7, name='c')}"


def test_the_command_serves_the_generated_scene_until_it_is_stopped():
    words = [
        sys.executable,
        "-m",
        "aclflow",
        "run",
        "motion",
        "--device=cpu",
        "--preview=0",
        "--set=min_area=90",
    ]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as command:
        try:
            url, deadline = command.stderr.readline().split()[-1], time.monotonic() + 60
            while not (state := ask(url, "/state")[1])["frames"] and time.monotonic() < deadline:
                time.sleep(0.05)
            assert {each["name"]: each["value"] for each in state["params"]} == {
                "threshold": 25,
                "min_area": 90,
            }
            assert state["sources"][0]["expected"] is None and "draw_boxes" in state["drawing"]
            assert ask(url, "/pictures", {"seen": {"pattern": None}, "width": 320})[1]
        finally:
            command.terminate()
        assert command.stderr.read() == ""
