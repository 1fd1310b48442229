import json

import numpy as np
import pytest

from aclflow import Graph, GraphError, Item, Param
from aclflow import nodes as n
from aclflow.nodes.analytics.lines import LineCounter
from tests.support import finish, stream
from tests.support.walks import boxes_at, opencv_inside, star

LINE = [(0, 100), (200, 100)]
SQUARE = [(0, 0), (100, 0), (100, 100), (0, 100)]


def walk(*places):
    """The frames of one track. A place is (x, y), or y alone at x = 50, or None where it is unseen."""
    return [boxes_at() if p is None else boxes_at(p if isinstance(p, tuple) else (50, p)) for p in places]


def crossed(frames, line=LINE, **options):
    """The number of the frame and the direction of each crossing."""
    results = stream(lambda s: n.crossings(s, line, **options), frames)
    return [(number, way) for number, found in enumerate(results) for way in found["direction"].tolist()]


@pytest.mark.parametrize(
    ("places", "expected"),
    [
        ([80, 99, 101, 120], [(2, 1)]),
        ([120, 101, 99, 80], [(2, -1)]),
        ([90, 100, 100, 110], [(3, 1)]),  # lands on the line
        ([90, 100, 90], []),  # only touches it
        ([100, 110, 120], []),  # starts on it
        ([80, 98, 103, 97, 104, 96, 102, 130], [(2, 1)]),  # lingers, and goes on
        ([80, 98, 103, 97, 104, 96, 70], [(2, 1), (6, -1)]),  # lingers, and turns back
        ([80, 102, 120, 102, 98, 80, 101], [(1, 1), (4, -1), (6, 1)]),
        ([80, None, None, None, 130], [(4, 1)]),
        ([(210, 80), (210, 120), (50, 120)], []),  # goes round the end
        ([(210, 80), (210, 120), (50, 120), (50, 99)], [(3, -1)]),
        ([(150, 90), (230, 110)], [(1, 1)]),  # it is the path that matters, and not where it ends
        ([(190, 90), (230, 110)], []),
        ([(199, 80), (199, 102), (203, 102), (203, 98), (198, 98), (198, 102), (198, 130)], [(1, 1)]),
    ],
)
def test_walks_across_a_line(places, expected):
    assert crossed(walk(*places)) == expected
    assert crossed(walk(*places), LINE[::-1]) == [(number, -way) for number, way in expected]


def test_without_a_margin_every_step_that_meets_the_segment_counts():
    random = np.random.default_rng(1)
    start, end = line = np.array([(50.3, 70.1), (140.7, 135.2)])
    places = np.float32(100 + random.normal(0, 12, (60, 30, 2)).cumsum(0))
    results = stream(lambda s: n.crossings(s, line, margin=0), [boxes_at(*each) for each in places])
    expected = []
    for number, track in np.ndindex(59, 30):
        before, after = places[number : number + 2, track]
        matrix = np.stack([end - start, before - after], 1)
        if all(0 <= share <= 1 for share in np.linalg.solve(matrix, before - start)):
            expected.append((number + 1, track + 1, 3, -np.sign(np.linalg.det(matrix))))
    assert len(expected) > 30
    assert [(number, *each) for number, found in enumerate(results) for each in found.tolist()] == expected


def test_people_who_linger_with_a_jittering_box_are_counted_once():
    random = np.random.default_rng(0)
    path = np.concatenate([np.linspace(20, 100, 20), np.full(200, 100), np.linspace(100, 180, 20)])
    frames = [boxes_at(*random.normal((100, y), 4, (20, 2)), size=(40, 100)) for y in path]
    found = np.concatenate(stream(lambda s: n.crossings(s, LINE), frames))
    assert sorted(found.tolist()) == [(track, 3, 1) for track in range(1, 21)]


def test_boxes_without_an_id_and_discontinuities_count_nobody():
    assert crossed([boxes_at((50, y, -1)) for y in (80, 120)]) == []
    before, after, back = walk(80, 120, 80)
    assert crossed([before, Item(after, discontinuity=True), back]) == [(2, -1)]


def test_a_crossing_behind_a_gate_is_counted():
    frames = n.frames(walk(60, 80, 100, 120, 140))
    results = finish(Graph(number=n.count(n.crossings(n.every(frames, 4), LINE))))[0]
    assert [each["number"] for each in results] == [0, None, None, None, 1]


def test_moving_the_line_counts_nobody():
    line = Param(LINE)
    with Graph(crossed=n.crossings(n.input("tracks"), line)).run("cpu") as run:

        def step(y):
            return run.submit(tracks=boxes_at((50, y)))["crossed"]["direction"].tolist()

        assert step(80) == []
        line.value = [(0, 50), (200, 50)]
        assert step(80) == []
        line.value = [(0, 80), (200, 80)]
        assert [step(y) for y in (79, 81, 79, 60)] == [[]] * 4
        line.value = [(0, 80), (200, 80)]  # The same points again change nothing.
        assert step(81) == [1]
        with pytest.raises(GraphError, match="two different points"):
            line.value = [(5, 5), (5, 5)]


