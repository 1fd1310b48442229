"""Runs the main job and a sample of the suite on aarch64."""

import json
import random
import tempfile
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from tests.support.rotation import VARIABLE

from . import arm, debian
from .main_job import MainJob
from .tools import DATA, REPOSITORY, CheckError, Row


class Area(NamedTuple):
    """A part of the suite. `counts` is the number of tests for each device, from `files` of the files that match.

    The device of a test that takes none is "host".
    """

    patterns: list[str]
    counts: dict[str, int]
    files: int = 1

    def choose(self, generator):
        found = []
        for pattern in self.patterns:
            name, colons, test = pattern.partition("::")
            if not (paths := sorted(REPOSITORY.glob(f"tests/{name}"))):
                raise CheckError(f"no test file matches {name}")
            found += [f"{path.relative_to(REPOSITORY)}{colons}{test}" for path in paths]
        return generator.sample(found, self.files)


_FAMILIES = ("colour", "filters", "geometry", "measures", "pointwise", "temporal")
# A test on a driver costs as much as dozens on NumPy, because LLVM is emulated too.
FULL = {
    "operators": Area([f"nodes/{name}/test_*.py" for name in _FAMILIES], {"cpu": 20, "gles": 3, "cl": 2}, 4),
    "video input": Area(["io/video/test_odd_files.py", "io/video/test_selection.py"], {"host": 5}, 2),
    "video output": Area(["io/video/test_video_writing.py", "io/video/test_containers.py"], {"host": 5}, 2),
    "ONNX import": Area(["importer/test_onnx.py"], {"cpu": 3, "host": 3}),
    "ONNX model": Area(["importer/test_onnx_models.py::test_ultraface_finds_the_face"], {"cpu": 1}),
    "tracking": Area(
        ["nodes/detection/test_tracking.py", "nodes/analytics/test_lines_and_zones.py"],
        {"cpu": 5, "host": 3},
        2,
    ),
    "recording": Area(["io/video/test_clips.py", "io/recording/test_segments.py"], {"host": 4}, 2),
}
QUICK = {
    "operators": Area(["nodes/pointwise/test_*.py", "nodes/colour/test_channels.py"], {"cpu": 8, "gles": 1})
}
# These need OpenCV's exact result, and its Arm build is off by one level. aclflow's is the same on both.
_OTHER_REFERENCE = [
    "tests/nodes/colour/test_colour.py::test_demosaicing_equals_opencv",
    "tests/nodes/colour/test_colour.py::test_hsv_agrees_with_opencv",
    "tests/nodes/colour/test_colour.py::test_yuv_becomes_rgb_when_a_node_needs_it",
    "tests/nodes/filters/test_pyramids.py::test_orb_pyramid",
    "tests/nodes/geometry/test_geometry.py::test_exactly_half_the_size_rounds_as_opencv",
    "tests/nodes/geometry/test_geometry.py::test_resize_equals_opencv",
]


def _outcomes(report):
    """Yields the path, without its suffix and with dots, and whether it passed, of each test in a JUnit report."""
    for case in ElementTree.parse(report).iter("testcase"):
        passed = not any(part.tag in ("failure", "error", "skipped") for part in case)
        yield f"{case.get('classname')}::{case.get('name')}", passed


def run_tests(machine, areas, seed, folder):
    """Runs a sample of each area in one emulated pytest, and returns a row for each. A skipped test fails."""
    generator = random.Random(seed)
    chosen = {name: area.choose(generator) for name, area in areas.items()}
    variables = {VARIABLE: str(seed), "CI": "true", "ACLFLOW_TEST_DATA": str(DATA)}
    if not any("cl" in area.counts for area in areas.values()):
        variables["OCL_ICD_VENDORS"] = str(folder)  # It has no drivers, which saves trying PoCL.
    sample = json.dumps([(chosen[name], area.counts) for name, area in areas.items()])
    report = folder / "report.xml"
    options = ["-q", "-p", "no:cacheprovider", "-p", "tests.platforms.sampling", f"--sample={sample}"]
    options += ["--assert=plain", "--tb=short", "-o", "faulthandler_timeout=0", f"--junit-xml={report}"]
    options += [f"--deselect={test}" for test in _OTHER_REFERENCE]
    files = [file for each in chosen.values() for file in each]
    ended = machine.python("-m", "pytest", *options, *files, variables=variables, cwd=REPOSITORY)
    if ended.returncode not in (0, 1) or not report.exists():
        raise CheckError(f"pytest ended with status {ended.returncode}")
    outcomes, rows = dict(_outcomes(report)), []
    for name, files in chosen.items():
        starts = tuple(
            file.replace(".py", "").replace("/", ".") + ("" if "::" in file else "::") for file in files
        )
        passed = [outcome for test, outcome in outcomes.items() if test.startswith(starts)]
        detail = f"{sum(passed)} of {len(passed)} tests passed"
        rows.append(Row(name, bool(passed) and all(passed), detail))
    return rows


def check(quick, seed):
    """Runs the main job on each device and a sample of each area. `quick` leaves out most, and PoCL altogether."""
    machine = arm.machine()
    packages = {"Python": "python3", "PoCL": "pocl-opencl-icd", "Mesa": "libegl-mesa0"}
    versions = ", ".join(f"{name} {debian.version(machine.root, each)}" for name, each in packages.items())
    print(
        f"emulating a {arm.PROCESSOR} with qemu {debian.version(machine.emulator, 'qemu-user')}: {versions}"
    )
    with tempfile.TemporaryDirectory() as folder:
        job = MainJob(Path(folder))
        rows = [job.check(machine, device) for device in (["cpu"] if quick else ["cpu", "gles", "cl"])]
        return rows + run_tests(machine, QUICK if quick else FULL, seed, Path(folder))
