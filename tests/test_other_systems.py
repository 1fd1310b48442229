"""The main job and its parts, with what Windows and macOS lack taken away. Neither system is run."""

import json

import pytest

from tests.cli.test_command import python
from tests.pipelines.test_count import model  # noqa: F401
from tests.support.environment import require
from tests.support.other_system import absent_names, variables_for

# Each is a device and a number of processes. To save time, the systems share the four combinations.
JOBS = {"win32": ["cpu 0", "cl 2"], "darwin": ["cpu 2", "cl 0"]}
PARTS = ["command", "pipes", "videos", "feeds", "files"]


def test_typeshed_gives_the_names_that_are_known_to_be_absent():
    known = {"os": "pread", "select": "poll", "socket": "AF_UNIX", "signal": "SIGHUP", "mmap": "MAP_SHARED"}
    for module, name in known.items():
        assert name in absent_names(module, "win32") and name not in absent_names(module, "darwin")
    assert {"memfd_create", "sched_getaffinity"} <= set(absent_names("os", "darwin"))


@pytest.mark.parametrize("system", JOBS)
def test_the_main_job_needs_nothing_that_the_system_lacks(system, model, tmp_path):  # noqa: F811
    require("cl")
    variables, scenes = variables_for(system, tmp_path), [f"main_job {job}" for job in JOBS[system]] + PARTS
    ended = python("-m", "tests.support.other_system.scenes", model, *scenes, cwd=tmp_path, **variables)
    failures = dict(map(json.loads, ended.stdout.splitlines()))
    assert list(failures) == scenes, ended.stderr
    assert not any(failures.values()), "\n".join(f"{name}: {why}" for name, why in failures.items() if why)
    assert "Traceback" not in ended.stderr, ended.stderr
