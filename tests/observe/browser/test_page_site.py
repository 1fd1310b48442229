"""Setting a site up from the live page, in a browser: lines and zones, saving, events and recordings."""

import threading
import tomllib
from contextlib import contextmanager

import av
import numpy as np
import pytest
from selenium.webdriver import Keys

from aclflow import Graph, Param
from aclflow import nodes as n
from aclflow.config.applying import RunningSite
from aclflow.config.loading import SiteFile
from aclflow.config.site import Site
from tests.support.browser import ask
from tests.support.footage import add_video
from tests.support.visitor import DESKTOP, PHONE, Camera, watched

SITE = """# The shop.
pipeline = "count"
run = { device = "cpu", preview = 0 }

[params]
model = "motion"  # no detector
min_area = 50

[cameras.gate]
url = "walk.mp4"
pace = true
reconnect = true

[cameras.yard]  # behind the shop
url = "walk.mp4"
pace = true
reconnect = true
lines.path = [[0.5, 0.0], [0.5, 0.1]]
"""
OUTPUTS = """
[segments]
path = "recordings/{source}/{time}.mp4"

[clips]
path = "clips/{source}/{time}.mp4"
before = 0.5
after = 0.5

[events]
snapshots = "snapshots/{source}/{time}.jpg"
quiet = 0.5
"""


def film_a_walk(path):
    """A bright square crosses from left to right, in the lower half of a 4:3 picture."""
    with av.open(str(path), "w") as container:
        stream = add_video(container, (96, 128), rate=10)
        for step in range(30):
            image = np.full((96, 128, 3), 60, np.uint8)
            if 5 <= step < 25:
                image[50:75, 5 * step - 20 : 5 * step] = 255
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        container.mux(stream.encode())


@contextmanager
def running(folder, text):
    film_a_walk(folder / "walk.mp4")
    (file := folder / "site.toml").write_text(text)
    site = Site(SiteFile(file))
    with site.run() as run:
        RunningSite(site, run)
        reader = threading.Thread(target=run.wait)
        reader.start()
        try:
            yield run, file
        finally:
            run.stop()
            reader.join()


def value_of(run, name, source="gate"):
    return next(each.value for each in run._executor.controls(source) if each.name == name)


def near(points, wanted, tolerance=0.01):
    return np.shape(points) == np.shape(wanted) and np.allclose(points, wanted, atol=tolerance)


@pytest.mark.parametrize("size", [DESKTOP, PHONE], ids=["mouse", "touch"])
def test_lines_and_zones_are_drawn_edited_counted_and_saved(visitor, tmp_path, size):
    with running(tmp_path, SITE) as (run, file):

        def has(name, key, points):
            visitor.until(lambda: near(value_of(run, name)[key], points))

        visitor.open(run.preview_url, size)
        visitor.open_camera("gate")
        visitor.click("#shape-adders > :nth-child(1) .add")
        visitor.stroke((0.3, 0.95), (0.3, 0.5), (0.3, 0.2))
        has("lines", "line 1", [(0.3, 0.95), (0.3, 0.2)])
        visitor.stroke((0.3, 0.5), (0.4, 0.5), (0.5, 0.5))
        visitor.stroke((0.5, 0.2), (0.5, 0.15), (0.5, 0.1))
        visitor.type(".shape input", 'a "door".1', Keys.ENTER)
        has("lines", 'a "door".1', [(0.5, 0.95), (0.5, 0.1)])
        visitor.until(lambda: visitor.text(".shape .count")[0] in "123456789")

        visitor.click("#shape-adders > :nth-child(2) .add")
        corners = [(0.1, 0.3), (0.9, 0.3), (0.9, 0.9)]
        for corner in [*corners, corners[0]]:
            visitor.stroke(corner)
        has("zones", "zone 1", corners)
        visitor.stroke((0.5, 0.6), (0.3, 0.8), (0.1, 0.9))  # The middle of a side becomes a corner.
        has("zones", "zone 1", square := [*corners, (0.1, 0.9)])
        visitor.sees(".shape .count", "1 inside")
        visitor.click("#remove-corner")
        has("zones", "zone 1", corners)
        visitor.click("#undo")
        has("zones", "zone 1", square)

        visitor.type("[name=min_hits]", "3", Keys.ENTER)
        visitor.sees("#saving", "3 unsaved changes")
        assert file.read_text() == SITE and list(value_of(run, "lines", "yard")) == ["path"]
        visitor.click("#save")
        visitor.sees("#lasting", "saved in site.toml")
        assert visitor.text("#saving, .unsaved") == ""
        saved, before = tomllib.loads(text := file.read_text()), tomllib.loads(SITE)
        gate = saved["cameras"]["gate"]
        assert near(gate.pop("zones")["zone 1"], square) and gate.pop("lines") == value_of(run, "lines")
        assert gate.pop("params") == {"min_hits": 3} and saved == before
        assert all(line in text for line in SITE.splitlines())

        visitor.click(".shape[data-kind=zone] .delete")
        visitor.sees("#saving", "1 unsaved change")
        assert value_of(run, "zones") == {}
        visitor.click("#discard")
        visitor.browser.switch_to.alert.accept()
        has("zones", "zone 1", square)


