"""Checks that aclflow installs from wheels alone on other platforms, so that their users need no compiler.

uv resolves the requirements, because pip evaluates environment markers for the machine that it runs on.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

from .tools import CACHE, REPOSITORY, CheckError, Row, output_of

PLATFORMS = {
    "Linux aarch64, glibc 2.28": "aarch64-manylinux_2_28",
    "macOS 14 arm64": "aarch64-apple-darwin",
    "Windows x64": "x86_64-pc-windows-msvc",
}
PYTHONS = ("3.11", "3.13")
EXTRAS = ("pocl", "gles", "onnx", "preview", "heic", "cluster", "all", "export")
_COMPILED = ("aarch64-manylinux_2_28", "gles")


def _resolve(platform, python, extra, *options):
    target = [f"--python-platform={platform}", f"--python-version={python}", *options]
    target += [f"--extra={extra}"] if extra else []
    uv = [
        sys.executable,
        "-m",
        "uv",
        "pip",
        "compile",
        f"--python={sys.executable}",
        "--no-header",
        "--no-annotate",
    ]
    environment = {**os.environ, "MACOSX_DEPLOYMENT_TARGET": "14.0", "UV_CACHE_DIR": str(CACHE / "uv")}
    return set(output_of([*uv, *target, REPOSITORY / "pyproject.toml"], env=environment).split())


def _problem(platform, python, extra, quick):
    try:
        from_wheels = _resolve(platform, python, extra, "--only-binary=:all:")
        # Left to itself, pip takes the newest release even if only an older one has a wheel.
        newer = () if quick else _resolve(platform, python, extra) - from_wheels
    except CheckError as error:
        return str(error)
    return f"there is no wheel of {', '.join(sorted(newer))}" if newer else None


def _check_platform(name, quick):
    platform = PLATFORMS[name]
    extras = [] if quick else [extra for extra in EXTRAS if (platform, extra) != _COMPILED]
    failed = []
    for python in PYTHONS:
        for extra in ["", *extras]:
            if problem := _problem(platform, python, extra, quick):
                failed.append(f"{extra or 'plain'} on {python}")
                print(f"{name}, {failed[-1]}: {problem}")
    passed = f"plain{f' and {len(extras)} extras' if extras else ''}, Python {' and '.join(PYTHONS)}"
    return Row(name, not failed, ", ".join(failed) or passed)


def check(quick, seed):
    """Resolves the plain install for each platform and, unless `quick`, each extra."""
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda name: _check_platform(name, quick), PLATFORMS))