def test_ended_tracks_are_forgotten():
    counter, line = LineCounter(), np.array(LINE)
    for number in range(6000):
        counter.update([(number, 0, 50, 80, 5), (1 << 20, 0, 50, 80, 5)], line, (1, 1))
    assert len(counter._table.tracks) < 2100
    for number in range(100):
        counter.update([(10_000 + 500 * number + k, 0, 50, 80, 5) for k in range(500)], line, (1, 1))
    assert len(counter._table.tracks) < 10_000
    assert counter.update([(59_999, 0, 50, 120, 5)], line, (1, 1)) == [(59_999, 0, 1)]


@pytest.mark.parametrize("halved", [False, True])
def test_fractions_follow_the_size_of_the_frame_and_reach_its_bottom_edge(halved):
    frames = n.frames([np.full((200, 400) if halved else (100, 200), x, np.uint8) for x in (90, 110)])
    tracks = n.map(lambda picture: boxes_at((picture[0, 0], 104)), frames)
    sized = n.resize(frames, width=200, height=100) if halved else frames
    across = n.crossings(tracks, [(0.5, 1), (0.5, 0)], frame=sized)
    inside = n.dwell(tracks, [(0.5, 0), (1, 0), (1, 1), (0.5, 1)], frame=sized)
    results = finish(Graph(across=across, inside=inside))[0]
    assert [each["across"].tolist() for each in results] == [[], [(1, 3, 1)]]
    assert [each["inside"].tolist() for each in results] == [[], [(1, 3, 0)]]


def test_those_inside_are_those_that_opencv_finds():
    random, zone = np.random.default_rng(2), Param(SQUARE)
    with Graph(inside=n.dwell(n.input("tracks"), zone)).run("cpu") as run:
        for corners in (3, 6, 11, 60):
            zone.value, places = star(random, corners), random.integers(0, 100, (1500, 2))
            found = run.submit(tracks=boxes_at(*places))["inside"]["track_id"]
            assert found.tolist() == (np.flatnonzero(opencv_inside(zone.value, places)) + 1).tolist()


@pytest.mark.parametrize(
    ("places", "expected"),
    [
        ([150, 90, 80, 70], [None, 0, 0.5, 1]),
        ([90, None, None, None, 90], [0, None, None, None, 2]),
        ([99, 102, 99, 103, 102, 99], [0, None, 1, None, None, 2.5]),  # jitters at the edge
        ([90, 130, 90, 90], [0, None, 0, 0.5]),  # leaves, and comes back
        ([99, 102, 102, 102, 99], [0, None, None, None, 0]),  # stands just outside
    ],
)
def test_the_seconds_in_a_zone(places, expected):
    items = [Item(each, time=1.8e9 + number / 2) for number, each in enumerate(walk(*places))]
    results = stream(lambda s: n.dwell(s, SQUARE), items)
    assert [each["seconds"][0] if len(each) else None for each in results] == expected


def test_the_records_gate_other_nodes_and_are_written(tmp_path):
    tracks = n.frames([Item(each, time=number) for number, each in enumerate(walk(120, 90, 80))])
    across, inside = n.crossings(tracks, LINE), n.dwell(tracks, SQUARE)
    sink = n.write_jsonl(tmp_path / "found.jsonl", {"across": across, "inside": inside})
    results = finish(Graph(sink, at=n.when(across, n.time(tracks)), present=n.count(inside)))[0]
    assert [(each["at"], each["present"]) for each in results] == [(None, 0), (1, 1), (None, 1)]
    lines = list(map(json.loads, (tmp_path / "found.jsonl").read_text().splitlines()))
    assert lines[1]["across"] == [{"track_id": 1, "idx_class": 3, "direction": -1}]
    assert lines[2]["inside"] == [{"track_id": 1, "idx_class": 3, "seconds": 1}]


def test_wrong_inputs_are_refused():
    frames = n.pattern(count=1)
    with pytest.raises(GraphError, match="DETECTION records"):
        n.crossings(frames, LINE)
    with pytest.raises(GraphError, match="two different points"):
        n.crossings(n.input("tracks"), SQUARE)
    with pytest.raises(GraphError, match="look like pixels"):
        n.dwell(n.input("tracks"), SQUARE, frame=n.input("frames"))
    with pytest.raises(GraphError, match="DETECTION records"):
        finish(Graph(inside=n.dwell(n.map(lambda _: [1], frames), SQUARE)))


def test_fractions_without_a_frame_get_a_warning(caplog):
    n.crossings(n.input("tracks"), LINE)
    n.crossings(n.input("tracks"), [(0, 0.5), (1, 0.5)], frame=n.input("frames"))
    assert not caplog.text
    n.crossings(n.input("tracks"), [(0, 0.5), (1, 0.5)])
    assert "give frame=frames" in caplog.text
