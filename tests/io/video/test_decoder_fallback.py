"""Software takes over from a hardware decoder that gives its frames sooner than software does."""

import io
from types import SimpleNamespace

import av
import numpy as np
import pytest

from aclflow import DeviceError
from aclflow.io.video.fallback import FallbackCodec


def clip_with_b_frames():
    with av.open(data := io.BytesIO(), "w", "mp4") as clip:
        stream = clip.add_stream("libx264", 25, {"x264-params": "b-adapt=0"}, width=64, height=64)
        for number in range(30):
            clip.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((64, 64, 3), 4 * number, np.uint8))))
        clip.mux(stream.encode())
    return io.BytesIO(data.getvalue())


@pytest.mark.parametrize("packets_before_failure", range(8))
def test_each_frame_is_given_once(packets_before_failure):
    with av.open(clip_with_b_frames()) as clip:
        packets = [packet for packet in clip.demux(video=0) if packet.size]
        stamps = sorted(packet.pts for packet in packets)
        due, decoded = list(stamps), set()

        def hardware(packet):
            if len(decoded) == packets_before_failure:
                raise DeviceError("it has gone")
            decoded.add(packet.pts)
            frames = []
            while due[0] in decoded:
                frames.append(SimpleNamespace(pts=due.pop(0)))
            return frames

        codec = FallbackCodec(hardware, clip.streams.video[0], lambda _: None, 64)
        assert [frame.pts for packet in [*packets, None] for frame in codec.decode(packet)] == stamps
