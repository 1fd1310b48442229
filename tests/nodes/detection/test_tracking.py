from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from tracking_scenes import SCENES, Shot, shots, track_ids

from aclflow import DETECTION, Graph, GraphError, Item, Param
from aclflow import nodes as n
from aclflow.devices import catalog
from aclflow.graph.operations import Read
from aclflow.graph.protocols import GeneratorSource
from aclflow.graph.spec import describe
from aclflow.graph.stream import Node, Port, Stream
from aclflow.graph.values import Capture, Datum
from aclflow.ir.clock import CLOCK, OWN_TIME
from aclflow.nodes.detection import tracking as _tracking
from aclflow.runtime import records as run_records
from aclflow.runtime.sources.clock import Reading
from tests.support import finish, manual, on, stream
from tests.support.batches import Plan, run_batch
from tests.support.environment import require
from tests.support.faults import CALLS, flaky_devices
from tests.support.twins import twin


def frame(*boxes, score=0.5):
    """Boxes of 20 by 20, each given as (x, y) or (x, y, class)."""
    return np.array([(x, y, 20, 20, sum(kind), score, 77) for x, y, *kind in boxes], DETECTION)


def tracked(frames, device, times=None, **options):
    def build(s):
        return n.track(n.map(lambda number: frames[int(number[0, 0])], s), **{"min_hits": 1} | options)

    numbers = [Item(np.int32([[i]]), None if times is None else times[i]) for i in range(len(frames))]
    return stream(build, numbers, device=device)


def ids(frames, device, times=None, **options):
    return [boxes["track_id"].tolist() for boxes in tracked(frames, device, times, **options)]


def test_ids_follow_boxes_in_any_order_and_all_else_is_unchanged(device):
    frames = [frame(), frame((0, 0), (50, 0)), frame((53, 2), (90, 90), (2, 1))]
    results = tracked(frames, device)
    assert [each["track_id"].tolist() for each in results] == [[], [1, 2], [2, 3, 1]]
    results[2]["track_id"] = 77
    assert results[2].tolist() == frames[2].tolist()


def test_boxes_that_cross_keep_their_ids(device):
    frames = [frame((10 * t, 0), (110 - 10 * t, 3)) for t in range(12)]
    assert ids(frames, device) == [[1, 2]] * 12


@pytest.mark.parametrize(("gap", "expected"), [(4, 1), (5, 2)])
def test_a_moving_box_is_found_again_within_patience(device, gap, expected):
    frames = [frame() if 3 <= t < 3 + gap else frame((12 * t, 5 * t)) for t in range(4 + gap)]
    assert ids(frames, device, patience=Param(4))[-1] == [expected]


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (1, 0, 3, 2)], ids=["sideways", "upwards"])
def test_a_car_that_enters_beside_one_that_has_just_left_gets_its_own_id(device, axes):
    def car(left, top, height):
        box = np.array([max(left, 0), top, 100 + min(left, 0), height])
        return np.array([(*box[list(axes)], 0, 0.9, -1)], DETECTION)

    leaving = [car(left, 100, 60) for left in range(200, -70, -15)]
    entering = [car(left, 130, 66) for left in range(-60, 60, 15)]
    frames = leaving + entering
    times = [index / 30 for index in range(len(frames))]
    assert ids(frames, device, times) == [[1]] * len(leaving) + [[2]] * len(entering)


def test_the_best_whole_assignment_wins_over_the_best_pair(device):
    frames = [frame((0, 0), (14, 0)), frame((6, 0), (-8, 0))]
    assert ids(frames, device, min_overlap=0.1) == [[1, 2], [2, 1]]


def test_classes_and_slight_overlaps_are_not_matched(device):
    frames = [frame((0, 0), (100, 0), (200, 0)), frame((0, 0, 1), (110, 0), (211, 0))]
    assert ids(frames, device, min_overlap=1 / 3, by_class=True) == [[1, 2, 3], [4, 2, 5]]


def test_past_capacity_the_longest_unseen_end_first(device):
    places = [(0, 0), (50, 0), (100, 0)]
    frames = [*map(frame, places), frame(*places[:2]), frame(*places)]
    assert ids(frames, device, capacity=2) == [[1], [2], [3], [4, 2], [4, 2, -1]]


