"""What random graphs are made of: each operator as the text of a call.

`<a|b>` is one of its alternatives. `{name}` is one of `PHRASES`, or an earlier value that suits `OPERANDS`.
A call that its operands do not allow is left out, so the operands need only be likely to suit.
"""

from typing import NamedTuple

import numpy as np

from aclflow import COORDINATES, DETECTION, KEYPOINT


class Rounded(NamedTuple):
    """A call whose floats each device may round in its own way, by `share` of the largest or of 1.

    Integers that it gives may differ by 1.
    """

    text: str
    share: float = 1e-5


def _is_plain(spec):
    return spec.is_image and not spec.records and spec.family in ("gray", "rgb")


def _is_gray(spec):
    return spec.family == "gray"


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
    "number": (lambda s, _: s.shape == (), "n.count_nonzero({image})"),
    "points": (lambda s, _: s.dtype in (KEYPOINT, COORDINATES), "n.fast_corners({gray8}, capacity=40)"),
    "boxes": (lambda s, _: s.dtype == DETECTION, "n.blobs({mask}, capacity=20)"),
    "mask": (lambda s, _: False, "n.threshold({gray}, <100|200>)"),
    "records": (lambda s, _: s.records, "n.blobs({mask})"),
    "tensor": (lambda s, _: len(s.shape) == 4 and s.dtype == np.float32, "n.to_tensor({image}, 128, 64)"),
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
    "window": "<3|3|5>, mask=<'box'|'box'|'cross'|'disk'>",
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
}

