"""OpenCL kernels under Oclgrind: no races, invalid accesses, divergent barriers or uninitialised values.

`pytest tests/devices/test_oclgrind.py -m ""` runs every kernel, in the form for CPUs and in that for GPUs.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.environment import missing
from tests.support.kernel_cases import (
    CASES,
    MATRIX_CASES,
    ONLY_ON_CPUS,
    ONLY_ON_GPUS,
    ONLY_WITH_MATRIX_UNITS,
    programs_that_exist,
)

DRIVER = Path("/usr/lib/oclgrind/liboclgrind-rt-icd.so")
# Oclgrind 21.10 lacks the intrinsics that its own optimiser makes, and the one for an inlined `restrict`.
SETTINGS = {"BUILD_OPTIONS": "-cl-opt-disable -Drestrict=", "DATA_RACES": 1}
SETTINGS |= {"NUM_THREADS": 1, "COMPUTE_UNITS": 2, "LOCAL_MEM_SIZE": 32768, "GLOBAL_MEM_SIZE": 1 << 27}


def without_repeats(text):
    return "\n".join(dict.fromkeys(re.sub(r"0x\w+|\(\d+,\d+,\d+\)", "", text).splitlines()))


@pytest.fixture
def simulate(tmp_path):
    if not DRIVER.exists():
        missing("there is no Oclgrind (Debian and Ubuntu: apt install oclgrind)")

    def run(schedule, *names, largest_group=128):
        """What was said of each case that drew a complaint, and the programs that ran."""
        variables = {f"OCLGRIND_{k}": str(v) for k, v in (SETTINGS | {"MAX_WGSIZE": largest_group}).items()}
        variables |= {"OCL_ICD_VENDORS": str(DRIVER), "XDG_CACHE_HOME": str(tmp_path)}
        command = [sys.executable, "-m", "tests.support.under_oclgrind", schedule, *names]
        ended = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        said = re.sub(r"\d+ warnings? generated\.\n", "", ended.stderr)
        said = re.sub(r".* runs on cpu and not on oclgrind.*\n", "", said)  # That is aclflow's own warning.
        assert ended.returncode == 0, said[-2000:]
        parts = [part.partition("\n") for part in re.split("^== ", said, flags=re.MULTILINE)[1:]]
        assert [name for name, _, _ in parts] == list(names)
        return {name: without_repeats(text) for name, _, text in parts if text}, set(json.loads(ended.stdout))

    return run


def test_faulty_kernels_are_caught_and_some_of_aclflows_pass(simulate):
    expected = {
        "global race": "Write-write data race at global memory",
        "local race": "Read-write data race at local memory",
        "overrun": "Invalid write of size 4",
        "divergence": "Work-group divergence",
        "uninitialised": "Uninitialized value written",
    }
    complaints, ran = simulate("tiles", *expected, "narrow", "blobs", "track", "merged state")
    assert complaints.keys() == expected.keys()
    assert all(expected[name] in text for name, text in complaints.items())
    assert {"tiles", "runs.merge_runs", "track.assign_boxes"} <= ran


@pytest.mark.rotated
def test_the_kernels_for_matrix_units_pass(simulate):
    assert simulate("tiles", *MATRIX_CASES) == ({}, ONLY_WITH_MATRIX_UNITS)


def test_some_of_the_forms_for_cpus_pass(simulate):
    assert simulate("strips", "small median", "integral", "merged narrow") == (
        {},
        {"strips", "integral.sum_bands", "integral.scan_bands"},
    )


@pytest.mark.heavy
@pytest.mark.parametrize(("schedule", "absent"), [("tiles", ONLY_ON_CPUS), ("strips", ONLY_ON_GPUS)])
def test_every_kernel_passes(simulate, schedule, absent):
    complaints, ran = simulate(schedule, *CASES, "batch", "tuning")
    assert complaints == {}
    assert ran == programs_that_exist() - absent - ONLY_WITH_MATRIX_UNITS
    assert ONLY_ON_CPUS.isdisjoint(ONLY_ON_GPUS)


@pytest.mark.heavy
@pytest.mark.parametrize("schedule", ["tiles", "strips"])
def test_merged_launches_pass(simulate, schedule):
    names = (
        "edges",
        "edges in blocks",
        "video",
        "state",
        "histogram",
        "blobs",
        "foreground",
        "track",
        "draw_boxes",
    )
    assert simulate(schedule, *(f"merged {name}" for name in names))[0] == {}


@pytest.mark.heavy
def test_the_forms_for_few_registers_pass(simulate):
    names = "narrow", "colour", "prepare", "state", "optical_flow", "gemm convolution", "matmul"
    complaints, ran = simulate("tiles", *(f"few registers, {name}" for name in names))
    assert complaints == {}
    assert {"tiles", "lucas_kanade.track_level", "nn_gemm.multiply_tiles"} <= ran


@pytest.mark.heavy
@pytest.mark.parametrize("largest_group", [1, 48])
def test_a_device_with_small_groups_runs_what_fits_and_passes_on_the_rest(simulate, largest_group):
    names = "edges", "colour in blocks", "histogram, masked", "blobs", "pools", "matmul"
    complaints, ran = simulate("tiles", *names, largest_group=largest_group)
    assert complaints == {}
    assert "runs.merge_runs" not in ran
    assert largest_group == 1 or "tiles" in ran
