"""Devices and data. Outside CI, what is missing is skipped with a reason; in CI it is a failure."""

import os
import signal
import threading
from collections import defaultdict
from functools import partial
from pathlib import Path

import cv2
import pytest
from hypothesis import HealthCheck, Phase, settings

from tests.support import rotation
from tests.support.environment import KINDS, ROOT, missing, require
from tests.support.twins import twin

pytest_plugins = ["tests.support.poison"]

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    suppress_health_check=HealthCheck,
    phases=[Phase.generate],
)
settings.load_profile("quick")

# With more threads, OpenCV's HOG detector can pair its boxes with the wrong scores.
cv2.setNumThreads(1)

# A shell starts background jobs with Ctrl-C ignored, which the processes that tests interrupt would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Tests start helper scripts, which import from `tests.support`.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
os.environ["ACLFLOW_TUNING_FILE"] = str(ROOT / "tests" / "absent.json")  # not the developer's own results


# Compiling is most of the suite's time, so a driver runs one in this many of a test's cases.
# The tests that are marked `rotated` are one set of cases, whatever their devices.
ROTATIONS = {"cl": 2, "gles": 3, "rotated": 3}


def pytest_configure():
    try:
        rotation.seed()  # before xdist starts its workers, which inherit it
    except ValueError as error:
        raise pytest.UsageError(str(error)) from None


def pytest_report_header():
    return f"rotation seed: {rotation.seed()} (repeat this sample with {rotation.VARIABLE}={rotation.seed()})"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks as heavy the cases whose turn it is not. A case on `cpu` compiles nothing, so it always runs."""
    cases = defaultdict(list)
    for item in items:
        parameters = getattr(getattr(item, "callspec", None), "params", {})
        kind = str(parameters.get("device", parameters.get("driver")))
        if item.get_closest_marker("heavy") or kind == "cpu":
            continue
        if item.get_closest_marker("rotated"):
            cases["", "rotated"].append(item)
        elif kind in ROTATIONS:
            cases[item.nodeid.partition("[")[0], kind].append(item)
    for (test, kind), group in cases.items():
        for item in set(group) - set(rotation.share(group, ROTATIONS[kind], test)):
            item.add_marker(pytest.mark.heavy)


@pytest.fixture(params=KINDS, scope="session")
def device(request):
    return require(request.param)


@pytest.fixture(params=KINDS[1:], scope="session")
def driver(request):
    return require(request.param)


@pytest.fixture(scope="session")
def every_device():
    return [require(kind) for kind in KINDS]


@pytest.fixture(scope="session")
def data():
    folder = Path(os.environ.get("ACLFLOW_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        missing(f"there is no test data at {folder}; set ACLFLOW_TEST_DATA")
    return folder


@pytest.fixture
def run_threads():
    """Gives a function that lists, by name, the live threads of this test's runs.

    It leaves out threads of earlier tests, and those of drivers, which last as long as their devices.
    """
    earlier = set(threading.enumerate())

    def names():
        new = (thread.name for thread in threading.enumerate() if thread not in earlier)
        return [name for name in new if name.startswith("aclflow") and not name.startswith("aclflow driver")]

    return names


@pytest.fixture(scope="session")
def copying():
    """Gives the name of a twin of a driver's device that copies, as a discrete GPU does, instead of sharing."""
    return partial(twin, copying=True)