def test_senseless_boxes_match_nothing(device):
    odd = frame((np.nan, 0), (np.inf, 0), (0, 0), (0, 0), (0, 0))
    odd["width"][2:4], odd["height"][2:4] = (0, -9), (5, -9)
    assert ids([odd, odd], device) == [[-1, -1, -1, -1, 1]] * 2


def test_a_crowd_gets_the_same_ids_on_every_device(driver):
    random, frames = np.random.default_rng(0), []
    starts, steps = random.uniform(0, 300, (900, 2)), random.uniform(-5, 5, (900, 2))
    for t, count in enumerate((200, 220, 900, 800, 0, 850, 30, 500, 700, 700)):
        places = starts + t * steps + random.normal(0, 1.5, starts.shape)
        frames.append(frame(*random.permutation(places)[:count], *[(5, 5)] * 20))
    expected = ids(frames, "cpu")
    assert ids(frames, driver) == expected
    assert all(len(set(each)) == len(each) for each in expected)


@pytest.mark.heavy
def test_the_most_boxes_all_competing_stay_within_llvmpipes_loops(driver):
    random = np.random.default_rng(0)
    frames = [frame(*random.uniform(0, 400, (4096, 2))) for _ in range(3)]
    assert ids(frames, driver, capacity=4096) == ids(frames, "cpu", capacity=4096)


def test_an_id_is_given_at_min_hits_and_a_passing_box_uses_none(device):
    frames = [frame((200, 0), (0, 0)), frame((1, 0)), frame((2, 0), (90, 90)), *[frame((90, 90), (3, 0))] * 2]
    assert ids(frames, device, min_hits=Param(3)) == [[-1, -1], [-1], [1, -1], [-1, 1], [2, 1]]


@pytest.mark.parametrize("start_score", [None, 0.6])
def test_a_weak_box_continues_a_track_after_the_strong_ones_and_starts_none(device, start_score):
    weak = frame((0, 0), (100, 0), score=0.2)
    frames = [frame((0, 0), score=0.9), weak, weak, np.concatenate([weak, frame((6, 0), score=0.9)])]
    assert ids(frames, device, start_score=start_score) == [[1], [1, -1], [1, -1], [-1, -1, 1]]


@pytest.mark.parametrize("score", [0, 0.1, 1, 900])
def test_by_default_scores_of_any_level_start_tracks(score):
    assert ids([frame((0, 0), score=score)] * 2, "cpu", min_hits=2) == [[-1], [1]]


def test_a_change_of_class_matters_only_by_class(device):
    frames = [frame((t, 0, t % 2)) for t in range(4)]
    assert ids(frames, device) == [[1]] * 4
    assert ids(frames, device, by_class=True) == [[1], [2], [1], [2]]


def seen_at(indices, device, **options):
    """The ids of a box that stands still, when only these frames of a source at 30 frames/s reach the node."""
    shots = [Shot(index, index / 30, frame((0, 0)), None, 1) for index in indices]
    return np.concatenate(track_ids(shots, device, min_hits=1, **options)).tolist()


def test_a_track_lasts_until_the_next_frame_if_that_comes_within_two_seconds(device):
    assert seen_at([0, 60, 121], device, patience=0) == [1, 1, 2]


def test_patience_counts_skipped_frames(device):
    assert seen_at([0, 71, 143], device, patience=70) == [1, 1, 2]


@pytest.mark.parametrize("pause", [3, 3600, 2**30 / 1e6, 2**32 / 1e6, 1e9])
def test_nobody_inherits_an_id_after_the_source_pauses(device, pause):
    times = 1.7e9 + np.array([0, 0.04, 0.08, 0.08 + pause])
    assert ids([frame((0, 0))] * 4, device, times) == [[1], [1], [1], [2]]


