"""`detect` and `track` on many 1080p streams that NVDEC decodes: python benchmarks/gpu_cameras.py --help

It needs an NVIDIA GPU, PyTorch and ONNX Runtime. The peers are NVDEC by itself and a loop in PyTorch.
"""

import argparse
import itertools
import multiprocessing
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import av
import gpu_camera_peers as peers
import many_cameras
import models
import numpy as np
import onnx
import onnxruntime
from gpu_camera_peers import HEIGHT, WIDTH

from aclflow import Graph, pipelines
from aclflow import nodes as n
from aclflow.observe.latencies import WINDOW_SECONDS

FPS, GROUP, SCALE, BAR = 30, 60, 3, 12  # The model sees a frame at a third of its size, between bars.
CODECS = {
    "H.264": ("libx264", {"preset": "veryfast", "bf": "0"}),
    "H.265": ("libx265", {"preset": "ultrafast", "x265-params": "bframes=0:open-gop=0:log-level=none"}),
}
CANDIDATES = 100  # boxes above the threshold in the first frame, as in a busy street


def make_clip(source, path, codec, frames):
    """Codes the start of `source` as a camera would, at 1080p and 4 Mbit/s, and repeats that to length."""
    name, options = CODECS[codec]
    rate = {"g": str(GROUP), "b": "4M", "maxrate": "4M", "bufsize": "4M", "colorspace": "bt709"}
    with av.open(source) as given, av.open(group := path.with_stem(f"{path.stem} group"), "w") as coded:
        stream = coded.add_stream(name, FPS, options | rate, width=1920, height=1080, pix_fmt="yuv420p")
        for number, frame in enumerate(itertools.islice(given.decode(video=0), GROUP)):
            frame = frame.reformat(1920, 1080, "yuv420p")
            frame.pts, frame.time_base, frame.pict_type = number, Fraction(1, FPS), 0
            coded.mux(stream.encode(frame))
        coded.mux(stream.encode())
    many_cameras.repeat(group, path, frames)
    return SimpleNamespace(codec=codec, path=path, group=group)


def threshold_for(model, clip):
    """Returns the score that `CANDIDATES` boxes exceed. The weights are random, so no usual one would do."""
    with av.open(clip.group) as container:
        picture = next(container.decode(video=0)).to_ndarray(format="rgb24")[1::SCALE, 1::SCALE]
    padded = np.pad(picture, [(BAR, BAR), (0, 0), (0, 0)], constant_values=114)
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    [found] = session.run(None, {"image": padded.transpose(2, 0, 1)[None] / np.float32(255)})
    return float(np.sort(found[0, 4:].max(0))[-CANDIDATES])


def cameras(clip, count, **options):
    return n.merge({f"camera {k}": n.video(clip.path, hardware=True, **options) for k in range(count)})


def tracked(frames, model):
    settings = {"threshold": model.threshold, "mean": 0, "std": 255, "fit": "pad", "format": "rgb"}
    return n.track(pipelines.detect(frames, model.path, float16=True, **settings)["boxes"])


def running(graph, processes=1):
    return graph.run("cl", strict=True, processes=processes if processes > 1 else None)


def steady(run, options, see, settling=0.0):
    """Takes results until every stream has begun and the rate has settled, and then for `options.seconds`.

    It returns the statistics from before and after those, and calls `see` with each frame and whether it counts.
    """
    results, records, unseen = iter(run), [], set(run.stats().sources)
    give_up = time.perf_counter() + 120
    while unseen:
        assert time.perf_counter() < give_up, f"{len(unseen)} streams have given no result"
        see(frame := next(results), False)
        unseen.discard(frame.source)
    for seconds, counts in (options.warm_up + settling, False), (options.seconds, True):
        end = time.perf_counter() + seconds
        while time.perf_counter() < end:
            see(next(results), counts)
        records.append(run.stats())
    for source in records[1].sources.values():
        assert (source.state, source.decoder.hardware) == ("running", "used"), source
    return records


def throughput(clip, model, options, processes):
    """Returns the frames a second, and the boxes of the streams for each frame that PyTorch is also given."""
    boxes = defaultdict(list)

    def keep(frame, _):
        if frame.index % GROUP < peers.BATCH:
            boxes[frame.index % GROUP].append(frame["tracks"])

    with running(Graph(tracks=tracked(cameras(clip, options.streams), model)), processes) as run:
        before, after = steady(run, options, keep)
    return (after.frames - before.frames) / (after.elapsed - before.elapsed), boxes


def check_boxes(ours, theirs):
    """Checks that each box is one of PyTorch's candidates in that frame. Returns the mean number of boxes.

    Which of several overlapping candidates survives depends on rounding, since random weights score them alike.
    """
    counts = []
    for number, frames in ours.items():
        centre, size, scores = theirs[number, :2].T - (0, BAR), theirs[number, 2:4].T, theirs[number, 4]
        corners = (SCALE * np.hstack([centre - size / 2, centre + size / 2])).clip(0, (1920, 1080) * 2)
        counts += map(len, frames)
        found = np.concatenate(frames)
        found = found[found["score"] > scores[-1] + 0.003]  # PyTorch's list ends here.
        own = np.stack([found["x"], found["y"], found["x"] + found["width"], found["y"] + found["height"]], 1)
        is_near = (abs(own[:, None] - corners).max(2) < 6) & (abs(found["score"][:, None] - scores) < 0.003)
        assert len(found) and is_near.any(1).all(), f"the boxes of frame {number} differ from PyTorch's"
    return np.mean(counts)


