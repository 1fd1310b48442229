"""The statistics of a run on worker processes show a worker that is frozen, and a call that is in progress."""

import os
import signal
import time

import numpy as np

from aclflow import Graph
from aclflow import nodes as n
from aclflow.observe.page.health import health, run_condition

from ..observe.test_health import Gate, consumed, skip, state_of, stats_when  # noqa: F401


def camera():
    def frames():
        while True:
            time.sleep(0.02)
            yield np.zeros((8, 8), np.uint8)

    return n.frames(frames, live=True)


def test_a_frozen_worker_and_a_blocked_sink_show(skip):  # noqa: F811
    def pid(_):
        return os.getpid()

    gate, pids = Gate(), {}

    class Sink:
        def write(self, frame, value):
            pids[frame.source] = value
            gate(value)

    gate.is_open = True
    graph = Graph(n.write(lambda: Sink(), n.map(pid, n.merge({"a": camera(), "b": camera()}))))
    with consumed(graph, gate, processes=2) as run:
        stats_when(run, lambda stats: len(pids) == 2 and run_condition(stats).state == "live")
        os.kill(pids["a"], signal.SIGSTOP)
        try:
            frozen = stats_when(run, lambda s: s.sources["a"].unresponsive and state_of(s, "b") == "running")
            skip(30)
            stuck = stats_when(run, lambda stats: state_of(stats, "b") == "running")
        finally:
            os.kill(pids["a"], signal.SIGCONT)
        stats_when(run, lambda stats: run_condition(stats).state == "live")
        gate.is_open = False
        gate.wait()
        before = run.stats()
        skip(31)
        blocked = stats_when(run, lambda stats: not stats.unresponsive)
    assert frozen.sources["a"].rate == 0 and state_of(frozen, "a") != "running"
    assert (state_of(stuck, "a"), health(stuck)[0]) == ("stuck", 503)
    [name] = [each for each in blocked.stages if each.endswith("write(lambda)")]
    assert (
        blocked.stages[name].busy - before.stages[name].busy >= 31
        and health(blocked)[1]["status"] == "stalled"
    )
    skip(100)
    assert not run.stats().unresponsive and run.stats().latency.frames
