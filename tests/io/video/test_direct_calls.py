"""Reading and decoding by FFmpeg's own calls gives what PyAV's methods give."""

import av
import pytest

from aclflow.io import pyav
from tests.support.footage import make


def described(frame):
    return frame.pts, frame.key_frame, frame.format.name, frame.format.width, frame.to_ndarray().tobytes()


def read(path, *, directly):
    """All packets and frames are kept until the end, so none may have been reused."""
    with av.open(path) as container:
        (stream := container.streams.video[0]).codec_context.thread_count = 1
        packets = pyav.demux_directly(container, stream) if directly else container.demux(stream)
        packets, frames = [packet for packet in packets if packet.size], []
        decode = (pyav.DirectDecoder(stream.codec_context) if directly else stream.codec_context).decode
        for packet in [*packets, None]:
            try:
                frames += decode(packet)
            except av.InvalidDataError:
                frames.append(None)
        listed = [(bytes(each), each.pts, each.time_base, each.stream.index) for each in packets]
        return listed, [frame and described(frame) for frame in frames]


@pytest.mark.parametrize(
    "video",
    [
        {"bf": "3", "b_strategy": "0"},
        # At a key frame, this decoder gives all the frames that it holds.
        {
            "codec": "libx265",
            "x265-params": "log-level=none:pools=none:keyint=9:open-gop=0:bframes=3:b-adapt=0",
        },
    ],
    ids=["H.264", "H.265"],
)
def test_a_file_with_sound_and_reordered_frames(tmp_path, video):
    path = make(tmp_path / "a.mp4", range(45), sound=3, **video)
    assert read(path, directly=True) == read(path, directly=False)


def test_a_change_of_size_and_of_format(tmp_path):
    parts = {"size": (48, 64)}, {"size": (32, 96)}, {"size": (32, 96), "pixels": "yuv444p"}
    data = [
        make(tmp_path / f"{k}.ts", range(10), bf="2", **each).read_bytes() for k, each in enumerate(parts)
    ]
    (path := tmp_path / "joined.ts").write_bytes(b"".join(data))
    assert (found := read(path, directly=True)) == read(path, directly=False)
    assert len({frame[2:4] for frame in found[1]}) == 3


def test_a_damaged_packet_raises_pyavs_error(tmp_path):
    data = bytearray((path := make(tmp_path / "a.mp4")).read_bytes())
    start = data.index(read(path, directly=False)[0][4][0])
    data[start : start + 4] = b"\xff" * 4
    path.write_bytes(data)
    assert (found := read(path, directly=True)) == read(path, directly=False)
    assert None in found[1]


@pytest.mark.parametrize("is_layout_found", [True, False])
def test_packets_and_frames_that_are_let_go_are_reused(tmp_path, monkeypatch, is_layout_found):
    if not is_layout_found:
        monkeypatch.setattr(pyav, "_pointer_offsets", lambda: None)
    made, new = [], pyav._Spares._new
    monkeypatch.setattr(pyav._Spares, "_new", lambda spares: made.append(None) or new(spares))
    with av.open(path := make(tmp_path / "a.mp4", range(60))) as container:
        (stream := container.streams.video[0]).codec_context.thread_count = 1
        decode = pyav.DirectDecoder(stream.codec_context).decode
        found = [
            described(frame) for each in pyav.demux_directly(container, stream) for frame in decode(each)
        ]
    assert found == read(path, directly=False)[1]
    assert 3 < len(made) < 10 if is_layout_found else len(made) == 1


def test_a_container_that_has_been_closed_gives_no_more_packets(tmp_path):
    with av.open(make(tmp_path / "a.mp4")) as container:
        next(packets := pyav.demux_directly(container, container.streams.video[0]))
    assert list(packets) == []