def check_pictures(clip, model, options):
    """Checks, beside the detector's load, that each frame has the histograms of its twin from software."""

    def histograms(frames):
        return {name: n.histogram(n.extract_channel(frames, k)) for k, name in enumerate("rgb")}

    with running(Graph(**histograms(n.video(clip.group)))) as run:
        twins = [{name: counts.tobytes() for name, counts in frame.items()} for frame in run]
    assert len({twin["g"] for twin in twins}) == GROUP, "some frames of the clip are alike"

    def compare(frame, _):
        for name, counts in twins[frame.index % GROUP].items():
            assert frame[name].tobytes() == counts, f"{frame.source} differs in frame {frame.index}"

    frames = cameras(clip, options.streams)
    with running(Graph(tracks=tracked(frames, model), **histograms(frames))) as run:
        return steady(run, options, compare)[1].frames


def paced(clip, model, options, processes):
    """Plays the clip as live cameras. Returns the frames a second, the share dropped, and two latencies.

    The first is the run's own 99th percentile, from a decoded frame's arrival to its result, at its worst.
    A frame may also arrive late, so the second is that of how much later than its source's quickest each result is.
    """
    quickest, delays, seconds = {}, [], {}

    def time_it(frame, counts):
        lag = (now := time.perf_counter()) - frame.time
        quickest[frame.source] = min(quickest.get(frame.source, lag), lag)
        if counts:
            delays.append(lag - quickest[frame.source])
            if int(now) not in seconds:
                seconds[int(now)] = run.stats().latency.p99

    frames = cameras(clip, options.paced_streams, live=True, pace=True)
    with running(Graph(tracks=tracked(frames, model)), processes) as run:
        # The percentiles are of the last minute's frames, which must all be from after the start.
        before, after = steady(run, options, time_it, WINDOW_SECONDS)
    out, dropped = after.frames - before.frames, after.dropped - before.dropped
    latencies = max(after.latency.p99, *seconds.values()), np.percentile(delays, 99)
    return out / (after.elapsed - before.elapsed), dropped / (out + dropped), *latencies


def prepare(folder, options):
    """Returns the clips and the model."""
    if (source := options.clip) is None:
        scene = SimpleNamespace(width=1920, height=1080, megabits=8, frames=GROUP)
        many_cameras.make_clip(source := folder / "scene.mp4", scene)
    # The first streams run far ahead while the others' decoders are opened.
    frames = 6000 + round(max(15_000 / options.streams, FPS) * (options.warm_up + options.seconds))
    with ThreadPoolExecutor() as pool:
        clips = pool.map(
            lambda codec: make_clip(source, folder / f"{codec}.mp4", codec, frames), options.codecs
        )
        onnx.save(models.yolo(shape=(1, 3, HEIGHT, WIDTH)), path := folder / "yolov8n.onnx")
        clips = list(clips)
    return clips, SimpleNamespace(path=path, threshold=threshold_for(path, clips[0]))


def report(clips, model, options):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        paths = [clip.path for clip in clips]
        rates, boxes = pool.submit(
            peers.measure, paths, model.path, options.streams, options.seconds
        ).result()
    for clip, theirs, their_boxes in zip(clips, rates, boxes, strict=True):
        print(f"{options.streams} streams of 1080p {clip.codec}")
        for name, each in theirs.items():
            print(f"  {name:32} {each:6,.0f} frames/s")
        for processes in options.processes:
            rate, our_boxes = throughput(clip, model, options, processes)
            shares = ", ".join(f"{rate / each:.0%}" for each in theirs.values())
            print(f"  {f'aclflow, {processes=}':32} {rate:6,.0f} frames/s: {shares} of those", flush=True)
            print(f"    Its {check_boxes(our_boxes, their_boxes):.0f} boxes a frame agree with PyTorch's.")
        print(
            f"  {check_pictures(clip, model, options):,} frames agree with their twins from software.",
            flush=True,
        )
    for processes in options.paced_processes:
        rate, dropped, latency, delay = paced(clips[0], model, options, processes)
        print(f"{options.paced_streams} streams of {clips[0].codec} paced at {FPS} frames/s, {processes=}")
        print(f"  {rate:,.0f} of {options.paced_streams * FPS:,} frames/s, {dropped:.2%} dropped")
        print(f"  99% of results come within {latency * 1e3:.0f} ms of decoding,", end=" ")
        print(f"and within {delay * 1e3:.0f} ms of the quickest of their source", flush=True)


def parser():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=32)
    parser.add_argument("--paced-streams", type=int, default=128)
    parser.add_argument("--processes", type=int, nargs="+", default=[1, 4], help="the numbers to try")
    parser.add_argument("--paced-processes", type=int, nargs="*", default=[1, 4], help="the same, if any")
    parser.add_argument("--codecs", nargs="+", choices=CODECS, default=list(CODECS))
    parser.add_argument("--seconds", type=float, default=5, help="of each measurement")
    parser.add_argument("--warm-up", type=float, default=3, help="the seconds before each measurement")
    parser.add_argument("--clip", type=Path, help="footage of your own, in place of a generated scene")
    return parser


def main():
    options = parser().parse_args()
    with tempfile.TemporaryDirectory() as folder:
        report(*prepare(Path(folder), options), options)


if __name__ == "__main__":
    main()
