"""What is past a limit on frames, graphs or models is refused before memory is taken for it."""

import struct
import tracemalloc
import zlib
from contextlib import contextmanager
from unittest import mock

import numpy as np
import onnx
import pytest

import aclflow
from aclflow import Graph, GraphError, NodeError, SourceError
from aclflow import nodes as n
from aclflow.graph import limits
from aclflow.graph.spec import describe
from aclflow.system.heap import mapped
from tests.support import apply, finish, noise, same, stream
from tests.support.environment import require
from tests.support.feeds import pack
from tests.support.onnx_support import saved

IMAGE = noise((4, 6))


@contextmanager
def refused(reason, kind=GraphError):
    """NumPy reports its arrays to tracemalloc, touched or not. Devices map their large blocks."""
    tracemalloc.start()
    try:
        with (
            pytest.raises(kind, match=reason),
            mock.patch("aclflow.devices.backend.mapped", wraps=mapped) as spy,
        ):
            yield
        assert (
            tracemalloc.get_traced_memory()[1] + sum(call.args[0] for call in spy.call_args_list) < 100 << 20
        )
    finally:
        tracemalloc.stop()


def test_the_limits_admit_what_users_bring():
    for shape, dtype in (((8736, 11648, 4), "f4"), ((16384, 16384, 4), "u1"), ((1, 3, 4320, 7680), "f4")):
        assert describe(shape, np.dtype(dtype)).nbytes == np.prod(shape) * np.dtype(dtype).itemsize


AT_THE_LIMIT = {
    "canny": (1, lambda s: n.canny(s, low=50, high=150)),
    "median": (1, lambda s: n.median(s, size=7)),
    "integral": (1, lambda s: n.integral(s, dtype="uint32")),  # int64 sums would not fit in a tensor.
    "sobel": (1, lambda s: n.magnitude(*n.sobel(s))),
    "dilate": (1, lambda s: n.dilate(s, size=15)),
    "warp": (1, lambda s: n.warp_affine(s, np.eye(2, 3))),
    "rgba": (4, lambda s: n.convert(n.gaussian(s, size=3), "bgra")),
    "nv12": (3, lambda s: n.convert(n.convert(s, "nv12"), "rgb")),
    "layers": (1, lambda s: n.nn.relu(n.nn.permute(n.to_tensor(s), (3, 2, 0, 1)))),
}


@pytest.mark.heavy
@pytest.mark.parametrize(("channels", "build"), AT_THE_LIMIT.values(), ids=AT_THE_LIMIT)
def test_the_last_pixels_of_the_largest_image(channels, build):
    """Indices that overflowed would not reach them."""
    small, large = (np.zeros((side, side, channels), np.uint8).squeeze() for side in (128, 16384))
    small[-64:, -64:] = large[-64:, -64:] = noise((64, 64, channels)).squeeze()
    same(apply(build, large, device=require("cl"))[-96:, -96:], apply(build, small, device="cpu")[-96:, -96:])


@pytest.mark.parametrize(
    ("shape", "dtype", "reason"),
    [
        ((16385, 16384), "u1", "268,435,456 pixels"),
        ((10**6, 10**6, 3), "u1", "under 2 GiB"),
        ((16384, 16384, 4), "u2", "under 2 GiB"),
        ((1025, 1024, 1024), "u1", "1,073,741,824 elements"),
        ((1 << 28,), "c8", "under 2 GiB"),
    ],
)
def test_a_frame_that_is_too_large(shape, dtype, reason):
    huge = np.broadcast_to(np.zeros((), dtype), shape)
    with refused(reason):
        finish(Graph(r=n.frames([huge])))
    with refused(reason):
        Graph(r=n.input("x")).apply(x=huge, device="cpu")
    with refused(reason, aclflow.Error):
        stream(lambda s: n.map(lambda _: huge, s), [IMAGE])


def test_memory_that_could_hold_no_frame():
    with refused("under 2 GiB"):
        aclflow.empty((1 << 20, 1 << 20), device="cpu")
    with refused("pixels"):
        n.pattern(width=26000, height=26000)


