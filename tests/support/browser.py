"""Headless Chromium, and plain requests to a page."""

import http.client
import json
import os
import shutil
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

from tests.support.environment import missing

_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --disable-dev-shm-usage --window-size=1400,1400"
)


@contextmanager
def chromium(*flags):
    from selenium import webdriver

    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        missing("there is no browser; apt install chromium chromium-driver")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    for flag in [*_FLAGS.split(), *flags, *["--no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


def ask(url, path, body=None, **headers):
    """The status, the body (decoded if it is JSON) and the headers."""
    with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)) as connection:
        given = {"content-type": "application/json"} | {k.replace("_", "-"): v for k, v in headers.items()}
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        connection.request("GET" if body is None else "POST", path, data, given)
        response = connection.getresponse()
        content = response.read()
    is_json = response.headers["content-type"] == "application/json"
    return response.status, json.loads(content) if is_json else content.decode(), response.headers
