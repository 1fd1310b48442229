"""Finds out which devices work. Drivers are tried in another process, since a broken one can abort it."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

from ..system.children import own_group
from .backend import RANK_OPENCL_CPU
from .caches import read_cached, write_cached

Part: TypeAlias = Literal["best", "rest"]
Schedule: TypeAlias = Literal["strips", "tiles"]
_TIMEOUT_SECONDS = 120
_DRIVER_VARIABLE = re.compile(
    r"(OCL|POCL_|PYOPENCL_|RUSTICL_|LD_|EGL_|__EGL|MESA_|LIBGL_|GALLIUM_|CUDA_|NVIDIA_|ROCR_|GPU_)"
)
_BOOT = Path("/proc/sys/kernel/random/boot_id")
_BOOT_SECONDS = 60
_DRIVER_PLACES = ("/etc/ld.so.cache", "/etc/OpenCL/vendors", "/usr/share/glvnd/egl_vendor.d", "/dev/dri")


class ProbedDevice(NamedTuple):
    """A device as the probe found it. `number` is its place in its driver's list, and `problem` says how it failed.

    `needs_tiles` is set for a CPU whose OpenCL driver works, but not with the wide vectors of the CPU schedule.
    """

    number: int
    description: str
    rank: int
    problem: str | None
    is_tried: bool = True
    needs_tiles: bool = False


def probe_devices(kind: str, part: Part, *, fresh: bool = False) -> list[ProbedDevice]:
    """Returns the devices of a kind, of which only one `part` is tried.

    The part "best" is the GPUs, and the other devices only if no GPU works. The part "rest" is all but the GPUs.
    A result without failures is cached until the system changes or restarts.
    """
    facts = kind, part, _system_fingerprint()
    if not fresh and (known := read_cached("devices", facts)):
        return [ProbedDevice(*fields) for fields in json.loads(known)]
    probed = sorted(_with_tiles_if_needed(kind, *each) for each in enumerate(_probe_all(kind, part)))
    failed = any(each.problem and each.description for each in probed)
    write_cached("devices", facts, b"" if failed else json.dumps(probed).encode())
    return probed


def _system_fingerprint() -> list[object]:
    modules = [find_spec(name) for name in ("pyopencl", "moderngl")]
    folders = [Path(module.origin).parent for module in modules if module and module.origin]
    places: list[str | Path] = [
        *_DRIVER_PLACES,
        __file__,
        shutil.which("ld") or "",
        *folders,
        *(f / ".libs" for f in folders),
    ]
    facts: list[object] = [
        sys.executable,
        sorted(v for v in os.environ.items() if _DRIVER_VARIABLE.match(v[0])),
    ]
    for place in filter(None, places):
        with suppress(OSError):
            facts.append((str(place), Path(place).stat().st_mtime_ns))
    try:
        facts.append(_BOOT.read_text())
    except OSError:  # Only Linux has that file. Elsewhere, the monotonic clock starts when the system does.
        facts.append((time.time() - time.monotonic()) // _BOOT_SECONDS)
    return facts


def _probe_all(kind: str, part: Part) -> list[ProbedDevice]:
    """Probes the devices of a kind.

    A probe process prints the list of devices, then the outcome for each. If it dies, another probes the rest.
    """
    probed: list[ProbedDevice] = []
    while True:
        reports, failure = _run_probe(kind, part, len(probed))
        if not reports:
            number = max((each.number + 1 for each in probed), default=0)
            return [*probed, ProbedDevice(number, "unknown device", 1 << 10, failure)]
        devices, *outcomes = reports
        outcomes.append([failure, True])
        probed += [
            ProbedDevice(*device, *outcome)
            for device, outcome in zip(devices[len(probed) :], outcomes, strict=False)
        ]
        if len(probed) >= len(devices):
            return probed


def _with_tiles_if_needed(kind: str, place: int, device: ProbedDevice) -> ProbedDevice:
    """Tries the GPU schedule on a CPU device that has failed its trial. `place` is its turn in the probe."""

    def works(schedule: Schedule) -> bool:
        return bool(_run_probe(kind, schedule, place)[0][1:] == [[None, True]])

    if kind != "cl" or device.rank != RANK_OPENCL_CPU or device.problem is None or not works("tiles"):
        return device
    # Tiles are many times slower on a CPU, so one failure, perhaps for lack of memory, must not decide.
    return device._replace(problem=None, needs_tiles=not works("strips"))


def _run_probe(kind: str, part: Part | Schedule, first: int) -> tuple[list[Any], str]:
    # A warm kernel cache would hide a missing linker.
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "POCL_KERNEL_CACHE": "0"}
    command = [sys.executable, "-P", "-m", "aclflow.devices.probe_process", kind, part, str(first)]
    try:
        ended = subprocess.run(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TIMEOUT_SECONDS,
            **own_group(),  # so that a Ctrl-C is not taken for a crash
        )
        output = ended.stdout
        said = " ".join(ended.stderr.decode(errors="replace").strip().splitlines()[-2:])
        failure = f"its driver crashed ({said or f'exit status {ended.returncode}'})"
    except subprocess.TimeoutExpired as expired:
        output, failure = expired.stdout or b"", f"its driver hung for {_TIMEOUT_SECONDS} s"
    except OSError as error:
        output, failure = b"", f"no process could be started to try its driver ({error.strerror})"
    prefix = b"aclflow "  # drivers print too
    return [
        json.loads(line[len(prefix) :]) for line in output.splitlines() if line.startswith(prefix)
    ], failure
