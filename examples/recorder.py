"""Watch many cameras, and save a clip whenever something moves in front of one.

    python recorder.py gate=rtsp://admin:password@192.168.1.20/stream yard=/dev/video0

With no arguments, it generates two videos of a street and uses them as cameras. Ctrl-C finishes the open clips.
"""

import sys
from contextlib import suppress
from pathlib import Path

from aclflow import Graph
from aclflow import nodes as n

folder = Path("clips")
folder.mkdir(exist_ok=True)
addresses = dict(argument.split("=", 1) for argument in sys.argv[1:])

if not addresses:
    for name, width, fps in (("gate", 320, 25), ("yard", 256, 10)):
        addresses[name] = f"{name}.mp4"
        street = n.pattern(width=width, height=180, count=40, fps=fps)
        with Graph(n.write_video(street, addresses[name])).run("cpu") as run:
            run.wait()

cameras = n.merge({name: n.video(address) for name, address in addresses.items()})
boxes = n.blobs(n.foreground(cameras), min_area=200)
graph = Graph(
    n.write_clips(cameras, boxes, folder / "{source}-{time}.mp4", before=3, after=5),
    n.write_jsonl(folder / "events.jsonl", {"boxes": n.when(boxes, boxes)}, if_exists="append"),
)

with suppress(KeyboardInterrupt), graph.run() as run:
    run.wait()

for name, camera in run.stats().sources.items():
    print(f"{name}: {camera.frames} frames, {camera.dropped} dropped, {camera.reconnects} reconnects")
print(*sorted(folder.glob("*.mp4")), sep="\n")