def test_motion_follows_the_frames_own_times(device):
    """After the long interval, another box stands where a step of one frame would have led."""
    times = np.array([0, 1, 2, 4, 5, 6, 7, 22]) / 30 + 2**30 / 1e6 - 0.1
    frames = [frame((240 * (time - times[0]), 0)) for time in times[:-1]] + [frame((64, 0), (176, 0))]
    assert ids(frames, device, times)[-2:] == [[1], [2, 1]]


@pytest.mark.parametrize("step", [0, -1, 1e-6, 1, 5])
def test_times_that_mean_little_still_track(device, step):
    frames = [frame((10 * t, 0), (130 - 10 * t, 3)) if t not in (6, 7) else frame() for t in range(14)]
    found = ids(frames, device, [step * t for t in range(14)])
    assert found[8:] == [found[5]] * 6


def test_the_wait_between_calls_of_submit_is_not_motion(monkeypatch):
    waited, time_at = [0.0], Reading.time_at
    monkeypatch.setattr(Reading, "time_at", lambda *arguments: time_at(*arguments) + waited[0])
    with Graph(tracks=n.track(n.input("boxes"), min_hits=1)).run("cpu") as run:
        found = []
        for t, wait in enumerate([0, 0, 0, 20, 0, 0.5, 3600]):
            waited[0] += wait
            found += run.submit(boxes=frame((10 * t, 0)))["tracks"]["track_id"].tolist()
    assert found == [1] * 6 + [2]


@pytest.mark.parametrize("copying", [False, True])
def test_frames_with_different_times_share_their_launches(copying):
    backend = catalog.resolve(twin(require("cl"), copying=True) if copying else require("cl"))
    if backend.is_gpu and backend.allocator().shares_memory:
        pytest.skip("each frame in shared memory is a buffer of its own")
    plan = Plan(backend, lambda boxes: n.track(boxes, min_hits=1, capacity=8), frame((0, 0)))
    sources = plan.bind(4)
    with closing(backend.setup_context(2)) as context:
        for moments in ([(7, 0)] * 4, [(8, 1), (97, 90), (97, 1), (8, 90)]):
            for source, (index, time) in zip(sources, moments, strict=True):
                job = source.load(frame((0, 0)))
                now = dict(zip(CLOCK, (index, time * 33_333, 0, OWN_TIME), strict=True))
                job.arguments = plan.arguments(fresh=index == 7) | now
            run_batch(context, [source.job for source in sources])
            found = [source.take()[0] for source in sources]
        assert context.saved_launches == 2 * 3 * plan.launches == 18
    assert [each["track_id"].item() for each in found] == [1, 2, 1, 2]


def with_looks(frames, looks, device):
    def build(s):
        embeddings = n.map(lambda number: looks[number.item()], s)
        return n.track(n.map(lambda number: frames[number.item()], s), appearance=embeddings, min_hits=1)

    found = stream(build, [np.int32([[i]]) for i in range(len(frames))], device=device)
    return [each["track_id"].tolist() for each in found]


@pytest.mark.parametrize("length", [3, 1000])
def test_embeddings_tell_apart_those_who_turn_back_while_hidden(device, length):
    random, places = np.random.default_rng(0), [*range(0, 40, 4), *[None] * 4, 40, 36, 32]
    people = 5 + 3 * random.normal(size=(2, length))
    frames = [frame() if x is None else frame((x, 0), (96 - x, 0)) for x in places]
    looks = [(people + random.normal(0, 0.1, people.shape))[: len(each)] for each in frames]
    looks[3], looks[5] = None, looks[5] * np.nan
    assert ids(frames, "cpu")[-1] == [2, 1]
    assert with_looks(frames, looks, device)[-3:] == [[1, 2]] * 3


@pytest.mark.rotated
def test_a_crowd_with_embeddings_gets_the_same_ids_on_every_device(driver):
    frames, random = shots(replace(SCENES["crowd"], frames=25, false=0), 0), np.random.default_rng(0)
    people, boxes = random.normal(size=(70, 16)), [each.boxes for each in frames]
    looks = [people[each.truth] + random.normal(0, 0.4, (len(each.truth), 16)) for each in frames]
    assert with_looks(boxes, looks, driver) == with_looks(boxes, looks, "cpu") != ids(boxes, "cpu")


