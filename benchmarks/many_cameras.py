"""`motion` on many H.264 streams, beside decoding them and nothing else: python benchmarks/many_cameras.py --help"""

import argparse
import itertools
import multiprocessing
import statistics
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import numpy as np

from aclflow import Graph, pipelines
from aclflow import nodes as n
from aclflow.system.cores import usable_cores

FPS, GROUP = 30, 60


def make_clip(path, options):
    """A street with sensor noise, coded as a camera would: one group of pictures, repeated to length."""
    random = np.random.default_rng(0)
    grain = [random.normal(0, 3, (options.height, options.width, 1)).astype("int16") for _ in range(7)]
    grains = itertools.cycle(grain)
    scene = n.pattern(width=options.width, height=options.height, count=GROUP)
    noisy = n.map(lambda image: np.clip(image + next(grains), 0, 255).astype("uint8"), scene)
    rate = options.megabits * 1_000_000
    coding = {"crf": -1, "b": rate, "maxrate": rate, "bufsize": rate, "bf": 0, "g": GROUP, "tune": "film"}
    with Graph(n.write_video(noisy, group := path.with_stem("group"), options=coding)).run("cpu") as run:
        run.wait()
    repeat(group, path, options.frames)


def repeat(group, path, frames):
    """Writes a file of at least so many frames, by copying the packets of one group of pictures again and again."""
    with av.open(path, "w") as clip:
        for turn in range(-(-frames // GROUP)):
            with av.open(group) as source:
                if not turn:
                    stream = clip.add_stream_from_template(source.streams.video[0])
                for packet in source.demux(video=0):
                    if packet.size:
                        shift = round(turn * GROUP / FPS / packet.time_base)
                        packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                        clip.mux(packet)


def decode(path, streams, threads, copies):
    """Returns the number of frames, and the times of the start and the end.

    With `copies`, each picture is copied out of its decoder once, as any program that sends it to a GPU must.
    """

    def one(_):
        with av.open(path) as container:
            stream = container.streams.video[0]
            stream.codec_context.thread_type, stream.codec_context.thread_count = "AUTO", threads
            count, targets = 0, None
            for frame in container.decode(stream):
                count += 1
                if copies:
                    planes = [np.frombuffer(plane, np.uint8) for plane in frame.planes]
                    targets = targets or [[np.empty_like(each) for each in planes] for _ in range(2)]
                    for target, plane in zip(targets[count % 2], planes, strict=True):
                        target[:] = plane
            return count

    began = time.monotonic()
    with ThreadPoolExecutor(streams) as pool:
        return sum(pool.map(one, range(streams))), began, time.monotonic()


def decode_alone(path, streams, processes, threads, copies=False):
    """Returns the frames in all, and the frames a second, not counting the start of the processes."""
    shares = [len(range(first, streams, processes)) for first in range(min(processes, streams))]
    with multiprocessing.get_context("spawn").Pool(len(shares)) as pool:
        pool.map(time.sleep, [1] * len(shares), chunksize=1)
        parts = pool.starmap(decode, [(path, share, threads, copies) for share in shares], chunksize=1)
    counts, starts, ends = zip(*parts, strict=True)
    return sum(counts), sum(counts) / (max(ends) - min(starts))


def described(path):
    with av.open(path) as container:
        codec = container.streams.video[0].codec_context
        return f"{codec.width}x{codec.height} {codec.name}"


def motion(sources):
    return Graph(boxes=pipelines.motion(n.merge(sources))["boxes"])


def timed(graph, options, processes=1, keep=None):
    """Returns the results of each source, and the frames a second from the first result to the last."""
    results, times = defaultdict(list), []
    shared = processes if processes > 1 else None
    with graph.run(options.device, depth=options.depth, strict=True, processes=shared) as run:
        for frame in itertools.islice(run, keep):
            results[frame.source].append(frame["boxes"])
            times.append(time.perf_counter())
    return results, (len(times) - 1) / (times[-1] - times[0])


def against_decoding(path, options):
    expected = timed(motion({"one": n.video(path)}), options)[0]["one"]
    assert any(map(len, expected)), "the clip shows no motion"
    graph = motion({f"camera {k}": n.video(path) for k in range(options.streams)})
    timed(graph, options, keep=4 * options.streams)  # This compiles the kernels.
    ours, theirs, most = defaultdict(list), defaultdict(list), max(options.processes)
    threads = max(1, usable_cores() // options.streams)  # of each decoder
    for _ in range(options.rounds):
        for processes, copies in dict.fromkeys([(1, False), (most, False), (most, True)]):
            frames, rate = decode_alone(path, options.streams, processes, threads, copies)
            theirs[processes, copies].append(rate)
        for processes in options.processes:
            results, rate = timed(graph, options, processes)
            ours[processes].append(rate)
            assert sum(map(len, results.values())) == frames
            for boxes in results.values():
                assert all(map(np.array_equal, boxes, expected)), "a stream's boxes differ from a lone run's"
    megabits = path.stat().st_size * 8 * FPS / len(expected) / 1e6
    print(f"{options.streams} streams of {described(path)} at {megabits:.1f} Mbit/s")
    peers = {way: statistics.median(rates) for way, rates in theirs.items()}
    for (processes, copies), rate in peers.items():
        print(
            f"  {'decoding and a copy' if copies else 'decoding alone':20} {processes=:<2} {rate:8,.0f} frames/s"
        )
    for processes, rates in ours.items():
        rate = statistics.median(rates)
        shares = f"{rate / peers[1, False]:.0%} of decoding in one process, {rate / peers[most, False]:.0%} in {most}"
        print(f"  {'motion':20} {processes=:<2} {rate:8,.0f} frames/s: {shares}")


def against_fewer(options):
    """Small frames, so that the cost of admission is what shows."""
    image, rates = np.zeros((48, 64), "uint8"), defaultdict(list)
    for _, count in itertools.product(range(options.rounds), (4, 64)):
        merged = n.merge({str(k): n.frames(lambda: itertools.repeat(image)) for k in range(count)})
        with Graph(change=n.absdiff(merged, n.previous(merged))).run(options.device, strict=True) as run:
            sum(1 for _ in itertools.islice(run, 500))
            began = time.perf_counter()
            rates[count].append(sum(1 for _ in itertools.islice(run, 4000)) / (time.perf_counter() - began))
    few, many = map(statistics.median, rates.values())
    print(f"small frames: {few:,.0f} frames/s from 4 sources, {many:,.0f} from 64 ({many / few:.0%})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--depth", type=int)
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--processes", type=int, nargs="+", default=[1, 2], help="the numbers to try")
    parser.add_argument("--frames", type=int, default=900, help="of each stream")
    parser.add_argument("--width", type=int, default=1920)
    parser.add_argument("--height", type=int, default=1080)
    parser.add_argument("--megabits", type=int, default=4, help="a second")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--clip", type=Path, help="a video of your own, in place of the generated one")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if (path := options.clip) is None:
            make_clip(path := Path(folder, "clip.mp4"), options)
        against_decoding(path, options)
    against_fewer(options)


if __name__ == "__main__":
    main()
