"""Well-known networks as ONNX models, for tests and benchmarks. Weights are random unless they are given."""

import math
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

CLASSIFIERS = [
    "bvlc_alexnet",
    "densenet121",
    "inception_v1",
    "inception_v2",
    "resnet50",
    "shufflenet",
    "squeezenet",
    "vgg19",
    "zfnet512",
]


def random_weights(role, shape, random, gain=1.5):
    """Values with which activations keep about the same size from layer to layer."""
    if role == "kernel":
        return random.standard_normal(shape, np.float32) * np.float32(math.sqrt(gain / math.prod(shape[1:])))
    low, high = (0.7, 1.3) if role == "scale" else (-0.2, 0.2)
    return random.uniform(low, high, shape).astype(np.float32)


class Builder:
    """`net.Relu(x)` adds a node and gives its output's name. An array as an input becomes a weight."""

    def __init__(self, weights=None):
        self.nodes, self.initializers, self.channels = [], [], {"image": 3}
        self.weights, self.random = weights, np.random.default_rng(0)

    def __getattr__(self, operator):
        def add(*inputs, outputs=1, **attributes):
            names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
            made = [f"{operator}{len(self.nodes)}.{number}" for number in range(outputs)]
            self.nodes.append(helper.make_node(operator, names, made, **attributes))
            joined = names if operator == "Concat" else names[:1]
            self.channels |= dict.fromkeys(made, sum(self.channels.get(e, 0) for e in joined) // outputs)
            return made if outputs > 1 else made[0]

        return add

    def constant(self, value):
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.initializers.append(numpy_helper.from_array(array, f"weights{len(self.initializers)}"))
        return self.initializers[-1].name

    def weight(self, name, role, *shape):
        return self.weights[name] if self.weights else random_weights(role, shape, self.random)

    def conv(self, x, channels, size=1, stride=1, *, groups=1, padding=None, name="", norm=""):
        """A convolution with batch normalisation, or with a bias if `norm` is None."""
        operands = [self.weight(f"{name}.weight", "kernel", channels, self.channels[x] // groups, size, size)]
        if norm is None:
            operands.append(self.weight(f"{name}.bias", "shift", channels))
        pads = [size // 2 if padding is None else padding] * 4
        y = self.Conv(x, *operands, kernel_shape=[size] * 2, strides=[stride] * 2, pads=pads, group=groups)
        self.channels[y] = channels
        roles = {"weight": "scale", "bias": "shift", "running_mean": "shift", "running_var": "scale"}
        if norm is not None:
            y = self.BatchNormalization(
                y, *(self.weight(f"{norm}.{k}", r, channels) for k, r in roles.items())
            )
        return y

    def doubled(self, x):
        return self.Resize(
            x, "", [1.0, 1, 2, 2], coordinate_transformation_mode="asymmetric", nearest_mode="floor"
        )

    def classify(self, x):
        weights = (
            self.weight("fc.weight", "kernel", 1000, self.channels[x]),
            self.weight("fc.bias", "shift", 1000),
        )
        return self.Gemm(self.Flatten(self.GlobalAveragePool(x)), *weights, transB=1)

    def model(self, shape=("batch", 3, "height", "width"), opset=17, **outputs):
        nodes = [
            *self.nodes,
            *(helper.make_node("Identity", [made], [name]) for name, made in outputs.items()),
        ]
        image = helper.make_tensor_value_info("image", TensorProto.FLOAT, shape)
        graph = helper.make_graph(nodes, "network", [image], [], self.initializers)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)
        inferred = {each.name: each for each in onnx.shape_inference.infer_shapes(model).graph.value_info}
        model.graph.output.extend(inferred[name] for name in outputs)
        return model


def resnet18(weights=None, shape=("batch", 3, "height", "width")):
    """`weights` maps the names in timm's and torchvision's checkpoints to arrays. It gives `logits`."""
    net = Builder(weights)
    x = net.Relu(net.conv("image", 64, 7, 2, name="conv1", norm="bn1"))
    x = net.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, channels in enumerate([64, 128, 256, 512], 1):
        for block in range(2):
            at, stride = f"layer{stage}.{block}", 2 if stage > 1 and not block else 1
            y = net.Relu(net.conv(x, channels, 3, stride, name=f"{at}.conv1", norm=f"{at}.bn1"))
            y = net.conv(y, channels, 3, name=f"{at}.conv2", norm=f"{at}.bn2")
            if stride > 1:
                x = net.conv(x, channels, 1, stride, name=f"{at}.downsample.0", norm=f"{at}.downsample.1")
            x = net.Relu(net.Add(y, x))
    return net.model(shape, logits=net.classify(x))


def resnet50(shape=("batch", 3, "height", "width")):
    """As torchvision has it, with activations that float16 holds. It gives `logits`."""
    net = Builder()
    x = net.MaxPool(net.Relu(net.conv("image", 64, 7, 2)), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for channels, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        for block in range(blocks):
            stride = 2 if channels > 64 and not block else 1
            y = net.conv(
                net.Relu(net.conv(net.Relu(net.conv(x, channels)), channels, 3, stride)), 4 * channels
            )
            x = net.Relu(net.Add(y, x if block else net.conv(x, 4 * channels, 1, stride)))
    return net.model(shape, logits=net.classify(x))


def mobilenet_v2(shape=("batch", 3, "height", "width")):
    """It gives `logits`."""
    net = Builder()

    def clipped(*args, **kwargs):
        return net.Clip(net.conv(*args, **kwargs), 0.0, 6.0)

    x = clipped("image", 32, 3, 2)
    stages = [(16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
    for channels, blocks, stride in stages:
        for block in range(blocks):
            y = x if channels == 16 else clipped(x, 6 * net.channels[x])
            y = clipped(y, net.channels[y], 3, 1 if block else stride, groups=net.channels[y])
            y = net.conv(y, channels)
            x = net.Add(x, y) if block else y
    return net.model(shape, logits=net.classify(clipped(x, 1280)))


def yolo(width=16, classes=80, shape=("batch", 3, "height", "width")):
    """A detector laid out as YOLOv8n is, for sides that 32 divides.

    It gives `boxes`, `(batch, 4 + classes, anchors)`: centre and size in pixels, then the scores.
    """
    net = Builder()

    def silu(*args):
        y = net.conv(*args)
        return net.Mul(y, net.Sigmoid(y))

    def block(x, channels, depth=1, *, shortcut=False):
        parts = net.Split(silu(x, channels), axis=1, outputs=2)
        for _ in range(depth):
            y = silu(silu(parts[-1], channels // 2, 3), channels // 2, 3)
            parts.append(net.Add(parts[-1], y) if shortcut else y)
        return silu(net.Concat(*parts, axis=1), channels)

    x, levels = silu("image", width, 3, 2), []
    for times, depth in [(2, 1), (4, 2), (8, 2), (16, 1)]:
        levels.append(x := block(silu(x, times * width, 3, 2), times * width, depth, shortcut=True))
    pooled = [silu(levels.pop(), 8 * width)]
    for _ in range(3):
        pooled.append(net.MaxPool(pooled[-1], kernel_shape=[5, 5], pads=[2] * 4))
    downward = [silu(net.Concat(*pooled, axis=1), 16 * width)]
    for level in levels[:0:-1]:
        downward.append(block(net.Concat(net.doubled(downward[-1]), level, axis=1), net.channels[level]))
    upward = [downward.pop()]
    for level in downward[::-1]:
        smaller = silu(upward[-1], net.channels[upward[-1]], 3, 2)
        upward.append(block(net.Concat(smaller, level, axis=1), net.channels[level]))

    def head(x, channels):
        return net.conv(silu(silu(x, 4 * width, 3), 4 * width, 3), channels, norm=None)

    found = []
    for x, stride in zip(upward, [8.0, 16.0, 32.0], strict=True):
        bins = net.Transpose(net.Reshape(head(x, 64), [0, 4, 16, -1]), perm=[0, 2, 1, 3])
        reach = net.Conv(net.Softmax(bins, axis=1), np.arange(16.0).reshape(1, 16, 1, 1), kernel_shape=[1, 1])
        before, after = net.Split(net.Reshape(reach, [0, 4, -1]), axis=1, outputs=2)
        centre = net.Add(_anchors(net, x), net.Div(net.Sub(after, before), 2.0))
        box = net.Mul(net.Concat(centre, net.Add(before, after), axis=1), stride)
        found.append(net.Concat(box, net.Sigmoid(net.Reshape(head(x, classes), [0, classes, -1])), axis=1))
    return net.model(shape, boxes=net.Concat(*found, axis=2))


def yolov5(width=32, classes=80, shape=(1, 3, 384, 640)):
    """A detector laid out as YOLOv5s is. It gives `boxes`, `(batch, anchors, 5 + classes)`."""
    net = Builder()

    def silu(*args, **kwargs):
        y = net.conv(*args, **kwargs)
        return net.Mul(y, net.Sigmoid(y))

    def block(x, channels, depth=1, *, shortcut=False):
        y = silu(x, channels // 2)
        for _ in range(depth):
            z = silu(silu(y, channels // 2), channels // 2, 3)
            y = net.Add(y, z) if shortcut else z
        return silu(net.Concat(y, silu(x, channels // 2), axis=1), channels)

    x, levels = silu("image", width, 6, 2, padding=2), []
    for times, depth in [(2, 1), (4, 2), (8, 3), (16, 1)]:
        levels.append(x := block(silu(x, times * width, 3, 2), times * width, depth, shortcut=True))
    pooled = [silu(levels.pop(), 8 * width)]
    for _ in range(3):
        pooled.append(net.MaxPool(pooled[-1], kernel_shape=[5, 5], pads=[2] * 4))
    x, downward = silu(net.Concat(*pooled, axis=1), 16 * width), []
    for level in levels[:0:-1]:
        downward.append(silu(x, net.channels[level]))
        x = block(net.Concat(net.doubled(downward[-1]), level, axis=1), net.channels[level])
    upward = [x]
    for level in downward[::-1]:
        smaller = silu(upward[-1], net.channels[level], 3, 2)
        upward.append(block(net.Concat(smaller, level, axis=1), 2 * net.channels[level]))

    found = []
    for x, stride in zip(upward, [8, 16, 32], strict=True):
        rows, columns = shape[2] // stride, shape[3] // stride
        y = net.Reshape(net.conv(x, 3 * (5 + classes), norm=None), [0, 3, 5 + classes, rows, columns])
        y = net.Sigmoid(net.Transpose(y, perm=[0, 1, 3, 4, 2]))
        centre, size, scores = net.Split(y, [2, 2, 1 + classes], axis=4, outputs=3)
        grid = np.stack(np.meshgrid(np.arange(columns), np.arange(rows)), axis=-1) - 0.5
        anchors = stride * np.array([[1.25, 1.6], [2, 3.75], [4.1, 2.9]]).reshape(3, 1, 1, 2)
        centre = net.Mul(net.Add(net.Mul(centre, 2.0), grid), float(stride))
        size = net.Mul(net.Pow(net.Mul(size, 2.0), 2.0), anchors)
        found.append(net.Reshape(net.Concat(centre, size, scores, axis=4), [0, -1, 5 + classes]))
    return net.model(shape, boxes=net.Concat(*found, axis=1))


def vit(width=384, heads=6, depth=12, patch=16, shape=(1, 3, 224, 224)):
    """A vision transformer, by default ViT-S/16, for one picture at a time. It gives `logits`."""
    net, tokens = Builder(), 1 + (shape[2] // patch) * (shape[3] // patch)

    def dense(x, inputs, outputs):
        weights = net.weight("", "kernel", outputs, inputs).T.copy()
        return net.Add(net.MatMul(x, weights), net.weight("", "shift", outputs))

    def normalized(x):
        return net.LayerNormalization(x, net.weight("", "scale", width), net.weight("", "shift", width))

    def by_head(x, order):
        return net.Transpose(net.Reshape(dense(x, width, width), [0, tokens, heads, -1]), perm=order)

    x = net.Reshape(net.conv("image", width, patch, patch, padding=0, norm=None), [0, width, -1])
    x = net.Concat(net.weight("", "shift", 1, 1, width), net.Transpose(x, perm=[0, 2, 1]), axis=1)
    x = net.Add(x, net.weight("", "shift", 1, tokens, width))
    for _ in range(depth):
        y = normalized(x)
        scores = net.Mul(
            net.MatMul(by_head(y, [0, 2, 1, 3]), by_head(y, [0, 2, 3, 1])), (heads / width) ** 0.5
        )
        y = net.Transpose(net.MatMul(net.Softmax(scores), by_head(y, [0, 2, 1, 3])), perm=[0, 2, 1, 3])
        x = net.Add(x, dense(net.Reshape(y, [0, tokens, width]), width, width))
        x = net.Add(x, dense(net.Gelu(dense(normalized(x), width, 4 * width)), 4 * width, width))
    return net.model(shape, 20, logits=dense(net.Gather(normalized(x), 0, axis=1), width, 1000))


def _anchors(net, x):
    """The centre of each cell of `x`, worked out in the graph as an export with a dynamic size does."""
    sides = net.Shape(x, start=2)
    rows, columns = (
        net.Range(0.5, net.Cast(net.Gather(sides, k), to=TensorProto.FLOAT), 1.0) for k in (0, 1)
    )
    grids = net.Expand(columns, sides), net.Expand(net.Unsqueeze(rows, [1]), sides)
    return net.Concat(*(net.Reshape(each, [1, 1, -1]) for each in grids), axis=1)


def classifier(name):
    """One of `CLASSIFIERS`, which `onnx` ships with every weight the same. It also gives what its softmax takes."""
    model = onnx.load(Path(onnx.__file__).parent / "backend/test/data/light" / f"light_{name}.onnx")
    graph, random = model.graph, np.random.default_rng(0)
    given = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
    readers = {name: (node, k) for node in graph.node for k, name in enumerate(node.input)}
    for node in [each for each in graph.node if each.op_type == "ConstantOfShape"]:
        reader, position = readers[node.output[0]]
        shape = tuple(given.pop(node.input[0]))
        if reader.op_type == "Unsqueeze":
            reader, position = readers[reader.output[0]]
        scales = (reader.op_type, position) in [
            ("BatchNormalization", 1),
            ("BatchNormalization", 4),
            ("Mul", 1),
        ]
        role = "scale" if scales else "kernel" if len(shape) > 1 else "shift"
        weights = random_weights(role, (shape[-2:] if reader.op_type == "Reshape" else shape), random, 2.2)
        given[node.output[0]] = weights.reshape(shape)
        graph.node.remove(node)
    [image] = [each for each in graph.input if each.name not in {e.name for e in graph.initializer}]
    outputs = list(graph.output)
    if graph.node[-1].op_type == "Softmax":
        outputs.append(helper.make_value_info(graph.node[-1].input[0], outputs[0].type))
    weights = [numpy_helper.from_array(array, name) for name, array in given.items()]
    graph = helper.make_graph(graph.node, name, [image], outputs, weights)
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=8)