def test_a_network_on_crops_gives_the_embeddings(device):
    pictures = np.zeros((17, 20, 120, 3), "uint8")
    for picture, x in zip(pictures, [*range(0, 40, 4), *[None] * 4, 38, 36, 32], strict=True):
        if x is not None:
            picture[:, x : x + 19, 0] = picture[:, 96 - x : 115 - x, 1] = 255

    def build(s):
        boxes = n.blobs(n.convert(s, "gray"))
        colours = n.nn.reduce(n.crops(s, boxes, width=4, height=4), "mean", axis=(2, 3))
        return n.track(boxes, appearance=colours)

    assert stream(build, list(pictures), device=device)[-1]["track_id"].tolist() == [1, 2]


def test_embeddings_must_match_the_boxes():
    with pytest.raises(GraphError, match=r"a row of numbers for each of 1 boxes, and is .* \(2, 4\)"):
        with_looks([frame((0, 0))], [np.ones((2, 4))], "cpu")


@pytest.mark.parametrize(
    "option", [{"min_hits": 0}, {"by_class": "yes"}, {"start_score": "a"}, {"appearance": 3}]
)
def test_bad_options_are_refused(option):
    with pytest.raises(GraphError, match=next(iter(option))):
        n.track(n.input("boxes"), **option)


@on("cl")
def test_four_passing_cars_get_four_lasting_ids(data, device):
    video = n.video(data / "video" / "car-detection.mp4")
    frames, _, _ = finish(Graph(cars=n.track(n.blobs(n.foreground(video), min_area=200))), device)
    found = np.concatenate([each["cars"]["track_id"] for each in frames])
    sightings = np.bincount(found[found > 0])
    assert np.count_nonzero(sightings > 15) == 4


def squares(count, side=32):
    """A mask with `count` separate squares."""
    mask = np.zeros((side, side), "uint8")
    mask[4:8, 4 : 4 + 8 * count] = np.tile([255] * 4 + [0] * 4, count)
    return mask


def reconnecting(*connections):
    """A source that gives each list of pictures in turn, with a discontinuity between them."""

    def read(_):
        for number, pictures in enumerate(connections):
            for index, picture in enumerate(pictures):
                datum = Datum(picture, describe(picture.shape, picture.dtype))
                yield Capture({"": datum}, discontinuity=number > 0 and index == 0)

    return Stream(Port(Node("camera", Read(GeneratorSource.factory(read), "camera"))))


def test_tracks_end_at_a_reconnect_and_ids_go_on(device):
    source = reconnecting([squares(2)] * 2, [squares(0)], [squares(2), squares(3)], [squares(1)])
    frames = finish(Graph(boxes=n.track(n.blobs(source), min_hits=1)), device, strict=True)[0]
    assert [f["boxes"]["track_id"].tolist() for f in frames] == [[1, 2], [1, 2], [], [3, 4], [3, 4, 5], [6]]


@pytest.mark.parametrize("options", [{}, {"fuse": False}])
def test_ids_go_on_after_a_change_of_size(device, options):
    masks = [squares(2, side) for side in (32, 32, 48, 48, 32)]
    found = stream(lambda s: n.track(n.blobs(s), min_hits=1), masks, device=device, **options)
    assert [each["track_id"].tolist() for each in found] == [[1, 2], [1, 2], [3, 4], [3, 4], [5, 6]]


def test_ids_go_on_when_plans_are_dropped_for_memory():
    def run(sides, **options):
        graph = Graph(
            boxes=n.track(n.blobs(n.frames([squares(1, side) for side in sides])), min_hits=1, capacity=64)
        )
        frames, stats, _ = finish(graph, **options)
        return [each["boxes"]["track_id"].item() for each in frames], stats.devices["cpu"]

    sides = [500, 501, 502, 503] * 2
    limit = run(sides[3:4], depth=1)[1].peak_bytes
    found, stats = run(sides, memory_limit=limit)
    assert found == list(range(1, 9))
    assert stats.allocations > run(sides[:4], memory_limit=limit)[1].allocations


