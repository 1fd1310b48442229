"""Compiles aclflow's shaders with Mesa's compilers for the GPUs of Arm boards, and looks for register spills.

Mesa's drm-shim stands in for the kernel's driver, so the real compiler runs and nothing executes. The shaders are
generated for the limits that each driver reports. A compile error fails the check, and so does a built-in pipeline
that spills or does not fit those limits. Other spills are listed. Results are cached by source.

`python -m tests.platforms.shaders --gpu G57 --user flow` prints the statistics of each shader of one pipeline.
"""

import argparse
import hashlib
import json
import os
import random
import re
import struct
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from . import arm
from .shader_compiler import ANSWER
from .tools import REPOSITORY, CheckError, Row, cached_folder

_SPILLS = re.compile(r"shader: (\d+ inst.*? (\d+):(\d+) spills:fills)")
_QUICK_GPUS = "V3D 4.2 (Raspberry Pi 4)", "Mali-G57"
_QUICK_SHADERS = 2
_OPTICAL_FLOW = "lucas_kanade.track_level"


class Gpu(NamedTuple):
    """`renderer` is how the driver must name the device. `identity` is Panfrost's GPU id, or V3D's version."""

    renderer: str
    driver: str
    identity: str


GPUS = {
    "V3D 4.2 (Raspberry Pi 4)": Gpu("V3D 4.2", "v3d", "4.2"),
    "V3D 7.1 (Raspberry Pi 5)": Gpu("V3D 7.1", "v3d", "7.1"),
    "Mali-G52 (RK3566)": Gpu("Mali-G52", "panfrost", "7212"),
    "Mali-G57": Gpu("Mali-G57", "panfrost", "9093"),
    "Mali-G610 (RK3588)": Gpu("Mali-G610", "panfrost", "a867"),
}


class Outcome(NamedTuple):
    """What a compiler made of a shader. `spills` counts the stores and loads of registers that did not fit."""

    error: str | None
    spills: int = 0
    statistics: str = ""


def outcome_of(error, printed):
    """Reads what a driver printed about one shader. A shader that it said nothing about does not pass."""
    found = _SPILLS.findall(printed)
    if error or not found:
        return Outcome(f"{error or 'the driver printed no statistics'}\n{printed[-1000:]}".strip())
    statistics, stores, loads = found[-1]
    return Outcome(None, int(stores) + int(loads), statistics)


def _v3d_shim(machine, version):
    """Returns a copy of Mesa's shim, which knows only version 4.2, whose identity registers give `version`."""

    def registers(major, minor):
        return struct.pack("<II", major << 24 | 0x443356, 0x81001420 | minor)

    shim = (machine.root / arm.LIBRARIES / "libv3d_noop_drm_shim.so").read_bytes()
    if shim.count(registers(4, 2)) != 1:
        raise CheckError("the identity registers of Mesa's V3D shim are not where they were")

    def fill(folder):
        folder.mkdir()
        (folder / "shim.so").write_bytes(
            shim.replace(registers(4, 2), registers(*map(int, version.split("."))))
        )

    return cached_folder("v3d-shim", (shim, version), fill) / "shim.so"


def _variables(machine, gpu):
    common = {"MESA_LOADER_DRIVER_OVERRIDE": gpu.driver, "MESA_SHADER_CACHE_DISABLE": "true"}
    if gpu.driver == "v3d":
        shim, own = _v3d_shim(machine, gpu.identity), {"V3D_DEBUG": "shaderdb,precompile"}
    else:
        shim = "libpanfrost_noop_drm_shim.so"
        own = {"PAN_GPU_ID": gpu.identity, "BIFROST_MESA_DEBUG": "shaderdb"}
    return {**common, **own, "QEMU_SET_ENV": f"LD_PRELOAD={shim}"}