@pytest.mark.parametrize(
    "enlarge",
    [
        lambda s: n.resize(s, width=20000, height=20000),
        lambda s: n.fill_border(s, 1 << 20),
        lambda s: n.warp_affine(s, np.eye(2, 3), width=1 << 23, height=1 << 23),
        lambda s: n.nn.tile(n.to_tensor(s), (1, 1, 1 << 14, 1 << 14)),
        lambda s: n.nn.pad(n.to_tensor(s), [1 << 22, 1 << 22]),
        lambda s: n.nn.resize(n.to_tensor(s), (1, 1, 1 << 23, 1 << 23)),
    ],
)
def test_a_node_whose_result_would_be_too_large(enlarge):
    with refused("too large"):
        stream(enlarge, [IMAGE])


def test_files_and_messages_that_declare_too_much(tmp_path):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 20000, 20000, 8, 0, 0, 0, 0))
    bomb = b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(bytes(99))) + chunk(b"IEND", b"")
    (path := tmp_path / "a.png").write_bytes(bomb)
    with pytest.raises(SourceError, match="268,435,456 pixels"):
        finish(Graph(r=n.images(path)))
    with pytest.raises(SourceError, match="268,435,456 pixels"):
        finish(Graph(r=n.video(path)))
    with pytest.raises(NodeError, match="268,435,456 pixels"):
        stream(lambda s: n.decode(s, max_pixels=(1 << 31) - 1), [bomb])
    with path.open("wb") as sparse:
        sparse.truncate(1 << 31)
    with refused("under 2 GiB", SourceError):
        finish(Graph(r=n.images(path)))
    start = pack({"v": {b"nd": True, b"type": "|u1", b"kind": b"", b"shape": [60000, 50000], b"data": None}})
    path.write_bytes(start[:-1] + b"\xc6" + (60000 * 50000).to_bytes(4))
    with refused("under 2 GiB", SourceError):
        finish(Graph(r=n.replay(path)["v"]))


def test_a_large_pattern_is_a_small_one_enlarged(monkeypatch):
    def street(side):
        return finish(Graph(r=n.pattern(width=side, height=side, count=1)))[0][0]["r"]

    monkeypatch.setattr("aclflow.nodes.sources._scene._DRAWN_PIXELS", 40 * 40)
    same(street(119)[::3, ::3][:8], street(40)[:8])


def chain(step, count):
    def build(s):
        for _ in range(count):
            s = step(s)
        return s

    return build


def test_a_graph_that_is_too_large(monkeypatch):
    monkeypatch.setattr(limits, "MAX_NODES", 50)
    source = n.frames([IMAGE])
    Graph(r=chain(n.previous, 49)(source))
    with pytest.raises(GraphError, match=r"^previous \(.*50 nodes"):
        chain(n.previous, 50)(source)
    with pytest.raises(GraphError, match="50 nodes"):
        Graph(**{str(k): n.previous(source) for k in range(50)})
    monkeypatch.undo()
    with pytest.raises(GraphError, match="256 conditions"):
        chain(lambda s: n.every(s, 1), 300)(source)


@pytest.mark.parametrize("step", [lambda s: n.absdiff(s, n.subtract(s, s)), n.previous])
def test_a_chain_deeper_than_python_can_recurse(step):
    same(stream(chain(step, 1100), [IMAGE])[0], IMAGE)


def filled(name, *sides):
    return f"{name}_ = Constant<value_ints = {list(sides)}>()  {name} = ConstantOfShape({name}_) "


