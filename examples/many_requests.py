"""Serve many asyncio tasks from one run, as a web service would."""

import asyncio

import numpy as np

from aclflow import Graph
from aclflow import nodes as n

small = n.resize(n.input("image"), width=224, height=224)
graph = Graph(tensor=n.to_tensor(small, mean=127.5, std=127.5))


async def main():
    uploads = [np.full((480, 640, 3), level, np.uint8) for level in (0, 128, 255)]
    async with graph.run() as run:
        for frame in await asyncio.gather(*(run.submit(image=upload) for upload in uploads)):
            print(frame["tensor"].shape, frame["tensor"].mean())


asyncio.run(main())
