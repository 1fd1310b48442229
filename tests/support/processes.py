"""Scenes that need a process of their own: python processes.py FOLDER SCENE...

Each is played in a forked child, which saves importing again. It prints the child's status and its errors.
"""

import itertools
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np

import aclflow
from aclflow import Graph, cli
from aclflow import nodes as n
from aclflow.backend import add_backend
from aclflow.io.video.writer import VideoWriter
from tests.support.faults import Flaky

IMAGE = np.zeros((130, 140), "uint8")


def recording(path):
    source = n.frames(lambda: itertools.repeat(IMAGE))
    return Graph(n.write_video(source, path), out=n.add(source, 1))


def signalled(path, front, name, phase):
    """The signal comes from within the phase, which then goes on for a moment."""
    device, close = Flaky("flaky", 1), VideoWriter.close

    def strike(now):
        if now == phase:
            os.kill(os.getpid(), signal.Signals[name])
            time.sleep(0.1)

    def called(call):
        device.calls[call] += 1
        if device.calls[call] == (20 if call == "run" else 1):
            strike(call)

    device.called, device.initialize = called, lambda: strike("initialize")
    VideoWriter.close = lambda writer: (strike("finish"), close(writer))
    add_backend(device)
    if front == "command":
        source = path.with_name("source.mp4")
        sys.argv = ["aclflow", "run", "edges", str(source), "--device", "flaky", "--output", str(path)]
        return cli.main()
    if front == "handler":
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))
    with recording(path).run("flaky") as run:
        return list(itertools.islice(run, 30))


def never_closed(path):
    global run
    run = recording(path).run("cpu").__enter__()
    list(itertools.islice(run, 30))


def forked(path):
    """The child is refused its parent's run, has the graph and the results, and exits through the block."""
    asked = Graph(out=n.add(n.input("image"), 1))
    asked.apply(image=IMAGE, device="cpu")
    with recording(path).run("cpu") as run, asked.run("cpu") as server:
        kept = list(itertools.islice(run, 10))
        if not (child := os.fork()):
            for use in (
                run.__next__,
                run.wait,
                run.stats,
                lambda: run.set({}),
                lambda: server.submit(image=1),
            ):
                try:
                    use()
                except aclflow.GraphError as error:
                    assert "forked" in str(error)
                else:
                    raise AssertionError(use)
            run.stop()
            kept += [asked.apply(image=IMAGE, device="cpu")]
            assert all((frame["out"] == 1).all() for frame in kept)
            assert threading.active_count() == 1
            sys.exit(5)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 5
        assert [frame.index for frame in itertools.islice(run, 20)] == list(range(10, 30))
        assert server.submit(image=IMAGE)["out"].all()


def main(folder, *scenes):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for scene in scenes:
        errors = Path(folder, f"{scene}.txt")
        if not (child := os.fork()):
            for stream, path in ((1, os.devnull), (2, errors)):
                os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), stream)
            signal.alarm(120)
            name, *arguments = scene.split()
            globals()[name](Path(folder, f"{scene}.mp4"), *arguments)
            return
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        print(json.dumps([scene, [status, errors.read_text()]]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
