"""Checks the aarch64 code that PoCL makes for edges, prepare and `motion`, and its results under emulation.

Times under emulation mean nothing, so the loops are judged by their instructions.
`python -m tests.platforms.neon FOLDER` prints every loop, and leaves the kernels and their listings in that folder.
"""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from . import arm, debian
from .arm_loops import innermost_loops
from .tools import CheckError, Row, output_of

# Table lookups, widening and saturating arithmetic, and interleaved stores that each workload must use.
NEEDED = {
    "edges": {"uaddl", "usubl", "abs"},
    "prepare": {"tbl", "smull", "mla"},
    "motion": {"tbl", "sqxtun", "st3", "addp"},
}
_LEAST_INSTRUCTIONS = 32  # Shorter loops fill margins.
_LEAST_NEON, _MOST_SINGLE_LANES, _MOST_SPILLS = 0.5, 0.04, 0.125  # shares of a loop's instructions
# Under proot and qemu, execve now and then fails with EFAULT, in any program. Only that failure is tried again.
_LINKER_DID_NOT_START, _ATTEMPTS = "unable to execute command", 6


def faults_of(loop):
    """Returns what is wrong with a loop of a generated kernel."""
    size = len(loop.instructions)
    faults = {
        "is mostly scalar": loop.neon < _LEAST_NEON * size,
        "moves single lanes": loop.single_lanes > _MOST_SINGLE_LANES * size,
        "spills registers": loop.spills > _MOST_SPILLS * size,
        "calls a function": loop.calls,
    }
    return [fault for fault, is_found in faults.items() if is_found]


def _judge(name, folder, machine, is_verbose):
    """Returns the faults in a workload's code, and the loops of its generated kernels."""
    faults, judged, words = [], [], set()
    for library in sorted((folder / name).rglob("*.so"), key=lambda path: path.stat().st_mtime_ns):
        command = machine.command("/usr/bin/objdump", "-d", "--no-show-raw-insn", library)
        listing = output_of(command, env=machine.environment())
        library.with_suffix(".s").write_text(listing)
        kernel = f"{library.stem} {library.parents[2].name[:6]}"
        words |= set(listing.split())
        strips = listing.partition("<make_strip>:")[2].partition("\n\n")[0]
        for loop in innermost_loops(strips):
            if len(loop.instructions) >= _LEAST_INSTRUCTIONS and loop.touches_pixels:
                judged.append(loop)
                counts = len(loop.instructions), loop.neon, loop.single_lanes, loop.spills
                text = "{} instructions, {} NEON, {} on single lanes, {} on the stack".format(*counts)
                faults += [f"a loop of {kernel} {fault}: {text}" for fault in faults_of(loop)]
                if is_verbose:
                    print(f"{name} {kernel}: {text}")
    faults += [f"it has no {each}" for each in sorted(NEEDED[name] - words)]
    return faults + ["it has no loops"] * (not judged), judged


def _check_in(folder, names, is_verbose=False):
    from . import on_neon

    machine, rows = arm.machine(), []
    if "motion" in names:
        on_neon.write_video(folder)

    def run(name):
        options = {"variables": {"POCL_CACHE_DIR": str(folder / name)}, "capture_output": True, "text": True}
        for _ in range(_ATTEMPTS):
            if not (ended := machine.python("-m", on_neon.__name__, folder, name, **options)).returncode:
                return
            if _LINKER_DID_NOT_START not in ended.stderr:
                break
            print(f"{name}: the emulator failed to start the linker")
            # Finished kernels are in subfolders, and the next attempt reuses them.
            for unfinished in (folder / name).glob("*.so"):
                unfinished.unlink()
        raise CheckError(f"{name} failed on aarch64\n{ended.stderr[-4000:]}")

    with ThreadPoolExecutor() as pool:
        list(pool.map(run, names))
    for name in names:
        faults, loops = _judge(name, folder, machine, is_verbose)
        with np.load(folder / f"{name}.npz") as results:
            for key, expected in on_neon.last_results(name, folder, "cpu").items():
                if not (expected.size and np.array_equal(results[key], expected)):
                    faults.append(f"its {key} is empty or differs from NumPy's")
        for fault in faults:
            print(f"{name}: {fault}")
        share = sum(loop.neon for loop in loops) / max(1, sum(len(loop.instructions) for loop in loops))
        detail = (
            f"PoCL {debian.version(machine.root, 'pocl-opencl-icd')}: {len(loops)} loops, {share:.0%} NEON"
        )
        rows.append(Row(f"NEON in {name}", not faults, detail))
    return rows


def check(quick, seed):
    with tempfile.TemporaryDirectory() as folder:
        return _check_in(Path(folder), [("edges", "prepare")[seed % 2]] if quick else list(NEEDED))


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    print(*_check_in(Path(sys.argv[1]).absolute(), list(NEEDED), is_verbose=True), sep="\n")
