"""Each error names the node, the user's line, the value and what would be valid."""

import asyncio
import copy
import inspect
import itertools
import pickle
from contextlib import ExitStack

import cv2
import numpy as np
import pytest
import trio

import aclflow
from aclflow import DeviceError, Graph, GraphError, NodeError, Param, SinkError, SourceError
from aclflow import nodes as n
from tests.support import finish, noise

IMAGE = noise((8, 8))


def this_line():
    return f"test_errors.py:{inspect.stack()[1].lineno}"


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda s: n.gaussian(s, size=4), r"gaussian .*size=4 .*odd number"),
        (lambda s: n.gaussian(s, size=Param(5)), "size decides a shape"),
        (lambda s: n.gaussian(s, border="wrap"), "'wrap'.*'reflect', 'replicate'"),
        (lambda s: n.gaussian(IMAGE), "must be a Stream.*n.frames"),
        (lambda s: n.gaussian(n.sobel(s)), "unpack these 2 streams"),
        (lambda s: n.gaussian(n.blobs(s)), "takes an image, not records"),
        (lambda s: n.convert(s, "rbg"), "unknown format 'rbg'.*rgb"),
        (lambda s: n.cast(s, "complex64"), "complex64.*uint8"),
        (lambda s: n.resize(s, width=0, height=4), "width=0"),
        (lambda s: n.resize(s, width=Param(4), height=4), "width decides a shape"),
        (lambda s: n.equalize(n.cast(s, "float32")), "takes uint8, not float32"),
        (lambda s: n.threshold(s, "high"), "level='high'"),
        (lambda s: n.to_tensor(s, std=0), "std=0.*non-zero"),
        (lambda s: n.map(s, len), r"cannot come first; call it as map\(fn, \*streams"),
        (lambda s: n.subtract(255, s), r"255 cannot come first; call it as subtract\(a, b"),
        (lambda s: n.write_video("a.mp4", s), r"call it as write_video\(s, path"),
        (lambda s: n.resize(s, (4, 3)), r"too many positional.*resize\(s, \*, width, height"),
        (lambda s: n.gaussian(s, ksize=5), r"'ksize'; call it as gaussian\(s, size=5"),
        (lambda s: n.gaussian("a.png"), "files enter through"),
        (lambda s: n.convert(s, np.float32), "unknown format <class 'numpy.float32'>"),
        (lambda s: n.erode(s, np.ones((3, 3))), "as footprint="),
        (lambda s: n.convolve(s, s), "weights=<Stream.*2-D array"),
        (lambda s: n.every(s, 0), "number of at least 1$"),
        (lambda s: n.draw_boxes(s, n.blobs(s), color="red"), r"\(red, green, blue\), 'class'"),
        (lambda s: n.draw_boxes(s, n.canny(s, 1, 2)), r"np.zeros\(count, aclflow.DETECTION\)"),
        (lambda s: n.detections(*{"scores": s, "boxes": s}), r"\*outputs.values\(\)"),
        (lambda s: n.stateful(lambda image: image, s), "called with no arguments.*n.map"),
        (lambda s: n.write_video(s, "a.mp4", options="crf=20"), "use a dict"),
        (
            lambda s: n.receive("unix://feed", listen=True, insecure="false"),
            "insecure='false'.*True or False",
        ),
        (lambda s: n.nn.top_k(n.to_tensor(s), 1, largest=Param(False)), "largest=Param.*True or False"),
        (lambda s: s > 100, "a comparison does not work on <Stream of frames.*n.threshold"),
        (lambda s: s == 0, "n.in_range"),
        (lambda s: IMAGE != s, "n.map"),  # noqa: SIM300
        (lambda s: 255 - s, "n.subtract"),
        (lambda s: s[2:4], "n.crop"),
        (lambda s: len(s), "n.count"),
        (lambda s: int(s), "n.map"),
        (lambda s: np.asarray(s), "NumPy does not work.*n.map"),
        (lambda s: 3 * Param(50), r"\* does not work on Param\(50\).*\.value"),
        (lambda s: Param(0) or 1, r"\.value"),
        (lambda s: n.add(s, n.frames([IMAGE])), "two sources meet"),
        (lambda s: n.frames(IMAGE), r"one image; use n.frames\(\[image\]\)"),
        (lambda s: n.frames(noise((8, 8, 3))), "one image"),
        (lambda s: n.frames("clip.mp4"), "n.video"),
        (lambda s: n.write_video(s, "out.gif"), r"out.gif.*\.mp4"),
        (lambda s: n.write_jsonl("out.jsonl", {"index": s}), "'index' cannot name"),
        (lambda s: n.crop(n.pattern(width=8, height=8), x=4, width=5, height=1), "5x1.*does not fit in 8x8"),
    ],
)
def test_a_wrong_node_fails_where_it_is_built(build, message):
    with pytest.raises(GraphError, match=message) as caught:
        build(n.frames([IMAGE]))
    assert f"test_errors.py:{build.__code__.co_firstlineno}" in str(caught.value)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda s: Graph(), "needs a sink or a named result"),
        (lambda s: Graph(s), "must be a sink.*name a result"),
        (lambda s: Graph(a=s, b=n.pattern()), "two sources meet"),
        (lambda s: Graph(a=s).run(depth=0), "depth=0"),
        (lambda s: Graph(a=s).run(memory_limit="1G"), "memory_limit='1G'"),
        (lambda s: list(Graph(a=s).run()), "has not started"),
        (lambda s: Graph(a=s).apply(image=IMAGE), "n.input"),
        (lambda s: Graph(a=n.input("image")).apply(img=IMAGE, device="cpu"), r"\['image'\].*\['img'\]"),
        (lambda s: finish(Graph(a=n.input("image"))), "submit"),
        (lambda s: bool(s), "n.when"),
        (lambda s: np.mean(s), "n.map"),
        (lambda s: list(Graph(a=s)), r"with graph.run\(\) as run"),
        (lambda s: ExitStack().enter_context(Graph(a=s)), r"with graph.run\(\) as run"),
        (lambda s: aclflow.empty(3, 3), r"dtype=3.*empty\(\(height, width\)"),
        (lambda s: np.asarray(finish(Graph(a=s))[0][0]), r"frame\[name\].*'a'"),
        (lambda s: Graph(a=s).run(strict="no"), "strict='no'.*True or False"),
        (lambda s: Param(s), "holds a number.*not <Stream"),
        (lambda s: Param(1, name=2), "name is text"),
        (lambda s: Graph(a=n.input("image", "bgr"), b=n.input("image")), "another format"),
        (lambda s: aclflow.register("gausian", "cl"), "no operation 'gausian'"),
        (lambda s: finish(Graph(a=n.gaussian(n.frames([noise((4, 4, 6))])))), "up to 4 channels or an NCHW"),
    ],
)
def test_a_wrong_graph_or_call(use, message):
    with pytest.raises(GraphError, match=message):
        use(n.frames([IMAGE]))


