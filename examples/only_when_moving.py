"""Call a slow Python function only on frames where something moves, and print its results."""

from aclflow import Graph
from aclflow import nodes as n


def describe(picture, boxes):
    x, y, width, height = (int(boxes[0][name]) for name in ("x", "y", "width", "height"))
    return f"{len(boxes)} moving, the first coloured {picture[y + height // 2, x + width // 2]}"


frames = n.pattern(count=60)
boxes = n.blobs(n.foreground(frames), min_area=200)
news = n.map(describe, n.every(n.when(boxes, frames), 15), boxes, workers=2)

with Graph(news=news).run() as run:
    for frame in run:
        if frame["news"] is not None:
            print(frame.index, frame["news"])
