"""The wire format, through recordings, against msgpack and msgpack-numpy."""

import io
import json
import pickle
import signal
import subprocess
import sys
import time
import tracemalloc

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import aclflow
from aclflow import Graph, Item
from aclflow import nodes as n
from aclflow.io.feeds.arrays import BadMessage
from aclflow.io.feeds.parser import Parser
from tests.support import finish, noise, same
from tests.support.environment import ROOT
from tests.support.feeds import messages, pack

IMAGE = noise((6, 8, 3))
LARGE = noise((240, 320, 3))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "feed.msgpack"


def replayed(path, *names, **options):
    feed = n.replay(path, **options)
    return finish(Graph(**{name: feed[name] for name in names}))[0]


def recorded(path, streams, **options):
    finish(Graph(n.record(path, streams, **options)))
    with path.open("rb") as file:
        return list(messages(file))


def parsed(data, step, limit=1 << 28):
    """The first message of bytes that arrive `step` at a time."""
    file = io.BytesIO(data)
    return Parser(lambda target, _: file.readinto(target[:step])).message(limit)


def array_map(**changes):
    fields = {"nd": True, "type": "|u1", "kind": b"", "shape": [2, 2], "data": bytes(4)} | changes
    return {key.encode(): value for key, value in fields.items()}


def test_every_encoding_of_the_msgpack_test_suite_is_read(data, path):
    def value(case):
        def raw(text):
            return bytes.fromhex(text.replace("-", ""))

        makers = {"bignum": int, "binary": raw, "timestamp": lambda pair: msgpack.Timestamp(*pair)}
        makers["ext"] = lambda pair: msgpack.ExtType(pair[0], raw(pair[1]))
        kind = "bignum" if "bignum" in case else next(key for key in case if key != "msgpack")
        return [
            (b"\x81\xa1v" + raw(each), makers.get(kind, lambda v: v)(case[kind])) for each in case["msgpack"]
        ]

    suite = json.loads((data / "msgpack" / "msgpack-test-suite.json").read_text())
    encodings, expected = zip(
        *(pair for group in suite.values() for case in group for pair in value(case)), strict=True
    )
    assert len(encodings) == 233
    assert [parsed(each, 1)["v"] for each in encodings] == list(expected)
    path.write_bytes(b"".join(encodings))
    assert [frame["v"] for frame in replayed(path, "v")] == list(expected)
    assert [each["v"] for each in recorded(path.with_name("again"), {"v": n.replay(path)["v"]})] == [
        each for each in expected if each is not None
    ]


KEYS = (st.text() | st.binary()).filter(lambda key: key not in ("nd", b"nd"))  # that one makes an array
VALUES = st.recursive(
    st.none() | st.integers(-(1 << 63), 1 << 63) | st.floats(allow_nan=False) | st.text() | st.binary(),
    lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner),
)


@given(VALUES, st.integers(1, 40))
def test_a_value_is_the_same_however_its_bytes_arrive(value, step):
    assert parsed(pack({"v": value}), step) == {"v": value}


@pytest.mark.parametrize(("changes", "why"), [({}, "disagree"), ({"type": "|O", "kind": b"O"}, "object")])
def test_a_wrong_array_is_refused_before_its_bytes_come(changes, why):
    with pytest.raises(BadMessage, match=why):
        parsed(pack({"v": array_map(data=bytes(1 << 20), **changes)})[:100], 100)


def test_a_map_that_only_begins_as_an_array_does_is_kept():
    for value in (
        {"nd": 1, "a": 2, "b": 3, "data": bytes(9000)},
        {"nd": 1, "a": 2, "b": 3, "c": {"data": bytes(9000)}},
    ):
        assert parsed(pack({"v": value}), 4096) == {"v": value}


def test_an_array_is_the_same_wherever_its_bytes_are_parted():
    sound = pack({"v": array_map(type=b"|u1"), "w": [IMAGE[:1, :2]]})
    for step in range(1, len(sound) + 1):
        message = parsed(sound, step)
        same(message["v"], np.zeros((2, 2), np.uint8))
        same(message["w"][0], IMAGE[:1, :2])
        assert message["w"][0].flags.writeable