@pytest.mark.parametrize(
    ("image", "format", "message"),
    [
        (noise((8, 8), "float32"), None, "takes uint8, not float32"),
        (noise((8, 8, 3)), None, r"one channel, not 8x8 rgb.*n.convert"),
        (noise((2, 8, 8, 3)), None, "takes an .* image"),
        (np.zeros((0, 8), "uint8"), None, "empty"),
        (np.array([["a"]]), None, "cannot compute on <U1"),
        (None, None, "needs an array.*gave None"),
    ],
)
def test_what_only_a_frame_shows_fails_after_the_frames_before_it(device, image, format, message):
    equalized, line = n.equalize(n.frames([IMAGE, IMAGE, image, IMAGE], format)), this_line()
    indices = []
    with (
        pytest.raises(GraphError, match=rf"^equalize \(.*{line}\): .*{message}"),
        Graph(out=equalized).run(device) as run,
    ):
        indices.extend(frame.index for frame in run)
    assert indices == [0, 1]


def test_an_array_past_the_limits_is_refused_before_it_is_copied():
    with pytest.raises(GraphError, match=r"1,?000,?000"):
        finish(Graph(out=n.frames([np.broadcast_to(np.uint8(0), (10**6, 10**6))])))


def test_an_array_that_is_not_its_stated_format():
    with pytest.raises(GraphError, match=r"frames .*\(8, 8\) is not nv12|even"):
        finish(Graph(out=n.frames([IMAGE], "nv12")))


@pytest.mark.parametrize("raised", [ValueError("bad"), StopIteration(), GraphError("inner"), SystemExit(3)])
async def test_a_users_failure_is_one_exception_with_its_cause(raised):
    def fail_on_three(number):
        if number >= 3:
            raise raised
        return number

    mapped, line = n.map(fail_on_three, n.frames(itertools.count()), workers=4), this_line()
    seen = []
    with pytest.raises(NodeError, match=rf"map \(.*{line}\), on frame 3") as caught:
        async with Graph(number=mapped).run("cpu") as run:
            async for frame in run:
                seen.append(frame["number"])
    assert (seen, caught.value.__cause__) == ([0, 1, 2], raised)


def test_a_failing_source_gives_its_frames_first():
    def camera():
        yield IMAGE
        raise OSError("cannot reach rtsp://admin:p@ss@camera/1")

    with Graph(out=n.frames(camera())).run("cpu") as run:
        assert next(run).index == 0
        with pytest.raises(SourceError, match=r"rtsp://admin:\*\*\*@camera") as caught:
            next(run)
    assert isinstance(caught.value.__cause__, OSError)


