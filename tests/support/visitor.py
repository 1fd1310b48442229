"""A person at the live page, and cameras for them to look at."""

import itertools
import threading
from contextlib import contextmanager

import numpy as np
from selenium.common.exceptions import ElementClickInterceptedException, StaleElementReferenceException
from selenium.webdriver import Keys
from selenium.webdriver.support.wait import WebDriverWait

from aclflow import nodes as n
from tests.support.cameras import PATIENCE

DESKTOP, PHONE = (1280, 900), (390, 750)
_PASSING = (
    StaleElementReferenceException,
    ElementClickInterceptedException,
    LookupError,
)  # while the page changes
_TILES = """return [...document.querySelectorAll(".camera:not([hidden])")].map((it) => {
    const context = new OffscreenCanvas(1, 1).getContext("2d"), picture = it.querySelector("img");
    if (picture.naturalWidth) context.drawImage(picture, 0, 0);
    const [red, , , alpha] = context.getImageData(0, 0, 1, 1).data;
    const text = (selector) => it.querySelector(selector).textContent;
    return {name: text(".name"), state: text(".state"), text: it.innerText, shade: alpha ? red : null};
})"""


class Visitor:
    def __init__(self, browser):
        self.browser = browser

    def open(self, url, size=DESKTOP):
        self.is_touching = size == PHONE
        metrics = {"width": size[0], "height": size[1], "deviceScaleFactor": 1, "mobile": self.is_touching}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        self.browser.execute_cdp_cmd("Emulation.setTouchEmulationEnabled", {"enabled": self.is_touching})
        self.browser.get(url)

    def until(self, condition):
        """Waits for `condition` to give something true, and returns that."""
        wait = WebDriverWait(self.browser, PATIENCE, 0.1, _PASSING)
        try:
            return wait.until(lambda _: condition())
        except Exception as error:
            error.add_note(self.text("header, #views, #settings, #saving, dialog").replace("\n", " | "))
            raise

    def find(self, selector):
        """Waits for the first element that matches and is displayed."""
        found = lambda: self.browser.find_elements("css selector", selector)  # noqa: E731
        return self.until(lambda: next((each for each in found() if each.is_displayed()), None))

    def click(self, selector):
        def clicks():
            element = self.find(selector)
            self.browser.execute_script("arguments[0].scrollIntoView({block: 'nearest'})", element)
            element.click()
            return True

        self.until(clicks)

    def type(self, selector, *keys):
        self.find(selector).send_keys(Keys.CONTROL, "a", Keys.NULL, *keys)

    def each(self, selector, expression):
        script = f"return [...document.querySelectorAll(arguments[0])].map((it) => {expression})"
        return self.browser.execute_script(script, selector)

    def text(self, selector):
        """The text that can be seen in the elements that match."""
        return "\n".join(self.each(selector, "it.checkVisibility() ? it.innerText : ''")).strip()

    def sees(self, selector, words):
        self.until(lambda: words in self.text(selector))

    def tiles(self):
        """The cameras in the order shown. `shade` is the level of a picture's first pixel."""
        return {each["name"]: each for each in self.browser.execute_script(_TILES)}

    def states(self):
        return {name: each["state"] for name, each in self.tiles().items()}

    def open_camera(self, name):
        self.click(f'[aria-label="Open {name}"]')
        self.sees("#scope", f"only {name}")

    def box(self, selector):
        return self.each(selector, "it.getBoundingClientRect().toJSON()")[0]

    def stroke(self, *points):
        """Presses, moves and lets go on the open camera's picture, with the mouse or a finger. Points are fractions."""
        self.find("#overlay")
        image = ".camera:not([hidden]) img"
        box, [ratio] = self.box(image), self.each(image, "it.naturalWidth / it.naturalHeight")
        width = min(box["width"], box["height"] * ratio)
        centre = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
        places = [
            {"x": centre[0] + (x - 0.5) * width, "y": centre[1] + (y - 0.5) * width / ratio}
            for x, y in points
        ]
        send = self.browser.execute_cdp_cmd
        if self.is_touching:
            for kind, place in zip(["touchStart"] + ["touchMove"] * len(places), places, strict=False):
                send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [place]})
            send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
            return
        kinds = ["mousePressed", *["mouseMoved"] * (len(places) - 1), "mouseReleased"]
        for kind, place in zip(kinds, [*places, places[-1]], strict=True):
            send("Input.dispatchMouseEvent", {"type": kind, "button": "left", "clickCount": 1} | place)

    def faults(self):
        """The errors of scripts and of the content security policy. A refused request is not one."""
        return [each for each in self.browser.get_log("browser") if each["source"] != "network"]


class Camera:
    """A live source of even pictures, which a test can change, pause or break."""

    def __init__(self, shade=120, period=0.1):
        self.shade, self._period, self.error = shade, period, None
        self.is_paused, self._is_over = False, threading.Event()

    def pictures(self):
        for _ in itertools.takewhile(lambda _: not self._is_over.wait(self._period), itertools.count()):
            if self.error:
                raise self.error
            if not self.is_paused:
                yield np.full((36, 64), self.shade, np.uint8)

    def end(self):
        self._is_over.set()


@contextmanager
def watched(build, cameras, preview=0):
    """Runs the graph that `build` makes of the cameras, and takes its results as they come."""
    graph = build(n.merge({name: n.frames(each.pictures(), live=True) for name, each in cameras.items()}))
    with graph.run("cpu", preview=preview) as run:
        reader = threading.Thread(target=_drain, args=(run,))
        reader.start()
        try:
            yield run
        finally:
            for each in cameras.values():
                each.end()
            run.stop()
            reader.join()


def _drain(run):
    try:
        run.wait()
    except Exception as error:
        run.ended_with = error
