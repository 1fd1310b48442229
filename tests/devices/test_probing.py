"""Which devices are tried, and when."""

import json
from contextlib import suppress

import pytest

from aclflow import DeviceError
from aclflow.devices import caches, catalog, probe, probe_process
from aclflow.devices.backend import RANK_OPENCL_CPU, RANK_OPENCL_GPU
from aclflow.devices.cpu import NumpyBackend


class Machine:
    """A driver with a CPU and a GPU, in that order. Its probes run in this process, and `tried` lists their trials."""

    def __init__(self, capsys):
        self.devices = [("processor", RANK_OPENCL_CPU), ("card", RANK_OPENCL_GPU)]
        self.tried, self.faults, self._capsys = [], {}, capsys

    def load_driver(self, _):
        def open_backend(index, description, rank):
            backend = NumpyBackend()
            backend.name, backend.description, backend.rank = f"cl:{index}", description, rank
            return backend

        return lambda: self.devices, open_backend

    def exercise(self, backend):
        self.tried.append(backend.description)
        if fault := self.faults.get(backend.description):
            raise fault

    def run_probe(self, *arguments):
        with suppress(SystemExit):
            probe_process.main(*arguments)
        lines = self._capsys.readouterr().out.split("\naclflow")[1:]
        return list(map(json.loads, lines)), "it crashed"


@pytest.fixture
def machine(monkeypatch, capsys, tmp_path):
    machine = Machine(capsys)
    monkeypatch.setattr(caches, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(catalog, "_entries", {"cpu": catalog._entries["cpu"], "gles": []})
    monkeypatch.setattr(catalog, "load_driver", machine.load_driver)
    monkeypatch.setattr(probe_process, "load_driver", machine.load_driver)
    monkeypatch.setattr(probe_process, "_exercise", machine.exercise)
    monkeypatch.setattr(probe, "_run_probe", machine.run_probe)
    return machine


def test_beside_a_gpu_other_devices_are_tried_when_they_are_needed_and_once(machine):
    for _ in range(2):
        gpu = catalog.resolve("auto")
        assert (gpu.name, catalog.resolve("cl")) == ("cl:1", gpu)
        assert machine.tried.count("card") == 1
        catalog._entries.pop("cl")  # as in a new process
    assert machine.tried == ["card"]
    assert catalog.next_after(gpu).name == catalog.resolve("auto", failed=["cl:1"]).name == "cl:0"
    assert catalog.available_devices() == ["cl:1", "cl:0", "cpu"]
    assert machine.tried == ["card", "processor"]


@pytest.mark.parametrize("fault", [DeviceError("it is wrong"), SystemExit()], ids=["fails", "crashes"])
def test_a_gpu_that_does_not_work_is_passed_over(machine, fault, caplog):
    machine.faults["card"] = fault
    assert catalog.resolve("auto").name == "cl:0"
    assert machine.tried == ["card", "processor"]
    assert "cl:1: it " in caplog.text


def test_a_device_that_fails_its_late_trial_is_not_opened(machine):
    machine.faults["processor"] = SystemExit()
    gpu = catalog.resolve("auto")
    assert catalog.next_after(gpu).name == "cpu"
    with pytest.raises(DeviceError, match="it crashed"):
        catalog.resolve("cl:0")
    assert catalog.available_devices() == ["cl:1", "cpu"]


def test_a_late_trial_finds_its_device_after_the_gpu_has_gone(machine):
    machine.devices.reverse()
    catalog.resolve("auto")
    del machine.devices[0]
    assert catalog.resolve("auto", failed=["cl:0"]).description == "processor"
