"""Makes videos that flash and beep together, and finds both again with FFmpeg alone."""

from fractions import Fraction

import av
import numpy as np

RATE = 20
EVERY, LASTS = 1.0, 0.25  # seconds


def packets(container, seconds, sound="aac", samples=16000, bf="2"):
    """Adds the streams, and returns their packets in order. It flashes and beeps at the start of each second."""
    options = {"g": "20", "bf": bf, "threads": "1", "sc_threshold": "0", "preset": "veryfast"}
    video = container.add_stream("libx264", RATE, options, width=64, height=48)
    audio = container.add_stream(sound, samples, layout="mono")
    found = []
    for number in range(seconds * RATE):
        level = 255 * (number / RATE % EVERY < LASTS - 0.01)
        frame = av.VideoFrame.from_ndarray(np.full((48, 64, 3), level, np.uint8), "rgb24")
        frame.pts, frame.time_base = number, Fraction(1, RATE)
        found += video.encode(frame)
    times = np.arange(seconds * samples) / samples
    wave = (16000 * np.sin(2 * np.pi * 880 * times) * (times % EVERY < LASTS)).astype(np.int16)
    for start in range(0, len(wave), samples // 50):
        frame = av.AudioFrame.from_ndarray(wave[None, start : start + samples // 50], "s16", "mono")
        frame.sample_rate, frame.pts, frame.time_base = samples, start, Fraction(1, samples)
        found += audio.encode(frame)
    found += [*video.encode(), *audio.encode()]
    return sorted((each for each in found if each.size), key=lambda each: each.dts * each.time_base)


def make(path, seconds=6, **options):
    with av.open(str(path), "w") as container:
        container.mux(packets(container, seconds, **options))
    return path


def _onsets(times, is_on):
    is_on = np.asarray(is_on, bool)
    return np.asarray(times)[is_on & ~np.r_[False, is_on[:-1]]]


class Played:
    """`frames`, `flashes` and `beeps` are times. `sound` is the seconds of samples, which end at `sound_end`.

    It stops reading once it has heard so many `beeps`.
    """

    def __init__(self, source, *, beeps=np.inf, **options):
        frames, bright, times, loud = [], [], [], []
        self.sound = self.sound_end = 0
        with av.open(str(source), **options) as container:
            audio = next(iter(container.streams.audio), None)
            self.codec = audio and audio.codec_context.codec.canonical_name
            resampler = av.AudioResampler("flt", "mono")
            for frame in container.decode():
                if frame.time is None:
                    continue
                if isinstance(frame, av.VideoFrame):
                    frames.append(frame.time)
                    bright.append(frame.to_ndarray(format="gray").mean() > 128)
                    if len(_onsets(times, loud)) >= beeps:
                        break
                    continue
                start, rate = frame.time, frame.sample_rate
                wave = np.concatenate([each.to_ndarray()[0] for each in resampler.resample(frame)])
                for place in range(0, len(wave) - rate // 800, rate // 200):
                    times.append(start + place / rate)
                    loud.append(np.abs(wave[place : place + rate // 200]).max() > 0.2)
                self.sound, self.sound_end = self.sound + len(wave) / rate, start + len(wave) / rate
        self.sound_start = min(times, default=0)
        self.frames, self.flashes, self.beeps = (
            np.array(frames),
            _onsets(frames, bright),
            _onsets(times, loud),
        )

    def whole_flashes(self):
        """The flashes that lack no frame at their start, and whose beeps lie within the sound."""
        follows = self.frames[1:][np.diff(self.frames) < 1.5 / RATE]
        return [
            each
            for each in self.flashes
            if each in follows and self.sound_start < each < self.sound_end - 0.1
        ]

    def lag(self, skip=0):
        """The greatest distance from a flash to its beep."""
        return max(np.abs(self.beeps - flash).min() for flash in self.flashes[skip:])
