"""A short, seeded pass of each target in `fuzz/`, without Atheris."""

from random import Random

import pytest

from tests.importer.test_onnx_cases import cases  # noqa: F401
from tests.support.fuzz import onnx as fuzz_onnx
from tests.support.fuzz import recording as fuzz_recording
from tests.support.fuzz import wire as fuzz_wire


def accepted(target, seeds, count):
    """The share of `count` damaged seeds that it takes."""
    taken = 0
    for number in range(count):
        random = Random(number)
        data = bytearray(target.mutated(random.choice(seeds), random))
        if data and number % 4 == 0:
            data[random.randrange(len(data))] = random.randrange(256)
        taken += target.takes(bytes(data))
    return taken / count


@pytest.mark.parametrize("target", [fuzz_wire, fuzz_recording], ids=["wire", "recording"])
def test_damaged_messages_are_read_or_refused(target):
    assert 0.05 < accepted(target, target.seeds(), 1500) < 0.95


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_damaged_models_run_or_are_refused(cases):  # noqa: F811
    assert 0.1 < accepted(fuzz_onnx, fuzz_onnx.seeds(cases), 200) < 0.9
