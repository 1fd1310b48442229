"""A consumer too slow for its cameras gets fresh frames in flat memory: python benchmarks/slow_consumer.py --help"""

import argparse
import itertools
import statistics
import time

from long_run import resident_bytes
from workloads import pictures

from aclflow import Graph, Item, pipelines
from aclflow import nodes as n

FPS = 30
SETTLED, WINDOW = 5, 2  # seconds
SLACK_BYTES = 8 << 20


def camera(images):
    """Each frame's tag is when it was due, so a backlog anywhere shows as age."""
    began = time.perf_counter()
    for index, image in enumerate(itertools.cycle(images)):
        due = began + index / FPS
        time.sleep(max(0, due - time.perf_counter()))
        yield Item(image, tag=due)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--cameras", type=int, default=1)
    parser.add_argument("--slowness", type=float, default=6, help="how many times too slow the consumer is")
    options = parser.parse_args()
    if options.seconds < SETTLED + WINDOW:
        parser.error(f"--seconds must be at least {SETTLED + WINDOW}")
    images = pictures("rgb", 1920, 1080)
    cameras = {str(k): n.frames(lambda: camera(images), live=True) for k in range(options.cameras)}
    graph = Graph(**pipelines.motion(n.merge(cameras)))
    pause = options.slowness / FPS / options.cameras
    marks, ages, samples, began = [SETTLED, options.seconds], [], [], None
    with graph.run(options.device, strict=True) as run:
        for frame in run:
            now = time.perf_counter()
            began = began or now
            if now - began > marks[0] - WINDOW:
                ages.append(now - frame.tag)
            if now - began >= marks[0]:
                samples.append((statistics.median(ages), resident_bytes()))
                stats = run.stats()
                print(
                    f"second {marks.pop(0):4.0f}: frames are {samples[-1][0] * 1e3:.0f} ms old, "
                    f"{samples[-1][1] / 1e6:.1f} MB resident, {stats.frames:,} taken, {stats.dropped:,} dropped"
                )
                ages.clear()
                if not marks:
                    break
            time.sleep(pause)
    (early_age, early_bytes), (late_age, late_bytes) = samples
    print(f"age x{late_age / early_age:.2f}, memory {(late_bytes - early_bytes) / 1e6:+.1f} MB")
    if late_age > early_age + 1 / FPS:  # the newest frame is anything up to one period old
        raise SystemExit("frames grew older")
    if late_bytes > early_bytes + SLACK_BYTES:
        raise SystemExit("memory grew")


if __name__ == "__main__":
    main()
