"""Numbered videos that beep as frames 5, 15, 25 and so on are shown, as files and as cameras."""

import itertools
import threading
import time
from contextlib import suppress
from fractions import Fraction

import av
import numpy as np
from local_rtsp import publishing

from tests.support.footage import add_video, encoded, played

SAMPLE_RATE = 8000


def packets_of(container, count, rate, sound, **video):
    packets = list(encoded(add_video(container, rate=rate, **video), (k % 256 for k in range(count)), rate))
    if sound:
        track = container.add_stream(sound, SAMPLE_RATE, layout="mono")
        samples = np.arange(SAMPLE_RATE // rate)
        for number in range(count):
            wave = (20000 * np.sin(samples * 0.8) * (number % 10 == 5)).astype("int16")
            frame = av.AudioFrame.from_ndarray(wave[None], "s16", "mono")
            frame.sample_rate, frame.pts = SAMPLE_RATE, number * len(samples)
            frame.time_base = Fraction(1, SAMPLE_RATE)
            packets += track.encode(frame)
        packets += track.encode()
    return sorted(packets, key=lambda packet: packet.dts * packet.time_base)


def beeping(path, count=60, rate=10, sound="aac", **video):
    with av.open(str(path), "w") as container:
        container.mux(packets_of(container, count, rate, sound, **video))
    return path


def sound_packets(path):
    with av.open(str(path)) as container:
        return [bytes(packet) for packet in container.demux(audio=0) if packet.size]


def sound_codec(path):
    with av.open(str(path)) as container:
        return next((each.codec_context.codec.canonical_name for each in container.streams.audio), None)


def beep_errors(path):
    """The seconds from each frame that should beep to the nearest start of a beep."""
    with av.open(str(path)) as container:
        frames = [(each.time, each.sample_rate, each.to_ndarray()[0]) for each in container.decode(audio=0)]
    times = np.concatenate([start + np.arange(len(wave)) / rate for start, rate, wave in frames])
    level = np.abs(np.concatenate([wave for _, _, wave in frames]).astype(float))
    loud = times[level > level.max() / 3]
    starts = loud[np.diff(loud, prepend=-9) > 0.1]
    due = [time for number, time, _ in played(path) if number % 10 == 5 and time < times[-1] - 0.15]
    return [np.abs(starts - time).min() for time in due]


class Publisher:
    """Sends frames 0 to 249 again and again, 25 to a second."""

    def __init__(self, address, began=None, **video):
        self.began, self._over = began, threading.Event()
        self._thread = threading.Thread(target=self._publish, args=(address, video))
        self._thread.start()

    def _publish(self, address, video):
        while not self._over.wait(0.05):
            with suppress(av.FFmpegError), publishing(address) as container:
                packets = packets_of(container, 250, 25, None, **video)
                stored = [(bytes(p), p.stream, p.pts, p.time_base, p.is_keyframe) for p in packets]
                container.start_encoding()
                self.began = self.began or time.monotonic()
                for turn, (data, stream, pts, tick, key) in (
                    (k, p) for k in itertools.count() for p in stored
                ):
                    packet = av.Packet(data)
                    packet.stream, packet.time_base, packet.is_keyframe = stream, tick, key
                    packet.pts = packet.dts = pts + round(10 * turn / tick)
                    if self._over.wait(max(0, self.began + packet.pts * tick - time.monotonic())):
                        return
                    container.mux(packet)

    def close(self):
        self._over.set()
        self._thread.join()
