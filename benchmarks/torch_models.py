"""Runs the ONNX models of `models.py` in PyTorch, as an expert would: float16, channels last, in a CUDA graph.

Batch normalisation is folded into the convolutions, and SiLU, GELU and attention use PyTorch's fused operators.
`python benchmarks/torch_models.py` compares the results with ONNX Runtime's.
"""

import math
from collections import defaultdict
from functools import reduce

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator


class Node:
    """An ONNX node whose operator, inputs and outputs can be rewritten."""

    def __init__(self, proto):
        self.proto, self.op = proto, proto.op_type
        self.inputs, self.outputs = list(proto.input), list(proto.output)
        self.attributes = {each.name: helper.get_attribute_value(each) for each in proto.attribute}


class Network:
    """An ONNX model with one input, prepared for inputs of `shape`. Calling it gives its outputs by name.

    `example` is a zeroed input of the type and layout that it takes. A call launches only device work, so it can
    be captured.
    """

    def __init__(self, model, shape, device="cuda", dtype=torch.float16):
        model = model if isinstance(model, onnx.ModelProto) else onnx.load(model)
        self._device, self._dtype = device, dtype
        self._opsets = {each.domain: each.version for each in model.opset_import}
        self._constants = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
        [self._input] = [each.name for each in model.graph.input if each.name not in self._constants]
        self._outputs = [each.name for each in model.graph.output]
        self.example = self._tensor(np.zeros(shape, np.float32))
        self._steps, values = [], {self._input: self.example}
        nodes = [Node(each) for each in model.graph.node]
        nodes = [node for node in nodes if not self._fold(node, {})]
        with torch.no_grad():
            for node in _Fuser(nodes, self._constants, self._outputs).fused():
                if not self._fold(node, values):
                    self._steps.append(self._step(node))
                    _run(self._steps[-1], values)
        # A tensor is dropped after its last reader, so that its memory is reused while it is in the cache.
        last_reader = {name: step for step in self._steps for name in step[1] if isinstance(name, str)}
        for name, step in last_reader.items():
            step[3].extend([name] * (name not in self._outputs))

    @torch.no_grad()
    def __call__(self, x):
        values = {self._input: x}
        for step in self._steps:
            _run(step, values)
        return {name: values[name] for name in self._outputs}

    def _tensor(self, array):
        tensor = torch.from_numpy(np.array(array)).to(self._device)
        tensor = tensor.to(self._dtype) if tensor.is_floating_point() else tensor
        return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor

    def _fold(self, node, values):
        """Evaluates a node that reads only constants or a shape. Returns whether it was one."""
        names = [name for name in node.inputs if name]
        if node.op == "Shape" and names[0] in values:
            span = slice(node.attributes.get("start"), node.attributes.get("end"))
            results = [np.array(values[names[0]].shape[span], np.int64)]
        elif all(name in self._constants for name in names):
            evaluator = ReferenceEvaluator(node.proto, opsets=self._opsets)
            results = evaluator.run(None, {name: self._constants[name] for name in names})
        else:
            return False
        self._constants.update(zip(node.outputs, map(np.asarray, results), strict=False))
        return True

    def _step(self, node):
        """Returns a function, its operands, the names of its results, and a list for the names to drop after it."""
        if node.op not in OPERATORS:
            raise NotImplementedError(f"{node.op} is not in torch_models.OPERATORS")
        operands = []
        for place, name in enumerate(node.inputs):
            if name not in self._constants:
                operands.append(name or None)
            elif place and node.op in _TAKES_NUMBERS:
                operands.append(self._constants[name].tolist())
            else:
                operands.append(self._tensor(self._constants[name]))
        attributes = dict(node.attributes)
        if node.op == "Split":
            attributes["num_outputs"] = len(node.outputs)
        if node.op == "Softmax" and self._opsets[""] < 13:
            attributes.setdefault("axis", 1)
        return lambda *given: OPERATORS[node.op](*given, **attributes), operands, node.outputs, []