def test_a_save_that_fails_says_why_and_stays_unsaved(visitor, tmp_path):
    with running(tmp_path, SITE) as (run, file):
        visitor.open(run.preview_url)
        visitor.type("[name=min_hits]", "3", Keys.ENTER)
        visitor.sees("#saving", "min_hits for all cameras")
        file.write_text(broken := SITE + "[cameras")
        visitor.click("#save")
        visitor.sees("#saving .problem", "Not saved")
        assert file.read_text() == broken and "1 unsaved change" in visitor.text("#saving")


def test_events_show_their_snapshots_and_play_their_clips(visitor, tmp_path):
    with running(tmp_path, SITE.replace("[0.5, 0.1]", "[0.5, 1]") + OUTPUTS) as (run, _):
        visitor.open(run.preview_url)
        visitor.until(lambda: visitor.each(".recording", "it.textContent") == ["recording"] * 2)
        visitor.sees("#disks", " free")
        visitor.until(lambda: len(visitor.each(".event", "0")) > 1)  # The first one's clip is finished.
        visitor.each(".event:last-child", "it.scrollIntoView()")
        visitor.until(lambda: visitor.each(".event:last-child img", "it.naturalWidth")[0])
        assert "yard" in visitor.text(".event:last-child") and "path" in visitor.text(".event:last-child")
        visitor.click(".event:last-child")
        visitor.until(lambda: visitor.each("video", "it.videoWidth === 128 && it.currentTime > 0.2")[0])
        visitor.click("#close")
        min(tmp_path.glob("clips/yard/*.mp4")).unlink()
        visitor.browser.refresh()  # The browser would play it from memory.
        visitor.click(".event:last-child")
        visitor.sees("#player .problem", "deleted")
        visitor.click("#close")
        visitor.open_camera("gate")
        visitor.sees("#events", "none yet")


def test_a_polygon_in_pixels_is_edited_in_pixels(visitor):
    region = Param([(8, 9), (56, 9), (32, 27)], name="region")

    def build(frames):
        return Graph(video=frames, boxes=n.filter_boxes(n.blobs(n.threshold(frames, 9)), inside=region))

    with watched(build, {"gate": Camera()}) as run:
        visitor.open(run.preview_url)
        visitor.stroke((0.5, 0.4))
        visitor.stroke((0.5, 0.75), (0.3, 0.8), (0.25, 1))
        visitor.until(lambda: near(value_of(run, "region"), [[(8, 9), (56, 9), (16, 36)]], 0.3))


def test_undo_leaves_alone_what_another_viewer_has_drawn_since(visitor, tmp_path):
    with running(tmp_path, SITE) as (run, _):
        visitor.open(f"{run.preview_url}#camera=yard")
        visitor.click(".shape .reverse")
        visitor.until(lambda: value_of(run, "lines", "yard") == {"path": [[0.5, 0.1], [0.5, 0]]})
        visitor.find("#undo")
        lines = value_of(run, "lines", "yard") | {"theirs": [[0, 0], [1, 1]]}
        assert ask(run.preview_url, "/params?source=yard", {"lines": lines})[0] == 200
        visitor.until(lambda: visitor.each(".shape input", "it.value") == ["path", "theirs"])
        assert visitor.text("#undo") == ""


def test_no_event_is_going_on_once_the_run_has_ended(visitor):
    def build(frames):
        return Graph(video=frames, events=n.events(n.map(lambda _: True, frames), quiet=3600))

    with watched(build, {"gate": Camera()}) as run:
        visitor.open(run.preview_url)
        visitor.sees(".event", "going on")
    visitor.sees("#link", "no answer")
    assert "gate" in visitor.text(".event") and "going on" not in visitor.text(".event")
