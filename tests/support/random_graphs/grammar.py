"""The notation for operators: each is the text of a call.

`<a|b>` is one of its alternatives. `{name}` is one of `PHRASES`, or an earlier value that suits `OPERANDS`.
A call that its operands do not allow is left out, so the operands need only be likely to suit.
"""

from typing import NamedTuple

import numpy as np

from aclflow import COORDINATES, DETECTION, KEYPOINT


class Rounded(NamedTuple):
    """A call whose floats each device may round in its own way, by `share` of the largest or of 1.

    Integers that it gives may differ by 1, except in records. An angle is compared round a circle of `period`.
    """

    text: str
    share: float = 1e-5
    period: float | None = None


def _is_plain(spec):
    return spec.is_image and not spec.records and spec.family in ("gray", "rgb")


def _is_gray(spec):
    return spec.family == "gray"


# The mean keeps the largest value, and so the tolerance, from being small beside the picture's contrast.
CROPS = Rounded(
    "n.crops({bytes}, {boxes}, width=<1|8|33>, height=<1|5|8>, mean=-255, std=<64|P(255, 100)>, value={level}, "
    "format=<'rgb'|'gray'>)",
    3e-4,
)
MOTION = Rounded("n.estimate_motion(*matches(<v0|n.every(v0, 2)>), tolerance=<2|P(1, 3)>)", 1e-4)

# What suits each operand, given its description and the first operand's; and how to make one if nothing does.
OPERANDS = {
    "any": (lambda s, _: True, None),
    "picture": (lambda s, _: s.format is not None, None),
    "image": (lambda s, _: _is_plain(s), "n.convert({picture}, <'gray'|'rgb'>)"),
    "gray": (lambda s, _: _is_gray(s), "n.convert({picture}, 'gray')"),
    "rgb": (lambda s, _: s.format in ("rgb", "bgr"), "n.convert({picture}, 'rgb')"),
    "bytes": (lambda s, _: _is_plain(s) and s.dtype == np.uint8, "n.cast({image}, 'uint8')"),
    "gray8": (lambda s, _: _is_gray(s) and s.dtype == np.uint8, "n.cast({gray}, 'uint8')"),
    "whole": (lambda s, _: _is_plain(s) and s.dtype.kind in "iu", "n.cast({image}, <'uint8'|'int16'>)"),
    "real": (lambda s, _: _is_plain(s) and s.dtype == np.float32, "n.cast({image}, 'float32')"),
    "signed": (lambda s, _: _is_plain(s) and s.dtype.name in ("int16", "int32"), "n.sobel({bytes})"),
    "short": (lambda s, _: _is_plain(s) and s.dtype == np.int16, "n.sobel({bytes})"),
    "number": (lambda s, _: s.shape == (), "n.count_nonzero({image})"),
    "points": (lambda s, _: s.dtype in (KEYPOINT, COORDINATES), "n.fast_corners({gray8}, capacity=40)"),
    "boxes": (lambda s, _: s.dtype == DETECTION, "n.blobs({mask}, capacity=20)"),
    "mask": (lambda s, _: False, "n.threshold({gray}, <100|200>)"),
    "records": (lambda s, _: s.records, "n.blobs({mask})"),
    "tensor": (lambda s, _: len(s.shape) == 4 and s.dtype == np.float32, "n.to_tensor({image}, 128, 64)"),
    "quantized": (
        lambda s, _: len(s.shape) == 4 and s.dtype.name in ("uint8", "int8"),
        "nn.quantize({tensor}, 0.25, 3, dtype=<'uint8'|'int8'>)",
    ),
    "rows": (lambda s, _: len(s.shape) == 4, CROPS),
    "motion": (lambda s, _: False, MOTION),
    "alike": (lambda s, first: s.shape == first.shape and s.format == first.format, None),
    "same": (lambda s, first: s == first, None),
    "stencil": (lambda s, first: _is_gray(s) and s.shape == first.shape[:2], None),
}

