"""Tiny graphs that between them reach every kernel, and the means to run one and to see what it reached."""

import re
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

import aclflow
from aclflow import COORDINATES, DETECTION, KEYPOINT, Graph
from aclflow import nodes as n
from aclflow.compiler.choices import Chooser
from aclflow.compiler.dialect import kernel_source
from aclflow.compiler.network.program import Net
from aclflow.compiler.render import step as rendering
from aclflow.devices.tuning.search import every_way
from aclflow.devices.tuning.tuner import Tuner
from aclflow.graph.spec import plain_spec
from aclflow.nodes import build, nn
from aclflow.nodes.detection import detector

random = np.random.default_rng(0)


class Case(NamedTuple):
    """`tolerance` is how far a device may be from NumPy, beyond a thousandth for floats."""

    build: Callable
    inputs: tuple
    format: str | None = None
    tolerance: float = 0


def case(build, *inputs, **options):
    return Case(build, inputs, **options)


def pixels(*shape, dtype=np.uint8):
    return random.integers(0, 256, shape).astype(dtype)


def floats(*shape):
    return random.normal(size=shape).astype(np.float32)


def records(dtype, count, **fields):
    made = np.zeros(count, dtype)
    made["x"], made["y"] = random.uniform(2, 22, (2, count))
    for name, value in fields.items():
        made[name] = value
    return made


def yolo_head(extra):
    """Boxes within 24 pixels, the scores of two classes, and `extra` more values."""
    return random.random((1, 6 + extra, 21), np.float32) * np.float32([20] * 4 + [1] * (2 + extra))[:, None]


def segmented(picture, output, prototypes):
    geometry = n.letterbox(picture, width=24, height=24)[1]
    boxes, masks = n.instance_masks(output, prototypes, geometry=geometry, layout="yolov8", capacity=5)
    return n.draw_masks(picture, masks, boxes)


def posed(picture, output):
    points = n.keypoints(output, kpt_shape=(2, 3), layout="yolov8", capacity=5)[1]
    return points, n.draw_skeleton(picture, points, limbs=[(0, 1)])


def filtered(picture, boxes):
    inside = [(0, 0.1), (1, 0), (0.8, 0.5), (1, 1), (0, 1)]
    outside = [[(0, 0), (0.3, 0), (0, 0.9)], [(0.5, 0.5), (0.7, 0.5), (0.6, 0.9)]]
    places = {"inside": inside, "outside": outside, "frame": picture}
    return n.add(picture, 1), n.filter_boxes(boxes, [0, 1], min_score=0.1, min_area=4, **places)


def tiled(picture, output):
    tensor, geometry = n.tiles(picture, width=24, height=24)
    return tensor, n.detections(output, geometry=geometry, layout="yolov8", capacity=8)


def upright(output):
    """What `n.detections` builds for a model whose metadata says that its boxes are rotated."""
    settings = {
        "geometry": None,
        "layout": "yolov8",
        "checks_ranges": False,
        "threshold": 0.5,
        "max_overlap": 0.45,
    }
    return detector.detections(output, extra=1, rotated=True, **settings)


def shifted(found):
    moved = found.copy()
    moved["x"] += 2
    return moved


GRAY, RGB, SMALL, REAL = pixels(21, 67), pixels(13, 37, 3), pixels(5, 37), floats(21, 67)
LARGE, EVEN, WIDE = pixels(67, 131), pixels(32, 64), pixels(21, 67, dtype=np.uint16) * 200
MASK = np.uint8(255) * (random.random(GRAY.shape) < 0.45)
WAVES = (128 + 60 * np.sin(np.arange(20) / 2.5) + 60 * np.sin(np.arange(18)[:, None] / 3.1)).astype(np.uint8)
BOXES = records(DETECTION, 9, width=11, height=8, score=random.random(9), idx_class=np.arange(9) % 2)
POINTS = records(KEYPOINT, 6, tracking_status=1)
TENSOR, FILTERS = floats(1, 5, 9, 11), floats(7, 5, 3, 3)
CORNERS = np.cumsum(random.uniform(1, 5, (1, 20, 2, 2)), axis=2).reshape(1, 20, 4).astype(np.float32)
SCORES, PRIORS = random.random((1, 20, 3), np.float32), random.uniform(0.2, 0.6, (20, 4)).astype(np.float32)
HOG = n.HogModel(floats(37), window=(16, 16))
TURN = [[0.9, 0.2, 1.5], [-0.2, 0.9, 3.25]]


