"""The CPU time of recording many cameras, against one `ffmpeg -c copy -f segment` for each.

Every camera has a main stream with AAC sound and a substream, which mediamtx serves on loopback. aclflow runs twice:
once only reading the substreams, which stands for detection, and once also recording the main streams with
`record=`. Recording costs the difference. All of it is CPU time in the steady state, without starting up.
"""

import argparse
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import av
from local_rtsp import MISSING, RtspServer, find_mediamtx

QUIET = ["ffmpeg", "-nostdin", "-v", "error"]
RATE, SUBSTREAM_RATE = 25, 5
RECORDER = """
import signal, sys
from aclflow import Graph, nodes as n
count, sub, main, folder, seconds = sys.argv[1:]
cameras = n.merge({str(k): n.video(sub, record=main) for k in range(int(count))})
sinks = [n.write_segments(cameras, folder + "/{source}-{index:03}.mp4", float(seconds))] if folder else []
with Graph(*sinks, time=n.time(cameras)).run("cpu") as run:
    signal.signal(signal.SIGTERM, lambda *_: run.stop())
    seen = set()
    for frame in run:
        if frame.source not in seen and (seen.add(frame.source) or len(seen) == int(count)):
            print(flush=True)
"""


def make_footage(folder, megabits):
    """Noise makes the main stream as large as a camera's. Nothing decodes it, so its picture can be small."""
    coding = ["-t", "4", "-c:v", "libx264", "-preset", "ultrafast", "-pix_fmt", "yuv420p"]
    main = [
        "-f",
        "lavfi",
        "-i",
        f"testsrc2=640x360:r={RATE},noise=alls=40:allf=t",
        "-f",
        "lavfi",
        "-i",
        "sine=r=16000",
    ]
    rate = [
        "-b:v",
        f"{megabits}M",
        "-maxrate",
        f"{megabits}M",
        "-bufsize",
        f"{megabits}M",
        "-g",
        str(2 * RATE),
    ]
    subprocess.run([*QUIET, *main, *coding, *rate, "-c:a", "aac", folder / "main.mp4"], check=True)
    sub = ["-f", "lavfi", "-i", f"testsrc2=160x90:r={SUBSTREAM_RATE}", "-g", str(SUBSTREAM_RATE)]
    subprocess.run([*QUIET, *sub, *coding, folder / "sub.mp4"], check=True)


def started(stack, command, **options):
    process = stack.enter_context(subprocess.Popen(command, **options))
    stack.callback(process.terminate)
    return process


def cpu_seconds(processes):
    fields = (Path(f"/proc/{each.pid}/stat").read_text().rpartition(")")[2].split() for each in processes)
    return sum(int(each[11]) + int(each[12]) for each in fields) / os.sysconf("SC_CLK_TCK")


def cores_used(processes, seconds):
    time.sleep(4)
    before, began = cpu_seconds(processes), time.monotonic()
    time.sleep(seconds)
    return (cpu_seconds(processes) - before) / (time.monotonic() - began)


def wait_for_files(processes, folder, count):
    while len(list(folder.glob("*-000.mp4"))) < count:
        if any(each.poll() is not None for each in processes):
            raise SystemExit("a recorder has failed")
        time.sleep(0.2)


def with_aclflow(server, folder, options):
    arguments = options.cameras, server.address("sub"), server.address("main"), folder, options.segment
    with ExitStack() as stack:
        command = [sys.executable, "-c", RECORDER, *map(str, arguments)]
        process = started(stack, command, stdout=subprocess.PIPE)
        process.stdout.readline()
        if folder:
            wait_for_files([process], folder, options.cameras)
        return cores_used([process], options.seconds)


def with_ffmpeg(server, folder, options):
    command = [*QUIET, "-rtsp_transport", "tcp", "-i", server.address("main"), "-c", "copy", "-f", "segment"]
    command += ["-segment_time", str(options.segment), "-reset_timestamps", "1"]
    with ExitStack() as stack:
        processes = [
            started(stack, [*command, folder / f"{k}-%03d.mp4"], stderr=subprocess.DEVNULL)
            for k in range(options.cameras)
        ]
        wait_for_files(processes, folder, options.cameras)
        return cores_used(processes, options.seconds)


def endings(paths, kind):
    """The last bytes of each packet, which tell it from the others whatever headers were put before it."""
    found = []
    for path in paths:
        with av.open(path) as container:
            found += [bytes(each)[-32:] for each in container.demux(**{kind: 0}) if each.size]
    return found


def faults(source, folder, options):
    """Counts the packets of video that do not follow the one before in the looped source, and all that there are."""
    order, wrong, total = {each: place for place, each in enumerate(endings([source], "video"))}, 0, 0
    for camera in range(options.cameras):
        paths = sorted(folder.glob(f"{camera}-*.mp4"))
        places = [order.get(each, -2) for each in endings(paths, "video")]
        wrong += sum((b - a) % len(order) != 1 for a, b in itertools.pairwise(places))
        total += len(places)
        if len(places) < RATE * options.seconds or not endings(paths[:-1] or paths, "audio"):
            raise SystemExit(
                f"the recording of camera {camera} in {folder.name} has only {len(places)} frames, or no sound"
            )
    return wrong, total


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cameras", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=20, help="the length of each measurement")
    parser.add_argument("--segment", type=float, default=10, help="the length of a segment")
    parser.add_argument("--megabits", type=float, default=4, help="the main stream's bits in a second")
    options = parser.parse_args()
    if not find_mediamtx() or not shutil.which("ffmpeg"):
        raise SystemExit(MISSING if shutil.which("ffmpeg") else "there is no ffmpeg")
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        folder, server = Path(name), RtspServer(name)
        server.start()
        stack.callback(server.kill)
        make_footage(folder, options.megabits)
        for stream in ("main", "sub"):
            looped = [*QUIET, "-re", "-stream_loop", "-1", "-i", folder / f"{stream}.mp4", "-c", "copy"]
            started(stack, [*looped, "-rtsp_transport", "tcp", "-f", "rtsp", server.address(stream)])
        time.sleep(2)
        detection, cores = with_aclflow(server, "", options), {}
        print(
            f"{options.cameras} cameras at {options.megabits:g} Mbit/s; the substreams alone take {detection:.3f} cores"
        )
        for label, measure in ("ffmpeg", with_ffmpeg), ("aclflow", with_aclflow):
            (out := folder / label).mkdir()
            cores[label] = measure(server, out, options) - (detection if label == "aclflow" else 0)
            wrong, total = faults(folder / "main.mp4", out, options)
            print(f"{label:8} {cores[label]:.3f} cores; {wrong} gaps or repeats in {total:,} frames")
            shutil.rmtree(out)
        print(f"aclflow takes {cores['aclflow'] / cores['ffmpeg']:.2f} times the CPU time of ffmpeg")


if __name__ == "__main__":
    main()
