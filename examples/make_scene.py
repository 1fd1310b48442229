"""Encode the generated street as a video: python make_scene.py [OUTPUT]"""

import sys

from aclflow import Graph
from aclflow import nodes as n

path = sys.argv[1] if sys.argv[1:] else "scene.mp4"
with Graph(n.write_video(n.pattern(width=960, height=540, count=240), path)).run() as run:
    run.wait()
print(f"wrote {run.stats().frames} frames to {path}")
