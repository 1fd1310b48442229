"""HDR video to RGB, against FFmpeg's zscale and tonemap filters with the same curve.

The clip is the generated street at 1080p, as 10-bit H.265 in PQ or HLG. It stands still, so decoding costs little.
It needs an `ffmpeg` program that was built with zimg, such as Debian's. Usage: hdr.py [DEVICE]
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from workloads import pictures

from aclflow import Graph
from aclflow import nodes as n

WIDTH, HEIGHT, FRAMES = 1920, 1080, 60
TRANSFERS = {"PQ": "smpte2084", "HLG": "arib-std-b67"}
FFMPEG = ["ffmpeg", "-v", "error"]
QUIET = ["-preset", "ultrafast", "-x265-params", "log-level=error"]
# With point sampling, chroma is repeated as aclflow repeats it, which is also zscale's quickest way.
TONE_MAPPING = (
    "zscale=t=linear:p=bt709:npl=203:f=point,format=gbrpf32le,tonemap=mobius:param=0.5:peak=1000:desat=0,"
    "zscale=t=bt709,format=gbrp"
)


def make_clip(path, transfer):
    grade = f"zscale=tin=bt709:pin=bt709:t={transfer}:p=bt2020:m=2020_ncl:r=tv:npl=400,format=yuv420p10le"
    tags = ["-color_trc", transfer, "-color_primaries", "bt2020", "-colorspace", "bt2020nc"]
    source = ["-f", "rawvideo", "-pix_fmt", "rgb24", "-s", f"{WIDTH}x{HEIGHT}", "-i", "-"]
    command = [
        *FFMPEG,
        *source,
        "-vf",
        f"{grade},loop={FRAMES - 1}:1",
        *tags,
        "-c:v",
        "libx265",
        *QUIET,
        path,
    ]
    subprocess.run(command, input=pictures("rgb", WIDTH, HEIGHT, 5)[-1].tobytes(), check=True)


def cpu_seconds():
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def measured(work):
    """Returns the least wall and CPU milliseconds a frame of three rounds, after one that compiles."""
    rounds = []
    for _ in range(4):
        began = time.perf_counter(), cpu_seconds()
        work()
        rounds.append(np.subtract((time.perf_counter(), cpu_seconds()), began) * 1000 / FRAMES)
    return np.min(rounds[1:], axis=0)


def compare(path, device):
    graph, command = Graph(rgb=n.video(path)), [*FFMPEG, "-i", path, "-vf", TONE_MAPPING]
    raw = subprocess.check_output([*command, "-frames", "1", "-pix_fmt", "rgb24", "-f", "rawvideo", "-"])
    with graph.run(device) as run:
        difference = np.abs(next(run)["rgb"].ravel() - np.frombuffer(raw, np.uint8).astype(int))
    assert difference.mean() < 0.5, difference.mean()

    def ours():
        with graph.run(device) as run:
            run.wait()

    return measured(ours), measured(lambda: subprocess.run([*command, "-f", "null", "-"], check=True))


if __name__ == "__main__":
    for name, transfer in TRANSFERS.items():
        with tempfile.TemporaryDirectory() as folder:
            make_clip(clip := Path(folder) / "clip.mp4", transfer)
            (wall, cpu), (peer_wall, peer_cpu) = compare(clip, sys.argv[1] if sys.argv[1:] else "auto")
        print(
            f"{name}: {wall:.1f} ms a frame ({cpu:.1f} of CPU), FFmpeg {peer_wall:.1f} ({peer_cpu:.1f}), "
            f"{peer_wall / wall:.1f} times as fast"
        )
