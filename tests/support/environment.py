"""Where the project is, and what happens to a test that needs something this machine lacks."""

import os
from pathlib import Path

import pytest

import aclflow

ROOT = Path(__file__).parents[2]
KINDS = ("cpu", "cl", "gles")


def missing(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require(kind):
    if not any(name.partition(":")[0] == kind for name in aclflow.available_devices()):
        missing(f"there is no {kind} device; `aclflow devices` says what to install")
    return kind
