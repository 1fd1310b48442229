"""Reads a model's file and its external weights, and says what is wrong with them."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import onnx
import onnx.inliner

from ..graph.errors import GraphError, brief

MAX_MODEL_BYTES = (1 << 31) - (1 << 20)  # what one protobuf message can hold, less room to grow
_LIMIT = "a model and its weights must be under 2 GiB"


def load(path: Path) -> onnx.ModelProto:
    """A checked model that holds all its weights, with its own functions written out."""
    try:
        if not path.is_file():
            raise GraphError(f"there is no file {str(path)!r}; give the path of an .onnx model")
        if (size := path.stat().st_size) > MAX_MODEL_BYTES:
            raise GraphError(f"{str(path)!r} has {size:,} bytes; {_LIMIT}")
        model = onnx.load_model_from_string(path.read_bytes())
        if not model.graph.output:
            raise ValueError("it has no graph, or a graph with no outputs")
        for tensor in _external_tensors(model):
            size += _read_weights(tensor, path, MAX_MODEL_BYTES - size)
        _check(model)
        _settle_weights(model)
        _settle_padding(model)
        return onnx.inliner.inline_local_functions(model) if model.functions else model
    except GraphError:
        raise
    except OSError as error:
        raise GraphError(f"cannot read {str(error.filename or path)!r}: {error.strerror}") from error
    except Exception as error:
        raise damaged(path, error) from error


def _settle_weights(model: onnx.ModelProto) -> None:
    """ONNX Runtime neither folds nor rearranges weights that are also inputs, which can triple its time."""
    if model.ir_version > 3:  # earlier ones must list them, and are known not to mean it
        weights = {each.name for each in model.graph.initializer}
        inputs = [each for each in model.graph.input if each.name not in weights]
        del model.graph.input[:]
        model.graph.input.extend(inputs)


def _settle_padding(model: onnx.ModelProto) -> None:
    """TensorFlow subsamples with a window of 1 and SAME padding, which ONNX Runtime takes to be negative."""
    for node in model.graph.node:
        given = {each.name: each for each in node.attribute}
        pools = node.op_type in ("AveragePool", "MaxPool") and {"auto_pad", "kernel_shape"} <= given.keys()
        if pools and given["auto_pad"].s.startswith(b"SAME") and set(given["kernel_shape"].ints) == {1}:
            given["auto_pad"].s = b"VALID"


def damaged(path: Path, error: Exception) -> GraphError:
    return GraphError(f"{str(path)!r} is damaged, or is not an ONNX model: {one_line(error)}")


def one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:400]


def _check(model: onnx.ModelProto) -> None:
    """ONNX's checker, but for two things that it asks and runtimes do not."""
    model.graph.name = model.graph.name or "graph"
    ends = [each.type for each in (*model.graph.input, *model.graph.output)]
    unshaped = [
        e.tensor_type for e in ends if e.HasField("tensor_type") and not e.tensor_type.HasField("shape")
    ]
    for each in unshaped:
        each.shape.SetInParent()
    try:
        onnx.checker.check_model(model)
    except onnx.checker.ValidationError as error:
        # ONNX Runtime has a few operators of its own in ONNX's domain.
        if not str(error).startswith("No Op registered"):
            raise
    for each in unshaped:
        each.ClearField("shape")


def _external_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    graphs, nodes = [model.graph], [node for function in model.functions for node in function.node]
    while graphs or nodes:
        if graphs:
            graph = graphs.pop()
            nodes += graph.node
            tensors, sparse = list(graph.initializer), list(graph.sparse_initializer)
        else:
            attributes = nodes.pop().attribute
            graphs += [each.g for each in attributes if each.HasField("g")]
            tensors = [each.t for each in attributes if each.HasField("t")]
            sparse = [each.sparse_tensor for each in attributes if each.HasField("sparse_tensor")]
        tensors += [part for each in sparse for part in (each.values, each.indices)]
        yield from (each for each in tensors if each.data_location == onnx.TensorProto.EXTERNAL)


def _read_weights(tensor: onnx.TensorProto, model: Path, room: int) -> int:
    facts = {each.key: each.value for each in tensor.external_data}
    location, name = facts.get("location", ""), brief(tensor.name)
    file = (model.parent / location).resolve()
    # A hub's cache links the model and its weights into one other folder.
    if not any(map(file.is_relative_to, (model.parent.resolve(), model.resolve().parent))):
        raise GraphError(
            f"the external weights {name} are at {brief(location)}, which leads outside the model's folder; "
            "they must be within it"
        )
    if not file.is_file():
        raise GraphError(
            f"the external weights {name} are missing: there is no file {str(model.parent / location)!r}. "
            "Copy it along with the model"
        )
    size, offset = file.stat().st_size, int(facts.get("offset", 0))
    length = int(facts.get("length", size - offset))
    if not 0 <= offset <= offset + length <= size:
        raise GraphError(
            f"the external weights {name} are bytes {offset:,} to {offset + length:,} of {str(file)!r}, "
            f"which has {size:,}; it is cut short, or is another model's"
        )
    if length > room:
        raise GraphError(f"{str(model)!r} has too many external weights; {_LIMIT}")
    with file.open("rb") as opened:
        opened.seek(offset)
        tensor.raw_data = opened.read(length)
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")
    return length