ARRAYS = [
    *(noise((5, 7), kind) for kind in ("uint8", "int16", "uint16", "int64", "uint64", "float16", "float64")),
    noise((5, 7)) > 128,
    noise((2, 3, 4, 5), "float32"),
    np.arange(3) * 1j,
    np.array(["a", "bc"]),
    np.zeros((0, 4), np.float32),
    np.array([(1, 2, 3, 4, 5, 0.5, 7)] * 2, aclflow.DETECTION),
    np.zeros(0, aclflow.KEYPOINT),
    np.array([(1.5, [1, 2], (3,))], [("x", "<f4"), ("b", "u1", (2,)), ("in", [("y", "<i2")])]),
    *[LARGE, LARGE[::-1], LARGE.transpose(1, 0, 2), LARGE.view(np.int8), LARGE],
]


def test_arrays_are_written_and_read_as_msgpack_numpy_does(path):
    written = [each["v"] for each in recorded(path, {"v": n.frames(ARRAYS)})]
    path.write_bytes(b"".join(pack({"v": each}) for each in ARRAYS))
    read = [frame["v"] for frame in replayed(path, "v")]
    for actual, expected in zip(written + read, ARRAYS * 2, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
    assert all(each.flags.writeable for each in read)


def test_any_order_of_keys_either_kind_of_key_and_any_byte_order(path):
    wide = noise((200, 300), "uint16")
    fields = {"data": wide.astype(">u2").tobytes(), "shape": wide.shape, "type": b">u2", "nd": True}
    as_bin = {key.encode(): value for key, value in fields.items()}
    meta = {b"source": b"door", b"index": 7, b"time": 2, b"unknown": [1]}
    path.write_bytes(pack({"v": fields}) * 2 + pack({"meta": {}}) + pack({b"v": as_bin, b"meta": meta}))
    frames = replayed(path, "v")
    assert [(f.source, f.index) for f in frames] == [(path.name, 0), (path.name, 1), ("door", 7)]
    for frame in frames:
        same(frame["v"], wide)


def test_other_values_round_trip(path):
    values = [3, 2j, 2.5, True, "é", LARGE.tobytes(), [[1, 2], [3, 4]], {"a": [None, {"b": 1}]}, "x" * 70_000]
    numbers = [np.float32(1.5), np.int64(-4), np.bool_(True), np.array(9)]
    written = recorded(path, {"v": n.frames([*values, *numbers, {1: (path, IMAGE)}])})
    assert [type(each["v"]) for each in written[9:13]] == [float, int, bool, int]
    *plain, nested = [frame["v"] for frame in replayed(path, "v")]
    assert plain == values + numbers
    assert nested["1"][0] == str(path)
    same(nested["1"][1], IMAGE)
    path.write_bytes(pack({"v": np.float32(1.5)}))
    assert replayed(path, "v")[0]["v"] == 1.5


def test_padded_records_lose_their_padding(path):
    padded = np.array([(1, 2.5)], np.dtype([("a", "u1"), ("b", "<f8")], align=True))
    assert recorded(path, {"v": n.frames([padded])})[0]["v"].tolist() == [(1, 2.5)]


@pytest.mark.parametrize("value", [object(), np.array([print]), 1 << 70], ids=["object", "objects", "huge"])
def test_what_msgpack_cannot_hold_is_an_error(value, path):
    with pytest.raises(aclflow.SinkError, match=r"record .* cannot write 'v'"):
        recorded(path, {"v": n.frames([value])})


def test_lists_serve_peers_without_numpy(path):
    source = n.frames([LARGE], "bgr")
    boxes = n.map(lambda _: np.array([(3, 4)], aclflow.SIZE), source)
    recorded(path, {"image": source, "boxes": boxes}, arrays="lists")
    message = msgpack.unpackb(path.read_bytes())
    assert (message["image"], message["boxes"]) == (LARGE.tolist(), [{"width": 3, "height": 4}])
    same(finish(Graph(rgb=n.convert(n.replay(path)["image"], "rgb")))[0][0]["rgb"], LARGE[..., ::-1])
    kinds = {
        "uint8": [[1, 255]],
        "uint16": [[1, 256]],
        "int32": [[-1, 1]],
        "float32": [[1, 0.5]],
        "bool": [[True]],
    }
    path.write_bytes(b"".join(pack({"v": rows}) for rows in [*kinds.values(), [[1], [2, 3]]]))
    *frames, ragged = replayed(path, "v")
    assert {str(frame["v"].dtype): frame["v"].tolist() for frame in frames} == kinds
    assert ragged["v"] == [[1], [2, 3]]


def test_formats_travel_and_video_is_sent_as_rgb(path):
    deep = n.frames([noise((12, 8), "uint16") >> 6], "i420", bits=10, matrix="bt709", full_range=True)
    assert recorded(path, {"v": deep})[0]["meta"]["formats"] == {"v": "i420 10-bit bt709 full-range"}
    direct, again = (finish(Graph(v=n.convert(s, "rgb")))[0][0]["v"] for s in (deep, n.replay(path)["v"]))
    same(again, direct)
    finish(Graph(n.write_video(n.pattern(width=64, height=48, count=1), clip := path.with_name("a.mp4"))))
    [message] = recorded(path, {"v": n.video(clip)})
    assert (message["v"].shape, message["meta"]["formats"]) == ((48, 64, 3), {"v": "rgb"})


def version_1():
    """The graph that wrote tests/io/feeds/version_1.msgpack."""
    pictures = [Item(np.arange(w * 4, dtype=np.uint8).reshape(4, w) * 9, time=w / 4) for w in (4, 4, 6)]
    gray = n.frames(pictures)
    return {
        "image": n.convert(gray, "bgr"),
        "boxes": n.blobs(n.threshold(gray, 100)),
        "lit": n.count_nonzero(n.every(gray, 2)),
    }


def test_the_format_is_frozen(path):
    stored = ROOT / "tests" / "io" / "feeds" / "version_1.msgpack"
    frames = replayed(stored, "image", "boxes", "lit")
    assert [(f.source, f.index, f.time, f["lit"]) for f in frames] == [
        ("frames", 0, 1.0, 15),
        ("frames", 1, 1.0, None),
        ("frames", 2, 1.5, 23),
    ]
    same(frames[2]["image"][..., 1], np.arange(24, dtype=np.uint8).reshape(4, 6) * 9)
    assert frames[0]["boxes"].dtype == aclflow.DETECTION
    assert frames[0]["boxes"][["x", "y", "width", "height"]].tolist() == [(0, 3, 4, 1)]
    recorded(path, version_1())
    assert path.read_bytes() == stored.read_bytes()


def test_replayed_records_and_skips_drive_other_nodes():
    feed = n.replay(ROOT / "tests" / "io" / "feeds" / "version_1.msgpack")
    frames, *_ = finish(Graph(count=n.count(feed["boxes"]), lit=n.otherwise(feed["lit"], -1)))
    assert [(f["count"], f["lit"]) for f in frames] == [(1, 15), (1, -1), (1, 23)]


def test_interleaved_sources_keep_their_order_and_their_state(path):
    order = [("a", 0), ("b", 5), ("b", 6), ("a", 3)]
    path.write_bytes(b"".join(pack({"v": IMAGE + i, "meta": {"source": s, "index": i}}) for s, i in order))
    frames, *_ = finish(Graph(before=n.previous(n.replay(path)["v"])))
    assert [(f.source, f.index) for f in frames] == order
    assert [(f["before"] - IMAGE).max() for f in frames] == [0, 5, 5, 0]


def test_pace_holds_frames_to_their_times(path):
    recorded(path, {"v": n.frames([Item(1, time=1000.0), Item(2, time=1000.2), Item(3, time=9000.0)])})
    assert len(replayed(path, "v")) == 3
    began = time.monotonic()
    with Graph(v=n.replay(path, pace=True)["v"]).run("cpu") as run:
        assert [next(run)["v"], next(run)["v"]] == [1, 2]
        assert time.monotonic() - began >= 0.19  # a floor, which no load can break


@pytest.mark.parametrize("lost", [1, 1000, len(pack({"v": LARGE})) - 1])
def test_a_cut_recording_gives_its_good_frames_first(lost, path):
    path.write_bytes((pack({"v": LARGE}) * 3)[:-lost])
    with Graph(v=n.replay(path)["v"]).run("cpu") as run:
        same(next(run)["v"], LARGE)
        same(next(run)["v"], LARGE)
        with pytest.raises(aclflow.SourceError, match="cut short"):
            next(run)


def test_a_killed_recorder_leaves_its_frames(path):
    script = f"""
import os
from aclflow import Graph, nodes as n
with Graph(n.record({str(path)!r}, {{"v": n.frames(range(5))}})).run("cpu") as run:
    for frame in run:
        if frame.index == 3:
            os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert [frame["v"] for frame in replayed(path, "v")][:4] == [0, 1, 2, 3]


def test_missing_empty_and_overwritten_recordings(path):
    with pytest.raises(aclflow.SourceError, match=r"replay .*No such file"):
        replayed(path, "v")
    assert recorded(path, {"v": n.frames([])}) == replayed(path, "v") == []
    with pytest.raises(aclflow.GraphError, match="is also the input"):
        Graph(n.record(path, {"v": n.replay(path)["v"]}))


class Trap:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


HUGE = (0xF000_0000).to_bytes(4)
BAD = [
    ("too large", b"\x81\xa1v\xc6" + HUGE),
    ("too large", b"\x81\xa1v\x91\xdb" + HUGE),
    ("too large", b"\x81\xa1v\xc9" + HUGE),
    ("too large", b"\x81\xa1v\xdd" + HUGE),
    ("too large", b"\xdf" + HUGE),
    ("too large", pack({"v": [[]] * 40_000})),
    ("nested more than 32", b"\x81\xa1v" + b"\x91" * 32 + b"\x01"),
    ("nested more than 32", b"\x81\xa1v" * 5000),
    ("malformed", b"GET / HTTP/1.1\r\n"),
    ("malformed", b"\x81\xa1v\xc1"),
    ("malformed", b"\x81\xa1v\xa1\xff"),
    ("malformed", b"\x81\x01\x01"),
    ("object dtype", pack({"v": array_map(kind=b"O", type=[["", "|O"]], data=pickle.dumps(Trap()))})),
    ("object dtype", pack({"v": array_map(type="|O", data=bytes(32))})),
    ("object dtype", pack({"v": 1, "w": [array_map(kind=b"V", type=[["a", "|O"]], data=bytes(32))]})),
    ("no array type", pack({"v": array_map(type="(9,9)u1")})),
    ("no array type", pack({"v": array_map(type="<M8", data=bytes(32))})),
    ("no array type", pack({"v": array_map(type="<m8[0s]", data=bytes(32))})),
    ("no character", pack({"v": array_map(nd=False, type="<U1", data=b"\xff" * 4)})),
    ("no character", pack({"v": array_map(type=[["a", ">U1"]], data=b"\xff" * 16)})),
    # NumPy's sum of these sizes wraps round to 1.
    (
        "record type",
        pack({"v": array_map(type=[*([k, "|u1", [(1 << 31) - 1]] for k in "ab"), ["c", "|V3"]])}),
    ),
    ("disagree", pack({"v": array_map(shape=[1 << 40, 1 << 40])})),
    ("disagree", pack({"v": array_map(data=bytes(5))})),
    ("no shape", pack({"v": array_map(shape=[-2, -2])})),
    ("rows", pack({"v": array_map(shape=[1 << 40, 0], data=b"")})),
    ("version 2, and this aclflow reads version 1", pack({"v": 1, "meta": {"version": 2}})),
    ("its time is nan", pack({"v": 1, "meta": {"time": float("nan")}})),
    ("its source is", pack({"v": 1, "meta": {"source": "://:" * 200_000}})),
    ("record type", pack({"v": array_map(type=[["://:" * 200_000, "|u1"]])})),
    ("meta must be a map", pack({"v": 1, "meta": 3})),
    ("is not nv12", pack({"v": IMAGE, "meta": {"formats": {"v": "nv12"}}})),
    (r"no 'v', only \['w'\]", pack({"w": 1})),
]


@pytest.mark.parametrize(("reason", "message"), BAD, ids=[reason for reason, _ in BAD])
def test_a_bad_message_is_refused_with_its_reason(reason, message, path):
    path.write_bytes(message)
    with pytest.raises(aclflow.SourceError, match=reason):
        replayed(path, "v", max_bytes=1 << 20)


def test_the_limits_admit_what_they_say():
    assert parsed(b"\x81\xa1v" + b"\x91" * 31 + b"\x01", 1) == parsed(
        b"\x81\xa1v" + b"\x91" * 31 + b"\x01", 99
    )
    tracemalloc.start()
    try:
        with pytest.raises(BadMessage, match="cut short"):
            parsed(b"\x81\xa1v" + (b"\xdd" + (1 << 22).to_bytes(4)) * 20, 4096)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
