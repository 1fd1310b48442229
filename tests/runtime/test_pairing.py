"""How live sources are matched, on a simulated clock: no thread runs and no time passes."""

import math
from collections import deque

import numpy as np
import pytest

from aclflow.runtime.sources.sync import Pairing, Timed
from aclflow.runtime.sources.timeline import Timeline


def simulate(leader, follower, tolerance=None, *, clocked=False):
    """Takes the time and the arrival of each frame. Gives each leading frame's match, and how long it waited."""
    pairing, timelines, pending, results = Pairing(tolerance, id), (Timeline(), Timeline()), deque(), []
    sides = enumerate((leader, follower))
    events = sorted((at, side, k, time) for side, frames in sides for k, (time, at) in enumerate(frames))
    now = -math.inf
    for arrived, side, number, time in [*events, (math.inf, None, None, None)]:
        while (
            pending and (due := pairing.deadline(pending[0], pending[0].stamp.arrived, live=True)) < arrived
        ):
            now, leading = max(now, due), pending.popleft()
            results.append((pairing.match(leading), now - leading.stamp.arrived))
        if side is not None:
            now = arrived
            stamp = timelines[side].add(time, now, live=True, counter=now if clocked else None)
            (pairing.add if side else pending.append)(Timed(number, stamp, timelines[side]))
    return tuple(map(list, zip(*results, strict=True)))


def camera(times, late=0.0):
    return [(time, time + late) for time in times]


def restamped(frames, shift, start, end=None):
    end = len(frames) if end is None else end
    return [(time + shift * (start <= k < end), at) for k, (time, at) in enumerate(frames)]


TIMES = 100 + np.arange(60) / 10


@pytest.mark.parametrize("clocked", [False, True])
@pytest.mark.parametrize("jitter", [0, 0.1])
@pytest.mark.parametrize("phase", [-0.5, 0.5])
@pytest.mark.parametrize("rates", [(10, 10), (0.5, 0.5), (240, 240), (30, 10), (10, 30), (25, 1), (1, 25)])
def test_every_frame_gets_its_nearest_at_any_rate_and_phase(rates, phase, jitter, clocked):
    random, slowest = np.random.default_rng(1), min(rates)
    lead, follow = (
        (np.arange(count * rate / slowest) + random.uniform(-jitter, jitter, int(count * rate / slowest)))
        / rate
        for rate, count in zip(rates, (20, 22), strict=True)
    )
    follow += phase / rates[1]
    found, _ = simulate(camera(lead), camera(follow), clocked=clocked)
    assert None not in found
    assert abs(follow[found] - lead) == pytest.approx([min(abs(follow - time)) for time in lead], abs=1e-8)


@pytest.mark.parametrize("tolerance", [None, 0.02, 0])
@pytest.mark.parametrize("late", [0.3, 0.9, -0.3])
def test_a_late_follower_is_paired_and_waited_for_no_longer_than_it_needs(late, tolerance):
    found, waits = simulate(camera(TIMES), camera(TIMES, late), tolerance)
    assert found == list(range(60))
    assert waits == pytest.approx([max(0, late)] * 60)


def test_a_follower_that_falls_late_is_paired():
    follower = [(time, time + 0.3 * (k >= 20)) for k, time in enumerate(TIMES)]
    assert simulate(camera(TIMES), follower)[0] == list(range(60))


@pytest.mark.parametrize("clocked", [False, True])
@pytest.mark.parametrize("frames", [0, 1, 10])
def test_a_dead_follower_is_soon_not_waited_for(frames, clocked):
    found, waits = simulate(camera(TIMES), camera(TIMES[:frames]), clocked=clocked)
    assert found == [*range(frames), *[None] * (60 - frames)]
    assert max(waits) <= 2 and max(waits[25:]) < 0.1


def test_a_follower_that_stalls_is_used_again():
    kept = [*range(10), *range(40, 60)]
    found, _ = simulate(camera(TIMES), camera(TIMES[kept]))
    assert found[:40] + found[41:] == [*range(10), *[None] * 30, *range(11, 30)]


def test_a_follower_on_another_clock_holds_nothing_up():
    found, waits = simulate(camera(TIMES), restamped(camera(TIMES), -1e9, 0))
    assert found == [None] * 60
    assert max(waits[15:]) == 0


@pytest.mark.parametrize("late", [0.01, 0.3])
@pytest.mark.parametrize("place", [0, 1, 2, 30])
@pytest.mark.parametrize("shift", [1e9, -1e9, 3, -3, 0.8])
@pytest.mark.parametrize("side", [0, 1])
def test_a_stray_time_costs_at_most_its_own_frame(side, shift, place, late):
    sides = [camera(TIMES), camera(TIMES, late)]
    sides[side] = restamped(sides[side], shift, place, place + 1)
    found, _ = simulate(*sides)
    assert [k for k, each in enumerate(found) if each != k] in ([], [place])


@pytest.mark.parametrize("late", [0.01, 0.3])
@pytest.mark.parametrize("shift", [-103, -2, 3600, 1e9])
@pytest.mark.parametrize("starts", [(30, 60), (60, 30), (30, 30), (20, 40), (40, 20)])
def test_matching_goes_on_when_clocks_are_set(starts, shift, late):
    leader, follower = (
        restamped(camera(TIMES), shift, starts[0]),
        restamped(camera(TIMES, late), shift, starts[1]),
    )
    assert simulate(leader, follower)[0] == list(range(60))


def test_a_camera_that_takes_time_to_restart_is_matched_by_its_arrival():
    kept = [*range(10), *range(40, 60)]
    found, _ = simulate(camera(TIMES), restamped(camera(TIMES[kept]), -104, 10))
    assert found[41:] == list(range(11, 30))


def test_a_clock_that_is_put_right_begins_to_match():
    found, _ = simulate(restamped(camera(TIMES), -1e9, 0, 30), camera(TIMES, 0.01))
    assert found[:30] == [None] * 30
    assert found[31:] == list(range(31, 60))


def test_an_intermittent_follower_is_waited_for_until_it_has_been_silent_for_long():
    leader, follower = Timeline(), Timeline()
    files, feeds = Pairing(None, id), Pairing(None, id, intermittent=True)
    for pairing in (files, feeds):
        pairing.add(Timed(0, follower.add(0.0, arrived=50), follower))
    leading = Timed(0, leader.add(1.0, arrived=50), leader)
    assert [each.deadline(leading, 50, live=False) for each in (files, feeds)] == [math.inf, 60]
