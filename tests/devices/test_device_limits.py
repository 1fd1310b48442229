"""A device with the least that OpenGL ES 3.1 or OpenCL 1.2 allows runs a node, or passes it on with a reason."""

import math
import re
from dataclasses import replace
from functools import cache
from unittest import mock

import numpy as np
import pytest

import aclflow
from aclflow import DeviceError, Launch, Param
from aclflow import nodes as n
from aclflow.backend import Target, add_backend
from aclflow.devices import catalog
from aclflow.devices.gles import backend as gles
from aclflow.devices.gles import gl as names
from tests.devices.test_backends import clean_registry  # noqa: F401
from tests.support import apply, noise, same
from tests.support.environment import require
from tests.support.kernel_cases import CASES, as_if_large, case, check, outcome, within_least_shared_memory
from tests.support.paper import paper
from tests.support.twins import twin

# From the tables of implementation-dependent values in the specification of OpenGL ES 3.1.
LIMITS = {
    names.MAX_INVOCATIONS: 128,
    names.MAX_SHARED_SIZE: 16384,
    names.MAX_STORAGE_BLOCKS: 4,
    names.MAX_STORAGE_BINDINGS: 4,
    names.MAX_BLOCK_SIZE: 1 << 27,
    names.MAX_UNIFORM_COMPONENTS: 512,
    names.OFFSET_ALIGNMENT: 256,
}
NEED_MORE_BUFFERS = {
    *(
        "min_max_locations",
        "min_max_locations, masked",
        "canny",
        "harris_corners",
        "optical_flow",
        "foreground",
    ),
    *("track", "hog_detect", "draw_boxes", "draw_boxes, labelled", "detections", "detections, with priors"),
    *("gemm convolution", "nms", "detection_post_process"),
    *("foreground, with options", "tiles"),
    *("fft", "lstm", "gru", "quantized lstm"),
}


class Least(gles.GlesBackend):
    """It reports those limits and no extension, and fails if one is passed."""

    def _open(self, egl):
        gl = self._gl
        gl.limit, gl.limit_along = LIMITS.__getitem__, lambda _, axis: (128, 128, 64)[axis]
        with mock.patch.object(gles, "_open", lambda *args, real=gles._open: (*real(*args)[:2], ())):
            super()._open(egl)
        self._enforce("dispatch", lambda *groups: max(groups) <= 65_535)
        self._enforce("uniforms", lambda _, count, values: count <= 128)
        self._enforce("barrier", lambda bits: not bits & 0x4000)
        self._enforce("buffer_storage", lambda *_: False)
        self._enforce(
            "bind_range", lambda _, at, buffer, start, size: at < 4 and size <= 1 << 27 and start % 256 == 0
        )
        self._enforce(
            "compile", lambda text: math.prod(map(int, re.findall(r"#define GROUP_. (\d+)", text))) <= 128
        )

    def _enforce(self, name, allowed):
        real = getattr(self._gl, name)

        def call(*args):
            assert allowed(*args), f"{name} is past the limit"
            return real(*args)

        setattr(self._gl, name, call)

    def _build(self, source):
        return super()._build(
            within_least_shared_memory(source).replace("#ifdef GL_EXT_gpu_shader5", "#if 0")
        )


@cache
def least():
    backend = Least(catalog.resolve(require("gles"))._index, "the least Mali", 100)
    backend.name = "least"
    add_backend(backend)
    assert catalog.resolve("least").target == Target("glsl", item_operations=256, few_registers=True)
    return "least"


QUICK = "edges", "histogram, wide", "pools", "track"


@pytest.mark.parametrize(
    "name", [k if k in QUICK else pytest.param(k, marks=pytest.mark.heavy) for k in CASES]
)
def test_a_node_runs_there_or_moves_for_want_of_buffers(name):
    with as_if_large():
        plan = check(CASES[name], least())
    assert bool(re.search(r"needs \d buffers and it allows 4", plan)) == (name in NEED_MORE_BUFFERS)
    assert ("moved" in plan) == (name in NEED_MORE_BUFFERS)


def test_the_least_device_refuses_what_is_past_its_limits(monkeypatch):
    backend = catalog.resolve(least())
    monkeypatch.setattr(backend, "target", replace(backend.target, max_group=256))
    with pytest.raises(DeviceError, match="compile is past the limit"):
        outcome(CASES["pools"], "least")


