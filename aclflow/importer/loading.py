"""Reads and checks a model's file and its external weights."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

import onnx
import onnx.inliner

from ..graph.errors import GraphError, brief, printable
from ..graph.limits import MAX_MODEL_BYTES, MAX_MODEL_NODES, TooLarge
from ..hub.weights import external_tensors, weight_folders
from .inlined_size import inlined_size

_LIMIT = "a model and its weights must be under 2 GiB"


class _FileRange(NamedTuple):
    """The bytes of a file that hold one external tensor."""

    file: Path
    offset: int
    length: int


def load(path: Path) -> tuple[onnx.ModelProto, int]:
    """Returns the checked model, with its weights loaded and its functions inlined, and the size of its files."""
    try:
        if not path.is_file():
            raise GraphError(f"there is no file {str(path)!r}; give the path of an .onnx model")
        if (size := path.stat().st_size) > MAX_MODEL_BYTES:
            raise TooLarge(f"{str(path)!r} has {size:,} bytes; {_LIMIT}")
        model = onnx.load_model_from_string(path.read_bytes())
        if not model.graph.output:
            raise ValueError("it has no graph, or a graph with no outputs")
        _check_inlined_size(model, path)  # first, since the rest takes longer
        weights = [(tensor, _locate(tensor, path)) for tensor in external_tensors(model)]
        if (size := size + sum(span.length for _, span in weights)) > MAX_MODEL_BYTES:
            raise TooLarge(f"{str(path)!r} and its external weights have {size:,} bytes; {_LIMIT}")
        for tensor, span in weights:
            _read_weights(tensor, span)
        if weights and model.functions:
            _check_inlined_size(model, path)
        _check(model)
        _remove_weights_from_inputs(model)
        _fix_same_padding(model)
        return onnx.inliner.inline_local_functions(model) if model.functions else model, size
    except GraphError:
        raise
    except OSError as error:
        raise GraphError(f"cannot read {str(error.filename or path)!r}: {error.strerror}") from error
    except Exception as error:
        raise damaged(path, error) from error


def _check_inlined_size(model: onnx.ModelProto, path: Path) -> None:
    size, when = inlined_size(model), " once its functions are written out" * bool(model.functions)
    if size.nodes > MAX_MODEL_NODES:
        raise TooLarge(f"{str(path)!r} has too many nodes{when}; a model may have {MAX_MODEL_NODES:,}")
    if size.bytes > MAX_MODEL_BYTES:
        raise TooLarge(f"{str(path)!r} is too large{when}; {_LIMIT}")


def _remove_weights_from_inputs(model: onnx.ModelProto) -> None:
    """Removes the weights from the graph's list of inputs.

    ONNX Runtime neither folds nor rearranges weights that are also inputs, which can triple its time.
    """
    if model.ir_version > 3:  # earlier versions must list them, and runtimes allow for that
        weights = {each.name for each in model.graph.initializer}
        inputs = [each for each in model.graph.input if each.name not in weights]
        del model.graph.input[:]
        model.graph.input.extend(inputs)


def _fix_same_padding(model: onnx.ModelProto) -> None:
    """Replaces SAME padding by VALID in pools with a window of 1.

    TensorFlow subsamples with such pools, and ONNX Runtime computes a negative padding for them.
    """
    for node in model.graph.node:
        given = {each.name: each for each in node.attribute}
        pools = node.op_type in ("AveragePool", "MaxPool") and {"auto_pad", "kernel_shape"} <= given.keys()
        if pools and given["auto_pad"].s.startswith(b"SAME") and set(given["kernel_shape"].ints) == {1}:
            given["auto_pad"].s = b"VALID"


def damaged(path: Path, error: Exception) -> GraphError:
    return GraphError(f"{str(path)!r} is damaged, or is not an ONNX model: {one_line(error)}")


def one_line(error: Exception) -> str:
    return printable(" ".join(str(error)[:4000].split())[:400])


def _check(model: onnx.ModelProto) -> None:
    """Runs ONNX's checker, without the demands that runtimes do not make: a graph name, shapes and known operators."""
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


def _locate(tensor: onnx.TensorProto, model: Path) -> _FileRange:
    """Returns where a tensor's external data is, after checking that it exists within the model's folder."""
    facts = {each.key: each.value for each in tensor.external_data}
    location, name = facts.get("location", ""), brief(tensor.name)
    file = (model.parent / location).resolve()
    within = any(map(file.is_relative_to, weight_folders(model)))
    if not within or Path(location).is_absolute() or ".." in Path(os.path.normpath(location)).parts:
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
    return _FileRange(file, offset, length)


def _read_weights(tensor: onnx.TensorProto, span: _FileRange) -> None:
    with span.file.open("rb") as opened:
        opened.seek(span.offset)
        tensor.raw_data = opened.read(span.length)
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")
