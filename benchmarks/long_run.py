"""Shows that a steady stream allocates nothing and that memory stays flat: python benchmarks/long_run.py --help"""

import argparse
import itertools
import os
from pathlib import Path

from workloads import edges, pictures

from aclflow import Graph
from aclflow import nodes as n

SETTLED = 5000  # frames until the latency samples are full
SLACK_BYTES = 4 << 20


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cl")
    parser.add_argument("--frames", type=int, default=100_000)
    options = parser.parse_args()
    inputs = itertools.islice(itertools.cycle(pictures("gray", 1920, 1080)), SETTLED + options.frames + 1)
    samples = []
    with Graph(mask=edges(n.frames(inputs))).run(options.device, strict=True) as run:
        for frame in run:
            if frame.index >= SETTLED and (frame.index - SETTLED) % (options.frames // 4) == 0:
                [device] = run.stats().devices.values()
                samples.append((device.allocations, device.bytes_held, resident_bytes()))
                print(
                    "frame {:,}: {} allocations, {:,} bytes held, {:,} resident".format(
                        frame.index, *samples[-1]
                    )
                )
    print(f"{device.launches / run.stats().frames:.2f} launches a frame")
    if samples[-1][:2] != samples[0][:2] or samples[-1][2] > samples[0][2] + SLACK_BYTES:
        raise SystemExit("memory grew")


if __name__ == "__main__":
    main()
