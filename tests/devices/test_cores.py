"""Thread counts follow the CPU affinity, the container's quota and a worker's share."""

import os

import pytest

from aclflow.devices import catalog
from aclflow.system import cores
from tests.devices.test_device_faults import python

V1 = "37 36 0:33 {root} {folder} rw,relatime shared:5 - cgroup cgroup rw,cpu,cpuacct"
V2 = "46 36 0:42 {root} {folder} rw,relatime - cgroup2 cgroup2 rw"


def old(quota, group="."):
    return {f"{group}/cpu.cfs_quota_us": f"{quota}\n", f"{group}/cpu.cfs_period_us": "100000\n"}


def write_groups(process, membership, mount, root, files):
    folder = process / "groups"
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    (process / "cgroup").write_text(f"{membership}\n")
    (process / "mountinfo").write_text(
        f"1 0 8:1 / / rw - ext4 /dev/a rw\n{mount.format(root=root, folder=folder)}\n"
    )


@pytest.mark.parametrize(
    ("membership", "mount", "root", "files", "expected"),
    [
        ("0::/", V2, "/", {"cpu.max": "150000 100000\n"}, 2),
        ("0::/", V2, "/", {"cpu.max": "max 100000\n"}, None),
        ("0::/a/b", V2, "/", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("0::/a/b", V2, "/", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "1000 50000"}, 1),
        ("0::/a", V2, "/", {"b/cpu.max": "100000 100000", "a/cpu.max": "rubbish"}, None),
        ("3:cpuset:/x\n2:cpu,cpuacct:/a\n0::/", V1, "/", old(-1) | old(400000, "a"), 4),
        ("2:cpu,cpuacct:/docker/one/a", V1, "/docker/one", old(250000) | old(-1, "a"), 3),
        ("2:cpu,cpuacct:/", V1, "/docker/one", old(200000), 2),
        ("2:cpu,cpuacct:/", V1, "/", old(-1), None),
        ("rubbish", V2, "/", {}, None),
    ],
)
def test_the_quota_is_the_tightest_of_the_groups_rounded_up(
    tmp_path, membership, mount, root, files, expected
):
    write_groups(tmp_path, membership, mount, root, files)
    assert cores._quota(tmp_path) == expected


@pytest.mark.parametrize(
    ("membership", "mount", "files", "expected"),
    [
        ("0::/a", V2, {"memory.max": "3000\n", "a/memory.max": "max\n"}, 3000),
        ("0::/a", V2, {"a/memory.max": "max\n"}, None),
        ("2:memory:/a", V1.replace("cpu,cpuacct", "memory"), {"a/memory.limit_in_bytes": "2000\n"}, 2000),
    ],
)
def test_the_memory_limit_is_the_tightest_of_the_groups(tmp_path, membership, mount, files, expected):
    write_groups(tmp_path, membership, mount, "/", files)
    assert cores._memory_limit(tmp_path) == expected


def test_a_system_without_control_groups_has_no_quota(tmp_path):
    assert cores._quota(tmp_path) is None


@pytest.mark.parametrize(
    ("quota", "share", "expected"), [(None, 99, 8), (3, 99, 3), (20, 99, 8), (3, 2, 2), (3, 0, 1)]
)
def test_the_smallest_limit_holds(monkeypatch, quota, share, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr(cores, "_quota", lambda _: quota)
    monkeypatch.setattr(cores, "_share", None)
    cores.limit_cores(share)
    assert cores.usable_cores() == expected


THREADS = """
import os, subprocess
from pathlib import Path
from aclflow.devices import catalog
from aclflow.system.cores import limit_cores
def variables():
    return {line for line in subprocess.check_output("env").split() if b"THREAD" in line or b"COUNT" in line}
before = variables()
limit_cores(1)
print(*(catalog.resolve(kind).target.cores for kind in ("cpu", "cl")))
catalog.resolve("gles")
print(sum(path.read_text().startswith("llvmpipe") for path in Path("/proc/self/task").glob("*/comm")))
print(variables() - before)
"""


@pytest.mark.parametrize("users", [{}, {"POCL_MAX_PTHREAD_COUNT": 3, "LP_NUM_THREADS": 3}])
def test_drivers_take_a_workers_share_unless_the_user_chose(every_device, users):
    if catalog.resolve("cl").is_gpu or "llvmpipe" not in catalog.resolve("gles").description:
        pytest.skip("it counts the threads of PoCL and llvmpipe")
    threads = 3 if users else 1
    assert python(THREADS, **users).stdout.splitlines() == [f"1 {threads}", f"{threads}", "set()"]