def test_a_password_is_never_shown():
    with pytest.raises(aclflow.Error) as caught:
        n.images("rtsp://admin:secret@127.0.0.1/stream")
    assert "secret" not in str(caught.value)


def test_an_exception_in_the_block_leaves_it_unchanged():
    async def main():
        async with Graph(out=n.pattern(width=8, height=8)).run("cpu") as run:
            async for _ in run:
                raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        trio.run(main)


def test_sinks_name_the_cause(tmp_path):
    source = n.frames([IMAGE])
    for sink, message in (
        (n.write_video(source, tmp_path / "no" / "a.mp4"), "there is no folder"),
        (n.write_video(source, tmp_path / "a.mp4", codec="nonesuch"), "nonesuch"),
        (n.write_jsonl(tmp_path, {"a": source}), "Is a directory"),
        (n.write_jsonl("/dev/full", {"a": source}), "No space left"),
        (n.write_jsonl(tmp_path / "a", {"a": n.map(lambda _: object(), source)}), "as JSON"),
    ):
        with pytest.raises(SinkError, match=message):
            finish(Graph(sink))


def test_unknown_and_missing_devices():
    graph = Graph(out=n.frames([IMAGE]))
    with pytest.raises(DeviceError, match=r"unknown device 'cuda'.*'cl'"):
        graph.run("cuda")
    with pytest.raises(DeviceError, match="no device 'cl:99'"):
        finish(graph, "cl:99")
    with pytest.raises(DeviceError, match=r"add \(.*no device 'gles:99'"):
        finish(Graph(out=n.add(n.frames([IMAGE]), 1, device="gles:99")))


async def test_a_plain_loop_after_async_with_is_refused():
    async with Graph(out=n.frames([IMAGE])).run("cpu") as run:
        with pytest.raises(GraphError, match="async for"):
            next(run)


async def test_an_async_function_that_exits_is_a_node_error():
    async def leave(_):
        raise SystemExit

    with pytest.raises(NodeError, match="SystemExit"):
        async with Graph(out=n.map(leave, n.frames([IMAGE]))).run("cpu") as run:
            await run.wait()


def test_a_source_that_is_cancelled_from_within_is_no_clean_end():
    async def source():
        yield IMAGE
        raise asyncio.CancelledError

    async def main():
        async with Graph(out=n.frames(source())).run("cpu") as run:
            await run.wait()

    with pytest.raises(SourceError, match="cancelled before it ended"):
        asyncio.run(main())


def test_streams_and_params_are_still_ordinary_objects():
    s, level = n.frames([IMAGE]), Param(3)
    assert s in [None, "auto", level, s] and {s: 1, level: 2}[level] == 2
    assert copy.copy(s) != s and pickle.loads(pickle.dumps(level)).value == 3
    with pytest.raises(TypeError):  # as code that probes an object expects
        len(s)
    with pytest.raises(AttributeError, match=r"no attribute 'shape'.*n\.map"):
        _ = s.shape


@pytest.mark.parametrize("draw", [lambda a: a.fill(0), lambda a: cv2.circle(a, (1, 1), 1, 255)])
def test_drawing_on_an_input_names_the_cure(draw):
    with pytest.raises(NodeError, match="change a copy"):
        finish(Graph(out=n.map(draw, n.frames([IMAGE]))))


def test_params_are_set_with_a_dict():
    level = Param(1)
    with (
        Graph(out=n.add(n.frames([IMAGE]), level)).run("cpu") as run,
        pytest.raises(GraphError, match="dict"),
    ):
        run.set(level, 2)


def test_a_run_that_is_never_entered_says_so(caplog):
    graph = Graph(out=n.frames([IMAGE]))
    finish(graph)
    graph.run("cpu").stop()
    assert "never entered" not in caplog.text
    graph.run("cpu")
    assert "never entered" in caplog.text


@pytest.mark.parametrize(
    ("limit", "use"),
    [
        (256, lambda s, count: finish(Graph(out=s), depth=count)),
        (256, lambda s, count: finish(Graph(out=n.map(np.copy, s, workers=count)))),
        (200, lambda s, count: finish(Graph(out=n.merge({"a" * count: s})))),
    ],
    ids=["depth", "workers", "name"],
)
def test_a_count_at_its_limit_and_past_it(limit, use):
    [frame] = use(n.frames([IMAGE]), limit)[0]
    assert np.array_equal(frame["out"], IMAGE)
    with pytest.raises(GraphError, match=f"1 to {limit}"):
        use(n.frames([IMAGE]), limit + 1)
