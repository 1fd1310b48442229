"""RTSP cameras that fail, change size, come and go, for a long time: python benchmarks/soak.py --help

It exits with 1 unless every frame is accounted for, and memory, threads, descriptors and latency stay flat.
"""

import argparse
import itertools
import json
import logging
import os
import random
import tempfile
import threading
import time
import urllib.request
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from local_rtsp import MISSING, RtspServer, find_mediamtx
from soak_cameras import CYCLE, publisher
from soak_checks import CameraRecord, FrameChecker, Sample, trends

from aclflow import Graph, Param, pipelines
from aclflow import nodes as n

PATIENCE = 120  # seconds for which a camera may give no frame
SAMPLES = 60
LEAST_JUDGED = 1800  # seconds; in a shorter run, caches are still filling after the first quarter


def ages():
    count = itertools.count()
    return lambda _: next(count)


def watching(frames, threshold, folder):
    motion = pipelines.motion(frames, threshold)
    boxes = n.track(motion["boxes"])
    return Graph(
        n.write_jsonl(folder / "results.jsonl", {"boxes": boxes}),
        n.write_clips(frames, boxes, folder / "clip-{source}-{time}.mp4", before=0.5, after=0.5),
        # By default an encoder's threads depend on the picture's height, which would blur their count.
        n.write_video(n.every(motion["video"], 50), folder / "lapse-{source}.mp4", options={"threads": 1}),
        boxes=boxes,
        gray=n.convert(frames, "gray"),
        age=n.stateful(ages, boxes, restart=True),
    )


class FaultInjector:
    """Disturbs the cameras and the run. Each of `EVENTS` is a method, and they come in turn."""

    EVENTS = (
        *("hang_up", "resize", "replace", "leap", "tune", "view"),
        *("hang_up", "resize", "replace", "leap", "readd", "stall"),
    )
    CRASH_EVERY = 120  # events

    def __init__(self, server, order, checker, threshold):
        self._server, self._order, self._checker, self._threshold = server, order, checker, threshold
        self._random, self.present, self.done = random.Random(0), [], Counter()
        self._events = itertools.cycle(self.EVENTS)

    def _size(self):
        return 2 * self._random.randrange(48, 90), 2 * self._random.randrange(64, 120)

    def _source(self, name, address, phase):
        self.present.append(camera := CameraRecord(name, address, phase))
        self._checker.cameras.append(camera)
        return name, camera.counted(n.video(address))

    def install(self):
        name = f"camera{len(self._checker.cameras)}"
        address, phase = self._server.address(name), self._random.random()
        self._order(address, "start", phase, self._size())
        return self._source(name, address, phase)

    def inject(self, run):
        event = "crash" if self.done.total() % self.CRASH_EVERY == len(self.EVENTS) else next(self._events)
        self.done[event] += 1
        getattr(self, event)(run, self._random.choice(self.present))

    def remove(self, run, camera):
        self.present.remove(camera)
        run.remove_source(camera.name)

    def replace(self, run, camera):
        run.add_source(*self.install())
        self.remove(run, camera)
        self._order(camera.address, "stop")

    def readd(self, run, camera):
        self.remove(run, camera)
        run.add_source(*self._source(camera.name, camera.address, camera.phase))

    def hang_up(self, run, camera):
        self._order(camera.address, "hang up")

    def resize(self, run, camera):
        self._order(camera.address, "resize", self._size())

    def leap(self, run, camera):
        self._order(camera.address, "leap")

    def crash(self, run, camera):
        self._server.kill()
        self._server.start()

    def tune(self, run, camera):
        run.set({self._threshold: self._random.uniform(20, 30)}, camera.name)
        self._threshold.value = self._random.uniform(20, 30)

    def stall(self, run, camera):
        """The caller looks away for long enough that frames must be dropped."""
        dropped, deadline = run.stats().dropped, time.monotonic() + 10
        while run.stats().dropped == dropped and time.monotonic() < deadline:
            time.sleep(0.05)

    def view(self, run, camera):
        wanted = json.dumps({"seen": {camera.name: None}, "width": 160}).encode()
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        for path, body in (("state", None), ("metrics", None), ("pictures", wanted)):
            request = urllib.request.Request(
                run.preview_url + path, body, {"content-type": "application/json"}
            )
            opener.open(request, timeout=PATIENCE).close()


def soak(options, folder, stack):
    """Events and samples are due by the clock, but happen in the caller's loop, between frames."""
    checker, threshold, origin = FrameChecker(), Param(25, name="threshold"), time.monotonic()
    (server := RtspServer(folder)).start()
    stack.callback(server.kill)
    injector = FaultInjector(server, stack.enter_context(publisher(origin, options.fps)), checker, threshold)
    graph = watching(n.merge(dict(injector.install() for _ in range(options.cameras))), threshold, folder)
    samples, latencies = [], []

    def take():
        if (frame := next(run, None)) is None:
            raise SystemExit("the run has ended, or was stopped for standing still")
        tick, now = checker.enter(frame), time.monotonic()
        latencies.append(((now - origin) * options.fps - tick - frame.tag.phase) % CYCLE / options.fps)
        if silent := [camera.name for camera in injector.present if now - camera.delivered_at > PATIENCE]:
            raise SystemExit(f"{silent} have given no frame for {PATIENCE} s")

    def wait_for_all():
        now = time.monotonic()
        while any(camera.delivered_at < now for camera in injector.present):
            take()

    with graph.run(options.device, strict=True, preview=0) as run:
        checker.enter(next(run))  # it has waited for the compiler
        for camera in injector.present:
            camera.delivered_at = time.monotonic()
        (watchdog := threading.Timer(options.seconds + 4 * PATIENCE, run.stop)).start()
        stack.callback(watchdog.cancel)
        wait_for_all()
        began, events = time.monotonic(), round(options.seconds / options.every)
        print(*(f"{name:>12}" for name in Sample._fields), flush=True)
        while len(samples) < SAMPLES:
            take()
            done = (seconds := time.monotonic() - began) / options.seconds
            while injector.done.total() < min(done, 1) * events:
                injector.inject(run)
            if len(samples) + 1 <= done * SAMPLES:
                samples.append(Sample.take(seconds, run.stats(), latencies))
                latencies.clear()
                print(*(f"{each:12.1f}" for each in samples[-1]), flush=True)
        wait_for_all()
        for camera in list(injector.present):
            injector.remove(run, camera)
        for frame in run:
            checker.enter(frame)
    print(checker.close(run.stats(), folder))
    print(", ".join(f"{count:,} {what}" for what, count in (injector.done + checker.counts).items()))
    for name, early, late, flat in trends(samples) if options.seconds >= LEAST_JUDGED else ():
        print(f"{name}: {early:.1f} in the second quarter, {late:.1f} in the last")
        checker.expect(flat, f"{name} rose from {early:.1f} to {late:.1f}")
    return checker.faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cl")
    parser.add_argument("--cameras", type=int, default=16)
    parser.add_argument("--fps", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1800)
    parser.add_argument("--every", type=float, default=2, help="seconds from one event to the next")
    options = parser.parse_args()
    if not find_mediamtx():
        raise SystemExit(MISSING)
    logging.getLogger("aclflow").addFilter(lambda record: "trying again" not in record.getMessage())
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        # With no kernels cached, the compiler takes its 140 MiB at the start, and not at some new size.
        os.environ.setdefault("POCL_CACHE_DIR", folder)
        faults = soak(options, Path(folder), stack)
    if faults:
        raise SystemExit("\n".join(faults))


if __name__ == "__main__":
    main()
