"""The peers of `gpu_cameras.py`: NVDEC by itself, and the loop that an expert would write in PyTorch."""

import itertools
import queue
import threading
import time
from contextlib import contextmanager

import av
from av.codec.hwaccel import HWAccel

HEIGHT, WIDTH, BATCH, TOP = 384, 640, 32, 300


def decoded(path):
    """Yields a file's frames, which stay on the GPU."""
    with av.open(path, hwaccel=HWAccel("cuda", allow_software_fallback=False, is_hw_owned=True)) as container:
        container.streams.video[0].codec_context.thread_count = 1
        yield from container.decode(video=0)


@contextmanager
def decoding(path, streams, take):
    """Runs a thread for each stream during the block, which calls `take(stream, frame)`."""
    stopping = []

    def read(stream):
        for frame in decoded(path):
            if stopping:
                return
            take(stream, frame)

    threads = [threading.Thread(target=read, args=(stream,), daemon=True) for stream in range(streams)]
    for thread in threads:
        thread.start()
    try:
        yield
        assert all(thread.is_alive() for thread in threads), "a stream ended too soon"
    finally:
        stopping.append(True)
    for thread in threads:
        thread.join()


def decode_alone(path, streams, seconds):
    """Returns the frames a second that NVDEC gives when nothing is done with them."""
    counts = [0] * streams

    def count(stream, _):
        counts[stream] += 1

    with decoding(path, streams, count):
        give_up = time.monotonic() + 60
        while min(counts) < 10:
            assert time.monotonic() < give_up, "NVDEC does not decode every stream"
            time.sleep(0.05)
        before, began = sum(counts), time.perf_counter()
        time.sleep(seconds)
        return (sum(counts) - before) / (time.perf_counter() - began)


class TorchDetector:
    """A CUDA graph from a batch of NV12 frames of 1080p to the `TOP` best boxes of each, with their scores.

    It does no suppression and no tracking.
    """

    def __init__(self, torch, network):
        from torch_models import captured

        self._torch, self._network = torch, network
        self._luma = torch.zeros(BATCH, 1080, 1920, dtype=torch.uint8, device="cuda")
        self._chroma = torch.zeros(BATCH, 540, 960, 2, dtype=torch.uint8, device="cuda")
        # Bilinear scaling to a third takes the middle pixel of every three.
        self._rows, self._columns = (torch.arange(1, side, 3, device="cuda") // 2 for side in (1080, 1920))
        self._graph, self._best = captured(self._detect)
        self.results, self.done = torch.empty_like(self._best, device="cpu").pin_memory(), torch.cuda.Event()

    def _detect(self):
        torch = self._torch
        y = (self._luma[:, 1::3, 1::3].half() - 16) * 1.164
        u, v = (self._chroma[:, self._rows[:, None], self._columns].half() - 128).unbind(3)
        rgb = torch.stack([y + 1.793 * v, y - 0.213 * u - 0.533 * v, y + 2.112 * u], 3).clamp(0, 255)
        padded = torch.nn.functional.pad(rgb, (0, 0, 0, 0, 12, 12), value=114)
        found = self._network((padded / 255).permute(0, 3, 1, 2))["boxes"]
        scores, anchors = found[:, 4:].amax(1).topk(TOP)
        return torch.cat([found[:, :4].gather(2, anchors[:, None].expand(-1, 4, -1)), scores[:, None]], 1)

    def start(self, frames, stream):
        """Starts a batch. FFmpeg writes its frames on the default stream, so they are gathered there."""
        torch = self._torch
        for plane, batch in enumerate((self._luma, self._chroma)):
            torch.stack([torch.from_dlpack(frame.planes[plane].__dlpack__()) for frame in frames], out=batch)
        stream.wait_stream(torch.cuda.default_stream())
        with torch.cuda.stream(stream):
            self._graph.replay()
            self.results.copy_(self._best, non_blocking=True)
            self.done.record()


def torch_rate(detectors, stream, path, streams, seconds):
    """Returns the frames a second of a loop that has a batch in flight on each of its detectors."""
    waiting, is_over = queue.Queue(2 * BATCH), []

    def put(_, frame):
        if not is_over:
            waiting.put(frame)

    with decoding(path, streams, put):
        for turn, detector in enumerate(itertools.cycle(detectors)):
            frames = [waiting.get(timeout=60) for _ in range(BATCH)]
            detector.done.synchronize()
            detector.start(frames, stream)
            if turn == 60:
                began = time.perf_counter()
            elif turn > 60 and (elapsed := time.perf_counter() - began) > seconds:
                break
        is_over.append(True)
        for _ in range(min(streams, 2 * BATCH)):  # Readers may be waiting for room.
            if not waiting.empty():
                waiting.get()
    return (turn - 60) * BATCH / elapsed


def measure(paths, model, streams, seconds):
    """Returns, for each clip, the peers' frames a second and PyTorch's best boxes in the first `BATCH` frames.

    Each box is a column of centre, size and score, in the pixels of the network's input.
    """
    rates = [{"NVDEC alone": decode_alone(path, streams, seconds)} for path in paths]
    opened = decoded(paths[0])
    next(opened)  # FFmpeg cannot share the GPU's context if PyTorch is the first to open it.
    import torch
    from torch_models import Network

    torch.backends.cudnn.benchmark = True
    network = Network(model, (BATCH, 3, HEIGHT, WIDTH))
    detectors, boxes = [TorchDetector(torch, network) for _ in range(2)], []
    for path, rate in zip(paths, rates, strict=True):
        rate["PyTorch"] = torch_rate(detectors[:1], torch.cuda.default_stream(), path, streams, seconds)
        rate["PyTorch, two batches in flight"] = torch_rate(
            detectors, torch.cuda.Stream(), path, streams, seconds
        )
        torch.cuda.synchronize()
        detectors[0].start(list(itertools.islice(decoded(path), BATCH)), torch.cuda.default_stream())
        torch.cuda.synchronize()
        boxes.append(detectors[0].results.float().numpy())
    return rates, boxes
