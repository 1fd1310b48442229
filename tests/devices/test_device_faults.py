"""What fails inside a backend is one `DeviceError`, and what can be made again is never needed."""

import gc
import itertools
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pytest

import aclflow
from aclflow import DeviceError, Launch
from aclflow import nodes as n
from aclflow.backend import Job, add_backend
from aclflow.devices import caches, catalog
from aclflow.devices.gles.egl import Egl
from aclflow.devices.opencl import building, pocl_cache
from aclflow.devices.opencl.queues import Batch
from tests.devices.test_backends import carry_out, clean_registry  # noqa: F401
from tests.support import apply, noise, same
from tests.support.batches import on_host
from tests.support.environment import require

IMAGE = noise((4, 4))
numbers = itertools.count()


def spare(kind):
    """A twin that a test may spoil."""
    real = catalog.resolve(require(kind))
    backend = type(real)(real._index, real.description, 100, False)
    backend.name = f"spare{next(numbers)}"
    add_backend(backend)
    return catalog.resolve(backend.name)


def works(device):
    same(apply(lambda s: n.bitwise_not(s), IMAGE, device=device), ~IMAGE)


def fails(device, message, build=n.bitwise_not):
    before = set(threading.enumerate())
    with pytest.raises(DeviceError, match=message):
        apply(build, IMAGE, device=device)
    for thread in set(threading.enumerate()) - before:
        thread.join(60)
        assert not thread.is_alive()


def test_a_failed_allocation_spoils_nothing(driver):
    backend = catalog.resolve(driver)
    defers = driver == "cl" and backend.is_gpu  # until the first launch, which then fails
    for allocate in (backend.allocator().allocate_host, *[backend.create_tensor] * (not defers)):
        with pytest.raises(DeviceError, match=r"failed while allocating 1,125,899,906,842,624 bytes"):
            allocate(1 << 50)
    works(driver)


@pytest.mark.usefixtures("clean_registry")
@pytest.mark.parametrize(
    ("entry", "message"), [("f", "running a frame.*INVALID_WORK_GROUP_SIZE"), ("g", "INVALID_KERNEL_NAME")]
)
def test_a_kernel_that_opencl_will_not_launch(entry, message):
    source = "__attribute__((reqd_work_group_size(2, 1, 1))) __kernel void f(__global uchar* a, __global uchar* b) {}"
    aclflow.register("box", require("cl"))(lambda _: Launch(source, entry, (4,), (1,)))
    fails("cl", rf"box \(.*{message}", n.box)
    works("cl")


def test_a_failed_event_fails_its_frame_even_if_the_last_one_ended_well():
    backend = spare("cl")
    context = backend.setup_context(1)
    failed, fine = cl.UserEvent(backend._context), cl.UserEvent(backend._context)
    failed.set_status(cl.status_code.OUT_OF_RESOURCES)
    fine.set_status(cl.command_execution_status.COMPLETE)
    batch = Batch(context, context._queues[0], [Job((), (), {}, {}, ())])
    batch.events = [failed, fine]
    batch.queue.running.append(batch)
    with pytest.raises(DeviceError, match="running a frame: OUT_OF_RESOURCES"):
        carry_out(SimpleNamespace(submit=lambda *_: batch), None)
    assert not batch.jobs
    context.close()
    assert not any(backend._shared.idle.values())
    works(backend.name)


def test_a_job_that_fails_half_way_has_let_go_of_its_memory(driver):
    backend = spare(driver)
    context, tensor = backend.setup_context(1), backend.create_tensor(1 << 22)
    sent, received = on_host(backend, noise(1 << 22)), on_host(backend, np.zeros(1 << 22, np.uint8))
    beyond = backend.create_subtensor(tensor, 1 << 22, 256)
    job = Job([(sent, tensor)], (), {}, {}, [(received, tensor), (on_host(backend, noise(256)), beyond)])
    with pytest.raises(DeviceError, match=r"running a frame.*INVALID_VALUE"):
        carry_out(context, job)
    assert np.array_equal(received.memory, sent.memory)
    context.close()
    held = weakref.ref(sent.block)
    del job, sent
    gc.collect()
    works(backend.name)
    assert held() is None


