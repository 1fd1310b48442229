"""Hardware decoders that are codecs of their own. A software decoder with their known faults stands in for them."""

import errno
import itertools
import logging
from collections import deque
from fractions import Fraction
from functools import cache
from types import SimpleNamespace

import av
import numpy as np
import pytest
from av.codec.hwaccel import hwdevices_available

from aclflow import Graph
from aclflow import nodes as n
from aclflow.io.video import hardware, standalone
from tests.support import finish, same
from tests.support.cameras import RtspCamera
from tests.support.footage import add_video, encoded, make, number_of

H265 = {"codec": "libx265", "x265-params": "log-level=none:pools=none:keyint=10:bframes=2:open-gop=1"}
INVALID = av.error.ArgumentError(errno.EINVAL, "Invalid argument")
REAL_OPEN = standalone.open_decoder


class StandIn:
    """Gives late, padded, semi-planar frames with nothing but a stamp. It can neither restart nor change size."""

    def __init__(self, board, codec):
        self._board, self._codec, self._late = board, codec, deque()
        self._size, self._has_ended = None, False

    def decode(self, packet):
        board = self._board
        assert not self._has_ended
        self._has_ended, board.packets = packet is None, board.packets + 1
        if board.packets == board.fails_at:
            raise board.error
        if board.packets >= board.silent_from:
            return []
        self._late.extend(map(self._bare, self._codec.decode(packet)))
        held = board.delay if packet is not None else board.keeps
        frames = [self._late.popleft() for _ in range(len(self._late) - held)]
        return [each for each in frames if each.pts != board.omits]

    def _bare(self, frame):
        height, width = size = frame.height, frame.width
        assert self._size in (None, size)
        self._size, is_deep = size, "10" in frame.format.name
        bare = av.VideoFrame(-(-width // 32) * 32, -(-height // 16) * 16, "p010le" if is_deep else "nv12")
        luma, *chroma, to_luma, to_chroma = (
            np.frombuffer(plane, "u2" if is_deep else "u1").reshape(plane.height, -1)
            for plane in (*frame.planes, *bare.planes)
        )
        to_luma[:height, :width] = (luma[:, :width] << 6 * is_deep) ^ self._board.spoils
        for start, plane in enumerate(chroma):
            to_chroma[: height // 2, start:width:2] = plane[:, : width // 2] << 6 * is_deep
        bare.pts = 0 if self._board.loses_stamps else frame.pts
        return bare


@pytest.fixture
def untried(monkeypatch):
    """Makes this process forget what it has learnt of the machine's decoders."""
    for name in ("_standalone", "_installed_standalone_kinds"):
        monkeypatch.setattr(hardware, name, cache(getattr(hardware, name).__wrapped__))
    monkeypatch.setattr(hardware, "_explained", set())


@pytest.fixture
def board(monkeypatch, untried):
    """A machine on which only the V4L2 decoders open. Its attributes choose their faults."""
    board = SimpleNamespace(
        packets=0, opened=[], delay=3, keeps=0, spoils=0, silent_from=np.inf, error=INVALID
    )
    board.fails_at = board.omits = board.loses_stamps = board.is_busy = None

    def open_decoder(name, like=None):
        codec, _, kind = name.partition("_")
        if kind != "v4l2m2m" or (like and board.is_busy):
            raise INVALID
        board.opened += [name] if like else []
        return StandIn(board, REAL_OPEN(codec, like))

    monkeypatch.setattr(standalone, "open_decoder", open_decoder)
    monkeypatch.setattr(hardware, "_is_decoder", lambda name: "rkmpp" not in name)
    monkeypatch.setattr(hardware, "_driver", lambda: None)
    monkeypatch.setattr(hardware, "_other", lambda: None)
    monkeypatch.setattr(hardware, "_installed_kinds", set)
    return board


def read(path, **options):
    frames, stats, _ = finish(Graph(picture=n.video(path, **options)))
    return frames, *stats.sources.values()


def check(path, **options):
    """Checks that the frames are those of software, and returns what the statistics say of the hardware."""
    frames, source = read(path, hardware=True, **options)
    for frame, expected in zip(frames, read(path, **options)[0], strict=True):
        assert (frame.time, frame._specs["picture"].aspect) == (
            expected.time,
            expected._specs["picture"].aspect,
        )
        same(frame["picture"], expected["picture"])
    assert frames and not source.damaged
    return source.decoder.hardware


def warnings(caplog):
    return [each.getMessage() for each in caplog.records if each.levelno == logging.WARNING]


@pytest.mark.parametrize(
    ("name", "video"),
    [
        ("a.mp4", {"bf": "2", "size": (54, 70)}),
        ("a.h264", {"bf": "2"}),
        ("a.avi", {"bf": "2"}),
        ("a.ts", {"bf": "2", "edit": lambda packets: packets[3:]}),
        ("a.mkv", {"pixels": "yuvj420p", "size": (720, 64)}),
        ("a.mkv", {"x264-params": "colormatrix=bt709:sar=2/1"}),
        ("a.mp4", H265 | {"size": (72, 80)}),
        ("a.ts", H265 | {"pixels": "yuv420p10le", "size": (72, 80)}),
        ("a.webm", {"codec": "libvpx-vp9", "cpu-used": "8"}),
    ],
    ids=["padded", "no stamps", "AVI", "joined late", "full range", "tags", "H.265", "10 bits", "VP9"],
)
def test_frames_times_and_colours_equal_those_of_software(board, tmp_path, caplog, name, video):
    assert check(make(tmp_path / name, range(24), **video)) == "used"
    assert len(board.opened) == 1 and not warnings(caplog)


def test_a_video_is_turned_upright(board, tmp_path):
    with av.open(path := tmp_path / "a.mp4", "w") as container:
        (stream := add_video(container)).set_display_rotation(90)
        container.mux(list(encoded(stream, range(4))))
    assert check(path) == "used"
    assert read(path, hardware=True)[0][0]["picture"].shape[:2] == (64, 48)


@pytest.mark.parametrize(
    "selection", [{"start": 1.45, "end": 3.2}, {"fps": 0.7}, {"keyframes": True}], ids=str
)
def test_a_selection_seeks_and_flushes(board, tmp_path, selection):
    assert check(make(tmp_path / "a.mp4", range(50), size=(64, 64), **H265), **selection) == "used"


def test_a_change_of_size_gets_a_new_decoder(board, tmp_path):
    parts = [
        make(tmp_path / "part.ts", range(20), size=size, bf="2").read_bytes() for size in [(48, 64), (70, 96)]
    ]
    (path := tmp_path / "a.ts").write_bytes(b"".join(parts))
    assert check(path) == "used"
    assert board.opened == ["h264_v4l2m2m"] * 2


def test_a_camera_is_decoded(board, tmp_path):
    (camera := RtspCamera(tmp_path)).start()
    try:
        with Graph(picture=n.video(camera.address, hardware=True)).run("cpu") as run:
            numbers = [number_of(frame["picture"]) for frame in itertools.islice(run, 5)]
            [source] = run.stats().sources.values()
    finally:
        camera.kill()
    assert (len(set(numbers)), source.decoder.hardware) == (5, "used")


@pytest.mark.parametrize(
    ("faults", "video", "reason"),
    [
        ({"is_busy": True}, {}, "Invalid argument"),
        ({"fails_at": 1}, {}, "Invalid argument"),
        ({"fails_at": 17}, {"bf": "2"}, "Invalid argument"),
        ({"fails_at": 70, "delay": 20}, {"g": "1"}, "Invalid argument"),
        ({"fails_at": 9, "error": av.error.BlockingIOError(errno.EAGAIN, "Try again")}, {}, "Try again"),
        ({"silent_from": 1}, {}, "it gives no frames"),
        ({"silent_from": 12}, {"g": "2"}, "it gives no frames"),
        ({"keeps": 2}, {"bf": "2"}, "it kept the last frames"),
        ({"loses_stamps": True}, {}, "it loses the frames' timestamps"),
        ({"spoils": 1}, {}, "its picture differs"),
        ({}, {"pixels": "yuv444p"}, "it needs 4:2:0"),
        ({}, {"flags": "+ildct"}, "it needs progressive video"),
    ],
    ids=str,
)
def test_software_takes_over_and_no_frame_is_lost(board, tmp_path, caplog, faults, video, reason):
    vars(board).update(faults)
    assert check(make(tmp_path / "a.mp4", range(80), **video)) == "failed"
    [warning] = warnings(caplog)
    assert f"h264_v4l2m2m: {reason}" in warning


def test_a_frame_that_the_hardware_leaves_out_is_counted(board, tmp_path):
    board.omits = 5 * standalone._TICKS
    frames, source = read(make(tmp_path / "a.mp4", range(12)), hardware=True)
    assert [number_of(frame["picture"]) for frame in frames] == [0, 1, 2, 3, *range(5, 12)]
    assert (source.damaged, source.decoder.hardware) == (1, "used")


def test_the_decoder_is_told_the_unit_of_the_stamps(tmp_path):
    with av.open(make(tmp_path / "a.mp4", range(6), bf="2")) as container:
        codec = REAL_OPEN("h264", container.streams.video[0].codec_context)
        for packet in itertools.islice(container.demux(), 6):
            codec.decode(packet)
    assert codec.decode(None)[0].time_base == Fraction(1, 1000)


def test_the_real_decoders_of_this_build_are_tried_and_their_failure_is_explained_once(
    untried, tmp_path, caplog
):
    if hardware.find_hardware(None) or hardware.find_standalone("h264"):
        pytest.skip("this machine has a hardware decoder")
    path = make(tmp_path / "a.mp4", range(4))
    assert [check(path), check(path)] == ["absent"] * 2
    [warning] = warnings(caplog)
    built = [f"h264_{kind}" for kind in ("qsv", "amf") if kind in hwdevices_available()]
    built += {"h264_v4l2m2m"} & av.codecs_available | {"cuda", "vaapi"} & set(hwdevices_available())
    assert warning.count(" failed (") == len(built) > 0
    assert all(f"{name} failed (" in warning for name in built)


@pytest.mark.parametrize(
    ("files", "codec", "use"),
    [
        ({}, "libx264", "absent"),
        ({"sys/class/video4linux/video0/name": "HD Webcam"}, "libx264", "absent"),
        ({"sys/class/video4linux/video10/name": "bcm2835-codec-decode"}, "libx264", "unused"),
        ({"sys/class/video4linux/video10/name": "bcm2835-codec-decode"}, "ffv1", "absent"),
        ({"sys/class/drm/renderD128/device/vendor": "0x8086"}, "libx264", "absent"),
        (
            {"sys/class/drm/renderD128/device/vendor": "0x8086", "usr/lib/libmfx-gen.so.1": ""},
            "libx264",
            "unused",
        ),
    ],
)
def test_hardware_is_advised_only_where_there_is_some(board, tmp_path, monkeypatch, files, codec, use):
    monkeypatch.setattr(hardware, "_ROOT", tmp_path)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert read(make(tmp_path / "a.mkv", range(2), codec=codec))[1].decoder.hardware == use


def test_an_accelerator_that_falls_back_on_software_is_not_said_to_be_used(tmp_path, monkeypatch, caplog):
    class Refusing(hardware.Hardware):
        def decoder_of(self, stream):
            return stream.codec_context.decode

    monkeypatch.setattr(hardware, "_driver", lambda: None)
    monkeypatch.setattr(hardware, "_other", lambda: Refusing(None, kind="videotoolbox"))
    assert check(make(tmp_path / "a.mp4", range(4))) == "failed"
    assert "refuses" in caplog.text
