"""The size limit of the cache on disk. Ages are given to the files, so no test waits."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from filelock import FileLock

from aclflow.devices import cache_limit, caches, catalog
from tests.support.environment import require

MB, DAY = 10**6, 86_400
MODEL = f"models/a--b/{'1' * 40}-{'2' * 8}"
PROGRAM = f"pocl/AB/{'C' * 37}"


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(caches, "cache_folder", lambda: tmp_path / "cache")
    monkeypatch.setenv(cache_limit.VARIABLE, "0")
    (tmp_path / "cache").mkdir()
    return tmp_path / "cache"


def age(path, days):
    for each in (path, *path.rglob("*")):
        os.utime(each, (time.time() - days * DAY,) * 2)


def put(entry, days=1, inside=""):
    (file := entry / inside).parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(bytes(MB))
    age(entry, days)
    return entry


def test_the_least_recently_used_of_any_kind_goes_first(root, monkeypatch):
    entries = [
        put(root / MODEL, 5, "b.onnx"),
        put(root / "opencl" / ("a" * 32), 4),
        put(root / PROGRAM, 3, "fused/1-1-1/fused.so"),
        put(root / "pocl" / "tempfile_aB3xYz.so", 2),
        put(root / "devices" / ("b" * 32), 1),
    ]
    for kept in range(5, -1, -1):
        monkeypatch.setenv(cache_limit.VARIABLE, f"{kept}.5 MB")
        cache_limit.trim(root)
        assert [each.exists() for each in entries] == [False] * (5 - kept) + [True] * kept


def test_reading_is_a_use_and_only_writing_trims_at_most_hourly(root, monkeypatch):
    monkeypatch.setenv(cache_limit.VARIABLE, "2.5MB")
    for name in "abc":
        caches.write_cached("opencl", name, bytes(MB))
    age(root / "opencl", 2)
    age(caches._path("opencl", "a"), 3)
    caches.write_cached("devices", 1, b"")
    age(root / "trimmed", 1)
    assert caches.read_cached("opencl", "a") and all(caches.is_cached("opencl", name) for name in "abc")
    caches.write_cached("devices", 1, b"")
    assert caches.is_cached("opencl", "a") and sum(caches.is_cached("opencl", name) for name in "bc") == 1


def test_what_was_used_a_moment_ago_stays(root):
    entry = put(root / PROGRAM, 9, "program.bc")
    (entry / "last_accessed").touch()
    cache_limit.trim(root)
    assert (entry / "program.bc").exists()


def test_nothing_is_removed_that_aclflow_did_not_make(root, tmp_path):
    names = (
        "tuning.json",
        "opencl/notes.txt",
        "models/mine/yolo.onnx",
        f"other/{'a' * 32}",
        "pocl/AB/x.removed",
    )
    kept = [put(root / name) for name in names]
    outside = tmp_path / "outside"
    kept += [put(outside / name) for name in ("a" * 32, "blob", "folder/file")]
    (root / "devices").symlink_to(outside)
    (root / "opencl" / ("a" * 32)).symlink_to(outside / "blob")
    model = put(root / MODEL, inside="b.onnx")
    (model / "weights").hardlink_to(outside / "blob")
    (model / "linked").symlink_to(outside / "folder")
    for each in (*model.iterdir(), model):
        os.utime(each, (1, 1), follow_symlinks=False)
    cache_limit.trim(root)
    assert not model.exists() and all(each.stat().st_size == MB for each in kept)
    assert (root / "opencl" / ("a" * 32)).is_symlink()


def test_a_model_stays_while_another_process_holds_it_or_builds_it(root):
    model = put(root / MODEL, inside="b.onnx")
    script = (
        "import sys, pathlib, aclflow.devices.cache_limit as c; c.hold(pathlib.Path(sys.argv[1])); input('1')"
    )
    with subprocess.Popen([sys.executable, "-c", script, model], stdin=-1, stdout=-1) as user:
        assert user.stdout.read(1) == b"1"
        age(model, 9)
        cache_limit.trim(root)
        user.kill()
    assert model.exists()
    draft = put(model.with_suffix(".draft"), inside="b.onnx")
    with FileLock(model.with_suffix(".lock")):
        cache_limit.trim(root)
    assert model.exists() and draft.exists()
    cache_limit.trim(root)
    assert model.exists() and not draft.exists()  # It was in use until its process was killed.
    age(model, 9)
    cache_limit.trim(root)
    assert not [each for each in model.parent.iterdir() if each.suffix != ".lock"]


def test_a_model_counts_as_used_until_its_process_ends_and_its_address_stays(root):
    model, address = put(root / MODEL, inside="b.onnx"), put(root / "addresses" / ("a" * 32))
    script = (
        "import sys, pathlib, aclflow.devices.cache_limit as c; c.hold(pathlib.Path(sys.argv[1])); input('1')"
    )
    with subprocess.Popen([sys.executable, "-c", script, model], stdin=-1, stdout=-1) as user:
        assert user.stdout.read(1) == b"1"
        age(model, 30)
        user.communicate(b"\n")
    cache_limit.trim(root)
    assert model.exists() and address.exists()


def test_several_trims_at_once_remove_no_more_than_one(root, monkeypatch):
    monkeypatch.setenv(cache_limit.VARIABLE, "4.5MB")
    entries = [put(root / "opencl" / f"{days:032x}", days) for days in range(1, 20)]
    put(root / f"{PROGRAM}.{'0' * 32}.removed", inside="left by a process that was killed")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(cache_limit.trim, [root] * 4))
    assert sorted((root / "opencl").iterdir()) == entries[:4]
    assert not any((root / PROGRAM).parent.iterdir())


@pytest.mark.parametrize(
    ("text", "limit"),
    [("", 5e9), ("123", 123), ("500MB", 5e8), ("1.5 GiB", 3 << 29), ("2g", 2e9), ("None", float("inf"))],
)
def test_the_limit_is_a_size(monkeypatch, caplog, text, limit):
    monkeypatch.setenv(cache_limit.VARIABLE, text)
    assert (cache_limit.limit(), caplog.text) == (limit, "")


def test_a_limit_that_cannot_be_read_removes_nothing(root, monkeypatch, caplog):
    monkeypatch.setenv(cache_limit.VARIABLE, "-1")
    entry = put(root / "opencl" / ("a" * 32))
    cache_limit.trim(root)
    assert entry.exists() and "use a size like 500MB" in caplog.text


TRIMMED_UNDER_POCL = """
import numpy as np, pyopencl as cl
from aclflow.devices import cache_limit, caches, catalog
cache_limit._FRESH_SECONDS = -1e6
root, queue = caches.cache_folder(), cl.CommandQueue(context := catalog.resolve("cl")._context)
program = cl.Program(context, "__kernel void f(__global int* a) { a[0] += 1; }").build(["-D_OPENCL_H_"])
kernel, buffer = program.f, cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=(count := np.zeros(1, "i4")))
for group in 1, 2, 1:  # Each size of group is compiled at its first launch.
    kernel(queue, (group,), (group,), buffer)
    cl.enqueue_copy(queue, count, buffer)
    print(count[0] > 0, any(root.rglob("f.so")))
    cache_limit.trim(root)
print([each.name for each in root.joinpath("pocl").rglob("*") if each.is_file()])
"""


def test_pocls_kernels_are_in_the_cache_and_may_go_while_it_runs(tmp_path, monkeypatch):
    if "PoCL" not in catalog.resolve(require("cl"))._device.platform.version:
        pytest.skip("the OpenCL driver is not PoCL")
    monkeypatch.delenv("POCL_CACHE_DIR", raising=False)
    variables = os.environ | {"XDG_CACHE_HOME": str(tmp_path), cache_limit.VARIABLE: "0"}
    ended = subprocess.run(
        [sys.executable, "-c", TRIMMED_UNDER_POCL], env=variables, capture_output=True, text=True
    )
    assert (ended.stderr, ended.stdout) == ("", "True True\nTrue True\nTrue False\n[]\n")
    assert not (tmp_path / "pocl").exists()