def test_a_lost_context_fails_every_run_and_hangs_none():
    backend = spare("gles")
    works(backend.name)
    backend._gl._was_reset = lambda: 0x8253
    fails(backend.name, "context is lost")
    fails(backend.name, "context is lost")
    works("gles")


@pytest.mark.parametrize("hidden", ["device", "EGL_EXT_create_context_robustness", "surfaceless_context"])
def test_egl_needs_no_extension_in_particular(hidden, monkeypatch):
    real = Egl._extensions
    if catalog.resolve(require("gles")).is_gpu and hidden == "device":
        pytest.skip("without a screen, a GPU may be reachable only as a device")
    monkeypatch.setattr(
        Egl, "_extensions", lambda *args: {each for each in real(*args) if hidden not in each}
    )
    backend = spare("gles")
    assert backend.driver.startswith("OpenGL ES 3.")
    works(backend.name)


def python(script, **variables):
    command, environment = (
        [sys.executable, "-c", script],
        os.environ | {k: str(v) for k, v in variables.items()},
    )
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert ended.returncode == 0, ended.stderr
    return ended


FORK = """
import gc, os, sys, threading, numpy as np, aclflow
from aclflow import nodes as n
from aclflow.devices import catalog
graph, image = aclflow.Graph(out=n.bitwise_not(n.input("image"))), np.zeros((200, 200), "uint8")
kept = [graph.apply(image=image, device=device) for device in ("cl", "gles", "cpu")], aclflow.empty(9, device="cl")
held, forked = threading.Event(), threading.Event()
def hold():
    with catalog._lock:
        held.set()
        forked.wait()
threading.Thread(target=hold).start()
held.wait()
if os.fork() == 0:
    del kept
    gc.collect()
    for device in ("cl", "gles:0", "auto", "auto", "cpu"):
        try:
            print(graph.apply(image=image, device=device)["out"].min())
        except aclflow.DeviceError as error:
            print("spawn" in str(error))
    print(aclflow.available_devices())
    sys.exit(7)
forked.set()
status = os.waitstatus_to_exitcode(os.wait()[1])
print(status, [graph.apply(image=image, device=d)["out"].min().item() for d in ("cl", "gles")])
"""


def test_a_forked_child_refuses_drivers_runs_on_numpy_and_ends(every_device):
    ended = python(FORK, PYTHONWARNINGS="ignore::DeprecationWarning")
    assert ended.stdout.splitlines() == ["True", "True", "255", "255", "255", "['cpu']", "7 [255, 255]"]
    [warning] = ended.stderr.splitlines()
    assert "using cpu" in warning and "fork" in warning


FORK_WITH_A_MODEL = """
import os, sys, numpy as np, aclflow
from aclflow import nodes as n
graph = aclflow.Graph(out=n.onnx(os.environ["MODEL"], n.input("x"), providers="CPUExecutionProvider")[0])
with graph.run("cpu", depth=1) as run:
    run.submit(x=np.float32([0, 1, 1]))
    if os.fork() == 0:
        print(graph.apply(x=np.float32([1, 0, 1]), device="cpu")["out"].tolist(), flush=True)
        sys.exit(7)
    print(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_a_forked_child_has_onnx_runtime_threads_of_its_own_and_ends(tmp_path):
    from tests.support.onnx_support import saved

    model = saved("g (float[3] x) => (int64[1, n] y) { y = NonZero(x) }", tmp_path)
    assert python(FORK_WITH_A_MODEL, MODEL=model).stdout == "[[0, 2]]\n7\n"


ONE_RUN = """
import numpy as np, aclflow
from aclflow import nodes as n
print(aclflow.Graph(out=n.bitwise_not(n.input("image"))).apply(image=np.uint8([[5]]), device="cl")["out"].item())
"""


@pytest.fixture
def run_with_caches(monkeypatch):
    require("cl")
    monkeypatch.delenv("POCL_CACHE_DIR", raising=False)

    def run(folder, **variables):
        ended = python(ONE_RUN, XDG_CACHE_HOME=folder, **variables)
        assert (ended.stdout, ended.stderr) == ("250\n", "")

    return run


def test_two_processes_fill_one_cache_and_a_third_finds_it_damaged(run_with_caches, tmp_path):
    with ThreadPoolExecutor() as pool:
        list(pool.map(run_with_caches, [tmp_path] * 2))
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert any(path.parent.name == "devices" for path in files)
    for path in files:
        os.truncate(path, path.stat().st_size // 2)
    run_with_caches(tmp_path)


def test_damage_is_also_removed_from_pocls_own_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(pocl_cache, "_folder", lambda: tmp_path / "aclflow")
    (program := tmp_path / "pocl/kcache/AB/CDEF/program.bc").parent.mkdir(parents=True)
    program.write_bytes(b"BC\xc0\xde" + bytes(10))
    pocl_cache.remove_damaged()
    assert not program.exists()


CTRL_C = """
import os, signal, threading, time, aclflow
os.setsid()
aclflow.empty(1, device="cl")
signal.signal(signal.SIGINT, lambda *_: None)
def interrupt():
    while True:
        os.killpg(0, signal.SIGINT)
        time.sleep(0.002)
