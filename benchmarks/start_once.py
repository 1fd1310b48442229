"""One start of `detect`, which `start.py` runs in a new process. It prints its times on the monotonic clock as JSON."""

import itertools
import json
import logging
import sys
import time

from aclflow import Graph, pipelines
from aclflow import nodes as n


def main(video, model, device, streams, seconds, hardware, settings):
    logging.disable(logging.WARNING)  # The model states no preprocessing.
    sources = {f"camera {k}": n.video(video, hardware=hardware) for k in range(streams)}
    frames = n.merge(sources) if streams > 1 else sources["camera 0"]
    graph = Graph(tracks=n.track(pipelines.detect(frames, model, **settings)["boxes"]))
    began = time.monotonic()
    with graph.run(device, strict=True) as run:
        scores, times = next(run)["tracks"]["score"].tolist(), [time.monotonic()]
        for _ in itertools.takewhile(lambda _: times[-1] - times[0] < seconds, run):
            times.append(time.monotonic())
    print(json.dumps({"began": began, "times": times, "ended": time.monotonic(), "scores": scores}))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
