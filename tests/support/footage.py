"""Makes videos whose frames show their own numbers, and reads them back without aclflow."""

from fractions import Fraction

import av
import numpy as np

from tests.support import noise

BITS = 8


def numbered(number, height=48, width=64):
    """Black and white columns spell the number, above some noise that gives packets a size."""
    picture = noise((height, width, 3), seed=number) // 4 + 96
    picture[: height // 2] = 255 * (number >> np.arange(width) * BITS // width & 1)[:, None]
    return picture


def number_of(picture):
    row = picture[len(picture) // 4, (2 * np.arange(BITS) + 1) * picture.shape[1] // (2 * BITS), 1]
    return int((row > 128) @ (1 << np.arange(BITS)))


def add_video(container, size=(48, 64), codec="libx264", rate=10, pixels="yuv420p", **options):
    """A key frame comes every ten frames."""
    defaults = {"g": "10", "bf": "0", "threads": "1"}
    if codec in ("libx264", "mpeg4", "mpeg2video"):
        defaults["sc_threshold"] = "0"
    return container.add_stream(
        codec, rate, defaults | options, height=size[0], width=size[1], pix_fmt=pixels
    )


def encoded(stream, numbers, rate=10):
    codec = stream.codec_context
    for place, number in enumerate(numbers):
        frame = av.VideoFrame.from_ndarray(numbered(number, codec.height, codec.width), "rgb24")
        frame.pts, frame.time_base = place, Fraction(1, rate)
        yield from stream.encode(frame)
    yield from stream.encode()


def make(path, numbers=range(30), *, sound=0, muxing=None, edit=lambda packets: packets, **video):
    """`sound` is the length in seconds of an audio track."""
    with av.open(str(path), "w", container_options=muxing or {}) as container:
        stream = add_video(container, **video)
        packets = list(edit(list(encoded(stream, numbers, video.get("rate", 10)))))
        if sound:
            audio = container.add_stream("aac", 8000, layout="mono")
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * sound), "float32"), "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            packets += [*audio.encode(silence), *audio.encode()]
            packets.sort(key=lambda packet: packet.dts * packet.time_base)
        container.mux(packets)
    return path


def played(path):
    """The number, time and size of each frame, by FFmpeg alone."""
    with av.open(str(path)) as container:
        return [
            (number_of(frame.to_ndarray(format="rgb24")), frame.time, (frame.height, frame.width))
            for frame in container.decode(video=0)
        ]


def numbers_in(path):
    return [number for number, _, _ in played(path)]


def packets_in(path):
    with av.open(str(path)) as container:
        return [bytes(packet) for packet in container.demux(video=0) if packet.size]
