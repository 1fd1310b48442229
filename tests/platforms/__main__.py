"""Checks aclflow on other processors and drivers, from an x86-64 machine with Debian 12 or later."""

import argparse
import sys
from importlib import import_module

from rich.console import Console
from rich.table import Table

from tests.support import rotation

from .tools import CACHE, CheckError, Row

# The module, the function and a description of each check.
CHECKS = {
    "wheels": ("wheels", "check", "the install needs no compiler on Arm Linux, macOS and Windows"),
    "aarch64": ("aarch64", "check", "the main job and a sample of the suite, under qemu"),
    "shaders": ("shaders", "check", "the shaders compile with Mesa's V3D and Panfrost compilers"),
    "neon": ("opencl", "check_neon", "the inner loops of the main kernels use NEON"),
    "rusticl": ("opencl", "check_rusticl", "the kernels give right results on Mesa's rusticl"),
    "intel": ("opencl", "check_intel", "the same on Intel's CPU runtime"),
    "pocl7": ("opencl", "check_pocl7", "the same on PoCL 7"),
}
QUICK = ("wheels", "aarch64", "shaders")


def _parse(words):
    listed = "\n".join(f"  {name:9}{description}" for name, (*_, description) in CHECKS.items())
    parser = argparse.ArgumentParser(
        "python -m tests.platforms",
        description=__doc__,
        epilog=f"checks:\n{listed}\n\nWhat they need is downloaded into {CACHE}, which may be deleted.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("checks", nargs="*", metavar="CHECK", help="the default is all of them")
    parser.add_argument(
        "--quick", action="store_true", help=f"a small part of each; by default of {', '.join(QUICK)}"
    )
    arguments = parser.parse_intermixed_args(words)
    if unknown := [name for name in arguments.checks if name not in CHECKS]:
        parser.error(f"there is no check {unknown[0]!r}; choose from {', '.join(CHECKS)}")
    return arguments.checks or (QUICK if arguments.quick else list(CHECKS)), arguments.quick


def _rows(name, quick, seed):
    module, function, _ = CHECKS[name]
    try:
        rows = getattr(import_module(f"{__package__}.{module}"), function)(quick, seed)
    except CheckError as error:
        print(f"{name}: {error}")
        return [Row("", False, str(error).partition("\n")[0][:100])]
    return rows or [Row("", False, "nothing was checked")]


def main(words=None):
    """Runs the checks that `words` name, prints a table, and returns the exit status."""
    names, quick = _parse(words)
    seed = rotation.seed()
    print(f"seed {seed}; set {rotation.VARIABLE}={seed} to repeat this sample")
    rows = [(name, row) for name in names for row in _rows(name, quick, seed)]
    table = Table("Check", "Subject", "Result", "Detail", box=None, pad_edge=False)
    for name, row in rows:
        table.add_row(name, row.subject, "ok" if row.passed else "FAILED", row.detail)
    Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 140).print(table)
    return int(not all(row.passed for _, row in rows))


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)  # so that it stays in order with what child processes print
    sys.exit(main())