@pytest.mark.parametrize("call", CALLS)
def test_no_id_is_used_again_after_a_device_hands_over(call):
    """The square jumps to and fro, so every frame takes a new id."""
    masks = [np.roll(squares(1), 16 * (index % 2), 0) for index in range(12)]
    tracks = n.track(n.blobs(n.frames(masks)), min_hits=1, patience=0)
    read_first = n.add(n.map(lambda boxes: boxes["track_id"].reshape(1, 1), tracks), 0)
    with flaky_devices("first", "second") as (first, _):
        for after in range(0, 24, 3):
            first.break_at(call, after)
            found = [f["tracks"]["track_id"].item() for f in finish(Graph(tracks=tracks), "auto", depth=4)[0]]
            assert found == sorted(set(found)) and 12 <= found[-1] <= 12 + 4
            first.break_at(call, after)
            found = [f["ids"].item() for f in finish(Graph(ids=read_first), "auto", depth=4)[0]]
            assert found == sorted(set(found)) and 12 <= found[-1] <= 12 + 4


def test_ids_go_on_when_a_source_is_added_again_under_its_name(device):
    found, graph = [], Graph(boxes=n.track(n.blobs(n.merge({"a": n.frames([squares(2)])})), min_hits=1))
    with graph.run(device, strict=True) as run:
        for frame in run:
            found.append((frame.source, frame["boxes"]["track_id"].tolist()))
            if len(found) < 4:
                run.remove_source(frame.source)
                run.add_source("aba"[len(found) - 1], n.frames([squares(2)]))
    assert found == [("a", [1, 2]), ("a", [3, 4]), ("b", [1, 2]), ("a", [5, 6])]


def test_running_out_of_ids_is_an_error(device, monkeypatch):
    monkeypatch.setattr(_tracking, "_LAST_ID", 3)
    with Graph(boxes=n.track(n.blobs(n.input("mask")), min_hits=1)).run(device, strict=True) as run:
        assert run.submit(mask=squares(3))["boxes"]["track_id"].tolist() == [1, 2, 3]
        for _ in range(2):
            with pytest.raises(GraphError, match="all its 3 ids; start a new run"):
                run.submit(mask=squares(3).T.copy())


def test_the_tutorials_tally_goes_on_counting_across_a_reconnect():
    [text] = [
        text for _, text in manual.snippets(manual.ROOT / "docs" / "tutorial.md") if "class Tally" in text
    ]
    exec(text, tutorial := {})
    street = [f["s"] for f in finish(Graph(s=n.pattern(count=30)))[0]]  # two cars enter
    frames = finish(Graph(total=tutorial["traffic"](reconnecting(street, street))["total"]))[0]
    assert [frames[index]["total"] for index in (29, 30, 59)] == [2, 2, 4]


def test_counts_take_bounded_memory_and_never_fall(monkeypatch):
    monkeypatch.setattr(run_records, "_KEPT_COUNTERS", 2)
    known = run_records.Counters()
    for source, count in [("a", 7), ("b", 3), ("b", 2)]:
        known.advance("ids", source, count)
    assert [known.of(source)["ids"] for source in "abc"] == [7, 3, 0]
    known.advance("ids", "c", 1)
    assert [known.of(source)["ids"] for source in "abcd"] == [7, 3, 1, 7]


def test_it_takes_only_detections():
    with pytest.raises(GraphError, match="DETECTION records"):
        n.track(n.histogram(n.input("image")))


def test_a_frame_whose_detections_are_refused_does_not_age_the_tracks(device):
    def output(x, score):
        values = np.zeros((1, 6, 100), np.float32)
        values[0, :5, 0] = x, 50, 20, 20, score
        return values

    graph = Graph(tracks=n.track(n.detections(n.input("output")), min_hits=1, patience=1))
    with graph.run(device, strict=True) as run:
        ids = [run.submit(output=output(x, 0.9))["tracks"]["track_id"].tolist() for x in (50, 58)]
        for _ in range(4):
            with pytest.raises(GraphError, match="outside 0 to 1"):
                run.submit(output=output(66, 7))
        ids.append(run.submit(output=output(66, 0.9))["tracks"]["track_id"].tolist())
    assert ids == [[1]] * 3
