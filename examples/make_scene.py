"""Save the generated street scene as a video file: python make_scene.py [OUTPUT [FRAMES]]"""

import sys

from aclflow import Graph
from aclflow import nodes as n

path = sys.argv[1] if sys.argv[1:] else "scene.mp4"
count = int(sys.argv[2]) if sys.argv[2:] else 240
with Graph(n.write_video(n.pattern(width=960, height=540, count=count), path)).run() as run:
    run.wait()
print(f"wrote {run.stats().frames} frames to {path}")