def _run(step, values):
    function, operands, outputs, dropped = step
    results = function(*(values[each] if isinstance(each, str) else each for each in operands))
    values.update(zip(outputs, results if isinstance(results, tuple) else [results], strict=False))
    for name in dropped:
        del values[name]


class _Fuser:
    """Replaces chains of nodes with the operators that a model written in PyTorch would use."""

    def __init__(self, nodes, constants, outputs):
        self._nodes, self._constants, self._outputs = nodes, constants, outputs
        self._maker = {name: node for node in nodes for name in node.outputs}
        self._readers = defaultdict(list)
        for node in nodes:
            for name in node.inputs:
                self._readers[name].append(node)

    def fused(self):
        rules = {
            "BatchNormalization": self._batch_norm,
            "Sigmoid": self._silu,
            "Erf": self._gelu,
            "Softmax": self._attention,
        }
        for node in self._nodes:
            if node.op in rules:
                rules[node.op](node)
        for node in self._nodes:
            if node.op == "MatMul":
                self._linear(node)
        needed, kept = set(self._outputs), []
        for node in reversed(self._nodes):
            if needed.intersection(node.outputs):
                needed.update(node.inputs)
                kept.append(node)
        return kept[::-1]

    def _made_by(self, name, *ops):
        node = self._maker.get(name)
        return node if node is not None and node.op in ops else None

    def _read_by(self, node, *ops):
        readers = self._readers[node.outputs[0]] if node else ()
        return readers[0] if len(readers) == 1 and readers[0].op in ops else None

    def _constant(self, name, value):
        self._constants[name] = value
        return name

    def _batch_norm(self, node):
        if conv := self._made_by(node.inputs[0], "Conv"):
            scale, shift, mean, variance = (self._constants[name] for name in node.inputs[1:])
            weight, *bias = (self._constants[name] for name in conv.inputs[1:])
            scale = scale / np.sqrt(variance + node.attributes.get("epsilon", 1e-5))
            weight = self._constant(f"{node.outputs[0]} weight", weight * scale[:, None, None, None])
            bias = self._constant(f"{node.outputs[0]} bias", shift + (sum(bias) - mean) * scale)
            node.op, node.attributes, node.inputs = "Conv", conv.attributes, [conv.inputs[0], weight, bias]

    def _silu(self, node):
        if (product := self._read_by(node, "Mul")) and node.inputs[0] in product.inputs:
            product.op, product.inputs = "Silu", node.inputs

    def _gelu(self, node):
        """Finds `x * (erf(x / sqrt(2)) + 1) * 0.5`, in the order in which PyTorch exports it."""
        scaled = self._made_by(node.inputs[0], "Div", "Mul")
        product = self._read_by(self._read_by(node, "Add"), "Mul")
        if scaled and (halved := self._read_by(product, "Mul")) and scaled.inputs[0] in product.inputs:
            halved.op, halved.inputs = "Gelu", scaled.inputs[:1]

    def _attention(self, node):
        scores, scale = node.inputs[0], 1.0
        if (scaled := self._made_by(scores, "Div", "Mul")) and scaled.inputs[1] in self._constants:
            scores, scale = scaled.inputs[0], self._constants[scaled.inputs[1]].item()
            scale = 1 / scale if scaled.op == "Div" else scale
        first, second = self._made_by(scores, "MatMul"), self._read_by(node, "MatMul")
        is_last_axis = node.attributes.get("axis", -1) in (-1, 3)
        if first and second and is_last_axis and second.inputs[0] == node.outputs[0]:
            second.op, second.attributes = "Attend", {"scale": scale}
            second.inputs = [*first.inputs, second.inputs[1]]

    def _linear(self, node):
        weight, total = self._constants.get(node.inputs[1]), self._read_by(node, "Add")
        if total and weight is not None and weight.ndim == 2:
            [bias] = set(total.inputs) - set(node.outputs)
            if np.shape(self._constants.get(bias)) == weight.shape[1:]:
                weight = self._constant(f"{total.outputs[0]} weight", np.ascontiguousarray(weight.T))
                total.op, total.inputs = "Linear", [node.inputs[0], weight, bias]