class Compiler(ExitStack):
    """One GPU's driver, in an emulated process that starts only if an answer is not in the cache."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu, self._machine = gpu, arm.machine()
        self._variables = _variables(self._machine, gpu)
        self._folder = cached_folder("shaders", (self._machine.root, self._variables), Path.mkdir)

    @cached_property
    def _session(self):
        """The process, and its description of the device."""
        process = subprocess.Popen(
            self._machine.command("/usr/bin/python3", "-m", "tests.platforms.shader_compiler"),
            env=self._machine.environment(**self._variables),
            cwd=REPOSITORY,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        device = _next_answer(self.enter_context(process))[0]
        if not device["renderer"].startswith(self._gpu.renderer):
            raise CheckError(f"the shim gave {device['renderer']!r} in place of {self._gpu.renderer}")
        return process, device

    def _cached(self, key, ask):
        path = self._folder / hashlib.sha256(key.encode()).hexdigest()
        if not path.exists():
            path.with_suffix(".part").write_text(json.dumps(ask()))
            path.with_suffix(".part").replace(path)
        return json.loads(path.read_text())

    def target(self):
        """Returns the target that the backend would give this device."""
        from aclflow.devices.gles.limits import target_of

        asking = (REPOSITORY / "aclflow/devices/gles/gl.py").read_text()
        return target_of(**self._cached(asking, lambda: self._session[1]))

    def compile(self, source):
        def ask():
            process = self._session[0]
            print(json.dumps(source), file=process.stdin, flush=True)
            return _next_answer(process)

        return outcome_of(*self._cached(source, ask))


def _next_answer(process):
    """Returns the process's next answer, and what the driver printed before it."""
    printed = ""
    for line in process.stdout:
        if line.startswith(ANSWER):
            return json.loads(line.removeprefix(ANSWER)), printed
        printed += line
    raise CheckError(f"the driver's process ended:\n{printed[-4000:]}")


def _shaders(target, folder, choose):
    """Returns the shaders, for this target, of the pipelines and cases that `choose` picks by name."""
    from aclflow import Error

    from .shader_sources import collect, users

    built_in, others = users(folder)
    chosen = choose(list(built_in), list(others))
    picked = ({name: run for name, run in each.items() if name in chosen} for each in (built_in, others))
    try:
        return collect(target, *picked)
    except Error as error:
        raise CheckError(f"{error.__notes__[-1]}: {error}") from error


def _sample(target, folder, seed):
    """Returns optical flow's shader, and a few from one more pipeline and one kernel case."""
    draw = random.Random(seed)
    shaders = _shaders(
        target, folder, lambda built_in, others: {built_in[0], *map(draw.choice, (built_in, others))}
    )
    [flow, *_] = (each for each in shaders if each.program == _OPTICAL_FLOW)
    return [flow, *draw.sample([each for each in shaders if each is not flow], _QUICK_SHADERS)]


def judged(subject, results):
    """Returns the row for pairs of a shader and its outcome, and prints each error and spill."""
    errors = [(shader, outcome) for shader, outcome in results if outcome.error]
    spills = [(shader, outcome) for shader, outcome in results if outcome.spills]
    for shader, outcome in errors + spills:
        kind = "FAILED" if outcome.error or shader.built_in else "note"
        print(f"{kind}: {subject}: {shader.program} ({shader.user}): {outcome.error or outcome.statistics}")
    built_in = sum(shader.built_in for shader, _ in spills)
    counts = f"{len(errors)} errors; spills: {built_in} in pipelines, {len(spills) - built_in} elsewhere"
    return Row(subject, bool(results) and not errors and not built_in, f"{len(results)} shaders, {counts}")


def check(quick, seed):
    """Returns a row for each GPU. If `quick`, it takes a sample, chosen by `seed`, on one GPU of each driver."""
    names = list(_QUICK_GPUS if quick else GPUS)
    with tempfile.TemporaryDirectory() as temporary, ExitStack() as stack:
        compilers = [stack.enter_context(Compiler(GPUS[name])) for name in names]
        targets = [each.target() for each in compilers]
        folder = Path(temporary)
        shaders = {
            target: _sample(target, folder, seed) if quick else _shaders(target, folder, list.__add__)
            for target in set(targets)
        }

        def compile_all(compiler, target):
            return [(each, compiler.compile(each.source)) for each in shaders[target]]

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            results = list(pool.map(compile_all, compilers, targets))
    return [judged(name, each) for name, each in zip(names, results, strict=True)]


def main():
    parser = argparse.ArgumentParser(description="Prints the statistics of each shader on one GPU.")
    parser.add_argument("--gpu", default="V3D 4.2", help="part of one of: " + ", ".join(GPUS))
    parser.add_argument("--user", default="", help="a pattern for the names of pipelines and kernel cases")
    parser.add_argument("--program", default="", help="a pattern for the names of programs")
    given = parser.parse_args()
    name = next((name for name in GPUS if given.gpu in name), None) or parser.error("there is no such GPU")

    def matching(built_in, others):
        return [each for each in built_in + others if re.search(given.user, each)]

    results = []
    with tempfile.TemporaryDirectory() as folder, Compiler(GPUS[name]) as compiler:
        for shader in _shaders(compiler.target(), Path(folder), matching):
            if re.search(given.program, shader.program):
                results.append((shader, outcome := compiler.compile(shader.source)))
                print(f"{shader.program} ({shader.user}): {outcome.error or outcome.statistics}", flush=True)
    print((row := judged(name, results)).detail)
    return not row.passed


if __name__ == "__main__":
    sys.exit(main())
