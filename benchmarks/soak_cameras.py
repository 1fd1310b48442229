"""The soak's cameras: a process that replays packets, each encoded once, to an RTSP server.

All count ticks of one clock, and a picture shows its tick. So a reader can tell, from the pictures alone, how many
frames it has missed and how late each is.
"""

import multiprocessing
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache

import av
import numpy as np
from local_rtsp import publishing

CYCLE, GROUP, BITS = 100, 5, 7  # frames until the pictures repeat, and from one key frame to the next
MOVING = range(40, 55)
LEAP_SECONDS = 6 * 3600  # RTP's 32 bits wrap after 13 hours, so nearly half of the leaps cross a wrap


def picture(tick, height, width):
    """The top two rows spell the tick, and are too thin to count as motion."""
    luma = np.full((height * 3 // 2, width), 128, np.uint8)
    luma[:2] = 16 + 219 * (tick >> np.arange(width) * BITS // width & 1)
    if tick in MOVING:
        left = (tick - MOVING.start) * (width - 24) // len(MOVING)
        luma[16:40, left : left + 24] = 235
    return luma


def tick_of(gray):
    return int(
        (gray[0, (2 * np.arange(BITS) + 1) * gray.shape[1] // (2 * BITS)] > 128) @ (1 << np.arange(BITS))
    )


@lru_cache(maxsize=64)
def film(height, width):
    codec = av.CodecContext.create("libx264", "w")
    codec.height, codec.width, codec.pix_fmt, codec.time_base = height, width, "yuv420p", Fraction(1, 25)
    codec.options = {
        "preset": "ultrafast",
        "tune": "zerolatency",
        "g": str(GROUP),
        "qp": "20",
        "threads": "1",
    }
    frames = (av.VideoFrame.from_ndarray(picture(tick, height, width), "yuv420p") for tick in range(CYCLE))
    return [bytes(packet) for frame in frames for packet in codec.encode(frame)]


@dataclass
class Camera:
    """What it is told takes effect at its next key frame. `phase` is the part of a tick by which it is late."""

    address: str
    phase: float
    size: tuple[int, int] | None = None
    leaps: int = 0
    hangs_up: bool = False
    tick: int = 0
    container: av.container.OutputContainer | None = None

    def send(self, fps):
        if key := self.tick % GROUP == 0:
            self.packets = film(*self.size)
            if self.hangs_up:
                self.close()
            elif self.container is None:
                self.container, self.first, self.leaps = publishing(self.address), self.tick, 0
                self.container.add_mux_stream("h264", fps, height=self.size[0], width=self.size[1])
        if self.container is not None:
            packet = av.Packet(self.packets[self.tick % CYCLE])
            packet.stream, packet.time_base = self.container.streams[0], Fraction(1, fps)
            packet.pts = packet.dts = self.tick - self.first + self.leaps * LEAP_SECONDS * fps
            packet.is_keyframe = key
            self.container.mux(packet)

    def close(self):
        container, self.container, self.hangs_up = self.container, None, False
        if container is not None:
            with suppress(av.FFmpegError):
                container.close()


def serve(orders, began, fps):
    """An order is a camera's address, the name of what happens to it, and what that needs."""
    cameras = {}
    while True:
        camera = min(cameras.values(), key=lambda each: each.tick + each.phase, default=None)
        if not orders.poll(camera and max(0, began + (camera.tick + camera.phase) / fps - time.monotonic())):
            try:
                camera.send(fps)
            except av.FFmpegError:
                camera.close()
            camera.tick += 1
            continue
        match orders.recv():
            case address, "start", phase, size:
                cameras[address] = Camera(address, phase, size, tick=int((time.monotonic() - began) * fps))
            case address, "stop":
                cameras.pop(address).close()
            case address, "resize", size:
                cameras[address].size = size
            case address, "hang up":
                cameras[address].hangs_up = True
            case address, "leap":
                cameras[address].leaps += 1


@contextmanager
def publisher(began, fps):
    """Gives a function that takes an order."""
    context = multiprocessing.get_context("spawn")
    theirs, ours = context.Pipe(duplex=False)
    process = context.Process(target=serve, args=(theirs, began, fps), daemon=True)
    process.start()
    theirs.close()
    try:
        yield lambda *order: ours.send(order)
    finally:
        process.kill()
        process.join()
        process.close()
        ours.close()
