"""Users' own sources and sinks, and the other ways in which their code meets a run."""

import json
import threading
from importlib.metadata import version

import numpy as np
import pytest

import aclflow
from aclflow import Graph, GraphError, Item, Param, SinkError, SourceError
from aclflow import nodes as n
from tests.support import finish, noise, same
from tests.support.faults import nothing_leaked
from tests.support.feeds import PATIENCE, until


class Listed(aclflow.Source):
    def __init__(self, items):
        self.items, self.closes = items, 0

    def read(self, context):
        context.expect(len(self.items))
        for item in self.items:
            if isinstance(item, Exception):
                raise item
            yield item

    def close(self):
        self.closes += 1


class Collected(aclflow.Sink):
    def __init__(self, fails_at=None):
        self.fails_at, self.calls, self.closes, self.threads = fails_at, [], 0, set()

    def write(self, frame, *values):
        if frame.index == self.fails_at:
            raise OSError("the database is down")
        self.calls.append((frame, values))
        self.threads.add(threading.current_thread())

    def close(self):
        self.closes += 1
        self.threads.add(threading.current_thread())


def test_a_source_is_made_for_each_run_and_closed_once(device):
    pictures, made = [noise((20, 30), seed=seed) // 2 for seed in range(3)], []
    items = [Item(picture, time=10 + place, tag=place) for place, picture in enumerate(pictures)]
    graph = Graph(out=n.add(n.read(lambda: made.append(Listed(items)) or made[-1], name="door"), 1))
    for _ in range(2):
        frames, stats, _ = finish(graph, device, strict=True)
        assert [(frame.source, frame.time, frame.tag) for frame in frames] == [
            ("door", 10 + place, place) for place in range(3)
        ]
        same(np.stack([frame["out"] for frame in frames]), np.stack(pictures) + 1)
        assert stats.sources["door"].expected == 3
    assert [source.closes for source in made] == [1, 1]


def test_a_source_that_fails_gives_its_earlier_frames_and_is_closed():
    source, seen = Listed([1, 2, OSError("unplugged")]), []
    with pytest.raises(SourceError, match="unplugged"), Graph(out=n.read(lambda: source)).run("cpu") as run:
        seen.extend(frame["out"] for frame in run)
    assert (seen, source.closes) == ([1, 2], 1)


def test_a_blocked_source_reports_its_state_and_is_woken_when_the_run_ends():
    woken = threading.Event()

    class Camera:
        def read(self, context):
            context.on_stop(woken.set)
            yield 1
            context.count_damaged()
            context.report("reconnecting", "no signal")
            woken.wait(PATIENCE)

    with nothing_leaked(), Graph(out=n.read(Camera, live=True)).run("cpu") as run:
        until(lambda: run.stats().sources["read"].state == "reconnecting")
        stats = run.stats().sources["read"]
        assert (stats.error, stats.damaged, woken.is_set()) == ("no signal", 1, False)
    assert woken.is_set()


def test_a_source_may_be_async_and_have_several_outputs():
    class Pairs:
        async def read(self, context):
            yield 1, "a"
            yield None, "b"

    number, letter = n.read(Pairs, outputs=2)
    frames, _, _ = finish(Graph(twice=n.map(lambda x: 2 * x, number), letter=letter))
    assert [dict(frame) for frame in frames] == [{"twice": 2, "letter": "a"}, {"twice": None, "letter": "b"}]


def test_a_source_may_reuse_its_array():
    class Reusing:
        def read(self, context):
            array = np.zeros((200, 200), np.uint8)
            for number in range(20):
                array[...] = number
                yield array

    frames, _, _ = finish(Graph(out=n.read(Reusing)))
    assert [int(frame["out"].max()) for frame in frames] == list(range(20))


@pytest.mark.parametrize(
    ("build", "kind", "words"),
    [
        (lambda: Graph(out=n.read(Listed([]))), GraphError, "makes a source"),
        (lambda: Graph(out=n.read(list)), SourceError, "no method read"),
        (lambda: Graph(out=n.read(lambda: Listed([1]), outputs=2)[0]), SourceError, "tuple of 2"),
        (lambda: Graph(n.write(Collected(), n.frames([1]))), GraphError, "makes a sink"),
        (lambda: Graph(n.write(Collected)), GraphError, "at least one stream"),
        (lambda: Graph(n.write(list, n.frames([1]))), SinkError, "no method write"),
        (lambda: Graph(n.write(lambda: 1 / 0, n.frames([1]))), SinkError, "division by zero"),
    ],
)
def test_a_wrong_source_or_sink_is_explained(build, kind, words):
    with pytest.raises(kind, match=words):
        finish(build())


def test_a_sink_gets_each_frame_in_order_on_one_thread_of_its_own():
    sink, level = Collected(), Param(7)
    source = n.frames(
        [Item(noise((4, 5), seed=seed), tag=seed, discontinuity=seed == 2) for seed in range(4)]
    )
    odd = n.when(n.map(lambda t: round(t * 30) % 2, n.time(source)), source)
    finish(Graph(n.write(lambda: sink, source, odd, level)))
    infos = [info for info, _ in sink.calls]
    assert all(isinstance(info, aclflow.FrameInfo) for info in infos)
    assert [(each.index, each.tag, each.epoch, each.discontinuity) for each in infos] == [
        (place, place, int(place >= 2), place == 2) for place in range(4)
    ]
    for place, (_, (picture, maybe, number)) in enumerate(sink.calls):
        same(picture, noise((4, 5), seed=place))
        assert (picture.flags.writeable, maybe is None, number) == (False, place % 2 == 0, 7)
    assert sink.closes == len(sink.threads - {threading.current_thread()}) == len(sink.threads) == 1


def test_a_sink_may_keep_its_values_while_the_caller_changes_its_own(device):
    sink = Collected()
    result = n.add(n.frames([np.full((200, 200), number, np.uint8) for number in range(40)]), 1)
    with Graph(n.write(lambda: sink, result), out=result).run(device) as run:
        for frame in run:
            frame["out"][...] = 0
    assert [int(values[0].min()) for _, values in sink.calls] == list(range(1, 41))


def test_a_sinks_error_comes_in_the_place_of_its_frame():
    sink, seen = Collected(fails_at=3), []
    graph = Graph(n.write(lambda: sink, source := n.frames(range(10))), out=source)
    with pytest.raises(SinkError, match="database is down") as caught, graph.run("cpu") as run:
        seen.extend(frame["out"] for frame in run)
    assert (seen, len(sink.calls), sink.closes) == ([0, 1, 2], 3, 1)
    assert isinstance(caught.value.__cause__, OSError)


def test_submit_sets_params_for_that_call_alone(device):
    level, picture = Param(1, name="level"), np.zeros((4, 5), np.uint8)
    with Graph(out=n.add(n.input("image"), level)).run(device, strict=True) as run:
        given = [{level: 5}, None, {"level": 9}, {}]
        assert [int(run.submit(each, image=picture)["out"].max()) for each in given] == [5, 1, 9, 1]
        for wrong in ({"unknown": 1}, {Param(1): 2}, {level: "high"}, [level]):
            with pytest.raises(GraphError):
                run.submit(wrong, image=picture)
        assert run.submit(image=picture)["out"].max() == level.value == 1


def test_to_dict_is_the_frames_line_of_results(tmp_path):
    pictures = [Item(noise((20, 30), seed=seed), discontinuity=seed == 1) for seed in range(3)]
    source = n.frames(pictures)
    streams = {"picture": source, "corners": n.fast_corners(source), "odd": n.map(lambda _: np.nan, source)}
    frames, _, _ = finish(Graph(n.write_jsonl(tmp_path / "out.jsonl", streams), **streams))
    lines = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
    assert [frame.to_dict() for frame in frames] == lines and lines[0]["corners"]
    assert list(frames[1].to_dict(images=False)) == [
        "index",
        "time",
        "source",
        "discontinuity",
        "corners",
        "odd",
    ]


def test_an_items_discontinuity_restarts_state(device):
    items = [Item(np.full((4, 4), number, np.uint8), discontinuity=number == 3) for number in range(1, 5)]
    frames, _, _ = finish(Graph(before=n.previous(n.frames(items))), device)
    fresh, _, _ = finish(Graph(before=n.previous(n.frames([item.array for item in items[2:]]))), device)
    assert [frame.discontinuity for frame in frames] == [False, False, True, False]
    np.testing.assert_equal([frame["before"] for frame in frames[2:]], [frame["before"] for frame in fresh])


def test_the_version_is_that_of_the_installed_release():
    assert aclflow.__version__ == version("aclflow")


def test_placement_names_the_device_of_each_running_source(device):
    gate = threading.Event()

    def waiting():
        gate.wait(PATIENCE)
        yield noise((4, 4))

    with Graph(out=n.add(n.merge({"a": n.frames(waiting), "b": n.frames(waiting)}), 1)).run(device) as run:
        [name] = run.stats().devices
        assert run.placement() == {"a": name, "b": name}
        run.remove_source("a")
        assert run.placement() == {"b": name}
        gate.set()
