"""With `auto`, a device that fails hands over to the next. With any other choice it is an error."""

import itertools
import json

import numpy as np
import pytest
import trio

import aclflow
from aclflow import DeviceError, Graph
from aclflow import nodes as n
from aclflow.compiler import registry
from tests.support import finish, noise, same
from tests.support.faults import CALLS, Broken, flaky_devices, nothing_leaked

SHAPE = (130, 140)  # large enough to be lent from the pool
COUNT = 12


@pytest.fixture
def devices():
    with flaky_devices("first", "second", "third") as devices, nothing_leaked(*devices):
        yield devices


def numbered(count=COUNT):
    return [np.full(SHAPE, index, "uint8") for index in range(count)]


def marks(frames):
    return [frame.index for frame in frames if frame.discontinuity]


def check_previous(frames, count=COUNT):
    assert [frame.index for frame in frames] == list(range(count))
    for frame in frames:
        assert (frame["before"] == frame.index - (frame.index > 0 and not frame.discontinuity)).all()


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("options", [{"depth": 4}, {"depth": 3, "fuse": False}, {"memory_limit": 10**6}])
def test_a_failure_in_any_call_loses_and_doubles_nothing(devices, tmp_path, call, options):
    """Values cross the host, stay on the device between stages, and pass a gate and a sink."""
    first, seen = devices[0], []

    def through(image):
        seen.append(int(image[0, 0]))
        return image

    source = n.frames(numbered())
    brighter = n.add(source, 1)
    total = n.add(n.map(through, n.add(source, 2)), brighter)
    graph = Graph(
        n.write_jsonl(tmp_path / "out", {"lit": n.count_nonzero(total)}),
        total=total,
        before=n.previous(source),
        odd=n.add(n.when(n.map(lambda image: image[0, 0] % 2, source), brighter), 9),
        scratch=n.equalize(brighter),
    )
    for after in (0, 2, 13, 22):
        first.break_at(call, after)
        seen.clear()
        frames, _, plan = finish(graph, "auto", **options)
        check_previous(frames)
        assert seen == list(range(2, COUNT + 2))
        lines = [json.loads(line)["index"] for line in (tmp_path / "out").read_text().splitlines()]
        assert lines == list(range(COUNT))
        for index, frame in enumerate(frames):
            assert (frame["total"] == 2 * index + 3).all()
            assert (frame["odd"] == index + 10).all() if index % 2 else frame["odd"] is None
        if "first failed and handed over to second" in plan:
            assert len(marks(frames)) == (call != "setup_context")
            assert "on first" not in plan
        else:  # there were fewer such calls, or a reader did without the memory
            assert (marks(frames), after > 0) == ([], True)


def test_the_log_the_plan_and_the_statistics_follow_each_handover(devices, caplog):
    for device in devices[:2]:
        device.break_at("run", 4)
    source = n.frames(numbered())
    with Graph(before=n.previous(source)).run() as run:
        frames = list(run)
    check_previous(frames)
    assert marks(frames) == [4, 8]
    said = [record.message for record in caplog.records]
    assert [line.partition(":")[0] for line in said] == [
        "first failed and handed over to second",
        "second failed and handed over to third",
    ]
    assert all(line in run.explain() and "Broken" in line and "test_handover.py" in line for line in said)
    assert [stage.device for stage in (*run.plan().stages, *run.stats().stages.values())] == ["third"] * 2
    assert list(run.stats().devices) == ["first", "second", "third"]


def test_the_last_frame_can_hand_over_to_a_real_device(devices, every_device):
    for device in devices:
        device.break_at("run", COUNT - 1 if device is devices[0] else 0)
    frames, stats, _ = finish(Graph(before=n.previous(n.frames(numbered()))), "auto")
    check_previous(frames)
    assert marks(frames) == [COUNT - 1]
    assert stats.devices[aclflow.available_devices()[3]].launches


def test_frames_are_read_into_the_next_devices_memory(devices):
    devices[0].break_at("run", 3)
    with Graph(out=n.add(n.frames(itertools.repeat(noise(SHAPE))), 1)).run(depth=2) as run:
        counts = [devices[0].calls["allocate_host"] for _ in itertools.islice(run, 60)]
        assert run._executor._context.pools.device.backend is devices[1]
    assert counts[20] == counts[-1]


def test_each_source_is_marked_once_and_a_later_one_is_not(devices):
    devices[0].break_at("run", 20)
    merged = n.merge({name: n.frames(numbered(40 if name == "a" else 25)) for name in "abcde"})
    with Graph(before=n.previous(merged)).run(depth=3) as run:
        frames = []
        for frame in run:
            frames.append(frame)
            if (frame.source, frame.index) == ("a", 39):
                run.add_source("late", n.frames(numbered()))
    for name in (*"abcde", "late"):
        own = [frame for frame in frames if frame.source == name]
        check_previous(own, {"a": 40, "late": COUNT}.get(name, 25))
        assert len(marks(own)) == (name != "late")


def test_a_source_that_ends_during_a_handover_keeps_one_file(devices, tmp_path):
    for after in range(4):
        devices[0].break_at("run", after)
        merged = n.merge({name: n.frames([noise((16, 16))] * 2) for name in "ab"})
        (folder := tmp_path / str(after)).mkdir()
        assert len(finish(Graph(n.write_video(merged, folder / "{source}.mkv")), "auto", depth=8)[0]) == 4
        assert sorted(path.name for path in folder.iterdir()) == ["a.mkv", "b.mkv"]


