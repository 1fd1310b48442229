"""What a cluster costs beside a local run, and how long it takes to recover, on three nodes of this machine.

python benchmarks/many_machines.py [FRAMES]
"""

import pickle
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from local_cluster import is_isolated, isolated, local_cluster

from aclflow import DETECTION, Graph, cluster, pipelines
from aclflow import nodes as n

CAMERAS, WARM = 3, 20


def actors():
    import psutil  # Ray brings its own

    return [
        each for each in psutil.Process().children(recursive=True) if each.name().startswith("ray::Worker")
    ]


def cpu_seconds(processes):
    return time.process_time(), sum(sum(each.cpu_times()[:2]) for each in processes)


def measured(run, processes=list):
    """Each source's results, then CPU seconds a frame here and in `processes`, once every source is warm."""
    results, counted, before = defaultdict(list), 0, None
    with run:
        watched = processes()
        for frame in run:
            results[frame.source].append(frame["boxes"].tobytes())
            if before is None and len(results) == CAMERAS and min(map(len, results.values())) >= WARM:
                before, resident = cpu_seconds(watched), [each.memory_info().rss for each in watched]
            counted += before is not None
            if before is not None and counted % 20 == 0:  # the actors go when the run ends
                spent = [
                    (now - then) / counted for now, then in zip(cpu_seconds(watched), before, strict=True)
                ]
    return results, *spent, max(resident, default=0), len(pickle.dumps(frame))


def costs(address, path):
    sources = {f"camera {number}": path for number in range(CAMERAS)}
    merged = n.merge({name: n.video(path) for name in sources})
    expected, local, *_ = measured(Graph(boxes=pipelines.motion(merged)["boxes"]).run())
    results, caller, actor, resident, size = measured(cluster.run(pipelines.motion, sources, address), actors)
    assert results == expected
    print(
        f"motion on 1080p H.264, CPU a frame: local {local * 1e3:.1f} ms, actor {actor * 1e3:.1f} ms", end=""
    )
    print(
        f" ({actor / local:.2f}x), caller {caller * 1e3:.2f} ms; {size} B a result, {resident >> 20} MiB an actor"
    )


def callers_cost(address):
    """Results as large as `motion`'s, from frames that cost next to nothing, so that each call is full."""

    boxes = np.zeros(4, DETECTION)
    sources = [n.frames(lambda: (0 for _ in range(3000))) for _ in range(CAMERAS)]
    run = cluster.run(lambda s: {"boxes": n.map(lambda _: boxes, s)}, sources, address, device="cpu")
    _, caller, *_ = measured(run)
    with cluster.run(lambda s: {"time": n.time(s)}, {}, address, device="cpu") as run:
        calls, coordinator = [], run._executor.coordinator
        receive = coordinator.receive
        coordinator.receive = lambda *args: (calls.append(None), receive(*args))
        before = time.process_time()
        time.sleep(3)
        call = (time.process_time() - before) / len(calls)
    print(
        f"the caller's CPU: {caller * 1e6:.0f} us a result in a flood, {call * 1e6:.0f} us a call when idle"
    )


def recovery(nodes):
    cameras = [n.pattern(width=320, height=180, fps=10, live=True, pace=True) for _ in range(6)]
    faults = ("killed", nodes.kill, nodes.nodes[1]), ("frozen", nodes.freeze, nodes.nodes[2])
    with cluster.run(pipelines.motion, cameras, nodes.address) as run:
        for words, fault, node in faults:
            for _ in range(200):
                next(run)
            moving = {name for name, actor in run.placement().items() if nodes.holds(node, actor)}
            count, began = len(moving), time.perf_counter()
            fault(node)
            while moving:
                if (frame := next(run)).discontinuity:
                    moving.discard(frame.source)
            print(
                f"a node {words}: its {count} cameras give results again after {time.perf_counter() - began:.2f} s"
            )


def main(frames=900):
    with tempfile.TemporaryDirectory() as folder, local_cluster(3) as nodes:
        path = Path(folder, "street.mp4")
        with Graph(n.write_video(n.pattern(width=1920, height=1080, count=frames), path)).run() as run:
            run.wait()
        costs(nodes.address, path)
        callers_cost(nodes.address)
        recovery(nodes)


if __name__ == "__main__":
    if not is_isolated():
        sys.exit(isolated([sys.executable, "-u", *sys.argv]))
    main(*map(int, sys.argv[1:]))