def edges(s):
    return n.threshold(n.magnitude(*n.sobel(n.gaussian(s, size=3)), norm="l1"), 90)


@build.node
def enlarged(s, down, across, shape):
    """Repeats each pixel of a mask into a cell of `down` by `across` pixels, and cuts the result to `shape`."""

    def define(mask):
        return build.computed(
            plain_spec(shape, np.uint8), [mask.channels[0].at(build.Y // down, build.X // across)]
        )

    return build.compute(define, build.gray(s), gives=build.array_of(np.uint8), device=None)


def convolution(method, filters=FILTERS, **window):
    return lambda s: nn.relu(nn.convolution(s, filters, filters[:, 0, 0, 0], method=method, **window))


# Generated kernels. On a GPU those of `EVEN` sizes are blocks, and the others tiles.
GENERATED = {
    "edges": case(edges, GRAY),
    "edges in blocks": case(edges, EVEN),
    "narrow": case(edges, pixels(9, 3)),
    "colour": case(lambda s: n.box(s, border="constant", value=9), RGB),
    "colour in blocks": case(n.box, pixels(16, 32, 3)),
    "two outputs in blocks": case(lambda s: n.sobel(s, border="replicate"), EVEN),
    "video": case(lambda s: n.convert(s, "rgb"), pixels(15, 38), format="nv12"),
    "video in blocks": case(lambda s: n.convert(s, "rgb"), pixels(48, 64), format="nv12"),
    "to video": case(lambda s: n.convert(s, "i420"), pixels(12, 38, 3)),
    "packed video": case(lambda s: n.convert(s, "bgr"), pixels(5, 38, 2), format="yuyv"),
    "bayer": case(lambda s: n.convert(s, "rgb"), pixels(10, 38), format="bayer_rggb"),
    "prepare": case(
        lambda s: n.to_tensor(n.resize(n.convert(s, "rgb"), width=19, height=7)),
        pixels(18, 70),
        format="nv12",
    ),
    "letterbox": case(lambda s: n.letterbox(s, width=24, height=24), RGB),
    "shrink": case(lambda s: n.resize(s, width=20, height=9, method="area"), GRAY, tolerance=1),
    "enlarge": case(lambda s: n.resize(s, width=53, height=7, method="nearest"), SMALL.astype(np.int16)),
    "warp": case(lambda s: n.warp_affine(s, TURN), RGB, tolerance=1),
    "crop and flip": case(lambda s: n.flip(n.crop(s, x=3, y=2, width=35, height=7)), GRAY),
    "pyramid": case(lambda s: n.laplacian_pyramid(s, 2), GRAY),
    "small median": case(lambda s: n.median(s, 3), SMALL),
    "floats": case(lambda s: n.phase(*n.sobel(n.gaussian(s))), REAL),
    "halves": case(lambda s: n.cast(n.magnitude(s, s), "float16"), REAL),
    "lookup": case(lambda s: n.lookup(s, np.arange(256, dtype=np.uint8)[::-1]), SMALL),
    "state": case(lambda s: [n.running_average(s), n.absdiff(s, n.previous(s))], SMALL, tolerance=1),
    "sums": case(lambda s: [n.accumulate(s), n.running_average(s, 1e-4)], SMALL),
}
VISION = {
    "histogram": case(n.histogram, LARGE),
    "histogram, masked": case(lambda s, mask: n.histogram(s, 10, mask=mask), GRAY, MASK),
    "histogram, wide": case(lambda s: n.histogram(s, 5000), WIDE),
    "equalize": case(n.equalize, SMALL),
    "otsu": case(n.otsu_level, np.uint8([[10, 20, 30] * 5])),
    "clahe": case(lambda s: n.clahe(s, tiles=2), GRAY, tolerance=1),
    "count_nonzero": case(n.count_nonzero, LARGE // 200),
    "count_nonzero, masked": case(lambda s, mask: n.count_nonzero(s, mask=mask), GRAY // 200, MASK),
    "mean_stddev": case(n.mean_stddev, RGB),
    "mean_stddev, floats": case(n.mean_stddev, LARGE.astype(np.float32)),
    "min_max": case(n.min_max, REAL),
    "min_max_locations": case(lambda s: n.min_max_locations(s, capacity=20), LARGE),
    "min_max_locations, masked": case(lambda s, mask: n.min_max_locations(s, mask=mask), REAL, MASK),
    "integral": case(n.integral, GRAY),
    "integral, int64": case(lambda s: n.integral(s, dtype="int64"), SMALL),
    "integral, colour": case(n.integral, RGB.astype(np.float32)),
    "blobs": case(lambda s: n.blobs(s, min_area=2, capacity=6), MASK),
    "blobs of cells": case(lambda s: n.blobs(enlarged(s, 3, 2, (19, 133)), min_area=7, capacity=6), MASK[:7]),
    "canny": case(lambda s: n.canny(s, 300, 900), pixels(37, 41)),
    "fast_corners": case(lambda s: n.fast_corners(s, capacity=10), GRAY),
    "harris_corners": case(lambda s: n.harris_corners(s, min_distance=6, capacity=64), GRAY),
    "optical_flow": case(
        lambda a, b: n.optical_flow(a, b, n.harris_corners(a, capacity=2), window=7, levels=2, iterations=3),
        *(WAVES, np.roll(WAVES, 1, 1)),
        tolerance=0.05,
    ),
    "estimate_motion": case(n.estimate_motion, POINTS, shifted(POINTS), tolerance=0.01),
    # The sum doubles on the second frame, so that there are changed regions to judge.
    "foreground": case(
        lambda s: n.foreground(n.cast(n.accumulate(s), "uint8")), np.pad(SMALL // 2, ((9, 2), (2, 14)))
    ),
    "foreground, with options": case(
        lambda s: n.foreground(
            n.cast(n.accumulate(s), "uint8"), ignore=[(0, 0), (9, 0), (0, 12)], shadows=False
        ),
        np.pad(SMALL // 2, ((9, 2), (2, 14))),
    ),
    "track": case(lambda boxes: n.track(boxes, capacity=16), BOXES),
    "filter_boxes": case(filtered, GRAY, BOXES),
    "hog_detect": case(
        lambda s: n.hog_detect(s, HOG, threshold=-9, scale_step=1.4, capacity=8),
        pixels(26, 42),
        tolerance=0.01,
    ),
    "large median": case(lambda s: n.median(s, 13), pixels(3, 9)),
    "round median": case(lambda s: n.median(s, 17, footprint="disk"), pixels(3, 9)),
    "float16 median": case(lambda s: n.median(s, 13), REAL[:2, :5].astype(np.float16)),
    "wide median": case(lambda s: n.median(s, 13), WIDE[:2, :5]),
    "large convolve": case(partial(n.convolve, weights=floats(17, 17) / 17), REAL[:6, :19]),
    "transpose": case(n.transpose, GRAY),
    "rotate colour": case(lambda s: n.rotate(s, 90), RGB),
    "transpose floats": case(n.transpose, floats(6, 9, 3)),
    "fill_border": case(lambda s: n.fill_border(s, 3, border="constant", value=7), RGB),
    "fill_border, reflected": case(lambda s: n.fill_border(s, 6), SMALL),
    "draw_boxes": case(n.draw_boxes, RGB, BOXES),
    "draw_boxes, labelled": case(
        lambda s, boxes: n.draw_boxes(s, boxes, labels=["a", "bc"], scores=True, text_scale=1),
        GRAY,
        BOXES[:3],
    ),
    "draw_polygon and draw_text": case(
        lambda s: n.draw_text(n.draw_polygon(s, [(-3, 2), (40, 4), (20, 6), (22, 15)]), "a\nbc", size=6), RGB
    ),
    "blur_boxes": case(n.blur_boxes, RGB, BOXES[:4], tolerance=1),
    "tiles": case(tiled, SMALL, np.concatenate([yolo_head(0)] * 2), tolerance=0.01),
    "draw_points": case(n.draw_points, RGB, records(COORDINATES, 4)),
    "draw_tracks": case(n.draw_tracks, RGB, POINTS, shifted(POINTS)),
    "crops": case(lambda s, boxes: n.crops(s, boxes, width=5, height=6), RGB, BOXES[:3], tolerance=0.01),
    "detections": case(
        n.detections, random.random((1, 7, 24), np.float32) * np.float32([9] * 4 + [1] * 3)[:, None]
    ),
    "antialias": case(lambda s: n.letterbox(s, width=10, height=6, antialias=True)[0], RGB, tolerance=1),
    "detections, of DETR": case(
        partial(n.detections, layout="detr", threshold=0.3),
        floats(1, 9, 4),
        random.random((1, 9, 4), np.float32),
    ),
    "instance_masks": case(segmented, RGB, yolo_head(3), floats(1, 3, 6, 6)),
    "keypoints": case(posed, RGB, yolo_head(6)),
    "detections, of rotated boxes": case(upright, yolo_head(1), tolerance=0.01),
    "rotated_boxes": case(partial(n.rotated_boxes, layout="yolov8"), yolo_head(1), tolerance=0.01),
    "detections, with priors": case(
        lambda *two: n.detections(*two, layout="ssd", priors=PRIORS), SCORES, floats(1, 20, 4)
    ),
}
NETWORKS = {
    "direct convolution": case(convolution("direct", padding=1), TENSOR),
    "small convolution": case(convolution("direct", stride=2), TENSOR[..., :5, :5]),
    "depthwise convolution": case(convolution("direct", floats(3, 1, 3, 3), groups=3), floats(1, 3, 23, 23)),
    "gemm convolution": case(convolution("gemm", padding=1), TENSOR),
    "pointwise convolution": case(convolution("gemm", floats(7, 5, 1, 1)), TENSOR),
    "winograd convolution": case(convolution("winograd"), TENSOR[..., :7, :7]),
    "transposed convolution": case(
        lambda s, w: [nn.transposed_convolution(s, w, stride=2, method=way) for way in ("direct", "gemm")],
        *(TENSOR[..., :3, :4], floats(5, 2, 3, 3)),
    ),
    "fft": case(lambda s: nn.irfft(nn.complex_multiply(nn.fft(s), s), length=17), floats(2, 24, 2)),
    "lstm": case(
        partial(
            nn.lstm,
            weights=floats(2, 36, 2),
            recurrent_weights=floats(2, 36, 9),
            direction="bidirectional",
            lengths=[3, 0, 2],
        ),
        floats(3, 3, 2),
    ),
    "gru": case(
        partial(nn.gru, weights=floats(9, 2), recurrent_weights=floats(9, 3), linear_before_reset=False),
        floats(2, 1, 2),
    ),
    "quantized lstm": case(
        partial(
            nn.quantized_lstm,
            weights=pixels(12, 2),
            recurrent_weights=pixels(12, 3),
            scale=0.01,
            zero_point=128,
        ),
        pixels(2, 1, 2),
    ),
    "requantize": case(lambda s: nn.requantize(s, [0.01, 0.3, 2], 9), pixels(4, 3, dtype=np.int32) - 40),
    "quantized convolution": case(
        partial(nn.quantized_convolution, weights=pixels(4, 3, 3, 3), scales=(0.1, 0.01, 9)),
        pixels(1, 3, 5, 7),
        tolerance=1,
    ),
    "matmul": case(nn.matmul, floats(2, 9, 21), floats(21, 18)),
    "fully_connected": case(partial(nn.fully_connected, weights=floats(5, 40)), floats(1, 40)),
    "pools": case(lambda s: [nn.max_pool(s, 3, stride=2, padding=1), nn.average_pool(s, 2)], TENSOR),
    "reductions": case(
        lambda s: [nn.global_average_pool(s), nn.argmax(s, axis=1), nn.reduce(s, "max")], TENSOR
    ),
    "norms": case(
        lambda s: [nn.softmax(s, axis=1), nn.layer_norm(s), nn.local_response_norm(s, 3)], TENSOR[:, :, :3]
    ),
    "formulas": case(lambda s: nn.cast(nn.gelu(nn.multiply(s, nn.sigmoid(s))), "float16"), TENSOR),
    "quantize": case(lambda s: nn.quantize(s, 0.03, 100), TENSOR, tolerance=1),
    "shapes": case(
        lambda s: nn.concatenate([nn.pad(nn.permute(s, (0, 1, 3, 2)), [(0, 0)] * 3 + [(1, 1)])] * 2), TENSOR
    ),
    "concatenate": case(lambda *two: nn.concatenate(two, axis=-1), TENSOR, TENSOR[..., :3]),
    "copy": case(lambda s: nn.reshape(s, (5, 99)), TENSOR),
    "to int64": case(lambda s: [whole := nn.cast(s, "int64"), nn.reshape(whole, (5, 99))], TENSOR * 1e10),
    "gather": case(lambda s: nn.gather(s, np.array([4, 0, 2]), axis=1), TENSOR),
    "upsample": case(lambda s: [nn.upsample(s, 2), nn.upsample(s, 2, mode="linear")], TENSOR[:, :2, :4]),
    "top_k": case(lambda s: nn.top_k(s, 3), TENSOR[:, :2]),
    "nms": case(lambda boxes, scores: nn.nms(boxes, scores, capacity=6), CORNERS, SCORES[..., 0]),
    "detection_post_process": case(
        lambda *two: nn.detection_post_process(*two, PRIORS, capacity=5), SCORES, floats(1, 20, 4)
    ),
    "roi_align": case(lambda s, boxes: nn.roi_align(s, boxes, width=2, height=3), TENSOR, CORNERS[:, :3]),
    "roi_pool": case(lambda s, boxes: nn.roi_pool(s, boxes, width=2, height=3), TENSOR, CORNERS[:, :3]),
    "gather_nd": case(lambda s, at: nn.gather_nd(s, at), TENSOR[0], np.int32([[4, -1], [9, 2], [0, 0]])),
    "scatter": case(
        lambda s, at, new: [nn.scatter(s, at, new, reduction=each) for each in ("replace", "sum")],
        *(floats(3), np.int32(pixels(600) > 9) * 2 - np.int32(pixels(600) > 250) * 7, floats(600)),
    ),
    "cumsum": case(lambda s: nn.cumsum(s, axis=0, reverse=True), floats(131, 2)),
    "box_nms_limit": case(
        lambda *two: [
            each for way in ("hard", "gaussian") for each in nn.box_nms_limit(*two, method=way, capacity=6)
        ],
        *(CORNERS, SCORES),
    ),
    "grid_sample": case(
        lambda *two: [nn.grid_sample(*two), nn.grid_sample(*two, mode="cubic", padding="reflection")],
        *(TENSOR, floats(1, 3, 4, 2)),
    ),
}
CASES = GENERATED | VISION | NETWORKS
TUNED = ("edges in blocks", "depthwise convolution", "gemm convolution", "gru")
# Thresholds of size that tiny inputs would not pass, and would then be one strip or band, and never blocks.
_LOWERED = {
    "aclflow.compiler.render.blocks._FEWEST_PIXELS": 512,
    "aclflow.compiler.render.blocks._LOOKUP_SIZE": 256,
    "aclflow.compiler.render.strips.schedule._MIN_STRIP_PIXELS": 64,
    "aclflow.nodes.measures.blobs._LEAST_STRIP_WORDS": 24,
    "aclflow.nodes.measures.integral._LEAST_STRIP": 64,
    "aclflow.nodes.filters._hysteresis._LEAST_STRIP": 8,
    "aclflow.nodes.geometry._moving._STRIP": 16,
    "aclflow.nodes.drawing._canvas._MAX_GROUPS": 4,
    "aclflow.nodes.measures.min_max._MOST_SHORT": 4096,
    "aclflow.layers.convolution_methods._WORTH_TIMING": 1e9,
}


@contextmanager
def as_if_large():
    with ExitStack() as stack:
        for name, value in _LOWERED.items():
            stack.enter_context(mock.patch(name, value))
        yield


def outcome(case, device, **options):
    """The results and the plan. State is met on a second frame."""
    inputs = {f"in{number}": each for number, each in enumerate(case.inputs)}
    built = case.build(*(n.input(name, case.format) for name in inputs))
    streams = built if isinstance(built, tuple | list) else [built]
    with Graph(**{f"out{k}": each for k, each in enumerate(streams)}).run(device, depth=1, **options) as run:
        frame = run.submit(**inputs)
        if any(case is CASES[name] for name in ("state", "track", "foreground", "foreground, with options")):
            frame = run.submit(**inputs)
        return list(frame.values()), run.explain()


def check(case, device, **options):
    """Fails unless `device` gives what NumPy does. It returns the plan."""
    results, plan = outcome(case, device, **options)
    for ours, theirs in zip(results, outcome(case, "cpu")[0], strict=True):
        ours, theirs = (np.array(np.asarray(each).tolist()) for each in (ours, theirs))
        slack = 1e-3 * (theirs.dtype.kind == "f")
        np.testing.assert_allclose(ours, theirs, rtol=slack, atol=case.tolerance + slack)
    return plan


def other_ways(case, device):
    """The steps that tuning could choose. Each option of each knob is in at least one."""
    with mock.patch.object(Tuner, "search", return_value=False) as search:
        outcome(case, device)
    for tunable in (each for call in search.call_args_list for each in call.args[1]):
        seen = set()
        for chooser, step in every_way(tunable):
            if not seen.issuperset(chooser.choice.items()):
                seen.update(chooser.choice.items())
                yield step


def _blocked_layers(x):
    first, second = (
        np.linspace(-0.3, 0.3, 16 * k * 9, dtype=np.float16).reshape(16, k, 3, 3) for k in (5, 32)
    )
    x = nn.convolution(x, first, stride=2, padding=1)
    small = nn.max_pool(x, 2)
    return nn.convolution(nn.concatenate([x, nn.upsample(small, 2)]), second[:7], padding=1), small


MATRIX_CASES = {
    "blocked layers": case(_blocked_layers, floats(1, 5, 8, 4).astype(np.float16), tolerance=0.02),
    "float16 matmul": case(
        nn.matmul, *(floats(2, *s).astype(np.float16) for s in ((5, 19), (19, 7))), tolerance=0.01
    ),
    "8-bit products": case(
        lambda s: nn.quantized_convolution(
            s, np.int8(FILTERS * 30), scales=(1, 1, 256), zero_points=(9, 0, 99), padding=1
        ),
        pixels(1, 5, 4, 5),
    ),
}


def batched_steps(target):
    """A network for three frames at once, which are gathered first and scattered last."""
    source = n.input("frames")
    result = convolution("gemm")(source)
    nodes = Graph(result=result)._checked.nodes[1:]
    net = Net(nodes, {source._port: plain_spec((1, 5, 4, 5), np.float32)}, [result._port])
    return net.lower(target, 3, lambda ways: ways.make(Chooser())).steps


def _kernel_files():
    names = [path.name.removesuffix(".kernel") for path in files("aclflow.kernels").iterdir()]
    return {name: kernel_source(name) for name in names if "." not in name and not name.startswith("_")}


def programs_that_exist():
    """The kernels that Python writes, and each function in kernels/ that takes nothing and has no caller.

    `merge_chunks` and `keep_strongest` have one, and are launched too.
    """
    texts = _kernel_files()
    code = "".join(path.read_text() for path in Path(aclflow.__file__).parent.rglob("*.py"))
    written = {"strips", "tiles", "blocks", *re.findall(r'"void (\w+)\(\) \{', code)} - {"fused", "main"}
    return written | {
        f"{name}.{entry}"
        for name, text in texts.items()
        for entry in re.findall(r"^void (\w+)\(\) \{", text, re.MULTILINE)
        if not any(f"{entry}();" in other for other in texts.values())
        or entry in ("merge_chunks", "keep_strongest")
    }


@contextmanager
def naming_programs():
    """Gives a mapping that fills with the source of each program, and its entry point or its schedule."""
    names, texts = {}, _kernel_files()

    def translate(language, source, entry, *rest, real=rendering.translate):
        made = real(language, source, entry, *rest)
        files = [
            name for name, text in texts.items() if f"\nvoid {entry}() {{" in f"\n{text}" and text in source
        ]
        schedule = (
            "strips" if "make_strip" in source else "tiles" if "int top = group_y" in source else "blocks"
        )
        names[made[0]] = f"{files[0]}.{entry}" if files else schedule if entry == "fused" else entry
        return made

    with mock.patch.object(rendering, "translate", translate):
        yield names


def within_least_shared_memory(shader):
    """`shader`, made not to compile if it has more than 16 KiB."""
    arrays = re.findall(r"^shared (\w+) (\w+)\[", shader, re.MULTILINE)
    total = "".join(f" + {16 if kind == 'QUAD' else 4} * {name}.length()" for kind, name in arrays)
    return f"{shader}\nint shared_memory_fits[0{total} <= 16384 ? 1 : -1];\n"


ONLY_ON_CPUS = {
    *("blob_strips.box_regions", "blob_strips.label_strips"),
    *("strips", "convolve.sum_rows_together", "hysteresis.flood_seams", "hysteresis.flood_strips"),
    *("integral.scan_bands", "integral.sum_bands", "median.slide_columns", "min_max.merge_and_list"),
    *(
        "moving.border_strips",
        "moving.transpose_strips",
        "nn_gemm.multiply_strips",
        "nn_window.convolve_rows",
        "nn_recurrence.recur_units",
    ),
}
ONLY_WITH_MATRIX_UNITS = {
    "nn_matrix.multiply_blocks",
    *(f"nn_blocks.{name}" for name in ("to_blocks", "from_blocks", "to_fragments", "max_pool_blocks")),
}
ONLY_ON_GPUS = {
    *("blobs.bound_runs", "blobs.finish_boxes", "blobs.measure_areas", "blobs.pack_rows", "runs.merge_runs"),
    *("tiles", "blocks", "convolve.sum_windows", "hysteresis.keep_marked", "hysteresis.mark_regions"),
    *("hysteresis.split_words", "integral.scan_columns", "integral.scan_rows", "integral.sum_band_columns"),
    *("min_max.count_hits", "min_max.list_hits", "moving.move_words", "nn_gemm.multiply_tiles"),
    *("nn_window.convolve_runs", "nn_recurrence.recur_lanes"),
}