EXPLODING = {
    "a constant": filled("y", 1 << 40),
    "a stream": "s = Constant<value_ints = [1000000, 1000000, 1]>()  y = Expand(x, s)",
    "a range": "a = Constant<value_int = 1>()  b = Constant<value_int = 1000000000000>()  y = Range(a, b, a)",
    "empty operands": filled("a", 1 << 20, 0) + filled("b", 0, 1 << 20) + "y = MatMul(a, b)",
    "an empty constant": filled("a", 0, 1 << 40) + "y = Hardmax(a)",
    "an operator that we lack": "d = Constant<value_int = 1000000000000>()  y = HannWindow(d)",
    "a window's padding": filled("a", 1, 1, 1, 1)
    + "y = MaxPool<kernel_shape = [1, 1], pads = [99999, 99999, 99999, 99999], strides = [99999, 99999]>(a)",
    "the work of pooling": filled("a", 1, 1, 2000, 2000) + "y = MaxPool<kernel_shape = [128, 128]>(a)",
    "the work of convolving": filled("a", 1, 1, 2000, 2000) + filled("w", 1, 1, 999, 999) + "y = Conv(a, w)",
    "the work of an Einsum": filled("a", 1650, 1650)
    + 'b = Cast<to = 6>(a)  y = Einsum<equation = "ij,jk,kl->il">(b, b, b)',
    "axes": "a = Constant<value = int64[1, 1, 1, 1, 1, 1, 1, 1, 1, 1] {0}>()  b = Cast<to = 7>(x) "
    + "c = Gather(a, b)  d = Gather(c, c)  e = Gather(d, d)  f = Gather(e, e)  y = Gather(f, f)",
}


@pytest.mark.parametrize("nodes", EXPLODING.values(), ids=EXPLODING)
@pytest.mark.parametrize("side", ["1", "N"])
def test_a_small_model_that_would_explode(nodes, side, tmp_path):
    path = saved(f"g (float[{side}] x) => (float[?] y) {{ {nodes} }}", tmp_path)
    with refused(r"the \w+ node .* too (large|long)"):
        n.onnx(path, n.input("x"))


def test_constants_are_counted_together(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_FOLDED_BYTES", 1 << 20)

    def model(count):
        steps = " ".join(f"a{k + 1} = Neg(a{k})" for k in range(count))
        text = f"g (float[1] x) => (float[?] y) {{ {filled('a0', 25_000)} {steps} y = Add(x, a{count}) }}"
        return n.onnx(saved(text, tmp_path), n.input("x"))

    model(5)
    with pytest.raises(GraphError, match="computes from its constants is too large"):
        model(12)


def test_declared_and_sparse_tensors_that_are_too_large(tmp_path):
    with refused("under 2 GiB"):
        n.onnx(saved("g (float[99999, 99999] x) => (float[?] y) { y = Relu(x) }", tmp_path), n.input("x"))
    model = onnx.load(saved("g (float[1] x) => (float[?] y) { y = Add(x, w) }", tmp_path))
    one, place = (onnx.numpy_helper.from_array(np.zeros(1, dtype), "w") for dtype in ("f4", "i8"))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(one, place, [1 << 30]))
    with refused("under 2 GiB"):
        n.onnx(saved(model, tmp_path), n.input("x"))


@pytest.mark.parametrize(
    ("levels", "last", "reason"),
    [
        (40, "r = Neg(p)", "too many nodes once its functions are written out"),
        (14, "r = Constant<value: tensor = @t>()", "too large once its functions are written out"),
        (1, "r = local.F0(p)", "call themselves"),
    ],
)
def test_functions_that_double_at_each_level(levels, last, reason, tmp_path):
    header = '<domain: "local", opset_import: ["": 21, "local": 1]>'
    call = "local.F{}<t: tensor = @t>".format
    bodies = [*(f"q = {call(k + 1)}(p)  r = {call(k + 1)}(q)" for k in range(levels)), last]
    functions = " ".join(f"{header} F{k} <t> (p) => (r) {{ {body} }}" for k, body in enumerate(bodies))
    model = onnx.load(saved(f"g (float[1] x) => (float[1] y) {{ y = local.F0(x) }} {functions}", tmp_path))
    weights = onnx.numpy_helper.from_array(np.zeros(1 << 16, np.float32))
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("t", weights))
    with pytest.raises(GraphError, match=reason):
        n.onnx(saved(model, tmp_path), n.input("x"))
