"""`start`, `end`, `fps` and `keyframes`, against a decode of the whole file."""

import itertools
import math
import os
import threading
import zlib
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from aclflow import Graph, GraphError, Item, Param, SourceError
from aclflow import nodes as n
from aclflow.graph.protocols import Progress
from aclflow.io.locations import ReadOptions, locate_path
from aclflow.io.selection import Selection
from aclflow.io.video import decoding, skipping
from aclflow.io.video.connection import Connection
from aclflow.io.video.reader import VideoReader
from tests.io.video.test_reader import Context
from tests.support import footage
from tests.support.cameras import RtspCamera, http_server, respond

OPEN = {"bf": "3", "x264-params": "open-gop=1:b-adapt=0"}
HEVC = {"codec": "libx265", "size": (64, 64), "bf": "3", "preset": "ultrafast"}
X265 = "log-level=error:pools=none:scenecut=0:b-adapt=0:bframes=3"


def trimmed(packets):
    for each in packets:
        each.pts, each.dts = each.pts - 7, each.dts - 7
    return packets


def uneven(packets):
    for each in packets:
        each.pts, each.dts = (tick + 3 * (tick // 7) + 40 * (tick > 30) for tick in (each.pts, each.dts))
    return packets


def with_stray(packets):
    packets[33].pts += 5000
    return packets


FILES = {
    "plain.mp4": {},
    "reordered.mp4": {"bf": "3", "x264-params": "b-adapt=0"},
    "open.mp4": OPEN,
    "open.mkv": OPEN,
    "open.ts": OPEN,
    "open.flv": OPEN,
    "refresh.mkv": {"x264-params": "intra-refresh=1"},
    "trimmed.mp4": {"bf": "2", "edit": trimmed},
    "fragments.mp4": {"bf": "2", "muxing": {"movflags": "frag_keyframe+empty_moov"}},
    "uneven.mkv": {"bf": "2", "edit": uneven},
    "stray.mkv": {"edit": with_stray},
    "hevc.mp4": HEVC | {"x265-params": X265},
    "layers.ts": HEVC | {"x265-params": X265 + ":temporal-layers=3"},
    "vp9.webm": {"codec": "libvpx-vp9", "deadline": "realtime", "cpu-used": "8"},
    "mpeg2.ts": {"codec": "mpeg2video", "bf": "2"},
    "mpeg2.mpg": {"codec": "mpeg2video", "bf": "2"},
    "plain.avi": {},
    "reordered.avi": {"codec": "mpeg4", "bf": "2"},
    "pictures.avi": {"codec": "mjpeg", "pixels": "yuvj420p"},
    "raw.h264": {"bf": "2"},
    "joined.ts": None,
}
SELECTIONS = [
    *(Selection(start, start + 1.3) for start in (0, 1.5, 2.0, 2.85, 3.9, 4.0, 5.35)),
    Selection(start=5.8),
    Selection(end=0.35),
    Selection(start=1000),
    *(Selection(fps=fps) for fps in (0.35, 1, 1.1, 3, 100)),
    Selection(1.8, 6.5, 0.9),
    Selection(keyframes=True),
    Selection(1.5, 6, 0.5, True),
]


def make(path):
    if path.name == "joined.ts":
        parts = (footage.make(path, numbers, bf="2").read_bytes() for numbers in (range(40), range(40, 70)))
        path.write_bytes(b"".join(parts))
        return path
    return footage.make(path, range(70), **FILES[path.name])


def read(path, selection, context=None):
    options = ReadOptions(None, None, None, "tcp", False, {}, selection)
    captures = VideoReader(locate_path(path), options, context or Context()).read()
    return [(round(each.time, 6), zlib.crc32(each.values[""].data)) for each in captures]


def chosen(frames, keys, selection):
    """What a selection means, in exact arithmetic."""
    kept = [
        frame
        for frame, is_key in zip(frames, keys, strict=True)
        if selection.start <= frame[0] < round(selection.end, 6) and (is_key or not selection.keyframes)
    ]
    if selection.fps is None:
        return kept
    since = {frame: Fraction(str(frame[0])) - Fraction(str(kept[0][0])) + Fraction(1, 1000) for frame in kept}
    groups = itertools.groupby(kept, lambda frame: math.floor(since[frame] * Fraction(str(selection.fps))))
    return [next(group) for _, group in groups]


def key_flags(path):
    with av.open(str(path)) as container:
        return [frame.key_frame and frame.pict_type == 1 for frame in container.decode(video=0)]


@pytest.mark.parametrize("name", FILES)
def test_a_selection_gives_exactly_the_frames_of_a_full_decode(tmp_path, name):
    path = make(tmp_path / name)
    whole, keys = read(path, Selection()), key_flags(path)
    for number, selection in enumerate(SELECTIONS):
        context = Context(threads=(1, 4)[number % 2], keeps_packets=number % 3 == 0)
        assert read(path, selection, context) == chosen(whole, keys, selection), selection
        assert not context.damaged or name == "joined.ts"


@pytest.fixture
def work(monkeypatch):
    """Counts the packets that are read, those that a decoder is given, and the frames that it makes."""
    counts = {"read": 0, "given": 0, "decoded": 0}
    packets, step, accept = Connection.packets, skipping.Skipper._step, decoding.Decoder._accept

    def counted(name, value):
        counts[name] += 1
        return value

    monkeypatch.setattr(Connection, "packets", lambda *a: (counted("read", each) for each in packets(*a)))
    monkeypatch.setattr(skipping.Skipper, "_step", lambda *a, **k: counted("given", step(*a, **k)))
    monkeypatch.setattr(decoding.Decoder, "_accept", lambda *a: counted("decoded", accept(*a)))
    return counts


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_what_is_not_needed_is_not_read_or_decoded(tmp_path, work, suffix):
    path = footage.make(tmp_path / f"a.{suffix}", range(250), bf="2", **{"x264-params": "b-adapt=0"})

    def cost(**selection):
        work.update(dict.fromkeys(work, 0))
        return len(read(path, Selection(**selection)))

    assert cost(start=15.5, end=16.5) == 10
    assert work["read"] < 55
    assert work["decoded"] < 20
    assert cost(keyframes=True) == work["given"] == 25
    assert cost(fps=0.2) == work["given"] == 5
    assert cost(fps=2) == 50
    assert work["decoded"] < work["given"] < 200


class Resuming(Context):
    has_resumed = False

    def report_resumed(self):
        self.has_resumed = True


@pytest.mark.parametrize("name", ["open.mp4", "open.ts", "uneven.mkv", "joined.ts", "raw.h264"])
def test_a_file_resumes_after_its_last_frame_or_says_that_it_cannot(tmp_path, name):
    path = make(tmp_path / name)
    for selection in (Selection(), Selection(0.5, 6.5, 1.7), Selection(keyframes=True)):
        whole = read(path, selection)
        for done in (1, len(whole) // 2, len(whole) - 1, len(whole)):
            context = Resuming()
            context.progress = Progress(done, whole[0][0], whole[done - 1][0])
            assert (read(path, selection, context), context.has_resumed) == (whole[done:], True)
        context = Resuming()
        context.progress = Progress(3, whole[0][0], whole[2][0] + 0.013)
        assert (read(path, selection, context), context.has_resumed) == (whole, False)


def numbers(source, most=None):
    with Graph(number=n.map(footage.number_of, source)).run(device="cpu") as run:
        frames = list(itertools.islice(run, most))
        return frames, [frame["number"] for frame in frames], next(iter(run.stats().sources.values()))


def test_index_and_expected_count_the_frames_that_are_given(tmp_path, caplog):
    path = make(tmp_path / "open.mp4")
    frames, found, stats = numbers(n.video(path, start=2.5, end=5, fps=2))
    assert found == [25, 30, 35, 40, 45]
    assert [(each.index, each.time) for each in frames] == [(i, 2.5 + i / 2) for i in range(5)]
    assert (stats.expected, stats.dropped) == (5, 0)
    assert numbers(n.video(path, start=5, end=5.2, reconnect=True), 5)[1] == [50, 51, 50, 51, 50]
    assert numbers(n.video(path, start=99))[1] == []
    assert "no frame between start and end" in caplog.text


def test_pipes_servers_and_animations_skip(tmp_path):
    data, pipe = make(tmp_path / "open.mkv").read_bytes(), tmp_path / "pipe"
    os.mkfifo(pipe)
    threading.Thread(target=pipe.write_bytes, args=(data,), daemon=True).start()
    assert numbers(n.video(pipe, start=6.5))[1] == [65, 66, 67, 68, 69]
    with http_server(lambda request, _: respond(request, data)) as host:
        assert numbers(n.video(f"http://{host}/a.mkv", start=4.9, end=5.2))[1] == [49, 50, 51]
    first, *rest = (Image.fromarray(footage.numbered(number)) for number in range(9))
    first.save(tmp_path / "a.png", save_all=True, append_images=rest, duration=100)
    assert numbers(n.video(tmp_path / "a.png", start=0.3, end=0.8, fps=5))[1] == [3, 5, 7]


def test_a_cut_end_is_an_error_only_within_the_span(tmp_path):
    path = footage.make(tmp_path / "a.mp4", range(100), muxing={"movflags": "faststart"})
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10])
    assert numbers(n.video(path, start=4, end=4.2))[1] == [40, 41]
    for start in (4, 9):
        with pytest.raises(SourceError, match="cut short"):
            numbers(n.video(path, start=start))


@pytest.mark.parametrize("reordered", ["0", "2"])
def test_a_camera_is_thinned_and_still_recorded_whole(tmp_path, reordered):
    camera = RtspCamera(tmp_path)
    camera.start(bf=reordered, **{"x264-params": "b-adapt=0:rc-lookahead=2"})
    try:
        source = n.video(camera.address, fps=5)
        clips = n.write_clips(source, Param(True), tmp_path / "{index}.mkv")
        with Graph(clips, number=n.map(footage.number_of, source)).run(device="cpu") as run:
            thinned = [frame["number"] for frame in itertools.islice(run, 7)]
        keys = numbers(n.video(camera.address, keyframes=True), 3)[1]
    finally:
        camera.kill()
    assert not (np.diff(thinned[2:]) % 256 % 5).any()
    assert not (np.diff(keys) % 256 % 10).any()
    recorded = footage.numbers_in(min(tmp_path.glob("*.mkv")))
    assert len(recorded) > 20
    assert set(np.diff(recorded[:-3]) % 256) == {1}


@pytest.mark.parametrize(
    ("uri", "options", "words"),
    [
        ("rtsp://admin:secret@127.0.0.1/a", {"start": 1}, r"admin:\*\*\*@.* is live"),
        ("-", {"end": 1, "live": True}, "is live"),
        ("a.mp4", {"start": "1:00"}, "use a number of seconds"),
        ("a.mp4", {"start": math.nan}, "use a number of seconds"),
        ("a.mp4", {"end": -1}, "0 or more"),
        ("a.mp4", {"start": 2, "end": 2}, "the end must be later"),
        ("a.mp4", {"fps": 0}, "above 0"),
        ("a.mp4", {"keyframes": "yes"}, "True"),
    ],
)
def test_a_wrong_selection_is_refused(uri, options, words):
    with pytest.raises(GraphError, match=words):
        n.video(uri, **options)


def passed(sources, seconds):
    merged = n.merge({name: n.frames([Item(0, time) for time in times]) for name, times in sources.items()})
    with Graph(value=n.every(merged, seconds=seconds)).run(device="cpu") as run:
        frames = [frame for frame in run if frame["value"] is not None]
    return {name: [frame.time for frame in frames if frame.source == name] for name in sources}


def test_every_so_many_seconds_does_not_drift():
    ntsc, paused = 1.8e9 + np.arange(1500) * 1001 / 30000, [5, 5.2, 5.4, 9.1, 9.2, 9.5, 1, 1.1]
    found = passed({"ntsc": ntsc, "exact": np.arange(100) / 10, "paused": paused}, 0.3)
    late = np.array(found["ntsc"]) - 1.8e9 - 0.3 * np.arange(167)
    assert -0.0011 < late.min() < late.max() < 1001 / 30000
    assert found["exact"] == pytest.approx(0.3 * np.arange(34))
    assert found["paused"] == [5, 5.4, 9.1, 9.2, 9.5, 1, 1.1]
    assert passed({"a": [0, 0.1, 0.2]}, Param(0)) == {"a": [0, 0.1, 0.2]}
    for arguments in ({}, {"k": 2, "seconds": 1}, {"seconds": -1}):
        with pytest.raises(GraphError, match="seconds"):
            n.every(n.pattern(), **arguments)