POINT = [
    "n.add({image}, {other}, {overflow})",
    "n.subtract({image}, {other}, {overflow})",
    "n.absdiff({image}, {other})",
    "n.multiply({image}, {other}, scale=<1|1|0.25|1 / 255>, {overflow})",
    "n.add_weighted({image}, {alike}, alpha=<0.5|0.3|P(0.25, 1.5)>, offset=<0|-7>)",
    "n.bitwise_<and|or|xor>({whole}, <{alike}|{stencil}|{level}>)",
    "n.bitwise_not({whole})",
    "n.cast({image}, {type})",
    "n.cast({image}, {type}, scale=<0.5|3|P(1, -2)>, offset=<0|0.5|-100>)",
    "n.cast({whole}, {type}, shift=<0|-2|3|9>, {overflow})",
    "n.threshold(<{image}|{image}|{tensor}|{number}>, <{level}|99.5|-1|{number}>)",
    "n.in_range({image}, <20|P(0, 90)>, <180|200.5>)",
    "n.lookup({whole}, table(<256|100|(256, 3)>, <'uint8'|'int16'|'float32'>))",
    "n.magnitude({signed}, {same}, 'l1')",
    "n.magnitude({signed}, {same})",
    Rounded("n.magnitude({real}, {same})"),
    "n.<add|subtract|multiply>(<{tensor}|{picture}>, <{same}|2>)",
    "n.cast(<{tensor}|{picture}|{number}>, <'bool'|'int64'|{type}>)",
]
STENCIL = [
    "n.gaussian({image}, <3|3|5|7|11>, sigma=<None|None|1.7>, {border})",
    "n.box({image}, <2|3|3|4|5|9>, {border})",
    "n.<erode|dilate>({image}, {window}, <border=None|{border}>)",
    "n.<erode|dilate>({image}, <2|4|7|19>)",
    "n.median(<{image}, 3|{image}, 5, mask='cross'|{gray}, {window}|{gray8}, 11>, {border})",
    "n.sobel({image}, <3|3|5|7>, {border})",
    "n.<scharr|derivative>({image}, {border})",
    "n.convolve({image}, weights(<1|2|3|5>, <1|3|4>), divisor=<1|4|16>, dtype=<None|'int16'>, {border})",
    Rounded("n.convolve({image}, weights(<3|13>, <3|12>), divisor=<7|P(9, 5)>, {border})"),
    "n.<gaussian|box|erode>(<{tensor}|{picture}>, 3)",
    "n.suppress_non_maxima({image}, <3|5>)",
    "n.canny({gray8}, <20|P(50, 10)>, <100|300>, size=<3|5>, norm=<'l1'|'l2'>)",
]
GEOMETRY = [
    "n.crop(<{image}|{picture}>, x=<0|1|2|4|P(0, 6)>, y=<0|1|2|P(3, 0)>, {size})",
    "n.crop({image}, x=<0|1|3>, y=<0|1>, width=<1|2|5|16|29>, height=<1|2|3|8>)",
    "n.fill_border(<{image}|{image}|{tensor}>, <1|2|5|16>, {border})",
    "n.flip({picture}, <'horizontal'|'vertical'|'both'>)",
    "n.transpose(<{image}|{image}|{tensor}>)",
    "n.rotate({image}, <90|180|270>)",
    "n.resize({picture}, {size}, method=<'bilinear'|'bilinear'|'nearest'>)",
    Rounded("n.resize(<{image}|{tensor}>, {size}, method='area')", 1e-4),
    "n.rotate({image}, <30|P(5, -100)>, expand=False, {method}, {border})",
    "n.warp_affine({image}, [[0.9, 0.2, -3], [-0.1, 1.2, 2]], <width=None|{size}>, {method}, {border})",
    Rounded("n.warp_perspective({image}, [[1, 0.1, 0], [0, 0.9, 2], [0.001, 0.002, 1]], {border})", 1e-3),
    Rounded("n.undistort({image}, [[50, 0, 16], [0, 50, 12], [0, 0, 1]], [-0.001, 0, 0, 0], {border})", 1e-3),
    "n.remap({image}, places(1), places(2), {method}, {border})",
    "n.gaussian_pyramid({image}, <2|3>, scale=<'half'|'orb'>)[1:]",
    "n.laplacian_pyramid({image}, <2|3>)",
    "n.laplacian_reconstruct(n.laplacian_pyramid({image}, 2))",
]
COLOUR = [
    "n.convert({picture}, <'gray'|'rgb'>)",
    "n.convert({picture}, {format})",
    "n.convert({picture}, <'nv12'|'yuv444'>, matrix=<'bt709'|'bt2020'>, full_range=<False|True>)",
    "n.convert({picture}, bits=<8|10|12|16>)",
    "n.convert({bytes}, 'hsv')",
    "n.extract_channel({picture}, <0|1|2>)",
    "n.combine_channels({gray}, {same}, {same}, format=<None|'bgr'|'i444'>)",
    "n.to_tensor({picture}, <0|128>, <1|64>)",
    "n.letterbox({picture}, {size}, fit=<'pad'|'crop'|'stretch'>, format=<'rgb'|'gray'>)[0]",
]
STATISTICS = [
    "n.histogram({gray}, <256|7|64|1000>, <0|0|30>, {masked})",
    "n.equalize({gray8})",
    "n.clahe({gray8}, clip_limit=<0|2|40>, tiles=<1|2|(3, 2)|8>)",
    "n.integral({whole})",
    Rounded("n.integral({real})"),
    Rounded("n.mean_stddev({image}, {masked})", 1e-4),
    "n.min_max({gray}, {masked})",
    "n.count_nonzero({image}, {masked})",
    "n.otsu_level({gray8}, {masked})",
]
RECORDS = [
    "n.blobs(<{mask}|{gray}>, <1|3|P(2, 9)>, {capacity})",
    "n.fast_corners({gray8}, <5|P(10, 40)>, suppress=<True|False>, {capacity})",
    "n.min_max_locations({gray}, {masked}, {capacity})",
    "n.count({records})",
    "n.track({boxes}, patience=<0|2>, {capacity})",
    "n.records(n.map(backwards, {records}), <3|50>)",
    "n.draw_boxes({bytes}, {boxes}, thickness=<1|3>, color=<(0, 255, 0)|'track'>, labels=<False|True>)",
    "n.draw_points({bytes}, {points}, radius=<0|3>)",
    "n.harris_corners({gray8}, min_distance=<0|5>, {capacity})",
    "n.draw_tracks({bytes}, {points}, {points})",
    "n.draw_mask({bytes}, {stencil}, opacity=<1|0.5|P(0.2, 0.9)>)",
]
KERNELS = [
    "sharpen({image}, <1|0.5|P(0.25, 2)>)",
    "<lopsided|far|choose>({image}, {alike})",
    *["aclflow.kernel(lambda p, q: {formula} {sign} {formula}, dtype={type})({whole}, <{same}|{whole}>)"] * 3,
    "<is_red|swap>({rgb})",
    Rounded("wave({image})", 1e-3),
]
STATE = [
    "n.previous({any})",
    "n.previous({image})",
    "n.accumulate({image}, dtype=<'float32'|'int16'|'uint8'|'int32'>)",
    "n.accumulate_squared({bytes}, shift=<0|4>, dtype=<'float32'|'int16'>)",
    "n.running_average({image}, <0.25|P(0.1, 0.5)>)",
]
FLOW = [
    "n.every({any}, {period})",
    "n.when(<{number}|{records}|P(1, 0)|P(0, 1)>, {any})",
    "n.when(n.map(now_and_then, n.time(v0)), {any})",
    "n.otherwise(n.every({image}, {period}), {same})",
    "n.otherwise({any}, {same})",
    "n.hold(<{any}|n.every({any}, {period})>)",
    "n.map(<backwards|unchanged>, {image}, workers=<1|3>)",
    "n.map(unchanged, {any})",
    "n.stateful(Delay, {image}, restart=True)",
]
LAYERS = [
    Rounded(
        "nn.<relu|silu|negative>(nn.convolution(nn.reduce({tensor}, 'max', axis=1, keepdims=True), "
        "weights(<1|5|16>, 1, <1|3>, <1|3>), stride=<1|2>, padding=<0|1|'same'>))",
        1e-4,
    ),
    Rounded(
        "nn.convolution({tensor}, weights(<3|8>, <1|3|3>, 3, 3), padding=<0|1>, "
        "method=<'direct'|'gemm'|'winograd'>)",
        1e-4,
    ),
    Rounded("nn.convolution({tensor}, weights(3, 1, 3, 3), groups=3, padding=1, dilation=<1|2>)", 1e-4),
    Rounded("nn.transposed_convolution({tensor}, weights(<1|3>, 2, <2|3>, 2), stride=<1|2>)", 1e-4),
    Rounded("nn.matmul({tensor}, nn.permute({same}, (0, 1, 3, 2)))", 1e-4),
    Rounded("nn.<sigmoid|tanh|gelu|softmax|hard_swish|l2_normalize>({tensor})", 1e-4),
    Rounded("nn.<average_pool|lp_pool>({tensor}, {pooling})", 1e-4),
    Rounded("nn.reduce({tensor}, <'l1'|'l2'|'sum_square'>, {axis}, keepdims=True)", 1e-4),
    Rounded("nn.resize({tensor}, ({side}, {side}), mode=<'linear'|'cubic'>)", 1e-4),
    "nn.<add|subtract|maximum|minimum>({tensor}, <{alike}|2>)",
    "nn.<relu|abs|floor|negative|global_max_pool>({tensor})",
    "nn.max_pool({tensor}, {pooling})",
    "nn.concatenate([{tensor}, {same}], {axis})",
    "nn.split({tensor}, <2|3>, {axis})",
    "nn.pad({tensor}, <1|2>, mode=<'constant'|'edge'|'wrap'>)",
    "nn.permute({tensor}, <(0, 1, 3, 2)|(1, 0, 2, 3)|(0, 2, 3, 1)>)",
    "nn.slice({tensor}, np.s_[<:, :1|..., ::-2|:, :, 1:|0, 0>])",
    "nn.upsample({tensor}, 2)",
    "nn.argmax({tensor}, {axis})",
    "nn.top_k({tensor}, <1|2>, {axis})",
    "nn.quantize({tensor}, 0.25, 3, dtype=<'uint8'|'int8'>)",
    "nn.select(nn.greater({tensor}, 0), {same}, {same})",
]
FUSIBLE = [POINT, STENCIL, STENCIL, COLOUR, KERNELS, STATE]
FAMILIES = [*FUSIBLE, POINT, GEOMETRY, GEOMETRY, STATISTICS, RECORDS, FLOW, FLOW, LAYERS]