def _padded(x, pads, value=0.0):
    """Returns the input and its padding on each axis, which PyTorch's operators need to be the same at both ends."""
    top, left, bottom, right = pads
    if (top, left) == (bottom, right):
        return x, (top, left)
    return F.pad(x, (left, right, top, bottom), value=value), 0


def _conv(x, weight, bias=None, *, strides=1, pads=(0,) * 4, dilations=1, group=1, kernel_shape=None):
    if weight.numel() == x.shape[1] and len(weight) == 1 and bias is None and strides == 1:
        return (x * weight).sum(1, keepdim=True)  # cuDNN is slow with one output channel.
    x, padding = _padded(x, pads)
    return F.conv2d(x, weight, bias, strides, padding, dilations, group)


def _max_pool(x, *, kernel_shape, strides=1, pads=(0,) * 4, ceil_mode=0):
    x, padding = _padded(x, pads, -math.inf)
    return F.max_pool2d(x, kernel_shape, strides, padding, ceil_mode=bool(ceil_mode))


def _average_pool(x, *, kernel_shape, strides=1, pads=(0,) * 4, ceil_mode=0, count_include_pad=0):
    assert list(pads[:2]) == list(pads[2:]), "padding must be the same at both ends"
    return F.avg_pool2d(x, kernel_shape, strides, pads[:2], bool(ceil_mode), bool(count_include_pad))


def _reshape(x, shape, *, allowzero=0):
    shape = [size or x.shape[axis] for axis, size in enumerate(shape)]
    if shape[0] == 1:  # The model was exported for one image.
        shape[0] = len(x)
    return x.reshape(shape)


def _resize(x, roi=None, scales=None, sizes=None, *, mode=b"nearest", **_):
    size = (
        sizes[2:] if sizes else [int(side * scale) for side, scale in zip(x.shape, scales, strict=True)][2:]
    )
    return F.interpolate(x, size, mode={b"nearest": "nearest", b"linear": "bilinear"}[mode])


def _slice(x, starts, ends, axes=None, steps=None):
    index = [slice(None)] * x.ndim
    for place, axis in enumerate(axes or range(len(starts))):
        index[axis] = slice(starts[place], ends[place], steps[place] if steps else 1)
    return x[tuple(index)]


def _concat(*parts, axis):
    if axis:  # A constant, such as a class token, serves every image.
        parts = [part.expand(max(map(len, parts)), *part.shape[1:]) for part in parts]
    return torch.cat(parts, axis)


def _gemm(x, weight, bias=None, *, transB=0, alpha=1.0, beta=1.0):
    assert alpha == beta == 1
    return F.linear(x, weight if transB else weight.T, bias)


def _attend(query, keys, values, *, scale):
    return F.scaled_dot_product_attention(query, keys.transpose(-1, -2), values, scale=scale)


def _layer_norm(x, scale, shift=None, *, axis=-1, epsilon=1e-5, stash_type=1):
    return F.layer_norm(x, x.shape[axis:], scale, shift, epsilon)


def _gather(x, index, *, axis=0):
    if isinstance(index, int):
        return x.select(axis, index)
    return torch.stack([_gather(x, each, axis=axis) for each in index], axis)


