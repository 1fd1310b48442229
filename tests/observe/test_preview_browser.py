"""The live page in headless Chromium. A browser is slow to start, so one visit covers it all."""

import io
import threading
from urllib.parse import quote

import numpy as np
from PIL import Image
from selenium.webdriver import Keys
from selenium.webdriver.support.wait import WebDriverWait

from aclflow import Graph, Param, Preview
from aclflow import nodes as n
from tests.support.browser import chromium

MARKUP = '<img src=x onerror="document.title=1">&amp;'
TOKEN = "a token & more"
CAMERAS = 12  # twice the connections that a browser opens to one host


def test_a_visit():
    done = threading.Event()

    def camera():
        while True:
            yield np.full((36, 64), 120, np.uint8)
            if done.wait(0.3):
                return

    names = [MARKUP, "rtsp://admin:hunter2@gate/1", "__proto__", *map(str, range(CAMERAS - 3))]
    frames = n.merge({name: n.frames(camera(), live=True) for name in names})
    graph = Graph(
        video=n.threshold(frames, Param(100, name="<b>level</b>")), few=n.every(frames, Param(2, name="k"))
    )
    with chromium() as browser, graph.run("cpu", preview=Preview(0, token=TOKEN)) as run:
        drain = threading.Thread(target=run.wait)
        drain.start()
        try:
            visit(browser, run)
        finally:
            done.set()
            drain.join()


def visit(browser, run):
    def until(condition):
        WebDriverWait(browser, 60, 0.2).until(lambda _: condition())

    def find(selector):
        return browser.find_element("css selector", selector)

    def each(selector, expression):
        script = f"return [...document.querySelectorAll(arguments[0])].map((it) => {expression})"
        return browser.execute_script(script, selector)

    def brightness():
        """Of each camera's picture as the browser has decoded it, by name."""
        sample = """{
            const context = new OffscreenCanvas(1, 1).getContext("2d"), picture = it.querySelector("img");
            if (picture.naturalWidth) context.drawImage(picture, 0, 0);
            const [red, , , alpha] = context.getImageData(0, 0, 1, 1).data;
            return [it.querySelector(".name").textContent, alpha ? red : -1];
        }"""
        return dict(each(".camera", sample))

    browser.get(f"{run.preview_url}?token={quote(TOKEN)}")
    until(lambda: list(brightness().values()) == [255] * CAMERAS)  # the window has all of them in view
    assert {MARKUP, "rtsp://admin:***@gate/1", "__proto__"} <= brightness().keys()
    assert (browser.title, browser.current_url) == ("aclflow", run.preview_url)
    assert "hunter2" not in browser.page_source
    assert each(".control .name", "it.textContent") == ["<b>level</b>", "k"]
    assert all("frames/s" in text and "dropped" in text for text in each(".counts", "it.textContent"))
    assert "threshold" in find("#stages").text and "cpu" in find("#devices").text and find("#bottleneck").text
    assert each("#drawing", "it.naturalWidth > 0 && it.src.includes('threshold')") == [True]
    screen = Image.open(io.BytesIO(find(".screen").screenshot_as_png)).convert("L")
    assert screen.getpixel((screen.width // 4, screen.height // 4)) == 255

    find(".slider").send_keys(Keys.END)
    until(lambda: set(brightness().values()) == {0})

    chosen = find(".camera .name").get_attribute("textContent")
    find(".screen").click()
    until(lambda: chosen in find("#scope").get_attribute("textContent"))
    find(".exact").send_keys(Keys.CONTROL, "a", Keys.NULL, "50", Keys.ENTER)
    until(lambda: brightness()[chosen] == 255)
    assert [
        run._executor.controls(source)[0].value > 120 for source in (None, next(iter(run.stats().sources)))
    ] == [
        True,
        False,
    ]
    find(".screen").click()

    run.remove_source("0")
    until(lambda: len(brightness()) == CAMERAS - 1)
    assert browser.get_log("browser") == []
    asked = browser.execute_script("return performance.getEntriesByType('resource').map((it) => it.name)")
    assert asked and all(url.startswith(run.preview_url) for url in asked)

    find("[name=k]").send_keys(Keys.CONTROL, "a", Keys.NULL, "0", Keys.ENTER)
    until(
        lambda: (
            "use a number of at least 1" in find("#controls").text and each("[name=k]", "it.value") == ["2"]
        )
    )
