"""Many sources in one graph: merge, adding and removing sources, and what a source may tell its run."""

import asyncio
import gc
import itertools
import logging
import threading
import time
import weakref
from collections import Counter, defaultdict

import numpy as np
import pytest
import trio

from aclflow import Graph, GraphError, Item, Param, SourceError
from aclflow import nodes as n
from aclflow.graph.operations import Read, Write
from aclflow.graph.protocols import GeneratorSource, Sink, Source
from aclflow.graph.values import Capture, Datum
from aclflow.nodes.build.construction import add_node, named_output
from tests.support import device_stats, finish, noise, same


def flat(*values, shape=(4, 40)):
    return [np.full(shape, value, "uint8") for value in values]


def endless(value=0, shape=(4, 40), **options):
    return n.frames(lambda: itertools.repeat(np.full(shape, value, "uint8")), **options)


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def by_source(frames, read):
    found = defaultdict(list)
    for frame in frames:
        found[frame.source].append(read(frame))
    return found


def feed(read, label="feed", **options):
    return named_output(add_node(Read(GeneratorSource.factory(read), label, **options)), "x")


def test_sources_of_different_sizes_keep_their_own_order_and_state(device):
    images = {
        name: [noise(shape, seed=seed) for seed in range(count)]
        for name, shape, count in (("a", (9, 64), 7), ("b", (9, 64), 3), ("c", (150, 128), 5))
    }
    images["b"] = [255 - each for each in images["b"]]
    merged = n.merge({name: n.frames(each) for name, each in images.items()})
    graph = Graph(before=n.previous(merged), name=n.source(merged), kept=n.hold(n.every(merged, 2)))
    frames, stats, _ = finish(graph, device)
    assert by_source(frames, lambda f: f.index) == {name: list(range(len(v))) for name, v in images.items()}
    for frame in frames:
        same(frame["before"], images[frame.source][max(frame.index - 1, 0)])
        same(frame["kept"], images[frame.source][frame.index // 2 * 2])
        assert (frame["name"], frame.discontinuity) == (frame.source, False)
    assert {name: (each.frames, each.state) for name, each in stats.sources.items()} == {
        name: (len(each), "ended") for name, each in images.items()
    }


@pytest.mark.parametrize("limit", range(600_000, 2_000_000, 170_000))
def test_sizes_that_alternate_fit_a_memory_limit(limit):
    def late(side):
        time.sleep(side / 10_000)
        yield from flat(*range(20), shape=(side, 200))

    merged = n.merge({str(side): n.frames(late(side)) for side in (100, 300)})
    frames, stats, _ = finish(Graph(before=n.previous(n.add(merged, 1))), memory_limit=limit)
    assert list(by_source(frames, lambda f: f["before"][0, 0]).values()) == [[1, *range(1, 20)]] * 2
    assert device_stats(stats, "cpu").peak_bytes <= limit


def test_a_camera_that_joins_takes_memory_from_the_slots():
    graph = Graph(before=n.previous(n.add(n.merge({"0": endless(shape=(300, 200))}), 1)))
    with graph.run("cpu", depth=16, memory_limit=1_500_000) as run:
        for name in "1234":
            list(itertools.islice(run, 40))
            run.add_source(name, endless(shape=(300, 200)))
            next(frame for frame in run if frame.source == name)
        assert device_stats(run.stats(), "cpu").peak_bytes <= 1_500_000


def test_sources_of_different_sizes_are_in_flight_together_under_a_memory_limit():
    merged = n.merge({str(side): endless(shape=(side, 200)) for side in (100, 300)})
    seen = []
    with Graph(n=n.map(seen.append, n.add(merged, 1))).run("cpu", memory_limit=1 << 30) as run:
        taken = 0
        while min(each.frames for each in run.stats().sources.values()) < 5:
            next(run)
            taken += 1
        until(lambda: len(seen) >= taken + 4)


def test_a_change_of_size_restarts_that_source_alone():
    merged = n.merge({"a": n.frames(flat(1, 2) + flat(3, 4, shape=(2, 2))), "b": n.frames(flat(5, 6, 7, 8))})
    seen = by_source(finish(Graph(p=n.previous(merged)))[0], lambda f: (f["p"][0, 0], f.discontinuity))
    assert seen["a"] == [(1, False), (1, False), (3, True), (3, False)]
    assert seen["b"] == [(5, False), (5, False), (6, False), (7, False)]


def test_video_is_rgb_beside_sources_of_other_kinds(tmp_path):
    with Graph(n.write_video(n.pattern(width=64, height=48, count=3), tmp_path / "v.mp4")).run("cpu") as run:
        run.wait()

    def graph(s):
        return Graph(plain=s, mapped=n.map(lambda value: value, s))

    alone = finish(graph(n.video(tmp_path / "v.mp4")))[0]
    merged = n.merge({"gray": n.frames(flat(7)), "words": n.frames(["hello"])})
    with graph(merged).run("cpu") as run:
        run.add_source("video", n.video(tmp_path / "v.mp4"))
        seen = by_source(run, dict)
    assert seen["words"] == [{"plain": "hello", "mapped": "hello"}]
    same(seen["gray"][0]["plain"], flat(7)[0])
    for got, expected in zip(seen["video"], alone, strict=True):
        assert got["plain"].shape == (48, 64, 3)
        same(got["plain"], expected["plain"])
        same(got["mapped"], expected["plain"])
    plan = finish(Graph(gray=n.convert(n.merge({"v": n.video(tmp_path / "v.mp4")}), "gray")))[2]
    assert "i420" in plan
    assert "rgb" not in plan


def test_busy_sources_take_turns():
    merged = n.merge({str(k): endless(shape=(4 + 60 * k, 40)) for k in range(4)})
    with Graph(name=n.source(merged)).run("cpu", depth=4) as run:
        admission, order = run._executor._context.admission, []
        for _ in range(44):
            until(lambda: len(run._executor._results.ready) == 4 and len(admission.ready) == 4)
            order.append(next(run).source)
    assert Counter(order[12:]) == dict.fromkeys("0123", 8)


def test_every_frame_of_a_live_source_is_delivered_or_counted():
    counts = {"a": 40, "b": 70}
    merged = n.merge({name: n.frames(range(count), live=True) for name, count in counts.items()})
    with Graph(value=merged).run("cpu") as run:
        until(lambda: all(each.state == "ended" for each in run.stats().sources.values()))
        frames = list(run)
    assert all(frame["value"] == frame.index for frame in frames)
    for name, each in run.stats().sources.items():
        indices = by_source(frames, lambda f: f.index)[name]
        assert (each.frames, each.frames + each.dropped) == (len(indices), counts[name])
        assert indices[-1] == counts[name] - 1
    assert run.stats().dropped == 110 - len(frames) > 100


def dying(count):
    yield from range(count)
    raise OSError("unplugged\nforged")


def test_cameras_that_die_stall_or_jump_leave_the_others_alone(caplog):
    release = threading.Event()
    merged = n.merge(
        {
            "dies": n.frames(dying(0), live=True),
            "stalls": n.frames(iter(release.wait, True), live=True),
            "jumps": n.frames([Item(0, time) for time in (5, 1e9, -7, 5)]),
            "good": n.frames(range(60)),
        }
    )
    with caplog.at_level(logging.WARNING, "aclflow"), Graph(value=merged).run("cpu") as run:
        frames = list(itertools.islice(run, 64))
        until(lambda: run.stats().sources["dies"].state == "failed")
        assert run.stats().sources["stalls"].state == "connecting"
        release.set()
        assert list(run) == []
    times = by_source(frames, lambda f: f.time)
    assert (times["good"], times["jumps"]) == ([k / 30 for k in range(60)], [5, 1e9, -7, 5])
    assert not any(frame.discontinuity for frame in frames)
    assert "unplugged" in run.stats().sources["dies"].error
    [message] = caplog.messages
    assert "'dies'" in message
    assert message.isprintable()


@pytest.mark.parametrize(
    ("sources", "count", "message"),
    [
        (lambda: {"a": n.video("none.mp4"), "b": n.frames(range(30))}, 30, "'a'.*none.mp4"),
        (lambda: {"a": n.frames(dying(2)), "b": n.frames(range(30))}, 32, "unplugged"),
        (lambda: {name: n.frames(dying(0), live=True) for name in "ab"}, 0, "unplugged"),
    ],
)
def test_a_lost_file_or_the_loss_of_every_camera_is_raised_at_the_end(sources, count, message):
    frames = []
    with pytest.raises(SourceError, match=message), Graph(value=n.merge(sources())).run("cpu") as run:
        frames.extend(run)
    assert len(frames) == count


def cropped(**sources):
    return Graph(part=n.crop(n.merge(sources), x=0, y=0, width=8, height=4))


@pytest.mark.parametrize("count", [1, 50])
def test_a_file_that_the_graph_cannot_take_is_raised_after_the_others(count):
    graph, frames = (
        cropped(tiny=n.frames(flat(*range(count), shape=(2, 2))), fine=n.frames(flat(*range(30)))),
        [],
    )
    with pytest.raises(GraphError, match=r"crop.*'tiny'"), graph.run("cpu") as run:
        frames.extend(run)
    assert [frame["part"][0, 0] for frame in frames] == list(range(30))


def test_a_camera_that_the_graph_cannot_take_fails_alone(caplog):
    with cropped(tiny=endless(shape=(2, 2), live=True), fine=n.frames(flat(*range(30)))).run("cpu") as run:
        assert [frame["part"][0, 0] for frame in run] == list(range(30))
        assert run.stats().sources["tiny"].state == "failed"
    [message] = caplog.messages
    assert "crop" in message
    with pytest.raises(GraphError, match="crop"):
        finish(cropped(a=endless(shape=(2, 2), live=True), b=n.frames(flat(1, shape=(2, 2)), live=True)))


@pytest.mark.parametrize("processes", [None, 1])
def test_a_source_has_its_own_params_from_its_first_frame(processes):
    step = Param(1, name="step")
    run = Graph(image=n.add(n.merge({"a": n.frames(flat(10))}), step)).run("cpu", processes=processes)
    run.set({step: 5}, source="a")
    with run:
        for wrong in ({step: "x"}, {Param(2): 1}, {"stride": 1}, [step]):
            with pytest.raises(GraphError, match="add_source"):
                run.add_source("b", n.frames(flat(90)), params=wrong)
        run.add_source("b", n.frames(flat(20, 20)), params={"step": 7})
        run.add_source("d", endless(), params={step: 2})
        with pytest.raises(GraphError, match="already named"):
            run.add_source("d", endless(), params={step: 3})
        run.remove_source("d")
        run.add_source("c", n.frames(flat(30)))
        seen = by_source(run, lambda f: f["image"][0, 0])
    assert set(seen.pop("d", [])) <= {2}
    assert seen == {"a": [15], "b": [27, 27], "c": [31]}


def test_params_follow_their_source_and_go_with_it():
    step = Param(1)
    run = Graph(image=n.add(n.merge({name: n.frames(flat(10, 10)) for name in "ab"}), step)).run("cpu")
    run.set({step: 5}, source="a")
    with run:
        seen = by_source(itertools.islice(run, 4), lambda f: f["image"][0, 0])
        assert seen == {"a": [15, 15], "b": [11, 11]}
        run.add_source("c", endless(20))
        run.set({step: 7}, source="c")
        next(frame for frame in run if frame["image"][0, 0] == 27)
        run.remove_source("c")
        run.add_source("c", n.frames(flat(30)))
        assert list(run)[-1]["image"][0, 0] == 31


class Tally:
    calls = 0

    def __call__(self, _):
        self.calls += 1
        return self.calls


class Log(Sink):
    def __init__(self):
        self.events = []

    def write(self, info, *_):
        self.events.append((info.source, info.index, info.metadata))

    def end_source(self, source):
        self.events.append((source, "gone"))

    def close(self):
        pass


def test_sources_that_come_and_go_leave_nothing_behind(device, run_threads):
    merged, log = n.merge({}), Log()
    alive = weakref.WeakSet()

    def tally():
        alive.add(made := Tally())
        return made

    graph = Graph(
        add_node(Write(lambda: log), [merged]), p=n.previous(merged), calls=n.stateful(tally, merged)
    )
    held = []
    with graph.run(device, depth=3) as run:
        for turn in range(1, 13):
            name = "same" if turn % 3 else f"camera {turn}"
            run.add_source(name, endless(turn, (150, 128)))
            first = next(frame for frame in run if frame.index == 0)
            assert (first.source, first["p"][0, 0], first["calls"]) == (name, turn, 1)
            assert [frame["calls"] for frame in itertools.islice(run, 7)] == list(range(2, 9))
            del first
            run.remove_source(name)
            held.append(device_stats(run.stats(), device).bytes_held)
        assert run.stats().sources == {}
        run.add_source("last", n.frames([]))
        list(run)
        until(lambda: "aclflow frames" not in run_threads())
        assert not alive
        assert not run._executor._context.pools._pools
    assert max(held[6:]) <= max(held[:6]) + 4 * 150 * 128
    same_name = [event[1] for event in log.events if event[0] == "same"]
    assert all((now == 0) == (last == "gone") for last, now in itertools.pairwise(same_name))
    assert same_name.count("gone") == 8


def test_a_source_that_has_gone_lets_go_of_its_frames():
    images = flat(1, 2, 3)
    watched = weakref.ref(images[0])
    with Graph(image=n.merge({"stays": endless()})).run("cpu") as run:
        run.add_source("goes", n.frames(images))
        del images
        next(frame for frame in run if frame.source == "goes")
        run.remove_source("goes")
        gc.disable()
        try:
            until(lambda: watched() is None)
        finally:
            gc.enable()


def test_a_source_may_follow_the_last_frame_and_an_empty_merge_waits():
    with Graph(value=n.merge({})).run("cpu") as run:
        threading.Timer(0.05, run.add_source, ("0", n.frames([0]))).start()
        seen = []
        for frame in run:
            seen.append(frame["value"])
            until(lambda frame=frame: run.stats().sources[frame.source].state == "ended")
            if len(seen) < 4:
                run.add_source(str(len(seen) % 2), n.frames([len(seen)]))
        assert seen == [0, 1, 2, 3]
        with pytest.raises(GraphError, match="has ended"):
            run.add_source("late", n.frames([0]))


def test_removing_the_last_source_ends_a_merge_that_began_with_some():
    with Graph(value=n.merge({"a": endless()})).run("cpu", depth=3) as run:
        next(run)
        run.remove_source("a")
        assert len(list(run)) <= 3


@pytest.mark.parametrize("library", [trio, asyncio])
def test_adding_and_removing_may_be_awaited_or_not(library):
    closed = []

    async def silent():
        try:
            yield "once"
            await library.sleep(600)
        finally:
            closed.append(True)

    async def main():
        async with Graph(value=n.merge({})).run("cpu") as run:
            await run.add_source("a", n.frames(silent()))
            assert (await anext(run))["value"] == "once"
            run.remove_source("a")
            while not closed:
                await library.sleep(0.002)
            run.add_source("b", n.frames(silent()))
            assert (await anext(run)).source == "b"
            await run.remove_source("b")

    trio.run(main) if library is trio else asyncio.run(main())
    assert closed == [True, True]


def test_mistakes_are_named(tmp_path):
    camera = n.pattern(count=1)
    for build, message in (
        (lambda: n.merge([camera]), "a dict from names to sources"),
        (lambda: n.merge({3: camera}), "3 cannot name a source"),
        (lambda: n.merge({"a": "a.mp4"}), "such as n.video"),
        (lambda: n.merge({"a": n.add(camera, 1)}), "join the sources first"),
        (lambda: n.merge({"a": n.every(camera, 2)}), "join the sources first"),
        (lambda: n.merge({"a": n.input("image")}), "cannot be joined"),
        (lambda: n.merge({"a": n.merge({})}), "cannot be joined"),
        (lambda: n.merge({"a": (camera, n.pattern())}), "n.sync"),
        (lambda: n.add(n.merge({"a": camera}), camera), "n.merge or n.sync"),
        (lambda: n.sync(), "needs sources"),
        (lambda: n.sync(camera, camera, tolerance=-1), "tolerance=-1"),
    ):
        with pytest.raises(GraphError, match=message):
            build()
    merged, output = n.merge({"a": endless()}), tmp_path / "out.jsonl"
    with Graph(n.write_jsonl(output, {"at": n.time(merged)})).run("cpu") as run:
        for call, message in (
            (lambda: run.add_source("a", camera), "already named 'a'"),
            (lambda: run.add_source("b", n.video(output)), "is also the input"),
            (lambda: run.remove_source("b"), r"named 'b'; this run has \['a'\]"),
            (lambda: run.set({}, source="b"), "named 'b'"),
        ):
            with pytest.raises(GraphError, match=message):
                call()
        assert next(run).source == "a"
    with Graph(image=camera).run("cpu") as run, pytest.raises(GraphError, match=r"n\.merge"):
        run.add_source("b", camera)


def test_a_discontinuity_outlives_the_frame_that_is_dropped():
    def read(context):
        for number in range(9):
            if number == 5:
                context.report("reconnecting", "rtsp://user:secret@camera is silent")
                errors.append(run.stats().sources["feed"].error)
                context.count_damaged()
            yield Capture({"x": Datum(number)}, discontinuity=number == 5)
            until(lambda: run._executor.has_results() or number > 0)  # noqa: B023

    errors = []
    run = Graph(before=n.previous(n.map(int, feed(read, live=True)))).run("cpu", depth=1)
    with run:
        until(lambda: run.stats().sources["feed"].state == "ended")
        assert [(f.index, f.discontinuity, f["before"]) for f in run] == [(0, False, 0), (8, True, 8)]
    stats = run.stats().sources["feed"]
    assert (stats.dropped, stats.damaged, stats.reconnects) == (7, 1, 1)
    assert errors == ["rtsp://user:***@camera is silent"]


def test_envelopes_reach_sinks_and_no_frame_keeps_them():
    log, metadata = Log(), Tally()
    captures = [Capture({"x": Datum(1)}, metadata=metadata), Capture({})]
    values = feed(lambda _, captures=captures: (yield from iter(lambda: captures and captures.pop(0), [])))
    frames = finish(Graph(add_node(Write(lambda: log), [values]), x=values))[0]
    assert ([frame["x"] for frame in frames], log.events) == ([1, None], [("feed", 0, metadata)])
    reference = weakref.ref(metadata)
    del metadata, log.events[:]
    assert reference() is None


def test_one_source_may_carry_any_number_of_cameras():
    def read(_):
        for number in range(600):
            yield Capture({"x": Datum(number)}, source="steady", index=2 * number)
            yield Capture({"x": Datum(number)}, source=f"camera {number}")

    frames, stats, _ = finish(Graph(calls=n.stateful(Tally, feed(read))))
    assert [(f.index, f["calls"]) for f in frames[::2]] == [(2 * k, k + 1) for k in range(600)]
    assert [(f.source, f["calls"]) for f in frames[1::2]] == [(f"camera {k}", 1) for k in range(600)]
    assert (stats.frames, len(stats.sources), stats.sources["steady"].frames) == (1200, 256, 600)
    merged = n.merge({"rec": feed(lambda _: (Capture({}, source=name) for name in "aba"))})
    assert [frame.source for frame in finish(Graph(x=merged))[0]] == ["rec", "rec/b", "rec"]


def test_spawned_sources_fail_alone(caplog):
    events = []

    def client(name, *values):
        def read(context):
            yield from (Capture({"x": context.adopt(value, None)}) for value in values)
            context.wait_for_delivery()

        return read, name

    class Listener(Source):
        def __init__(self):
            events.append("open")

        def read(self, context):
            events.append("socket")
            context.spawn(*client("good", *flat(1, 2, 3)))
            context.spawn(*client("bad", "no image", *flat(9)))
            context.spawn(lambda _: dying(0), "broken")
            yield from ()

        def close(self):
            events.append("closed")

    graph = Graph(image=n.dilate(named_output(add_node(Read(Listener, "feed", spawns=True)), "x")))
    with caplog.at_level(logging.WARNING, "aclflow"), graph.run("cpu") as run:
        assert events[0] == "open"
        seen = by_source(run, lambda f: f["image"][0, 0])
    assert (seen["good"], events) == ([1, 2, 3], ["open", "socket", "closed"])
    states = {name: each.state for name, each in run.stats().sources.items()}
    assert states == {"good": "ended", "bad": "failed", "broken": "failed"}
    assert len(caplog.records) == 2


def test_a_frame_that_arrives_as_it_is_asked_for_does_not_end_the_run():
    asked = threading.Event()
    with Graph(out=n.map(lambda image: asked.wait(), n.merge({"a": n.frames(flat(1))}))).run("cpu") as run:
        results = run._executor._results
        assert results.take() is None
        asked.set()
        next(run)
        until(lambda: not run._executor._context.admission.in_flight)
        run.add_source("b", n.frames(flat(2)))
        assert [frame.source for frame in run] == ["b"]
