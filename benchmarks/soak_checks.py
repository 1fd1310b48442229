"""The soak's checks: a count of frames that is independent of the runtime's, and samples of the process's resources."""

import ctypes
import json
import os
import statistics
import sys
import time
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import av
from long_run import resident_bytes
from soak_cameras import CYCLE, tick_of

from aclflow.graph.protocols import GeneratorSource


@dataclass(eq=False)
class CameraRecord:
    """One camera, from its arrival to its removal. It is the tag of its frames, since names are used again."""

    name: str
    address: str
    phase: float
    decoded: int = 0
    delivered: int = 0
    delivered_at: float = field(default_factory=time.monotonic)
    last: tuple | None = None  # the index, tick and shape of its latest frame

    def counted(self, stream):
        """Counts frames as they leave the decoder, before the runtime has seen them."""
        operation = stream._origin.operation

        def read(context):
            with closing(operation.factory()) as source, closing(source.read(context)) as captures:
                for capture in captures:
                    self.decoded, capture.tag = self.decoded + 1, self
                    yield capture

        stream._origin.operation = replace(operation, factory=GeneratorSource.factory(read))
        return stream


class FrameChecker:
    """Checks each delivered frame, and at the end the totals and the files. `faults` lists what was wrong."""

    def __init__(self):
        self.faults, self.counts, self.cameras, self.shapes = [], Counter(), [], set()

    def expect(self, holds, words):
        if not holds and len(self.faults) < 100:
            self.faults.append(words)

    def enter(self, frame):
        """Gives the tick that the frame shows."""
        camera, tick, shape = frame.tag, tick_of(frame["gray"]), frame["gray"].shape
        where = f"frame {frame.index} of {frame.source}"
        index, before, size = camera.last or (-1, None, shape)
        self.expect(frame.source == camera.name and frame.index > index, f"{where} is out of order")
        if before is None or frame.discontinuity:
            self.expect(frame["age"] == 0, f"{where} has old state")
        else:
            self.expect(frame["age"] > 0, f"{where} has lost its state")
            self.expect(size == shape, f"{where} has a new size and no discontinuity")
            missed = (tick - before - (frame.index - index)) % CYCLE
            self.expect(not missed, f"before {where}, {missed} that the camera sent were never counted")
        camera.last, camera.delivered = (frame.index, tick, shape), camera.delivered + 1
        camera.delivered_at = time.monotonic()
        self.shapes.add(shape)
        self.counts.update(discontinuities=frame.discontinuity, with_boxes=bool(len(frame["boxes"])))
        return tick

    def close(self, stats, folder):
        entered, left = (
            sum(getattr(camera, side) for camera in self.cameras) for side in ("decoded", "delivered")
        )
        sums = f"{entered:,} frames in, {left:,} out, {stats.dropped:,} dropped"
        self.expect(entered == left + stats.dropped, f"the frames do not add up: {sums}")
        self.expect(left == stats.frames, f"the run counted {stats.frames:,} frames out, and gave {left:,}")
        written, given = Counter(), Counter()
        with (folder / "results.jsonl").open() as lines:
            written.update(json.loads(line)["source"] for line in lines)
        for camera in self.cameras:
            given[camera.name] += camera.delivered
        self.expect(written == given, "the results file does not have a line for each frame")
        clips = list(folder.glob("clip-*"))
        for clip in clips:
            with av.open(clip) as container:
                ticks = [tick_of(frame.to_ndarray(format="gray")) for frame in container.decode(video=0)]
            whole = ticks and ticks == [(ticks[0] + step) % CYCLE for step in range(len(ticks))]
            self.expect(whole, f"{clip.name} has the frames {ticks}")
        return f"{sums}; {len(self.cameras):,} cameras, {len(self.shapes):,} sizes, {len(clips):,} clips"


class Sample(NamedTuple):
    """Latency is from the camera's tick to the caller's loop, in milliseconds. `load` is the machine's."""

    seconds: float
    resident_mib: float
    heap_mib: float
    device_mib: float
    kilo_objects: float
    threads: int
    descriptors: int
    median_ms: float
    p99_ms: float
    load: float

    @classmethod
    def take(cls, seconds, stats, latencies):
        held = sum(device.bytes_held for device in stats.devices.values())
        ranked = sorted(latencies) or [float("inf")]
        middle, high = (1e3 * ranked[int(share * len(ranked))] for share in (0.5, 0.99))
        memory = (each / 2**20 for each in (resident_bytes(), heap_bytes(), held))
        return cls(
            seconds, *memory, sys.getallocatedblocks() / 1e3, *handles(), middle, high, os.getloadavg()[0]
        )


class _Heap(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


def heap_bytes():
    """What glibc's malloc has handed out. Resident memory also has the gaps between."""
    (ask := ctypes.CDLL(None).mallinfo2).restype = _Heap
    *_, mapped, _, _, in_arenas, _, _ = ask().counts
    return mapped + in_arenas


def handles():
    """Drivers' and decoders' threads count too."""
    return [len(list(Path("/proc/self", kind).iterdir())) for kind in ("task", "fd")]


# By how much each may rise, as a share and on top of that.
SLACK = {
    "resident_mib": (0.03, 0),
    "heap_mib": (0.05, 0),
    "kilo_objects": (0.1, 0),
    "device_mib": (0.25, 0),
    "threads": (0, 5),
    "descriptors": (0, 5),
    "median_ms": (1, 25),
}


def trends(samples):
    """Each measure in the second and in the last quarter, and whether it is flat. In the first, caches fill.

    The lower quartile stands for a quarter: a leak or a backlog raises it, and a busy moment does not.
    """
    quarter = len(samples) // 4
    for name, (share, extra) in SLACK.items():
        early, late = (
            statistics.quantiles([getattr(each, name) for each in part], n=4, method="inclusive")[0]
            for part in (samples[quarter : 2 * quarter], samples[-quarter:])
        )
        yield name, early, late, late <= early * (1 + share) + extra
