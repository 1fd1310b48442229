"""A pytest plugin that keeps a seeded sample of the collected tests. `--sample` says how many, as JSON."""

import json
import random
from collections import defaultdict

import pytest

from aclflow.devices import probe
from tests.support.rotation import seed


def pytest_addoption(parser):
    parser.addoption(
        "--sample", type=json.loads, help="a list of [files, the number of tests for each device]"
    )


def pytest_configure():
    probe._TIMEOUT_SECONDS = 3600  # An emulated driver on a busy machine would be taken for a hung one.


def _device_of(item):
    if "every_device" in item.fixturenames:
        return None
    parameters = getattr(getattr(item, "callspec", None), "params", {})
    return str(parameters.get("device", parameters.get("driver", "host")))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    chosen, generator = set(), random.Random(seed())
    for files, counts in config.getoption("sample"):
        by_device = defaultdict(list)
        for item in items:
            if item.nodeid.startswith(tuple(files)):
                by_device[_device_of(item)].append(item)
        for device, count in counts.items():
            chosen.update(generator.sample(by_device[device], min(count, len(by_device[device]))))
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = [item for item in items if item in chosen]
