"""A batch gives what its jobs give one at a time, for the launches and the Python calls of about one."""

import gc
import sys
import threading
import weakref

import cv2
import numpy as np
import pytest

import aclflow
from aclflow import DeviceError, Launch, Param
from aclflow import nodes as n
from aclflow.backend import HostView, Job
from aclflow.devices import catalog
from aclflow.devices.completion import HostCompletion
from aclflow.devices.opencl import queues
from aclflow.devices.opencl.kernels import Kernel
from tests.devices.test_backends import NATIVE, clean_registry  # noqa: F401
from tests.support import noise, same
from tests.support.batches import Plan, check_batches, on_host, run_batch
from tests.support.environment import KINDS, require
from tests.support.kernel_cases import GENERATED, VISION, as_if_large, case, edges
from tests.support.poison import poisoned
from tests.support.twins import twin

IMAGE = noise((21, 67))
WITH_HOST_NODES = "letterbox", "crops", "detections", "instance_masks", "keypoints", "rotated_boxes"
ON_DEVICE = {name: each for name, each in (GENERATED | VISION).items() if name not in WITH_HOST_NODES}


def motion(s):
    boxes = n.blobs(n.foreground(s, 25), min_area=2, capacity=16)
    return n.draw_boxes(s, boxes, thickness=1), boxes


QUICK = {
    "motion": case(motion, np.pad(noise((9, 20)) | 128, ((5, 12), (7, 30)))),
    "several planes": case(lambda s: n.gaussian(s), noise((3, 9, 20, 2))),
    **{name: ON_DEVICE[name] for name in ("edges", "state", "histogram", "lookup")},
}


def opencl(variant):
    """PoCL's own device merges by host addresses, and its twins as a discrete GPU does."""
    real = require("cl")
    return catalog.resolve(real if variant == "cl" else twin(real, copying=True, gpu=variant == "gpu cl"))


@pytest.fixture(params=[*KINDS, "copying cl", "copying gles"])
def backend(request):
    copying, _, kind = request.param.rpartition(" ")
    return catalog.resolve(twin(require(kind), copying=True) if copying else require(kind))


@pytest.fixture(params=["cl", "copying cl"])
def merging(request):
    backend = opencl(request.param)
    if backend.is_gpu and backend.allocator().shares_memory:
        pytest.skip("each frame in shared memory is a buffer of its own")
    return backend


@pytest.fixture
def open_context():
    contexts = []
    yield lambda backend, slots=2: contexts.append(backend.setup_context(slots)) or contexts[-1]
    for context in contexts:
        context.close()


@pytest.mark.parametrize("name", QUICK)
def test_a_merged_batch_equals_separate_jobs(merging, name):
    with poisoned():
        plan, saved = check_batches(merging, QUICK[name])
    assert saved == 2 * 2 * plan.launches


@pytest.mark.parametrize("kind", ["cpu", "gles"])
def test_a_batch_equals_separate_jobs_on_a_device_that_merges_nothing(kind):
    assert check_batches(catalog.resolve(require(kind)), QUICK["state"])[1] == 0


@pytest.mark.heavy
@pytest.mark.parametrize("variant", ["cl", "gpu cl"])
@pytest.mark.parametrize("name", ON_DEVICE)
def test_every_pixel_kernel_can_be_merged(variant, name):
    backend = opencl(variant)
    with as_if_large():
        plan, saved = check_batches(backend, ON_DEVICE[name])
    assert saved == 2 * 2 * plan.launches or (backend.is_gpu and backend.allocator().shares_memory)


def test_only_jobs_with_equal_arguments_merge(merging, open_context):
    level, levels = Param(0), [50, 200, 50, 120, 200, 50]
    plan, context = Plan(merging, lambda s: n.threshold(s, level), IMAGE), open_context(merging)
    sources = plan.bind(len(levels))
    for seed, (source, value) in enumerate(zip(sources, levels, strict=True)):
        source.load(noise(IMAGE.shape, seed=seed)).arguments = plan.arguments(params={level: value})
    run_batch(context, [source.job for source in sources])
    for seed, (source, value) in enumerate(zip(sources, levels, strict=True)):
        same(source.take()[0], (noise(IMAGE.shape, seed=seed) > value) * np.uint8(255))
    assert context.saved_launches == 3


def test_a_gpu_merges_only_tensors_of_one_buffer(open_context):
    backend = opencl("copying cl")
    plan, context = Plan(backend, n.bitwise_not, IMAGE), open_context(backend)
    sources = [
        source for pair in zip(plan.bind(2), plan.bind(2), strict=True) for source in pair
    ] + plan.bind(1)
    run_batch(context, [source.load(IMAGE + k) for k, source in enumerate(sources)])
    for k, source in enumerate(sources):
        same(source.take()[0], ~(IMAGE + k))
    assert context.saved_launches == 2


