"""Save the edges of a video as edges.mp4, and print some frames' histograms: python edges.py [VIDEO]"""

import sys

import trio

from aclflow import Graph
from aclflow import nodes as n

frames = n.video(sys.argv[1]) if sys.argv[1:] else n.pattern(count=60)
gray = n.convert(frames, "gray")
dx, dy = n.sobel(n.gaussian(gray, size=5))
edges = n.threshold(n.magnitude(dx, dy, norm="l1"), 100)
graph = Graph(n.write_video(edges, "edges.mp4"), counts=n.histogram(gray, bins=8))


async def main():
    async with graph.run() as run:
        async for frame in run:
            if frame.index % 20 == 0:
                print(f"{frame.time:5.2f} s", frame["counts"])
        print(run.explain())


trio.run(main)
