"""Models in which a length depends on the data. They agree with ONNX Runtime, or are left to it."""

import numpy as np
import pytest

from aclflow import DETECTION, DeviceError, Graph
from aclflow import nodes as n
from aclflow.devices import catalog
from tests.support import apply, finish, finish_in_batches, on, same
from tests.support.onnx_support import by_aclflow, by_onnx_runtime, by_operator, saved
from tests.support.twins import twin

NUMBERS = {
    "zero": 0,
    "one": 1,
    "two": 2,
    "four": 4,
    "five": 5,
    "six": 6,
    "nine": 9,
    "back": -1,
    "all": 2**63 - 1,
}
CONSTANTS = ", ".join(f"int64[1] {name} = {{{value}}}" for name, value in NUMBERS.items())
CONSTANTS += ", int64 n0 = {0}, int64 n1 = {1}, int64 n4 = {4}"
CONSTANTS += ", float three = {3}, float half = {0.5}, float apart = {4096}"
# Each row of `x` is a box, its score and its class. `rows` are those that score above a half.
START = """
    scores = Gather<axis = 1>(x, n4)  mask = Greater(scores, half)  where = NonZero(mask)
    at = Transpose(where)  rows = GatherND(x, at)  sides = Shape(rows)  count = Slice(sides, zero, one)
"""
SUPPRESS = """
    corners = Slice({0}, zero, four, one)  classes = Slice({0}, five, six, one)  shift = Mul(classes, apart)
    moved = Add(corners, shift)  boxes = Unsqueeze(moved, zero)  column = Slice({0}, four, five, one)
    line = Transpose(column)  strengths = Unsqueeze(line, zero)
    found = NonMaxSuppression(boxes, strengths, all, half{1})  third = Gather<axis = 1>(found, two)
    keep = Squeeze(third, one)
"""
RUNS = {
    "a mask": "y = Identity(rows)",
    "a mask of two axes": "high = Greater(x, half)  y = NonZero(high)",
    "a second mask": """own = Gather<axis = 1>(rows, n0)  kept = Less(own, three)
    y = Compress<axis = 0>(rows, kept)""",
    "indices": SUPPRESS.format("x", ", half") + "y = Identity(found)",
    "rows through indices": SUPPRESS.format("x", ", half") + "y = Gather(x, keep)",
    "padded to a fixed number": SUPPRESS.format("rows", "")
    + """first = Slice(keep, zero, nine)  best = Gather(rows, first)  shape = Shape(best)  kept = Gather(shape, zero)
    spare = Sub(nine, kept)  cells = Mul(spare, six)  pads = Concat<axis = 0>(zero, cells)  flat = Reshape(best, back)
    padded = Pad(flat, pads)  whole = Concat<axis = 0>(nine, six)  y = Reshape(padded, whole)""",
    "a guard against no boxes": """size = Size(rows)  none = Equal(size, n0)
    y = If(none) <
        then_branch = a () => (int64[K] empty) { empty = Constant<value = int64[0] {}>() },
        else_branch = b () => (int64[K] keep) {"""
    + SUPPRESS.format("rows", "")
    + "}>",
    "the count": "y = Identity(sides)",
    "a mean by hand": """total = ReduceSum(rows, zero)  many = Cast<to = 1>(count)  more = Add(many, half)
    y = Div(total, more)""",
    "the least": "y = ReduceMin(rows, zero)",
    "each row's best": "soft = Softmax(rows)  y = ArgMax<axis = 1, keepdims = 0>(soft)",
    "a running sum": "y = CumSum(rows, n0)",
    "a product": "square = Slice(x, zero, six)  y = MatMul(rows, square)",
    "two lists joined": """low = Not(mask)  others = Compress<axis = 0>(x, low)  few = Slice(others, zero, two)
    head = Slice(x, zero, one)  y = Concat<axis = 0>(rows, head, few, rows)""",
    "every other row but the last": "y = Slice(rows, one, back, zero, two)",
    "as many of the first": "y = Slice(x, zero, count)",
    "backwards": """end = Squeeze(count)  up = Range(n0, end, n1)  down = Sub(back, up)  y = Gather(rows, down)""",
    "numbered rows": """shape = Concat<axis = 0>(count, one)  ones = ConstantOfShape<value = float[1] {7}>(shape)
    wide = Expand(half, shape)  y = Concat<axis = 1>(ones, rows, wide)""",
    "an assignment": "less = Neg(rows)  y = ScatterND(x, at, less)",
    "a border": "pads = Concat<axis = 0>(one, zero, two, one)  y = Pad(rows, pads, half)",
}
LEFT_TO_ONNX_RUNTIME = {
    "a mean": "y = ReduceMean(rows, zero)",
    "a softmax over the rows": "y = Softmax<axis = 0>(rows)",
    "the first row": "y = Gather(rows, n0)",
    "the last rows": "y = Slice(rows, back, all)",
    "a sum from the end": "y = CumSum<reverse = 1>(rows, n0)",
    "columns flattened": "columns = Transpose(rows)  y = Reshape(columns, back)",
    "all pairs": "columns = Transpose(rows)  y = MatMul(rows, columns)",
    "any axis squeezed": "y = Squeeze(rows)",
    "a broadcast that may be either way": "few = Slice(rows, zero, one)  y = Add(rows, few)",
    "a tile": "twice = Concat<axis = 0>(two, one)  y = Tile(rows, twice)",
}


