"""What the live page says about a run, in a browser."""

import threading
from dataclasses import replace
from urllib.parse import quote, unquote, urlsplit

import pytest

from aclflow import Graph, Param, Preview
from aclflow import nodes as n
from aclflow.observe import plan_svg
from aclflow.observe.page import health, view
from aclflow.runtime.local import LocalExecutor
from aclflow.system.workers import Workers
from tests.support.browser import ask
from tests.support.cameras import wait_until
from tests.support.visitor import DESKTOP, PHONE, Camera, watched

RING = plan_svg._ALARM
MARKUP = '<img src=x onerror="document.title=1">&amp;'


def shown(frames):
    return Graph(video=n.threshold(frames, Param(100, name="<b>level</b>")))


def test_names_stay_text_and_every_camera_is_shown(visitor):
    names = [
        MARKUP,
        "rtsp://admin:hunter2@gate/1",
        "__proto__",
        *"abcdef",
    ]  # more than a browser's connections
    with watched(shown, {name: Camera(period=0.3) for name in names}) as run:
        visitor.open(run.preview_url)
        visitor.until(lambda: [each["shade"] for each in visitor.tiles().values()] == [255] * len(names))
        assert {MARKUP, "gate/1", "__proto__"} <= visitor.tiles().keys()
        assert visitor.browser.title.startswith("aclflow") and "hunter2" not in visitor.browser.page_source
        assert visitor.text(".control .name") == "<b>level</b>"
        visitor.sees("#stages", "threshold")
        visitor.sees("#devices", "cpu")
        visitor.until(
            lambda: visitor.each("#drawing", "it.naturalWidth > 0 && it.src.includes('threshold')")[0]
        )
        run.remove_source("a")
        visitor.until(lambda: "a" not in visitor.tiles())
        asked = visitor.browser.execute_script(
            "return performance.getEntriesByType('resource').map((it) => it.name)"
        )
        assert asked and all(url.startswith(run.preview_url) for url in asked)


def test_a_stage_that_hangs_is_named_and_its_camera_is_not_green(visitor, monkeypatch):
    go_on = threading.Event()
    go_on.set()

    def find_faces(picture):
        go_on.wait()
        return picture

    def drawing():
        return unquote(visitor.each("#drawing", "it.src")[0])

    with watched(lambda frames: Graph(video=n.map(find_faces, frames)), {"gate": Camera()}) as run:
        try:
            visitor.open(run.preview_url)
            visitor.until(
                lambda: (
                    visitor.text("#link") == "live" and "find_faces" in drawing() and RING not in drawing()
                )
            )
            monkeypatch.setattr(health, "STUCK_SECONDS", 1e9)
            go_on.clear()
            visitor.until(lambda: visitor.states() == {"gate": "slow"})
            visitor.sees("#trouble", "find_faces")
            visitor.sees("#stages", "100%")
            visitor.until(lambda: RING in drawing())
            visitor.sees("#stages", "one call has run for")
            visitor.sees(".camera", "find_faces")
            assert ask(run.preview_url, "/healthz")[0] == 200
            monkeypatch.setattr(health, "STUCK_SECONDS", 1)
            visitor.until(lambda: visitor.states() == {"gate": "stuck"})
            assert ask(run.preview_url, "/healthz")[0] == 503
        finally:
            go_on.set()


def test_it_says_compiling_while_the_first_frame_waits(visitor, monkeypatch):
    go_on, submit = threading.Event(), Workers.submit

    def slowly(workers, function, *args):
        waits = "compiler" in workers._name and not isinstance(
            getattr(function, "__self__", 0), LocalExecutor
        )
        return submit(workers, lambda: (waits and go_on.wait(), function(*args))[1])

    monkeypatch.setattr(Workers, "submit", slowly)
    with watched(shown, {"gate": Camera()}) as run:
        try:
            visitor.open(run.preview_url)
            visitor.until(
                lambda: visitor.text("#link") == "compiling" and visitor.states() == {"gate": "compiling"}
            )
            visitor.sees("#stages", "compiling")
            assert ask(run.preview_url, "/healthz")[0] == 200
        finally:
            go_on.set()
        visitor.until(lambda: visitor.states() == {"gate": "running"})


