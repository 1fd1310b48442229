"""Runs the kernels on other OpenCL drivers, and compares their results with NumPy's.

Each driver is installed in the cache, and is the only one that its process sees. `on_opencl.py` has the jobs.
"""

import json
import os
import random
import subprocess
import sys
from typing import NamedTuple

from . import debian, neon
from .tools import CACHE, REPOSITORY, CheckError, Row, cached_folder, output_of

_QUICK_CASES = 4
_TIMEOUT_SECONDS = 3600


class Driver(NamedTuple):
    """`platform` is part of the device's description, and `behaviour` the schedule and the memory that it must get."""

    subject: str
    platform: str
    behaviour: tuple[str, str]
    variables: dict
    launcher: tuple = ()

    def run(self, *arguments):
        """Runs Python with this driver, and returns the ended process."""
        environment = {
            **{name: value for name, value in os.environ.items() if not name.startswith(("OCL_", "POCL_"))},
            "PYTHONPATH": str(REPOSITORY),
            "XDG_CACHE_HOME": str(CACHE / "opencl"),
            **{name: str(value) for name, value in self.variables.items()},
        }
        command = [*self.launcher, sys.executable, *arguments]
        return subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS
        )


def _vendors(library):
    """Returns the variables that hide all other drivers, among them the one that pyopencl's wheel may have."""

    def fill(folder):
        folder.mkdir()
        (folder / "only.icd").write_text(f"{library}\n")

    folder = cached_folder("vendors", str(library), fill)
    return {"OCL_ICD_VENDORS": folder, "PYOPENCL_HOME": folder}


def _from_conda(name, package):
    """Returns the prefix of a package from conda-forge, and the variables that select its driver."""
    create = ["micromamba", "create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]
    prefix = cached_folder(name, package, lambda folder: output_of([*create, "--prefix", folder, package]))
    [listed] = (prefix / "etc/OpenCL/vendors").glob("*.icd")
    return prefix, {**_vendors(listed.read_text().strip()), "LD_PRELOAD": prefix / "lib/libstdc++.so.6"}


def intel():
    return Driver(
        "Intel's CPU runtime", "Intel", ("strips", "shared"), _from_conda("intel", "intel-opencl-rt")[1]
    )


def pocl7():
    prefix, variables = _from_conda("pocl7", "pocl-cpu>=7")
    variables["PATH"] = f"{os.environ['PATH']}:{prefix / 'bin'}"  # for its linker
    return Driver("PoCL 7", "Portable", ("strips", "shared"), variables)


def rusticl(kind):
    """It needs Debian 13's C library, and so its loader, and it finds its built-in functions at a fixed path."""
    root = debian.unpacked("amd64", ["mesa-opencl-icd", "proot"])
    libraries = root / "usr/lib/x86_64-linux-gnu"
    bindings = [f"--bind={root}/usr/lib/{name}:/usr/lib/{name}" for name in ("clc", "clang", "llvm-19")]
    bindings.append(f"--bind={libraries}/ld-linux-x86-64.so.2:/lib64/ld-linux-x86-64.so.2")
    variables = {"RUSTICL_ENABLE": "llvmpipe", "RUSTICL_DEVICE_TYPE": kind, "LD_LIBRARY_PATH": libraries}
    return Driver(
        f"rusticl as a {kind.upper()}",
        "rusticl",
        ("tiles", "mapped" if kind == "gpu" else "shared"),
        {**variables, **_vendors(libraries / "libRusticlOpenCL.so.1")},
        (*debian.native_command(root, "usr/bin/proot"), *bindings),
    )


def _check(driver, quick, seed):
    from .on_opencl import CASES, JOBS, MARK

    names = ["in_place", *random.Random(seed).sample(list(CASES), _QUICK_CASES)] if quick else list(JOBS)
    passed = {}
    while len(passed) < len(names):  # A driver that aborts loses only the job that it was running.
        ended = driver.run("-m", "tests.platforms.on_opencl", *names[len(passed) :])
        lines = [json.loads(line[len(MARK) :]) for line in ended.stdout.splitlines() if line.startswith(MARK)]
        if not lines or driver.platform not in lines[0][0]:
            raise CheckError(f"{driver.subject} did not open\n{ended.stdout}{ended.stderr[-4000:]}")
        (_, version, *behaviour), *outcomes = lines
        passed.update(outcomes)
        if ended.returncode:
            passed[names[min(len(passed), len(names) - 1)]] = False
        if ended.returncode or not all(ok for _, ok in outcomes):
            print(
                f"{driver.subject} ended with status {ended.returncode}\n{ended.stderr[-20000:]}", flush=True
            )
    if failed := [name for name, ok in passed.items() if not ok]:
        print(f"{driver.subject} failed: {', '.join(failed)}")
    detail = (
        f"{version}: {len(names) - len(failed)} of {len(names)} jobs; {behaviour[0]}, {behaviour[1]} memory"
    )
    if tuple(behaviour) != driver.behaviour:
        print(f"{driver.subject} should have had {driver.behaviour}, not {behaviour}")
    return Row(driver.subject, not failed and tuple(behaviour) == driver.behaviour, detail)


def check_neon(quick, seed):
    return neon.check(quick, seed)


def check_rusticl(quick, seed):
    return [_check(rusticl(kind), quick, seed) for kind in ("cpu", "gpu")]


def check_intel(quick, seed):
    return [_check(intel(), quick, seed)]


def check_pocl7(quick, seed):
    return [_check(pocl7(), quick, seed)]
