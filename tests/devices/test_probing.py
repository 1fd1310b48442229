"""Which devices are tried, and when."""

import json
from contextlib import suppress

import pytest

from aclflow import DeviceError
from aclflow.devices import caches, catalog, probe, probe_process
from aclflow.devices.backend import RANK_OPENCL_CPU, RANK_OPENCL_GPU
from aclflow.devices.cpu import NumpyBackend
from aclflow.devices.opencl.workarounds import loader_of


class Machine:
    """A driver with a CPU and a GPU, in that order. Its probes run in this process, and `tried` lists their trials."""

    def __init__(self, capsys):
        self.devices = [("processor", RANK_OPENCL_CPU), ("card", RANK_OPENCL_GPU)]
        self.tried, self.faults, self._capsys = [], {}, capsys
        self.strip_faults = []  # what the processor's next trials with strips raise

    def load_driver(self, _):
        def open_backend(index, description, rank, needs_tiles=False):
            backend = NumpyBackend()
            backend.needs_tiles = needs_tiles
            backend.name, backend.description, backend.rank = f"cl:{index}", description, rank
            return backend

        return lambda: self.devices, open_backend

    def exercise(self, backend):
        self.tried.append(backend.description)
        if fault := self.faults.get(backend.description):
            raise fault
        if self.strip_faults and not (backend.is_gpu or backend.needs_tiles):
            raise self.strip_faults.pop()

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


@pytest.mark.parametrize("fault", [DeviceError("it is wrong"), SystemExit()], ids=["fails", "crashes"])
@pytest.mark.parametrize("has_gpu", [False, True])
def test_a_cpu_driver_that_cannot_compile_strips_gets_tiles(machine, fault, has_gpu):
    del machine.devices[1 + has_gpu :]
    machine.strip_faults = [fault] * 9
    for _ in range(2):
        assert catalog.resolve("cl:0").needs_tiles
        catalog._entries.pop("cl")  # as in a new process
    assert machine.tried.count("processor") == 3


def test_a_cpu_driver_with_strips_is_preferred_to_one_that_needs_tiles(machine, monkeypatch):
    slow = probe.ProbedDevice(0, "slow", RANK_OPENCL_CPU, None, needs_tiles=True)
    devices = [slow, slow._replace(number=1, description="fast", needs_tiles=False)]
    monkeypatch.setattr(catalog, "probe_devices", lambda *_, **__: devices)
    assert catalog.resolve("auto").name == catalog.resolve("cl").name == "cl:1"
    assert catalog.available_devices() == ["cl:1", "cl:0", "cpu"]


def test_a_cpu_driver_that_fails_once_keeps_strips(machine):
    machine.strip_faults = [SystemExit()]
    assert not catalog.resolve("cl:0").needs_tiles


def test_windows_calls_the_loader_that_pyopencl_is_linked_with(tmp_path):
    module = tmp_path / "pyopencl" / "_cl.cp311-win_amd64.pyd"
    assert loader_of(module) == "OpenCL.dll"
    bundled = tmp_path / "pyopencl.libs" / "opencl-9c0d8560.dll"
    bundled.parent.mkdir()
    for path in (bundled.with_name("msvcp140-a4c2229b.dll"), bundled):
        path.touch()
    assert loader_of(module) == str(bundled)
    assert loader_of(module.with_suffix(".so")) == str(module.with_suffix(".so"))