def test_batches_of_every_size_overlap_on_one_program(merging, open_context):
    """PoCL would abort the process if one kernel ran on two sizes of grid at once."""
    plan, context = Plan(merging, edges, IMAGE), open_context(merging, 4)
    sources, random = plan.bind(40), np.random.default_rng(0)
    run_batch(context, [sources[0].load(IMAGE)])
    [expected], programs = sources[0].take(), len(merging._programs._programs)
    for largest in range(1, 11):
        chosen = [sources[k] for k in random.permutation(len(sources))]
        batches = [chosen[10 * slot :][: max(1, largest - slot)] for slot in (3, 2, 1, 0)]
        ends = [context.submit_batch(k, [s.load(IMAGE) for s in each])[0] for k, each in enumerate(batches)]
        for end, batch in zip(ends, batches, strict=True):
            end.result()
            for source in batch:
                same(source.take()[0], expected)
                source.job.downloads[0][0].memory[:] = 1
    assert len(merging._programs._programs) == programs


@pytest.mark.usefixtures("clean_registry")
@pytest.mark.parametrize(
    "source",
    [NATIVE, "void invert() {\n    store(out0, global_x, 9 + int(get_global_id(2)));\n}"],
    ids=["plain", "dialect"],
)
def test_a_kernel_that_reads_the_grid_itself_is_not_merged(merging, open_context, source):
    aclflow.register(n.threshold, merging.kind)(lambda _: Launch(source, "invert", grid=(35,), group=(1,)))
    plan, context = Plan(merging, lambda s: n.threshold(s, Param(1)), noise((5, 7))), open_context(merging)
    sources = plan.bind(1) + plan.bind(1) if source is NATIVE else plan.bind(2)
    run_batch(context, [each.job for each in sources])
    assert all((each.take()[0] == 9).all() for each in sources)
    assert context.saved_launches == 0


@pytest.mark.usefixtures("clean_registry")
def test_plain_opencl_is_refused_part_of_a_buffer(open_context):
    backend = opencl("copying cl")
    aclflow.register(n.threshold, backend.kind)(lambda _: Launch(NATIVE, "invert", grid=(35,), group=(1,)))
    plan = Plan(backend, lambda s: n.threshold(s, Param(1)), noise((5, 7)))
    with pytest.raises(DeviceError, match="part of a buffer"):
        run_batch(open_context(backend), [each.job for each in plan.bind(2)])


def test_each_job_waits_for_its_own_earlier_batch(backend, open_context):
    image = noise((600, 800))
    plan, context = Plan(backend, lambda s: n.median(s, 5), image), open_context(backend, 3)
    [read], [(written, _)] = plan.program.inputs.values(), plan.program.outputs.values()
    firsts, seconds = plan.bind(2), plan.bind(2)
    for slot, (first, second) in enumerate(zip(firsts, seconds, strict=True)):
        second.job.uploads, second.job.tensors[read] = [], first.job.tensors[written]
        [second.job.after] = context.submit_batch(slot, [first.load(image + slot)])
    run_batch(context, [second.job for second in seconds], 2)
    for k, second in enumerate(seconds):
        same(second.take()[0], cv2.medianBlur(cv2.medianBlur(image + k, 5), 5))


@pytest.mark.parametrize("late", [False, True])
def test_a_callback_is_called_when_its_batch_has_ended(backend, open_context, late):
    plan, context, seen = Plan(backend, n.bitwise_not, IMAGE), open_context(backend), []
    sources, called = plan.bind(2), threading.Event()
    completion = context.submit_batch(1, [source.load(IMAGE) for source in sources])[1]
    if late:
        completion.result()
    completion.add_done_callback(lambda ended: (seen.append(ended.done()), called.set()))
    assert called.wait(60) and seen == [True]
    same(sources[1].take()[0], ~IMAGE)


def test_a_callback_that_fails_spoils_no_other(caplog):
    completion, seen = HostCompletion(), []
    completion.add_done_callback(lambda _: 1 / 0)
    completion.add_done_callback(seen.append)
    completion.finish()
    assert seen == [completion] and "ZeroDivisionError" in caplog.text


