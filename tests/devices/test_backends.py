"""One conformance suite for every backend, one from outside included; then how devices work together."""

import gc
from concurrent.futures import Future

import cv2
import numpy as np
import pytest

import aclflow
from aclflow import Graph, Launch, Param
from aclflow import backend as api
from aclflow import nodes as n
from aclflow.compiler import registry
from aclflow.compiler.memory import Lifetime
from aclflow.compiler.program import lower
from aclflow.devices import catalog
from aclflow.graph.spec import describe, plain_spec
from aclflow.ir.tensor import Storage
from tests.support import apply, device_stats, finish, noise, same
from tests.support.batches import on_host
from tests.support.environment import KINDS, require
from tests.support.faults import run_on_host


class Outsider(api.Backend, api.Allocator, api.Context):
    """A device with memory of its own, written against the public interface alone."""

    name, description, rank = "outsider", "a test's own device", 100
    target = api.Target("numpy", "strips", max_buffers=64)
    affinity = "buffer"

    def initialize(self):
        self.initialized = True

    def setup_context(self, slots):
        return self

    def allocator(self):
        return self

    def allocate_host(self, nbytes):
        return api.HostBlock(np.empty(nbytes, np.uint8), self)

    def create_tensor(self, nbytes):
        return np.full(nbytes, 0xA5, np.uint8)

    def create_subtensor(self, parent, offset, nbytes):
        return parent[offset : offset + nbytes]

    def configure(self, step):
        call, function = api.render_numpy(step), api.Function()
        function.storages, function.arguments, function.launches = call.storages, call.arguments, 1
        function.run = call.run
        return function

    def submit(self, slot, job):
        run_on_host(job)
        done = Future()
        done.set_result(None)
        return done

    def close(self):
        pass


@pytest.fixture(params=[*KINDS, "copying cl", "copying gles", "outsider"], scope="module")
def backend(request, copying):
    if request.param == "outsider":
        if "outsider" not in aclflow.available_devices():
            api.add_backend(Outsider())
        return catalog.resolve("outsider")
    *twin, kind = request.param.split()
    return catalog.resolve(copying(require(kind)) if twin else require(kind))


@pytest.fixture
def context(backend):
    context = backend.setup_context(2)
    yield context
    context.close()


def carry_out(context, job, slot=0):
    completion, ended = context.submit(slot, job), Future()
    if not completion.done():
        completion.add_done_callback(ended.set_result)
        ended.result(60)
    assert completion.done()
    completion.result()


def program_for(backend, build, image):
    source = n.input("image")
    result = build(source)
    nodes = Graph(result=result)._checked.nodes[1:]
    return lower(
        nodes,
        {source._port: describe(image.shape, image.dtype)},
        [result._port],
        backend.kind,
        backend.target,
    )


def test_it_is_supported_and_listed(backend):
    assert backend.is_supported()
    assert backend.name in aclflow.available_devices()


@pytest.mark.parametrize("size", [1, 7, 70_001])
def test_a_tensor_holds_what_was_uploaded(backend, context, size):
    sent, received = on_host(backend, noise(size)), on_host(backend, np.zeros(size, "uint8"))
    tensor = backend.create_tensor(size)
    assert backend.allocator().owns(sent)
    carry_out(context, api.Job([(sent, tensor)], (), {}, {}, ()))
    carry_out(context, api.Job((), (), {}, {}, [(received, tensor)]), slot=1)
    same(received.memory, noise(size))


def test_a_subtensor_shares_its_parents_memory(backend, context):
    offset = backend.create_memory_manager("offset").alignment
    parent, received = backend.create_tensor(3 * offset), on_host(backend, np.ones(3 * offset, "uint8"))
    zeros, part = on_host(backend, np.zeros(3 * offset, "uint8")), on_host(backend, noise(100))
    uploads = [(zeros, parent), (part, backend.create_subtensor(parent, offset, 100))]
    carry_out(context, api.Job(uploads, (), {}, {}, [(received, parent)]))
    same(received.memory, np.pad(noise(100), (offset, 2 * offset - 100)))


def test_host_memory_outlives_its_block(backend):
    memory = on_host(backend, noise(1 << 20)).memory
    gc.collect()
    on_host(backend, np.zeros(1 << 20, "uint8"))
    same(memory, noise(1 << 20))


def test_it_validates_configures_and_runs_a_step(backend, context):
    image = noise((37, 53))
    program = program_for(backend, n.gaussian, image)
    [step], [source], [(result, _)] = program.steps, program.inputs.values(), program.outputs.values()
    assert backend.validate(step) is None
    function = backend.configure(step)
    tensors = {storage: backend.create_tensor(storage.spec.nbytes) for storage in function.storages}
    received = on_host(backend, np.zeros_like(image))
    job = api.Job(
        [(on_host(backend, image), tensors[source])],
        [function.instantiate()],
        tensors,
        {},
        [(received, tensors[result])],
    )
    carry_out(context, job)
    same(received.memory.reshape(image.shape), cv2.GaussianBlur(image, (5, 5), 0))


def test_it_says_what_it_cannot_run(backend):
    [step] = program_for(backend, n.gaussian, noise((8, 8), "float64")).steps
    reason = backend.validate(step)
    assert reason is None if backend.target.language == "numpy" else "float64" in reason


@pytest.mark.parametrize(("affinity", "blocks"), [("offset", 1), ("buffer", 2)])
def test_it_makes_a_memory_manager_of_either_affinity(backend, affinity, blocks):
    spans = {Storage(plain_spec((4096,), "uint8")): Lifetime(step, step + 1) for step in range(5)}
    plan = backend.create_memory_manager(affinity).plan(spans)
    assert (len(plan.blocks), sum(plan.blocks)) == (blocks, 8192)


