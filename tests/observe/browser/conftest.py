"""One headless Chromium for each file of tests, since it is slow to start."""

import pytest

from tests.support.browser import chromium
from tests.support.visitor import Visitor


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def visitor(browser):
    yield (visitor := Visitor(browser))
    faults = visitor.faults()
    browser.get("about:blank")
    assert faults == []