def model(steps, folder):
    """Saves the model with its output's type and rank as ONNX Runtime finds them."""
    body = f"<{CONSTANTS}> {{ {START} {steps} }}"
    [result] = by_onnx_runtime(saved(f"m (float[40, 6] x) => (y) {body}", folder), FRAMES[0])
    kind, sides = "float" if result["y"].dtype.kind == "f" else "int64", "ABC"[: result["y"].ndim]
    return saved(f"m (float[40, 6] x) => ({kind}[{', '.join(sides)}] y) {body}", folder)


def boxes(passing, seed):
    random = np.random.default_rng(seed)
    starts, scores = (
        random.integers(1, 8, (40, 2)),
        random.permutation(np.arange(40) - 39.5 + passing) / 128 + 0.5,
    )
    parts = starts, starts + random.integers(6, 12, (40, 2)), scores, random.integers(0, 3, 40) * 20
    return np.column_stack(parts).astype(np.float32)


FRAMES = [boxes(passing, seed) for seed, passing in enumerate((17, 0, 1, 40, 2, 39))]


def check(path, device, tolerance=1e-4, **options):
    ours = finish_in_batches(Graph(**n.onnx(path, n.frames(FRAMES), **options)), device, strict=True)[0]
    for frame, expected in zip(ours, by_onnx_runtime(path, *FRAMES), strict=True):
        same(frame["y"], expected["y"], tolerance)


@on("cpu")
@pytest.mark.parametrize("name", RUNS)
def test_results_have_their_true_rows(name, device, tmp_path):
    check(model(RUNS[name], tmp_path), device, 1e-3)


@pytest.mark.parametrize("name", ["rows through indices", "padded to a fixed number"])
def test_float16_leaves_the_offsets_of_classes_alone(name, device, tmp_path):
    check(model(RUNS[name], tmp_path), device, float16=True)


def test_spare_rows_are_no_overflow(tmp_path):
    steps = "own = Gather<axis = 1>(rows, n4)  above = Sub(own, half)  y = Log(above)"
    check(model(steps, tmp_path), "cpu", float16=True)


@pytest.mark.parametrize("name", LEFT_TO_ONNX_RUNTIME)
def test_a_use_that_could_show_spare_rows_is_refused(name, tmp_path):
    path = model(LEFT_TO_ONNX_RUNTIME[name], tmp_path)
    with pytest.raises(DeviceError, match="on a length that depends on the data"):
        by_aclflow(path, FRAMES[0], device="cpu")
    [ours], _ = by_aclflow(path, FRAMES[0], device="cpu", strict=False)
    same(ours["y"], by_onnx_runtime(path, FRAMES[0])[0]["y"], 1e-4)


def test_onnx_runtime_gives_the_same_streams_without_a_gpu(monkeypatch, tmp_path):
    monkeypatch.setattr(catalog, "resolve", lambda _, real=catalog.resolve: real("cpu"))
    path = model(RUNS["rows through indices"], tmp_path)
    ours, plan = by_aclflow(path, *FRAMES, device="auto", strict=False)
    assert "there is no GPU" in plan
    for frame, expected in zip(ours, by_onnx_runtime(path, *FRAMES), strict=True):
        same(frame["y"], expected["y"])


def test_worker_processes_give_the_true_rows(tmp_path):
    path = model(RUNS["rows through indices"], tmp_path)
    cameras = n.merge({"0": n.frames(FRAMES[:3]), "3": n.frames(FRAMES[3:])})
    frames = finish(Graph(**n.onnx(path, cameras)), strict=True, processes=2)[0]
    frames.sort(key=lambda frame: int(frame.source) + frame.index)
    for frame, expected in zip(frames, by_onnx_runtime(path, *FRAMES), strict=True):
        same(frame["y"], expected["y"])


