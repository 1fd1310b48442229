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
INDEXING = [
    Rounded("nn.cumsum({positive}, {axis}, exclusive=<False|True>, reverse=<False|True>)", 1e-4),
    Rounded("nn.einsum(<'nchw,nchv'|'nchw,nkhw'|'...hw,...vw'>, {positive}, {same})", 1e-4),
    Rounded(
        "nn.grid_sample({tame}, weights(1, 3, 5, 2) / 3.3, mode=<'linear'|'cubic'>, padding={outside})", 1e-4
    ),
    "nn.gather_nd({tensor}, <[[0, 0], [0, -1]]|[[0, 0, 0, -1]]>)",
    "nn.scatter({tensor}, nn.argmax({same}, axis=3, keepdims=True), 7, axis=3, reduction=<'replace'|'min'>)",
    "nn.scatter_nd({tensor}, [[0, 0, 0], [0, -1, -1]], 2, reduction=<'replace'|'sum'|'max'>)",
    "nn.one_hot(nn.argmax({tensor}, axis=1), 3, axis=1)",
    "nn.max_unpool(nn.max_pool({grid}, 2), nn.max_pool_indices(nn.resize({same}, (6, 8), mode='nearest'), 2), (6, 8))",
    "nn.roi_pool({tensor}, {corners}, width=<1|3>, height=2, scale=15.987)",
    "nn.requantize(nn.cast({quantized}, 'int32'), <0.3|0.011>, 5, dtype=<'uint8'|'int16'>)",
]
SIGNALS = [
    Rounded("nn.<fft|ifft|fft2|ifft2|irfft|irfft2>(nn.rfft({positive}, length=<6|16|17>))", 1e-4),
    Rounded("nn.complex_multiply(nn.rfft2({positive}), [0.5, -2], conjugate=<False|True>)", 1e-4),
    Rounded("nn.fft_convolution({channel}, weights(2, 1, 3, 3), padding=1)", 1e-3),
    Rounded("nn.locally_connected(nn.resize({channel}, (3, 4)), weights(2, 3, 2, 1, 2, 2))", 1e-4),
    Rounded(
        "nn.rnn({sequence}, weights(3, 4) / 9, weights(3, 3) / 9, direction=<'forward'|'reverse'>)", 1e-4
    ),
    Rounded(
        "nn.gru({sequence}, weights(6, 4) / 9, weights(6, 2) / 9, linear_before_reset=<False|True>)", 1e-4
    ),
    Rounded("nn.lstm({sequence}, weights(8, 4) / 9, weights(8, 2) / 9, batch_first=<False|True>)", 1e-4),
    "nn.quantized_lstm(nn.quantize({sequence}, 1 / 128, 128), table((8, 4), 'u1'), table((8, 2), 'u1'), "
    "scale=0.01, zero_point=120)",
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
    "nn.box_nms_limit({corners}, {scores}, threshold=0.5, max_overlap=0.25, {capacity})",
    "n.keypoints({head}, kpt_shape=(2, <2|3>), layout='yolov8', threshold=12, max_overlap=0.25, {capacity})[0]",
    Rounded("n.rotated_boxes({head}, layout='yolov8', threshold=12, max_overlap=1, {capacity})[0]"),
    Rounded(
        "n.instance_masks({head}, nn.tile({channel}, (2, 1, 1)), layout='yolov8', threshold=12, {apart}, "
        "geometry=n.letterbox({picture}, width=16, height=16, fit='stretch')[1])[0]"
    ),
    Rounded("n.unletterbox({channel}, n.letterbox({picture}, {size}, fit=<'pad'|'stretch'>)[1])", 1e-4),
    "n.tiles({picture}, width=<32|48>, height=<16|40>, overlap=<0|0.25>)[0]",
    "n.top_labels(nn.global_max_pool(<{tensor}|{rows}>), <1|5>)",
    CROPS,
    "nn.<negative|global_max_pool>({rows})",
    Rounded("n.onnx(model(RESIDUAL), {rows})", 1e-4),
]
NETWORKS = [LAYERS, LAYERS, DETECTORS, INDEXING + SIGNALS]