# The inputs of these operators, after the first, are given as Python's numbers.
_TAKES_NUMBERS = {
    *("Clip", "Dropout", "Expand", "Gather", "ReduceMean", "Reshape"),
    *("Resize", "Slice", "Split", "Squeeze", "Unsqueeze"),
}
OPERATORS = {
    "Add": torch.add,
    "Attend": _attend,
    "AveragePool": _average_pool,
    "BatchNormalization": lambda x, scale, shift, mean, variance, epsilon=1e-5, **_: F.batch_norm(
        x, mean, variance, scale, shift, eps=epsilon
    ),
    "Clip": torch.clamp,
    "Concat": _concat,
    "Conv": _conv,
    "Div": torch.div,
    "Dropout": lambda x, *_, **__: x,
    "Erf": torch.erf,
    "Exp": torch.exp,
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, shape)),
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Gather": _gather,
    "Gelu": lambda x, approximate=b"none": F.gelu(x, approximate=approximate.decode()),
    "Gemm": _gemm,
    "GlobalAveragePool": lambda x: F.adaptive_avg_pool2d(x, 1),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (x * alpha + beta).clamp(0, 1),
    "HardSwish": F.hardswish,
    "Identity": lambda x: x,
    "LayerNormalization": _layer_norm,
    "LeakyRelu": lambda x, alpha=0.01: F.leaky_relu(x, alpha),
    "Linear": F.linear,
    "MatMul": torch.matmul,
    "MaxPool": _max_pool,
    "Mul": torch.mul,
    "Pow": torch.pow,
    "ReduceMean": lambda x, given=None, axes=None, keepdims=1: x.mean(given or axes, bool(keepdims)),
    "Relu": F.relu,
    "Reshape": _reshape,
    "Resize": _resize,
    "Sigmoid": torch.sigmoid,
    "Silu": F.silu,
    "Slice": _slice,
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "Split": lambda x, sizes=None, *, axis=0, split=None, num_outputs: x.split(
        sizes or split or -(-x.shape[axis] // num_outputs), axis
    ),
    "Sqrt": torch.sqrt,
    "Squeeze": lambda x, given=None, axes=None: x.squeeze(given or axes),
    "Sub": torch.sub,
    "Sum": lambda *terms: reduce(torch.add, terms),
    "Tanh": torch.tanh,
    "Transpose": lambda x, perm: x.permute(perm),
    "Unsqueeze": lambda x, given=None, axes=None: reduce(torch.unsqueeze, sorted(given or axes), x),
}


def captured(function):
    """Returns a CUDA graph of a call of `function`, and that call's result, which each `replay()` overwrites."""
    torch.backends.cudnn.benchmark = True
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.no_grad():
        with torch.cuda.stream(stream):
            for _ in range(3):
                function()
        torch.cuda.synchronize()
        # Decoders on other threads may go on calling CUDA meanwhile.
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            result = function()
    return graph, result


def graphed(model, shape):
    """Returns a model's CUDA graph for inputs of `shape`, the input that it reads, and its outputs by name."""
    torch.backends.cudnn.benchmark = True  # cuDNN keeps the algorithm that it chose first.
    network = Network(model, shape)
    graph, outputs = captured(lambda: network(network.example))
    graph.network = network  # The graph holds only the addresses of the weights.
    return graph, network.example, outputs


def main():
    import models
    import onnxruntime

    device = "cuda" if torch.cuda.is_available() else "cpu"
    cases = {
        "YOLOv8n": (models.yolo(), (3, 384, 640)),
        "MobileNetV2": (models.mobilenet_v2(), (3, 224, 224)),
        "ResNet-18": (models.resnet18(), (3, 224, 224)),
        "ResNet-50": (models.classifier("resnet50"), (3, 224, 224)),
    }
    for name, (model, shape) in cases.items():
        images = np.random.default_rng(0).random((2, *shape), np.float32)
        # With its random weights, ResNet-50's values outgrow float16. That does not change its speed.
        dtype = torch.float16 if device == "cuda" and name != "ResNet-50" else torch.float32
        network = Network(model, images.shape, device, dtype)
        outputs = network(network.example.copy_(torch.from_numpy(images)))
        session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
        expected = session.run([last := list(outputs)[-1]], {session.get_inputs()[0].name: images[1:]})[0]
        error = abs(outputs[last][1:].float().cpu().numpy() - expected).max() / abs(expected).max()
        print(f"{name}: the largest error is {error:.1e} of the largest value")
        assert error < 0.02


if __name__ == "__main__":
    main()