def test_a_selection_within_each_crop_keeps_the_crops_apart(tmp_path):
    path = saved(
        """m (float[1, 3, 2, 2] x) => (float[1] y) <float level = {99}, int64[1] back = {-1}> {
        flat = Reshape(x, back)  high = Greater(flat, level)  kept = Compress(flat, high)  y = ReduceSum(kept) }""",
        tmp_path,
    )
    found = np.zeros(3, DETECTION)
    found["x"], found["width"], found["height"] = (0, 2, 4), 2, 2
    picture = np.uint8([[100, 100, 0, 0, 200, 50]] * 2)[..., None].repeat(3, 2)
    result = apply(
        lambda *two: n.onnx(path, n.crops(*two, width=2, height=2))[0], picture, found, device="cpu"
    )
    assert result.tolist() == [1200, 0, 1200]


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore")
def test_torchvisions_batched_nms_as_it_is_exported(device, tmp_path):
    torch, operators = pytest.importorskip("torch"), pytest.importorskip("torchvision.ops")

    class Detections(torch.nn.Module):
        def forward(self, x):
            rows = x[x[:, 4] > 0.5]
            return rows[operators.batched_nms(rows[:, :4], rows[:, 4], rows[:, 5], 0.4)[:12]]

    path = tmp_path / "model.onnx"
    torch.onnx.export(Detections(), torch.from_numpy(FRAMES[0]), path, output_names=["y"], dynamo=False)
    for x, frame in zip(FRAMES, by_aclflow(path, *FRAMES, device=device)[0], strict=True):
        same(frame["y"], Detections()(torch.from_numpy(x)).numpy())


def test_later_layers_see_only_the_true_rows(tmp_path):
    rows = n.onnx(model(RUNS["a mask"], tmp_path), n.frames(FRAMES[2:]))[0]
    frames = finish(Graph(total=n.nn.reduce(n.nn.cast(n.nn.greater(rows, -1), "int32"), "sum")), strict=True)[
        0
    ]
    assert [int(np.sum(frame["total"])) for frame in frames] == [6, 240, 12, 234]


@pytest.mark.parametrize("centred", [0, 1])
def test_suppression_of_many_classes_with_ties(centred, device, tmp_path):
    random = np.random.default_rng(centred)
    corners = random.integers(0, 9, (2, 2500, 4)).astype(
        np.float32
    )  # Overlaps of exactly a third are common.
    scores = random.integers(-20, 20, (2, 3, 2500)).astype(np.float32)
    scores[1, 1], scores[0, 2] = -99, np.copysign(0, scores[0, 2])
    settings = np.int64([45]), np.float32([1 / 3]), np.float32([-15])
    path = saved(
        f"""m (float[2, N, 4] b, float[2, 3, N] s, int64[1] most, float[1] overlap, float[1] least) => (int64[K, 3] y)
        {{ y = NonMaxSuppression<center_point_box = {centred}>(b, s, most, overlap, least) }}""",
        tmp_path,
    )
    result = apply(lambda *two: n.onnx(path, *two, *settings)[0], corners, scores, device=device)
    same(result, by_operator("NonMaxSuppression", corners, scores, *settings, center_point_box=centred)[0])


@pytest.mark.heavy
def test_suppression_after_matrix_units(tmp_path):
    """The convolution copies its input, which float16 holds exactly, so the boxes must be ONNX Runtime's."""
    text = f"""m (float[40, 6] given, float[6, 6, 1, 1] w) => (float[K, 6] y)
    <{CONSTANTS}, int64[4] s = {{1, 6, 5, 8}}> {{
        planes = Transpose(given)  image = Reshape(planes, s)  copy = Conv(image, w)
        lines = Flatten<axis = 2>(copy)  x = Transpose(lines)  {START} {RUNS["rows through indices"]} }}"""
    path, weights = saved(text, tmp_path), np.eye(6, dtype=np.float32)[..., None, None]
    graph = Graph(**n.onnx(path, n.frames(FRAMES), weights, float16=True))
    frames, _, plan = finish_in_batches(graph, twin("cl", matrix_units=True), strict=True)
    assert "matrix" in plan.replace("matrix_cl", "")
    expected = by_onnx_runtime(model(RUNS["rows through indices"], tmp_path), *FRAMES)
    for frame, theirs in zip(frames, expected, strict=True):
        same(frame["y"], theirs["y"])