@pytest.mark.usefixtures("clean_registry")
def test_an_exception_in_numpy_reaches_only_its_job(open_context):
    aclflow.register("box", "cpu")(lambda _: lambda image: image + 0 // int(image[0, 0]))
    backend = catalog.resolve("cpu")
    sources = Plan(backend, n.box, np.uint8([[1]])).bind(3)
    jobs = [source.load(np.uint8([[value]])) for source, value in zip(sources, (4, 0, 6), strict=True)]
    first, second, third = open_context(backend).submit_batch(0, jobs)
    with pytest.raises(ZeroDivisionError):
        second.result()
    first.result(), third.result()
    assert [sources[k].take()[0].item() for k in (0, 2)] == [4, 6]


def test_an_instance_keeps_no_frame_and_follows_each_new_one(backend, open_context):
    """Each frame's buffers are freed before the next are made, so a driver reuses their handles."""
    plan, context = Plan(backend, n.bitwise_not, IMAGE), open_context(backend)
    [read], [source], allocator = plan.program.inputs.values(), plan.bind(1), backend.allocator()
    for k in range(4):
        view = on_host(backend, IMAGE + k)
        tensor = allocator.share(view) if allocator.shares_memory else backend.create_tensor(IMAGE.size)
        source.job.uploads, source.job.tensors[read] = [(view, tensor)], tensor
        completion = context.submit(0, source.job)
        completion.result()
        same(source.take()[0], ~(IMAGE + k))
        memory = weakref.ref(view.memory.base)
        source.job.uploads = source.job.tensors[read] = view = tensor = None
        gc.collect()
        assert memory() is None


def test_memory_lives_until_its_job_ends_even_if_all_else_is_dropped(open_context):
    backend = opencl("copying cl")
    context, tensor, array = open_context(backend), backend.create_tensor(IMAGE.size), IMAGE.flatten()
    context.submit(0, Job([(HostView(array), tensor)], (), {}, {}, ()))
    held, received = weakref.ref(array), on_host(backend, np.zeros_like(array))
    del array
    assert held() is not None
    context.submit(0, Job((), (), {}, {}, [(received, tensor)])).result()
    same(received.memory, IMAGE.flatten())
    assert held() is None


@pytest.mark.parametrize("count", [1, 16])
def test_a_batch_on_opencl_takes_few_python_calls(merging, open_context, count, request):
    if request.config.getoption("poison"):
        pytest.skip("poison adds calls")
    plan, context, events = Plan(merging, motion, *QUICK["motion"].inputs), open_context(merging), []
    jobs = [source.job for source in plan.bind(count)]
    for _ in range(2):
        run_batch(context, jobs)
    sys.setprofile(lambda _, event, __: events.append(event))
    try:
        completion = context.submit_batch(0, jobs)[0]
        completion.done()
        completion.result()
    finally:
        sys.setprofile(None)
    # A plan that launches one program on two grids costs PoCL a call for each.
    assert events.count("call") <= 15


def test_the_small_results_of_a_batch_are_read_with_one_command_for_each_buffer(open_context, monkeypatch):
    backend, reads = opencl("copying cl"), []
    context, data = open_context(backend), noise((2, 16, 512))
    buffers = [backend.create_tensor(each.nbytes) for each in data]
    uploads = [(on_host(backend, each), buffer) for each, buffer in zip(data, buffers, strict=True)]
    context.submit(0, Job(uploads, (), {}, {}, ())).result()
    read = queues._HOLDING_GIL.read
    monkeypatch.setattr(queues._HOLDING_GIL, "read", lambda *args: reads.append(args[4]) or read(*args))

    def submit(rows):
        views = {(k, row): on_host(backend, np.zeros(100, "uint8")) for row in rows for k in (0, 1)}
        downloads = [
            (view, backend.create_subtensor(buffers[k], 512 * row, 100)) for (k, row), view in views.items()
        ]
        return context.submit(0, Job((), (), {}, {}, downloads)), views

    # The second finds the queue's memory in use, and the third finds it free again.
    for batches in [[9, 3, 14, 5], [0, 1, 2, 15]], [[4, 5, 6, 7, 8]]:
        for completion, views in reversed([submit(rows) for rows in batches]):
            completion.result()
            for place, view in views.items():
                same(view.memory, data[place][:100])
    assert reads == [11 * 512 + 100] * 2 + [100] * 8 + [4 * 512 + 100] * 2


def test_a_launch_that_the_driver_refuses_is_an_error(monkeypatch):
    def with_huge_groups(kernel, *args, make=Kernel.__init__):
        make(kernel, *args)
        kernel.grid[0] = kernel.group[0] = 1 << 20

    monkeypatch.setattr(Kernel, "__init__", with_huge_groups)
    with pytest.raises(DeviceError, match="INVALID_WORK_"):
        aclflow.Graph(out=n.add(n.input("image"), 1)).apply(image=IMAGE, device=require("cl"), strict=True)


def test_waiting_by_sleeping_delivers_every_frame(monkeypatch):
    """Only NVIDIA's driver is waited for in this way, so no other test reaches it."""
    backend = catalog.resolve(require("cl"))
    monkeypatch.setattr(backend._shared, "spins", True)
    images = [noise((300, 400), seed=seed) for seed in range(20)]
    with aclflow.Graph(out=n.median(n.frames(images), 5)).run(backend.name, strict=True) as run:
        for frame, image in zip(run, images, strict=True):
            same(frame["out"], cv2.medianBlur(image, 5))
