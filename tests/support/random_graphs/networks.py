"""The layers, models and detectors of random graphs, in the notation of `grammar`."""

from .grammar import CROPS, Rounded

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
    Rounded(
        "nn.<elu|leaky_relu|mish|selu|softplus|softsign|hard_sigmoid|log_softmax|sin|cos|erf|exp|square>({tame})",
        1e-4,
    ),
    Rounded("nn.<log|sqrt|rsqrt|reciprocal>({positive})", 1e-4),
    Rounded("nn.<multiply|divide|power|squared_difference>({positive}, <2.5|nn.clip({same}, 1, 2)>)", 1e-4),
    Rounded("nn.<instance_norm|layer_norm>({tame}, epsilon=0.1)", 1e-4),
    Rounded("nn.group_norm({tame}, <1|3>, epsilon=0.1)", 1e-4),
    Rounded("nn.local_response_norm({tame}, <3|5>, alpha=0.5, across=<'channels'|'width'|'picture'>)", 1e-4),
    Rounded("nn.global_average_pool({tame})", 1e-4),
    Rounded(
        "nn.reduce({positive}, <'sum'|'mean'|'min'|'log_sum'|'log_sum_exp'>, axis=<1|2|(2, 3)|None>)", 1e-4
    ),
    Rounded(
        "nn.prelu(nn.batch_norm(nn.convolution({channel}, weights(3, 1, 3, 3), weights(3), padding=1), "
        "weights(3), [1, 2, 9], [2, -1, 0.5], weights(3)), [0.1, 0, -2])",
        1e-4,
    ),
    Rounded("nn.normalize_planes({tame}, weights(3), [2, 3, 0.7])", 1e-4),
    Rounded("nn.fully_connected(nn.resize({channel}, (5, 7)), weights(<1|10|33>, 35))", 1e-4),
    Rounded("n.onnx(model(RESIDUAL), {tame})", 1e-4),
    Rounded("n.onnx(model(GATED), {tame}, <0.5|P(2, -1)>)", 1e-4),
    "nn.<ceil|round|sign|flatten>({tensor})",
    "nn.argmin({tensor}, {axis}, keepdims=<False|True>)",
    "nn.cast(<{tame}|{quantized}|{truth}>, <'int8'|'int32'|'int64'|'float32'|'bool'>)",
    "nn.logical_<and|or|xor>({truth}, nn.logical_not({truth}))",
    "nn.<add|subtract|multiply|divide|mod|maximum>({quantized}, <{same}|3>)",
    "nn.dequantize({quantized}, 0.25, 3)",
    "nn.convolution({quantized}, weights(<2|8>, <1|3>, 3, 3).astype('int8'), padding=1)",
    "nn.quantized_convolution({quantized}, weights(<2|8>, <1|3>, <1|3>, 3).astype('int8'), "
    "scales=(0.5, 0.25, 2), zero_points=(3, 0, 9), padding=1)",
    "nn.<space_to_depth|space_to_batch>({squares}, 2)",
    "nn.depth_to_space(nn.tile({tensor}, (4, 1, <1|2>)), 2, channel_first=<False|True>)",
    "nn.batch_to_space(nn.concatenate([{tensor}, {same}], axis=0), <(1, 2)|(2, 1)>)",
    "nn.channel_shuffle(nn.concatenate([{tensor}, {same}]), 2)",
    "nn.reshape({tensor}, <(1, 1, 1, -1)|(1, -1, 1, 1)|(-1, 1, 3, 1)>)",
    "nn.stack([{tensor}, {same}], axis=<0|2|-1>)",
    "nn.expand({tensor}, <(2, 1, 1, 1)|(3, 1, 1)>)",
    "nn.gather({tensor}, <[0, -1, 0]|nn.argmax(nn.flatten({same}))>, {axis})",
]
DETECTORS = [
    "n.detections(<{yolo}|{scores}, {corners}, layout='ssd'>, max_overlap=<0.25|P(0.5, 0)>, {capacity})",
    Rounded(
        "n.detections({yolo}, geometry=n.letterbox({picture}, width=33, height=48, fit='stretch')[1], {apart})"
    ),
    Rounded("n.detections({scores}, {corners}, priors=priors(40), background=<0|None>, {apart}, {capacity})"),
    "nn.nms({corners}, nn.reduce({scores}, 'max', axis=2), max_overlap=0.25, contenders=<9|400>, {capacity})",
    Rounded("nn.detection_<output|post_process>({scores}, {corners}, priors(40), {apart}, {capacity})"),
    Rounded("nn.decode_boxes({corners}, priors(40), centered=<False|True>, inclusive=<False|True>)"),
    Rounded("nn.prior_boxes({tensor}, width=99, height=70, min_sizes=[9], aspect_ratios=[2])"),
    Rounded(
        "nn.proposals(nn.reshape(nn.reduce({scores}, 'max', axis=2), (1, 1, 5, 8)), "
        "nn.reshape({corners}, (1, 4, 5, 8)), [[-7, -9, 8, 6]], width=999, height=999, min_size=0, {apart})"
    ),
    Rounded("nn.roi_align({tame}, {corners}, width=<1|4>, height=2, scale=15.987, samples=<0|2>)", 1e-4),
    Rounded("nn.yolo(nn.tile({channel}, (12, 1, 1)), 1)", 1e-4),
    "n.top_labels(nn.global_max_pool(<{tensor}|{rows}>), <1|5>)",
    CROPS,
    "nn.<negative|global_max_pool>({rows})",
    Rounded("n.onnx(model(RESIDUAL), {rows})", 1e-4),
]
NETWORKS = [LAYERS, LAYERS, DETECTORS]