def test_a_camera_that_died_unwatched_shows_its_last_picture_and_since_when(visitor):
    cameras = {"gate": Camera(40), "yard": Camera(), "door": Camera()}

    def preview(frames):
        return Graph(video=frames, level=n.map(lambda picture: seen.add(picture[0, 0]), frames))

    seen = set()
    with watched(preview, cameras) as run:
        wait_until(lambda: 40 in seen and all(each.frames > 5 for each in run.stats().sources.values()))
        cameras["gate"].shade = 200
        wait_until(lambda: 200 in seen)
        cameras["gate"].error, cameras["yard"].is_paused = OSError("the cable is cut"), True
        wait_until(lambda: run.stats().sources["gate"].state == "failed")
        visitor.open(run.preview_url)
        visitor.until(lambda: visitor.states() == {"gate": "failed", "yard": "silent", "door": "running"})
        visitor.sees(".camera[data-name=gate]", "last picture")
        assert abs(visitor.tiles()["gate"]["shade"] - 200) < 4
        visitor.sees(".camera[data-name=gate]", "Down since")
        visitor.sees(".camera[data-name=gate]", "the cable is cut")
        visitor.sees(".camera[data-name=yard]", "0.0 frames/s")


def test_a_run_that_is_down_or_frozen_has_no_figures_and_a_restart_is_announced(visitor, monkeypatch):
    def is_unknown():
        return visitor.text("#link") == "no answer" and set(visitor.states().values()) == {"unknown"}

    go_on, stats = threading.Event(), LocalExecutor.stats
    go_on.set()
    monkeypatch.setattr(LocalExecutor, "stats", lambda self: go_on.wait() and stats(self))
    with watched(shown, {"gate": Camera(), "yard": Camera()}) as run:
        visitor.open(url := run.preview_url)
        visitor.sees("#cameras", "frames/s")
        go_on.clear()
        try:
            visitor.until(is_unknown)
        finally:
            go_on.set()
        visitor.sees("#cameras", "frames/s")
        assert visitor.text("#restart") == ""
    visitor.until(is_unknown)
    assert "frames/s" not in visitor.text("#cameras") and set(visitor.each("dd", "it.textContent")) == {
        "\N{EN DASH}"
    }
    with watched(shown, {"gate": Camera(), "yard": Camera()}, urlsplit(url).port):
        visitor.sees("#restart", "This is a new run")
        visitor.until(lambda: set(visitor.states().values()) == {"running"})


@pytest.mark.parametrize("size", [DESKTOP, PHONE])
def test_among_64_cameras_those_in_trouble_come_first_under_the_part_of_the_name_that_differs(visitor, size):
    cameras = {f"rtsp://admin:x@10.0.0.{k}:554/Streaming/Channels/101": Camera(period=1) for k in range(64)}
    list(cameras.values())[50].error = OSError("no route")
    with watched(shown, cameras) as run:
        visitor.open(run.preview_url, size)
        visitor.until(lambda: next(iter(visitor.states().items()), None) == ("10.0.0.50:554", "failed"))
        assert len(visitor.tiles()) == 64
        assert not any(visitor.each(".camera .name", "it.scrollWidth > it.clientWidth"))
        assert visitor.each("html", "it.scrollWidth <= it.clientWidth") == [True]


def test_a_token_can_be_typed_or_pasted_into_the_address(visitor):
    token = " a+b/c==&%41 d"
    with watched(shown, {"gate": Camera(), "yard": Camera()}, Preview(0, token=token)) as run:
        visitor.open(f"{run.preview_url}#camera=yard")
        visitor.type("#token", "not this one\n")
        visitor.sees(".problem", "not the right one")
        visitor.type("#token", token, "\n")
        visitor.until(lambda: list(visitor.tiles()) == ["yard"])
    token = "Zm9v+YmFy/IGJheg=="
    for written in (token, quote(token, safe="")):
        with watched(shown, {"gate": Camera()}, Preview(0, token=token)) as run:
            visitor.open(f"{run.preview_url}?token={written}")
            visitor.until(lambda: list(visitor.tiles()) == ["gate"])
            assert visitor.browser.current_url == run.preview_url


def test_only_some_of_many_waiting_files_get_tiles_but_each_is_counted_and_can_be_opened(
    visitor, monkeypatch
):
    def with_files(self):
        found = stats(self)
        gate = found.sources["gate"]
        waiting = {f"next {k}": replace(gate, state="waiting", live=False) for k in range(5)}
        ended = {f"done {k}": replace(gate, state="ended", live=False, since=-k) for k in range(4)}
        return replace(found, sources={"gate": replace(gate, state="failed")} | waiting | ended)

    stats = LocalExecutor.stats
    monkeypatch.setattr(view, "_MOST_IDLE", 2)
    with watched(shown, {"gate": Camera()}) as run:
        wait_until(lambda: run.stats().frames)
        monkeypatch.setattr(LocalExecutor, "stats", with_files)
        visitor.open(run.preview_url)
        visitor.sees("#tally", "1 failed, 5 waiting, 4 ended (5 shown)")
        assert list(visitor.tiles()) == ["gate", "next 0", "next 1", "done 0", "done 1"]
        visitor.open(f"{run.preview_url}#camera=next+4")
        visitor.until(lambda: visitor.states() == {"next 4": "waiting"})