threading.Thread(target=interrupt, daemon=True).start()
"""


@pytest.mark.heavy
def test_a_ctrl_c_for_the_whole_process_group_spares_pocls_linker(tmp_path):
    require("cl")
    ending = "signal.signal(signal.SIGINT, signal.SIG_IGN)"
    assert (
        python(CTRL_C + ONE_RUN + ending, XDG_CACHE_HOME=tmp_path, POCL_CACHE_DIR=tmp_path).stdout == "250\n"
    )


def test_a_cache_that_cannot_be_written_costs_only_time(run_with_caches, tmp_path):
    run_with_caches("/dev/null/caches", TMPDIR=tmp_path)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.heavy
def test_a_full_cache_costs_only_time(run_with_caches, tmp_path):
    script = 'mount -t tmpfs -o size=4k none "$0" && echo > "$0/all" && XDG_CACHE_HOME="$0" "$1" -c "$2"'
    if subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("it mounts a tiny disk, which takes a user namespace")
    command = ["unshare", "-rm", "sh", "-c", script, tmp_path, sys.executable, ONE_RUN]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert (ended.stdout, ended.stderr) == ("250\n", "")


def test_pocl_is_not_asked_to_compile_on_a_disk_that_has_filled(monkeypatch):
    backend = spare("cl")
    monkeypatch.setattr(backend._builder, "_is_pocl", True)
    monkeypatch.setattr(pocl_cache, "_ROOM_TO_COMPILE", 1 << 60)
    fails(backend.name, "no room to compile.*POCL_CACHE_DIR")


def test_what_is_remembered_comes_back_whole_or_not_at_all(tmp_path, monkeypatch):
    monkeypatch.setattr(caches, "cache_folder", lambda: tmp_path)
    versions = [bytes([k]) * 100_000 for k in range(4)]

    def churn(data):
        for _ in range(20):
            caches.write_cached("subject", 1, data)
            assert caches.read_cached("subject", 1) in versions

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(churn, versions))
    [path] = (tmp_path / "subject").iterdir()
    path.write_bytes(path.read_bytes()[:-1] + b"x")
    assert caches.read_cached("subject", 1) == caches.read_cached("subject", 2) == b""


def test_binaries_are_kept_for_a_driver_that_has_no_cache(tmp_path, monkeypatch):
    builder, built = spare("cl")._builder, []
    source = "__kernel void f(__global int* a) { a[0] = 1; }"
    monkeypatch.setattr(caches, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(building, "has_src_build_cache", lambda _: False)
    real = building.uncached_program
    monkeypatch.setattr(building, "uncached_program", lambda *args: built.append(args) or real(*args))
    assert [builder.build(source).built.kernel_names for _ in range(2)] == ["f", "f"]
    assert len(built) == 1
    os.truncate(next(tmp_path.glob("opencl/*")), 100)
    assert (builder.build(source).built.kernel_names, len(built)) == ("f", 2)
