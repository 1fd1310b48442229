"""What random graphs are made of, in the notation of `grammar`."""

import math

from .grammar import MOTION, Rounded
from .networks import NETWORKS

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
    "n.magnitude({short}, {same})",
    Rounded("n.magnitude({gradient})"),
    Rounded("n.phase({gradient})", period=math.tau),
    Rounded("n.phase({gradient}, unit='degrees', signed=False)", period=180),
    Rounded("n.phase({gradient}, unit='byte')", period=256),
    "n.<add|subtract|multiply>(<{tensor}|{picture}>, <{same}|2>)",
    "n.cast(<{tensor}|{picture}|{number}>, <'bool'|'int64'|{type}>)",
]
STENCIL = [
    "n.gaussian({image}, <3|3|5|7|11>, sigma=<None|None|1.7>, {border})",
    "n.box({image}, <2|3|3|4|5|9|41>, {border})",
    "n.<erode|dilate>({image}, {window}, <border=None|{border}>)",
    "n.<erode|dilate>({image}, <2|4|7|19|46>)",
    "n.median(<{image}, 3|{image}, 5, footprint='cross'|{gray}, {window}|{gray8}, 11>, {border})",
    "n.sobel({image}, <3|3|5|7>, {border})",
    "n.<scharr|derivative>({image}, {border})",
    "n.convolve({image}, weights(<1|2|3|5>, <1|3|4>), divisor=<1|4|16>, dtype=<None|'int16'>, {border})",
    Rounded("n.convolve({image}, weights(<3|13>, <3|12>), divisor=<7|P(9, 5)>, {border})"),
    "n.<gaussian|box|erode>(<{tensor}|{picture}>, 3)",
    "n.suppress_non_maxima({image}, <3|5>)",
    Rounded("n.hog_gradient({slopes})[0]"),
    Rounded("n.hog_gradient({slopes}, signed=True)[1]", 3e-5, 360),
    Rounded("n.hog_gradient({slopes})[1]", 6e-5, 180),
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
    "n.letterbox({bytes}, {size}, fit=<'corner'|'crop'>, antialias=<'bilinear'|'bicubic'>)[0]",
]
STATISTICS = [
    "n.histogram({gray}, <256|7|64|1000>, <0|0|30>, {masked})",
    "n.equalize({gray8})",
    "n.clahe({gray8}, clip_limit=<0|2|40>, tiles=<1|2|(3, 2)|8>)",
    "n.integral({whole}, dtype=<None|None|'int64'>)",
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
    "n.filter_boxes({boxes}, min_area=<None|4>, <inside|outside>={polygon})",
]
DRAWING = [
    "n.blur_boxes({bytes}, {boxes}, cells=<1|4>, smooth=<False|True>)",
    "n.draw_polygon({bytes}, {polygon}, thickness=<1|3>, opacity=<0|0.5>)",
    "n.draw_text({bytes}, <'Ag'|{number}>, position=(<0|9>, 2), size=<9|20>)",
    "n.draw_skeleton({bytes}, n.keypoints({head}, kpt_shape=(3, 2), layout='yolov8', threshold=12)[1], "
    "limbs=[(0, 1), (1, 2)], radius=<0|2>)",
    "n.colormap({gray8}, <'turbo'|'gray'>, low=0, high=256)",
    "n.mosaic([{bytes}, {picture}], width=64, height=32, names=False)",
]
FEATURES = [
    Rounded("n.hog_descriptor({gray8}, n.HogModel({blocks}), border=<'reflect'|'replicate'>)", 1e-4),
    Rounded("n.hog_descriptor({bytes}, n.HogModel({blocks}, gamma=False), {border})", 1e-4),
    # No rounded score may decide anything: either every window is kept, or the scores are the bias alone.
    Rounded(
        "n.hog_detect({gray8}, <detector(1)|[detector(1), detector(-2, 24)]>, threshold=-1e6, max_overlap=1, "
        "scale_step=1.3, levels=<1|3>, capacity=4096)",
        1e-4,
    ),
    "n.hog_detect({bytes}, [detector(0), detector(0, 24)], threshold=<0|P(0, 2)>, max_overlap=<0.25|P(0.5, 0)>, "
    "min_distance=<0|10>, scale_step=1.3, levels=<1|3>, {capacity})",
    "n.foreground({bytes}, <10.3|P(40.3, 2.3)>, rate=<0.02|0.5>, patience=<1|60>)",
    # Steps magnify the last bit of a quotient, which OpenGL ES leaves open. So there it takes only one.
    "n.optical_flow(n.previous({gray8}), {same}, {points}, <3|8|21>, <1|4>, iterations=<30|P(2, 9)>, "
    "device=<'cpu'|'cl'>)",
    Rounded(
        "n.optical_flow(n.previous({gray8}), {same}, n.fast_corners({same}, capacity=40), <7|21>, 1, iterations=1)",
        1e-3,
    ),
    MOTION,
    Rounded("n.steady_motion({picture}, {motion}, smoothing=<0.9|P(1, 0.5)>, limit=<0.1|2>)", 1e-4),
    Rounded("n.warp_affine({bytes}, {motion}, inverse=<False|True>, {border})"),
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
    "n.accumulate({image}, dtype=<None|'int16'|'uint8'|'int32'>)",
    "n.accumulate_squared({bytes}, shift=<0|4>, dtype=<'float32'|'int16'>)",
    "n.running_average({image}, <0.25|1e-5|P(0.1, 0.5)>)",
]
FLOW = [
    "n.every({any}, {period})",
    "n.when(<{number}|{records}|P(1, 0)|P(0, 1)>, {any})",
    "n.when(n.map(now_and_then, n.time(v0)), {any})",
    "n.<add|multiply|threshold>({image}, n.subtract(n.add(n.time(v0), 1.7e9), <1699999998|P(1699999990, 1.7e9)>))",
    "n.when(n.map(is_not_first, n.source(v0)), {any})",
    "n.otherwise(n.every({image}, {period}), {same})",
    "n.otherwise({any}, {same})",
    "n.hold(<{any}|n.every({any}, {period})>)",
    "n.map(<backwards|unchanged>, {image}, workers=<1|3>)",
    "n.map(unchanged, {any})",
    "n.stateful(Delay, {image}, restart=True)",
]
FUSIBLE = [POINT, STENCIL, STENCIL, COLOUR, KERNELS, STATE]
FAMILIES = [
    *FUSIBLE,
    POINT,
    GEOMETRY,
    GEOMETRY,
    STATISTICS,
    RECORDS,
    DRAWING,
    FLOW,
    FLOW,
    FEATURES,
    *NETWORKS,
]