def test_a_traced_stream_needs_no_extension(tmp_path):
    check(CASES["edges"], least(), trace=tmp_path / "trace.json")
    assert '"download"' in (tmp_path / "trace.json").read_text()


@pytest.mark.parametrize(
    ("limits", "build", "shape", "reason"),
    [
        ({}, lambda s: n.add(s, 1), (4 * 65_535 + 1, 1), "needs 65,536 groups along an axis"),
        ({"max_group": 64}, n.transpose, (8, 8), "needs 128 items in a group and it allows 64"),
        (
            {"max_buffer_bytes": 4096},
            lambda s: n.count(n.blobs(s, capacity=4)),
            (64, 64),
            "8,192 bytes is over",
        ),
        (
            {"max_group": 16},
            lambda s: n.nn.matmul(*[n.nn.cast(s, "float32")] * 2),
            (40, 40),
            "128 items in a",
        ),
        ({"max_arguments": 4}, n.transpose, (8, 8), r"needs \d words of arguments and it allows 4"),
    ],
)
def test_a_launch_past_a_limit_moves_its_node(limits, build, shape, reason):
    name = paper(Target("glsl", max_buffers=8, **limits)).name
    assert re.search(f"moved to cpu.*{reason}", outcome(case(build, noise(shape)), name)[1])
    with pytest.raises(DeviceError, match=f"{reason}.*strict"):
        outcome(case(build, noise(shape)), name, strict=True)


@pytest.mark.parametrize("device", ["cl", "least"])
def test_a_chain_with_more_numbers_than_a_launch_takes_is_split(device):
    def chain(s):
        for k in range(300):
            s = n.add(s, Param(k + 2.0))
        return s

    image = np.zeros((2, 3), np.float32)
    same(
        apply(chain, image, device=least() if device == "least" else require("cl")),
        image + sum(range(2, 302)),
    )


def test_a_frame_larger_than_any_buffer_reaches_the_next_device(monkeypatch):
    backend = catalog.resolve(twin(require("cl"), copying=True))
    monkeypatch.setattr(backend, "target", replace(backend.target, max_buffer_bytes=4096))
    monkeypatch.setattr(backend.allocator(), "_max_bytes", 4096)
    monkeypatch.setattr("pyopencl.Buffer", None)
    assert "moved to cpu" in check(case(lambda s: n.add(s, 1), noise((100, 100))), backend.name)


@pytest.mark.usefixtures("clean_registry")
def test_opencl_is_asked_what_a_compiled_kernel_can_have(monkeypatch):
    name, image = twin(require("cl"), gpu=True), noise((8, 8))
    source = """shared int cells[1 << 24];\nvoid f() {
        cells[local_x] = 1;
        group_barrier();
        store(out0, global_x, cells[0]);\n}"""
    aclflow.register("box", catalog.resolve(name).kind)(lambda _: Launch(source, "f", (64,)))
    if not catalog.resolve("cl").is_gpu:  # a GPU's compiler refuses it
        assert "needs 67,108,864 bytes of local memory" in check(case(n.box, image), name)
    monkeypatch.setattr("pyopencl.Kernel", lambda *_: mock.Mock(get_work_group_info=lambda *_: 32))
    assert "needs groups of 128 items, and it allows that kernel 32" in check(case(n.transpose, image), name)


@pytest.mark.usefixtures("clean_registry")
def test_a_loop_that_llvmpipe_cuts_short_is_an_error():
    source = """void f() {
        int sum = 0;
        for (int i = 0; i < in0[0]; i++) sum += in0[1 + (i & 1)];
        out0[0] = sum;\n}"""
    aclflow.register("add", require("gles"))(lambda _: Launch(source, "f", (1,), (1,)))
    with aclflow.Graph(sum=n.add(n.input("turns"), 2)).run("gles") as run:
        for turns in (65_000, 70_000, 10):
            try:
                assert run.submit(turns=np.int32([[turns, 1, 1]]))["sum"][0, 0] == turns
            except DeviceError as error:
                assert turns == 70_000 and re.search(r"add \(.*llvmpipe.*device='cl'", str(error))


@pytest.mark.heavy
def test_harris_corners_far_apart_are_right_or_refused():
    try:
        check(case(lambda s: n.harris_corners(s, min_distance=900), noise((1080, 1920))), require("gles"))
    except DeviceError as error:
        assert "llvmpipe" in str(error)