PHRASES = {
    "border": "<border='reflect'|border='replicate'|border='constant'|border='constant', value={level}>",
    "level": "<0|1|77|128|255|P(30, 200)>",
    "type": "<'uint8'|'uint8'|'int8'|'uint16'|'int16'|'int32'|'uint32'|'float16'|'float32'|'float32'|'float64'>",
    "other": "<{alike}|{alike}|{alike}|{level}|-3|2.5|{number}>",
    "overflow": "overflow=<'saturate'|'saturate'|'wrap'>",
    "side": "<1|2|3|4|7|8|15|16|17|31|32|33|48|64|65|100|129>",
    "size": "width={side}, height={side}",
    "format": "<'gray'|'rgb'|'bgr'|'rgba'|'bgra'|'nv12'|'nv21'|'i420'|'i422'|'i444'|'yuv444'|'yuyv'|'uyvy'"
    "|'p010'|'bayer_rggb'|'bayer_gbrg'>",
    "window": "<3|3|5>, footprint=<'box'|'box'|'cross'|'disk'>",
    "method": "method=<'bilinear'|'nearest'>",
    "masked": "mask=<None|None|{stencil}>",
    "capacity": "capacity=<1|5|64|1000>",
    "axis": "axis=<1|2|3|-1>",
    "pooling": "<2|3>, stride=<1|2>, padding=<0|1>, ceil=<False|True>",
    "pixel": "<p|q|p|q|p[0, 1]|q[-1, 0]|p[1, -2]>",
    "constant": "<1|2|3|7|-1|-128|127|255|256|-3000|32767|65535|2**31 - 1>",
    "leaf": "<{pixel}|{pixel}|{constant}>",
    "sign": "<+|+|-|-|*|*|&|^|//|%>",
    "term": "<({pixel} {sign} {leaf})|({leaf} {sign} {pixel})|<lshift|rshift>({pixel}, <1|4|8|15|16|q>)|~{pixel}"
    "|<np.minimum|np.maximum|or_>({pixel}, {leaf})|-{pixel}|lt({pixel}, {leaf})|{pixel}>",
    "formula": "<({term} {sign} {term})|({term} {sign} {constant})|rshift({term} * {term}, <1|8|16>)"
    "|abs({term} - {term})|np.where(<lt|eq>({term}, {term}), {term}, {leaf})|np.clip({term}, -5, 255)>",
    "period": "<2|3|P(1, 2)>",
    "gradient": "<{signed}|{real}>, {same}",
    # Square roots could break a tie between colours, or between a pixel and a constant border, either way.
    "slopes": "<{gray8}, border=<'reflect'|'replicate'>|{bytes}, gamma=False, {border}>",
    "blocks": "block=<8|16>, cell=<4|8>, bins=<9|4>, signed=<False|True>, norm=<'l2hys'|'l2'|'l1'>",
    "tame": "nn.clip({tensor}, -4, 4)",
    "positive": "nn.clip({tensor}, 0.5, 4)",
    "channel": "nn.reduce({tame}, 'max', axis=1, keepdims=True)",
    "squares": "nn.resize({tensor}, (<2|6|16>, <2|4|34>), mode='nearest')",
    "truth": "nn.<equal|not_equal|less|less_equal|greater|greater_equal>({tensor}, <0|{same}>)",
    # Multiples of 1/256 have exact areas and tie often. No rounded box is likely to overlap by just `apart`.
    "scores": "nn.reshape(n.to_tensor(n.resize({gray8}, width=15, height=8), 0, 256), (1, 40, 3))",
    "corners": "nn.reshape(n.to_tensor(n.resize({gray8}, width=20, height=8), 0, 256), (1, 40, 4))",
    "yolo": "n.cast({gray8}, 'float32', scale=1 / 16), layout=<'yolov5'|'yolov8'>, threshold=<0.5|P(12, 3)>",
    "head": "nn.reshape(n.to_tensor(n.resize({gray8}, width=20, height=12), 0, 16), (1, 12, 20))",
    "sequence": "nn.reshape(n.to_tensor(n.resize({gray8}, width=8, height=5), 128, 128), (5, 2, 4))",
    "grid": "nn.resize({tensor}, (6, 8), mode='nearest')",
    "outside": "<'zeros'|'border'|'reflection'>",
    "polygon": "<[(1, 1), (30, 4), (9, 9), (4, 30)]|[(-5, 0), (90, 7), (20, 50)]>",
    "apart": "max_overlap=0.4567",
}