def test_a_users_state_restarts_on_the_marked_frame_or_not_at_all(devices):
    devices[0].break_at("run", 5)

    def counter():
        counts = itertools.count()
        return lambda _: next(counts)

    source = n.frames(numbered())
    ahead = n.stateful(counter, source, restart=True)
    behind = n.stateful(counter, n.add(source, ahead), restart=True)
    frames = finish(Graph(ahead=ahead, behind=behind), "auto", depth=4)[0]
    assert marks(frames) == [5]
    assert [frame["ahead"] for frame in frames] == list(range(COUNT))
    assert [frame["behind"] for frame in frames] == [*range(5), *range(COUNT - 5)]


def test_a_frames_results_agree_when_a_later_stage_fails(devices):
    """`previous` is ahead of the failure. What a function has read of it stays, and the rest starts afresh."""
    merged = n.merge({"a": n.frames(numbered())})
    read = n.previous(n.add(merged, 1))
    copy = n.map(np.copy, read)
    graph = Graph(before=n.previous(merged), read=read, copy=copy, later=n.add(copy, 0))
    for after in range(6, 14):
        devices[0].break_at("run", after)
        frames = finish(graph, "auto", depth=4)[0]
        check_previous(frames)
        assert len(marks(frames)) == 1
        assert all((frame["read"] == frame["copy"]).all() for frame in frames)


@pytest.mark.parametrize("call", ["configure", "create_tensor", "submit", "run"])
def test_a_network_hands_over_with_its_weights(devices, call):
    tensors = [noise((1, 2, 6, 6), "float32", seed) for seed in range(20)]
    weights = noise((3, 2, 3, 3), "float32") / 100
    graph = Graph(out=n.nn.relu(n.nn.convolution(n.add(n.frames(tensors), 1), weights)))
    expected = finish(graph)[0]
    for after in (0, 1, 8):
        devices[0].break_at(call, after)
        frames = finish(graph, "auto", depth=6)[0]
        for frame, other in zip(frames, expected, strict=True):
            same(frame["out"], other["out"], 1e-2)
        assert len(marks(frames)) == 1 or (after and call in ("configure", "create_tensor"))


async def test_no_submitted_frame_fails_with_its_device(devices):
    devices[0].break_at("run", 7)
    results = {}

    async def client(value):
        results[value] = (await run.submit(image=np.full(SHAPE, value, "uint8")))["out"].max()

    async with Graph(out=n.add(n.input("image"), 1)).run(depth=4) as run, trio.open_nursery() as nursery:
        for value in range(20):
            nursery.start_soon(client, value)
    assert results == {value: value + 1 for value in range(20)}
    assert "handed over" in run.explain()


def test_a_registered_implementation_that_fails_hands_over(devices, monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    aclflow.register("box", "first")(lambda _: lambda image: image + 0 // int(image[0, 0] - np.int64(6)))
    frames = finish(Graph(out=n.box(n.frames(numbered()))), "auto")[0]
    assert ([frame["out"].max() for frame in frames], marks(frames)) == (list(range(COUNT)), [6])
    aclflow.register("box", "first")(lambda _: 1 / 0)
    assert marks(finish(Graph(out=n.box(n.frames(numbered()))), "auto")[0]) == [0]


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("choice", ["named", "pinned", "strict"])
def test_a_device_that_was_asked_for_fails_the_run(devices, call, choice):
    devices[0].break_at(call, 6 if call in ("submit", "run") else 0)
    source, indices = n.frames(numbered()), []
    graph = Graph(out=n.equalize(source, device="first" if choice == "pinned" else None))
    with (
        pytest.raises(DeviceError, match="first is gone") as caught,
        graph.run("first" if choice == "named" else "auto", strict=choice == "strict", depth=1) as run,
    ):
        indices.extend(frame.index for frame in run)
    assert isinstance(caught.value.__cause__, Broken)
    assert indices == list(range(6 if call in ("submit", "run") else 0))
    assert not devices[1].calls


def test_a_wrong_frame_or_a_low_limit_is_no_failure_of_the_device(devices):
    with pytest.raises(aclflow.GraphError):
        finish(Graph(out=n.equalize(n.frames([noise(SHAPE, "float32")]))), "auto")
    with pytest.raises(DeviceError, match=r"on first .* over memory_limit"):
        finish(Graph(out=n.equalize(n.frames(numbered()))), "auto", memory_limit=100)
    assert not devices[1].calls


@pytest.mark.parametrize("fuse", [True, False])
def test_later_frames_make_room_for_a_value_that_has_grown(devices, fuse):
    source = n.frames(numbered(30))
    before = n.previous(source)
    grown = n.map(
        lambda image: np.ones((8, 8) if image[0, 0] < 15 else (330, 330), "uint8"), n.add(source, 0)
    )
    graph = Graph(out=n.add(grown, 1), before=n.add(n.map(np.zeros_like, source), before))
    frames, stats, _ = finish(graph, "first", depth=8, fuse=fuse, memory_limit=600_000)
    check_previous(frames, 30)
    assert [frame["out"].sum() for frame in frames] == [2 * 8 * 8] * 15 + [2 * 330 * 330] * 15
    assert (marks(frames), stats.devices["first"].peak_bytes <= 600_000) == ([], True)
