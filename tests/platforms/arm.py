"""Debian for arm64 in a folder, and the means to run programs in it on an x86-64 machine.

qemu translates the instructions. proot makes the folder the root, and puts qemu in front of each child process.
`python -m tests.platforms.arm ARGUMENTS` runs Python there, in the current folder.
"""

import os
import subprocess
import sys
import tempfile
import tomllib
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement

from . import debian
from .tools import CACHE, DATA, REPOSITORY, cached_folder, output_of

PYTHON = "3.13"
PROCESSOR = "cortex-a76"  # that of the Raspberry Pi 5, and the fast cores of the RK3588
SITE = Path(__file__).with_name("site")
LIBRARIES = "usr/lib/aarch64-linux-gnu"
_EMULATOR = ["qemu-user", "proot", f"python{PYTHON}-minimal", f"libpython{PYTHON}-stdlib"]
_SYSTEM = ["python3", "dash", "libc-bin", "pocl-opencl-icd", "libegl1", "libegl-mesa0", "libgles2"]
_SYSTEM += ["libgl1-mesa-dri", "mesa-drm-shim", "python3-moderngl"]
_FOR_TESTS = [
    "pytest",
    "pytest-trio",
    "hypothesis",
    "opencv-contrib-python-headless",
    "scipy",
    "scikit-image",
]
_FOR_TESTS += ["onnx", "onnxruntime"]


class Machine(NamedTuple):
    """The folders of the emulated machine: Debian for arm64, its wheels, and the x86-64 programs that run it."""

    root: Path
    wheels: Path
    emulator: Path

    def command(self, *arguments):
        """Returns the command that runs a program of the root. The repository and data keep their paths."""
        kept = ["/dev", "/proc", "/sys", "/etc/passwd", "/etc/hosts"]
        kept += [tempfile.gettempdir(), CACHE, REPOSITORY, DATA]
        kept = [Path(path) for path in kept if Path(path).exists()]
        # proot would make these mount points itself, and remove them at its exit while another still uses them.
        for path in [*kept, Path("/host-rootfs")]:
            inside = self.root / path.relative_to("/")
            if path.is_file():
                inside.touch()
            else:
                inside.mkdir(parents=True, exist_ok=True)
        bindings = [f"--bind={path}" for path in kept]
        proot = debian.native_command(self.emulator, "usr/bin/proot")
        qemu = f"--qemu={self.emulator}/usr/bin/qemu-aarch64 -cpu {PROCESSOR}"
        return [*proot, f"--rootfs={self.root}", qemu, *bindings, *map(str, arguments)]

    def environment(self, **variables):
        """Returns the variables for a program of the root. None of this machine's driver settings is among them."""
        inherited = {k: v for k, v in os.environ.items() if k in ("CI", "TMPDIR") or k.startswith("ACLFLOW_")}
        return {
            **inherited,
            "PATH": "/usr/bin",
            "HOME": str(CACHE / "home"),
            "LANG": "C.UTF-8",
            "PYTHONPATH": f"{REPOSITORY}:{SITE}:{self.wheels}",
            "OCL_ICD_VENDORS": str(self.root / "etc/OpenCL/vendors"),
            # With several threads, proot often fails the call with which PoCL starts its linker.
            "POCL_CPU_MAX_CU_COUNT": "1",
            **variables,
        }

    def python(self, *arguments, variables=None, **options):
        """Runs Python with `arguments`, and returns the ended process. `options` are those of `subprocess.run`."""
        environment = self.environment(**variables or {})
        return subprocess.run(self.command("/usr/bin/python3", *arguments), env=environment, **options)


def _requirements():
    """The versions are those that are installed here, so that results differ only by the processor."""
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    there = {"sys_platform": "linux", "platform_machine": "aarch64"}
    needed = map(Requirement, [*project["dependencies"], *_FOR_TESTS])
    names = [each.name for each in needed if not each.marker or each.marker.evaluate(there)]
    return [f"{name}=={version(name)}" for name in names]


def _install_wheels(folder):
    platforms = [f"--platform=manylinux_2_{minor}_aarch64" for minor in range(17, 42)]
    target = [
        f"--target={folder}",
        f"--python-version={PYTHON}",
        "--platform=manylinux2014_aarch64",
        *platforms,
    ]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--only-binary=:all:"]
    output_of([*pip, *target, *_requirements()])


def _compile(emulator, *folders):
    """Bytecode is the same on every processor, and making it under emulation takes twenty times as long."""
    python = debian.native_command(emulator, f"usr/bin/python{PYTHON}")
    unused = (
        r"/(tests?|testing|scipy|skimage|networkx|imageio|pygments/lexers|onnxruntime/\w\w+|onnx/backend)/"
    )
    for folder in folders:
        skipped = [] if folder.is_relative_to(REPOSITORY) else ["-x", unused]
        output_of([*python, "-I", "-m", "compileall", "-q", *skipped, folder], env={})


@cache
def machine():
    """Returns the emulated machine. The first call downloads it."""
    with ThreadPoolExecutor() as pool:
        root = pool.submit(debian.unpacked, "arm64", _SYSTEM)
        emulator = pool.submit(debian.unpacked, "amd64", _EMULATOR)
        wheels = cached_folder("wheels-aarch64", (PYTHON, _requirements()), _install_wheels)
    made = Machine(root.result(), wheels, emulator.result())
    # aclflow runs from the repository, but asks for the version that is installed.
    metadata = f"Metadata-Version: 2.1\nName: aclflow\nVersion: {version('aclflow')}\n"

    def finish(folder):
        folder.mkdir()
        (CACHE / "home").mkdir(exist_ok=True)
        (wheels / "aclflow.dist-info").mkdir(exist_ok=True)
        (wheels / "aclflow.dist-info" / "METADATA").write_text(metadata)
        # proot misses the call with which PoCL looks for files beside it, so its path must hold outside the root too.
        driver = made.root / LIBRARIES / "libpocl.so.2"
        (made.root / "etc/OpenCL/vendors/pocl.icd").write_text(f"{driver}\n")
        output_of(made.command("/usr/sbin/ldconfig"), env=made.environment(), cwd=CACHE)
        _compile(made.emulator, made.root / f"usr/lib/python{PYTHON}", made.wheels)

    times = [(folder / ".complete").stat().st_mtime_ns for folder in made]
    cached_folder("finished", (times, metadata), finish)
    _compile(made.emulator, REPOSITORY / "aclflow", REPOSITORY / "tests")
    return made


if __name__ == "__main__":
    sys.exit(machine().python(*sys.argv[1:]).returncode)