@pytest.mark.parametrize("affinity", ["offset", "buffer"])
def test_a_stream_with_scratch_state_and_params(backend, affinity, monkeypatch):
    monkeypatch.setattr(backend, "affinity", affinity)
    images = [noise((137, 153), seed=seed) // 2 for seed in range(12)]
    source = n.frames(images)
    even = n.equalize(n.gaussian(n.equalize(source)))
    with Graph(out=n.add(n.absdiff(even, n.previous(even)), Param(3))).run(
        backend.name, depth=4, strict=True
    ) as run:
        results = [frame["out"] for frame in run]
    expected = [cv2.equalizeHist(cv2.GaussianBlur(cv2.equalizeHist(image), (5, 5), 0)) for image in images]
    for result, now, before in zip(results, expected, [expected[0], *expected], strict=False):
        same(result, cv2.add(cv2.absdiff(now, before), 3))
    copies = 0 if backend.allocator().shares_memory else 12
    assert (run.stats().devices[backend.name].uploads, run.stats().devices[backend.name].downloads) == (
        copies,
        copies,
    )


def test_gles_is_a_true_es_context_with_es_shaders():
    backend = catalog.resolve(require("gles"))
    assert backend.driver.startswith("OpenGL ES 3.")
    [step] = program_for(backend, n.gaussian, noise((8, 8))).steps
    assert api.render(step, backend.target)[0].source.startswith("#version 310 es\n")


def test_one_graph_uses_all_three_devices(every_device):
    images = [noise((137, 153), seed=seed) for seed in range(8)]
    blurred = n.gaussian(n.frames(images), device="cl")
    graph = Graph(out=n.absdiff(n.dilate(blurred, device="gles"), blurred, device="cpu"))
    frames, stats, _ = finish(graph, strict=True)
    for frame, image in zip(frames, images, strict=True):
        expected = cv2.GaussianBlur(image, (5, 5), 0)
        same(frame["out"], cv2.dilate(expected, None) - expected)
    assert all(0 < device_stats(stats, kind).launches <= 8 for kind in every_device)
    stats = finish(graph, strict=True, depth=1)[1]  # No two frames can then share a launch.
    assert [device_stats(stats, kind).launches for kind in every_device] == [8, 8, 8]


@pytest.mark.parametrize("fuse", [True, False])
def test_a_node_that_its_device_cannot_run_moves(driver, fuse):
    image = noise((37, 53))
    blurred = n.gaussian(n.frames([image] * 3))
    graph = Graph(out=n.add(n.cast(n.add(n.cast(blurred, "float64"), 1e-9), "uint8"), blurred))
    frames, stats, plan = finish(graph, driver, fuse=fuse, depth=1)
    same(frames[2]["out"], cv2.add(*[cv2.GaussianBlur(image, (5, 5), 0)] * 2))
    assert plan.count("moved to cpu") == 3
    assert "no float64" in plan
    assert device_stats(stats, driver).launches == 6
    with pytest.raises(aclflow.DeviceError, match=r"cast \(.*no float64.*strict"):
        finish(graph, driver, fuse=fuse, strict=True)


@pytest.fixture
def clean_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})


PORTABLE = """
void invert() {
    if (global_x < size) store(out0, global_x, load(in0, global_x) > int(level) ? 1 : 2);
}
"""
NATIVE = "__kernel void invert(__global const uchar* a, __global uchar* b, float level) { b[get_global_id(0)] = 9; }"


@pytest.mark.usefixtures("clean_registry")
def test_a_registered_implementation_replaces_one_devices(device):
    image, level = noise((5, 7)), Param(100)

    @aclflow.register("threshold", device)
    def ones_and_twos(call):
        if call.inputs[0].dtype != np.uint8:
            return None
        if device == "cpu":
            return lambda pixels, level: np.where(pixels > level, 1, 2).astype("uint8")
        return Launch(PORTABLE, "invert", grid=(35,), scalars={"size": call.inputs[0].nbytes})

    same(
        apply(lambda s: n.threshold(s, level), image, device=device),
        np.where(image > 100, 1, 2).astype("uint8"),
    )
    same(
        apply(lambda s: n.threshold(s, level), image.astype("int16"), device=device),
        (image > 100) * np.uint8(255),
    )
    assert device == "cpu" or apply(lambda s: n.threshold(s, level), image, device="cpu").max() == 255


@pytest.mark.usefixtures("clean_registry")
def test_a_registered_kernel_may_be_plain_opencl():
    aclflow.register(n.threshold, require("cl"))(lambda _: Launch(NATIVE, "invert", grid=(35,), group=(1,)))
    assert (apply(lambda s: n.threshold(s, Param(1)), noise((5, 7)), device="cl") == 9).all()


@pytest.mark.usefixtures("clean_registry")
def test_a_kernel_that_does_not_compile_names_its_node(driver):
    aclflow.register("threshold", driver)(
        lambda _: Launch("void f() {\n    out0[0] = nonsense;\n}", "f", grid=(1,))
    )
    with pytest.raises(aclflow.DeviceError, match=r"threshold \(.*could not compile.*nonsense"):
        apply(lambda s: n.threshold(s, 1), noise((5, 7)), device=driver)


@pytest.mark.usefixtures("clean_registry")
def test_a_step_that_fails_once_spoils_no_later_request():
    aclflow.register("box", "cpu")(lambda _: lambda image: image + 0 // int(image[0, 0]))
    with Graph(before=n.previous(n.box(n.input("image")))).run("cpu") as run:
        run.submit(image=np.uint8([[1]]))
        with pytest.raises(aclflow.DeviceError, match="ZeroDivisionError"):
            run.submit(image=np.uint8([[0]]))
        assert [run.submit(image=np.uint8([[value]]))["before"].item() for value in (2, 3)] == [2, 2]
